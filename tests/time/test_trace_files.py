"""`report TRACE`: each quirk of real traces, and files that are no good."""

import gzip
import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_gpustats import load_report
from lightning_gpustats._profile import events as trace_events
from lightning_gpustats._profile.explain import explain_trace
from tests.report.support import assert_quiet, command, findings, refusal, report
from tests.support import ROOT
from tests.time.traces import ALL_REDUCE, ELEMENTWISE, TraceWriter

KINDS = ("products", "attention", "other_kernels", "communication", "copies", "idle")


def two_steps(**options):
    """Each step has 4 ms of matmuls, 1 of attention, 2 of other kernels, 2 of bare communication and 0.5 of copies."""
    trace = TraceWriter(**options)
    for number, start in enumerate((0, 12)):
        with trace.step(number):
            trace.matmul(4, at=start, sequence=number)
            with trace.operator("aten::_scaled_dot_product_flash_attention"):
                trace.kernel("anything", 2, at=start + 3)
            with trace.node("MmBackward0", number):
                trace.small(2.5, at=start + 4.5)
            trace.kernel(ALL_REDUCE, 3, at=start + 6)
            trace.copy("HtoD (Pinned -> Device)", 1.5, at=start + 8)
    return trace


TWO_STEPS = dict(zip(KINDS, (8, 2, 4, 4, 1, 2.5), strict=True))


def profile_of(trace, folder):
    return report(trace.write(folder / "trace.json"))["profile"]


def by_name(rows):
    return {row["name"]: row for row in rows}


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz", "trace.pt.trace", "packed.gz"])
def test_the_kinds_add_up_and_the_earlier_kind_has_an_overlap(tmp_path, name):
    profile = load_report(two_steps().write(tmp_path / name)).to_dict()["profile"]
    assert (profile["steps"], profile["span_ms"], profile["kinds_ms"]) == (2, 21.5, TWO_STEPS)


def test_epoch_timestamps_and_another_device(tmp_path):
    path = two_steps(epoch=1.7e15 + 0.3, device=5).write(tmp_path / "trace.json")
    assert report(path)["profile"]["kinds_ms"] == pytest.approx(TWO_STEPS, abs=0.002)
    assert "Some GPU, 2 steps" in " ".join(command("report", path).out.split())


def test_the_schema_of_2021(tmp_path):
    trace = two_steps()
    trace.as_in_2021()
    profile = profile_of(trace, tmp_path)
    assert (profile["steps"], profile["kinds_ms"]) == (2, TWO_STEPS)
    assert by_name(profile["modules"])["(outside modules)"]["backward_ms"] == 4


def test_a_bare_list_of_events(tmp_path):
    (tmp_path / "list.json").write_text(json.dumps(two_steps().events))
    assert report(tmp_path / "list.json")["profile"]["kinds_ms"] == TWO_STEPS


def test_what_is_not_work_and_an_empty_last_step(tmp_path):
    trace = two_steps()
    trace.add("gpu_user_annotation", "ProfilerStep#0", 0, 50_000, thread=7)
    trace.add("cuda_sync", "Stream Sync", 0, 50_000, thread=7)
    trace.kernel("of no length", 0, at=10)
    with trace.step(2):
        trace.wait(1, "cudaDeviceSynchronize")  # The profiler's own, as it stops.
    profile = profile_of(trace, tmp_path)
    assert (profile["steps"], profile["kinds_ms"], profile["syncs"]) == (2, TWO_STEPS, 0)


def test_kernels_without_an_operator_are_known_by_name_and_an_earlier_steps_are_not(tmp_path):
    trace = TraceWriter()
    trace.kernel("ampere_sgemm_128x64_nn", 16, correlation=999)
    graph = trace.launch("cudaGraphLaunch")
    trace.kernel("ampere_sgemm_128x64_nn", 1, correlation=graph)
    trace.kernel("void pytorch_flash::flash_fwd_kernel<T>(P)", 2, correlation=graph)
    driver = trace.launch("cuLaunchKernel", "cuda_driver")
    trace.kernel("triton_poi_fused_addmm_convolution__scaled_dot_product_flash_attention_0", 4, correlation=driver)
    result = report(trace.write(tmp_path / "trace.json"))
    assert result["profile"]["kinds_ms"] == dict(zip(KINDS, (1, 2, 20, 0, 0, 0), strict=True))
    assert result["profile"]["steps"] is None
    assert "launched before the trace" in result["notes"][0]


