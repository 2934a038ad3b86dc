"""Adds up the pieces of work by module, by operator, and by known cause of slowness."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from lightning_gpustats._format.blocks import (
    BETWEEN_STEPS,
    COMMUNICATION,
    EARLIER,
    ELSEWHERE,
    OUTSIDE_MODULES,
    with_ancestors,
)
from lightning_gpustats._format.schema import Cause, Causes, ModuleTime, OperatorShapes, OperatorTime, TimeKind
from lightning_gpustats._profile.calls import Calls, HostCall
from lightning_gpustats._profile.events import (
    LOADER_MARK,
    DriverCall,
    Events,
    is_compiled_region,
    is_fusable,
    is_wait,
    short_kernel_name,
)
from lightning_gpustats._profile.formulas import TracedMatmul
from lightning_gpustats._profile.work import Piece, Steps, fetches_of

_MOST_MODULES = 2_000
_MOST_OPERATORS = 50
_MOST_SHAPES = 8
_MOST_PLACES = 20
#: The report treats these apart, so they always keep their rows.
_STAND_INS = (BETWEEN_STEPS, COMMUNICATION, EARLIER)


def ms(microseconds: float) -> float:
    return round(microseconds / 1e3, 6)


# By module


@dataclass
class _ModuleSum:
    forward: float = 0.0
    backward: float = 0.0
    members: set[str] = field(default_factory=set)
    #: `parts` and `launches` exclude the module's children.
    parts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    launches: int = 0

    def add_passes(self, other: "_ModuleSum") -> None:
        self.forward += other.forward
        self.backward += other.backward

    def add_own(self, other: "_ModuleSum") -> None:
        self.launches += other.launches
        for part, time in other.parts.items():
            self.parts[part] += time


def module_rows(
    pieces: Iterable[Piece], idle: Mapping[str, float], blocks: Mapping[str, str], *, is_on_gpu: bool
) -> list[ModuleTime]:
    """One row for each module, slowest first. Repeated modules share a row, under the name that `blocks` gives."""
    own: defaultdict[str, _ModuleSum] = defaultdict(_ModuleSum)
    for place, time in idle.items():
        own[place].parts["idle"] = time
    for piece in pieces:
        # Communication gets its own row: the module that happens to fill a gradient bucket did not cause the exchange.
        is_exchange = piece.kind == "communication" and piece.place != BETWEEN_STEPS
        module, call = own[COMMUNICATION if is_exchange else piece.place], piece.call
        if call is not None and call.node is not None:
            module.backward += piece.own
        else:
            module.forward += piece.own
        is_recomputed = call is not None and call.is_recomputed and piece.kind not in ("communication", "copies")
        module.parts["loading" if piece.is_loading else "recomputation" if is_recomputed else piece.kind] += piece.own
        module.launches += is_on_gpu and call is not None and not piece.name.startswith("gloo:")
    grouped: defaultdict[str, _ModuleSum] = defaultdict(_ModuleSum)
    for name, module in own.items():
        for ancestor in with_ancestors(name):
            total = grouped[blocks.get(ancestor, ancestor)]
            total.add_passes(module)
            total.members.add(ancestor)
        grouped[blocks.get(name, name)].add_own(module)
    slowest = sorted(grouped.items(), key=lambda entry: (-round(entry[1].forward + entry[1].backward, 3), entry[0]))
    # A module that gets no row counts as its nearest ancestor's own time, so that the rows still add up.
    kept = {name: module for rank, (name, module) in enumerate(slowest) if rank < _MOST_MODULES or name in _STAND_INS}
    for name, module in (entry for entry in slowest if entry[0] not in kept):
        holder = next(filter(kept.__contains__, reversed(with_ancestors(name))), ELSEWHERE)
        kept.setdefault(holder, _ModuleSum()).add_own(module)
        if "." not in name:
            kept[holder].add_passes(module)
    return [
        ModuleTime(
            name=name,
            count=len(module.members) or 1,
            forward_ms=ms(module.forward),
            backward_ms=ms(module.backward),
            own_ms={part: ms(time) for part, time in module.parts.items() if time},
            own_launches=module.launches,
        )
        for name, module in kept.items()
        if module.forward or module.backward or module.launches or any(module.parts.values())
    ]


# By operator

#: The shapes, the dtype, and whether the calls lie between steps, where the report scales times by another factor.
_Shapes = tuple[str, str, bool]


@dataclass
class _OperatorSum:
    #: Each call's matmul, if it is one, by the id of the call's range. One call may launch several kernels.
    calls: dict[int, TracedMatmul | None] = field(default_factory=dict)
    #: How long its kernels ran, which gives its rate, and the part of that which is charged to no other work.
    time: float = 0.0
    own: float = 0.0
    places: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def tflops(self) -> float | None:
        if self.time > 1e-3 and all(self.calls.values()):
            return sum(matmul.flops for matmul in self.calls.values() if matmul) / self.time / 1e6
        return None


def operator_rows(pieces: Iterable[Piece], blocks: Mapping[str, str], *, is_on_gpu: bool) -> list[OperatorTime]:
    """The slowest operators. A kernel with no operator has its own row, and all that predates the trace has one."""
    by_shapes: defaultdict[str, defaultdict[_Shapes, _OperatorSum]] = defaultdict(lambda: defaultdict(_OperatorSum))
    kinds: defaultdict[str, Counter[TimeKind]] = defaultdict(Counter)
    for piece in pieces:
        host = None if piece.call is None else piece.call.operator
        if piece.place == EARLIER and piece.kind != "communication":
            name, shapes, matmul, identity = EARLIER, "", None, id(piece)
        elif host is None or (is_on_gpu and is_compiled_region(host.name)):
            name, shapes, matmul, identity = short_kernel_name(piece.name), "", None, id(piece)
        else:
            name, shapes, matmul, identity = host.name, host.shapes, host.matmul, id(host)
        operator = by_shapes[name][shapes, matmul.dtype if matmul else "", piece.place == BETWEEN_STEPS]
        operator.calls[identity] = matmul
        operator.time += piece.end - piece.start
        operator.own += piece.own
        operator.places[blocks.get(piece.place, piece.place)] += piece.own
        kinds[name][piece.kind] += round(1e3 * piece.own)
    slowest = sorted(by_shapes, key=lambda name: -kinds[name].total())[:_MOST_OPERATORS]
    return [_operator_row(name, kinds[name].most_common(1)[0][0], by_shapes[name], is_on_gpu) for name in slowest]


def _operator_row(
    name: str, kind: TimeKind, by_shapes: Mapping[_Shapes, _OperatorSum], is_on_gpu: bool
) -> OperatorTime:
    total = _OperatorSum()
    rows: list[OperatorShapes] = []
    for (shapes, dtype, _), operator in sorted(by_shapes.items(), key=lambda entry: -entry[1].own):
        total.calls.update(operator.calls)
        total.time += operator.time
        total.own += operator.own
        if len(rows) < _MOST_SHAPES:
            module = max(operator.places, key=operator.places.__getitem__)
            row = OperatorShapes(
                shapes=shapes, module=module, calls=len(operator.calls), ms=ms(operator.own), tflops=operator.tflops
            )
            if dtype:
                sizes = {size for matmul in operator.calls.values() if matmul for size in matmul.misaligned}
                row.dtype, row.misaligned = dtype, sorted(sizes) if is_on_gpu else []
            rows.append(row)
    between_steps = sum(operator.own for (*_, is_between), operator in by_shapes.items() if is_between)
    return OperatorTime(
        name=name,
        kind=kind,
        calls=len(total.calls),
        ms=ms(total.own),
        between_steps_ms=ms(between_steps),
        tflops=total.tflops,
        by_shapes=rows,
    )


# By cause. The report's rules decide how much of each is too much.


class _Case(NamedTuple):
    place: str
    #: A detail that splits the place's row, such as a collective's name or a copy's direction.
    what: str
    time: float
    #: The part of that time that a fix could take away.
    avoidable: float
    bytes: int = 0


def find_causes(pieces: list[Piece], events: Events, calls: Calls, steps: Steps, blocks: Mapping[str, str]) -> Causes:
    """Finds the known causes of slowness. `pieces` must have been through `settle_overlaps`."""
    return Causes(
        pageable_copies=_cause_rows(_pageable_copies(pieces), blocks),
        communication=_cause_rows(_communication(pieces), blocks),
        unfused_kernels=_cause_rows(_unfused_kernels(pieces), blocks),
        unfused_attention=_cause_rows(_unfused_attention(pieces), blocks),
        syncs=_cause_rows(_syncs(events, calls, steps), blocks),
        loading=_cause_rows(_loading(pieces, events, steps), blocks),
    )


def _cause_rows(cases: Iterator[_Case], blocks: Mapping[str, str]) -> list[Cause]:
    """The worst places, and then one row for all the others, so that the rows add up."""
    by_place: defaultdict[tuple[str, str], list[_Case]] = defaultdict(list)
    for case in cases:
        by_place[blocks.get(case.place, case.place), case.what].append(case)
    worst = sorted(by_place.items(), key=lambda entry: -sum(case.avoidable for case in entry[1]))
    if rest := [case for _, group in worst[_MOST_PLACES:] for case in group]:
        worst[_MOST_PLACES:] = [((ELSEWHERE, ""), rest)]
    return [
        Cause(
            module=place,
            what=what,
            count=len(group),
            ms=ms(sum(case.time for case in group)),
            avoidable_ms=ms(sum(case.avoidable for case in group)),
            bytes=sum(case.bytes for case in group),
        )
        for (place, what), group in worst
    ]


def _pageable_copies(pieces: list[Piece]) -> Iterator[_Case]:
    for piece in pieces:
        if piece.kind == "copies" and "Pageable" in piece.name:
            direction = "from the GPU" if "DtoH" in piece.name else "to the GPU"
            yield _Case(piece.place, direction, piece.end - piece.start, piece.own, piece.bytes)


def _communication(pieces: list[Piece]) -> Iterator[_Case]:
    for piece in pieces:
        if piece.kind == "communication":
            operator = "" if piece.call is None or piece.call.operator is None else piece.call.operator.name
            is_named = operator.startswith(("nccl:", "gloo:"))
            what = operator if is_named else short_kernel_name(piece.name)
            yield _Case(piece.place, what, piece.end - piece.start, piece.own)


def _unfused_attention(pieces: list[Piece]) -> Iterator[_Case]:
    """A fused kernel still has to do the matmuls, so only the work between them counts as avoidable."""
    for piece in pieces:
        if piece.call is not None and piece.call.unfused_attention and piece.kind != "communication":
            yield _Case(
                piece.place, piece.call.unfused_attention, piece.own, 0.0 if piece.kind == "products" else piece.own
            )


def _unfused_kernels(pieces: list[Piece]) -> Iterator[_Case]:
    """Assumes that a compiler would fuse each unbroken run of small kernels into one, as slow as the run's longest."""
    run: list[Piece] = []
    for piece in pieces:
        if piece.kind in ("communication", "copies"):
            continue
        could_fuse = _could_fuse(piece)
        if run and not (could_fuse and _phase(piece) == _phase(run[-1])):
            yield from _all_but_longest(run)
            run = []
        if could_fuse:
            run.append(piece)
    yield from _all_but_longest(run)


