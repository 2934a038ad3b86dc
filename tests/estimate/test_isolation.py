"""An estimate leaves the user's files and caches as they were, and their other threads free."""

import contextlib
import csv
import functools
import importlib.util
import logging
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from benchmarks.on_the_card import quick_estimate
from lightning_gpustats import estimate_memory
from lightning_gpustats._estimate.files import read_only
from lightning_gpustats._estimate.isolation import SharedState
from tests.estimate.support import DEPTH, WEIGHT, WIDTH, WORKSPACES, Stack, near, peak, rows, with_hook
from tests.support import in_new_process

REFUSAL = "An estimate leaves your files alone"


def guarded(*given):
    return read_only(SharedState(*given).open_files)


def files():
    """Every test runs in a folder of its own."""
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in Path().rglob("*")
    }


@pytest.fixture
def before():
    Path("folder").mkdir()
    for name in ("old", "folder/old"):
        Path(name).write_bytes(bytes(range(64)))
    return files()


def exporting(module):
    numpy.save("old", module.layers[0].linear.weight.detach().cpu().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["setup", "on_train_start", "on_train_batch_end"])
def test_a_hook_that_writes_is_stopped_at_its_line(before, hook):
    with pytest.raises(ValueError, match=rf"\.py:\d+ it raised PermissionError: {REFUSAL}.*old\.npy"):
        estimate_memory(with_hook(hook, exporting)(), rows(2), gpu="L4")
    assert files() == before


def test_so_is_the_function_that_builds_the_module(before):
    with pytest.raises(ValueError, match=REFUSAL):
        estimate_memory(lambda: torch.save(torch.ones(3), "old") or Stack(), rows(2), gpu="L4")
    assert files() == before


def test_a_step_that_catches_the_error_gets_no_yes(before):
    def finish(_, features):
        with contextlib.suppress(OSError):
            os.remove("old")
        return features.sum()

    assert (quick_estimate(Stack(finish), rows(2), gpu="H100").fits, files()) == ("borderline", before)


def save_safetensors():
    pytest.importorskip("safetensors.numpy").save_file({"a": numpy.ones(2)}, "old")


def write_through_a_link():
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, "link")).symlink_to(Path("old").absolute())
        link.write_text("new")


def on_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(os.remove, "old").result()


WRITES = {
    "create": lambda: Path("new").write_text("new"),
    "append": lambda: Path("old").open("a").close(),
    "update": lambda: os.open("old", os.O_RDWR),
    "touch": lambda: Path("old").touch(),
    "remove": lambda: os.remove(b"old"),
    "rename": lambda: os.replace("old", "new"),
    "truncate": lambda: os.truncate("old", 0),
    "chmod": lambda: os.chmod("old", 0o600),
    "link": lambda: os.link("old", "new"),
    "symlink": lambda: os.symlink("old", "new"),
    "mkdir": lambda: os.makedirs("new/er"),
    "rmtree": lambda: shutil.rmtree("folder"),
    "copy": lambda: shutil.copy("old", "folder"),
    "temporary file among the user's": lambda: tempfile.mkstemp(dir="."),
    "link from a temporary folder": write_through_a_link,
    "numpy": lambda: numpy.ones(2).tofile("old"),
    "memmap": lambda: numpy.memmap("old", mode="r+"),
    "torch.save": lambda: torch.save(torch.ones(2), "old"),
    "torch.jit.save": lambda: torch.jit.trace(nn.ReLU(), torch.ones(2)).save("old"),
    "torch.from_file": lambda: torch.from_file("new", True, 8),
    "torchvision": lambda: pytest.importorskip("torchvision.io").write_file("old", torch.ones(2, dtype=torch.uint8)),
    "safetensors": save_safetensors,
    "sqlite": lambda: sqlite3.connect("new"),
    "shell": lambda: os.system("rm old"),
    "subprocess": lambda: subprocess.run(["rm", "old"], check=True),
    "spawn": lambda: multiprocessing.get_context("spawn").Process(target=os.remove, args=["old"]).start(),
    "pool": on_a_pool,
    "pipe": lambda: os.mkfifo("new"),
}
#: The project depends on none of these. Each is tested where it is installed.
LIBRARIES = {
    "cv2": lambda cv2: cv2.imwrite("new.png", numpy.zeros((2, 2), "uint8")),
    "duckdb": lambda duckdb: duckdb.connect("new"),
    "faiss": lambda faiss: faiss.write_index(faiss.IndexFlatL2(2), "old"),
    "h5py": lambda h5py: h5py.File("old", "w"),
    "lmdb": lambda lmdb: lmdb.open("new"),
    "polars": lambda polars: polars.DataFrame({"a": [1]}).write_parquet("old"),
    "pyarrow.parquet": lambda parquet: parquet.write_table(sys.modules["pyarrow"].table({"a": [1]}), "old"),
    "soundfile": lambda soundfile: soundfile.write("new.wav", numpy.zeros(4), 8000),
    "tokenizers": lambda tokenizers: tokenizers.Tokenizer(tokenizers.models.BPE()).save("old"),
}
WRITES |= {
    name: lambda name=name: LIBRARIES[name](importlib.import_module(name))
    for name in LIBRARIES
    if importlib.util.find_spec(name.partition(".")[0])
}


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_each_way_to_write_is_stopped(before, write):
    with guarded(), pytest.raises(PermissionError, match=REFUSAL):
        write()
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize("worker", [threading.Thread, multiprocessing.get_context("fork").Process])
def test_threads_and_forks_that_the_step_starts_are_stopped(before, worker):
    def remove():
        with contextlib.suppress(PermissionError):
            os.remove("old")

    with guarded():
        (started := worker(target=remove)).start()
    started.join()
    assert files() == before


