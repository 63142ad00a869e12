"""The `unimass` command line. Nothing heavy is imported until a command runs, so `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from data_tools.errors import UserError
from pretrain import commands
from pretrain.console import USER_ERROR, print_error, start_logging

# Flag -> (recipe key, value's name, help)
SHORTCUTS = {
    "--steps": ("train.steps", "N", "length of the run"),
    "--seed": ("train.seed", "N", "decides the weights, the data order and dropout"),
    "--lr": ("optimizer.lr", "X", "peak learning rate"),
    "--dropout": ("model.dropout", "P", "hidden dropout"),
    "--tp": ("parallel.tp", "N", "tensor-parallel size"),
    "--zero": ("parallel.zero", "N", "ZeRO stage, 0 to 3 (default 3)"),
    "--deepspeed-config": (
        "parallel.deepspeed_config",
        "FILE",
        "a DeepSpeed JSON, or a shipped one such as zero3_offload",
    ),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def build_parser() -> Parser:
    parser = Parser(prog="unimass", description="Pre-train UniLM and MASS models.", allow_abbrev=False)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def add(name: str, summary: str, epilog: str | None = None) -> Parser:
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        command.set_defaults(action=getattr(commands, name))
        return command

    demo = add("demo", "run the whole job in minutes, with no download")
    demo.add_argument("--out", type=Path, default=Path("unimass-demo"), metavar="DIR")

    tokenizer = add("tokenizer", "train a SentencePiece tokenizer")
    _add_input_arguments(tokenizer)
    tokenizer.add_argument(
        "--vocab-size", type=positive, metavar="N", help="special and byte tokens included (default 32000)"
    )

    prepare = add("prepare", "tokenize a corpus into Megatron .bin/.idx files")
    _add_input_arguments(prepare)
    prepare.add_argument("--tokenizer", type=Path, required=True, metavar="DIR")
    prepare.add_argument("--lang", metavar="L", help="the corpus's language, for MASS's language embedding")
    prepare.add_argument(
        "--validation-share", type=float, default=0.01, metavar="X", help="of the documents (default 0.01)"
    )
    prepare.add_argument("--task", default="0/1", metavar="I/N", help="do only the I-th of N shares, counting from 0")

    any_key = "Any recipe key is a flag too, as in --optimizer.weight_decay 0.1."
    train = add("train", "pre-train a model, or resume a run", any_key)
    _add_training_arguments(train)
    train.add_argument("--nproc", type=positive, metavar="N", help="start N ranks here (default: 1, or the launcher's)")
    train.add_argument("--local_rank", help=argparse.SUPPRESS)

    submit = add("submit", "check a run, then submit it to Slurm", any_key)
    _add_training_arguments(submit)
    submit.add_argument("--nodes", type=positive, required=True, metavar="N")
    submit.add_argument("--tasks-per-node", type=positive, metavar="N", help="default: the site's GPUs per node, or 1")
    submit.add_argument("--time", metavar="T", help="limit of each job, as Slurm writes it")
    submit.add_argument("--site", type=Path, metavar="FILE", help="your copy of slurm/site.sh")
    submit.add_argument("--dry-run", action="store_true", help="print the command and the script, and submit nothing")

    export = add("export", "write a checkpoint in Hugging Face format")
    export.add_argument("run", type=Path, metavar="RUN", help="a run, or one of its checkpoints")
    export.add_argument("--out", type=Path, required=True, metavar="DIR")
    export.add_argument("--step", type=positive, metavar="N", help="default: the newest good checkpoint")
    export.add_argument("--source-lang", metavar="L", help="for a MASS model with several languages")
    export.add_argument("--target-lang", metavar="L")
    return parser


def _add_input_arguments(parser: Parser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILES", help="text, JSONL or Parquet files, or folders")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--text-key", default="text", metavar="K", help="the field that holds the text (default text)")
    parser.add_argument("--encoding", default="utf-8", metavar="E", help="default utf-8")


def _add_training_arguments(parser: Parser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped name such as unilm-large")
    parser.add_argument(
        "--data", action="append", required=True, metavar="DIR[:WEIGHT]", help="a prepared folder; may repeat"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN")
    parser.add_argument("--tokenizer", type=Path, metavar="DIR", help="refuse data that was prepared with another")
    parser.add_argument(
        "--stop-after", type=positive, metavar="N", help="save and stop at step N, keeping the schedule"
    )
    parser.add_argument("--profile", action="store_true", help="write a torch trace of a few steps")
    for flag, (key, value, summary) in SHORTCUTS.items():
        parser.add_argument(flag, metavar=value, help=f"{summary}; short for --{key}")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Recipe keys, and their shortcuts, end up as text in `overrides`. The last mention of a key counts."""
    rest: list[str] = []
    overrides = {}
    words = iter(arguments)
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag in SHORTCUTS or (flag.startswith("--") and "." in flag):
            if not has_value and (value := next(words, "--")).startswith("--"):
                raise UserError(f"{flag} needs a value")
            overrides[SHORTCUTS[flag][0] if flag in SHORTCUTS else flag[2:].replace("-", "_")] = value
        else:
            rest.append(word)
    options = build_parser().parse_args(rest)
    if overrides and "recipe" not in options:
        raise UserError(f"`unimass {options.command}` takes no recipe settings, such as {next(iter(overrides))}")
    options.overrides = overrides
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    start_logging()
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        return options.action(options) or 0
    except (UserError, OSError) as error:
        print_error(error)
        return USER_ERROR
    except KeyboardInterrupt:
        return 130
