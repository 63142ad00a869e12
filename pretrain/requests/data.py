"""The requests of the commands that read users' text."""

import logging
import re
from pathlib import Path
from typing import Self

from pydantic import PositiveInt, model_validator

from unimass.data_tools.cleaning.rules import CleaningOptions
from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.options import Names, PathName, PathNames, option
from unimass.data_tools.reading.input_files import find_files, parallel_files
from unimass.data_tools.reading.readers import Reader
from unimass.data_tools.reading.reading_options import PairOptions, ReadingOptions
from unimass.data_tools.reading.records import Unit
from unimass.data_tools.reading.web import web_format_of

log = logging.getLogger(__name__)


class _DocumentsRequest(ReadingOptions):
    files: PathNames = option(
        (), "FILES", "files, folders, patterns, or a dataset as OWNER/NAME[:CONFIG]", positional=True, nargs="*"
    )
    out: Path = option(..., "DIR", "a new folder")
    text_key: str = option("text", "K", "the field that holds the text")
    document: Unit = option("line", None, "what counts as one document in plain text")
    split: str | None = option(None, "NAME", "of a `datasets` folder or hub name (default train)")

    def _refuse_out_inside_input(self) -> None:
        if any(self.out.resolve().is_relative_to(Path(name).resolve()) for name in self.files):
            raise UserError(f"{arg.out} {self.out} is inside the input; choose a folder outside it")


class CleanRequest(CleaningOptions, _DocumentsRequest):
    """Removes copies, menus, junk and test passages from a corpus. Run again, it goes on where it stopped."""

    sample: PositiveInt | None = option(None, "N", "only write the report, on N documents")
    workers: PositiveInt | None = option(None, "N", "processes (default: one a core), or Slurm's jobs (default 32)")
    slurm: bool = option(False, None, "run as Slurm's jobs, and wait for them")
    site: Path | None = option(None, "FILE", "your cluster's settings (default: UNIMASS_SITE, or the shipped file)")
    sbatch: str = option("", "OPTIONS", "for those jobs, as in --sbatch='--partition cpu --time 4:00:00'")

    @model_validator(mode="after")
    def _check_where_it_runs(self) -> Self:
        if not self.files:
            raise UserError("give the files to clean")
        if (self.site or self.sbatch) and not self.slurm:
            raise UserError(f"{arg.site if self.site else arg.sbatch} needs {arg.slurm}")
        return self

    def reader_and_files(self) -> tuple[Reader, list[Path]]:
        """The reader that this request describes, and the files that it names."""
        self._refuse_out_inside_input()
        if self.filter and not self.filter.is_file():
            raise UserError(f"{arg.filter} {self.filter} is not a file")
        reader, paths = self.subset(Reader, unit=self.document), find_files(self.files)
        is_web = [bool(web_format_of(reader.input(path))) for path in paths]
        found = [f"{sum(is_web):,} WARC, WET or HTML file{'s' * (sum(is_web) > 1)}"] * any(is_web)
        if others := [path for path, is_one in zip(paths, is_web, strict=True) if not is_one]:
            found.append(reader.describe(others))
            reader = reader.for_languages(others, self.lang[0] if len(self.lang) == 1 else None, None, None)
        log.info("reading %s", ", ".join(found))
        return reader, paths


class _TextRequest(_DocumentsRequest, PairOptions):
    source: Path | None = option(None, "FILE", "in place of the files: the sources of pairs, one a line")
    target: Path | None = option(None, "FILE", "their targets, aligned by line")
    source_keys: Names = option((), "K,K...", "the fields of a source, split at every comma")

    def reader_and_files(self) -> tuple[Reader, list[Path]]:
        """The reader that this request describes, and the files that it names."""
        parallel = parallel_files(self.source, self.target)
        if self.source_key and self.source_keys:
            raise UserError(f"give {arg.source_key} or {arg.source_keys}, not both")
        if bool(self.source_key or self.source_keys) != bool(self.target_key):
            raise UserError(f"give both {arg.source_key} and {arg.target_key}")
        if bool(parallel) == bool(self.files) or (parallel and self.target_key):
            raise UserError(f"give either input files, or {arg.source} FILE and {arg.target} FILE")
        self._refuse_out_inside_input()
        paths = parallel or find_files(self.files)
        sources = self.source_keys or self.source_fields(self.input(path, split=self.split) for path in paths)
        keys = tuple(filter(None, (*sources, self.target_key)))
        reader = self.subset(Reader, pair_keys=keys, parallel=bool(parallel), unit=self.document)
        log.info("reading %s", reader.describe(paths))
        return reader, paths


class TokenizerRequest(_TextRequest):
    """Trains a SentencePiece tokenizer, or learns further entries for a model's own."""

    vocab_size: PositiveInt | None = option(None, "N", "special, byte and any old tokens included (default 32000)")
    extend: PathName | None = option(None, "MODEL", "a model or a tokenizer, whose entries keep their ids")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.extend is not None and not self.vocab_size:
            raise UserError(f"{arg.extend} needs {arg.vocab_size}, which counts the old entries too")
        return self


class PrepareRequest(_TextRequest):
    """Tokenizes a corpus into Megatron .bin/.idx files. Run again, it goes on where it stopped."""

    tokenizer: PathName = option(..., "DIR|HUB_NAME", "also a run, an export or a tokenizer's file")
    lang: str | None = option(None, "L", "the corpus's language, for MASS's language embedding")
    source_lang: str | None = option(None, "L", "the language of the pairs' sources")
    target_lang: str | None = option(None, "L", "the language of their targets")
    max_source_tokens: PositiveInt | None = option(None, "N", "cut each pair's source to this length")
    cut: str = option("longest", "longest|right|left|K", "what loses tokens: the longest field, a side, or field K")
    validation_share: float = option(0.01, "X", "the share of the documents or pairs to hold out")
    task: str = option("0/1", "I/N", "do only the I-th of N parts of the work, counting from 0")

    @property
    def part_and_parts(self) -> tuple[int, int]:
        part, parts = map(int, self.task.split("/"))
        return part, parts

    @model_validator(mode="after")
    def _check_part(self) -> Self:
        if not re.fullmatch(r"[0-9]+/[0-9]+", self.task) or not range(*self.part_and_parts):
            raise UserError(f"{arg.task} {self.task} should be I/N, with I from 0 to N - 1")
        return self
