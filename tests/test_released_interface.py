"""What release 0.1.0 made public still works. release-0.1.0.json was taken from that release: never edit it."""

import functools
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest

import lightning_gpustats
from lightning_gpustats._cli.main import main
from lightning_gpustats._format import keys as metrics
from lightning_gpustats._report.read.summary import FIGURES
from lightning_gpustats._report.rules import RULES
from tests.report.support import STORED_RUN, command, report
from tests.support import ROOT

RELEASED = json.loads(Path(__file__).with_name("release-0.1.0.json").read_text(encoding="utf-8"))
#: These defaults became None on purpose, so that the loggers get only a few keys. Each still measures what it did.
NOW_NONE = {
    "GPUStatsMonitor": (
        *("memory_utilization", "gpu_utilization", "intra_step_time", "inter_step_time", "fan_speed", "temperature"),
        *("power", "clocks", "host"),
    ),
    "MemoryTracerCallback": ("top_modules",),
}


def fields_of(value, path=""):
    """Every path into a JSON value, such as `findings[].id`."""
    if isinstance(value, list):
        return set().union(*(fields_of(entry, f"{path}[]") for entry in value))
    if isinstance(value, dict):
        paths = {f"{path}.{name}".lstrip("."): entry for name, entry in value.items()}
        return set(paths).union(*(fields_of(entry, path) for path, entry in paths.items()))
    return set()


@pytest.mark.parametrize(("name", "signature"), RELEASED["signatures"].items())
def test_every_call_that_worked_means_the_same(name, signature):
    released = dict(inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters)
    current = inspect.signature(functools.reduce(getattr, name.split("."), lightning_gpustats)).parameters
    for argument in NOW_NONE.get(name, ()):
        assert getattr(getattr(lightning_gpustats, name)(), argument) == released[argument].default
        released[argument] = released[argument].replace(default=None)

    def positional(parameters):
        return [name for name, parameter in parameters.items() if parameter.kind != parameter.KEYWORD_ONLY]

    assert name.partition(".")[0] in lightning_gpustats.__all__
    assert [current[name].replace(annotation=inspect.Parameter.empty) for name in released] == list(released.values())
    assert positional(current)[: len(positional(released))] == positional(released)
    assert [name for name in current.keys() - released.keys() if current[name].default is inspect.Parameter.empty] == []


@pytest.mark.parametrize(("name", "attributes"), RELEASED["attributes"].items())
def test_attributes(name, attributes):
    instance = getattr(lightning_gpustats, name)()

    assert [attribute for attribute in attributes if not hasattr(instance, attribute)] == []


@pytest.mark.parametrize(("name", "flags"), RELEASED["flags"].items())
def test_commands_and_flags(name, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    assert set(flags) <= set(capsys.readouterr().out.split())


#: How the metrics page gives a unit: by the end of the key, or else by a word in its meaning.
UNITS = {
    "%": "_pct`",
    "MiB": "_mib`",
    "°C": "_c`",
    "W": "_w`",
    "J": "_j`",
    "MHz": "_mhz`",
    "ms": "_ms`",
    "1/s": "_per_s`",
    "TFLOP/s": "tflops`",
    "FLOP": "FLOPs",
    "fraction": "fraction",
    "count": "Times|Ranks|[Rr]ows ",
    "rank": "The rank",
    "as the metric": "{metric}",
}


def test_metric_keys_and_their_units():
    page = (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8")
    rows = {key: row for row, key in re.findall(r"^(\| `(.+?)`.*)", page, re.MULTILINE)}

    assert [key for key, unit in RELEASED["keys"].items() if not re.search(UNITS[unit], rows[key])] == []
    assert RELEASED["legacy_keys"] == metrics.LEGACY_KEYS


def test_finding_ids_and_the_figures_that_can_gate():
    assert set(RELEASED["findings"]) <= RULES.keys()
    assert {name: FIGURES[name].better for name in RELEASED["summary"]} == RELEASED["summary"]


@pytest.mark.slow
def test_json_fields(tmp_path):
    csv = STORED_RUN / "metrics.csv"
    other = shutil.copytree(STORED_RUN, tmp_path / "other")  # A gate refuses a run against itself.
    description = other / "gpustats" / "run.json"
    description.write_text(json.dumps({**json.loads(description.read_text()), "started": 2e9}))
    gated = command("compare", STORED_RUN, other / "metrics.csv", "--fail-below", "batch_ms=0.5", "--json")
    comparison = json.loads(gated.out)

    assert set(RELEASED["report_fields"]) - fields_of(report(STORED_RUN)) - fields_of(report(csv)) == set()
    assert set(RELEASED["compare_fields"]) - fields_of(comparison) == set()
    assert set(RELEASED["doctor_fields"]) - fields_of(json.loads(command("doctor", "--json").out)) == set()


def test_a_run_that_it_stored_has_the_same_figures_and_findings():
    result = report(STORED_RUN)

    released = RELEASED["stored_run_summary"]
    assert {name: result["summary"][name] for name in released} == pytest.approx(released)
    speedups = {finding["id"]: finding["max_speedup"] for finding in result["findings"]}
    assert list(speedups) == list(RELEASED["stored_run_speedups"])
    assert speedups == pytest.approx(RELEASED["stored_run_speedups"])
