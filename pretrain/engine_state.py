"""Whole fp32 weights and Adam moments, by name, out of and into an engine with any layout.

DeepSpeed's own checkpoints open only on the layout that wrote them. This is the one module that reaches into its
optimizers, of which there is one class for each mix of stage and precision.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model.sharding import Sharding
from pretrain.checkpoint import KINDS, MOMENTS, WEIGHT
from pretrain.engine import Engine, deepspeed

LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class EngineState:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._wrapper = engine.deepspeed.optimizer
        self._adam = engine.deepspeed.basic_optimizer
        self._parameters: dict[str, Any] = dict(engine.model.named_parameters())
        ranks, vocab_size = engine.topology.tensor.size(), engine.model.config.vocab_size
        self.shardings = {
            name: Sharding.of(name, parameter, getattr(parameter, "ds_shape", parameter.shape), ranks, vocab_size)
            for name, parameter in self._parameters.items()
        }
        self._create_moments()
        self._initial_loss_scaler = self.loss_scaler()
        if engine.precision == "fp16":
            self._loss_scaler.raise_error_at_min_scale = False  # a run that keeps overflowing is rolled back instead

    def _create_moments(self) -> None:
        """Adam would only make them in its first step, too late to load into."""
        if self._engine.stage == 3:
            masters = self._wrapper.fp32_partitioned_groups_flat
        else:
            masters = [master for group in self._adam.param_groups for master in group["params"]]
        for master in masters:
            moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
            self._adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}
        if self._engine.stage in (1, 2):
            self._wrapper._hp_optimizer_states_linked = False
            self._wrapper._lazy_init_hp_params_optimizer_state()
        if self._engine.stage == 0:
            in_fp32 = self._engine.precision == "fp32"
            parameters = (
                masters if in_fp32 else [parameter for group in self._wrapper.fp16_groups for parameter in group]
            )
            self._masters = dict(zip(parameters, masters, strict=True))

    def read(self, name: str, kind: str) -> Tensor:
        """A collective: every rank must ask for the same tensor. The result may be the engine's own memory."""
        parameter, sharding = self._parameters[name], self.shardings[name]
        if self._engine.stage == 0:
            shard = self._unpartitioned(parameter, kind)
        elif kind == WEIGHT:
            shard = deepspeed.utils.safe_get_full_fp32_param(parameter)
        else:
            shard = deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)
        if sharding.ranks == 1:
            return shard.detach()[: sharding.shape[0]]
        shards = [torch.empty_like(shard) for _ in range(sharding.ranks)]
        dist.all_gather(shards, shard.detach().contiguous(), self._engine.topology.tensor)
        return sharding.join(shards)

    @torch.no_grad()
    def load(self, tensor: Callable[[str, str], Tensor], optimizer_steps: int, loss_scaler: dict[str, float]) -> None:
        """Set everything. `tensor(name, kind)` gives whole tensors, of which a rank holds one at a time."""
        if self._engine.stage == 3:
            self._engine.deepspeed.empty_partition_cache()  # gathered weights would go stale
        for name, parameter in self._parameters.items():
            for kind in KINDS:
                shard = self.shardings[name].split(tensor(name, kind), self._engine.topology.tensor.rank())
                self._write(parameter, kind, shard)
        self._engine.gather_after_updates()
        for state in self._adam.state.values():
            state["step"].fill_(optimizer_steps)
        if self._engine.precision == "fp16":
            vars(self._loss_scaler).update(loss_scaler or self._initial_loss_scaler)

    def _write(self, parameter: Any, kind: str, shard: Tensor) -> None:
        """Sets the working copy of a weight too, or the next step would run on the old one."""
        stage, utils = self._engine.stage, deepspeed.utils
        if stage == 3:
            # safe_set_full_* fails on the last rank when a size does not divide by the number of ranks.
            size = parameter.ds_tensor.numel()
            own = shard.flatten()[self._engine.topology.data.rank() * size :][:size]
            shard = torch.cat([own, own.new_zeros(size - len(own))])
        if kind == WEIGHT:
            (parameter.ds_tensor if stage == 3 else parameter).data.copy_(shard)
        if stage == 0:
            self._unpartitioned(parameter, kind).copy_(shard)
        elif kind == WEIGHT:
            (utils.safe_set_local_fp32_param if stage == 3 else utils.safe_set_full_fp32_param)(parameter, shard)
        else:
            setter = utils.safe_set_local_optimizer_state if stage == 3 else utils.safe_set_full_optimizer_state
            setter(parameter, shard, kind)

    def _unpartitioned(self, parameter: Tensor, kind: str) -> Tensor:
        master = self._masters[parameter]
        return master if kind == WEIGHT else self._adam.state[master][kind]

    @property
    def _loss_scaler(self) -> Any:
        return self._wrapper.loss_scaler if self._engine.stage else self._wrapper.loss_scale_config

    def loss_scaler(self) -> dict[str, float]:
        if self._engine.precision != "fp16":
            return {}
        return {key: value for key, value in vars(self._loss_scaler).items() if key in LOSS_SCALER_FIELDS}
