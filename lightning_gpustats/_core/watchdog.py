"""A thread that keeps the run files fresh, and notices when the run stops making progress.

It only reads what the session keeps anyway, so it costs a step nothing. It never calls CUDA, which may be what hangs.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_gpustats import _log as log
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.ranks import collectives_started
from lightning_gpustats._core.stacks import describe_threads
from lightning_gpustats._core.writer import Output
from lightning_gpustats._format import runfiles, units
from lightning_gpustats._format.processes import identify_this_process

#: Unless the user sets a limit, a stall is a wait of this many seconds, and this many times the longest one so far.
SHORTEST_STALL_S = 180.0
TIMES_LONGEST_WAIT = 5
#: Whoever interrupts a run that stands still has lost patience, so far less is a stall then.
SHORTEST_INTERRUPTED_STALL_S = 5.0

_LONGEST_TICK_S, _SHORTEST_TICK_S = 1.0, 0.01
_LOCAL_HEARTBEAT_S, _REMOTE_HEARTBEAT_S = 5.0, 30.0
# A longer gap between two looks means that the whole process was suspended, which is not the run's doing.
_LONGEST_GAP_S = 5.0
_JOIN_S = 5.0


class Position(NamedTuple):
    """Where the loop is. Any change in it is progress."""

    stage: str
    #: The loggers' step in `fit`, and otherwise the batch's number.
    step: int
    #: A phase of the step, a bucket of the time budget, or a hook's name.
    phase: str
    #: The number of the stage's latest batch, which also moves while gradients accumulate and during validation.
    batch: int


class Watchdog:
    def __init__(self, loop: Loop, output: Output, position: Callable[[], Position]) -> None:
        self._loop, self._output, self._find_position = loop, output, position
        #: Set before `start`. None chooses the limit from the run's own waits, and infinity looks for no stalls.
        self.stall_after_s: float | None = math.inf
        self._training_thread = threading.get_ident()
        self._process = identify_this_process()
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._position: Position | None = None
        self._moved_at = self._step_at = time.time()
        self._waited_s = self._longest_wait_s = 0.0
        self._beat_at = -math.inf
        self._stall: dict[str, Any] | None = None

    def start(self) -> None:
        has_work = self._output.folder is not None and (self._loop.rank == 0 or self.stall_after_s != math.inf)
        if has_work and self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gpustats-watchdog", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Call before the session moves on, so that a stall which ended the run is not taken for one that passed."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping.set()
            thread.join(_JOIN_S)

    def interrupted(self, interruption: BaseException) -> None:
        """Call after `stop`. Most hangs are ended with Ctrl-C long before the default limit."""
        limit_s = self._default_limit_s(SHORTEST_INTERRUPTED_STALL_S)
        is_unnoticed = self.stall_after_s is None and self._stall is None and self._waited_s >= limit_s
        if is_unnoticed and self._position is not None and not self._has_new_batch():
            self._record_stall(self._position, interruption)

    def _has_new_batch(self) -> bool:
        """As the run ends, only this counts as progress, since a rising exception changes the phase."""
        return self._position is not None and self._find_position().batch != self._position.batch

    def _default_limit_s(self, shortest_s: float) -> float:
        return max(shortest_s, TIMES_LONGEST_WAIT * self._longest_wait_s)

    @property
    def _limit_s(self) -> float:
        if self.stall_after_s is not None:
            return self.stall_after_s
        return self._default_limit_s(SHORTEST_STALL_S)

    def _run(self) -> None:
        tick_s = max(_SHORTEST_TICK_S, min(_LONGEST_TICK_S, self._limit_s / 10))
        try:
            self._look(0.0)
            looked_at = time.monotonic()
            while not self._stopping.wait(tick_s):
                now = time.monotonic()
                self._look(min(now - looked_at, _LONGEST_GAP_S))
                looked_at = now
            if self._has_new_batch():
                self._end_stall()
        except Exception as error:
            log.warn_of_failure("The watchdog", error)
            # Without this file, the report does not take our silence for the death of the run.
            if self._loop.rank == 0 and self._output.folder is not None:
                self._output.folder.remove(runfiles.HEARTBEAT)

    def _look(self, elapsed_s: float) -> None:
        position, before = self._find_position(), self._position
        if position == before:
            self._waited_s += elapsed_s
            if self._stall is None and self._waited_s >= self._limit_s:
                self._begin_stall(position)
        else:
            self._end_stall()
            self._longest_wait_s, self._waited_s = max(self._longest_wait_s, self._waited_s), 0.0
            self._position, self._moved_at = position, time.time()
            if before is None or (position.stage, position.batch) != (before.stage, before.batch):
                self._step_at = self._moved_at
        if self._loop.rank == 0:
            self._output.flush_if_due()
            self._beat(position)

    def _beat(self, position: Position) -> None:
        folder = self._output.folder
        every_s = _LOCAL_HEARTBEAT_S if folder and folder.is_local else _REMOTE_HEARTBEAT_S
        if folder is not None and time.monotonic() - self._beat_at >= every_s:
            self._beat_at = time.monotonic()
            beat = {
                "time": time.time(),
                "every_s": every_s,
                "process": self._process,
                "inode": folder.inode,
                **position._asdict(),
                "step_time": self._step_at,
                "stall_after_s": self._limit_s if self._limit_s < math.inf else None,
            }
            folder.write_json(runfiles.HEARTBEAT, beat)

    def _record_stall(self, position: Position, interruption: BaseException | None = None) -> None:
        self._stall = {
            "rank": self._loop.rank,
            "function": self._loop.function,
            "since": self._moved_at,
            **position._asdict(),
            "collectives": collectives_started(),
            **describe_threads(self._training_thread, interruption),
        }
        self._output.flush()
        self._write_stall()

    def _begin_stall(self, position: Position) -> None:
        self._record_stall(position)
        if self._output.folder is not None:
            log.warn_once(
                "stall",
                f"No progress for {units.seconds(self._waited_s)}, at step {position.step:,} in {position.phase}. "
                f"The run is left alone; each rank's Python stacks go to "
                f"{self._output.folder.location(runfiles.STALL.format(rank='*'))}.",
            )

    def _end_stall(self) -> None:
        if self._stall is not None:
            self._stall["resumed"] = time.time()
            self._write_stall()
            self._stall = None

    def _write_stall(self) -> None:
        if self._output.folder is not None and self._stall is not None:
            self._output.folder.write_json(runfiles.STALL.format(rank=self._loop.rank), self._stall)
