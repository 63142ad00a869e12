"""What every kind of tokenizer provides, and the tables over its ids that objectives use."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import regex

from unimass.data_tools.common.files import atomic_file
from unimass.data_tools.tokenization.layout import START, TextLayout

SENTENCE_ENDINGS = (".", "!", "?", "。", "！", "？", "।", "؟", "۔", "።", "։", "។", "။", "།", "\n")
CLOSING_MARKS = "\"')”’»」』）》"  # that may follow the ending
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

# The libraries take about a hundred times a text's size in memory, so a long one is encoded in stretches.
LONG_TEXT = 1_000_000
STRETCH = 100_000
STRETCHES_AT_ONCE = 32

# Texts on which tokenizers with one vocabulary but other settings differ.
PROBES = (
    "The miller's wife paid 1,250 (or more), didn't she?",
    "Bären sind schön, et l'été aussi.",
    "北京是中国的首都。",
    "  two  spaces\tand a\nline break ",
    "a ﬁne Ａ 🦉",
)
TRIAL_ENTRIES = 5000  # of a vocabulary, on which two tokenizers are compared
# Characters of each kind that a normaliser may change or a splitter set apart.
TRIAL_CHARACTERS = (range(1, 0x250), range(0x250, 0x3400, 7), range(0x3400, 0xD800, 499), range(0xF900, 0x20000, 61))
UNKNOWN_MARK = "\ufffc"  # stands for an unknown token in decoded text


class SpecialTokens(NamedTuple):
    """The ids that objectives place themselves, and that no text is encoded to, except for `unknown`.

    In a decoder's tokenizer, `start` and `separator` may be one id.
    """

    pad: int
    unknown: int
    start: int
    separator: int
    mask: int

    @property
    def of_a_prompt(self) -> tuple[int, ...]:
        """What a published decoder reads before a text: its start token, if that is not just its end token."""
        return () if self.start == self.separator else (self.start,)


# In SpecialTokens' order: BERT's spelling, which is ours too, and BART's.
SPECIAL_PIECES = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
BART_SPECIAL_PIECES = ("<pad>", "<unk>", "<s>", "</s>", "<mask>")


class Encoded(NamedTuple):
    """The tokens of several texts, end to end."""

    tokens: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[Sequence[int]]) -> "Encoded":
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return cls(np.fromiter(chain.from_iterable(texts), np.int32, lengths.sum()), lengths)

    def select(self, chosen: np.ndarray) -> "Encoded":
        """The texts for which the boolean array `chosen` is true."""
        return Encoded(self.tokens[chosen.repeat(self.lengths)], self.lengths[chosen])

    def replacing(self, texts: dict[int, np.ndarray]) -> "Encoded":
        """A copy in which the texts at some indices have other tokens."""
        if not texts:
            return self
        parts = [texts.get(index, part) for index, part in enumerate(np.split(self.tokens, self.lengths.cumsum()[:-1]))]
        return Encoded(np.concatenate(parts), np.array([len(part) for part in parts]))


class Tokenizer(ABC):
    """Turns text into ids and back. `model` is the content of its file, and `pieces` spells each id."""

    file_name: ClassVar[str]
    records_spaces = True  # and so decoding need not guess them
    layout = TextLayout()  # of the model that it serves; see `laid_out`
    _languages: Sequence[str] = ()
    _language_token: int | None = None
    _between_words = regex.compile(r"(?<=\w)(?= \w)|(?<=\p{L})(?=[\n\p{Terminal_Punctuation}])")

    def __init__(self, model: bytes, pieces: list[str], special_pieces: Sequence[str]) -> None:
        self.model = model
        self.pieces = pieces
        self.special = SpecialTokens(*map(pieces.index, special_pieces))

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with no special tokens added. Text that spells a special token stays text."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """The text of these ids, without the special tokens."""

    def decode_marking_unknown(self, tokens: Sequence[int]) -> str:
        """The text of ids of which only unknown ones are special, with UNKNOWN_MARK for each of those."""
        return self.decode(tokens)

    def unknown_spans(self, text: str) -> list[tuple[int, int]]:
        """Where each stretch of the text that is encoded as the unknown token starts and ends."""
        return []

    @property
    def spells_all_text(self) -> bool:
        """Whether it has a token for each byte, so that no text is encoded as the unknown token."""
        return True

    @abstractmethod
    def spellings(self) -> list[bytes]:
        """The UTF-8 that each id stands for, with the space before it if it has one."""

    @property
    def markers(self) -> list[str]:
        """The entries that the tokenizer's maker defined, such as `<ans>`. Each is one token wherever it stands."""
        return []

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of texts that go on from another, and so get no space in front that they do not have."""
        return self.encode(texts)

    def encode_corpus(self, texts: Sequence[str]) -> Encoded:
        """The ids of `encode`, as fast as they can be had, in memory that suits a text of any length."""
        long = {index: self._encode_long(text) for index, text in enumerate(texts) if len(text) > LONG_TEXT}
        return self._encode_short([text if len(text) <= LONG_TEXT else "" for text in texts]).replacing(long)

    def _encode_short(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of(self.encode(texts))

    def _encode_long(self, text: str) -> np.ndarray:
        stretches = _stretches(text, self._between_words)
        parts = [Encoded.of(self.encode([next(stretches)])).tokens]
        while batch := list(islice(stretches, STRETCHES_AT_ONCE)):
            parts.append(Encoded.of(self.encode_continuations(batch)).tokens)
        return np.concatenate(parts)

    def save(self, folder: Path) -> None:
        with atomic_file(folder / self.file_name) as partial:
            partial.write_bytes(self.model)

    def __len__(self) -> int:
        return len(self.pieces)

    def matches(self, other: "Tokenizer") -> bool:
        """Whether every id means the same, whichever library version wrote the files."""
        return self.pieces == other.pieces

    def text_encoded_otherwise(self, other: "Tokenizer", texts: Sequence[str] = PROBES) -> str | None:
        """The first of some trial texts to which the two tokenizers give different ids, or None if they agree."""
        both = zip(texts, self.encode(texts), other.encode(texts), strict=True)
        return next((text for text, ours, theirs in both if ours != theirs), None)

    def difference_from(self, other: "Tokenizer") -> str | None:
        """In words, why data that one of the two has encoded would mislead a model of the other; None if it would not.

        They are compared by what they do, since the same rules can be written in many ways.
        """
        if self.fingerprint == other.fingerprint:
            return None
        if not self.matches(other):
            return "their entries differ"
        if self.special != other.special:
            return "their special tokens differ"
        texts = [*PROBES, *self.markers, *other.markers]
        if type(self) is type(other):  # a SentencePiece model and its export may differ on rare strings
            entries = [self.decode([token]) for token in self.ordinary_ids[:: 1 + len(self) // TRIAL_ENTRIES]]
            texts += [*entries, *map(str.upper, entries), *map("".join, pairwise(entries)), "a" * 60, "a" * 150]
            texts += [f"a{chr(character)}a" for character in chain(*TRIAL_CHARACTERS)]
        text = self.text_encoded_otherwise(other, texts)
        return None if text is None else f"they give {text!r} different ids"

    def laid_out(self, layout: TextLayout, languages: Sequence[str] = ()) -> Self:
        """A copy that places special tokens as a model with this layout and these languages expects them."""
        tokenizer = copy.copy(self)
        tokenizer.layout, tokenizer._languages = layout, languages
        if layout.language_tokens:
            for language in languages:
                layout.language_token(language)  # refuses now, and not in the middle of training
        return tokenizer

    def in_language(self, language: int) -> Self:
        """The tokenizer whose `start` and `decoder_start` are those of a text in the language with this id."""
        if not self.layout.language_tokens:
            return self
        tokenizer = copy.copy(self)
        tokenizer._language_token = self.layout.language_token(self._languages[language])
        return tokenizer

    @property
    def start(self) -> int:
        """The token before a text: [CLS] or, for mBART after `in_language`, the code of the text's language."""
        return self.special.start if self._language_token is None else self._language_token

    @property
    def decoder_start(self) -> tuple[int, ...]:
        """The tokens that a decoder is fed before the first token of a text."""
        first, *forced = (self.start if token == START else token for token in self.layout.decoder_start)
        return first, *(token for token in forced if token != self.special.separator)  # which would end the search

    def as_source(self, enclosed: np.ndarray) -> np.ndarray:
        """`[CLS] text [SEP]` in the order in which the encoder reads it. The first mBART has its language code last."""
        return np.roll(enclosed, -1) if self.layout.language_last else enclosed

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the tokenizer's file."""
        return hashlib.sha256(self.model).hexdigest()

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """Every id but those of the five special tokens."""
        return [token for token in range(len(self)) if token not in self.special]

    @cached_property
    def ends_sentence(self) -> np.ndarray:
        """For each id, whether a sentence may end with it."""
        texts = (spelling.decode(errors="replace") for spelling in self.spellings())
        return np.array([has_sentence_end(text) for text in texts])

    @cached_property
    def sentence_end_ids(self) -> frozenset[int]:
        """The ids for which `ends_sentence` is true."""
        return frozenset(self.ends_sentence.nonzero()[0].tolist())

    @cached_property
    def starts_word(self) -> np.ndarray:
        """For each id, whether a word starts with it. In a script without spaces, any whole character does."""
        inside_word = regex.compile(rf"(?![{UNSPACED_SCRIPTS}])[\p{{L}}\p{{N}}]|\p{{M}}")
        # A piece may hold part of a character. Completing it with any bytes gives one from the same block.
        completed = ((spelling + b"\xa0\xa0\xa0") for spelling in self.spellings())
        return np.array(
            [not (0x80 <= text[0] < 0xC0 or inside_word.match(text.decode(errors="ignore"))) for text in completed]
        )


def special_spellings(pieces: Sequence[str]) -> list[str]:
    """How a vocabulary spells each special token, or how it will once the token is added."""
    known = set(pieces)
    pairs = zip(SPECIAL_PIECES, BART_SPECIAL_PIECES, strict=True)
    return [barts if barts in known and ours not in known else ours for ours, barts in pairs]


def _stretches(text: str, boundaries: regex.Pattern) -> Iterator[str]:
    """Yields the text in parts, cut where no token would span the cut or else after LONG_TEXT more characters."""
    start = 0
    while start < len(text):
        latest = start + STRETCH + LONG_TEXT
        boundary = boundaries.search(text, start + STRETCH, latest)
        end = boundary.start() if boundary else latest
        yield text[start:end]
        start = end


def has_sentence_end(text: str) -> bool:
    """Whether a text ends as a sentence does, before any closing marks."""
    return text.rstrip(CLOSING_MARKS).endswith(SENTENCE_ENDINGS)
