"""The pieces of work in a trace, which are kernels and copies on a GPU or operators on a CPU.

Each moment is charged to exactly one piece, or to idle time, so that the parts add up to the whole.
"""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from operator import attrgetter, itemgetter

from lightning_gpustats._format.blocks import BETWEEN_STEPS, COMPILED, EARLIER, OPTIMIZER, OUTSIDE_MODULES
from lightning_gpustats._format.schema import TIME_KINDS, TimeKind
from lightning_gpustats._profile.calls import Calls, HostCall, ModuleChanges
from lightning_gpustats._profile.events import Events, HostRange, kernel_kind


@dataclass(slots=True)
class Piece:
    start: float
    end: float
    kind: TimeKind
    #: The name of the kernel, the copy, the collective or, on a CPU, the operator.
    name: str
    #: None where the launch is not in the trace.
    call: HostCall | None
    #: A module's name, or a stand-in such as "(optimizer)".
    place: str = OUTSIDE_MODULES
    bytes: int = 0
    #: Whether it is an operator that a DataLoader ran on the host.
    is_loading: bool = False
    #: The microseconds that are charged to this piece. Time that pieces share is charged to only one of them.
    own: float = 0.0
    #: How long nothing at all was running just before this piece started.
    idle_before: float = 0.0


class Steps:
    """The steps' ranges on the host. Work belongs to the step that launched it, whenever it runs."""

    def __init__(self, ranges: list[HostRange]) -> None:
        self._ranges = sorted(ranges, key=lambda step: step.start)
        self._starts = [step.start for step in self._ranges]
        #: Every start and end, in order.
        self.edges = sorted(edge for step in ranges for edge in (step.start, step.end))
        self._with_work: set[int] = set()

    @property
    def count(self) -> int:
        """How many steps had work. This leaves out the empty last step of a profiler that stops on a boundary."""
        return len(self._with_work)

    def number_at(self, time: float) -> int:
        return bisect.bisect_right(self._starts, time) - 1

    def is_between(self, time: float) -> bool:
        """Whether `time` lies outside every step. Always False in a trace with no steps."""
        number = self.number_at(time)
        return bool(self._ranges) and (number < 0 or time > self._ranges[number].end)

    def has_work_at(self, time: float) -> bool:
        number = self.number_at(time)
        return number in self._with_work and time <= self._ranges[number].end

    def place(self, call: HostCall, time: float, *, is_work: bool = True) -> str:
        """Returns the `Piece.place` of a call. With `is_work`, it also marks the call's step as one that had work."""
        if self.is_between(time):
            return BETWEEN_STEPS
        if self._ranges and is_work:
            self._with_work.add(self.number_at(time))
        if call.module:
            return call.module
        if call.node is None and time >= call.update_from:
            return OPTIMIZER
        return COMPILED if call.is_compiled else OUTSIDE_MODULES


def device_work(events: Events, calls: Calls, steps: Steps) -> list[Piece]:
    launches = {launch.correlation: (launch, call) for launch, call in calls.around if launch.correlation is not None}
    pieces = []
    for event in events.device:
        launch, call = launches.get(event.correlation, (None, None))
        is_earlier = call is None and bool(launches)  # A trace of the device alone has no launches at all.
        kind = "copies" if event.is_copy else kernel_kind(event.name)
        if kind not in ("copies", "communication"):
            if call is not None and call.kind != "other_kernels":
                kind = call.kind
            elif is_earlier:
                kind = "other_kernels"
        piece = Piece(
            event.start, event.end, kind, event.name, call, EARLIER if is_earlier else OUTSIDE_MODULES, event.bytes
        )
        if launch is not None and call is not None:
            piece.place = steps.place(call, launch.start)
        pieces.append(piece)
    return pieces


def fetches_of(events: Events) -> list[HostRange]:
    """The loader's spans, in order. One inside another, or on a thread beside the steps, holds nothing up by itself."""
    threads = {step.thread for step in events.steps}
    fetches: list[HostRange] = []
    for span in sorted(events.loader_spans, key=attrgetter("start")):
        if (not threads or span.thread in threads) and (not fetches or span.start >= fetches[-1].end):
            fetches.append(span)
    return fetches


