"""The command `run`, which starts a script so that each of its Trainers gets our monitors."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gpustats import _log as log
from lightning_gpustats._format import options
from lightning_gpustats._format.schema import Function
from lightning_gpustats._loops import environment
from lightning_gpustats._report import ReportError

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def launch(command: list[str], settings: list[str], *, traces_time: bool) -> int:
    """`settings` are the values of `--set`. This returns only on Windows."""
    if not command:
        raise ReportError("run needs a script, as in: lightning-gpustats run train.py --epochs 3")
    if not os.path.exists(command[0]):
        raise ReportError(
            f"{command[0]} does not exist. For a module or another launcher, set {options.VARIABLE}=1 instead."
        )
    factories = importlib.metadata.entry_points(group="lightning.pytorch.callbacks_factory")
    if not any(factory.module == environment.__name__ for factory in factories):
        raise ReportError("Lightning finds our monitors only once the package is installed. Install it with pip.")
    variables = {**os.environ, options.VARIABLE: _checked_options(settings, traces_time), options.RUN_VARIABLE: ""}
    with contextlib.suppress(OSError):  # Without a temporary folder, only the message about no Trainer is lost.
        variables[options.RUN_VARIABLE] = tempfile.mkdtemp(prefix="gpustats-run-")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    # Torchrun starts its ranks with `-u`.
    arguments = [sys.executable, *["-u"] * getattr(sys.stdout, "write_through", False), "--", *command]
    if os.name == "nt":  # On Windows, `exec` starts a second process and returns to the shell at once.
        return subprocess.call(arguments, env=variables)
    # The script replaces this process, so there is no need to forward signals or the exit status.
    os.execve(sys.executable, arguments, variables)


def _checked_options(settings: list[str], traces_time: bool) -> str:
    """The variable's value: any options that it already has, and then those of the flags."""
    for setting in settings:
        name, _, value = setting.partition("=")
        if not (name.strip() and value.strip()):
            raise ReportError(f"--set takes NAME=VALUE, such as peak_tflops=500, not {setting!r}.")
    inherited = options.in_force()
    earlier = [os.environ[options.VARIABLE]] if inherited.arguments or inherited.traces_time else []
    text = ",".join([*earlier, *[options.TRACE_TIME] * traces_time, *settings]) or "1"
    # Only the constructors can judge an argument. They need torch, so a run with no arguments does not import them.
    if (given := options.parse(text)).arguments or given.strays:
        _, problems = environment.make_monitors(given)
        if problems:
            raise ReportError(" ".join(problems))
    return text


def monitor_every_trainer(module: Any) -> None:
    """Called in the script's process, once it has imported `transformers.trainer`."""
    try:
        from lightning_gpustats._torch import hugging_face

        hugging_face.wrap_calls(module.Trainer, _monitored)
    except Exception as error:
        log.warn_of_failure("Monitoring", error)


def _monitored(function: Function, method: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = partial(method, trainer)
    try:
        # The monitors import Lightning, which may import transformers, so they could not be imported with it.
        from lightning_gpustats._loops.adapter import Settings
        from lightning_gpustats._loops.hugging_face import monitored_call

        call = partial(monitored_call, trainer, Settings(), function, call)
    except Exception as error:
        log.warn_of_failure("Monitoring", error)
    return call(*args, **kwargs)
