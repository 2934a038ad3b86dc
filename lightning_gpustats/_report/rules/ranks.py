"""Rules on ranks that wait for each other: for one rank throughout, or for a different one at each step."""

import statistics
from collections import Counter
from typing import NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import LoggedWindow, Run, WindowSeries, weighted_mean
from lightning_gpustats._report.rules.finding import (
    NOT_APPLICABLE,
    TOO_SHORT,
    Finding,
    Loss,
    NotApplicable,
    Outcome,
    Unchecked,
    Where,
    all_ranks,
    speedup_without,
)

LAG_SHARE = 0.1
LAG_MS = 2.0
FEWEST_WINDOWS = 3
STRAGGLER_WINDOW_SHARE = 0.7
# If one window holds this share of all the imbalance, it was a single hiccup.
HICCUP_SHARE = 0.8
# A cause is named if it explains this share of the imbalance.
CAUSE_SHARE = 0.5


class _Compared(NamedTuple):
    """The `ranks/` rows after warm-up that have a figure, and the time of a batch."""

    rows: WindowSeries
    batch_ms: float

    def is_negligible(self, lag_ms: float) -> bool:
        return lag_ms < max(LAG_MS, LAG_SHARE * self.batch_ms)

    @property
    def no_finding(self) -> Unchecked | None:
        if self.rows.values(keys.across_ranks(keys.OWN_BACKWARD)[-1]):
            return None
        return Unchecked("no rank lags before backward, but this run cannot tell a slow backward from the wait for one")


def _compared(run: Run, *wanted_keys: str) -> _Compared | Unchecked | NotApplicable:
    if not any(keys.SLOWEST_LAG in row.metrics for row in run.log.ranks):
        if (run.description.world_size or len(run.cards)) <= 1:
            return NOT_APPLICABLE
        return TOO_SHORT if run.log.ranks else Unchecked(f"add {all_ranks(run)}")
    rows = WindowSeries(row for row in run.settled_ranks.all if row.metrics.keys() >= set(wanted_keys))
    batch_ms = weighted_mean([(ms, window.batches) for window in run.settled.all if (ms := window.batch_ms)])
    if len(rows) >= FEWEST_WINDOWS and batch_ms:
        return _Compared(rows, batch_ms)
    if not rows and len(run.settled_ranks) >= FEWEST_WINDOWS:
        return Unchecked("the run has no step that every rank timed")
    return TOO_SHORT


def own_wait_ms(row: LoggedWindow) -> float:
    """How long rank zero waited for the other ranks in each batch of a `ranks/` row."""
    lag_ms, imbalance_ms = row.metrics.get(keys.SLOWEST_LAG, 0.0), row.metrics.get(keys.IMBALANCE, 0.0)
    return max(lag_ms, imbalance_ms) if row.metrics.get(keys.SLOWEST_RANK) else max(0.0, imbalance_ms - lag_ms)


def straggler(run: Run) -> Outcome:
    if not isinstance(compared := _compared(run, keys.SLOWEST_LAG, keys.SLOWEST_RANK), _Compared):
        return compared
    rows, batch_ms = compared
    [(rank, windows)] = Counter(map(int, rows.values(keys.SLOWEST_RANK))).most_common(1)
    own = WindowSeries(row for row in rows.all if int(row.metrics[keys.SLOWEST_RANK]) == rank)
    lag_ms, window_share = statistics.median(own.values(keys.SLOWEST_LAG)), windows / len(rows)
    if window_share < STRAGGLER_WINDOW_SHARE or compared.is_negligible(lag_ms):
        return compared.no_finding
    # A repaired rank is as fast as the others. One that hands work to them slows them down, which gains less.
    shared = speedup_without(min(rows.per_batch(keys.IMBALANCE) or 0.0, lag_ms * window_share) / batch_ms)
    return Finding(
        "warning",
        f"Rank {rank} holds the others up",
        f"It was the slowest in {windows:,} of {len(rows):,} logging intervals, {units.duration(lag_ms)} behind the "
        f"others in a batch of {units.duration(batch_ms)}."
        + (
            f" Sharing its extra time evenly among the ranks would be {units.speedup(shared)} faster." if shared else ""
        ),
        {"rank": rank, "lag_ms": lag_ms, "batch_ms": batch_ms, "window_share": window_share, "even_speedup": shared},
        _straggler_advice(run, rank, own, lag_ms),
        Loss.of_batches(run, lag_ms * window_share / batch_ms),
        Where(rank=rank),
    )


