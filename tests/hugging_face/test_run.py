"""`lightning-gpustats run` on a script that knows nothing of this package."""

import subprocess
import sys
from pathlib import Path

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.hugging_face.kit import (
    curve,
    llama_flops,
    stored,
)
from tests.support import read_tensorboard
from tests.test_unchanged_scripts import _installed  # noqa: F401

SCRIPT = """
import sys
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.1))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (80, 12))]
settings = TrainingArguments(
    sys.argv[1], max_steps=10, logging_steps=5, per_device_train_batch_size=4, use_cpu=True, report_to="tensorboard",
    disable_tqdm=True,
)
trainer = Trainer(model, settings, train_dataset=data, eval_dataset=data[:8])
trainer.train()
print("result", trainer.evaluate()["eval_loss"], torch.rand(1).item())
"""


def launch(*words):
    Path("train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_run_monitors_an_unchanged_script_and_changes_no_result(tmp_path):
    plain = launch("train.py", "plain")
    watched = launch("-m", "lightning_gpustats", "run", "--set", "peak_tflops=2", "train.py", "watched")

    assert watched.stdout.splitlines()[-1] == plain.stdout.splitlines()[-1]
    assert len(watched.stdout.splitlines()) == len(plain.stdout.splitlines())
    assert "Full report: lightning-gpustats report watched/_gpustats" in watched.stderr
    assert "Nothing was monitored" not in watched.stderr
    run = stored("watched")
    assert (run["launcher"], run["calls"]) == ("run", {"fit": "finished", "validate": "finished"})
    assert run["flops"]["peak_tflops"] == 2
    assert list(read_tensorboard(next(Path("watched/runs").iterdir()))["train/flops/mfu"]) == [5, 10]


@pytest.mark.slow
def test_run_works_under_torchrun(tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_network_port()}",
    ]
    done = launch(*torchrun, "-m", "lightning_gpustats", "run", "train.py", "watched")

    run = stored("watched")
    assert (run["status"], run["world_size"], run["strategy"]) == ("finished", 2, "DistributedDataParallel")
    assert curve("watched", "flops/per_batch")[9] == pytest.approx(llama_flops(), rel=0.01)
    assert min(curve("watched", "memory/parameters_mib").values()) > 0
    assert done.stderr.count("Full report") == 1
    assert "Nothing was monitored" not in done.stderr
