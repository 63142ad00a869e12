"""Which of a model's tensors share a flat parameter, called a pack, and where each lies in it. Imports no torch.

DeepSpeed spends Python time on every parameter at every step, and the network a latency, so it is handed one for
every layer or two in place of twelve for each.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache

from unimass.model.config import ModelConfig
from unimass.model.tensors import TensorSpec, round_up, tensor_specs

ALIGNMENT = 8  # elements, since kernels are fastest on tensors that start at a multiple of 16 bytes


@dataclass(frozen=True)
class Slot:
    """The place of one tensor's tensor-parallel shard in a pack."""

    spec: TensorSpec
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)


@dataclass(frozen=True)
class PackSpec:
    """The tensors of one pack. They are alike in all that DeepSpeed and the optimizer decide for a whole parameter."""

    slots: tuple[Slot, ...]
    size: int

    @property
    def decays(self) -> bool:
        return self.slots[0].spec.decays

    @property
    def sharded(self) -> bool:
        """Whether tensor-parallel ranks hold different parts of it, which the gradient norm must add up."""
        return self.slots[0].spec.split_dim is not None

    @property
    def stack(self) -> str | None:
        """The stack whose layers' matrices it holds, or None for a pack that serves the whole model."""
        return self.slots[0].spec.stack if self.decays else None

    @property
    def layers(self) -> list[int]:
        """The places in that stack of those layers."""
        return sorted({slot.spec.layer for slot in self.slots if slot.spec.layer is not None})


@cache
def pack_specs(config: ModelConfig, tp: int, dp: int, bucket_size: int) -> tuple[PackSpec, ...]:
    """The packs of the layers' matrices, and four for the token embedding, the other matrices and the vectors.

    Two layers share a pack if that fits in a gradient bucket of `bucket_size` elements, so it needs no larger buffers.
    Each pack divides evenly among the `dp` data-parallel ranks: ZeRO-3 frees a gradient too early on a rank whose
    part is empty, while another CUDA stream may still read it.
    """
    specs = tensor_specs(config).values()
    layer_sizes: Counter[str | None] = Counter()
    for spec in specs:
        layer_sizes[spec.stack] += spec.size // tp if spec.decays and spec.layer == 0 else 0
    layers_per_pack = 2 if 2 * max(layer_sizes.values()) <= bucket_size else 1

    packs: dict[tuple, list[Slot]] = defaultdict(list)
    for spec in specs:
        place = (spec.stack, spec.layer // layers_per_pack) if spec.decays and spec.layer is not None else None
        slots = packs[place, spec.decays, spec.split_dim is None]
        slots.append(Slot(spec, spec.shard_shape(tp), round_up(slots[-1].end, ALIGNMENT) if slots else 0))
    return tuple(PackSpec(tuple(slots), round_up(slots[-1].end, ALIGNMENT * dp)) for slots in packs.values())
