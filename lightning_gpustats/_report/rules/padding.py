"""`padding`: much of each batch is padding, which costs as much as real tokens do."""

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.windows import WindowSeries
from lightning_gpustats._report.rules.finding import FEWEST_BATCHES, NOT_APPLICABLE, TOO_SHORT, Finding, Loss, Outcome

PADDING_SHARE = 0.25


def padding(run: Run) -> Outcome:
    share = run.windows.per_batch(keys.PADDING)
    if share is None:
        return NOT_APPLICABLE
    if run.windows.batches < FEWEST_BATCHES:
        return TOO_SHORT
    if share < PADDING_SHARE:
        return None
    advice = [
        "Batch samples of like length together, with a length-grouped sampler.",
        "Or pack several samples into each row, with position ids or a mask that keeps them apart.",
    ]
    if (length := _fixed_length(run.typical)) is not None:
        first = (
            f'Every sample is padded to {length:,.0f} tokens: pad to the batch\'s longest, as padding="longest" does.'
        )
        advice.insert(0, first)
    else:  # One row cannot show that the length is fixed, and grouping alone gains nothing if it is.
        advice[0] = "Pad each batch only to its longest sample, and use a sampler that groups samples by length."
    return Finding(
        "warning",
        f"{units.percent(share)} of the tokens are padding",
        "The model works on them as on real tokens, unless it removes them first, and they count in tokens a second "
        "and in MFU.",
        {"padding": share, "padded_length": length},
        advice,
        Loss.of_batches(run, min(share, 1.0) * _model_share(run.typical)),
    )


def _fixed_length(windows: WindowSeries) -> float | None:
    """The tokens in a sample, if that never changes."""
    rates = [(window.metrics.get(keys.TOKEN_RATE), window.metrics.get(keys.SAMPLE_RATE)) for window in windows.all]
    lengths = [tokens / samples for tokens, samples in rates if tokens and samples]
    return lengths[0] if len(lengths) > 1 and max(lengths) < 1.0001 * min(lengths) else None


def _model_share(windows: WindowSeries) -> float:
    """The share of a batch's time that shrinks with its tokens: neither the wait for it nor the optimizer does."""
    forward, backward = windows.per_batch(keys.FORWARD), windows.per_batch(keys.BACKWARD)
    if forward is None or backward is None or not windows.seconds:
        return 1.0
    return min(1.0, (forward + backward) / 1e3 * windows.batches / windows.seconds)