def test_work_launched_before_the_trace_has_one_total(tmp_path):
    """8 ms of kernels and 2 ms of copies, over two steps. Gaps, overlaps and collectives are no part of it."""
    trace = TraceWriter()
    trace.kernel("ampere_sgemm_128x64_nn", 5, correlation=901)
    trace.kernel(ELEMENTWISE, 4, at=4, correlation=902)
    trace.kernel("Memset (Device)", 2, at=20, category="gpu_memset", correlation=903)
    trace.kernel(ALL_REDUCE, 8, correlation=904)
    for number in range(2):
        with trace.step(number):
            trace.matmul(5)
    path = trace.write(tmp_path / "trace.json")
    result, name = report(path), "(launched before the trace)"
    parts = by_name(result["waterfall"]["parts"])

    assert (parts["earlier"]["ms"], parts["communication"]["ms"], parts["idle"]["ms"]) == (5, 4, 6)
    assert by_name(result["profile"]["modules"])[name]["forward_ms"] == 10
    assert by_name(result["profile"]["operators"])[name]["ms"] == 10
    lines = [line for line in command("report", path).out.splitlines() if name.strip("()") in line]
    assert [re.findall(r"[\d.]+(?:%| ms)", line) for line in lines] == [["25%", "5.00 ms"], ["25%"], ["25%"], []]


def test_a_trace_of_the_device_alone_has_no_earlier_work(tmp_path):
    trace = TraceWriter()
    trace.kernel("ampere_sgemm_128x64_nn", 5, correlation=901)
    result = report(trace.write(tmp_path / "trace.json"))
    assert (result["waterfall"]["rest"]["modules"], result["notes"]) == ([{"name": "(outside modules)", "ms": 5}], [])


def test_a_launch_under_the_drivers_own_thread_id_finds_its_operator(tmp_path):
    trace = TraceWriter()
    with trace.operator("aten::mm", **{"External id": 5}):
        trace.kernel("unknown", 3)
    trace.events[0].update(tid=140_000_000)
    trace.events[0]["args"]["External id"] = 5
    assert profile_of(trace, tmp_path)["kinds_ms"]["products"] == 3


def test_backward_and_recomputation_go_to_the_modules_that_stacks_name(tmp_path):
    trace = TraceWriter()

    def call(name):
        return trace.range(f"nn.Module: {name}", "python_function")

    with call("Net_0"):
        for number in range(2):
            with call(f"Block_{number}"):
                trace.matmul(1, sequence=number)
        with call("Linear_0"):
            trace.matmul(10, sequence=2)
    with trace.node("MmBackward0", 2):
        trace.matmul(20)
        with call("Block_1"):  # Autograd's thread numbers its nodes from zero too.
            trace.matmul(1, sequence=0)
    with trace.node("torch::autograd::AccumulateGrad"):
        trace.small(0.5)
    with trace.node("MmBackward0", 1):
        trace.matmul(2)
    with trace.node("MmBackward0", 0):
        trace.matmul(4)
    with trace.range("Optimizer.step#SGD.step"):
        trace.small(0.25)
    result = report(trace.write(tmp_path / "trace.json"))
    times = {row["name"]: (row["count"], row["forward_ms"], row["backward_ms"]) for row in result["profile"]["modules"]}
    assert times == {
        "Net": (1, 12, 27.5),
        "Net.Linear": (1, 10, 20.5),
        "Net.Block": (2, 2, 7),
        "(optimizer)": (1, 0.25, 0),
    }
    assert by_name(result["waterfall"]["parts"])["recomputation"]["modules"] == [{"name": "Net.Block", "ms": 1}]


