"""The SentencePiece tokenizer, and the tables over its ids that objectives use."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from data_tools.errors import UserError
from data_tools.files import atomic_file
from data_tools.system import usable_cores

MODEL_FILE = "tokenizer.model"
SENTENCE_ENDINGS = (".", "!", "?", "。", "！", "？", "।", "؟", "<0x0A>")


class SpecialTokens(NamedTuple):
    pad: int
    unknown: int
    start: int
    separator: int
    mask: int


SPECIAL_PIECES = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")  # in SpecialTokens' order


class Tokenizer:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.pieces: list[str] = self._processor.id_to_piece(list(range(len(self._processor))))
        _refuse_other_kinds(model)
        self.special = SpecialTokens(*map(self.pieces.index, SPECIAL_PIECES))

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Open the tokenizer of a tokenizer folder, a prepared folder, a checkpoint or an export."""
        path = folder / MODEL_FILE
        if folder.is_file():
            raise UserError(f"{folder} is a file; name the folder that holds {MODEL_FILE}")
        if not path.is_file():
            raise UserError(f"{folder} holds no {MODEL_FILE}; name a folder that `unimass tokenizer` wrote")
        try:
            return cls(path.read_bytes())
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model; train one with `unimass tokenizer`") from None

    def save(self, folder: Path) -> None:
        with atomic_file(folder / MODEL_FILE) as partial:
            partial.write_bytes(self.model)

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Text that spells a special token stays text."""
        return self._processor.encode(list(texts), num_threads=usable_cores())

    def decode(self, tokens: Sequence[int]) -> str:
        return self._processor.decode(list(tokens))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model).hexdigest()

    @cached_property
    def ordinary_ids(self) -> list[int]:
        return [token for token in range(len(self)) if token not in self.special]

    @cached_property
    def ends_sentence(self) -> np.ndarray:
        """For each id, whether a sentence may end with it."""
        return np.array([piece.rstrip("\"')”’").endswith(SENTENCE_ENDINGS) for piece in self.pieces])


def _refuse_other_kinds(model: bytes) -> None:
    """With any other kind, text could spell a special token, and an export would give other ids."""
    proto = ModelProto.FromString(model)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    unspellable = {piece.piece for piece in proto.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)}
    needs = {
        f"{', '.join(SPECIAL_PIECES)} as control pieces": unspellable.issuperset(SPECIAL_PIECES),
        "BPE with byte fallback": trainer.model_type == trainer.BPE and trainer.byte_fallback,
        "no normalisation": normalizer.name == "identity" and not normalizer.remove_extra_whitespaces,
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise UserError(f"a tokenizer must have {'; '.join(missing)}. Train one with `unimass tokenizer`")
