"""When a run gets an all-clear, what is said of checks that could not be made, and `slowdown`."""

import random
import time

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from lightning_gpustats._format import schema
from lightning_gpustats._report.read.summary import ABOVE_PEAK
from tests.report.records import budget, rows, store
from tests.report.support import assert_quiet, command, findings, report, unchecked
from tests.report.workloads import Scripted
from tests.support import Repeat, Task, loader, make_trainer

STEP, WAIT, FORWARD = "batch_time/intra_step_ms", "batch_time/inter_step_ms", "batch_time/forward_ms"


ALL_CLEAR, AS_CHECKED = "Nothing needs changing.", "Nothing that could be checked needs changing."


@pytest.mark.parametrize(
    ("status", "seconds", "verdict"),
    [
        ("finished", {"training": 2.7, "startup": 0.8}, ALL_CLEAR),
        ("finished", {"training": 8, "startup": 20, "compilation": 50, "monitoring": 5}, ALL_CLEAR),
        ("finished", {"training": 810, "startup": 190}, ALL_CLEAR),
        (
            "finished",
            {"training": 400, "startup": 600},
            "Starting up takes much of the run: up to 2.5x faster if fixed.",
        ),
        ("finished", {"training": 6, "ranks": 2}, "Rank 0 waits for the other ranks: up to 1.33x faster if fixed."),
        ("finished", None, AS_CHECKED),
        ("running", {"training": 100}, AS_CHECKED),
        ("interrupted", {"training": 100}, "Nothing needed changing until the run was interrupted after step 79."),
        ("unknown", {"training": 100}, AS_CHECKED),
        ("failed", {"training": 100}, "The run failed with an exception at or after step 79."),
    ],
)
def test_the_verdict_is_the_thing_to_change_or_that_there_is_none(tmp_path, status, seconds, verdict):
    store(tmp_path, rows(count=8), status=status, time_budget=seconds and budget(**seconds))

    assert report(tmp_path)["verdict"] == verdict
    command("report", tmp_path, "--html", "page.html")
    assert ('<h1 class="good">' in (tmp_path / "page.html").read_text()) == (verdict == ALL_CLEAR)


def test_a_live_run_is_judged_so_far(tmp_path):
    store(tmp_path, rows(), schema.Heartbeat(time=time.time()), status="running", time_budget=budget(training=10))

    assert report(tmp_path)["verdict"] == "Nothing needs changing so far."


@pytest.mark.parametrize(
    ("busy_pct", "verdict"),
    [(1, "Train for more steps, or log more often: this run is too short to judge."), (95, AS_CHECKED)],
)
def test_a_run_whose_gpu_could_not_be_judged_gets_no_all_clear(tmp_path, busy_pct, verdict):
    store(tmp_path, rows({"gpu0/utilization.gpu_pct": busy_pct}, count=2), time_budget=budget(training=2))

    assert report(tmp_path)["verdict"] == verdict


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gpu_that_may_be_waiting_for_another_rank_is_told_how_to_find_out(tmp_path, ranks):
    store(tmp_path, rows({"gpu0/utilization.gpu_pct": 10}), world_size=ranks, time_budget=budget(training=10))

    finding = findings(tmp_path)["host-bound"]
    said = ["a slower rank" in finding["explanation"], "all_ranks=True" in finding["advice"][0]]
    assert [*said, "Not checked for straggler" in command("report", tmp_path).out] == [ranks > 1] * 3


def test_idle_time_names_the_wait_for_other_ranks_that_it_leaves_out(tmp_path):
    store(tmp_path, rows({"gpu0/utilization.gpu_pct": 9, "ranks/slowest": 1, "ranks/slowest_lag_ms": 40}), world_size=2)

    explanation = findings(tmp_path)["host-bound"]["explanation"]
    assert explanation.startswith(
        "Inside steps, beyond 40.0 ms of waiting for other ranks, it runs no kernel for 50.0 ms of each 100 ms batch"
    )


