"""The user's profiler, observer, threads and workers see nothing of ours, and nothing stays behind."""

import gc
import json
import os
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile, schedule

from lightning_gpustats import MFUMonitor
from tests.memory.support import At, traces
from tests.support import in_new_process, is_observing
from tests.watching.running import FLOPS, logged, train, watchers

either_memory_trace = pytest.mark.parametrize("profile_cpu", [False, True])


def forward(module, x):
    return module.network(x)


def operators(profiler):
    return Counter(event.name for event in profiler.events())


@either_memory_trace
def test_a_profiler_around_the_whole_run(tmp_path, messages, profile_cpu):
    seen = []
    for folder, callbacks in ((tmp_path / "plain", []), (tmp_path, watchers(profile_cpu=profile_cpu)[:2])):
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            train(folder, forward, callbacks)
        seen.append(operators(profiler))
    assert seen[0] == seen[1]
    assert seen[0]["aten::linear"] == 5
    assert logged(tmp_path) == [FLOPS]
    assert not messages.containing("FLOPs are not counted")
    assert ("profiler, which is in use" in traces(tmp_path)[-1]["limits"][0]) == profile_cpu


@pytest.mark.parametrize("wait", [0, 1, 2])
@either_memory_trace
def test_a_profiler_that_waits_and_warms_up(tmp_path, wait, profile_cpu):
    seen = []
    for folder, callbacks in ((tmp_path / "plain", []), (tmp_path, watchers(profile_cpu=profile_cpu)[:2])):
        plan = schedule(wait=wait, warmup=1, active=2, repeat=1)
        with profile(activities=[ProfilerActivity.CPU], schedule=plan) as profiler:
            train(folder, forward, [At(end=lambda index: profiler.step()), *callbacks], steps=10)
        seen.append(operators(profiler))
    assert seen[0] == seen[1]
    assert seen[0]["aten::linear"] == 2
    assert logged(tmp_path) == [FLOPS, FLOPS]
    assert "profiler" not in traces(tmp_path)[-1]["limits"][0]


@pytest.mark.slow
@pytest.mark.parametrize("at_step", [0, 2, 3])
@either_memory_trace
def test_a_profiler_that_starts_inside_a_watched_step(tmp_path, at_step, profile_cpu):
    seen = []

    def step(module, x):
        if module.global_step != at_step:
            return module.network(x)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            output = module.network(x)
        seen.append((operators(profiler), sum(event.self_cpu_memory_usage for event in profiler.events())))
        return output

    for folder, callbacks in ((tmp_path / "plain", []), (tmp_path, watchers(profile_cpu=profile_cpu))):
        # The profile would also list an earlier run's tensors, if the collector happened to free them inside it.
        gc.collect()
        train(folder, step, callbacks)
    assert seen[0] == seen[1]
    assert logged(tmp_path) == [FLOPS]


def ranges_that_span_traced_steps():
    ranges = []

    def step(module, x):
        while ranges:
            ranges.pop().__exit__(None, None, None)
        ranges.extend(torch.profiler.record_function("spanning").__enter__() for _ in range(2000))
        return module.network(x)

    train(".", step, watchers(profile_cpu=True), steps=20)
    return len(traces("."))


@pytest.mark.slow
def test_ranges_that_start_in_one_traced_step_and_end_in_the_next():
    """Torch writes such a range's end into the profile in which it began. If that is ours, it corrupts the heap."""
    assert in_new_process(ranges_that_span_traced_steps)[0] == 20


@either_memory_trace
def test_lightnings_profiler(tmp_path, profile_cpu):
    seen = []
    for folder, callbacks in ((tmp_path / "plain", []), (tmp_path, watchers(profile_cpu=profile_cpu)[:2])):
        profiler = PyTorchProfiler(dirpath=folder, filename="profile", export_to_chrome=False)
        profiler.summary = lambda profiler=profiler: seen.append(PyTorchProfiler.summary(profiler)) or ""
        train(folder, forward, callbacks, steps=10, profiler=profiler)
        seen[-1] = Counter(event.name for event in profiler.function_events if event.name.startswith("aten::"))
    assert seen[0] == seen[-1]
    assert seen[0]["aten::linear"] > 0
    assert logged(tmp_path)[-1] == FLOPS


