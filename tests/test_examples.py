"""The examples that train real models. This is the one file whose tests download something: distilgpt2, once."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from tests.loops.kit import curves
from tests.support import ROOT, read_csv, read_run_file

pytestmark = pytest.mark.slow

SETTINGS = {"lora": {"steps": 4, "batch_size": 2}, "resnet": {"steps": 4, "batch_size": 4, "workers": 2}}
FETCH = """
import huggingface_hub as hub
for name in "config.json tokenizer.json tokenizer_config.json vocab.json merges.txt model.safetensors".split():
    hub.hf_hub_download({0!r}, name)
"""


def is_downloaded(model):
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(model, "model.safetensors"), str)


@pytest.fixture(params=SETTINGS)
def example(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # The examples set it, and this has it removed afterwards.
    module = importlib.import_module(f"examples.{request.param}")
    if request.param == "lora" and not is_downloaded(module.MODEL):
        online = {**os.environ, "HF_HUB_OFFLINE": "0"}  # The hub's client is offline in this process.
        subprocess.run([sys.executable, "-c", FETCH.format(module.MODEL)], env=online, check=True)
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
