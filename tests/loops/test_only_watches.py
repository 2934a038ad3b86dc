"""`monitor()` changes nothing of a loop, and leaves nothing behind."""

import contextlib
import copy
import gc
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from lightning_gpustats import GPUStatsMonitor, monitor
from lightning_gpustats._torch import private
from tests.loops.kit import FLOPS, WIDTH, batches, curves, loss_of, network, train, train_step, windows
from tests.support import read_run_file


class Unmonitored(contextlib.nullcontext):
    def __init__(self, *_, **__):
        super().__init__(self)

    def step(self, batch):
        return contextlib.nullcontext()


def hooks_on(model, optimizer):
    tables = [table for part in (*model.modules(), optimizer) for name, table in vars(part).items() if "hooks" in name]
    tables += [parameter._backward_hooks for parameter in model.parameters()]
    return sum(len(table) for table in tables if isinstance(table, dict))


def test_weights_and_random_numbers_are_the_same_to_the_bit(tmp_path):
    def outcome(watch):
        model = network(nn.SiLU(), nn.Dropout(), nn.BatchNorm1d(WIDTH))
        optimizer = torch.optim.AdamW(model.parameters())
        with watch(model, optimizer, log_dir=tmp_path, log_every_n_steps=2) as run:
            for batch in batches(10):
                with run.step(batch):
                    train_step(model, optimizer, batch)
        return [*model.state_dict().values(), torch.rand(4)]

    assert all(map(torch.equal, outcome(Unmonitored), outcome(monitor)))
    assert curves(tmp_path)["flops/per_batch"][9] == FLOPS


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["model", "loss", "whole step", "optimizer"])
def test_the_compiler_does_what_it_would_without_us(tmp_path, compiled):
    def outcome(watch):
        torch.compiler.reset()
        counters.clear()
        backend = CompileCounterWithBackend("aot_eager")
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def compile_if(part, function, **options):
            return torch.compile(function, backend=backend, **options) if part == compiled else function

        called = compile_if("model", model, fullgraph=True)
        loss = compile_if("loss", loss_of, fullgraph=True)
        update = compile_if("optimizer", lambda: optimizer.step())

        def step(batch):
            optimizer.zero_grad(set_to_none=False)
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(called, batch)
            value.backward()
            update()

        step = compile_if("whole step", step)
        with watch(called, optimizer, log_dir=tmp_path, log_every_n_steps=5) as run:
            for batch in batches(15):
                with run.step(batch):
                    step(batch)
        compilation = backend.frame_count, backend.op_count, sum(counters["graph_break"].values())
        return compilation, list(model.parameters())

    try:
        (expected, expected_weights), (compilation, weights) = outcome(Unmonitored), outcome(monitor)
    finally:
        torch.compiler.reset()
    assert compilation[:2] == expected[:2]
    assert compilation[0] > 0
    assert all(map(torch.equal, weights, expected_weights))
    assert windows(tmp_path) == [(4, 5), (9, 5), (14, 5)]
    assert curves(tmp_path)["batch_time/backward_ms"][14] > 0
    if sys.version_info >= (3, 13) and compilation[2] == expected[2] - 1:
        pytest.xfail("beside any hook, this Python's compiler skips the step's wrapper, and so meets one break fewer")
    assert compilation == expected
    assert (read_run_file(tmp_path)["model"], read_run_file(tmp_path)["precision"]) == ("Sequential", "bf16-mixed")


def test_looking_for_autocast_unpacks_no_saved_tensor(tmp_path):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return 2 * context.saved_tensors[0] * gradient

    def block(batch):
        calls.append(None)
        return Square.apply(model(batch)).mean()

    model, calls, unpatched = network(), [], torch.autograd.graph.saved_tensors_hooks.__enter__
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(model, optimizer, log_dir=tmp_path, callbacks=[GPUStatsMonitor()]) as run:
        for batch in batches(3):
            with run.step(batch):
                checkpoint(block, batch, use_reentrant=False).backward()
                optimizer.step()
            assert torch.autograd.graph.saved_tensors_hooks.__enter__ is unpatched
    assert len(calls) == 2 * 3  # Each step runs the block in forward, and once more in backward.


