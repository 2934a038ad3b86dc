"""Reads one sampled stack: which lines in it are the user's, which library call they are in, and what that does."""

import builtins
import dis
import io
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from lightning_gpustats._core.stacks import is_users_module, library_file
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Doing, SampledStack, StackFrame
from lightning_gpustats._torch import private
from lightning_gpustats._torch.threads import FrameCopy

_MOST_USERS_FRAMES, _MOST_LIBRARY_FRAMES = 12, 6
_MOST_CACHED = 4096
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_HUGGING_FACE_TRAINS = "transformers/trainer.py:train"

#: What a stack is doing if the place calls a function that fits, as "file:function". The first that fits counts.
_DOING: dict[Doing, re.Pattern[str]] = {
    "anomaly": re.compile(r"torch/fx/traceback\.py:format_stack$"),
    "workers": re.compile(rf"torch.*dataloader\.py:\S*{private.WAITS_FOR_WORKERS}$"),
    "sync": re.compile(r"torch/_tensor_str\.py:"),
    "python": re.compile(r"torchmetrics/"),  # A metric is a module, but no part of the model.
    "model": re.compile(r"torch/(nn/modules/|autograd/|optim/|_dynamo/|_inductor/|distributed/)"),
}
#: These only pass a call on, so they do not say which call it is.
_WRAPPER = re.compile(
    r"^(torch/(nn/modules/module|_dynamo/eval_frame|utils/_contextlib)\.py|lightning_gpustats/|contextlib|<)"
    r"|[.:]\w*(wrap|inner|decorat|_use_grad)\w*$"
)
_SYNCS = re.compile(r"(^(bool|float|int)|\.(item|cpu|cuda|tolist|nonzero|unique|masked_select)|synchronize)$")
_OPERATORS = re.compile(r"BINARY|INPLACE|UNARY|COMPARE|STORE_S(UBSCR|LICE)")
# Python 3.10 also stops at these instructions between two bytecodes, so there they do not show a wait.
_TRUTH_TESTS = re.compile(r"TO_BOOL|POP_JUMP_(FORWARD_)?IF_(TRUE|FALSE)" if sys.version_info >= (3, 11) else "TO_BOOL")
_PLAIN_TYPES = (list, dict, set, str, bytes, np.ndarray, io.BufferedReader, re.Pattern)
_COMPREHENSION = re.compile(r"(\.<locals>)?\.<(genexpr|\w+comp)>")

_Result = TypeVar("_Result")


class _Frame(NamedTuple):
    """All that is asked of a frame, worked out once."""

    owner: Literal["user", "library", "framework"]
    file: str
    function: str
    line: int | None
    package: str = ""
    doing: Doing | None = None
    is_wrapper: bool = False
    starts_loop: bool = False


class _Instruction(NamedTuple):
    name: str
    #: For a call, the dotted name that the source calls, such as "time.sleep".
    callee: str = ""
    drops_result: bool = False


def _cached(function: Callable[[CodeType, int], _Result]) -> Callable[[CodeType, int], _Result]:
    """Caches by the code's identity. Equal code may be in two files, and compiled code may have no hash at all."""
    cache: dict[tuple[int, int], tuple[CodeType, _Result]] = {}

    def look_up(code: CodeType, offset: int) -> _Result:
        if (entry := cache.get((id(code), offset))) is None:
            if len(cache) >= _MOST_CACHED:
                cache.clear()
            entry = cache[id(code), offset] = code, function(code, offset)
        return entry[1]

    return look_up


@_cached
def _frame(code: CodeType, offset: int) -> _Frame:
    path = code.co_filename
    file, function = library_file(path), _COMPREHENSION.sub("", getattr(code, "co_qualname", code.co_name))
    line = next((line for _, until, line in code.co_lines() if offset < until), None)
    if file is None and not path.startswith("<str"):
        return _Frame("user", path, function, line)
    file = file or path
    package, call = re.split(r"[/.]", file)[0], f"{file}:{function}"
    place = f"{file}:{code.co_name}"
    is_library = is_users_module(package) and not package.startswith(("<", "torchinductor"))
    return _Frame(
        "library" if is_library else "framework",
        file,
        function,
        line,
        package,
        doing=next((doing for doing, pattern in _DOING.items() if pattern.match(call)), None),
        is_wrapper=bool(_WRAPPER.search(call)),
        starts_loop=place == _HUGGING_FACE_TRAINS or (not is_library and place.endswith(private.STARTS_LOOPS)),
    )


