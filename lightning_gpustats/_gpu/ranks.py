"""GPUStatsMonitor's `all_ranks`: each rank sends its figures to rank zero, which compares them and names the slowest.

The figures travel through the store of torch.distributed, on a thread, so that no rank waits for another.
"""

import contextlib
import math
import queue
import statistics
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Metrics, Step, Window
from lightning_gpustats._core.ranks import shared_store
from lightning_gpustats._core.timeline import Event, clock_for
from lightning_gpustats._format import keys
from lightning_gpustats._log import warn_once
from lightning_gpustats._torch import private
from lightning_gpustats._torch.autograd import after_this_backward, backward_may_be_compiled
from lightning_gpustats._torch.operators import own_operators

_REPORTING = keys.declare("GPUStatsMonitor", "ranks/reporting")

_FIELDS = 1 + len(keys.ACROSS_RANKS)
REPORT_BYTES = _FIELDS * array("d").itemsize
_SUMMARY_KEYS = {
    key: [summary.format(metric=keys.short_name(key)) for summary in (keys.RANKS_MIN, keys.RANKS_MEAN, keys.RANKS_MAX)]
    for key in keys.ACROSS_RANKS
}

_PATIENCE_S = 5.0
_STOP_WITHIN_S = 1.2
_POLL_S = (0.005, 0.2)
# More steps than this in flight means that the store is stuck; newer reports are then dropped.
_MOST_QUEUED = 1024
_SWEEP_AFTER_STEPS = 64
_ROUND_KEY = "exchanges"

#: `OwnBackward` times at most this many batches of a window.
_MOST_BATCHES = 16

#: A start and an end for each of a batch's backward passes.
_Passes = list[list[Event]]


def pack_report(rank: int, figures: Mapping[str, float]) -> bytes:
    """One rank's figures as bytes. They are keyed by the templates in ACROSS_RANKS, and a missing one becomes NaN."""
    return array("d", [rank, *(figures.get(key, math.nan) for key in keys.ACROSS_RANKS)]).tobytes()


def combine_reports(reports: bytes) -> dict[str, float]:
    """The `ranks/` metrics of one step, from the ranks' packed reports joined end to end."""
    numbers = array("d", reports)
    ranks = numbers[::_FIELDS]
    columns = {key: numbers[offset::_FIELDS] for offset, key in enumerate(keys.ACROSS_RANKS, start=1)}
    metrics = {_REPORTING: float(len(ranks))}
    for key, column in columns.items():
        if values := [value for value in column if value == value]:
            metrics.update(zip(_SUMMARY_KEYS[key], (min(values), sum(values) / len(values), max(values)), strict=True))
    # A collective makes all ranks equally late, so only each rank's own time since the gradient exchange tells them
    # apart. The next collective may come between batches (Lightning's), in forward (FSDP, synchronised buffers), or
    # within or after backward. So ranks are compared at four points, and the largest lag counts: after the optimizer,
    # after the wait for data, after forward, and once the rank has its own gradients.
    optimizer = columns[keys.OPTIMIZER]
    before_forward = _add([0.0 if math.isnan(ms) else ms for ms in optimizer], columns[keys.INTER_STEP])
    before_backward = _add(before_forward, columns[keys.FORWARD])
    arrivals = (optimizer, before_forward, before_backward, _add(before_backward, columns[keys.OWN_BACKWARD]))
    if lags := [lag for times in arrivals if (lag := _largest_lag(ranks, times)) is not None]:
        metrics[keys.SLOWEST_LAG], metrics[keys.SLOWEST_RANK] = max(lags)
    return metrics


