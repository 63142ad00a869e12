"""`--continue-from`, and the guide that shows it."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from functools import partial

import pytest
import torch

from tests import toy
from tests.processes import ROOT, unimass
from tests.requests import job_of
from tests.runs import column, final_state, saved_steps
from unimass.data_tools.common.errors import UserError
from unimass.data_tools.common.files import sha256
from unimass.data_tools.corpora.mixture import Mixture
from unimass.data_tools.loading.rows import Rows
from unimass.data_tools.objectives import UnilmObjective
from unimass.data_tools.tokenization.training import train_tokenizer
from unimass.pretrain.reporting.comparison import Comparison
from unimass.pretrain.reporting.status import Status
from unimass.pretrain.runs.checkpoint import write_weights_only
from unimass.pretrain.runs.run_folder import RunFolder, open_for_inference

FIXTURES = ROOT / "tests/fixtures"
KEPT = "--checkpoint.every_steps 2 --checkpoint.keep 3"


def checksums(folder):
    return {path: sha256(path) for path in folder.rglob("*") if path.is_file()}


def test_with_nothing_changed_it_equals_the_parents_own_steps(train, trained, tmp_path):
    parent, branch = shutil.copytree(trained("unilm", KEPT), tmp_path / "parent"), tmp_path / "branch"
    before, flags = checksums(parent), f"--continue-from {parent}/checkpoints/step-2"
    assert "continuing from" in train("unilm", branch, f"{flags} --stop-after 3").ok().out
    assert checksums(parent) == before and saved_steps(branch) == [2, 3]
    train("unilm", branch, f"--continue-from {tmp_path}").refused("was continued from", "step-2")
    shutil.rmtree(parent)
    assert "resuming from step 3" in train("unilm", branch, flags).ok().out
    for key in ("step", "loss", "lr", "tokens"):
        assert column(branch, key) == column(trained("unilm", KEPT), key)[2:]
    torch.testing.assert_close(final_state(branch), final_state(trained("unilm", KEPT)), atol=0, rtol=0)
    assert open_for_inference(branch).manifest.continued_from.run == str(parent)
    facts = Status(RunFolder(branch)).facts()
    assert (facts["continued from"], facts["restarts"]) == (f"{parent}, at step 2", "1")


@pytest.mark.parametrize(
    ("version", "run", "data"), [("v1", "unilm", "data"), ("v1", "mass", "data"), ("v2", "cloze", "pairs")]
)
def test_a_released_checkpoint_goes_on_to_the_losses_that_its_release_logged(tmp_path, version, run, data):
    folder = FIXTURES / version
    flags = ["--data", folder / data, "--continue-from", folder / run, "--out", tmp_path, "--zero", 0]
    unimass("train", folder / f"{run}.yaml", *flags).ok()
    expected = json.loads((folder / "expected.json").read_text())[run]
    assert column(tmp_path, "loss") == pytest.approx(expected[2:], abs=1e-5)


def test_each_corpus_goes_on_where_it_stopped_whatever_the_mix(data, tokenizer, tmp_path):
    other = toy.prepare(toy.documents(300, seed=3), tokenizer, tmp_path / "other")
    place, read = None, {data: [], other: []}
    for seed, (names, size) in enumerate([([data], 7), ([f"{other}:3", f"{data}:1"], 5), ([other], 9), ([data], 2)]):
        rows = Rows(Mixture.open(list(map(str, names))), "train", UnilmObjective(), 32, seed)
        rows.go_to(place or rows.place_at(0, size), size)
        first = place.batch if place else 0
        for row in range(first * size, (first + 3) * size):
            read[rows.source_of(row).corpus.folder].append([passage.tokens.tolist() for passage in rows.blend[row]])
        place = rows.place_at(first + 3, size)
    for folder, seed in ((data, 0), (other, 1)):  # each keeps the order of the stretch in which it came first
        alone = Rows(Mixture.open([str(folder)]), "train", UnilmObjective(), 32, seed)
        assert read[folder] == [
            [passage.tokens.tolist() for passage in alone.blend[n]] for n in range(len(read[folder]))
        ]
    assert sum(map(len, read.values())) == 3 * (7 + 5 + 9 + 2)


def test_a_finished_run_warms_up_again_with_longer_rows_and_a_new_language(train, trained, pairs, tmp_path):
    parent = trained("mass")
    changes = "--steps 10 --schedule.warmup_steps 2 --data.sequence_length 48 --objective.name supervised --nproc 2"
    train(
        "mass", tmp_path, f"--continue-from {parent} {changes} --checkpoint.every_steps 9 --checkpoint.keep 3", True
    ).ok()
    assert column(parent, "lr")[-1] == pytest.approx(1e-4)
    assert [1000 * lr for lr in column(tmp_path, "lr")] == pytest.approx([0.55, 1, 0.55, 0.1])
    start, old = open_for_inference(tmp_path, step=6), open_for_inference(parent)
    assert (start.manifest.model.max_positions, start.manifest.model.languages) == (48, ("de", "en"))
    assert start.manifest.progress.optimizer_steps == 6
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        name = "encoder.embeddings.positions.weight"
        assert start.tensor(name, kind)[:32].equal(old.tensor(name, kind))


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"model.layers": "3"}, "model.layers was 2, is now 3"),
        ({"model.norm": "pre"}, "model.norm was post, is now pre"),
        ({"optimizer.name": "muon"}, "optimizer.name was adamw, is now muon"),
        ({"train.steps": "6"}, "it is at step 6, and --steps counts from its start"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(recipes, data, trained, tmp_path, overrides, named):
    request = partial(job_of, str(recipes["unilm"]), [str(data)], tmp_path / "run")
    with pytest.raises(UserError, match=named):
        request({"train.steps": "9"} | overrides, continue_from=trained("unilm"))
    assert not (tmp_path / "run").exists()


TYPED = "--lr 1e-4 --schedule.kind cosine --objective.mask_rate 0.3 --seed 5 --model.layers 1 --steps 8 --zero 0"


def test_what_was_typed_for_the_parent_holds_until_it_is_typed_again(train, trained, recipes, data, tmp_path):
    parent, branch = trained("unilm", f"{TYPED} {KEPT} --checkpoint.keep 4"), tmp_path / "branch"
    start = parent / "checkpoints/step-2"
    train("unilm", branch, f"--continue-from {start} --zero 0 --stop-after 4").ok()
    assert "optimizer.lr 0.0001" in train("unilm", branch, "--zero 0").ok().out
    for key in ("step", "loss", "lr"):
        assert column(branch, key) == column(parent, key)[2:]

    def recipe_with(text="", **given):
        (tmp_path / "r.yaml").write_text(f"extends: {recipes['unilm']}\n{text}")
        recipe = job_of(tmp_path / "r.yaml", data, tmp_path / "run", continue_from=start, **given).recipe
        return recipe.optimizer.lr, recipe.schedule.kind, recipe.steps, recipe.parallel.zero

    assert recipe_with(lr=0.5, steps=9) == (0.5, "cosine", 9, None)
    assert recipe_with("schedule: {kind: constant}") == (1e-4, "constant", 8, None)


def test_a_resume_keeps_the_rate_that_was_typed(trained, recipes, data):
    run = trained("unilm", "--lr 1e-4 --zero 0 --stop-after 1")
    assert [job_of(recipes["unilm"], data, run, lr=lr).recipe.optimizer.lr for lr in (None, 0.5)] == [1e-4, 0.5]


def test_a_released_parent_keeps_its_settings_unless_the_users_own_file_says_otherwise(tmp_path):
    def rate(text, **given):
        (tmp_path / "base.yaml").write_text(f"extends: {FIXTURES}/v1/unilm.yaml\noptimizer: {{lr: 0.5}}")
        (tmp_path / "r.yaml").write_text(f"extends: base.yaml\n{text}")
        job = job_of(tmp_path / "r.yaml", FIXTURES / "v1/data", tmp_path / "run", continue_from=parent, **given)
        return job.recipe.optimizer.lr

    parent = FIXTURES / "v1/unilm"
    assert rate("") == open_for_inference(parent).manifest.recipe["optimizer"]["lr"] != 0.5
    assert rate("optimizer: {lr: 0.25}", lr=0.125) == 0.125
    with pytest.raises(UserError, match=r"give --optimizer\.lr to say which"):
        rate("optimizer: {lr: 0.25}")


def test_the_wrong_kind_of_parent_is_refused(recipes, data, trained, tmp_path):
    def refuses(named, parent, recipe="unilm", folder=data, out=tmp_path / "run", **more):
        with pytest.raises(UserError, match=named):
            job_of(recipes[recipe], folder, out, {"train.steps": 9}, continue_from=parent, **more)

    parent, texts = trained("unilm"), toy.documents(100, seed=1)
    other = toy.prepare(texts, train_tokenizer(texts, toy.VOCAB_SIZE), tmp_path / "d")
    refuses("another tokenizer.*unimass transplant", parent, folder=other)
    refuses("model.architecture was unilm, is now mass", parent, "mass")
    refuses("neither a run nor a checkpoint", FIXTURES / "v2/export")
    refuses("the same run", parent / "checkpoints/step-6", out=parent)
    refuses("not both", parent, init_from=str(parent))
    refuses("is a run of its own", FIXTURES / "v1/unilm", out=parent)
    copy = shutil.copytree(parent, tmp_path / "copy")
    newest = open_for_inference(copy)
    write_weights_only(newest.folder, newest.manifest)
    refuses("holds weights alone", copy)
    (copy / "state").write_text("running\n")
    (copy / "lock").write_text("process 1 on another-node")
    refuses("may be running.*step-6", copy)


def test_init_from_says_that_it_reads_the_same_text_again(recipes, data, pairs, trained, tmp_path, caplog):
    request = partial(job_of, str(recipes["unilm"]), out=tmp_path, init_from=str(trained("unilm")))
    request([str(pairs)], settings={"objective.name": "cloze"})
    assert not caplog.text
    request([str(data)])
    assert "read the same text again" in caplog.text and "--continue-from" in caplog.text


@pytest.mark.slow
def test_the_guide_takes_a_run_through_two_branches_an_average_and_a_report(data, tokenizer, tmp_path):
    shutil.copytree(data, tmp_path / "data/web")
    toy.prepare([text[::-1] for text in toy.documents(100, seed=4)], tokenizer, tmp_path / "data/books")
    guide = (ROOT / "docs/guides/changing-course.md").read_text()
    script = re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].replace("\\\n", "")
    smaller = "--data.batch_rows 2 --data.sequence_length 32 --model.hidden_size 16 --model.ffn_size 16 --zero 0"
    with chdir(tmp_path):
        printed = {}
        for _, command, *words in map(shlex.split, script.splitlines()):
            printed[command] = unimass(command, *words, *smaller.split() * (command == "train")).ok()
    stable, linear, cosine = runs = [tmp_path / "runs" / name for name in ("stable", "linear", "cosine")]
    peak = column(stable, "lr")[-1]
    assert column(linear, "step") == column(cosine, "step") == list(range(201, 261))
    assert column(linear, "lr")[::59] == pytest.approx([peak * 59 / 60, 0])
    assert column(cosine, "lr")[::59] == pytest.approx([peak, peak / 10], rel=1e-3)
    one, other, mean = (final_state(path, ["weight"]) for path in (linear, cosine, tmp_path / "runs/average"))
    torch.testing.assert_close(mean, {name: (one[name] + other[name]) / 2 for name in one})
    assert printed["average"].err == "" and json.loads(printed["evaluate"].out)["split"] == "validation"

    assert re.search(r"schedule.kind +constant +linear +cosine", printed["report"].out)
    assert "optimizer.lr" not in printed["report"].out
    page = (tmp_path / "runs/report.html").read_text()
    assert all(f"Validation loss, by {axis}" in page for axis in ("step", "token", "GPU-hour"))
    assert "Validation loss on books" in page
    comparison = Comparison([Status(RunFolder(run)) for run in runs])
    for axis in ("step", "token", "GPU-hour"):
        trunk, *branches = comparison.lines("loss", axis)
        for branch in branches:
            assert (*branch.start.steps, *branch.start.values) == (trunk.curve.steps[-1], trunk.curve.values[-1])
            assert branch.curve.steps[0] > trunk.curve.steps[-1]
