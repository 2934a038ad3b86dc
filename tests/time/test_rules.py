"""The waterfall and the findings, from traces and runs whose every time is given."""

import json
import re

import pytest
from msgspec import structs

from lightning_gpustats._format import schema, units
from lightning_gpustats._profile.explain import explain_trace
from lightning_gpustats._report.read.summary import ABOVE_PEAK
from tests.report.records import budget, rows, stack, store
from tests.report.support import assert_quiet, command, findings, report
from tests.time.traces import ALL_REDUCE, TraceWriter


def traced_run(folder, trace, changes=(), rated_tflops=(), **description):
    """A run whose ordinary batches take 99 ms after a wait of 1 ms, but for `changes`."""
    folder.mkdir(exist_ok=True)
    profile = explain_trace(trace.write(folder / "trace.json"))
    profile = structs.replace(profile, step=10, rated_tflops=dict(rated_tflops))
    logged = rows(changes if callable(changes) else dict(changes), count=6)
    store(folder, logged, profile, **{"time_budget": budget(training=6), **description})
    with open(folder / "gpustats" / "time-rank0.jsonl", "a") as file:
        file.write('{"format_version": 1, "sp')  # As a run leaves it that is killed while it writes.
    return folder


def parts_of(folder):
    waterfall = report(folder)["waterfall"]
    return {part["name"]: part for part in [*waterfall["parts"], waterfall["rest"]]}


def one_step(head_ms=50):
    trace = TraceWriter()
    trace.copy("HtoD (Pinned -> Device)", 0.5)
    with trace.step(0):
        with trace.module("net.head"):
            trace.matmul(head_ms, sequence=0)
        trace.idle(500)  # The profiler's doing.
        with trace.module("net.norm"):
            trace.small(10)
            trace.copy("DtoD (Device -> Device)", 3)
        with trace.node("MmBackward0", 0), trace.module("net.body"):
            trace.matmul(20)
        trace.kernel(ALL_REDUCE, 6)
    return trace


def test_the_waterfall_goes_from_the_peak_to_the_mfu_with_ordinary_steps_idle_time(tmp_path):
    parts = parts_of(traced_run(tmp_path, one_step(), {"flops/mfu": 0.38}))
    assert {name: part["ms"] for name, part in parts.items()} == pytest.approx(
        {
            "outside_steps": 1,
            "idle": 10,
            "communication": 6,
            "copies": 3,
            "other_kernels": 10,
            "recomputation": 20,
            "products_below_peak": 12,
            "mfu": 38,
        }
    )
    assert [part["modules"][0]["name"] for part in parts.values() if part["modules"]] == [
        *("net.norm", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "net.norm", "net.norm", "net.body"),
        *("net.head", "net.head"),
    ]


@pytest.mark.parametrize(
    ("head_ms", "changes"),
    [(500, {"flops/mfu": 0.38}), (5, {"flops/mfu": 0.6}), (50, {}), (50, {"flops/mfu": 1.7})],
    ids=["heavier traced batches", "matmuls that seem to beat the peak", "no MFU", "an MFU above one"],
)
def test_the_waterfall_always_adds_up(tmp_path, head_ms, changes):
    parts = parts_of(traced_run(tmp_path, one_step(head_ms), changes))
    assert sum(part["share"] for part in parts.values()) == pytest.approx(1)
    assert min(part["share"] for part in parts.values()) >= 0
    assert ("mfu" in parts) == (changes.get("flops/mfu", 2) < 1)


def words_of(path):
    return " ".join(command("report", path).out.split())


NOT_AT_MFU = "The rows end at the matmuls and not at the MFU, since"


@pytest.mark.parametrize(
    ("head_ms", "changes", "note"),
    [
        (50, {"flops/mfu": 0.38}, None),
        (50, {}, f"{NOT_AT_MFU} the run logged no FLOPs."),
        (50, {"flops/tflops": 300}, f"{NOT_AT_MFU} the device has no known peak."),
        (
            50,
            {"flops/mfu": 0.38, "batch_time/intra_step_ms": 0},
            f"{NOT_AT_MFU} no batch was timed without the profiler.",
        ),
        (50, {"flops/mfu": 1.7}, f"{NOT_AT_MFU} an MFU of 170% is {ABOVE_PEAK}."),
        (
            50,
            {"flops/mfu": 0.6, "batch_time/inter_step_ms": 99},
            f"{NOT_AT_MFU} an MFU of 60% needs a rate inside the steps that is {ABOVE_PEAK}",
        ),
        (40, {"flops/mfu": 0.45}, "takes 5.00 ms from the others, since the counted FLOPs in the trace's 40.0 ms"),
        (50, lambda row: {"flops/mfu": 1.1 if row == 3 else 0.1}, f"Some of the steps have an MFU {ABOVE_PEAK}."),
    ],
    ids=[
        "reaches it",
        "no FLOPs",
        "no peak",
        "no times",
        "above",
        "above in steps",
        "too few matmuls",
        "one row above",
    ],
)
def test_a_waterfall_says_why_it_does_not_simply_reach_the_mfu(tmp_path, head_ms, changes, note):
    found = report(traced_run(tmp_path, one_step(head_ms), changes))["waterfall"]["note"]
    if note is None:
        assert found is None
    else:
        assert note in found
        assert found in words_of(tmp_path)


