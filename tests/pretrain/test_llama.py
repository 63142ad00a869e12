"""Models of Llama's block come in, train, generate and go out as `transformers` computes them."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_model

import unimass as api
from tests import foreign, toy
from tests.model.small import logits_of
from tests.pretrain.layouts import PARTITIONED
from tests.pretrain.many_runs import train_in_turn
from tests.processes import unimass
from tests.runs import column
from tests.stock import TEXTS, export_untrained
from tests.tasks import sets
from unimass.data_tools.batches.example import Example
from unimass.data_tools.common.errors import UserError
from unimass.data_tools.objectives.unilm import BIDIRECTIONAL, LEFT_TO_RIGHT, task_input
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.model.huggingface.custom_generate.generate import generate as custom_generate
from unimass.pretrain.config.loading import load_recipe
from unimass.pretrain.export.folder import export
from unimass.pretrain.inference.search_options import SearchOptions
from unimass.pretrain.inference.text_generator import TextGenerator
from unimass.pretrain.metrics.monitor import read_metrics
from unimass.pretrain.runs.run_folder import open_for_inference
from unimass.pretrain.trained.pretrained import Pretrained
from unimass.pretrain.trained.transfer import load_for_inference

LLAMA = "--model.kv_heads 2 --model.head_dim 8 --objective.next_sentence false --objective.next_token true"
ADAPTED = ("smollm2", "llama3", "qwen2", "qwen3", "eurobert", "ultrabert", "distilbert")


def load(folder, auto_class=None, **options):
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    kind = getattr(transformers, auto_class or class_name)
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def assert_same_logits(name, stock):
    """Under the mask that the stock model has by default, and over the entries that both have."""
    source = Pretrained.open(str(name))
    tokens = np.array(source.tokenizer.encode([" ".join(TEXTS * 2)])[0][:38])
    stack_input = task_input(LEFT_TO_RIGHT if source.config.causal else BIDIRECTIONAL, tokens, len(tokens))
    ours = logits_of(load_for_inference(source), [Example(stack_input, np.arange(len(tokens)), tokens)])
    theirs = stock(torch.tensor(tokens)[None])[0][0]
    shared = min(ours.shape[1], theirs.shape[1])
    torch.testing.assert_close(ours[:, :shared], theirs[:, :shared], atol=1e-4, rtol=0)
    return source


def code_of_card(folder):
    return re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("kind", foreign.LLAMAS)
def test_a_model_comes_in_and_goes_out_with_its_logits(trained, tmp_path, kind):
    stock, _ = foreign.write_llama(kind, tmp_path / "source")
    source = assert_same_logits(tmp_path / "source", stock)
    assert source.config.causal == type(stock).__name__.endswith("CausalLM")
    out = export_untrained(tmp_path / "source", trained("unilm"), tmp_path / "hf")
    exported = load(out)
    assert type(exported) is type(stock)
    assert_same_logits(out, stock)
    assert_same_logits(tmp_path / "source", exported)


@pytest.mark.parametrize("form", ["shards", "pickle", "bfloat16", "reads both ways", "for questions", "only lm_head"])
def test_weights_are_read_from_each_form_of_folder(tmp_path, form):
    stock, _ = foreign.write_llama("qwen3", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    if form == "pickle":
        torch.save(stock.state_dict(), tmp_path / "pytorch_model.bin")
    elif form == "only lm_head":
        save_model(stock, tmp_path / "model.safetensors", {"format": "pt"})
    elif form == "for questions":
        other = transformers.Qwen3ForQuestionAnswering(stock.config)
        other.base_model.load_state_dict(stock.model.state_dict())
        other.save_pretrained(tmp_path)
    else:
        stock.config.is_causal = form != "reads both ways"
        stock.to(torch.bfloat16 if form == "bfloat16" else torch.float32).save_pretrained(tmp_path, max_shard_size=9000)
        stock = load(tmp_path, dtype=torch.float32)
    assert assert_same_logits(tmp_path, stock).config.causal == (form != "reads both ways")


@pytest.mark.parametrize("padding", [0, 1, 9])
def test_added_special_tokens_start_as_the_mean_row_and_not_as_padding(tmp_path, padding):
    stock, tokenizer = foreign.write_llama("qwen2", tmp_path)
    rows = {"tokens.weight": stock.model.embed_tokens.weight, "head.weight": stock.lm_head.weight}
    means = {name: tensor.mean(0) for name, tensor in rows.items()}
    stock.resize_token_embeddings(len(tokenizer) + padding, mean_resizing=False)
    stock.save_pretrained(tmp_path)
    source = Pretrained.open(str(tmp_path))
    weights, special = load_for_inference(source).state_dict(), source.tokenizer.special
    for name, mean in means.items():
        torch.testing.assert_close(weights[name][[special.unknown, special.mask]], mean.expand(2, -1))


def test_an_untied_body_with_no_head_is_not_taken_for_a_tied_model(tmp_path):
    foreign.write_llama("llama3", tmp_path, class_name="LlamaModel")
    with pytest.raises(UserError, match="without its output head"):
        api.load(tmp_path).generate(["A heron"])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "rope_type yarn"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 3}, "layer_types with sliding_attention"),
        ("llama3", {"mlp_bias": True}, "mlp_bias True"),
        ("smollm2", {"hidden_act": "gelu"}, "hidden_act gelu"),
        ("smollm2", {"num_key_value_heads": 4}, r"k_proj.weight of shape \(8, 16\), but its config.json gives \(16"),
    ],
)
def test_another_network_is_refused_by_name(tmp_path, kind, change, message):
    foreign.write_llama(kind, tmp_path)
    foreign.edit_json(tmp_path / "config.json", **change)
    with pytest.raises(UserError, match=message):
        load_for_inference(Pretrained.open(str(tmp_path)))


@pytest.mark.parametrize("kind", ["smollm2", "llama2"])
def test_a_decoder_continues_texts_as_the_stock_one_does_and_refuses_the_rest(trained, tmp_path, kind):
    stock, _ = foreign.write_llama(kind, tmp_path / "source")
    out = export_untrained(tmp_path / "source", trained("unilm"), tmp_path / "hf")
    source, tokenizer = Pretrained.open(str(tmp_path / "source")), transformers.AutoTokenizer.from_pretrained(out)
    lines, generator = ["maps", TEXTS[0]], TextGenerator(source, SearchOptions(min_tokens=6, max_tokens=6))
    written = generator.generate("left-to-right", source.tokenizer.encode(lines))
    for line, ours in zip(lines, written, strict=True):
        inputs, banned = tokenizer(line, return_tensors="pt"), {"suppress_tokens": list(source.tokenizer.special)}
        assert (inputs.input_ids[0, 0] == tokenizer.bos_token_id) == (kind == "llama2")
        for model in (stock, load(out)):
            assert model.generate(**inputs, **banned, max_new_tokens=6)[0, -6:].tolist() == ours
    with pytest.raises(UserError, match=r"is a decoder.*unilm-from-decoder"):
        generator.generate("fill", [[source.tokenizer.special.mask]])
    with pytest.raises(UserError, match=r"to embed texts, first train it"):
        api.load(out).embed(lines)


def test_embed_refuses_a_sentence_model_that_reads_texts_without_start_and_end_tokens(tmp_path):
    _, tokenizer = foreign.write_llama("eurobert", tmp_path)
    assert tokenizer("a")["input_ids"] == tokenizer("a", add_special_tokens=False)["input_ids"]
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Transformer"}]))
    model = api.load(tmp_path)
    with pytest.raises(UserError, match="no start or end token"):
        model.embed(["a line"])
    assert np.isfinite(model.embed(["a line"], pooling="mean")).all()


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A folder with a `source`, and runs from it on `one` rank and at `tp` 2, for each of ADAPTED."""
    root, commands = tmp_path_factory.mktemp("adapted"), []
    flags = "--steps 3 --lr 1e-2 --data.sequence_length 32 --data.batch_rows 4 --train.peak_tflops 1 --dropout 0"
    flags += " --train.log_every 1 --validation.rows 0 --optimizer.eps 1e-3"
    for kind in ADAPTED:
        (source := root / kind / "source").parent.mkdir()
        (foreign.write_family if kind == "distilbert" else foreign.write_llama)(kind, source)
        data = toy.prepare(toy.documents(30), load_tokenizer(source), root / kind / "data")
        recipe = "unilm-domain" if kind.endswith("bert") else "unilm-from-decoder"
        commands.append(["train", recipe, "--init-from", source, "--data", data, *flags.split(), "--out"])
    for name, tp in (("one", 1), ("tp", 2)):
        train_in_turn([[*command, command[3].with_name(name)] for command in commands], tp, tp)
    return root


