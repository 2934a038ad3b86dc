"""A fallback is a monitor that `GPUSTATS=1` added. It runs only where the script has no monitor of its class."""

from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import TypeVar

_Monitor = TypeVar("_Monitor")

# An attribute, since it must survive the pickling of callbacks for spawned workers.
_MARK = "_saved_as"


def as_fallback(monitor: _Monitor, saved_as: type) -> _Monitor:
    """`saved_as` is the `Callback` of the script's own Lightning."""
    setattr(monitor, _MARK, saved_as)
    return monitor


def stand_in_for_saving(monitor: object) -> type | None:
    """The class that a fallback is pickled as, unless it is on its way to a worker. None for any other monitor.

    Lightning adds fallbacks to the script's own list of callbacks, which the script may save with its model. What it
    saves must load where this package is missing.
    """
    return getattr(monitor, _MARK, None) if get_spawning_popen() is None else None


def without_needless_fallbacks(monitors: Sequence[_Monitor]) -> list[_Monitor]:
    own = [monitor for monitor in monitors if not hasattr(monitor, _MARK)]
    kept: list[_Monitor] = []
    for monitor in monitors:
        if not (hasattr(monitor, _MARK) and any(isinstance(other, type(monitor)) for other in (*own, *kept))):
            kept.append(monitor)
    return kept
