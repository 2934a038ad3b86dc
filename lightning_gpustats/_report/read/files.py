"""Reads files in bounded time and memory. Of a long file of rows, that means its end or evenly spread pieces."""

import bisect
import io
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lightning_gpustats._format import codec
from lightning_gpustats._report import ReportError

LARGEST_FILE = 16 * 2**30
LARGEST_DOCUMENT = 16 * 2**20
LONGEST_ROW = 2**20

# Neighbouring rows are read together, so that kinds of row that alternate are all seen.
_ROWS_A_PIECE = 16
_PROBES = 8
_PROBE_BYTES = 2**15
_BLOCK_BYTES = 2**16


class RowLimit(NamedTuple):
    rows: int
    bytes: int


class Excerpt(NamedTuple):
    #: Stretches of whole lines, by their offset in the file. They include the file's first and last lines.
    pieces: dict[int, bytes]
    #: How much of the file the pieces are, from 0 to 1.
    share: float

    @property
    def content(self) -> bytes:
        return b"".join(self.pieces[start] for start in sorted(self.pieces))

    def with_lines(self, lines: dict[int, bytes]) -> "Excerpt":
        """Adds those of `lines`, given by where they start, that no piece holds yet."""
        starts = sorted(self.pieces)

        def is_held(offset: int) -> bool:
            start = starts[bisect.bisect_right(starts, offset) - 1]
            return offset < start + len(self.pieces[start])

        return Excerpt(self.pieces | {start: line for start, line in lines.items() if not is_held(start)}, self.share)


def checked_size(path: Path, limit: int = LARGEST_FILE) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ReportError(f"{path} is not a regular file.")
    if status.st_size > limit:
        raise ReportError(f"{path} holds {status.st_size / 2**20:,.0f} MiB, over the limit of {limit >> 20:,} MiB.")
    return status.st_size


def read_document(path: Path, kind: type[codec.RecordT], notes: list[str]) -> codec.RecordT | None:
    """None if the file is missing or unreadable. Whatever is damaged is left out with a note."""
    try:
        checked_size(path, LARGEST_DOCUMENT)
        content = path.read_bytes()
    except FileNotFoundError:  # A running job may also remove a file at any moment.
        return None
    damaged: list[str] = []
    if (record := codec.decode(content, kind, path, damaged)) is None:
        notes.append(f"{path.name} is damaged or not ours, and was left out.")
    notes += [f"`{section}` in {path.name} is damaged, and what could not be read was left out." for section in damaged]
    return record


class _JoinedFiles(io.RawIOBase):
    """Files read as if they were one, each up to the size that it has now."""

    def __init__(self, parts: list[Path]) -> None:
        self.name = str(parts[0])
        self._parts, self._position = parts, 0
        self._starts = list(itertools.accumulate(map(checked_size, parts), initial=0))
        self.size = self._starts[-1]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size:
            return 0
        part = bisect.bisect_right(self._starts, self._position) - 1
        with self._parts[part].open("rb", buffering=0) as file:
            file.seek(self._position - self._starts[part])
            count = file.readinto(memoryview(buffer)[: self._starts[part + 1] - self._position])
        self._position += count
        return count


def read_excerpt(parts: list[Path], limit: RowLimit) -> Excerpt:
    """The whole of the files if they are within the limit, and otherwise evenly spread pieces."""
    size = (joined := _JoinedFiles(parts)).size
    with io.BufferedReader(joined) as file:
        row_bytes = _mean_row_bytes(file, size)
        allowed = min(limit.bytes, int(limit.rows * row_bytes))
        file.seek(0)
        if size <= allowed:
            return Excerpt({0: file.read(size)}, 1.0)
        piece = min(int(_ROWS_A_PIECE * row_bytes), allowed // 2)
        gaps = allowed // piece - 1
        pieces = dict(_rows_starting_in(file, (size - piece) * gap // gaps, piece) for gap in range(gaps + 1))
    return Excerpt(pieces, sum(map(len, pieces.values())) / size)


def read_tail(path: Path, most_bytes: int) -> list[bytes]:
    """The whole lines among a file's last bytes."""
    size = checked_size(path)
    with path.open("rb") as file:
        if size <= most_bytes:
            return file.read(size).splitlines()
        file.seek(size - most_bytes - 1)
        return file.read(most_bytes + 1).splitlines()[1:]


def blocks_of_lines(parts: list[Path]) -> Iterator[list[bytes]]:
    """Every line of the files. Call `read_excerpt` first, which refuses a file whose lines are too long to hold."""
    with io.BufferedReader(_JoinedFiles(parts), 2**18) as file:
        while block := file.readlines(_BLOCK_BYTES):
            yield block


def _mean_row_bytes(file: BinaryIO, size: int) -> float:
    read = rows = 1
    for probe in range(_PROBES):
        file.seek(size * probe // _PROBES)
        content = file.read(_PROBE_BYTES)
        read, rows = read + len(content), rows + content.count(b"\n")
    return read / rows


def _rows_starting_in(file: BinaryIO, start: int, length: int) -> tuple[int, bytes]:
    file.seek(max(0, start - 1), os.SEEK_SET)
    if start:
        _rest_of_row(file)
    first = file.tell()
    content = file.read(max(0, start + length - first))
    return first, content + _rest_of_row(file) if content and not content.endswith(b"\n") else content


def _rest_of_row(file: BinaryIO) -> bytes:
    rest = file.readline(LONGEST_ROW)
    if len(rest) == LONGEST_ROW:
        raise ReportError(f"{file.name} has a line of over {LONGEST_ROW >> 20} MiB, so it is no file of metrics.")
    return rest
