"""A run's length in tokens, the refusal of an absurd one, and the recipe that `plan` chooses for a budget."""

import json
import re
import shutil

import pytest

import unimass
from tests import toy
from unimass.data_tools.common.errors import UserError
from unimass.pretrain.cli.parsing import parse
from unimass.pretrain.config.loading import load_recipe
from unimass.pretrain.planning.budget import MOST_PASSES
from unimass.pretrain.training.start import job_to_train


def job_of(*words):
    return job_to_train(parse(["train", *map(str, words)])[1], 1, None)


def gpu_hours(result):
    return float(re.search(r"  GPU-hours +([\d,.]+)", result.ok().out)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("tokens", "steps"), [("2240", 10), ("2241", 11), ("2.24k", 10), ("2.24e6", 10_000), ("1B", 4_464_286)]
)
def test_tokens_give_the_shortest_run_that_reads_them(recipes, data, tmp_path, tokens, steps):
    assert job_of(recipes["unilm"], "--data", data, "--out", tmp_path, "--tokens", tokens).recipe.steps == steps


def test_tokens_count_each_stage_and_what_a_parent_read(recipes, data, trained, tmp_path, command):
    flags = [recipes["unilm"], "--data", data, "--out", tmp_path]
    stages = "[{steps: 4}, {data: {batch_rows: 14}}]"
    assert job_of(*flags, "--tokens", 224 * (4 + 2 * 5), "--stages", stages).recipe.steps == 9
    branch = ["--continue-from", trained("unilm"), "--data.batch_rows", 14]
    assert job_of(*flags, *branch, "--tokens", 224 * (6 + 2 * 5)).recipe.steps == 11
    with pytest.raises(UserError, match="--tokens counts from its start"):
        job_of(*flags, *branch, "--tokens", 224)
    command("train", *flags, "--tokens", "1M", "--steps", 3).refused("--steps", "--tokens", "not both")
    assert "7,630 steps of 256 rows" in command("plan", "unilm-large", "--gpus", 8, "--tokens", "1B").ok().out


def test_a_shipped_length_that_would_read_a_corpus_absurdly_often_is_refused(data, tmp_path, command):
    flags, own = ["--data", data, "--out", tmp_path / "run"], tmp_path / "own.yaml"
    own.write_text("extends: unilm-large\n")
    for words in (["train", "unilm-modern-large"], ["train", own], ["submit", "mass-large", "--nodes", 1, "--dry-run"]):
        command(*words, *flags).refused("times", "--epochs", "--gpu-hours")
    assert not (tmp_path / "run").exists()
    assert "Warning: the run reads its data" in command("plan", own, "--data", data, "--gpus", 1).ok().out
    for length in (["--steps", 10**6], ["--tokens", "1T"], ["--epochs", 10**6]):
        assert job_of("unilm-large", *flags, *length).passes_up_to(10**9) > 10**5
    assert job_of("unilm-tiny", *flags, "--stop-after", 5).recipe.steps == 1000
    own.write_text("extends: unilm-large\ntrain.steps: 900000\n")
    assert job_of(own, *flags).recipe.steps == 900_000


def test_shipped_epochs_that_weights_would_spend_on_a_small_corpus_are_refused(tokenizer, data, tmp_path):
    small = toy.prepare(toy.documents(4, seed=5), tokenizer, tmp_path / "small", validation_share=0)
    flags = ["unilm-domain", "--data.sequence_length", 32, "--data.batch_rows", 4, "--out", tmp_path / "run"]
    flags += [word for key in ("layers", "hidden_size", "heads", "ffn_size") for word in (f"--model.{key}", 2)]
    weighted = ["--data", f"{small}:9", "--data", f"{data}:1"]
    with pytest.raises(UserError, match=rf"would read {small} \d+ times"):
        job_of(*flags, *weighted)
    for words in ([*weighted, "--epochs", 3], [*weighted, "--stop-after", 5], ["--data", small, "--data", data]):
        job_of(*flags, *words)