def _add(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [one + other for one, other in zip(first, second, strict=True)]


def _largest_lag(ranks: Sequence[float], times: Sequence[float]) -> tuple[float, float] | None:
    """How far the longest time is beyond the median of the others, and the rank that has that time."""
    known = sorted(time for time in times if time == time)
    if len(known) < 2:
        return None
    longest = known.pop()
    return longest - statistics.median(known), ranks[times.index(longest)]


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


def _can_time_own_backward(loop: Loop) -> bool:
    """Only DDP leaves its wait to the end of backward. A collective in the middle delays every rank alike."""
    is_ddp = "DDP" in str(loop.strategy) or loop.strategy == "DistributedDataParallel"
    return is_ddp and not any(isinstance(module, torch.nn.SyncBatchNorm) for module in loop.module.modules())


class OwnBackward:
    """Times backward up to the moment when this rank has its own gradients, before DDP waits for the other ranks'.

    Autograd runs its final callbacks in order, and DDP adds the one that waits when the last gradient is ready. So a
    callback that is added from any parameter's hook runs after all the work and before that wait.
    """

    def __init__(self, loop: Loop) -> None:
        self._module = loop.module
        self._clock = clock_for(loop.device)
        self._hook: Any = None
        self._passes: _Passes = []
        self._batches: list[_Passes] = []
        self._closed_windows: deque[list[_Passes]] = deque()

    def backward_started(self, step: Step) -> None:
        self.remove_hook()
        if step.passes == 1:
            self._passes = []
        if not step.steady or len(self._batches) >= _MOST_BATCHES or backward_may_be_compiled():
            return
        # The first parameter's gradient is among the last, which matters where checkpointing nests backward passes.
        parameter = next((parameter for parameter in self._module.parameters() if parameter.requires_grad), None)
        if parameter is not None:
            with own_operators(), torch.enable_grad():
                node = torch.autograd.graph.get_gradient_edge(parameter).node
            self._hook = node.register_prehook(self._gradient_is_ready)
            self._passes.append([self._clock.record(), None])

    def _gradient_is_ready(self, _: object) -> None:
        with contextlib.suppress(private.MissingTorchName):  # The pass then has no end, and is left out.
            after_this_backward(self._pass_is_done)

    def _pass_is_done(self) -> None:
        with contextlib.suppress(RuntimeError):  # This runs inside the user's backward, which reports a broken device.
            self._passes[-1][1] = self._clock.record()

    def remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def batch_ended(self, step: Step) -> None:
        self.remove_hook()
        passes, self._passes = self._passes, []
        if step.steady and 0 < step.passes == sum(None not in events for events in passes):
            self._batches.append(passes)

    def window_closed(self) -> None:
        batches, self._batches = self._batches, []
        self._closed_windows.append([] if self._clock.follow_current_stream() else batches)

    def take_mean_ms(self, window: Window) -> float | None:
        """The mean time for a batch of the oldest closed window. None if none was timed, or the device is not done."""
        batches = self._closed_windows.popleft()
        clock, passes = self._clock, [events for batch in batches for events in batch]
        if not passes or window.times.unread or clock.is_off_limits():
            return None
        if not all(clock.has_passed(end) for _, end in passes):
            return None
        return sum(clock.elapsed_ms(start, end) for start, end in passes) / len(batches)


class AllRanks:
    """The probe's part in the exchange, on any rank."""

    def __init__(self, loop: Loop, add_row: Callable[[int, Metrics], None]) -> None:
        self._add_row = add_row
        self._rank = loop.rank
        self.own_backward = OwnBackward(loop) if _can_time_own_backward(loop) else None
        self._own_keys = {key: key.format(i=loop.device.index or 0) for key in keys.ACROSS_RANKS}
        store = shared_store() if loop.world_size > 1 else None
        if store is None and loop.world_size > 1:
            warn_once("no-store", "all_ranks needs torch.distributed, which this strategy does not use.")
        self._exchange = None if store is None else RankExchange(store, loop.rank, loop.world_size, add_row)

    def send(self, window: Window, metrics: Metrics, times: Metrics) -> None:
        """Call for each training window, in order."""
        own_ms = None if self.own_backward is None else self.own_backward.take_mean_ms(window)
        figures = {key: metrics[own] for key, own in self._own_keys.items() if own in metrics}
        if window.steady_batches:  # Otherwise rank zero's counting and tracing would make it the slowest.
            figures.update(times)
            if own_ms:
                figures[keys.OWN_BACKWARD] = own_ms
        report = pack_report(self._rank, figures)
        if self._exchange is None:
            self._add_row(window.step, combine_reports(report))
        else:
            self._exchange.send(window.step, report)

    def close(self) -> None:
        if self.own_backward is not None:
            self.own_backward.remove_hook()
        if self._exchange is not None:
            self._exchange.stop()
