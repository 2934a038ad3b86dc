"""The queue of rows. A closed window waits here until the device has finished its work, so the host need not wait."""

import time
from collections import deque
from typing import NamedTuple

from lightning_gpustats._core.loggers import log_metrics, log_window
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Metrics, Probe, ProbeSet, Window
from lightning_gpustats._core.timeline import PLAIN, Stopwatch
from lightning_gpustats._core.writer import Writer

_POLL_S = 0.002


class _LateRow(NamedTuple):
    step: int
    metrics: Metrics


class Backlog:
    def __init__(self, loop: Loop, probes: ProbeSet, stopwatch: Stopwatch, writer: Writer) -> None:
        self._loop, self._probes, self._stopwatch, self._writer = loop, probes, stopwatch, writer
        self.rows: deque[Window | _LateRow] = deque()

    def add_window(self, window: Window) -> None:
        window.time = time.time()
        self._probes.collect(Probe.window_closed, window)
        self.rows.append(window)

    def add_late(self, step: int, metrics: Metrics) -> None:
        """More metrics for a training step whose window has been closed. Any thread may call this."""
        self.rows.append(_LateRow(step, metrics))

    def write_ready(self) -> None:
        self._stopwatch.read()
        while self.rows and _is_ready(self.rows[0]):
            self._write(self.rows.popleft())

    def write_until_last_window(self) -> None:
        """Keep pace with the device, so that each window gets the NVML samples of its own time."""
        while sum(isinstance(row, Window) for row in self.rows.copy()) > 1:
            time.sleep(_POLL_S)
            self.write_ready()

    def write_all(self) -> None:
        """Write each row with whatever is known of it, whether or not the device has finished its work."""
        while self.rows:
            self._write(self.rows.popleft())

    def _write(self, row: Window | _LateRow) -> None:
        if isinstance(row, Window):
            self._probes.collect(Probe.window_timed, row)
            self._writer.write_window(row)
            with self._stopwatch.during(PLAIN["logging"]):
                log_window(self._loop, row)
        else:
            self._writer.write_late(row.step, row.metrics)
            with self._stopwatch.during(PLAIN["logging"]):
                log_metrics(self._loop, row.metrics, row.step)


def _is_ready(row: Window | _LateRow) -> bool:
    return isinstance(row, _LateRow) or (not row.times.unread and all(has_arrived() for has_arrived in row.awaited))