def _could_fuse(piece: Piece) -> bool:
    call = piece.call
    if piece.kind != "other_kernels" or call is None or call.operator is None:
        return False
    return not call.is_compiled and not call.unfused_attention and is_fusable(piece.name)


def _phase(piece: Piece) -> tuple[bool, str]:
    """Kernels fuse only if this key is equal: across modules, but not across forward, backward or the optimizer."""
    is_backward = piece.call is not None and piece.call.node is not None
    return is_backward, piece.place if piece.place.startswith("(") else ""


def _all_but_longest(run: list[Piece]) -> Iterator[_Case]:
    longest = max(run, key=lambda piece: piece.own, default=None)
    return (_Case(piece.place, "", piece.own, 0.0 if piece is longest else piece.own) for piece in run)


def _loading(pieces: list[Piece], events: Events, steps: Steps) -> Iterator[_Case]:
    """The loader's spans between the first piece of work and the last, and how long the model waited in each.

    A GPU waits only while it has nothing queued. On a CPU the model waits throughout, even while the loader's own
    operators run.
    """
    gaps = [(piece.start - piece.idle_before, piece.start) for piece in pieces if piece.idle_before]
    last_end = max(piece.end for piece in pieces)
    for span in fetches_of(events):
        if not pieces[0].start <= span.start < pieces[-1].start:
            continue
        length = waited = min(span.end, last_end) - span.start
        if events.device:
            near = gaps[max(0, bisect.bisect(gaps, (span.start,)) - 1) : bisect.bisect(gaps, (span.end,))]
            waited = sum(max(0.0, min(end, span.end) - max(start, span.start)) for start, end in near)
        place = BETWEEN_STEPS if steps.is_between(span.start) else OUTSIDE_MODULES
        yield _Case(place, span.name.removeprefix(LOADER_MARK).partition(".")[0], length, waited)


