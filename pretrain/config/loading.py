"""Builds a recipe and its stages from a YAML file or a shipped name, with the user's flags on top."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.settings import dotted_fields, refuse_booleans_as_numbers
from unimass.data_tools.objectives import load_objective_class
from unimass.data_tools.objectives.base import Objective
from unimass.data_tools.objectives.mixed import MixedObjective
from unimass.model.config import REACH_KEYS, SHAPE_KEYS, ModelSettings
from unimass.pretrain.config.layers import (
    LENGTHS,
    FlagText,
    Tree,
    file_layers,
    flag_value,
    flatten,
    flatten_once,
    has_length,
    keep_last_length,
    merged,
    nested,
    reset_on_new_name,
)
from unimass.pretrain.config.schema import DataSettings, Recipe, describe_unknown_key, recipe_fields, validated_recipe
from unimass.pretrain.config.stages import (
    ENDLESS,
    MODEL_KEYS_OF_A_STAGE,
    WHOLE_RUN_KEYS,
    Stage,
    StageLength,
    check_lengths,
    with_steps,
)

log = logging.getLogger(__name__)


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None, shape: ModelSettings | None = None) -> Recipe:
    """The recipe of a YAML file or a shipped name, with `overrides` such as `{"optimizer.lr": 3e-4}` on top.

    An override may be a `FlagText`, and `objective.name` may also be a class.
    `shape` is a trained model's. It replaces the recipe's, but gains the positions that the rows or a flag ask for,
    and its REACH_KEYS hold only where the recipe and the flags give none.
    Of a recipe with stages, this is the first.
    """
    return load_stages(name, overrides, shape)[0].recipe


def load_stages(
    name: str, overrides: Mapping[str, Any] | None = None, shape: ModelSettings | None = None
) -> list[Stage]:
    """The stages of what `load_recipe` loads. Each keeps what earlier ones changed, and `overrides` hold in all."""
    files, overrides = file_layers(name), dict(overrides or {})
    entries = _take_stages(files, overrides)
    if not entries:
        return [Stage(_Builder(name, overrides, shape).recipe(files))]
    parsed = []
    for number, entry in enumerate(entries, 1):
        with _naming_stage(number):
            parsed.append(_parse_stage(entry))
    check_lengths([length for length, _, _ in parsed])
    # Stages that all have a length give the run its own, unless a file or a flag does.
    is_summed = all(length.is_absolute for length, _, _ in parsed) and not any(map(has_length, [*files, overrides]))
    layers = [*files, {"train": {"steps": ENDLESS}}] if is_summed else files
    row_lengths = [flatten(tree).get("data.sequence_length") for tree in (merged(files), *(one[2] for one in parsed))]
    builder = _Builder(name, overrides, shape, row_lengths)
    stages: list[Stage] = []
    given = {*flatten(merged([*files, nested(overrides)]))}
    for number, (length, corpora, changes) in enumerate(parsed, 1):
        given.update(flat := flatten(changes))
        before = stages[-1].recipe.model if stages else None
        if before and flat.get("model.window") and not before.window and "model.window_rope_theta" not in given:
            layers.append({"model": {"window_rope_theta": before.rope_theta}})  # which those layers were trained with
        with _naming_stage(number):
            layers = [builder.sections([*layers, changes], with_flags=False)]
            inherited = stages[-1].corpora if stages else ()
            stages.append(Stage(builder.recipe(layers), length, inherited if corpora is None else corpora))
    for key in sorted({key for *_, changes in parsed for key in flatten(changes)} & overrides.keys()):
        log.warning("%s holds for the whole run, in place of what the stages of %s give it", arg[key], name)
    return with_steps(stages, sum(stage.planned_steps(ENDLESS) for stage in stages)) if is_summed else stages


def shape_asked_for(name: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The model's settings as a recipe, if one is named, and the overrides give them, before any are checked."""
    of_model = {key: value for key, value in overrides.items() if key.partition(".")[0] == "model"}
    flags = _flag_layer(of_model, dotted_fields(Recipe))
    return merged([{"model": {}}, *(file_layers(name) if name else []), flags])["model"]


