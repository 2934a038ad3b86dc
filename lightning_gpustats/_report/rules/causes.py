"""Joins the findings that have one cause, so that the report gives one explanation and one list of advice for it."""

from collections.abc import Callable

from lightning_gpustats._format import runfiles, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import Finding
from lightning_gpustats._report.rules.lines import is_logging

#: Given a finding and another one, returns the one finding that stands for both, or None if their causes differ.
_Join = Callable[[Run, Finding, Finding], Finding | None]


def _symptom(holds: Callable[[Finding, Finding], object] = lambda *_: True) -> _Join:
    """The second finding follows from the first, which already says what to do."""
    return lambda _, cause, symptom: cause if holds(cause, symptom) else None


def _explained_by(ending: Finding, cause: Finding, title: str = "") -> Finding:
    """A run's end, with the explanation, advice and place of what led to it."""
    pointers = [advice for advice in ending.advice if f"{runfiles.FOLDER}/" in advice]  # Such as to the traceback.
    return ending._replace(
        title=title or f"{ending.title}: {cause.title[0].lower()}{cause.title[1:]}",
        explanation=f"{cause.explanation} {ending.explanation}",
        advice=[*cause.advice, *pointers],
        where=cause.where if any(cause.where) else ending.where,
    )


def _after_a_stall(run: Run, ending: Finding, stall: Finding) -> Finding | None:
    if run.ending.status == "killed":
        return _explained_by(ending, stall, f"{stall.title}, and was then killed")
    # Any other exception may be what made the remaining ranks stall.
    failures = run.ending.failures
    if failures and all(failure.lost_a_peer or "timed out" in failure.message.lower() for failure in failures):
        return _explained_by(ending, stall, f"{stall.title}, and then failed")
    return None


def _after_a_leak(run: Run, ending: Finding, leak: Finding) -> Finding | None:
    if ending.severity != "critical":  # The run was resumed after it, so the growth is that of a later attempt.
        return None
    if any(report.leak for report in run.oom_reports):
        return ending
    has_run_out = run.oom_reports or any("out of memory" in failure.message for failure in run.ending.failures)
    is_the_cause = leak.evidence["is_at_limit"] or ending.evidence.get("cause") == "growth"
    return _explained_by(ending, leak) if has_run_out and is_the_cause else None


def _after_the_host_filled(run: Run, ending: Finding, memory: Finding) -> Finding | None:
    was_killed = run.ending.status == "killed" or any(failure.lost_a_loader_worker for failure in run.ending.failures)
    return _explained_by(ending, memory) if was_killed and memory.evidence["is_at_limit"] else None


def _after_a_cards_error(run: Run, ending: Finding, error: Finding) -> Finding | None:
    if not any(failure.device_error for failure in run.ending.failures):
        return None
    return _explained_by(ending, error) if error.severity == "critical" else ending


def _with_the_loggers_thread(_: Run, logging: Finding, thread: Finding) -> Finding | None:
    """A logger hands what it gets to a thread of its own. The two losses may overlap, so the larger one stands."""
    logs = logging.evidence.get("hook") == "logging" or is_logging(logging.evidence.get("inside"))
    if not (logs and is_logging(thread.where.file)):
        return None
    share = units.percent(float(thread.evidence["share"] or 0))
    return logging._replace(
        explanation=f"{logging.explanation} The wait for the logger's own thread takes {share} of each batch.",
        loss=max(logging.loss, thread.loss, key=lambda loss: loss.seconds or 0),
    )


def _share_a_function(first: Finding, second: Finding) -> bool:
    return (first.where.file, first.where.function) == (second.where.file, second.where.function)


def _share_a_line(first: Finding, second: Finding) -> bool:
    return first.where.line is not None and first.where[:2] == second.where[:2]


#: By the ids of the finding that stays and of the one that it takes in.
_JOINS: dict[tuple[str, str], _Join] = {
    ("killed", "stalled"): _after_a_stall,
    ("failed", "stalled"): _after_a_stall,
    ("out-of-memory", "memory-leak"): _after_a_leak,
    ("failed", "memory-leak"): _after_a_leak,
    ("out-of-memory", "fragmentation"): _symptom(lambda ending, _: ending.severity == "critical"),
    ("killed", "host-memory"): _after_the_host_filled,
    ("failed", "host-memory"): _after_the_host_filled,
    ("failed", "hardware-errors"): _after_a_cards_error,
    ("memory-leak", "host-memory"): _symptom(lambda card, host: any(card.where) and card.where == host.where),
    **{("debug-mode", symptom): _symptom() for symptom in ("host-bound", "host-sync", "slow-code")},
    **{("slowdown", rule): _symptom(_share_a_line) for rule in ("input-bound", "slow-code", "slow-hook")},
    **{
        ("busy-thread", rule): _symptom(_share_a_function)
        for rule in ("input-bound", "slow-hook", "slow-evaluation", "slow-checkpoints", "lost-time", "slowdown")
    },
    **{(rule, "busy-thread"): _with_the_loggers_thread for rule in ("slow-code", "slow-hook")},
    ("slow-code", "host-bound"): _symptom(_share_a_line),
    ("slow-hook", "host-sync"): _symptom(_share_a_line),
    **{
        (throttling, "slowdown"): _symptom(lambda card, slowdown: card.loss.seconds and slowdown.evidence["clock_mhz"])
        for throttling in ("thermal-throttling", "power-throttling")
    },
    **{(ranks, "exposed-communication"): _symptom() for ranks in ("straggler", "uneven-ranks")},
    **{
        (ranks, "lost-time"): _symptom(lambda _, lost: lost.evidence["bucket"] == "ranks")
        for ranks in ("straggler", "uneven-ranks")
    },
    # Workers that fill the cores and still fall behind need less work or more cores, and not fewer workers.
    ("input-bound", "thread-contention"): _symptom(lambda _, contention: "workers" in contention.evidence),
    ("input-bound", "pageable-copy"): _symptom(lambda wait, _: wait.evidence.get("bucket") == "transfer"),
    ("slow-attention", "unfused-kernels"): _symptom(lambda attention, kernels: attention.where == kernels.where),
}
#: After these faults the card's free memory is not really spare, or a larger batch would take scarce host memory.
_LEAVE_NO_HEADROOM = ("memory-leak", "fragmentation", "host-memory", "killed", "failed")
#: The rule for each cause of running out of memory that has one.
_PROVED_BY = {"growth": "memory-leak", "fragmentation": "fragmentation"}


def proved_by_the_end(run: Run) -> set[str]:
    """The rules whose fault a failed step has proved, though too few rows may show it."""
    return {_PROVED_BY[report.cause] for report in run.oom_reports if report.cause in _PROVED_BY}


def join_by_cause(run: Run, findings: dict[str, Finding]) -> dict[str, Finding]:
    joined = dict(findings)
    if joined.keys() & _LEAVE_NO_HEADROOM:
        joined.pop("memory-headroom", None)
    if any(finding.severity != "info" for rule, finding in joined.items() if rule != "low-mfu"):
        joined.pop("low-mfu", None)  # Any other fault already explains it.
    for (kept, taken), join in _JOINS.items():
        if kept in joined and taken in joined and (both := join(run, joined[kept], joined[taken])):
            other = joined.pop(taken)
            joined[kept] = both._replace(
                includes=(*both.includes, (taken, other._replace(includes=())), *other.includes)
            )
    return joined
