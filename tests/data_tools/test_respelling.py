"""Which old entries spell each entry of a new vocabulary."""

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tests import foreign
from unimass.data_tools.tokenization.base import BART_SPECIAL_PIECES, SPECIAL_PIECES
from unimass.data_tools.tokenization.huggingface import JsonTokenizer
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.data_tools.tokenization.respelling import respelled


def made_of(kind, entries):
    """A tokenizer with these entries. That of bytes has no merges, and spells its special tokens as BART's does."""
    pieces = [*BART_SPECIAL_PIECES[::-1], *entries.split()] if kind == "bytes" else [*SPECIAL_PIECES, *entries.split()]
    ids = {piece: token for token, piece in enumerate(pieces)}
    if kind == "bytes":
        backend = tokenizers.Tokenizer(models.BPE(ids, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif kind == "spaces":
        backend = tokenizers.Tokenizer(models.Unigram([(piece, -1) for piece in pieces], 1, byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        backend = tokenizers.Tokenizer(models.WordPiece(ids))
        backend.normalizer = normalizers.BertNormalizer(lowercase=kind == "uncased")
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return JsonTokenizer(backend.to_str().encode())


CASES = {
    "the start of a word, and its inside": (
        ("cased", "x walk ing ##ing ##s"),
        "spaces",
        {"▁walk": "walk", "ing": "##ing", "▁ing": "ing", "▁walkings": "walk ##ing ##s", "ings": "##ing ##s"},
    ),
    "a capital after no space": (("cased", "x We ##W ##e W"), "spaces", {"We": "We", "W": "##W"}),
    "marks, which WordPiece sets apart": (
        ("cased", "x , ##, ' s ##s 北 ##北"),
        "spaces",
        {",": ",", "▁,": ",", "'s": "' s", "北": "北", "▁": "[UNK]", "京": "[UNK]", "北京": "北", "<0x2C>": "[UNK]"},
    ),
    "WordPiece's marks, as they are usually written": (
        ("bytes", "x , Ġ, ( Ġ( Ġwalk walk ing"),
        "cased",
        {",": ",", "(": "Ġ(", "walk": "Ġwalk", "##ing": "ing"},
    ),
    "bytes and parts of characters": (
        ("spaces", "▁x <0xC3> <0xBC> <0x61> a ü ▁für"),
        "bytes",
        {"Ã¼": "ü", "Ã": "<0xC3>", "a": "a", "aÃ": "a <0xC3>", "ĠfÃ¼r": "▁für"},
    ),
    "a word of which only the space is known": (
        ("spaces", "▁x ▁ a"),
        "spaces",
        {"▁мост": "[UNK]", "▁aж": "▁ a", "▁▁": "▁ ▁"},
    ),
    "an old vocabulary without case": (("uncased", "x the fur"), "bytes", {"ĠThe": "the", "ĠFÃ¼r": "fur"}),
    "a new one without case": (
        ("cased", "x the The Paris par ##is NASA"),
        "uncased",
        {"the": "the", "paris": "Paris", "nasa": "NASA", "##is": "##is"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_entries_are_matched_by_their_text_and_special_tokens_by_their_roles(case):
    old, new_kind, expected = CASES[case]
    old, new = made_of(*old), made_of(new_kind, " ".join(expected))
    spelled = respelled(new, old)
    found = {piece: " ".join(old.pieces[token] for token in spelled[new.pieces.index(piece)]) for piece in expected}
    assert found == expected
    assert [spelled[token] for token in new.special] == [[token] for token in old.special]


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece", "gpt2", "unigram"])
def test_a_tokenizer_is_spelled_by_itself_and_keeps_its_text_in_ours(kind, tokenizer, tmp_path):
    other = load_tokenizer(foreign.write_tokenizer(kind, tmp_path))
    assert respelled(other, other) == [[token] for token in range(len(other))]
    spelled, text = respelled(other, tokenizer), "The miller paints seven baskets."
    assert tokenizer.decode([old for token in other.encode([text])[0] for old in spelled[token]]) == text