def host_work(calls: Calls, steps: Steps, fetches: list[HostRange]) -> list[Piece]:
    """The operators from the model's first one on. As on a GPU, the wait for the first batch is left out."""
    fetch_edges = [edge for fetch in fetches for edge in (fetch.start, fetch.end)]
    pieces = []
    for start, end, call in sorted(calls.own_times, key=itemgetter(0)):
        name = "compiled code" if call.operator is None else call.operator.name
        kind: TimeKind = call.kind
        if name == "aten::copy_":
            kind = "copies"
        elif name.startswith(("c10d::", "_c10d_functional::")):
            kind = "communication"
        is_loading = bisect.bisect_right(fetch_edges, start) % 2 == 1
        place = steps.place(call, start, is_work=not is_loading)
        pieces.append(Piece(start, end, kind, name, call, place, is_loading=is_loading))
    return list(dropwhile(attrgetter("is_loading"), pieces)) or pieces


def host_collectives(events: Events, start: float, end: float) -> list[Piece]:
    """Gloo's collectives, clipped to the span from `start` to `end`."""
    return [
        Piece(max(start, host.start), min(end, host.end), "communication", host.name, HostCall(host, operator=host))
        for host in events.host_collectives
        if host.start < end and host.end > start
    ]


_RANKS = {kind: rank for rank, kind in enumerate(TIME_KINDS)}


def settle_overlaps(pieces: list[Piece]) -> None:
    """Sort the pieces by start, and set their `own` and `idle_before`.

    Where pieces overlap, the time goes to the kind that is earlier in `TIME_KINDS`, and then to the older piece.
    """
    pieces.sort(key=attrgetter("start"))
    running: list[tuple[int, int, Piece]] = []
    now = busy_until = pieces[0].start
    for number, piece in enumerate(pieces):
        _give_out(running, now, piece.start)
        now = piece.start
        piece.idle_before, busy_until = max(0.0, now - busy_until), max(busy_until, piece.end)
        heapq.heappush(running, (_RANKS[piece.kind], number, piece))
    _give_out(running, now, float("inf"))


def _give_out(running: list[tuple[int, int, Piece]], now: float, until: float) -> None:
    while running and now < until:
        owner = running[0][2]
        if owner.end > now:
            end = min(owner.end, until)
            owner.own += end - now
            now = end
        if owner.end <= until:
            heapq.heappop(running)


def idle_by_place(pieces: list[Piece], calls: Calls, steps: Steps) -> dict[str, float]:
    """Charges each idle gap to the modules that the host was running meanwhile. Call it after `settle_overlaps`."""
    idle: defaultdict[str, float] = defaultdict(float)
    for piece in pieces:
        if not piece.idle_before:
            continue
        since = asked = piece.start - piece.idle_before
        host = None if piece.call is None else piece.call.range
        if host is not None and host.start > since:
            asked = min(host.start, piece.start)
            # Time in Python outside any module is charged to the optimizer if the next operator is the optimizer's.
            outside = piece.place if piece.place.startswith("(") and piece.place != BETWEEN_STEPS else OUTSIDE_MODULES
            for module, time in _stretches(since, asked, calls.module_changes[host.thread], steps):
                idle[module or outside] += time
        # Where the host was before a kernel with no launch is not known, and the gap is no part of that kernel's work.
        idle[OUTSIDE_MODULES if piece.place == EARLIER else piece.place] += piece.start - asked
    return idle


def _stretches(start: float, end: float, changes: ModuleChanges, steps: Steps) -> Iterator[tuple[str, float]]:
    """Where one thread was from `start` to `end`, and for how long. The name is empty outside any module."""
    cuts = sorted((start, *_within(changes.times, start, end), *_within(steps.edges, start, end), end))
    for since, until in pairwise(cuts):
        middle = (since + until) / 2
        yield BETWEEN_STEPS if steps.is_between(middle) else changes.module_at(middle), until - since


def _within(times: list[float], start: float, end: float) -> list[float]:
    return times[bisect.bisect_right(times, start) : bisect.bisect_left(times, end)]
