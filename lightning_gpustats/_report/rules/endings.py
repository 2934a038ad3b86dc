"""Rules on why a run did not reach its end: it failed, ran out of memory, was killed or stalled."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from lightning_gpustats._format import keys, runfiles, units
from lightning_gpustats._format.blocks import file_name, line_in_words
from lightning_gpustats._format.schema import Failure, OomReport, RankEvent, Stall, SyncedMetric
from lightning_gpustats._report import leaks
from lightning_gpustats._report.advice import Wording
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import (
    GPU_STATS,
    MEMORY_TRACER,
    NOT_APPLICABLE,
    Evidence,
    Finding,
    Outcome,
    Unchecked,
    Where,
    needs,
)
from lightning_gpustats._report.rules.memory import place_of

_LONGEST_MESSAGE = 300
_NOTABLE_GROWTH_MIB = 128
_MOST_RANKS_NAMED = 4
_MOST_GROUPS = 4
_STAGES = {"val": "validation", "sanity": "the sanity check", "test": "the test", "predict": "prediction"}
_PHASES = {
    "data": "the wait for data",
    "transfer": "the copy of a batch",
    "checkpoints": "saving a checkpoint",
    "ranks": "the wait for other ranks",
    "optimizer": "the optimizer",
    "other": "the loop itself",
}
#: How an out-of-memory report's explanation begins. A finding leaves that out, since its title says the same.
_SAID_IN_THE_TITLE = re.compile(r"^The GPU ran out of memory at step \d+ (?=in |between )")


def failed(run: Run) -> Outcome:
    if run.ending.status != "failed":
        return NOT_APPLICABLE
    failure = next(iter(run.ending.failures), None)
    if run.oom_reports and (failure is None or "out of memory" in failure.message.lower()):
        return NOT_APPLICABLE  # `out-of-memory` says the same, and more.
    if failure is None:
        return Finding(
            "critical",
            f"The run failed with an exception{_after_last_step(run)}",
            "Its files do not hold the exception.",
            {"step": run.last_step},
            ["See the job's own output for the traceback."],
        )
    title = f"The run failed with {failure.exception or 'an exception'} {_when(failure)}"
    if (rank := _among_several(run, failure.rank)) is not None:
        title += f" on rank {failure.rank}"
    if failure.lost_a_loader_worker:
        title += ": a DataLoader worker died"
    elif place := _place_in_words(failure):
        title += f", in {place}"
    explanation = _gist(failure.message) or "It has no message"
    explanation += "." * (not explanation.endswith((".", "!", "?")))
    if failure.device_error and failure.device_error not in failure.message:
        explanation += f" The GPU had failed with {_gist(failure.device_error)}."
    if others := len(run.ending.failures) - 1:
        explanation += f" {units.counted(others, 'other rank')} failed as well."
    return Finding(
        "critical",
        title,
        explanation,
        {"exception": failure.exception, "message": _gist(failure.message), **_evidence_of(failure)},
        [
            *_failure_advice(failure, run.description.wording),
            f"The traceback is in {_file(runfiles.FAILURE, failure.rank)}.",
        ],
        where=_line_of(failure)._replace(rank=rank),
    )


def _failure_advice(failure: Failure, wording: Wording) -> list[str]:
    if failure.lost_a_loader_worker:
        workers, prefetch = wording.loader("num_workers"), wording.loader("prefetch_factor")
        if "shared memory" in failure.message or "Bus error" in failure.message:
            return [f"Enlarge /dev/shm, as with `docker run --shm-size`, or lower {workers} or {prefetch}."]
        return [
            f"A worker is most often killed for lack of host memory: see dmesg, then lower {workers} or {prefetch}, "
            "or ask for more memory.",
            f"If it crashed instead, {workers}=0 shows the crash in the main process.",
        ]
    if failure.device_error:
        return [
            "A GPU's error surfaces at a later call than the one that caused it: run with CUDA_LAUNCH_BLOCKING=1 to "
            "find the line. A device-side assert is most often an index or a class label that is out of range."
        ]
    if failure.lost_a_peer:
        return [
            "This rank lost its link to another, which probably ended first: see the other ranks' output and dmesg."
        ]
    return []


def _gist(message: str) -> str:
    """The message cut to one line. Of a DataLoader worker's error, keep the first line and the last, the cause."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    gist = f"{lines[0]} {lines[-1]}" if "Original Traceback" in message else " ".join(lines)
    return gist if len(gist) <= _LONGEST_MESSAGE else f"{gist[:_LONGEST_MESSAGE]}..."


