"""Means, energy, ordering and long runs, on written files whose answers follow from closed forms."""

import json

import pytest
import torch

from lightning_gpustats import MFUMonitor
from lightning_gpustats._format import codec, schema
from lightning_gpustats._report.read.files import RowLimit
from lightning_gpustats._report.read.load import THOROUGH, load_run
from lightning_gpustats._report.read.summary import summarise
from tests.report.support import CARD, assert_quiet, findings, report, unchecked, window, write_run
from tests.support import Repeat, Task, make_trainer

STEP, WAIT, ENERGY = "batch_time/intra_step_ms", "batch_time/inter_step_ms", "gpu0/energy_j"


def load_at_most(rows, folder):
    return load_run(str(folder), THOROUGH._replace(rows=RowLimit(rows=rows, bytes=2**20)))


def totals_of(rows):
    """The `totals` that a writer stores in run.json for these rows."""
    totals = schema.Totals()
    for row in rows:
        totals.add(schema.Row(**row), "trainer")
    return codec.to_dict(totals)


def test_a_rate_is_total_work_over_total_time(tmp_path):
    rows = [
        window(n, {STEP: ms, WAIT: 0, "throughput/samples_per_s": 32e3 / ms}) for n, ms in enumerate([900, 100, 300])
    ]

    summary = report(write_run(tmp_path, rows))["summary"]
    assert summary["samples_per_s"] == pytest.approx(2 * 32 / (0.1 + 0.3))
    assert summary["batch_ms"] == 200


def test_warm_up_and_traced_windows_are_left_out(tmp_path):
    times = [5000, 800, 400, *[100] * 9]
    rows = [window(n, {STEP: ms, WAIT: 0}) for n, ms in enumerate(times)]

    assert report(write_run(tmp_path, [*rows, window(12, {STEP: 700}, steady_batches=0)]))["summary"]["step_ms"] == 100


def test_rates_that_were_written_late_join_their_window(tmp_path):
    late = {"stage": "train", "step": 29, "metrics": {"flops/mfu": 0.5}}

    summary = report(write_run(tmp_path, [window(0), window(1), window(2), late]))["summary"]
    assert (summary["mfu"], summary["batch_ms"], summary["steps"]) == (0.5, 100, 30)


def test_energy_adds_up_over_resumes_and_leaves_testing_out_of_the_cost_of_a_sample(tmp_path):
    def evaluation(stage, joules):
        return {"stage": stage, "step": 0, "batches": 1, "metrics": {f"{stage}/{ENERGY}": joules}}

    first = [window(0, {ENERGY: 100}, samples=50), evaluation("val", 130), window(1, {ENERGY: 230}, samples=50)]
    resumed = [window(1, {ENERGY: 110}, samples=50), evaluation("val", 170)]

    summary = report(write_run(tmp_path, [*first, *resumed, evaluation("test", 600)]))["summary"]
    assert summary["energy_j"] == 230 + 170 + 600
    assert summary["energy_per_sample_j"] == pytest.approx((230 + 170) / 150)


def test_samples_that_were_counted_for_part_of_a_run_give_no_energy_a_sample(tmp_path):
    rows = [window(0, {ENERGY: 100}), window(1, {ENERGY: 200}, samples=50)]

    assert "energy_per_sample_j" not in report(write_run(tmp_path, rows))["summary"]


@pytest.mark.parametrize(("data_parallel_size", "cards_a_replica"), [(8, 1), (4, 2)])
def test_energy_a_sample_on_one_node_of_four(tmp_path, data_parallel_size, cards_a_replica):
    rows = [window(0, {ENERGY: 500, "gpu1/energy_j": 500}, samples=100, tokens=1000)]
    write_run(tmp_path, rows, world_size=8, data_parallel_size=data_parallel_size, devices=[CARD, {**CARD, "index": 1}])

    summary = report(tmp_path)["summary"]
    assert (summary["energy_j"], summary["energy_cards"]) == (1000, 2)
    assert summary["energy_per_sample_j"] == cards_a_replica * 500 / 100
    assert summary["energy_per_token_j"] == cards_a_replica * 500 / 1000


