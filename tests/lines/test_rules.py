"""What the report makes of stored stacks. Each run has 100 batches of 100 ms."""

import pytest

from lightning_gpustats._format import schema
from lightning_gpustats._report.read.load import load_run
from lightning_gpustats._report.render.flame import flame_graphs
from tests.report.records import budget, rows, stack, store
from tests.report.support import assert_quiet, command, findings, report, unchecked

PLACE = {"file": "/code/train.py", "line": 12, "function": "step"}


def in_steps(folder, busy_pct, *stacks, metrics=(), **description):
    """The GPU works for `busy_pct` of the time, and the rest of the host's 10 s are in backward."""
    rest = stack(10 - sum(stack.seconds for stack in stacks), doing="model")
    changes = {"batch_time/intra_step_ms": 100, "batch_time/inter_step_ms": 0, "gpu0/utilization.gpu_pct": busy_pct}
    stacks = [*stacks, rest]
    return store(folder, rows(changes | dict(metrics)), stacks=stacks, time_budget=budget(training=10), **description)


def loading(folder, *stacks, **description):
    """The GPU waits for data for 6 s."""
    times = {"batch_time/intra_step_ms": 40, "batch_time/inter_step_ms": 60, "gpu0/utilization.gpu_pct": 40}
    return store(folder, rows(times), stacks=stacks, time_budget=budget(training=4, data=6), **description)


def costs(folder):
    return {line["line"]: line["seconds"] for line in report(folder)["hot_lines"]}


@pytest.mark.parametrize(("busy_pct", "gain"), [(20, 2.0), (80, 1.25), (100, None)])
def test_a_line_gains_no_more_than_its_own_time_and_the_gpus_idle_time(busy_pct, gain):
    folder = in_steps("run", busy_pct, stack(5, 12, inside="time.sleep"))

    assert costs(folder) == pytest.approx({12: 5 * (1 - busy_pct / 100)} if gain else {})
    if gain is None:
        assert_quiet(folder, "slow-code")
    else:
        finding = findings(folder)["slow-code"]
        assert (finding["place"], finding["max_speedup"]) == (PLACE, pytest.approx(gain))
        assert report(folder)["hot_lines"][0].items() >= {**PLACE, "inside": "time.sleep", "process": "main"}.items()


def test_a_line_is_in_its_costliest_call_though_that_is_spread_over_a_librarys_stacks():
    saving = [stack(1.5, 12, inside="PIL.Image.save") for _ in range(2)]
    for line, each in enumerate(saving):
        each.frames += (schema.StackFrame("PIL/ImageFile.py", line, "_save", True),)

    [line] = report(in_steps("run", 20, stack(2, 12, inside="sorted"), *saving))["hot_lines"]
    assert line["inside"] == "PIL.Image.save"


@pytest.mark.parametrize(("logger", "way_out"), [("CSVLogger", "fewer values"), ("WandbLogger", "writes locally")])
def test_only_a_logger_that_may_be_remote_is_told_to_write_locally(logger, way_out):
    folder = store("run", rows(), time_budget=budget(training=10, logging=5), loggers=[schema.LoggerIdentity(logger)])
    assert findings(folder)["slow-hook"]["advice"][0].endswith(f"{way_out}.")


def test_a_loop_of_operators_gains_its_share_of_backward_too():
    phases = {"batch_time/forward_ms": 40, "batch_time/backward_ms": 60}
    found = findings(in_steps("run", 20, stack(3, 12, doing="operator"), metrics=phases))
    assert {name: finding["max_speedup"] for name, finding in found.items()} == {"slow-code": pytest.approx(4)}


def test_a_pause_during_warm_up_is_no_cost_of_each_batch():
    assert_quiet(in_steps("run", 20, stack(5, 12, mean_step=3)), "slow-code")


@pytest.mark.parametrize(("workers", "advice"), [(None, "The loader is no DataLoader"), (0, "Load in the background")])
def test_only_a_data_loader_is_given_a_data_loaders_settings(workers, advice):
    folder = loading("run", train_loaders=[schema.Loader(num_workers=workers)])
    assert findings(folder)["input-bound"]["advice"][0].startswith(advice)


def test_the_line_that_iterates_over_the_loader_is_not_blamed_for_it():
    folder = loading("run", stack(6, 12, "data", "operator", inside="torch._BaseDataLoaderIter.__next__"), loop="plain")
    assert findings(folder)["input-bound"]["place"] == {"setting": "num_workers"}


