"""A metrics.csv that was edited, saved by a spreadsheet or cut short gives the same figures or names the cause."""

import csv
import io
from pathlib import Path

import pytest

from tests.report.support import STORED_RUN, command, findings, refusal, report

ORIGINAL = (STORED_RUN / "metrics.csv").read_text()
ROWS = list(csv.reader(io.StringIO(ORIGINAL)))


def table(rows=ROWS, number=lambda cell: cell, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerows([rows[0], *([cell and number(cell) for cell in row] for row in rows[1:])])
    return text.getvalue()


def comma(cell):
    return cell.replace(".", ",")


def grouped(thousands, mark):
    return lambda cell: f"{float(cell):,.12f}".translate({ord(","): thousands, ord("."): mark})


def summary_of(content):
    Path("saved.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return report("saved.csv")["summary"]


SAVED = {
    "BOM and CRLF": lambda: table(lineterminator="\r\n").encode("utf-8-sig"),
    "CR": lambda: table(lineterminator="\r"),
    "UTF-16 with tabs": lambda: table(delimiter="\t").encode("utf-16"),
    "UTF-16 with no BOM": lambda: table().encode("utf-16-be"),
    "UTF-16 cut within its last line break": lambda: table().encode("utf-16")[:-2],
    "a title in Shift JIS": lambda: ("実験の結果\n" + table()).encode("shift_jis"),
    "zeros after a power cut": lambda: table() + "\0" * 4096,
    "Ctrl-Z at the end": lambda: table() + "\x1a",
    "1'234.5 in cp1252": lambda: table(number=grouped("\u2019", "."), delimiter=";").encode("cp1252"),
    "semicolons and decimal commas": lambda: table(number=comma, delimiter=";"),
    "exponents left as text": lambda: table(number=lambda cell: cell if "e" in cell else comma(cell), delimiter=";"),
    "quoted decimal commas": lambda: table(number=comma),
    "1,234.5": lambda: table(number=grouped(",", ".")),
    "1.234,5": lambda: table(number=grouped(".", ","), delimiter=";"),
    "1 234,5 in cp1252": lambda: table(number=grouped("\xa0", ","), delimiter=";").encode("cp1252"),
    "a title, blank rows and a total": lambda: (
        'sep=,\nMy run, "step" by step\n\n' + table().replace("\n", "\n,,,\n\n") + table([["Total"] * len(ROWS[0])])
    ),
    "upper case": lambda: table().upper(),
    "no last line break": lambda: table().rstrip(),
    "reversed columns": lambda: table([row[::-1] for row in ROWS]),
    "the user's columns": lambda: table(
        [[*ROWS[0], "loss", "note", "val/accuracy"], *([*row, "nan", 'a "b",\nc', "-inf"] for row in ROWS[1:])]
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_same_figures_from(form):
    assert summary_of(SAVED[form]()) == pytest.approx(summary_of(ORIGINAL), rel=1e-9)


def test_rows_sorted_another_way():
    assert summary_of(table([ROWS[0], *ROWS[:0:-1]])) == pytest.approx(summary_of(ORIGINAL))


def test_cells_with_no_value_are_left_out_of_means():
    cells = ["9", "10", "nan", "inf", "-inf", "#NUM!", "N/A", "", "30"]
    content = "batch_time/intra_step_ms,step\n" + "".join(f"{cell},{step}\n" for step, cell in enumerate(cells))

    assert summary_of(content)["step_ms"] == 20


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_percent_formats(encoding):
    summary = summary_of("flops/mfu;gpu0/utilization.gpu_pct;step\xa0\n41,5%;97\xa0%;9\n".encode(encoding))

    assert (summary["mfu"], summary["gpu_utilization_pct"]) == pytest.approx((0.415, 97))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_file_from_lightning_1_6_with_its_two_rows_a_step(encoding):
    header = "device_id: 2/utilization.gpu (%),device_id: 2/temperature.gpu (°C),"
    header += "batch_time/inter_step (ms),step,batch_time/intra_step (ms)\n"
    rows = "".join(f"60.0,71.0,40.0,{step},\n60.0,71.0,,{step},60.0\n" for step in range(49, 300, 50))

    summary = summary_of((header + rows).encode(encoding))
    assert (summary["gpu_utilization_pct"], summary["temperature_c"], summary["batch_ms"]) == (60, 71, 100)
    assert findings("saved.csv")["input-bound"]["max_speedup"] == pytest.approx(100 / 60)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('flops/tflops,step\n"1,234",1\n', "line 2: '1,234' under 'flops/tflops' could have a decimal mark or"),
        ("flops/tflops;step\n1.234;1\n", "line 2: '1.234' under 'flops/tflops' could have a decimal mark or"),
        ("flops/tflops;step\n0,5;1\n0.25;2\n", "line 3: '0.25' under 'flops/tflops' does not have the decimal mark"),
        ("flops/tflops,step\n0,5,1\n", "line 2: 3 cells under 2 headings"),
        ("flops/tflops,step\n\n1.5,1\n12 Mar,2\n", "line 4: '12 Mar' under 'flops/tflops' is not a number"),
        ('flops/tflops,step,note\n1.5,1,"oops\n2.5,2,\n3.5,3,\n', "line 2: a quotation mark is never closed"),
    ],
)
def test_what_could_be_misread_is_refused_by_line_and_value(content, cause):
    Path("saved.csv").write_text(content)

    assert cause in refusal("report", "saved.csv")


@pytest.mark.parametrize("header", ["step,batch_time/intra_step_ms", "batch_time/intra_step_ms,step"])
def test_a_kill_at_any_byte_of_the_last_line_changes_no_figure(header):
    lines = [header.replace("batch_time/intra_step_ms", "125.0").replace("step", str(step)) for step in (99, 199, 299)]
    for length in range(len(lines[-1]) + 1):
        summary = summary_of("\n".join([header, *lines[:-1], lines[-1][:length]]))

        assert summary["step_ms"] == 125
        assert summary["steps"] in (200, 300)


@pytest.mark.slow
def test_a_real_file_cut_anywhere_never_causes_a_traceback():
    header_length = ORIGINAL.index("\n")
    for length in range(0, len(ORIGINAL), 97):
        Path("cut.csv").write_text(ORIGINAL[:length])
        result = command("report", "cut.csv")

        assert result.status == 0 or (length < header_length + 1000 and len(result.err.splitlines()) == 1)
