"""The peak speed against which MFU is counted."""

import pytest
import torch

from unimass.pretrain.metrics import throughput


@pytest.mark.parametrize(("in_bf16", "peak"), [(4.0, 4.0), (0.25, 1.0)])
def test_the_peak_of_a_cpu_is_in_the_runs_dtype_unless_it_only_emulates_that(in_bf16, peak, monkeypatch):
    speeds = {torch.float32: 1.0, torch.bfloat16: in_bf16}
    monkeypatch.setattr(throughput, "_tflops_of_squaring", lambda matrix: speeds[matrix.dtype])
    assert throughput.peak_tflops(torch.device("cpu"), torch.bfloat16) == peak
    assert throughput.peak_tflops(torch.device("cpu"), torch.float32) == 1.0