@pytest.mark.parametrize("mfu", [0.9, 3.7])
def test_a_comparison_neither_praises_nor_passes_an_mfu_above_the_peak(mfu):
    a = store("a", rows({"flops/mfu": 0.3}))
    b = store("b", rows({"flops/mfu": mfu}))

    [line] = [line for line in command("compare", a, b).out.splitlines() if line.startswith("mfu")]
    assert line.endswith(ABOVE_PEAK if mfu > 1 else "better")
    assert command("compare", a, b, "--fail-below", "mfu=0.95").status == (2 if mfu > 1 else 0)


def test_a_suggestion_is_no_verdict(tmp_path):
    result = report(store(tmp_path, rows({"flops/mfu": 0.001}), time_budget=budget(training=10)))

    assert (result["verdict"], [finding["id"] for finding in result["findings"]]) == (ALL_CLEAR, ["low-mfu"])


@pytest.mark.parametrize("key", ["flops/mfu", "flops/hfu"])
@pytest.mark.parametrize(("usual", "highest"), [(0.99, 0.99), (1.3, 1.3), (0.5, 1.3)])
def test_a_row_above_the_peak_is_flagged_even_if_the_mean_is_below(tmp_path, key, usual, highest):
    logged = rows(lambda number: {"flops/mfu": 0.5, key: highest if number == 6 else usual})
    store(tmp_path, logged, flops=schema.Flops(peak_source="measured"))

    [compute] = [line for line in command("report", tmp_path).out.splitlines() if line.startswith("Compute")]
    noted = any(
        "130% of the peak" in note and "the measured peak is too low" in note for note in report(tmp_path)["notes"]
    )
    assert [ABOVE_PEAK in compute, noted] == [highest > 1] * 2


@pytest.mark.parametrize(
    ("metrics", "flag"),
    [
        ({"flops/tflops": 200, "flops/peak_tflops": 100}, f"100 TFLOP/s, {ABOVE_PEAK}"),
        ({"flops/mfu": 0.9, "flops/hfu": 1.2}, f"MFU or HFU reached 120%: {ABOVE_PEAK}"),
        ({"flops/tflops": 100, "flops/peak_tflops": 100}, None),
    ],
)
def test_every_view_agrees_on_what_is_above_the_peak(tmp_path, metrics, flag):
    run, other = store("run", rows(metrics)), store("other", rows(), run="other")

    text = " ".join(command("report", run, "--html", "page.html").out.split())
    views = [
        text,
        (tmp_path / "page.html").read_text().partition('id="summary"')[2].partition("</section>")[0],
        command("compare", other, run).out,
        " ".join(command("runs", run, "--sort", "mfu" if "flops/mfu" in metrics else "tflops").out.split()),
    ]
    assert [ABOVE_PEAK in view for view in views] == [flag is not None] * 4
    assert ("which cannot be right" in text) == (flag is not None)
    assert flag is None or flag in text


@pytest.mark.parametrize(
    ("seconds", "found"),
    [
        ({"training": 30, "ranks": 30, "startup": 40}, ("ranks", "warning")),
        ({"training": 300, "ranks": 300, "startup": 400}, ("ranks", "warning")),
        ({"training": 200, "compilation": 70}, ("compilation", "info")),
        ({"training": 200, "compilation": 210}, ("compilation", "warning")),
        ({"training": 200, "startup": 190}, ("startup", "info")),
        ({"training": 200, "restarts": 3600}, ("restarts", "info")),
    ],
)
def test_a_cost_that_is_paid_once_hides_no_fault_and_is_none_unless_it_is_most_of_the_run(tmp_path, seconds, found):
    store(tmp_path, rows(count=8), time_budget=budget(**seconds))

    finding = findings(tmp_path)["lost-time"]
    assert (finding["evidence"]["bucket"], finding["severity"]) == found
    assert report(tmp_path)["verdict"].startswith("Nothing") == (found[1] == "info")


