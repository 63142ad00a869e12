"""Documents from the files that users have: text, JSONL and Parquet, plain or compressed."""

import codecs
import glob
import itertools
import json
import lzma
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from data_tools.errors import UserError

COMPRESSIONS = {".gz", ".bz2", ".xz", ".zst"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
# Read as plain text, these would put their markup into the corpus.
UNSUPPORTED = {".csv", ".tsv", ".arrow", ".zip", ".tar"}


@dataclass(frozen=True)
class Reader:
    text_key: str = "text"
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is not an encoding; try utf-8, utf-16 or cp1252") from None

    def documents(self, paths: Iterable[Path]) -> Iterator[str]:
        """Every document that is not blank, in order."""
        for path in paths:
            try:
                yield from (text for text in self._texts(path) if text.strip())
            except UnicodeError as error:
                raise UserError(f"{path} is not {self.encoding} text ({error}); give its --encoding") from None
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise UserError(f"{path} cannot be read: {error}") from None

    def _texts(self, path: Path) -> Iterator[str]:
        kind = _kind(path)
        if kind == ".parquet":
            for number, record in enumerate(_stream("parquet", path), 1):
                yield self._text_of(record, f"{path}, row {number}")
            return
        # JSONL is read as lines: the JSON loader would turn some strings into dates, and names no line in errors.
        for number, record in enumerate(_stream("text", path, encoding=self.encoding), 1):
            line = record["text"].removeprefix("\ufeff")
            if "\0" in line[:2]:
                raise UserError(f"{path}, line {number} is not {self.encoding} text; give its --encoding")
            if kind not in JSON_LINES:
                yield line
            elif line.strip():
                place = f"{path}, line {number}"
                yield self._text_of(_parse_json(line, place), place)

    def _text_of(self, record: Any, place: str) -> str:
        if not isinstance(record, dict):
            raise UserError(f"{place}: expected one JSON object per line, found a {type(record).__name__}")
        if self.text_key not in record:
            raise UserError(f"{place}: no key {self.text_key!r} among {', '.join(record)}; choose one with --text-key")
        text = "" if record[self.text_key] is None else record[self.text_key]
        if not isinstance(text, str):
            raise UserError(f"{place}: {self.text_key!r} is a {type(text).__name__}, not text; check --text-key")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"{place}: the text holds half of a surrogate pair; mend or remove the record") from None
        return text


def find_files(paths: Iterable[Path]) -> list[Path]:
    """The given files, and in place of a folder the files below it that are not hidden."""
    files = []
    for path in paths:
        if path.is_dir():
            visible = (file for file in path.rglob("*") if not _is_hidden(file.relative_to(path)))
            if not (found := sorted(file for file in visible if file.is_file())):
                raise UserError(f"{path} holds no files")
            files += found
        elif path.is_file():
            files.append(path)
        else:
            raise UserError(f"{path} is not a file or a folder")
    for file in files:
        if _kind(file) in UNSUPPORTED:
            raise UserError(f"{file}: {_kind(file)} files are not supported; convert it to text, JSONL or Parquet")
    return files


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _kind(path: Path) -> str:
    """The extension that tells the format: `.jsonl` for `A.JSONL.gz`."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    return next(itertools.dropwhile(COMPRESSIONS.__contains__, suffixes), "")


def _parse_json(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not a JSON record ({error.msg}); JSONL has one object per line") from None


def _stream(loader: str, path: Path, **options: str) -> Iterator[dict[str, Any]]:
    if path.stat().st_size == 0:
        return
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even a local read calls out, and waits on a closed network
    files = glob.escape(str(path.absolute()))
    records = datasets.load_dataset(loader, data_files=files, split="train", streaming=True, **options)
    for table in records.with_format("arrow").iter(batch_size=256):
        yield from table.to_pylist()
