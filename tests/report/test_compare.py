import json
import re
import runpy

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor
from tests.report.records import rows, store
from tests.report.sampled import frame, stack, store_stacks
from tests.report.support import budget, command, refusal, window, write_run
from tests.report.workloads import Batches, Scripted, all_callbacks, fit_sleeping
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

    assert command("compare", a, b).out.startswith("B took 3.00 s for 30 steps, and A 6.00 s for 60 steps. ")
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


# Which lines changed. In a run of 100 batches, a second is 10 ms a batch.


def changed_lines(a, b):
    lines = json.loads(command("compare", a, b, "--json").out)["lines"]
    return lines and [
        (line["change"], *(line[side] and (line[side]["line"], round(line[f"{side}_ms"], 6)) for side in "ab"))
        for line in lines
    ]


def sleeps(line, seconds, function="step", file="/a/train.py", inside="time.sleep", **fields):
    return stack(seconds, frame(function, line, file), inside=inside, **fields)


def test_lines_are_gone_new_dearer_or_cheaper_whatever_their_numbers_and_folder(tmp_path):
    before = [sleeps(5, 4, inside="np.sort"), sleeps(6, 2, inside="np.sin"), sleeps(7, 3), sleeps(8, 2, inside="open")]
    after = [(16, 5, "np.sin"), (17, 1, "time.sleep"), (18, 2, "open"), (19, 3.5, "json.dumps")]
    a = store_stacks(tmp_path / "a", before)
    b = store_stacks(tmp_path / "b", [sleeps(line, s, file="/b/train.py", inside=call) for line, s, call in after])

    assert changed_lines(a, b) == [
        ("gone", (5, 40), None),
        ("new", None, (19, 35)),
        ("dearer", (6, 20), (16, 50)),
        ("cheaper", (7, 30), (17, 10)),
    ]
    table = command("compare", a, b).out.partition("Lines, a batch")[2].partition("\n\n")[0]
    assert [" ".join(row.split()) for row in table.splitlines()[1:]] == [
        "step (train.py:5) 40.0 ms - -40.0 ms gone np.sort",
        "step (train.py:19) - 35.0 ms +35.0 ms new json.dumps",
        "step (train.py:16) 20.0 ms 50.0 ms +30.0 ms dearer np.sin",
        "step (train.py:17) 30.0 ms 10.0 ms -20.0 ms cheaper time.sleep",
    ]


def test_a_line_that_moved_onto_the_number_of_another_with_the_same_call_is_not_taken_for_it(tmp_path):
    a = store_stacks(tmp_path / "a", [sleeps(5, 2), sleeps(6, 6)])
    b = store_stacks(tmp_path / "b", [sleeps(line, s, file="/b/copy.py") for line, s in [(5, 4), (6, 2), (7, 6)]])

    assert changed_lines(a, b) == [("new", None, (5, 40))]


def test_a_line_whose_call_was_edited_is_the_same_line(tmp_path):
    a = store_stacks(tmp_path / "a", [stack(5), sleeps(5, 5, inside="list.index")])
    b = store_stacks(tmp_path / "b", [stack(5), sleeps(5, 1, inside="dict.get")])

    assert changed_lines(a, b) == [("cheaper", (5, 50), (5, 10))]


@pytest.mark.parametrize(
    ("a_s", "b_s", "rest_s", "period_s", "is_listed"),
    [
        pytest.param(1, 2, 7, 0.01, True, id="100 samples against 200"),
        pytest.param(1, 2, 7, 0.1, False, id="10 samples against 20"),
        pytest.param(1, 1.4, 9, 1e-5, True, id="29% of the line"),
        pytest.param(2, 2.4, 8, 1e-5, False, id="17% of the line"),
        pytest.param(0.1, 0.4, 10, 1e-5, True, id="2.9% of the batch"),
        pytest.param(0.1, 0.29, 10, 1e-5, False, id="1.8% of the batch"),
        pytest.param(10, 15, 0.1, 0.01, True, id="nearly the whole batch"),
    ],
)
def test_a_change_must_be_notable_and_beyond_the_noise(tmp_path, a_s, b_s, rest_s, period_s, is_listed):
    a, b = (
        store_stacks(tmp_path / name, [stack(rest_s, period_s=period_s), sleeps(5, seconds, period_s=period_s)])
        for name, seconds in [("a", a_s), ("b", b_s)]
    )

    assert changed_lines(a, b) == [("dearer", (5, 10 * a_s), (5, 10 * b_s))] * is_listed
    assert ("Lines, a batch" in command("compare", a, b).out) == is_listed


@pytest.mark.parametrize("batches", [100, 200], ids=["a slower machine", "a longer run"])
def test_twice_the_time_everywhere_changes_no_line(tmp_path, batches):
    a = store_stacks(tmp_path / "a", [stack(6), sleeps(5, 4)])
    b = store_stacks(tmp_path / "b", [stack(12), sleeps(5, 8)], batches=batches)

    assert changed_lines(a, b) == []


def test_nothing_is_claimed_if_a_run_has_no_stacks(tmp_path):
    sampled, old = store_stacks(tmp_path / "a", [sleeps(5, 10)]), run(tmp_path / "b")

    assert (changed_lines(sampled, old), changed_lines(old, sampled)) == (None, None)
    assert "train.py" not in command("compare", sampled, old).out


def test_on_a_gpu_a_line_costs_what_the_gpu_waited_if_that_is_known(tmp_path):
    idle, busy, unknown = (store_stacks(tmp_path / str(pct), [sleeps(5, 10)], "cuda", pct) for pct in (40, 100, None))

    assert changed_lines(idle, busy) == [("cheaper", (5, 60), (5, 0))]
    assert changed_lines(idle, unknown) == []


def test_a_line_that_moved_into_workers_is_cheaper_and_not_gone_even_if_they_were_not_sampled(tmp_path):
    waiting = [stack(4), stack(2, bucket="data", doing="workers")]
    alone = store_stacks(tmp_path / "alone", [stack(4), sleeps(5, 8, bucket="data")])
    forked = store_stacks(tmp_path / "forked", [*waiting, sleeps(5, 8, bucket="data", process="worker")])

    assert changed_lines(alone, forked) == [("cheaper", (5, 80), (5, 20))]
    assert changed_lines(alone, store_stacks(tmp_path / "spawned", waiting)) == []


SCRIPT = """\
import time
{lines_above}
def prepare():
    time.sleep(0.03)
def step(module, index):
    prepare()
    {slow_line}
"""


@pytest.mark.slow
def test_a_trainer_s_run_of_an_edited_script_shows_only_the_line_that_was_added(tmp_path):
    for name, lines_above, slow_line in [("a", "", "pass"), ("b", "\n" * 10, "time.sleep(0.06)")]:
        (script := tmp_path / name / "train.py").parent.mkdir()
        script.write_text(SCRIPT.format(lines_above=lines_above, slow_line=slow_line))
        model = Scripted(runpy.run_path(str(script))["step"])
        make_trainer(script.parent, [GPUStatsMonitor()]).fit(model, Batches(lambda _: torch.ones(4, 8), 40))

    ((change, before, (line, ms)),) = changed_lines(tmp_path / "a", tmp_path / "b")
    assert (change, before, line) == ("new", None, 17)
    assert ms == pytest.approx(60, rel=0.4)