@pytest.mark.parametrize("fails", [False, True])
def test_what_was_not_checked_takes_one_line(tmp_path, fails):
    logged = rows()
    for row in logged:
        row.metrics = {"throughput/batches_per_s": 10}
    store(tmp_path, logged, status="failed" if fails else "finished")

    [line] = [
        line for line in command("report", tmp_path).out.splitlines() if "Not checked" in line or "--json" in line
    ]
    assert line.endswith(f": add GPUStatsMonitor(). --json lists {len(unchecked(tmp_path)) - 1} more.")


def test_the_duration_of_a_bare_csv_file_ends_at_its_last_row(tmp_path, clock):
    model = Scripted(lambda *_: time.sleep(0.1))
    model.teardown = lambda stage: time.sleep(0.5)
    make_trainer(tmp_path, [GPUStatsMonitor(keys="all")]).fit(model, Repeat(torch.ones(4, 8), 20))

    assert "Duration    2.50 s: training 80%, startup 20%" in command("report", tmp_path).out
    assert "Duration    2.00 s up to the last logged row: " in command("report", tmp_path / "metrics.csv").out
    assert [report(path)["run"]["ends_at_last_row"] for path in (tmp_path, tmp_path / "metrics.csv")] == [False, True]


def test_a_check_that_was_switched_off_says_so_also_for_a_subclass(tmp_path):
    class Mine(GPUStatsMonitor):
        pass

    make_trainer(tmp_path, [Mine(inter_step_time=False)]).fit(Task(), loader(30))

    assert unchecked(tmp_path)["input-bound"] == "GPUStatsMonitor was given inter_step_time=False"


def test_the_csv_of_a_cpu_run_is_not_told_to_add_the_callback_that_wrote_it(tmp_path):
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), loader(30))

    assert "add GPUStatsMonitor()" not in unchecked(tmp_path / "metrics.csv").values()


def test_many_steps_in_too_short_a_time_are_not_called_too_few(tmp_path):
    store(tmp_path, rows({STEP: 1}, count=30))

    assert "needs 2 s" in unchecked(tmp_path)["host-bound"]


def paced(folder, step_ms, more=lambda number: {}):
    """41 windows of ten batches, of which the first is warm-up."""
    return store(folder, rows(lambda n: {STEP: step_ms(n), WAIT: 0, **more(n)}, count=41))


@pytest.mark.parametrize("part", ["forward", "the time between steps"])
def test_a_slowdown_gives_its_part_and_the_seconds_that_it_lost(tmp_path, part):
    def extra(number):
        return 60 * (number > 20)

    if part == "forward":
        paced(tmp_path, lambda n: 100 + extra(n), lambda n: {FORWARD: 30 + extra(n)})
    else:
        paced(tmp_path, lambda n: 100, lambda n: {WAIT: extra(n)})

    finding = findings(tmp_path)["slowdown"]
    assert finding["evidence"] == {"first_ms": 100, "last_ms": 160, "part": part}
    assert (finding["seconds_lost"], finding["max_speedup"]) == pytest.approx((200 * 0.06, 1.3))


@pytest.mark.parametrize(
    ("step_ms", "more"),
    [
        (lambda n: 100 + 20 * (n > 20), lambda n: {}),
        (lambda n: 100 + 900 * (n == 39), lambda n: {}),
        (lambda n: 200 - 2 * n, lambda n: {}),
        (lambda n: 100 + 5 * n, lambda n: {"flops/per_batch": 1e12 * (100 + 5 * n)}),
    ],
    ids=["a little", "one hiccup", "faster", "more work"],
)
def test_what_is_no_slowdown(tmp_path, step_ms, more):
    assert_quiet(paced(tmp_path, step_ms, more), "slowdown")


def test_noise_is_no_slowdown(tmp_path):
    for seed in range(30):
        noise = random.Random(seed)
        assert_quiet(paced(tmp_path, lambda n, noise=noise: noise.uniform(70, 130)), "slowdown")


def test_a_falling_clock_is_not_blamed_on_the_users_code(tmp_path):
    paced(tmp_path, lambda n: 200 if n > 20 else 100, lambda n: {"gpu0/clocks.sm_mhz": 990 if n > 20 else 1980})

    assert findings(tmp_path)["slowdown"]["advice"] == [
        "The card's clock fell from 1,980 to 990 MHz: check its cooling and power cap."
    ]


