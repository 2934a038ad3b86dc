"""The right card is read. The simulator's card N, in NVML's order, reads 40 + N °C."""

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor
from tests.gpu_stats.workloads import ENOUGH, idle_run, last
from tests.support import in_new_process, read_run_file

pytestmark = pytest.mark.simulator
TAIL = "515151-5151-5151-5151-515151515151"


def run_on(folder, device, batches=2):
    return idle_run(folder, batches, devices=[device])


def test_csv_header_holds_the_keys_that_people_know(tmp_path):
    idle_run(tmp_path, 2, monitor=GPUStatsMonitor())
    header = (tmp_path / "metrics.csv").read_text().splitlines()[0]
    for name in ("utilization.gpu", "memory.used", "memory.free", "utilization.memory"):
        assert name in header


def test_memory_is_that_of_all_processes(tmp_path):
    import simgpu

    simgpu.foreign_memory(4096)
    try:
        curves = idle_run(tmp_path, 20)
    finally:
        simgpu.foreign_memory(0)
    used = curves["gpu0/torch.reserved_mib"][19] + 512 + 4096  # The simulated context takes 512 MiB,
    assert curves["gpu0/memory.used_mib"][19] == pytest.approx(used)
    assert curves["gpu0/memory.free_mib"][19] == pytest.approx(81559 - 256 - used)  # and the driver 256.


@pytest.mark.parametrize(
    ("environment", "device", "nvml_index"),
    [
        ({}, 2, 2),
        ({"SIMGPU_REVERSED": 1}, 0, 3),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, 1, 1),
        ({"CUDA_VISIBLE_DEVICES": "3,1", "SIMGPU_REVERSED": 1}, 1, 2),
        ({"CUDA_VISIBLE_DEVICES": f"GPU-a2{TAIL},GPU-a0{TAIL}"}, 0, 2),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a1,GPU-a3"}, 1, 3),
    ],
)
def test_cards_are_matched_by_uuid(tmp_path, environment, device, nvml_index):
    curves, _ = in_new_process(run_on, tmp_path, device, SIMGPU_COUNT=4, **environment)
    assert {key.split("/")[0] for key in curves if key.startswith("gpu")} == {f"gpu{device}"}
    assert last(curves[f"gpu{device}/temperature.gpu_c"]) == pytest.approx(40 + nvml_index)
    assert read_run_file(tmp_path)["nvml"]["cards"][str(device)]["nvml_index"] == nvml_index


@pytest.mark.parametrize("cuda_gives_parent", [0, 1])
@pytest.mark.parametrize("visible", [f"MIG-c1{TAIL}", f"MIG-GPU-a1{TAIL}/1/0", "1"])
@pytest.mark.usefixtures("debug_level")
def test_a_mig_slice_has_its_own_memory_and_its_boards_sensors(tmp_path, visible, cuda_gives_parent):
    environment = {"SIMGPU_MIG": 3, "SIMGPU_MIG_PARENT_UUID": cuda_gives_parent, "CUDA_VISIBLE_DEVICES": visible}
    curves, messages = in_new_process(run_on, tmp_path, 0, ENOUGH, SIMGPU_COUNT=2, **environment)
    total = last(curves["gpu0/memory.used_mib"]) + last(curves["gpu0/memory.free_mib"])
    assert total == pytest.approx(81559 / 2 - 256)
    assert last(curves["gpu0/temperature.gpu_c"]) == pytest.approx(41)
    assert {"gpu0/power.draw_w", "gpu0/sm.active_pct"} <= set(curves)
    assert "gpu0/utilization.gpu_pct" not in curves
    assert len(messages.containing("gpu0/utilization.gpu_pct")) == 1


def test_a_card_without_gpm_has_no_activity_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGPU_GPM", "0")
    curves = idle_run(tmp_path, ENOUGH)
    assert "gpu0/utilization.gpu_pct" in curves
    assert not {"gpu0/sm.active_pct", "gpu0/tensor.active_pct"} & set(curves)


def test_the_training_thread_never_calls_nvml(tmp_path):
    import simgpu

    counts = []
    note = dict.fromkeys(
        (0, 19), lambda: counts.append((simgpu.counter("nvml"), simgpu.counter("nvml_on_main_thread")))
    )
    idle_run(tmp_path, 20, note, GPUStatsMonitor(), log_every_n_steps=1)
    assert counts[1][0] > counts[0][0]
    assert counts[1][1] == counts[0][1]


def run_with_odd_name(folder):
    torch.set_float32_matmul_precision("high")  # Otherwise Lightning itself reads the name, and fails.
    return idle_run(folder, 2)


def test_an_undecodable_name_costs_nothing(tmp_path):
    curves, messages = in_new_process(run_with_odd_name, tmp_path, SIMGPU_NAME="NVIDIA \udcf8\udc95 RTX")
    assert "gpu0/utilization.gpu_pct" in curves
    assert read_run_file(tmp_path)["devices"][0]["name"] == "NVIDIA \ufffd\ufffd RTX"
    assert not messages.warnings


@pytest.mark.usefixtures("debug_level")
def test_on_amd_it_logs_times_and_the_allocator(tmp_path, monkeypatch, messages):
    import simgpu

    torch.cuda.init()
    starts = simgpu.counter("nvmlDeviceGetHandleByUUID")
    monkeypatch.setattr(torch.version, "hip", "7.0.0")  # ROCm builds offer the same `torch.cuda`.
    curves = idle_run(tmp_path, 2)
    assert {key for key in curves if key.startswith("gpu") and "/torch." not in key} == set()
    assert {"gpu0/torch.allocated_mib", "batch_time/intra_step_ms", "host/rss_mib"} <= set(curves)
    assert simgpu.counter("nvmlDeviceGetHandleByUUID") == starts
    assert len(messages.containing("AMD")) == 1
