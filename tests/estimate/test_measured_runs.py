"""Memory advice in measured runs, on a simulated card: it must be safe to follow, and say what it rests on."""

import contextlib
import random
import re

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.architectures import from_torchvision
from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, monitor
from lightning_gpustats._format.blocks import group_repeats, with_children_included
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.render.text import closing_lines
from tests.estimate.support import DEPTH, ROW, WIDTH, Block, Stack
from tests.report.support import command, findings, report
from tests.support import Repeat, Task, in_new_process, make_trainer, read_run_file

UNITS = {"KiB": 2**-10, "MiB": 1, "GiB": 2**10}


def sizes_in(text):
    """In MiB."""
    return [float(size.replace(",", "")) * UNITS[unit] for size, unit in re.findall(r"([\d,.]+) ([KMG]iB)", text)]


def fit(folder, module, data, **options):
    """Returns whether it ran out of memory."""
    callbacks = [GPUStatsMonitor(sample_interval_s=0.02), MemoryTracerCallback()]
    try:
        make_trainer(folder, callbacks, **{"accelerator": "cuda", "log_every_n_steps": 2, **options}).fit(module, data)
    except torch.OutOfMemoryError:
        return True
    return False


def pad_to_longest(lengths):
    return torch.ones(len(lengths), max(lengths), dtype=torch.long)


def fit_padded(folder, batch_size):
    chance = random.Random(0)
    lengths = [min(2048, int(chance.lognormvariate(0, 0.7) * 150) + 4) for _ in range(20_000)]
    module = Task(nn.Sequential(nn.Embedding(1000, 512), nn.Linear(512, 8000), nn.LogSoftmax(-1)))
    loader = DataLoader(lengths, batch_size=batch_size, collate_fn=pad_to_longest)
    return fit(folder, module, loader, max_steps=50, precision="bf16-mixed")


@pytest.mark.simulator
def test_the_advice_holds_for_batches_padded_to_their_longest_sample(tmp_path):
    in_new_process(fit_padded, tmp_path / "small", 4, SIMGPU_MEMORY_MIB=16000)
    finding = findings(tmp_path / "small")["memory-headroom"]
    size = finding["evidence"]["estimated_batch_size"]

    assert 16 <= size < 64
    assert in_new_process(fit_padded, tmp_path / "large", size, SIMGPU_MEMORY_MIB=16000)[0] is False
    assert "Shapes vary" in finding["explanation"]
    _, _, peak, fixed, per_sample, largest = sizes_in(finding["explanation"])
    assert per_sample == pytest.approx(2 * largest, rel=0.01)
    assert fixed + size * per_sample == pytest.approx(peak, rel=0.01)


class Hoarder(Task):
    def on_train_batch_end(self, *_):
        self.kept = [*getattr(self, "kept", ()), torch.empty(20 * MIB, dtype=torch.uint8, device="cuda")]


def fit_small_models(folder):
    for name, module, samples in (("plenty", Task(), 1000), ("few", Task(), 40), ("growing", Hoarder(), 40)):
        fit(
            folder / name, module, DataLoader(torch.ones(samples, 8), batch_size=4), max_steps=4, precision="bf16-mixed"
        )
    busy = Task(nn.Linear(8192, 8192, device="cuda"))  # Its two matmuls take 22 ms.
    fit(folder / "busy", busy, Repeat(torch.empty(32768, 8192, device="cuda"), 30), precision="bf16-mixed")


@pytest.mark.simulator
def test_the_advice_is_capped_and_is_withheld_where_it_would_not_help(tmp_path):
    in_new_process(fit_small_models, tmp_path)
    plenty, few = (findings(tmp_path / name)["memory-headroom"] for name in ("plenty", "few"))

    assert [finding["evidence"]["estimated_batch_size"] for finding in (plenty, few)] == [16 * 4, 40]
    assert "if samples keep their shapes" in plenty["advice"][0]
    assert "all the samples" in few["advice"][1]
    assert not {"memory-headroom", "memory-leak"} & findings(tmp_path / "growing").keys()  # Too short to call a leak.
    assert list(findings(tmp_path / "busy")) == ["memory-headroom"]
    assert "memory-headroom" in closing_lines(str(tmp_path / "plenty"))
    assert "memory-headroom" not in closing_lines(str(tmp_path / "busy"))


def test_only_siblings_of_one_class_are_repeats():
    classes = {"a.0": "Block", "a.1": "Block", "a.0.up": "Linear", "a.1.up": "Linear", "b.0": "Linear", "b.1": "GELU"}
    totals = with_children_included([("a.0.up", 4), ("a.1.up", 4), ("a.1", 1), ("b.0", 2), ("b.1", 3)])
    expected = [("a", 1, 9), ("a.*", 2, 9), ("a.*.up", 2, 8), ("b", 1, 5), ("b.1", 1, 3), ("b.0", 1, 2)]
    assert group_repeats(totals, classes) == expected


