"""MFUMonitor, and its probes, which join each window's batches to its times."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from lightning_gpustats._core import arguments
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.key_selection import checked_patterns, templates_of
from lightning_gpustats._core.probe import LoggingInterval, Metrics, Probe, Step, Window
from lightning_gpustats._core.session import Session
from lightning_gpustats._flops.batches import BatchTotals, RatePeriod, TrainingBatches
from lightning_gpustats._flops.counter import Work
from lightning_gpustats._flops.peak import Peak
from lightning_gpustats._format import keys
from lightning_gpustats._format.schema import Flops
from lightning_gpustats._log import warn_once

#: A window's FLOPs are left out if their relative error may be larger than this.
_WORTH_LOGGING = 0.25
_FEW_KEYS = (
    *(keys.SAMPLE_RATE, keys.TOKEN_RATE, keys.TRAIN_BATCH_RATE, keys.EVAL_BATCH_RATE),
    *(keys.FLOPS_PER_BATCH, keys.TFLOPS, keys.MFU),
)


class EvaluationProbe(Probe):
    """Outside training, only batches a second are logged."""

    def window_timed(self, window: Window) -> Metrics | None:
        seconds = _seconds_per_batch(window)
        return {keys.EVAL_BATCH_RATE: 1 / seconds} if seconds else None


def _seconds_per_batch(window: Window) -> float | None:
    """The time of a steady batch, with its wait for data."""
    step_ms, wait_ms = window.times.steady.step.value, window.times.wait_ms
    return None if step_ms is None or wait_ms is None else (step_ms + wait_ms) / 1e3


class FitProbe(EvaluationProbe):
    def __init__(self, session: Session, batches: TrainingBatches, peak: Peak, interval: LoggingInterval) -> None:
        self._writer = session.writer
        self._backlog = session.backlog
        self._batches, self._counting = batches, batches.counting
        self._counting.counter.is_paused = lambda: session.stopwatch.activity.bucket == "generation"
        self._peak = peak
        self._remedy = f"Pass {session.loop.spelling.argument('MFUMonitor', 'flops_per_batch')} for exact figures."
        self._interval = interval
        self._data_parallel_size = session.loop.data_parallel_size
        self._unlogged: RatePeriod | None = None
        self._last_step = 0
        self._latest_work = Work()
        self._largest_error = 0.0
        self._windows_left_out = 0
        self._described: object = None

    def batch_started(self, step: Step) -> None:
        if step.stage == "train":
            self._batches.batch_started(step)

    def optimizer_started(self, step: Step) -> None:
        self._counting.counter.mark_update(is_running=True)

    def optimizer_ended(self, step: Step) -> None:
        self._counting.counter.mark_update(is_running=False)

    def batch_ended(self, step: Step) -> None:
        if step.stage == "train":
            self._batches.batch_ended(step)

    def batch_abandoned(self, step: Step) -> None:
        self._counting.stop()

    def window_closed(self, window: Window) -> None:
        if window.stage == "train":
            period = window.carried[self] = self._batches.close_window()
            window.awaited.append(period.padding.is_complete)
            if period.all.samples is not None:
                window.samples = period.all.samples
            if period.all.tokens is not None:
                window.tokens = period.all.tokens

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
        if period is None or not period.all.batches:
            return {}
        metrics = period.throughput(self._data_parallel_size)
        if (padding := period.padding.share) is not None:
            metrics[keys.PADDING] = padding
        work = period.all.work
        if work is not None and work.model and self._is_accurate_enough(work):
            self._latest_work = work
            if (peak := self._peak.tflops(work.by_dtype)) is None:
                self._peak.explain_absence(work.by_dtype)
            metrics.update(period.flops(work, peak, knows_recomputation=not self._batches.flops_are_given))
            if metrics.get(keys.MFU, 0.0) > 1:
                warn_once(
                    "mfu:above-one",
                    f"MFU is {metrics[keys.MFU]:.2f}, which is above 1. Either the peak of {peak:.4g} TFLOP/s is too "
                    "low, or the FLOPs include work that the device skips, such as half of causal attention.",
                )
        self._describe()
        return metrics

    def _is_accurate_enough(self, work: Work) -> bool:
        """Whether a window's FLOPs may be logged. It warns if not, and also if they may be off by more than 2%."""
        error = work.doubt / work.model
        is_enough = error <= _WORTH_LOGGING
        if not is_enough:
            self._windows_left_out += 1
            warn_once(
                "flops:left-out",
                "FLOPs and MFU are left out of some rows. Only a few steps are counted, and the estimates for the rest "
                f"may be off by more than {_WORTH_LOGGING:.0%}. {self._remedy}",
            )
        self._largest_error = max(self._largest_error, self._counting.planner.surprise, error if is_enough else 0.0)
        if self._largest_error > keys.FLOPS_TOLERANCE:
            warn_once(
                "flops:inexact",
                f"FLOPs and MFU may be off by about {self._largest_error:.0%} in some rows. Only a few steps are "
                f"counted, and this model's work varies in a way that they do not predict exactly. {self._remedy}",
            )
        return is_enough

    def _describe(self) -> None:
        """Updates the FLOPs section of run.json. Writing is slow, so it is skipped unless `state` below has changed."""
        counting, work, error = self._counting, self._latest_work, round(self._largest_error, 3)
        state = (counting.counted_steps, counting.absent_because, bool(work.by_dtype), error, self._windows_left_out)
        if state == self._described:
            return
        self._described, peak = state, self._peak.tflops(work.by_dtype)
        self._writer.run.flops = Flops(
            peak_tflops=peak,
            peak_source=self._peak.source if peak else None,
            peak_reference=self._peak.reference if peak else None,
            rated_tflops=self._peak.rated,
            share_by_dtype={dtype: flops / work.model for dtype, flops in work.by_dtype.items()},
            uncounted_operators=sorted(counting.uncounted),
            counted_steps=counting.counted_steps,
            absent_because=counting.absent_because,
            inference_error=error,
            windows_left_out=self._windows_left_out,
            source="given" if self._batches.flops_are_given else "counted",
        )

    def close(self) -> None:
        self._counting.close()
        if metrics := self._take_metrics():  # Log the windows that `every_n_steps` had held back.
            self._backlog.add_late(self, self._last_step, metrics)


