"""Logs this thread's CPU allocations through torch's profiler, and stops if the user starts a profiler or forks."""

import contextlib
import gc
import sys
import threading
import weakref
from typing import Any, NamedTuple

import torch

from lightning_gpustats._torch import patch, private

#: Held while we run the process's one profiler.
_in_use = threading.Lock()
#: The profiler objects that the last heap search found, and how many other references their class had at that time.
_profilers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_other_references: int | None = None


class AllocatorEvent(NamedTuple):
    address: int
    #: Negative for a free.
    nbytes: int


def profiler_is_free() -> bool:
    """Whether no profiler is running or warming up on any thread. Starting a second one would cancel the first."""
    global _other_references
    if _in_use.locked() or private.is_profiling():
        return False
    kind = torch.autograd.profiler.profile
    # Warming up sets no flag, so the profiler objects must be found, which walks the whole heap. Each refers to its
    # class, so the search is repeated only when the class's reference count has changed.
    if sys.getrefcount(kind) - len(_profilers) != _other_references:
        _profilers.update([found for found in gc.get_referrers(kind) if type(found) is kind])
        _other_references = sys.getrefcount(kind) - len(_profilers)
    return not any(getattr(found, "entered", False) and found.kineto_results is None for found in _profilers)


class AllocationLog:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._cleanup = contextlib.ExitStack()
        self._result: Any = None
        #: Whether the log had to end early, for the user's profiler or a fork.
        self.gave_way = False

    def start(self) -> None:
        if not _in_use.acquire(blocking=False):
            self.gave_way = True
            return
        self._cleanup.callback(_in_use.release)
        self._cleanup.callback(patch.before_fork(self._give_way))
        for name in ("user_prepares_profiler", "user_enables_profiler"):
            self._cleanup.callback(patch.before_call(name, self._give_way))
        types, disable = private.profiler_types, private.disable_profiler
        # The flags are for shapes, memory, stacks, FLOPs and modules.
        flags = (False, True, False, False, False)
        config = types.ProfilerConfig(types.ProfilerState.KINETO, *flags, types._ExperimentalConfig())
        prepare, enable = private.prepare_profiler, private.enable_profiler
        # Record only a scope that never occurs, so that no range is recorded. A recorded range that ended during a
        # later profile, as a profiler's own step can, would write to freed memory.
        scopes = {types.RecordScope.LITE_INTERPRETER}
        prepare(config, {types.ProfilerActivity.CPU})
        enable(config, {types.ProfilerActivity.CPU}, scopes)

        @self._cleanup.callback
        def stop_profiler() -> None:
            self._result = disable()

    def _give_way(self, *_: object) -> None:
        if threading.get_ident() == self._thread:  # Only this thread can stop the profiler, or pass it on to a fork.
            self.gave_way = True
            with contextlib.suppress(Exception):
                self.stop()

    def stop(self) -> None:
        """Stops the profiler and removes our patches. It is safe to call twice."""
        self._cleanup.close()

    def read(self) -> list[AllocatorEvent]:
        """The allocations and frees in order. Call `stop` first."""
        events = sorted(self._result.experimental_event_tree(), key=lambda event: event.start_time_ns)
        fields = (event.extra_fields for event in events)
        return [AllocatorEvent(entry.ptr, entry.alloc_size) for entry in fields if hasattr(entry, "alloc_size")]
