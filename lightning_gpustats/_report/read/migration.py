"""Everything that the runs of older releases need, so that no other code has to ask which release wrote a run."""

from collections.abc import Iterable, Sequence

from lightning_gpustats._format import schema
from lightning_gpustats._format.memory import sample_elements


def migrate(
    run: schema.RunFile, traces: Sequence[schema.MemoryTrace] = (), rows: Iterable[schema.Row] | None = None
) -> None:
    """Fill in what an older run.json lacks. `rows` must be all the run's rows, and is read only if that is needed."""
    if not run.calls and "fit" in run.functions and run.status:  # Release 0.1.0 kept one status for all calls.
        run.calls = {"fit": run.status}
    if not run.sample_elements.most and traces:  # Release 0.1.0 kept only the shapes of the batches that it traced.
        sizes = [sample_elements(trace.batch_shapes.values()) for trace in traces]
        run.sample_elements = schema.SampleElements(min(sizes), max(sizes))
    if run.totals is None and rows is not None:  # Releases up to 0.2.0 stored no totals.
        run.totals = schema.Totals()
        for row in rows:
            run.totals.add(row, run.loop)
