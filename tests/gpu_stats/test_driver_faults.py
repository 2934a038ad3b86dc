"""Each reading fails alone, and nothing of ours outlives the run."""

import contextlib
import gc
import importlib
import sys
import threading
import time

import lightning.pytorch as pl
import psutil
import pynvml
import pytest
import torch

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._gpu import nvml, sampler
from tests.gpu_stats.workloads import ENOUGH, QUICK_S, At, idle_run, last
from tests.support import Repeat, Task, in_new_process, make_trainer, read_csv, read_run_file

pytestmark = pytest.mark.simulator
NOT_SUPPORTED, DRIVER_NOT_LOADED, FUNCTION_NOT_FOUND, GPU_IS_LOST, UNKNOWN = 3, 9, 13, 15, 999
#: In place of the sampler's second, so that a run can be shorter.
HUNG_AFTER_S = 0.4
NVML_KEYS = {
    f"gpu0/{name}"
    for name in (
        *("utilization.gpu_pct", "utilization.memory_pct", "memory.used_mib", "memory.free_mib"),
        *("temperature.gpu_c", "temperature.memory_c", "power.draw_w", "power.limit_w", "energy_j"),
        *("clocks.sm_mhz", "throttle.thermal_pct", "throttle.power_pct", "sm.active_pct", "tensor.active_pct"),
        *("errors.ecc", "errors.xid"),
    )
}


@pytest.fixture
def fault():
    import simgpu

    planted = []

    def plant(function, code, delay_ms=0):
        planted.append(function)
        simgpu.fault(function, code, delay_ms)

    torch.ones(1, device="cuda")  # Torch itself asks NVML for the number of cards until CUDA has started.
    yield plant
    for function in planted:
        simgpu.fault(function)


def absent(curves, step):
    return {key.removeprefix("gpu0/") for key in NVML_KEYS if step not in curves.get(key, {})}


@pytest.mark.usefixtures("debug_level")
def test_no_fan_is_explained_once_and_is_no_warning(tmp_path, messages):
    curves = idle_run(tmp_path, 30, monitor=GPUStatsMonitor(keys="all"))
    assert not absent(curves, 29)
    assert "gpu0/fan.speed_pct" not in curves
    assert len(messages.containing("gpu0/fan.speed_pct")) == 1
    assert not messages.warnings
    assert list(read_run_file(tmp_path)["nvml"]["cards"]["0"]["missing"]) == ["gpu0/fan.speed_pct"]


@pytest.mark.parametrize("code", [NOT_SUPPORTED, UNKNOWN])
@pytest.mark.parametrize(
    ("functions", "lost"),
    [
        ("nvmlDeviceGetUtilizationRates", "utilization.gpu_pct utilization.memory_pct"),
        ("nvmlDeviceGetMemoryInfo nvmlDeviceGetMemoryInfo_v2", "memory.used_mib memory.free_mib"),  # Unified memory.
        ("nvmlDeviceGetFieldValues", "temperature.memory_c"),
        ("nvmlDeviceGetPowerUsage", "power.draw_w"),
        ("nvmlDeviceGetTotalEccErrors", "errors.ecc"),
        ("nvmlDeviceRegisterEvents", "errors.xid"),
        ("nvmlGpmSampleGet", "sm.active_pct tensor.active_pct"),
    ],
)
@pytest.mark.usefixtures("debug_level")
def test_a_failing_reading_takes_only_its_own_keys(tmp_path, fault, messages, functions, lost, code):
    for function in functions.split():
        fault(function, code)
    assert absent(idle_run(tmp_path, ENOUGH, log_every_n_steps=ENOUGH), ENOUGH - 1) == set(lost.split())
    assert len(messages.containing(lost.split()[0])) == 1


