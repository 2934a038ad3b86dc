"""`estimate`: calls the user's function for a module and a batch, and estimates the memory that training needs."""

import argparse
import contextlib
import importlib.util
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lightning_gpustats._report import ReportError

if TYPE_CHECKING:
    from lightning_gpustats._estimate.result import MemoryEstimate


def estimate_target(options: argparse.Namespace) -> "MemoryEstimate":
    file, _, name = options.target.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ReportError(f"estimate takes FILE.py:FUNCTION, such as train.py:build, not {options.target}.")
    if not Path(file).is_file():
        raise ReportError(f"{file} does not exist.")

    # These import torch, which takes seconds, so a mistyped name is refused first.
    from lightning_gpustats._estimate.estimate import estimate_with
    from lightning_gpustats._estimate.files import read_only
    from lightning_gpustats._estimate.isolation import SharedState
    from lightning_gpustats._estimate.runner import DryRunner, build_with_fake_tensors
    from lightning_gpustats._estimate.settings import checked_card, checked_settings

    # Lightning itself uses deprecated parts of torch, and the user can do nothing about those warnings.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"(pytorch_)?lightning\.")
    try:
        card = checked_card(options.gpu, options.memory_gib)
        settings = checked_settings(
            card, options.precision, options.strategy, options.devices, options.accumulate_grad_batches
        )
        # What the user's code prints must not spoil the JSON.
        with _progress_line() as show, contextlib.redirect_stdout(sys.stderr), read_only(SharedState().open_files):
            show("Building the module")
            module, batch, more = _unpacked(build_with_fake_tensors(_load(Path(file), name), card), name)
            runner, numbers = DryRunner(module, batch, card, **more), itertools.count(1)
            runner.on_start = lambda purpose: show(f"Dry run {next(numbers)}: {purpose}")
            return estimate_with(runner, settings)
    except (TypeError, ValueError) as error:
        raise ReportError(str(error)) from error


@contextlib.contextmanager
def _progress_line() -> Iterator[Callable[[str], None]]:
    """Gives a function that rewrites one line on stderr, if that is a terminal. The line is erased at the end."""
    # The user's own output also goes through this console, above the progress line, and must not be parsed as markup.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if sys.stderr is None or not (sys.stderr.isatty() and console.is_interactive):
        yield lambda text: None
        return
    # Rich's refresh thread is off. It would run outside the `read_only` guard, and if a DataLoader worker were forked
    # while that thread held the console's lock, the worker would hang at its first print.
    with Live(Text(), console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda text: live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)


def _unpacked(built: Any, name: str) -> tuple[Any, Any, dict[str, Any]]:
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise ReportError(f"{name} must return a model and one batch, not a {type(built).__name__}.")
    more = built[2] if len(built) == 3 else {}
    if not isinstance(more, dict) or not more.keys() <= {"val_batch", "callbacks", "optimizer"}:
        raise ReportError(f"The third item that {name} returns must be a dict with val_batch, callbacks or optimizer.")
    return built[0], built[1], more


def _load(file: Path, name: str) -> Any:
    """Return the file's function `name`. The file runs like a script, but not as `__main__`, so it does not train."""
    module_name = file.stem if file.stem not in sys.modules else f"{file.stem}_to_estimate"
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))
    sys.argv = [str(file)]
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ReportError(f"Importing {file} raised {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        raise ReportError(f"{file} has no function called {name}.")
    return function
