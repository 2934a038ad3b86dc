"""Runs that releases stored on the simulator. They are never regenerated.

Beside each is the JSON report that its release gave for it, or that 0.2.0 gave for an older one.
"""

from pathlib import Path

import pytest

from lightning_gpustats._format import schema
from lightning_gpustats._report.read.files import RowLimit
from lightning_gpustats._report.read.load import THOROUGH, load_run
from tests.report.support import report, stored_report

RUNS = Path(__file__).parent / "runs"


def figures_of(value, path=""):
    """Every number in a report, by its path. Findings go by their ids."""
    if isinstance(value, list):
        value = {item.get("id", index) if isinstance(item, dict) else index: item for index, item in enumerate(value)}
    if isinstance(value, dict):
        return {key: leaf for name, item in value.items() for key, leaf in figures_of(item, f"{path}/{name}").items()}
    is_figure = isinstance(value, int | float) and not path.endswith(
        "last_step_age_s"
    )  # That one grows with the clock.
    return {path: value} if is_figure else {}


@pytest.mark.parametrize(
    "name", ["format-1", "0.2.0-failed", "0.2.0-killed", "0.2.0-traced", "0.2.0-example", "0.3.0-traced"]
)
def test_a_stored_run_gives_the_figures_that_its_release_gave(name):
    expected, found = stored_report(name), report(RUNS / name)

    # The same figures are now filed in other places: a stall has a bucket, and findings with one cause are nested.
    found["findings"] = [entry for finding in found["findings"] for entry in (finding, *finding["includes"])]
    if budget := found["time_budget"]:
        budget["seconds"]["other"] += budget["seconds"]["stalled"]
    figures = figures_of(found)
    assert {path: figures.get(path) for path in figures_of(expected)} == pytest.approx(figures_of(expected))
    assert found["run"]["status"] == expected["run"]["status"]
    assert [entry["id"] for entry in found["findings"]] == [entry["id"] for entry in expected["findings"]]
    assert not [note for note in found["notes"] if "damaged" in note]


def test_the_migration_fills_in_what_0_1_0_did_not_store():
    """The run trained for 40 steps on batches of 8 x 2048 tokens."""
    few_rows = THOROUGH._replace(rows=RowLimit(rows=4, bytes=2**20))
    description = load_run(str(RUNS / "format-1"), few_rows).description

    assert description.calls == {"fit": "finished"}
    assert description.sample_elements == schema.SampleElements(2048, 2048)
    assert (description.totals.samples, description.totals.stages["train"].last_step) == (40 * 8, 39)
