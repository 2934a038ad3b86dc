"""The options of `GPUSTATS=` and `run --set`: how they are read, and how advice spells them.

Lightning imports this module for each Trainer, monitored or not, so it imports only the standard library.
"""

import contextlib
import inspect
import json
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

VARIABLE = "GPUSTATS"
#: Only `run` sets this. It names an empty folder, which the first process that monitors anything removes.
RUN_VARIABLE = "GPUSTATS_RUN"
TRACE_TIME = "trace-time"
#: The one argument that takes a list.
KEYS = "keys"

#: What adds monitors to an unchanged script: the command `run`, or the variable alone.
Launcher = Literal["run", "variable"]

_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False) | {"none": None}
_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


class Options(NamedTuple):
    is_on: bool
    traces_time: bool
    #: By name, which may begin with a callback's, as in `MFUMonitor.every_n_steps`.
    arguments: dict[str, object]
    #: The parts of the text that are neither a switch nor NAME=VALUE.
    strays: list[str]


def parse(text: str) -> Options:
    """Read a text such as `trace-time,peak_tflops=500,keys=gpu*/power.*,flops/*`. Of two values, the later counts."""
    items = [] if text.strip().lower() in _OFF else [item.strip() for item in text.split(",") if item.strip()]
    arguments: dict[str, object] = {}
    patterns: dict[str, list[str]] = {}
    traces_time, strays, name = False, [], ""
    for place, item in enumerate(items):
        before, equals, value = (part.strip() for part in item.rpartition("="))
        name = before.replace("-", "_") if equals else name
        if item.lower() == TRACE_TIME:
            traces_time = True
        elif name.rpartition(".")[2] == KEYS:
            patterns.setdefault(name, []).append(value)
        elif before:
            arguments[name] = _typed(value)
        elif place or item.lower() not in _ON:
            strays.append(item)
    for name, listed in patterns.items():
        arguments[name] = "all" if "all" in listed else None if listed[-1].lower() == "none" else listed
    return Options(len(strays) < len(items), traces_time, arguments, strays)


def _typed(text: str) -> object:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    text = text.strip("'\"")
    return _WORDS.get(text.lower(), text)


def takes(callback: type, option: str) -> bool:
    """Whether an option's name, bare or after this callback's own, is one of its arguments."""
    return option.removeprefix(f"{callback.__name__}.") in inspect.signature(callback).parameters


def in_force() -> Options:
    return parse(os.environ.get(VARIABLE, ""))


def launcher() -> Launcher | None:
    """What adds monitors to the Trainers of this process, if anything does."""
    return None if not in_force().is_on else "run" if RUN_VARIABLE in os.environ else "variable"


def tell_run_of_monitoring() -> None:
    """Keep `run` from saying that it found nothing to monitor. The Trainer may be in any process that it led to."""
    with contextlib.suppress(KeyError, OSError):
        os.rmdir(os.environ[RUN_VARIABLE])


class Spelling(NamedTuple):
    """Spells a callback's setting as this run's user would give it. Each method returns a noun phrase for advice.

    A probe has it as `session.loop.spelling`, and a rule as `run.spelling`.
    """

    launcher: Launcher | None = None
    #: The callbacks that the script made itself, which no option reaches.
    own_callbacks: Sequence[str] = ()

    def argument(self, callback: str, name: str, value: object = ...) -> str:
        """Such as `--set peak_tflops=measure`. Without a value, "..." stands for the user's."""
        if not self._adds(callback):
            literal = "..." if value is ... else json.dumps(value) if isinstance(value, str) else value
            return f"{callback}({name}={literal})"
        option = f"{name}={'...' if value is ... else value if isinstance(value, str) else str(value).lower()}"
        return f"`--set {option}`" if self.launcher == "run" else f"`{VARIABLE}={option}`"

    def function(self, callback: str, *names: str) -> str:
        """For arguments that take a function, which no option can give."""
        call = f"{callback}({', '.join(f'{name}=...' for name in names)})"
        return f"{call} (the script must add this callback itself)" if self._adds(callback) else call

    def time_tracer(self) -> str:
        if self.launcher is None:
            return "TimeTracerCallback()"
        return f"`run --{TRACE_TIME}`" if self.launcher == "run" else f"`{VARIABLE}={TRACE_TIME}`"

    def _adds(self, callback: str) -> bool:
        return self.launcher is not None and callback not in self.own_callbacks
