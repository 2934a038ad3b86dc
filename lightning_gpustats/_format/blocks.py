"""Groups modules by name into blocks. A block includes its children, and repeats share one, as in `layers.*.mlp`."""

import ntpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

#: The ranges that the time tracer adds to a trace. The first is torch's own name, which other tools know.
STEP_MARK = "ProfilerStep#"
MODULE_MARK = "module: "

#: Placeholders for the module's name, for work that belongs to no module.
OPTIMIZER = "(optimizer)"
BETWEEN_STEPS = "(between steps)"
COMPILED = "(compiled code)"
COMMUNICATION = "(communication)"
EARLIER = "(launched before the trace)"
OUTSIDE_MODULES = "(outside modules)"
#: The row for all the places that a list had no room for.
ELSEWHERE = "(elsewhere)"

_NEARLY_ALL = 0.9
#: This is below 1 because stages, as in ConvNeXt, repeat too, and weigh only a little more than the blocks inside them.
_NEARLY_AS_HEAVY = 0.8
#: Ancestors deeper than this get no block, since the memory for their names grows with the square of the depth.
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


def is_numbered(module_name: str) -> bool:
    """Only the items of a `ModuleList` or a `Sequential`, which have numbers for names, count as repeats."""
    return module_name.rpartition(".")[2].isdecimal()


def file_name(path: str) -> str:
    """A report gets shared, so it names the user's files without their folders, from whichever system they came."""
    return ntpath.basename(path)


def line_in_words(function: str, file: str, line: int | None) -> str:
    """Such as "find_label (data.py:12)"."""
    return f"{function} ({file}{'' if line is None else f':{line}'})"


def shortened(module_name: str, length: int) -> str:
    """Cuts out the middle of a long name. The start keeps the module under its ancestors, and the end identifies it."""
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
    """Maps each module's name to its block's. Numbered siblings of one class share a block, with `*` for the number.

    The layers of a `Sequential` are numbered too. A `Linear` and a `ReLU` are not repeats, so they keep their numbers.
    """
    classes_under: dict[str, list[str]] = defaultdict(list)
    for name in filter(is_numbered, names):
        classes_under[name.rpartition(".")[0]].append(classes.get(name, ""))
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


def heaviest_repeats(classes: Mapping[str, object], weights: Mapping[str, int]) -> list[list[str]]:
    """The modules of the repeated class that weighs the most, and those of each class that weighs nearly as much.

    `classes` holds numbered modules, parents first. Unlike a block's members, these repeats need not be siblings.
    """
    by_class: dict[object, list[str]] = defaultdict(list)
    for name, kind in classes.items():
        if not any(name.startswith(f"{outer}.") for outer in by_class[kind][-1:]):
            by_class[kind].append(name)
    repeats = [(names, sum(weights[name] for name in names)) for names in by_class.values() if len(names) > 1]
    most = max((weight for _, weight in repeats), default=0)
    return [names for names, weight in repeats if weight and weight >= _NEARLY_AS_HEAVY * most]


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
