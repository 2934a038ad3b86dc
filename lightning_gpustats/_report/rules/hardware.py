"""Rules on the card itself: errors that it reported, and a clock that heat or a power cap holds down."""

from typing import NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.schema import CardErrorKind
from lightning_gpustats._report.read.description import RecordedError
from lightning_gpustats._report.read.run import LoggedWindow, Run, WindowSeries
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    GPU_STATS,
    NOT_APPLICABLE,
    TOO_SHORT,
    Evidence,
    Finding,
    Loss,
    Outcome,
    Severity,
    Unchecked,
    Where,
    all_ranks,
    needs,
)

THROTTLE_FLAGGED_PCT = 25.0
THROTTLE_TIME_SHARE = 0.1
THERMAL_CLOCK_SHARE = 0.85
# A card that is working well sits at its power cap, often a quarter below its highest clock.
POWER_CLOCK_SHARE = 0.7
# An idle card lowers its clock, and some cards then report that as the power cap.
POWER_BUSY_PCT = 25.0
# If a busy card draws less than this share of its cap, something other than the cap holds it back.
POWER_DRAW_SHARE = 0.8

_MOST_LISTED = 5
_GRAVEST_FIRST = ("card", "unclear", "program")
_COUNTERS: dict[CardErrorKind, str] = {"ecc": keys.ECC_ERRORS, "xid": keys.XID_ERRORS}


def hardware_errors(run: Run) -> Outcome:
    errors = [recorded for recorded in run.card_errors or _errors_in_rows(run) if recorded.error.blame != "nobody"]
    if errors:
        return _error_finding(run, errors)
    if run.is_on_gpu is False:
        return NOT_APPLICABLE
    # A card without ECC still reports Xids, and one with ECC reports its memory errors as Xids too.
    if not run.cards or any(keys.XID_ERRORS.format(i=card) not in run.keys for card in run.cards):
        return needs(GPU_STATS, run, keys.XID_ERRORS)
    if (run.description.world_size or 1) > len(run.cards) and not run.log.ranks:
        return Unchecked(f"rank zero's node had none; {all_ranks(run)} watches the other nodes")
    return None


def _errors_in_rows(run: Run) -> list[RecordedError]:
    """Each card's first error of each kind, from the logged error counts, which are all that a bare CSV file has."""
    errors = []
    for card in run.cards:
        for kind, template in _COUNTERS.items():
            key = template.format(i=card)
            if window := next((window for window in run.log.windows if window.metrics.get(key)), None):
                errors.append(RecordedError(CardError(card, kind), window.step))
    return sorted(errors, key=lambda recorded: recorded.step)


def _error_finding(run: Run, errors: list[RecordedError]) -> Finding:
    first = min(errors, key=lambda recorded: _GRAVEST_FIRST.index(recorded.error.blame))
    error = first.error
    sentences = [f"{_describe_error(recorded)}." for recorded in errors[:_MOST_LISTED]]
    if len(errors) > _MOST_LISTED:
        sentences.append(f"There were {len(errors) - _MOST_LISTED:,} more.")
    severity: Severity = "info" if run.ending.is_normal else "warning"
    which = f"GPU-{first.uuid}" if first.uuid else _card_name(first)
    if error.blame == "program":
        sentences.append("This program or another on the card usually causes that, and the card is likely sound.")
        advice = ["If it ended the run, find the kernel: run again with CUDA_LAUNCH_BLOCKING=1, or compute-sanitizer."]
    elif error.blame == "unclear":
        severity = "warning"
        sentences.append("That alone does not show whether the card is at fault.")
        advice = [f"Run again. If it comes back, report {which} to whoever runs the machine, with dmesg | grep Xid."]
    else:
        severity = "critical"
        advice = [f"Train on other cards, and report {which} to whoever runs the machine, with dmesg | grep Xid."]
        if error.kind != "lost":
            advice.append(f"Results since step {first.step:,} may be wrong: resume from a checkpoint before it.")
    counted = run.windows.highest(keys.ECC_ERRORS.format(i=error.card)) if first.rank == 0 else None
    return Finding(
        severity,
        _describe_error(first),
        " ".join(sentences),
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
        where=Where(rank=first.rank or None),  # Rank zero also reports the other ranks' cards on its node.
    )


def _describe_error(recorded: RecordedError) -> str:
    return f"At step {recorded.step:,}, {_card_name(recorded)} {recorded.error.what_happened}"


def _card_name(recorded: RecordedError) -> str:
    return f"gpu{recorded.error.card}" + (f" of rank {recorded.rank}" if recorded.rank else "")


class _Throttling(NamedTuple):
    """The windows in which one card's clock was held down."""

    card: int
    time_share: float
    clock_mhz: float
    full_clock_mhz: float
    #: The share of the run's time that the full clock would have saved.
    lost_share: float
    windows: WindowSeries

    def finding(self, run: Run, title: str, context: str, evidence: Evidence, advice: list[str]) -> Finding:
        return Finding(
            "warning",
            title,
            f"For {units.percent(self.time_share)} of the time gpu{self.card} ran at {self.clock_mhz:,.0f} of "
            f"{self.full_clock_mhz:,.0f} MHz{context}.",
            {
                "card": self.card,
                "time_share": self.time_share,
                "clock_mhz": self.clock_mhz,
                "full_clock_mhz": self.full_clock_mhz,
                **evidence,
            },
            advice,
            Loss.of_batches(run, self.lost_share),
        )


