"""Finds in parallel text which entries of an old vocabulary translate each entry of a new one, by IBM Model 1."""

import heapq
import logging
import random
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
import regex

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.tokenization.base import UNSPACED_SCRIPTS, Tokenizer, has_sentence_end

log = logging.getLogger(__name__)

MOST_PAIRS = 200_000
MOST_CHARACTERS = 1000  # of a side, since a pair's links grow with the square of its length
MOST_LINKS = 20_000_000  # each takes about 70 bytes while they are sorted
ROUNDS = 5
SWAPPED_RATIO = 1.25  # by which the new tokenizer may suit the targets better than the sources

_UNSPACED = regex.compile(rf"[{UNSPACED_SCRIPTS}]")

TokenPair = tuple[list[int], list[int]]


class Alignment(NamedTuple):
    """How often each of some `new` ids is expected to stand for the `old` id beside it. They are sorted by `new`."""

    new: np.ndarray
    old: np.ndarray
    counts: np.ndarray


def align(pairs: Iterable[Sequence[str]], new: Tokenizer, old: Tokenizer) -> Alignment:
    """The alignment of sources under `new` with their targets under `old`, as the mean of both directions' models."""
    sources, targets = zip(*_sample(pairs), strict=True)
    _refuse_swapped(sources, targets, new, old)
    codes = {old.pieces[token] for _, token in old.layout.language_tokens}
    markers = ({*new.markers} & {*old.markers}) | codes  # which mean the same in any language
    sides = _known_tokens(new, sources, markers), _known_tokens(old, targets, markers)
    encoded = _within_limit(zip(*sides, strict=True))
    if not encoded:
        raise UserError(f"the model's tokenizer knows nothing in {arg.target}, or the new one nothing in {arg.source}")
    log.info("aligning %s pairs", f"{len(encoded):,}")
    new_ids, old_ids = (np.concatenate(side) for side in zip(*encoded, strict=True))
    new_slots, old_slots = _links(encoded)
    distinct, of_link = np.unique(new_ids[new_slots] * len(old) + old_ids[old_slots], return_inverse=True)
    new_ids, old_ids = np.divmod(distinct, len(old))
    counts = _expected_counts(of_link, new_slots, old_ids) + _expected_counts(of_link, old_slots, new_ids)
    return Alignment(new_ids, old_ids, counts / 2)


def _sample(pairs: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """A uniform sample of the short pairs, in random order."""
    rng, short = random.Random(0), (pair for pair in pairs if max(map(len, pair)) <= MOST_CHARACTERS)
    if not (sample := heapq.nsmallest(MOST_PAIRS, short, key=lambda _: rng.random())):
        wanted = f"give a sentence or a word on each line, of at most {MOST_CHARACTERS:,} characters"
        raise UserError(f"{arg.source} and {arg.target} hold no pair to align; {wanted}")
    return sample


def _refuse_swapped(sources: Sequence[str], targets: Sequence[str], new: Tokenizer, old: Tokenizer) -> None:
    def growth(texts: Sequence[str]) -> float:
        return (1 + _cost(new, texts[:2000])) / (1 + _cost(old, texts[:2000]))

    if growth(sources) > SWAPPED_RATIO * growth(targets):
        wanted = f"{arg.source} is the text in the new language, and {arg.target} its translation for the model"
        found = f"the new tokenizer suits {arg.target} better than {arg.source}"
        raise UserError(f"{found}, so swap them: {wanted}. Or train the tokenizer on more of the new language")


def _cost(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    """The texts' tokens, and one for each unknown byte, since WordPiece makes one token of a whole unknown word."""
    cost = 0
    for text, tokens in zip(texts, _encoded(tokenizer, texts), strict=True):
        spans = tokenizer.unknown_spans(text) if tokenizer.special.unknown in tokens else []
        cost += len(tokens) + sum(len(text[start:end].encode()) for start, end in spans)
    return cost


def _known_tokens(tokenizer: Tokenizer, texts: Sequence[str], markers: set[str]) -> Iterable[list[int]]:
    left_out = {tokenizer.special.unknown, *(token for token, piece in enumerate(tokenizer.pieces) if piece in markers)}
    return ([token for token in tokens if token not in left_out] for tokens in _encoded(tokenizer, texts))


def _encoded(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterable[list[int]]:
    """The ids of each text. One that is no sentence gets those that it has inside one: `Ġdog`, and not `dog`."""
    spellings, (trial,) = tokenizer.spellings(), tokenizer.encode_continuations([" a"])
    space = "" if b"".join(spellings[token] for token in trial).startswith(b"  ") else " "  # it may add its own
    for start in range(0, len(texts), 10_000):
        batch = texts[start : start + 10_000]
        phrases = (text if _UNSPACED.match(text) else space + text for text in filterfalse(_is_sentence, batch))
        of_phrases = iter(tokenizer.encode_continuations(list(phrases)))
        of_sentences = iter(tokenizer.encode(list(filter(_is_sentence, batch))))
        yield from (next(of_sentences if _is_sentence(text) else of_phrases) for text in batch)


def _is_sentence(text: str) -> bool:
    return has_sentence_end(text.rstrip())


def _within_limit(pairs: Iterable[TokenPair]) -> list[TokenPair]:
    """The first pairs with tokens on both sides, as many as have MOST_LINKS together."""
    kept, links = [], 0
    for source, target in filter(all, pairs):
        links += len(source) * len(target)
        if links > MOST_LINKS:
            break
        kept.append((source, target))
    return kept


def _links(pairs: Sequence[TokenPair]) -> tuple[np.ndarray, np.ndarray]:
    """Each slot of a source beside each slot of its target. A side's slots are numbered through all the pairs."""
    lengths = np.array([(len(source), len(target)) for source, target in pairs])
    starts = lengths.cumsum(0) - lengths
    links = [np.indices(shape).reshape(2, -1) + start[:, None] for shape, start in zip(lengths, starts, strict=True)]
    of_sources, of_targets = np.concatenate(links, axis=1, dtype=np.int32)
    return of_sources, of_targets


def _expected_counts(of_link: np.ndarray, slots: np.ndarray, causes: np.ndarray) -> np.ndarray:
    """How often each pair of ids is linked, if each of one side's `slots` has one cause on the other side.

    `of_link` gives each link's pair of ids, and `causes` each such pair's id on that other side.
    """
    chances: np.ndarray = np.ones(len(causes))
    for _ in range(ROUNDS):
        shares = chances[of_link]
        counts = np.bincount(of_link, shares / np.bincount(slots, shares)[slots])
        chances = counts / np.bincount(causes, counts)[causes]
    return counts