def _flag_layer(overrides: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> Tree:
    """The overrides as a layer. A `FlagText` is read as the value of a flag for one of `fields`."""
    values = {
        key: flag_value(key, value, fields.get(key)) if isinstance(value, FlagText) else value
        for key, value in overrides.items()
    }
    flatten_once(values.items())  # one flag's mapping may hold the key of another
    return nested(values)


def _take_stages(files: list[Tree], overrides: dict[str, Any]) -> list[Any]:
    """Removes `stages` from the layers and from the overrides, and returns the last list that was given.

    If all its stages have a length, the files before it lose theirs, as they would to a later `train.steps`.
    """
    if isinstance(overrides.get("stages"), FlagText):
        overrides["stages"] = flag_value("stages", overrides["stages"], None)
    entries, earlier = None, []
    for index, layer in enumerate([*files, overrides]):
        if "stages" in layer:
            entries, earlier = layer.pop("stages"), files[:index]
    if not isinstance(entries, list | tuple | None) or not all(isinstance(entry, Mapping) for entry in entries or ()):
        raise UserError("stages should be a list, in which each stage has its length and the settings that it changes")
    if entries and all(entry.get("steps") or entry.get("tokens") for entry in entries):
        for layer in filter(has_length, earlier):
            layer["train"] = {key: value for key, value in layer["train"].items() if key not in LENGTHS}
    return list(entries or ())


def _parse_stage(entry: Mapping[str, Any]) -> tuple[StageLength, tuple[str, ...] | None, Tree]:
    """A stage's length, its corpora (None to keep the last ones), and the layer of the settings that it changes."""
    changes = dict(entry)
    given = {key: changes.pop(key) for key in StageLength.model_fields if key in changes}
    try:
        length = StageLength(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        found = f"{problem['loc'][0]} {problem['input']}: " if problem["loc"] else ""
        raise UserError(found + problem["msg"].removeprefix("Value error, ").lower()) from None
    refuse_booleans_as_numbers("", given, length)
    corpora = changes.pop("corpora", None) or ()
    flat = flatten_once(changes.items())
    if fixed := [key for key in flat if key.startswith(WHOLE_RUN_KEYS) and key not in MODEL_KEYS_OF_A_STAGE]:
        raise UserError(f"{fixed[0]} holds for the whole run; set it outside the stages")
    names = tuple(map(str, corpora if isinstance(corpora, list | tuple) else [corpora]))
    return length, names if "corpora" in entry else None, nested(flat)


@contextmanager
def _naming_stage(number: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"stage {number}: {error}") from None


@dataclass
class _Builder:
    """Makes recipes of layers, each with the same overrides and the same trained model's shape."""

    name: str
    overrides: Mapping[str, Any]
    shape: ModelSettings | None
    row_lengths: list[Any] = field(default_factory=list)  # of all stages, for which the model needs positions
    _classes: dict[Any, type[Objective]] = field(default_factory=dict)

    def recipe(self, layers: list[Tree]) -> Recipe:
        sections = self.sections(layers, with_flags=True)
        objective = sections["objective"]
        objective["name"] = self._class_of(objective["name"])
        for part in objective["parts"] if isinstance(objective.get("parts"), list | tuple) else ():
            if isinstance(part, dict):
                part["name"] = self._class_of(part.get("name"))
        if not self.shape and not sections["model"].keys() & {"layers", "hidden_size"}:
            raise UserError(f"{self.name} has no model.layers or model.hidden_size; give a model with {arg.init_from}")
        if self.shape or self.row_lengths:
            self._fit_model(sections)
        recipe = validated_recipe(sections, objective["name"])
        refuse_booleans_as_numbers("", sections, recipe)
        if isinstance(recipe.objective, MixedObjective):  # a part's settings are written one level up
            refuse_booleans_as_numbers("objective.parts", objective["parts"], recipe.objective.members)
        return recipe

    def sections(self, layers: list[Tree], with_flags: bool) -> Tree:
        """The one tree that the layers come to. Its objective has a name."""
        # The objective comes first, since the types of its settings decide how their flags are read.
        given = flatten(merged([*layers, nested(self.overrides)]))
        architecture = given.get("model.architecture", self.shape.architecture if self.shape else "unilm")
        default_objective = "mass" if architecture == "mass" else "unilm"
        name = (given if with_flags else flatten(merged(layers))).get("objective.name", default_objective)
        objective = self._class_of(name)
        flags = _flag_layer(self.overrides, recipe_fields(objective)) if with_flags else {}
        layers = [*deepcopy(layers), flags]
        for section, keys in (entry for layer in layers for entry in layer.items()):
            if section not in Recipe.model_fields or not isinstance(keys, dict):
                raise UserError(describe_unknown_key(next(iter(flatten({section: keys})), section), objective))
        keep_last_length(layers)
        reset_on_new_name(layers, "objective", default_objective, kept=objective.model_fields)
        return merged([{"model": {}}, *layers, {"objective": {"name": name}}])

    def _class_of(self, name: Any) -> type[Objective]:
        """The class of an objective. A user's file is run once, however many stages name it."""
        if not isinstance(name, str):
            return load_objective_class(name)
        if name not in self._classes:
            self._classes[name] = load_objective_class(name)
        return self._classes[name]

    def _fit_model(self, sections: Tree) -> None:
        """Gives the model the trained one's shape, if there is one, and positions for the rows of every stage."""
        model, shape = sections["model"], self.shape
        lengths = [sections.get("data", {}).get("sequence_length", DataSettings().sequence_length)]
        if "data.sequence_length" not in self.overrides:
            lengths += self.row_lengths
        typed = shape_asked_for(None, self.overrides)
        lengths.append(typed.get("max_positions"))
        if lengths[-1] is not None and not shape:
            return
        if shape:
            if model.get("architecture", shape.architecture) != shape.architecture:
                found = f"the run starts from a {shape.architecture} model, but {self.name} is not one"
                raise UserError(f"{found}; take a {shape.architecture} recipe")
            _refuse_contradictions(typed, shape)
            model |= _reach(model, typed, shape) | shape.model_dump(include=set(SHAPE_KEYS))
            if not shape.named_block.token_bias:  # the recipe may be one for a block that has an output bias
                model["unigram_bias"] = False
        lengths.append(model.get("max_positions", ModelSettings.model_fields["max_positions"].default))
        model["max_positions"] = max(map(int, filter(str.isdecimal, map(str, lengths))), default=lengths[-1])


def _refuse_contradictions(typed: Mapping[str, Any], shape: ModelSettings) -> None:
    """Raises a UserError if a typed setting asks for a model that the trained one's weights do not fit."""
    actual = shape.model_dump(include=set(SHAPE_KEYS)) | {
        "kv_heads": shape.key_value_heads,
        "head_dim": shape.head_size,
    }
    for key, value in typed.items():
        if key in actual:
            with suppress(ValidationError):  # a flag's value is still text
                value = TypeAdapter(ModelSettings.model_fields[key].annotation or Any).validate_python(value)
        adds_positions = key == "max_positions" and not (isinstance(value, int) and value < shape.max_positions)
        if key in actual and value not in (actual[key], getattr(shape, key)) and not adds_positions:
            found = f"contradicts the model that the run starts from, which has {actual[key]}"
            raise UserError(f"{arg[f'model.{key}']} {value} {found}; leave it out")


def _reach(model: Mapping[str, Any], typed: Mapping[str, Any], shape: ModelSettings) -> dict[str, Any]:
    """The REACH_KEYS of a run that starts from a trained model: those that it asks for, and else the model's."""
    # A recipe that was written for a rotary block may still lend its objective to a model that has none.
    given = typed if shape.block == "classic" and model.get("block", "classic") != "classic" else model
    reach, asked = shape.model_dump(include=set(REACH_KEYS)), {key: given[key] for key in REACH_KEYS if key in given}
    if "full_attention_every" in asked:
        reach["full_attention_layers"] = None
    if asked.get("window") and not shape.window:  # those layers were trained with the other base
        reach["window_rope_theta"] = shape.rope_theta
    return reach | asked
