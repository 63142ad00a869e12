"""What each command does with its arguments. Each imports only what it needs: `train` runs without `datasets`."""

import logging
import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_tools.errors import UserError

if TYPE_CHECKING:
    from pretrain.job import Job

log = logging.getLogger(__name__)


def demo(options: Namespace) -> None:
    from pretrain.demo import demo

    demo(options.out)


def tokenizer(options: Namespace) -> None:
    from data_tools.files import new_folder
    from data_tools.readers import Reader
    from data_tools.tokenizer_training import train_tokenizer

    documents = Reader(options.text_key, options.encoding).documents(_input_files(options))
    with new_folder(options.out) as folder:
        trained = train_tokenizer(documents, options.vocab_size)
        trained.save(folder)
    log.info("wrote a tokenizer of %s entries to %s", f"{len(trained):,}", options.out)


def prepare(options: Namespace) -> None:
    from data_tools.corpus import UNNAMED_LANGUAGE
    from data_tools.prepare import Preparation
    from data_tools.readers import Reader
    from data_tools.tokenizer import Tokenizer

    share = re.fullmatch(r"([0-9]+)/([0-9]+)", options.task)
    if not share or int(share[1]) >= int(share[2]):
        raise UserError(f"--task {options.task} should be I/N, with I from 0 to N - 1")
    manifest = Preparation(
        _input_files(options),
        Tokenizer.load(options.tokenizer),
        options.out,
        Reader(options.text_key, options.encoding),
        options.lang or UNNAMED_LANGUAGE,
        options.validation_share,
    ).run(int(share[1]), int(share[2]))
    if manifest is None:
        log.info("task %s is done; the last task to finish completes %s", options.task, options.out)
        return
    held_out = sum(shard.documents for shard in manifest.shards if shard.split == "validation")
    counts = f"{manifest.documents:,} documents ({held_out:,} for validation) and {manifest.tokens:,} tokens"
    log.info("%s holds %s", options.out, counts)


def train(options: Namespace) -> int:
    from pretrain.signals import StopSignals

    signals = StopSignals()  # first, since USR1 kills a process that is not listening
    from pretrain.launchers import Placement, find_placement
    from pretrain.local_ranks import run_local_ranks
    from pretrain.rank import run_rank

    placement = find_placement()
    if placement and placement.size > 1 and options.nproc:
        raise UserError(f"a launcher has already started {placement.size} ranks; leave out --nproc")
    job = check_job(options, options.nproc or (placement.size if placement else 1))
    if options.nproc and options.nproc > 1:
        return run_local_ranks(job, signals)
    return run_rank(job, placement or Placement.alone(), signals)


def submit(options: Namespace) -> None:
    from pretrain.submit import Site, Submission

    site = Site.load(options.site)
    tasks_per_node = options.tasks_per_node or site.gpus_per_node or 1
    job = check_job(options, options.nodes * tasks_per_node)
    arguments = [options.recipe, *(f"--data={data}" for data in options.data), f"--out={options.out}"]
    arguments += [f"--{key}={text}" for key, text in options.overrides.items()]
    arguments += [f"--stop-after={options.stop_after}"] * bool(options.stop_after) + ["--profile"] * options.profile
    submission = Submission(site, options.nodes, tasks_per_node, options.time, options.out, arguments)
    if options.dry_run:
        print(submission.describe(), end="")
        return
    with job.run.claim():  # refuse a live run now, and not after a day in the queue
        pass
    submission.submit()


def export(options: Namespace) -> None:
    from pretrain.export import export

    export(options.run, options.out, options.step, options.source_lang, options.target_lang)


def _input_files(options: Namespace) -> list[Path]:
    from data_tools.readers import describe_files, find_files

    if any(options.out.resolve().is_relative_to(path.resolve()) for path in options.files):
        raise UserError(f"--out {options.out} is inside the input; choose a folder outside it")
    files = find_files(options.files)
    log.info("reading %s", describe_files(files))
    return files


def check_job(options: Namespace, ranks: int) -> "Job":
    from data_tools.tokenizer import Tokenizer
    from pretrain.job import Job
    from pretrain.recipe import load_recipe

    recipe = load_recipe(options.recipe, {key: _value(text) for key, text in options.overrides.items()})
    job = Job.check(recipe, options.data, options.out, ranks, options.stop_after, options.profile)
    if options.tokenizer and Tokenizer.load(options.tokenizer).fingerprint != job.mixture.tokenizer.fingerprint:
        raise UserError(f"the data was not prepared with the tokenizer in {options.tokenizer}; prepare it again")
    return job


def _value(text: str) -> Any:
    """The recipe's types do the rest of the converting."""
    if text.startswith("[") and text.endswith("]"):
        return [item.strip() for item in text[1:-1].split(",")]
    return None if text == "null" else text
