"""Notices that memory grows from step to step, and finds what holds it, or else the line that allocates it.

A *look* is one search of the user's objects. One look cannot tell a leak from a large constant, so looks are compared.
Each needs at least twice the rise of the one before, so a run with level memory has none and a leaking run has few.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import psutil
import torch

from lightning_gpustats import _log as log
from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.probe import Stage, Step
from lightning_gpustats._core.session import Session
from lightning_gpustats._core.stacks import library_file
from lightning_gpustats._format.schema import Leak
from lightning_gpustats._format.units import MIB
from lightning_gpustats._memory.holders import Holder, Holdings, find_holdings
from lightning_gpustats._torch import autograd, private

#: The rise that brings the first look, by device. Each is an eighth of the least growth that the report calls a leak.
FIRST_RISE = {"cuda": 2 * MIB, "cpu": 16 * MIB}
MOST_LOOKS = 12
#: Once a holder is known, a look needs this many times the rise of the one before.
_RISE_AFTER_SUCCESS = 8
#: A holder or a line is named only if it accounts for this share of the growth.
_LEAST_SHARE = 0.25
#: Reading the host's memory opens a file, so it is done only once in this many steps.
_HOST_EVERY = 8
_HOST = torch.device("cpu")

#: A file, a line number and a function.
_Line = tuple[str, int, str]


class _Look(NamedTuple):
    step: int
    #: The bytes in use on the device.
    level: int
    holdings: Holdings


class _Growth:
    """The looks at one device's memory in one stage."""

    def __init__(self, device: torch.device, level: int) -> None:
        self.device = device
        self.looks: list[_Look] = []
        self.holder: Holder | None = None
        self.leak: Leak | None = None
        self._level, self._rise = level, FIRST_RISE[device.type]

    def is_due(self, level: int) -> bool:
        self._level = self._level if self.looks else min(self._level, level)
        return level >= self._level + self._rise and len(self.looks) < MOST_LOOKS

    def add(self, look: _Look, *, is_last: bool = False) -> None:
        self.looks.append(look)
        if (holder := self._find_holder()) is not None:
            self.holder, self.leak = holder, self._describe(holder)
        elif self.holder is not None and not is_last and self._has_stopped(self.holder):
            self.holder = self.leak = None
        self._level, self._rise = look.level, self._rise * (2 if self.holder is None else _RISE_AFTER_SUCCESS)

    def _find_holder(self) -> Holder | None:
        looks = self.looks
        least = max(FIRST_RISE[self.device.type], _LEAST_SHARE * _steady_gain([look.level for look in looks]))
        holder = _fastest_growing([look.holdings.nbytes for look in looks], least)
        # The nodes themselves fill the host's memory, and an older torch does not show what they have saved.
        if holder is None and (self.device.type == "cpu" or not autograd.shows_saved_tensors()):
            steps = max(1, looks[-1].step - looks[0].step)
            return _fastest_growing([look.holdings.nodes for look in looks], _LEAST_SHARE * steps)
        return holder

    def _has_stopped(self, holder: Holder) -> bool:
        then, now = (look.holdings for look in self.looks[-2:])
        has_grown = now.nbytes[holder] > then.nbytes[holder] or now.nodes[holder] > then.nodes[holder]
        return not has_grown and holder not in now.cut_short

    def _describe(self, holder: Holder) -> Leak:
        # A holder that has outgrown the search is described by the looks that saw all of it, if there are two.
        looks = [look for look in self.looks if holder not in look.holdings.cut_short]
        first, *_, last = looks if len(looks) > 1 else self.looks
        then, now = first.holdings, last.holdings
        nbytes, graph_bytes = (
            now.nbytes[holder] - then.nbytes[holder],
            now.graph_bytes[holder] - then.graph_bytes[holder],
        )
        if nbytes < FIRST_RISE[self.device.type]:  # The holder was found by its nodes.
            nbytes = graph_bytes = 0
        return Leak(
            holder=holder.name,
            kind=holder.kind,
            is_container=holder.is_final,
            file=holder.file,
            function=holder.function,
            gained_bytes=nbytes,
            gained_nodes=max(0, now.nodes[holder] - then.nodes[holder]) if 2 * graph_bytes >= nbytes else 0,
            steps=last.step - first.step,
        )


def _fastest_growing(amounts: Sequence[Counter[Holder]], least: float) -> Holder | None:
    # What two objects share counts for the one that is found first, so a holder can gain though nothing has grown.
    if amounts[-1].total() - amounts[0].total() < least / 2:
        return None
    gains = {holder: _steady_gain([amount[holder] for amount in amounts]) for holder in +amounts[-1]}
    return max((holder for holder in gains if gains[holder] >= least), key=gains.__getitem__, default=None)


def _steady_gain(sizes: Sequence[int]) -> int:
    """The gain without the largest of several rises, so that a buffer which is made late gains nothing."""
    rises = [later - earlier for earlier, later in pairwise(sizes)]
    return sum(rises) - (max(0, *rises) if len(rises) > 1 else 0)


