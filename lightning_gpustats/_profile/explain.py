"""From a trace file to its `Profile`: the record that the time tracer stores and the report reads."""

import contextlib
import gc
import os
from collections.abc import Iterator, Mapping

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import EARLIER
from lightning_gpustats._format.schema import TIME_KINDS, Profile
from lightning_gpustats._profile.calls import CallNesting
from lightning_gpustats._profile.events import Events, OnProgress, TraceError, load_events
from lightning_gpustats._profile.tables import find_causes, module_rows, ms, operator_rows
from lightning_gpustats._profile.work import (
    Piece,
    Steps,
    device_work,
    fetches_of,
    host_collectives,
    host_work,
    idle_by_place,
    settle_overlaps,
)

# The last few kernels may still be queued as a profiler stops.
_TOLERATED_LOSS = 0.05


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Pauses collection, as each full pass visits every object and would make reading a trace a third slower."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collector_paused()
def explain_trace(
    path: str | os.PathLike[str],
    *,
    blocks: Mapping[str, str] | None = None,
    is_from_gpu: bool = False,
    on_progress: OnProgress | None = None,
) -> Profile:
    """Reads a trace and divides its time by kind, module and operator. Raises `TraceError` if it cannot.

    Args:
        path: The trace, plain or gzipped.
        blocks: The shared name of each module that is repeated.
        is_from_gpu: Whether the work is known to have run on a GPU, so that a trace with no kernels is an error.
        on_progress: Called after each MiB with the fraction of the file read. The analysis runs after the last call.
    """
    events = load_events(path, on_progress)
    launches = [call for call in events.driver_calls if "Launch" in call.name and "Host" not in call.name]
    has_kernels = any(not event.is_copy for event in events.device)
    if (launches or is_from_gpu) and not has_kernels:
        raise TraceError(
            "holds none of the GPU's kernels, so it cannot tell work from idling. The profiler gets none under another "
            "tool such as nsys, under WSL2, where the driver keeps profiling for administrators, or after a "
            "profile of the CPU alone that came before CUDA started"
        )
    is_on_gpu = bool(events.device)
    calls, steps = CallNesting(events, with_own_times=not is_on_gpu).run(), Steps(events.steps)
    pieces = device_work(events, calls, steps) if is_on_gpu else host_work(calls, steps, fetches_of(events))
    start, end = min((piece.start for piece in pieces), default=0.0), max((piece.end for piece in pieces), default=0.0)
    if end - start < 1e-3:
        raise TraceError("holds no timed operators or kernels of torch.profiler")
    pieces += host_collectives(events, start, end)
    settle_overlaps(pieces)

    kinds = dict.fromkeys(TIME_KINDS, 0.0)
    for piece in pieces:
        kinds[piece.kind] += piece.own
    kinds["idle"] = max(0.0, end - start - sum(kinds.values()))
    blocks = {**calls.blocks, **(blocks or {})}
    arrived = {event.correlation for event in events.device}
    lost_share = sum(launch.correlation not in arrived for launch in launches) / max(len(launches), 1)
    return Profile(
        is_on_gpu=is_on_gpu,
        device=_device_name(events),
        steps=steps.count or None,
        span_ms=ms(end - start),
        kinds_ms={kind: ms(time) for kind, time in kinds.items()},
        modules=module_rows(pieces, idle_by_place(pieces, calls, steps), blocks, is_on_gpu=is_on_gpu),
        operators=operator_rows(pieces, blocks, is_on_gpu=is_on_gpu),
        causes=find_causes(pieces, events, calls, steps, blocks),
        is_complete=lost_share <= _TOLERATED_LOSS,
        limits=_limits(events, pieces, lost_share),
    )


def _device_name(events: Events) -> str | None:
    cards = events.header.get("deviceProperties")
    used = [
        card.get("name")
        for card in (cards if isinstance(cards, list) else [])
        if isinstance(card, dict) and isinstance(card.get("id"), int) and card["id"] in events.device_indices
    ]
    return used[0] if used and isinstance(used[0], str) else None


def _limits(events: Events, pieces: list[Piece], lost_share: float) -> list[str]:
    """What the reader should know before trusting the figures."""
    limits = []
    if not events.device and events.header.get("deviceProperties"):
        limits.append(
            "The trace holds no GPU events, so these are the host's times. If the model ran on a GPU, they say nothing "
            "about it: profile with ProfilerActivity.CUDA."
        )
    if lost_share > _TOLERATED_LOSS:
        limits.append(
            f"{units.percent(lost_share)} of the launched kernels are missing from the trace, as when the profiler's "
            "buffers fill up, so idle time is overstated. Trace fewer steps."
        )
    if sum(piece.own for piece in pieces if piece.place == EARLIER) > 0.01 * sum(piece.own for piece in pieces):
        limits.append(
            "Some work was launched before the trace began, so its modules and operators are not known. It has a row "
            "of its own, but any collective in it counts as communication."
        )
    if len(events.device_indices - {None}) > 1:
        limits.append("The trace covers several GPUs. A moment counts as idle only if all of them were.")
    if events.damaged:
        limits.append(f"Left out {units.counted(events.damaged, 'damaged event')}.")
    return limits
