"""The rules on speed: real Trainer runs with a fault planted in them, and variants and near misses as records."""

import os
import time
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from msgspec import structs
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from lightning_gpustats._format import schema
from tests.report.records import H100, rows, store
from tests.report.support import assert_quiet, findings, report, unchecked
from tests.report.workloads import Batches, Scripted, all_callbacks, fit_one_layer, fit_sleeping
from tests.support import Repeat, Task, in_new_process, make_trainer, read_run_file


class SlowData(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(8)


def test_a_slow_loader_is_input_bound_from_the_folder_and_from_the_csv(tmp_path, clock):
    model = Scripted(lambda *_: time.sleep(0.04))
    make_trainer(tmp_path, [GPUStatsMonitor()], log_every_n_steps=4).fit(model, DataLoader(SlowData(), batch_size=2))

    for path in (tmp_path, tmp_path / "metrics.csv"):
        assert list(findings(path)) == ["input-bound"]
        finding = findings(path)["input-bound"]
        assert finding["evidence"]["wait_ms"] == pytest.approx(40, rel=0.01)
        assert finding["max_speedup"] == pytest.approx((40 + 40) / 40, rel=0.01)
    assert "num_workers=0" in findings(tmp_path)["input-bound"]["advice"][0]


@pytest.mark.parametrize(
    "wait_s",
    [0.003, lambda index: 0.15 * (index < 7), lambda index: 1.0 * (index == 17)],
    ids=["a short wait", "a cold cache", "one stall"],
)
def test_waiting_that_is_no_fault(tmp_path, clock, wait_s):
    fit_sleeping(tmp_path, 0.07, wait_s)

    assert_quiet(tmp_path, "input-bound")
    assert_quiet(tmp_path / "metrics.csv", "input-bound")


def test_a_run_of_three_batches_is_not_judged(tmp_path, clock):
    fit_sleeping(tmp_path, 0.0, 0.02, batches=3)

    assert findings(tmp_path) == {}
    assert "too few" in unchecked(tmp_path)["input-bound"]
    assert report(tmp_path)["verdict"].startswith("Train for more steps")


@pytest.mark.simulator
def test_a_healthy_run_with_loading_hidden_behind_the_gpu_has_no_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGPU_CLOCK_EVENTS", "4")  # At its power cap, and near full speed.
    monkeypatch.setenv("SIMGPU_CLOCK_MHZ", "1600")
    fit_one_layer(tmp_path, 40, step_ms=100, wait_s=0.04, callbacks=all_callbacks(), precision="bf16-mixed")

    result = report(tmp_path)
    assert [finding["id"] for finding in result["findings"] if finding["severity"] != "info"] == []
    assert result["unchecked"] == []
    assert result["verdict"] == "Nothing needs changing."
    summary = result["summary"]
    assert summary["batch_ms"] == pytest.approx(100, rel=0.05)
    assert summary["mfu"] == pytest.approx(400 / 989.4, rel=0.05)
    assert summary["power_w"] == pytest.approx(700, rel=0.05)
    # Idle time while training starts comes on top of 40 batches of 0.1 s at 700 W.
    assert 0.95 * 2800 < summary["energy_j"] < 1.5 * 2800


@pytest.mark.simulator
def test_a_starved_gpu_is_input_bound_and_not_host_bound(tmp_path):
    fit_one_layer(tmp_path, 30, step_ms=50, wait_s=0.1, precision="bf16-mixed")

    assert list(findings(tmp_path)) == ["input-bound"]
    assert findings(tmp_path)["input-bound"]["max_speedup"] == pytest.approx(100 / 50, rel=0.2)
    assert_quiet(tmp_path, "host-bound")


def sync_and_sleep(*_):
    torch.cuda.synchronize()
    time.sleep(0.06)


@pytest.mark.simulator
def test_python_between_kernels_is_host_bound_where_no_line_is_sampled(tmp_path):
    callbacks = [GPUStatsMonitor(sample_stacks=False)]
    fit_one_layer(tmp_path, 30, step_ms=40, script=sync_and_sleep, callbacks=callbacks, precision="bf16-mixed")

    assert list(findings(tmp_path)) == ["host-bound"]
    finding = findings(tmp_path)["host-bound"]
    assert finding["evidence"]["idle_share"] == pytest.approx(0.6, abs=0.1)
    assert finding["max_speedup"] == pytest.approx(100 / 40, rel=0.3)


def test_a_little_python_between_kernels_is_not_host_bound(tmp_path):
    store(tmp_path, rows({"batch_time/intra_step_ms": 112, "gpu0/utilization.gpu_pct": 100 * 100 / 113}))

    assert_quiet(tmp_path, "host-bound")


def fit_in_fp32(folder, matmul_precision):
    torch.set_float32_matmul_precision(matmul_precision)
    fit_one_layer(folder, 15, step_ms=40, callbacks=[GPUStatsMonitor(), MFUMonitor()], precision="32-true")


@pytest.mark.simulator
def test_fp32_matmuls_are_slow_precision(tmp_path):
    in_new_process(fit_in_fp32, tmp_path, "highest")

    finding = findings(tmp_path)["slow-precision"]
    assert (finding["severity"], finding["evidence"]["fp32_share"]) == ("warning", 1)
    assert 3 < finding["max_speedup"] <= 989.4 / 67 + 1e-6
    assert "bf16-mixed" in finding["advice"][0]
    assert read_run_file(tmp_path)["tf32"]["matmul"] is False


@pytest.mark.simulator
def test_fp32_with_tf32_on_is_no_fault(tmp_path):
    in_new_process(fit_in_fp32, tmp_path, "high")

    assert_quiet(tmp_path, "slow-precision")


def test_without_a_count_fp32_is_only_a_suggestion(tmp_path):
    store(tmp_path, rows(), precision="32-true", tf32=schema.Tf32(matmul=False))

    finding = findings(tmp_path)["slow-precision"]
    assert (finding["severity"], finding["max_speedup"]) == ("info", None)
    assert "MFUMonitor" in finding["explanation"]


@pytest.mark.parametrize(("name", "has_cores"), [("NVIDIA GeForce GTX 1660", False), ("Tesla T4", True)])
def test_fp32_is_no_fault_on_a_card_without_tensor_cores(tmp_path, name, has_cores):
    card = structs.replace(H100, name=name, compute_capability=(7, 5))
    store(tmp_path, rows(), devices=[card], precision="32-true", flops=schema.Flops(share_by_dtype={"fp32": 1}))

    assert ("slow-precision" in findings(tmp_path)) == has_cores
    assert "slow-precision" not in unchecked(tmp_path)


def fit_throttled(folder, monkeypatch, bits, mhz, batches=20, from_batch=0):
    def script(module, index):
        if index == from_batch:
            os.environ.update(SIMGPU_CLOCK_EVENTS=str(bits), SIMGPU_CLOCK_MHZ=str(mhz))

    monkeypatch.setenv("SIMGPU_CLOCK_EVENTS", "0")
    monkeypatch.setenv("SIMGPU_CLOCK_MHZ", "1980")
    fit_one_layer(folder, batches, script=script, callbacks=[GPUStatsMonitor(keys="all")], precision="bf16-mixed")


@pytest.mark.simulator
@pytest.mark.parametrize(("bits", "rule"), [(0x20 | 0x4, "thermal-throttling"), (0x4, "power-throttling")])
def test_a_clock_that_is_held_down(tmp_path, monkeypatch, bits, rule):
    monkeypatch.setenv("SIMGPU_POWER_LIMIT_W", "500")
    fit_throttled(tmp_path, monkeypatch, bits, 990)

    assert list(findings(tmp_path)) == [rule]
    finding = findings(tmp_path)[rule]
    assert finding["evidence"]["clock_mhz"] == pytest.approx(990, rel=0.02)
    assert finding["max_speedup"] == pytest.approx(1980 / 990, rel=0.15)
    assert ("nvidia-smi -pl 700" in finding["advice"][0]) == (rule == "power-throttling")


@pytest.mark.simulator
def test_a_hardware_slowdown_is_heat_only_with_a_thermal_flag_and_a_chosen_clock_is_neither(tmp_path, monkeypatch):
    for bits, thermal, power in [(0x8, 0, 100), (0x8 | 0x40, 100, 0), (0x2, 0, 0)]:
        monkeypatch.setenv("SIMGPU_CLOCK_EVENTS", str(bits))
        metrics = read_run_file(fit_one_layer(tmp_path / str(bits), 5), "metrics.jsonl")[-1]["metrics"]
        assert (metrics["gpu0/throttle.thermal_pct"], metrics["gpu0/throttle.power_pct"]) == pytest.approx(
            (thermal, power)
        )


@pytest.mark.parametrize(
    ("limit_w", "draw_w", "severity", "advice"),
    [(70, 69, "info", "full speed"), (60, 59, "warning", "-pl 70"), (70, 35, "warning", "power supply")],
    ids=["stock", "capped", "braked"],
)
def test_a_t4_is_told_to_raise_its_cap_only_if_it_can(tmp_path, limit_w, draw_w, severity, advice):
    held = {"clocks.sm_mhz": 900, "throttle.power_pct": 100, "power.limit_w": limit_w, "power.draw_w": draw_w}
    nvml = schema.Nvml(cards={"0": schema.NvmlCard(max_sm_clock_mhz=1590, max_power_limit_w=70)})
    store(tmp_path, rows({f"gpu0/{key}": value for key, value in held.items()}), nvml=nvml)

    finding = findings(tmp_path)["power-throttling"]
    (given,) = finding["advice"]
    assert (finding["severity"], advice in given) == (severity, True)
    assert (finding["max_speedup"] is None) == (severity == "info")


@pytest.mark.simulator
def test_throttling_that_sets_in_shows_in_a_bare_csv(tmp_path, monkeypatch):
    fit_throttled(tmp_path, monkeypatch, 0x40, 990, batches=30, from_batch=16)

    evidence = findings(tmp_path / "metrics.csv")["thermal-throttling"]["evidence"]
    assert evidence["full_clock_mhz"] == pytest.approx(1980)
    assert 0.35 < evidence["time_share"] < 0.85


@pytest.mark.parametrize(
    ("flags", "mhz"),
    [({"gpu0/throttle.thermal_pct": 100}, 1900), ({"gpu0/throttle.power_pct": 100}, 1500), ({}, 990)],
    ids=["warm", "at the cap", "a chosen clock"],
)
def test_flags_and_clocks_that_are_no_fault(tmp_path, flags, mhz):
    store(tmp_path, rows({**flags, "gpu0/clocks.sm_mhz": mhz}))

    assert_quiet(tmp_path, "thermal-throttling")
    assert_quiet(tmp_path, "power-throttling")


def fit_two_ranks(folder, where):
    """Rank 1 takes 40 ms longer over each batch."""

    def lag(rank):
        time.sleep(0.04 * rank)

    def step(module, index):
        time.sleep(0.04)
        if where == "forward":
            lag(module.global_rank)
        module.late = partial(lag, module.global_rank)

    class Lagging(Scripted):
        def loss(self, batch):
            hidden = self.network[0](batch)
            if where == "backward":
                hidden.register_hook(lambda gradient: self.late())
            return self.network[1:](hidden).square().mean()

        def optimizer_step(self, *arguments, **options):
            super().optimizer_step(*arguments, **options)
            if where == "optimizer":
                self.late()

    def load(index):
        if where == "loader":
            lag(torch.distributed.get_rank())
        return torch.ones(4, 8)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    trainer = make_trainer(
        folder,
        [GPUStatsMonitor(all_ranks=True)],
        devices=2,
        strategy=DDPStrategy(start_method="fork"),
        log_every_n_steps=4,
    )
    trainer.fit(Lagging(step), Batches(load, 24))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "hint"),
    [
        ("forward", "in forward"),
        ("loader", "waiting for data"),
        ("backward", "in backward"),
        ("optimizer", "in the optimizer"),
    ],
)
def test_a_slow_rank_is_a_straggler(tmp_path, where, hint):
    in_new_process(fit_two_ranks, tmp_path, where)

    for path in (tmp_path, tmp_path / "metrics.csv"):
        finding = findings(path)["straggler"]
        assert finding["evidence"]["rank"] == 1
        assert finding["evidence"]["lag_ms"] == pytest.approx(40, rel=0.3)
        assert finding["max_speedup"] == pytest.approx(2, rel=0.35)
        assert hint in finding["advice"][0]


