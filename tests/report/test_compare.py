import json
import re

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor
from tests.report.records import rows, store
from tests.report.support import budget, command, refusal, window, write_run
from tests.report.workloads import all_callbacks, fit_sleeping
from tests.support import Task, loader, make_trainer


def run(name, samples_per_s=100, peak_mib=9000, **description):
    changes = {"throughput/samples_per_s": samples_per_s, "gpu0/torch.peak_allocated_mib": peak_mib}
    return write_run(name, [window(number, changes) for number in range(6)], **description)


def test_a_loader_that_got_slow_fails_the_gate(tmp_path, clock):
    fast = fit_sleeping(tmp_path / "fast", 0.04, 0.0, callbacks=all_callbacks())
    slow = fit_sleeping(tmp_path / "slow", 0.04, 0.04, callbacks=all_callbacks())

    worse = command("compare", fast, slow, "--fail-below", "samples_per_s=0.9", "--json")
    result = json.loads(worse.out)
    assert (worse.status, result["passed"], result["findings"]["new"]) == (1, False, ["input-bound"])
    assert result["gates"][0]["ratio"] == pytest.approx(0.5, abs=0.01)
    better = command("compare", slow, fast, "--fail-below", "samples_per_s=0.9")
    assert better.status == 0
    assert "Gone in B: input-bound" in better.out


@pytest.mark.parametrize(
    ("gates", "status"),
    [
        (["samples_per_s=0.95"], 0),
        (["samples_per_s=0.951"], 1),
        (["throughput/samples_per_s=0.951"], 1),
        (["peak_memory_mib=0.9"], 0),
        (["peak_memory_mib=0.91"], 1),
        (["samples_per_s=0.9", "peak_memory_mib=0.91"], 1),
        (["gpu0/utilization.gpu_pct=1"], 0),
    ],
)
def test_a_ratio_below_one_is_always_worse(gates, status):
    result = command("compare", run("a"), run("b", 95, 10_000), *(f"--fail-below={gate}" for gate in gates))

    assert result.status == status
    assert ("FAIL" in result.out) == bool(status)


def test_the_table_shows_settings_and_figures_that_changed():
    out = command("compare", run("a", precision="32-true"), run("b", 150, 4500)).out

    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert out.startswith("B is 1.50x as fast as A")
    assert rows["precision"] == ["32-true", "bf16-mixed"]
    assert rows["samples_per_s"] == ["100", "150", "+50.0%", "better"]
    assert rows["peak_memory_mib"][-2:] == ["-50.0%", "better"]
    assert "world_size" not in rows


@pytest.mark.parametrize(("wait_ms", "is_worse"), [(0.05, False), (0.2, True)])
def test_a_few_microseconds_more_in_a_phase_are_not_called_worse(wait_ms, is_worse):
    a, b = (
        write_run(name, [window(number, {"batch_time/inter_step_ms": ms}) for number in range(6)])
        for name, ms in (("a", 0.01), ("b", wait_ms))
    )
    (row,) = [line for line in command("compare", a, b).out.splitlines() if line.startswith("wait_ms")]
    assert row.endswith("worse") == is_worse


def test_a_fault_that_could_not_be_checked_again_is_not_called_fixed():
    a = write_run("a", [window(number, {"batch_time/inter_step_ms": 90}) for number in range(6)])
    b = write_run("b", [window(number, {"batch_time/inter_step_ms": None}) for number in range(6)])

    findings = json.loads(command("compare", a, b, "--json").out)["findings"]
    assert (findings["fixed"], findings["unchecked"]) == ([], ["input-bound"])


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        ("mfu=0.9", "a has no mfu"),
        ("speed=0.9", "no metric 'speed'"),
        ("steps=0.9", "no metric 'steps'"),
        *((gate, "takes METRIC=RATIO") for gate in ("mfu", "0.9", "mfu=95%", "mfu=nan", "mfu=0", "mfu=inf")),
    ],
)
def test_a_gate_that_cannot_be_checked_does_not_pass(gate, cause):
    assert cause in refusal("compare", run("a"), run("b"), "--fail-below", gate)


@pytest.mark.parametrize(
    ("batch_size", "replicas", "verdict"),
    [
        (64, 1, "B is 1.60x as fast as A, in batches/s times the job's batch size, which went from 32 to 64."),
        (32, 4, "B is 3.20x as fast as A, in batches/s times the job's batch size, which went from 32 to 128."),
        (32, 1, "B is 20% slower than A, in batches/s."),
        (None, 1, "B is 20% slower than A, in batches/s."),
    ],
)
def test_fewer_but_larger_batches_are_not_called_slower(batch_size, replicas, verdict):
    a = write_run("a", map(window, range(6)), train_loaders=[{"batch_size": 32}])
    b = write_run(
        "b",
        [window(number, {"batch_time/intra_step_ms": 124.0}) for number in range(6)],
        train_loaders=[{"batch_size": batch_size}],
        world_size=replicas,
        data_parallel_size=replicas,
    )

    assert json.loads(command("compare", a, b, "--json").out)["verdict"] == verdict