def test_operators_have_their_rate_and_only_rows_that_miss_16_bytes_are_flagged(tmp_path):
    trace = TraceWriter()
    for rows, columns, ms in ((4096, 50_257, 3), (4097, 4096, 2), (4097, 4096, 2)):
        with trace.module(f"to_{columns}"), trace.operator("aten::mm", [rows, 1024], [1024, columns]):
            trace.kernel("gemm", ms / 2)
            trace.kernel("splitKreduce", ms / 2)
    path = trace.write(tmp_path / "trace.json")
    (operator,) = report(path)["profile"]["operators"]
    assert (operator["name"], operator["calls"], operator["ms"]) == ("aten::mm", 3, 7)
    assert operator["tflops"] == pytest.approx(2 * 1024 * (4096 * 50_257 + 2 * 4097 * 4096) / 7e9)
    assert [(row["module"], row["misaligned"]) for row in operator["by_shapes"]] == [
        ("to_4096", []),
        ("to_50257", [50_257]),
    ]
    assert "to_50257: rows of 50257 bf16 values suit tensor cores badly" in command("report", path).out


_WORK = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 60), st.integers(1, 20)), min_size=1, max_size=25)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(_WORK)
def test_any_overlaps_are_divided_as_a_walk_through_each_millisecond_would(tmp_path_factory, work):
    work = [*work, (2, 30, 1)]
    trace = TraceWriter()
    for kind, start, ms in work:
        name = ("gemm", "fmha", ELEMENTWISE, ALL_REDUCE, "Memset")[kind]
        trace.kernel(name, ms, at=start, category="gpu_memset" if kind == 4 else "kernel")
    expected = dict.fromkeys(KINDS, 0)
    for moment in range(min(start for _, start, _ in work), max(start + ms for _, start, ms in work)):
        expected[KINDS[min((kind for kind, start, ms in work if start <= moment < start + ms), default=5)]] += 1
    result = report(trace.write(tmp_path_factory.mktemp("trace") / "trace.json"))
    assert result["profile"]["kinds_ms"] == expected
    waterfall = result["waterfall"]
    assert sum(part["share"] for part in [*waterfall["parts"], waterfall["rest"]]) == pytest.approx(1)


@pytest.mark.parametrize("chunk", [1, 7, 100, 1000])
@pytest.mark.parametrize("indent", [None, 1])
def test_the_reader_agrees_with_json_wherever_its_window_ends(tmp_path, monkeypatch, chunk, indent):
    monkeypatch.setattr(trace_events, "_CHUNK", chunk)
    events = [*two_steps().events, {"args": {"a": {}, "b": 'é}, {"ph": ]'}, "ph": "M"}, {"args": {}, "ph": "i"}]
    header = {"before": 1234.5e-3, "after": [{"x": 1}, {"ph": 123456}], "last": 123456789}
    document = {"before": header["before"], "traceEvents": events, **header}
    (tmp_path / "trace.json").write_text(json.dumps(document, indent=indent, ensure_ascii=False), encoding="utf-8")
    found = {}
    assert list(trace_events.read_events(tmp_path / "trace.json", found)) == events
    assert found == header


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_progress_rises_to_the_whole_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(trace_events, "_CHUNK", 1000)
    fractions = []
    explain_trace(two_steps().write(tmp_path / name), on_progress=fractions.append)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] <= fractions[-2] <= fractions[-1] == 1


def test_invalid_bytes_control_characters_and_markup_stay_text(tmp_path):
    trace = TraceWriter()
    with trace.module("<img src=x>ODD"), trace.operator("<script>ODD</script>"):
        trace.kernel("k", 1)
    (tmp_path / "trace.json").write_bytes(trace.text().encode().replace(b"ODD", b"\xff\x1b[2J\t\\ud800"))
    result = command("report", tmp_path / "trace.json", "--html", tmp_path / "page.html")
    assert result.status == 0
    assert "\x1b" not in result.out
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page
    assert "<script>\ufffd" not in page