def out_of_memory(run: Run) -> Outcome:
    if not run.oom_reports:
        if run.ending.status == "failed" and run.is_on_gpu and MEMORY_TRACER not in run.description.callbacks:
            return needs(MEMORY_TRACER, run)
        return None if run.ending.is_normal and run.is_on_gpu is not False else NOT_APPLICABLE
    report = min(run.oom_reports, key=lambda report: report.time or math.inf)
    at_step = "" if report.step is None else f" at step {report.step:,}"
    is_past = _went_on_after(run, report)
    others = run.ranks_out_of_memory - 1
    failure = next((failure for failure in run.ending.failures if failure.rank == report.rank and not is_past), None)
    where = place_of(report.leak) if report.leak else _line_of(failure)._replace(module=report.module or None)
    where = where._replace(setting="torch.no_grad()") if report.records_graph and not report.leak else where
    sizes = {
        "requested_mib": report.requested_bytes,
        "allocated_mib": report.allocated_bytes,
        "reserved_mib": report.reserved_bytes,
        "total_mib": report.total_bytes,
    }
    return Finding(
        "info" if is_past else "critical",
        f"{'An earlier attempt' if is_past else 'The run'} ran out of memory"
        + (" before training began" if report.stage == "setup" else at_step)
        + (f" on rank {report.rank}" if report.rank or others else "")
        + (f" and {units.counted(others, 'other')}" if others else "")
        + (f", with a leak {leaks.culprit(report.leak)}" if report.leak else ""),
        _SAID_IN_THE_TITLE.sub("It was ", report.explanation) or "The report gives no explanation.",
        {
            "rank": report.rank,
            "step": report.step,
            "cause": report.cause,
            "stage": report.stage,
            "module": report.module or None,
            "phase": report.phase or None,
            "batch_size": report.batch_size,
            # In a report that lacks the card's size, a zero only stands for a missing figure.
            **{name: size / units.MIB for name, size in sizes.items() if size or (size == 0 and report.total_bytes)},
        },
        list(filter(None, report.advice))
        or [f"Lower {run.description.wording.batch_size}, and {run.description.wording.accumulate_more} to match."],
        where=where._replace(rank=_among_several(run, report.rank)),
    )


def _went_on_after(run: Run, report: OomReport) -> bool:
    """Whether a resumed run has since got past the step that ran out of memory."""
    if report.step is None or not (report.time and run.log.written_at and run.windows) or run.ending.status == "failed":
        return False
    return run.log.written_at > report.time and run.windows.all[-1].step > report.step


def killed(run: Run) -> Outcome:
    heartbeat = run.ending.heartbeat
    if run.ending.status != "killed":
        is_doubtful = run.ending.status == "running" and heartbeat is None
        return Unchecked("the run has no heartbeat.json") if is_doubtful else NOT_APPLICABLE
    if heartbeat is None:
        explanation = "It never wrote its end, and a later call used its folder."
    elif heartbeat.is_alive is False:
        explanation = "Its process is gone, and it wrote neither its end nor an exception."
    else:
        explanation = (
            f"It has given no sign of life for {units.seconds(heartbeat.silent_s)}. It could also be frozen, or these "
            "files could be a copy of a run that goes on."
        )
    held = run.latest_attempt.values(keys.HOST_RSS)
    if held and held[-1] - held[0] >= _NOTABLE_GROWTH_MIB:
        explanation += f" The process's host memory went from {units.memory(held[0])} to {units.memory(held[-1])}."
    return Finding(
        "critical",
        f"The run was killed{_after_last_step(run)}",
        explanation,
        {"step": run.last_step, "last_step_age_s": run.last_step_age_s, "host_rss_mib": held[-1] if held else None},
        [
            "See dmesg and the scheduler's log (`sacct -j JOB`) for a lack of host memory, a time limit or preemption.",
            "If they show nothing, native code may have crashed: PYTHONFAULTHANDLER=1 prints where.",
        ],
        where=Where(rank=_among_several(run, 0)),  # Only rank zero has a heartbeat.
    )


