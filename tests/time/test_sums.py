"""The parts of a time profile add up, in the JSON and as printed, whatever the trace holds."""

import contextlib
import re
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lightning_gpustats._profile import tables
from tests.report.support import command, report
from tests.time.test_rules import PLANTED, traced_run
from tests.time.traces import ALL_REDUCE, ELEMENTWISE, TraceWriter

MODULES = (None, "net", "net.a", "net.a.x", "net.b", "net.c", "net.d", "head", "loss", "norm")
OPERATORS = {
    "aten::mm": "gemm",
    "aten::addmm": "gemm",
    "aten::_flash_attention_forward": "flash_fwd",
    "aten::add": ELEMENTWISE,
    "aten::mul": ELEMENTWISE,
    "aten::sum": ELEMENTWISE,
    "aten::copy_": "Memcpy HtoD (Pageable -> Device)",
    "c10d::allreduce_": ALL_REDUCE,
}
MS_IN = {"µs": 1e-3, "ms": 1, "s": 1e3}
TIME = r"([\d.,]+) (µs|ms|s)\b"


class Work(NamedTuple):
    module: str | None
    operator: str
    width: int
    ms: int
    #: The time since the piece before it ended. On a GPU they overlap where this is negative.
    gap_ms: int
    is_backward: bool


class Plan(NamedTuple):
    is_on_gpu: bool
    steps: int
    in_steps: list[Work]
    between_steps: list[Work]
    earlier_ms: int
    loading_ms: int


WORK = st.builds(
    Work,
    st.sampled_from(MODULES),
    st.sampled_from(list(OPERATORS)),
    st.integers(1, 4),
    st.integers(1, 30),
    st.integers(-8, 8),
    st.booleans(),
)
PLANS = st.builds(
    Plan,
    st.booleans(),
    st.integers(0, 3),
    st.lists(WORK, min_size=1, max_size=14),
    st.lists(WORK, max_size=2),
    st.sampled_from([0, 25]),
    st.sampled_from([0, 5, 90]),
)
ORDINARY_BATCHES = st.fixed_dictionaries(
    {"batch_time/intra_step_ms": st.integers(5, 400), "batch_time/inter_step_ms": st.integers(0, 60)},
    optional={"flops/mfu": st.sampled_from([0.02, 0.3, 0.9, 1.4]), "flops/hfu": st.just(0.4)},
)


def write(plan):
    trace = TraceWriter()

    def run(work):
        with (
            trace.node("Backward") if work.is_backward and plan.is_on_gpu else contextlib.nullcontext(),
            trace.module(work.module) if work.module else contextlib.nullcontext(),
            trace.operator(work.operator, [8, 8], [8, 8 * work.width]),
        ):
            if plan.is_on_gpu:
                name = OPERATORS[work.operator]
                category = "gpu_memcpy" if name.startswith("Memcpy") else "kernel"
                trace.kernel(name, work.ms, at=max(0, trace.host_ms + work.gap_ms), category=category)
            trace.work(work.ms)
        trace.work(max(0, work.gap_ms))

    if plan.is_on_gpu and plan.earlier_ms:
        trace.kernel("gemm", plan.earlier_ms, correlation=9001)
        trace.kernel("Memset", 3, at=plan.earlier_ms + 2, category="gpu_memset", correlation=9002)
    for number in range(plan.steps or 1):
        with trace.step(number) if plan.steps else contextlib.nullcontext():
            if plan.loading_ms:
                with trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
                    trace.work(plan.loading_ms)
                    with trace.operator("aten::stack"):
                        trace.work(2)
            for work in plan.in_steps:
                run(work)
        for work in plan.between_steps:
            run(work)
    return trace


