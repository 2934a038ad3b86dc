"""When a run gets an all-clear, what is said of checks that could not be made, and `slowdown`."""

import random
import time

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from lightning_gpustats._format import schema
from tests.report.records import budget, rows, store
from tests.report.support import assert_quiet, command, findings, report, unchecked
from tests.report.workloads import Scripted
from tests.support import Repeat, Task, loader, make_trainer

STEP, WAIT, FORWARD = "batch_time/intra_step_ms", "batch_time/inter_step_ms", "batch_time/forward_ms"


@pytest.mark.parametrize(
    ("status", "seconds", "start"),
    [
        ("finished", {"training": 81, "startup": 19}, "Nothing"),
        (
            "finished",
            {"training": 79, "startup": 15, "other": 6},
            "Only 79% of the run's 1.67 min was training; the largest other part is startup",
        ),
        ("finished", {"training": 50, "restarts": 50}, "Only 50%"),
        ("finished", None, "No fault shows in the logged steps"),
        ("running", {"training": 100}, "The run has not finished; its last step was"),
        ("interrupted", {"training": 100}, "The run was interrupted after step 79"),
        ("unknown", {"training": 100}, "The run's end was not recorded"),
        ("failed", {"training": 100}, "The run failed"),
    ],
)
def test_only_a_finished_run_with_high_goodput_gets_an_all_clear(tmp_path, status, seconds, start):
    store(tmp_path, rows(count=8), status=status, time_budget=seconds and budget(**seconds))

    assert report(tmp_path)["verdict"].startswith(start)
    command("report", tmp_path, "--html", "page.html")
    assert ('<h1 class="good">' in (tmp_path / "page.html").read_text()) == (start == "Nothing")


@pytest.mark.parametrize("mfu", [0.99, 1.3])
def test_an_mfu_above_one_carries_its_caveat_everywhere(tmp_path, mfu):
    store(tmp_path, rows({"flops/mfu": mfu}, count=4), flops=schema.Flops(peak_source="measured"))

    text = command("report", tmp_path, "--html", "page.html").out
    shown = [
        "too high to be right" in text,
        "too high to be right" in (tmp_path / "page.html").read_text(),
        any("the measured peak is too low" in note for note in report(tmp_path)["notes"]),
    ]
    assert shown == [mfu > 1] * 3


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
    [(21, "The run stood still for 21.0 s of its 1.67 min, at step 40 in forward."), (19, "Nothing")],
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

    assert ("counted in 12 steps; MFUMonitor(flops_per_batch=" in report(tmp_path)["verdict"]) == is_told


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
