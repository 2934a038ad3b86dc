"""Keeps `memory-rank{r}.jsonl` within a bound."""

import re

from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._memory.trace import Trace

LARGEST_FILE = 16 * 2**20
#: A trace gives its own peak before those of its modules.
_PEAK = re.compile(rb'"peak_bytes": ?(\d+)')


def append_trace(folder: RunFolder, name: str, trace: Trace) -> None:
    if folder.append_lines(name, [trace]) and folder.size(name) > LARGEST_FILE and (content := folder.read_bytes(name)):
        folder.write_bytes(name, b"".join(thinned(content.splitlines(keepends=True), LARGEST_FILE * 3 // 4)))


def thinned(lines: list[bytes], most_bytes: int) -> list[bytes]:
    """Drop every second line until the rest fit. The last and the highest always stay, and the first if it has room."""
    last = len(lines) - 1
    staying = {last, max(range(last, -1, -1), key=lambda index: _peak_of(lines[index]))}
    others = [index for index in range(last) if index not in staying]
    while others and sum(len(lines[index]) for index in (*staying, *others)) > most_bytes:
        others = others[::2] if len(others) > 1 else []
    return [lines[index] for index in sorted((*staying, *others))]


def _peak_of(line: bytes) -> int:
    return int(found[1]) if (found := _PEAK.search(line)) else 0
