"""Tokens per second, MFU, data wait and memory, for the steps since the last logged one."""

import logging
import resource
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from unimass.data_tools.batches.batch import Batch
from unimass.model.config import ModelConfig
from unimass.model.flops import Work
from unimass.pretrain.cluster.gpus import find_gpu
from unimass.pretrain.cluster.topology import Topology
from unimass.pretrain.metrics.tally import Totals

log = logging.getLogger(__name__)

STARVED_SHARE = 0.5
STARVED_SECONDS = 10


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """A device's peak speed: a known GPU's from its data sheet, and any other's from timing a matrix product."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype != torch.float32 and (gpu := find_gpu(torch.cuda.get_device_name(device))):
        return gpu.tflops
    # A CPU may be much faster in 16 bits, or only emulate them.
    dtypes = {dtype} if on_gpu else {dtype, torch.float32}
    size = 4096 if on_gpu else 512
    return max(_tflops_of_squaring(torch.rand(size, size, device=device, dtype=one)) for one in dtypes)


def _tflops_of_squaring(matrix: Tensor) -> float:
    times = []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times) / 1e12


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Throughput:
    """A stopwatch over the steps since `restart`, which turns them into the figures on speed."""

    def __init__(self, model: ModelConfig, topology: Topology, tflops_per_rank: float) -> None:
        self._model = model
        self._topology = topology
        self._peak = topology.all_reduce_max(tflops_per_rank)[0] * 1e12 * topology.size
        self._starved_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        self._start = time.perf_counter()
        self._waited = 0.0
        self._flops = torch.zeros((), dtype=torch.float64, device=self._topology.device)

    def count(self, micro_batches: Sequence[Batch[Tensor]]) -> None:
        """Adds the work of this rank's part of a step, without waiting for the device."""
        for batch in micro_batches:
            self._flops += Work.of(batch, self._model.window).flops(self._model)

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    def measure(self, steps: Sequence[Totals]) -> dict[str, float]:
        """A collective that returns the figures on speed. Call it once the steps' results have reached the host."""
        seconds = time.perf_counter() - self._start
        dist.all_reduce(self._flops, group=self._topology.data)
        wait_share, memory = self._topology.all_reduce_max(self._waited / seconds, peak_memory(self._topology.device))
        self._warn_if_starved(wait_share, seconds)
        return {
            "tokens_per_s": sum(step.encoder_tokens + step.decoder_tokens for step in steps) / seconds,
            "mfu": self._flops.item() / seconds / self._peak,
            "step_s": seconds / len(steps),
            "data_wait_share": wait_share,
            "peak_memory_gib": memory / 2**30,
        }

    def _warn_if_starved(self, wait_share: float, seconds: float) -> None:
        before = self._starved_seconds
        self._starved_seconds = before + seconds if wait_share > STARVED_SHARE else 0.0
        if before < STARVED_SECONDS <= self._starved_seconds:
            remedy = "raise data.workers, or move the data to a faster disk"
            log.warning("data wait takes %.0f%% of the time; %s", 100 * wait_share, remedy)
