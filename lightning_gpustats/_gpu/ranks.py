"""GPUStatsMonitor's `all_ranks`: each rank sends its figures to rank zero, which compares them.

The window's means show a rank that is always slow, and a few single steps show ranks that take turns at it. The figures
travel through the store of torch.distributed, on a thread, so that no rank waits for another.
"""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_gpustats._core.probe import Metrics, Window
from lightning_gpustats._core.ranks import shared_store
from lightning_gpustats._core.session import Session
from lightning_gpustats._format import keys
from lightning_gpustats._gpu.own_steps import MOST_STEPS, OwnStep, OwnSteps
from lightning_gpustats._log import warn_once

_REPORTING = keys.declare("GPUStatsMonitor", "ranks/reporting")

#: A report has one size however long the window is. What a rank lacks is NaN.
_REPORT = np.dtype(
    [("rank", "<i8"), ("means", "<f8", len(keys.ACROSS_RANKS)), ("steps", "<f4", (MOST_STEPS, len(OwnStep._fields)))]
)
REPORT_BYTES = _REPORT.itemsize
_SUMMARY_KEYS = {key: keys.across_ranks(key) for key in keys.ACROSS_RANKS}

_PATIENCE_S = 5.0
_STOP_WITHIN_S = 1.2
_POLL_S = (0.005, 0.2)
# More steps than this in flight means that the store is stuck; newer reports are then dropped.
_MOST_QUEUED = 1024
_SWEEP_AFTER_STEPS = 64
_ROUND_KEY = "exchanges"

#: One figure of each rank.
_Column = NDArray[np.float64]


def pack_report(rank: int, figures: Mapping[str, float], steps: Mapping[int, OwnStep] | None = None) -> bytes:
    """One rank's figures as bytes. They are keyed by the templates in ACROSS_RANKS, and the steps by their slots."""
    report = np.array((rank, [figures.get(key, math.nan) for key in keys.ACROSS_RANKS], math.nan), _REPORT)
    for slot, step in (steps or {}).items():
        report["steps"][slot] = step
    return report.tobytes()


def combine_reports(packed: bytes) -> dict[str, float]:
    """The `ranks/` metrics of one window, from the ranks' packed reports joined end to end."""
    reports = np.frombuffer(packed, _REPORT)
    columns = dict(zip(keys.ACROSS_RANKS, reports["means"].T, strict=True))
    metrics = {_REPORTING: float(len(reports))}
    for key, column in columns.items():
        if len(values := column[~np.isnan(column)]):
            metrics.update(zip(_SUMMARY_KEYS[key], (values.min(), values.mean(), values.max()), strict=True))
    optimizer, *later = (columns[key] for key in (keys.OPTIMIZER, keys.INTER_STEP, keys.FORWARD, keys.OWN_BACKWARD))
    if lags := [lag for times in _arrivals(optimizer, *later) if (lag := _largest_lag(times)) is not None]:
        metrics[keys.SLOWEST_LAG], slowest = max(lags)
        metrics[keys.SLOWEST_RANK] = reports["rank"][slowest]
    # A step that was disturbed on one rank says nothing, since the others may have waited for that rank at any point.
    steps = [step for step in reports["steps"].transpose(1, 2, 0) if len(reports) > 1 and not np.isnan(step[0]).any()]
    if steps:
        means = np.mean([_imbalance(*step.astype(float)) for step in steps], axis=0)
        metrics.update(zip((keys.IMBALANCE, *keys.IMBALANCE_BY.values()), means, strict=True))
    return {key: float(value) for key, value in metrics.items()}


def _arrivals(optimizer: _Column, wait: _Column, forward: _Column, own_backward: _Column) -> list[_Column]:
    """How long after the last gradient exchange each rank reaches each point where a collective may wait for it.

    A collective makes all ranks equally late, so only each rank's own time since then tells them apart. The next one
    may come between batches (Lightning's), in forward (FSDP, synchronised buffers), or within or after backward. So
    ranks are compared at four points, and the largest lag counts.
    """
    before_forward = np.nan_to_num(optimizer) + wait
    return [optimizer, before_forward, before_forward + forward, before_forward + forward + own_backward]


def _largest_lag(times: _Column) -> tuple[float, int] | None:
    """How far the longest time is beyond the median of the others, and the index of that time."""
    known = np.sort(times[~np.isnan(times)])
    return (float(known[-1] - np.median(known[:-1])), int(np.nanargmax(times))) if len(known) > 1 else None


def _imbalance(*columns: _Column) -> list[float]:
    """How far one step's slowest rank is behind the mean, and then the part of that for each of `IMBALANCE_BY`.

    The columns are the fields of `OwnStep`. Each cause gets what the slowest rank has of it beyond the mean, as far as
    the earlier causes have left any lag to explain.
    """
    earlier, wait, forward, own_backward, collections, loading, size = columns
    points = [times for times in _arrivals(earlier, wait, forward, own_backward) if not np.isnan(times).any()]
    times = max(points, key=lambda times: times.max() - times.mean())
    slowest = times.argmax()
    # At worst, as in attention, time grows with the square of a batch's size.
    by_size = times[slowest] * (1 - (size.mean() / size[slowest]) ** 2) if size[slowest] else 0.0
    left = lag = max(0.0, times[slowest] - times.mean())
    parts = []
    for excess in (collections[slowest] - collections.mean(), loading[slowest] - loading.mean(), by_size):
        parts.append(min(left, max(0.0, excess)))
        left -= parts[-1]
    return [lag, *parts]


