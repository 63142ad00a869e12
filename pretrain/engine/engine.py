"""The model and its optimizer on a DeepSpeed engine, which takes one training step at a time."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor

from unimass.data_tools.batches.batch import Batch
from unimass.data_tools.common.errors import UserError
from unimass.data_tools.common.randomness import stable_hash
from unimass.model.architectures.base import Model
from unimass.model.architectures.build import build_model
from unimass.pretrain.cluster.seats import cores_by_rank
from unimass.pretrain.cluster.topology import Topology
from unimass.pretrain.engine.library import DeepSpeedGroups, allow_with_zero, deepspeed, start_deepspeed
from unimass.pretrain.engine.muon import MuonAndAdamW
from unimass.pretrain.engine.packs import Pack, PackedModel, remove_parameters
from unimass.pretrain.engine.partitioning import Partitioning
from unimass.pretrain.engine.settings import EngineSettings
from unimass.pretrain.engine.zero_stages import STAGES
from unimass.pretrain.metrics.tally import Tally, label_counts
from unimass.pretrain.trained.transfer import torch_dtype


@dataclass
class StepResult:
    tally: Tensor  # of this rank's rows
    grad_norm: Tensor
    applied: bool  # not if a gradient was not finite


class Engine:
    """This rank's part of the model and of its optimizer. The weights are 0 until `EngineState.load` sets them."""

    def __init__(self, settings: EngineSettings, topology: Topology, tally: Tally) -> None:
        self.settings = settings
        self.topology = topology
        self.tally = tally
        self._has_stepped = False
        self.dtype = torch_dtype(settings.precision)
        if settings.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("this device does not support fp16; set train.precision to bf16 or fp32")

        self._choose_threads()
        start_deepspeed()
        groups = DeepSpeedGroups(topology)
        try:
            packed = self._build_packed_model(groups)
            self.model, self.packs = packed.model, packed.packs
            with contextlib.redirect_stdout(io.StringIO()):  # some of its optimizers print memory reports
                self.deepspeed, *_ = deepspeed.initialize(
                    model=packed, optimizer=self._build_optimizer(), config=settings.deepspeed, mpu=groups
                )
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            raise UserError(f"DeepSpeed refuses {settings.deepspeed_name}: {'; '.join(problems)}") from None
        self.stage = STAGES[settings.stage](self.deepspeed, self.packs, settings, topology)

    def _choose_threads(self) -> None:
        """Gives torch this rank's cores if the CPU computes, and otherwise leaves them to the loader's workers."""
        topology = self.topology
        if topology.seats and "OMP_NUM_THREADS" not in os.environ:
            cpu_computes = topology.device.type == "cpu" or self.settings.offloads_optimizer
            torch.set_num_threads(cores_by_rank(topology.seats)[topology.rank] if cpu_computes else 1)
        self._threads = torch.get_num_threads()

    def _build_empty_model(self) -> Model:
        with torch.device("meta"):
            return build_model(self.settings.model, self.topology.tensor)

    def _build_packed_model(self, groups: DeepSpeedGroups) -> PackedModel:
        settings = self.settings
        model = self._build_empty_model()
        model.head.label_smoothing = settings.label_smoothing
        if settings.compiled:
            model.compile_layers()
        with Partitioning(settings, self.topology, groups):
            return PackedModel(model, settings.packs, settings.recomputes)

    def _build_optimizer(self) -> torch.optim.AdamW:
        settings = self.settings.optimizer
        muon_packs = [pack for pack in self.packs if self.settings.uses_muon(pack.spec)]
        adam_packs = [pack for pack in self.packs if pack not in muon_packs]
        groups = [
            {"params": [pack.flat for pack in adam_packs if pack.spec.decays == decays], "weight_decay": rate}
            for decays, rate in ((True, settings.weight_decay), (False, 0.0))
        ]
        if not muon_packs:
            return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
        allow_with_zero(MuonAndAdamW)
        matrices = [pack.flat for pack in muon_packs]
        groups.append({"params": matrices, "weight_decay": settings.weight_decay, "momentum": settings.momentum})
        return MuonAndAdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)

    def train_step(self, step: int, micro_batches: Sequence[Batch[Tensor]], lr: float) -> StepResult:
        if not self._has_stepped:
            # The loader's pinning thread has set the default to 1. Autograd's thread, which starts now, would inherit
            # that, and compile every layer that it recomputes again, since compiled code is tied to the count.
            torch.set_num_threads(self._threads)
            self._has_stepped = True
        for group in self.deepspeed.basic_optimizer.param_groups:
            group["lr"] = lr
        data = self.topology.data
        counts = torch.stack([label_counts(batch) for batch in micro_batches]).sum(0)
        dist.all_reduce(counts, group=data)
        # A mean over the global batch, however it is cut. DeepSpeed then divides by the number of ranks.
        target_weight, pair_weight = data.size() * self.stage.loss_factor / counts.clamp(min=1)

        tallies = []
        for index, batch in enumerate(micro_batches):
            self._seed_dropout(step, index)
            losses = self.deepspeed(batch=batch)
            loss = losses.targets.sum() * target_weight + losses.sentence_pairs.sum() * pair_weight
            self.deepspeed.backward(loss, scale_wrt_gas=False)
            tallies.append(self.tally.of(batch, losses))
            if index < len(micro_batches) - 1:
                self.deepspeed.step()  # only counts the micro-batch
        norm, applied = self.stage.update()
        return StepResult(torch.stack(tallies).sum(0), norm, applied)

    @torch.no_grad()
    def evaluate(self, batch: Batch[Tensor], tally: Tally | None = None) -> Tensor:
        """The tally of a batch, with no dropout and no label smoothing. `tally` is for other tasks than training's."""
        self.deepspeed.eval()
        # Eager, or each shape of held-out batch would compile every layer again, and take longer than it saves.
        with torch.compiler.set_stance("force_eager"):
            losses = self.deepspeed(batch=batch)
        self.deepspeed.train()
        return (tally or self.tally).of(batch, losses)

    def close(self) -> None:
        """Lets go of what would outlive this engine, so that another can be built in its memory."""
        self.deepspeed.destroy()
        if self.settings.compiled:
            torch.compiler.reset()  # Dynamo keeps few graphs of one function, and each engine has its own shapes

    @contextlib.contextmanager
    def whole_weights(self) -> Iterator[Model]:
        """A model with the present weights, gathered once, so that each rank may run it as often as it likes.

        It is a twin that borrows them: ZeRO-3's hooks on the trained one would wait for every rank at each layer.
        """
        twin, packs = self._twin
        with self.stage.gathered(), contextlib.ExitStack() as loans, torch.no_grad():
            for pack in packs:
                loans.enter_context(pack.lent())
            yield twin

    @cached_property
    def _twin(self) -> tuple[Model, list[Pack]]:
        twin = self._build_empty_model().eval()
        attributes = remove_parameters(twin)
        return twin, [Pack(pack.spec, pack.flat, attributes) for pack in self.packs]

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        """Seeds dropout alike on all tensor-parallel ranks, which hold copies of one activation."""
        device = self.topology.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        seed = stable_hash(self.settings.seed, step, micro_batch, self.topology.data.rank())
        generator.manual_seed(seed)
        torch.default_generator.manual_seed(seed)