@pytest.mark.slow
def test_every_family_trains_alike_at_tp_2_and_goes_out_as_a_stock_class(adapted):
    """One test, so that one process makes the runs."""
    for kind in ADAPTED:
        folder = adapted / kind
        for figure in ("loss", "grad_norm"):
            assert column(folder / "tp", figure) == pytest.approx(column(folder / "one", figure), rel=1e-5), kind
        one, two = (open_for_inference(folder / run).weights() for run in ("one", "tp"))
        torch.testing.assert_close(one, two, atol=1e-5, rtol=0)

        export(folder / "tp", out := folder / "hf")
        stock = load(out, "AutoModelForCausalLM" if "qwen" in kind else "AutoModelForMaskedLM")
        source = assert_same_logits(folder / "tp", stock)
        assert not source.config.causal and not assert_same_logits(out, stock).config.causal
        filling, *continuing = code_of_card(out)
        exec(filling, {"folder": out})
        assert bool(continuing) == (not kind.endswith("bert"))
        for code in continuing:
            exec(code.replace("max_new_tokens=32", "min_new_tokens=5, max_new_tokens=5"), names := {"folder": out})
            prompt = "The capital of France is"
            generator = TextGenerator(
                replace(source, training=_with_room(source)), SearchOptions(min_tokens=5, max_tokens=5)
            )
            (ours,) = generator.generate("left-to-right", source.tokenizer.encode([prompt]))
            assert names["outputs"] == [names["tokenizer"].decode(source.tokenizer.encode([prompt])[0] + ours)], kind


