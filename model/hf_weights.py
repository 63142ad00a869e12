"""Our tensors and settings under the names of the stock `transformers` classes."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from data_tools.tokenizer import SpecialTokens
from model.config import UNILM_SEGMENTS, ModelConfig

BART_POSITION_OFFSET = 2

# (architecture, norm) -> (model type, class)
STOCK_CLASSES = {
    ("unilm", "post"): ("bert", "BertForPreTraining"),
    ("unilm", "pre"): ("megatron-bert", "MegatronBertForPreTraining"),
    ("mass", "post"): ("bart", "BartForConditionalGeneration"),
    ("mass", "pre"): ("mbart", "MBartForConditionalGeneration"),
}

# Our module -> theirs, with # for a layer's number. Several names split a fused tensor.
_BERT_LAYER = "bert.encoder.layer.#"
_BERT = {
    "tokens": ["bert.embeddings.word_embeddings"],
    "encoder.embeddings.positions": ["bert.embeddings.position_embeddings"],
    "encoder.embeddings.types": ["bert.embeddings.token_type_embeddings"],
    "encoder.embeddings.norm": ["bert.embeddings.LayerNorm"],
    "encoder.layers.#.attention.query_key_value": [
        f"{_BERT_LAYER}.attention.self.{part}" for part in ("query", "key", "value")
    ],
    "encoder.layers.#.attention.output": [f"{_BERT_LAYER}.attention.output.dense"],
    "encoder.layers.#.attention_norm": [f"{_BERT_LAYER}.attention.output.LayerNorm"],
    "encoder.layers.#.feed_forward.input": [f"{_BERT_LAYER}.intermediate.dense"],
    "encoder.layers.#.feed_forward.output": [f"{_BERT_LAYER}.output.dense"],
    "encoder.layers.#.feed_forward_norm": [f"{_BERT_LAYER}.output.LayerNorm"],
    "transform": ["cls.predictions.transform.dense"],
    "transform_norm": ["cls.predictions.transform.LayerNorm"],
    "head": ["cls.predictions"],
    "pooler": ["bert.pooler.dense"],
    "next_sentence": ["cls.seq_relationship"],
}
_MEGATRON_BERT = _BERT | {
    "encoder.layers.#.attention_norm": [f"{_BERT_LAYER}.attention.ln"],
    "encoder.layers.#.feed_forward_norm": [f"{_BERT_LAYER}.ln"],
    "encoder.final_norm": ["bert.encoder.ln"],
}
_BART_STACK = {
    "embeddings.positions": ["embed_positions"],
    "embeddings.norm": ["layernorm_embedding"],
    "layers.#.attention.query_key_value": [f"layers.#.self_attn.{part}_proj" for part in "qkv"],
    "layers.#.attention.output": ["layers.#.self_attn.out_proj"],
    "layers.#.attention_norm": ["layers.#.self_attn_layer_norm"],
    "layers.#.cross_attention.query": ["layers.#.encoder_attn.q_proj"],
    "layers.#.cross_attention.key_value": [f"layers.#.encoder_attn.{part}_proj" for part in "kv"],
    "layers.#.cross_attention.output": ["layers.#.encoder_attn.out_proj"],
    "layers.#.cross_attention_norm": ["layers.#.encoder_attn_layer_norm"],
    "layers.#.feed_forward.input": ["layers.#.fc1"],
    "layers.#.feed_forward.output": ["layers.#.fc2"],
    "layers.#.feed_forward_norm": ["layers.#.final_layer_norm"],
    "final_norm": ["layer_norm"],
}
_BART = {"tokens": ["model.shared"]} | {
    f"{side}.{ours}": [f"model.{side}.{name}" for name in theirs]
    for side in ("encoder", "decoder")
    for ours, theirs in _BART_STACK.items()
}


def stock_weights(
    weights: Mapping[str, Tensor], config: ModelConfig, source_language: int = 0, target_language: int = 0
) -> dict[str, Tensor]:
    if config.architecture == "unilm":
        return _renamed(weights, _MEGATRON_BERT if config.norm == "pre" else _BERT)
    weights = dict(weights)
    for side, language in (("encoder", source_language), ("decoder", target_language)):
        # BART has no language embedding, but adding one language's vector to every position is exactly the same.
        name = f"{side}.embeddings.positions.weight"
        positions = weights[name] + weights.pop(f"{side}.embeddings.types.weight")[language]
        weights[name] = torch.cat([positions.new_zeros(BART_POSITION_OFFSET, config.hidden_size), positions])
    return {"final_logits_bias": weights.pop("head.bias")[None]} | _renamed(weights, _BART)


def _renamed(weights: Mapping[str, Tensor], table: Mapping[str, list[str]]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        module, _, kind = name.rpartition(".")
        layer = "".join(re.findall(r"\d+", module))
        theirs = table[re.sub(r"\d+", "#", module)]
        for their_module, part in zip(theirs, tensor.chunk(len(theirs)), strict=True):
            renamed[f"{their_module.replace('#', layer)}.{kind}"] = part
    return renamed


def stock_settings(config: ModelConfig, special: SpecialTokens) -> dict[str, Any]:
    """The arguments of `AutoConfig.for_model`."""
    model_type, class_name = STOCK_CLASSES[config.architecture, config.norm]
    common = {
        "model_type": model_type,
        "architectures": [class_name],
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_positions,
        "pad_token_id": special.pad,
        "tie_word_embeddings": True,
    }
    if config.architecture == "unilm":
        return common | {
            "hidden_size": config.hidden_size,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "intermediate_size": config.ffn_size,
            "type_vocab_size": UNILM_SEGMENTS,
            "layer_norm_eps": config.norm_eps,
            "hidden_dropout_prob": config.dropout,
            "attention_probs_dropout_prob": config.attention_dropout,
            "initializer_range": config.init_std,
        }
    return common | {
        "d_model": config.hidden_size,
        "encoder_layers": config.layers,
        "decoder_layers": config.decoder_layers,
        "encoder_attention_heads": config.heads,
        "decoder_attention_heads": config.heads,
        "encoder_ffn_dim": config.ffn_size,
        "decoder_ffn_dim": config.ffn_size,
        "dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "init_std": config.init_std,
        "bos_token_id": special.start,
        "eos_token_id": special.separator,
        "decoder_start_token_id": special.start,
        "forced_eos_token_id": None,  # defaults to 2, which is our [CLS]
    }