@pytest.mark.slow
@pytest.mark.parametrize("is_before_ours", [True, False])
@pytest.mark.parametrize("at_step", [0, 1, 3])
@either_memory_trace
def test_the_users_own_execution_trace(tmp_path, at_step, is_before_ours, profile_cpu):
    def names_in_trace(folder, callbacks):
        observer, path = ExecutionTraceObserver(), str(tmp_path / f"{len(callbacks)}.json")
        begin = At(start=lambda index: index == at_step and observer.register_callback(path).start())
        end = At(end=lambda index: index == at_step and observer.unregister_callback())
        train(folder, forward, [begin, end, *callbacks] if is_before_ours else [end, *callbacks, begin], steps=10)
        with open(path) as file:
            return Counter(node["name"] for node in json.load(file)["nodes"])

    plain = names_in_trace(tmp_path / "plain", [])
    assert names_in_trace(tmp_path, watchers(profile_cpu=profile_cpu)[:2]) == plain
    assert plain["aten::linear"] == 1
    assert logged(tmp_path) == [FLOPS, FLOPS]


class Workers(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield is_observing()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("at_step", [0, 2])
@either_memory_trace
def test_a_worker_that_is_forked_in_a_watched_step_inherits_nothing(tmp_path, at_step, profile_cpu):
    in_worker, in_parent = [], []

    def step(module, x):
        if module.global_step == at_step:
            in_parent.append(is_observing())
            loader = torch.utils.data.DataLoader(
                Workers(), batch_size=None, num_workers=1, multiprocessing_context="fork"
            )
            in_worker.extend(loader)
            in_parent.append(is_observing())
        return module.network(x)

    train(tmp_path, step, watchers(profile_cpu=profile_cpu))
    assert (in_parent, in_worker) == ([at_step == 0 or profile_cpu, at_step == 0], [False])
    assert logged(tmp_path) == [FLOPS]


def test_two_trainers_on_threads_each_count_their_own(tmp_path):
    in_step = threading.Barrier(2, timeout=60)

    def run(width):
        def step(module, x):
            in_step.wait()
            output = module.network(x)
            in_step.wait()
            return output

        train(tmp_path / str(width), step, [MFUMonitor()], lambda: nn.Linear(8, width), steps=10)
        return logged(tmp_path / str(width))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, (8, 800))) == [[FLOPS] * 2, [100 * FLOPS] * 2]
    assert not is_observing()


def test_a_forward_on_another_thread_is_counted_and_a_loaders_products_are_not(tmp_path):
    with ThreadPoolExecutor(1) as model_thread, ThreadPoolExecutor(1) as loader_thread:

        def step(module, x):
            loader_thread.submit(lambda: x @ x.T).result()
            return model_thread.submit(module.network, x).result()

        train(tmp_path, step, watchers())
    assert logged(tmp_path) == [FLOPS]


def test_the_threads_that_a_kernel_starts_are_not_counted_again(tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.backends.mkldnn.flags(enabled=False):
            train(tmp_path, forward, watchers(), lambda: nn.Conv2d(3, 4, 3), torch.ones(8, 3, 6, 6))
    finally:
        torch.set_num_threads(threads)
    assert logged(tmp_path) == [2 * 2 * 8 * 4 * 4 * 4 * 3 * 9]


def quiet_run(folder):
    tempfile.tempdir, left = folder, []
    with open("stderr", "w") as file:
        os.dup2(file.fileno(), 2)
    looking = pl.callbacks.LambdaCallback(on_after_backward=lambda *_: left.extend(os.listdir(folder)))
    train("logs", forward, [*watchers(), looking])
    return [name for name in left + os.listdir(folder) if not name.startswith("torchinductor")]


def test_no_native_line_reaches_stderr_and_no_file_is_ever_left(tmp_path):
    """In a new process, since the profiler says more the first time."""
    (tmp_path / "temporary").mkdir()
    left, _ = in_new_process(quiet_run, str(tmp_path / "temporary"))
    assert left == []
    assert logged(tmp_path / "logs") == [FLOPS]
    assert [line for line in (tmp_path / "stderr").read_text().splitlines() if ".cpp:" in line or ".h:" in line] == []


@pytest.mark.simulator
def test_watching_a_gpu_neither_waits_nor_attaches_cupti(tmp_path):
    import simgpu

    seen = []
    look = At(end=lambda index: seen.append((simgpu.counter("sync"), simgpu.counter("cupti_kinds"))))
    train(tmp_path, forward, [look, *watchers()], batch=torch.ones(4, 8).cuda(), accelerator="cuda")
    assert set(seen) == {(seen[0][0], 0)}
    assert logged(tmp_path) == [FLOPS]
