"""A setup, its ranks and its folder, checked against each other before any rank starts. Imports no torch."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from unimass.data_tools.batches.split import Batching
from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.extras import METRICS, require_packages
from unimass.model.tensors import parameter_count
from unimass.pretrain.config.deepspeed import DeepSpeedConfig
from unimass.pretrain.config.schema import Recipe
from unimass.pretrain.config.stages import DROPOUT_KEYS
from unimass.pretrain.jobs.continuing import refuse_continuing, refuse_unfinished_warm_ups
from unimass.pretrain.jobs.training_setup import TrainingSetup
from unimass.pretrain.metrics.learning import what_loss_includes
from unimass.pretrain.runs.checkpoint import CheckpointManifest
from unimass.pretrain.runs.run_folder import RunFolder
from unimass.pretrain.trained.pretrained import Pretrained

log = logging.getLogger(__name__)

# These decide the model, the optimizer's state, the order of the data or the schedule, so a stage keeps them for life.
FIXED_KEYS = (
    "model.",
    "objective.",
    "schedule.",
    "optimizer.name",
    "data.sequence_length",
    "data.batch_rows",
    "data.temperature",
    "train.seed",
)
OBJECTIVE_CODE = "code"  # among the changes of a resumed run, the one that no recipe key stands for


@dataclass(kw_only=True)
class Job(TrainingSetup):
    """One start of `unimass train`: what one stage is to train, on how many ranks, and into which run folder."""

    run: RunFolder
    ranks: int = 1
    stop_after: int | None = None
    profile: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        recipe, tp = self.recipe, self.recipe.parallel.tp
        if self.ranks % tp:
            raise UserError(
                f"{arg.tp} {tp} does not divide the number of ranks, {self.ranks}; start a multiple of {tp}"
            )
        if recipe.train.wandb_project:
            require_packages("train.wandb_project", ["wandb"], extra="wandb")
        if recipe.validation.metric != "loss":
            require_packages(f"validation.metric {recipe.validation.metric}", METRICS)
        self.batching = self._batching_of(recipe)
        self.deepspeed = DeepSpeedConfig.load(recipe, self.batching)

    def _batching_of(self, recipe: Recipe) -> Batching:
        return Batching(recipe.data.batch_rows, self.ranks // recipe.parallel.tp, recipe.parallel.micro_batch_rows)

    def ready_to_start(self) -> "Job":
        """The job of the stage at which the run starts or resumes, once its folder and all its stages are checked."""
        out = self.run.path
        if out.exists() and not out.is_dir():
            raise UserError(f"{arg.out} {out} is a file; name a folder")
        self.run.refuse_foreign_files()
        self._check_stages()
        if healthy := self.run.newest_healthy():
            return self.resuming(healthy.manifest)
        if newest := next(self.run.readable_checkpoints(), None):  # the run starts again, but is still that run
            if not newest.manifest.wrecked and not newest.has_optimizer_state:
                raise UserError(f"{out} has only checkpoints of weights alone; start a new run with {arg.init_from}")
            then = self._as_it_wrote(newest.manifest)
            then._refuse(then._forbidden_changes(newest.manifest))
        elif self.run.state() == "complete" and not self.run.steps():
            raise UserError(f"{out} holds the logs of a finished run with no checkpoint; choose another {arg.out}")
        elif checkpoint := self.origin.parents_checkpoint:
            self._check_continues(checkpoint.manifest)
        elif self.pretrained:
            self._warn_of_the_same_text(self.pretrained)
        self.course.refuse_vanished_stages()
        parents = self.origin.parents_checkpoint
        refuse_unfinished_warm_ups(self.course, parents.manifest if parents else None)
        return self.going_on_from(None)

    def going_on_from(self, manifest: CheckpointManifest | None) -> "Job":
        """The job of the stage that trains on from one of the run's checkpoints, or from the run's start.

        A run never returns to an earlier stage, even if a new length has moved the stages' ends.
        """
        step, stage = (manifest.progress.step, manifest.stage) if manifest else (self.first_step, 0)
        return self.in_stage(max(stage, self.course.stage_after(step)))

    def resuming(self, manifest: CheckpointManifest) -> "Job":
        """Like `going_on_from`, but raises a UserError that names the cause if the run has changed too much."""
        then = self._as_it_wrote(manifest)
        then._check_resumes(manifest)
        return then.going_on_from(manifest)

    def _as_it_wrote(self, manifest: CheckpointManifest) -> "Job":
        if manifest.stage >= len(self.course.stages):
            self._refuse([f"it has reached stage {manifest.stage + 1}, which the recipe no longer has"])
        if (ends := tuple(manifest.earlier_stage_ends)) != tuple(self.course.bounds[1 : len(ends) + 1]):
            return self.in_stage(manifest.stage, replace(self.course, past_ends=ends))
        return self.in_stage(manifest.stage)

    def _check_stages(self) -> None:
        course = self.course
        if not self.recipe.checkpoint.enabled and course.stage_after(self.first_step) != course.reached[-1]:
            raise UserError(
                "a stage ends with a save, so it needs checkpoint.enabled; for one stage, give --stages null"
            )
        self.check_other_stages()
        for number in course.distinct(lambda stage: (stage.recipe.data, stage.recipe.parallel, stage.recipe.optimizer)):
            recipe = course.stages[number].recipe
            DeepSpeedConfig.load(recipe, self._batching_of(recipe))

    def _check_continues(self, parent: CheckpointManifest) -> None:
        assert self.origin.parent
        step, reasons = parent.progress.step, []
        if self.mixture.tokenizer.fingerprint not in parent.files.values():
            reasons.append(
                f"the data has another tokenizer; prepare it with {arg.tokenizer} {self.origin.parent.run}, "
                f"or give {arg.init_from} the result of `unimass transplant`"
            )
        if change := self.recipe.changes_since(parent.recipe).get("optimizer.name"):
            reasons.append(
                f"{change}, which has no use for the other's state; to start it afresh, give {arg.init_from}"
            )
        if self.recipe.steps <= step:
            flag = arg.epochs if self.recipe.train.epochs else arg.tokens if self.recipe.train.tokens else arg.steps
            reasons.append(f"it is at step {step}, and {flag} counts from its start; ask for more")
        refuse_continuing(Path(self.origin.parent.run), reasons)

    def _warn_of_the_same_text(self, pretrained: Pretrained) -> None:
        for corpus in self.mixture.corpora:
            if corpus.fingerprint in pretrained.training.data_fingerprints:
                log.warning(
                    f"%s was trained on %s, and {arg.init_from} will read the same text again from its start; "
                    f"{arg.continue_from} goes on where a run stopped, and keeps its optimizer",
                    pretrained.name,
                    corpus.folder,
                )
                return

    def describe(self, device: str, precision: str, compiled: bool) -> str:
        """The lines that a job logs at its start, on its model, layout, batch and data."""
        model, batching, rows = self.model, self.batching, self.rows("train")
        lines = [
            f"{model.architecture}, {parameter_count(model):,} parameters, on {device}: "
            f"DP {batching.ranks} x TP {self.recipe.parallel.tp}, ZeRO-{self.deepspeed.stage}, "
            f"{precision}, {'compiled' if compiled else 'eager'}",
            f"{batching.global_rows} rows of {rows.shape.encoder_length} a step, "
            f"as {batching.micro_batches} x {batching.micro_rows} on each rank",
        ]
        if len(self.course.stages) > 1:
            steps = self.stage_steps
            lines.insert(
                0, f"stage {self.stage + 1} of {len(self.course.stages)}: steps {steps.start} to {steps.stop - 1}"
            )
        if self.origin.name:
            shape = f"{model.layers + model.decoder_layers} layers of {model.hidden_size}"
            lines.append(f"started from {self.origin.name}, so with its {shape}; {model.max_positions} positions")
        weighted = (task for task in rows.objective.tasks if getattr(rows.objective, task, 1) != 0)
        tasks = [*weighted, *["next_sentence"] * self.recipe.predicts_next_sentence]
        return "\n".join([*lines, self.describe_data(), f"the loss is {what_loss_includes(tasks)}"])

    def changes_since(self, manifest: CheckpointManifest) -> dict[str, str]:
        """What differs from the run that wrote a checkpoint, in words, by recipe key."""
        changes = self.recipe.changes_since(manifest.recipe)
        if manifest.objective_fingerprint != self.objective_fingerprint:
            changes[OBJECTIVE_CODE] = f"the code of objective {self.recipe.objective.name} has changed"
        return changes

    def _forbidden_changes(self, manifest: CheckpointManifest) -> list[str]:
        """In words, what a run must keep for life and this job has changed since a checkpoint."""
        changes = self.changes_since(manifest)
        # The positions follow the longest rows, which may be those of a stage that has not begun.
        free = [*DROPOUT_KEYS, *["model.max_positions"] * (len(self.course.stages) > 1)]
        refused = [text for key, text in changes.items() if key.startswith(FIXED_KEYS) and key not in free]
        if self.mixture.tokenizer.fingerprint not in manifest.files.values():
            refused.append("the tokenizer has changed")
        elif [record.fingerprint for record in manifest.data] != [record.fingerprint for record in self.data_records]:
            refused.append(f"the dataset has changed ({arg.data} was {', '.join(old.folder for old in manifest.data)})")
        elif not refused and not self.has_the_mix_of(manifest):
            refused.append(f"the weights of {arg.data} have changed")
        return refused

    def _refuse(self, reasons: list[str]) -> None:
        if reasons:
            found = "; ".join(reasons[:3])
            remedy = f"Undo that, or go on in another {arg.out} with {arg.continue_from} {self.run.path}"
            raise UserError(f"cannot resume {self.run.path}: {found}. {remedy}")

    def _check_resumes(self, manifest: CheckpointManifest) -> None:
        """Raises a UserError that names the cause, unless this job can go on from a checkpoint."""
        changes, refused = self.changes_since(manifest), self._forbidden_changes(manifest)
        step, schedule = manifest.progress.step, manifest.progress.schedule
        if self.recipe.steps < step:
            refused.append(f"it is at step {step}, past {arg.steps} {self.recipe.steps}")
        elif self.stage_steps.stop - 1 > step and schedule.steps == step and schedule.share(step) == 0:
            refused.append("its learning rate has decayed to 0, so more steps would change nothing")
        if (best := manifest.progress.best) and manifest.keeps_best:
            if not self.recipe.checkpoint.keep_best:
                refused.append(f"without checkpoint.keep_best it would remove its best checkpoint, of step {best.step}")
            elif best.scored_on != self.validation_fingerprint:
                refused.append(f"its best checkpoint, of step {best.step}, had other validation data or settings")
        self._refuse(refused)
        if OBJECTIVE_CODE in changes and self.recipe.recovery.accept_objective != self.objective_fingerprint:
            raise UserError(
                f"cannot resume {self.run.path}: {changes[OBJECTIVE_CODE]} since step {step} (its file, or the rows "
                f"that it makes). Undo that, or choose another {arg.out}, or go on with the new code by adding "
                f"{arg['recovery.accept_objective']} {self.objective_fingerprint}"
            )
