"""Documents from the files that users have: text, JSONL and Parquet, plain or compressed."""

import codecs
import glob
import json
import lzma
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet
import zstandard

from data_tools.errors import UserError

JSON_LINES = {".jsonl", ".ndjson", ".json"}
# Read as plain text, these would put their markup into the corpus.
UNSUPPORTED = {".csv", ".tsv", ".arrow", ".zip", ".tar", ".tgz", ".gzip"}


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
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
                raise UserError(f"{path} cannot be read: {error}") from None

    def _texts(self, path: Path) -> Iterator[str]:
        kind = _kind(path)
        if not kind and self.text_key != Reader.text_key:
            raise UserError(f"{path} is read as plain text, which has no --text-key; if it is JSONL, name it *.jsonl")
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
    """The given files, and in place of a folder the files below it, in order."""
    files = [file for path in paths for file in (sorted(_walk(path)) if path.is_dir() else [path])]
    if not files:
        raise UserError("the input holds no files")
    seen: dict[Path, Path] = {}
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a file or a folder")
        if _kind(file) in UNSUPPORTED:
            raise UserError(f"{file}: {_kind(file)} files are not supported; convert it to text, JSONL or Parquet")
        if file.resolve() in seen:
            raise UserError(f"{file} is in the input twice (also as {seen[file.resolve()]}); name it once")
        seen[file.resolve()] = file
    return files


def describe_files(files: Iterable[Path]) -> str:
    """So that the user sees a file that was taken for the wrong format."""
    names = {"": "plain text", ".parquet": "Parquet"} | dict.fromkeys(JSON_LINES, "JSONL")
    counts = Counter(names[_kind(file)] for file in files)
    return ", ".join(f"{count:,} {name} file{'s' * (count > 1)}" for name, count in counts.items())


def _walk(folder: Path) -> Iterator[Path]:
    """Follows links, from which corpora are often put together. Leaves out hidden files and the folder's own notes."""
    for path in folder.iterdir():
        if not path.name.startswith((".", "README", "LICENSE")):
            yield from _walk(path) if path.is_dir() else [path]


def _kind(path: Path) -> str:
    """The extension that tells the format: `.jsonl` for `A.JSONL.00.gz`, and nothing for plain text."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    kind = next((suffix for suffix in suffixes if suffix in {".txt", ".parquet", *JSON_LINES, *UNSUPPORTED}), "")
    return "" if kind == ".txt" else kind


def _parse_json(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not a JSON record ({error.msg}); JSONL has one object per line") from None


def _stream(loader: str, path: Path, **options: str) -> Iterator[dict[str, Any]]:
    if path.stat().st_size == 0 or (loader == "parquet" and pyarrow.parquet.read_metadata(path).num_rows == 0):
        return
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even a local read calls out, and waits on a closed network
    files = glob.escape(str(path.absolute()))
    records = datasets.load_dataset(loader, data_files=files, split="train", streaming=True, **options)
    for table in records.with_format("arrow").iter(batch_size=256):
        yield from table.to_pylist()
