"""Initial weights as a function of (seed, name), so they are the same at any tensor-parallel size and ZeRO stage."""

import math

import numpy as np
import torch
from torch import Tensor

from data_tools.sampling import stable_hash
from model.config import ModelConfig


def initial_weight(name: str, shape: tuple[int, ...], config: ModelConfig, seed: int) -> Tensor:
    if name.endswith("bias"):
        return torch.zeros(shape)
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    std = config.init_std
    if config.norm == "pre" and name.endswith(".output.weight"):
        # Every block adds to one residual stream, whose size should not grow with the depth.
        std /= math.sqrt(3 * config.decoder_layers if name.startswith("decoder.") else 2 * config.layers)
    return torch.empty(shape).normal_(std=std, generator=torch.Generator().manual_seed(stable_hash(seed, name)))


def unigram_bias(token_counts: np.ndarray) -> Tensor:
    """An output bias that already predicts how common each token is.

    From a zero bias, a post-norm decoder learns that by making its output the same for every input, and is slow to
    find its way back.
    """
    log_counts = torch.from_numpy(token_counts).float().log1p()
    return log_counts - log_counts.mean()
