"""A module's name may have any depth and any length."""

import json
import shutil

import pytest

from lightning_gpustats._format.blocks import with_children_included
from tests.report.support import command, report
from tests.support import ROOT

NAMES = {"deep": ".".join(["a"] * 30_000), "dots": "a" + "." * 60_000, "long": ".".join(["a"] + 40 * [1500 * "b"])}


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_a_report_on_a_deep_name_stays_small_and_keeps_the_module_under_its_root(tmp_path, name):
    folder = shutil.copytree(ROOT / "examples" / "simulated_run", tmp_path / "run")
    memory, time = (folder / "gpustats" / f"{kind}-rank0.jsonl" for kind in ("memory", "time"))
    trace, profile = json.loads(memory.read_text()), json.loads(time.read_text())
    trace["modules"][-1] |= {"name": name, "parameter_bytes": 2**40, "activation_bytes": 0}
    trace["peak_module"] = profile["modules"][0]["name"] = name
    memory.write_text(json.dumps(trace) + "\n")
    time.write_text(json.dumps(profile) + "\n")

    result, blocks = command("report", folder, "--html", tmp_path / "page.html"), report(folder)["blocks"]
    assert (result.status, result.err) == (0, "")
    assert sum(len(block["name"]) for block in blocks) < 10_000
    assert len(result.out) < 10_000
    assert {block["name"]: block["memory_mib"] for block in blocks}["a"] == 2**20


def test_blocks_grow_no_faster_than_a_names_depth():
    totals = with_children_included([(NAMES["deep"], 1.0), ("a.b", 2.0)])
    assert (totals["a"], totals["a.a"], totals[NAMES["deep"]]) == (3.0, 1.0, 1.0)
    assert sum(map(len, totals)) < 2 * len(NAMES["deep"])
