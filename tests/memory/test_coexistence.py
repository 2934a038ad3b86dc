"""The user's own memory history and profiler."""

import pytest
import torch
from torch import nn

from lightning_gpustats import MemoryTracerCallback
from tests.memory.support import MIB, At, Spike, fit, mlp, parameter_bytes, rows
from tests.support import Repeat, Task, make_trainer, read_run_file

MARK = 12_345


@pytest.fixture
def _history_off_afterwards():
    yield
    torch.cuda.memory._record_memory_history(None)


def history():
    return torch.cuda.memory._snapshot()["device_traces"][0]


@pytest.mark.cuda
@pytest.mark.usefixtures("_history_off_afterwards")
@pytest.mark.usefixtures("debug_level")
def test_the_users_history_is_left_alone_and_the_trace_falls_back(tmp_path, messages):
    def run(folder, callbacks):
        torch.cuda.memory._record_memory_history(stacks="python")
        torch.cuda.reset_peak_memory_stats()
        torch.empty(MARK, dtype=torch.uint8, device="cuda")
        network = nn.Sequential(mlp(8, 100, 8), Spike(300 * MIB, first_call=2))
        task = Task(network, torch.optim.Adam)
        make_trainer(folder, callbacks, accelerator="cuda").fit(task, Repeat(torch.randn(4, 8).cuda(), 3))
        entries = history()
        torch.cuda.memory._record_memory_history(None)
        return task, [(entry["size"], bool(entry["frames"])) for entry in entries if entry["action"] == "alloc"]

    run(tmp_path / "first", [])
    _, plain = run(tmp_path / "plain", [])
    task, traced = run(tmp_path, [MemoryTracerCallback()])
    assert traced == plain
    assert traced[0] == (MARK, True)
    (trace,) = read_run_file(tmp_path, "memory-rank0.jsonl")
    assert len(messages.containing("Your own memory history")) == 1
    assert "Your own memory history" in trace["limits"][0]
    assert (trace["peak_bytes"], trace["peak_module"]) == (torch.cuda.max_memory_allocated(), "network.1")
    assert sum(trace["at_peak"].values()) == trace["peak_bytes"]
    assert trace["kinds"]["model_data"] == 4 * parameter_bytes(task)
    assert rows(trace)["network.0.1"]["activation_bytes"] == 4 * 100 * 4


@pytest.mark.cuda
@pytest.mark.usefixtures("_history_off_afterwards")
@pytest.mark.parametrize("moment", ["start", "end"])
def test_a_history_that_the_user_starts_inside_a_traced_batch_goes_on(tmp_path, moment):
    def begin(index):
        if index == 2:
            torch.cuda.memory._record_memory_history(stacks="python")

    inside = {"after": [At(start=begin)]} if moment == "start" else {"before": [At(end=begin)]}
    fit(tmp_path, Task(), torch.randn(4, 8).cuda(), **inside)
    torch.empty(MARK, dtype=torch.uint8, device="cuda")
    assert any(entry["size"] == MARK and entry["frames"] for entry in history())


@pytest.mark.cuda
def test_a_history_that_the_user_stops_inside_a_traced_batch_is_owned_up_to(tmp_path):
    stop = At(lambda index: index == 2 and torch.cuda.memory._record_memory_history(None))
    task = Task()
    trace = fit(tmp_path, task, torch.randn(4, 8).cuda(), 5, after=[stop])
    assert trace["step"] == 3
    assert "history was stopped" in trace["limits"][0]
    assert trace["kinds"]["parameters"] == trace["kinds"]["gradients"] == parameter_bytes(task)


def test_the_users_profiler_sees_the_same_allocations(tmp_path):
    def allocations(callbacks):
        task, batch = Task(), torch.randn(4, 8)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            make_trainer(tmp_path, callbacks, logger=False).fit(task, Repeat(batch, 3))
        events = profile.profiler.kineto_results.events()
        return sorted(event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 8)

    tracer = MemoryTracerCallback()
    plain = allocations([])
    assert allocations([tracer]) == plain != []
    assert tracer.stats.step == 2
