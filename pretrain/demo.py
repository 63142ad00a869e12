"""`unimass demo`: the whole job on Python's own documentation, by the commands that a user would type."""

import json
import logging
import re
import shlex
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from data_tools.errors import UserError

log = logging.getLogger(__name__)

STEPS = {"unilm": 1000, "mass": 700}
VOCAB_SIZE = 1500
SENTENCE = ("If the key is not found, an exception is", "raised", "by the interpreter.")
# -P keeps the working folder off the path, where a user's model.py would shadow ours.
UNIMASS = [sys.executable, "-P", "-m", "pretrain"]


def demo(out: Path) -> int:
    out = Path(".", out).absolute()
    corpus, tokenizer, data = out / "python-docs.jsonl", out / "tokenizer", out / "data"
    if out.exists() and any(out.iterdir()) and not corpus.exists():
        raise UserError(f"{out} holds other files; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    if not corpus.exists():
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs()), encoding="utf-8")

    commands: list[list[object]] = (
        [] if tokenizer.exists() else [["tokenizer", corpus, "--out", tokenizer, "--vocab-size", VOCAB_SIZE]]
    )
    commands.append(
        ["prepare", corpus, "--tokenizer", tokenizer, "--out", data, "--lang", "en", "--validation-share", 0.05]
    )
    for name, steps in STEPS.items():
        commands.append(["train", f"{name}-tiny", "--data", data, "--out", out / name, "--steps", steps])
        if not (out / f"{name}-hf").exists():
            commands.append(["export", out / name, "--out", out / f"{name}-hf"])
    for command in commands:
        arguments = list(map(str, command))
        log.info("\n$ unimass %s", shlex.join(arguments))
        if code := subprocess.run([*UNIMASS, *arguments], check=False).returncode:
            return code
        if command[0] == "train" and (Path(arguments[5]) / "state").read_text().strip() != "complete":
            return 1
    _show_fillings(out)
    return 0


def paragraphs() -> list[str]:
    """The prose of the language reference, without its code, tables and repeats."""
    blocks = (" ".join(block.split()) for text in topics.values() for block in re.split(r"\n\s*\n", text))
    return list(
        dict.fromkeys(block for block in blocks if len(block) > 60 and not re.search(r"::=|>>>|[-=*]{4}", block))
    )


def _show_fillings(out: Path) -> None:
    from pretrain.fill import fill
    from pretrain.run_folder import open_for_inference

    before, hidden, after = SENTENCE
    log.info("\n%-6s %s [MASK] %s", "input", before, after)
    for name in STEPS:
        log.info("%-6s %s [%s] %s", name, before, fill(open_for_inference(out / name), before, hidden, after), after)
