"""Models, runs and independent measurements for the memory tracer's tests."""

import gc
import os

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpustats import MemoryTracerCallback
from tests.support import Repeat, Task, is_observing, make_trainer, read_run_file, watched_modules

MIB = 2**20
#: Lightning divides the loss by the batches that it accumulates, and autograd keeps that divisor on the host.
DIVISOR_BYTES = {"cpu": 8, "cuda": 0}
KINDS = ("parameters", "gradients", "optimizer", "buffers", "activations", "temporary", "kept")


def mlp(*widths):
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


class Transformer(nn.Module):
    """`reentrant` is None for no checkpointing."""

    def __init__(self, width=64, layers=2, vocabulary=300, reentrant=None, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True) for _ in range(layers)
        )
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


class Spike(nn.Module):
    """Has no parameters and keeps nothing, but takes `nbytes` for a moment in one phase, from its `first_call` on."""

    def __init__(self, nbytes, phase="forward", first_call=0):
        super().__init__()
        self.nbytes, self.phase, self.first_call, self.calls = nbytes, phase, first_call, 0

    def forward(self, x):
        nbytes = self.nbytes if self.calls >= self.first_call else 0
        self.calls += 1
        return _Spike.apply(x, nbytes * (self.phase == "forward"), nbytes * (self.phase == "backward"))


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_bytes, backward_bytes):
        ctx.nbytes = backward_bytes
        result = x.clone()
        torch.empty(forward_bytes, dtype=torch.uint8, device=x.device)
        return result

    @staticmethod
    def backward(ctx, gradient):
        result = gradient.clone()
        torch.empty(ctx.nbytes, dtype=torch.uint8, device=gradient.device)
        return result, None, None


class At(pl.Callback):
    """Calls `start(index)` and `end(index)` around each training batch."""

    def __init__(self, start=None, end=None):
        self.start, self.end = start, end

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if self.start:
            self.start(batch_idx)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if self.end:
            self.end(batch_idx)


def fit(folder, model, batch, batches=3, tracer=None, before=(), after=(), **options):
    """Train on one batch, on the batch's device, and return the last trace."""
    task = model if isinstance(model, pl.LightningModule) or hasattr(model, "_orig_mod") else Task(model)
    if isinstance(batch, torch.Tensor):
        options.setdefault("accelerator", batch.device.type)
    callbacks = [*before, tracer or MemoryTracerCallback(), *after]
    make_trainer(folder, callbacks, **options).fit(task, Repeat(batch, batches))
    return traces(folder)[-1]


def each_in_its_folder(folder, function, cases):
    """Call `function` on each case, so that cases which need a new process can share one. Returns the results by name.

    `cases` maps a name to a tuple of arguments. Each case runs in `folder / name`, with no memory left from the last.
    """
    gc.freeze()  # This makes the collections below quick.
    results = {}
    for name, arguments in cases.items():
        (folder / name).mkdir(exist_ok=True)
        os.chdir(folder / name)
        results[name] = function(*arguments)
        gc.collect()
        if torch.cuda.is_initialized():
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    return results


def traces(folder, rank=0):
    found = read_run_file(folder, f"memory-rank{rank}.jsonl")
    for trace in found:
        check_consistent(trace)
    return found


def check_consistent(trace):
    """What must hold of every trace."""
    events = trace["events"]
    assert len({len(column) for column in events.values()}) == 1
    assert events["time_ms"] == sorted(events["time_ms"])
    assert sum(trace["at_peak"].values()) == trace["peak_bytes"] == max(events["peak_bytes"])
    assert set(trace["at_peak"]) == set(KINDS) - ({"kept"} if trace["device_type"] == "cpu" else set())
    assert all(0 <= nbytes <= trace["kinds"][kind] for kind, nbytes in trace["at_peak"].items())
    assert all(peak >= now for peak, now in zip(events["peak_bytes"], events["allocated_bytes"], strict=True))
    running = []
    for module, phase, edge in zip(events["module"], events["phase"], events["edge"], strict=True):
        if module > 0 and edge == "before":
            running.append((module, phase))
        elif module > 0:
            assert running.pop() == (module, phase)
    assert not running


def rows(trace):
    return {row["name"]: row for row in trace["modules"]}


def course(trace):
    """The events as "edge phase module" strings."""
    events = trace["events"]
    names = [row["name"] for row in trace["modules"]] + [""]
    columns = zip(events["edge"], events["phase"], events["module"], strict=True)
    return [f"{edge} {phase} {names[module]}".strip() for edge, phase, module in columns]


def parameter_bytes(model):
    return sum(p.numel() * p.element_size() for p in model.parameters())


def attached(model):
    """How many modules and observers have anything of ours."""
    return len(watched_modules(model)) + is_observing()


class ProfilerPeak(pl.Callback):
    """The CPU allocator's true peak in one batch, over its level as that batch starts, from torch's profiler.

    The profiler also covers the batch before, or it would miss the freeing of that one's gradients.
    """

    def __init__(self, batch_index):
        self.batch_index, self.rise = batch_index, None

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.batch_index - 1:
            self.profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
            self.profile.__enter__()
        elif batch_idx == self.batch_index:
            with torch.autograd.profiler.record_function("measured batch"):
                pass

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx != self.batch_index:
            return
        self.profile.__exit__(None, None, None)
        events = sorted(self.profile.kineto_results.events(), key=lambda event: event.start_ns())
        start = next(index for index, event in enumerate(events) if event.name() == "measured batch")
        level = self.rise = 0
        for event in events[start:]:
            if event.name() == "[memory]":
                level += event.nbytes()
                self.rise = max(self.rise, level)


class CudaPeaks(pl.Callback):
    """Each batch's `max_memory_allocated()`.

    Before `outdo_batch` it sets a higher mark than any step's, so that the tracer cannot copy its answer from there.
    """

    def __init__(self, outdo_batch):
        self.outdo_batch, self.peaks = outdo_batch, []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.cuda.reset_peak_memory_stats()
        if batch_idx == self.outdo_batch:
            torch.empty(max(self.peaks), dtype=torch.uint8, device=pl_module.device)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.peaks.append(torch.cuda.max_memory_allocated())