def stalled(run: Run) -> Outcome:
    ending = run.ending
    if not (stalls := ending.open_stalls):
        if not (ending.status == "running" and ending.heartbeat and ending.heartbeat.is_frozen):
            return NOT_APPLICABLE
        return Finding(
            "critical",
            f"The run is stalled{_after_last_step(run)}",
            f"Its process exists, but none of its Python code has run for {units.seconds(ending.heartbeat.silent_s)}. "
            "It is suspended, or stuck in native code that holds the interpreter's lock.",
            {"step": run.last_step, "stalled_s": ending.heartbeat.silent_s},
            ["`py-spy dump --native --pid PID` shows where it is."],
            where=Where(rank=_among_several(run, 0)),
        )
    ranks = max(run.description.world_size or 1, len(stalls))
    blame = _blame(stalls, ranks)
    shown = blame.stall
    is_running = ending.status == "running"
    until = ending.now if is_running else _last_sign_of_life(run)
    stalled_s = max(0.0, until - shown.since) if until else None
    at_least = "at least " if ending.status == "killed" else ""  # The process outlived its last heartbeat.
    sentences = ["It made no progress" + (f" for {at_least}{units.seconds(stalled_s)}." if stalled_s else ".")]
    if ranks > 1:
        sentences += [blame.reason, *_describe_groups(stalls)]
    if len(stalls) < ranks:
        sentences.append(
            f"No stall was reported by {_ranks(_silent(stalls, ranks), ranks - len(stalls))}: such a rank is gone, "
            "frozen, still working, or on a node that does not share this folder."
        )
    return Finding(
        "critical",
        f"The run {'is' if is_running else 'had'} stalled {_when(shown)}{blame.title}",
        " ".join(filter(None, sentences)),
        {**_evidence_of(shown), "rank": blame.where.rank if ranks > 1 else 0, "stalled_s": stalled_s},
        [
            blame.advice or _stall_advice(run, shown, ranks),
            f"Every thread's stack is in {_file(runfiles.STALL, shown.rank)}.",
        ],
        where=blame.where,
    )


class _Blame(NamedTuple):
    #: The stall whose step and stacks the finding gives.
    stall: Stall
    #: How the title ends.
    title: str
    where: Where
    reason: str = ""
    advice: str = ""


