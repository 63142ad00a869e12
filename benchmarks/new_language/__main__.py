"""Trains an English encoder on German in each way for the same CPU time on one core, and fine-tunes it on STS-B.

Each arm tries the same rates in short runs, and takes its best into a long one, which is then fine-tuned.
Stop it at any time: the same command goes on. To use another core, start it again with other `--arms`.
"""

import argparse
import csv
import gzip
import math
import os
import random
import shutil
import statistics
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import unimass
from benchmarks.pieces import Pieces, Result, cpu_seconds
from benchmarks.table import print_table
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.pretrain.runs.metrics_file import read_figures
from unimass.pretrain.runs.run_folder import RunFolder
from unimass.pretrain.trained.pretrained import Pretrained

RATES = (3e-5, 1e-4, 3e-4)
TIME_DIVISORS = (20, 10, 5, 2.5)  # of the long run's time, for a transplant to catch up with a run from scratch
TRAINING = {"data.sequence_length": 128, "data.batch_rows": 4, "validation.rows": 64, "parallel.zero": 0}
TRAINING["validation.first_step"] = False
TRAINING["recovery.divergence_margin"] = 100  # a rate that is too high loses the search, and does not end it
FINE_TUNING = {"epochs": 1, "batch_size": 16, "lr": 5e-5}
# By default glibc gives freed tensors back to the system, and a virtual machine can spend half a step on page faults.
MALLOC = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**34}:glibc.malloc.hugetlb=1"


class Arm(NamedTuple):
    """One way to get a model of the new language."""

    name: str
    vocabulary: str  # the name of the arm that trains plainly in it


AS_IT_IS, EXTENDED, TRANSPLANTED = (Arm(name, name) for name in ("as-it-is", "extended", "transplanted"))
SCRATCH, TRANSLATED = (Arm(name, TRANSPLANTED.name) for name in ("from-scratch", "translated"))
ARMS = {arm.name: arm for arm in (SCRATCH, AS_IT_IS, EXTENDED, TRANSPLANTED, TRANSLATED)}


class Experiment:
    """The pieces of the experiment. Each method runs those that its result needs, unless they have run."""

    def __init__(self, options: argparse.Namespace, pieces: Pieces) -> None:
        self._options, self._pieces = options, pieces

    def vocabulary(self, name: str) -> Path:
        """The folder with the `train` and `validation` data in a vocabulary and, if that is new, the `model` for it."""
        options = self._options

        def make(folder: Path) -> Result:
            tokenizer, text = options.model, options.multi30k / "train.de.gz"
            if name != "as-it-is":
                extended = {"extend": options.model, "vocab_size": len(load_tokenizer(options.model)) + options.added}
                settings = extended if name == "extended" else {"vocab_size": options.vocab_size}
                tokenizer = unimass.train_tokenizer(text, out=folder / "tokenizer", **settings)
                unimass.transplant(options.model, tokenizer=tokenizer, out=folder / "model")
            prepare = partial(unimass.prepare, tokenizer=tokenizer, validation_share=0)
            prepare(options.multi30k / "val.de", out=folder / "validation")
            prepared = prepare(text, out=folder / "train")
            return {"tokens": prepared and prepared.tokens, "entries": len(load_tokenizer(tokenizer))}

        self._pieces.result(f"vocabulary/{name}", make)
        return self._pieces.folder(f"vocabulary/{name}")

    def translated(self) -> Path:
        """The transplant whose entries start from their translations in the English side of the training text."""
        options, tokenizer = self._options, self.vocabulary("transplanted") / "tokenizer"

        def make(folder: Path) -> Result:
            parallel = {"source": options.multi30k / "train.de.gz", "target": options.multi30k / "train.en.gz"}
            unimass.transplant(options.model, tokenizer=tokenizer, out=folder / "model", **parallel)
            return {}

        self._pieces.result("translated", make)
        return self._pieces.folder("translated") / "model"

    def _train(self, arm: Arm, steps: int, rate: float, out: Path, settings: dict[str, Any]) -> dict[str, Any]:
        folder, start = self.vocabulary(arm.vocabulary), None
        settings = TRAINING | settings | {"train.precision": self._options.precision}
        if arm == SCRATCH:
            config = Pretrained.open(self._options.model).config
            shape = config.model_dump(include={"layers", "hidden_size", "heads", "ffn_size"})
            settings["model"] = shape | {"unigram_bias": True}
        elif arm == TRANSLATED:
            start = self.translated()
        else:
            start = self._options.model if arm == AS_IT_IS else folder / "model"
        data = {"data": folder / "train", "validation_data": folder / "validation"}
        run = unimass.train("unilm-domain", init_from=start, out=out, steps=steps, lr=rate, settings=settings, **data)
        if run.state != "complete":
            raise SystemExit(f"{out} was {run.state}; the same command goes on")
        return run.figures

    def steps_in(self, arm: Arm, minutes: float) -> int:
        """How many steps take that time, by the median step of a short run in the arm's vocabulary."""
        plain = ARMS[arm.vocabulary]

        def measure(folder: Path) -> Result:
            settings = {"checkpoint.enabled": False, "validation.rows": 0, "train.log_every": 1}
            self._train(plain, self._options.timed_steps, RATES[0], folder / "run", settings)
            lines = read_figures(RunFolder(folder / "run").metrics_file)
            return {"step_seconds": statistics.median(line["step_s"] for line in lines)}

        self.vocabulary(arm.vocabulary)
        return max(1, round(60 * minutes / self._pieces.result(f"timing/{plain.name}", measure)["step_seconds"]))

    def short_run(self, arm: Arm, minutes: float, rate: float) -> float:
        """The validation loss at masks after a run of which nothing else is kept."""
        steps = self.steps_in(arm, minutes)
        if arm == TRANSLATED:
            self.translated()  # or its time would count in this piece too

        def run(folder: Path) -> Result:
            figures = self._train(arm, steps, rate, folder / "run", {"checkpoint.enabled": False})
            return {"steps": steps, "loss": figures["val_mask_loss"]}

        return self._pieces.result(f"short/{arm.name}-{minutes:g}-{rate:g}", run)["loss"] or math.inf

    def best_rate(self, arm: Arm) -> float:
        return min(RATES, key=partial(self.short_run, arm, self._options.search_minutes))

    def long_run(self, arm: Arm) -> Result:
        """Trains at the best rate, and keeps the export."""
        options = self._options
        steps, rate = self.steps_in(arm, options.minutes), self.best_rate(arm)

        def run(folder: Path) -> Result:
            from benchmarks.new_language.word_bits import bits_per_word  # torch must find OMP_NUM_THREADS set

            started = cpu_seconds()
            loss = self._train(arm, steps, rate, folder / "run", {})["val_mask_loss"]
            minutes = (cpu_seconds() - started) / 60
            unimass.export(folder / "run", out=folder / "export")
            shutil.rmtree(folder / "run/checkpoints")
            sentences = _lines(options.multi30k / "test_2016_flickr.de")[: options.words]
            bits = bits_per_word(folder / "export", sentences, _lines(options.multi30k / "train.de.gz"))
            return {"steps": steps, "rate": rate, "cpu_minutes": minutes, "loss": loss, "bits_per_word": bits}

        return self._pieces.result(f"long/{arm.name}", run)

    def print_catching_up(self, arm: Arm) -> None:
        """Prints the losses of ever longer runs, up to the first that is as good as the long run from scratch."""
        goal, rate = self.long_run(SCRATCH)["loss"], self.best_rate(arm)
        for divisor in TIME_DIVISORS:
            loss = self.short_run(arm, self._options.minutes / divisor, rate)
            print(f"{arm.name}: {loss:.2f} in 1/{divisor:g} of the time that gives {goal:.2f} from scratch")
            if loss <= goal:
                break

    def spearman(self, arm: Arm, seed: int) -> float:
        """The score of the arm's long run after fine-tuning. Every arm and seed gets the same pairs."""
        options, export = self._options, self._pieces.folder(f"long/{arm.name}") / "export"

        def run(folder: Path) -> Result:
            for split, count in (("train", options.train_pairs), ("dev", options.dev_pairs)):
                rows = random.Random(0).sample(list(csv.reader(_lines(options.stsb / f"de-{split}.csv.gz"))), count)
                with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
                    csv.writer(file).writerows([("sentence1", "sentence2", "score"), *rows])
            files = {split: folder / f"{split}.csv" for split in ("train", "dev")}
            settings = FINE_TUNING | {"seed": seed, "precision": options.precision}
            scores = unimass.task("stsb", export, out=folder / "task", **files, **settings)
            shutil.rmtree(folder / "task")
            return {"spearman": scores["spearman"]}

        return self._pieces.result(f"stsb/{arm.name}-{seed}", run)["spearman"] or 0.0  # None for a constant prediction

    def row(self, arm: Arm) -> list[object]:
        run = self.long_run(arm)
        scores = [self.spearman(arm, seed) for seed in range(self._options.seeds)]
        stsb = f"{statistics.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"
        cost = [f"{run['rate']:g}", run["steps"], f"{run['cpu_minutes']:.0f}"]
        return [arm.name, *cost, f"{run['loss']:.2f}", f"{run['bits_per_word']:.1f}", stsb]


