"""MASS (Song et al. 2019): hide one span from the encoder, and have the decoder predict only that span."""

from random import Random
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from data_tools.batch import Stream
from data_tools.objectives.base import Example, Objective, below, enclose, share_of
from data_tools.sampling import Passage
from data_tools.tokenizer import Tokenizer


class MassObjective(Objective):
    architecture = "mass"
    tasks = ("span",)
    overhead = 2

    name: Literal["mass"] = "mass"
    span_ratio: float = Field(default=0.5, gt=0, le=1)
    span_tokens: PositiveInt | None = None  # a count, which overrides the ratio
    edge_share: float = Field(default=0.2, ge=0, le=0.5)  # of spans that start the passage, and of those that end it
    first_decoder_input: Literal["previous", "mask"] = "previous"

    def span_length(self, passage_length: int) -> int:
        return min(passage_length, self.span_tokens or share_of(passage_length, self.span_ratio))

    def targets_per_row(self, row_length: int) -> int:
        # No row holds more than one filled with the passage length that has the most targets per slot.
        lengths = range(1, row_length - self.overhead + 1)
        return max(self.span_length(length) * row_length // (length + self.overhead) for length in lengths)

    def example(self, passage: Passage, tokenizer: Tokenizer, rng: Random) -> Example:
        size = self.span_length(len(passage.tokens))
        start = 1 + self._span_offset(len(passage.tokens) - size, rng)
        tokens = enclose(tokenizer, passage.tokens)
        labels = tokens[start : start + size].copy()
        previous = tokens[start - 1 : start - 1 + size].copy()
        if self.first_decoder_input == "mask":
            previous[0] = tokenizer.special.mask
        tokens[start : start + size] = self.corrupt(labels.tolist(), tokenizer, rng)
        return span_example(tokens, previous, start, labels, passage.language)

    def _span_offset(self, last: int, rng: Random) -> int:
        draw = rng.random()
        if draw < self.edge_share:
            return 0
        return last if draw < 2 * self.edge_share else below(last + 1, rng)


def span_example(tokens: np.ndarray, previous: np.ndarray, start: int, labels: np.ndarray, language: int) -> Example:
    """The decoder is fed the token before each target, at that token's place in the sentence."""
    slots = np.arange(len(previous))
    encoder = Stream(tokens, np.arange(len(tokens)), language, 0, len(tokens))
    decoder = Stream(previous, slots + (start - 1), language, 0, slots + 1)
    return Example(encoder, slots, labels, decoder=decoder)