def _syncs(events: Events, calls: Calls, steps: Steps) -> Iterator[_Case]:
    """The waits of threads that run operators, without the sync that the profiler makes as it stops."""
    threads = {host.thread for host in events.ranges if host.role != "annotation"}
    finished = max((host.end for host in events.ranges if host.role != "annotation"), default=0.0)
    for wait, call, time in _waits(events, calls):
        is_profilers = "DeviceSynchronize" in wait.name and wait.start >= finished and not steps.has_work_at(wait.start)
        if wait.thread in threads and not is_profilers:
            yield _Case(steps.place(call, wait.start, is_work=False), _waiter(call, wait.name), time, time)


def _waits(events: Events, calls: Calls) -> Iterator[tuple[DriverCall, HostCall, float]]:
    """Each wait's last driver call, what the host was running, and the wait's length.

    A copy to pageable memory blocks until it is done, even through an async call, and a copy from it may block too.
    Torch follows either with a sync of the stream, unless it is `non_blocking`. The copy and that sync are one wait.
    """
    copies = {copy.correlation: copy.name for copy in events.device if copy.is_copy and "Pageable" in copy.name}
    copies.pop(None, None)
    by_thread: defaultdict[object, list[tuple[DriverCall, HostCall]]] = defaultdict(list)
    for driver, call in calls.around:
        if is_wait(driver.name) or driver.correlation in copies:
            by_thread[driver.thread].append((driver, call))
    for in_order in by_thread.values():
        copying = 0.0
        for (driver, call), following in zip_longest(in_order, in_order[1:]):
            time, copying = copying + driver.end - driver.start, 0.0
            copy = copies.get(driver.correlation, "")
            is_last_in_operator = following is None or following[1] is not call or call.operator is None
            if copy and not is_last_in_operator and "StreamSynchronize" in following[0].name:
                copying = time
            elif is_wait(driver.name) or "DtoH" in copy:
                yield driver, call, time


def _waiter(call: HostCall, driver_call: str) -> str:
    name = driver_call if call.operator is None else call.operator.name
    return "aten::item" if name == "aten::_local_scalar_dense" else name
