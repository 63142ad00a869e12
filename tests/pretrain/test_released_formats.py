"""What a release stored must open in every later one. Never regenerate these fixtures: add a folder for a new version.

Each run was stopped after step 2 of 4. `expected.json` holds the losses that the release then went on to log.
"""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from data_tools.corpus import Corpus
from pretrain.export import export
from tests.processes import unimass
from tests.runs import column

V1 = Path(__file__).parents[1] / "fixtures/v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


def test_prepared_data_opens_whole():
    corpus = Corpus.open(V1 / "data")
    for split, documents in corpus.splits.items():
        texts = [corpus.tokenizer.decode(documents[index].tolist()) for index in range(len(documents))]
        assert texts == EXPECTED[split]


@pytest.mark.parametrize("architecture", ["unilm", "mass"])
def test_a_checkpoint_exports_and_resumes_to_the_same_losses(tmp_path, architecture):
    run = shutil.copytree(V1 / architecture, tmp_path / "run")
    export(run, tmp_path / "hf")
    _, report = transformers.AutoModelForPreTraining.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    unimass("train", V1 / f"{architecture}.yaml", "--data", V1 / "data", "--out", run).ok()
    assert column(run, "loss") == pytest.approx(EXPECTED[architecture], abs=1e-5)