def _straggler_advice(run: Run, rank: int, rows: WindowSeries, lag_ms: float) -> list[str]:
    def holds_the_lag(key: str) -> bool:
        shortest, _, longest = (rows.per_batch(summary) or 0 for summary in keys.across_ranks(key))
        return longest - shortest >= lag_ms / 2

    check_card = f"check rank {rank}'s card for throttling and other processes"
    if holds_the_lag(keys.OPTIMIZER):  # Checked first, as this lag also shows in other ranks' time between steps.
        advice = [f"The lag is in the optimizer: look for work that only rank {rank} does there, and {check_card}."]
    elif holds_the_lag(keys.INTER_STEP):
        advice = [f"The lag is in waiting for data: check rank {rank}'s disk, CPU share and DataLoader workers."]
    else:
        phase = "backward" if holds_the_lag(keys.OWN_BACKWARD) else "forward"
        advice = [f"The lag is in {phase}: {check_card}, and that its batches are no longer than the others'."]
    if rank == 0:
        advice.append(f"Rank 0 also does the logging: {run.description.wording.log_less}.")
    return advice


class _Cause(NamedTuple):
    #: How the title ends.
    title: str
    #: What holds the slowest rank up, as the end of a sentence.
    evidence: str
    advice: list[str]


_CAUSES = {
    "sizes": _Cause(
        "batches of uneven lengths",
        "a batch that is larger than the other ranks'",
        [
            "Group samples by length, and give all the ranks batches from the same group at each step.",
            "Or fill each rank's batch to the same number of tokens.",
        ],
    ),
    "collections": _Cause(
        "garbage collections",
        "Python's garbage collector",
        [
            "Collect on all ranks at once: call gc.disable(), and then gc.collect() every few hundred steps.",
            "Call gc.freeze() once the model and the data are built, which shortens each collection.",
        ],
    ),
    "loading": _Cause(
        "uneven loading",
        "the wait for its batch",
        [
            "Raise {}, so that one slow batch does not empty its queue.",
            "Look for samples or files that take far longer to load than the rest.",
        ],
    ),
}
_UNKNOWN_ADVICE = [
    "If sequences are packed, balance the sum of their squared lengths across ranks, since attention costs that.",
    "Otherwise look for work that depends on the data, such as routing to experts, and for several slow cards.",
]


def uneven_ranks(run: Run) -> Outcome:
    if not isinstance(compared := _compared(run, keys.IMBALANCE), _Compared):
        return compared
    rows, batch_ms = compared
    by_window = rows.values(keys.IMBALANCE)
    imbalance_ms = lost_ms = statistics.fmean(by_window)
    remark = "No one rank is the slowest throughout."
    if isinstance(slow := straggler(run), Finding):  # That finding has already claimed one rank's steady lag.
        lost_ms -= batch_ms * (slow.loss.seconds or 0.0) / run.batch_seconds
        remark = f"That leaves out the steady lag of rank {slow.where.rank}."
    if compared.is_negligible(lost_ms) or max(by_window) > HICCUP_SHARE * sum(by_window):
        return compared.no_finding
    shares = {name: min(1.0, (rows.per_batch(key) or 0.0) / imbalance_ms) for name, key in keys.IMBALANCE_BY.items()}
    name = max(shares, key=shares.__getitem__)
    cause = _CAUSES[name] if shares[name] >= CAUSE_SHARE else None
    prefetch = run.description.wording.the_loaders("prefetch_factor")
    return Finding(
        "warning",
        "A different rank is slowest at each step" + (f", from {cause.title}" if cause else ""),
        f"A step's slowest rank is {units.duration(lost_ms)} behind the ranks' mean, in a batch of "
        f"{units.duration(batch_ms)}. {remark} "
        + (
            f"{units.percent(shares[name])} of the lag comes with {cause.evidence}."
            if cause
            else "Neither the batches' shapes, garbage collection nor loading explains most of the lag."
        ),
        {
            "imbalance_ms": lost_ms,
            "batch_ms": batch_ms,
            "cause": name if cause else None,
            **{f"{name}_share": share for name, share in shares.items()},
        },
        [advice.format(prefetch) for advice in cause.advice] if cause else _UNKNOWN_ADVICE,
        Loss.of_batches(run, lost_ms / batch_ms),
    )
