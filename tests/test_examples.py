"""The examples that train real models."""

import importlib
import os

import pytest
import torch

from tests.loops.kit import curves
from tests.support import ROOT, download, read_csv, read_run_file

pytestmark = pytest.mark.slow

SETTINGS = {"lora": {"steps": 4, "batch_size": 2}, "resnet": {"steps": 4, "batch_size": 4, "workers": 2}}


@pytest.fixture(params=SETTINGS)
def example(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # The examples set it, and this has it removed afterwards.
    module = importlib.import_module(f"examples.{request.param}")
    if request.param == "lora":
        download(module.MODEL)
    return module, SETTINGS[request.param]


def run_and_check(module, settings, capfd):
    trainer = module.main([f"--{name.replace('_', '-')}={value}" for name, value in settings.items()])
    assert trainer.log_dir in capfd.readouterr().out
    trace = read_run_file(trainer.log_dir, "memory-rank0.jsonl")[-1]
    weights = list(trainer.lightning_module.parameters())
    assert trace["kinds"]["parameters"] == pytest.approx(4 * sum(w.numel() for w in weights), rel=1e-3)
    assert trace["kinds"]["gradients"] == pytest.approx(
        4 * sum(w.numel() for w in weights if w.requires_grad), rel=1e-2
    )
    assert read_run_file(trainer.log_dir)["flops"]["uncounted_operators"] == []
    budget = read_run_file(trainer.log_dir)["time_budget"]
    assert budget["seconds"]["other"] < 0.05 * budget["total_s"]
    assert {"flops/per_batch", "batch_time/intra_step_ms"} <= read_csv(trainer.log_dir).keys()
    return trainer


def test_on_a_cpu_it_reports_and_trains_the_same_weights(example, capfd, messages, monkeypatch):
    module, settings = example
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    watched = run_and_check(module, settings, capfd).lightning_module.state_dict()
    plain = module.train([], "plain", **settings).lightning_module.state_dict()
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert all(weight.any() for name, weight in watched.items() if "lora_B" in name)  # They start as zeros.
    assert not messages.warnings


@pytest.mark.simulator
def test_on_the_simulator_it_reports(example, capfd, messages):
    folder = run_and_check(*example, capfd).log_dir
    assert set(curves(folder)["flops/peak_tflops"].values()) == {989.4}
    assert not messages.warnings