@pytest.mark.parametrize(("function", "is_named"), [("accuracy", True), ("Block.forward", False)])
def test_slow_validation_names_a_metrics_operators_and_not_the_models(function, is_named):
    stacks, seconds = [stack(6, 12, "evaluation", "operator", function)], budget(training=10, evaluation=6)
    folder = store("run", rows(), stacks=stacks, time_budget=seconds, accelerator="cpu", devices=[])
    assert bool(findings(folder)["slow-evaluation"]["place"]) == is_named


def test_the_gpu_was_busy_for_at_least_its_matmuls_whatever_nvml_read():
    folder = in_steps("run", 1, metrics={"flops/mfu": 0.1})
    assert findings(folder)["host-bound"]["max_speedup"] == pytest.approx(10)


def test_without_the_gpus_idle_time_no_line_of_the_step_is_blamed():
    times = rows()
    for row in times:
        del row.metrics["gpu0/utilization.gpu_pct"]
    folder = store("run", times, stacks=[stack(10, 12)], time_budget=budget(training=10))
    assert (costs(folder), "slow-code" in unchecked(folder)) == ({}, True)


@pytest.mark.parametrize(
    ("doing", "is_blamed"), [("python", True), ("sync", True), ("operator", False), ("model", False)]
)
def test_on_a_cpu_operators_are_listed_but_are_no_fault(doing, is_blamed):
    folder = in_steps("run", 0, stack(5, 12, doing=doing), accelerator="cpu", devices=[])
    assert (costs(folder), "slow-code" in findings(folder)) == (pytest.approx({12: 5}), is_blamed)


@pytest.mark.parametrize(("doing", "rule"), [("python", "slow-code"), ("operator", "host-bound")])
def test_a_function_of_plain_python_is_judged_whole_and_operators_by_the_line(doing, rule):
    folder = in_steps("run", 50, *(stack(0.5, line, doing=doing) for line in range(12, 20)))
    assert [name for name, finding in findings(folder).items() if finding["severity"] == "warning"] == [rule]


@pytest.mark.parametrize(("seconds", "place"), [(3.1, PLACE), (2.9, {})])
def test_small_kernels_lead_with_the_line_that_calls_the_layers(seconds, place):
    folder = in_steps("run", 20, stack(seconds, 12, doing="model", inside="torch.LSTMCell.forward"))
    assert findings(folder)["host-bound"]["place"] == place


def test_the_line_that_calls_backward_is_not_the_place_of_small_kernels():
    folder = in_steps("run", 20, stack(7, 12, doing="model", inside="torch.Tensor.backward"))
    assert findings(folder)["host-bound"]["place"] == {}


@pytest.mark.parametrize(("each_s", "is_named"), [(1.05, True), (0.95, False)])
def test_stock_advice_comes_only_when_the_cost_is_spread_out(each_s, is_named):
    lines = [stack(each_s, line, "data") for line in (12, 13, 14)]
    folder = loading("run", *lines, stack(6 - 3 * each_s, bucket="data"))

    finding = findings(folder)["input-bound"]
    assert finding["place"] == (PLACE if is_named else {"setting": "num_workers"})
    assert ("num_workers" in finding["advice"][0]) != is_named


@pytest.mark.parametrize(("inside", "advises_workers"), [("np.cos", False), ("requests.get", True)])
def test_workers_without_a_core_are_advised_only_for_a_line_that_waits(inside, advises_workers):
    folder = loading("run", stack(6, 12, "data", inside=inside), cpu_cores=1)
    assert ("num_workers" in " ".join(findings(folder)["input-bound"]["advice"])) == advises_workers


@pytest.mark.parametrize(("busy_s", "expected"), [(24, {12: 4.5, 13: 1.5}), (2, {12: 1.5, 13: 0.5})])
def test_the_wait_for_workers_goes_to_their_lines_as_far_as_they_were_busy(busy_s, expected):
    theirs = [stack(share * busy_s, line, "data", process="worker") for line, share in ((12, 0.75), (13, 0.25))]
    assert costs(loading("run", stack(6, 30, "data", "workers"), *theirs)) == pytest.approx(expected)


def test_a_wait_for_the_gpu_takes_none_of_the_blame_of_the_line_after_it():
    folder = in_steps("run", 60, stack(6, 11, doing="sync", inside="loss.item"), stack(4, 12))

    assert costs(folder) == pytest.approx({12: 4})
    sync = findings(folder)["host-sync"]
    assert (sync["place"]["line"], sync["max_speedup"]) == (11, pytest.approx(1 / 0.6))


def test_small_kernels_do_not_claim_the_idling_that_a_sync_explains():
    assert list(findings(in_steps("run", 60, stack(6, 11, doing="sync", inside="loss.item")))) == ["host-sync"]


