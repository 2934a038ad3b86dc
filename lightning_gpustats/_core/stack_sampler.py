"""Samples the stacks of the training thread and of the loader's forked workers, and adds up the time in each."""

import bisect
import contextlib
import ctypes
import io
import itertools
import mmap
import multiprocessing.util
import os
import platform
import random
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from lightning_gpustats._core.background import Background
from lightning_gpustats._core.garbage import Collections
from lightning_gpustats._core.gil import GilMeter
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Stage
from lightning_gpustats._core.sampled_stack import read_stack
from lightning_gpustats._core.stacks import is_called_from
from lightning_gpustats._core.timeline import PLAIN, bucket_of
from lightning_gpustats._core.writer import Writer
from lightning_gpustats._format import codec
from lightning_gpustats._format.schema import SampledStack
from lightning_gpustats._torch import private
from lightning_gpustats._torch.threads import FrameCopy, Snapshot, StackCopier, has_gil

_SHORTEST_PERIOD_S, _LONGEST_PERIOD_S = 0.025, 0.25
_SHARE_OF_RUN = 1 / 400
MOST_STACKS = 1000

_BUNCH_S = 0.5
_WAKING_S = 0.001
_JOIN_S = 1.0
_PIPE_BYTES = 2**16
_THREAD = "gpustats-stacks"

#: The number of Linux's `sched_setattr` by processor. Python has no function for it.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_KEEP_POLICY, _SHORTEST_SLICE_NS = 0x08, 100_000

#: Returns the arguments of `bucket_of`. It must be made of built-in functions, as `StackCopier` needs.
ReadState = Callable[[], tuple[Any, ...]]


def period_after(elapsed_s: float) -> float:
    """The mean time between samples. A long run needs no more samples than a short one, so the time grows."""
    return min(max(_SHORTEST_PERIOD_S, _SHARE_OF_RUN * elapsed_s), _LONGEST_PERIOD_S)