class LeakWatch:
    def __init__(self, session: Session) -> None:
        self.is_off = False
        self._loop, self._writer, self._schedule = session.loop, session.writer, session.schedule
        self._process = psutil.Process()
        self._growths: defaultdict[Stage, dict[str, _Growth]] = defaultdict(dict)
        self._latest_step = 0
        self._stacks = _AllocationStacks(self._loop.device)
        if self._loop.function == "fit":
            self._writer.run.leaks = {}

    def on_card(self) -> dict[str, Leak]:
        """What has been found to grow on the card, by stage."""
        growths = ((stage, by_device.get("cuda")) for stage, by_device in self._growths.items())
        return {stage: growth.leak for stage, growth in growths if growth and growth.leak}

    @never_raises
    def batch_started(self, step: Step, allocated: int) -> None:
        """`allocated` is the bytes in use on the card, if there is one."""
        self._stacks.stop()
        if step.stage == "train":
            self._latest_step = step.group
        # The first step creates the optimizer's state, which is not growth.
        if step.starts_group and step.group > 1 and self._schedule.allows(step, "trace memory"):
            if self._loop.device.type == "cuda":
                self._check(step, self._loop.device, allocated)
            if step.group % _HOST_EVERY == 0 and self._loop.rank == 0:
                self._check(step, _HOST, self._process.memory_info().rss)

    def _check(self, step: Step, device: torch.device, level: int) -> None:
        growths = self._growths[step.stage]
        if (growth := growths.get(device.type)) is None:
            growths[device.type] = _Growth(device, level)
        elif growth.is_due(level):
            self._schedule.claim(step)
            self._look(step.stage, growth, step.group, level)
            if device.type == "cuda" and growth.holder is None and len(growth.looks) > 2:
                self._stacks.start(step)

    def _look(self, stage: Stage, growth: _Growth, step: int, level: int, *, is_last: bool = False) -> None:
        growth.add(_Look(step, level, find_holdings(self._loop, growth.device)), is_last=is_last)
        if growth.device.type == "cuda" and growth.holder is None:
            growth.leak = self._stacks.line_that_stays(stage, growth.looks) or growth.leak
        if stage == "train" or not self._writer.run.has_trained:
            self._writer.run.leaks = {kind: each.leak for kind, each in self._growths[stage].items() if each.leak}

    @never_raises
    def training_ended(self, allocated: int) -> None:
        """Takes a last look, which tells what stays from a list that fills in each epoch and is then emptied."""
        self._stacks.stop()
        for growth in self._growths["train"].values():
            if len(growth.looks) > 1:
                level = self._process.memory_info().rss if growth.device.type == "cpu" else allocated
                self._look("train", growth, self._latest_step + 1, level, is_last=True)

    @never_raises
    def stop_recording(self) -> None:
        """Gives up the allocator's history, which has room for only one user."""
        self._stacks.stop()

    def give_up(self, error: Exception) -> None:
        self.is_off = True
        log.warn_of_failure("The search for a leak's holder", error)
        with contextlib.suppress(Exception):
            self._stacks.stop()


class _AllocationStacks:
    """Has the CUDA allocator note the stack of each block for one batch. A block keeps its stack until it is freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_recording = False
        #: The stage and the step that were recorded, until the blocks have been read.
        self._recorded: tuple[Stage, int] | None = None
        #: What earlier recordings had left at that time.
        self._before: Counter[_Line] = Counter()

    def start(self, step: Step) -> None:
        is_free = torch.cuda.get_allocator_backend() == "native" and not private.has_memory_history()
        if is_free and (self._recorded is None or self._recorded[0] != step.stage):
            self._before = self._bytes_by_line()
            private.record_memory_history("state", context="state", stacks="python", max_entries=1)
            self._is_recording, self._recorded = True, (step.stage, step.group)

    def stop(self) -> None:
        was_recording, self._is_recording = self._is_recording, False
        # Our history has room for one entry. If there are more, the user has begun their own during this batch.
        if was_recording and len(private.memory_snapshot()["device_traces"][self._device.index]) <= 1:
            private.record_memory_history(enabled=None)

    def line_that_stays(self, stage: Stage, looks: Sequence[_Look]) -> Leak | None:
        """The user's line whose blocks have outlived the recorded batch and the one after it."""
        first, last = looks[0], looks[-1]
        if self._recorded is None or self._recorded[0] != stage or last.step < self._recorded[1] + 2:
            return None
        self._recorded = None
        for (file, line, function), nbytes in (self._bytes_by_line() - self._before).most_common(1):
            if nbytes >= _LEAST_SHARE * (last.level - first.level) / (last.step - first.step):
                return Leak(file=file, line=line, function=function, gained_bytes=nbytes, steps=1)
        return None

    def _bytes_by_line(self) -> Counter[_Line]:
        """The live blocks that have a stack, by its innermost line outside any library."""
        lines: Counter[_Line] = Counter()
        for segment in private.memory_snapshot()["segments"]:
            for block in segment["blocks"] if segment["device"] == self._device.index else ():
                frames = (frame for frame in block.get("frames", ()) if library_file(frame["filename"]) is None)
                if block["state"] == "active_allocated" and (frame := next(frames, None)):
                    lines[frame["filename"], frame["line"], frame["name"]] += block["size"]
        return lines
