"""Reads a Hugging Face folder's tensors one at a time, so that a model need not fit in a rank's memory."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from unimass.data_tools.common.errors import UserError
from unimass.data_tools.common.files import read_json
from unimass.data_tools.tokenization.resolving import in_one_line

if TYPE_CHECKING:
    from torch import Tensor

HEAD_PREFIXES = ("lm_head.", "head.")
BODY_PREFIX = re.compile(r"^(model\.|transformer\.|ultrabert\.)?")  # a class for another task has another, or none


@contextmanager
def reporting_damage(folder: Path) -> Iterator[None]:
    """Turns any failure to read the folder's weights into a UserError."""
    try:
        yield
    except Exception as error:  # each file format has its own kinds
        advice = "if a file is damaged, or a Git LFS pointer, copy or download it again"
        raise UserError(f"the weights in {folder} do not load ({in_one_line(error)}); {advice}") from None


class WeightFiles(Mapping[str, "Tensor"]):
    """The stored tensors in fp32, by the names that they have in the class with a language-model head."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getitem__(self, name: str) -> "Tensor":
        path, stored_name = self._places[name]
        # The file is mapped anew for each tensor, since the pages that were read count as memory until it is closed.
        with reporting_damage(self._folder):
            if path.suffix == ".bin":
                return _pickled(path)[stored_name].float().clone()
            with safe_open(path, "pt") as file:
                return file.get_tensor(stored_name).float()

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    @cached_property
    def _places(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file, and its name there."""
        places = {}
        with reporting_damage(self._folder):
            for path in self._files():
                for name in _names_in(path):
                    own = re.sub(r"^cls\.", "head.decoder.", name)  # as UltraBERT is saved
                    places[own if own.startswith(HEAD_PREFIXES) else BODY_PREFIX.sub("model.", own)] = path, name
        # Tied tensors are stored once, and `safetensors` by itself keeps the output layer's name.
        if read_json(self._folder / "config.json").get("tie_word_embeddings"):
            for name in places.keys() & {"lm_head.weight", "head.decoder.weight"}:
                places.setdefault("model.embed_tokens.weight", places[name])
        return places

    def _files(self) -> list[Path]:
        """The files that `transformers` would read."""
        named = read_json(self._folder / "config.json").get("transformers_weights")
        wholes = ("model.safetensors", "pytorch_model.bin")
        names = [named] if named else [whole + suffix for whole in wholes for suffix in ("", ".index.json")]
        for path in (self._folder / name for name in names):
            if path.is_file() and path.suffix == ".json":
                return [self._folder / name for name in sorted(set(read_json(path)["weight_map"].values()))]
            if path.is_file():
                return [path]
        raise FileNotFoundError(f"there is none of {', '.join(names)}")


def _names_in(path: Path) -> list[str]:
    if path.suffix == ".bin":
        return list(_pickled(path))
    with safe_open(path, "np") as file:
        return list(file.keys())


def _pickled(path: Path) -> dict[str, "Tensor"]:
    import torch

    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
