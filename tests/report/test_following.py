"""`load_report` and `report --watch`."""

import json
import sys
import time

import pytest

from lightning_gpustats import load_report
from lightning_gpustats._report.render.page import template
from tests.report.support import STORED_RUN, command, refusal, report, window, write_run


def test_load_report_says_what_the_command_says(tmp_path):
    loaded, printed = load_report(STORED_RUN), report(STORED_RUN)

    assert loaded.to_dict() == printed
    assert [loaded.verdict, loaded.summary, loaded.findings] == [printed[n] for n in ("verdict", "summary", "findings")]
    assert f"{loaded}\n" == command("report", STORED_RUN).out
    loaded.save_html(tmp_path / "a.html")
    command("report", STORED_RUN, "--html", "b.html")
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "b.html").read_bytes()


def test_changing_what_a_report_returned_does_not_change_the_report():
    loaded = load_report(STORED_RUN)
    loaded.summary.clear()
    loaded.findings[0]["advice"].clear()

    assert loaded.to_dict() == report(STORED_RUN)


def test_a_notebook_needs_no_plotly_and_without_jinja2_shows_the_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert load_report(STORED_RUN)._repr_html_().startswith("<iframe")

    template.cache_clear()
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert load_report(STORED_RUN)._repr_html_() is None


def test_load_report_names_what_is_wrong_with_its_path():
    with pytest.raises(ValueError, match="nowhere does not exist"):
        load_report("nowhere")
    with pytest.raises(TypeError, match="path must be a string or a path, not None"):
        load_report(None)


def test_watch_waits_for_a_run_shows_each_change_once_and_ends_with_it(tmp_path, monkeypatch):
    states = iter([None, (2, "running"), (2, "running"), (4, "running"), (6, "finished")])

    def let_the_job_go_on(seconds):
        if state := next(states):
            write_run(tmp_path, map(window, range(state[0])), status=state[1])

    monkeypatch.setattr(time, "sleep", let_the_job_go_on)
    result = command("report", tmp_path, "--watch", "--json")

    assert (result.status, result.err) == (0, f"Waiting for a run in {tmp_path}.\n")
    assert [json.loads(line)["summary"]["steps"] for line in result.out.splitlines()] == [20, 40, 60]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere", "--watch"], "nowhere does not exist"),
        ([STORED_RUN, "--watch", "--interval", "0"], "--interval takes seconds above 0"),
        ([STORED_RUN, "--interval", "1"], "--interval is for --watch"),
    ],
)
def test_watch_refuses_what_it_cannot_follow(arguments, cause):
    assert cause in refusal("report", *arguments)
