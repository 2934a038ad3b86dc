"""The report of files that Lightning's own monitors wrote."""

import statistics
import time

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.utilities import throughput
from lightning.pytorch.callbacks import DeviceStatsMonitor, ThroughputMonitor

from lightning_gpustats import MFUMonitor
from tests.report.support import findings, refusal, report, unchecked
from tests.report.workloads import Scripted, hold
from tests.support import Repeat, make_trainer, read_csv

BATCH = torch.ones(4, 8)


def fit(folder, callbacks, script=lambda *_: time.sleep(0.005), **options):
    model = Scripted(script)
    model.flops_per_batch = 2e9
    make_trainer(folder, callbacks, **options).fit(model, Repeat(BATCH, 40), Repeat(BATCH, 10))
    return folder / "metrics.csv"


def test_the_trainers_throughput_monitor(tmp_path):
    monitor = ThroughputMonitor(batch_size_fn=len, length_fn=torch.numel, window_size=5)
    result = report(fit(tmp_path, [monitor]))

    summary, logged = result["summary"], read_csv(tmp_path)
    rate = statistics.harmonic_mean(list(logged["train/device/batches_per_sec"].values())[1:])
    assert summary["batches_per_s"] == pytest.approx(rate, rel=0.3)  # Slow first windows are left out as warm-up.
    assert summary["samples_per_s"] == pytest.approx(4 * summary["batches_per_s"])
    assert summary["tflops"] == pytest.approx(2e-3 * summary["batches_per_s"])
    assert summary["tokens_per_s"] >= 32 * summary["batches_per_s"] * 0.999  # Lightning 2.2 multiplies by the samples.
    assert summary["steps"] == 40
    assert unchecked(tmp_path)["input-bound"] == "add GPUStatsMonitor()"


@pytest.mark.parametrize("devices", [1, 4])
def test_fabrics_throughput_monitor(tmp_path, devices):
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path, name="", version=""))
    monitor = throughput.ThroughputMonitor(fabric, window_size=3)
    monitor.world_size, monitor.available_flops = devices, 10e12
    for batch in range(1, 21):
        monitor.update(time=batch / 4, batches=batch, samples=8 * batch, flops=int(1e12))
        monitor.compute_and_log()
    fabric.logger.save()

    summary = report(tmp_path)["summary"]
    assert summary["steps"] == 20
    assert [summary[name] for name in ("batches_per_s", "samples_per_s", "tflops", "mfu")] == pytest.approx(
        [4, 32 * devices, 4, 0.4]
    )


@pytest.mark.parametrize("first_step", [0, 1])
@pytest.mark.parametrize("batches_a_step", [1, 4])
def test_a_long_fabric_run_has_its_steps_and_one_thing_to_do(tmp_path, first_step, batches_a_step):
    """Lightning's own example counts steps from 1."""
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path, name="", version=""))
    monitor = throughput.ThroughputMonitor(fabric, window_size=3)
    for steps in range(50, 11_251, 50):
        monitor.update(time=steps / 4, batches=steps * batches_a_step, samples=8 * steps * batches_a_step)
        monitor.compute_and_log(step=steps - 1 + first_step)
    fabric.logger.save()

    result = report(tmp_path)
    assert result["summary"]["steps"] == 11_250
    assert result["verdict"] == "Add GPUStatsMonitor() to learn what holds this run back."
    assert result["notes"] == ["These figures are as Lightning's own monitors logged them."]


def test_a_run_too_short_for_any_rate_is_told_why(tmp_path):
    assert "only after window_size batches" in refusal("report", fit(tmp_path, [ThroughputMonitor(batch_size_fn=len)]))


def test_device_stats_on_a_cpu(tmp_path):
    summary = report(fit(tmp_path, [DeviceStatsMonitor()], limit_val_batches=0))["summary"]

    column = "DeviceStatsMonitor.on_train_batch_end/cpu_vm_percent"
    rows = [line.split(",") for line in (tmp_path / "metrics.csv").read_text().splitlines()]
    logged = [float(cell) for row in rows[1:] if (cell := row[rows[0].index(column)])]
    assert (summary["steps"], summary["machine_memory_pct"]) == (40, max(logged))


@pytest.mark.cuda
@pytest.mark.parametrize("mib_a_step", [0, 8])
def test_device_stats_on_a_gpu_show_a_leak(tmp_path, mib_a_step):
    fit(tmp_path, [DeviceStatsMonitor()], lambda module, _: module.kept.append(hold(mib_a_step)), accelerator="cuda")

    leak = findings(tmp_path).get("memory-leak")
    assert (leak["evidence"]["growth_mib_per_step"] if leak else 0) == pytest.approx(mib_a_step, rel=0.01)
    assert "memory-leak" not in unchecked(tmp_path)


def test_our_own_columns_are_preferred(tmp_path):
    path = fit(tmp_path, [ThroughputMonitor(batch_size_fn=lambda _: 1000, window_size=5), MFUMonitor()])

    summary = report(path)["summary"]
    assert summary["samples_per_s"] == pytest.approx(4 * summary["batches_per_s"])
