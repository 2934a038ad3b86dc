"""Reads the files under gpustats/. They may be unfinished or cut short, and the snapshot is never unpickled."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning_gpustats._format import keys, runfiles
from lightning_gpustats._format.memory import traces_newest_first
from lightning_gpustats._report.read import fields
from lightning_gpustats._report.read.excerpt import RowLimit, checked_size, read_excerpt, read_tail
from lightning_gpustats._report.read.last_rows import blocks_of_lines, last_rows
from lightning_gpustats._report.read.run import MetricsLog, TrainedTotals
from lightning_gpustats._report.read.spellings import recognise
from lightning_gpustats._report.read.traced_step import TracedStep
from lightning_gpustats._report.read.windows import LoggedWindow

LARGEST_DOCUMENT = 16 * 2**20


def read_document(path: Path, notes: list[str]) -> dict[str, Any]:
    """A JSON file's content. Empty, with a note, if it is damaged."""
    checked_size(path, LARGEST_DOCUMENT)
    record = runfiles.parse_record(path.read_bytes(), path)
    if record is None:
        notes.append(f"{path.name} is damaged or not ours, and was left out.")
    return record or {}


def by_rank(folder: Path, pattern: str) -> dict[int, Path]:
    """The files whose names fit one of the `{rank}` patterns, lowest rank first."""
    name = re.compile(re.escape(pattern).replace(re.escape("{rank}"), "([0-9]{1,9})"))
    return dict(sorted((int(match[1]), path) for path in folder.iterdir() if (match := name.fullmatch(path.name))))


def metrics_files(folder: Path) -> list[Path]:
    """The files of rows, in the order that they were written."""
    first = folder / runfiles.METRICS
    return [first] * os.path.exists(first) + list(by_rank(folder, runfiles.MORE_METRICS.format(part="{rank}")).values())


def read_traces(path: Path, most_bytes: int) -> list[TracedStep]:
    """The latest traces, oldest first."""
    traces = map(TracedStep, traces_newest_first(read_tail(path, most_bytes), path))
    return [trace for trace in traces if trace.peak_mib][::-1]


def read_rows(parts: list[Path], run_id: str, limit: RowLimit, *, count_all: bool) -> MetricsLog:
    """`count_all` passes over the whole of a long file for its exact totals; otherwise they are left at zero."""
    excerpt = read_excerpt(parts, limit)
    skimmer = _Skimmer(run_id)
    if excerpt.share < 1 and count_all:
        excerpt = excerpt.with_lines(last_rows(map(skimmer.count, blocks_of_lines(parts)), skimmer.skim))
    rows = MetricsLog(share_read=excerpt.share)
    written_at: dict[str, float | None] = {}
    last_steps: dict[str, int] = {}
    for record in _records(excerpt.content.splitlines(), parts[0], rows.notes):
        stage, step = fields.text(record.get("stage")), fields.integer(record.get("step"))
        if stage not in keys.STAGE_PREFIXES or step is None or (run_id and record.get("run") != run_id):
            continue
        window = LoggedWindow(stage, step, _known_metrics(record.get("metrics")))
        if batches := fields.number(record.get("batches")):
            window.batches, window.is_steady = batches, record.get("steady_batches") != 0
            time, before = fields.number(record.get("time")), written_at.get(stage)
            follows = 0 < step - last_steps.get(stage, step) <= batches
            window.wall_s = time - before if follows and time and before and time > before else None
            written_at[stage], last_steps[stage], rows.written_at = time, step, time
            if stage == "train":
                rows.totals.samples += _count(record.get("samples"))
                rows.totals.tokens += _count(record.get("tokens"))
        rows.add(window, is_late=not batches)
    if excerpt.share < 1:
        rows.totals = skimmer.totals
    return rows


def _count(value: object) -> float:
    count = fields.number(value)
    return math.nan if count is None else count


def _known_metrics(record: object) -> dict[str, float]:
    return {
        key.name: value
        for spelling, entry in fields.mapping(record).items()
        if (key := recognise(spelling)) and (value := fields.number(entry)) is not None
    }


def _records(lines: Iterable[bytes], path: Path, notes: list[str]) -> Iterator[dict[str, Any]]:
    damaged = 0
    for line in lines:
        if (record := runfiles.parse_record(line, path)) is not None:
            yield record
        elif line.strip():
            damaged += 1
    if damaged:
        notes.append(f"Left out {damaged:,} unfinished or damaged line{'s' * (damaged > 1)} of {path.name}.")


class _Skimmer:
    """Matches the text of each row as the callbacks write it, in a tenth of the time that parsing it takes."""

    def __init__(self, run_id: str) -> None:
        self.totals = TrainedTotals()
        self._match_heading = re.compile(
            rb'\{"format_version":1,"run":"%b","time":[^,]*,"stage":"(train|val|test|predict)","step":[0-9]+,'
            rb'"batches":[0-9]+,(?:"steady_batches":[0-9]+,)?(?:"samples":([0-9.]+),|"tokens":([0-9.]+),)*"'
            % (re.escape(run_id).encode() if run_id else rb'[^"]*')
        ).match
        self._find_energy = re.compile(rb'/energy_j":([0-9.e+-]+)').search

    def count(self, block: list[bytes]) -> list[bytes]:
        """Adds a block of lines to the totals, and passes it on."""
        headings = Counter(map(re.Match.groups, filter(None, map(self._match_heading, block))))
        for (stage, samples, tokens), rows in headings.items():  # Most rows have the same counts.
            if stage == b"train":
                self.totals.samples += rows * _read_digits(samples)
                self.totals.tokens += rows * _read_digits(tokens)
        return block

    def skim(self, line: bytes) -> tuple[str, float | None] | None:
        if not (heading := self._match_heading(line)):
            return None
        energy = self._find_energy(line)
        return heading[1].decode(), _read_digits(energy[1]) if energy else None


def _read_digits(digits: bytes | None) -> float:
    try:
        return float(digits) if digits and len(digits) < 30 else math.nan
    except ValueError:
        return math.nan
