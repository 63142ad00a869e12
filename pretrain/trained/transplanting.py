"""`unimass transplant`: a trained model with another tokenizer, whose entries start from the rows of the old one."""

import logging
from collections.abc import Iterator
from itertools import accumulate, chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import check_utf8_path, new_folder
from unimass.data_tools.tokenization.base import Tokenizer
from unimass.data_tools.tokenization.layout import START, TextLayout
from unimass.data_tools.tokenization.loading import load_tokenizer
from unimass.data_tools.tokenization.respelling import count_shared, respelled
from unimass.model.huggingface.llama import taking_any_tokenizer
from unimass.model.tensors import tensor_specs
from unimass.pretrain.requests.trained import TransplantRequest
from unimass.pretrain.runs.checkpoint import write_weights_only
from unimass.pretrain.trained.origin import lasting_name
from unimass.pretrain.trained.pretrained import Pretrained
from unimass.pretrain.trained.transfer import transferred

log = logging.getLogger(__name__)


def transplant(request: TransplantRequest) -> Path:
    """Writes the model with the request's tokenizer as a checkpoint of weights alone, and returns its folder."""
    check_utf8_path(arg.out, request.out)
    with new_folder(request.out) as folder:
        tokenizer = load_tokenizer(request.tokenizer)
        source = Pretrained.open(request.model, request.step)
        changes = {"vocab_size": len(tokenizer), "text_layout": _layout_with_ids_of(tokenizer, source)}
        manifest = source.manifest_for(taking_any_tokenizer(source.config).model_copy(update=changes))
        manifest.transplanted_from = lasting_name(request.model)
        spelled = respelled(tokenizer, source.tokenizer)
        write_weights_only(folder, manifest, tokenizer, _weights(source, spelled))
    unknown = spelled.count([source.tokenizer.special.unknown]) - 1  # all but the unknown token itself
    shared = count_shared(tokenizer, source.tokenizer, spelled)
    log.info(
        f"wrote %s. Of its {len(spelled):,} entries, {shared:,} (%.0f%%) are shared with %s, "
        f"{len(spelled) - shared - unknown:,} start as the mean of their pieces, and {unknown:,} as the unknown token",
        request.out,
        100 * shared / len(spelled),
        request.model,
    )
    return request.out


def _weights(source: Pretrained, spelled: list[list[int]]) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with its name. The row of a new entry is the mean of those of the old ids that spell it."""
    tokens = torch.tensor(list(chain.from_iterable(spelled)))
    starts = torch.tensor([0, *accumulate(map(len, spelled[:-1]))])
    had = tensor_specs(source.config)
    for name, spec in tensor_specs(taking_any_tokenizer(source.config)).items():
        tensor = transferred(source, spec, source.config, seed=0) if name in had else torch.zeros(spec.shape)
        if spec.has_row_per_token:
            rows = F.embedding_bag(tokens, tensor.reshape(len(tensor), -1), starts, mode="mean")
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
