"""EmbeddingStatsMonitor and its probe, which turns the tables' figures into each logging step's metrics."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from lightning_gpustats._core import arguments
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.devices import Readback
from lightning_gpustats._core.key_selection import EVERY_KEY, checked_patterns, templates_of
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import LoggingInterval, Metrics, Probe, Stage, Step, Window
from lightning_gpustats._core.session import Backlog, Session
from lightning_gpustats._embeddings.tables import Figures, Table, TorchTable, find_tables
from lightning_gpustats._format import keys
from lightning_gpustats._format.units import MIB
from lightning_gpustats._log import explain_once, inform_once, warn_once
from lightning_gpustats._torch.compiler import is_compiled_method

_MOST_NAMED_TABLES = 32
_OTHERS = "other-tables"
#: The key and the unit of each field of `Figures`.
_KEYS = (
    (keys.EMBEDDING_ROWS, 1),
    (keys.EMBEDDING_ACTIVE_ROWS, 1),
    (keys.EMBEDDING_WEIGHT, MIB),
    (keys.EMBEDDING_ALL_SLOTS, MIB),
)


def group_by_key(tables: Sequence[Table]) -> dict[str, list[Table]]:
    """Groups tables by the name in their metric keys: the largest get their own, and the rest share `_OTHERS`."""
    groups: dict[str, list[Table]] = {}
    for place, table in enumerate(sorted(tables, key=lambda table: -table.weight_bytes())):
        name = keys.name_for_key(table.name) if place < _MOST_NAMED_TABLES else _OTHERS
        groups.setdefault(name, []).append(table)
    return groups


class TableReadings:
    """Sums each group's figures, skipping unknown ones. Figures that are tensors are copied without waiting."""

    def __init__(self, groups: Mapping[str, Sequence[Figures]], torch_tables: Collection[str]) -> None:
        self._read_from_gradients = {keys.EMBEDDING_ACTIVE_ROWS.format(name=name) for name in torch_tables}
        self._metrics: dict[str, float] = {}
        self._awaited: list[tuple[str, int]] = []
        scalars = []
        for name, tables in groups.items():
            for (template, unit), figures in zip(_KEYS, zip(*tables, strict=True), strict=True):
                key = template.format(name=name)
                for figure in figures:
                    if isinstance(figure, Tensor):
                        self._awaited.append((key, unit))
                        scalars.append(figure)
                    elif figure is not None:
                        self._metrics[key] = self._metrics.get(key, 0.0) + figure / unit
        self.readback = Readback(scalars)

    def metrics(self) -> dict[str, float]:
        metrics, unknown = dict(self._metrics), set()
        for (key, unit), value in zip(self._awaited, self.readback.values(), strict=True):
            if value >= 0:
                metrics[key] = metrics.get(key, 0.0) + value / unit
            else:
                unknown.add(key)
        for key in unknown:
            metrics.pop(key, None)
            if key in self._read_from_gradients:
                explain_once(
                    f"{key} is left out. The table's ids cannot be seen, and one step gave every row a gradient, as a "
                    "penalty on the whole weight does."
                )
            else:
                warn_once(f"embedding:{key}", f"embedding_stats() gave a tensor that is not a count for {key}.")
        return metrics


class EmbeddingProbe(Probe):
    def __init__(self, loop: Loop, backlog: Backlog, every_n_steps: int | None) -> None:
        self._loop = loop
        self._backlog = backlog
        self._interval = LoggingInterval("EmbeddingStatsMonitor", every_n_steps, loop)
        tables = find_tables(loop.module, step_is_compiled=is_compiled_method(loop.module, "training_step"))
        if not tables:
            inform_once(
                "embedding:none",
                "EmbeddingStatsMonitor found no nn.Embedding, nn.EmbeddingBag or module with embedding_stats().",
            )
        self._groups = group_by_key(tables)
        self._tracked = [table for table in tables if isinstance(table, TorchTable)]
        self._unlogged_step: int | None = None
        self._may_wait = True

    def _record_lookups(self, is_on: bool) -> None:
        for table in self._tracked:
            table.lookups.is_recording = is_on

    def stage_started(self, stage: Stage) -> None:
        self._record_lookups(stage == "train")

    def stage_ended(self, stage: Stage) -> None:
        self._record_lookups(stage != "train")
        if stage == "train" and self._unlogged_step is not None and (metrics := self._read().metrics()):
            self._backlog.add_late(self, self._unlogged_step, metrics)

    def optimizer_started(self, step: Step) -> None:
        for table in self._tracked:
            table.gradient_is_ready()

    def window_closed(self, window: Window) -> None:
        if window.stage != "train":
            return
        self._unlogged_step = None if self._interval.is_due(window.step) else window.step
        if self._unlogged_step is None:
            readings = window.carried[self] = self._read()
            window.awaited.append(readings.readback.has_arrived)

    def window_timed(self, window: Window) -> Metrics | None:
        readings: TableReadings | None = window.carried.get(self)
        if readings is None or not (self._may_wait or readings.readback.has_arrived()):
            return None
        return readings.metrics()

    def _read(self) -> TableReadings:
        optimizers = self._loop.optimizers
        figures = {name: [table.figures(optimizers) for table in tables] for name, tables in self._groups.items()}
        if unseen := [table.name for table in self._tracked if not table.lookups.is_known]:
            explain_once(
                f"No lookup has been seen yet in {', '.join(unseen[:8])}, so active_rows is left out until one is. "
                "Compiled code shows none in a table that is frozen, sharded or tied to another layer."
            )
        torch_tables = [name for name, (table, *_) in self._groups.items() if isinstance(table, TorchTable)]
        return TableReadings(figures, torch_tables)

    def run_failed(self, exception: BaseException | None) -> None:
        self._may_wait = False

    def close(self) -> None:
        for table in self._tracked:
            table.lookups.detach()


class EmbeddingStatsMonitor(Monitor):
    """Logs the size, use and memory of each embedding table during training.

    The keys are `embedding/<name>/rows`, `active_rows` (the different rows looked up so far), `weight_mib` and
    `all_slots_mib` (the weight with its optimizer state). Beyond 32 tables, the smallest are summed under
    `embedding/other-tables/`.

    It covers `nn.Embedding` and `nn.EmbeddingBag`, and costs one byte for each row and one small kernel for each
    lookup. It puts no hook on a table, which can still be copied, scripted or quantized. Any other module, such as a
    hash table, can report itself with a method `embedding_stats()` that returns a dict with any of "capacity",
    "live_ids", "weight_bytes" and "all_slots_bytes".

    Args:
        every_n_steps: Log at the first logging step on or after each multiple of this many optimizer steps, and at the
            end. The default, None, logs whenever the Trainer does.
        keys: Glob patterns for the keys that the loggers get, such as ["embedding/*/active_rows"]. The default, None,
            is the same as "all".
    """

    __module__ = "lightning_gpustats"  # Pickles name the public path, which outlasts a change of layout.

    def __init__(self, *, every_n_steps: int | None = None, keys: str | Sequence[str] | None = None) -> None:
        if every_n_steps is not None:
            every_n_steps = arguments.whole_number("every_n_steps", every_n_steps, minimum=1)
        self.every_n_steps = every_n_steps
        self._select_keys(checked_patterns(keys, EVERY_KEY, templates_of("EmbeddingStatsMonitor")))

    def _make_probe(self, session: Session) -> Probe | None:
        loop = session.loop
        if loop.rank != 0 or loop.function != "fit":
            return None
        return EmbeddingProbe(loop, session.backlog, self.every_n_steps)
