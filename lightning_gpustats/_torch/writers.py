"""Patches the writers that raise no audit event: compiled libraries, and files that are open already.

Only an estimate does this, and only while it runs. `_estimate/files.py` decides what becomes of each write.
"""

import contextlib
import functools
import importlib.machinery
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpustats._torch import patch

#: Maps a writer's arguments to the path or descriptor that it would write, or False. A logger has None instead.
FileOf = Callable[..., Any] | None
WrapperFor = Callable[[FileOf], patch.Wrapper]


def _path(position: int, keyword: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[position] if position < len(args) else kwargs.get(keyword)


def _file_of(item: Any, *_: Any, **__: Any) -> Any:
    return item.file.filename


def _duckdb_file(database: Any = ":memory:", read_only: bool = False, *_: Any, **__: Any) -> Any:
    return not read_only and not str(database).startswith(":") and str(database) != "" and database


#: The functions that write files, by module. A function that the installed version lacks is skipped.
_WRITERS: dict[str, dict[str, FileOf]] = {
    "os": {
        **dict.fromkeys(("write", "pwrite", "writev"), lambda descriptor, *_: descriptor > 2 and descriptor),
        **dict.fromkeys(("mkfifo", "mknod"), _path(0, "path")),
    },
    "numpy": {"memmap.__setitem__": lambda array, *_: array.mode != "c" and array.filename},
    "torch": {
        **dict.fromkeys(("PyTorchFileWriter.__init__", "ScriptModule.save"), _path(1, "filename")),
        "ScriptFunction.save": _path(1, "filename"),
        **dict.fromkeys(
            ("from_file", "UntypedStorage.from_file"), lambda filename, shared=False, *_, **__: shared and filename
        ),
        "autograd.profiler.profile.export_chrome_trace": _path(1, "path"),
    },
    "torchvision.io.image": {"write_file": _path(0, "filename")},
    "safetensors": {"serialize_file": _path(1, "filename")},
    "tokenizers": {"Tokenizer.save": _path(1, "path")},
    "h5py": {
        "File.__init__": lambda _, name, mode="r", *__, **___: mode not in ("r", None) and name,
        **dict.fromkeys(("Dataset.__setitem__", "Dataset.resize", "Dataset.write_direct"), _file_of),
        **dict.fromkeys(("Group.__setitem__", "Group.__delitem__", "Group.create_dataset"), _file_of),
        "Group.create_group": _file_of,
    },
    "pyarrow": {
        **dict.fromkeys(("OSFile", "memory_map"), lambda path, mode="r", *_, **__: mode not in ("r", "rb") and path),
        "output_stream": _path(0, "source"),
        **dict.fromkeys(("RecordBatchFileWriter.__init__", "RecordBatchStreamWriter.__init__"), _path(1, "sink")),
    },
    "pyarrow.parquet": {"ParquetWriter.__init__": _path(1, "where")},
    "pyarrow.feather": {"write_feather": _path(1, "dest")},
    "pyarrow.csv": {"write_csv": _path(1, "output_file")},
    "pyarrow.dataset": {"write_dataset": _path(1, "base_dir")},
    "polars": {
        **{f"DataFrame.write_{kind}": _path(1, "file") for kind in ("parquet", "csv", "ipc", "json", "ndjson", "avro")},
        **{f"LazyFrame.sink_{kind}": _path(1, "path") for kind in ("parquet", "csv", "ipc", "ndjson")},
    },
    "cv2": dict.fromkeys(("imwrite", "imwritemulti", "VideoWriter"), _path(0, "filename")),
    "soundfile": {"SoundFile.__init__": lambda _, file, mode="r", *__, **___: mode not in ("r", None) and file},
    "lmdb": dict.fromkeys(("open", "Environment"), lambda path, *_, readonly=False, **__: not readonly and path),
    "faiss": dict.fromkeys(("write_index", "write_index_binary"), _path(1, "fname")),
    "duckdb": {"connect": _duckdb_file},
    # Loggers. What a step logs through them is dropped instead of refused, since the step would not notice.
    "logging": {"FileHandler.handle": None},
    "lightning.fabric.loggers.csv_logs": {"_ExperimentWriter.log_metrics": None},
    "lightning_fabric.loggers.csv_logs": {"_ExperimentWriter.log_metrics": None},
    "torch.utils.tensorboard.writer": {"FileWriter.add_event": None},
    "wandb": {"log": None},
    "wandb.sdk.wandb_run": {"Run.log": None},
}
_BUFFERS = io.BufferedWriter, io.BufferedRandom


@contextlib.contextmanager
def libraries_wrapped(wrapper_for: WrapperFor) -> Iterator[None]:
    """Wrap the table's writers, both in the libraries that are loaded and in those that are imported meanwhile."""
    with contextlib.ExitStack() as stack:

        class Finder:
            @staticmethod
            def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
                spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _WRITERS else None
                if spec is not None and spec.loader is not None:
                    load = spec.loader.exec_module

                    def load_and_wrap(module: Any) -> None:
                        load(module)
                        if Finder in sys.meta_path:
                            _wrap_libraries({name}, wrapper_for, stack)

                    spec.loader.exec_module = load_and_wrap
                return spec

        _wrap_libraries(_WRITERS.keys() & sys.modules.keys(), wrapper_for, stack)
        sys.meta_path.insert(0, Finder)
        stack.callback(sys.meta_path.remove, Finder)
        yield


def _wrap_libraries(modules: set[str], wrapper_for: WrapperFor, stack: contextlib.ExitStack) -> None:
    replaced = []
    for module in modules:
        for path, file_of in _WRITERS[module].items():
            *owners, name = path.split(".")
            owner = functools.reduce(lambda outer, part: getattr(outer, part, None), owners, sys.modules.get(module))
            if (writer := getattr(owner, name, None)) is not None:
                stack.callback(patch.wrap_attribute(owner, name, wrapper_for(file_of)))
                if not owners:
                    replaced.append((name, writer, getattr(owner, name)))
    stack.callback(_replace_imports, [(name, new, old) for name, old, new in reversed(replaced)])
    _replace_imports(replaced)


def _replace_imports(replacements: list[tuple[str, Any, Any]]) -> None:
    """Swaps the writers in every module that took its own reference with `from library import writer`."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)):
            names = object.__getattribute__(module, "__dict__")  # Any other way would load a lazy module.
            for name, old, new in replacements:
                if name in names and names[name] is old:
                    names[name] = new


@contextlib.contextmanager
def open_files_wrapped(objects: list[Any], wrapper_for: WrapperFor, authorize: Callable[..., int]) -> Iterator[None]:
    """Wraps the writing methods of the open files in `objects`, and sets `authorize` on its SQLite connections."""
    # A buffer may flush what other threads wrote, so the raw file under it is left alone.
    buffered = {id(_attempt(getattr, item, "raw")) for item in objects if issubclass(type(item), _BUFFERS)}
    database = getattr(sys.modules.get("sqlite3"), "Connection", ())
    with contextlib.ExitStack() as stack:
        for item in objects:
            if issubclass(type(item), database):
                _attempt(item.set_authorizer, authorize)
                stack.callback(_attempt, item.set_authorizer, None if sys.version_info >= (3, 11) else authorize)
            elif type(item) is io.TextIOWrapper:
                if _is_a_writable_file(item):
                    # Text then reaches the buffer at once, in the thread that wrote it, even from a `csv.writer`.
                    stack.callback(_attempt, item.reconfigure, write_through=item.write_through)
                    _attempt(item.reconfigure, write_through=True)
                    _wrap_file(item.buffer, wrapper_for, stack)
            elif id(item) not in buffered:
                _wrap_file(item, wrapper_for, stack)
        yield


def _wrap_file(file: Any, wrapper_for: WrapperFor, stack: contextlib.ExitStack) -> None:
    if issubclass(type(file), (*_BUFFERS, io.FileIO)) and _is_a_writable_file(file):
        descriptor = _attempt(file.fileno)
        for name in ("write", "truncate", "close"):
            stack.callback(patch.wrap_attribute(file, name, wrapper_for(lambda *_: descriptor)))


def _is_a_writable_file(file: Any) -> bool:
    """Standard output and standard error do not count."""
    return bool(_attempt(file.writable)) and _attempt(file.fileno) not in (1, 2)


def _attempt(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `method`, or returns None if it raises: a file may be closed, or a database belong to another thread."""
    with contextlib.suppress(Exception):
        return method(*args, **kwargs)