def test_a_library_that_is_first_imported_meanwhile_is_stopped_and_then_set_free(before, monkeypatch):
    monkeypatch.delitem(sys.modules, "safetensors", raising=False)
    with guarded():
        from safetensors import serialize_file

        with pytest.raises(PermissionError, match=REFUSAL):
            serialize_file({}, "old")
    assert (files(), type(sys.modules["safetensors"].serialize_file)) == (before, type(abs))


def test_rows_for_a_logger_of_the_users_own_are_dropped():
    logger = CSVLogger(".", name="", version="")
    with guarded():
        logger.log_metrics({"loss": 0.0}, 0)
    logger.log_metrics({"loss": 0.5}, 1)
    logger.save()
    assert Path("metrics.csv").read_text().split() == ["loss,step", "0.5,1"]


def test_files_that_were_open_already_are_not_written():
    logger = logging.Logger("mine")
    logger.addHandler(handler := logging.FileHandler("log.txt"))
    array = numpy.memmap("array", mode="w+", shape=4)
    with open("table.csv", "w") as table, open("raw", "wb", 0) as raw, contextlib.closing(sqlite3.connect("db")) as db:
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["before"])
        db.execute("create table losses (loss)")
        writes = [
            lambda: writer.writerow(["made up"]),
            lambda: print("made up", file=table),
            lambda: numpy.save(raw, numpy.ones(2)),
            lambda: os.write(raw.fileno(), b"made up"),
            lambda: array.__setitem__(0, 1),
            lambda: db.execute("insert into losses values (0.5)"),
        ]
        with guarded(writes):
            logger.error("made up")
            for write in writes:
                with pytest.raises((PermissionError, sqlite3.DatabaseError)):
                    write()
            assert db.execute("select * from losses").fetchall() == []
        writer.writerow(["after"])
        logger.error("after")
        db.execute("insert into losses values (1)")
    handler.close()
    contents = [Path(name).read_bytes() for name in ("table.csv", "log.txt", "raw", "array")]
    assert contents == [b"before\nafter\n", b"after\n", b"", bytes(4)]


