"""The training loop."""

import logging
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from data_tools.batch import Batch
from data_tools.errors import UserError
from data_tools.loader import load_batches
from pretrain.checkpoint import Checkpoint
from pretrain.checkpointer import Checkpointer
from pretrain.divergence import Rollback, batch_of_step
from pretrain.engine import Engine, StepResult
from pretrain.engine_state import EngineState
from pretrain.job import Job
from pretrain.monitor import Monitor
from pretrain.profiling import profiler
from pretrain.run_folder import State
from pretrain.signals import StopSignals
from pretrain.throughput import Throughput, peak_tflops
from pretrain.topology import Topology
from pretrain.validation import validate
from pretrain.watchdog import Watchdog

log = logging.getLogger(__name__)

GPU_LOADER_WORKERS = 2


@dataclass
class DivergedError(Exception):
    first_bad_step: int
    step: int


class Trainer:
    def __init__(self, job: Job, topology: Topology, signals: StopSignals, watchdog: Watchdog) -> None:
        self.job = job
        self.recipe = job.recipe
        self.topology = topology
        self.signals = signals
        self.watchdog = watchdog
        self.rows = job.rows("train")
        self.engine = Engine(job, topology)
        self.checkpointer = Checkpointer(job, topology, EngineState(self.engine))
        tflops = self.recipe.train.peak_tflops or peak_tflops(topology.device, self.engine.model.tokens.weight.dtype)
        self.throughput = Throughput(job.model, self.rows.shape, topology, tflops)
        self.monitor: Monitor | None = None
        self.unreported: list[StepResult] = []

    def run(self) -> None:
        run = self.job.run
        self._describe()
        self.topology.on_first_rank(run.remove_unfinished)
        checkpoint = self.checkpointer.newest_good()
        if checkpoint:
            self.job.check_resumes(checkpoint.manifest)
            changes = self.job.changes_since(checkpoint.manifest).values()
            log.info("; ".join([f"resuming from step {checkpoint.step}", *changes]))
            self.topology.on_first_rank(partial(run.set_aside_after, checkpoint.step, "damaged"))
        while True:
            try:
                state = self._train_from(checkpoint)
                break
            except DivergedError as divergence:
                checkpoint = self._roll_back(divergence)
        if not self.checkpointer.wait():
            raise UserError(f"step {self.progress.step} was not saved; make room in {run.path}, and run this again")
        self.topology.on_first_rank(lambda: self._conclude(state))

    def _train_from(self, checkpoint: Checkpoint | None) -> State:
        self.watchdog.expect_progress_within(self.recipe.recovery.startup_seconds)
        self.progress = progress = self.checkpointer.load(checkpoint)
        recorded = (
            batch
            for rollback in self.topology.on_first_rank(self.job.run.rollbacks)
            for batch in rollback.skipped_batches
        )
        progress.skipped_batches = sorted({*progress.skipped_batches, *recorded})
        self.topology.on_first_rank(lambda: self.job.run.set_state("running"))
        ending, _ = self._agree()
        if ending:
            return ending

        with ExitStack() as stack:
            if self.topology.rank == 0:
                self.monitor = stack.enter_context(
                    closing(Monitor(self.job.run.path, progress.step, self.recipe.train.steps))
                )
            batches = stack.enter_context(closing(self._batches()))
            step_profiler = stack.enter_context(profiler(self.job, self.topology))
            self.throughput.restart()
            for micro_batches in self.throughput.timing_waits(batches):
                progress.step += 1
                self.unreported.append(self.engine.train_step(progress.step, micro_batches, self._lr()))
                step_profiler()
                ending, save = self._agree()
                self.watchdog.expect_progress_within(self.recipe.recovery.hang_seconds)
                self._after_step(ending, save)
                if ending:
                    return ending
        raise AssertionError("the batches ran out before the last step")

    def _after_step(self, ending: State | None, save: bool) -> None:
        step, recipe = self.progress.step, self.recipe
        save = save or (ending is not None and recipe.checkpoint.enabled)
        validating = ending == "complete" or (step % recipe.validation.every_steps == 0)
        if not (save or ending or validating or step == 1 or step % recipe.train.log_every == 0):
            return
        figures = self._report()
        if validating:
            figures |= validate(self.job, self.engine)
        if self.monitor:
            self.monitor.record(step, figures)
        if save:
            self.checkpointer.save(self.progress)
        self.throughput.restart()

    def _batches(self) -> Generator[list[Batch[torch.Tensor]]]:
        device, workers = self.topology.device, self.recipe.data.workers
        if workers is None:
            workers = GPU_LOADER_WORKERS if device.type == "cuda" else 0
        steps = range(self.progress.step + 1, self.recipe.train.steps + 1)
        numbers = (batch_of_step(step, self.progress.skipped_batches) for step in steps)
        return load_batches(self.rows, self.job.batching, self.topology.data.rank(), numbers, device, workers)

    def _lr(self) -> float:
        return self.recipe.optimizer.lr * self.progress.schedule.share(self.progress.step)

    def _agree(self) -> tuple[State | None, bool]:
        """Whether to end here, and whether to save: if one rank has cause to, all do."""
        step = self.progress.step
        stop_file = self.topology.rank == 0 and self.job.run.stop_file.exists()
        stop, interrupt, save = self.topology.largest(stop_file, self.signals.received, self.checkpointer.is_due(step))
        if step == self.recipe.train.steps:
            return "complete", bool(save)
        if stop or (self.job.stop_after is not None and step >= self.job.stop_after):
            return "stopped", bool(save)
        return "interrupted" if interrupt else None, bool(save)

    def _report(self) -> dict[str, float]:
        """Bring the steps since the last report to the host, and judge each. The figures are the newest step's."""
        results, self.unreported, progress = self.unreported, [], self.progress
        tallies = torch.stack([result.tally for result in results])
        dist.all_reduce(tallies, group=self.topology.data)
        # Tensor-parallel ranks must reach one verdict, even if their kernels differ in the last bit.
        dist.all_reduce(tallies, dist.ReduceOp.MAX, self.topology.tensor)
        totals = [self.engine.tally.totals(tally) for tally in tallies.tolist()]
        for step, (result, total) in enumerate(zip(results, totals, strict=True), progress.step - len(results) + 1):
            progress.tokens += total.encoder_tokens + total.decoder_tokens
            progress.optimizer_steps += result.applied
            if not result.applied:
                log.warning("step %d was skipped: its gradient is not finite", step)
            if progress.health.observe(total.loss, result.applied, self.recipe.recovery):
                raise DivergedError(step - progress.health.bad_steps + 1, step)
        return {
            "loss": totals[-1].loss,
            "grad_norm": float(results[-1].grad_norm),
            "lr": self._lr(),
            **self.throughput.measure(totals),
            "tokens": progress.tokens,
            "skipped_steps": progress.step - progress.optimizer_steps,
            **{f"loss/{task}": loss for task, loss in totals[-1].by_task.items()},
        }

    def _roll_back(self, divergence: DivergedError) -> Checkpoint | None:
        self.checkpointer.wait()
        run, found = self.job.run, f"the run diverged at step {divergence.first_bad_step}"
        rollbacks = len(self.topology.on_first_rank(run.rollbacks))
        if rollbacks >= self.recipe.recovery.max_rollbacks or not self.recipe.checkpoint.enabled:
            raise UserError(
                f"{found}, after {rollbacks} roll-backs; lower --lr, or raise recovery.max_rollbacks with saving on"
            )
        # A step's loss is taken before its update, so the harm may have been done by the step before the first bad one.
        suspects = range(max(1, divergence.first_bad_step - 1), divergence.step + 1)
        # A checkpoint from that very step is a last resort, but better than starting again.
        checkpoint = self.checkpointer.newest_good(suspects[0] - 1) or self.checkpointer.newest_good(
            divergence.first_bad_step - 1
        )
        resumed_from = checkpoint.step if checkpoint else 0
        skipped = [batch_of_step(step, self.progress.skipped_batches) for step in suspects if step > resumed_from]
        rollback = Rollback(
            diverged_at_step=divergence.first_bad_step, resumed_from_step=resumed_from, skipped_batches=skipped
        )
        log.warning("%s; rolling back to step %d, and skipping %d batches", found, resumed_from, len(skipped))
        # In this order, a job that dies in between diverges again and makes the same choice.
        self.topology.on_first_rank(lambda: run.set_aside_after(resumed_from, "diverged"))
        self.topology.on_first_rank(lambda: run.record_rollback(rollback))
        return checkpoint

    def _conclude(self, state: State) -> None:
        self.job.run.set_state(state)
        self.job.run.stop_file.unlink(missing_ok=True)
        if bad_steps := self.progress.health.bad_steps:
            log.warning("the last %d steps were skipped, or had a loss well above the run's best", bad_steps)
        advice = "" if state == "complete" or not self.recipe.checkpoint.enabled else "; train again to resume"
        log.info("%s at step %d%s", state, self.progress.step, advice)

    def _describe(self) -> None:
        job, engine, batching = self.job, self.engine, self.job.batching
        log.info(
            "%s, %s parameters, on %s: DP %d x TP %d, ZeRO-%d, %s, %s",
            job.model.architecture, f"{job.model.parameter_count:,}", self.topology.device.type, batching.ranks,
            self.recipe.parallel.tp, engine.stage, engine.precision, "compiled" if engine.compiled else "eager",
        )  # fmt: skip
        log.info(
            "%d rows of %d a step, as %d x %d on each rank",
            batching.global_rows, self.rows.shape.encoder_length, batching.micro_batches, batching.micro_rows,
        )  # fmt: skip
        for record, source in zip(job.data_records, self.rows.blend.sources, strict=True):
            epochs = record.share * batching.global_rows * self.recipe.train.steps / source.per_epoch
            log.info(
                "%s: %s tokens, %.0f%% of the rows, %.2f epochs",
                record.folder,
                f"{record.tokens:,}",
                100 * record.share,
                epochs,
            )
