"""Writes our tokenizer as one that `AutoTokenizer` loads, and checks that the two give the same ids."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, processors
from transformers import AutoTokenizer, TokenizersBackend

from unimass.data_tools.common.errors import UserError
from unimass.data_tools.common.files import read_json, write_json
from unimass.data_tools.objectives.base import enclose
from unimass.data_tools.objectives.unilm import BIDIRECTIONAL, segments_input
from unimass.data_tools.tokenization.base import PROBES, Tokenizer
from unimass.data_tools.tokenization.layout import TextLayout
from unimass.data_tools.tokenization.resolving import UNSPELLABLE_KEY, quiet_transformers
from unimass.data_tools.tokenization.sentencepiece import SentencePieceTokenizer
from unimass.model.config import ModelConfig
from unimass.model.huggingface.from_sentencepiece import converted

ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")  # in the order of SpecialTokens
SETTINGS_FILE = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the name of TokenizersBackend that transformers 4 knows too
SAMPLED_PIECES = 200  # of the vocabulary, so that the comparison holds text in the tokenizer's own languages


def write_tokenizer(tokenizer: Tokenizer, config: ModelConfig | None, folder: Path, languages: tuple[int, int]) -> None:
    """Saves the tokenizer in `folder`, and raises a UserError if what `AutoTokenizer` loads from there differs.

    `languages` are those that an mBART tokenizer takes its sources and targets to be in, unless it is told otherwise.
    """
    hf_tokenizer(tokenizer, config).save_pretrained(folder)
    make_portable(folder)
    if class_name := tokenizer_class(tokenizer):
        source, target = (tokenizer.pieces[tokenizer.in_language(language).start] for language in languages)
        path = folder / SETTINGS_FILE
        write_json(path, read_json(path) | {"tokenizer_class": class_name, "src_lang": source, "tgt_lang": target})
    with quiet_transformers():
        written = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        difference = next(differences(written, tokenizer.in_language(languages[0]), config), None)
    if difference:
        raise UserError(f"`transformers` cannot copy this model's tokenizer, so nothing was written: {difference}")


def write_lone_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Saves a tokenizer that belongs to no model yet. It lays out a pair as its own file does, or else as BERT's."""
    if not isinstance(tokenizer, SentencePieceTokenizer):
        pair = _backend(tokenizer).encode("a", "b")
        if (separators := pair.ids[1:].count(tokenizer.special.separator) - 1) in (1, 2):
            layout = TextLayout(pair_separators=1 if separators == 1 else 2, marks_second_text=any(pair.type_ids))
            tokenizer = tokenizer.laid_out(layout)
    write_tokenizer(tokenizer, None, folder, (0, 0))
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer.save(folder)


def make_portable(folder: Path) -> None:
    """Rewrites the settings of the tokenizer that was saved in a folder, so that transformers 4 reads them too."""
    settings = read_json(folder / SETTINGS_FILE)
    if settings.get("tokenizer_class") == TokenizersBackend.__name__:
        settings["tokenizer_class"] = GENERIC_CLASS
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / SETTINGS_FILE, settings)


def tokenizer_class(tokenizer: Tokenizer) -> str | None:
    """The stock class that puts this tokenizer's language codes in their place, or None if it has no such codes."""
    if not tokenizer.layout.language_tokens:
        return None
    return "MBartTokenizer" if tokenizer.layout.language_last else "MBart50Tokenizer"


def hf_tokenizer(tokenizer: Tokenizer, config: ModelConfig | None) -> TokenizersBackend:
    """A tokenizer of `transformers` with our ids, which lays out texts and pairs as the model was trained on them."""
    backend = _backend(tokenizer)
    own = backend.post_processor
    backend.post_processor = _open_ended(tokenizer) if config and config.causal else _post_processor(tokenizer, own)
    added = backend.get_added_tokens_decoder()
    # Such as mBART's language codes, which we would otherwise read back as markers, and so as text.
    others = [
        entry.content for token, entry in sorted(added.items()) if entry.special and token not in tokenizer.special
    ]
    return TokenizersBackend(
        tokenizer_object=backend,
        **({UNSPELLABLE_KEY: others} if others else {}),
        **{role: added[token] for role, token in zip(ROLES, tokenizer.special, strict=True)},
        bos_token=added[tokenizer.special.start],
        eos_token=added[tokenizer.special.separator],
        model_max_length=config and config.max_positions,
        model_input_names=["input_ids", *["token_type_ids"] * _reads_segments(tokenizer, config), "attention_mask"],
    )


def _backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, SentencePieceTokenizer):
        return converted(tokenizer)
    backend = tokenizers.Tokenizer.from_buffer(tokenizer.model)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _reads_segments(tokenizer: Tokenizer, config: ModelConfig | None) -> bool:
    return tokenizer.layout.marks_second_text and _has_segments(config)


