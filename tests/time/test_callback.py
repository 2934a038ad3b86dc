"""TimeTracerCallback in a run: its schedule and files, and that it takes no part."""

import gc
import gzip
import importlib
import json
import pickle
import socket
import tempfile
import time

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.profiler import ProfilerActivity

from lightning_gpustats import GPUStatsMonitor, TimeTracerCallback, monitor
from lightning_gpustats._timing import tracing
from tests.every_callback.kit import Model, assert_logged, assert_nothing_attached, assert_same_weights, data, monitors
from tests.report.support import command, report
from tests.support import Repeat, Task, loader, make_trainer, read_csv, read_run_file

pytestmark = pytest.mark.slow  # Another process explains each trace.

KINDS = ("products", "attention", "other_kernels", "communication", "copies", "idle")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def traces(folder):
    return [(record["step"], record["steps"]) for record in read_run_file(folder, "time-rank0.jsonl")]


def modules_of(result):
    return {row["name"]: row for row in result["profile"]["modules"]}


@on_each_device
def test_with_no_arguments_it_traces_once_beside_the_other_monitors(tmp_path, messages, device):
    model = Model()
    make_trainer(tmp_path, [TimeTracerCallback(), *monitors()], accelerator=device).fit(model, data(20))
    assert_nothing_attached(model)
    assert (traces(tmp_path), messages.warnings) == ([(10, 3)], [])

    result, curves = report(tmp_path), read_csv(tmp_path)
    profile = result["profile"]
    assert_logged(curves)
    for kind in KINDS:
        ((step, ms),) = curves[f"step_time/{kind}_ms"].items()
        assert (step % 5, ms) == (4, pytest.approx(profile["kinds_ms"][kind] / 3))
    assert ("step_time/syncs" in curves) == (device == "cuda")
    assert sum(profile["kinds_ms"].values()) == pytest.approx(profile["span_ms"], abs=1e-4)
    modules = modules_of(result)
    outermost = [row["forward_ms"] + row["backward_ms"] for name, row in modules.items() if "." not in name]
    assert sum(outermost) == pytest.approx(profile["span_ms"] - profile["kinds_ms"]["idle"], abs=1e-3)
    assert min(modules[f"network.{number}"]["backward_ms"] for number in (0, 2, 3, 6)) > 0
    assert modules["(optimizer)"]["forward_ms"] > 0

    kept = tmp_path / "gpustats" / "trace-rank0.json.gz"
    header = {
        key: value for key, value in json.loads(gzip.decompress(kept.read_bytes())).items() if key != "traceEvents"
    }
    assert not header.get("host_name")
    assert json.dumps(socket.gethostname()) not in json.dumps(header)
    assert report(kept)["profile"]["kinds_ms"] == profile["kinds_ms"]
    assert command("report", tmp_path, "--html", tmp_path / "page.html").status == 0
    assert "network.3" in (tmp_path / "page.html").read_text(encoding="utf-8").partition('id="modules"')[2]


def test_the_search_for_another_profiler_counts_as_our_time(tmp_path, monkeypatch):
    """It walks the whole heap, which is slow in a process with many objects."""
    search = gc.get_referrers
    monkeypatch.setattr("gc.get_referrers", lambda kind: time.sleep(1) or search(kind))
    monkeypatch.setattr("lightning_gpustats._torch.profiler._other_references", None)
    make_trainer(tmp_path, [GPUStatsMonitor(), TimeTracerCallback()]).fit(Model(), data(20))

    result = report(tmp_path)
    assert result["time_budget"]["seconds"]["monitoring"] > 0.9
    assert [line for line in result["hot_lines"] if line["inside"] == "time.sleep"] == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.physical)])
def test_weights_are_bit_identical(tmp_path, device):
    def weights(name, callbacks):
        model = Model()
        make_trainer(tmp_path / name, callbacks, accelerator=device, accumulate_grad_batches=2).fit(model, data(12))
        return model.state_dict()

    assert_same_weights(weights("bare", []), weights("traced", [TimeTracerCallback(warmup=1, steps=2)]))
    assert traces(tmp_path / "traced") == [(1, 4)]


def test_on_a_cpu_the_heavy_layer_leads_and_idle_time_comes_from_ordinary_steps(tmp_path):
    class SlowWhenProfiled(nn.Linear):
        def forward(self, inputs):
            time.sleep(1.0 * torch.autograd.profiler._is_profiler_enabled)
            return super().forward(inputs)

    network = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024), SlowWhenProfiled(1024, 4))
    make_trainer(tmp_path, [TimeTracerCallback(warmup=2, steps=1)]).fit(Task(network), loader(10, batch_size=512))
    result = report(tmp_path)
    assert next(name for name in modules_of(result) if name.startswith("network.")) == "network.1"
    idle = next(part for part in result["waterfall"]["parts"] if part["name"] == "idle")
    assert result["waterfall"]["from_ordinary_steps"]
    assert [module["name"] for module in idle["modules"]][:1] == ["network.2"][: bool(idle["ms"])]
    assert idle["ms"] < 500 < result["profile"]["kinds_ms"]["idle"]


