"""Walks Python's stacks, and tells the user's code from ours, the frameworks' and Python's own.

Python stacks as text for the run files, and what they say of where a rank is.
"""

import functools
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from lightning_gpustats._torch.threads import thread_stacks

_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_NOT_THE_USERS = {*_FRAMEWORKS, "lightning_gpustats", *sys.stdlib_module_names}

_STANDARD_LIBRARY = sysconfig.get_path("stdlib").replace(os.sep, "/") + "/"
_OWN_FOLDER = Path(__file__).parents[1].as_posix() + "/"
# The packages are named in case they are installed from a checkout.
_LIBRARY = re.compile(
    r".*/(?:site|dist)-packages/(.*)"
    r"|.*/((?:pytorch_lightning|lightning/(?:pytorch|fabric)|torchinductor\w*)/.*)"
    r"|(<(?:frozen|eval_with_key).*)"
)


def is_users_module(name: str) -> bool:
    """Other libraries count as the user's, since a model's code is often in one."""
    return name.partition(".")[0] not in _NOT_THE_USERS


@functools.lru_cache(maxsize=1024)
def library_file(path: str) -> str | None:
    """The path from its package on, or None for a file that is no installed library's."""
    path = path.replace(os.sep, "/")
    if path.startswith(_OWN_FOLDER):
        return "lightning_gpustats/" + path.removeprefix(_OWN_FOLDER)
    if (match := _LIBRARY.fullmatch(path)) is not None:
        return match[match.lastindex or 0]
    return path.removeprefix(_STANDARD_LIBRARY) if path.startswith(_STANDARD_LIBRARY) else None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_called_from(matches: Callable[[str, str], bool]) -> bool:
    """`matches` is given the module and the function of each frame."""
    return any(matches(module_of(frame), frame.f_code.co_name) for frame, _ in traceback.walk_stack(sys._getframe()))


def running_line() -> str:
    """The innermost `file:line` of the user's on this thread's stack."""
    return _first_line_of_users(traceback.walk_stack(sys._getframe()))


def line_that_raised(error: BaseException) -> str:
    """The innermost `file:line` of the user's in a traceback."""
    return _first_line_of_users(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first_line_of_users(innermost_first: Iterator[tuple[FrameType, int]]) -> str:
    for frame, line in innermost_first:
        if is_users_module(module_of(frame)):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


_COLLECTIVE_MODULES = ("torch.distributed.", "torch.nn.parallel.distributed")
_MOST_FRAMES = 100
_MOST_THREADS = 32
_LONGEST_TEXT = 4000


class StackLine(NamedTuple):
    module: str
    file: str
    line: int | None
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def _lines(frames: Iterable[tuple[FrameType, int | None]]) -> list[StackLine]:
    return [StackLine(module_of(frame), frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def _place(stack: list[StackLine]) -> dict[str, Any] | None:
    """The innermost line outside Python's library, torch and Lightning, or else the innermost of all.

    Where that is another library's, its `caller` is the user's own line, which is the one that they can change.
    """
    lines = [line for line in reversed(stack) if is_users_module(line.module) and not line.file.startswith("<str")]
    if not lines:
        return stack[-1]._asdict() if stack else None
    own = next((line for line in lines if library_file(line.file) is None), lines[0])
    return {**lines[0]._asdict(), "caller": None if own is lines[0] else own._asdict()}


def describe_exception(exception: BaseException) -> dict[str, Any]:
    """Text alone: the exception itself would keep the step's tensors alive."""
    try:
        message = str(exception)
    except Exception:
        message = ""
    if len(message) > _LONGEST_TEXT:  # A loader worker's error ends with its cause.
        message = f"{message[: _LONGEST_TEXT // 2]} ... {message[-_LONGEST_TEXT // 2 :]}"
    stack = _lines(traceback.walk_tb(exception.__traceback__))
    return {
        "exception": type(exception).__name__,
        "message": message,
        "place": _place(stack),
        "traceback": list(map(str, stack[-_MOST_FRAMES:])),
    }


def describe_threads(training_thread: int, interruption: BaseException | None = None) -> dict[str, Any]:
    """The stack of every thread but the caller's, outermost line first, and where the training thread is.

    After an `interruption`, the training thread's stack is the one that was interrupted.
    """
    stacks = {ident: _lines(reversed(frames)) for ident, frames in thread_stacks().items()}
    del stacks[threading.get_ident()]
    if interruption is not None:
        stacks[training_thread] = _lines(traceback.walk_tb(interruption.__traceback__))
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stack = stacks.get(training_thread, [])
    if _is_in_backward(stack):
        # On a GPU, Python code in backward runs on one of autograd's threads, which `threading` did not start.
        others = (stacks[ident] for ident in stacks.keys() - {training_thread, threading.main_thread().ident})
        stack = stack + next((lines for lines in others if lines and lines[0].module != "threading"), [])
    idents = sorted(stacks, key=lambda ident: ident != training_thread)[:_MOST_THREADS]
    return {
        "place": _place(stack),
        # DDP waits for its gradients' exchange inside backward, with no Python code of its own running.
        "in_collective": bool(stack) and (stack[-1].module.startswith(_COLLECTIVE_MODULES) or _is_in_backward(stack)),
        "threads": [
            {"name": names.get(ident, "unnamed"), "stack": list(map(str, stacks[ident][-_MOST_FRAMES:]))}
            for ident in idents
        ],
    }


def _is_in_backward(stack: list[StackLine]) -> bool:
    return bool(stack) and stack[-1].module.startswith("torch.autograd") and "backward" in stack[-1].function
