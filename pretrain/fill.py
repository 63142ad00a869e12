"""Hide some words of a sentence, and let a trained model fill them in."""

import numpy as np
import torch

from data_tools.objectives.base import Example, enclose
from data_tools.objectives.mass import span_example
from data_tools.objectives.unilm import BIDIRECTIONAL, task_stream
from data_tools.packing import RowShape, pack
from data_tools.tokenizer import Tokenizer
from model.build import load_whole_model
from pretrain.checkpoint import Checkpoint


@torch.no_grad()
def fill(checkpoint: Checkpoint, before: str, hidden: str, after: str) -> str:
    """What the model writes, from left to right, in place of the tokens of `hidden`."""
    config, tokenizer = checkpoint.manifest.model, Tokenizer.load(checkpoint.folder)
    model = load_whole_model(config, lambda name, shape: checkpoint.tensor(name))
    prefix, span, suffix = tokenizer.encode([before, hidden, after])
    masked = enclose(tokenizer, np.array(prefix + [tokenizer.special.mask] * len(span) + suffix))
    filled, start = masked.copy(), 1 + len(prefix)
    for slot in range(start, start + len(span)):
        if config.architecture == "unilm":
            example = Example(task_stream(BIDIRECTIONAL, filled, len(filled)), np.array([slot]), filled[[slot]])
        else:
            example = span_example(masked, filled[start - 1 : slot], start, filled[start : slot + 1], language=0)
        shape = RowShape(len(masked), slot + 1 - start if example.decoder else 0, len(example.labels))
        logits = model.logits(pack([[example]], shape, tokenizer.special.pad).map(torch.from_numpy))
        logits[:, list(tokenizer.special)] = float("-inf")
        filled[slot] = logits[-1].argmax()
    return tokenizer.decode(filled[start : start + len(span)].tolist())