@pytest.mark.slow
def test_resnets_stages_hold_their_children(tmp_path):
    network = from_torchvision("resnet18")()
    fit(tmp_path, Task(network), Repeat(torch.ones(2, 3, 32, 32), 3), accelerator="cpu")
    blocks = {block["name"]: block for block in report(tmp_path)["blocks"]}

    weights = sum(parameter.nbytes for parameter in network.layer4.parameters()) / MIB
    assert weights < blocks["network.layer4"]["memory_mib"] < weights + 1
    assert blocks["network.layer4.*.conv2"]["count"] == 2
    assert re.search(r"by block +network.layer4.\* \(x2\) 32\.\d MiB", command("report", tmp_path).out)


def too_much():
    return torch.empty(2**40, device="cuda")


class GreedyData(LightningDataModule):
    def setup(self, stage):
        too_much()

    def train_dataloader(self):
        return Repeat(torch.ones(4, 8), 2)


def run_out_before_training(folder):
    for hook in ("setup", "configure_model", "configure_optimizers", "on_fit_start"):
        namespace = {"too_much": too_much}
        exec(f"def {hook}(*_, **__): too_much()", namespace)
        fit(folder / hook, type("Greedy", (Task,), {hook: namespace[hook]})(), Repeat(torch.ones(4, 8), 2))
    fit(folder / "datamodule", Task(), GreedyData())
    layers = [nn.Linear(2**14, 2**14, bias=False, device="meta").to_empty(device="cpu") for _ in range(6)]
    fit(folder / "move", Task(nn.Sequential(*layers)), Repeat(torch.ones(4, 8), 2))


@pytest.mark.simulator
def test_running_out_before_training_is_reported(tmp_path):
    _, messages = in_new_process(run_out_before_training, tmp_path, SIMGPU_MEMORY_MIB=4096)

    places = {hook: hook for hook in ("setup", "configure_model", "configure_optimizers", "on_fit_start")}
    for name, phase in {**places, "datamodule": "setup", "move": "moving the model"}.items():
        finding = report(tmp_path / name)["findings"][0]
        assert (finding["id"], finding["evidence"]["stage"], finding["evidence"]["phase"]) == (
            "out-of-memory",
            "setup",
            phase,
        )
    assert len(messages.containing("ran out of memory before training")) == 6
    assert "The model takes 6.00 GiB" in finding["explanation"]
    assert [sizes_in(line) for line in finding["advice"]] == [[3072], [3072]]
    assert read_run_file(tmp_path / "move", "oom-rank0.json")["kinds"]["parameters"] == 3072 * MIB


def run_out_in_a_step(folder):
    deep = Stack(optimizer=torch.optim.AdamW)
    deep.layers.extend(Block() for _ in range(DEPTH))
    fit(folder / "activations", deep, Repeat(torch.empty(65536, WIDTH), 3))
    del deep
    model = nn.Sequential(
        *(nn.Linear(2**14, 2**14, bias=False, device="meta").to_empty(device="cuda") for _ in range(2))
    )
    optimizer = torch.optim.Adam(model.parameters())
    with (
        contextlib.suppress(torch.OutOfMemoryError),
        monitor(model, optimizer, log_dir=folder / "state") as run,
        run.step(batch := torch.empty(8, 2**14, device="cuda")),
    ):
        model(batch).sum().backward()
        optimizer.step()


@pytest.mark.simulator
def test_advice_gives_each_saving_and_leaves_out_what_would_not_help(tmp_path):
    in_new_process(run_out_in_a_step, tmp_path, SIMGPU_MEMORY_MIB=8192)
    for_activations, for_state = (
        findings(tmp_path / name)["out-of-memory"]["advice"] for name in ("activations", "state")
    )

    assert [line.split()[:2] for line in for_activations] == [
        ["Lower", "the"],
        ["Use", "activation"],
        ["Use", 'Trainer(precision="bf16-mixed"),'],
    ]
    assert "on each layers.*," in for_activations[1]
    # Fourteen tensors of 512 MiB fit beside the model, and the fifteenth does not.
    assert sizes_in(for_activations[0]) == [pytest.approx(15 * 65536 * ROW / 2 / MIB, rel=0.01)]
    assert [line.split()[0] for line in for_state] == ["Shard", "Use"]
    assert "8-bit Adam" in for_state[1]
    assert all(len(sizes_in(line)) == 1 for line in for_activations + for_state)
