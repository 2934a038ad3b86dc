"""Blocks: modules with their children included, and with repeats under one name, such as `layers.*.mlp`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

_NEARLY_ALL = 0.9
#: Ancestors below this depth get no block, since their names would take the square of the depth in memory.
_DEEPEST_BLOCK = 32


class BlockGroup(NamedTuple):
    name: str
    #: How many modules the name stands for.
    repeats: int
    #: The sum over those modules and their descendants.
    total: float


def with_ancestors(module_name: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    parts = module_name.split(".", _DEEPEST_BLOCK)
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def parent_of(module_name: str) -> str:
    """`a.b.c` gives `a.b`, and `a` gives an empty name."""
    return ".".join(module_name.split(".", _DEEPEST_BLOCK)[:-1])


def shortened(module_name: str, length: int) -> str:
    """The start is kept, so that the module stays under its ancestors, and so is the end, which tells it apart."""
    half = (length - 1) // 2
    return module_name if len(module_name) <= length else f"{module_name[:half]}~{module_name[-half:]}"


def with_children_included(own: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Each module's own figure plus its descendants'. A container that is never called gets an entry too."""
    totals: dict[str, float] = defaultdict(float)
    for name, value in own:
        for holder in with_ancestors(name):
            totals[holder] += value
    return dict(totals)


def shared_names(names: Collection[str], classes: Mapping[str, str]) -> dict[str, str]:
    """The name of each module's block. Numbered siblings of one class share theirs.

    The layers of a `Sequential` are numbered too. A `Linear` and a `ReLU` are not repeats, so they keep their numbers.
    """
    classes_under: dict[str, list[str]] = defaultdict(list)
    for name in names:
        parent, _, last = name.rpartition(".")
        if last.isdecimal():
            classes_under[parent].append(classes.get(name, ""))
    repeating = {parent for parent, found in classes_under.items() if len(found) > 1 and len(set(found)) == 1}

    def shared(parts: list[str]) -> str:
        return ".".join("*" if p.isdecimal() and ".".join(parts[:i]) in repeating else p for i, p in enumerate(parts))

    return {name: shared(name.split(".", _DEEPEST_BLOCK)) for name in names}


def group_repeats(totals: Mapping[str, float], classes: Mapping[str, str]) -> list[BlockGroup]:
    """Repeated modules become one block. The largest comes first, and a parent before its child."""
    members: dict[str, list[float]] = defaultdict(list)
    for name, block in shared_names(totals, classes).items():
        members[block].append(totals[name])
    blocks = [BlockGroup(name, len(found), sum(found)) for name, found in members.items()]
    return sorted(blocks, key=lambda block: (-block.total, block.name.count(".")))


def worth_showing(totals: Mapping[str, float], count: int) -> list[str]:
    """The largest blocks, without those that only wrap the whole model or another block, as `layers` does."""
    everything = sum(total for name, total in totals.items() if "." not in name)
    wrappers = {
        parent
        for name, total in totals.items()
        if (parent := parent_of(name)) in totals and not parent.endswith("*")
        if total >= _NEARLY_ALL * totals[parent] or totals[parent] >= _NEARLY_ALL * everything
    }
    return sorted((name for name in totals if totals[name] and name not in wrappers), key=lambda n: -totals[n])[:count]
