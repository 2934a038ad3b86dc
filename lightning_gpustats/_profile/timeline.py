"""Gives each moment of a trace to one piece of work, so that the parts add up to the whole."""

import heapq
from operator import attrgetter

from lightning_gpustats._format.profile import TIME_KINDS
from lightning_gpustats._profile.work import Piece

_RANKS = {kind: rank for rank, kind in enumerate(TIME_KINDS)}


def settle_overlaps(pieces: list[Piece]) -> None:
    """Sort the pieces by start, and set their `own` and `idle_before`. The earlier kind wins, then the older."""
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