def _with_room(source):
    return source.training.model_copy(update={"sequence_length": source.config.max_positions})


@pytest.mark.parametrize("kind", ["llama3", "qwen2", "qwen3", "ultrabert", "distilbert"])
def test_an_exports_own_code_generates_the_targets_that_we_do(trained, tmp_path, kind):
    (foreign.write_family if kind == "distilbert" else foreign.write_llama)(kind, tmp_path / "source")
    if kind != "distilbert":
        foreign.edit_json(tmp_path / "source/config.json", is_causal=False)
    like = trained("unilm", toy.FINE_TUNING["unilm"], on_pairs=True)
    out = export_untrained(tmp_path / "source", like, tmp_path / "hf")
    source, tokenizer = Pretrained.open(str(out)), transformers.AutoTokenizer.from_pretrained(out)
    lines, limits = ["maps", "A heron"], {"min_new_tokens": 4, "max_new_tokens": 4}
    theirs = custom_generate(model=load(out), **tokenizer(lines, padding=True, return_tensors="pt"), **limits)
    generator = TextGenerator(source, SearchOptions(min_tokens=4, max_tokens=4))
    assert theirs[:, 1:].tolist() == generator.generate("seq2seq", source.tokenizer.encode(lines))


@pytest.mark.slow
def test_each_kind_of_head_is_fine_tuned_and_saved_so_that_it_gives_its_scores_again(tmp_path):
    files = {
        "sst2": sets.glue("sst2", tmp_path / "sst2.tsv", 48),
        "squad": sets.squad(tmp_path / "squad.json", sets.questions(48, 0, False)),
    }
    commands = {}
    for kind, task in (("smollm2", "sst2"), ("llama2", "squad"), ("eurobert", "squad"), ("ultrabert", "sst2")):
        foreign.write_llama(kind, tmp_path / kind)
        flags = ["--dev", files[task], "--out"]
        training = ["--train", files[task], "--epochs", 8, "--lr", 1e-2, "--batch-size", 8]
        commands[kind] = [task, tmp_path / kind, *training, *flags, tmp_path / f"{kind}-tuned"]
        commands[f"{kind}-again"] = [
            task,
            tmp_path / f"{kind}-tuned",
            "--epochs",
            0,
            *flags,
            tmp_path / f"{kind}-again",
        ]
    results = {name: json.loads(result.ok().out) for name, result in sets.run_tasks(tmp_path, commands).items()}
    for kind in list(commands)[::2]:
        again = results[f"{kind}-again"]
        assert again.items() <= results[kind].items() and min(again.values()) > 60, kind
        load(tmp_path / f"{kind}-tuned")


