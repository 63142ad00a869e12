"""Kills a random rank at random moments, a third of them during saves, and checks that the run loses nothing.

python -m tests.fault_injection --kills 30
"""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from data_tools.tokenizer_training import train_tokenizer
from tests import toy
from tests.processes import Running, unimass
from tests.runs import assert_same_run, saved_steps

STEPS_PER_KILL = 12
SAVE_EVERY = 3


def half_written(run):
    return set(run.glob("checkpoints/.partial-*"))


def freeze_if_saving(running, run, leftovers):
    """A small save is over in milliseconds, so hold the ranks still to be sure of killing one inside it."""
    if not half_written(run) - leftovers:
        return False
    os.killpg(running.process.pid, signal.SIGSTOP)
    time.sleep(0.05)
    if set(run.glob(f"checkpoints/.partial-step-{max(saved_steps(run), default=0) + SAVE_EVERY}-*")) - leftovers:
        return True
    os.killpg(running.process.pid, signal.SIGCONT)
    return False


def kill_once(command, run, ranks, rng, during_save, seconds):
    leftovers, saved = half_written(run), saved_steps(run)
    with Running(*command) as running:
        running.until(lambda: len(running.ranks()) == ranks)
        victim = rng.choice(running.ranks())
        if during_save:
            running.until(lambda: freeze_if_saving(running, run, leftovers), poll=0.0005)
        else:
            if rng.random() < 0.7:  # otherwise during start-up or loading
                running.until(lambda: saved_steps(run) != saved)
            time.sleep(rng.random() * seconds)
        victim.kill()
        os.killpg(running.process.pid, signal.SIGCONT)
        result = running.wait()
    assert result.code == 1 and "died of SIGKILL" in result.err, result
    return bool(half_written(run) - leftovers)


def survive_kills(folder, recipe, data, kills, seed, ranks=2, tp=1):
    """Returns how many kills left a checkpoint half-written."""
    flags = f"--nproc {ranks} --tp {tp} --steps {STEPS_PER_KILL * (kills + 1)} --dropout 0.1"
    flags += f" --checkpoint.every_steps {SAVE_EVERY}"
    whole, broken = folder / "whole", folder / "broken"
    command = ["train", recipe, "--data", data, *flags.split(), "--out"]
    start = time.monotonic()
    unimass(*command, whole).ok()
    seconds_for_five_steps = 5 * (time.monotonic() - start) / (STEPS_PER_KILL * (kills + 1))
    rng, torn = random.Random(seed), 0
    for kill in range(kills):
        torn += kill_once([*command, broken], broken, ranks, rng, kill % 3 == 1, seconds_for_five_steps)
        print(f"kill {kill + 1}: checkpoints {saved_steps(broken)}, {torn} saves cut short so far", flush=True)
    unimass(*command, broken).ok()
    assert_same_run(broken, whole)
    assert not half_written(broken)
    return torn


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 30), ("seed", 0), ("ranks", 2), ("tp", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as name:
        folder, texts = Path(name), toy.documents(300)
        data = toy.prepare(texts, train_tokenizer(texts, toy.VOCAB_SIZE), folder / "data")
        survive_kills(folder, toy.write_recipe(folder, "unilm"), data, **vars(parser.parse_args()))
    print("The weights, Adam's moments and every logged loss equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
