"""A run's duration and where it went, in a line."""

from lightning_gpustats._format import units
from lightning_gpustats._report.read.description import StoredBudget

_SMALLEST_SHARE = 0.01


def where_time_went(budget: StoredBudget) -> str:
    shares = budget.shares.items()
    parts = [f"{bucket} {units.percent(share)}" for bucket, share in shares if share >= _SMALLEST_SHARE]
    return f"{units.seconds(budget.total_s)}: {', '.join(parts)}"