def test_a_bare_trace_says_why_it_has_no_mfu(tmp_path):
    assert f"{NOT_AT_MFU} a trace alone does not give it." in words_of(one_step().write(tmp_path / "trace.json"))


def matmuls_at(*rates):
    """One step with a matmul of 10 ms at each pair of a dtype and a rate in TFLOP/s."""
    trace = TraceWriter()
    with trace.step(0):
        for dtype, tflops in rates:
            with trace.operator("aten::mm", [5000, 1000], [1000, 1000 * tflops], dtype=dtype):
                trace.kernel("gemm", 10)
    return trace


@pytest.mark.parametrize(
    ("rates", "flags", "mean"),
    [
        ([("c10::BFloat16", 120)], [True], "120 of 100"),
        ([("c10::BFloat16", 120), ("c10::BFloat16", 20)], [True, False], "70.0 of 100"),
        ([("c10::BFloat16", 99)], [False], "99.0 of 100"),
        ([("double", 8), ("c10::BFloat16", 92)], [False, False], "50.0 fp64"),
    ],
    ids=["above", "only one shape above", "below", "each below its own dtype's"],
)
def test_an_operator_above_the_peak_is_flagged(tmp_path, rates, flags, mean):
    run = traced_run(tmp_path, matmuls_at(*rates), rated_tflops={"bf16": 100, "fp64": 10})
    [operator] = report(run)["profile"]["operators"]
    assert ([row["above_peak"] for row in operator["by_shapes"]], operator["above_peak"]) == (flags, any(flags))
    words = words_of(run)
    assert f"% {mean}" in words
    assert (
        ("reaches 120 of 100 TFLOP/s on bf16 [5000, 1000], [1000, 120000]" in words)
        == (ABOVE_PEAK in words)
        == any(flags)
    )


def hooks(**seconds):
    named = [schema.HookTime(f"Plot.{name}", own) for name, own in seconds.items()]
    return structs.replace(budget(training=6, data=0.6, hooks=sum(seconds.values())), hooks=named)


def slow_start(row):
    """Running totals in which the loader took 50 s to start, and logging takes 40 ms a batch."""
    return {"time/training_s": 0.6 * row, "time/data_s": 50, "time/transfer_s": 0, "time/logging_s": 0.4 * row}


@pytest.mark.parametrize(
    ("totals", "description", "places"),
    [
        (None, {"time_budget": budget(training=6, data=3, transfer=1)}, {"data": 30, "transfer": 10}),
        (
            None,
            {"time_budget": hooks(on_train_batch_end=3.4, on_train_epoch_end=50)},
            {"Plot.on_train_batch_end": 34, "data": 6},
        ),
        (
            None,
            {
                "time_budget": budget(training=6, data=4),
                "stacks": [stack(3, 12, "data", function="decode"), stack(1, None, "data")],
            },
            {"decode (train.py:12)": 30, "the rest of data": 10},
        ),
        (slow_start, {"time_budget": budget(training=3.6, data=50, logging=2.4)}, {"logging": 40}),
        (None, {"time_budget": None}, {}),
    ],
    ids=["buckets", "a hook of each batch", "a line", "not warm-up", "no budget"],
)
def test_outside_steps_names_what_holds_it(tmp_path, totals, description, places):
    def changes(row):
        return {"batch_time/intra_step_ms": 60, "batch_time/inter_step_ms": 40, **(totals(row) if totals else {})}

    wait = parts_of(traced_run(tmp_path, one_step(), changes, **description))["outside_steps"]
    assert {place["name"]: place["ms"] for place in wait["modules"]} == pytest.approx(places)
    named = ", ".join(f"{name} {units.duration(ms)}" for name, ms in places.items())
    assert f"outside steps -40% 40.0 ms {named}" in words_of(tmp_path)