@pytest.mark.parametrize(("wait", "order"), [(60, ["input-bound", "host-bound"]), (20, ["host-bound", "input-bound"])])
def test_the_largest_gain_comes_first(tmp_path, wait, order):
    idle, busy = 90 - wait, 10
    changes = {WAIT: wait, STEP: idle + busy, "gpu0/utilization.gpu_pct": busy}

    found = findings(write_run(tmp_path, [window(n, changes) for n in range(6)]))
    assert list(found) == order
    assert found["input-bound"]["seconds_lost"] == pytest.approx(60 * wait / 1e3)
    assert found["input-bound"]["max_speedup"] == pytest.approx(100 / (100 - wait))
    assert found["host-bound"]["max_speedup"] == pytest.approx(100 / (100 - idle))


def test_a_card_that_idles_through_checkpoints_is_not_host_bound(tmp_path):
    rows = [window(n, {"gpu0/utilization.gpu_pct": 33}, time=1e9 + 3 * n) for n in range(6)]

    assert_quiet(write_run(tmp_path, rows), "host-bound")


def test_the_one_hot_card_of_a_node_is_named(tmp_path):
    hot = {"gpu1/throttle.thermal_pct": 100, "gpu1/clocks.sm_mhz": 700, "gpu1/temperature.gpu_c": 91}
    cards = {"cards": {"0": {"max_sm_clock_mhz": 1980}, "1": {"max_sm_clock_mhz": 1400}}}
    write_run(tmp_path, [window(n, hot) for n in range(4)], devices=[CARD, {**CARD, "index": 1}], nvml=cards)

    finding = findings(tmp_path)["thermal-throttling"]
    assert (finding["evidence"]["card"], finding["evidence"]["temperature_c"]) == (1, 91)
    assert finding["max_speedup"] == pytest.approx(100 / (1 + 99 / 2))  # Half the step, and all of the wait.


def test_a_reading_that_the_driver_lacks_is_given_as_the_reason(tmp_path):
    rows = [window(n, {"gpu0/utilization.gpu_pct": None}) for n in range(6)]
    write_run(tmp_path, rows, nvml={"cards": {"0": {"missing": {"gpu0/utilization.gpu_pct": "Not Supported"}}}})

    assert unchecked(tmp_path)["host-bound"] == "NVML gave no utilization.gpu_pct (Not Supported)"


def test_a_leak_is_followed_from_the_last_resume(tmp_path):
    def attempt(first):
        return [window(first + n, {"gpu0/torch.allocated_mib": 1000 + 50 * n}) for n in range(20)]

    evidence = findings(write_run(tmp_path, attempt(0) + attempt(15)))["memory-leak"]["evidence"]
    assert evidence["growth_mib_per_step"] == 5


def levels(folder, mib_at):
    def row(number):
        held = 1000 + mib_at(number)
        return window(number, {"gpu0/torch.allocated_mib": held, "gpu0/torch.peak_allocated_mib": held + 8000})

    return write_run(folder, map(row, range(101)))


@pytest.mark.parametrize("full_at", [70, 85])
def test_a_queue_that_has_filled_is_no_leak(tmp_path, full_at):
    assert_quiet(levels(tmp_path, lambda number: 10 * min(number, full_at)), "memory-leak")


