"""How a run ended, or how it is doing if it has not."""

import os
import re
import time
from dataclasses import dataclass, field
from typing import Any

from lightning_gpustats._format.processes import is_alive
from lightning_gpustats._report.read import fields

#: A run on another machine counts as killed after this long without a heartbeat. It allows for clocks that differ a
#: little, and for network file systems that show a file's old content for a minute.
SILENT_FOR_S = 120.0

_LOST_PEER = re.compile(r"Connection (closed|reset)|remote process exited|communicator was aborted|Broken pipe")


class RankEvent:
    """Where one rank was as it failed or stalled."""

    def __init__(self, record: dict[str, Any], rank: int) -> None:
        self.rank = rank
        self.stage = fields.text(record.get("stage"))
        self.step = fields.integer(record.get("step"))
        self.phase = fields.text(record.get("phase"))
        place = fields.mapping(record.get("place"))
        #: Such as "training_step (train.py:12)". A library's line is followed by the user's that led to it.
        self.place = ", called from ".join(filter(None, map(_line_in_words, (place, place.get("caller")))))


def _line_in_words(record: object) -> str:
    """The page gets shared, so the file's folders are left out."""
    place = fields.mapping(record)
    file, line = os.path.basename(fields.text(place.get("file"))), fields.integer(place.get("line"))
    return f"{fields.text(place.get('function'))} ({file}:{line})" if file else ""


class RankFailure(RankEvent):
    def __init__(self, record: dict[str, Any], rank: int) -> None:
        super().__init__(record, rank)
        self.time = fields.number(record.get("time")) or 0.0
        self.exception = fields.text(record.get("exception"))
        self.message = fields.text(record.get("message"))
        #: The error with which the GPU had stopped working, if it had.
        self.device_error = fields.text(record.get("device_error"))

    @property
    def lost_a_peer(self) -> bool:
        """Whether it reads like the echo of another rank's end."""
        return self.exception in ("RuntimeError", "DistBackendError", "DistNetworkError") and bool(
            _LOST_PEER.search(self.message)
        )

    @property
    def lost_a_loader_worker(self) -> bool:
        return self.message.startswith("DataLoader worker")


class RankStall(RankEvent):
    def __init__(self, record: dict[str, Any], rank: int) -> None:
        super().__init__(record, rank)
        self.since = fields.number(record.get("since")) or 0.0
        #: When the rank went on, if it did.
        self.resumed = fields.number(record.get("resumed"))
        #: How long a stall lasted that has passed, and zero for one that has not.
        self.passed_after_s = max(0.0, (self.resumed or 0.0) - self.since)
        self.in_collective = record.get("in_collective") is True
        self.collectives = fields.integer(record.get("collectives"))


class Heartbeat:
    """Rank zero's latest sign of life."""

    def __init__(self, record: dict[str, Any], now: float, inode: str) -> None:
        """`inode` is that of the folder in which the record was found."""
        #: Whether the job writes to another folder, so that silence here says nothing of it.
        self.is_copy = record.get("inode", inode) != inode
        self.time = fields.number(record.get("time")) or 0.0
        self.silent_s = max(0.0, now - self.time)
        self.step = fields.integer(record.get("step"))
        self.step_time = fields.number(record.get("step_time"))
        #: None where the run is on another machine.
        self.is_alive = is_alive(fields.mapping(record.get("process")))
        every_s, limit_s = fields.number(record.get("every_s")) or 0.0, fields.number(record.get("stall_after_s"))
        self.has_stopped = self.is_alive is False or (self.is_alive is None and self.silent_s > SILENT_FOR_S + every_s)
        is_silent = self.silent_s > limit_s + 2 * every_s if limit_s else False
        #: Whether the process exists, and yet the watchdog's thread has not run for as long as a stall takes.
        self.is_frozen = is_silent and bool(self.is_alive) and not self.is_copy


@dataclass
class RunEnding:
    #: "finished", "failed", "interrupted", "killed", "running", "unknown" where our monitoring stopped before the run
    #: did or the files are a copy from before its end, or empty where the files do not say.
    status: str = ""
    #: The likeliest cause first.
    failures: list[RankFailure] = field(default_factory=list)
    stalls: list[RankStall] = field(default_factory=list)
    #: Only for a run that never wrote its end.
    heartbeat: Heartbeat | None = None
    now: float = field(default_factory=time.time)

    @property
    def is_unfinished(self) -> bool:
        return self.status not in ("", "finished")

    @property
    def open_stalls(self) -> list[RankStall]:
        return [stall for stall in self.stalls if stall.resumed is None] if self.is_unfinished else []

    @property
    def stood_still_until(self) -> float | None:
        """For a stalled run that never wrote its end: now, or else its last sign of life. None for any other run."""
        if self.heartbeat is None or not (self.open_stalls or self.heartbeat.is_frozen):
            return None
        return self.now if self.status == "running" and not self.heartbeat.is_copy else self.heartbeat.time


def work_out_ending(
    description: dict[str, Any],
    heartbeat: dict[str, Any],
    failures: dict[int, dict[str, Any]],
    stalls: dict[int, dict[str, Any]],
    inode: str,
) -> RunEnding:
    """From run.json, heartbeat.json, and the ranks' files of failures and stalls, in the folder with this inode."""
    ending = RunEnding(fields.text(description.get("status")))
    ending.stalls = [RankStall(record, rank) for rank, record in stalls.items()]
    ending.failures = sorted(
        (RankFailure(record, rank) for rank, record in failures.items()),
        key=lambda failure: (failure.lost_a_peer, failure.time),
    )
    if ending.status == "running" and heartbeat:
        ending.heartbeat = Heartbeat(heartbeat, ending.now, inode)
        if ending.heartbeat.has_stopped:
            ending.status = "unknown" if ending.heartbeat.is_copy else "killed"
    if ending.failures:  # When another rank fails, rank zero is often killed before it can say so.
        ending.status = "failed"
    return ending
