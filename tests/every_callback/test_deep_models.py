"""A model that fits in Python's stack without us fits with us."""

import sys
import threading

import pytest
import torch
from torch import nn

from lightning_gpustats import (
    EmbeddingStatsMonitor,
    GPUStatsMonitor,
    MemoryTracerCallback,
    MFUMonitor,
    TimeTracerCallback,
)
from lightning_gpustats._torch.module_calls import DEEPEST_CALL
from tests.support import Repeat, Task, make_trainer, read_csv, read_run_file, watched_modules


class Chain(nn.Linear):
    def forward(self, x, depth):
        return self(super().forward(x).tanh(), depth - 1) if depth else x


class Nested(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.inner = Nested(depth - 1) if depth else nn.Linear(4, 4)

    def forward(self, x):
        return self.inner(x).tanh()


def through_itself(network, x, depth):
    return network.chain(x, depth)


def through_a_function(network, x, depth):
    return through_a_function(network, x, depth - 1) if depth else network.chain(network.embedding(x.long()), 1)


class Recursive(Task):
    """Goes as deep as it can in each step."""

    def __init__(self, recurse):
        super().__init__(nn.ModuleDict({"chain": Chain(4, 4), "embedding": nn.Embedding(9, 4)}))
        self.recurse, self.depth = recurse, None

    def loss(self, batch):
        if self.depth is None:
            low, high = 1, sys.getrecursionlimit()
            while high - low > 1:
                try:
                    self.recurse(self.network, batch, (low + high) // 2)
                    low = (low + high) // 2
                except RecursionError:
                    high = (low + high) // 2
            self.depth = low
        return self.recurse(self.network, batch, self.depth).sum()


@pytest.mark.slow
@pytest.mark.parametrize("with_optional_callbacks", [False, True])
@pytest.mark.parametrize("recurse", [through_itself, through_a_function])
def test_the_deepest_model_that_runs_without_us_runs_with_us(tmp_path, recurse, with_optional_callbacks):
    task, limit, batches = Recursive(recurse), sys.getrecursionlimit(), Repeat(torch.ones(2, 4), 7)
    make_trainer(tmp_path / "plain", []).fit(task, batches)
    optional = [EmbeddingStatsMonitor(), TimeTracerCallback(warmup=4, steps=1)] if with_optional_callbacks else []
    make_trainer(tmp_path, [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback(), *optional]).fit(task, batches)
    assert task.depth > 2 * DEEPEST_CALL
    assert {"memory/peak_mib", "flops/per_batch"} <= read_csv(tmp_path).keys()
    assert (tmp_path / "gpustats" / "time-rank0.jsonl").exists() == with_optional_callbacks
    assert (sys.getrecursionlimit(), watched_modules(task)) == (limit, [])


@pytest.mark.slow
@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 14), reason="this Python cannot nest so many calls of modules")
def test_the_stack_that_we_take_does_not_grow_with_a_models_depth(tmp_path):
    class Deep(Task):
        def loss(self, batch):
            return self.network(batch, 5000).sum()

    def fit():
        sys.setrecursionlimit(4 * 5000 + 200)  # A call of a module takes up to four levels.
        make_trainer(tmp_path, [MemoryTracerCallback(warmup=1)]).fit(Deep(Chain(4, 4)), Repeat(torch.ones(2, 4), 2))

    limit, size = sys.getrecursionlimit(), threading.stack_size(2**28)
    try:
        thread = threading.Thread(target=fit)
        thread.start()
        thread.join()
    finally:
        threading.stack_size(size)
        sys.setrecursionlimit(limit)
    assert read_run_file(tmp_path)["status"] == "finished"
    assert "memory/peak_mib" in read_csv(tmp_path)


@pytest.mark.parametrize("depth", [DEEPEST_CALL - 5, DEEPEST_CALL + 30])
def test_deep_calls_count_as_their_callers_and_later_modules_are_still_told_apart(tmp_path, depth):
    network = nn.Sequential(Nested(depth), nn.Tanh())
    make_trainer(tmp_path, [MemoryTracerCallback()]).fit(Task(network), Repeat(torch.ones(64, 4), 3))
    (trace,) = read_run_file(tmp_path, "memory-rank0.jsonl")
    kept = {row["name"]: row["activation_bytes"] for row in trace["modules"]}
    assert any("nested" in limit for limit in trace["limits"]) == (depth > DEEPEST_CALL)
    assert kept["network.1"] == 64 * 4 * 4
    assert sum(nbytes for name, nbytes in kept.items() if name.startswith("network.0")) == (depth + 1) * 64 * 4 * 4


def test_a_recursion_limit_that_the_user_sets_in_a_traced_step_stays(tmp_path):
    class Raises(Task):
        def loss(self, batch):
            sys.setrecursionlimit(limit + 7)
            return super().loss(batch)

    limit = sys.getrecursionlimit()
    try:
        make_trainer(tmp_path, [MemoryTracerCallback(warmup=0)]).fit(Raises(), Repeat(torch.ones(4, 8), 1))
        assert sys.getrecursionlimit() == limit + 7
    finally:
        sys.setrecursionlimit(limit)
