"""Reads other threads' frames, which no other file may do, and raises the recursion limit while we watch."""

import contextlib
import functools
import gc
import itertools
import linecache
import operator
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_CALLEE = re.compile(r"([\w.\])]+)\(")
_WAIT = re.compile(
    r"\b(_?(accept|acquire|control|get|input|join|poll|proxy|read(line|into)?|recv\w*|select|sleep|wait\w*)|zmq\.\w+)$"
)

_reading = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child that is forked in mid-read would never collect garbage again.
    os.register_at_fork(before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses garbage collection, which Python 3.11 can start when it makes frame objects on demand.

    In `sys._current_frames()` a collection runs finalizers under the thread list's lock, and hangs (CPython #106883).
    """
    with _reading:
        # Unlike `gc.disable()`, a threshold of zero does not clash with threads that switch the collector on and off.
        threshold = gc.get_threshold()[0]
        try:
            gc.set_threshold(0)
            yield
        finally:
            gc.set_threshold(threshold)


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def thread_stacks() -> dict[int, list[tuple[FrameType, int]]]:
    """Each thread's frames with their line numbers, innermost first, by thread id."""
    with _no_collection():
        return {ident: list(traceback.walk_stack(frame)) for ident, frame in sys._current_frames().items()}


def call_while_others_wait(actions: Iterable[Callable[[], None]]) -> bool:
    """Calls the actions and returns True only if every other Python thread is blocked, as on a lock, read or sleep.

    The actions must be native functions that keep the GIL. Then no thread can leave its wait before they are over.
    The package's own threads run no operators, so they need not be waiting.
    """
    if not has_gil():
        return False
    ours = [thread.ident for thread in threading.enumerate() if thread.name.startswith("gpustats-")]
    # Exclude threads by id: a local that held our own frame would keep the callers' tensors alive until a collection.
    without_own: dict[int | None, FrameType | None] = dict.fromkeys([threading.get_ident(), *ours])

    def frames_of_others() -> Iterator[FrameType]:
        """Returns an iterator that reads the frames only when first advanced, and runs no Python bytecode to do so."""
        by_thread = map(operator.or_, itertools.starmap(sys._current_frames, [()]), [without_own])
        return filter(None, itertools.chain.from_iterable(map(dict.values, by_thread)))

    with _no_collection():
        others = list(frames_of_others())
        # A frame's `repr` holds its identity and its line.
        places = list(map(repr, others))
        if not all(map(_is_waiting, others, places)):
            return False
        # The threads may have moved since, so check again. Python switches threads only between bytecodes, and these
        # iterators run none, so no thread can run between this check and the actions.
        moved = itertools.filterfalse(places.__contains__, map(repr, frames_of_others()))
        return not any(itertools.chain(moved, map(operator.methodcaller("__call__"), actions)))


def _is_waiting(frame: FrameType, place: str) -> bool:
    """Whether the frame is still at `place`, on a line whose only native calls are blocking ones such as `sleep`."""
    number = frame.f_lineno
    if f", line {number}," not in place:
        return False
    line = linecache.getline(frame.f_code.co_filename, number or 0)
    # A Python function that was running would have a frame of its own.
    callees = [name for name in _CALLEE.findall(line) if type(frame.f_globals.get(name)) is not FunctionType]
    return "@" not in line and all(name in ("iter", "len") or _WAIT.search(name) for name in callees) and bool(callees)


#: What is kept of a frame: its code, the offset of its instruction, and its globals.
FrameCopy = tuple[CodeType, int, dict[str, Any]]

_SHORT_SWITCH_US = 21
#: Each short switch interval that we have set, and the user's that it stands for. The user's code may save a short one
#: and set it again later, so each of theirs has its own.
_users_switch_us: dict[int, int] = {}


class Snapshot(NamedTuple):
    #: By `time.monotonic`.
    time: float
    #: What `also` returned at the same instant.
    also: Any
    #: The threads that were running Python code.
    threads: list[int]
    #: What each of the `probes` returned.
    probed: list[Any]
    #: A stack for each thread that was asked for, innermost first. It is empty if the thread ran no Python code.
    stacks: tuple[list[FrameCopy], ...]


class StackCopier:
    """Copies some threads' stacks at chosen times.

    A copy is one step of iterators that run no bytecode, so no thread can move on meanwhile, provided that `also` and
    the `probes` run none either. No frame outlives that step, since a frame would keep the tensors of its function
    alive. An audit hook that is written in Python does run in mid-step, which then is still safe, but less exact.
    """

    def __init__(
        self, threads: Sequence[int], also: Callable[[], Any], probes: Sequence[Callable[[], Any]] = ()
    ) -> None:
        repeat = itertools.repeat

        def calls(function: Callable[[], Any]) -> Iterator[Any]:
            return itertools.starmap(function, repeat(()))

        def stacks(thread: int) -> Iterator[list[FrameCopy]]:
            innermost = map(operator.methodcaller("get", thread), calls(sys._current_frames))
            # Accumulating `getattr` over [frame, "f_back", "f_back", ...] walks the stack, up to the first None.
            links: Iterator[Any] = map(itertools.chain, map(repeat, innermost, repeat(1)), repeat(repeat("f_back")))
            frames = map(itertools.takewhile, repeat(bool), map(itertools.accumulate, links, repeat(getattr)))
            return map(list, map(map, repeat(operator.attrgetter("f_code", "f_lasti", "f_globals")), frames))

        # Collections are paused as in `_no_collection`, but within the same step, so that no thread can see the pause.
        self._thresholds: list[tuple[int, ...]] = []
        save = map(self._thresholds.append, calls(gc.get_threshold))
        pause = zip(calls(_reading.acquire), save, map(gc.set_threshold, repeat(0)), strict=False)
        restore = itertools.starmap(gc.set_threshold, calls(self._thresholds.pop))
        self._resume = zip(restore, calls(_reading.release), strict=False)
        # The sleep is part of the step too, or the training thread would take the GIL back before the copy began.
        self._waits: list[Callable[[], object]] = []
        wait = map(operator.methodcaller("__call__"), calls(self._waits.pop))
        readings = (calls(time.monotonic), calls(also), map(list, calls(sys._current_frames)))
        # Under the short switch interval, the probes would find a thread that waits for the GIL for ever waking.
        probed = map(list, map(map, repeat(operator.methodcaller("__call__")), repeat(probes)))
        parts: list[Iterator[Any]] = [wait, pause, *readings, _RESTORING, probed, *map(stacks, threads), self._resume]
        self._steps = zip(*parts, strict=False)

    def at(self, due: float) -> Snapshot:
        """Sleep until `due`, by `time.monotonic`, and then copy. Call it at least a switch interval ahead.

        A thread that waits for the GIL gets it when the holder lets go, which training does at each torch call. So it
        would never see the short stretches of Python between those calls. With a short switch interval it gets the GIL
        at once, wherever the holder is. The interval is the user's, so it is short only for the sleep.
        """
        left_s = due - time.monotonic()
        self._waits.append(functools.partial(time.sleep, left_s) if left_s > 0 else int)  # Any sleep gives up the GIL.
        _shorten_switch_interval()
        try:
            step = next(self._steps)
        finally:
            next(_RESTORING)
            if self._thresholds:  # An audit hook has refused to show the frames.
                next(self._resume)
        return Snapshot(step[2], step[3], step[4], step[6], step[7:-1])


def _shorten_switch_interval() -> None:
    if (users := round(1e6 * sys.getswitchinterval())) not in _users_switch_us:
        known = (short for short, theirs in _users_switch_us.copy().items() if theirs == users)
        short = next(known, _SHORT_SWITCH_US + len(_users_switch_us))
        _users_switch_us[short] = users
        next(_setting_switch_interval([short]))


def _setting_switch_interval(microseconds: Iterable[int]) -> Iterator[None]:
    # Python rounds down to a whole microsecond.
    return map(sys.setswitchinterval, map((1e-6).__mul__, map((0.5).__add__, microseconds)))


_switch_us: Iterator[int] = map(
    round, map((1e6).__mul__, itertools.starmap(sys.getswitchinterval, itertools.repeat(())))
)
#: Each step sets the user's switch interval again, and runs no bytecode to do so.
_RESTORING = _setting_switch_interval(map(_users_switch_us.get, _switch_us, _switch_us))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RESTORING.__next__)


#: The extra recursion depth: up to three frames for each observed module call, plus a listener's own frames.
_ROOM = 400
_HIGHEST_LIMIT = 2**31 - 1

_lock = threading.RLock()
_loans: set[object] = set()
_users_limit = _raised_limit = 0


def lend_stack_room() -> Callable[[], None]:
    """Raises the recursion limit, so that the frames that we add do not reduce the depth that the model can reach.

    Returns the function that lowers it again, which is safe to repeat. A limit that the user sets meanwhile stays.
    """
    global _users_limit, _raised_limit
    loan = object()
    with _lock:
        if sys.getrecursionlimit() != _raised_limit:
            _users_limit = sys.getrecursionlimit()
            _raised_limit = min(_users_limit + _ROOM, _HIGHEST_LIMIT)
            sys.setrecursionlimit(_raised_limit)
        _loans.add(loan)
    return lambda: _end(loan)


def _end(loan: object) -> None:
    global _raised_limit
    with _lock:
        _loans.discard(loan)
        if not _loans:
            with contextlib.suppress(RecursionError):  # Python refuses a limit below the present depth.
                if sys.getrecursionlimit() == _raised_limit:
                    sys.setrecursionlimit(_users_limit)
                _raised_limit = 0
