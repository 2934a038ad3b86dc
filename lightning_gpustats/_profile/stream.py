"""Parses a trace file, plain or gzipped, one event at a time.

`json.load` needs about six times the file's size in memory, and the streaming libraries refuse the invalid UTF-8 and
the control characters that the profiler writes.
"""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from lightning_gpustats._format import units

#: The limit on a trace's unpacked size. A trace of twenty million events is smaller.
_LARGEST_TRACE = 8 * 2**30
_LARGEST_VALUE = 32 * 2**20
_CHUNK = 2**20
# After this much has been unpacked, its ratio to the packed bytes tells the size of the whole.
_SAMPLE = 16 * 2**20

_GZIP_MAGIC = b"\x1f\x8b"
_skip_space = re.compile(r"\s*").match
_decode = json.JSONDecoder(strict=False).raw_decode


#: Is given the fraction of the file that has been read, from 0 to 1.
OnProgress = Callable[[float], None]


class TraceError(ValueError):
    """The file cannot be explained. The message follows the file's name, as in "is cut short"."""


def read_events(
    path: str | os.PathLike[str], header: dict[str, Any], on_progress: OnProgress | None = None
) -> Iterator[Any]:
    """Yield the entries of `traceEvents`. The file's other entries are in `header` once the last has been taken."""
    with open(path, "rb") as file:
        text = _Text(_chunks(file, on_progress))
        if text.take("["):  # The format's older form is the list alone.
            yield from text.items()
        elif text.take("{"):
            yield from _events_in_object(text, header)
        else:
            raise TraceError("is not a torch.profiler trace: it is not a JSON object")


def _events_in_object(text: "_Text", header: dict[str, Any]) -> Iterator[Any]:
    has_events = False
    while not text.take("}"):
        key = text.value()
        if not isinstance(key, str) or not text.take(":"):
            raise text.failure()
        if key == "traceEvents" and text.take("["):
            has_events = True
            yield from text.items()
        else:
            header[key] = text.value()
        text.take(",")
    if not has_events:
        raise TraceError('is JSON of another kind, not a torch.profiler trace: it has no list of "traceEvents"')
    text.finish()


def _chunks(file: BinaryIO, on_progress: OnProgress | None) -> Iterator[bytes]:
    """The unpacked bytes. A file that is too large is refused as soon as its size can be told."""
    size = os.fstat(file.fileno()).st_size
    is_packed = file.read(2) == _GZIP_MAGIC
    file.seek(0)
    source = gzip.GzipFile(fileobj=file) if is_packed else file
    unpacked, whole = 0, float(size)
    try:
        while whole <= _LARGEST_TRACE:
            if not (chunk := source.read(_CHUNK)):
                return
            if on_progress is not None:
                on_progress(file.tell() / max(size, file.tell()))
            yield chunk
            unpacked += len(chunk)
            if unpacked >= _SAMPLE:
                whole = unpacked * size / file.tell()
    except EOFError:
        raise TraceError("is cut short: its gzip data ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"is damaged: it cannot be unpacked ({error})") from None
    raise TraceError(
        f"holds about {units.size(whole)}{' unpacked' * is_packed}, and the limit is {units.size(_LARGEST_TRACE)}. "
        "Profile fewer steps, or without with_stack"
    )


class _Text:
    """A moving window on the file's text."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._text = ""
        self._at = 0
        self._passed = 0
        self._has_tried_window = False

    def _read_more(self) -> bool:
        if not (chunk := next(self._chunks, b"")):
            return False
        self._passed += self._at
        self._has_tried_window = False
        self._text, self._at = self._text[self._at :] + self._decoder.decode(chunk), 0
        return True

    def _next_character(self) -> str:
        """Move to the next character that is no space. Empty at the end of the file."""
        while True:
            self._at = _skip_space(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        self._next_character()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except (ValueError, RecursionError):
                if len(self._text) - self._at > _LARGEST_VALUE or not self._read_more():
                    raise self.failure() from None
                continue
            # A number at the window's edge may go on beyond it.
            if len(self._text) - end > 2 or not self._read_more():
                self._at = end
                return value

    def items(self) -> Iterator[Any]:
        """The values of a list whose opening bracket has been taken."""
        while not self.take("]"):
            yield from self._whole_events() or [self.value()]
            self.take(",")

    def _whole_events(self) -> list[Any]:
        """Parses all but the window's last event in one call, which is twice as fast as one call for each.

        Where the last event begins is a guess. If it is wrong, the list is empty and the events are parsed one by one.
        """
        if self._has_tried_window:
            return []
        self._has_tried_window = True
        cut = self._text.rfind("},", self._at, self._text.rfind('"ph"')) + 1
        try:
            events, length = _decode(f"[{self._text[self._at : cut]}]")
        except (ValueError, RecursionError):
            return []
        self._at += length - 2
        return list(events)

    def finish(self) -> None:
        """Reads on to the end of the file, where gzip checks its checksum."""
        if self._next_character():
            raise self.failure()

    def failure(self) -> TraceError:
        return TraceError(
            "is cut short, damaged or no torch.profiler trace: its JSON is unfinished or breaks after character "
            f"{self._passed + self._at:,}"
        )
