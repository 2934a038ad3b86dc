"""What MFUMonitor does in a run: joins each window's batches to its times."""

from lightning_gpustats._core.probe import LoggingInterval, Metrics, Probe, Step, Window
from lightning_gpustats._core.session import Session
from lightning_gpustats._flops.accuracy import Accuracy
from lightning_gpustats._flops.peak import Peak
from lightning_gpustats._flops.rates import BatchTotals, RatePeriod
from lightning_gpustats._flops.tally import Tally
from lightning_gpustats._flops.work import Work
from lightning_gpustats._format import keys
from lightning_gpustats._format.schema import Flops
from lightning_gpustats._log import warn_once


class EvaluationProbe(Probe):
    """Outside training there is only a rate of batches."""

    def window_timed(self, window: Window) -> Metrics | None:
        seconds = _seconds_per_batch(window)
        return {keys.EVAL_BATCH_RATE: 1 / seconds} if seconds else None


def _seconds_per_batch(window: Window) -> float | None:
    """A steady batch with its wait for data."""
    step_ms, wait_ms = window.times.steady.step.value, window.times.wait_ms
    return None if step_ms is None or wait_ms is None else (step_ms + wait_ms) / 1e3


class FitProbe(EvaluationProbe):
    def __init__(self, session: Session, tally: Tally, peak: Peak, interval: LoggingInterval) -> None:
        self._writer = session.writer
        self._backlog = session.backlog
        self._tally = tally
        self._peak = peak
        self._interval = interval
        self._data_parallel_size = session.loop.data_parallel_size
        self._unlogged: RatePeriod | None = None
        self._last_step = 0
        self._latest_work = Work()
        self._accuracy = Accuracy()
        self._described: object = None

    def batch_started(self, step: Step) -> None:
        if step.stage == "train":
            self._tally.batch_started(step)

    def optimizer_started(self, step: Step) -> None:
        self._tally.counting.note_update(is_running=True)

    def optimizer_ended(self, step: Step) -> None:
        self._tally.counting.note_update(is_running=False)

    def batch_ended(self, step: Step) -> None:
        if step.stage == "train":
            self._tally.batch_ended(step)

    def batch_abandoned(self, step: Step) -> None:
        self._tally.counting.stop()

    def window_closed(self, window: Window) -> None:
        if window.stage == "train":
            period = window.carried[self] = self._tally.close_window()
            window.awaited.append(period.padding.is_complete)
            if period.every.samples is not None:
                window.totals["samples"] = period.every.samples
            if period.every.tokens is not None:
                window.totals["tokens"] = period.every.tokens

    def window_timed(self, window: Window) -> Metrics | None:
        if window.stage != "train":
            if metrics := super().window_timed(window):
                eval_seconds = window.batches / metrics[keys.EVAL_BATCH_RATE]
                self._keep(RatePeriod(eval_batches=window.batches, eval_seconds=eval_seconds))
            return metrics
        period: RatePeriod = window.carried[self]
        if not window.times.unread:  # Otherwise the run has failed, and the device may no longer answer.
            period.padding.is_complete()
        if seconds := _seconds_per_batch(window):
            period.seconds = seconds * period.timed.batches
        else:
            period.timed = BatchTotals()
        self._keep(period)
        self._last_step = window.step
        return self._take_metrics() if self._interval.is_due(window.step) else None

    def _keep(self, period: RatePeriod) -> None:
        if self._unlogged is None:
            self._unlogged = period
        else:
            self._unlogged.merge(period)

    def _take_metrics(self) -> Metrics:
        period, self._unlogged = self._unlogged, None
        if period is None or not period.every.batches:
            return {}
        metrics = period.throughput(self._data_parallel_size)
        if (padding := period.padding.share) is not None:
            metrics[keys.PADDING] = padding
        work = period.every.work
        if work is not None and work.model and self._accuracy.admits(work, self._tally.counting.planner.surprise):
            self._latest_work = work
            peak = self._peak.tflops(work.by_dtype)
            metrics.update(period.flops(work, peak, knows_recomputation=not self._tally.flops_are_given))
            if metrics.get(keys.MFU, 0.0) > 1:
                warn_once(
                    "mfu:above-one",
                    f"MFU is {metrics[keys.MFU]:.2f}, which is above 1: the peak of {peak:.4g} TFLOP/s is too "
                    "low for this device, or the FLOPs include work that it skips, such as half of causal attention.",
                )
        self._describe()
        return metrics

    def _describe(self) -> None:
        """Writing run.json takes a while, so it follows a new count and not every window."""
        counting, work = self._tally.counting, self._latest_work
        state = (counting.counted_steps, counting.absent_because, bool(work.by_dtype), self._accuracy.describe())
        if state != self._described:
            self._described = state
            self._writer.run.flops = Flops(
                **self._peak.describe(work.by_dtype),
                share_by_dtype={dtype: flops / work.model for dtype, flops in work.by_dtype.items()},
                uncounted_operators=sorted(counting.uncounted),
                counted_steps=counting.counted_steps,
                absent_because=counting.absent_because,
                **self._accuracy.describe(),
                source="given" if self._tally.flops_are_given else "counted",
            )

    def close(self) -> None:
        self._tally.counting.close()
        if metrics := self._take_metrics():  # What `every_n_steps` had held back.
            self._backlog.add_late(self._last_step, metrics)
