"""The page's table of modules: a tree of memory and time, in which a parent's figures include its children's."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_gpustats._format.blocks import OUTSIDE_MODULES, parent_of, shared_names, shortened, with_ancestors
from lightning_gpustats._format.schema import ModuleMemory
from lightning_gpustats._report.read.profile import Waterfall
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import heaviest_modules
from lightning_gpustats._report.render.charts import LONGEST_NAME
from lightning_gpustats._report.render.profile import passes_ms

_ROWS_AT_FIRST = 20

#: The figures that a row can have, in the order of the table's columns.
_SUMMED = ("time", "forward", "backward", "memory", "parameters", "activations")
COLUMNS = (*_SUMMED, "peak")
#: A smaller share of a parent's figure is what rounding the stored times leaves over.
_LEAST_REST = 1e-4


@dataclass
class Row:
    name: str
    #: The number of its ancestors.
    depth: int = 0
    class_name: str = ""
    is_compiled: bool = False
    #: How many modules the name stands for.
    repeats: int = 1
    #: By column: `time` as a share of a batch, `forward` and `backward` in ms, and the rest in MiB.
    figures: dict[str, float] = field(default_factory=dict)
    #: The peak in MiB while the module's own code ran, and not a child's.
    own_peak: float = 0.0
    children: list["Row"] = field(default_factory=list)
    is_open: bool = False
    is_shown: bool = True


class Tree(NamedTuple):
    #: Each parent is followed by its descendants.
    rows: list[Row]
    #: How many of the lightest modules have no row.
    left_out: int = 0

    @property
    def totals(self) -> dict[str, float]:
        """Without a peak, since the step's own may lie in the optimizer, where no module runs."""
        return _added_up([row for row in self.rows if not row.depth]) | {"peak": 0.0}


class ModuleTable(NamedTuple):
    #: The first tree groups repeated modules. If the model has any, a second tree lists each on its own.
    trees: list[Tree]
    columns: list[str]
    #: The column that the rows come sorted by.
    sorted_by: str
    #: The highest figure in each column.
    largest: dict[str, float]
    #: Whether the table has only the few modules that were logged as metrics.
    is_partial: bool


def module_table(run: Run, most_rows: int) -> ModuleTable | None:
    modules = list(map(copy, run.trace.modules if run.trace else []))
    for index, module in enumerate(modules):  # The first is the root, which stands for the step's own code.
        module.name = shortened(module.name, LONGEST_NAME) if index else OUTSIDE_MODULES
    timed = _timed_rows(run.waterfall)
    sorted_by = "time" if timed else "memory"
    is_partial = not (modules or timed)
    if is_partial:
        # The totals of the logged modules' parents are not known, so this is a flat list.
        logged = heaviest_modules(run, most_rows)
        trees = [Tree([Row(name[-LONGEST_NAME:], figures={"memory": mib}) for name, mib in logged])]
    else:
        blocks = _block_names(modules, timed)
        trees = [_tree(_with_memory(timed, modules, blocks), sorted_by, most_rows)]
        if any(name != block for name, block in blocks.items()):
            # The time profile groups repeated modules, so in this tree one row beside them has the time of them all.
            single = {name: row for name, row in _timed_rows(run.waterfall).items() if "*" not in name.split(".")[:-1]}
            trees.append(_tree(_with_memory(single, modules, {name: name for name in blocks}), sorted_by, most_rows))
    rows = [row for tree in trees for row in tree.rows]
    largest = _largest(rows)
    columns = [column for column in COLUMNS if largest[column]]
    return ModuleTable(trees, columns, sorted_by, largest, is_partial) if sorted_by in columns else None


def _timed_rows(waterfall: Waterfall | None) -> dict[str, Row]:
    """A row with times for each profiled module. The profile's times already include each module's children."""
    if waterfall is None:
        return {}
    rows = {}
    for module in waterfall.profile.modules:
        if share := waterfall.share(module.ms, module.name):
            figures = {"time": share, **passes_ms(waterfall, module)}
            rows[module.name] = Row(module.name, repeats=module.count, figures=figures)
    return rows


