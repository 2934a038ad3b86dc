"""Counting beside other threads: none is harmed or counted, and the kernels go as soon as that is safe."""

import asyncio
import contextlib
import multiprocessing.pool
import os
import queue
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lightning_gpustats import MFUMonitor
from lightning_gpustats._flops.counter import FlopCounter
from lightning_gpustats._torch.threads import call_while_others_wait
from tests.support import in_new_process, is_observing
from tests.watching.running import BATCH, FLOPS, logged, train

STEPS = 1000


def stress():
    """The threads rest for a random time between bursts, so the kernels come and go right beside their calls."""
    warnings.simplefilter("ignore")
    sys.setswitchinterval(1e-4)
    adjacency, ones, theirs = torch.eye(8).to_sparse_csr(), torch.ones(8, 8), nn.Linear(8, 8)

    def multiply():
        assert (ones @ ones).sum() == 8**3

    def backward():
        (gradient,) = torch.autograd.grad(theirs(BATCH).sum(), theirs.weight)
        assert torch.equal(gradient[0], BATCH.sum(0))

    def sparse():
        assert torch.equal(adjacency @ ones, ones)

    def fork():
        if not (child := os.fork()):
            os._exit(is_observing())
        assert os.waitpid(child, 0)[1] == 0

    def repeat(seed, work, longest_rest_s):
        chance, calls = random.Random(seed), 0
        while not done.wait(chance.uniform(0, longest_rest_s)):
            work()
            calls += 1
        return calls

    done, counter, ours = threading.Event(), FlopCounter(torch.device("cpu")), nn.Linear(8, 8)
    counts, removals = set(), 0
    with ThreadPoolExecutor(4) as pool:
        jobs = enumerate([(multiply, 0.002), (backward, 0.004), (sparse, 0.004), (fork, 2)])
        running = [pool.submit(repeat, seed, *job) for seed, job in jobs]
        try:
            for _ in range(STEPS):
                counter.start()
                ours(BATCH).sum().backward()
                counter.stop()
                removals += not is_observing()
                counts.add(counter.count().work.model)
        finally:
            done.set()
    counter.close()
    return counts, [thread.result() for thread in running], removals, is_observing()


@pytest.mark.slow
def test_a_thousand_counts_beside_threads_that_multiply_run_backward_use_csr_and_fork():
    (counts, calls, removals, is_left_on), _ = in_new_process(stress)
    assert counts == {FLOPS}
    assert min(calls) > 0
    assert removals > 0
    assert not is_left_on


def test_the_kernels_stay_while_a_thread_is_inside_torch_and_go_at_the_next_step(tmp_path):
    inside, leave, seen = threading.Event(), threading.Event(), []

    def pack(tensor):
        inside.set()
        while not leave.is_set():  # Torch has chosen this call's kernels, and has yet to reach ours.
            pass
        return tensor

    def multiply():
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)

    def step(module, x):
        if module.global_step == 3:
            jobs.append(pool.submit(multiply))
            inside.wait()
        elif module.global_step == 5:
            leave.set()
            assert jobs[0].result().sum() == 8
            pool.shutdown()
        seen.append(is_observing())
        return module.network(x)

    jobs, pool = [], ThreadPoolExecutor(1)
    try:
        train(tmp_path, step, [MFUMonitor()], steps=30)
    finally:
        leave.set()
    assert seen[3:6] == [True, True, True]
    assert not seen[-1]
    assert set(logged(tmp_path)) == {FLOPS}


@contextlib.contextmanager
def on_a_thread(function, end):
    thread = threading.Thread(target=function)
    thread.start()
    try:
        yield
    finally:
        end()
        thread.join()


def others_wait_soon():
    called = []
    for _ in range(200):
        if call_while_others_wait([called.clear]):
            return True
        time.sleep(0.005)
    return False


def common_idle_threads():
    from torch._inductor.compile_worker import subproc_pool

    def sleep():
        while not done.is_set():
            time.sleep(0.01)

    done, jobs, loop, (reading, writing) = threading.Event(), queue.Queue(), asyncio.new_event_loop(), os.pipe()
    with (
        on_a_thread(sleep, done.set),
        on_a_thread(jobs.get, lambda: jobs.put(None)),
        on_a_thread(loop.run_forever, lambda: loop.call_soon_threadsafe(loop.stop)),
        on_a_thread(lambda: subproc_pool._recv_msg(os.fdopen(reading, "rb")), lambda: os.close(writing)),
        ThreadPoolExecutor(1) as pool,
        multiprocessing.pool.ThreadPool(1),
    ):
        pool.submit(int).result()
        return others_wait_soon()


def test_the_threads_of_pools_queues_event_loops_and_the_compiler_count_as_waiting():
    assert in_new_process(common_idle_threads)[0]


@pytest.mark.parametrize(
    "work", [lambda jobs: torch.mm(jobs.get(), BATCH.T), lambda jobs: jobs.get() @ BATCH.T], ids=["call", "operator"]
)
def test_a_wait_on_a_line_that_also_multiplies_does_not_count(work):
    jobs, called = queue.SimpleQueue(), [1]
    with on_a_thread(lambda: work(jobs), lambda: jobs.put(BATCH)):
        time.sleep(0.05)
        assert not call_while_others_wait([called.clear])
    assert called


def products_on_torchs_own_pool():
    unit = torch.jit.CompilationUnit(
        "def square(x):\n  return x @ x\ndef start(x):\n  return torch.jit._fork(square, x)\n"
    )
    counter = FlopCounter(torch.device("cpu"))
    counter.start()
    unit.start(torch.ones(4, 4)).wait()
    counter.close()
    return is_observing()


def test_the_kernels_stay_once_a_thread_that_python_cannot_see_has_multiplied():
    assert in_new_process(products_on_torchs_own_pool)[0]


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_another_threads_backward_in_mid_step_is_not_counted(accelerator, tmp_path):
    """On a GPU both passes run on one thread of autograd's."""
    theirs = nn.Linear(8, 8).to(accelerator)
    with ThreadPoolExecutor(1) as pool:

        def step(module, x):
            pool.submit(lambda: theirs(x).sum().backward()).result()
            return module.network(x)

        train(tmp_path, step, [MFUMonitor()], accelerator=accelerator)
    assert logged(tmp_path) == [FLOPS]


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_backward_that_goes_straight_to_the_engine_is_counted(accelerator):
    """Megatron's pipeline schedules do so."""
    counter, layer = FlopCounter(torch.device(accelerator)), nn.Linear(8, 8).to(accelerator)
    counter.start()
    loss = layer(BATCH.to(accelerator)).sum()
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)
    counter.close()
    assert counter.count().work.model == FLOPS