class StackSampler:
    """It is made as the run is set up, since a Trainer starts its loader's workers before the first stage."""

    def __init__(self, loop: Loop, read_state: ReadState, *, is_wanted: bool) -> None:
        self._loop, self._read_state = loop, read_state
        self._is_on = (
            is_wanted and has_gil() and loop.function == "fit" and loop.rank == 0 and loop.root_dir is not None
        )
        self._totals: dict[tuple[Any, ...], SampledStack] = {}
        self._began = time.monotonic()
        self._thread = Background(_THREAD, "Sampling the stacks")
        self._workers = _Workers(self._period_s) if self._is_on and hasattr(os, "fork") else None

    def start(self, writer: Writer) -> None:
        """Call on the training thread. The samples add to those of the run that this one resumes."""
        if self._is_on and self._thread.may_start:
            self._began = time.monotonic()
            for stack in writer.keep_stacks(self.stacks):
                self._add(stack)
            self._thread.start(partial(self._run, threading.current_thread()))

    def stage_changed(self, stage: Stage) -> None:
        if self._workers is not None:
            self._workers.is_evaluating[0] = stage != "train"

    def close(self) -> None:
        self._thread.stop(_JOIN_S)
        if self._workers is not None:
            self._workers.close()

    def stacks(self) -> list[SampledStack]:
        """Any thread may call this."""
        return list(self._totals.copy().values())

    def _period_s(self) -> float:
        return period_after(time.monotonic() - self._began)

    def _run(self, training_thread: threading.Thread) -> None:
        step = self._loop.logger_step
        for stacks in _samples(training_thread, self._period_s, self._thread.sleep, self._read_state, _BUNCH_S):
            step_before, step = step, self._loop.logger_step
            for stack in (*stacks, *(() if self._workers is None else self._workers.take())):
                stack.mean_step = (step_before + step) / 2
                self._add(stack)

    def _add(self, stack: SampledStack) -> None:
        total = self._totals.setdefault((stack.bucket, stack.process, stack.doing, stack.frames, stack.inside), stack)
        if total is not stack:
            total.seconds += stack.seconds
            total.mean_step += (stack.mean_step - total.mean_step) * stack.seconds / (total.seconds or 1)
            total.samples += stack.samples
        elif len(self._totals) > MOST_STACKS:  # The lighter half lose their frames, and so merge.
            by_time = sorted(self._totals.items(), key=lambda entry: entry[1].seconds)
            self._totals = dict(by_time[MOST_STACKS // 2 :])
            for _, light in by_time[: MOST_STACKS // 2]:
                light.frames, light.inside = (), ""
                self._add(light)


def _samples(
    thread: threading.Thread,
    period_s: Callable[[], float],
    wait: Callable[[float], bool],
    read_state: ReadState,
    bunch_s: float,
) -> Iterator[list[SampledStack]]:
    """Samples of `thread`, until `wait` returns False. They are read in bunches, which halves their cost.

    The times are drawn at random, so that they cannot fall in step with the loop. Native code that holds the GIL delays
    a snapshot, which then stands for all the times that have passed.
    """
    _ask_to_wake_promptly()
    chance, threads = random.Random(), [thread.ident or 0]
    due, is_running = time.monotonic(), True
    with contextlib.closing(Collections()) as collections, contextlib.closing(GilMeter(thread)) as gil:
        while is_running:
            copier, mean_s, until = StackCopier(threads + gil.rivals, read_state, gil.probes), period_s(), due + bunch_s
            lead_s, taken = sys.getswitchinterval() + _WAKING_S, []
            while due <= until and (is_running := wait(max(0.0, due - lead_s - time.monotonic()))):
                snapshot = copier.at(due)
                while due <= snapshot.time:
                    taken.append((snapshot, due, gap_s := mean_s * (0.5 + chance.random())))
                    due += gap_s
            edges = [edge for span in collections.take() for edge in span]
            own = [
                _read(snapshot, len(threads), gap_s, is_collection=bisect.bisect(edges, at) % 2 == 1)
                for snapshot, at, gap_s in taken
                if snapshot.stacks[0]
            ]
            snapshots = [snapshot for snapshot, _, _ in taken]
            yield own + gil.take_waits(own, snapshots)
            threads[1:] = _autograd_threads(snapshots) - {threads[0]} or threads[1:]


def _ask_to_wake_promptly() -> None:
    """On full cores a sampler would wait for a core until training sleeps, and so find too little Python.

    From 6.12, Linux lets a thread with a short time slice go first, for the same share of a core.
    """
    if sys.platform == "linux" and (number := _SCHED_SETATTR.get(platform.machine())):
        nice = os.getpriority(os.PRIO_PROCESS, 0)  # Here and below, 0 is the calling thread.
        attributes = struct.pack("IIQiIQQQ", 48, 0, _KEEP_POLICY, nice, 0, _SHORTEST_SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, ctypes.c_long(0))


def _read(snapshot: Snapshot, own_threads: int, seconds: float, *, is_collection: bool) -> SampledStack:
    stack, *others = snapshot.stacks[:own_threads]
    if _is_in_backward(stack):
        stack = next(filter(None, others), []) + stack
    sample = read_stack(stack, bucket_of(*snapshot.also))
    sample.doing, sample.seconds, sample.samples = "collection" if is_collection else sample.doing, seconds, 1
    return sample


def _autograd_threads(snapshots: Iterable[Snapshot]) -> set[int]:
    """On a GPU, Python code in backward runs on one of autograd's threads, which `threading` did not start."""
    running = {thread for snapshot in snapshots if _is_in_backward(snapshot.stacks[0]) for thread in snapshot.threads}
    return running - {known.ident for known in threading.enumerate() if not known.name.startswith("Dummy")}


def _is_in_backward(stack: list[FrameCopy]) -> bool:
    return bool(stack) and stack[0][0].co_name == private.RUNS_BACKWARD


class _Workers:
    """Has each loader's worker that is forked from now on sample itself, and send its samples through a pipe.

    A sample is dropped if the pipe is full. A worker keeps the reading end open too, so it never gets a SIGPIPE.
    """

    def __init__(self, period_s: Callable[[], float]) -> None:
        self._period_s = period_s
        self._reader, self._writer = map(io.FileIO, os.pipe(), "rw")
        for end in (self._reader, self._writer):
            os.set_blocking(end.fileno(), False)
        # Each of these is a byte that is shared with the workers, which may outlast the run.
        self.is_evaluating, self._is_closed = mmap.mmap(-1, 1), mmap.mmap(-1, 1)
        multiprocessing.util.register_after_fork(self, _Workers._forked)

    def take(self) -> Iterator[SampledStack]:
        return codec.decode_lines((self._reader.read(_PIPE_BYTES) or b"").splitlines(), SampledStack)

    def close(self) -> None:
        self._is_closed[0] = True
        self._reader.close()
        self._writer.close()

    def _forked(self) -> None:
        if not self._is_closed[0] and is_called_from(lambda module, _: module.endswith("dataloader")):
            threading.Thread(target=self._run, args=[threading.current_thread()], name=_THREAD, daemon=True).start()

    def _run(self, thread: threading.Thread) -> None:
        def period_s() -> float:
            """All workers together take as many samples as the training thread."""
            return self._period_s() * getattr(get_worker_info(), "num_workers", 1)

        def wait(seconds: float) -> bool:
            time.sleep(seconds)
            return not self._is_closed[0]

        with contextlib.suppress(Exception):  # The report says if no worker was sampled.
            state = itertools.repeat((PLAIN["data"], "train", None)).__next__
            for stack in itertools.chain.from_iterable(_samples(thread, period_s, wait, state, bunch_s=0)):
                if stack.frames or not stack.inside.startswith("multiprocessing."):  # Else it waits for an index.
                    # The workers that are busy are those of the running stage, since the others soon fill their queues.
                    stack.process, stack.bucket = "worker", "evaluation" if self.is_evaluating[0] else "data"
                    self._writer.write(codec.encode_line(stack))