def test_a_card_that_reports_no_memory_has_no_memory_keys(tmp_path, fault, monkeypatch):
    batch = torch.ones(4, 8, device="cuda")
    idle_run(tmp_path / "warm", 2)  # So that the run below needs no new memory.
    monkeypatch.setenv("SIMGPU_MEMORY_MIB", "0")
    trainer = make_trainer(
        tmp_path, [GPUStatsMonitor(sample_interval_s=QUICK_S, keys="all")], accelerator="cuda", log_every_n_steps=ENOUGH
    )
    trainer.fit(Task(), Repeat(batch, ENOUGH, 0.02))
    assert absent(read_csv(tmp_path), ENOUGH - 1) == {"memory.used_mib", "memory.free_mib"}


def test_an_old_driver_is_served_by_the_older_calls(tmp_path, fault):
    for newer in ("MemoryInfo_v2", "TemperatureV", "CurrentClocksEventReasons", "TotalEnergyConsumption"):
        fault(f"nvmlDeviceGet{newer}", FUNCTION_NOT_FOUND)
    fault("nvmlGpmQueryDeviceSupport", FUNCTION_NOT_FOUND)
    curves = idle_run(tmp_path, 60)
    assert absent(curves, 59) == {"sm.active_pct", "tensor.active_pct"}
    run = read_run_file(tmp_path)
    assert curves["gpu0/energy_j"][59] == pytest.approx(100 * (run["ended"] - run["started"]), rel=0.15)


@pytest.mark.usefixtures("debug_level")
def test_an_old_binding_is_served_by_the_older_calls(tmp_path, fault, monkeypatch, messages):
    for newer in ("Memory_v2", "DeviceGetTemperatureV", "DeviceGetCurrentClocksEventReasons", "GpmQueryDeviceSupport"):
        monkeypatch.delattr(pynvml, f"nvml{newer}")
    assert absent(idle_run(tmp_path, ENOUGH, log_every_n_steps=ENOUGH), ENOUGH - 1) == {
        "sm.active_pct",
        "tensor.active_pct",
    }
    assert len(messages.containing("nvidia-ml-py is too old")) == 1


def run_without_binding(folder):
    sys.modules["pynvml"] = None
    importlib.reload(nvml)
    return idle_run(folder, 2)


def test_no_binding_costs_one_warning(tmp_path):
    curves, messages = in_new_process(run_without_binding, tmp_path)
    assert not NVML_KEYS & set(curves)
    assert "gpu0/torch.allocated_mib" in curves
    assert len(messages.warnings) == 1
    assert "nvidia-ml-py" in messages.warnings[0]


def test_no_driver_costs_one_warning(tmp_path, fault, messages):
    fault("nvmlInit", DRIVER_NOT_LOADED)
    curves = idle_run(tmp_path, 5)
    assert not NVML_KEYS & set(curves)
    assert {"gpu0/torch.allocated_mib", "batch_time/intra_step_ms", "host/rss_mib"} <= set(curves)
    assert len(messages.warnings) == 1
    assert "NVML cannot start" in messages.warnings[0]


def test_a_lost_card_gives_no_stale_value_and_is_read_again_when_it_returns(tmp_path, fault, monkeypatch, messages):
    monkeypatch.setattr(sampler, "_RETRY_S", 0.2)
    curves = idle_run(tmp_path, 70, {15: lambda: fault("*", GPU_IS_LOST), 40: lambda: fault("*", 0)})
    assert not absent(curves, 9) - {"sm.active_pct", "tensor.active_pct"}
    assert len(absent(curves, 29)) == len(absent(curves, 39)) == len(NVML_KEYS)
    assert not absent(curves, 69)
    assert len(curves["batch_time/intra_step_ms"]) == 7
    assert len(messages.warnings) == 1