def _blame(stalls: list[Stall], ranks: int) -> _Blame:
    """Which ranks a hang is put down to. The signs are tried from the surest to the weakest."""
    first = stalls[0]
    if ranks == 1:
        return _Blame(first, f", in {_where(first)}", _line_of(first))
    fewest, *_, most = sorted([first, *stalls], key=lambda stall: stall.epoch_batches or 0)
    has_run_out = fewest.stage != "train" or (fewest.batch or 0) + 1 >= (fewest.epoch_batches or 0)
    if fewest.epoch_batches and fewest.epoch_batches != most.epoch_batches and has_run_out:
        return _Blame(
            fewest,
            f": rank {fewest.rank} has fewer batches than rank {most.rank}",
            Where(setting="train_dataloader", rank=fewest.rank),
            f"Their loaders have {fewest.epoch_batches:,} and {most.epoch_batches:,} batches, so one rank ends its "
            "epoch while another waits for its gradients.",
            "Give every rank the same number of batches: select the data with one seed, or set limit_train_batches.",
        )
    if lone := _synced_by_only_some(stalls):
        metric, syncing = lone
        first = syncing[0]
        return _Blame(
            first,
            f": {metric.hook} syncs {metric.name!r} only on {_ranks_of(syncing)}",
            Where(function=metric.hook, setting="sync_dist", rank=first.rank),
            "A metric that is logged with sync_dist=True, or as a torchmetrics object, waits for every rank.",
            "Log it on every rank, or log a plain value with rank_zero_only=True. If every rank would log it, the "
            "others never got there: look for loaders of unequal length.",
        )
    suspects = _not_waiting_for_others(stalls)
    # Under NCCL the ranks that wait are mostly outside their collective, so that alone is no sign against a majority.
    is_level = len({stall.collectives for stall in stalls}) == 1 and first.collectives is not None
    odd = _odd_group(stalls) if suspects or len(stalls) == ranks else []
    if 0 < len(suspects) < len(stalls) and not (odd and is_level and 2 * len(suspects) > len(stalls)):
        first, others = suspects[0], units.counted(len(stalls) - len(suspects), "other rank")
        title = f": the others wait for {_ranks_of(suspects)}, in {_where(first)}"
        reason = f"{others} waited in a collective or beyond it."
        return _Blame(first, title, _line_of(first)._replace(rank=first.rank), reason)
    if odd:
        first = odd[0]
        title = f": {_ranks_of(odd)} {'is' if len(odd) == 1 else 'are'} apart from the others, in {_where(first)}"
        return _Blame(first, title, _line_of(first)._replace(rank=first.rank))
    if suspects:
        reason = "No rank that reported is waiting in a collective, so none can be singled out."
        return _Blame(first, f", in {_where(first)}", _line_of(first), reason)
    if missing := ranks - len(stalls):
        silent = _silent(stalls, ranks)
        return _Blame(first, f", waiting for {_ranks(silent, missing)}", Where(rank=None if silent[1:] else silent[0]))
    reason = "The ranks may have called different collectives, or the network may have failed."
    return _Blame(first, ", with every rank in a collective", _line_of(first), reason)


def _synced_by_only_some(stalls: list[Stall]) -> tuple[SyncedMetric, list[Stall]] | None:
    """A metric that some ranks sync and the others have passed by, and the ranks that sync it.

    A rank that has begun fewer collectives than those has not passed the metric by. It is stuck somewhere before it.
    """
    counts = Counter(metric for stall in stalls for metric in dict.fromkeys(stall.synced_metrics))
    metric = min(counts, key=counts.__getitem__, default=None)
    if metric is None or counts[metric] == len(stalls):
        return None
    syncing = [stall for stall in stalls if metric in stall.synced_metrics]
    fewest = min(stall.collectives or 0 for stall in stalls)
    return (metric, syncing) if any(stall.collectives == fewest for stall in syncing) else None


def _groups(stalls: list[Stall]) -> list[list[Stall]]:
    """The ranks by where they are, the oddest group first."""
    groups: defaultdict[str, list[Stall]] = defaultdict(list)
    for stall in stalls:
        groups[_position(stall)].append(stall)
    return sorted(groups.values(), key=_commonness)


def _commonness(group: list[Stall]) -> tuple[int, int, bool]:
    """Of equally large groups, the one that stopped earlier is odder, since the other skipped what it waits in."""
    return len(group), group[0].step or 0, group[0].phase == "backward"


def _odd_group(stalls: list[Stall]) -> list[Stall]:
    """The ranks that are somewhere else than the rest. Empty if no group stands out."""
    oddest, *others = _groups(stalls)
    return oddest if others and _commonness(oddest) < _commonness(others[0]) else []


def _describe_groups(stalls: list[Stall]) -> list[str]:
    """A sentence for each of the few oddest groups and for the largest, and one for all that are left."""
    *odd, largest = _groups(stalls)
    shown, rest = [*odd[: _MOST_GROUPS - 1], largest], odd[_MOST_GROUPS - 1 :]
    sentences = [f"{_ranks_of(group).capitalize()}: {_position(group[0])}." for group in shown]
    if rest:
        sentences.append(f"Elsewhere: {_ranks_of([stall for group in rest for stall in group])}.")
    return sentences


def _position(stall: Stall) -> str:
    """Where a rank is, with the call of torch.distributed that it waits in, if it does."""
    stack = stall.threads[0].stack if stall.threads else []
    position = f"{_when(stall)}, in {_where(stall)}"
    if not stack or "torch/distributed/" not in stack[-1].replace("\\", "/"):
        return position
    purpose = " to sync a logged metric" if any("logger_connector" in line for line in stack) else ""
    return f"{position}, waiting in {stack[-1].rpartition(' in ')[2]}(){purpose}"


