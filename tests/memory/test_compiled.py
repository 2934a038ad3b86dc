"""Compiled code stays as it was, and is traced as one module."""

import warnings

import pytest
import torch
from torch import nn

from lightning_gpustats import MemoryTracerCallback
from tests.memory.support import attached, course, fit, parameter_bytes, rows, traces
from tests.support import Repeat, Task, make_trainer, watched_modules

pytestmark = pytest.mark.slow


class Counting:
    """A compiler back end that counts its graphs and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*arguments):
            self.runs += 1
            return graph(*arguments)

        return run


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.down, self.breaks = nn.Linear(8, 64), nn.Linear(64, 8), breaks

    def forward(self, x):
        x = self.up(x).tanh()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.down(nn.functional.dropout(x, 0.1))


class OwnCall(Block):
    """Hugging Face's layers are called like this, so the compiler reads torch's `__call__` too."""

    def __call__(self, *args):
        return super().__call__(*args)


class CallsCompiledFunction(Task):
    def loss(self, batch):
        return self.network[2](self.function(self.network[0](batch))).square().mean()


class Manual(Task):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class Unlogged(Task):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def build(way, **options):
    network = nn.Sequential(nn.Linear(8, 8), Block(breaks=way == "graph break"), Block())
    if way and way.endswith("own call"):
        network[1], way = OwnCall(), way.removesuffix(", own call")
    task = Unlogged(network)
    if way in ("whole", "graph break"):
        return torch.compile(task, **options)
    if way == "manual":
        task = Manual(network)
        task.automatic_optimization = False
        return torch.compile(task, **options)
    if way == "submodule":
        network[1] = torch.compile(network[1], fullgraph=True, **options)
    elif way == "in place":
        network[1].compile(**options)
    elif way == "built-in in place":
        network.compile(**options)
    elif way == "built-in submodule":
        task.network = torch.compile(network, fullgraph=True, **options)
    elif way in ("beside the original", "outside the tree"):
        task = CallsCompiledFunction(network)
        network[1] = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        setter = setattr if way == "beside the original" else object.__setattr__
        setter(task, "function", torch.compile(network[1], **options))
    elif way == "regional":
        network[1].compile(fullgraph=True, **options)
        network[2].compile(fullgraph=True, **options)
    elif way == "forward":
        network[1].forward = torch.compile(network[1].forward, **options)
    elif way == "function":
        task = CallsCompiledFunction(network)
        task.function = torch.compile(lambda x: network[1](x).sin(), fullgraph=True, **options)
    return task


WAYS = [
    "whole",
    "graph break",
    "manual",
    "submodule",
    "in place",
    "built-in in place",
    "built-in submodule",
    "beside the original",
    "outside the tree",
    "regional",
    "forward",
    "function",
    "function, own call",
    "regional, own call",
    "submodule, own call",
]


class Reshaping:
    """The fourth batch has a new size, so the model is compiled again in mid-run."""

    def __len__(self):
        return 7

    def __iter__(self):
        return (torch.ones(4 if index < 3 else 6, 8) for index in range(7))


@pytest.mark.parametrize("way", WAYS)
def test_no_more_graphs_no_fewer_runs_no_new_warnings_and_the_same_weights(tmp_path, way):
    def train(callbacks):
        torch.compiler.reset()
        torch.manual_seed(0)
        backend = Counting()
        task = build(way, backend=backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(tmp_path, callbacks, logger=False).fit(task, Reshaping())
        assert attached(task) == 0
        return (backend.graphs, backend.runs), task.state_dict(), {str(warning.message) for warning in caught}

    plain_counts, plain_weights, plain_warnings = train([])
    counts, weights, new_warnings = train([MemoryTracerCallback(warmup=0, every_n_steps=1)])
    assert counts == plain_counts
    assert new_warnings <= plain_warnings
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)
    (run_folder,) = (tmp_path / "gpustats").glob("*/gpustats")
    assert traces(run_folder.parent)[-1]["step"] == 6


@pytest.mark.parametrize(
    ("way", "compiled"),
    [
        ("whole", ["Unlogged"]),
        ("submodule", ["network.1"]),
        ("in place", ["network.1"]),
        ("built-in in place", ["network"]),
        ("regional", ["network.1", "network.2"]),
        ("forward", ["network.1"]),
        ("function", ["network.1.up", "network.1.down"]),
    ],
)
def test_a_compiled_region_is_one_module_under_the_users_name(tmp_path, device, way, compiled):
    task, tracer = build(way, backend="aot_eager"), MemoryTracerCallback()
    trace = fit(tmp_path, task, torch.randn(4, 8, device=device), tracer=tracer)
    assert [name for name, row in rows(trace).items() if row["compiled"]] == compiled
    assert any("compiled" in limit for limit in trace["limits"])
    assert (
        sum(row["parameter_bytes"] for row in trace["modules"]) == trace["kinds"]["gradients"] == parameter_bytes(task)
    )
    assert sorted(tracer.stats.param_order()) == sorted(name for name, _ in build(None).named_parameters())
    if "network.1" in compiled:
        row = rows(trace)["network.1"]
        assert (row["class"], row["parameter_bytes"]) == ("Block", parameter_bytes(Block()))
        assert row["activation_bytes"] >= 4 * 8 * 4
        assert "network.1.up" not in rows(trace)
        assert "before backward network.1" in course(trace)


def test_a_trace_that_meets_the_compiler_is_put_off_unless_the_run_ends(tmp_path):
    batch = torch.randn(4, 8)
    later = fit(tmp_path / "long", build("submodule", backend="eager"), batch, 4, MemoryTracerCallback(warmup=0))
    assert later["step"] == 1
    torch.compiler.reset()
    only = fit(tmp_path / "short", build("submodule", backend="eager"), batch, 1)
    assert any("This step compiled" in limit for limit in only["limits"])


def test_a_compiler_that_is_told_to_guard_hooks_finds_none(tmp_path):
    backend = Counting()
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        trace = fit(tmp_path, build("function", backend=backend), torch.randn(4, 8))
    assert (backend.graphs, backend.runs) == (1, 3)
    assert "before forward network.0" in course(trace)


def test_watching_that_keeps_causing_compilation_is_given_up(tmp_path):
    class Checking(Task):
        def loss(self, batch):
            return self.function(super().loss(batch), len(watched_modules(self)) and self.global_step)

    task, tracer = Checking(), MemoryTracerCallback(every_n_steps=1)
    task.network[2] = torch.compile(task.network[2], backend="eager")
    backend = Counting()
    task.function = torch.compile(lambda loss, hooked: loss * (hooked + 1), backend=backend, dynamic=False)
    trace = fit(tmp_path, task, torch.randn(4, 8), 12, tracer)
    assert backend.graphs == 1 + 3
    assert any("not told apart" in limit for limit in trace["limits"])


def test_inductor_on_cpu_gives_the_same_weights(tmp_path):
    def train(callbacks):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(8, 8), block)
        block.load_state_dict(start)
        make_trainer(tmp_path, callbacks).fit(Unlogged(network), Repeat(torch.ones(4, 8), 4))
        return [parameter.clone() for parameter in network.parameters()]

    block = torch.compile(Block(), fullgraph=True)
    start = {name: value.clone() for name, value in block.state_dict().items()}
    plain = train([])
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(train([MemoryTracerCallback()]), plain, rtol=0, atol=0)
    trace = traces(tmp_path)[-1]
    assert trace["kinds"]["gradients"] == parameter_bytes(block) + 4 * 72
    assert rows(trace)["network.1"]["activation_bytes"] >= 4 * 8 * 4