@pytest.mark.parametrize(
    ("hours", "hardware", "flags"),
    [
        (2, "--gpus 1", ""),
        (200, "--gpus 8 --mfu 0.45", "--model.architecture mass"),
        (5000, "--nodes 8 --gpu A100", "--zero 3 --lr 2e-4 --data.sequence_length 256"),
        (50, "--gpus 4 --gpu V100", "unilm-base"),
    ],
)
def test_a_budgets_recipe_costs_most_of_it(hours, hardware, flags, tmp_path, command):
    file = tmp_path / "recipe.yaml"
    chosen = command("plan", *flags.split(), "--gpu-hours", hours, *hardware.split(), "--write", file)
    again = command("plan", file, *hardware.split())
    assert 0.8 * hours <= gpu_hours(again) == gpu_hours(chosen) <= hours
    assert "fits as given" in again.out
    recipe = load_recipe(str(file))
    assert recipe.model.has_decoder == ("mass" in flags) and ("Ettin" in file.read_text()) == (flags != "unilm-base")
    if "--zero" in flags:
        assert (recipe.parallel.zero, recipe.optimizer.lr, recipe.data.sequence_length) == (3, 2e-4, 256)
    if flags == "unilm-base":
        assert recipe.model == load_recipe("unilm-base").model


def test_more_hours_buy_a_larger_model_and_no_file_is_replaced(tmp_path, command):
    files = [tmp_path / f"{hours}.yaml" for hours in (1, 30, 1000)]
    for file in files:
        unimass.plan(gpu_hours=float(file.stem), gpus=8, write=file)
    widths = [load_recipe(str(file)).model.hidden_size for file in files]
    assert widths == sorted(set(widths))
    before = files[0].read_text()
    command("plan", "--gpu-hours", 2, "--gpus", 8, "--write", files[0]).refused("already exists")
    assert files[0].read_text() == before


def test_a_recipe_that_is_written_through_a_link_finds_the_one_that_it_extends(tmp_path, command):
    (own := tmp_path / "own.yaml").write_text("extends: unilm-base\n")
    (tmp_path / "scratch/recipes").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to("scratch/recipes")
    command("plan", own, "--gpu-hours", 50, "--gpus", 3, "--write", link / "new.yaml").ok()
    assert load_recipe(str(link / "new.yaml")).model == load_recipe("unilm-base").model


def test_a_small_corpus_shortens_the_run_and_gets_dropout(tokenizer, tmp_path, command):
    data, file = toy.prepare(toy.documents(2000), tokenizer, tmp_path / "data"), tmp_path / "recipe.yaml"
    assert gpu_hours(command("plan", "--gpu-hours", 100, "--gpus", 1, "--data", data, "--write", file)) < 1
    job = job_of(file, "--data", data, "--out", tmp_path / "run")
    assert 0.9 * MOST_PASSES < job.passes_up_to(job.recipe.steps) <= MOST_PASSES and job.recipe.model.dropout == 0.1
    assert "more text would use the rest" in " ".join(file.read_text().replace("#", "").split())


def test_a_measured_run_is_projected_to_take_what_it_took(recipes, trained, tmp_path, command):
    run = shutil.copytree(trained("unilm"), tmp_path / "run")
    lines = [json.loads(line) | {"step_s": 2.0} for line in (run / "metrics.jsonl").read_text().splitlines()]
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    plan = command("plan", recipes["unilm"], "--gpus", 1, "--measured", run, "--vocab-size", toy.VOCAB_SIZE).ok()
    assert float(re.search(r"  step +([\d,]+) ms", plan.out)[1].replace(",", "")) == pytest.approx(2000, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a recipe or --gpu-hours"),
        ("unilm-base --write a.yaml", "--write needs --gpu-hours"),
        ("--gpu-hours 9 --tokens 1B", "chooses the length"),
        ("--gpu-hours 9 --model.layers 3", "to keep a shape"),
        ("--gpu-hours 0.00001", "enough for only"),
        ("--gpu-hours 9 --measured nowhere", "not a run"),
        ("--gpu-hours 9 --measured nowhere --mfu 0.2", "not both"),
    ],
)
def test_a_budget_that_cannot_be_planned_is_refused(flags, message, command):
    command("plan", "--gpus", 1, *flags.split()).refused(message)