def test_reading_and_temporary_files_are_fine(before, monkeypatch, tmp_path):
    sqlite3.connect("db").close()
    Path("helper_of_mine.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    before = files()
    with guarded() as guard:
        assert (len(Path("old").read_bytes()), __import__("helper_of_mine").VALUE) == (64, 3)
        os.makedirs("folder", exist_ok=True)
        Path(os.devnull).write_text("nothing")
        sqlite3.connect("file:db?mode=ro", uri=True).close()
        sqlite3.connect(":memory:").close()
        with tempfile.NamedTemporaryFile() as named, tempfile.TemporaryDirectory() as folder:
            torch.save(torch.ones(2), named.name)
            os.makedirs(f"{folder}/inner")
            shutil.copy(named.name, f"{folder}/inner")
    assert (guard.stopped, files(), os.path.exists(folder)) == ([], before, False)


def test_the_users_other_threads_write_all_the_while():
    asked, done = threading.Event(), threading.Event()

    def write():
        asked.wait(60)
        torch.save(torch.ones(2), "theirs.pt")
        print("theirs", file=log)
        subprocess.run(["touch", "touched"], check=True)
        done.set()

    def finish(_, features):
        asked.set()
        assert done.wait(60)
        return features.sum()

    with open("log.txt", "w") as log, ThreadPoolExecutor(1) as pool:
        (thread := threading.Thread(target=write)).start()
        module = Stack(finish)
        module.log_file, module.on_train_start = log, lambda: pool.submit(int)
        assert quick_estimate(module, rows(2), gpu="H100").fits == "yes"
        thread.join()
        pool.submit(Path("later").touch).result()  # The pool's thread was started inside the estimate.
    assert (sorted(os.listdir()), Path("log.txt").read_text()) == (
        ["later", "log.txt", "theirs.pt", "touched"],
        "theirs\n",
    )


def test_the_audit_hook_needs_no_global_once_python_has_begun_to_exit(monkeypatch):
    with guarded():
        pass
    for name in ("_EVENTS", "_this_thread", "_audit", "running_guard"):
        monkeypatch.setattr(f"lightning_gpustats._estimate.files.{name}", None)
    Path("late").write_text("written")


def test_the_audit_hook_runs_no_python_after_an_estimate():
    """Python could switch threads in it, while the stack sampler holds a frame and so the tensors of a step."""
    assert in_new_process(calls_for_an_audit_event)[0] == []


def calls_for_an_audit_event():
    over, calls = threading.Event(), []
    with mock.patch("sys.addaudithook", wraps=sys.addaudithook) as added, guarded(), ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        threading.Thread(target=over.wait, daemon=True).start()
    [hook] = added.call_args.args
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    hook("object.__getattr__", ())  # Python's own calls of a hook are hidden from a profiler.
    sys.setprofile(None)
    over.set()
    return [frame.f_code.co_name for frame in calls]


TABLE, TABLES, HISTORY = None, {"real": torch.ones(2)}, [1]


@functools.cache
def cached_table():
    return torch.ones(WIDTH, WIDTH)


@functools.cache
def cached_layer():
    return nn.Linear(WIDTH, WIDTH)


class Caching(Stack):
    table = None

    def training_step(self, batch, batch_idx):
        global TABLE
        if TABLE is None:
            TABLE, TABLES["new"], Caching.table = (torch.ones(WIDTH, WIDTH) for _ in range(3))
            TABLES["array"], TABLES["count"] = TABLE.numpy() * 2, 1
        cached_table()
        HISTORY.append((loss := super().training_step(batch, batch_idx)).detach())
        return loss


@pytest.mark.slow
def test_global_caches_are_counted_each_time_and_keep_no_fake_tensor():
    assert [peak(Caching) for _ in range(2)] == [near((5 * DEPTH + 4) * WEIGHT + WORKSPACES)] * 2
    assert (TABLE, Caching.table, list(TABLES), HISTORY) == (None, None, ["real", "count"], [1])
    assert cached_table().sum() == WIDTH * WIDTH
    cached_table.cache_clear()


def test_a_layer_that_the_builder_caches_is_built_anew_for_real_training():
    with pytest.raises(ValueError, match="Linear gave no loss"):
        estimate_memory(cached_layer, rows(2), gpu="H100")
    assert cached_layer().weight.count_nonzero() > WIDTH
    cached_layer.cache_clear()