def test_damaged_events_are_left_out_and_counted(tmp_path):
    trace = two_steps()
    kernel = {"ph": "X", "cat": "kernel", "name": "k", "ts": 0, "dur": 1}
    changes = [
        {"dur": -1},
        {"dur": float("nan")},
        {"ts": None},
        {"name": 3},
        {"args": []},
        {"ts": 10**400},
        {"tid": []},
    ]
    trace.events += [None, *({**kernel, **change} for change in changes)]
    for shapes in ([[1, "x"], [2]], [[], []], [[10**200, 10**200], [1, 1]], "no", [[[2]], 3]):
        trace.add("cpu_op", "aten::mm", 900, 1, **{"Input Dims": shapes, "Input type": ["float"]})
    result = report(trace.write(tmp_path / "trace.json"))
    assert result["profile"]["kinds_ms"] == TWO_STEPS
    assert result["notes"] == ["Left out 8 damaged events."]


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    path = two_steps().write(tmp_path / name)
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    assert "is cut short" in refusal("report", path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a JSON object"),
        (b'{"name": "package", "version": 1}', "JSON of another kind"),
        (b'{"traceEvents": 3}', "JSON of another kind"),
        (b"[1, 2]", "no timed operators or kernels"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 0, "dur": 9}]}', "no timed operators"),
        (b'{"a": 1}\n{"a": 2}\n', "JSON of another kind"),
        (b"[" * 100_000, "JSON is unfinished"),
        (b"\x1f\x8b" + bytes(100), "cannot be unpacked"),
        (gzip.compress(b"step,loss\n1,2\n"), "not a JSON object"),
    ],
    ids=range(9),
)
def test_another_kind_of_file_is_refused(tmp_path, content, words):
    (tmp_path / "file.json").write_bytes(content)
    assert words in refusal("report", tmp_path / "file.json")


def test_a_file_past_the_limit_is_refused_without_reading_it_all(tmp_path):
    # Gzip members may follow one another. The file is damaged from its 65th MiB on, where a reader would stumble.
    member = gzip.compress(b" " * 2**20)
    (tmp_path / "packed.json.gz").write_bytes(gzip.compress(b"[") + member * 64 + b"x" * len(member) * 40_000)
    with open(tmp_path / "plain.json", "wb") as file:
        file.truncate(9 * 2**30)
    assert "GiB unpacked, and the limit is 8.00 GiB" in refusal("report", tmp_path / "packed.json.gz")
    assert "9.00 GiB, and the limit is 8.00 GiB" in refusal("report", tmp_path / "plain.json")


def test_missing_kernels_are_never_taken_for_idling(tmp_path):
    trace = TraceWriter()
    trace.matmul(1)
    trace.matmul(1, at=100)
    for _ in range(10):
        trace.launch()
    result = report(trace.write(tmp_path / "some.json"))
    assert "83% of the launched kernels are missing" in result["notes"][0]
    assert (result["findings"], [entry["id"] for entry in result["unchecked"]]) == ([], ["host-bound"])
    trace.events = [event for event in trace.events if event["cat"] != "kernel"]
    assert "holds none of the GPU's kernels" in refusal("report", trace.write(tmp_path / "none.json"))


@pytest.mark.slow
def test_no_torch_is_needed(tmp_path):
    script = "import runpy, sys; sys.modules.update(torch=None, numpy=None); runpy.run_module('lightning_gpustats')"
    script = script.replace("')", "', run_name='__main__')")
    path = two_steps().write(tmp_path / "trace.json.gz")
    result = subprocess.run([sys.executable, "-c", script, "report", path, "--json"], cwd=ROOT, capture_output=True)
    assert json.loads(result.stdout)["profile"]["kinds_ms"] == TWO_STEPS


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("void deep_ep::internode::dispatch<false, 4>(int4*)", "communication"),
        ("void deep_ep::intranode::cached_notify_combine<8>(void**)", "communication"),
        ("void deep_ep::internode_ll::combine<7168>(void*)", "communication"),
        ("void dpsk::ep::internode::dispatch_ll<true>(void*)", "communication"),
        ("void deep_ep::internode::get_dispatch_layout<256>(long const*)", "other_kernels"),
        ("void moe::combine_kernel<float>(float*)", "other_kernels"),
    ],
)
def test_kernels_that_send_tokens_to_experts_are_communication(tmp_path, kernel, kind):
    trace = TraceWriter()
    trace.kernel(kernel, 3)
    assert profile_of(trace, tmp_path)["kinds_ms"][kind] == 3


