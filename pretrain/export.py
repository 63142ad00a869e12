"""`unimass export`: a checkpoint as a folder that stock `transformers` classes load."""

import logging
from pathlib import Path

from huggingface_hub import save_torch_state_dict
from transformers import AutoConfig

from data_tools.errors import UserError
from data_tools.files import new_folder, share_like_folder
from data_tools.tokenizer import Tokenizer
from model.hf_tokenizer import stock_tokenizer
from model.hf_weights import stock_settings, stock_weights
from pretrain.model_card import model_card
from pretrain.run_folder import open_for_inference

log = logging.getLogger(__name__)


def export(
    run: Path,
    out: Path,
    step: int | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
) -> None:
    checkpoint = open_for_inference(run, step)
    config = checkpoint.manifest.model
    direction = []
    if config.architecture == "mass":
        requests = {"--source-lang": source_language, "--target-lang": target_language}
        direction = [_choose(language, config.languages, flag) for flag, language in requests.items()]
    elif source_language or target_language:
        raise UserError("UniLM has no language embedding; leave out --source-lang and --target-lang")
    tokenizer = Tokenizer.load(checkpoint.folder)
    with new_folder(out) as folder:
        weights = stock_weights(checkpoint.weights(), config, *map(config.languages.index, direction))
        # Copies, since the parts of a fused tensor would be taken for tied weights.
        save_torch_state_dict(
            {name: tensor.clone() for name, tensor in weights.items()}, folder, metadata={"format": "pt"}
        )
        for path in folder.glob("*.safetensors"):
            share_like_folder(path)
        AutoConfig.for_model(**stock_settings(config, tokenizer.special)).save_pretrained(folder)
        stock_tokenizer(tokenizer, config).save_pretrained(folder)
        tokenizer.save(folder)
        (folder / "README.md").write_text(
            model_card(checkpoint.manifest, direction or config.languages), encoding="utf-8"
        )
    log.info("exported step %d to %s", checkpoint.step, out)


def _choose(language: str | None, known: tuple[str, ...], flag: str) -> str:
    if language is None and len(known) == 1:
        return known[0]
    if language is None or language not in known:
        raise UserError(f"an export holds one language direction; give {flag} as one of {', '.join(known)}")
    return language
