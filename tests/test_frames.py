"""Reading other threads' stacks, which must neither deadlock nor change how the garbage collector is set."""

import gc
import subprocess
import sys
import threading

import pytest

from lightning_gpustats._torch.threads import thread_stacks
from tests.support import ROOT

# Freeing a `threading.local` takes the lock that `sys._current_frames()` holds. Each round leaves one as garbage, and
# moves the start of the next collection on by one allocation, so that some round has it inside the read.
COLLECTION_AT_EVERY_POINT = """
import gc, threading
from lightning_gpustats._core.stacks import describe_threads

for allocations in range(1, 60):
    done = threading.Event()
    threads = [threading.Thread(target=done.wait) for _ in range(8)]
    for thread in threads:
        thread.start()
    gc.collect(0)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(allocations)
    described = describe_threads(threads[0].ident)
    assert gc.get_threshold()[0] == allocations
    gc.set_threshold(700)
    assert len(described.threads) == 8
    done.set()
    for thread in threads:
        thread.join()
"""


@pytest.mark.slow
def test_a_collection_that_falls_due_in_the_read_does_not_deadlock():
    subprocess.run([sys.executable, "-c", COLLECTION_AT_EVERY_POINT], cwd=ROOT, check=True, timeout=60)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_stacks_come_innermost_first_and_the_collector_stays_as_it_was_set(switch):
    thresholds = gc.get_threshold()
    switch()
    try:
        stack = thread_stacks()[threading.get_ident()]
        assert (gc.isenabled(), gc.get_threshold()) == (switch is gc.enable, thresholds)
    finally:
        gc.enable()
    frames = [frame for frame, _ in stack]
    assert frames[frames.index(sys._getframe()) + 1] is sys._getframe(1)


def test_nothing_else_reads_the_frames_of_other_threads():
    files = (ROOT / "lightning_gpustats").rglob("*.py")
    assert [file.name for file in files if "_current_frames" in file.read_text(encoding="utf-8")] == ["threads.py"]
