"""A task gives the same results on `--nproc`'s ranks, on a launcher's and through `submit`."""

import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import launched, run, unimass
from tests.tasks import sets
from unimass.pretrain.cluster.launchers import LOOPBACK, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def commands(trained, tmp_path_factory):
    """The words of one task of each kind, but for `--out`."""
    folder = tmp_path_factory.mktemp("sets")
    table = sets.glue("stsb", folder / "stsb.tsv", 32)
    questions = sets.squad(folder / "squad.json", sets.questions(16))
    common = [trained("unilm"), "--epochs", 1, "--lr", 5e-3, "--batch-size", 8, "--seeds", 2]
    short = ["--max-target-tokens", 4, "--micro-batch-size", 2, "--train.peak_tflops", 1]
    return {
        "understanding": ["task", "stsb", *common, "--train", table, "--dev", table],
        "generation": ["task", "answer_generation", *common, "--train", questions, "--dev", questions, *short],
    }


def assert_same_results(folder, other):
    for name in ("scores.json", "predictions.jsonl", "model.safetensors"):
        assert (folder / name).read_bytes() == (other / name).read_bytes(), name
    assert not (folder / "unfinished").exists()


@pytest.mark.parametrize("kind", ["understanding", "generation"])
def test_under_a_launcher_the_first_rank_prints_the_scores_of_nproc(commands, kind, tmp_path):
    local = unimass(*commands[kind], "--out", tmp_path / "local", "--nproc", 2).ok()
    first, second = launched(*[[*commands[kind], "--out", tmp_path / "launched"]] * 2)
    assert first.ok().out == local.out and second.ok().out == "" and "epoch" not in second.err
    assert_same_results(tmp_path / "launched", tmp_path / "local")


def test_a_refusal_of_the_first_rank_ends_every_rank(commands, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for result in launched(*[[*commands["understanding"], "--out", tmp_path]] * 2):
        result.refused("is not an empty folder")


def test_the_first_rank_does_not_wait_for_one_that_was_stopped_while_it_worked():
    program = """if True:
        import os, signal, time
        from unimass.pretrain.cluster.launchers import launched_placement
        from unimass.pretrain.cluster.meeting import gather, on_first_rank

        placement = launched_placement(None)
        second = gather(placement, os.getpid())[1]
        print(on_first_rank(placement, lambda: time.sleep(2) or os.kill(second, signal.SIGINT) or "done"))
    """
    meeting = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda rank: run(sys.executable, "-c", program, env=meeting | {"RANK": rank}), "01")
    assert first.ok().out == "done\n" and "KeyboardInterrupt" in second.err


def test_a_submitted_task_runs_on_two_nodes_and_goes_on_after_a_warning_of_the_time_limit(commands, on_slurm, tmp_path):
    words, out = shlex.join(map(str, commands["generation"])), tmp_path / "task"
    on_slurm(f"""
        unimass submit {words} --out {out} --nodes 2
        until [[ -e {out}/unfinished/seed-0/result.json ]]; do sleep 0.05; done
        scancel --signal=USR1 $(squeue --noheader --format %i)
        queue_empties
    """)
    (log,) = (path.read_text() for path in out.glob("slurm-*.out"))
    assert log.count("requeueing") == 1 and "DP 2 x TP 1" in log
    (scores,) = (line for line in log.splitlines() if line.startswith("{"))  # srun orders its two streams freely
    assert json.loads(scores) == json.loads((out / "scores.json").read_text())
    assert [one["seed"] for one in json.loads((out / "task.json").read_text())["seeds"]] == [0, 1]
