"""`lightning-gpustats estimate`."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lightning_gpustats._cli.main import main
from tests.estimate.support import DEPTH, WEIGHT, WORKSPACES, near
from tests.support import ROOT

SCRIPT = """
import threading
from tests.estimate.support import Averaging, Stack, rows
print("[/chatter]", end="", flush=True)
def build():
    return Stack(), rows(2), {"callbacks": [Averaging()]}
def writing():
    print(threading.active_count(), "threads")
    return Stack(lambda *_: open("written", "w")), rows(2)
def misspelt():
    return Stack(), rows(2), {"callback": []}
def only_module():
    return Stack()
if __name__ == "__main__":
    raise AssertionError("This would train")
"""
FLAGS = ["--memory-gib", "0.5", "--devices", "2", "--json"]
ERASE_LINE, CURSOR_UP = "\x1b[2K", "\x1b[1A"


@pytest.fixture(autouse=True)
def _own_path_and_arguments(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])


class Terminal:
    def __init__(self):
        self._reading_end, self.descriptor = os.openpty()
        self._received = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):  # This is how Linux reports that the other end has closed.
            while chunk := os.read(self._reading_end, 4096):
                self._received.append(chunk)

    def close(self):
        """Returns all that was written, and the lines that are left on the screen."""
        os.close(self.descriptor)
        self._reader.join()
        os.close(self._reading_end)
        written, lines = b"".join(self._received).decode(), [""]
        for part in re.split(r"(\n|\x1b\[[?\d;]*\w)", written):
            if part == "\n":
                lines.append("")
            elif part == CURSOR_UP:
                assert lines.pop() == ""
            elif part == ERASE_LINE:
                lines[-1] = ""
            elif not part.startswith("\x1b"):
                lines[-1] += part.replace("\r", "")
        return written, list(filter(None, lines))


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    return Terminal()


@pytest.mark.slow
def test_a_pipe_gets_the_json_and_the_users_output_and_no_progress(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # Rich then takes any stream for a terminal.
    Path("job.py").write_text(SCRIPT)
    assert main(["estimate", "job.py:build", *FLAGS]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["peak_bytes"], err) == (near(7 * DEPTH * WEIGHT + WORKSPACES), "[/chatter]")


@pytest.mark.slow
def test_a_terminal_shows_each_dry_run_and_keeps_only_the_users_output(tmp_path, terminal):
    Path("my train.py").write_text(SCRIPT)
    command = [sys.executable, "-Wignore::FutureWarning", "-m", "lightning_gpustats", "estimate"]
    command += [f"{tmp_path}/my train.py:build", *FLAGS]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal.descriptor, cwd=ROOT, check=False)
    written, screen = terminal.close()
    assert (done.returncode, screen) == (0, ["[/chatter]"])
    assert json.loads(done.stdout)["peak_bytes"] == near(7 * DEPTH * WEIGHT + WORKSPACES)
    for text in ("Building the module", "Dry run 1: the given settings", "Dry run 2: a batch of 1", ": FSDP with"):
        assert text in written
    assert os.listdir() == ["my train.py"]


def test_the_progress_line_starts_no_thread_and_leaves_writes_refused(terminal):
    Path("job.py").write_text(SCRIPT)
    with open(terminal.descriptor, "w", closefd=False) as stream, contextlib.redirect_stderr(stream):
        threads = threading.active_count()
        assert main(["estimate", "job.py:writing", *FLAGS]) == 2
    written, screen = terminal.close()
    assert ("Dry run 1" in written, screen[:2]) == (True, ["[/chatter]", f"{threads} threads"])
    assert "An estimate leaves your files alone" in " ".join(screen[2:])
    assert os.listdir() == ["job.py"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["job.py"], "FILE.py:FUNCTION"),
        (["absent.py:build"], "absent.py does not exist"),
        (["job.py:absent", "--gpu", "T4"], "no function called absent"),
        (["job.py:only_module", "--gpu", "T4"], "must return a model and one batch"),
        (["job.py:misspelt", "--gpu", "T4"], "must be a dict with val_batch, callbacks or optimizer"),
        (["job.py:build", "--gpu", "T5"], "or one of: T4"),
    ],
)
def test_the_command_refuses_bad_input(capsys, arguments, message):
    Path("job.py").write_text(SCRIPT)
    assert main(["estimate", *arguments]) == 2
    assert message in capsys.readouterr().err
