"""MFUMonitor."""

from collections.abc import Callable
from typing import Any, Literal

from lightning_gpustats._core import arguments
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.probe import LoggingInterval, Probe
from lightning_gpustats._core.session import Session
from lightning_gpustats._flops.peak import Peak
from lightning_gpustats._flops.probe import EvaluationProbe, FitProbe
from lightning_gpustats._flops.tally import Tally


class MFUMonitor(Monitor):
    """Logs throughput, FLOPs and model FLOPs utilisation (MFU), under `throughput/` and `flops/`.

    MFU is the model's FLOPs a second as a fraction of the device's peak. The callback counts the matrix products,
    convolutions and attention in a few real training steps, and infers the other steps. Counted steps are slower, and
    are left out of the rates. It never waits for the device during training.

    The functions below get every training batch, after it has moved to the device. One that returns a CUDA tensor
    makes the host wait. If one raises, its metrics are left out, with one warning.

    Args:
        peak_tflops: The device's peak in TFLOP/s, or "measure" to time matrix products before training. The default,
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

    def _make_probe(self, session: Session) -> Probe | None:
        loop = session.loop
        if loop.rank != 0:
            return None
        if loop.function != "fit":
            return EvaluationProbe()
        tally = Tally(
            loop,
            session.schedule,
            flops_per_batch=self.flops_per_batch,
            batch_size_fn=self.batch_size_fn,
            tokens_fn=self.tokens_fn,
            halves_causal=self.causal_attention == "half",
        )
        interval = LoggingInterval("MFUMonitor", self.every_n_steps, loop)
        return FitProbe(session, tally, Peak(loop, self.peak_tflops), interval)
