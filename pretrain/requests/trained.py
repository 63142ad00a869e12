"""The requests of the commands and methods that use a trained model."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveInt, model_validator

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import check_utf8_path
from unimass.data_tools.common.options import Options, PathName, PathNames, option
from unimass.data_tools.reading.input_files import parallel_files
from unimass.data_tools.reading.lines import is_unicode
from unimass.data_tools.reading.readers import Item, Reader
from unimass.pretrain.config.search import Dtype, SearchSettings

log = logging.getLogger(__name__)


def _strings(lines: Any) -> list[str]:
    # Going through these gives the names of their columns, or the lines in no fixed order.
    if isinstance(lines, Mapping | set | frozenset) or hasattr(lines, "columns"):
        raise UserError(f"`lines` is a {type(lines).__name__}; give a list of strings, or one column of a table")
    listed: list[Any] = [lines] if isinstance(lines, str | bytes) or not isinstance(lines, Iterable) else list(lines)
    for index, line in enumerate(listed):
        if not isinstance(line, str):
            raise UserError(f"`lines` should be strings, but the one at index {index} is {type(line).__name__}")
        if not is_unicode(line):
            raise UserError(f"the line at index {index} of `lines` holds half of a surrogate pair")
    return listed


class AverageRequest(Options):
    """Makes one model of the mean weights of several checkpoints. It has no optimizer, so it cannot be continued."""

    sources: PathNames = option(..., "RUN|CHECKPOINT", "of one shape and tokenizer", positional=True, nargs="+")
    out: Path = option(..., "DIR", "a new folder")
    last: PositiveInt | None = option(None, "N", "of each run (default 1, or of a lone run its checkpoint.keep)")


class TransplantRequest(Options):
    """Gives a trained model another tokenizer. Each new entry starts from the old ones that spell or translate it."""

    model: PathName = option(..., "MODEL", "a run, a checkpoint, a Hugging Face folder or a hub name", positional=True)
    tokenizer: PathName = option(..., "DIR|HUB_NAME", "also prepared data, another model or a tokenizer's file")
    out: Path = option(..., "DIR", "a new folder")
    step: PositiveInt | None = option(None, "N", "default: the newest good checkpoint")
    source: Path | None = option(None, "FILE", "sentences or words in the new language, one a line")
    target: Path | None = option(None, "FILE", "their translations into a language that the model knows")
    format: Literal["txt", "jsonl", "json", "sgm"] | None = option(None, None, "default: by each file")
    encoding: str = option("utf-8", "E", "of the files")
    skip_bad: bool = option(False, None, "count broken records instead of stopping at one")

    def parallel_text(self, notes: Counter[str]) -> Iterator[Item] | None:
        """The pairs of `source` and `target`, or None if there are no such files."""
        paths = parallel_files(self.source, self.target)
        if not paths:
            if unused := list(self.subset(Reader).model_dump(exclude_defaults=True)):
                raise UserError(f"{arg[unused[0]]} needs {arg.source} and {arg.target}")
            return None
        reader = self.subset(Reader, parallel=True)
        log.info("reading %s", reader.describe(paths))
        return reader.items(paths, notes)


class _Direction(Options):
    source_lang: str | None = option(None, "L", "for a MASS model with several languages")
    target_lang: str | None = option(None, "L", "the language to generate")


class ExportRequest(_Direction):
    """Writes a checkpoint in Hugging Face format, or pushes it to the hub."""

    run: Path = option(..., "RUN", "a run or a checkpoint; to convert or to push, also an export", positional=True)
    out: Path | None = option(None, "DIR", "a new folder; needed unless you push")
    step: PositiveInt | None = option(None, "N", "default: the newest good checkpoint")
    dtype: Dtype | None = option(None, None, "of the stored weights (default float32)")
    task: str | None = option(None, "TEXT", "what the model is for, in the card")
    scores: Path | Mapping[str, Any] | None = option(None, "FILE", "for the card: JSON, such as `evaluate` gives")
    push_to_hub: str | None = option(None, "OWNER/NAME", "upload it, and the run's milestones as the branches step-N")
    public: bool = option(False, None, "make a new repository public, or push to one that is")
    milestones: bool = option(True, None, "whether to push the milestones too")

    @model_validator(mode="after")
    def _check_destination(self) -> Self:
        if self.push_to_hub is None and self.out is None:
            raise UserError(f"give {arg.out}, {arg.push_to_hub} or both")
        if self.push_to_hub is None and (self.public or not self.milestones):
            raise UserError(f"{arg.public} and {arg.no_milestones} need {arg.push_to_hub}")
        if self.out:
            check_utf8_path(arg.out, self.out.resolve())
        return self


class LoadRequest(Options):
    """Opens a trained model, with its weights in memory."""

    model: PathName = option(..., "RUN|DIR", "a run, a checkpoint, an export or a hub name", positional=True)
    step: PositiveInt | None = option(None, "N", "default: the newest good checkpoint")
    dtype: Dtype | None = option(None, None, "default: bfloat16 on a GPU that is fast at it, and otherwise float32")


class _SharedSearch(SearchSettings):
    nproc: PositiveInt | None = option(None, "N", "share the work among N ranks here (default: 1, or the launcher's)")


class _Lines(Options):
    lines: Annotated[Any, BeforeValidator(_strings)] = option(..., None, "strings, or just one", positional=True)


class GenerateOptions(_Direction, _SharedSearch):
    task: Literal["seq2seq", "fill", "left-to-right", "right-to-left"] | None = option(
        None, None, "by default a fine-tuned model translates or summarises; any other fills [MASK]s, or continues"
    )
    n_best: PositiveInt | None = option(None, "N", "give for each line a list of N texts with their scores")


class GenerateLinesRequest(GenerateOptions, _Lines):
    """Returns a string for each line, as `unimass generate` prints it."""


class GenerateRequest(GenerateOptions, LoadRequest):
    """Prints one line for each input line: translates, summarises, continues, or fills [MASK]s."""

    input: Path = option(..., "FILE", "- is standard input")
    format: Literal["txt", "jsonl", "json", "sgm"] | None = option(None, None, "default: by the file")
    text_key: str = option("text", "K", "the field of JSON that holds the text")
    encoding: str = option("utf-8", "E", "of the file")


class EvaluateOptions(_SharedSearch):
    split: Literal["train", "validation", "all"] | None = option(
        None, None, "default: what the model was not trained on"
    )
    limit: PositiveInt | None = option(None, "N", "use only about N documents or pairs")
    output: Path | None = option(None, "FILE", "a new file, for the lines that the model generates")


class EvaluateDataRequest(EvaluateOptions):
    """Returns what `unimass evaluate` prints, unrounded."""

    data: PathNames = option(..., None, "one prepared folder", positional=True)


class EvaluateRequest(EvaluateOptions, LoadRequest):
    """Prints the loss of each kind of example, and on pairs BLEU, chrF and ROUGE."""

    data: PathNames = option(..., "DIR", "one prepared folder", action="append")


class EmbedRequest(_Lines):
    """Returns a float32 vector for each line, from the encoder's final hidden states for `[CLS] line [SEP]`.

    A model from sentence-transformers has its own pooling and length. For any other, a line that is longer than the
    rows of training is cut, with a warning.
    """

    pooling: Literal["mean", "cls"] | None = option(
        None, None, "`mean` averages all slots, and `cls` takes the first; default: the model's own modules, or `mean`"
    )
    source_lang: str | None = option(None, None, "the lines' language, for a MASS model with several")
    batch_size: PositiveInt = option(32, None, "lines at a time")