@pytest.mark.slow
def test_training_matches_the_reference_at_every_zero_stage(train_command, assert_matches_reference, tmp_path):
    windows = "--model.block ultrabert --model.window 3 --model.window_rope_theta 50 --model.init_std 0.3"
    cases = [
        "--model.block llama --zero 0",
        f"{windows} --zero 1 --optimizer.name muon",
        "--model.block llama --model.attention_bias true --zero 2",
        f"--model.block llama {PARTITIONED} --optimizer.name muon",
    ]
    runs = [tmp_path / str(number) for number in range(len(cases))]
    train_in_turn(
        [train_command("unilm", run, f"{LLAMA} {flags}") for run, flags in zip(runs, cases, strict=True)], 4, 2
    )
    for run in runs:
        assert_matches_reference(run)


@pytest.mark.slow
def test_compiled_head_norms_sum_their_gradients_over_the_ranks(tmp_path):
    foreign.write_llama("qwen3", source := tmp_path / "source", num_hidden_layers=1)
    data = toy.prepare(toy.documents(30), load_tokenizer(source), tmp_path / "data")
    flags = (
        "--steps 2 --lr 1e-2 --data.sequence_length 32 --data.batch_rows 4 --train.peak_tflops 1 --validation.rows 0"
    )
    command = ["train", "unilm-from-decoder", "--init-from", source, "--data", data, *flags.split()]
    train_in_turn([[*command, "--train.compile", on, "--out", tmp_path / on] for on in ("false", "true")], 2, 2)
    assert column(tmp_path / "true", "grad_norm") == pytest.approx(column(tmp_path / "false", "grad_norm"), rel=1e-5)


def test_going_on_validates_each_corpus_from_the_first_step(trained, tokenizer, data, tmp_path):
    other = toy.prepare(toy.documents(60, seed=7), tokenizer, tmp_path / "other")
    flags = ["--steps", 3, "--data.sequence_length", 32, "--data.batch_rows", 4, "--train.peak_tflops", 1]
    corpora = ["--data", f"{other}:9", "--data", f"{data}:1", "--out", tmp_path / "run"]
    result = unimass("train", "unilm-domain", "--init-from", trained("unilm"), *corpora, *flags).ok()
    assert "the targets of bidirectional\n" in result.out
    for name in ("other", "data"):
        assert [line["step"] for line in read_metrics(tmp_path / "run") if f"val_corpus_loss/{name}" in line] == [1, 3]


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("unilm-from-decoder", {}, "give a model with"),
        ("unilm-modern-tiny", {"model.kv_heads": 2}, "kv_heads needs block llama or ultrabert"),
        ("unilm-llama-tiny", {"model.window": 8}, "window needs block modern or ultrabert"),
        ("unilm-llama-tiny", {"model.kv_heads": 3}, "heads 4 does not divide by kv_heads 3"),
        ("unilm-llama-tiny", {"parallel.tp": 4}, "kv_heads 2 does not divide by"),
        ("unilm-modern-tiny", {"model.block": "llama"}, "no output bias"),
        ("mass-modern-tiny", {"model.block": "llama"}, "not one of mass"),
    ],
)
def test_settings_that_the_block_cannot_honour_are_refused(recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe(recipe, overrides)