def loading_steps(loading_ms, waited_ms, iterator="SingleProcess", thread=None):
    """Five steps of 100 ms. Each begins in the loader, and the GPU idles for the last `waited_ms` of that."""
    trace = TraceWriter()
    for number in range(5):
        with trace.step(number):
            name = f"enumerate(DataLoader)#_{iterator}DataLoaderIter.__next__"
            trace.add("user_annotation", name, 1e5 * number, 1e3 * loading_ms, thread)
            trace.work(loading_ms)
            trace.matmul(100 - waited_ms, at=100 * number + loading_ms)
            trace.work(100 * (number + 1) - trace.host_ms - 0.002)
    return trace


def assert_one_wait(result, waited_ms):
    """The overview, the waterfall and the finding agree on a wait in a batch of 100 ms."""
    [evidence] = [finding["evidence"] for finding in result["findings"] if finding["id"] == "input-bound"]
    waterfall = result["waterfall"]
    wait = by_name(waterfall["parts"])["outside_steps"]
    assert (evidence["wait_ms"], evidence["wait_share"]) == (wait["ms"], wait["share"])
    assert wait["ms"] == pytest.approx(waited_ms, abs=0.01)
    assert wait["modules"] == [{"name": "DataLoader", "ms": wait["ms"]}]
    batch_ms = [result["summary"]["batch_ms"], waterfall["batch_ms"], evidence["wait_ms"] + evidence["step_ms"]]
    assert batch_ms == pytest.approx([100] * 3, abs=0.01)


@pytest.mark.parametrize("is_from_2021", [False, True])
@pytest.mark.parametrize(("waited_ms", "iterator"), [(60, "SingleProcess"), (40, "MultiProcessing")])
def test_the_loaders_spans_cost_what_the_gpu_waited_in_them(tmp_path, waited_ms, iterator, is_from_2021):
    trace = loading_steps(60, waited_ms, iterator)
    if is_from_2021:
        trace.as_in_2021()
    result = report(trace.write(tmp_path / "trace.json"))

    [finding] = result["findings"]
    assert (finding["id"], finding["place"]) == ("input-bound", {"setting": "num_workers"})
    assert (finding["evidence"]["loading_ms"], finding["evidence"]["wait_ms"]) == pytest.approx((60, waited_ms))
    assert finding["max_speedup"] == pytest.approx(100 / (100 - waited_ms))
    assert ("num_workers=0" in finding["explanation"]) == (iterator == "SingleProcess")
    assert by_name(result["waterfall"]["parts"])["idle"]["ms"] == pytest.approx(0)
    assert_one_wait(result, waited_ms)
    assert f"for {waited_ms}.0 ms of each 100 ms batch ({waited_ms}%)" in finding["explanation"]


def test_loading_that_hides_behind_the_gpus_work_costs_nothing(tmp_path):
    assert_quiet(loading_steps(60, 14).write(tmp_path / "trace.json"), "input-bound")


def test_a_loader_on_a_thread_of_its_own_is_not_blamed_for_a_slow_host(tmp_path):
    assert list(findings(loading_steps(60, 60, thread=555).write(tmp_path / "trace.json"))) == ["host-bound"]


@pytest.mark.parametrize("ends_with_a_fetch", [False, True])
def test_on_a_cpu_the_model_also_waits_for_the_loaders_own_operators(tmp_path, ends_with_a_fetch):
    trace = TraceWriter()
    for number in range(5 + ends_with_a_fetch):
        with trace.step(number):
            with trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
                trace.work(20)
                with trace.operator("aten::stack"):
                    trace.work(10)
            if number < 5:
                with trace.operator("aten::mm"):
                    trace.work(70)
    result = report(trace.write(tmp_path / "trace.json"))
    assert_one_wait(result, 30)
    assert result["waterfall"]["rest"]["ms"] == pytest.approx(70, abs=0.01)
