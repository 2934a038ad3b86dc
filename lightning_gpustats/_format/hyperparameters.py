"""Turns a user's hyperparameters into a flat mapping of plain values, which is small and safe to share."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import numbers
import os
import re
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_gpustats._format.schema import Hyperparameter, Plain

HIDDEN = "<hidden>"

_MOST_ENTRIES = 500
#: A longer list or mapping, such as a vocabulary, is data and not a setting.
_LONGEST_LIST, _LONGEST_MAPPING = 32, 300
_LONGEST_TEXT = 120
_SEARCHED_CHARACTERS = 4096

# These match a name whose words are in lower case and joined by underscores.
_PASSWORD_NAME = re.compile(r"secret|passw(or)?d|passphrase|credential|pwd")
_TOKEN_NAME = re.compile(
    r"(?<!pad_)(?<![be]os_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$|(api|access|private)_?key"
    r"|(^|_)(auth|authorization|cookies?|dsn|webhook|pw)(_|$)|(^|db_|user_)pass$"
)
#: Under such a name a plain word is a setting, as in `token_mixer="pooling"` or `image_key="rgb"`.
_DOUBTFUL_NAME = re.compile(r"token(?!iz|is|s|$)|keys?$|(^|_)(api|pass)(_|$)")
_PLAIN_WORD = re.compile(r"[a-z_/.<> -]{0,24}")
_SECRET_TEXT = re.compile(
    r"://[^/\s]*@|(?i:(token|key|sig|signature|secret|password|pwd)[\"']?\s*[=:]|\bbearer\s)|-----BEGIN"
    r"|\b(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox.-|AKIA|ASIA|AIza|eyJ|wandb_v1_)[\w-]{16}|^(?=.*\d)[^\W_]{32,}$"
)


def flattened(given: Mapping[Any, Any]) -> dict[str, Hyperparameter]:
    """Nested names are joined by dots. Shallow names come first, so that the limit on entries spares them."""
    flat: dict[str, Hyperparameter] = {}
    waiting, room = deque([("", given)]), _MOST_ENTRIES
    while waiting:
        prefix, group = waiting.popleft()
        for key in itertools.islice(group, room):
            room -= 1
            with contextlib.suppress(Exception):  # A configuration may raise for a value, as OmegaConf does for "???".
                name, value = f"{prefix}{_plain('', key)}", group[key]
                if (inner := _as_group(value)) is not None and 0 < len(inner) <= _LONGEST_MAPPING:
                    waiting.append((f"{name}.", inner))
                else:
                    is_short_list = _is_list(value) and len(value) <= _LONGEST_LIST
                    flat[_cut(name)] = _plain_list(name, value) if is_short_list else _plain(name, value)
    flat.pop("_class_path", None)  # LightningCLI adds this, and Lightning does not log it.
    return flat


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _as_group(value: Any) -> Mapping[Any, Any] | None:
    """The settings inside a value, if it is a group of them."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if isinstance(value, functools.partial):  # Hydra gives an optimizer its learning rate this way.
        return {"func": value.func, **value.keywords}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if _is_list(value) and len(value) <= _LONGEST_LIST and any(_is_list(v) or isinstance(v, Mapping) for v in value):
        return dict(enumerate(value))
    return None


def _plain_list(name: str, values: Sequence[object]) -> list[Plain]:
    """In a list of arguments, such as ["--token", "abc"], an item's name is the item before it."""
    flags = [value if isinstance(value, str) and value.startswith("-") else name for value in ["", *values]]
    return [_plain(flag, value) for flag, value in zip(flags, values, strict=False)]


def _plain(name: str, value: Any) -> Plain:
    """An object of any other class is only named, since its `repr` could be long or could read a tensor on a device."""
    kind = type(value)
    if value is None or kind.__name__ in ("bool", "bool_"):  # NumPy's is no subclass of Python's.
        return None if value is None else bool(value)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    if _PASSWORD_NAME.search(words):
        return HIDDEN
    if isinstance(value, enum.Enum):
        return _cut(value.name)
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        has_secret_name = _TOKEN_NAME.search(words) or (
            _DOUBTFUL_NAME.search(words) and not _PLAIN_WORD.fullmatch(text)
        )
        return HIDDEN if has_secret_name or _SECRET_TEXT.search(text[:_SEARCHED_CHARACTERS]) else _cut(text)
    if inspect.isclass(value) or inspect.isroutine(value):
        return _cut(value.__name__)
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return str(value)
    if _is_list(value) or isinstance(value, Mapping):
        return f"<{len(value)} items>"
    return _cut(f"<{kind.__name__}>")


def _cut(text: str) -> str:
    """A long text ends in a checksum, so that two which differ only near their ends still differ."""
    if len(text) <= _LONGEST_TEXT:
        return str(text)
    return f"{text[: _LONGEST_TEXT - 11]}...{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
