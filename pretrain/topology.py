"""This rank's device and process groups."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from data_tools.errors import UserError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Topology:
    device: torch.device
    tensor: ProcessGroup  # neighbouring ranks, so that it stays inside a node
    data: ProcessGroup
    control: ProcessGroup  # all ranks, over gloo: agreeing on something never waits for a GPU
    saving: ProcessGroup  # the same, for the thread that writes checkpoints

    @classmethod
    def connect(cls, tp: int, timeout_seconds: float) -> "Topology":
        """Join the other ranks, which the usual variables (RANK, MASTER_ADDR and so on) describe."""
        timeout = timedelta(seconds=timeout_seconds)
        device = _own_device()
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        grid = torch.arange(dist.get_world_size()).view(-1, tp)
        tensor, _ = dist.new_subgroups_by_enumeration(grid.tolist(), timeout)
        data, _ = dist.new_subgroups_by_enumeration(grid.T.tolist(), timeout)
        control, saving = (dist.new_group(timeout=timeout, backend="gloo") for _ in range(2))
        return cls(device, tensor, data, control, saving)

    @property
    def rank(self) -> int:
        return self.control.rank()

    @property
    def size(self) -> int:
        return self.control.size()

    def largest(self, *values: float) -> list[float]:
        """Each value's maximum over all ranks."""
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tensor.tolist()

    def together(self, work: Callable[[], Result], group: ProcessGroup | None = None) -> list[Result]:
        """Every rank's result of `work`. A mistake or a disk error on one rank becomes a UserError on all."""
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: Any = work()
        except UserError as error:
            outcome = error
        except OSError as error:
            outcome = UserError(str(error))
        dist.all_gather_object(outcomes, outcome, group or self.control)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_first_rank(self, work: Callable[[], Result], group: ProcessGroup | None = None) -> Result:
        results: list[Any] = self.together(work if self.rank == 0 else lambda: None, group)
        return results[0]


def _own_device() -> torch.device:
    if not torch.cuda.is_available():
        if int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            # Not a UserError: the job should be requeued, and may then get a sound node.
            raise RuntimeError(f"Slurm gave {os.uname().nodename} GPUs, but torch cannot use CUDA there")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if gpus == 1 and "SLURM_LOCALID" in os.environ:  # Slurm can show each task only its own GPU
        os.environ["LOCAL_RANK"] = "0"
    index = int(os.environ["LOCAL_RANK"])
    if index >= gpus:
        raise UserError(f"this node has more ranks than its {gpus} GPUs; start one rank per GPU")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
