"""A recipe, its data and its folder, checked against each other before any rank starts. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from data_tools.batching import Batching
from data_tools.corpus import Split
from data_tools.errors import UserError
from data_tools.rows import Mixture, Rows
from data_tools.tokenizer import MODEL_FILE
from model.config import ModelConfig
from pretrain.checkpoint import DataRecord, Manifest
from pretrain.deepspeed_config import DeepSpeedConfig
from pretrain.recipe import Recipe
from pretrain.run_folder import RunFolder

# These decide the model, the order of the data or the schedule, so a run keeps them for life.
FIXED_KEYS = ("model.", "objective.", "schedule.", "data.sequence_length", "data.batch_rows", "train.seed")
FREE_KEYS = ("model.dropout", "model.attention_dropout")
VALIDATION_SEED = 0  # every run is scored on the same examples


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    mixture: Mixture
    run: RunFolder
    ranks: int
    batching: Batching
    deepspeed: DeepSpeedConfig
    stop_after: int | None = None
    profile: bool = False

    @classmethod
    def check(
        cls,
        recipe: Recipe,
        data: Sequence[str],
        out: Path,
        ranks: int,
        stop_after: int | None = None,
        profile: bool = False,
    ) -> "Job":
        tp = recipe.parallel.tp
        if ranks % tp:
            raise UserError(f"--tp {tp} does not divide the number of ranks, {ranks}; start a multiple of {tp}")
        if out.exists() and not out.is_dir():
            raise UserError(f"--out {out} is a file; name a folder")
        batching = Batching(recipe.data.batch_rows, ranks // tp, recipe.parallel.micro_batch_rows)
        deepspeed = DeepSpeedConfig.load(recipe, batching)
        job = cls(recipe, Mixture.open(data), RunFolder(out), ranks, batching, deepspeed, stop_after, profile)
        if newest := next(job.run.readable_checkpoints(), None):
            job.check_resumes(newest.manifest)
        elif job.run.state() == "complete" and not job.run.steps():
            raise UserError(f"{out} holds the logs of a finished run with no checkpoint; choose another --out")
        return job

    @cached_property
    def model(self) -> ModelConfig:
        vocab_size = len(self.mixture.tokenizer)
        return ModelConfig(**self.recipe.model.model_dump(), vocab_size=vocab_size, languages=self.mixture.languages)

    def rows(self, split: Split) -> Rows:
        seed = self.recipe.train.seed if split == "train" else VALIDATION_SEED
        return Rows(self.mixture, split, self.recipe.objective, self.recipe.data.sequence_length, seed)

    @cached_property
    def data_records(self) -> list[DataRecord]:
        return [
            DataRecord(
                folder=str(corpus.folder), fingerprint=corpus.fingerprint, tokens=corpus.manifest.tokens, share=share
            )
            for corpus, share in zip(self.mixture.corpora, self.rows("train").blend.shares, strict=True)
        ]

    def describe(self, device: str, precision: str, compiled: bool) -> str:
        model, batching, rows = self.model, self.batching, self.rows("train")
        lines = [
            f"{model.architecture}, {model.parameter_count:,} parameters, on {device}: "
            f"DP {batching.ranks} x TP {self.recipe.parallel.tp}, ZeRO-{self.deepspeed.stage}, "
            f"{precision}, {'compiled' if compiled else 'eager'}",
            f"{batching.global_rows} rows of {rows.shape.encoder_length} a step, "
            f"as {batching.micro_batches} x {batching.micro_rows} on each rank",
        ]
        for data, windows in zip(self.data_records, rows.blend.sources, strict=True):
            epochs = data.share * batching.global_rows * self.recipe.train.steps / windows.per_epoch
            lines.append(f"{data.folder}: {data.tokens:,} tokens, {data.share:.0%} of the rows, {epochs:.2f} epochs")
        return "\n".join(lines)

    def changes_since(self, manifest: Manifest) -> dict[str, str]:
        """Recipe keys whose value differs. A key that the checkpoint's release lacked counts at its default."""
        before, now = Recipe.model_validate(manifest.recipe).flat(), self.recipe.flat()
        return {key: f"{key} was {before.get(key)}, is now {now[key]}" for key in now if before.get(key) != now[key]}

    def check_resumes(self, manifest: Manifest) -> None:
        changes = self.changes_since(manifest)
        refused = [text for key, text in changes.items() if key.startswith(FIXED_KEYS) and key not in FREE_KEYS]
        if manifest.files[MODEL_FILE] != self.mixture.tokenizer.fingerprint:
            refused.append("the tokenizer has changed")
        elif [record.fingerprint for record in manifest.data] != [record.fingerprint for record in self.data_records]:
            refused.append(f"the dataset has changed (--data was {', '.join(old.folder for old in manifest.data)})")
        elif not refused and not all(
            math.isclose(old.share, new.share) for old, new in zip(manifest.data, self.data_records, strict=True)
        ):
            refused.append("the weights of --data have changed")
        step, schedule = manifest.progress.step, manifest.progress.schedule
        if self.recipe.train.steps < step:
            refused.append(f"it is at step {step}, past --steps {self.recipe.train.steps}")
        elif self.recipe.train.steps > step and schedule.steps == step and schedule.share(step) == 0:
            refused.append("its learning rate has decayed to 0, so more steps would change nothing")
        if refused:
            raise UserError(
                f"cannot resume {self.run.path}: {'; '.join(refused[:3])}. Undo that, or choose another --out"
            )
