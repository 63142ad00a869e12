"""Documents and pairs from the records of users' files. Whatever is left out or changed on the way is counted."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.reading import squad
from unimass.data_tools.reading.aligned import aligned_texts
from unimass.data_tools.reading.fields import MissingFieldError, has, references_at, text_at
from unimass.data_tools.reading.formats import DATASET, TEXT, format_of, read_records
from unimass.data_tools.reading.plain_text import plain_texts
from unimass.data_tools.reading.reading_options import ReadingOptions
from unimass.data_tools.reading.records import TEXT_KEY, BadRecordError, Input, Record, Unit, listed
from unimass.data_tools.reading.translation_xml import Translations

log = logging.getLogger(__name__)

Item = tuple[str, ...]  # a document; or the fields of a source, its target, and any further references

HALF_PAIRS = "pairs left out because one side is blank"
BLANK_RECORDS = "records left out because their text is blank or null"
EMPTY_FILES = "files with no text"
UNPAIRED = "translation units read as separate documents, since no languages were named"


class Reader(ReadingOptions):
    """Reads the texts that `tokenizer`, `prepare` and `generate` want, as docs/guides/data.md explains."""

    text_key: str = TEXT_KEY
    pair_keys: tuple[str, ...] = ()  # those of a source, and last that of its target
    parallel: bool = False  # the files are a source and a target, aligned by line
    unit: Unit = "line"
    split: str | None = None
    references: bool | None = None

    @property
    def reads_pairs(self) -> bool:
        return self.parallel or bool(self.pair_keys)

    def for_languages(
        self, paths: Sequence[Path], language: str | None, source: str | None, target: str | None
    ) -> Self:
        """This reader with the languages as its keys, if it has none and every file holds its texts by language."""
        has_keys = self.reads_pairs or self.text_key != TEXT_KEY
        if has_keys or not (language or source) or not all(format_of(self.input(one)).is_multilingual for one in paths):
            return self
        keys = {"pair_keys": (source, target)} if source and target else {"text_key": language or self.text_key}
        return self.model_copy(update=keys)

    def describe(self, paths: Sequence[Path]) -> str:
        """How many files there are in each format, in words. Refuses a flag that would do nothing to any of them."""
        kinds = [format_of(self.input(path)) for path in paths]
        counts = Counter(f"{kind.title} {'input' if kind is DATASET else 'file'}" for kind in kinds)
        found = ", ".join(f"{count:,} {name}{'s' * (count > 1)}" for name, count in counts.items())
        applying = {name for kind in kinds for name in kind.options}
        applying -= {"document" * self.parallel, "references" * (not self.pair_keys)}
        given = {name: getattr(self, name) for name in ("references", "split", "delimiter", "columns")}
        for name, value in (given | {"quotes": self.quotes is not None, "document": self.unit != "line"}).items():
            if value and name not in applying:
                raise UserError(f"{arg[name]} does not apply to this input ({found}); leave it out")
        return found

    def items(self, paths: Sequence[Path], notes: Counter[str]) -> Iterator[Item]:
        """Every document or pair that is not blank, in order."""
        wanted = {"keys": self.pair_keys or (self.text_key,), "only_keys": True}
        files = [self.input(path, unit=self.unit, split=self.split, notes=notes, **wanted) for path in paths]
        for found in [aligned_texts(files)] if self.parallel else map(self._items_of, files):
            has_text = False
            for item in found:
                if all(map(str.strip, item)):
                    has_text = True
                    yield item
                elif any(map(str.strip, item)):
                    notes[HALF_PAIRS] += 1
            if not has_text:
                notes[EMPTY_FILES] += 1

    def lines(self, path: Path) -> Iterator[str]:
        """The text of every line, record or segment of a file or a pipe, blank ones too, so that outputs line up."""
        if not path.exists() or path.is_dir():
            raise UserError(f"{path} is not a file")
        return (text for (text,) in aligned_texts([self.input(path, keys=(self.text_key,), skip_bad=None)]))

    def _items_of(self, file: Input) -> Iterator[Item]:
        """The documents or pairs of one input, with the blank ones."""
        keys, notes, languages = file.keys, file.notes, Translations()
        flags = f"{arg.source_key} and {arg.target_key}" if self.pair_keys else arg.text_key
        sources, target = (keys[:-1], keys[-1]) if self.pair_keys else (keys, None)
        if keys == (TEXT_KEY,) and format_of(file) is TEXT:  # making a record of each line would slow `prepare`
            yield from ((text,) for _, text in plain_texts(file))
            return

        def parse(record: Record) -> Sequence[Item]:
            if isinstance(record, Translations):
                if keys == (TEXT_KEY,):
                    notes.update([UNPAIRED] * (len(record) > 1) + [BLANK_RECORDS] * (not any(record.values())))
                    return [(text,) for text in record.values()]
                languages.update(dict.fromkeys(record, "seen"))
            try:
                texts = [text_at(record, key, notes) for key in sources]
                if target:
                    texts += references_at(record, target, notes, self.references)
            except MissingFieldError as error:
                raise BadRecordError(f"{error}; {_remedy(record, flags)}") from None
            if not any(map(str.strip, texts)):
                notes[BLANK_RECORDS] += 1
            return (tuple(texts),)

        yield from file.examples(read_records(file), parse)
        missing = [key for key in keys if languages and has(languages, key) and not languages.text_in(key)]
        if missing and not self.skip_bad:
            found = f"{file.path} has no text in {missing[0]!r}, only in {listed(languages)}"
            raise UserError(f"{found}; choose with {flags}, or give {arg.skip_bad} to leave out such files")


def report_notes(notes: Mapping[str, int]) -> None:
    for note, count in notes.items():
        log.info("%s: %s", note, f"{count:,}")


def _remedy(record: Record, flags: str) -> str:
    """What to do about a record that lacks one of the keys that these flags gave."""
    if "data" in record and set(record) <= {"data", "version"}:
        return f"if it is SQuAD's JSON, give {flags} from {listed(squad.KEYS)}"
    is_unsplit = len(record) == 1 and bool(set(listed(record)) & set(",;\t|"))
    return f"choose one with {flags}" + f" or give the {arg.delimiter}" * is_unsplit