class MFUMonitor(Monitor):
    """Logs throughput, FLOPs and model FLOPs utilisation (MFU), under `throughput/` and `flops/`.

    MFU is the model's FLOPs a second as a fraction of the device's peak. The callback counts the matmuls,
    convolutions and attention in a few real training steps, and infers the other steps. Counted steps are slower, and
    are left out of the rates. It never waits for the device during training.

    The functions below get every training batch, after it has moved to the device. One that returns a CUDA tensor
    makes the host wait. If one raises, its metrics are left out, with one warning.

    Args:
        peak_tflops: The device's peak in TFLOP/s, or "measure" to time matmuls before training. The default,
            None, is the card's rated dense peak for the dtypes in use. A CPU or an unknown card then gets no MFU.
        flops_per_batch: Model FLOPs of forward and backward on one device, or a function of the batch that returns
            them. It turns counting off, so there is no HFU. The default, None, uses the LightningModule's attribute of
            the same name if it has one, and otherwise counts.
        batch_size_fn: A function that returns the samples in a batch. The default, None, takes the first dimension of
            its tensors.
        tokens_fn: A function that returns the tokens in a batch. The default, None, counts its token ids, padding
            included.
        causal_attention: "full" counts the whole attention matrix, as published figures do. "half" halves attention
            that was called with `is_causal=True`. Default: "full".
        every_n_steps: Log training metrics at the first logging step on or after each multiple of this many optimizer
            steps, and at the end. The default, None, logs whenever the Trainer does.
        keys: What the loggers get: "all", or glob patterns such as ["flops/*"]. The default, None, is samples, tokens
            and batches a second, FLOPs a batch, TFLOP/s and MFU. The run files get every key.
    """

    __module__ = "lightning_gpustats"  # Pickles name the public path, which outlasts a change of layout.

    def __init__(
        self,
        *,
        peak_tflops: float | Literal["measure"] | None = None,
        flops_per_batch: float | Callable[[Any], float] | None = None,
        batch_size_fn: Callable[[Any], int] | None = None,
        tokens_fn: Callable[[Any], int] | None = None,
        causal_attention: Literal["full", "half"] = "full",
        every_n_steps: int | None = None,
        keys: str | Sequence[str] | None = None,
    ) -> None:
        if isinstance(peak_tflops, str):
            if peak_tflops != "measure":
                raise ValueError(f"peak_tflops must be a number, 'measure' or None, not {peak_tflops!r}")
        elif peak_tflops is not None:
            peak_tflops = arguments.positive_number("peak_tflops", peak_tflops)
        if flops_per_batch is not None and not callable(flops_per_batch):
            flops_per_batch = arguments.positive_number("flops_per_batch", flops_per_batch)
        if not isinstance(causal_attention, str) or causal_attention not in ("full", "half"):
            raise ValueError(f"causal_attention must be 'full' or 'half', not {causal_attention!r}")
        if every_n_steps is not None:
            every_n_steps = arguments.whole_number("every_n_steps", every_n_steps, minimum=1)
        self.peak_tflops = peak_tflops
        self.flops_per_batch = flops_per_batch
        self.batch_size_fn = arguments.optional_function("batch_size_fn", batch_size_fn)
        self.tokens_fn = arguments.optional_function("tokens_fn", tokens_fn)
        self.causal_attention = causal_attention
        self.every_n_steps = every_n_steps
        self._select_keys(checked_patterns(keys, _FEW_KEYS, templates_of("MFUMonitor")))

    def _make_probe(self, session: Session) -> Probe | None:
        loop = session.loop
        if loop.rank != 0:
            return None
        if loop.function != "fit":
            return EvaluationProbe()
        batches = TrainingBatches(
            loop,
            session.schedule,
            flops_per_batch=self.flops_per_batch,
            batch_size_fn=self.batch_size_fn,
            tokens_fn=self.tokens_fn,
            halves_causal=self.causal_attention == "half",
        )
        interval = LoggingInterval("MFUMonitor", self.every_n_steps, loop)
        return FitProbe(session, batches, Peak(loop, self.peak_tflops), interval)