def test_ranks_that_take_turns_at_being_slow_have_no_straggler(tmp_path):
    lag = {"ranks/slowest_lag_ms": 40, "ranks/own_backward_ms_max": 1}
    store(tmp_path, rows(lambda number: {"ranks/slowest": number % 2, **lag}), world_size=2)

    assert_quiet(tmp_path, "straggler")


def fit_two_cards(folder, synchronises_batch_norm):
    """Rank 1 queues 40 ms more of matmuls in backward, which only the device's clock can show."""

    class Lagging(Task):
        def loss(self, batch):
            hidden = self.network[0](batch)
            square = torch.empty(20_000, 20_000, device=self.device)
            if self.global_rank == 1:
                hidden.register_hook(lambda gradient: (square @ square, None)[1])
            return hidden.square().mean()

    task = Lagging(nn.Sequential(nn.Linear(8, 8)))
    if synchronises_batch_norm:
        task.network.append(nn.SyncBatchNorm(8, affine=False, track_running_stats=False))
    strategy = DDPStrategy(start_method="fork", process_group_backend="gloo")
    callbacks = [GPUStatsMonitor(all_ranks=True)]
    trainer = make_trainer(folder, callbacks, accelerator="cuda", devices=2, strategy=strategy, log_every_n_steps=4)
    trainer.fit(task, Repeat(torch.ones(4, 8), 24))


