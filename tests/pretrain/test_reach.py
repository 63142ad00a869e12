"""A trained model's rotary base and windows hold until a flag, a recipe or a stage changes them."""

import pytest
import yaml

from tests.pretrain.many_runs import train_in_turn
from tests.runs import assert_same_run, column
from unimass.data_tools.common.errors import UserError
from unimass.pretrain.config.layers import FlagText
from unimass.pretrain.config.loading import load_recipe, load_stages
from unimass.pretrain.runs.run_folder import open_for_inference

MODERN = "--model.block modern --objective.next_sentence false"


def model_from(shape, recipe="unilm-domain", **typed):
    return load_recipe(str(recipe), {f"model.{key}": value for key, value in typed.items()}, shape).model


def test_flags_and_files_change_the_reach_and_nothing_else_does(tmp_path):
    shape = load_recipe("unilm-modern-tiny", {"model.rope_theta": 500}).model
    assert model_from(shape, "unilm-modern-large").rope_theta == 500
    assert model_from(shape, rope_theta=9e4).rope_theta == 9e4
    longer = model_from(shape, rope_theta=9e4, window=64)
    assert (longer.window, longer.window_rope_theta) == (64, 500)
    assert model_from(longer, window=None).window is None

    (recipe := tmp_path / "long.yaml").write_text("extends: unilm-modern-base\nmodel: {rope_theta: 7000}")
    assert (model_from(shape, recipe).rope_theta, model_from(shape, recipe).layers) == (7000, 2)
    bert = load_recipe("unilm-tiny").model
    assert model_from(bert, recipe).block == "classic"
    with pytest.raises(UserError, match="rope_theta needs block modern"):
        model_from(bert, rope_theta=9e4)


@pytest.mark.parametrize("from_scratch", [True, False])
def test_layers_that_gain_a_window_in_a_stage_keep_the_base_of_the_stage_before(from_scratch):
    shape = None if from_scratch else load_recipe("unilm-modern-tiny", {"model.rope_theta": 500}).model

    def bases(*models, **flags):
        stages = {"stages": [{"steps": 200, "model": model} for model in models]}
        return [one.recipe.model.window_rope_theta for one in load_stages("unilm-modern-tiny", stages | flags, shape)]

    assert bases({"rope_theta": 70}, {"rope_theta": 900, "window": 4}, {"window": 8})[1:] == [70, 70]
    assert bases({}, {"window": 4}, **{"model.rope_theta": 70})[1] == 70
    assert bases({"rope_theta": 70, "window_rope_theta": 30}, {"window": 4})[1] == 30


@pytest.mark.parametrize(
    ("key", "value"), [("layers", 3), ("block", "llama"), ("attention_bias", False), ("max_positions", 64)]
)
def test_a_flag_that_contradicts_the_shape_is_refused(key, value):
    shape = load_recipe("unilm-modern-tiny").model
    assert getattr(model_from(shape, "unilm-modern-tiny", **{key: FlagText(getattr(shape, key))}), key) != value
    with pytest.raises(UserError, match=f"{value} contradicts the model that the run starts from"):
        model_from(shape, "unilm-modern-tiny", **{key: value})


@pytest.mark.slow
def test_a_new_reach_is_trained_with_stored_and_resumed(train_command, recipes, tmp_path):
    def command(name, flags, recipe=recipes["unilm"]):
        words = train_command("unilm", tmp_path / name, f"{MODERN} --schedule.kind constant {flags}")
        return [words[0], recipe, *words[2:]]

    stages = [{"steps": 2}, {"steps": 4, "model": {"rope_theta": 3, "window": 2}}]
    (staged := tmp_path / "staged.yaml").write_text(
        yaml.safe_dump({"extends": str(recipes["unilm"]), "stages": stages})
    )
    start, longer = f"--init-from {tmp_path / 'start'}", "--model.rope_theta 3 --model.window 2"
    commands = [
        command("start", "--model.rope_theta 500"),
        command("same", start),
        command("longer", f"{start} {longer}"),
        command("resumed", f"{start} {longer} --stop-after 3"),
        command("resumed", start),
        command("continued", f"--continue-from {tmp_path / 'start'} --steps 8 {longer}"),
        command("staged", start, staged),
        command("restaged", f"{start} --stop-after 3", staged),
        command("restaged", start, staged),
    ]
    train_in_turn(commands, 1)

    def reach(name, step=None):
        model = open_for_inference(tmp_path / name, step).manifest.model
        return model.rope_theta, model.window, model.window_rope_theta

    assert reach("same") == reach("staged", 2) == (500, None, 10_000)
    assert reach("longer") == reach("continued") == reach("staged") == (3, 2, 500)
    same, staged_losses = column(tmp_path / "same", "loss"), column(tmp_path / "staged", "loss")
    assert column(tmp_path / "longer", "loss")[0] != same[0]
    assert staged_losses[:2] == same[:2] and staged_losses[2] != same[2]
    assert_same_run(tmp_path / "resumed", tmp_path / "longer")
    assert_same_run(tmp_path / "restaged", tmp_path / "staged")
    assert open_for_inference(tmp_path / "restaged").manifest.origin_reach["rope_theta"] == 500