def check_json(result):
    profile, waterfall = result["profile"], result["waterfall"]
    parts = [*waterfall["parts"], waterfall["rest"]]
    assert sum(part["ms"] for part in parts) == pytest.approx(waterfall["batch_ms"])
    assert result["summary"].get("batch_ms", profile["span_ms"]) == pytest.approx(waterfall["batch_ms"])
    for part in parts:
        assert 0 <= part["share"] == pytest.approx(part["ms"] / waterfall["batch_ms"])
        assert sum(place["ms"] for place in part["modules"]) <= part["ms"] + 1e-6
    if waterfall["rest"]["name"] == "mfu":
        assert waterfall["rest"]["share"] == pytest.approx(result["summary"]["mfu"])
    else:
        assert waterfall["note"]

    work_ms = pytest.approx(profile["span_ms"] - profile["kinds_ms"]["idle"], abs=2e-3)
    assert sum(profile["kinds_ms"].values()) == pytest.approx(profile["span_ms"])
    modules = {module["name"]: module["forward_ms"] + module["backward_ms"] for module in profile["modules"]}
    assert sum(ms for name, ms in modules.items() if "." not in name) == work_ms
    for name, ms in modules.items():
        assert sum(own for child, own in modules.items() if child.rpartition(".")[0] == name) <= ms + 1e-5
    assert sum(operator["ms"] for operator in profile["operators"]) + profile["other_operators_ms"] == work_ms
    for operator in profile["operators"]:
        shapes_ms = sum(row["ms"] for row in operator["by_shapes"]) + operator["other_shapes_ms"]
        assert shapes_ms == pytest.approx(operator["ms"], abs=2e-3)


def times_in(text):
    return [float(figure.replace(",", "")) * MS_IN[unit] for figure, unit in re.findall(TIME, text)]


def check_findings(result):
    waterfall = result["waterfall"]
    for finding in result["findings"]:
        evidence, times = finding["evidence"], times_in(finding["explanation"])
        if finding["id"] in PLANTED:
            assert evidence["avoidable_ms"] <= evidence["ms"] + 1e-5
            assert evidence["share"] == pytest.approx(evidence["avoidable_ms"] / waterfall["batch_ms"])
            assert evidence["share"] <= 1 + 1e-6
            places_ms = sum(times_in(finding["explanation"].rpartition(": ")[2]))
            assert places_ms == pytest.approx(evidence["avoidable_ms"], rel=0.011)
        elif finding["id"] == "input-bound" and not waterfall["from_ordinary_steps"]:
            assert evidence["wait_share"] == waterfall["parts"][0]["share"]
            [(percent, _)] = percents_in(finding["explanation"])
            assert percent == pytest.approx(100 * times[0] / times[1], rel=0.01, abs=1)


def percents_in(line):
    """Each percentage, with the most that its rounding can hide."""
    return [(float(found), 0.1 if "." in found else 0.5) for found in re.findall(r"([\d.]+)%", line)]


def assert_adds_up(rows, total, rounding):
    """Rows of under 0.05% are not printed."""
    shares = [percents_in(row)[0] for row in rows]
    assert sum(share for share, _ in shares) == pytest.approx(total, abs=rounding + sum(most for _, most in shares))


def check_text(text):
    tables = {block.split()[0]: block.splitlines() for block in text.split("\n\n")}
    heading, *rows = tables.get("Where") or tables["From"]
    rows = rows[: 1 + next(number for number, row in enumerate(rows) if row.startswith("  = "))]
    assert_adds_up(rows, 100, 0.3)
    assert sum(times_in(row)[0] for row in rows) == pytest.approx(times_in(heading)[0], rel=0.013)
    for name in ("Modules", "Operators"):
        heading, *rows = tables[name]
        [(total, rounding)] = percents_in(heading)
        assert total <= 100
        assert_adds_up([row for row in rows if re.match(r"  \S.*%", row)], total, rounding + 0.05)


@pytest.mark.slow
# Shrinking a failure would take minutes.
@settings(max_examples=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(PLANS, ORDINARY_BATCHES, st.booleans())
def test_every_table_adds_up_in_a_bare_trace_and_in_a_run(tmp_path_factory, plan, ordinary, is_cut):
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        for limit in ("_MOST_MODULES", "_MOST_OPERATORS", "_MOST_SHAPES") if is_cut else ():
            patch.setattr(tables, limit, 2)
        traced_run(folder, write(plan), ordinary, world_size=2, accelerator="cuda" if plan.is_on_gpu else "cpu")
        for path in (folder, folder / "trace.json"):
            result = report(path)
            check_json(result)
            check_findings(result)
            check_text(command("report", path).out)


def test_the_work_of_modules_that_get_no_row_is_not_taken_for_idling(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_MODULES", 2)
    trace = TraceWriter()
    for name, ms in (("net.a", 8), ("net.b", 4), ("head.out", 2)):
        with trace.module(name):
            trace.matmul(ms)
    rest = report(trace.write(tmp_path / "trace.json"))["waterfall"]["rest"]
    assert rest["share"] == 1
    assert {place["name"]: place["ms"] for place in rest["modules"]} == {"net.a": 8, "net": 4, "(elsewhere)": 2}
