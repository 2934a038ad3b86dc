"""Puts each gap between pieces of work down to what the host was doing meanwhile."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from lightning_gpustats._format.profile import BETWEEN_STEPS, OUTSIDE_MODULES
from lightning_gpustats._profile.calls import Calls, ModuleChanges
from lightning_gpustats._profile.work import Piece, Steps


def idle_by_place(pieces: list[Piece], calls: Calls, steps: Steps) -> dict[str, float]:
    """Microseconds. The pieces' overlaps must be settled."""
    idle: defaultdict[str, float] = defaultdict(float)
    for piece in pieces:
        if not piece.idle_before:
            continue
        since = asked = piece.start - piece.idle_before
        host = None if piece.call is None else piece.call.range
        if host is not None and host.start > since:
            asked = min(host.start, piece.start)
            # Python between operators outside any module belongs to the optimizer if the next operator does.
            outside = piece.place if piece.place.startswith("(") and piece.place != BETWEEN_STEPS else OUTSIDE_MODULES
            for module, time in _stretches(since, asked, calls.module_changes[host.thread], steps):
                idle[module or outside] += time
        idle[piece.place] += piece.start - asked
    return idle


def _stretches(start: float, end: float, changes: ModuleChanges, steps: Steps) -> Iterator[tuple[str, float]]:
    """Where one thread was from `start` to `end`, and for how long. The name is empty outside any module."""
    cuts = sorted((start, *_within(changes.times, start, end), *_within(steps.edges, start, end), end))
    for since, until in pairwise(cuts):
        middle = (since + until) / 2
        yield BETWEEN_STEPS if steps.is_between(middle) else changes.module_at(middle), until - since


def _within(times: list[float], start: float, end: float) -> list[float]:
    return times[bisect.bisect_right(times, start) : bisect.bisect_left(times, end)]
