"""What the command shows on a real pseudo-terminal: colour, width, redrawing and the progress bar."""

import contextlib
import os
import pty
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_gpustats import load_report
from lightning_gpustats._cli.main import main
from lightning_gpustats._report.render import terminal
from tests.report.page.support import write_trace
from tests.report.support import STORED_RUN, command, window, write_run

ESCAPE = r"\x1b\[[\d;?]*[A-Za-z]"
CLEAR_SCREEN, ERASE_LINE_ABOVE, SHOW_CURSOR = "\x1b[2J", "\x1b[1A\x1b[2K", "\x1b[?25h"


@pytest.fixture(autouse=True)
def _an_ordinary_terminal(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")


def on_a_terminal(*arguments, redirect=contextlib.redirect_stdout, encoding="utf-8", status=0):
    """Run the command with one of its streams on a pseudo-terminal, and return all that the terminal received."""
    reader, writer = pty.openpty()

    def read():
        received = b""
        with contextlib.suppress(OSError):  # Linux raises once the other end is closed.
            while chunk := os.read(reader, 2**16):
                received += chunk
        os.close(reader)
        return received.decode(encoding).replace("\r\n", "\n")

    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read)
        with open(writer, "w", encoding=encoding) as stream, redirect(stream):
            assert main(list(map(str, arguments))) == status
        return shown.result()


def test_a_terminal_gets_the_same_text_in_colour():
    shown = on_a_terminal("report", STORED_RUN)

    assert shown.startswith("\x1b[1;33m")  # The verdict is a warning.
    assert re.sub(ESCAPE, "", shown) == command("report", STORED_RUN).out


@pytest.mark.parametrize(("name", "value"), [("NO_COLOR", "1"), ("TERM", "dumb")])
def test_colour_can_be_turned_off(monkeypatch, name, value):
    monkeypatch.setenv(name, value)

    assert on_a_terminal("compare", STORED_RUN, STORED_RUN) == command("compare", STORED_RUN, STORED_RUN).out


def test_a_pipe_and_a_report_s_string_are_plain_whatever_the_environment_says(monkeypatch, capfd):
    expected = command("report", STORED_RUN).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "0")

    assert command("report", STORED_RUN).out == f"{load_report(STORED_RUN)}\n" == expected
    assert capfd.readouterr() == ("", "")


def test_a_narrow_terminal_splits_no_path_and_no_figure_and_cuts_no_table(monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "30")
    (folder := tmp_path / ("long-name-" * 10)).mkdir()
    trace = write_trace(folder / "trace.json")

    lines = re.sub(ESCAPE, "", on_a_terminal("report", STORED_RUN)).splitlines()
    assert max(len(line) for line in lines if str(STORED_RUN) not in line) <= 60
    assert [line for line in lines if re.match(r" *([KMG]iB|ms|W)\b", line)] == []
    shown = re.sub(ESCAPE, "", on_a_terminal("report", trace))
    assert f"{trace}:" in shown.splitlines()
    assert shown.split() == command("report", trace).out.split()


def test_wide_characters_count_twice():
    screen = terminal.Screen()
    screen.table(["name", "n"], [["模型", "1"]], right=range(1, 2))
    screen.paragraph(f"{'模' * 60} {'型' * 30} {'型' * 30}")

    assert screen.render().splitlines() == ["name  n", "模型  1", "模" * 60, "型" * 30, "型" * 30]


def test_the_user_s_words_are_not_markup_and_are_not_highlighted():
    name = r"[red]x[/red] [/] \[b] :smile: https://a.b/c 12 'True'"
    a, b = (write_run(folder, [window(0)], model=model) for folder, model in (("a", name), ("b", "Other")))

    assert name in on_a_terminal("report", a)
    assert on_a_terminal("compare", a, b).count(name) == 2  # In a paragraph, and in the table.


def test_watch_redraws_a_terminal_and_leaves_the_last_report_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("LINES", "3")
    write_run(tmp_path, map(window, range(4)), status="running")
    statuses = iter(["running", "finished"])
    monkeypatch.setattr(time, "sleep", lambda _: write_run(tmp_path, map(window, range(4)), status=next(statuses)))

    frames = on_a_terminal("report", tmp_path, "--watch").split(CLEAR_SCREEN)[1:]

    assert len(frames) == 3
    assert re.sub(ESCAPE, "", frames[-1]) == command("report", tmp_path).out


@pytest.fixture
def slow_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(terminal, "PROGRESS_AFTER_S", 0)
    return write_trace(tmp_path / "[bold]trace.json")


@pytest.mark.parametrize(("name", "traces", "encoding"), [("report", 1, "utf-8"), ("compare", 2, "ascii")])
def test_a_slow_trace_has_a_progress_bar_on_stderr_that_is_erased(slow_trace, capsys, name, traces, encoding):
    arguments = [name, *[slow_trace] * traces, "--json"]

    shown = on_a_terminal(*arguments, redirect=contextlib.redirect_stderr, encoding=encoding)

    assert re.search(r"Reading \[bold\]trace\.json .* 99%", re.sub(ESCAPE, "", shown))
    assert shown.count("\n") == shown.count(ERASE_LINE_ABOVE) == shown.count(SHOW_CURSOR) == traces
    assert shown.endswith(ERASE_LINE_ABOVE)
    assert capsys.readouterr().out == command(*arguments).out


def test_the_bar_is_erased_before_a_refusal(slow_trace):
    slow_trace.write_text('{"traceEvents": []}')

    shown = on_a_terminal("report", slow_trace, redirect=contextlib.redirect_stderr, status=2)

    assert shown.partition(ERASE_LINE_ABOVE)[2].startswith("lightning-gpustats: ")


def test_there_is_no_bar_for_a_pipe_a_dumb_terminal_a_run_or_a_quick_trace(slow_trace, monkeypatch):
    def on_stderr(path):
        return on_a_terminal("report", path, redirect=contextlib.redirect_stderr)

    monkeypatch.setenv("FORCE_COLOR", "1")
    assert command("report", slow_trace).err == ""
    assert on_stderr(STORED_RUN) == ""
    monkeypatch.setenv("TERM", "dumb")
    assert on_stderr(slow_trace) == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "PROGRESS_AFTER_S", 3600)
    assert on_stderr(slow_trace) == ""
