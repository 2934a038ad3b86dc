"""Every row of a run as a flat dict. Unlike the rest of the report, this samples nothing and drops no key."""

import itertools
from typing import Any

from lightning_gpustats._format import codec, schema
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.read.files import blocks_of_lines, checked_size, folder_of_run, metrics_parts
from lightning_gpustats._report.read.load import as_report_errors
from lightning_gpustats._report.read.metrics_csv import read_every_row
from lightning_gpustats._report.read.run import Run

#: As dicts, the rows take about twice their size on the disk.
_MOST_BYTES = 4 * 2**30


def read_history(run: Run) -> list[dict[str, Any]]:
    with as_report_errors(run.path):
        if run.csv_file is not None:
            checked_size(run.csv_file, _MOST_BYTES)
            return read_every_row(run.csv_file)
        if not (run.log.windows or run.log.ranks):
            return []
        run_id = run.description.run
        parts = metrics_parts(folder_of_run(run.path, run_id))
        if sum(map(checked_size, parts)) > _MOST_BYTES:
            raise ReportError(f"{parts[0]} is too long to hold in memory. Read its lines of JSON in pieces instead.")
        rows = codec.decode_lines(itertools.chain.from_iterable(blocks_of_lines(parts)), schema.Row, run.path)
        history: list[dict[str, Any]] = []
        for row in (row for row in rows if run_id in ("", row.run)):
            epoch = {} if row.epoch is None else {"epoch": row.epoch}
            history.append({"step": row.step, "stage": row.stage, "time": row.time, **epoch, **row.metrics})
        return history
