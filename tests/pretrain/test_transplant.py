"""`unimass transplant`: its rows, what stays the model's, and that every other command takes its result."""

import json
import logging
import math
from functools import partial

import pytest
import torch
import transformers

import unimass
from tests import foreign, processes, toy
from tests.stock import assert_same_logits
from unimass.data_tools.common.errors import UserError
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.data_tools.tokenization.respelling import respelled
from unimass.model.tensors import tensor_specs
from unimass.pretrain.requests.trained import TransplantRequest
from unimass.pretrain.runs import checkpoint
from unimass.pretrain.trained.pretrained import Pretrained


@pytest.fixture
def ours(tokenizer, tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    tokenizer.save(folder)
    return folder


def assert_exports_faithfully(model, out):
    unimass.export(model, out=out)
    (name,) = transformers.AutoConfig.from_pretrained(out).architectures
    stock = getattr(transformers, name).from_pretrained(out)
    assert_same_logits(model, stock, transformers.AutoTokenizer.from_pretrained(out))


def test_each_row_is_the_mean_of_those_that_spell_it_and_the_rest_is_kept(ours, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 20_000)
    foreign.write_family("bert", tmp_path / "old", extra_rows=3, tie_word_embeddings=False)
    with caplog.at_level(logging.INFO):
        out = unimass.transplant(tmp_path / "old", tokenizer=ours, out=tmp_path / "new")
    old, new = Pretrained.open(str(tmp_path / "old")), Pretrained.open(str(out))
    spelled, changed = respelled(new.tokenizer, old.tokenizer), []
    for name, spec in tensor_specs(new.config).items():
        expected = old.weight(name)
        if spec.has_row_per_token:
            expected = torch.stack([expected[tokens].mean(0) for tokens in spelled])
            changed.append(name)
        torch.testing.assert_close(new.weight(name), expected)
    assert changed == ["tokens.weight", "head.weight", "head.bias"]
    shared = 1 + sum(len(tokens) == 1 and tokens != [old.tokenizer.special.unknown] for tokens in spelled)
    shared -= len(["qu", "Ev"])  # of which the old tokenizer knows one letter
    assert f"Of its 397 entries, {shared} " in caplog.text
    assert len(list(out.glob("weight-*"))) > 2


@pytest.fixture
def parallel(tmp_path):
    """The arguments for a parallel text in which a verb is always translated, and once in four times by a synonym."""
    pairs = [(toy.translated(verb), verb) for verb in toy.VERBS] * 300
    pairs += [("synonym", toy.VERBS[0])] * 100
    for name, side in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
        (tmp_path / f"{name}.txt").write_text("\n".join(side))
    return {name: tmp_path / f"{name}.txt" for name in ("source", "target")}


@pytest.mark.parametrize("extends", [False, True])
def test_an_entry_starts_from_its_translation_and_shares_its_probability(extends, parallel, tmp_path):
    foreign.write_family("bert", tmp_path / "stock", tie_word_embeddings=False)
    english = unimass.train_tokenizer(parallel["target"], out=tmp_path / "english")
    start = unimass.transplant(tmp_path / "stock", tokenizer=english, out=tmp_path / "old")
    size = {"extend": start, "vocab_size": len(load_tokenizer(start)) + 52} if extends else {}
    other = unimass.train_tokenizer(parallel["source"], out=tmp_path / "other", **size)
    spelled = unimass.transplant(start, tokenizer=other, out=tmp_path / "spelled")
    out = unimass.transplant(start, tokenizer=other, out=tmp_path / "new", **parallel)
    old, spelled, new = (Pretrained.open(str(folder)) for folder in (start, spelled, out))
    words = [(toy.translated(toy.VERBS[0]), 0, 0.75), ("synonym", 0, 0.25), (toy.translated(toy.VERBS[1]), 1, 1)]
    for word, verb, share in words:
        ((ours,),), ((theirs,),) = new.tokenizer.encode([word]), old.tokenizer.encode([toy.VERBS[verb]])
        for name, shift in (("tokens.weight", 0), ("head.weight", 0), ("head.bias", math.log(share))):
            found, expected = new.weight(name)[ours], old.weight(name)[theirs] + shift
            assert (found - expected).norm() < 0.02 * (spelled.weight(name)[ours] - expected).norm()
    in_text = {token for tokens in new.tokenizer.encode(parallel["source"].read_text().split()) for token in tokens}
    others = [token for token in range(len(new.tokenizer)) if token not in in_text]
    for name in ("tokens.weight", "head.weight", "head.bias"):
        assert new.weight(name)[others].equal(spelled.weight(name)[others])


def test_parallel_text_needs_both_sides_and_moves_no_old_entry_of_an_extension(parallel, tmp_path):
    foreign.write_family("bert", old := tmp_path / "old")
    transplant = partial(unimass.transplant, old, tokenizer=old, out=tmp_path / "new")
    with pytest.raises(UserError, match="give both"):
        transplant(source=parallel["source"])
    with pytest.raises(UserError, match="no entry that the new tokenizer adds"):
        transplant(**parallel)
    parallel["target"].write_text("one line")
    with pytest.raises(UserError, match="parallel files need the same number"):
        transplant(**parallel)
    assert not (tmp_path / "new").exists()


def test_an_extension_made_elsewhere_keeps_the_old_rows_though_its_special_tokens_moved(parallel, tmp_path):
    _, stock = foreign.write_llama("smollm2", old := tmp_path / "old")
    size = len(stock)
    stock.add_tokens(["synonym"])  # which takes the id of the first special token that we add
    stock.save_pretrained(extended := tmp_path / "extended")
    out = unimass.transplant(old, tokenizer=extended, out=tmp_path / "new", **parallel)
    before, after = (Pretrained.open(str(folder)).weight("tokens.weight") for folder in (old, out))
    assert after[:size].equal(before[:size])
    torch.testing.assert_close(after[size], before[stock.convert_tokens_to_ids("Ġwatches")], atol=0.02, rtol=0)


def test_no_flag_is_ignored_and_no_message_offers_one_that_transplant_lacks(tmp_path):
    foreign.write_family("bert", old := tmp_path / "old")
    transplant = partial(unimass.transplant, old, tokenizer=old, out=tmp_path / "new")
    (table := tmp_path / "words.csv").write_text("de,en\nHund,dog")
    with pytest.raises(UserError, match=r"is CSV.*; `prepare` and `task` also take"):
        transplant(source=table, target=table)
    with pytest.raises(UserError, match="`encoding` needs `source` and `target`"):
        transplant(encoding="cp1252")
    assert not {"columns", "delimiter", "quotes"} & {*TransplantRequest.model_fields}


@pytest.mark.parametrize(
    ("family", "kind"), [("roberta", "ours"), ("roberta", "smollm2"), ("bart", "ours"), ("bart", "smollm2")]
)
def test_an_imported_model_keeps_its_layout_and_generates_and_exports(family, kind, ours, tmp_path):
    foreign.write_family(family, tmp_path / "old")
    if kind != "ours":
        foreign.write_decoder_tokenizer(kind, ours := tmp_path / kind)
    out = unimass.transplant(tmp_path / "old", tokenizer=ours, out=tmp_path / "new")
    assert_exports_faithfully(out, tmp_path / "hf")
    for opened in map(Pretrained.open, map(str, (out, tmp_path / "hf"))):
        assert opened.tokenizer.difference_from(load_tokenizer(ours)) is None
        assert (opened.tokenizer.layout.pair_separators, opened.rebuilds_text) == (2, family == "bart")
        if family == "bart":
            assert opened.tokenizer.decoder_start == (opened.tokenizer.special.separator,)
    assert unimass.load(out).generate("A heron", task="seq2seq", min_tokens=2, max_tokens=3)[0]
    assert "trained elsewhere, and then given another tokenizer" in (tmp_path / "hf/README.md").read_text()


@pytest.mark.parametrize("kind", ["smollm2", "qwen2"])
def test_a_decoder_stays_one_and_its_export_continues_texts_as_we_do(kind, ours, tmp_path):
    stock, _ = foreign.write_llama(kind, tmp_path / "old")
    out = unimass.transplant(tmp_path / "old", tokenizer=ours, out=tmp_path / "new")
    unimass.export(out, out=tmp_path / "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    (row,) = exported.generate(**tokenizer("A heron", return_tensors="pt"), min_new_tokens=4, max_new_tokens=4)
    assert type(exported) is transformers.LlamaForCausalLM and getattr(exported.config, "is_causal", True)
    inputs = {"inputs_embeds": torch.randn(1, 9, 16)}
    torch.testing.assert_close(exported.model(**inputs)[0], stock.model(**inputs)[0])
    written = unimass.load(out).generate("A heron", min_tokens=4, max_tokens=4)
    assert written == [load_tokenizer(ours).decode(row[-4:].tolist()).strip()]


def test_special_tokens_without_a_role_stay_special_in_the_export(tmp_path):
    foreign.write_family("bert", tmp_path / "old")
    foreign.write_family("mbart", tmp_path / "codes")
    out = unimass.transplant(tmp_path / "old", tokenizer=tmp_path / "codes", out=tmp_path / "new")
    unimass.export(out, out=tmp_path / "hf")
    assert load_tokenizer(tmp_path / "hf").difference_from(load_tokenizer(out)) is None


def test_an_entry_of_which_the_old_tokenizer_knows_only_a_part_is_not_shared(tmp_path, caplog):
    foreign.write_family("xlm-roberta", old := tmp_path / "old")
    (text := tmp_path / "text.txt").write_text("цапля aж", encoding="utf-8")
    size = len(load_tokenizer(old))
    extended = unimass.train_tokenizer(text, extend=old, vocab_size=size + 12, out=tmp_path / "more")
    with caplog.at_level(logging.INFO):
        unimass.transplant(old, tokenizer=extended, out=tmp_path / "new")
    assert f"Of its {size + 12} entries, {size} " in caplog.text


def test_a_model_without_its_head_still_cannot_generate(ours, tmp_path):
    foreign.write_family("bert", tmp_path / "old", class_name="BertModel")
    out = unimass.transplant(tmp_path / "old", tokenizer=ours, out=tmp_path / "new")
    with pytest.raises(UserError, match="without its output head"):
        unimass.load(out).generate("A [MASK]")


@pytest.mark.slow
def test_an_mbart_needs_a_tokenizer_with_its_language_codes(ours, tmp_path):
    foreign.write_family("mbart-50", old := tmp_path / "old")
    with pytest.raises(UserError, match=r"starts texts with ar_AR, .* --extend"):
        unimass.transplant(old, tokenizer=ours, out=tmp_path / "new")
    (text := tmp_path / "text.txt").write_text("Die Brücke trägt größere Körbe über die Straße.", encoding="utf-8")
    extended = unimass.train_tokenizer(
        text, extend=old, vocab_size=len(load_tokenizer(old)) + 20, out=tmp_path / "more"
    )
    out = unimass.transplant(old, tokenizer=extended, out=tmp_path / "new")
    assert Pretrained.open(str(out)).tokenizer.layout == Pretrained.open(str(old)).tokenizer.layout
    unimass.export(out, out=tmp_path / "hf", source_lang="en", target_lang="de")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert_same_logits(out, stock, exported, ("Brücke", "Körbe"))
    assert exported.decode(exported("Brücke").input_ids, skip_special_tokens=True) == "Brücke"
    assert load_tokenizer(extended).encode(["de_DE"]) == load_tokenizer(old).encode(["de_DE"])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["unilm", "mass"])
def test_data_of_another_vocabulary_is_refused_until_the_run_is_transplanted(architecture, trained, recipes, tmp_path):
    other = load_tokenizer(foreign.write_tokenizer("wordpiece", tmp_path / "wordpiece"))
    data, run, out = toy.prepare(toy.documents(60), other, tmp_path / "data"), trained(architecture), tmp_path / "new"
    train = ("train", recipes[architecture], "--data", data, "--out", tmp_path / "run", "--steps", 2, "--init-from")
    processes.unimass(*train, run).refused("unimass transplant")
    assert "are shared" in processes.unimass("transplant", run, "--tokenizer", data, "--out", out).ok().out
    processes.unimass(*train, out).ok()
    assert_exports_faithfully(out, tmp_path / "hf")
    assert Pretrained.open(str(out)).training.facts == Pretrained.open(str(run)).training.facts


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("bart", "summarization")])
def test_a_task_starts_from_an_imported_model_that_was_transplanted(family, task, ours, tmp_path):
    foreign.write_family(family, tmp_path / "old")
    model = unimass.transplant(tmp_path / "old", tokenizer=ours, out=tmp_path / "new")
    key, flags = ("label", ()) if family == "bert" else ("summary", ("--max-target-tokens", 4, "--beams", 1))
    rows = [json.dumps({"text": f"{who} paints.", key: what}) for who in toy.SUBJECTS for what in toy.VERBS[:2]]
    (table := tmp_path / "table.jsonl").write_text("\n".join(rows))
    files = ("--train", table, "--dev", table, "--out", tmp_path / "task")
    processes.unimass("task", task, model, *files, "--epochs", 1, "--max-length", 32, *flags).ok()
    assert load_tokenizer(tmp_path / "task").difference_from(load_tokenizer(ours)) is None