def thermal_throttling(run: Run) -> Outcome:
    worst = _worst_throttling(run, keys.THERMAL_THROTTLE, THERMAL_CLOCK_SHARE)
    if not isinstance(worst, _Throttling):
        return worst
    celsius = worst.windows.highest(keys.GPU_TEMPERATURE.format(i=worst.card))
    return worst.finding(
        run,
        "Heat slows the GPU",
        " with a thermal slowdown flagged" + (f", at up to {celsius:.0f} °C" if celsius else ""),
        {"temperature_c": celsius},
        [
            "Check the card's fans, airflow and inlet temperature; nvidia-smi -q -d TEMPERATURE gives its limits.",
            f"On a shared machine, report gpu{worst.card} and train on others with "
            f"{run.description.wording.pick_cards}.",
        ],
    )


def power_throttling(run: Run) -> Outcome:
    worst = _worst_throttling(run, keys.POWER_THROTTLE, POWER_CLOCK_SHARE)
    if not isinstance(worst, _Throttling):
        return worst
    limit = worst.windows.over_time(keys.POWER_LIMIT.format(i=worst.card))
    draw = worst.windows.over_time(keys.POWER_DRAW.format(i=worst.card))
    highest = run.description.nvml_card(worst.card).max_power_limit_w
    evidence: Evidence = {"power_limit_w": limit, "max_power_limit_w": highest, "power_w": draw}
    context = f" under a power cap of {limit:,.0f} W" if limit else " under a power cap"
    busy_share = min(window.busy_share(worst.card) for window in worst.windows.all)
    if limit and draw is not None and draw < POWER_DRAW_SHARE * busy_share * limit:
        advice = "Check the card's power supply and cables; nvidia-smi -q -d PERFORMANCE gives the reason."
        context = f", drawing {draw:,.0f} W of its {limit:,.0f} W cap"
        return worst.finding(run, "A hardware slowdown holds the GPU back", context, evidence, [advice])
    if limit and highest and limit >= highest - 1:
        advice = "This is the card's full speed under such a load. Only less work or a stronger card is faster."
        finding = worst.finding(run, "The GPU runs at its highest power cap", context, evidence, [advice])
        return finding._replace(severity="info", loss=Loss())
    if highest:
        advice = f"Raise the cap: nvidia-smi -pl {highest:.0f} sets the highest that the card allows."
    else:
        advice = "If nvidia-smi -q -d POWER shows that the card allows a higher cap, nvidia-smi -pl WATTS sets it."
    return worst.finding(run, "The power cap slows the GPU", context, evidence, [advice])


def _worst_throttling(run: Run, flag: str, clock_share: float) -> _Throttling | Unchecked | None:
    cards = [card for card in run.cards if {flag.format(i=card), keys.SM_CLOCK.format(i=card)} <= run.keys]
    if not cards:
        return needs(GPU_STATS, run, flag, keys.SM_CLOCK)
    if run.settled.batches < FEWEST_BATCHES:
        return TOO_SHORT
    outcomes = [_throttling(run, card, flag, clock_share) for card in cards]
    found = [outcome for outcome in outcomes if isinstance(outcome, _Throttling)]
    return max(found, key=lambda card: card.lost_share) if found else next(filter(None, outcomes), None)


def _throttling(run: Run, card: int, flag: str, clock_share: float) -> _Throttling | Unchecked | None:
    clock = keys.SM_CLOCK.format(i=card)
    flagged = [(w, seconds) for w, seconds in run.settled.timed() if clock in w.metrics and _is_flagged(w, card, flag)]
    if sum(seconds for _, seconds in flagged) < THROTTLE_TIME_SHARE * run.settled.seconds:
        return None
    rated_mhz = run.description.nvml_card(card).max_sm_clock_mhz
    full_mhz = rated_mhz or run.windows.highest(clock) or 0.0
    held = [(window, seconds) for window, seconds in flagged if window.metrics[clock] < clock_share * full_mhz]
    time_share = sum(seconds for _, seconds in held) / run.settled.seconds
    if time_share < THROTTLE_TIME_SHARE:
        if not rated_mhz and len(flagged) == len(run.settled):
            return Unchecked(f"gpu{card} is flagged throughout, and only gpustats/run.json gives its full clock")
        return None
    lost = sum(seconds * w.busy_share(card) * (1 - w.metrics[clock] / full_mhz) for w, seconds in held)
    windows = WindowSeries(window for window, _ in held)
    return _Throttling(card, time_share, windows.over_time(clock) or 0.0, full_mhz, lost / run.settled.seconds, windows)


def _is_flagged(window: LoggedWindow, card: int, flag: str) -> bool:
    is_hot = window.metrics.get(keys.THERMAL_THROTTLE.format(i=card), 0) >= THROTTLE_FLAGGED_PCT
    if flag == keys.THERMAL_THROTTLE:
        return is_hot
    is_capped = window.metrics.get(flag.format(i=card), 0) >= THROTTLE_FLAGGED_PCT
    return is_capped and not is_hot and window.busy_share(card) >= POWER_BUSY_PCT / 100