def _block_names(modules: list[ModuleMemory], timed: Mapping[str, Row]) -> dict[str, str]:
    """The row name of each module and ancestor, such as "layers.*". Repeats are grouped as in the profile, if any."""
    names = dict.fromkeys(name for module in modules for name in with_ancestors(module.name))
    usual = shared_names(names, {module.name: module.class_name for module in modules})
    blocks: dict[str, str] = {}
    for name in names:  # Parents come first.
        parent = parent_of(name)
        start, last = (blocks[parent] + ".", name[len(parent) + 1 :]) if "." in name else ("", name)
        is_repeat = last.isdecimal() and usual[name].endswith("*")
        spellings = [start + last, *[start + "*"] * last.isdecimal()]
        blocks[name] = next(filter(timed.__contains__, spellings), start + ("*" if is_repeat else last))
    return blocks


def _with_memory(rows: dict[str, Row], modules: list[ModuleMemory], blocks: Mapping[str, str]) -> dict[str, Row]:
    for block, members in Counter(blocks.values()).items():
        row = rows.setdefault(block, Row(block))
        row.repeats = max(row.repeats, members)
    for module in modules:
        row = rows[blocks[module.name]]
        row.class_name, row.is_compiled = module.class_name, module.compiled
        row.own_peak = max(row.own_peak, module.peak_mib)
        own = {"memory": module.total_mib, "parameters": module.parameter_mib, "activations": module.activation_mib}
        for holder in with_ancestors(row.name):
            figures = rows[holder].figures
            for column, mib in own.items():
                figures[column] = figures.get(column, 0.0) + mib
            figures["peak"] = max(figures.get("peak", 0.0), module.peak_mib)
    return rows


def _tree(rows: dict[str, Row], sorted_by: str, most_rows: int) -> Tree:
    by_weight = _heaviest_first(rows)
    kept = {name: rows.get(name) or Row(name) for row in by_weight[:most_rows] for name in with_ancestors(row.name)}
    roots: list[Row] = []
    for row in kept.values():
        row.depth = len(with_ancestors(row.name)) - 1
        row.is_shown = row.depth == 0
        (kept[parent_of(row.name)].children if row.depth else roots).append(row)
    left_out: defaultdict[str, list[Row]] = defaultdict(list)
    for row in by_weight:
        if row.name not in kept:
            left_out[parent_of(row.name)].append(row)
    if left_out[""]:
        roots.append(Row("(lighter modules)", figures=_added_up(left_out[""])))
    for row in kept.values():
        if row.children and (rest := _rest_of(row, left_out[row.name])):
            row.children.append(rest)
    shown = len(roots)
    for row in kept.values():  # Open the heaviest rows, parents first, while the table stays short.
        if row.is_shown and row.children and (shown + len(row.children) <= _ROWS_AT_FIRST or shown <= 2):
            row.is_open, shown = True, shown + len(row.children)
            for child in row.children:
                child.is_shown = True
    return Tree(list(_depth_first(roots, sorted_by)), len(rows.keys() - kept.keys()))


def _rest_of(parent: Row, left_out: list[Row]) -> Row | None:
    """The row that makes a parent's children add up to it. None if they already do."""
    listed = _added_up(parent.children)
    rest = {column: whole - listed[column] for column, whole in parent.figures.items() if column in _SUMMED}
    figures = {column: value for column, value in rest.items() if value > _LEAST_REST * parent.figures[column]}
    peak = max(parent.own_peak, _added_up(left_out)["peak"])
    if not figures and peak <= listed["peak"]:
        return None
    label = "(itself and lighter modules)" if left_out else "(itself)"
    return Row(f"{parent.name}.{label}", parent.depth + 1, figures=figures | {"peak": peak}, is_shown=False)


def _added_up(rows: Collection[Row]) -> dict[str, float]:
    return _largest(rows) | {column: sum(row.figures.get(column, 0.0) for row in rows) for column in _SUMMED}


def _largest(rows: Collection[Row]) -> dict[str, float]:
    return {column: max((row.figures.get(column, 0.0) for row in rows), default=0.0) for column in COLUMNS}


def _heaviest_first(rows: Mapping[str, Row]) -> list[Row]:
    """Sort by the larger of a row's time and its memory, each relative to the highest in its column."""
    largest = _largest(rows.values())
    tops = {column: largest[column] or 1.0 for column in ("time", "memory")}
    return sorted(rows.values(), key=lambda row: -max(row.figures.get(name, 0.0) / top for name, top in tops.items()))


def _depth_first(rows: list[Row], sorted_by: str) -> Iterator[Row]:
    for row in sorted(rows, key=lambda row: -row.figures.get(sorted_by, 0.0)):
        yield row
        yield from _depth_first(row.children, sorted_by)
