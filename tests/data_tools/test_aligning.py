"""Aligning parallel text: it finds a known dictionary, stays within its limits, and refuses what cannot work."""

from itertools import chain

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers

from tests import foreign, toy
from unimass.data_tools.common.errors import UserError
from unimass.data_tools.tokenization import aligning
from unimass.data_tools.tokenization.extending import extend_tokenizer
from unimass.data_tools.tokenization.huggingface import JsonTokenizer
from unimass.data_tools.tokenization.layout import TextLayout
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.data_tools.tokenization.training import train_tokenizer

PAIRS = [(toy.translated(text), text) for text in toy.documents(400)]


@pytest.fixture(scope="module")
def tokenizers():
    """One for each side, in which every word is an entry."""
    return [train_tokenizer(side) for side in zip(*PAIRS, strict=True)]


def test_a_word_is_aligned_with_its_translation_wherever_that_stands(tokenizers):
    new, old = tokenizers
    alignment = aligning.align(PAIRS, new, old)
    assert (np.diff(alignment.new) >= 0).all()
    for verb in toy.VERBS:
        ((ours,),), ((theirs,),) = new.encode([toy.translated(verb)]), old.encode([verb])
        counts, candidates = (column[alignment.new == ours] for column in (alignment.counts, alignment.old))
        assert candidates[counts.argmax()] == theirs and counts.max() > 0.6 * counts.sum()
        assert counts.sum() == pytest.approx(sum(text.count(verb) for _, text in PAIRS), rel=0.25)


@pytest.mark.parametrize(("limit", "value"), [("MOST_PAIRS", 20), ("MOST_LINKS", 20)])
def test_a_limit_keeps_a_sample_of_the_whole_text(limit, value, tokenizers, monkeypatch):
    monkeypatch.setattr(aligning, limit, value)
    pairs = [(toy.translated(verb), verb) for verb in toy.VERBS[:2] for _ in range(100)]
    assert len((alignment := aligning.align(pairs, *tokenizers)).new) == 2
    assert alignment.counts.sum() == pytest.approx(20)


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [([pair[::-1] for pair in PAIRS], "swap them"), ([], "no pair"), ([("a", "b " * 501)], "at most 1,000 characters")],
)
def test_text_that_cannot_be_aligned_is_refused(pairs, cause, tokenizers):
    with pytest.raises(UserError, match=cause):
        aligning.align(pairs, *tokenizers)


def aligned_pieces(pairs, new, old):
    alignment = aligning.align(pairs, new, old)
    return {(new.pieces[ours], old.pieces[theirs]) for ours, theirs in zip(alignment.new, alignment.old, strict=True)}


def test_a_script_that_the_old_tokenizer_takes_as_unknown_words_is_not_thought_swapped(tmp_path):
    thai = {letter: 0xE01 + index for index, letter in enumerate(range(ord("a"), ord("z") + 1))}
    pairs = [("".join(text.lower().split())[:60].translate(thai), text[:60]) for _, text in PAIRS]
    old = load_tokenizer(foreign.write_tokenizer("wordpiece", tmp_path))
    new = extend_tokenizer(old, [source for source, _ in pairs], len(old) + 70)
    assert aligned_pieces(pairs, new, old)
    with pytest.raises(UserError, match="swap them"):
        aligning.align([pair[::-1] for pair in pairs], new, old)


def test_the_words_of_a_list_are_taken_as_they_stand_inside_a_sentence(tmp_path):
    old = load_tokenizer(foreign.write_tokenizer("bart", tmp_path))
    new = extend_tokenizer(old, [source for source, _ in PAIRS], len(old) + 120)
    assert aligned_pieces([(toy.translated("watches"), "watches")], new, old) == {("Ġjngpurf", "Ġwatches")}
    assert {theirs for _, theirs in aligned_pieces([("ny", "The miller.")], new, old)} == {"The", "Ġmiller", "."}
    assert aligned_pieces([("长城", "watches")], train_tokenizer(["我去长城", "你看长城"] * 9), old) == {
        ("长城", "Ġwatches")
    }


def test_a_tokenizer_that_puts_a_space_before_any_text_gets_no_second_one(tokenizers):
    backend = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁a": 2}, [("▁", "a")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    assert aligned_pieces([("a", "watches")], JsonTokenizer(backend.to_str().encode()), tokenizers[1]) == {
        ("▁a", "▁watches")
    }


def test_markers_that_both_tokenizers_have_are_not_aligned(tmp_path):
    foreign.write_decoder_tokenizer("smollm2", tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    pairs = [("<|im_end|> paints", "watches<|mask|>")]
    assert not {*chain(*aligned_pieces(pairs, tokenizer, tokenizer))} & {*tokenizer.markers}


def test_a_language_code_in_the_text_is_not_aligned(tmp_path):
    foreign.write_family("mbart-50", tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    tokenizer = tokenizer.laid_out(TextLayout(language_tokens=(("de_DE", tokenizer.pieces.index("de_DE")),)))
    assert "de_DE" not in chain(*aligned_pieces([("de_DE paints", "paints")], tokenizer, tokenizer))
