"""Adds up the pieces of work by module and by operator."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_gpustats._format.blocks import with_ancestors
from lightning_gpustats._format.profile import COMMUNICATION
from lightning_gpustats._profile import names
from lightning_gpustats._profile.shapes import TracedProduct
from lightning_gpustats._profile.work import Piece

Row = dict[str, Any]

_MOST_MODULES = 2_000
_MOST_OPERATORS = 50
_MOST_SHAPES = 8


def ms(microseconds: float) -> float:
    return round(microseconds / 1e3, 6)


@dataclass
class _ModuleSum:
    forward: float = 0.0
    backward: float = 0.0
    members: set[str] = field(default_factory=set)
    #: These leave out the children.
    parts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    launches: int = 0


def module_rows(
    pieces: Iterable[Piece], idle: Mapping[str, float], blocks: Mapping[str, str], *, is_on_gpu: bool
) -> list[Row]:
    """`blocks` gives the shared name of modules that are repeated. The slowest module comes first."""
    own: defaultdict[str, _ModuleSum] = defaultdict(_ModuleSum)
    for place, time in idle.items():
        own[place].parts["idle"] = time
    for piece in pieces:
        # The module that happens to fill a bucket of gradients is not the cause of its exchange.
        module, call = own[COMMUNICATION if piece.kind == "communication" else piece.place], piece.call
        if call is not None and call.node is not None:
            module.backward += piece.own
        else:
            module.forward += piece.own
        is_recomputed = call is not None and call.is_recomputed and piece.kind not in ("communication", "copies")
        module.parts["recomputation" if is_recomputed else piece.kind] += piece.own
        module.launches += is_on_gpu and call is not None and not piece.name.startswith("gloo:")
    grouped: defaultdict[str, _ModuleSum] = defaultdict(_ModuleSum)
    for name, module in own.items():
        for ancestor in with_ancestors(name):
            total = grouped[blocks.get(ancestor, ancestor)]
            total.forward += module.forward
            total.backward += module.backward
            total.members.add(ancestor)
        total = grouped[blocks.get(name, name)]
        total.launches += module.launches
        for part, time in module.parts.items():
            total.parts[part] += time
    slowest = sorted(grouped.items(), key=lambda entry: (-round(entry[1].forward + entry[1].backward, 3), entry[0]))
    return [
        {
            "name": name,
            "count": len(module.members),
            "forward_ms": ms(module.forward),
            "backward_ms": ms(module.backward),
            "own_ms": {part: ms(time) for part, time in module.parts.items() if time},
            "own_launches": module.launches,
        }
        for name, module in slowest[:_MOST_MODULES]
        if module.forward or module.backward or module.launches or any(module.parts.values())
    ]


@dataclass
class _OperatorSum:
    #: The calls' ranges by their ids, since one call may launch several kernels.
    products: dict[int, TracedProduct | None] = field(default_factory=dict)
    time: float = 0.0
    places: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def figures(self) -> Row:
        row: Row = {"calls": len(self.products), "ms": ms(self.time)}
        if self.time > 1e-3 and all(self.products.values()):
            row["tflops"] = sum(product.flops for product in self.products.values() if product) / self.time / 1e6
        return row


def operator_rows(pieces: Iterable[Piece], blocks: Mapping[str, str], *, is_on_gpu: bool) -> list[Row]:
    """The slowest operators, with their kernels' time, overlaps included. A kernel with none stands for itself."""
    by_shapes: defaultdict[str, defaultdict[tuple[str, str], _OperatorSum]] = defaultdict(
        lambda: defaultdict(_OperatorSum)
    )
    kinds: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for piece in pieces:
        host = None if piece.call is None else piece.call.operator
        if host is None or (is_on_gpu and names.is_compiled_region(host.name)):
            name, shapes, product, identity = names.short_kernel_name(piece.name), "", None, id(piece)
        else:
            name, shapes, product, identity = host.name, host.shapes, host.product, id(host)
        operator = by_shapes[name][shapes, product.dtype if product else ""]
        operator.products[identity] = product
        # Collectives mostly wait, several at a time, so only their exposed time means anything.
        time = piece.own if piece.kind == "communication" else piece.end - piece.start
        operator.time += time
        operator.places[blocks.get(piece.place, piece.place)] += time
        kinds[name][piece.kind] += round(1e3 * time)
    slowest = sorted(by_shapes, key=lambda name: -kinds[name].total())[:_MOST_OPERATORS]
    return [_operator_row(name, kinds[name].most_common(1)[0][0], by_shapes[name], is_on_gpu) for name in slowest]


def _operator_row(name: str, kind: str, by_shapes: Mapping[tuple[str, str], _OperatorSum], is_on_gpu: bool) -> Row:
    total = _OperatorSum()
    variants: list[Row] = []
    for (shapes, dtype), operator in sorted(by_shapes.items(), key=lambda entry: -entry[1].time):
        total.products.update(operator.products)
        total.time += operator.time
        if len(variants) < _MOST_SHAPES:
            row = {"shapes": shapes, "module": max(operator.places, key=operator.places.__getitem__)}
            sizes = {size for product in operator.products.values() if product for size in product.misaligned}
            extras = {"dtype": dtype, "misaligned": sorted(sizes) if is_on_gpu else []} if dtype else {}
            variants.append({**row, **operator.figures(), **extras})
    return {"name": name, "kind": kind, **total.figures(), "by_shapes": variants}
