"""`hardware-errors`: a card had an uncorrected memory error, reported an Xid or was lost."""

from lightning_gpustats._format import keys
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._report.read.card_errors import RecordedError
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import (
    GPU_STATS,
    NOT_APPLICABLE,
    Finding,
    Outcome,
    Severity,
    Unchecked,
    needs,
)

_MOST_LISTED = 5
_GRAVEST_FIRST = ("card", "unclear", "program")
_COUNTERS = {"ecc": keys.ECC_ERRORS, "xid": keys.XID_ERRORS}


def hardware_errors(run: Run) -> Outcome:
    errors = [recorded for recorded in run.card_errors or _errors_in_rows(run) if recorded.error.blame != "nobody"]
    if errors:
        return _finding(run, errors)
    if run.is_on_gpu is False:
        return NOT_APPLICABLE
    # A card without ECC still reports Xids, and one with ECC reports its memory errors as Xids too.
    if not run.cards or any(keys.XID_ERRORS.format(i=card) not in run.keys for card in run.cards):
        return needs(GPU_STATS, run, keys.XID_ERRORS)
    if (run.description.world_size or 1) > len(run.cards) and not run.log.ranks:
        return Unchecked("rank zero's node had none; GPUStatsMonitor(all_ranks=True) watches the other nodes")
    return None


def _errors_in_rows(run: Run) -> list[RecordedError]:
    """A bare CSV file has only the counts, and only at its logging steps."""
    errors = []
    for card in run.cards:
        for kind, template in _COUNTERS.items():
            key = template.format(i=card)
            if window := next((window for window in run.log.windows if window.metrics.get(key)), None):
                errors.append(RecordedError(CardError(card, kind), window.step))
    return sorted(errors, key=lambda recorded: recorded.step)


def _finding(run: Run, errors: list[RecordedError]) -> Finding:
    first = min(errors, key=lambda recorded: _GRAVEST_FIRST.index(recorded.error.blame))
    error = first.error
    told = [f"At step {e.step:,}, {_card_name(e)} {e.error.what_happened}." for e in errors[:_MOST_LISTED]]
    if len(errors) > _MOST_LISTED:
        told.append(f"There were {len(errors) - _MOST_LISTED:,} more.")
    severity: Severity = "info" if run.ending.status == "finished" else "warning"
    which = f"GPU-{first.uuid}" if first.uuid else _card_name(first)
    if error.blame == "program":
        told.append("A program, this one or another on the card, usually causes that, and the card is likely sound.")
        advice = ["If it ended the run, find the kernel: run again with CUDA_LAUNCH_BLOCKING=1, or compute-sanitizer."]
    elif error.blame == "unclear":
        severity = "warning"
        told.append("That alone does not show whether the card is at fault.")
        advice = [f"Run again. If it comes back, report {which} to whoever runs the machine, with dmesg | grep Xid."]
    else:
        severity = "critical"
        advice = [f"Train on other cards, and report {which} to whoever runs the machine, with dmesg | grep Xid."]
        if error.kind != "lost":
            advice.append(f"Results since step {first.step:,} may be wrong: resume from a checkpoint before it.")
    counted = run.windows.highest(keys.ECC_ERRORS.format(i=error.card)) if first.rank == 0 else None
    return Finding(
        severity,
        f"At step {first.step:,}, {_card_name(first)} {error.what_happened}",
        " ".join(told),
        {
            "card": error.card,
            "rank": first.rank,
            "step": first.step,
            "kind": error.kind,
            "xid": error.xid,
            "uuid": first.uuid or None,
            "ecc_errors": counted or None,
        },
        advice,
    )


def _card_name(recorded: RecordedError) -> str:
    return f"gpu{recorded.error.card}" + (f" of rank {recorded.rank}" if recorded.rank else "")