@pytest.mark.parametrize("failing_step", [None, 0, 2, 7])
def test_nothing_stays_on_the_model_or_in_its_copies(tmp_path, failing_step):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    threads, copies = set(threading.enumerate()), []
    with contextlib.suppress(KeyError), monitor(model, optimizer, log_dir=tmp_path) as run:
        for index, batch in enumerate(batches(10)):
            with run.step(batch):
                train_step(model, optimizer, batch)
                copies.append(copy.deepcopy((model, optimizer)))
                if index == failing_step:
                    raise KeyError
        assert b"gpustats" not in pickle.dumps((model, optimizer))
    assert [hooks_on(*pair) for pair in ((model, optimizer), *copies)] == [0] * (len(copies) + 1)
    assert set(threading.enumerate()) <= threads
    parameter = weakref.ref(model[0].weight)
    del model, optimizer, run
    gc.collect()
    assert parameter() is None


def test_no_batch_is_kept_after_its_step(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(model, optimizer, log_dir=tmp_path) as run:
        for _ in range(5):
            batch = torch.ones(4, WIDTH)
            with run.step(batch):
                train_step(model, optimizer, batch)
            batch = weakref.ref(batch)
            assert batch() is None


def test_a_steady_step_runs_as_much_of_our_code_for_a_deep_model_as_for_a_shallow_one(tmp_path):
    def our_calls(layers):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
        optimizer, calls = torch.optim.SGD(model.parameters(), 0.1), []

        def count(frame, event, _):
            if "lightning_gpustats" in frame.f_code.co_filename:
                calls[-1] += 1

        with monitor(model, optimizer, log_dir=tmp_path) as run:
            for batch in batches(16):
                calls.append(0)
                sys.setprofile(count)
                try:
                    with run.step(batch):
                        train_step(model, optimizer, batch)
                finally:
                    sys.setprofile(None)
        return min(calls)

    assert 0 < our_calls(100) <= 1.1 * our_calls(20)


def test_backward_on_another_thread_is_not_this_loops(tmp_path):
    model, other = network(), network()

    def step(model, optimizer, batch):
        thread = threading.Thread(target=loss_of(other, batch).backward)
        thread.start()
        thread.join()

    train(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), batches(5), step, callbacks=[GPUStatsMonitor()])
    assert "batch_time/forward_ms" in curves(tmp_path)
    assert "batch_time/backward_ms" not in curves(tmp_path)


@pytest.mark.simulator
def test_the_host_never_waits_for_the_device(tmp_path):
    import simgpu

    model, data = network().cuda(), batches(60, "cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    train_step(model, optimizer, data[0])
    syncs = simgpu.counter("sync")
    with monitor(model, optimizer, log_dir=tmp_path, log_every_n_steps=2) as run:
        for index, batch in enumerate(data):
            with run.step(batch):
                train_step(model, optimizer, batch)
            if index % 20 == 0:
                with run.step(batch, stage="val"), run.section("hooks"):
                    model(batch)
        assert simgpu.counter("sync") == syncs
    assert len(curves(tmp_path)["gpu0/utilization.gpu_pct"]) > 0


@pytest.mark.plants_failure
@pytest.mark.parametrize("part", ["Progress.__init__", "Progress.step_ended", "PlainLoop.first_backward_started"])
def test_a_failure_of_ours_is_one_warning(tmp_path, monkeypatch, messages, part):
    monkeypatch.setattr(f"lightning_gpustats._loops.plain.{part}", lambda *_: 1 / 0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(model, optimizer, log_dir=tmp_path) as run:
        for batch in batches(4):
            with run.section("logging"), run.step(batch):
                train_step(model, optimizer, batch)
    assert optimizer.state[model[0].weight]["step"] == 4
    assert len(messages.warnings) == 1
    assert "ZeroDivisionError" in messages.warnings[0]
    assert not hooks_on(model, optimizer)


def test_a_torch_that_hides_backward_costs_that_phase_alone(tmp_path, monkeypatch, messages):
    moved = private.PATCHED["user_runs_backward"]._replace(path="torch.autograd:_gone")
    monkeypatch.setitem(private.PATCHED, "user_runs_backward", moved)
    model = network()
    train(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), batches(10))
    assert curves(tmp_path)["flops/per_batch"] == {4: FLOPS, 9: FLOPS}
    assert "batch_time/backward_ms" not in curves(tmp_path)
    assert len(messages.warnings) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_model_is_freed_with_no_garbage_collection(tmp_path, without_collections, device):
    def trained():
        model = torch.nn.Linear(8, 8, device=device)
        optimizer = torch.optim.AdamW(model.parameters())
        with monitor(model, optimizer, log_dir=tmp_path) as run:
            for batch in torch.ones(10, 4, 8, device=device):
                with run.step(batch):
                    model(batch).sum().backward()
                    optimizer.step()
        return run, list(map(weakref.ref, (model, optimizer, *model.parameters())))

    trained()  # What torch imports in a first step keeps the frames that were running.
    _run, references = trained()

    assert [reference for reference in references if reference() is not None] == []
