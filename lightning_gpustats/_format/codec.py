"""Turns the records of `schema` into JSON and back. Damage costs only the field that it is in.

Everything that the runs of older releases need is in `migrate`, so that no other code asks which release wrote a run.
"""

import json
import re
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Struct

from lightning_gpustats._format.schema import (
    LARGEST,
    Count,
    MemoryTrace,
    Row,
    RunFile,
    SampleElements,
    Totals,
    sample_elements,
)

FORMAT_VERSION = 1

RecordT = TypeVar("RecordT", bound=Struct)

# Matches exponents of -30 and below. Dividing by so small a number could give infinity.
_TINY_NUMBER = re.compile(rb"e-(?:[3-9]\d|\d{3})")


class NewerFormatError(ValueError):
    """A run file was written by a later release."""


def to_dict(record: Struct) -> dict[str, Any]:
    """The record as its file has it, except for `format_version`."""
    plain: dict[str, Any] = msgspec.to_builtins(record, enc_hook=_as_base_type)
    return plain


def encode_document(record: Struct) -> bytes:
    """The content of a `.json` file. NaN and infinity raise ValueError."""
    return _encode(record, indent=2)


def encode_line(record: Struct) -> bytes:
    """One line of a `.jsonl` file. NaN and infinity raise ValueError."""
    return _encode(record, separators=(",", ":"))


def _encode(record: Struct, **layout: Any) -> bytes:
    """This uses `json`, since msgspec writes NaN as null and refuses the lone surrogates that file names can hold."""
    text = json.dumps({"format_version": FORMAT_VERSION, **to_dict(record)}, allow_nan=False, **layout)
    return f"{text}\n".encode()


def _as_base_type(value: object) -> object:
    """Converts a subclass of a built-in type, such as NumPy's float64, which msgspec would refuse."""
    for base in (float, int, str):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"A run file cannot hold a {type(value).__name__}.")


def decode(
    content: bytes, schema: type[RecordT], path: object = "", damaged: list[str] | None = None
) -> RecordT | None:
    """A `.json` file of ours, or one line of a `.jsonl` file. None if it is unreadable or not ours.

    A damaged field takes its default, and the name of its top-level section is added to `damaged`.

    Raises:
        NewerFormatError: If a later release wrote it. The message names `path`.
    """
    try:
        plain = _parse(content)
    except (ValueError, RecursionError):
        return None
    version = plain.get("format_version") if isinstance(plain, dict) else None
    if isinstance(version, bool) or not isinstance(version, int | float) or not 0 < version < LARGEST:
        return None
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version:g}, and this release reads up to {FORMAT_VERSION}. "
            "Read it with the release that wrote it, or a later one."
        )
    losses: list[str] = []
    try:
        record: RecordT = _salvage(plain, schema, "", losses)
    except msgspec.ValidationError:
        return None
    if damaged is not None:
        damaged.extend(dict.fromkeys(losses))
    return record


def decode_lines(lines: Iterable[bytes], schema: type[RecordT], path: object = "") -> Iterator[RecordT]:
    """The records among the lines of a `.jsonl` file, without the half line that a killed run leaves."""
    return (record for line in lines if (record := decode(line, schema, path)) is not None)


def convert(record: object, schema: type[RecordT]) -> RecordT:
    """A record as `decode` would give it after a trip through a file."""
    converted: RecordT = _salvage(_made_safe(msgspec.to_builtins(record)), schema, "", [])
    return converted


def migrate(run: RunFile, traces: Sequence[MemoryTrace] = (), rows: Iterable[Row] | None = None) -> None:
    """Fill in what an older run.json lacks. `rows` must be all the run's rows, and is read only if that is needed."""
    if not run.calls and "fit" in run.functions and run.status:  # Release 0.1.0 kept one status for all calls.
        run.calls = {"fit": run.status}
    if not run.sample_elements.most and traces:  # Release 0.1.0 kept only the shapes of the batches that it traced.
        sizes = [sample_elements(trace.batch_shapes.values()) for trace in traces]
        run.sample_elements = SampleElements(min(sizes), max(sizes))
    if run.totals is None and rows is not None:  # Releases up to 0.2.0 stored no totals.
        run.totals = Totals()
        for row in rows:
            run.totals.add(row, run.loop)


def _parse(content: bytes) -> Any:
    if not _TINY_NUMBER.search(content):
        try:
            return msgspec.json.decode(content)
        except msgspec.DecodeError:  # Python's parser also takes NaN and lone surrogates.
            pass
    return _made_safe(json.loads(content))


def _made_safe(value: Any) -> Any:
    """Escapes lone surrogates, which no output can encode, and turns numbers too small to divide by into zero."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_made_safe(key): _made_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_made_safe(item) for item in value]
    return 0.0 if isinstance(value, float) and 0 < value <= 1 / LARGEST else value


def _salvage(value: Any, annotation: Any, section: str, losses: list[str]) -> Any:
    """Converts `value`, leaving out the damaged entries of records and mappings. Raises if nothing can be kept.

    A list is kept or lost whole, because the positions of its items may have a meaning. So are the totals, because
    a part of them would give wrong figures.
    """
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        if get_origin(annotation) in (Union, types.UnionType):  # Only a union with None can hold a record.
            annotation = get_args(annotation)[0]
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation == Count and isinstance(value, float) and 0 <= value < 2**63:
            return int(value)
        if origin is list and isinstance(value, list):
            return [_salvage(item, arguments[0], section, losses) for item in value]
        if not isinstance(value, dict) or annotation is Totals:
            raise
        if origin is dict:
            entries = [(key, key, arguments[1]) for key in value if _fits(key, arguments[0])]
        elif isinstance(annotation, type) and issubclass(annotation, Struct):
            fields = msgspec.structs.fields(annotation)
            entries = [(field.encode_name, field.name, field.type) for field in fields if field.encode_name in value]
        else:
            raise
    kept = {}
    for key, name, entry_type in entries:
        try:
            kept[name] = _salvage(value[key], entry_type, section or key, losses)
        except msgspec.ValidationError:
            if value[key] is not None:  # A null counts as absent, not as damaged.
                losses.append(section or key)
    try:
        return kept if origin is dict else annotation(**kept)
    except TypeError as error:  # A field that has no default is missing.
        raise msgspec.ValidationError(str(error)) from None


def _fits(value: object, annotation: Any) -> bool:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        return False
    return True
