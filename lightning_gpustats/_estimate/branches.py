"""Finds the branches that training on a card would take and a dry run does not, by reading the lines that run."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch.overrides import TorchFunctionMode

from lightning_gpustats._core.stacks import is_users_module, library_file, module_of

TESTS_THE_DEVICE = re.compile(r"""\.(is_cuda|on_gpu)\b|\.type\s*(==|!=|in)\s*\(?["'](cuda|cpu)""")
LOOKS_FOR_A_CARD = re.compile(r"\bcuda\.is_available\(")
#: Matches a line that compares or aliases a step counter. `step % n == 0` is exempt: a dry run takes both its branches.
WAITS_FOR_LATER = re.compile(
    r"^(?=.*(<|(?<!-)>|[=!]=|\b(if|elif|while)\b)|\s*\w+\s*=\s[\w.]+\s*$)"
    r".*\b(global_step|current_epoch|batch_idx)\b(?!\s*(%\s*[\w.]+\s*[=!]|=)=\s*0\b)"
)
GATHERS = re.compile(r"\b(dist|distributed)\b[\w.]*\.(all_gather|all_to_all|gather)\w*\(")
_TRAINING_HOOK = re.compile(r"on_(?!test_|predict_)")
_TESTS_A_NUMBER = re.compile(r"\b(if|elif|while)\b((?!\belse\b)[^:])*(\.item|\bfloat|\bint)\(")
#: A branch is harmless if its line, or the first line of its block, has one of these words: it only checks or tidies.
_IS_HARMLESS = re.compile(r"\b(assert|raise|isnan|isinf|isfinite|empty_cache|synchronize)\b")
#: Frames of these modules are skipped when we look up the stack for the line that read a tensor.
_PLUMBING = ("lightning_gpustats.", "torch.overrides", "torch._compile", "torch._dynamo", "torch.utils._")


def _statement(file: str, line: int) -> str:
    """The text of a line without its comment, or nothing if the line is harmless."""
    this, following = (linecache.getline(file, number).partition("#")[0] for number in (line, line + 1))
    return "" if _IS_HARMLESS.search(this + following if this.rstrip().endswith(":") else this) else this


def read_picks_a_branch(*, is_number: bool) -> bool:
    """Whether the value that is being read from a tensor decides what the user's code does next."""
    frame, line = next(
        entry for entry in traceback.walk_stack(sys._getframe()) if not module_of(entry[0]).startswith(_PLUMBING)
    )
    if not is_users_module(module_of(frame)):
        return False
    if not linecache.getline(frame.f_code.co_filename, line):
        return not is_number
    statement = _statement(frame.f_code.co_filename, line)
    return bool(_TESTS_A_NUMBER.search(statement) if is_number else statement)


class UsersFunctions(TorchFunctionMode):
    """Collects the functions in the user's own files that lead to a call of torch, within its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._found: set[CodeType] = set()

    def __enter__(self) -> Any:
        self._outermost = id(sys._getframe(1))
        return super().__enter__()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: Any = sys._getframe()
        while frame is not None and id(frame) != self._outermost:
            if library_file(frame.f_globals.get("__file__") or frame.f_code.co_filename) is None:
                self._found.add(frame.f_code)
            frame = frame.f_back
        return function(*args, **(kwargs or {}))

    def add_hooks_of(self, owner: object) -> None:
        """Adds the user's training hooks and properties, which may call torch only in a later epoch, or never."""
        for name, member in [item for cls in type(owner).__mro__ for item in vars(cls).items()]:
            function = member.fget if type(member) is property else member if _TRAINING_HOOK.match(name) else None
            if type(function) is FunctionType and library_file(function.__code__.co_filename) is None:
                self._found.add(function.__code__)

    def lines_with(self, pattern: re.Pattern[str]) -> list[str]:
        lines = {
            (code.co_filename, line)
            for code in self._found
            for *_, line in code.co_lines()
            if line and pattern.search(_with_usual_names(_statement(code.co_filename, line), code))
        }
        return [f"{file}:{line}" for file, line in sorted(lines)]


def _with_usual_names(statement: str, code: CodeType) -> str:
    """Renames a step's index parameter to `batch_idx`, so that the patterns match whatever the user called it."""
    if code.co_name in ("training_step", "validation_step") and code.co_argcount > 2:
        return re.sub(rf"\b{code.co_varnames[2]}\b", "batch_idx", statement)
    return statement
