"""When it traces, what it logs, and how it fails."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn

from lightning_gpustats import MemoryTracerCallback, MemStats
from lightning_gpustats._memory import callback
from lightning_gpustats._memory import module_tracker as tracker
from lightning_gpustats._memory.allocations import ProfilerLog, StorageLog
from lightning_gpustats._memory.module_tracker import CallStack
from tests.memory.support import (
    DIVISOR_BYTES,
    KINDS,
    MIB,
    At,
    attached,
    course,
    fit,
    mlp,
    parameter_bytes,
    rows,
    traces,
)
from tests.support import Repeat, Task, loader, make_trainer, read_csv, read_tensorboard

BATCH = torch.ones(4, 8)


def traced_steps(folder):
    return [trace["step"] for trace in traces(folder)]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [2]),
        ({"warmup": 0, "every_n_steps": 5}, [0, 5, 10]),
        ({"warmup": 3, "every_n_steps": 4}, [3, 7, 11]),
        ({"every_n_steps": None}, [2]),
    ],
)
def test_schedule_and_nothing_attached_in_between(tmp_path, settings, steps):
    task, busy = Task(), []
    look = At(lambda index: busy.append(index) if attached(task) else None)
    fit(tmp_path, task, BATCH, 12, MemoryTracerCallback(**settings), after=[look])
    assert traced_steps(tmp_path) == busy == steps
    assert attached(task) == 0


@pytest.mark.cuda
@pytest.mark.parametrize(("oom_report", "expected"), [(True, [0, 1, 4]), (False, [4])])
def test_on_cuda_the_first_two_steps_are_watched_for_the_oom_report(tmp_path, oom_report, expected):
    task, busy = Task(), []
    look = At(lambda index: busy.append(index) if attached(task) or torch._C._cuda_isHistoryEnabled() else None)
    fit(tmp_path, task, BATCH.cuda(), 7, MemoryTracerCallback(warmup=4, oom_report=oom_report), after=[look])
    assert busy == expected
    assert traced_steps(tmp_path) == [4]


class Unsized:
    def __iter__(self):
        return iter([BATCH, BATCH])


@pytest.mark.parametrize(
    ("data", "options", "step"),
    [
        (Repeat(BATCH, 1), {}, 0),
        (Repeat(BATCH, 1), {"max_epochs": 2}, 1),
        (Repeat(BATCH, 50), {"limit_train_batches": 2}, 1),
        (Repeat(BATCH, 50), {"max_steps": 2, "max_epochs": -1}, 1),
        (Repeat(BATCH, 50), {"max_steps": 1, "accumulate_grad_batches": 4}, 0),
        (Unsized(), {}, 1),
    ],
)
def test_a_run_shorter_than_the_warmup_is_still_traced(tmp_path, data, options, step):
    make_trainer(tmp_path, [MemoryTracerCallback()], **options).fit(Task(), data)
    assert traced_steps(tmp_path) == [step]
    assert list(read_csv(tmp_path)["memory/peak_mib"]) == [step]


def test_fast_dev_run_gives_stats_and_no_file(tmp_path):
    tracer = MemoryTracerCallback()
    make_trainer(tmp_path, [tracer], fast_dev_run=True).fit(Task(), loader())
    assert len(tracer.stats.param_order()) == 4
    assert not list(tmp_path.rglob("*.jsonl"))


@pytest.mark.parametrize(("accumulate", "recorded"), [(2, 2), (3, 3), (16, 3)])
def test_accumulation_traces_the_first_two_batches_and_the_last(tmp_path, device, accumulate, recorded):
    task = Task(optimizer=torch.optim.Adam)
    trace = fit(tmp_path, task, BATCH.to(device), 3 * accumulate, accumulate_grad_batches=accumulate)
    assert traced_steps(tmp_path) == [1]
    assert trace["batches"] == course(trace).count("before backward network") == recorded
    assert course(trace).count("before optimizer") == 1
    assert course(trace)[-1] == "after optimizer"
    assert trace["kinds"]["gradients"] == parameter_bytes(task)
    assert rows(trace)["network.1"]["activation_bytes"] == 4 * 16 * 4


def test_metrics_reach_every_logger_at_the_next_logging_step(tmp_path):
    loggers = [CSVLogger(tmp_path, name="", version=""), TensorBoardLogger(tmp_path / "tb", name="", version="")]
    tracer = MemoryTracerCallback(every_n_steps=10, top_modules=2, keys="all")
    trace = fit(tmp_path, mlp(8, 512, 256, 4), BATCH, 20, tracer, logger=loggers)
    kinds = {*KINDS, "model_data", "non_model_data"} - {"kept"}  # A CPU's allocator does not say what it holds.
    expected = {f"memory/{kind}_mib": trace["kinds"][kind] / MIB for kind in kinds}
    expected["memory/peak_mib"] = trace["peak_bytes"] / MIB
    expected["memory_by_module/network.2_mib"] = 4 * (512 * 256 + 256) / MIB
    expected["memory_by_module/network.0_mib"] = 4 * (8 * 512 + 512) / MIB
    for curves in (read_csv(tmp_path), read_tensorboard(tmp_path / "tb")):
        ours = {key: curve for key, curve in curves.items() if key.startswith("memory")}
        assert {key: curve[14] for key, curve in ours.items()} == pytest.approx(expected)
        assert all(list(curve) == [4, 14] for curve in ours.values())
        assert {4, 14} <= set(curves["loss"])


def test_module_keys_stay_fixed_and_safe(tmp_path):
    class Growing(nn.Module):
        repeats = 1

        def forward(self, x):
            return x.repeat(self.repeats, 1)

    network = nn.Sequential()
    network.add_module("größe (1)", nn.Linear(8, 8))
    network.add_module("late", Growing())
    grow = At(lambda index: setattr(network.late, "repeats", 1000 if index > 5 else 1))
    trace = fit(tmp_path, network, BATCH, 10, MemoryTracerCallback(every_n_steps=5, top_modules=1), [grow])
    assert rows(trace)["network.late"]["activation_bytes"] == 1000 * BATCH.nbytes
    assert rows(trace)["network.größe (1)"]["parameter_bytes"] == 4 * 72
    (key,) = (key for key in read_csv(tmp_path) if key.startswith("memory_by_module"))
    assert key.startswith("memory_by_module/network.gr__e__1_-")


def test_a_filtered_module_counts_as_part_of_its_ancestor(tmp_path):
    network = nn.Sequential(mlp(8, 16, 8), mlp(8, 32, 4))
    tracer = MemoryTracerCallback(module_filter=lambda name, module: name.count(".") == 1)
    trace = fit(tmp_path, network, BATCH, tracer=tracer)
    assert list(rows(trace)) == ["Task", "network.0", "network.1"]
    assert rows(trace)["network.1"]["parameter_bytes"] == parameter_bytes(network[1])
    assert rows(trace)["network.1"]["activation_bytes"] == 4 * (32 + 4) * 4
    assert tracer.stats.param_used_step("network.1.2.bias") == [1, 2]


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_the_batch_is_described_also_when_the_step_fetches_it(tmp_path):
    class Fetching(Task):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0]["x"])

    trace = fit(tmp_path, Fetching(), {"x": BATCH, "y": [torch.ones(4), "text"]})
    assert (trace["batch_size"], trace["batch_shapes"]) == (4, {"x": [4, 8], "y.0": [4]})
    assert trace["batch_bytes"] == 4 * 8 * 4 + 4 * 4


def test_a_batch_that_is_skipped_leaves_nothing_and_the_next_is_traced(tmp_path):
    class Skipping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (0, 2) else None

        def on_train_epoch_start(self):
            assert attached(self) == 0

    trace = fit(tmp_path, Skipping(), BATCH, 4, max_epochs=2)
    assert len(traces(tmp_path)) == 1
    assert course(trace).count("before forward network") == 1


def test_the_users_error_in_a_traced_step_passes_and_leaves_nothing(tmp_path, device):
    task, error = Task(), KeyError("mine")

    def fail(module, args):
        raise error

    task.network[2].register_forward_pre_hook(fail)
    with pytest.raises(KeyError) as raised:
        fit(tmp_path, task, BATCH.to(device), tracer=MemoryTracerCallback(warmup=0))
    assert raised.value is error
    assert attached(task) == 1
    assert device == "cpu" or not torch._C._cuda_isHistoryEnabled()


@pytest.mark.plants_failure
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (CallStack, "enter"),
        (CallStack, "leave"),
        (CallStack, "move_backward_to"),
        (ProfilerLog, "track"),
        (ProfilerLog, "take_reading"),
        (ProfilerLog, "readings"),
        (StorageLog, "track"),
        (StorageLog, "track_flowing"),
        (StorageLog, "postpone_readings"),
        (StorageLog, "readings"),
    ],
)
def test_an_error_of_ours_is_one_warning(tmp_path, monkeypatch, messages, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    task = Task()
    trainer = make_trainer(tmp_path, [MemoryTracerCallback(every_n_steps=1, profile_cpu=owner is ProfilerLog)])
    trainer.fit(task, Repeat(BATCH, 6))
    assert trainer.global_step == 6
    (warning,) = messages.warnings
    assert "MemoryTracerCallback failed" in warning
    assert "ZeroDivisionError" in warning
    assert attached(task) == 0


def test_the_number_of_events_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "MOST_EVENTS", 20)
    trace = fit(tmp_path, nn.Sequential(*[nn.Linear(8, 8)] * 100), BATCH)
    assert len(trace["events"]["module"]) < 50
    assert trace["kinds"]["activations"] == pytest.approx(100 * BATCH.nbytes + DIVISOR_BYTES["cpu"], abs=16)
    assert any("not told apart" in limit for limit in trace["limits"])


def test_the_file_stays_bounded_and_keeps_the_first_the_highest_and_the_latest_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(callback, "LARGEST_FILE", 30_000)
    path, sizes = tmp_path / "gpustats" / "memory-rank0.jsonl", []
    measure = At(end=lambda index: sizes.append(path.stat().st_size))

    class OnceLarger(Task):
        def loss(self, batch):
            return super().loss(batch.repeat(100, 1) if self.global_step == 3 else batch)

    fit(tmp_path, OnceLarger(), BATCH, 40, MemoryTracerCallback(warmup=0, every_n_steps=1), after=[measure])
    assert 25_000 < max(sizes) <= 30_000
    steps = traced_steps(tmp_path)
    assert (steps[:2], steps[-1]) == ([0, 3], 39)
    assert steps == sorted(set(steps))


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("warmup", -1, ValueError),
        ("warmup", 1.5, TypeError),
        ("every_n_steps", 0, ValueError),
        ("top_modules", "5", TypeError),
        ("module_filter", "encoder", TypeError),
        ("module_filter", lambda module: True, TypeError),
        ("oom_report", "no", TypeError),
        ("all_ranks", None, TypeError),
        ("profile_cpu", "yes", TypeError),
    ],
)
def test_bad_arguments_are_named(argument, value, error):
    with pytest.raises(error, match=argument):
        MemoryTracerCallback(**{argument: value})


class TestOperatorHooks:
    def test_they_run_around_each_module_in_traced_steps_only(self, tmp_path, device):
        task, tracer, calls = Task(nn.Sequential(nn.Linear(8, 8), nn.ReLU())), MemoryTracerCallback(), []

        def recording(moment):
            return lambda name, module: calls.append((moment, name, module is task.get_submodule(name))) or "ignored"

        moments = ("before_forward", "after_forward", "before_backward", "after_backward")
        tracer.register_operator_hook(**{moment: recording(moment) for moment in moments})
        fit(tmp_path, task, BATCH.to(device), 5, tracer)
        expected = []
        for phase, order in (("forward", "01"), ("backward", "10")):
            inner = [(f"{edge}_{phase}", f"network.{i}", True) for i in order for edge in ("before", "after")]
            expected += [(f"before_{phase}", "network", True), *inner, (f"after_{phase}", "network", True)]
        assert calls == expected

    def test_the_gradient_is_there_after_backward_and_not_before(self, tmp_path):
        tracer, has_gradient = MemoryTracerCallback(module_filter=lambda name, m: isinstance(m, nn.Linear)), []

        def look(name, module):
            has_gradient.append(module.weight.grad is not None)

        tracer.register_operator_hook(before_backward=look, after_backward=look)
        fit(tmp_path, Task(), BATCH, tracer=tracer)
        assert has_gradient == [False, True, False, True]

    def test_remove(self, tmp_path):
        tracer, names = MemoryTracerCallback(warmup=0, every_n_steps=1), []
        handle = tracer.register_operator_hook(before_forward=lambda name, module: names.append(name))
        fit(tmp_path, nn.Linear(8, 8), BATCH, 5, tracer, after=[At(end=lambda index: index == 1 and handle.remove())])
        assert names == ["network"] * 2

    @pytest.mark.parametrize("moment", ["before_forward", "after_forward", "before_backward", "after_backward"])
    def test_their_errors_reach_the_user(self, tmp_path, device, moment):
        task, tracer = Task(nn.Linear(8, 8)), MemoryTracerCallback()
        tracer.register_operator_hook(**{moment: lambda name, module: {}[name]})
        with pytest.raises(KeyError, match="network"):
            fit(tmp_path, task, BATCH.to(device), tracer=tracer)
        assert attached(task) == 0

    def test_bad_hooks_are_named(self):
        with pytest.raises(TypeError, match="at least one"):
            MemoryTracerCallback().register_operator_hook()
        with pytest.raises(TypeError, match="after_backward must take two"):
            MemoryTracerCallback().register_operator_hook(after_backward=lambda module: None)


class TestMemStats:
    @pytest.fixture
    def run(self, tmp_path):
        class WithSpare(Task):
            def __init__(self):
                super().__init__(nn.Sequential(nn.Linear(8, 1000, bias=False), nn.Linear(1000, 2, bias=False)))
                self.spare = nn.Linear(3, 3)

        task, tracer = WithSpare(), MemoryTracerCallback(every_n_steps=1, profile_cpu=True)
        trace = fit(tmp_path, task, torch.ones(64, 8), 4, tracer)
        return task, tracer, trace

    def test_intervals_match_closed_forms(self, run):
        _, tracer, trace = run
        batch, hidden, output = 64 * 8 * 4, 64 * 1000 * 4, 64 * 2 * 4
        first_gradient, second_gradient = 8 * 1000 * 4, 1000 * 2 * 4
        expected = [
            batch + hidden,
            # It runs on through the loss's backward. The old gradients, cleared in between, were model data.
            batch + hidden + 2 * output,
            batch + 2 * hidden + output + second_gradient,
            batch + hidden + first_gradient,
        ]
        assert tracer.stats.non_model_data_list("cpu") == pytest.approx(expected, abs=32)
        assert tracer.stats.max_non_model_data("cpu") == pytest.approx(expected[2], abs=32)
        assert tracer.stats.max_overall("cpu") == trace["peak_bytes"]

    def test_parameters_by_name_or_as_themselves(self, run):
        task, tracer, _ = run
        stats = tracer.stats
        assert stats.param_order() == ["network.0.weight", "network.1.weight"]
        assert stats.param_used_step("network.0.weight") == stats.param_used_step(task.network[0].weight) == [0, 3]
        assert stats.param_used_step(task.network[1].weight) == [1, 2]
        for unused in (task.spare.weight, "spare.weight", "nothing", nn.Parameter(torch.ones(1))):
            assert stats.param_used_step(unused) is None
        with pytest.raises(TypeError, match="parameter or its name"):
            stats.param_used_step(task.spare)

    def test_the_order_is_that_of_use(self, tmp_path):
        class Reversed(nn.Sequential):
            def forward(self, x):
                return self[0](self[1](x))

        tracer = MemoryTracerCallback()
        fit(tmp_path, Reversed(nn.Linear(8, 8, bias=False), nn.Linear(8, 8)), BATCH, tracer=tracer)
        assert tracer.stats.param_order() == ["network.1.weight", "network.1.bias", "network.0.weight"]

    def test_another_device_has_no_invented_figure(self, run):
        with pytest.raises(ValueError, match="traced on 'cpu'"):
            run[1].stats.max_overall("cuda")

    def test_clear(self, run):
        stats = run[1].stats
        stats.clear()
        for empty in (stats, MemoryTracerCallback().stats):
            assert (empty.max_overall("cpu"), empty.max_non_model_data("cuda"), empty.step) == (0, 0, None)
            assert empty.non_model_data_list("cpu") == empty.param_order() == []
            assert empty.param_used_step(run[0].network[0].weight) is None

    def test_it_keeps_no_tensor_alive(self, tmp_path):
        task, tracer = Task(), MemoryTracerCallback()
        fit(tmp_path, task, BATCH, tracer=tracer)
        weight, stats = weakref.ref(task.network[0].weight), tracer.stats
        del task, tracer  # Lightning gives each callback the module's `log`.
        gc.collect()
        assert weight() is None
        assert stats.param_used_step("network.0.weight") == [0, 3]

    def test_loaded_and_copied_stats_give_the_same_answers(self, run, tmp_path):
        task, tracer, _ = run
        path = tmp_path / "gpustats" / "memory-rank0.jsonl"
        with path.open("a") as file:
            file.write('{"format_version":1,"step":4,"ti')
        for other in (MemStats.load(path), pickle.loads(pickle.dumps(tracer.stats)), copy.deepcopy(tracer).stats):
            assert (other.step, other.device_type) == (3, "cpu")
            assert other.non_model_data_list("cpu") == tracer.stats.non_model_data_list("cpu")
            assert other.param_used_step("network.1.weight") == [1, 2]
            with pytest.raises(ValueError, match="only by name"):
                other.param_used_step(task.network[1].weight)
        assert MemStats.load(str(path), step=2).step == 2
        with pytest.raises(ValueError, match=r"no trace of step 7; it has steps \[2, 3\]"):
            MemStats.load(path, step=7)

    @pytest.mark.parametrize("section", ["peak_bytes", "modules", "events", "parameter_aliases", "limits"])
    def test_damage_is_an_error_only_in_a_section_that_the_stats_need(self, run, tmp_path, section):
        _, _, trace = run
        (tmp_path / "file").write_text(json.dumps({**trace, section: "damaged"}))
        if section == "limits":
            assert MemStats.load(tmp_path / "file").max_overall("cpu") == trace["peak_bytes"]
        else:
            with pytest.raises(ValueError, match="damaged trace"):
                MemStats.load(tmp_path / "file")

    def test_load_from_a_url(self, tmp_path):
        tracer, url = MemoryTracerCallback(), f"memory://{tmp_path.name}"
        make_trainer(url, [tracer]).fit(Task(), loader(3))
        assert MemStats.load(f"{url}/gpustats/memory-rank0.jsonl").max_overall("cpu") == tracer.stats.max_overall("cpu")

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            (b"", "no memory trace"),
            (b"step,loss\n1,0.5\n3\n\xff\xfe", "no memory trace"),
            (json.dumps({"format_version": 99, "events": {}}).encode(), "format version 99"),
            (json.dumps({"format_version": 1, "events": {}}).encode(), "damaged"),
            (json.dumps({"format_version": 1, "step": 4, "stage": "train", "metrics": {}}).encode(), "no memory trace"),
        ],
    )
    def test_bad_files_get_a_clear_error(self, tmp_path, content, message):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            MemStats.load(tmp_path / "file")