def test_outside_steps_gives_the_loader_the_time_that_input_bound_does(tmp_path):
    """The totals hold 30 ms of loading and 20 ms of logging for each batch, which is more than its wait."""

    def changes(row):
        rates = {"training": 0.6, "data": 0.3, "transfer": 0, "logging": 0.2}
        totals = {f"time/{bucket}_s": rate * row for bucket, rate in rates.items()}
        return {"batch_time/intra_step_ms": 60, "batch_time/inter_step_ms": 40, **totals}

    places = parts_of(traced_run(tmp_path, one_step(), changes))["outside_steps"]["modules"]
    assert {place["name"]: place["ms"] for place in places} == pytest.approx({"data": 30, "logging": 10})
    assert findings(tmp_path)["input-bound"]["evidence"]["wait_ms"] == pytest.approx(30)


def test_recomputation_that_only_the_count_sees_is_taken_from_the_matmuls(tmp_path):
    trace = TraceWriter()
    with trace.step(0):
        trace.matmul(80)
    parts = parts_of(traced_run(tmp_path, trace, {"flops/mfu": 0.3, "flops/hfu": 0.4}))
    assert [parts[name]["ms"] for name in ("recomputation", "products_below_peak")] == pytest.approx([20, 30])


def test_recomputation_that_only_the_count_sees_is_put_where_fused_attention_runs(tmp_path):
    trace = TraceWriter()
    with trace.step(0):
        with trace.module("net.mlp"):
            trace.matmul(60)
        with trace.module("net.attention"):
            trace.kernel("flash_fwd_kernel", 20)
    parts = parts_of(traced_run(tmp_path, trace, {"flops/mfu": 0.36, "flops/hfu": 0.4}))
    assert parts["recomputation"]["modules"] == [{"name": "net.attention", "ms": pytest.approx(8)}]


def test_low_mfu_says_how_to_learn_more(tmp_path):
    def run(name, **changes):
        return store(tmp_path / name, rows(changes, count=6), time_budget=budget(training=6))

    found = findings(run("low", **{"flops/mfu": 0.38}))["low-mfu"]
    assert found["title"] == "MFU is 38%"
    assert "TimeTracerCallback()" in found["advice"][0]
    assert_quiet(run("good", **{"flops/mfu": 0.52}), "low-mfu")
    assert "low-mfu" not in findings(run("starved", **{"flops/mfu": 0.2, "batch_time/inter_step_ms": 90}))


@pytest.mark.parametrize(
    ("ms", "verdict"),
    [
        (86, "MFU is 10%, since net.scan takes most of the step: up to 7.1x faster if fixed."),
        (49, "Nothing needs changing."),
    ],
)
def test_low_mfu_names_the_layer_that_takes_the_step(tmp_path, ms, verdict):
    trace = TraceWriter()
    with trace.step(0):
        trace.matmul(98 - ms)
        with trace.module("net.scan"), trace.operator("aten::cumsum"):
            trace.kernel("scan", ms)
    found = findings(traced_run(tmp_path, trace, {"flops/mfu": 0.1}))["low-mfu"]
    assert (report(tmp_path)["verdict"], found["place"]) == (verdict, {"module": "net.scan"})
    assert found["explanation"] == f"The largest loss is other kernels, at {ms}% of the time: net.scan ({ms}%)."


def pageable(trace, ms, memory="Pageable"):
    with trace.module("net.part"):
        trace.copy(f"HtoD ({memory} -> Device)", ms)


def communication(trace, ms, at=None):
    with trace.module("net.part"), trace.range("nccl:all_reduce"):
        trace.kernel(ALL_REDUCE, ms, at)


def unfused(trace, ms, between=lambda: None):
    with trace.module("net.part"):
        for _ in range(11):
            trace.small(ms / 10)
            between()


def attention(trace, ms, middle="aten::_softmax"):
    with trace.module("net.part"):
        for number, name in enumerate(("aten::bmm", "aten::div", middle, "aten::bmm")):
            trace.small(1 if name == "aten::bmm" else ms / 4, name=name, sequence=number)
    for number, name in ((3, "aten::bmm"), (2, "aten::_softmax_backward_data"), (1, "aten::div"), (0, "aten::bmm")):
        with trace.node("Backward", number):
            trace.small(1 if name == "aten::bmm" else ms / 4, name=name)


