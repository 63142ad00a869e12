"""Reads the settings of a Hugging Face folder as ours. `transformers` resolves them, and no tensor is touched."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import read_json
from unimass.data_tools.common.hub import fetch
from unimass.data_tools.common.without_torch import call_without_torch
from unimass.data_tools.corpora.prepared import UNNAMED_LANGUAGE
from unimass.data_tools.tokenization.base import Tokenizer
from unimass.data_tools.tokenization.layout import START, TextLayout
from unimass.data_tools.tokenization.loading import HUB_FILES, read_hugging_face_folder
from unimass.data_tools.tokenization.resolving import (
    in_one_line,
    language_tokens,
    model_type_of,
    quiet_transformers,
    stock_config,
)
from unimass.model.config import ModelConfig
from unimass.model.huggingface.families import FAMILIES, family_of

log = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"


class StockModel(NamedTuple):
    """What a Hugging Face folder says of its model, apart from the weights."""

    config: ModelConfig
    tokenizer: Tokenizer
    direction: tuple[str, str] | None  # for mBART, the languages that `transformers` reads and generates by default
    search: dict[str, Any]  # the settings that it stores for `generate` of `transformers`
    encloses_texts: bool  # whether its tokenizer puts a start and an end token around a text
    entries: int | None  # of its tokenizer, before we add the special tokens that it lacks


def read_folder(folder: Path, name: str) -> StockModel:
    """Reads the folder, which errors call `name`. Raises a UserError if its network is not one of ours."""
    return call_without_torch(_read_folder, folder, name)


def warn_if_not_importable(name: str) -> None:
    """Warns if `name`, whose tokenizer is about to be used, is a model that a run cannot start from."""
    folder = fetch(name, HUB_FILES)
    if (folder / CONFIG_FILE).is_file():
        try:
            call_without_torch(_read_config, folder, name)
        except UserError as error:
            log.warning(f"%s. This data will serve a run from scratch, but not {arg.init_from} %s", error, name)


def _read_folder(folder: Path, name: str) -> StockModel:
    config, theirs = _read_config(folder, name)
    tokenizer, stock = read_hugging_face_folder(folder)
    text_layout, direction, encloses_texts = family_of(config).text_layout, None, True
    if stock is not None and not language_tokens(stock):
        text_layout = _with_stock_pairs(text_layout, stock, tokenizer, theirs)
        ids = stock("a")["input_ids"]
        encloses_texts = ids[:1] + ids[-1:] == [tokenizer.special.start, tokenizer.special.separator]
    search = _stored_search(folder) if config.has_decoder or (folder / GENERATION_FILE).is_file() else {}
    if config.has_decoder:
        start = _decoder_start(search, theirs)
        if codes := language_tokens(stock):
            text_layout, direction = _mbart_text_layout(stock, start, codes)
        elif start:
            named = tuple(START if token == tokenizer.special.start else token for token in start)
            text_layout = text_layout.model_copy(update={"decoder_start": named})
        if max(start, default=0) >= len(tokenizer):
            raise UserError(f"{name} starts its decoder from id {max(start)}, which its tokenizer lacks")
    config = config.model_copy(update={"text_layout": text_layout})
    entries = None if stock is None else max(stock.get_vocab().values()) + 1
    return StockModel(config, tokenizer, direction, search, encloses_texts, entries)


def _read_config(folder: Path, name: str) -> tuple[ModelConfig, dict[str, Any]]:
    """The folder's config as ours, and as `transformers` completes it."""
    written = read_json(folder / CONFIG_FILE)
    if not isinstance(written, dict) or not (model_type := model_type_of(folder)):
        raise UserError(f"the {CONFIG_FILE} of {name} has no model_type; add it, if it is one of {', '.join(FAMILIES)}")
    if not (family := FAMILIES.get(model_type)):
        raise UserError(f"{name} holds a model of type {model_type}; only {', '.join(FAMILIES)} can be imported")
    if written.get("quantization_config"):
        raise UserError(f"{name} holds a quantized model; only the original can be imported")
    try:
        with quiet_transformers():
            theirs = stock_config(folder).to_dict()
    except Exception as error:  # its checks raise several kinds
        raise UserError(f"`transformers` cannot load the config of {name}: {in_one_line(error)}") from None
    for key, value in family.required.items():
        if theirs.get(key, value) != value:
            raise UserError(f"{name} has {key} {theirs[key]}, but only {value} can be imported")
    ours = {key: theirs[their_key] for key, their_key in family.settings.items()}
    ours |= dict(zip(("architecture", "block", "norm"), family.block, strict=True))
    try:
        ours |= family.read_settings(theirs)
        ours["max_positions"] -= family.counted_offset(theirs["pad_token_id"] or 0)
        config = ModelConfig(**ours, family=family.model_type, languages=(UNNAMED_LANGUAGE,))
        return config.model_copy(update={"traits": replace(config.traits, **family.traits)}), theirs
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{name} cannot be imported: {' '.join([*map(str, problem['loc']), problem['msg']])}") from None
    except ValueError as error:
        raise UserError(f"{name} has {error}") from None


def _with_stock_pairs(text_layout: TextLayout, stock: Any, tokenizer: Tokenizer, theirs: dict[str, Any]) -> TextLayout:
    """`text_layout`, with the separators and segment ids that the stock tokenizer gives a pair, if it gives any."""
    pair = stock("a", "b")
    separators = pair["input_ids"][1:].count(tokenizer.special.separator) - 1  # which may start a text too
    if separators not in (1, 2):
        return text_layout
    is_marked = any(pair.get("token_type_ids", ())) and theirs.get("type_vocab_size", 0) > 1
    return text_layout.model_copy(update={"pair_separators": separators, "marks_second_text": is_marked})


def _stored_search(folder: Path) -> dict[str, Any]:
    """The settings that the stock `generate` takes from the folder. Older folders have them in their config."""
    from transformers import GenerationConfig

    file = GENERATION_FILE if (folder / GENERATION_FILE).is_file() else CONFIG_FILE
    try:
        with quiet_transformers():
            generation = GenerationConfig.from_pretrained(folder, file, _from_model_config=file == CONFIG_FILE)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"`transformers` cannot load {folder / file}: {in_one_line(error)}") from None
    return {key: value for key, value in generation.to_dict().items() if value is not None}


def _decoder_start(search: dict[str, Any], theirs: dict[str, Any]) -> list[int]:
    """The tokens with which the stock `generate` starts every text."""
    firsts = (search.get("decoder_start_token_id"), theirs.get("decoder_start_token_id"), search.get("bos_token_id"))
    first = next((token for token in firsts if token is not None), None)
    return [token for token in (first, search.get("forced_bos_token_id")) if token is not None]


def _mbart_text_layout(stock: Any, start: list[int], codes: dict[str, int]) -> tuple[TextLayout, tuple[str, str]]:
    """The text layout of an mBART, and its default direction.

    The first mBART reads `text </s> code` and generates `code text </s>`. mBART-50 reads `code text </s>`, and
    generates that after `</s>`.
    """
    language_last = stock("a")["input_ids"][-1] in codes.values()
    text_layout = TextLayout(
        decoder_start=(START,) if language_last else (stock.eos_token_id, START),
        language_tokens=tuple(codes.items()),
        language_last=language_last,
    )
    target = next((code for code, token in codes.items() if token in start), stock.tgt_lang or stock.src_lang)
    return text_layout, (stock.src_lang.partition("_")[0], target.partition("_")[0])
