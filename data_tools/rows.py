"""The endless list of rows that a run trains on: row `n` is a function of the seed and `n` alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from data_tools.batch import Batch
from data_tools.corpus import Corpus, Split
from data_tools.errors import UserError
from data_tools.objectives.base import Example, Objective
from data_tools.packing import RowShape, pack
from data_tools.sampling import Blend, Windows, stable_hash
from data_tools.tokenizer import Tokenizer

SAMPLE_TOKENS = 2**19
DECODER_ALIGNMENT = 8  # fused attention kernels want this of a mask's rows


@dataclass(frozen=True)
class Mixture:
    """Corpora that share a tokenizer. Without weights, each weighs as much as it is long."""

    corpora: Sequence[Corpus]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for corpus in self.corpora:
            if corpus.tokenizer.fingerprint != self.tokenizer.fingerprint:
                first = self.corpora[0].folder
                raise UserError(f"{first} and {corpus.folder} have different tokenizers; prepare both with one")

    @classmethod
    def open(cls, arguments: Sequence[str]) -> "Mixture":
        """From the values of `--data`, each `DIR` or `DIR:WEIGHT`."""
        folders, weights = zip(*map(_folder_and_weight, arguments), strict=True)
        if None in weights and any(weights):
            raise UserError("give a weight to every --data, or to none")
        return cls([Corpus.open(folder) for folder in folders], None if None in weights else weights)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpora[0].tokenizer

    @property
    def languages(self) -> tuple[str, ...]:
        return tuple(sorted({corpus.manifest.language for corpus in self.corpora}))


def _folder_and_weight(argument: str) -> tuple[Path, float | None]:
    folder, _, text = argument.rpartition(":")
    if Path(argument).exists() or not folder:
        return Path(argument), None
    try:
        weight = float(text)
    except ValueError:
        return Path(argument), None
    if not 0 < weight < float("inf"):
        raise UserError(f"the weight in --data {argument} must be a number above 0")
    return Path(folder), weight


class Rows:
    def __init__(self, mixture: Mixture, split: Split, objective: Objective, length: int, seed: int) -> None:
        self._objective = objective
        self._tokenizer = mixture.tokenizer
        self._seed = seed
        sources, weights = [], []
        for number, corpus in enumerate(mixture.corpora):
            if documents := corpus.splits[split]:
                language = mixture.languages.index(corpus.manifest.language)
                sources.append(Windows(documents, language, length, objective.overhead, stable_hash(seed, number)))
                weights.append(mixture.weights[number] if mixture.weights else sources[-1].per_epoch)
        self.blend = Blend(sources, weights)
        self.per_epoch = sum(source.per_epoch for source in sources)
        targets = objective.targets_per_row(length)
        has_decoder = objective.architecture == "mass"
        self.shape = RowShape(length, -(-targets // DECODER_ALIGNMENT) * DECODER_ALIGNMENT * has_decoder, targets)

    def examples(self, row: int) -> list[Example]:
        rng = Random(stable_hash(self._seed, "row", row))
        return [self._objective.example(passage, self._tokenizer, rng) for passage in self.blend[row]]

    def sample_token_counts(self) -> np.ndarray:
        """How often each token occurs in the first rows, which are a random sample of the data."""
        rows = range(min(self.per_epoch, SAMPLE_TOKENS // self.shape.encoder_length))
        tokens = np.concatenate([passage.tokens for row in rows for passage in self.blend[row]])
        return np.bincount(tokens, minlength=len(self._tokenizer))

    def batch(self, rows: Iterable[int | None]) -> Batch[np.ndarray]:
        """`None` asks for an empty row."""
        examples = [[] if row is None else self.examples(row) for row in rows]
        return pack(examples, self.shape, self._tokenizer.special.pad)