PLANTED = {
    "pageable-copy": (pageable, 5, lambda trace: pageable(trace, 30, "Pinned")),
    "exposed-communication": (communication, 10, lambda trace: communication(trace, 30, at=5)),
    "unfused-kernels": (unfused, 15, lambda trace: unfused(trace, 30, lambda: trace.matmul(0.1))),
    "slow-attention": (attention, 5, lambda trace: attention(trace, 30, "aten::relu")),
}


def planted_run(folder, plant):
    trace = TraceWriter()
    for number in range(2):
        with trace.step(number):
            trace.matmul(40)
            plant(trace)
    return traced_run(folder, trace, world_size=2)


@pytest.mark.parametrize("rule", PLANTED)
def test_a_cause_is_named_with_its_place_and_gain_and_its_near_misses_are_not(tmp_path, rule):
    plant, least_ms, look_alike = PLANTED[rule]
    found = findings(planted_run(tmp_path / "planted", lambda trace: plant(trace, 20)))
    assert found.keys() & PLANTED.keys() == {rule}
    assert found[rule]["evidence"]["module"] == "net.part"
    assert "net.part" in found[rule]["explanation"]
    assert (found[rule]["max_speedup"], found[rule]["seconds_lost"]) == pytest.approx((1.25, 60 * 0.020))
    assert_quiet(planted_run(tmp_path / "small", lambda trace: plant(trace, least_ms - 0.5)), rule)
    assert_quiet(planted_run(tmp_path / "alike", look_alike), rule)


def test_a_gain_between_steps_is_no_more_than_an_ordinary_wait(tmp_path):
    trace = TraceWriter()
    trace.copy("HtoD (Pageable -> Device)", 50)
    with trace.step(0):
        trace.matmul(90)
    found = findings(traced_run(tmp_path, trace, {"batch_time/intra_step_ms": 90, "batch_time/inter_step_ms": 10}))
    assert "10.0 ms of each 100 ms batch" in found["pageable-copy"]["explanation"]
    assert found["pageable-copy"]["max_speedup"] == pytest.approx(100 / 90)


def test_a_findings_places_add_up_to_its_total(tmp_path):
    def plant(trace):
        for ms in range(1, 7):
            with trace.module(f"part{ms}"):
                trace.copy("HtoD (Pageable -> Device)", ms)

    explanation = findings(planted_run(tmp_path, plant))["pageable-copy"]["explanation"]
    assert re.findall(r"([\d.]+) ms", explanation) == ["21.0", "100", "6.00", "5.00", "4.00", "6.00"]
    assert explanation.endswith("elsewhere (6.00 ms).")


def test_compiled_code_is_not_told_to_compile_and_an_optimizer_is_told_to_fuse(tmp_path):
    def plant(trace, name):
        with trace.range(name):
            for _ in range(11):
                trace.small(2)

    assert_quiet(planted_run(tmp_path / "a", lambda trace: plant(trace, "Torch-Compiled Region")), "unfused-kernels")
    found = findings(planted_run(tmp_path / "b", lambda trace: plant(trace, "Optimizer.step#AdamW.step")))
    (advice,) = found["unfused-kernels"]["advice"]
    assert "fused=True" in advice


@pytest.mark.parametrize(("in_loss_s", "line"), [(2.1, 12), (1.9, None)])
def test_small_kernels_outside_modules_are_named_by_the_line_that_launches_most(tmp_path, in_loss_s, line):
    trace = TraceWriter()
    with trace.step(0):
        trace.matmul(40)
        for _ in range(11):
            trace.small(2)
    launching = [(in_loss_s, 12, "loss"), (1, 20, "metric"), (1, 21, "metric"), (9, 5, "Net.forward")]
    stacks = [stack(seconds, at, doing="operator", function=function) for seconds, at, function in launching]

    found = findings(traced_run(tmp_path, trace, stacks=stacks))["unfused-kernels"]
    assert found["place"].get("line") == line


def test_host_bound_names_the_modules_with_the_most_launches(tmp_path):
    trace = TraceWriter()
    with trace.step(0):
        for name, launches in (("net.few", 3), ("net.many", 200)):
            with trace.module(name):
                for _ in range(launches):
                    trace.matmul(0.1)
    found = findings(traced_run(tmp_path, trace, {"gpu0/utilization.gpu_pct": 20}))["host-bound"]
    assert "net.many (200), net.few (3)" in found["explanation"]


