"""The work of `tokenizer` and `prepare`: from users' text to data that `train` reads."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import new_folder
from unimass.data_tools.corpora.prepared import UNNAMED_LANGUAGE
from unimass.data_tools.preparing.prepare import Preparation
from unimass.data_tools.reading.readers import report_notes
from unimass.data_tools.tokenization import extending, training
from unimass.data_tools.tokenization.base import Tokenizer
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.model.huggingface.importing import warn_if_not_importable
from unimass.pretrain.requests.data import PrepareRequest, TokenizerRequest

log = logging.getLogger(__name__)

NOTABLE_SHARE = 0.1  # of the tokens, held out beyond what was asked for


@dataclass(frozen=True)
class CleanResult:
    """How many documents `clean` read, kept and removed. It is here so that naming it needs none of its packages."""

    out: Path
    read: int
    kept: int
    removed: dict[str, int]  # by step
    notes: dict[str, int]  # what was no document, such as a broken record, and how often


@dataclass(frozen=True)
class PrepareResult:
    """What a prepared folder holds, its validation split included."""

    out: Path
    documents: int  # or pairs
    tokens: int
    notes: dict[str, int]  # what was left out or changed on the way, and how often


def train_tokenizer(request: TokenizerRequest) -> Path:
    """Trains or extends a tokenizer on the request's files, and returns its folder."""
    out, vocab_size = request.out, request.vocab_size
    reader, paths = request.reader_and_files()
    notes: Counter[str] = Counter()
    with new_folder(out) as folder:
        documents = (text for item in reader.items(paths, notes) for text in item)
        if request.extend is not None and vocab_size:
            tokenizer = _extend_tokenizer(request.extend, documents, vocab_size, folder)
        else:
            tokenizer = training.train_tokenizer(documents, vocab_size)
            tokenizer.save(folder)
    report_notes(notes)
    log.info("wrote a tokenizer of %s entries to %s", f"{len(tokenizer):,}", out)
    return out


def _extend_tokenizer(name: str, documents: Iterable[str], vocab_size: int, folder: Path) -> Tokenizer:
    """Writes the extended tokenizer for us and for `transformers`, and says what it gains."""
    old = load_tokenizer(name)
    extending.check_size(old, vocab_size)
    passages = training.sample_passages(documents, extending.SAMPLE_CHARACTERS)
    new = extending.extend_tokenizer(old, passages, vocab_size)

    from unimass.model.huggingface.tokenizer import write_lone_tokenizer  # which loads torch

    write_lone_tokenizer(new, folder)
    before, after = (extending.Coverage.of(tokenizer, passages) for tokenizer in (old, new))
    log.info("tokens a word in that text: %.2f before, %.2f after", before.tokens_per_word, after.tokens_per_word)
    log.info("unknown tokens: %s before, %s after", f"{before.unknown_tokens:,}", f"{after.unknown_tokens:,}")
    return new


def prepare(request: PrepareRequest) -> PrepareResult | None:
    """Tokenizes the request's files, and returns what its folder holds, or None while other parts are unfinished."""
    out, lang, source_lang, target_lang = request.out, request.lang, request.source_lang, request.target_lang
    reader, paths = request.reader_and_files()
    reader = reader.for_languages(paths, lang, source_lang, target_lang)
    if (source_lang or target_lang) and not reader.reads_pairs:
        raise UserError(f"{arg.source_lang} and {arg.target_lang} are for pairs; give documents their {arg.lang}")
    languages = [given or lang or UNNAMED_LANGUAGE for given in (source_lang, target_lang)]
    if languages.count(UNNAMED_LANGUAGE) == 1:
        raise UserError(f"give both {arg.source_lang} and {arg.target_lang}")
    warn_if_not_importable(request.tokenizer)
    preparation = Preparation(
        paths,
        load_tokenizer(request.tokenizer),
        out,
        reader,
        languages[0],
        languages[1],
        request.validation_share,
        max_source_tokens=request.max_source_tokens,
        cut=request.cut,
    )
    manifest = preparation.run(*request.part_and_parts)
    if manifest is None:
        log.info("task %s is done; the last task to finish completes %s", request.task, out)
        return None
    held_out = [shard for shard in manifest.shards if shard.split == "validation"]
    documents, tokens = sum(shard.documents for shard in held_out), sum(shard.tokens for shard in held_out)
    report_notes(manifest.notes)
    kind = "pairs" if reader.reads_pairs else "documents"
    counts = f"{manifest.documents:,} {kind} and {manifest.tokens:,} tokens"
    log.info("%s holds %s (%s for validation)", out, counts, f"{documents:,} and {tokens:,}")
    if (held_share := tokens / manifest.tokens) > request.validation_share + NOTABLE_SHARE:
        remedy = f"prepare shorter documents, or give {arg.validation_share} 0"
        log.warning("whole %s are held out, here %.0f%% of the tokens; %s", kind, 100 * held_share, remedy)
    return PrepareResult(out, manifest.documents, manifest.tokens, dict(manifest.notes))
