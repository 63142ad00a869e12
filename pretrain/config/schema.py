"""Recipes: every setting of a run, typed and checked. The tables of docs/recipes.md are made from these fields."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.settings import Settings, dotted_fields
from unimass.data_tools.objectives import OBJECTIVES, AnyObjective
from unimass.data_tools.objectives.base import Objective
from unimass.model.config import ModelSettings
from unimass.pretrain.config.layers import (
    Tree,
    flatten,
)
from unimass.pretrain.config.schedule import ScheduleSettings

_POWERS = {"K": "e3", "M": "e6", "B": "e9", "G": "e9", "T": "e12"}


def _without_suffix(count: Any) -> Any:
    found = isinstance(count, str) and re.fullmatch(r"([\d._]+)([KMBGT])", count.upper())
    return found[1] + _POWERS[found[2]] if found else count


Beta = Annotated[float, Field(ge=0, lt=1)]
Tokens = Annotated[float, Field(gt=0, lt=2**62), BeforeValidator(_without_suffix)]  # such as 2e9, or 2B


class DataSettings(Settings):
    sequence_length: int = Field(default=512, ge=8, description="slots in a row")
    batch_rows: PositiveInt = Field(default=256, description="rows in a step, whatever the number of ranks")
    temperature: float = Field(
        default=1.0,
        ge=0.1,
        description="corpora without weights get rows in proportion to their size to the power of 1 / this",
    )
    workers: NonNegativeInt | None = Field(
        default=None, description="loader processes per rank; by default 2 on a GPU, and 0 on a CPU"
    )


class OptimizerSettings(Settings):
    name: Literal["adamw", "muon"] = Field(
        default="adamw", description="[`muon`](modern.md#muon) takes the layers' matrices, and leaves the rest to AdamW"
    )
    lr: NonNegativeFloat = Field(default=1e-4, description="the peak rate")
    momentum: Beta = Field(default=0.95, description="decay rate of Muon's momentum")
    betas: tuple[Beta, Beta] = Field(default=(0.9, 0.999), description="decay rates of AdamW's two moments")
    eps: PositiveFloat = Field(default=1e-6, description="added to AdamW's denominator")
    weight_decay: NonNegativeFloat = Field(default=0.01, description="not applied to biases and norms")
    clip: NonNegativeFloat = Field(default=1.0, description="largest gradient norm; 0 turns clipping off")


class TrainSettings(Settings):
    steps: PositiveInt | None = Field(default=None, description="the run's length")
    tokens: Tokens | None = Field(
        default=None, description="the run's length in the slots of its rows, such as `2e9` or `2B`"
    )
    epochs: PositiveFloat | None = Field(
        default=None, description="the run's length in passes over the data; any length replaces an inherited one"
    )
    seed: NonNegativeInt = Field(default=0, description="decides the weights, the data order and dropout")
    precision: Literal["fp32", "bf16", "fp16"] | None = Field(
        default=None,
        description="by default `bf16` on a GPU that has it, else `fp16` with loss scaling; `fp32` on a CPU",
    )
    compile: bool | None = Field(
        default=None, description="each layer, and the loss, as one graph; by default, on a GPU"
    )
    activation_checkpointing: bool = Field(default=False, description="recompute each layer in the backward pass")
    deterministic: bool = Field(
        default=False, description="deterministic kernels, which a bit-exact resume needs on a GPU"
    )
    log_every: PositiveInt = Field(default=10, description="steps between lines of `metrics.jsonl`")
    peak_tflops: PositiveFloat | None = Field(
        default=None, description="the [MFU](guides/training.md#mfu)'s denominator, per rank; by default, the device's"
    )
    wandb_project: str | None = Field(
        default=None, description="also log to [Weights & Biases](guides/monitoring.md#weights--biases)"
    )


class ParallelSettings(Settings):
    tp: PositiveInt = Field(default=1, description="tensor-parallel size")
    zero: int | None = Field(default=None, ge=0, le=3, description="ZeRO stage; by default 3, or the JSON's")
    micro_batch_rows: PositiveInt = Field(
        default=32, description="the most rows in one pass; accumulation follows from it"
    )
    deepspeed_config: str | None = Field(
        default=None,
        description="a [shipped name or a file](guides/cluster.md#deepspeed-configs), by default the stage's",
    )


class ValidationSettings(Settings):
    every_steps: PositiveInt = Field(default=1000, description="steps between validations; the last step has one too")
    first_step: bool = Field(
        default=False, description="also validate after step 1, which shows where a trained model starts"
    )
    rows: NonNegativeInt = Field(default=1024, description="the most rows to score; 0 turns validation off")
    metric: Literal["loss", "bleu", "chrf", "rouge1", "rouge2", "rougeL"] = Field(
        default="loss",
        description="what makes a checkpoint [the best](guides/changing-course.md#the-best-checkpoint): `loss`, or on "
        "pairs `bleu`, `chrf`, `rouge1`, `rouge2`, `rougeL`",
    )
    pairs: PositiveInt = Field(default=512, description="the most pairs of each corpus to generate for such a metric")
    beams: PositiveInt = Field(default=1, le=64, description="the beams with which those are generated")
    patience: PositiveInt | None = Field(
        default=None, description="end the run after this many validations in a row that are no better than the best"
    )


class CheckpointSettings(Settings):
    enabled: bool = Field(default=True, description="whether to save at all; the end of a job always starts a save")
    every_steps: PositiveInt | None = Field(default=None, description="steps between saves")
    every_minutes: PositiveFloat | None = Field(
        default=30.0, description="minutes between saves; either interval starts one"
    )
    keep: int = Field(default=2, ge=2, description="how many checkpoints to keep; at least 2")
    keep_best: bool = Field(
        default=False,
        description="also keep the best by `validation.metric`; `export`, `generate` and `evaluate` then take that one",
    )
    milestone_steps: PositiveInt | None = Field(
        default=None, description="steps between checkpoints that are kept for good"
    )
    milestone_weights_only: bool = Field(
        default=False, description="drop a milestone's optimizer state once it is no longer needed for resuming"
    )
    keep_before_decay: bool = Field(
        default=False, description="keep for good the last checkpoint before the rate decays from a stable phase"
    )


class RecoverySettings(Settings):
    hang_seconds: PositiveFloat = Field(
        default=600.0, description="the longest that a step may take, with its validation and saving"
    )
    startup_seconds: PositiveFloat = Field(
        default=1800.0, description="the same for start-up, loading and the first step"
    )
    divergence_margin: PositiveFloat = Field(
        default=1.0,
        description="nats above the best loss that make a step [bad](guides/cluster.md#divergence)",
    )
    divergence_steps: PositiveInt = Field(default=25, description="bad steps in a row that start a roll-back")
    max_rollbacks: NonNegativeInt = Field(default=3, description="the most roll-backs before the run ends")
    accept_objective: str | None = Field(
        default=None,
        exclude=True,  # consent to one change, and no part of what a checkpoint records
        description="resume although [your objective has changed](guides/objectives.md#resuming); "
        "the refusal gives the value",
    )


class Recipe(Settings):
    model: ModelSettings
    objective: AnyObjective
    train: TrainSettings
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    parallel: ParallelSettings = ParallelSettings()
    validation: ValidationSettings = ValidationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    recovery: RecoverySettings = RecoverySettings()

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        model, tp, length = self.model, self.parallel.tp, self.data.sequence_length
        if self.objective.needs_decoder != (model.decoder_layers > 0):
            raise ValueError(f"objective {self.objective.name} cannot train model.architecture {model.architecture}")
        if self.predicts_next_sentence and not model.named_block.next_sentence_head:
            raise ValueError("this model has no next-sentence head; set objective.next_sentence to false")
        if length > model.max_positions:
            raise ValueError(f"data.sequence_length {length} exceeds model.max_positions {model.max_positions}")
        for key in ("heads", "kv_heads", "ffn_size"):
            if (getattr(model, key) or 0) % tp:
                raise ValueError(f"model.{key} {getattr(model, key)} does not divide by {arg.tp} {tp}")
        if not (self.train.steps or self.train.tokens or self.train.epochs):
            raise ValueError("the recipe needs train.steps, train.tokens or train.epochs")
        with self.objective.reporting_lines():
            self.objective.check_fits(length)
        if self.train.steps and (self.schedule.warmup_steps or 0) > self.train.steps:
            raise ValueError(
                f"schedule.warmup_steps {self.schedule.warmup_steps} exceeds {arg.steps} {self.train.steps}"
            )
        if not self.validation.rows and (self.checkpoint.keep_best or self.validation.patience):
            raise ValueError("checkpoint.keep_best and validation.patience need validation.rows above 0")
        if not self.checkpoint.enabled and (self.checkpoint.keep_best or self.checkpoint.milestone_steps):
            raise ValueError("checkpoint.keep_best and checkpoint.milestone_steps need checkpoint.enabled")
        return self

    @property
    def predicts_next_sentence(self) -> bool:
        return any(getattr(member, "next_sentence", False) for member in self.objective.members)

    @property
    def steps(self) -> int:
        assert self.train.steps, "a length in tokens or epochs needs `with_steps` first"
        return self.train.steps

    def with_steps(self, steps: int) -> "Recipe":
        """This recipe with its length set in steps, checked again."""
        train = self.train.model_copy(update={"steps": steps})
        return validated_recipe(dict(self) | {"train": train}, type(self.objective))

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))

    def changes_since(self, stored: Tree) -> dict[str, str]:
        """The keys that differ in a checkpoint's recipe, in words. A key that it lacks counts at its default."""
        fields = {key: field for key, field in recipe_fields(type(self.objective)).items() if not field.is_required()}
        defaults = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
        before, now = to_jsonable_python(defaults) | flatten(stored), self.flat()
        return {key: f"{key} was {before.get(key)}, is now {now[key]}" for key in now if before.get(key) != now[key]}


