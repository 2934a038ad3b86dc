"""The benchmarks measure what they say: each finds a cost that was planted, at a size that takes little time."""

import importlib
import re
import threading
import time

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks import hook_time, own_loop, ranks, report_scale, sampler_load, short_run, soak, trace_files, whole_run
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.harness import MLP, Spread, Workload, interleave, verdict
from benchmarks.in_turns import train_in_turns
from tests.support import ROOT


def sleeping(seconds):
    return lambda *_: time.sleep(seconds)


def test_rounds_alternate_their_order():
    order = []
    results = interleave({name: lambda name=name: order.append(name) or len(order) for name in "abc"}, 3)
    assert "".join(order) == "abccbaabc"
    assert results == {"a": [1, 6, 7], "b": [2, 5, 8], "c": [3, 4, 9]}


def test_a_ratio_is_taken_within_each_round_and_a_miss_is_called_one():
    ratio = Spread.of_ratios([2, 30, 400], [1, 10, 100])
    assert f"{ratio:.1f}" == "3.0 (2.0 to 4.0)"
    assert [verdict(ratio, limit) for limit in (3, 2, 1)] == [
        "target 3: met",
        "target 2: MISSED, though within the spread",
        "target 1: MISSED",
    ]


def test_hook_time_is_the_time_in_hooks_and_not_in_loading(clock):
    slow = LambdaCallback(on_before_backward=sleeping(0.002), on_train_batch_end=sleeping(0.003))
    times = hook_time.time_steps(Workload("cpu", 10, loading_s=1.0), [slow])
    assert times.mean_us == pytest.approx(5000, rel=0.01)


def test_hook_time_includes_what_our_own_steps_lose_inside_the_model(clock, monkeypatch):
    """The first step is counted and the third is traced. The sixth is slow too, but not through us."""
    step = MLP.training_step

    def uneven(module, batch, number):
        time.sleep(0.011 if number in (0, 2, 5) else 0.001)
        return step(module, batch, number)

    monkeypatch.setattr(MLP, "training_step", uneven)
    times = hook_time.time_steps(Workload("cpu", 20), CONTENDERS[OURS]())
    assert {0, 2} <= set(times.observed)
    assert times.mean_us == pytest.approx(2 * 10_000 / 20, rel=0.02)


def test_a_plain_loop_is_timed_by_the_step(clock):
    for is_monitored in (False, True):
        us = own_loop.us_a_step(Workload("cpu", 10, loading_s=0.1), is_monitored=is_monitored)
        assert us == pytest.approx(100_000, rel=0.01)


def test_runs_that_take_turns_are_each_charged_their_own_time(monkeypatch):
    now = [0.0]

    def spend(*_):
        now[0] += 1

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    contenders = {"idle": list, "slow": lambda: [LambdaCallback(on_train_batch_end=spend)]}
    assert train_in_turns(Workload("cpu", 12), contenders) == {"idle": 0, "slow": 12}


@pytest.mark.slow
def test_the_soak_notices_threads_that_pile_up(capsys):
    done = threading.Event()
    try:
        leak = LambdaCallback(on_train_batch_start=lambda *_: threading.Thread(target=done.wait).start())
        assert not soak.stays_flat([leak], 10)
    finally:
        done.set()
    assert re.search(r"^Grew: .*threads", capsys.readouterr().out, re.MULTILINE)


def test_many_ranks_give_as_many_keys_as_few(capsys, monkeypatch):
    """Eleven figures have a minimum, a mean and a maximum, and seven more keys are about the ranks."""
    monkeypatch.setattr(ranks, "WORLD_SIZES", (8, 64))
    ranks.main()
    assert re.findall(r"(\d+) ranks +(\d+) keys", capsys.readouterr().out) == [("8", "40"), ("64", "40")]


@pytest.mark.slow
def test_the_synthetic_long_run_has_the_figures_that_its_benchmark_expects(tmp_path):
    errors = {name: (value, most) for name, value, most in report_scale.figures(tmp_path, 2000) if "error" in name}
    assert len(errors) == 5
    assert [name for name, (value, most) in errors.items() if value >= most] == []


@pytest.mark.slow
def test_the_synthetic_trace_has_the_matmul_time_that_its_benchmark_expects(tmp_path):
    expected_ms = trace_files.write_synthetic(tmp_path / "trace.json.gz", 2000)
    profile, *_ = trace_files.run(tmp_path / "trace.json.gz", None)
    assert profile["kinds_ms"]["products"] == pytest.approx(expected_ms)


@pytest.mark.simulator
def test_syncs_are_counted(monkeypatch):
    waits = LambdaCallback(on_train_batch_end=lambda _, __, outputs, *___: outputs["loss"].item())
    monkeypatch.setitem(CONTENDERS, OURS, lambda: [waits])
    assert whole_run.count_syncs(Workload("cuda", 7)) == 7


@pytest.mark.simulator
def test_the_samplers_load_is_a_share_of_one_core():
    assert 0 < sampler_load.measure(300, 1)["core_pct"].median < 100


@pytest.mark.slow
def test_every_benchmark_that_make_runs_can_start():
    """They reach into private modules, so a move there can break one that no other test imports."""
    makefile = (ROOT / "Makefile").read_text()
    names = re.findall(r"benchmarks\.(\w+)", makefile) + re.findall(r"\w+", re.search(r"name in ([^;]*)", makefile)[1])
    scripts = [path.stem for path in (ROOT / "benchmarks").glob("*.py") if '"__main__"' in path.read_text()]
    assert sorted(importlib.import_module(f"benchmarks.{name}").__name__ for name in names) == sorted(
        f"benchmarks.{name}" for name in scripts
    )


@pytest.mark.slow
def test_a_short_run_bears_our_imports_which_the_monitoring_bucket_cannot_see():
    """The run without us is two tiny steps."""
    result = short_run.compare(short_run.Plan("mlp", turns=2, steps_a_turn=1))
    assert 0 < result.monitoring < 1 - 1 / result.ratio
    assert result.once_imported < result.ratio
