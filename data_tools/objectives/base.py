"""What every objective provides, and the pieces that they share."""

from abc import abstractmethod
from collections.abc import Iterable
from random import Random
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from data_tools.batch import NO_LABEL, Stream
from data_tools.sampling import Passage
from data_tools.settings import Settings
from data_tools.tokenizer import Tokenizer

Share = Annotated[float, Field(ge=0, le=1)]


class Example(NamedTuple):
    """One training example, with slots counted from its own start. An int stands for one value at every slot."""

    encoder: Stream
    target_slots: np.ndarray  # in the decoder, if there is one
    labels: np.ndarray
    task: int = 0
    next_sentence: int = NO_LABEL
    decoder: Stream | None = None


class Objective(Settings):
    """Settings, and a pure function from a passage and a generator to an example."""

    architecture: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]]
    overhead: ClassVar[int]  # the most special tokens that an example adds to its passage

    mask_token_share: Share = 0.8
    random_token_share: Share = 0.1

    @model_validator(mode="after")
    def _check_replacement_shares(self) -> Self:
        if self.mask_token_share + self.random_token_share > 1 + 1e-9:
            raise ValueError("mask_token_share and random_token_share add up to more than 1")
        return self

    @abstractmethod
    def example(self, passage: Passage, tokenizer: Tokenizer, rng: Random) -> Example: ...

    @abstractmethod
    def targets_per_row(self, row_length: int) -> int:
        """Room to keep for a row's targets. It is also the decoder's length, so with a decoder it must always do."""

    def corrupt(self, tokens: Iterable[int], tokenizer: Tokenizer, rng: Random) -> list[int]:
        """Turn each token into [MASK], into a random token, or leave it."""
        mask, ordinary = tokenizer.special.mask, tokenizer.ordinary_ids
        masked, changed = self.mask_token_share, self.mask_token_share + self.random_token_share
        return [
            mask
            if (draw := rng.random()) < masked
            else ordinary[below(len(ordinary), rng)]
            if draw < changed
            else token
            for token in tokens
        ]


def below(limit: int, rng: Random) -> int:
    """A uniform integer in `[0, limit)`. Python keeps only `random()` the same across versions."""
    return int(rng.random() * limit)


def share_of(count: int, share: float) -> int:
    """Rounded to the nearest, and at least one."""
    return max(1, int(count * share + 0.5))


def enclose(tokenizer: Tokenizer, *segments: np.ndarray) -> np.ndarray:
    """`[CLS] A [SEP]` or `[CLS] A [SEP] B [SEP]`."""
    tokens = np.empty(1 + sum(len(segment) + 1 for segment in segments), np.int32)
    tokens[0] = tokenizer.special.start
    start = 1
    for segment in segments:
        end = start + len(segment)
        tokens[start:end] = segment
        tokens[end] = tokenizer.special.separator
        start = end + 1
    return tokens
