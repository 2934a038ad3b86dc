"""Recognises the package's metric keys, modern or legacy, however a spreadsheet or a logger's prefix changed them."""

import re
from functools import lru_cache
from typing import NamedTuple

from lightning_gpustats._format import keys as _metrics
from lightning_gpustats._format.profile import TIME_KINDS

_STAGE = re.compile(r"(val|test|predict)/(.*)", re.IGNORECASE)
_LONGEST_PREFIX = 100
_CARD = re.compile(r"(?:gpu|device_id:?\s*|gpu_id:?\s*)([0-9]{1,4})(/.*)", re.IGNORECASE)
_MODULE = re.compile(r"memory_by_module/(.+)_mib", re.IGNORECASE)


class ParsedKey(NamedTuple):
    #: From the key's prefix; None where it has none.
    stage: str | None
    #: The modern key without that prefix.
    name: str
    #: For a card's key, its CUDA index.
    card: int | None = None
    #: What a value is divided by to have the key's unit.
    divisor: float = 1


def _letters(key: str) -> str:
    """What is left of a key in any letter case, spacing or encoding of the degree sign."""
    return re.sub(r"[^a-z0-9/]", "", key.lower())


def _spellings() -> dict[str, str]:
    keys = [metric.key for metrics in _metrics.BY_CALLBACK.values() for metric in metrics]
    across_ranks = [
        key.format(metric=_metrics.short_name(metric))
        for key in keys
        if "{metric}" in key
        for metric in _metrics.ACROSS_RANKS
    ]
    keys = [key for key in keys if key != _metrics.BUCKET_SECONDS] + list(_metrics.BUCKET_KEYS.values())
    keys += [_metrics.STEP_TIME.format(kind=kind) for kind in TIME_KINDS]
    modern = {key: key for key in keys + across_ranks if "{metric}" not in key and "{name}" not in key}
    legacy = {old.replace("device_id: {i}", "gpu{i}"): new for new, old in _metrics.LEGACY_KEYS.items()}
    return {_letters(spelling): key for spelling, key in (modern | legacy).items()}


_SPELLINGS = _spellings()
_CALLBACK_BY_GROUP = {
    metric.key.partition("/")[0]: callback for callback, metrics in _metrics.BY_CALLBACK.items() for metric in metrics
}


@lru_cache(maxsize=4096)
def recognise(spelling: str) -> ParsedKey | None:
    """None for the user's own keys."""
    spelling = spelling.strip()
    # A logger's `prefix` is joined on with a hyphen.
    hyphens = re.finditer("-", spelling.partition("/")[0][:_LONGEST_PREFIX])
    return next(filter(None, (_recognise(spelling[start:]) for start in (0, *(h.end() for h in hyphens)))), None)


def _recognise(spelling: str) -> ParsedKey | None:
    stage = None
    if staged := _STAGE.fullmatch(spelling):
        stage, spelling = staged[1].lower(), staged[2]
    if card := _CARD.fullmatch(spelling):
        key = _SPELLINGS.get(_letters("gpu{i}" + card[2]))
        return ParsedKey(stage, key.format(i=int(card[1])), int(card[1])) if key else None
    if module := _MODULE.fullmatch(spelling):
        return ParsedKey(stage, _metrics.MODULE_MEMORY.format(name=module[1]))
    if re.match(r"embedding/.+/(rows|active_rows|weight_mib|all_slots_mib)$", spelling):
        return ParsedKey(stage, spelling)
    key = _SPELLINGS.get(_letters(spelling))
    return ParsedKey(stage, key) if key and "{i}" not in key else None


def module_of(key: str) -> str | None:
    """The module that a `memory_by_module/` key is about."""
    module = _MODULE.fullmatch(key)
    return module[1] if module else None


def callback_of(key: str) -> str | None:
    """The callback that logs a modern key. The part before the slash, without a card's number, tells them apart."""
    return _CALLBACK_BY_GROUP.get(re.sub(r"[0-9]+$", "{i}", key.partition("/")[0]))
