"""Adapts the tensors of a trained model to a model of the same shape, with more positions or other languages."""

import logging

import torch
from torch import Tensor

from unimass.data_tools.common.errors import UserError
from unimass.model.architectures.base import Model
from unimass.model.architectures.build import load_whole_model
from unimass.model.architectures.initialization import initial_weight
from unimass.model.config import ModelConfig
from unimass.model.huggingface.families import family_of
from unimass.model.tensors import Role, TensorSpec
from unimass.pretrain.cluster.device import own_device
from unimass.pretrain.config.search import TORCH_DTYPE_NAMES
from unimass.pretrain.trained.pretrained import Pretrained

log = logging.getLogger(__name__)

# A BERT that was saved for another task lacks some of these.
HEADS = ("transform", "transform_norm", "transform_output", "head", "pooler", "next_sentence")


def transferred(source: Pretrained, spec: TensorSpec, config: ModelConfig, seed: int) -> Tensor:
    """The tensor of a trained model that `spec` names, adapted to the model of `config`."""
    name, shape = spec.name, spec.shape
    tensor = source.weight(name)
    if tensor is None:
        module = name.partition(".")[0]
        if module not in HEADS:
            raise UserError(f"{source.name} lacks the weights for {name}; is it a whole model?")
        if spec.role in (Role.MATRIX, Role.NORM_SCALE, Role.TOKEN_BIAS, Role.TOKEN_EMBEDDING) and family_of(
            config
        ).names(name):
            log.warning("%s has no %s, so that starts untrained", source.name, module)
        return initial_weight(spec, config, seed)
    if spec.role == Role.POSITION_EMBEDDING:
        tensor = tensor[torch.arange(shape[0]) % len(tensor)]
    elif spec.role == Role.TYPE_EMBEDDING and config.has_decoder:
        known = dict(zip(source.config.languages, tensor, strict=True))
        tensor = torch.stack([known.get(language, tensor.mean(0)) for language in config.languages])
    elif spec.has_row_per_token:
        tensor = tensor[: source.entries][: shape[0]]
        if added := shape[0] - len(tensor):
            tensor = torch.cat([tensor, tensor.mean(0).expand(added, *tensor.shape[1:])])
    if tensor.shape != shape:
        raise UserError(f"{source.name} has {name} of shape {tuple(tensor.shape)}, but its config.json gives {shape}")
    return tensor


def torch_dtype(name: str) -> torch.dtype:
    """The dtype that a value of `--dtype` names."""
    return getattr(torch, TORCH_DTYPE_NAMES.get(name, name))


def load_for_inference(source: Pretrained, dtype: str | None = None) -> Model:
    """The whole model, on the current GPU, or on the CPU where there is none.

    Without a `dtype`, it is in bf16 on a GPU that is fast at that, and in fp32 anywhere else.
    """
    device = own_device()
    model = load_whole_model(source.config, lambda spec: transferred(source, spec, source.config, 0))
    on_gpu = device.type == "cuda"
    dtype = dtype or ("bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32")
    return model.to(torch_dtype(dtype)).to(device)