@pytest.mark.simulator
def test_a_card_that_is_slow_in_backward_is_named(tmp_path):
    in_new_process(fit_two_cards, tmp_path, False, SIMGPU_COUNT=2)

    finding = findings(tmp_path)["straggler"]
    assert (finding["evidence"]["rank"], finding["evidence"]["lag_ms"]) == (1, pytest.approx(40, rel=0.2))
    assert "in backward" in finding["advice"][0]


@pytest.mark.simulator
def test_where_backward_holds_collectives_the_report_says_that_it_cannot_tell(tmp_path):
    in_new_process(fit_two_cards, tmp_path, True, SIMGPU_COUNT=2)

    assert "cannot tell a slow backward" in unchecked(tmp_path)["straggler"]


def test_several_ranks_without_all_ranks_are_told_of_it(tmp_path):
    store(tmp_path, rows(), world_size=2)

    assert "all_ranks=True" in unchecked(tmp_path)["straggler"]


def test_missing_figures_name_the_callback_that_has_them(tmp_path):
    make_trainer(tmp_path, [MFUMonitor()]).fit(Task(nn.Linear(8, 8)), Repeat(torch.ones(4, 8), 20))

    result = report(tmp_path)
    assert result["summary"]["samples_per_s"] == pytest.approx(4 * result["summary"]["batches_per_s"])
    assert unchecked(tmp_path)["input-bound"] == "add GPUStatsMonitor()"
    assert any("MemoryTracerCallback()" in note for note in result["notes"])
    assert any('peak_tflops="measure"' in note for note in result["notes"])
