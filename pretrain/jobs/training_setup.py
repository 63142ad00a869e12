"""A recipe, its data and its starting model, checked against each other. Imports no torch."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, permutations
from typing import Self

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import json_checksum
from unimass.data_tools.common.randomness import stable_hash
from unimass.data_tools.corpora.mixture import Mixture
from unimass.data_tools.corpora.prepared import Corpus, Split
from unimass.data_tools.corpora.unseen import TrainingData
from unimass.data_tools.loading.rows import Rows
from unimass.data_tools.loading.sources import Cursor, Place, source_keys
from unimass.data_tools.objectives import MixedObjective, SupervisedObjective
from unimass.data_tools.objectives.base import Objective
from unimass.data_tools.sampling.blend import Blend
from unimass.model.config import ModelConfig
from unimass.model.flops import Work
from unimass.pretrain.config.schema import Recipe
from unimass.pretrain.config.stages import Stage, steps_to_read
from unimass.pretrain.jobs.course import Course, data_of
from unimass.pretrain.jobs.objective_trial import try_users_objective
from unimass.pretrain.runs.checkpoint import CheckpointManifest, DataRecord, Progress
from unimass.pretrain.trained.origin import Origin
from unimass.pretrain.trained.pretrained import Pretrained

VALIDATION_SEED = 0  # every run is scored on the same examples
WORK_SAMPLE_ROWS = 128


@dataclass
class TrainingSetup:
    """What is to be trained in one stage, and on what. It holds all that does not depend on the ranks or the folder.

    Making one raises a UserError if its parts do not go together, and turns its length into steps.
    """

    recipe: Recipe
    mixture: Mixture
    origin: Origin = field(default_factory=Origin)
    validation_mixture: Mixture | None = None
    course: Course = field(default_factory=lambda: Course([]))  # by default, this stage is all of it
    stage: int = 0
    validates_on_all: bool = False  # even on what is training text
    training_data: TrainingData | None = None  # of all stages and ancestors; the stages share it, and what it has read

    def __post_init__(self) -> None:
        if not self.course.stages:
            self.course = Course([Stage(self.recipe)], languages=self.mixture.languages)
        self.training_data = self.training_data or TrainingData(self.origin.trained_on | self.course.folders)
        self.validates_on_all |= self.origin.validates_on_all
        self._check_data()
        with self.recipe.objective.reporting_lines():
            self.objective_facts = self.rows("train").facts
            self.objective_fingerprint = self._try_users_objectives()
        if (
            (parent := self.origin.parent)
            and (checkpoint := self.origin.parents_checkpoint)
            and not parent.place.cursors
        ):
            place = self.place_of(checkpoint.manifest)
            self.origin = replace(self.origin, parent=parent.model_copy(update={"place": place}))
        if not self.recipe.train.steps:
            in_tokens = self.recipe.train.tokens
            steps = self.course.steps_of_tokens(self.origin.parent) if in_tokens else self._steps_of_epochs()
            self.recipe, self.course = self.recipe.with_steps(steps), self.course.with_steps(steps)
        self.rows("train").planned_rows = self.recipe.steps * self.recipe.data.batch_rows

    def in_stage(self, number: int, course: Course | None = None) -> Self:
        """The same for another stage, or for another version of the course."""
        if number == self.stage and not course:
            return self
        course = course or self.course
        mixture = self.mixture if number == self.stage else course.mixture(number)
        return replace(self, recipe=course.stages[number].recipe, mixture=mixture, course=course, stage=number)

    def check_other_stages(self) -> None:
        """Raises a UserError now, if the data and the objective of some stage do not go together."""

        def what_is_checked(stage: Stage) -> object:
            recipe = stage.recipe
            cutting = recipe.objective, recipe.data.sequence_length, recipe.data.temperature
            return stage.corpora, cutting, recipe.validation, recipe.checkpoint.keep_best

        for number in self.course.distinct(what_is_checked):
            try:
                self.in_stage(number)
            except UserError as error:
                raise UserError(f"stage {number + 1}: {error}") from None

    @property
    def first_step(self) -> int:
        """The step after which the run starts: 0, unless it continues another."""
        return self.origin.parent.step if self.origin.parent else 0

    @property
    def stage_steps(self) -> range:
        """The steps of this stage that are the run's own."""
        start, end = self.course.bounds[self.stage : self.stage + 2]
        return range(max(start, self.first_step) + 1, end + 1)

    @property
    def schedule_end(self) -> int:
        return self.course.schedule_end(self.stage)

    def _steps_of_epochs(self) -> int:
        """The length at which the run, with what its parent read, has taken `train.epochs` of this stage's data."""
        rows, data, parent = self.rows("train"), self.recipe.data, self.origin.parent
        assert self.recipe.train.epochs
        wanted = math.ceil(self.recipe.train.epochs * rows.per_epoch / data.batch_rows) * data.batch_rows
        cursors = parent.place.cursors if parent else {}
        read = sum(
            cursors[one.key].rows_read_of(one, data.sequence_length) for one in rows.sources if one.key in cursors
        )
        return steps_to_read(self.course.stages, (wanted - read) * data.sequence_length, self.first_step)

    @cached_property
    def slots_in_a_pass(self) -> int:
        """The slots of the rows that hold the corpora of all stages, each once."""
        sizes = {
            source.corpus.fingerprint: source.rows.per_epoch * setup.recipe.data.sequence_length
            for setup in map(self.in_stage, self.course.distinct(data_of))
            for source in setup.rows("train").sources
        }
        return sum(sizes.values())

    def passes_up_to(self, last_step: int) -> float:
        """How often the run's own steps, up to this one, read the corpora of all stages."""
        bounds = (min(max(bound, self.first_step), last_step) for bound in self.course.bounds)
        spans = zip(self.course.stages, pairwise(bounds), strict=True)
        return sum((end - start) * stage.slots_per_step for stage, (start, end) in spans) / self.slots_in_a_pass

    def epochs_of_sources(self, steps: int) -> list[float]:
        """How often this many steps of the stage read each source of its training rows."""
        rows, count = self.rows("train"), steps * self.recipe.data.batch_rows
        return [share * count / one.rows.per_epoch for one, share in zip(rows.sources, rows.blend.shares, strict=True)]

    def has_the_mix_of(self, manifest: CheckpointManifest) -> bool:
        """Whether a checkpoint was trained on these corpora, in these shares."""
        return len(manifest.data) == len(self.data_records) and all(
            old.fingerprint == new.fingerprint and math.isclose(old.share, new.share)
            for old, new in zip(manifest.data, self.data_records, strict=True)
        )

    def place_of(self, manifest: CheckpointManifest) -> Place:
        """Where a checkpoint's run was in its data. For one of an earlier release, that follows from its shares."""
        if manifest.progress.place:
            return manifest.progress.place
        data, seed, batch = manifest.recipe["data"], manifest.recipe["train"]["seed"], manifest.progress.next_batch
        # The stored shares are rounded, which can move a corpus by a row.
        blend = (
            self.rows("train").blend if self.has_the_mix_of(manifest) else Blend([], [r.share for r in manifest.data])
        )
        keys = source_keys([record.fingerprint for record in manifest.data])
        cursors = {
            keys[number]: Cursor(seed=stable_hash(seed, number), rows=rows, row_length=data["sequence_length"])
            for number, rows in enumerate(blend.counts_before(batch * data["batch_rows"]))
        }
        return Place(batch=batch, cursors=cursors)

    def _try_users_objectives(self) -> str | None:
        """Checks the objectives that are a user's own, and returns their fingerprint, or None if all are shipped."""
        objective, seed = self.recipe.objective, self.recipe.train.seed
        trials = (
            self.rows("train") if member is objective else self._cut(self.mixture.of_part(part), "train", member, seed)
            for part, member in enumerate(objective.members)
            if member.user_code
        )
        return "-".join(try_users_objective(rows, self.model) for rows in trials) or None

    def _check_data(self) -> None:
        self.origin.check_tokenizer(self.mixture.tokenizer)
        if self.origin.parents_checkpoint or not self.origin.resumed:  # a run that has begun keeps its data
            held_out = self.validation_mixture.corpora if self.validation_mixture else ()
            first = self.course.mixture(0) if self.stage else self.mixture
            first.check_encodes_alike([*self.mixture.corpora, *held_out])
        for corpus in self.mixture.corpora:
            if not corpus.documents("train").token_count:
                remedy = f"prepare it with more text or with {arg.validation_share} 0, or leave it out"
                raise UserError(f"{corpus.folder} has nothing to train on: its training split is empty; {remedy}")
        if any(self.mixture.weights or ()) and self.recipe.data.temperature != 1:
            raise UserError(f"give weights to {arg.data}, or a data.temperature, not both")
        if self.recipe.objective.translates_own_rows and len(self.mixture.languages) < 2:
            found = ", ".join(self.mixture.languages)
            raise UserError(
                f"back-translation needs {arg.data} in two languages or more, not {found}; prepare with {arg.lang}"
            )
        if self.recipe.objective.translates_own_rows and self.new_languages:
            start = self.origin.parent.run if self.origin.parent else self.origin.name
            lacking = f"{start} has no language {self.new_languages[0]}"
            raise UserError(
                f"{lacking}; back-translation starts from a run (not an export) that was pre-trained on both"
            )
        if self.validation_mixture and not self.validation_mixture.tokenizer.matches(self.mixture.tokenizer):
            raise UserError(f"{arg.data} and {arg.validation_data} have different tokenizers; prepare both with one")
        self._refuse_validating_on_training_text()
        if (metric := self.recipe.validation.metric) != "loss" and not self.validation_pairs:
            raise UserError(
                f"validation.metric {metric} needs held-out pairs; give {arg.validation_data} that has some"
            )
        if (self.recipe.checkpoint.keep_best or self.recipe.validation.patience) and not self.rows(
            "validation"
        ).sources:
            raise UserError(
                f"checkpoint.keep_best and validation.patience need held-out data; give {arg.validation_data}"
            )

    def _refuse_validating_on_training_text(self) -> None:
        for corpus in self._unseen if self.validation_mixture and not self.validates_on_all else ():
            if not corpus.count():
                found = f"all of {arg.validation_data} {corpus.folder} is training text"
                raise UserError(f"{found}; give other text, or prepare {arg.data} with a {arg.validation_share}")

    @property
    def pretrained(self) -> Pretrained | None:
        return self.origin.pretrained

    @cached_property
    def model(self) -> ModelConfig:
        """The config of the model to train: the recipe's shape, with the data's vocabulary and languages."""
        vocab_size, languages = len(self.mixture.tokenizer), self.origin.languages(self.course.languages)
        on_pairs = any(one.needs_pairs for stage in self.course.stages for one in stage.recipe.objective.members)
        inherited = self.origin.inherited(self.recipe.model, self.mixture.tokenizer, on_pairs)
        return ModelConfig(**self.recipe.model.model_dump(), **inherited, vocab_size=vocab_size, languages=languages)

    @property
    def new_languages(self) -> list[str]:
        """The data's languages that the starting model has no embedding for. Only a model with a decoder has any."""
        origin = self.origin.config
        if origin is None or not origin.has_decoder:
            return []
        return [language for language in self.model.languages if language not in origin.languages]

    @cached_property
    def translated_languages(self) -> tuple[int, ...]:
        """The ids of the languages that back-translation goes between, or () if the objective has none."""
        if not self.recipe.objective.translates_own_rows:
            return ()
        return tuple(map(self.model.languages.index, self.mixture.languages))

    def rows(self, split: Split) -> Rows:
        """The rows to train on, or to validate on."""
        return self._rows[split]

    @cached_property
    def row_work(self) -> Work:
        """The mean work of a training row, in a sample from the middle of the stage."""
        first = sum(self.course.bounds[self.stage : self.stage + 2]) // 2 * self.recipe.data.batch_rows
        sample = self.rows("train").batch(range(first, first + WORK_SAMPLE_ROWS))
        return Work(*(int(total) / WORK_SAMPLE_ROWS for total in Work.of(sample, self.model.window)))

    def _cut(self, mixture: Mixture, split: Split | None, objective: Objective, seed: int) -> Rows:
        data, languages, layout = self.recipe.data, self.model.languages, self.model.text_layout
        length, cuts_longest = data.sequence_length, self.origin.cuts_longest
        return Rows(mixture, split, objective, length, seed, languages, data.temperature, layout, cuts_longest)

    @cached_property
    def _rows(self) -> dict[Split, Rows]:
        scored = self._held_out if self.validates_on_all else replace(self._held_out, corpora=self._unseen)
        return {
            "train": self._cut(self.mixture, "train", self.recipe.objective, self.recipe.train.seed),
            "validation": self._cut(scored, self.validation_split, self._scoring, VALIDATION_SEED),
        }

    @cached_property
    def _scoring(self) -> Objective:
        """The objective of the validation rows."""
        objective = self.recipe.objective
        on_pairs = self.validation_mixture and self.validation_mixture.corpora[0].holds_pairs
        # A model that only copies has a fine round-trip loss, so real pairs are the better test of back-translation.
        if on_pairs and objective.translates_own_rows and not any(member.needs_pairs for member in objective.members):
            return SupervisedObjective()
        return objective

    @cached_property
    def _held_out(self) -> Mixture:
        """The corpora that are given for validation, whatever is trained on."""
        if self.validation_mixture and isinstance(self._scoring, MixedObjective):
            return self._scoring.share_out(self.validation_mixture)
        return self.validation_mixture or self.mixture

    @cached_property
    def _unseen(self) -> list[Corpus]:
        """Each of those, without what any stage or ancestor of the run trains on."""
        assert self.training_data
        return [self.training_data.unseen(corpus, self.validation_split) for corpus in self._held_out.corpora]

    def trained_on(self, progress: Progress) -> dict[str, str | None]:
        """What a checkpoint records of the corpora that the run and its ancestors have read."""
        read = progress.place.fingerprints if progress.place else []
        return self.origin.trained_on | {key: folder for key, folder in self.course.folders.items() if key in read}

    @property
    def validation_split(self) -> Split | None:
        """The split of the validation corpora that is scored. Of `--validation-data` it is None: all that is left."""
        return None if self.validation_mixture else "validation"

    @property
    def validation_pairs(self) -> list[Corpus]:
        """The validation corpora that hold pairs, each once."""
        corpora = (source.corpus for source in self.rows("validation").sources)
        return list({corpus.fingerprint: corpus for corpus in corpora if corpus.holds_pairs}.values())

    @property
    def validation_fingerprint(self) -> str:
        """A hash of what the value of `validation.metric` depends on, apart from the model."""
        settings = self.recipe.validation.model_dump(exclude={"every_steps", "first_step", "patience"})
        return json_checksum(settings | {"data": [source.key for source in self.rows("validation").sources]})[:16]

    @property
    def directions(self) -> list[tuple[str, str]]:
        """The pairs of languages between which the model is taught to write whole texts; none in pre-training."""
        found = {(pairs.languages[0], pairs.languages[1]) for pairs in self.mixture.corpora if pairs.holds_pairs}
        translated = {s.corpus.languages[0] for s in self.rows("train").sources if s.objective.translates_own_rows}
        return sorted(found | {pair for pair in permutations(self.mixture.languages, 2) if pair[1] in translated})

    @cached_property
    def data_records(self) -> list[DataRecord]:
        """What a checkpoint records of each corpus, so that a resume can tell if the data has changed."""
        return [
            DataRecord(
                folder=str(corpus.folder),
                fingerprint=corpus.fingerprint,
                tokens=corpus.documents().token_count,
                share=share,
                languages=corpus.languages,
            )
            for corpus, share in zip(self.mixture.corpora, self.rows("train").blend.shares, strict=True)
        ]

    def describe_data(self) -> str:
        """The lines that tell the user each corpus's size, share and epochs, and what is truncated."""
        lines, rows, passes = [], self.rows("train"), self.epochs_of_sources(len(self.stage_steps))
        for source, share, epochs in zip(rows.sources, rows.blend.shares, passes, strict=True):
            name = f"{source.corpus.folder}" + f" under {source.objective.name}" * (
                source.objective is not rows.objective
            )
            tokens = source.corpus.documents("train").token_count
            lines.append(f"{name}: {tokens:,} training tokens, {share:.0%} of the rows, {epochs:,.2f} epochs")
        if self.objective_facts.pair_limits:
            lines.append(self.rows("train").describe_truncation())
            if any(self.rows("validation").truncated):
                lines.append(f"in validation, {self.rows('validation').describe_truncation()}")
        lines += self._describe_training_text_in_validation()
        if self.new_languages:
            lines.append(f"languages that are new to the model: {', '.join(self.new_languages)}")
        return "\n".join(lines)

    def _describe_training_text_in_validation(self) -> list[str]:
        lines = []
        for corpus, unseen in zip(self._held_out.corpora, self._unseen, strict=True):
            if unseen is not corpus:
                given, left = (one.count(self.validation_split) for one in (corpus, unseen))
                found = f"{given - left:,} of the {given:,} validation {corpus.unit} of {corpus.folder}"
                fate = "scored all the same" if self.validates_on_all else "left out"
                lines.append(f"{found} are training text, and are {fate}")
        return list(dict.fromkeys(lines))
