"""Small models, Trainers and readers that many tests share."""

import csv
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpustats import get_log_level, set_log_level

ROOT = Path(__file__).parent.parent

# A process has one fork server, and whichever test starts it decides what all later ones must import for themselves.
multiprocessing.set_forkserver_preload(
    ["lightning.pytorch", "pytorch_lightning", "torch._dynamo", "pytest", "lightning_gpustats._core.callback"]
)


class Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append((record.levelno, record.getMessage()))

    def containing(self, text):
        return [message for _, message in self.records if text in message]

    @property
    def warnings(self):
        return [message for level, message in self.records if level >= logging.WARNING]


class Task(pl.LightningModule):
    """Trains any network on the mean square of its output, and logs the loss without reading the device."""

    def __init__(self, network=None, optimizer=torch.optim.SGD):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)) if network is None else network
        self.optimizer_class = optimizer

    def loss(self, batch):
        return self.network(batch[0] if isinstance(batch, list | tuple) else batch).float().square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.device.type == "cpu":  # Logging a CUDA tensor waits for the device.
            self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=0.01)


def loader(batches=10, batch_size=4, features=8, **options):
    data = torch.randn(batches * batch_size, features, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(data), batch_size=batch_size, **options)


class Repeat:
    """A loader that yields one batch `count` times, each after `seconds`. A batch on the device needs no copy."""

    def __init__(self, batch, count, seconds=0.0):
        self.batch, self.count, self.seconds = batch, count, seconds

    def __len__(self):
        return self.count

    def __iter__(self):
        for _ in range(self.count):
            if self.seconds:
                time.sleep(self.seconds)
            yield self.batch


def make_trainer(folder, callbacks, trainer_class=pl.Trainer, **options):
    """A quiet one-epoch CPU Trainer whose CSV logger and run files are directly in `folder`."""
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "default_root_dir": folder,
        "logger": CSVLogger(folder, name="", version=""),
        "max_epochs": 1,
        "log_every_n_steps": 5,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return trainer_class(callbacks=callbacks, **{**defaults, **options})


def is_observing():
    """Whether the FLOP counter's kernels, a profiler or a dispatch mode are on."""
    has_kernels = torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")
    return has_kernels or torch.autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0


def watched_modules(model):
    """The modules that have a hook, or anything of ours among their attributes."""

    def holds_ours(module):
        return any(type(value).__module__.startswith("lightning_gpustats") for value in vars(module).values())

    return [
        module for module in model.modules() if module._forward_hooks or module._forward_pre_hooks or holds_ours(module)
    ]


def read_csv(folder):
    """metrics.csv as {key: {step: value}}."""
    curves = {}
    with open(Path(folder) / "metrics.csv", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            step = int(row.pop("step"))
            for key, value in row.items():
                if value and key != "epoch":
                    assert step not in curves.setdefault(key, {}), f"{key} was logged twice at step {step}"
                    curves[key][step] = float(value)
    return curves


def read_tensorboard(folder):
    """Event files as {key: {step: value}}."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def read_run_file(folder, name="run.json"):
    text = (Path(folder) / "gpustats" / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def download(model):
    """The one thing that the tests download is distilgpt2, once. The hub's client is offline in this process."""
    from huggingface_hub import try_to_load_from_cache

    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "model.safetensors"]
    if not isinstance(try_to_load_from_cache(model, files[-1]), str):
        fetch = f"import huggingface_hub as hub\nfor name in {files}: hub.hf_hub_download({model!r}, name)"
        subprocess.run([sys.executable, "-c", fetch], env={**os.environ, "HF_HUB_OFFLINE": "0"}, check=True)


def in_new_process(function, *arguments, **environment):
    """Call a module-level function where CUDA has not started, with more environment variables and our log level.

    Returns its result and the package's messages. The process is forked from a server that has imported torch and
    Lightning, which saves ten seconds a call. Torch picks its allocator as it is imported, so a process that is given
    allocator settings starts from nothing instead.
    """
    read_on_import = {name: str(value) for name, value in environment.items() if name.endswith("ALLOC_CONF")}
    context = multiprocessing.get_context("spawn" if read_on_import else "forkserver")
    with mock.patch.dict(os.environ, read_on_import), ProcessPoolExecutor(1, mp_context=context) as pool:
        result, records = pool.submit(_call, function, arguments, environment, os.getcwd(), get_log_level()).result()
    messages = Messages()
    messages.records = records
    assert not messages.containing("failed and is off")
    return result, messages


def _call(function, arguments, environment, folder, level):
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.chdir(folder)
    set_log_level(level)
    messages = Messages()
    logging.getLogger("lightning_gpustats").addHandler(messages)
    return function(*arguments), messages.records


def run_ranks(function, *arguments):
    """Start two ranks as torchrun would, forked from a process that has not touched CUDA."""
    in_new_process(_fork_ranks, function, arguments, SIMGPU_COUNT=2)


def _fork_ranks(function, arguments):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_network_port()))
    torch.multiprocessing.start_processes(_as_rank, (function, arguments), nprocs=2, start_method="fork")


def _as_rank(rank, function, arguments):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2")
    function(*arguments)
