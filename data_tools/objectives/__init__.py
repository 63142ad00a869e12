"""An objective turns a passage into an example. To add one, write its file and name it here."""

from typing import Annotated

from pydantic import Field

from data_tools.objectives.mass import MassObjective
from data_tools.objectives.unilm import UnilmObjective

AnyObjective = Annotated[UnilmObjective | MassObjective, Field(discriminator="name")]