def test_a_run_that_crashed_passes_no_gate():
    a, b = run("a"), run("b", 150, status="failed")

    assert "ended with an exception" in refusal("compare", a, b, "--fail-below=samples_per_s=0.95")
    assert command("compare", a, b).status == 0


def test_slow_checkpoints_fail_the_gates_on_the_wall_clock_and_are_named():
    a, b = (
        run("a", time_budget=budget(training=6, data=0.1)),
        run("b", time_budget=budget(training=6.05, checkpoints=18)),
    )

    result = json.loads(command("compare", a, b, "--json").out)
    assert result["verdict"] == (
        "B took 3.9x as long as A, 24.1 s against 6.10 s: checkpoints +18.0 s. In steady steps, B is as fast as A, "
        "within 2%, in samples/s."
    )
    assert command("compare", b, a).out.startswith("B took 75% less time than A, 6.10 s against 24.1 s")
    assert result["buckets"] == {"checkpoints": {"a": 0, "b": 18}}
    assert ["checkpoints", "0", "ms", "18.0", "s", "+18.0", "s"] in map(
        str.split, command("compare", a, b).out.splitlines()
    )
    for gate in ("duration_s=0.9", "goodput=0.9", "time/goodput=0.9"):
        assert [command("compare", *pair, "--fail-below", gate).status for pair in ((a, b), (b, a))] == [1, 0]


def judgements(a, b):
    lines = map(str.split, command("compare", a, b).out.splitlines())
    return {words[0]: words[-1] for words in lines if words[-1:] in (["better"], ["worse"])}


def test_a_shorter_run_is_not_a_faster_one():
    a = run("a", time_budget=budget(training=6))
    b = write_run("b", map(window, range(3)), time_budget=budget(training=3))

    assert command("compare", a, b).out.startswith("B took 3.00 s for 30 steps, and A 6.00 s for 60 steps")
    assert "duration_s" not in judgements(a, b)
    assert "fewer steps" in refusal("compare", a, b, "--fail-below=duration_s=0.9")


@pytest.mark.parametrize(("utilization", "judged"), [(40, (None, None)), (98, ("better", "worse"))])
def test_less_power_is_better_only_under_the_same_load(utilization, judged):
    def drawing(name, watts, busy):
        return write_run(
            name, [window(n, {"gpu0/power.draw_w": watts, "gpu0/utilization.gpu_pct": busy}) for n in range(6)]
        )

    a, b = drawing("a", 700, 98), drawing("b", 300, utilization)

    assert (judgements(a, b).get("power_w"), judgements(b, a).get("power_w")) == judged


def compared_models(a, b):
    for name, description in (("a", a), ("b", b)):
        store(name, rows(), **description)
    result = json.loads(command("compare", "a", "b", "--json").out)
    assert " ".join(command("compare", "a", "b").out.split()).startswith(result["verdict"])
    return result


@pytest.mark.parametrize(
    ("a", "b", "how"),
    [
        ({"model": "Small"}, {"model": "Large"}, "A is Small, and B is Large"),
        (
            {"model_checksum": "1"},
            {"model_checksum": "2", "parameters": 5},
            "their parameters have other names or shapes",
        ),
        ({"model_checksum": "1", "parameters": 5}, {"model_checksum": "2", "parameters": 5}, None),
        ({"model_checksum": "1", "parameters": 5}, {"model_checksum": "2", "strategy": "FSDPStrategy"}, None),
        ({"model": "Small", "parameters": 5}, {}, None),
    ],
    ids=["class", "older run", "compiled", "sharded", "unknown"],
)
def test_the_verdict_begins_by_saying_that_the_models_differ(a, b, how):
    result = compared_models(a, b)

    assert result["models_differ"] is (how is not None)
    assert result["verdict"].startswith(f"The models differ: {how}. B is as fast" if how else "B is as fast")


def test_two_sizes_of_one_class_are_different_models():
    for name, width in (("a", 200), ("b", 4)):
        model = Task(torch.nn.Linear(8, width))
        model.save_hyperparameters({"width": width, "lr": 0.1})
        make_trainer(name, [GPUStatsMonitor()]).fit(model, loader(10))

    result = json.loads(command("compare", "a", "b", "--json").out)
    assert result["verdict"].startswith("The models differ: A has 1,800 parameters, and B 36. ")
    assert result["hyperparameters"] == {"width": {"a": 200, "b": 4}}
    assert re.search(r"\nwidth +200 +4\n", command("compare", "a", "b").out)