@on_each_device
def test_under_monitor(tmp_path, device):
    model = nn.Sequential()
    model.add_module('odd "name"\\\n', nn.Linear(8, 8))
    model.to(device)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(4, 8, device=device)
    with monitor(model, optimizer, log_dir=tmp_path, callbacks=[TimeTracerCallback(keep_trace=False)]) as run:
        for _ in range(20):
            with run.step(batch):
                model(batch).sum().backward()
                optimizer.step()
    assert traces(tmp_path) == [(10, 3)]
    assert modules_of(report(tmp_path))["odd _name___"]["backward_ms"] > 0
    assert not list(tmp_path.glob("gpustats/trace-*"))


def test_compiled_code_is_not_compiled_again_and_a_step_that_compiles_is_not_kept(tmp_path):
    def graphs_after(name, callbacks):
        torch.compiler.reset()
        graphs = []
        inner = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        network = nn.Sequential(torch.compile(inner, backend=lambda graph, _: graphs.append(graph) or graph))
        make_trainer(tmp_path / name, callbacks).fit(Task(network), loader(10))
        return len(graphs)

    assert graphs_after("traced", [TimeTracerCallback(warmup=0)]) == graphs_after("bare", []) == 1
    assert traces(tmp_path / "traced") == [(2, 3)]
    assert [name for name in modules_of(report(tmp_path / "traced")) if "." in name] == ["network.0"]


def test_a_step_that_compiles_a_function_again_is_not_kept_either(tmp_path):
    torch.compiler.reset()
    scale = torch.compile(lambda x, is_late: x * 2 if is_late else x * 3, backend="eager")

    class Changing(Task):
        def loss(self, batch):
            return scale(super().loss(batch), self.global_step >= 5)

    make_trainer(tmp_path, [TimeTracerCallback(warmup=4)]).fit(Changing(), loader(14))
    assert traces(tmp_path) == [(7, 3)]


