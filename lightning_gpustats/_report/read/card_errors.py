"""Reads the errors that the cards reported during a run."""

import math
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._format import runfiles
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._report.read import fields
from lightning_gpustats._report.read.excerpt import read_tail

_MOST_BYTES = 2**20


class RecordedError(NamedTuple):
    error: CardError
    step: int
    #: The lowest rank that saw it. Rank zero sees all the cards of its node.
    rank: int = 0
    uuid: str = ""
    time: float = math.inf


def read_card_errors(paths_by_rank: dict[int, Path]) -> list[RecordedError]:
    """The first occurrence of each different error on each card, the earliest first."""
    found: dict[tuple[str, str, int | None], RecordedError] = {}
    for rank, path in paths_by_rank.items():
        for line in read_tail(path, _MOST_BYTES):
            record = runfiles.parse_record(line, path) or {}
            card, step, kind = (
                fields.integer(record.get("card")),
                fields.integer(record.get("step")),
                record.get("kind"),
            )
            if card is not None and step is not None and kind in ("ecc", "xid", "lost"):
                error, uuid = CardError(card, kind, fields.integer(record.get("xid"))), fields.text(record.get("uuid"))
                time = fields.number(record.get("time")) or math.inf
                found.setdefault((uuid, error.kind, error.xid), RecordedError(error, step, rank, uuid, time))
    return sorted(found.values(), key=lambda recorded: recorded.time)