def read_stack(stack: Sequence[FrameCopy], bucket: Bucket) -> SampledStack:
    """`stack` has the innermost frame first, and `bucket` is what the loop was doing."""
    code, offset, names = stack[0]
    instruction = instruction_at(code, offset)
    callee = instruction.callee
    innermost_first = (_frame(code, offset) for code, offset, _ in stack)
    frames = list(itertools.takewhile(lambda frame: not frame.starts_loop, innermost_first))[::-1]
    # Python gives up the GIL as a function starts, so the time until then belongs to its caller.
    if instruction.name == "RESUME":
        frames = frames[:-1]
    users = [index for index, frame in enumerate(frames) if frame.owner == "user"]
    after_users = users[-1] + 1 if users else 0
    libraries = [index for index in range(after_users, len(frames)) if frames[index].owner == "library"]
    called = frames[(users or libraries or [-1])[-1] + 1 :]
    doings = {frame.doing for frame in called}
    doing = next((doing for doing in _DOING if doing in doings), None)
    is_compiling = any(frame.file == "torch/_dynamo/convert_frame.py" for frame in called)
    if type(names.get(callee.rpartition(".")[0])) in _PLAIN_TYPES:  # It calls a method of a global list or array.
        doing = doing or "python"
    elif _SYNCS.search(callee) or _TRUTH_TESTS.fullmatch(instruction.name):
        doing = "sync"
    elif doing is None:
        doing = "operator" if frames and _is_in_torch(frames[-1], instruction, names) else "python"
    if not (users or libraries):  # Lightning's loops say least, so start from the last of Lightning's frames.
        called = called[max((i for i, frame in enumerate(called) if frame.package in _LIGHTNING), default=0) :]
        called = [frame for frame in called if frame.package == "torch"] + called
    entry = next((frame for frame in called if not frame.is_wrapper), None)
    kept = [frames[index] for index in users[-_MOST_USERS_FRAMES:] + libraries[-_MOST_LIBRARY_FRAMES:]]
    return SampledStack(
        bucket="compilation" if is_compiling else bucket,
        doing=doing,
        frames=tuple(StackFrame(frame.file, frame.line, frame.function, frame.owner != "user") for frame in kept),
        inside=callee.lstrip(".") if entry is None else f"{entry.package}.{entry.function}",
    )


def _is_in_torch(frame: _Frame, instruction: _Instruction, names: dict[str, Any]) -> bool:
    """Whether the innermost frame may be running an operator. Its variables are never read, so this is a guess."""
    if frame.owner != "user" and "torch" not in names:
        return frame.package == "torch"
    if not instruction.callee:
        return bool(_OPERATORS.match(instruction.name))
    root, _, attributes = instruction.callee.partition(".")
    known, method = names.get(root), attributes.rpartition(".")[2]
    if type(known) is ModuleType:
        return str(vars(known).get("__name__")).partition(".")[0] == "torch"
    if method:  # An attribute such as `self.activation` may hold a function of torch.
        # A tensor's `sort` or `add` returns its result, so a call that drops it is a list's or a set's.
        may_be_tensors = hasattr(torch.Tensor, method) and not instruction.drops_result
        return may_be_tensors or not any(hasattr(kind, method) for kind in _PLAIN_TYPES)
    if type(known) is BuiltinFunctionType:
        return str(known.__module__).partition(".")[0] == "torch"
    return root not in names and not hasattr(builtins, root)


@_cached
def instruction_at(code: CodeType, offset: int) -> _Instruction:
    """A native function has no frame, so the code that calls it is the only way to its name."""
    names = (dis.opname[opcode] for opcode in code.co_code[max(0, offset) :: 2])
    name = next(names)
    if "CALL" not in name:
        return _Instruction(name)
    of_this_call = ("CACHE", "CALL") if name == "PRECALL" else ("CACHE",)
    following = next((later for later in names if later not in of_this_call), None)
    return _Instruction(name, _callee(code, offset), drops_result=following == "POP_TOP")


if sys.version_info >= (3, 11):

    def _callee(code: CodeType, offset: int) -> str:
        first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        lines = [linecache.getline(code.co_filename, number).encode() for number in range(first or 0, (last or 0) + 1)]
        text = (b"".join(lines[:-1]) + lines[-1][:end])[start:].decode(errors="replace").rstrip()
        removed = 1
        while removed:  # `ast.parse` is not used, since on Python 3.11 it can make another thread's call of it fail.
            text, removed = re.subn(r"\([^()]*\)", "\0", text)
        match = re.search(r"(?<![\w.])([\w.]+)\0$", text)
        return match[1] if match else ""

else:

    def _callee(code: CodeType, offset: int) -> str:
        """Python 3.10 records no columns, so step back over the arguments' bytecode to the names that were loaded."""
        *before, call = (at for at in dis.get_instructions(code) if at.offset <= offset and at.opname != "EXTENDED_ARG")
        arguments = -dis.stack_effect(call.opcode, call.arg) - (call.opname == "CALL_METHOD")
        while before and (arguments > 0 or "JUMP" in before[-1].opname):
            at = before.pop()  # Only one branch of `a if test else b` runs, and a jump ends the first.
            arguments -= dis.stack_effect(at.opcode, at.arg, jump=False) - (at.opname == "JUMP_FORWARD")
        attributes = ""
        while before and before[-1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes = f".{before.pop().argval}{attributes}"
        is_variable = before and before[-1].opname in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
        return f"{before[-1].argval}{attributes}" if is_variable else attributes
