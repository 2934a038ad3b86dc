"""Stops the user's code from creating, changing or removing a file while it runs for an estimate.

An audit hook sees whatever Python does to files, and `_torch/writers.py` reports what compiled libraries do. Only the
estimating thread is guarded, with the threads and tasks that it starts. An OS sandbox would need no list of libraries,
but it cannot be lifted, so a library's thread pool that started under the sandbox could never write again.
"""

import contextlib
import os
import re
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lightning_gpustats._core.stacks import is_called_from, library_file, module_of, running_line
from lightning_gpustats._torch import patch, writers
from lightning_gpustats._torch.estimating import start_method_of

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
#: For each audit event that changes files, the positions of their paths among its arguments.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.chown", "os.chflags"), (0,)),
    **dict.fromkeys(("os.utime", "os.setxattr", "os.removexattr", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    **dict.fromkeys(("os.symlink", "_winapi.CopyFile2"), (1,)),
}
_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile"}
_MAKES_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_EVENTS = {"open", "os.mkdir", "sqlite3.connect", *_CHANGES, *_STARTS_A_PROGRAM, *_MAKES_TEMPORARY}
#: These modules may start programs, since they do so only to query the machine.
_ASKING_MODULES = ("platform", "ctypes.util", "uuid")
_NO_DATABASE_FILE = re.compile(r"^(:memory:)?$|^file:(:memory:|.*[?&](mode=(ro|memory)|immutable=1)\b)")
_DEVICE = re.compile(r"/dev/(null|tty|std(out|err)|pts/\d+)|\\\\\.\\nul", re.IGNORECASE)
_SHARED_MEMORY = Path("/dev/shm")
#: SQLITE_READ, _SELECT, _TRANSACTION, _FUNCTION and _RECURSIVE.
_READING_ACTIONS = {20, 21, 22, 31, 33}

#: Operators and patches are registered for the whole process, so estimates take turns.
_ONE_AT_A_TIME = threading.RLock()
_this_thread = threading.local()


@dataclass
class Guard:
    #: The user's line of each attempt that was stopped. The user's code may have caught the error.
    stopped: list[str] = field(default_factory=list)
    #: The temporary files and folders that were made under this guard. Writing to them is allowed.
    temporary: set[Path] = field(default_factory=set)
    #: Whether numpy has been given values that were never computed.
    has_exported: bool = False
    is_over: bool = False


def running_guard() -> Guard | None:
    """None on a thread that does not work for an estimate."""
    guard: Guard | None = getattr(_this_thread, "guard", None)
    return None if guard is None or (guard.is_over and _this_thread.may_outlive) else guard


@contextlib.contextmanager
def read_only(open_files: list[Any]) -> Iterator[Guard]:
    """Blocks writes to the user's files, even through the handles in `open_files`. Calls may be nested."""
    with _ONE_AT_A_TIME, writers.open_files_wrapped(open_files, _checked_writer, _authorize):
        if (guard := running_guard()) is not None:
            yield guard
            return
        tempfile.gettempdir()  # Its first call tries out folders by writing to them.
        guard = Guard()
        try:
            with (
                writers.libraries_wrapped(_checked_writer),
                # Threads and tasks that a guarded thread starts are guarded too. A fork inherits the guard by itself.
                patch.wrapped("start_thread", _start_guarded_thread),
                patch.wrapped("submit_task", _submit_guarded),
                patch.wrapped("start_process", _start_only_by_fork),
                _under(guard),
            ):
                yield guard
        finally:
            guard.is_over = True


def _check_change(path: Any) -> None:
    """Raise unless this thread may change the file, which is given by its path or its descriptor."""
    if (guard := running_guard()) is None:
        return
    if type(path) is int:
        if not os.path.isfile(path := os.path.realpath(f"/dev/fd/{path}")):
            return
    elif not isinstance(path, str | bytes | os.PathLike) or _DEVICE.fullmatch(os.path.abspath(os.fsdecode(path))):
        return
    named = Path(os.fsdecode(path)).absolute()
    allowed = {*guard.temporary, *_download_caches()}
    places = (Path(os.path.realpath(named.parent), named.name), Path(os.path.realpath(named)))  # It may be a link.
    if all(not allowed.isdisjoint((place, *place.parents)) for place in places):
        return
    if "__pycache__" in named.parts and library_file(str(named)) is None:
        raise PermissionError  # Python then imports the user's module without caching its bytecode.
    _stop(f"change {named}")


def _stop(attempt: str) -> None:
    if (guard := running_guard()) is not None and not _is_a_library_starting():
        guard.stopped.append(running_line())
        raise PermissionError(
            f"An estimate leaves your files alone, so it may not {attempt}. Do that outside the estimate, or write "
            "under self.logger.log_dir."
        )


def _checked_writer(file_of: writers.FileOf) -> patch.Wrapper:
    def check_and_write(write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if running_guard() is not None:
            if file_of is None:
                return None  # A logger's record is dropped.
            _check_change(file_of(*args, **kwargs))
        return write(*args, **kwargs)

    return check_and_write


def _authorize(action: int, *_: Any) -> int:
    if action not in _READING_ACTIONS:
        _stop("change an SQLite database")  # SQLite denies the statement if its authorizer raises.
    return 0


def _switch_hook_on() -> patch.Cancel:
    # A daemon's estimate may outlive this module's globals, which Python sets to None as it exits.
    events, this_thread, audit = _EVENTS, _this_thread, _audit

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in events and this_thread.__dict__.get("guard") is not None:
            audit(event, args)

    return patch.on_audit_event(hook)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if (guard := running_guard()) is None:
        return
    if event == "open":
        # Skip descriptors, which are open already, and folders, which `tempfile` passes before it has picked a name.
        if args[2] & _WRITING_FLAGS and type(args[0]) is not int and not os.path.isdir(args[0]):
            _check_change(args[0])
    elif event == "os.mkdir":
        folder = Path(os.path.realpath(os.fsdecode(args[0])))
        if not folder.exists() and not any(folder in cache.parents for cache in _download_caches()):
            _check_change(args[0])
    elif event in _MAKES_TEMPORARY:
        path = Path(os.path.realpath(os.fsdecode(args[0])))
        if path.parent in (Path(os.path.realpath(tempfile.gettempdir())), _SHARED_MEMORY) and not path.exists():
            guard.temporary.add(path)
    elif event == "sqlite3.connect":
        if not _NO_DATABASE_FILE.search(os.fsdecode(args[0])):
            _check_change(args[0])
    elif event in _STARTS_A_PROGRAM:
        if not is_called_from(lambda module, _: module in _ASKING_MODULES):
            _stop("start a program, whose writes it cannot see")
    # `rmtree` is checked once, by its root. The removals inside it are skipped, as their paths are relative.
    elif event == "shutil.rmtree" or not is_called_from(lambda *frame: frame == ("shutil", "rmtree")):
        for position in _CHANGES[event]:
            _check_change(args[position])


def _download_caches() -> list[Path]:
    """The hubs' cache folders. They stay writable, since building a model may download its configuration."""
    hub = sys.modules.get("huggingface_hub.constants")
    folders = torch.hub.get_dir(), getattr(hub, "HF_HUB_CACHE", None), getattr(hub, "HF_XET_CACHE", None)
    return [Path(os.path.realpath(folder)) for folder in folders if folder]


def _is_a_library_starting() -> bool:
    """Whether an installed library is being imported. It may then write files of its own, such as a font cache."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if library_file(frame.f_code.co_filename) is None:
            return False
        if module_of(frame).endswith("importlib._bootstrap") or module_of(frame) == "_frozen_importlib":
            return True
    return False


@contextlib.contextmanager
def _under(guard: Guard | None, *, may_outlive: bool = False) -> Iterator[None]:
    """Puts the running thread under `guard`. A thread that `may_outlive` the estimate is free once that is over."""
    before = dict(vars(_this_thread))
    # For a thread that may outlive the estimate, the estimate's own thread keeps the hook on.
    switch_off = _switch_hook_on() if guard is not None and not may_outlive else lambda: None
    _this_thread.guard, _this_thread.may_outlive = guard, may_outlive
    try:
        yield
    finally:
        switch_off()
        vars(_this_thread).update({"guard": None, **before})


def _inheriting(function: Callable[..., Any], guard: Guard, *, may_outlive: bool = False) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with _under(guard, may_outlive=may_outlive):
            return function(*args, **kwargs)

    return guarded


def _start_guarded_thread(start: Any, thread: Any) -> None:
    if (guard := running_guard()) is not None:  # A daemon may be a service that real training goes on to use.
        thread.run = _inheriting(thread.run, guard, may_outlive=thread.daemon)
    start(thread)


def _submit_guarded(submit: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    guard = running_guard()
    with _under(None):  # Guard only the task: a thread that the pool starts now will run other tasks too.
        return submit(pool, task if guard is None else _inheriting(task, guard), *args, **kwargs)


def _start_only_by_fork(start: Any, process: Any) -> None:
    if running_guard() is not None and start_method_of(process) != "fork":
        _stop("spawn a process, whose writes it cannot see. A DataLoader needs num_workers=0 here")
    start(process)