class RankExchange:
    """Each rank appends its report to the step's key. Rank zero combines them when all are in, or overdue.

    The store outlives a run, and under torchrun a restart too, and keeps any reports that nobody collected. So each key
    includes a round number, which rank zero increments as it starts. A replayed step then finds no stale reports.
    """

    def __init__(
        self, store: Any, rank: int, world_size: int, deliver: Callable[[int, dict[str, float]], None]
    ) -> None:
        """On rank zero, our thread calls `deliver` with each step and its `ranks/` metrics, in order."""
        self._deliver = deliver
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._round = store.add(_ROUND_KEY, 1) if rank == 0 else 0
        self._outbox: queue.Queue[tuple[int, bytes] | None] = queue.Queue()
        self._awaited: deque[tuple[int, float]] = deque()
        self._incomplete_steps: deque[int] = deque()
        self._give_up_at = float("inf")
        self._thread = threading.Thread(target=self._run, name="gpustats-ranks", daemon=True)
        self._thread.start()

    def send(self, step: int, report: bytes) -> None:
        if self._outbox.qsize() < _MOST_QUEUED:
            self._outbox.put((step, report))

    def stop(self) -> None:
        """Send what is queued, and give the other ranks' last reports a moment to arrive."""
        self._give_up_at = time.monotonic() + _STOP_WITHIN_S - 2 * _POLL_S[1]
        self._outbox.put(None)
        self._thread.join(_STOP_WITHIN_S)

    def _run(self) -> None:
        try:
            self._exchange()
        except Exception as error:
            warn_once(
                "rank-store",
                f"all_ranks is off: the store of torch.distributed failed ({type(error).__name__}: {error}).",
                this_rank=True,
            )

    def _exchange(self) -> None:
        is_stopping = False
        pause_s = _POLL_S[0]
        while self._awaited or not is_stopping:
            try:
                item = self._outbox.get(timeout=pause_s if self._awaited else None)
            except queue.Empty:
                pause_s = min(2 * pause_s, _POLL_S[1])
            else:
                pause_s = _POLL_S[0]
                is_stopping = item is None
                if item is not None:
                    self._post(*item)
            self._collect()
        for step in self._incomplete_steps:
            self._store.delete_key(self._key(step))

    def _post(self, step: int, report: bytes) -> None:
        if self._rank != 0:  # Asked each time, because rank zero may have started later than this rank.
            self._round = self._store.add(_ROUND_KEY, 0)
        self._store.append(self._key(step), report)
        if self._rank == 0:
            self._awaited.append((step, time.monotonic() + _PATIENCE_S))

    def _collect(self) -> None:
        while self._awaited:
            step, due_at = self._awaited[0]
            key = self._key(step)
            # `get` blocks on a key that is missing, and holds the connection that the process group shares.
            reports = self._store.get(key) if self._store.check([key]) else b""
            arrived = len(reports) // REPORT_BYTES
            if arrived < self._world_size:
                if time.monotonic() < min(due_at, self._give_up_at):
                    return
                warn_once(
                    "ranks-missing",
                    f"Only {arrived} of {self._world_size} ranks reported for step {step}; ranks/* covers those that "
                    "did, and ranks/reporting counts them.",
                )
                self._incomplete_steps.append(step)  # A late rank brings the key back, so it is deleted again later.
                if len(self._incomplete_steps) > _SWEEP_AFTER_STEPS:
                    self._store.delete_key(self._key(self._incomplete_steps.popleft()))
            self._awaited.popleft()
            self._store.delete_key(key)
            self._deliver(step, combine_reports(reports))

    def _key(self, step: int) -> str:
        return f"reports/{self._round}/{step}"


class AllRanks:
    """The probe's part in the exchange, on any rank."""

    def __init__(self, session: Session, add_row: Callable[[int, Metrics], None]) -> None:
        loop = session.loop
        self._own_steps = OwnSteps(loop)
        session.add_check("Timing each rank's own steps", lambda: self._own_steps)
        self._add_row = add_row
        self._rank = loop.rank
        self._own_keys = {key: key.format(i=loop.device.index or 0) for key in keys.ACROSS_RANKS}
        store = shared_store() if loop.world_size > 1 else None
        if store is None and loop.world_size > 1:
            warn_once("no-store", "all_ranks needs torch.distributed, which this strategy does not use.")
        self._exchange = None if store is None else RankExchange(store, loop.rank, loop.world_size, add_row)

    def send(self, window: Window, metrics: Metrics, times: Metrics) -> None:
        """Call for each training window, once it is timed."""
        own_ms, steps = self._own_steps.take(window)
        figures = {key: metrics[own] for key, own in self._own_keys.items() if own in metrics}
        if window.steady_batches:  # Otherwise rank zero's counting and tracing would make it the slowest.
            figures.update(times)
            if keys.INTER_STEP in figures:  # With their wait for it, the others would look as slow as the slowest.
                figures[keys.INTER_STEP] = max(0.0, figures[keys.INTER_STEP] - (window.times.wait_for_ranks.value or 0))
            if own_ms:
                figures[keys.OWN_BACKWARD] = own_ms
        report = pack_report(self._rank, figures, steps)
        if self._exchange is None:
            self._add_row(window.step, combine_reports(report))
        else:
            self._exchange.send(window.step, report)

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.stop()
