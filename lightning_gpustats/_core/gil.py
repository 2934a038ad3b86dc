"""Gives the time that the training thread waits for the GIL to the lines of the threads that hold it. Linux only.

Python does not show that wait. But it is no longer than the training thread sleeps with no call to sleep in, nor than
the other threads run. And a busy thread that falls asleep while the sampler holds the GIL is one that needs it.
"""

import contextlib
import ctypes
import itertools
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._core.sampled_stack import instruction_at, read_stack
from lightning_gpustats._format.schema import SampledStack
from lightning_gpustats._torch.threads import FrameCopy, Snapshot

#: A thread is a rival if it runs for this share of the time.
_BUSY_SHARE = 0.05
_MOST_RIVALS = 8
#: One sample cannot tell a share of the time. A loader's worker sends each one alone, so it has no rivals.
_FEWEST_SAMPLES = 2
#: A thread that has lost the GIL is asleep by this time.
_SETTLING_US = 100
#: A thread's `stat` file gives its state within this many bytes, after its name in brackets.
_STATE_BYTES = 64

_WAITS_FOR_A_THREAD = re.compile(r"(threading|queue|concurrent)\.")
_WAITS_FOR_THE_OUTSIDE = re.compile(
    r"(asyncio|multiprocessing|select|selectors|socket|ssl|subprocess|zmq)\.|(.*\.)?(acquire|read|recv|sleep|wait)$"
)
#: Python stops at these instructions only to hand over the GIL.
_BETWEEN_BYTECODES = re.compile("JUMP|RESUME")


class _Thread(NamedTuple):
    ident: int
    native_id: int


class _Holder(NamedTuple):
    #: Its samples in which it needed the GIL.
    stacks: list[SampledStack]
    #: Their share of the samples in which it was at work.
    share: float


class GilMeter:
    """Used by the sampler's thread. While no other thread is busy, it only reads their clocks."""

    def __init__(self, training: threading.Thread) -> None:
        self._training = training
        self._time, self._cpu_s = time.monotonic(), dict(self._cpu_times())
        self._awake_s: float | None = None
        self._files = contextlib.ExitStack()
        #: The Python threads that were busy in the last bunch of samples. The next bunch copies their stacks last.
        self.rivals: list[int] = []
        #: For `StackCopier`. The last of them return the rivals' states.
        self.probes: list[Callable[[], object]] = []

    def close(self) -> None:
        self._files.close()

    def take_waits(self, own: list[SampledStack], snapshots: list[Snapshot]) -> list[SampledStack]:
        """Call after each bunch. Takes the waits out of the thread's `own` samples, and returns them as the rivals'."""
        if len(snapshots) < _FEWEST_SAMPLES:
            return []
        holders = self._holders(snapshots)
        asleep, rivals_ran = self._measure()
        if not holders or not (working := [sample for sample in own if not _waits_for_the_outside(sample)]):
            return []
        working_share = sum(sample.seconds for sample in working) / sum(sample.seconds for sample in own)
        held = sum(rivals_ran.get(rival, 0.0) * holder.share for rival, holder in holders.items())
        waited, waits = min(asleep - (1 - working_share), held), []
        lines = itertools.cycle(stack for holder in holders.values() for stack in holder.stacks)
        for sample, wait in zip(working, map(copy, lines), strict=False) if waited > 0 else ():
            wait.bucket, wait.doing, wait.samples = sample.bucket, "thread", 1
            wait.seconds = sample.seconds * min(1.0, waited / working_share)
            sample.seconds -= wait.seconds
            waits.append(wait)
        return waits

    def _holders(self, snapshots: list[Snapshot]) -> dict[int, _Holder]:
        """The rivals that were seen to need the GIL."""
        holders = {}
        for index, rival in enumerate(self.rivals, start=-len(self.rivals)):
            stopped, running = [], 0
            for snapshot in snapshots:
                if not (stack := snapshot.stacks[index]):
                    continue
                if _runs_without_gil(stack[0], snapshot.probed[index]):
                    running += 1
                else:
                    stopped.append(read_stack(stack, "other"))
            # Torch's own threads have no frames of the user's or of a library's, and so no line to change.
            if at_work := [stack for stack in stopped if stack.frames and not _waits(stack)]:
                holders[rival] = _Holder(at_work, len(at_work) / (len(at_work) + running))
        return holders

    def _measure(self) -> tuple[float, dict[int, float]]:
        """The shares of the time since the last call for which the training thread slept, and each other one ran."""
        since, cpu_before, awake_before = self._time, self._cpu_s, self._awake_s
        self._time, self._cpu_s = time.monotonic(), dict(self._cpu_times())
        wall_s = self._time - since
        ran = {thread: (seconds - cpu_before.get(thread, 0.0)) / wall_s for thread, seconds in self._cpu_s.items()}
        self._watch(sorted((thread for thread in ran if ran[thread] > _BUSY_SHARE), key=lambda thread: -ran[thread]))
        if awake_before is None or self._awake_s is None:
            return 0.0, {}
        return 1 - (self._awake_s - awake_before) / wall_s, {thread.ident: share for thread, share in ran.items()}

    def _cpu_times(self) -> Iterator[tuple[_Thread, float]]:
        for thread in threading.enumerate() if sys.platform == "linux" else ():
            is_other = thread is not self._training and not thread.name.startswith(("gpustats-", "Dummy"))
            if is_other and thread.ident and (native_id := thread.native_id):
                # This is Linux's id of a thread's CPU clock. `pthread_getcpuclockid` can crash for an ended thread.
                with contextlib.suppress(OSError):
                    yield _Thread(thread.ident, native_id), time.clock_gettime(~native_id << 3 | 6)

    def _watch(self, busy: list[_Thread]) -> None:
        self.close()
        self.rivals, self.probes, self._awake_s = [], [], None
        if not busy:
            return
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
        reads, states = [partial(libc.usleep, _SETTLING_US)], []
        with contextlib.suppress(OSError):  # Some kernels keep no such figures.
            totals = Path(f"/proc/self/task/{self._training.native_id}/schedstat").read_bytes()
            self._awake_s = sum(map(int, totals.split()[:2])) / 1e9  # On a core, or ready for one.
        for thread in busy[:_MOST_RIVALS]:
            with contextlib.suppress(OSError):  # The thread has ended.
                self._files.callback(os.close, file := os.open(f"/proc/self/task/{thread.native_id}/stat", os.O_RDONLY))
                state = ctypes.create_string_buffer(_STATE_BYTES)
                reads.append(partial(libc.pread, file, state, ctypes.c_size_t(_STATE_BYTES), ctypes.c_long(0)))
                states.append(partial(bytes, state))
                self.rivals.append(thread.ident)
        self.probes = [*reads, *states]


def _runs_without_gil(innermost: FrameCopy, stat: bytes) -> bool:
    """On full cores a thread that has lost the GIL can still be waiting for a core, and so pass for running."""
    code, offset, _ = innermost
    is_running = stat.rpartition(b") ")[2].startswith(b"R")
    return is_running and not _BETWEEN_BYTECODES.search(instruction_at(code, offset).name)


def _waits(rival: SampledStack) -> bool:
    return bool(_WAITS_FOR_A_THREAD.match(rival.inside) or _WAITS_FOR_THE_OUTSIDE.match(rival.inside))


def _waits_for_the_outside(own: SampledStack) -> bool:
    """A wait for another thread's result is not one. As far as that thread needs the GIL, its line is the cause too."""
    return own.doing in ("workers", "sync") or bool(_WAITS_FOR_THE_OUTSIDE.match(own.inside))
