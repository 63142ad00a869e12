"""Between a whole tensor, as a checkpoint stores it, and the slice that one tensor-parallel rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

VOCABULARY_TENSORS = ("tokens.weight", "head.bias")


@dataclass(frozen=True)
class Sharding:
    shape: tuple[int, ...]  # whole, and without the vocabulary's padding
    ranks: int = 1  # 1 for a tensor that every rank holds whole
    dim: int = 0
    parts: int = 1  # equal parts along `dim`, such as Q, K and V, that are each split among the ranks
    padding: int = 0  # rows

    @classmethod
    def of(cls, name: str, parameter: Tensor, shard_shape: Sequence[int], ranks: int, vocab_size: int) -> "Sharding":
        """Reads the marks that Megatron leaves on a parameter."""
        if not getattr(parameter, "tensor_model_parallel", False):
            return cls(tuple(shard_shape))
        dim, parts = vars(parameter)["partition_dim"], vars(parameter)["partition_stride"]
        shape = list(shard_shape)
        shape[dim] *= ranks
        padding = shape[0] - vocab_size if name in VOCABULARY_TENSORS else 0
        shape[0] -= padding
        return cls(tuple(shape), ranks, dim, parts, padding)

    def split(self, whole: Tensor, rank: int) -> Tensor:
        if self.padding:
            whole = torch.cat([whole, whole.new_zeros(self.padding, *whole.shape[1:])])
        if self.ranks == 1:
            return whole
        return torch.cat(whole.chunk(self.parts * self.ranks, self.dim)[rank :: self.ranks], self.dim)

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        by_rank = [shard.chunk(self.parts, self.dim) for shard in shards]
        whole = torch.cat([chunks[part] for part in range(self.parts) for chunks in by_rank], self.dim)
        return whole[: self.shape[0]]
