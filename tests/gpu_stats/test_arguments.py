import inspect

import pytest

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._gpu import callback
from tests.gpu_stats.workloads import ENOUGH, QUICK_S, idle_run
from tests.report.support import unchecked
from tests.support import Task, loader, make_trainer, read_csv, read_run_file

KEYS_BY_ARGUMENT = {
    "memory_utilization": "gpu0/memory.used_mib gpu0/memory.free_mib gpu0/utilization.memory_pct "
    "gpu0/torch.allocated_mib gpu0/torch.reserved_mib gpu0/torch.peak_allocated_mib gpu0/torch.alloc_retries",
    "gpu_utilization": "gpu0/utilization.gpu_pct gpu0/sm.active_pct gpu0/tensor.active_pct",
    "intra_step_time": "batch_time/intra_step_ms batch_time/forward_ms batch_time/backward_ms batch_time/optimizer_ms",
    "inter_step_time": "batch_time/inter_step_ms time/goodput time/startup_s time/training_s time/data_s "
    "time/transfer_s time/evaluation_s time/checkpoints_s time/logging_s time/hooks_s time/compilation_s "
    "time/restarts_s time/monitoring_s time/other_s",
    "fan_speed": "gpu0/fan.speed_pct",
    "temperature": "gpu0/temperature.gpu_c gpu0/temperature.memory_c",
    "power": "gpu0/power.draw_w gpu0/power.limit_w gpu0/energy_j",
    "clocks": "gpu0/clocks.sm_mhz gpu0/throttle.thermal_pct gpu0/throttle.power_pct",
    "host": "host/cpu_pct host/rss_mib host/private_mib host/workers_mib host/shm_mib host/available_mib "
    "host/limit_mib host/total_mib",
}
#: These come with any argument that reads NVML.
ERROR_KEYS = {"gpu0/errors.ecc", "gpu0/errors.xid"}


def test_first_six_arguments_are_those_of_lightning_1_6():
    parameters = inspect.signature(GPUStatsMonitor).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert positional == list(KEYS_BY_ARGUMENT)[:6]


@pytest.mark.parametrize(
    ("name", "value"),
    [("power", "no"), ("all_ranks", None), ("fan_speed", 2)]
    + [("sample_interval_s", value) for value in (0, -1, 1e-9, float("nan"), float("inf"), "0.1", True)],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        GPUStatsMonitor(**{name: value})


@pytest.mark.simulator
@pytest.mark.parametrize("argument", KEYS_BY_ARGUMENT)
def test_each_argument_gives_its_keys(tmp_path, monkeypatch, argument):
    monkeypatch.setenv("SIMGPU_FAN_PCT", "55")
    flags = {name: name == argument for name in KEYS_BY_ARGUMENT}
    monitor = GPUStatsMonitor(**flags, sample_interval_s=QUICK_S, keys="all")
    expected = set(KEYS_BY_ARGUMENT[argument].split())
    if any(key.startswith("gpu0/") for key in expected):
        expected |= ERROR_KEYS
    batches = ENOUGH if argument == "gpu_utilization" else 5
    assert set(idle_run(tmp_path, batches, monitor=monitor)) == expected
    assert read_run_file(tmp_path)["switched_off"].keys() == KEYS_BY_ARGUMENT.keys() - {argument}


@pytest.mark.simulator
def test_legacy_names_are_exactly_those_of_lightning_1_6(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGPU_FAN_PCT", "55")
    curves = idle_run(tmp_path, 10, monitor=GPUStatsMonitor(True, True, True, True, True, True, legacy_names=True))
    assert set(curves) == {
        "device_id: 0/utilization.gpu (%)",
        "device_id: 0/memory.used (MB)",
        "device_id: 0/memory.free (MB)",
        "device_id: 0/utilization.memory (%)",
        "device_id: 0/fan.speed (%)",
        "device_id: 0/temperature.gpu (°C)",
        "device_id: 0/temperature.memory (°C)",
        "batch_time/intra_step (ms)",
        "batch_time/inter_step (ms)",
    }
    assert curves["device_id: 0/fan.speed (%)"][9] == pytest.approx(55)
    assert "gpu0/power.draw_w" in read_run_file(tmp_path, "metrics.jsonl")[-1]["metrics"]


@pytest.mark.usefixtures("debug_level")
def test_on_a_cpu_it_logs_times_and_host_and_says_once_what_is_missing(tmp_path, messages):
    trainer = make_trainer(tmp_path, [GPUStatsMonitor(keys="all")])
    trainer.fit(Task(), loader())
    trainer.test(Task(), loader())
    assert {key.split("/")[0] for key in read_csv(tmp_path)} == {"loss", "batch_time", "time", "host", "test"}
    assert len(messages.containing("Running on cpu")) == 1
    assert not messages.warnings


def test_with_no_logger_it_warns_once_and_trains(tmp_path, messages):
    trainer = make_trainer(tmp_path, [GPUStatsMonitor()], logger=False)
    trainer.fit(Task(), loader())
    trainer.test(Task(), loader())
    assert trainer.global_step == 10
    assert len(messages.warnings) == 1
    assert "no logger" in messages.warnings[0]


@pytest.mark.parametrize("host", [True, False])
def test_a_new_key_is_logged_stored_prefixed_and_switched_with_no_other_change(tmp_path, monkeypatch, host):
    batch_times, new = callback._batch_times, {"host/threads": 3.0, "new/figure": 4.0}
    monkeypatch.setattr(callback, "_batch_times", lambda times, **options: batch_times(times, **options) | new)
    make_trainer(tmp_path, [GPUStatsMonitor(host=host, keys="all")]).fit(Task(), loader(5), loader(2))

    stored = {key for row in read_run_file(tmp_path, "metrics.jsonl") for key in row["metrics"]}
    for keys in (stored, read_csv(tmp_path)):
        assert [key in keys for key in ("new/figure", "val/new/figure")] == [True, True]
        assert [key in keys for key in ("host/threads", "val/host/threads")] == [host, host]


def test_the_report_names_the_argument_that_switched_off_host_memory(tmp_path):
    make_trainer(tmp_path, [GPUStatsMonitor(host=False)]).fit(Task(), loader(30))

    assert unchecked(tmp_path)["host-memory"] == "GPUStatsMonitor was given host=False"
