"""Spells each entry of one vocabulary with the entries of another, whatever the kinds of the two tokenizers."""

import regex

from unimass.data_tools.tokenization.base import UNSPACED_SCRIPTS, Tokenizer
from unimass.data_tools.tokenization.huggingface import BYTE_PIECE

# A tokenizer encodes only whole texts, so the rest of a word is encoded behind the first of these that stays apart.
LEADS = "7qxzjk"
_SELDOM_AFTER_SPACE = regex.compile(rf"[{UNSPACED_SCRIPTS}]|(?![\p{{Ps}}\p{{Pi}}])\p{{P}}")


def respelled(new: Tokenizer, old: Tokenizer) -> list[list[int]]:
    """For each id of `new`, the ids of `old` that stand for the same text, or else its unknown token alone.

    Entries are compared by their bytes and by whether they start a word, and special tokens by their roles.
    """
    speller, roles = _Speller(old), list(zip(new.special, old.special, strict=True))
    spellings, markers = new.spellings(), set(new.markers)
    tries_capitals = _ignores_case(new) and not _ignores_case(old)
    whole = {spelling for piece, spelling in zip(new.pieces, spellings, strict=True) if not BYTE_PIECE.fullmatch(piece)}

    def spell(token: int) -> list[int]:
        piece, spelling = new.pieces[token], spellings[token]
        if token in new.special:
            return sorted({theirs for ours, theirs in roles if ours == token})
        same = speller.by_piece.get(piece)
        if same is not None and (piece in markers or speller.spellings[same] == spelling):
            return [same]
        if BYTE_PIECE.fullmatch(piece) and spelling in whole:
            return []  # no text is encoded to it, and as a twin of that entry it would take half of its probability
        if not new.records_spaces and _SELDOM_AFTER_SPACE.match(spelling[1:].decode(errors="ignore")):
            spelling = spelling.removeprefix(b" ")
        forms = [spelling]
        if tries_capitals and spelling.startswith(b" "):
            forms += [form(spelling.decode(errors="ignore")).encode() for form in (str.title, str.upper)]
        if not old.records_spaces and spelling.decode(errors="ignore")[:1].isupper():
            forms.append(b" " + spelling)  # it starts a word after a line break or a quotation mark
        tokens = min(filter(None, map(speller.spell, forms)), key=len, default=[])
        # Every word of a new script would otherwise be a twin of the bare space, and as probable as that.
        return tokens if spelling.isspace() or any(speller.spellings[one].strip() for one in tokens) else []

    return [spell(token) or [old.special.unknown] for token in range(len(new))]


def count_shared(new: Tokenizer, old: Tokenizer, spelled: list[list[int]]) -> int:
    """How many entries of `new` are special, or are spelled by one entry of `old` that has all their text."""
    ours, theirs = ([spelling.removeprefix(b" ") for spelling in one.spellings()] for one in (new, old))
    return sum(
        token in new.special
        or (len(tokens) == 1 and tokens != [old.special.unknown] and ours[token] == theirs[tokens[0]])
        for token, tokens in enumerate(spelled)
    )


def _ignores_case(tokenizer: Tokenizer) -> bool:
    upper, lower = tokenizer.encode(["THE", "the"])
    return upper == lower


class _Speller:
    """Finds the ordinary ids with which a tokenizer spells some bytes, of which a space in front starts a word."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.spellings = tokenizer, tokenizer.spellings()
        self.by_piece = {tokenizer.pieces[token]: token for token in tokenizer.ordinary_ids}
        # A character's own entry has been trained, and that of its byte has not.
        bytes_first = sorted(self.by_piece, key=lambda piece: not BYTE_PIECE.fullmatch(piece))
        self._by_spelling = {self.spellings[token]: token for token in map(self.by_piece.__getitem__, bytes_first)}
        leads = zip(LEADS, tokenizer.encode(list(LEADS)), strict=True)
        self._leads = {lead: tokens for lead, tokens in leads if tokenizer.special.unknown not in tokens}

    def spell(self, spelling: bytes) -> list[int]:
        """The ids, without any for the characters that the tokenizer drops or does not know."""
        # WordPiece's `##,` is in the vocabulary, but no text is encoded to it.
        if self._tokenizer.records_spaces and spelling in self._by_spelling:
            return [self._by_spelling[spelling]]
        try:
            text = spelling.decode()
        except UnicodeDecodeError:
            return self._longest_matches(spelling)
        for lead, before in self._leads.items():
            (tokens,) = self._tokenizer.encode([lead + text])
            if tokens[: len(before)] == before:
                return [token for token in tokens[len(before) :] if token != self._tokenizer.special.unknown]
        return self._longest_matches(spelling)

    def _longest_matches(self, spelling: bytes) -> list[int]:
        tokens = []
        while spelling:
            length = next((end for end in range(len(spelling), 0, -1) if spelling[:end] in self._by_spelling), 0)
            if length:
                tokens.append(self._by_spelling[spelling[:length]])
            spelling = spelling[length or 1 :]
        return tokens
