"""A small made-up corpus, and a model small enough to train on it in a second."""

import codecs
import json
import random
from pathlib import Path

import yaml

from unimass.data_tools.preparing.holding_out import ByPlace
from unimass.data_tools.preparing.prepare import Preparation
from unimass.data_tools.reading.readers import Reader

VOCAB_SIZE = 397  # prime, so it divides by no tensor-parallel size
SUBJECTS = ["The miller", "A heron", "Our neighbour", "The night train", "Every clock", "Her brother", "That storm"]
VERBS = ["watches", "follows", "repairs", "forgets", "paints", "carries", "questions"]
OBJECTS = ["the old bridge", "seven baskets", "a quiet harbour", "the last village", "frozen maps", "its shadow"]
FINE_TUNING = {"unilm": "--objective.name pseudo_masked", "mass": "--objective.name supervised --validation.rows 999"}


def documents(count, seed=0):
    rng = random.Random(seed)

    def sentence():
        return f"{rng.choice(SUBJECTS)} {rng.choice(VERBS)} {rng.choice(OBJECTS)}{rng.choice('..?!')}"

    return [" ".join(sentence() for _ in range(rng.choice([1, 1, 2, 3, 9]))) for _ in range(count)]


def translated(text):
    """The text in a language that shares no word with it, and has its words in the opposite order."""
    return " ".join(codecs.encode(text, "rot13").split()[::-1])


def _evenly_split(options):
    """The options of a corpus with an exact number of held-out texts, at known places, whatever they say."""
    share = options.get("validation_share", 0.1)
    return {"validation_share": share, "holding_out": ByPlace(share)} | options


def prepare(texts, tokenizer, out, **options):
    source = out.with_suffix(".txt")
    source.write_text("\n".join(texts), encoding="utf-8")
    Preparation([source], tokenizer, out, Reader(), **_evenly_split(options)).run()
    return out


def prepare_pairs(pairs, tokenizer, out, **options):
    source = out.with_suffix(".jsonl")
    source.write_text("".join(json.dumps({"from": one, "to": other}) + "\n" for one, other in pairs))
    Preparation([source], tokenizer, out, Reader(pair_keys=("from", "to")), **_evenly_split(options)).run()
    return out


def write_recipe(folder: Path, architecture):
    """Seven rows divide by no number of ranks, and the clipping is tight enough to act at every step."""
    recipe = {
        "extends": f"{architecture}-tiny",
        "model": {"hidden_size": 24, "ffn_size": 44, "max_positions": 32, "init_std": 0.05, "unigram_bias": False},
        "data": {"sequence_length": 32, "batch_rows": 7},
        "optimizer": {"lr": 1e-3, "clip": 0.5, "weight_decay": 0.1},
        "train": {"steps": 6, "peak_tflops": 1},
        "parallel": {"micro_batch_rows": 2},
        "validation": {"rows": 5},
    }
    path = folder / f"{architecture}.yaml"
    path.write_text(yaml.safe_dump(recipe))
    return path
