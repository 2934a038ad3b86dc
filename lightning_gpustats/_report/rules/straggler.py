"""`straggler`: one rank holds the others up."""

import statistics
from collections import Counter

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.windows import WindowSeries, weighted_mean
from lightning_gpustats._report.rules.finding import NOT_APPLICABLE, TOO_SHORT, Finding, Loss, Outcome, Unchecked

STRAGGLER_LAG_SHARE = 0.1
STRAGGLER_LAG_MS = 2.0
STRAGGLER_WINDOW_SHARE = 0.7
STRAGGLER_FEWEST_WINDOWS = 3


def straggler(run: Run) -> Outcome:
    if not any(keys.SLOWEST_LAG in row.metrics for row in run.log.ranks):
        if (run.description.world_size or len(run.cards)) <= 1:
            return NOT_APPLICABLE
        return TOO_SHORT if run.log.ranks else Unchecked("add GPUStatsMonitor(all_ranks=True)")
    rows = [row for row in run.settled_ranks.all if {keys.SLOWEST_LAG, keys.SLOWEST_RANK} <= row.metrics.keys()]
    times = [(ms, window.batches) for window in run.settled.all if (ms := window.batch_ms)]
    if len(rows) < STRAGGLER_FEWEST_WINDOWS or not (batch_ms := weighted_mean(times)):
        return TOO_SHORT
    [(rank, windows)] = Counter(int(row.metrics[keys.SLOWEST_RANK]) for row in rows).most_common(1)
    own = WindowSeries(row for row in rows if int(row.metrics[keys.SLOWEST_RANK]) == rank)
    lag_ms, window_share = statistics.median(own.values(keys.SLOWEST_LAG)), windows / len(rows)
    if window_share < STRAGGLER_WINDOW_SHARE or lag_ms < max(STRAGGLER_LAG_MS, STRAGGLER_LAG_SHARE * batch_ms):
        if any(_across_ranks(keys.RANKS_MAX, keys.OWN_BACKWARD) in row.metrics for row in rows):
            return None
        return Unchecked("no rank lags before backward, but this run cannot tell a slow backward from the wait for one")
    return Finding(
        "warning",
        f"Rank {rank} holds the others up",
        f"It was the slowest in {windows:,} of {len(rows):,} windows, {units.duration(lag_ms)} behind the others in "
        f"a batch of {units.duration(batch_ms)}.",
        {"rank": rank, "lag_ms": lag_ms, "batch_ms": batch_ms, "window_share": window_share},
        _straggler_advice(run, rank, own, lag_ms),
        Loss.of_batches(run, lag_ms * window_share / batch_ms),
    )


def _across_ranks(summary: str, key: str) -> str:
    return summary.format(metric=keys.short_name(key))


def _straggler_advice(run: Run, rank: int, rows: WindowSeries, lag_ms: float) -> list[str]:
    def holds_the_lag(key: str) -> bool:
        longest, shortest = (rows.per_batch(_across_ranks(end, key)) or 0 for end in (keys.RANKS_MAX, keys.RANKS_MIN))
        return longest - shortest >= lag_ms / 2

    check_card = f"check rank {rank}'s card for throttling and other processes"
    if holds_the_lag(keys.OPTIMIZER):  # This comes first, since the others then spend as long between batches.
        advice = [f"The lag is in the optimizer: look for work that only rank {rank} does there, and {check_card}."]
    elif holds_the_lag(keys.INTER_STEP):
        advice = [f"The lag is in waiting for data: check rank {rank}'s disk, CPU share and DataLoader workers."]
    else:
        phase = "backward" if holds_the_lag(keys.OWN_BACKWARD) else "forward"
        advice = [f"The lag is in {phase}: {check_card}, and that its batches are no longer than the others'."]
    if rank == 0:
        advice.append(f"Rank 0 also does the logging: {run.description.wording.log_less}.")
    return advice
