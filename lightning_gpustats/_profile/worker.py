"""Explains the time tracer's trace in a separate process, so that the work cannot hold up the training thread."""

import gzip
import re
from pathlib import Path

import msgspec

from lightning_gpustats._format import codec
from lightning_gpustats._profile.events import TraceError
from lightning_gpustats._profile.explain import explain_trace

#: The files in a job's folder: those that the worker is given, and those that it leaves.
SETTINGS, TRACE = "settings.json", "trace.json"
PROFILE, PROBLEM, PACKED_TRACE = "profile.json", "problem.txt", "trace.json.gz"

# The machine's name and the trace's path are blanked in a trace that is kept, since users share those.
_IDENTIFYING = re.compile(rb'("(?:host_name|traceName)"\s*:\s*)"[^"]*"')


class Settings(msgspec.Struct):
    #: `blocks` and `is_from_gpu` are passed on to `explain_trace`.
    blocks: dict[str, str]
    is_from_gpu: bool
    keep_trace: bool


def work(folder: str) -> None:
    """Explains the trace in `folder`. Writes `PROFILE` or `PROBLEM` there, and `PACKED_TRACE` if the trace is kept."""
    files = Path(folder)
    settings = msgspec.json.decode((files / SETTINGS).read_bytes(), type=Settings)
    try:
        profile = explain_trace(files / TRACE, blocks=settings.blocks, is_from_gpu=settings.is_from_gpu)
        (files / PROFILE).write_bytes(codec.encode_line(profile))
    except TraceError as error:
        (files / PROBLEM).write_text(f"the trace {error}", encoding="utf-8")
    if settings.keep_trace:
        with open(files / TRACE, "rb") as trace, gzip.open(files / PACKED_TRACE, "wb", compresslevel=3) as packed:
            while lines := trace.readlines(2**20):
                packed.write(_IDENTIFYING.sub(rb'\1""', b"".join(lines)))
