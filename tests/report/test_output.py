"""The text and JSON reports, the closing lines, and the command as a process."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_gpustats._format import units
from lightning_gpustats._report.read.summary import FIGURES
from lightning_gpustats._report.render.text import closing_lines
from tests.console import only_light_dependencies
from tests.report.support import STORED_RUN, command, report, window, write_run
from tests.support import ROOT


def process(*arguments, stdout=subprocess.PIPE, **environment):
    """Run the command where neither torch nor the page's packages are installed."""
    return subprocess.run(
        [sys.executable, "-S", "-m", "lightning_gpustats", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": only_light_dependencies(Path("light").resolve()), **environment},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_the_text_has_the_verdict_then_the_figures_then_the_findings_on_one_screen():
    lines = command("report", STORED_RUN).out.splitlines()

    starts = [
        "Matmuls",
        "Throughput",
        "Compute",
        "Batch time",
        "Memory",
        "  by kind",
        "  heaviest",
        "Energy",
        "1.",
    ]
    positions = [next(number for number, line in enumerate(lines) if line.startswith(start)) for start in starts]
    assert positions == sorted(positions)
    assert positions[0] == 0
    assert len(lines) <= 32
    assert max(len(line) for line in lines if str(STORED_RUN) not in line) <= 110


def test_the_json_s_fields():
    result = report(STORED_RUN)

    assert list(result) == [
        "format_version",
        "verdict",
        "run",
        "summary",
        "time_budget",
        "modules",
        "blocks",
        "hot_lines",
        "profile",
        "waterfall",
        "findings",
        "unchecked",
        "notes",
    ]
    for finding in result["findings"]:
        assert list(finding) == [
            "id",
            "severity",
            "title",
            "explanation",
            "place",
            "evidence",
            "advice",
            "max_speedup",
            "seconds_lost",
            "includes",
        ]


def test_the_docs_list_every_figure():
    docs = (ROOT / "docs" / "report.md").read_text()

    assert [name for name in FIGURES if f"`{name}`" not in docs] == []


def test_report_and_compare_need_neither_torch_nor_the_page_s_packages():
    assert process("report", STORED_RUN).stdout == command("report", STORED_RUN).out
    assert process("compare", STORED_RUN, STORED_RUN / "metrics.csv").returncode == 0


def test_the_page_says_what_to_install():
    result = process("report", STORED_RUN, "--html", "page.html")

    assert result.returncode == 2
    assert re.fullmatch(r"lightning-gpustats: .*pip install plotly jinja2 .*\n", result.stderr)


@pytest.mark.slow
def test_even_the_page_imports_neither_torch_nor_lightning():
    script = "import sys; from lightning_gpustats._cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, "report", STORED_RUN, "--html", "page.html"]

    imported = subprocess.check_output(arguments, env={**os.environ, "PYTHONPATH": str(ROOT)}, text=True).split()
    assert "plotly" in imported
    assert not {"torch", "lightning", "pytorch_lightning", "pynvml"} & set(imported)


def test_an_ascii_terminal_and_a_closed_pipe():
    assert "40 C" in process("report", STORED_RUN, PYTHONIOENCODING="ascii").stdout

    reader, writer = os.pipe()
    os.close(reader)
    assert process("report", STORED_RUN, stdout=writer).stderr == ""
    os.close(writer)


@pytest.mark.parametrize(
    "arguments",
    [["report", STORED_RUN], ["report", STORED_RUN, "--json"], ["compare", STORED_RUN, STORED_RUN], ["--help"]],
)
def test_a_full_disk_is_one_line_and_not_a_failed_gate(arguments):
    with open("/dev/full", "w") as full:
        result = process(*arguments, stdout=full, PYTHONUNBUFFERED="")

    assert result.returncode == 2
    assert result.stderr == "lightning-gpustats: Cannot write the output: No space left on device.\n"


@pytest.mark.slow
@pytest.mark.parametrize("syllable", ["a", "a.", "a_", "a=", "a(", "1"])
def test_a_word_of_any_length_is_shown_whole(tmp_path, syllable):
    """A pattern that tried each position of such a word would take hours."""
    word = syllable * 300_000
    write_run(tmp_path, [window(0)], model=word, precision=word)
    oom = {"format_version": 1, "step": 3, "module": word, "explanation": word, "advice": [f"{word}A"]}
    (tmp_path / "gpustats" / "oom-rank0.json").write_text(json.dumps(oom))

    assert f"{word}A" in command("report", tmp_path, "--html", "page.html").out
    is_on_the_page = f"{word}A" in re.sub("</?code>", "", (tmp_path / "page.html").read_text())
    assert is_on_the_page


def test_names_and_paths_cannot_steer_the_terminal(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "a\x1b[2Jb")
    traces = run / "gpustats" / "memory-rank0.jsonl"
    traces.write_text(traces.read_text().replace("network.up", json.dumps("\x1b]0;x\x07\u202e\n")[1:-1]))

    for text in (command("report", run).out, command("compare", run, run).out, closing_lines(str(run))):
        assert text.replace("\n", "").isprintable()
    assert r"\x1b]0;x\x07\u202e\n" in command("report", run).out


def test_the_closing_lines_give_the_top_finding_and_a_command_that_works(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "my runs" / "it's $HOME")

    finding, advice, last = closing_lines(str(run)).splitlines()
    assert "slow-precision" in finding
    assert "bf16-mixed" in advice
    program, *arguments = shlex.split(last.partition(": ")[2])
    assert (program, command(*arguments).status) == ("lightning-gpustats", 0)


def test_a_healthy_run_closes_with_the_command_alone(tmp_path):
    write_run("run", [window(number) for number in range(8)])

    assert closing_lines("run") == "Full report: lightning-gpustats report run"


def test_the_closing_lines_of_a_long_run_see_all_of_it():
    write_run("run", (window(n, {"gpu0/torch.allocated_mib": 1000 + n}) for n in range(5000)))

    assert "memory-leak" in closing_lines("run")
    assert "102 KiB a step" in closing_lines("run")


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (units.figure(9.999), "10.0"),
        (units.figure(1234.5), "1,234"),
        (units.memory(1023.9), "1.00 GiB"),
        (units.memory(0.5), "512 KiB"),
        (units.duration(0.016), "16.0 µs"),
        (units.energy(7.2e6), "2.00 kWh"),
        (units.percent(0.0123), "1.2%"),
    ],
)
def test_units(shown, expected):
    assert shown == expected
