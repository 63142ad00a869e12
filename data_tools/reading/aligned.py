"""Reads files whose texts go together by their order: sources and their targets, or the input of `generate`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.reading.detection import json_format
from unimass.data_tools.reading.fields import text_at
from unimass.data_tools.reading.formats import SGM, TEXT, format_of
from unimass.data_tools.reading.json_files import parse_json_line
from unimass.data_tools.reading.plain_text import plain_texts
from unimass.data_tools.reading.records import Input, Record

Line = tuple[str | int | None, str]  # a text, after its id or its number; a segment has the id of its translations


def aligned_texts(files: Sequence[Input]) -> Iterator[tuple[str, ...]]:
    """Yields the first text of each file, then the second, and so on, with blank ones too. Each file has one key."""
    files = [replace(file, is_aligned=True) for file in files]
    if not all(json_format(file.first_lines()) for file in files):
        files = [replace(file, format="txt") if _holds_json_as_text(file) else file for file in files]
    rows = zip_longest(*map(_lines, files))
    for count, row in enumerate(rows):
        if None not in row:
            ids, texts = zip(*row, strict=True)
            if isinstance(ids[0], str):
                _check_ids(files, ids)
            yield texts
            continue
        lengths, has_text = [count] * len(files), False
        for rest in chain([row], rows):
            lengths = [length + (line is not None) for length, line in zip(lengths, rest, strict=True)]
            has_text = has_text or any(line and line[1].strip() for line in rest)
        if has_text:  # blank lines at the end shift nothing
            found = " and ".join(f"{file.path} has {size:,} lines" for file, size in zip(files, lengths, strict=True))
            raise UserError(f"{found}; parallel files need the same number")


def _lines(file: Input) -> Iterator[Line]:
    kind, (key,) = format_of(file), file.keys
    if kind is TEXT:
        return plain_texts(file)
    if not kind.may_be_aligned:
        found = f"{file.path} is {kind.title}, and not a text on each line, so give plain text, JSONL or WMT's .sgm"
        keys = f"{arg.source_key} and {arg.target_key}"
        raise UserError(f"{found}; `prepare` and `task` also take a file of pairs, named alone, with their {keys}")

    def parse(record: Record) -> list[Line]:
        return [(record["id"] if kind is SGM else None, text_at(record, key, file.notes))]

    return file.examples(kind.records(file), parse, for_skipped=[(None, "")])


def _holds_json_as_text(file: Input) -> bool:
    """Whether a file of plain text starts with JSON that lacks the key, and so is what a model is to read or write."""
    first = parse_json_line(next(iter(file.first_lines()), ""))
    return isinstance(first, dict) and file.keys[0] not in first and format_of(file) is TEXT


def _check_ids(files: Sequence[Input], ids: Sequence[str | int | None]) -> None:
    for file, own in zip(files, ids, strict=True):
        if isinstance(own, str) and own != ids[0]:
            found = f"{files[0].path} has {ids[0]} where {file.path} has {own}"
            raise UserError(f"{found}; parallel files need the same segments in the same order")
