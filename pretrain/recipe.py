"""Recipes: every setting of a run, typed and checked. docs/recipes.md says what each key means."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from data_tools.errors import UserError
from data_tools.objectives import AnyObjective
from data_tools.settings import Settings
from model.config import ModelSettings
from pretrain.schedule import ScheduleSettings

SHIPPED = Path(__file__).parent / "recipes"

Beta = Annotated[float, Field(ge=0, lt=1)]


class DataSettings(Settings):
    sequence_length: int = Field(default=512, ge=8)
    batch_rows: PositiveInt = 256
    workers: NonNegativeInt | None = None


class OptimizerSettings(Settings):
    lr: NonNegativeFloat = 1e-4
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.01
    clip: NonNegativeFloat = 1.0


class TrainSettings(Settings):
    steps: PositiveInt
    seed: NonNegativeInt = 0
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    compile: bool | None = None
    activation_checkpointing: bool = False
    deterministic: bool = False
    log_every: PositiveInt = 10
    peak_tflops: PositiveFloat | None = None


class ParallelSettings(Settings):
    tp: PositiveInt = 1
    zero: int | None = Field(default=None, ge=0, le=3)
    micro_batch_rows: PositiveInt = 32
    deepspeed_config: str | None = None


class ValidationSettings(Settings):
    every_steps: PositiveInt = 1000
    rows: NonNegativeInt = 1024


class CheckpointSettings(Settings):
    enabled: bool = True
    every_steps: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 30.0
    keep: int = Field(default=2, ge=2)


class RecoverySettings(Settings):
    hang_seconds: PositiveFloat = 600.0
    startup_seconds: PositiveFloat = 1800.0
    divergence_margin: PositiveFloat = 1.0
    divergence_steps: PositiveInt = 25
    max_rollbacks: NonNegativeInt = 3


class Recipe(Settings):
    model: ModelSettings
    objective: AnyObjective
    train: TrainSettings
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    parallel: ParallelSettings = ParallelSettings()
    validation: ValidationSettings = ValidationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    recovery: RecoverySettings = RecoverySettings()

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        model, tp = self.model, self.parallel.tp
        if self.objective.architecture != model.architecture:
            raise ValueError(f"objective {self.objective.name} cannot train model.architecture {model.architecture}")
        if self.data.sequence_length > model.max_positions:
            length = self.data.sequence_length
            raise ValueError(f"data.sequence_length {length} exceeds model.max_positions {model.max_positions}")
        for key in ("heads", "ffn_size"):
            if getattr(model, key) % tp:
                raise ValueError(f"model.{key} {getattr(model, key)} does not divide by --tp {tp}")
        if (self.schedule.warmup_steps or 0) > self.train.steps:
            raise ValueError(f"schedule.warmup_steps {self.schedule.warmup_steps} exceeds --steps {self.train.steps}")
        return self

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """From a YAML file or a shipped name, with `overrides` such as `{"optimizer.lr": 3e-4}` on top."""
    sections: dict[str, dict[str, Any]] = {}
    for dotted, value in (_read(name, Path(), ()) | dict(overrides or {})).items():
        section, _, key = dotted.partition(".")
        if section not in Recipe.model_fields or not key:
            raise UserError(_unknown_key(dotted))
        sections.setdefault(section, {})[key] = value
    sections.setdefault("objective", {}).setdefault("name", sections.get("model", {}).get("architecture", "unilm"))
    try:
        return Recipe.model_validate(sections)
    except ValidationError as error:
        raise UserError("; ".join(map(_describe, error.errors()))) from None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


class _RefusingRepeats(yaml.SafeLoader):
    """PyYAML keeps only the last of a repeated key, which would silently drop a whole section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is written twice; merge the two")
        return super().construct_mapping(node, deep)


def _read(name: str, folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """The dotted keys of one file, over those of the recipe that it `extends`."""
    path = (SHIPPED / f"{name}.yaml" if name in shipped_recipes() else folder / name).resolve()
    if not path.is_file():
        raise UserError(f"no recipe {name}; give a YAML file or one of {', '.join(shipped_recipes())}")
    if path in children:
        raise UserError(f"recipe {name} extends itself")
    try:
        tree = yaml.load(path.read_bytes(), _RefusingRepeats)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a recipe: it should have sections such as `model:` and `train:`")
    parent = tree.pop("extends", None)
    inherited = _read(str(parent), path.parent, (*children, path)) if parent else {}
    return inherited | flatten({section: keys for section, keys in tree.items() if keys is not None})


def _describe(problem: Mapping[str, Any]) -> str:
    place = [str(part) for part in problem["loc"]]
    if place[:1] == ["objective"]:
        del place[1:2]  # the objective's name
    key = ".".join(place)
    if problem["type"] == "extra_forbidden":
        return _unknown_key(key)
    if problem["type"] == "missing":
        return f"the recipe needs {key}" if len(place) < 3 else f"{'.'.join(place[:2])} needs more values"
    message = problem["msg"].removeprefix("Value error, ")
    if len(place) > 1:
        return f"{key} {problem['input']}: {message[0].lower()}{message[1:]}"
    return f"{key}: {message}" if key else message


def _unknown_key(key: str) -> str:
    known = sorted(load_recipe("unilm-tiny").flat() | load_recipe("mass-tiny").flat())
    if key in known:
        return f"{key} belongs to another objective"
    siblings = [other for other in known if other.startswith(key.partition(".")[0] + ".")]
    same_name = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
    close = same_name or difflib.get_close_matches(key, known, 1)
    return f"unknown setting {key}; " + (
        f"did you mean {close[0]}?" if close else f"known: {', '.join(siblings or Recipe.model_fields)}"
    )
