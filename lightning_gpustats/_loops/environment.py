"""Adds the monitors to every Trainer where `GPUSTATS` is set, and gives them its options.

Lightning imports this module for each Trainer in any environment that has us installed, so it imports nothing heavy.
"""

import difflib
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args, get_origin

from lightning_gpustats import _log as log
from lightning_gpustats._format import options
from lightning_gpustats._format.options import KEYS, TRACE_TIME, VARIABLE, Options

if TYPE_CHECKING:
    from lightning_gpustats._core.callback import Monitor


def monitors_from_environment() -> list[object]:
    """Lightning calls this unguarded and with no arguments: it must not raise, and cannot see the Trainer."""
    given = options.in_force()
    if not given.is_on:
        if given.strays:
            log.warn_once(
                "variable",
                f"{VARIABLE} must be 1, 0 or {TRACE_TIME}, not {','.join(given.strays)!r}, so no monitors were added. "
                f"It also takes options, as in {VARIABLE}={TRACE_TIME},peak_tflops=500.",
            )
        return []
    try:
        from lightning_gpustats._core.callback import as_fallback

        # Only the caller's module shows which of Lightning's two import paths the script uses.
        is_standalone = sys._getframe(1).f_globals.get("__name__", "").startswith("lightning_fabric.")
        lightning = importlib.import_module("pytorch_lightning" if is_standalone else "lightning.pytorch")
        monitors = default_monitors(lightning.utilities.rank_zero_only.rank)
        return [as_fallback(monitor, lightning.Callback) for monitor in monitors]
    except Exception as error:
        log.warn_of_failure("Monitoring", error)
        return []


def default_monitors(rank: int) -> list["Monitor"]:
    """The three monitors, with the options of `GPUSTATS`. `rank` is passed because no session has set the log's yet."""
    monitors, problems = make_monitors(options.in_force())
    if problems and rank == 0:
        log.warn_once("variable", f"Part of {VARIABLE} is ignored. {' '.join(problems)}")
    return monitors


def make_monitors(given: Options) -> tuple[list["Monitor"], list[str]]:
    """The monitors, each with the arguments that it accepts, and a sentence on each option that was not accepted."""
    from lightning_gpustats._flops.callback import MFUMonitor
    from lightning_gpustats._gpu.callback import GPUStatsMonitor
    from lightning_gpustats._memory.callback import MemoryTracerCallback
    from lightning_gpustats._timing.callback import TimeTracerCallback

    kinds: list[type[Monitor]] = [GPUStatsMonitor, MFUMonitor, MemoryTracerCallback]
    if given.traces_time:
        kinds.append(TimeTracerCallback)
    problems = [f"{stray!r} is neither NAME=VALUE nor {TRACE_TIME}." for stray in given.strays]
    for option, value in given.arguments.items():
        takers = [kind for kind in kinds if options.takes(kind, option)]
        if not takers and options.takes(TimeTracerCallback, option):
            problems.append(f"{option} is an argument of the time tracer, so it needs {TRACE_TIME}.")
        elif not takers:
            problems.append(_no_such_name(option, kinds))
        elif isinstance(value, list):
            unmatched = (each for each in value if not any(_matching(kind, [each]) for kind in takers))
            problems += [
                f"{option}={each} can match no key. Give all, or a pattern such as host/*." for each in unmatched
            ]
    return [_made(kind, given.arguments, problems) for kind in kinds], problems


def _made(kind: type["Monitor"], given: dict[str, object], problems: list[str]) -> "Monitor":
    """Arguments are tried in the order of the signature, since a later one's range may depend on an earlier one."""
    accepted: dict[str, Any] = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if (value := given.get(f"{kind.__name__}.{name}", given.get(name, ...))) is ...:
            continue
        if isinstance(value, list):  # A monitor whose keys no pattern can match keeps its usual ones.
            value = _matching(kind, value) or None
        if _takes_only_functions(parameter):
            problems.append(f"{name} takes a function, so the script must add {kind.__name__}({name}=...) itself.")
        elif refusal := _refusal(kind, {**accepted, name: value}):
            problems.append(refusal)
        else:
            accepted[name] = value
    return kind(**accepted)


def _matching(kind: type, patterns: list[str]) -> list[str]:
    """The patterns that can match a key of this monitor. Its constructor refuses any other."""
    return [pattern for pattern in patterns if not _refusal(kind, {KEYS: [pattern]})]


def _refusal(kind: type, arguments: dict[str, Any]) -> str | None:
    try:
        kind(**arguments)
    except (TypeError, ValueError, OverflowError) as error:
        return f"For {kind.__name__}, {str(error).rstrip('.')}."
    return None


def _takes_only_functions(parameter: inspect.Parameter) -> bool:
    return {get_origin(each) or each for each in get_args(parameter.annotation)} == {Callable, type(None)}


def _no_such_name(option: str, kinds: list[type["Monitor"]]) -> str:
    parameters = (each for kind in kinds for each in inspect.signature(kind).parameters.values())
    names = sorted({each.name for each in parameters if not _takes_only_functions(each)})
    if close := difflib.get_close_matches(option, names, n=1, cutoff=0.8):
        return f"No monitor takes {option!r}. Did you mean {close[0]}?"
    return f"No monitor takes {option!r}. Choose from {', '.join(names)}."
