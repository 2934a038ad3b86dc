import io
import logging
import subprocess
import sys

import pytest
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, get_log_level, log_to_file, set_log_level
from lightning_gpustats._log import forget_messages
from tests.support import Task, loader, make_trainer


def test_levels_by_name_or_number():
    assert get_log_level() == logging.INFO
    set_log_level("warning")
    assert get_log_level() == logging.WARNING
    set_log_level(logging.DEBUG)
    assert get_log_level() == logging.DEBUG


@pytest.mark.parametrize("level", ["loud", None, 1.5, True, -1])
def test_a_bad_level_is_refused(level):
    with pytest.raises(ValueError, match="level must be"):
        set_log_level(level)
    assert get_log_level() == logging.INFO


def test_the_level_silences_a_run(tmp_path, messages):
    set_log_level("ERROR")
    make_trainer(tmp_path, [GPUStatsMonitor()], logger=False).fit(Task(), loader())
    assert messages.records == []


@pytest.mark.usefixtures("debug_level")
def test_log_to_file_writes_each_message_once_until_it_is_stopped(tmp_path):
    log_to_file(tmp_path / "first")
    log_to_file(tmp_path / "second")
    make_trainer(tmp_path / "a", [GPUStatsMonitor()]).fit(Task(), loader())
    log_to_file(None)
    forget_messages()  # Otherwise the second run would have no such notice to write.
    make_trainer(tmp_path / "b", [GPUStatsMonitor()]).fit(Task(), loader())
    assert not list((tmp_path / "first").iterdir())
    assert (tmp_path / "second" / "gpustats-rank0.log").read_text().count("DEBUG Running on cpu") == 1


def test_log_to_file_refuses_a_path_that_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        log_to_file(tmp_path / "file")


@pytest.mark.parametrize("setup", ["", "import logging; logging.basicConfig()"])
def test_a_message_reaches_the_console_once(setup):
    script = f"from lightning_gpustats import _log\n{setup}\n_log.inform_once('a', 'hello')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr.count("hello")) == ("", 1)


@pytest.mark.usefixtures("debug_level")
def test_a_message_does_not_begin_at_the_end_of_the_progress_bar(tmp_path, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(logging.getLogger("lightning_gpustats"), "propagate", False)
    make_trainer(tmp_path, [MemoryTracerCallback(), TQDMProgressBar()], enable_progress_bar=True).fit(Task(), loader())
    lines = screen.getvalue().splitlines()
    (position,) = [number for number, line in enumerate(lines) if "gpustats: MemoryTracerCallback" in line]
    assert lines[position].startswith("gpustats:")
    assert any("Epoch 0" in line for line in lines[:position])
