"""The page as Chromium prints it on A4 from a wide, dark window. Poppler reads the PDF back."""

import subprocess
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from tests.report.page.support import channels, eventually, program, run_with_every_section, write_file
from tests.report.support import write_run

pytestmark = pytest.mark.slow

POINTS_A_MM = 72 / 25.4


class Line(NamedTuple):
    text: str
    left: float
    top: float
    right: float
    bottom: float


def print_to(path, page, **paper):
    """The lines of text on each sheet, from the top down."""
    page.pdf(path=path, **paper)
    read = subprocess.run([program("pdftotext"), "-bbox-layout", path, "-"], capture_output=True, check=True)
    return [
        sorted(map(_line, sheet.iterfind(".//{*}line")), key=lambda line: line.top)
        for sheet in ElementTree.fromstring(read.stdout).iterfind(".//{*}page")
    ]


def _line(element):
    box = (float(element.get(side)) for side in ("xMin", "yMin", "xMax", "yMax"))
    return Line(" ".join(word.text for word in element), *box)


@pytest.fixture(scope="module")
def page(open_report, tmp_path_factory):
    page = open_report(run_with_every_section(tmp_path_factory.mktemp("run")), color_scheme="dark")
    # The listeners of the page come first, so this one sees the charts as they go to paper.
    page.evaluate(
        """() => addEventListener("beforeprint", () => {
            window.printed = [...document.querySelectorAll(".chart")].map(chart => ({
                spare: chart.clientWidth - chart.querySelector(".main-svg").getBoundingClientRect().width,
                ink: getComputedStyle(chart.querySelector(".ytick text")).fill,
            }));
        })"""
    )
    return page


@pytest.fixture(scope="module")
def pdf(tmp_path_factory):
    return tmp_path_factory.mktemp("pdf") / "report.pdf"


@pytest.fixture(scope="module")
def sheets(page, pdf):
    return print_to(pdf, page, format="A4")


@pytest.fixture(scope="module")
def pictures(sheets, pdf):
    image = pytest.importorskip("PIL.Image")
    subprocess.run([program("pdftoppm"), "-r", "36", "-gray", pdf, pdf.with_suffix("")], check=True)
    return [image.open(path) for path in sorted(pdf.parent.glob("*.pgm"))]


def test_charts_are_drawn_for_the_paper_and_cover_nothing(page, sheets):
    assert {chart["spare"] for chart in page.evaluate("printed")} == {0}
    # A page that is too wide is either cut or shrunk to fit, which would make its title smaller than its 23 px.
    title = next(line for line in sheets[0] if line.text.startswith("Matmuls miss"))
    assert title.bottom - title.top >= 23 * 0.75
    lines = [line for sheet in sheets for line in sheet]
    assert max(line.right for line in lines) < (210 - 11) * POINTS_A_MM
    text = " ".join(line.text for line in lines)
    assert [
        words for words in ("peak between events", "By kind", "At the peak", "Activations") if words not in text
    ] == []
    for sheet in sheets:
        for index, a in enumerate(sheet):
            assert not [b for b in sheet[:index] if a.left < b.right and b.left < a.right and a.top < b.bottom - 3]


def test_paper_is_light_whatever_the_screen_is(page, pictures):
    for picture in pictures:
        assert sum(picture.histogram()[:100]) < 0.03 * picture.width * picture.height
    assert {chart["ink"] for chart in page.evaluate("printed")} == {"rgb(93, 102, 120)"}


def test_the_screen_is_as_it_was_afterwards(page, sheets):
    eventually(lambda: max(channels(page.locator(".card").first, "backgroundColor")) < 50, True)
    assert min(channels(page.locator(".ytick text").first, "fill")) > 128
    assert page.locator("#phase-chart .main-svg").first.bounding_box()["width"] > 1000


def test_no_heading_is_stranded_wherever_the_sheets_end(page, sheets, tmp_path):
    """Shorter sheets put the breaks in other places."""
    headings = page.locator("h2").evaluate_all("all => all.map(heading => heading.firstChild.textContent.trim())")
    shorter = print_to(tmp_path / "short.pdf", page, width="210mm", height="150mm")

    for printed in (sheets, shorter):
        below = {
            heading: sum(other.top > line.bottom for other in sheet)
            for sheet in printed
            for line in sheet
            for heading in headings
            if line.text.startswith(heading)
        }
        assert below.keys() == set(headings)
        assert min(below.values()) >= 3  # More than the note that some headings have.


def test_the_module_table_has_its_head_on_every_sheet(open_report, tmp_path):
    modules = [{"name": f"part{number}", "parameter_bytes": 1024} for number in range(60)]
    write_file(write_run(tmp_path, []), "memory-rank0.jsonl", peak_bytes=1024, modules=modules)

    sheets = print_to(tmp_path / "report.pdf", open_report(tmp_path), format="A4")

    texts = [" ".join(line.text for line in sheet) for sheet in sheets]
    assert ["Parameters" in text for text in texts if "1.00 KiB" in text][:2] == [True, True]
