"""Records on their way to JSON and back."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from lightning_gpustats._format import codec, schema

RECORD_BY_NAME = {
    "stacks": schema.SampledStack,
    "run": schema.RunFile,
    "metrics": schema.Row,
    "memory": schema.MemoryTrace,
    "oom": schema.OomReport,
    "time": schema.Profile,
    "heartbeat": schema.Heartbeat,
    "failure": schema.Failure,
    "stall": schema.Stall,
}
RUNS = Path(__file__).parent / "runs"


def is_within(stored, written):
    if isinstance(stored, dict):
        return all(name in written and is_within(value, written[name]) for name, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(written) and all(map(is_within, stored, written))
    return stored == written


@pytest.mark.parametrize("path", sorted(RUNS.glob("*/gpustats/*")), ids=lambda path: f"{path.parts[-3]}/{path.name}")
def test_every_field_of_a_stored_file_is_written_again_as_it_was(path):
    content, damaged = path.read_bytes(), []
    for text in content.splitlines() if path.suffix == ".jsonl" else [content]:
        record = codec.decode(text, RECORD_BY_NAME[path.stem.partition("-")[0]], path, damaged)

        assert is_within(json.loads(text), json.loads(codec.encode_line(record)))
    assert damaged == []


def test_a_field_is_null_or_absent_as_the_docs_say():
    cpu = schema.Device(type="cpu", name="x86_64 CPU")
    written = codec.to_dict(schema.RunFile(devices=[cpu]))

    assert written["devices"] == [{"type": "cpu", "index": None, "name": "x86_64 CPU"}]
    assert (written["ended"], written["earlier_peak_mib"], written["fused_optimizer"]) == (None, None, False)
    assert written.keys().isdisjoint({"flops", "nvml", "tf32", "host_syncs", "resumed_from"})


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_number_that_json_lacks_is_refused(value):
    with pytest.raises(ValueError, match="not JSON compliant"):
        codec.encode_line(schema.Row(stage="train", step=0, metrics={"flops/mfu": value}))


def test_numpys_floats_and_a_file_name_that_is_not_unicode():
    content = codec.encode_document(schema.Failure(time=np.float64(1.5), message="no file \udcff.pt"))

    failure = codec.decode(content, schema.Failure)
    assert (failure.time, failure.message) == (1.5, "no file \\udcff.pt")


@pytest.mark.parametrize("value", [-1, math.nan, 10**400, True, "67", [67]], ids=lambda value: str(value)[:6])
def test_a_damaged_value_is_left_out_and_its_section_named(value):
    stored = {"format_version": 1, "model": "Task", "flops": {"peak_tflops": value, "counted_steps": 2}}
    damaged = []

    record = codec.decode(json.dumps(stored).encode(), schema.RunFile, damaged=damaged)
    assert (record.model, record.flops, damaged) == ("Task", schema.Flops(counted_steps=2), ["flops"])


def test_a_column_of_events_is_lost_whole_so_that_none_shifts():
    stored = {"format_version": 1, "events": {"time_ms": [0, "x", 2], "module": [0, 1, 2]}}

    assert codec.decode(json.dumps(stored).encode(), schema.MemoryTrace).events == schema.MemoryEvents(module=[0, 1, 2])


@pytest.mark.parametrize("content", [b"", b"[]", b'{"stage":"train","step":1,"metrics":{}}', b'{"format_version":1}'])
def test_what_is_no_row_of_ours_gives_none(content):
    assert codec.decode(content, schema.Row) is None
