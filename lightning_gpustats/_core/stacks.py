"""Walks Python's stacks, tells the user's code from other code, and describes stacks for the run files."""

import functools
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType

from msgspec.structs import astuple

from lightning_gpustats._format.schema import Failure, Place, SourceLine, Stall, ThreadStack
from lightning_gpustats._torch import private
from lightning_gpustats._torch.threads import thread_stacks

_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_NOT_THE_USERS = {*_FRAMEWORKS, "lightning_gpustats", *sys.stdlib_module_names}

_STANDARD_LIBRARY = sysconfig.get_path("stdlib").replace(os.sep, "/") + "/"
_OWN_FOLDER = Path(__file__).parents[1].as_posix() + "/"
# Lightning's packages are matched by name, since a checkout of them lies outside site-packages.
_LIBRARY = re.compile(
    r".*/(?:site|dist)-packages/(.*)"
    r"|.*/((?:pytorch_lightning|lightning/(?:pytorch|fabric)|torchinductor\w*)/.*)"
    r"|(<(?:frozen|eval_with_key).*)"
)
_COLLECTIVE_MODULES = ("torch.distributed.", "torch.nn.parallel.distributed")

_MOST_FRAMES = 100
_MOST_THREADS = 32
_LONGEST_MESSAGE = 4000

#: The outermost line is first.
Stack = list[SourceLine]


def is_users_module(name: str) -> bool:
    """Libraries other than torch and Lightning count as the user's, since a model's code is often in one."""
    return name.partition(".")[0] not in _NOT_THE_USERS


@functools.lru_cache(maxsize=1024)
def library_file(path: str) -> str | None:
    """The path of an installed library's file, from its package on. None for any other file."""
    path = path.replace(os.sep, "/")
    if path.startswith(_OWN_FOLDER):
        return "lightning_gpustats/" + path.removeprefix(_OWN_FOLDER)
    if (match := _LIBRARY.fullmatch(path)) is not None:
        return match[match.lastindex or 0]
    return path.removeprefix(_STANDARD_LIBRARY) if path.startswith(_STANDARD_LIBRARY) else None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_called_from(matches: Callable[[str, str], bool]) -> bool:
    """Whether any frame on this thread's stack `matches`, which is given the frame's module and function names."""
    return any(matches(module_of(frame), frame.f_code.co_name) for frame, _ in traceback.walk_stack(sys._getframe()))


def running_line() -> str:
    """The innermost `file:line` of the user's code on this thread's stack."""
    return _innermost_of_users(_stack(traceback.walk_stack(sys._getframe()))[::-1])


def line_that_raised(error: BaseException) -> str:
    """The innermost `file:line` of the user's code in a traceback."""
    return _innermost_of_users(_stack(traceback.walk_tb(error.__traceback__)))


def _innermost_of_users(stack: Stack) -> str:
    return next((f"{line.file}:{line.line}" for line in _users_lines(stack)), "an unknown line")


def _stack(frames: Iterable[tuple[FrameType, int | None]]) -> Stack:
    return [
        SourceLine(module_of(frame), frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames
    ]


def _users_lines(stack: Stack) -> list[SourceLine]:
    """The lines that are in the user's modules, innermost first."""
    return [line for line in reversed(stack) if is_users_module(line.module)]


def _place(stack: Stack) -> Place | None:
    """The innermost line of the user's modules. If it is in a library, `caller` is the line the user can change."""
    # Generated code, such as a dataclass's methods or the start of a spawned worker, has the file name "<string>".
    lines = [line for line in _users_lines(stack) if not line.file.startswith("<str")]
    if not lines:
        return Place(*astuple(stack[-1])) if stack else None
    place = Place(*astuple(lines[0]))
    if library_file(place.file) is not None:
        place.caller = next((line for line in lines if library_file(line.file) is None), None)
    return place


def _as_text(stack: Stack) -> list[str]:
    return [f"{line.file}:{line.line} in {line.function}" for line in stack[-_MOST_FRAMES:]]


def describe_exception(exception: BaseException) -> Failure:
    """A record that holds only text, since the exception itself would keep the step's tensors alive."""
    try:
        message = str(exception)
    except Exception:
        message = ""
    if len(message) > _LONGEST_MESSAGE:  # Both ends are kept, since a loader worker's error ends with its cause.
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    stack = _stack(traceback.walk_tb(exception.__traceback__))
    return Failure(exception=type(exception).__name__, message=message, place=_place(stack), traceback=_as_text(stack))


def describe_threads(training_thread: int, interruption: BaseException | None = None) -> Stall:
    """The stack of every thread but the caller's, and where the training thread is.

    After an `interruption`, the training thread's stack is the one that was interrupted.
    """
    stacks = {ident: _stack(reversed(frames)) for ident, frames in thread_stacks().items()}
    del stacks[threading.get_ident()]
    if interruption is not None:
        stacks[training_thread] = _stack(traceback.walk_tb(interruption.__traceback__))
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stack = stacks.get(training_thread, [])
    if _is_in_backward(stack):
        # On a GPU, Python code in backward runs on one of autograd's threads, which `threading` did not start.
        others = (stacks[ident] for ident in stacks.keys() - {training_thread, threading.main_thread().ident})
        stack = stack + next((lines for lines in others if lines and lines[0].module != "threading"), [])
    idents = sorted(stacks, key=lambda ident: ident != training_thread)[:_MOST_THREADS]
    return Stall(
        place=_place(stack),
        # DDP waits for the exchange of gradients inside backward, with no Python code of its own running.
        in_collective=bool(stack) and (stack[-1].module.startswith(_COLLECTIVE_MODULES) or _is_in_backward(stack)),
        threads=[ThreadStack(name=names.get(ident, "unnamed"), stack=_as_text(stacks[ident])) for ident in idents],
    )


def _is_in_backward(stack: Stack) -> bool:
    return bool(stack) and stack[-1].function == private.RUNS_BACKWARD
