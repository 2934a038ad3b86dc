"""Advice fits the run: none for what is already on, and none that would make matters worse."""

import os

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._core.devices import uses_expandable_segments
from lightning_gpustats._format import schema
from tests.report.records import budget, rows, store
from tests.report.support import findings
from tests.support import Task, loader, make_trainer, read_run_file

IDLE = {"gpu0/utilization.gpu_pct": 20}
FULL = {"gpu0/torch.peak_allocated_mib": 70_000}
WAITING = {"batch_time/inter_step_ms": 100}
HOST_FULL = {"host/total_mib": 63_000, "host/limit_mib": 64_000, "host/available_mib": 1000}
CROWDED = {"gpu0/torch.reserved_mib": 78_000, "gpu0/memory.free_mib": 1000}
FP32 = {"flops": schema.Flops(share_by_dtype={"fp32": 1}), "precision": "32-true"}
FOUR_WORKERS = {"train_loaders": [schema.Loader(num_workers=4)], "cpu_cores": 16}


@pytest.mark.parametrize(
    ("rule", "words", "metrics", "description", "other_metrics", "other_description"),
    [
        ("host-bound", "torch.compile", IDLE, {}, {}, {"time_budget": budget(training=8, compilation=1)}),
        ("host-bound", "fused=True", IDLE, {}, {}, {"fused_optimizer": True}),
        ("host-bound", "larger batch_size", IDLE, {}, FULL, {}),
        ("fragmentation", "expandable_segments", CROWDED, {}, {}, {"expandable_segments": True}),
        ("slow-precision", 'precision="bf16-mixed"', {}, FP32, {}, {"precision": "bf16-mixed"}),
        ("input-bound", "Raise the DataLoader's num_workers", WAITING, FOUR_WORKERS, {}, {"cpu_cores": 4}),
        ("input-bound", "Raise the DataLoader's num_workers", WAITING, FOUR_WORKERS, {}, {"status": "killed"}),
        ("input-bound", "Raise the DataLoader's num_workers", WAITING, FOUR_WORKERS, HOST_FULL, {}),
        ("input-bound", "pin_memory", WAITING, FOUR_WORKERS, {}, {"train_loaders": [schema.Loader(pin_memory=True)]}),
    ],
)
def test_advice_is_given_only_where_it_applies(rule, words, metrics, description, other_metrics, other_description):
    applies = store("a", rows(metrics, count=8), **description)
    other = store("b", rows(metrics | other_metrics, count=8), **description | other_description)

    assert words in " ".join(findings(applies)[rule]["advice"])
    assert words not in " ".join(findings(other)[rule]["advice"])


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_records_what_it_already_uses(tmp_path, fused):
    model = Task(optimizer=lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=fused))
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(model, loader(2))

    description = read_run_file(tmp_path)
    assert description["fused_optimizer"] is fused
    assert 1 <= description["cpu_cores"] <= os.cpu_count()


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
@pytest.mark.parametrize("is_on", [False, True])
def test_expandable_segments_are_read_from_either_variable(monkeypatch, variable, is_on):
    monkeypatch.setattr(os, "environ", {variable: f"max_split_size_mb:64, expandable_segments: {is_on}"})

    assert uses_expandable_segments() is is_on


def test_a_single_row_of_padding_is_told_to_pad_less_as_well_as_to_group(tmp_path):
    row = {"throughput/padding": 0.6, "throughput/samples_per_s": 10, "throughput/tokens_per_s": 1280}
    store(tmp_path, rows(row, count=1))

    assert findings(tmp_path)["padding"]["advice"][0].startswith("Pad each batch only to its longest sample")
