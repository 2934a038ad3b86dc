"""A thread that notices when the run stops making progress, and records where each rank is stuck.

It only reads what the session keeps anyway, so it costs a step nothing. It never calls CUDA, which may be what hangs.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from lightning_gpustats import _log as log
from lightning_gpustats._core import stacks
from lightning_gpustats._core.background import Background
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.ranks import collectives_started
from lightning_gpustats._core.writer import Writer
from lightning_gpustats._format import runfiles, units
from lightning_gpustats._format.schema import Failure, Heartbeat, Stall, SyncedMetric

#: Unless the user sets a limit, a wait is a stall once it reaches both this time and this multiple of the longest yet.
SHORTEST_STALL_S = 180.0
TIMES_LONGEST_WAIT = 5
#: Generating one batch of completions shows no progress, and often takes minutes.
TIMES_IN_GENERATION = 10
#: If the user interrupts a run that is making no progress, this far shorter wait is enough to count as a stall.
SHORTEST_INTERRUPTED_STALL_S = 5.0

_LONGEST_TICK_S, _SHORTEST_TICK_S = 1.0, 0.01
# A longer gap between two checks means that the whole process was suspended, which is not the run's doing.
_LONGEST_GAP_S = 5.0
_JOIN_S = 5.0

_Record = TypeVar("_Record", Heartbeat, Stall, Failure)


class Position(NamedTuple):
    """Where the loop is. Any change in it is progress."""

    stage: str
    #: The loggers' step in `fit`, and otherwise the batch's number.
    step: int
    #: A phase of the step, a bucket of the time budget, or a hook's name.
    phase: str
    #: The number of the stage's latest batch, which also moves while gradients accumulate and during validation.
    batch: int

    def added_to(self, record: _Record) -> _Record:
        record.stage, record.step, record.phase, record.batch = self
        return record


class Watchdog:
    def __init__(self, loop: Loop, writer: Writer, position: Callable[[], Position]) -> None:
        self._loop, self._writer, self._find_position = loop, writer, position
        #: Set before `start`. None derives the limit from the run's own waits, and infinity turns stall detection off.
        self.stall_after_s: float | None = math.inf
        self._training_thread = threading.get_ident()
        self._thread = Background("gpustats-watchdog", "The watchdog")
        self._position: Position | None = None
        self._moved_at = time.time()
        self._waited_s = self._longest_wait_s = 0.0
        self._stall: Stall | None = None

    def start(self) -> None:
        if self._writer.folder is not None and self.stall_after_s != math.inf:
            self._thread.start(self._run)

    def stop(self) -> None:
        """Call before the session moves on, so that a stall which ended the run is not taken for one that passed."""
        self._thread.stop(_JOIN_S)

    def progress(self) -> Heartbeat:
        """The part of a heartbeat that says where the run is. Any thread may call this."""
        limit_s = self._limit_s
        return self._find_position().added_to(Heartbeat(stall_after_s=limit_s if limit_s < math.inf else None))

    def interrupted(self, interruption: BaseException) -> None:
        """Record any stall that Ctrl-C ended, as users end most hangs before the default limit. Call after `stop`."""
        limit_s = self._default_limit_s(SHORTEST_INTERRUPTED_STALL_S)
        is_unnoticed = self.stall_after_s is None and self._stall is None and self._waited_s >= limit_s
        if is_unnoticed and self._position is not None and not self._has_new_batch():
            self._record_stall(self._position, interruption)

    def _has_new_batch(self) -> bool:
        """As the run ends, only a new batch counts as progress, since an exception on its way up changes the phase."""
        return self._position is not None and self._find_position().batch != self._position.batch

    def _default_limit_s(self, shortest_s: float) -> float:
        if (position := self._position) is not None and position.phase == "generation":
            shortest_s *= TIMES_IN_GENERATION
        return max(shortest_s, TIMES_LONGEST_WAIT * self._longest_wait_s)

    @property
    def _limit_s(self) -> float:
        return self._default_limit_s(SHORTEST_STALL_S) if self.stall_after_s is None else self.stall_after_s

    def _run(self) -> None:
        tick_s = max(_SHORTEST_TICK_S, min(_LONGEST_TICK_S, self._limit_s / 10))
        self._check(0.0)
        checked_at = time.monotonic()
        while self._thread.sleep(tick_s):
            now = time.monotonic()
            self._check(min(now - checked_at, _LONGEST_GAP_S))
            checked_at = now
        if self._has_new_batch():
            self._end_stall()

    def _check(self, elapsed_s: float) -> None:
        if (position := self._find_position()) != self._position:
            self._end_stall()
            self._longest_wait_s, self._waited_s = max(self._longest_wait_s, self._waited_s), 0.0
            self._position, self._moved_at = position, time.time()
            return
        self._waited_s += elapsed_s
        if self._stall is None and self._waited_s >= self._limit_s and (folder := self._writer.folder):
            self._record_stall(position)
            log.warn_once(
                "stall",
                f"No progress for {units.seconds(self._waited_s)}, at step {position.step:,} in {position.phase}. "
                f"The run is left alone; each rank's Python stacks go to "
                f"{folder.location(runfiles.STALL.format(rank='*'))}.",
            )

    def _record_stall(self, position: Position, interruption: BaseException | None = None) -> None:
        stall = position.added_to(stacks.describe_threads(self._training_thread, interruption))
        stall.rank, stall.function = self._loop.rank, self._loop.function
        stall.since, stall.collectives = self._moved_at, collectives_started()
        stall.epoch_batches = self._loop.epoch_batches
        if self._loop.world_size > 1:  # Lightning syncs an epoch's metrics after their hooks, so no stack shows those.
            stall.synced_metrics = [SyncedMetric(*metric) for metric in self._loop.synced_metrics]
        self._stall = stall
        self._writer.flush()
        self._write(stall)

    def _end_stall(self) -> None:
        stall, self._stall = self._stall, None
        if stall is not None:
            stall.resumed = time.time()
            self._write(stall)

    def _write(self, stall: Stall) -> None:
        if self._writer.folder is not None:
            self._writer.folder.write_json(runfiles.STALL.format(rank=stall.rank), stall)
