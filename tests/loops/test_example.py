"""examples/plain_loop.py runs, and accounts for its time."""

import pytest
import torch

from examples import plain_loop
from tests.loops.kit import curves
from tests.support import read_run_file


@pytest.mark.slow
def test_it_trains_and_reports(tmp_path, monkeypatch, capsys, messages, device):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    plain_loop.main([f"--log-dir={tmp_path}", "--epochs=2", "--batches=20"])
    assert str(tmp_path) in capsys.readouterr().out
    later_layers = plain_loop.WIDTH * (plain_loop.WIDTH + plain_loop.CLASSES)
    flops = 2 * plain_loop.BATCH_SIZE * (2 * plain_loop.FEATURES * plain_loop.WIDTH + 3 * later_layers)
    assert curves(tmp_path)["flops/per_batch"] == pytest.approx({9: flops, 19: flops})
    described = read_run_file(tmp_path)
    assert (described["accelerator"], described["accumulate_grad_batches"]) == (device, 2)
    assert described["time_budget"]["seconds"]["other"] < 0.05 * described["time_budget"]["total_s"]
    assert not messages.warnings
