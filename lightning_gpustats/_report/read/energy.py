"""Energy from the cards' running totals, which start again with each `fit`, `validate`, `test` or `predict`."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpustats._format import keys
from lightning_gpustats._report.read.run import Run


class _Call(NamedTuple):
    joules: float
    trains: bool


def energy_figures(run: Run) -> dict[str, float | None]:
    by_card = [calls for card in run.cards if (calls := list(_calls(run, keys.ENERGY.format(i=card))))]
    if not by_card:
        return {}
    calls = [call for card in by_card for call in card]
    figures: dict[str, float | None] = {"energy_j": sum(call.joules for call in calls), "energy_cards": len(by_card)}
    description, totals = run.description, run.log.totals
    if description.world_size and description.data_parallel_size:
        # Rank zero counts its own samples, and reads the cards of its node alone.
        replicas = description.data_parallel_size * len(by_card) / description.world_size
        training = sum(call.joules for call in calls if call.trains)
        for name, total in (("sample", totals.samples), ("token", totals.tokens)):
            figures[f"energy_per_{name}_j"] = training / (total * replicas) if total > 0 else None
    return figures


def function_of(stage: str) -> str:
    """The Trainer's function that a stage is part of. A `validate` of its own shows as the total going back."""
    return "fit" if stage in ("train", "val") else stage


def _calls(run: Run, key: str) -> Iterator[_Call]:
    call, function = None, ""
    for window in run.log.windows:
        if (joules := window.metrics.get(key)) is None:
            continue
        # Any other loop runs all its stages on one total.
        earlier, function = function, function_of(window.stage) if run.description.loop == "trainer" else ""
        if call is not None and (function != earlier or joules < call.joules):
            yield call
            call = None
        call = _Call(joules, window.stage == "train" or (call is not None and call.trains))
    if call is not None:
        yield call