@pytest.mark.parametrize(
    "mib_at",
    [lambda number: 200 * ((number - 1) // 20), lambda number: 10 * min(number, 96)],
    ids=["once an epoch", "a short pause"],
)
def test_a_leak_that_pauses_is_still_one(tmp_path, mib_at):
    assert "memory-leak" in findings(levels(tmp_path, mib_at))


def test_a_long_run_is_sampled_evenly_with_exact_totals_and_says_so(tmp_path):
    count = 10_000

    def rows():
        for n in range(count):
            metrics = {STEP: 100 + 100 * n / count, ENERGY: 7.0 * (n + 1)}
            yield {"stage": "train", "step": n, "batches": 1, "steady_batches": 1, "samples": n % 5, "metrics": metrics}

    run = load_at_most(2_000, write_run(tmp_path, rows()))

    summary = summarise(run)
    assert run.log.share_read == pytest.approx(2_000 / count, rel=0.1)
    assert any("evenly spread" in note for note in run.notes)
    assert summary["step_ms"] == pytest.approx(150, rel=0.005)
    assert (summary["steps"], summary["energy_j"]) == (count, 7 * count)
    assert summary["energy_per_sample_j"] == 7 / 2


@pytest.mark.parametrize("totals", ["stored", "absent", "damaged"])
def test_a_long_runs_totals_from_rows_as_the_callbacks_write_them(tmp_path, totals):
    monitor = MFUMonitor(peak_tflops=1, tokens_fn=lambda batch: 3 * len(batch))
    make_trainer(tmp_path, [monitor], log_every_n_steps=1).fit(Task(), Repeat(torch.ones(4, 8), 40))
    description = json.loads((path := tmp_path / "gpustats" / "run.json").read_text())
    changes = {"stored": {}, "absent": {"totals": None}, "damaged": {"totals": {"samples": 4, "until": "noon"}}}
    path.write_text(json.dumps(description | changes[totals]))

    log = load_at_most(8, tmp_path).log

    assert log.share_read < 0.5
    assert (log.totals.samples, log.totals.tokens) == (40 * 4, 40 * 4 * 3)


def test_rows_that_a_kill_kept_out_of_the_stored_totals_are_added(tmp_path):
    rows = [window(n, {ENERGY: 10.0 * (n + 1)}, samples=20) for n in range(300)]
    write_run(tmp_path, rows, totals=totals_of(rows[:200]))

    summary = summarise(load_at_most(50, tmp_path))
    assert (summary["steps"], summary["energy_j"], summary["energy_per_sample_j"]) == (3000, 3000, 10 / 20)


def test_the_peak_of_a_long_run_is_exact_though_its_row_is_not_read(tmp_path):
    training = [window(n, {"gpu0/torch.peak_allocated_mib": 9000 + n}) for n in range(301)]
    rows = [*training, *(window(400 + n, stage="test") for n in range(500))]

    run = load_at_most(50, write_run(tmp_path, rows, totals=totals_of(rows)))

    assert max(window.step for window in run.windows.all if window.batches) < 3009
    assert (summarise(run)["steps"], summarise(run)["peak_memory_mib"]) == (3010, 9300)


@pytest.mark.slow
def test_a_long_csv_is_sampled_evenly(tmp_path):
    count = 40_000
    rows = "".join(f"{100 + 100 * n / count:.4f},,{10 * n + 9}\n,0.25,{10 * n + 9}\n" for n in range(count))
    (tmp_path / "metrics.csv").write_text(f"{STEP},loss,step\n{rows}")

    result = report(tmp_path)
    assert result["run"]["share_read"] == pytest.approx(20_000 / (2 * count), rel=0.1)
    assert (result["summary"]["step_ms"], result["summary"]["steps"]) == (pytest.approx(150, rel=0.005), 10 * count)


#: A fit, three resumes and a test, by stage, first step and rows. Each row is ten steps and 10 J.
CALLS = [("train", 0, 7001), ("train", 69_000, 2), ("train", 69_000, 3), ("train", 69_000, 3003), ("test", 0, 530)]


@pytest.mark.parametrize("kind", ["stored totals", "no totals", "csv"])
def test_a_long_run_has_exact_totals_over_a_resume_and_a_test(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("lightning_gpustats._report.read.files._BLOCK_BYTES", 2**11)
    rows = [(stage, first + 10 * n + 9, 10.0 * (n + 1)) for stage, first, count in CALLS for n in range(count)]
    if kind == "csv":
        lines = (f"5,{j},,{step}\n" if stage == "train" else f",,{j},{step}\n" for stage, step, j in rows)
        (tmp_path / "metrics.csv").write_text(f"{STEP},{ENERGY},test/{ENERGY},step\n" + "".join(lines))
    else:
        counts = {"batches": 10, "steady_batches": 10, "samples": 20}
        rows = [{"stage": stage, "step": step, **counts, "metrics": {ENERGY: joules}} for stage, step, joules in rows]
        write_run(tmp_path, rows, totals=totals_of(rows) if kind == "stored totals" else None)

    run = load_at_most(400, tmp_path)

    summary = summarise(run)
    assert run.log.share_read < 0.1
    assert (summary["steps"], summary["energy_j"]) == (69_000 + 30_030, 70_010 + 20 + 30 + 30_030 + 5300)
    assert summary.get("energy_per_sample_j") == (None if kind == "csv" else 10 / 20)