def hang(folder, function, from_batch, batches):
    import simgpu

    sampler._HUNG_AFTER_S = HUNG_AFTER_S
    torch.ones(1, device="cuda")
    times = []

    class Ends(pl.Callback):
        def on_train_epoch_end(self, *_):
            times.append(time.monotonic())

    def plant():
        simgpu.fault(function, 0, 60_000)

    if from_batch is None:
        plant()
    callbacks = [GPUStatsMonitor(sample_interval_s=QUICK_S, keys="all"), At({from_batch: plant}), Ends()]
    trainer = make_trainer(folder, callbacks, accelerator="cuda", log_every_n_steps=10)
    trainer.fit(Task(), Repeat(torch.ones(4, 8), batches, 0.02))
    return read_csv(folder), time.monotonic() - times[0]


def test_a_hanging_call_takes_only_its_own_key(tmp_path):
    (curves, ending_s), messages = in_new_process(hang, tmp_path, "nvmlDeviceGetPowerUsage", 12, 70)
    assert 9 in curves["gpu0/power.draw_w"]
    assert absent(curves, 59) == absent(curves, 69) == {"power.draw_w"}
    assert max(curves["batch_time/inter_step_ms"].values()) < 100
    assert ending_s < 3
    assert len(messages.warnings) == 1
    assert "hangs on gpu0/power.draw_w" in messages.warnings[0]


def test_a_reading_comes_back_after_one_slow_call(tmp_path, fault, monkeypatch, messages):
    """The call takes 0.8 s, and the reading then rests for as long."""
    monkeypatch.setattr(sampler, "_HUNG_AFTER_S", HUNG_AFTER_S)
    slow = "nvmlDeviceGetPowerUsage"
    curves = idle_run(tmp_path, 100, {2: lambda: fault(slow, 0, 800), 12: lambda: fault(slow, 0)})
    assert len(messages.containing("hangs on gpu0/power.draw_w")) == 1
    assert not absent(curves, 99)


def test_a_short_run_still_gets_the_readings_behind_a_hanging_one(tmp_path):
    (curves, _), _ = in_new_process(hang, tmp_path, "nvmlDeviceGetUtilizationRates", None, 5)
    assert last(curves["gpu0/temperature.gpu_c"]) == 40


@pytest.mark.parametrize(
    ("function", "from_batch", "batches"), [("*", 5, 50), ("nvmlInit", None, 10), ("nvmlShutdown", 0, 10)]
)
def test_fit_returns_within_three_seconds_of_its_end_when_the_driver_hangs(tmp_path, function, from_batch, batches):
    (curves, ending_s), messages = in_new_process(hang, tmp_path, function, from_batch, batches)
    assert ending_s < 3
    assert len(curves["batch_time/intra_step_ms"]) == batches // 10
    assert max(curves["batch_time/inter_step_ms"].values()) < 100
    assert len(messages.warnings) == 1
    if function != "nvmlShutdown":
        assert len(absent(curves, batches - 1)) == len(NVML_KEYS)


@pytest.mark.parametrize("error", [None, RuntimeError("the user's"), KeyboardInterrupt()])
def test_nothing_outlives_fit(tmp_path, request, fault, error):
    import simgpu

    def holdings():
        gc.collect()
        counters = {name: simgpu.counter(name) for name in ("nvml_users", "gpm_buffers", "event_sets", "live_events")}
        return counters, set(threading.enumerate()), {file.path for file in psutil.Process().open_files()}

    def stop():
        during.append(holdings())
        if error is not None:
            raise error

    during = []
    idle_run(tmp_path / "warm", 2)
    before = holdings()
    gc.freeze()  # Later collections then skip all that torch has imported, which takes most of a second.
    request.addfinalizer(gc.unfreeze)
    monitor = GPUStatsMonitor()
    with contextlib.suppress(RuntimeError, SystemExit):
        idle_run(tmp_path, 20, {17: stop}, monitor)
    assert all(during[0][0][name] > count for name, count in before[0].items())
    if error is not None:
        error.__traceback__ = None
    assert holdings() == before
    assert max(read_csv(tmp_path)["gpu0/utilization.gpu_pct"]) == (19 if error is None else 16)
