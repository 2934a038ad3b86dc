"""Sums of batches, and the rates that follow from them."""

from dataclasses import dataclass, field

from lightning_gpustats._flops.padding_count import PaddingCount
from lightning_gpustats._flops.work import Work
from lightning_gpustats._format import keys


@dataclass(slots=True)
class BatchTotals:
    """What a set of training batches held. A figure is None if it was unknown for any of them."""

    batches: int = 0
    samples: float | None = 0.0
    tokens: float | None = 0.0
    work: Work | None = field(default_factory=Work)

    def add(self, samples: float | None, tokens: float | None, work: Work | None, times: int) -> None:
        """Add `times` batches, each of which held this much."""
        self.batches += times
        self.samples = None if samples is None or self.samples is None else self.samples + samples * times
        self.tokens = None if tokens is None or self.tokens is None else self.tokens + tokens * times
        if work is None or self.work is None:
            self.work = None
        else:
            self.work.add(work, times)

    def merge(self, other: "BatchTotals") -> None:
        self.add(other.samples, other.tokens, other.work, 1)
        self.batches += other.batches - 1


@dataclass(slots=True)
class RatePeriod:
    """Everything since training metrics were last logged. Rates come from the timed batches alone."""

    every: BatchTotals = field(default_factory=BatchTotals)
    timed: BatchTotals = field(default_factory=BatchTotals)
    seconds: float = 0.0
    eval_batches: int = 0
    eval_seconds: float = 0.0
    padding: PaddingCount = field(default_factory=PaddingCount)

    def merge(self, other: "RatePeriod") -> None:
        self.every.merge(other.every)
        self.timed.merge(other.timed)
        self.seconds += other.seconds
        self.eval_batches += other.eval_batches
        self.eval_seconds += other.eval_seconds
        self.padding.merge(other.padding)

    def throughput(self, data_parallel_size: int) -> dict[str, float]:
        timed, seconds = self.timed, self.seconds
        if not seconds:
            return {}
        rate = timed.batches / seconds
        # The batches that were not timed are taken at the pace of the others.
        both = (self.every.batches + self.eval_batches) / (self.every.batches / rate + self.eval_seconds)
        metrics = {keys.TRAIN_BATCH_RATE: rate, keys.BATCH_RATE: both}
        if timed.samples is not None:
            metrics[keys.SAMPLE_RATE] = timed.samples * data_parallel_size / seconds
        if timed.tokens is not None:
            metrics[keys.TOKEN_RATE] = timed.tokens * data_parallel_size / seconds
        return metrics

    def flops(self, work: Work, peak_tflops: float | None, *, knows_recomputation: bool) -> dict[str, float]:
        """`work` is that of every batch."""
        metrics = {keys.FLOPS_PER_BATCH: work.model / self.every.batches}
        if peak_tflops is not None:
            metrics[keys.PEAK_TFLOPS] = peak_tflops
        timed = self.timed.work
        if self.seconds and timed is not None and (flops := timed.model):
            tflops = metrics[keys.TFLOPS] = flops / self.seconds / 1e12
            if peak_tflops is not None:
                metrics[keys.MFU] = tflops / peak_tflops
                if knows_recomputation:
                    metrics[keys.HFU] = tflops / peak_tflops * (1 + timed.recomputed / flops)
        return metrics