def recipe_fields(objective: type[Objective]) -> dict[str, FieldInfo]:
    return dotted_fields(Recipe) | dotted_fields(objective, "objective.")


def known_keys() -> list[str]:
    """Every key of a recipe with any shipped objective."""
    return sorted({key for objective in OBJECTIVES for key in recipe_fields(objective)})


def validated_recipe(sections: Tree, objective: type[Objective]) -> Recipe:
    try:
        return Recipe.model_validate(sections)
    except ValidationError as error:
        raise UserError("; ".join(_describe(problem, objective) for problem in error.errors())) from None


def _describe(problem: Mapping[str, Any], objective: type[Objective]) -> str:
    place = [str(part) for part in problem["loc"]]
    if place[:2] == ["objective", "parts"] and place[3:4] == ["objective"]:
        del place[3]  # in a recipe, a part has no such level
    key = ".".join(place)
    if problem["type"] == "extra_forbidden":
        if place[:2] == ["objective", "parts"]:
            return f"unknown setting {key}"
        return describe_unknown_key(key, objective)
    if problem["type"] == "missing":
        return f"{'.'.join(place[:-1])} needs more values" if place[-1].isdecimal() else f"the recipe needs {key}"
    message = problem["msg"].removeprefix("Value error, ")
    if len(place) > 1:
        return f"{key} {problem['input']}: {message[0].lower()}{message[1:]}"
    return f"{key}: {message}" if key else message


def describe_unknown_key(key: str, objective: type[Objective]) -> str:
    if key in known_keys():
        return f"{key} belongs to another objective"
    known = sorted(recipe_fields(objective))
    siblings = [other for other in known if other.startswith(key.partition(".")[0] + ".")]
    same_name = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
    close = same_name or difflib.get_close_matches(key, known, 1)
    return f"unknown setting {key}; " + (
        f"did you mean {close[0]}?" if close else f"known: {', '.join(siblings or Recipe.model_fields)}"
    )