def _has_segments(config: ModelConfig | None) -> bool:
    return config is None or (config.has_type_embeddings and not config.has_decoder)


def _post_processor(tokenizer: Tokenizer, own: Any) -> processors.PostProcessor:
    text_layout, special = tokenizer.layout, tokenizer.special
    separators, second = text_layout.pair_separators, int(text_layout.marks_second_text)
    if isinstance(own, processors.RobertaProcessing) and separators == 2 and not second:
        return own  # which also trims spaces from the offsets
    start, separator = tokenizer.pieces[special.start], tokenizer.pieces[special.separator]
    return processors.TemplateProcessing(
        single=[start, "$A", separator],
        pair=[start, "$A", *[separator] * separators, f"$B:{second}", f"{separator}:{second}"],
        special_tokens=[(start, special.start), (separator, special.separator)],
    )


def _open_ended(tokenizer: Tokenizer) -> processors.PostProcessor:
    """The template of a decoder, which would take a closing separator for the end of what it is to continue."""
    special, start = tokenizer.special, [tokenizer.pieces[token] for token in tokenizer.special.of_a_prompt]
    return processors.TemplateProcessing(
        single=[*start, "$A"],
        pair=[*start, "$A", tokenizer.pieces[special.separator], "$B"],
        special_tokens=[(tokenizer.pieces[token], token) for token in (special.start, special.separator)],
    )


def differences(stock: Any, tokenizer: Tokenizer, config: ModelConfig | None) -> Iterator[str]:
    """Describes each way in which a tokenizer of `transformers` differs from the one that trained the model."""
    pieces = [piece or "" for piece in stock.convert_ids_to_tokens(list(range(len(tokenizer))))]
    for token, (theirs, ours) in enumerate(zip(pieces, tokenizer.pieces, strict=True)):
        if theirs != ours:
            yield f"id {token} is {theirs!r}, but was {ours!r} in training"
    if len(stock) > len(tokenizer):
        yield f"it has {len(stock):,} entries, but had {len(tokenizer):,} in training"
    for role, token in zip(ROLES, tokenizer.special, strict=True):
        if getattr(stock, f"{role}_id") != token:
            yield f"its {role} is {getattr(stock, role)!r}, but was {tokenizer.pieces[token]!r} in training"
    added = stock.backend_tokenizer.get_added_tokens_decoder()
    special = {token: entry.content for token, entry in added.items() if entry.special}
    for token, spelling in special.items():
        if token not in stock(spelling, add_special_tokens=False).input_ids:
            yield f"it does not read {spelling!r} as id {token}"
    is_open = bool(config and config.causal)
    sampled = [tokenizer.decode([token]) for token in tokenizer.ordinary_ids[:: len(tokenizer) // SAMPLED_PIECES + 1]]
    texts = [
        *PROBES,
        *filter(str.isprintable, sampled),
        *(text for marker in tokenizer.markers for text in _in_context(marker)),
    ]
    yield from _different_texts(
        stock, tokenizer, [text for text in texts if text not in special.values()], is_open, False
    )
    if not isinstance(stock.backend_tokenizer.model, models.Unigram):  # which finds special tokens like any other piece
        texts += [text for spelling in special.values() for text in _in_context(spelling)]
    yield from _different_texts(stock, tokenizer, texts, is_open, True)
    if not (tokenizer.layout.language_tokens or is_open):
        yield from _different_pairs(stock, tokenizer, config)


def _in_context(entry: str) -> list[str]:
    return [entry, f"{entry} a", f"a {entry} b", f"a{entry}b"]


def _different_texts(
    stock: Any, tokenizer: Tokenizer, texts: list[str], is_open: bool, as_raw_text: bool
) -> Iterator[str]:
    found = stock(texts, split_special_tokens=as_raw_text).input_ids
    for text, theirs, tokens in zip(texts, found, tokenizer.encode(texts), strict=True):
        enclosed = tokenizer.as_source(enclose(tokenizer, np.array(tokens))).tolist()
        if theirs != (ours := [*tokenizer.special.of_a_prompt, *tokens] if is_open else enclosed):
            yield f"it gives {theirs} for {text!r}, but training gave {ours}"


def _different_pairs(stock: Any, tokenizer: Tokenizer, config: ModelConfig | None) -> Iterator[str]:
    for pair in pairwise(PROBES):
        theirs = stock(*pair)
        ours = segments_input(BIDIRECTIONAL, tokenizer, *map(np.array, tokenizer.encode(pair)))
        if theirs.input_ids != ours.tokens.tolist():
            yield f"it gives {theirs.input_ids} for the pair {pair}, but training gave {ours.tokens.tolist()}"
        segments = theirs.get("token_type_ids", [0] * len(ours.tokens))
        if _has_segments(config) and segments != ours.types.tolist():
            yield f"it gives the pair {pair} the segments {segments}, but training gave {ours.types.tolist()}"