def test_syncs_that_take_longer_than_the_gpu_works_are_a_cost_themselves():
    folder = in_steps("run", 10, stack(9, 11, doing="sync", inside="item"))
    assert (costs(folder)[11], list(findings(folder))) == (pytest.approx(8), ["slow-code"])


@pytest.mark.parametrize(
    ("python_s", "function", "gain"), [(0.8, "score", 1 / 0.42), (0.7, "score", None), (0.8, "Net.forward", None)]
)
def test_on_a_cpu_a_loop_of_small_operators_counts_with_them(python_s, function, gain):
    loop = stack(5, 12, doing="operator", function=function), stack(python_s, 11, function=function)
    found = findings(in_steps("run", 0, *loop, accelerator="cpu", devices=[]))
    assert found.get("slow-code", {}).get("max_speedup") == pytest.approx(gain)


def test_nobody_is_told_to_edit_a_library():
    frame = schema.StackFrame("zoo/data/series.py", 7, "window", is_library=True)
    finding = findings(loading("run", stack(6, bucket="data", frames=(frame,))))["input-bound"]
    assert finding["title"].endswith("at window (zoo/.../series.py:7)")
    first, second, *_ = (advice.partition(":")[0] for advice in finding["advice"])
    assert (first, second) == ("That line is in zoo", "Load in the background")


def test_a_damaged_line_costs_that_stack_and_a_note():
    folder = loading("run", stack(6, 12, "data"))
    with open(f"{folder}/gpustats/stacks-rank0.jsonl", "a") as file:
        file.write('{"format_version":1,"bucket":"da')
    assert costs(folder) == {12: 6}
    assert "Left out 1 damaged line of stacks-rank0.jsonl." in report(folder)["notes"]


def test_a_debugging_mode_comes_first_and_its_symptoms_are_left_out():
    folder = in_steps("run", 25, stack(5, 12, doing="operator"), debug_modes=["CUDA_LAUNCH_BLOCKING=1"])
    assert {name: finding["max_speedup"] for name, finding in findings(folder).items()} == {"debug-mode": 4}


def test_a_progress_bar_is_named_however_short_the_steps_and_not_by_a_line_of_tqdm():
    hooks = [schema.HookTime("TQDMProgressBar.on_train_batch_end", 2)]
    seconds = budget(training=8, hooks=2)
    seconds.hooks, seconds.batches = hooks, 100_000
    drawing = stack(2, bucket="hooks", frames=(schema.StackFrame("tqdm/std.py", 9, "refresh", is_library=True),))

    finding = findings(store("run", rows(), stacks=[drawing], time_budget=seconds))["slow-hook"]
    assert finding["place"] == {"function": hooks[0].name}
    assert "refresh_rate" in finding["advice"][0]


@pytest.mark.parametrize("start", [0, 10_000])
@pytest.mark.parametrize(("mean_step", "place"), [(140, PLACE), (105, {})])
def test_a_slowdown_leads_with_a_line_that_grew_and_not_with_one_that_was_always_slow(start, mean_step, place):
    times = rows(lambda number: {"batch_time/intra_step_ms": 50 + 5 * number}, count=21)
    for row in times:
        row.step += start
    stacks = [stack(10, 12, mean_step=start + mean_step), stack(11, doing="model", mean_step=start + 105)]
    folder = store("run", times, stacks=stacks, time_budget=budget(training=21), accelerator="cpu", devices=[])
    assert findings(folder)["slowdown"]["place"] == place


def test_the_text_gives_the_top_lines_without_their_folders_or_control_characters():
    text = command("report", loading("run", stack(6, 12, "data", function="\x1b[31mread", inside="np.load"))).out
    row = next(line for line in text.splitlines() if line.rstrip().endswith("np.load") and "60%" in line)
    assert "(train.py:12)" in row
    assert "/code" not in text
    assert "\x1b" not in text


def test_the_flame_graph_does_not_draw_the_ordinary_time_of_a_counted_step_as_monitoring(tmp_path):
    """Counting has added 0.5 s to batches that take 2 s without it."""
    stacks = [stack(8, 12), stack(2.5, 12, bucket="monitoring")]
    store(tmp_path, rows(), stacks=stacks, time_budget=budget(training=10, monitoring=0.5), accelerator="cpu")

    boxes = flame_graphs(load_run(str(tmp_path)), 100)["main"].children.values()
    assert {box.label: box.seconds for box in boxes} == pytest.approx({"training": 10, "monitoring": 0.5})
