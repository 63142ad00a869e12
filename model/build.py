from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from model.base import Model
from model.config import ModelConfig
from model.mass import Mass
from model.parallel import single_rank_group
from model.sharding import Sharding
from model.unilm import Unilm


def build_model(config: ModelConfig, group: ProcessGroup) -> Model:
    return {"unilm": Unilm, "mass": Mass}[config.architecture](config, group)


def load_whole_model(config: ModelConfig, weight: Callable[[str, tuple[int, ...]], Tensor]) -> Model:
    """A model in this process alone, for inference. `weight` gives a whole tensor from its name and shape."""
    model = build_model(config, single_rank_group())
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            sharding = Sharding.of(name, parameter, parameter.shape, 1, config.vocab_size)
            parameter.copy_(sharding.split(weight(name, sharding.shape), 0))
    return model.eval()
