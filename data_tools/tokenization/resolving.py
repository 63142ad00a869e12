"""Has `transformers` read the tokenizer of a Hugging Face folder, so that it means here what it means there."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from unimass.data_tools.common.errors import UserError
from unimass.data_tools.common.files import read_json
from unimass.data_tools.tokenization.base import SpecialTokens, Tokenizer, special_spellings
from unimass.data_tools.tokenization.huggingface import JsonTokenizer
from unimass.data_tools.tokenization.sentencepiece import SentencePieceTokenizer

SETTINGS_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
VOCABULARY_FILES = ("tokenizer.json", "*.model", "*vocab.txt", "*vocab.json", "*merges.txt")
# For a folder that does not say which class of tokenizer wrote it.
MODEL_TYPE_BY_FILE = {"vocab.txt": "bert", "vocab.json": "roberta", "sentencepiece.bpe.model": "xlm-roberta"}
UNSPELLABLE_KEY = "unspellable"  # ours in tokenizer_config.json: special tokens that have no role and are no markers
CASED_SHARE = 0.02  # of the entries of a cased vocabulary, more than this start with a capital


def has_settings(folder: Path) -> bool:
    """Whether the folder has one of the files from which `transformers` takes a tokenizer's settings."""
    return any((folder / name).is_file() for name in SETTINGS_FILES)


def model_type_of(folder: Path) -> str | None:
    """The `model_type` of a folder. Early BERTs and RoBERTas have none, and are known by their other files and keys."""
    config = _settings(folder / "config.json")
    if model_type := config.get("model_type"):
        return str(model_type)
    if "embedding_size" in config:  # ALBERT's or ELECTRA's
        return None
    return next((kind for file, kind in MODEL_TYPE_BY_FILE.items() if (folder / file).is_file()), None)


def unstated_settings(folder: Path) -> dict[str, bool]:
    """Arguments for `AutoTokenizer` that keep the case of a cased BERT, which it lowers unless a file says not to."""
    vocabulary, stated = folder / "vocab.txt", _settings(folder / "tokenizer_config.json")
    if "do_lower_case" in stated or (folder / JsonTokenizer.file_name).is_file() or not vocabulary.is_file():
        return {}
    entries = vocabulary.read_bytes().decode(errors="replace").split()
    capitals = sum(entry[0].isupper() for entry in entries)
    return {"do_lower_case": False} if capitals > CASED_SHARE * len(entries) else {}


def stock_config(folder: Path) -> Any:
    """What `AutoConfig` loads from the folder, or would if its config had the `model_type`."""
    from transformers import CONFIG_MAPPING, AutoConfig

    model_type = None if _settings(folder / "config.json").get("model_type") else model_type_of(folder)
    return (CONFIG_MAPPING[model_type] if model_type else AutoConfig).from_pretrained(folder, trust_remote_code=False)


def _settings(path: Path) -> dict[str, Any]:
    """The keys of a JSON file, or none if it is missing or damaged, which is for its reader to say."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides the reports and progress bars of `transformers`. Whatever matters in them, the caller says itself."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def stock_tokenizer(folder: Path) -> Any:
    """What `AutoTokenizer` loads from the folder, or None if the folder lacks the files of the class that it picks."""
    from transformers import AutoTokenizer

    files = {path.name: path for pattern in VOCABULARY_FILES for path in folder.glob(pattern)}
    if not files:
        return None
    with TemporaryDirectory() as name, quiet_transformers():
        copy = Path(name)
        (copy / "config.json").write_text("{}")
        for path in (*files.values(), *(folder / file for file in SETTINGS_FILES if (folder / file).is_file())):
            # `transformers` would take a byte-order mark for part of the first token.
            (copy / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        config = _settings(copy / "config.json")
        if model_type := model_type_of(copy):
            (copy / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
        try:
            stock = AutoTokenizer.from_pretrained(copy, trust_remote_code=False, **unstated_settings(copy))
        except Exception as error:  # `tokenizers` raises nothing narrower
            reason = in_one_line(error).replace(name, str(folder))
            raise UserError(f"`transformers` cannot load the tokenizer in {folder}: {reason}") from None
    if not files.keys() & {JsonTokenizer.file_name, *stock.vocab_files_names.values()}:
        return None  # it would have made up a vocabulary of five tokens
    if not hasattr(stock, "backend_tokenizer"):
        raise UserError(f"{folder} has a {type(stock).__name__}, which cannot be stored as a tokenizer.json")
    added = read_json(folder / "added_tokens.json") if (folder / "added_tokens.json").is_file() else {}
    if any(stock.convert_tokens_to_ids(piece) != token for piece, token in added.items()):
        raise UserError(f"the ids in {folder}/added_tokens.json do not go on from the vocabulary's; restore the pair")
    return stock


def language_tokens(stock: Any) -> dict[str, int]:
    """The id of each language code of an mBART tokenizer. Other tokenizers have none."""
    return getattr(stock, "lang_code_to_id", {})


def from_stock(stock: Any, folder: Path) -> Tokenizer:
    """Our tokenizer with the ids of `stock`, which was loaded from `folder`.

    If a file in the folder already says all that, the file is taken as it is. Data is then known by the same
    fingerprint, whichever version of `transformers` prepared it.
    """
    named = (getattr(stock, f"{role}_token") for role in ("pad", "unk", "cls", "sep", "mask", "bos", "eos"))
    unspellable = {*named, *language_tokens(stock), *stock.init_kwargs.get(UNSPELLABLE_KEY, ())}
    resolved = JsonTokenizer.with_markers(stock.backend_tokenizer.to_str().encode(), _roles(stock), unspellable)
    if (path := folder / SentencePieceTokenizer.file_name).is_file() and (folder / JsonTokenizer.file_name).is_file():
        try:
            original: Tokenizer = SentencePieceTokenizer(path.read_bytes())
        except RuntimeError:  # tiktoken's files have the same name
            return resolved
        is_alike = original.special == resolved.special and original.matches(resolved)
        if is_alike and not original.text_encoded_otherwise(resolved):
            return original
    if (path := folder / JsonTokenizer.file_name).is_file() and len(resolved) == len(stock):
        original = JsonTokenizer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        if original.special == resolved.special and original.matches(resolved) and _rules(original) == _rules(resolved):
            return original
    return resolved


def _roles(stock: Any) -> list[str] | None:
    """The spellings of the five special tokens, or None if `stock` does not even name a token that ends a text.

    A decoder's end token also starts a text, if it has nothing else for that. No other roles share an entry, so a
    tokenizer without its own gets new ones: stock models find the padding by its id.
    """
    if not (separator := stock.sep_token or stock.eos_token):
        return None
    start = stock.cls_token or stock.bos_token or separator
    usual = dict(zip(SpecialTokens._fields, special_spellings(list(stock.get_vocab())), strict=True))
    unknown = usual["unknown"] if stock.unk_token in (None, start, separator) else stock.unk_token
    pad = usual["pad"] if stock.pad_token in (None, unknown, start, separator) else stock.pad_token
    mask = usual["mask"] if stock.mask_token in (None, pad, unknown, start, separator) else stock.mask_token
    return [pad, unknown, start, separator, mask]


def _rules(tokenizer: Tokenizer) -> list[Any]:
    """All but the vocabulary that decides a JSON tokenizer's ids."""
    backend = tokenizers.Tokenizer.from_buffer(tokenizer.model)
    steps = [step and step.__getstate__() for step in (backend.normalizer, backend.pre_tokenizer)]
    return [
        *steps,
        {token: repr(added) for token, added in backend.get_added_tokens_decoder().items() if not added.special},
    ]
