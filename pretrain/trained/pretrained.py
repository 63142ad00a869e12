"""A trained model, wherever it is: in a run, a checkpoint, a Hugging Face folder or on the hub. Imports no torch."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import read_json
from unimass.data_tools.common.hub import fetch, revision_of_step
from unimass.data_tools.corpora.prepared import UNNAMED_LANGUAGE
from unimass.data_tools.corpora.unseen import TrainingData
from unimass.data_tools.objectives import SHIPPED_OBJECTIVES, AnyObjective, objective_from_section
from unimass.data_tools.objectives.facts import Facts
from unimass.data_tools.tokenization.base import BART_SPECIAL_PIECES, Tokenizer
from unimass.data_tools.tokenization.huggingface import JsonTokenizer
from unimass.data_tools.tokenization.layout import START, TextLayout
from unimass.data_tools.tokenization.loading import HUB_FILES, load_tokenizer
from unimass.model.config import ModelConfig
from unimass.model.huggingface.importing import CONFIG_FILE, GENERATION_FILE, read_folder
from unimass.model.huggingface.sentence_modules import MODULE_FILES, SENTENCE_FILES, SentenceModules
from unimass.model.huggingface.stock_weights import StockWeights
from unimass.pretrain.config.schedule import Schedule, ScheduleSettings
from unimass.pretrain.config.schema import Recipe
from unimass.pretrain.runs.checkpoint import FORMAT_VERSION, Checkpoint, CheckpointManifest, Progress
from unimass.pretrain.runs.run_folder import open_for_inference

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

TRAINING_FILE = "unimass.json"
MOST_PADDING = 1024  # rows of an embedding beyond its tokenizer's; more would mean that the tokenizer is the wrong one


class Training(BaseModel):
    """What generating and evaluating need to know of how a model was trained. An export keeps it in TRAINING_FILE."""

    objective: AnyObjective | None = None  # only a shipped one; of a user's, the facts are all that is known
    facts: Facts | None = None  # None for a model that unimass did not train
    rebuilds_text: bool | None = None  # only of such a model, once its tokenizer no longer tells
    sequence_length: int
    directions: list[tuple[str, str]] = []
    data_fingerprints: list[str] = []  # of all that it and its ancestors were trained on
    data_folders: dict[str, str | None] = Field(default={}, exclude=True)  # by fingerprint; no export has paths
    text_layout: TextLayout | None = None  # only in an export, for which it stands in for the checkpoint's
    sentence_modules: SentenceModules | None = None  # only of a model that came from sentence-transformers

    @field_validator("objective", mode="before")
    @classmethod
    def _leave_out_users_code(cls, section: Any) -> Any:
        """Leaves out an objective that is not shipped, and a mix with such a part."""
        if not isinstance(section, dict):
            return section
        if any(str(one.get("name")) not in SHIPPED_OBJECTIVES for one in (section, *section.get("parts", ()))):
            return None
        return objective_from_section(section)

    @model_validator(mode="after")
    def _derive_facts_that_were_not_stored(self) -> Self:
        if self.objective and not self.facts:
            self.facts = self.objective.facts(self.sequence_length)
        return self

    @classmethod
    def of(cls, manifest: CheckpointManifest) -> "Training":
        of_data = sorted({(data.languages[0], data.languages[-1]) for data in manifest.data if data.languages})
        folders = trained_on(manifest)
        return cls(
            objective=cast(Any, manifest.recipe["objective"]),
            facts=manifest.objective,
            rebuilds_text=manifest.rebuilds_text,
            sequence_length=manifest.recipe["data"]["sequence_length"],
            directions=manifest.directions or of_data,
            data_fingerprints=list(folders),
            data_folders=folders,
            sentence_modules=manifest.sentence_modules,
        )

    @property
    def data(self) -> TrainingData:
        return TrainingData(dict.fromkeys(self.data_fingerprints) | self.data_folders)


@dataclass(frozen=True)
class Pretrained:
    """A trained model's shape, tokenizer, record of training and weights. The tokenizer has its text layout."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    training: Training
    weight: Callable[[str], "Tensor | None"]  # gives a whole tensor by our name, or None if the model lacks it
    checkpoint: Checkpoint | None = None
    search: dict[str, Any] = field(default_factory=dict)  # what a Hugging Face folder stores for `generate`
    encloses_texts: bool = True  # whether such a folder's tokenizer puts a start and an end token around a text
    entries: int | None = None  # of that tokenizer; any further rows of the weights are padding, and never trained

    @classmethod
    def of(cls, name: str, checkpoint: Checkpoint) -> "Pretrained":
        """The model of a checkpoint that is already open."""
        config, tokenizer = checkpoint.manifest.model, load_tokenizer(checkpoint.folder)
        tokenizer = tokenizer.laid_out(text_layout_of(config, tokenizer), config.languages)
        return cls(name, config, tokenizer, Training.of(checkpoint.manifest), checkpoint.tensor, checkpoint)

    @classmethod
    def open(cls, name: str, step: int | None = None, verify: bool = True) -> "Pretrained":
        """Opens a run (at `step`, or else at its newest), a checkpoint, a Hugging Face folder or a hub name.

        With a hub name, `step` names a milestone that `export` has pushed.
        """
        revision = revision_of_step(step) if step and not Path(name).exists() else None
        folder = fetch(name, [TRAINING_FILE, GENERATION_FILE, *HUB_FILES, *SENTENCE_FILES, *MODULE_FILES], revision)
        if not (folder / CONFIG_FILE).exists():
            return cls.of(name, open_for_inference(folder, step, verify))
        if step is not None and not revision:
            raise UserError(f"{name} is not a run; leave out {arg.step}")
        return cls._of_hugging_face(name, folder, revision)

    @classmethod
    def _of_hugging_face(cls, name: str, folder: Path, revision: str | None) -> "Pretrained":
        config, tokenizer, direction, search, encloses, entries = read_folder(folder, name)  # before fetching weights
        # Published models pad their vocabulary, or lack a row for a special token that they never use.
        without_rows = set(range(config.vocab_size, len(tokenizer))) - set(tokenizer.special)
        if without_rows or config.vocab_size - len(tokenizer) >= MOST_PADDING:
            raise UserError(
                f"{name} has weights for {config.vocab_size:,} tokens, but a tokenizer of {len(tokenizer):,}"
            )
        if not any(fetch(name, ["*.safetensors", "*.index.json"], revision).glob("model*.safetensors")):
            fetch(name, ["pytorch_model*.bin"], revision)
        if (path := folder / TRAINING_FILE).exists():
            training = _read_training(path)
            config = config.model_copy(update={"text_layout": training.text_layout})
        else:
            training = Training(sequence_length=config.max_positions, directions=[direction] if direction else [])
            training.sentence_modules = SentenceModules.read(folder, config.max_positions)
        weights, text_layout = StockWeights(folder, config), text_layout_of(config, tokenizer)
        languages = tuple(text_layout.languages) or config.languages
        found = {"vocab_size": len(tokenizer), "languages": languages, "tied_output": weights.has_tied_output()}
        tokenizer = tokenizer.laid_out(text_layout, languages)
        config = config.model_copy(update=found)
        return cls(name, config, tokenizer, training, weights, search=search, encloses_texts=encloses, entries=entries)

    def manifest_for(self, config: ModelConfig) -> CheckpointManifest:
        """The manifest for `write_weights_only` of a model that is made from this one, with its record of training.

        An imported model is recorded as a run of no steps.
        """
        if self.checkpoint:
            manifest = self.checkpoint.manifest.model_copy(deep=True)
            manifest.progress.best = None
            return manifest.model_copy(update={"format_version": FORMAT_VERSION, "model": config, "kept_as": None})
        training = self.training
        objective = training.model_dump(mode="json")["objective"] or {"name": "unknown"}
        known = {"objective": objective, "data": {"sequence_length": training.sequence_length}}
        return CheckpointManifest(
            progress=Progress(schedule=Schedule.plan(ScheduleSettings(), 0)),
            model=config,
            recipe={section: known.get(section, {}) for section in Recipe.model_fields},
            data=[],
            files={},
            trained_on=training.data.folders,
            objective=training.facts,
            rebuilds_text=None if training.facts else self.rebuilds_text,
            lacks_head=self.lacks_head,
            directions=training.directions,
            wrecked=False,
            sentence_modules=training.sentence_modules,
        )

    @property
    def sentence_embedding(self) -> SentenceModules:
        """How a text's vector is made: by the modules that the model came with, or else as the mean of its slots."""
        usual = SentenceModules.mean_pooling(self.config.hidden_size, self.training.sequence_length)
        return self.training.sentence_modules or usual

    @property
    def is_fine_tuned(self) -> bool:
        """Whether unimass trained it on pairs."""
        return bool(self.training.facts and self.training.facts.pair_limits)

    @property
    def rebuilds_text(self) -> bool:
        """Whether it was pre-trained as BART is, to generate the whole of a text and not a span of it."""
        if self.training.facts:
            return self.training.facts.rebuilds_text
        if self.training.rebuilds_text is not None:
            return self.training.rebuilds_text
        # The first exports had no record of their training, and are known by their SentencePiece file.
        return self.config.has_decoder and isinstance(self.tokenizer, JsonTokenizer)

    @property
    def continues_by_next_token(self) -> bool:
        """Whether it continues a text as a decoder does, with no [MASK]: it is one, or has gone on training as one."""
        members = self.training.objective.members if self.training.objective else ()
        trains_so = any(getattr(one, "next_token", False) and getattr(one, "left_to_right", 0) for one in members)
        return self.config.causal or (self.config.block == "llama" and trains_so)

    @property
    def before_a_prompt(self) -> tuple[int, ...]:
        """The tokens that it reads before a text which it continues so."""
        return self.tokenizer.special.of_a_prompt if self.config.causal else (self.tokenizer.start,)

    def refuse_unadapted_decoder(self, use: str) -> None:
        """Raises a UserError for a decoder as it was published, which would do nonsense in place of `use`."""
        if self.config.causal:
            remedy = f"first train it with the recipe unilm-from-decoder and {arg.init_from}"
            raise UserError(f"{self.name} is a decoder, which only continues texts; to {use}, {remedy}")

    @property
    def writes_whole_texts(self) -> bool:
        return self.is_fine_tuned or self.rebuilds_text

    @property
    def first_span_input(self) -> int | None:
        """The token that MASS's decoder is fed before a span, or None if that is the token before it in the text."""
        starts_from_mask = self.training.facts and self.training.facts.starts_from_mask
        return self.tokenizer.special.mask if starts_from_mask else None

    @property
    def _trained_directions(self) -> list[tuple[str, str]]:
        trained = [pair for pair in self.training.directions if UNNAMED_LANGUAGE not in pair]
        names_directions = any(source != target for source, target in trained)  # earlier releases stored languages
        if self.training.facts and self.training.facts.translates_own_rows and not names_directions:
            return [(one, other) for one, _ in trained for _, other in trained if one != other] or trained
        return trained

    def warn_if_untrained(self, direction: tuple[str, str]) -> None:
        """Warns if the model was fine-tuned to translate, but not in this direction."""
        trained = self._trained_directions
        if self.config.has_decoder and self.is_fine_tuned and trained and direction not in trained:
            known = ", ".join(map(" to ".join, trained))
            log.warning("%s was fine-tuned on %s, and not on %s to %s", self.name, known, *direction)

    def directions(self, source: str | None, target: str | None) -> list[tuple[str, str]]:
        """The pairs of languages that fit `source` and `target`, of which None fits any. The list is never empty.

        If the model was trained in some of them, only those are returned.
        """
        if not self.config.has_decoder:
            if source or target:
                raise UserError(f"UniLM has no language embedding; leave out {arg.source_lang} and {arg.target_lang}")
            return [(UNNAMED_LANGUAGE, UNNAMED_LANGUAGE)]
        languages, trained = self.config.languages, self._trained_directions
        if languages != (UNNAMED_LANGUAGE,):
            possible = [(one, other) for one in languages for other in languages]
        else:  # an export has its one direction in its position embeddings, and BART takes any
            possible = trained or [(source or UNNAMED_LANGUAGE, target or UNNAMED_LANGUAGE)]
        for pairs in (trained, possible):
            if fitting := [(one, other) for one, other in pairs if source in (None, one) and target in (None, other)]:
                return fitting
        known = "only {} to {}".format(*possible[0]) if len(possible) == 1 else f"the languages {', '.join(languages)}"
        raise UserError(f"{self.name} has {known}, not {source or 'any'} to {target or 'any'}")

    def language_ids(self, direction: tuple[str, str]) -> tuple[int, int]:
        """The ids of a direction's two languages. A model with one unnamed language takes it for any."""
        source, target = (
            self.config.languages.index(name) if name in self.config.languages else 0 for name in direction
        )
        return source, target

    @cached_property
    def lacks_head(self) -> bool:
        """Whether it was saved for another task, or made from such a model, and so cannot predict tokens."""
        if self.checkpoint:
            return self.checkpoint.manifest.lacks_head
        config = self.config
        of_head = ["transform.weight"] if config.transform_widths else ["head.weight"] * (not config.tied_output)
        return any(self.weight(name) is None for name in of_head)

    def refuse_without_head(self) -> None:
        if self.lacks_head:
            raise UserError(f"{self.name} was saved without its output head; train one, or take a masked-LM folder")

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raises a UserError if the ids of data that was prepared with `tokenizer` mean something else to the model."""
        if difference := self.tokenizer.difference_from(tokenizer):
            remedy = f"prepare it again with {arg.tokenizer} {self.name}"
            remedy += ", or give the model the data's tokenizer with `unimass transplant`"
            raise UserError(f"the data's tokenizer does not match the weights of {self.name} ({difference}); {remedy}")


def trained_on(manifest: CheckpointManifest, followed: Collection[Path] = ()) -> dict[str, str | None]:
    """The corpora that a checkpoint's run and its ancestors have read: the folder of each, if known, by fingerprint.

    Earlier releases recorded only the run's own, so their ancestors are followed, as far as those still exist.
    """
    if manifest.trained_on is not None:
        return manifest.trained_on
    folders: dict[str, str | None] = {}
    parents = [manifest.continued_from.checkpoint] if manifest.continued_from else []
    for path in map(Path, filter(None, [manifest.initialized_from, *manifest.averaged, *parents])):
        if path.parent.name == "checkpoints" and not path.exists():  # its run has pruned it
            path = path.parent.parent
        if path.is_absolute() and path not in followed:  # any other is a name on the hub
            with suppress(UserError, OSError):
                if (path / TRAINING_FILE).exists():
                    folders = _read_training(path / TRAINING_FILE).data.folders | folders
                else:
                    ancestor = open_for_inference(path, verify=False, best=False)
                    folders |= trained_on(ancestor.manifest, [*followed, path])
    read_earlier = manifest.progress.place.fingerprints if manifest.progress.place else []
    return dict.fromkeys(read_earlier) | folders | {data.fingerprint: data.folder for data in manifest.data}


def text_layout_of(config: ModelConfig, tokenizer: Tokenizer) -> TextLayout:
    """The text layout that a model was trained with.

    Formats 1 and 2 did not store it. Their decoders started from `</s> <s>` if the tokenizer spelled its special
    tokens as BART's does, and everything else had the default one.
    """
    if config.text_layout:
        return config.text_layout
    spellings = tuple(tokenizer.pieces[token] for token in tokenizer.special)
    if config.has_decoder and isinstance(tokenizer, JsonTokenizer) and spellings == BART_SPECIAL_PIECES:
        return TextLayout(
            pair_separators=2, marks_second_text=False, decoder_start=(tokenizer.special.separator, START)
        )
    return TextLayout()


def _read_training(path: Path) -> Training:
    try:
        return Training.model_validate(read_json(path))
    except ValidationError:
        raise UserError(f"{path} is damaged; export the run again, or remove that file") from None