def _silent(stalls: list[Stall], ranks: int) -> list[int]:
    """The ranks that reported no stall, but only as many as a sentence can name, since the world size may be huge."""
    reported = {stall.rank for stall in stalls}
    return [rank for rank in range(min(ranks, len(stalls) + _MOST_RANKS_NAMED + 1)) if rank not in reported]


def _not_waiting_for_others(stalls: list[Stall]) -> list[Stall]:
    """The ranks that have begun the fewest collectives. Whether a rank's stack is in a collective only breaks ties.

    An NCCL call returns at once, so a rank that waits for another runs on past the collective and blocks elsewhere.
    """
    fewest = min((stall.collectives for stall in stalls if stall.collectives is not None), default=None)
    behind = [stall for stall in stalls if stall.collectives in (fewest, None)]
    outside = [stall for stall in behind if not stall.in_collective]
    if outside or len(behind) == len(stalls):
        return outside
    return [stall for stall in behind if stall.collectives is not None]


def _stall_advice(run: Run, stall: Stall, ranks: int) -> str:
    if stall.phase == "data" and not stall.in_collective:
        in_worker = f" With {run.description.wording.loader('num_workers')}=0 the stack shows the line that waits."
        has_no_workers = run.description.loader.num_workers == 0
        return "Check the disk or server that the data is on." + ("" if has_no_workers else in_worker)
    if ranks > 1:
        return (
            "Look for code that only some ranks run, such as a synchronised metric under a condition, and for "
            "loaders of unequal length."
        )
    return f"If such a wait is normal for this run, raise {run.spelling.argument(GPU_STATS, 'stall_after_s')}."


def _last_sign_of_life(run: Run) -> float | None:
    ending = run.ending
    times = [run.description.ended, *(sign.time for sign in (ending.heartbeat, *ending.failures) if sign)]
    return max(filter(None, times), default=None)


def _among_several(run: Run, rank: int) -> int | None:
    """The rank, unless the run has no other."""
    return rank if rank or (run.description.world_size or 1) > 1 else None


def _ranks_of(stalls: list[Stall]) -> str:
    return _ranks([stall.rank for stall in stalls], len(stalls))


def _ranks(ranks: list[int], count: int) -> str:
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
    more = f" and {count - _MOST_RANKS_NAMED:,} more" if count > _MOST_RANKS_NAMED else ""
    return f"rank {named}" if count == 1 else f"ranks {named}{more}"


def _when(event: RankEvent) -> str:
    if event.stage == "setup" or event.step is None:
        return "before its first step"
    return f"at step {event.step:,}" + (f" during {_STAGES[event.stage]}" if event.stage in _STAGES else "")


def _place_in_words(event: RankEvent) -> str:
    """Where the event was, as in "training_step (train.py:12)". In a library, the user's calling line is added."""
    lines = (event.place, event.place.caller) if event.place else ()
    return ", called from ".join(
        line_in_words(line.function, file, line.line) for line in lines if line and (file := file_name(line.file))
    )


def _line_of(event: RankEvent | None) -> Where:
    """The line that the user can change, which for a place in a library is the line that called it."""
    if event is None or event.place is None:
        return Where()
    line = event.place.caller or event.place
    return Where(line.file or None, line.line, line.function or None)


def _where(event: RankEvent) -> str:
    phase, place = _PHASES.get(event.phase, event.phase), _place_in_words(event)
    return f"{phase}, at {place}" if place else phase


def _after_last_step(run: Run) -> str:
    return "" if run.last_step is None else f" at or after step {run.last_step:,}"


def _evidence_of(event: RankEvent) -> Evidence:
    return {
        "rank": event.rank,
        "stage": event.stage,
        "step": event.step,
        "phase": event.phase,
        "place": _place_in_words(event),
    }


def _file(pattern: str, rank: int) -> str:
    return f"{runfiles.FOLDER}/{pattern.format(rank=rank)}"
