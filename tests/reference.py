"""UniLM, MASS and their training in plain torch, from the papers: one unpacked example at a time, in one process.

It shares no code with `model/`, and takes an example's mask from its segment ids, never from its key ranges.
"""

import math
from types import SimpleNamespace

import numpy as np
import torch

from tests import reference_muon


def may_see(segments, query, key):
    mine, theirs = segments[query], segments[key]
    if mine in (0, 1):
        return True
    if mine == 2:
        return key <= query
    if mine == 3:
        return key >= query
    return theirs == 4 or (mine == 5 and key <= query)


def unilm_mask(segments):
    slots = range(len(segments))
    return torch.tensor([[may_see(segments, query, key) for key in slots] for query in slots])


def cloze_steps(example):
    """A pseudo-masked example as the decoding steps that it stands for: the text so far, and then one [MASK]."""
    stack_input = example.encoder
    for slot in example.target_slots:
        kept = [*range(stack_input.positions[slot]), slot]
        step = SimpleNamespace(
            tokens=stack_input.tokens[kept], positions=np.arange(len(kept)), types=stack_input.types[kept]
        )
        yield example._replace(encoder=step, target_slots=[len(kept) - 1])


class Reference:
    def __init__(self, config, weights):
        self.config = config
        self.modern = config.block != "classic"
        self.llama = config.block in ("llama", "ultrabert")
        self.gemma = self.modern and config.architecture == "mass"
        self.weights = {name: tensor.clone().requires_grad_() for name, tensor in weights.items()}

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        if self.gemma or self.llama:
            return (
                x / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt() * self.weights[f"{name}.weight"]
            )
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + self.config.norm_eps).sqrt()
        return x * self.weights[f"{name}.weight"] + self.weights.get(f"{name}.bias", 0)

    def gelu(self, x):
        if self.gemma or self.llama:
            return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        return x * (1 + torch.erf(x / math.sqrt(2))) / 2

    def attention(self, name, x, context):
        heads = self.config.heads
        size, shared = self.config.head_dim or self.config.hidden_size // heads, self.config.kv_heads or heads
        if "cross" in name:
            parts = [self.linear(f"{name}.query", x), *self.linear(f"{name}.key_value", context).chunk(2, -1)]
        else:
            widths = [size * heads, size * shared, size * shared]
            parts = self.linear(f"{name}.query_key_value", x).split(widths, -1)
        query, key, value = (part.reshape(len(part), -1, size) for part in parts)
        key, value = (part[:, [head * shared // heads for head in range(heads)]] for part in (key, value))
        if f"{name}.query_norm.weight" in self.weights:
            query, key = self.norm(f"{name}.query_norm", query), self.norm(f"{name}.key_norm", key)
        if "cross" not in name:
            mask, positions = context
            if self.modern:
                query, key, mask = self.rotary_and_window(int(name.split(".")[2]), query, key, mask, positions)
        scores = torch.einsum("qnd,knd->nqk", query, key) / math.sqrt(query.shape[-1])
        if "cross" not in name:
            scores = scores.masked_fill(~mask, -math.inf)
        return self.linear(f"{name}.output", torch.einsum("nqk,knd->qnd", scores.softmax(-1), value).flatten(1))

    def rotary_and_window(self, layer, query, key, mask, positions):
        """Each pair of a head's values is a complex number, which its position turns."""
        config, half = self.config, query.shape[-1] // 2
        windowed = config.window and layer % config.full_attention_every
        angles = positions[:, None] * (config.window_rope_theta if windowed else config.rope_theta) ** (
            -torch.arange(half) / half
        )
        turned = [torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles[:, None]) for x in (query, key)]
        near = (positions[:, None] - positions).abs() <= (config.window if windowed else math.inf)
        return *(torch.cat([x.real, x.imag], -1) for x in turned), mask & near

    def feed_forward(self, name, x, _):
        if self.modern:
            activated, gate = self.linear(f"{name}.input", x).chunk(2, -1)
            return self.linear(
                f"{name}.output", (activated.sigmoid() * activated if self.llama else self.gelu(activated)) * gate
            )
        return self.linear(f"{name}.output", self.gelu(self.linear(f"{name}.input", x)))

    def stack(self, side, depth, stack_input, mask, source=None):
        pre_norm = self.config.norm == "pre"
        tokens, positions, types = map(
            torch.tensor, np.broadcast_arrays(stack_input.tokens, stack_input.positions, stack_input.types)
        )
        x = self.weights["tokens.weight"][tokens] * (math.sqrt(self.config.hidden_size) if self.gemma else 1)
        if not self.modern:
            x = x + self.weights[f"{side}.embeddings.positions.weight"][positions]
        if self.gemma or not self.modern:
            x = x + self.weights[f"{side}.embeddings.types.weight"][types]
        if f"{side}.embeddings.norm.weight" in self.weights:
            x = self.norm(f"{side}.embeddings.norm", x)
        blocks = [("attention", self.attention, (mask, positions)), ("feed_forward", self.feed_forward, None)]
        if source is not None:
            blocks.insert(1, ("cross_attention", self.attention, source))
        for layer in range(depth):
            for block, function, context in blocks:
                name = f"{side}.layers.{layer}.{block}"
                if self.gemma:
                    x = x + self.norm(f"{name}.output_norm", function(name, self.norm(f"{name}_norm", x), context))
                elif self.modern and not self.llama and (layer, block) == (0, "attention"):
                    x = x + function(name, x, context)
                elif pre_norm:
                    x = x + function(name, self.norm(f"{name}_norm", x), context)
                else:
                    x = self.norm(f"{name}_norm", x + function(name, x, context))
        return self.norm(f"{side}.final_norm", x) if pre_norm else x

    def logits(self, example):
        """At the targets, and for next-sentence prediction."""
        length, pair_logits = len(example.encoder.tokens), None
        if len(set(example.encoder.positions)) < length:
            return torch.cat([self.logits(step)[0] for step in cloze_steps(example)]), None
        if self.config.architecture == "unilm":
            hidden = self.stack("encoder", self.config.layers, example.encoder, unilm_mask(example.encoder.types))
            if not self.modern:
                pair_logits = self.linear("next_sentence", self.linear("pooler", hidden[0]).tanh())
            if self.config.block == "ultrabert":
                hidden = self.gelu(self.linear("transform_output", self.gelu(self.linear("transform", hidden))))
            elif not self.llama:
                hidden = self.norm("transform_norm", self.gelu(self.linear("transform", hidden)))
        else:
            source = self.stack("encoder", self.config.layers, example.encoder, torch.ones(length, length).bool())
            causal = torch.ones(len(example.labels), len(example.labels)).tril().bool()
            hidden = self.stack("decoder", self.config.decoder_layers, example.decoder, causal, source)
        logits = hidden[example.target_slots] @ self.weights.get("head.weight", self.weights["tokens.weight"]).T
        return logits + self.weights.get("head.bias", 0), pair_logits

    def loss(self, examples, smoothing=0.0):
        targets, pairs = [], []
        for example in examples:
            logits, pair_logits = self.logits(example)
            for row, label in zip(-logits.log_softmax(-1), example.labels, strict=True):
                targets.append((1 - smoothing) * row[label] + smoothing * row.mean())
            if example.next_sentence >= 0:
                pairs.append(-pair_logits.log_softmax(-1)[example.next_sentence])
        return sum(targets) / len(targets) + sum(pairs) / max(1, len(pairs))

    def train(self, batches, learning_rates, settings, smoothing=0.0):
        """AdamW or Muon with clipping, and no decay of vectors. Returns the losses and the gradient norms."""
        moments = dict.fromkeys(self.weights, (0, 0))
        (beta1, beta2), losses, norms = settings.betas, [], []
        for step, (examples, lr) in enumerate(zip(batches, learning_rates, strict=True), 1):
            loss = self.loss(examples, smoothing)
            gradients = torch.autograd.grad(loss, list(self.weights.values()), materialize_grads=True)
            norm = math.sqrt(sum(gradient.square().sum().item() for gradient in gradients))
            losses.append(loss.item())
            norms.append(norm)
            for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
                gradient = gradient * min(1, settings.clip / norm)
                mean, square = moments[name]
                if settings.name == "muon" and reference_muon.takes(name, weight):
                    update, mean = reference_muon.update(name, gradient, mean, settings.momentum, self.config)
                    moments[name] = mean, None
                    weight.data -= lr * (update + settings.weight_decay * weight.data)
                    continue
                moments[name] = beta1 * mean + (1 - beta1) * gradient, beta2 * square + (1 - beta2) * gradient**2
                mean, square = moments[name][0] / (1 - beta1**step), moments[name][1] / (1 - beta2**step)
                decay = settings.weight_decay if weight.dim() > 1 else 0
                weight.data -= lr * (mean / (square.sqrt() + settings.eps) + decay * weight.data)
        return losses, norms
