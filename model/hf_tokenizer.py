"""Our SentencePiece model as a `tokenizers` tokenizer that gives the same ids."""

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend

from data_tools.tokenizer import SPECIAL_PIECES, Tokenizer
from model.config import ModelConfig

SPACE = "▁"


def stock_tokenizer(tokenizer: Tokenizer, config: ModelConfig) -> TokenizersBackend:
    _, unknown, start, separator, mask = SPECIAL_PIECES
    vocabulary = {piece: token for token, piece in enumerate(tokenizer.pieces)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, _merges(tokenizer), unk_token=unknown, byte_fallback=True, fuse_unk=True)
    )
    # SentencePiece puts a space before every text; Metaspace only before one that starts with none.
    backend.normalizer = normalizers.Replace(Regex(rf"\A[ {SPACE}]"), 2 * SPACE)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{start} $A {separator}",
        pair=f"{start} $A {separator} $B:1 {separator}:1",
        special_tokens=[(start, tokenizer.special.start), (separator, tokenizer.special.separator)],
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    # Normalised, so that the rule above sees the whole text. A word's token holds its space, so [MASK] takes it too.
    special = [AddedToken(piece, special=True, normalized=True, lstrip=piece == mask) for piece in SPECIAL_PIECES]
    backend.add_special_tokens(special)
    segment_ids = ["token_type_ids"] if config.architecture == "unilm" else []
    return TokenizersBackend(
        tokenizer_object=backend,
        **dict(zip(("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"), special, strict=True)),
        bos_token=special[2],
        eos_token=special[3],
        model_max_length=config.max_positions,
        model_input_names=["input_ids", *segment_ids, "attention_mask"],
    )


def _merges(tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """SentencePiece stores no merges: it joins whichever neighbours make the piece with the best score."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.model)
    ranked = sorted((piece for piece in proto.pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
    known = {piece.piece for piece in ranked}
    halves = ((piece.piece[:cut], piece.piece[cut:]) for piece in ranked for cut in range(1, len(piece.piece)))
    return [(left, right) for left, right in halves if left in known and right in known]