def test_a_real_run_whose_forward_gets_slower(tmp_path, clock):
    model = Scripted(lambda _, index: time.sleep(0.003 * index))
    make_trainer(tmp_path, [GPUStatsMonitor(), MFUMonitor()], log_every_n_steps=4).fit(
        model, Repeat(torch.ones(4, 8), 50)
    )

    rule, finding = next(iter(findings(tmp_path).items()))
    assert (rule, finding["evidence"]["part"]) == ("slowdown", "forward")


@pytest.mark.parametrize(
    ("stood_s", "start"),
    [(21, "The run stood still at step 40, in forward: up to 1.27x"), (19, "Nothing")],
)
def test_a_long_stall_inside_a_step_takes_the_all_clear_away(tmp_path, stood_s, start):
    stall = schema.Stall(step=40, phase="forward", since=50, resumed=50 + stood_s)
    store(tmp_path, rows(count=8), stall, time_budget=budget(training=100))

    result = report(tmp_path)
    assert result["verdict"].startswith(start)
    assert "gpustats/stall-rank0.json" in result["notes"][0]


@pytest.mark.parametrize(
    ("loop", "unmarked_s", "is_told"), [("plain", 25, True), ("plain", 15, False), ("trainer", 25, False)]
)
def test_a_loop_that_loses_unmarked_time_between_epochs_is_told_of_sections(tmp_path, loop, unmarked_s, is_told):
    seconds = budget(training=100 - unmarked_s, data=unmarked_s - 10, other=10)
    store(tmp_path, rows(count=8), loop=loop, time_budget=seconds)

    assert any("run.section()" in note for note in report(tmp_path)["notes"]) == is_told


@pytest.mark.parametrize(
    ("bucket", "counted", "is_told"), [("monitoring", 12, True), ("monitoring", 0, False), ("startup", 12, False)]
)
def test_a_run_that_counting_held_up_is_told_how_to_avoid_it(tmp_path, bucket, counted, is_told):
    seconds = budget(training=40, **{bucket: 60})
    store(tmp_path, rows(count=8), time_budget=seconds, flops=schema.Flops(counted_steps=counted))

    assert ("MFUMonitor(flops_per_batch=" in findings(tmp_path)["lost-time"]["advice"][0]) == is_told


@pytest.mark.parametrize("bucket", ["evaluation", "checkpoints", "hooks"])
@pytest.mark.parametrize(("count", "found"), [(0, 1), (8, 2)])
def test_a_run_that_failed_before_its_first_row_gets_no_advice_on_speed(tmp_path, bucket, count, found):
    store(tmp_path, rows(count=count), status="failed", time_budget=budget(startup=10, **{bucket: 90}))

    assert len(findings(tmp_path).keys() & {"failed", "slow-evaluation", "slow-checkpoints", "slow-hook"}) == found


@pytest.mark.parametrize(("loop", "is_told"), [("plain", True), ("fabric", True), ("trainer", False)])
def test_slow_logging_in_a_loop_may_be_the_loops_own(tmp_path, loop, is_told):
    store(tmp_path, rows(count=8), loop=loop, time_budget=budget(training=60, logging=40))

    assert ('run.section("logging")' in findings(tmp_path)["slow-hook"]["advice"][0]) == is_told


@pytest.mark.parametrize(("loop", "is_told"), [("plain", True), ("trainer", False)])
def test_a_wait_for_data_in_a_loop_says_at_once_that_it_may_be_unmarked_work(tmp_path, loop, is_told):
    store(tmp_path, rows({WAIT: 99}), loop=loop)

    assert ("run.section()" in findings(tmp_path)["input-bound"]["explanation"]) == is_told


def test_ranks_whose_strategy_is_not_known_are_shown_without_one():
    assert "2 ranks, bf16-mixed" in " ".join(command("report", store("run", rows(), world_size=2)).out.split())