@pytest.mark.plants_failure
def test_a_failure_while_tracing_is_not_blamed_on_the_warm_up(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._timing.callback.blocks_of", lambda units: 1 / 0)
    make_trainer(tmp_path, [TimeTracerCallback(warmup=2)]).fit(Task(), loader())
    assert read_run_file(tmp_path)["time_tracer"]["problem"].startswith("tracing failed")


def test_validation_and_the_runs_end_cut_a_trace_short(tmp_path):
    make_trainer(tmp_path / "a", [TimeTracerCallback(warmup=3)], max_epochs=2).fit(Task(), loader(5), loader(4))
    make_trainer(tmp_path / "b", [TimeTracerCallback(warmup=3)]).fit(Task(), loader(4))
    assert (traces(tmp_path / "a"), traces(tmp_path / "b")) == ([(3, 2)], [(3, 1)])
    operators = {row["name"]: row["calls"] for row in report(tmp_path / "a")["profile"]["operators"]}
    assert operators["aten::addmm"] == 2 * 2


def test_a_run_that_ends_in_the_warm_up_says_so(tmp_path, messages):
    make_trainer(tmp_path, [TimeTracerCallback()]).fit(Task(), loader(5))
    assert messages.warnings == ["TimeTracerCallback has no trace: the run ended within the warm-up of 10 steps."]


def test_training_goes_on_during_the_analysis_and_later_traces_wait_their_turn(tmp_path, monkeypatch):
    gate = tmp_path / "gate"
    waiting = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
    monkeypatch.setattr(tracing, "_WORKER", waiting + tracing._WORKER)

    class Opening(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 20:
                assert not (tmp_path / "gpustats" / "time-rank0.jsonl").exists()
                gate.touch()
                while not (tmp_path / "gpustats" / "time-rank0.jsonl").exists():
                    time.sleep(0.01)
                time.sleep(0.2)

    tracer = TimeTracerCallback(warmup=2, steps=1, every_n_steps=10)
    make_trainer(tmp_path, [tracer]).fit(Opening(), loader(33))
    first, second = traces(tmp_path)
    assert first == (2, 1)
    assert 20 < second[0] < 33


def test_the_worker_ignores_the_users_environment_and_never_imports_torch(tmp_path, monkeypatch, messages):
    for name in ("sitecustomize", "usercustomize", "msgspec", "gzip"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tracing, "_WORKER", f"{tracing._WORKER}; assert not {{'torch', 'site'}} & set(sys.modules)")
    make_trainer(tmp_path, [TimeTracerCallback(warmup=1, steps=1)]).fit(Task(), loader(3))
    assert (traces(tmp_path), messages.warnings) == ([(1, 1)], [])


@pytest.mark.parametrize(("wait", "warmup"), [(0, 0), (0, 6), (4, 1)], ids=["running", "warming up", "starts later"])
def test_it_gives_way_to_the_users_profiler(tmp_path, messages, wait, warmup):
    schedule = torch.profiler.schedule(wait=wait, warmup=warmup, active=6, repeat=1)

    class Stepping(Task):
        def on_train_batch_end(self, *_):
            profiler.step()

    with torch.profiler.profile(activities=[ProfilerActivity.CPU], schedule=schedule) as profiler:
        make_trainer(tmp_path, [TimeTracerCallback(warmup=3)]).fit(Stepping(), loader(14))
    assert [event.name for event in profiler.events()].count("aten::addmm") == 6 * 2
    assert len(messages.containing("another profiler was in use")) == len(messages.warnings) == 1
    assert report(tmp_path)["profile"] is None


def test_a_failure_in_a_traced_step_leaves_nothing_behind(tmp_path, monkeypatch, messages):
    class Failing(nn.Linear):
        def forward(self, inputs):
            if torch.autograd.profiler._is_profiler_enabled:
                raise ZeroDivisionError
            return super().forward(inputs)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    task = Task(Failing(8, 8))
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path / "failed", [TimeTracerCallback(warmup=2)]).fit(task, loader())
    assert_nothing_attached(task)
    assert "_compiled_call_impl" not in vars(task.network)
    assert not torch.autograd._profiler_enabled()

    monkeypatch.setattr(tracing, "_WORKER", "raise MemoryError")
    make_trainer(tmp_path / "broken", [TimeTracerCallback(warmup=2)]).fit(Task(), loader())
    assert messages.warnings == ["TimeTracerCallback has no trace: the trace could not be explained (MemoryError)."]
    assert not list(tmp_path.glob("gpustats-*"))


def test_a_loaders_workers_do_not_inherit_the_profiler(tmp_path):
    def check(worker):
        assert not torch.autograd._profiler_enabled()

    batches = loader(4, num_workers=1, worker_init_fn=check, multiprocessing_context="fork")
    make_trainer(tmp_path, [TimeTracerCallback(warmup=2)], max_epochs=2).fit(Task(), batches)
    assert traces(tmp_path) == [(2, 2)]


def test_with_the_other_import_path_after_pickling(tmp_path):
    package = importlib.import_module("pytorch_lightning")
    model = importlib.import_module("pytorch_lightning.demos.boring_classes").BoringModel()
    tracer = pickle.loads(pickle.dumps(TimeTracerCallback(warmup=1)))
    make_trainer(tmp_path, [tracer], package.Trainer, logger=False).fit(model, Repeat(torch.zeros(2, 32), 6))
    assert [traces(folder) for folder in (tmp_path / "gpustats").iterdir()] == [[(1, 3)]]


@pytest.mark.parametrize(
    "arguments",
    [{"warmup": -1}, {"steps": 0}, {"steps": 1.5}, {"every_n_steps": 4}, {"all_ranks": "yes"}, {"keep_trace": 2}],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        TimeTracerCallback(**arguments)


def test_a_lazy_module_that_is_never_called_does_not_cost_the_trace(tmp_path):
    model = Task()
    model.unused_head = nn.LazyLinear(4)
    make_trainer(tmp_path, [TimeTracerCallback(warmup=1, steps=2)]).fit(model, loader(5))

    assert traces(tmp_path) == [(1, 2)]


def test_the_waterfall_names_a_slow_hook_and_not_one_at_the_epochs_end(tmp_path, clock):
    class Plot(Callback):
        def on_train_batch_end(self, *_):
            time.sleep(0.03)

        def on_train_epoch_end(self, *_):
            time.sleep(5)

    class Timed(nn.Linear):
        def forward(self, inputs):
            time.sleep(0.07)
            return super().forward(inputs)

    make_trainer(tmp_path, [TimeTracerCallback(), Plot(), *monitors()]).fit(Task(Timed(8, 4)), loader(30))
    wait = report(tmp_path)["waterfall"]["parts"][0]
    assert (wait["name"], wait["share"]) == ("outside_steps", pytest.approx(0.3, rel=1e-3))
    assert wait["modules"] == [{"name": "Plot.on_train_batch_end", "ms": pytest.approx(30, rel=1e-3)}]