def with_host_work(launches=0):
    """In each of two steps the host spends 40 ms in `tokenizer` and 4 ms beside it, and then 30 ms between steps."""
    trace = TraceWriter()
    for step in range(2):
        with trace.step(step):
            trace.small(0.001, at=trace.host_ms + 0.005)
            trace.work(4)
            with trace.module("tokenizer"):
                for _ in range(launches):
                    trace.small(0.001, at=trace.host_ms + 0.005)
                trace.work(40)
            with trace.module("net"):
                trace.matmul(1, at=trace.host_ms + 0.005)
            trace.work(1)
        trace.work(30)
    return trace


def test_idle_time_goes_to_where_the_host_was_and_not_to_the_next_kernel(tmp_path):
    modules = explain_trace(with_host_work().write(tmp_path / "trace.json")).modules
    assert {module.name: module.own_ms.get("idle", 0) for module in modules} == pytest.approx(
        {"tokenizer": 80, "(outside modules)": 8, "(between steps)": 30, "net": 0}, abs=0.05
    )


@pytest.mark.parametrize(("launches", "is_named"), [(0, True), (200, False)])
def test_host_bound_names_host_work_that_launches_do_not_explain(tmp_path, launches, is_named):
    found = findings(traced_run(tmp_path, with_host_work(launches), {"gpu0/utilization.gpu_pct": 2}))["host-bound"]
    assert found["title"] == "The GPU idles " + ("while the host works in tokenizer" if is_named else "inside steps")
    assert ("torch.compile" in str(found["advice"])) != is_named


@pytest.mark.parametrize(
    ("utilization", "wait_ms", "speedup"), [(60, 55, 1 / 0.6), (60, 20, 1.25), (60, 2, None), (98, 90, None)]
)
def test_a_sync_is_a_warning_only_where_the_host_waits_and_the_gpu_idles(tmp_path, utilization, wait_ms, speedup):
    syncs = schema.HostSyncs(places=[schema.SyncPlace("train.py:12", per_step=2, wait_ms=wait_ms)])
    found = findings(store(tmp_path, rows({"gpu0/utilization.gpu_pct": utilization}), host_syncs=syncs))["host-sync"]
    assert "train.py:12 (2 times)" in found["explanation"]
    assert (found["severity"], found["max_speedup"]) == ("warning" if speedup else "info", pytest.approx(speedup))


@pytest.mark.parametrize(("head_ms", "ending"), [(50, "(1 traced)"), (159, "scaled to 50%)")])
def test_the_waterfall_says_when_it_has_scaled_the_traced_work(tmp_path, head_ms, ending):
    """Besides the head, a step has 39 ms of work."""
    assert ending in " ".join(command("report", traced_run(tmp_path, one_step(head_ms))).out.split())


def test_compare_says_which_modules_and_kinds_changed(tmp_path):
    a = traced_run(tmp_path / "a", one_step(50))
    b = traced_run(tmp_path / "b", one_step(80), {"batch_time/intra_step_ms": 129})
    assert json.loads(command("compare", a, b, "--json").out)["profile"] == {
        "kinds": [{"name": "products", "a_ms": 70, "b_ms": 100}],
        "modules": [{"name": "net.head", "a_ms": 50, "b_ms": 80}],
    }
    assert "net.head 50.0 ms 80.0 ms +30.0 ms" in " ".join(command("compare", a, b).out.split())
    assert "+30.0 ms" in command("compare", a / "trace.json", b / "trace.json").out


def test_a_finding_is_not_called_fixed_in_a_run_that_was_not_traced(tmp_path):
    a = planted_run(tmp_path / "a", lambda trace: pageable(trace, 20))
    b = store(tmp_path / "b", rows(count=6))
    result = json.loads(command("compare", a, b, "--json").out)
    assert (result["findings"]["fixed"], result["findings"]["unchecked"]) == ([], ["pageable-copy"])
    assert result["profile"] is None


@pytest.mark.slow
def test_a_damaged_profile_cannot_break_the_report(tmp_path):
    folder = traced_run(tmp_path, one_step(), {"flops/mfu": 0.38})
    path = folder / "gpustats" / "time-rank0.jsonl"
    record = json.loads(path.read_text().splitlines()[0])
    for key in record:
        for value in (None, -1, 1e-20, "x", [None, {"name": 1, "by_shapes": [{}], "own_ms": 2}], {"syncs": [{}]}):
            path.write_text(json.dumps({**record, key: value}) + "\n")
            assert command("report", folder).status == command("report", folder, "--json").status == 0
