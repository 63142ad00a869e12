"""Aligning parallel text: it finds a known dictionary, stays within its limits, and refuses what cannot work."""

import numpy as np
import pytest

from tests import toy
from unimass.data_tools.common.errors import UserError
from unimass.data_tools.tokenization import aligning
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