def _lines(path: Path) -> list[str]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [line.rstrip("\n") for line in file]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path, help="a folder with train.{de,en}.gz, val.de and test_2016_flickr.de")
    parser.add_argument("stsb", type=Path, help="a folder with de-train.csv.gz and de-dev.csv.gz")
    parser.add_argument("--out", type=Path, default=Path("new-language"), help="for the results and the models")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="measure only these rows")
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--vocab-size", type=int, default=8000, help="of the new vocabulary")
    parser.add_argument("--added", type=int, default=4000, help="entries by which the model's own is extended")
    parser.add_argument("--minutes", type=float, default=15, help="of a long run's steps")
    parser.add_argument("--search-minutes", type=float, default=3, help="of the steps at each rate")
    parser.add_argument("--timed-steps", type=int, default=20)
    parser.add_argument("--words", type=int, default=500, help="hidden in test sentences, one in each")
    parser.add_argument("--train-pairs", type=int, default=1000)
    parser.add_argument("--dev-pairs", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16", help="fp32 for a CPU without bf16")
    options = parser.parse_args()
    os.environ.update(
        OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="", GLIBC_TUNABLES=MALLOC
    )
    settings = {key: value for key, value in vars(options).items() if key not in ("multi30k", "stsb", "out", "arms")}
    pieces = Pieces(options.out, settings)
    experiment = Experiment(options, pieces)
    arms = [ARMS[name] for name in options.arms]
    for arm in arms:  # steps are timed by the clock, so only these first minutes need a free core
        experiment.steps_in(arm, options.minutes)
    for arm in arms:  # all training comes before any fine-tuning
        experiment.long_run(arm)
    for arm in (TRANSLATED, TRANSPLANTED):
        if arm in arms:
            experiment.print_catching_up(arm)
    columns = ["Start", "Rate", "Steps", "CPU-minutes", "Loss", "Bits a word", "STS-B, Spearman"]
    print_table(columns, map(experiment.row, arms))
    print(f"{pieces.cpu_hours():.1f} CPU-hours in all")


if __name__ == "__main__":
    main()
