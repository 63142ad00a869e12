"""`unimass transplant`: a trained model with another tokenizer, whose entries start from the rows of the old one."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import check_utf8_path, new_folder
from unimass.data_tools.reading.readers import report_notes
from unimass.data_tools.tokenization.aligning import Alignment, align
from unimass.data_tools.tokenization.base import Tokenizer
from unimass.data_tools.tokenization.layout import START, TextLayout
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.data_tools.tokenization.respelling import count_shared, respelled
from unimass.model.huggingface.llama import taking_any_tokenizer
from unimass.model.tensors import Role, tensor_specs
from unimass.pretrain.requests.trained import TransplantRequest
from unimass.pretrain.runs.checkpoint import write_weights_only
from unimass.pretrain.trained.origin import lasting_name
from unimass.pretrain.trained.pretrained import Pretrained
from unimass.pretrain.trained.transfer import transferred

log = logging.getLogger(__name__)

SPELLING_COUNT = 0.3  # an entry's spelling weighs as much as this many of its translations


def transplant(request: TransplantRequest) -> Path:
    """Writes the model with the request's tokenizer as a checkpoint of weights alone, and returns its folder."""
    check_utf8_path(arg.out, request.out)
    notes: Counter[str] = Counter()
    pairs = request.parallel_text(notes)
    with new_folder(request.out) as folder:
        tokenizer = load_tokenizer(request.tokenizer)
        source = Pretrained.open(request.model, request.step)
        changes = {"vocab_size": len(tokenizer), "text_layout": _layout_with_ids_of(tokenizer, source)}
        manifest = source.manifest_for(taking_any_tokenizer(source.config).model_copy(update=changes))
        manifest.transplanted_from = lasting_name(request.model)
        spelled = respelled(tokenizer, source.tokenizer)
        alignment = None if pairs is None else align(pairs, tokenizer, source.tokenizer)
        translations = alignment and _Translations(alignment, tokenizer, source.tokenizer)
        write_weights_only(folder, manifest, tokenizer, _weights(source, spelled, translations))
    report_notes(notes)
    unknown = spelled.count([source.tokenizer.special.unknown]) - 1  # all but the unknown token itself
    shared = count_shared(tokenizer, source.tokenizer, spelled)
    log.info(
        f"wrote %s. Of its {len(spelled):,} entries, {shared:,} (%.0f%%) are shared with %s, "
        f"{len(spelled) - shared - unknown:,} start as the mean of their pieces, and {unknown:,} as the unknown token",
        request.out,
        100 * shared / len(spelled),
        request.model,
    )
    if translations:
        log.info("%s entries are in the parallel text, and were moved to their translations", f"{translations.count:,}")
    return request.out


class _Translations:
    """Moves the row of each new entry from its spelling to the mean of the old entries that it is aligned with."""

    def __init__(self, alignment: Alignment, new: Tokenizer, old: Tokenizer) -> None:
        # An extension is for keeping the model's own language too. One made elsewhere may give some entries other ids.
        had = {old.pieces[token] for token in old.ordinary_ids}
        kept = [token for token, piece in enumerate(new.pieces) if piece in had] if had <= {*new.pieces} else []
        new_ids, old_ids, counts = (column[~np.isin(alignment.new, kept)] for column in alignment)
        if not len(counts):
            raise UserError(f"{arg.source} holds no entry that the new tokenizer adds; is it in the new language?")
        seen = np.bincount(new_ids, counts, len(new))
        weights = counts / (seen + SPELLING_COUNT)[new_ids]
        # `the` becomes der, die and das, of which each is less likely than it was.
        log_ratios = np.log(seen[new_ids] / np.bincount(alignment.old, alignment.counts)[old_ids])
        self.count = np.count_nonzero(seen)
        self._tokens, self._weights = torch.from_numpy(old_ids), torch.from_numpy(weights).float()
        self._starts = torch.from_numpy(np.searchsorted(new_ids, np.arange(len(new))))
        self._of_spelling = torch.from_numpy(SPELLING_COUNT / (seen + SPELLING_COUNT)).float()[:, None]
        self._bias_shift = torch.from_numpy(np.bincount(new_ids, weights * log_ratios, len(new))).float()[:, None]

    def moved(self, spelled_rows: Tensor, old_rows: Tensor, role: Role) -> Tensor:
        rows = F.embedding_bag(self._tokens, old_rows, self._starts, mode="sum", per_sample_weights=self._weights)
        rows.addcmul_(spelled_rows, self._of_spelling)
        return rows + self._bias_shift if role == Role.TOKEN_BIAS else rows


def _weights(
    source: Pretrained, spelled: list[list[int]], translations: _Translations | None
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with its name. The row of a new entry is the mean of those of the old ids that spell it."""
    tokens = torch.tensor(list(chain.from_iterable(spelled)))
    starts = torch.tensor([0, *accumulate(map(len, spelled[:-1]))])
    had = tensor_specs(source.config)
    for name, spec in tensor_specs(taking_any_tokenizer(source.config)).items():
        tensor = transferred(source, spec, source.config, seed=0) if name in had else torch.zeros(spec.shape)
        if spec.has_row_per_token:
            old_rows = tensor.reshape(len(tensor), -1)
            rows = F.embedding_bag(tokens, old_rows, starts, mode="mean")
            if translations:
                rows = translations.moved(rows, old_rows, spec.role)
            tensor = rows.view(-1, *spec.shape[1:])
        yield name, tensor.contiguous()


def _layout_with_ids_of(tokenizer: Tokenizer, source: Pretrained) -> TextLayout:
    """The model's text layout, in which each token has the id that `tokenizer` gives it."""
    old, layout = source.tokenizer, source.tokenizer.layout
    by_role = dict(zip(old.special, tokenizer.special, strict=True))

    def new_id(token: int) -> int:
        if token in by_role:
            return by_role[token]
        if old.pieces[token] not in tokenizer.pieces:
            found = f"{source.name} starts texts with {old.pieces[token]}, which that {arg.tokenizer} lacks"
            raise UserError(f"{found}; make one with `unimass tokenizer --extend`, which keeps the model's entries")
        return tokenizer.pieces.index(old.pieces[token])

    changes = {
        "decoder_start": tuple(token if token == START else new_id(token) for token in layout.decoder_start),
        "language_tokens": tuple((code, new_id(token)) for code, token in layout.language_tokens),
    }
    return layout.model_copy(update=changes)
