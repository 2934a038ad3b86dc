import errno
import json
import os
import shutil
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, load_report
from lightning_gpustats._core.writer import Writer
from lightning_gpustats._format import runfiles
from lightning_gpustats._format.keys import name_for_key
from lightning_gpustats._format.schema import Row, Totals
from tests.report.support import STORED_RUN, window, write_run
from tests.report.workloads import Scripted
from tests.support import Repeat, Task, loader, make_trainer, read_csv, read_run_file


def test_run_files_describe_the_run_and_hold_the_logged_rows(tmp_path):
    make_trainer(tmp_path, [GPUStatsMonitor(keys="all")], precision="bf16-mixed").fit(Task(), loader(10, 3))
    run, rows = read_run_file(tmp_path), read_run_file(tmp_path, "metrics.jsonl")
    assert (run["format_version"], run["status"], run["world_size"]) == (1, "finished", 1)
    assert (run["precision"], run["train_loaders"][0]["batch_size"]) == ("bf16-mixed", 3)
    assert all(run["started"] <= row["time"] <= run["ended"] and row["format_version"] == 1 for row in rows)
    stored = {key: {row["step"]: row["metrics"][key] for row in rows} for key in rows[0]["metrics"]}
    assert stored == {key: curve for key, curve in read_csv(tmp_path).items() if key != "loss"}


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, messages):
    (tmp_path / "gpustats").touch()
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), loader(10))
    assert list(read_csv(tmp_path)["host/rss_mib"]) == [4, 9]
    assert len(messages.warnings) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_one_warning(tmp_path, monkeypatch, messages, code):
    def refuse(path, *_):
        raise OSError(code, os.strerror(code), path)

    # Root may write to any folder, and a test cannot mount a disk.
    monkeypatch.setattr("lightning_gpustats._format.runfiles.open", refuse, raising=False)
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), loader(10))
    assert list(read_csv(tmp_path)["host/rss_mib"]) == [4, 9]
    assert len(messages.warnings) == 1
    assert os.strerror(code) in messages.warnings[0]


@pytest.mark.filterwarnings("ignore:Experiment logs directory")
def test_a_new_run_in_a_used_folder_sets_the_old_one_aside(tmp_path):
    folder = tmp_path / "odd [name]*"
    for batches in (5, 10, 15):
        make_trainer(folder, [GPUStatsMonitor()]).fit(Task(), loader(batches))
    runs = [folder / "gpustats" / "previous-1", folder / "gpustats" / "previous-2", folder]
    assert [len(read_run_file(run, "metrics.jsonl")) for run in runs] == [1, 2, 3]
    assert len({read_run_file(run)["run"] for run in runs}) == 3


@pytest.mark.filterwarnings("ignore:Experiment logs directory")
def test_a_resumed_run_continues_its_files_even_after_half_a_line(tmp_path):
    trainer = make_trainer(tmp_path, [GPUStatsMonitor()])
    trainer.fit(Task(), loader(5))
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    rows = tmp_path / "gpustats" / "metrics.jsonl"
    rows.write_text(rows.read_text() + '{"format_ver')
    make_trainer(tmp_path, [GPUStatsMonitor()], max_epochs=2).fit(Task(), loader(5), ckpt_path=tmp_path / "saved.ckpt")
    first, _, second = rows.read_text().splitlines()
    assert [json.loads(line)["step"] for line in (first, second)] == [4, 9]
    assert json.loads(first)["run"] == json.loads(second)["run"] == read_run_file(tmp_path)["run"]


def resume(folder, change=lambda run: run):
    """Train for 10 steps, replace run.json with what `change` makes of it, and train for 10 more."""
    for epochs, checkpoint in ((1, None), (2, folder / "saved.ckpt")):
        trainer = make_trainer(folder, [GPUStatsMonitor(), MFUMonitor()], max_epochs=epochs)
        trainer.fit(Task(), loader(10), ckpt_path=checkpoint)
        if checkpoint is None:
            trainer.save_checkpoint(folder / "saved.ckpt")
            (folder / "gpustats" / "run.json").write_text(json.dumps(change(read_run_file(folder))))
    assert trainer.global_step == 20
    return read_run_file(folder)


def test_the_totals_go_on_across_a_resume(tmp_path):
    totals = resume(tmp_path)["totals"]
    assert (totals["samples"], totals["stages"]["train"]["last_step"]) == (20 * 4, 19)


def test_a_resume_adds_the_rows_that_a_killed_job_had_not_added_to_its_totals(tmp_path):
    def killed_after_its_second_row(run):
        first = read_run_file(tmp_path, "metrics.jsonl")[0]
        return {**run, "status": "running", "totals": {"samples": first["samples"], "until": first["time"]}}

    assert resume(tmp_path, killed_after_its_second_row)["totals"]["samples"] == 20 * 4


def test_no_row_is_added_twice_because_the_clock_was_set_back():
    rows = [Row(stage="train", step=0, time=time, batches=1, samples=4, metrics={}) for time in (100, 101, 70, 71, 72)]
    totals = Totals()
    for row in rows[:3]:
        totals.add(row, "trainer")
    totals.catch_up(reversed(rows), "trainer")
    assert totals.samples == 5 * 4


def test_negative_settings_are_not_taken_for_damage(tmp_path):
    batches = Repeat(torch.ones(4, 8), 3)
    batches.batch_size = -1
    make_trainer(tmp_path, [GPUStatsMonitor()], log_every_n_steps=-1).fit(Task(), batches)
    assert "damaged" not in str(load_report(tmp_path))
    assert read_run_file(tmp_path)["train_loaders"] == [{}]


@pytest.mark.parametrize("totals", [None, {"samples": "many", "until": 1.0}], ids=["as in 0.2.0", "damaged"])
def test_a_resume_stores_no_totals_that_would_lack_the_earlier_rows(tmp_path, totals):
    assert "totals" not in resume(tmp_path, lambda run: {**run, "totals": totals})
    assert load_report(tmp_path).summary["steps"] == 20


@pytest.mark.parametrize("value", [None, -1, 1e99, float("nan"), "text", [1], {"fit": 3, "seconds": []}], ids=repr)
def test_a_damaged_earlier_run_json_harms_neither_training_nor_monitoring(tmp_path, messages, value):
    run = resume(tmp_path, lambda run: {**dict.fromkeys(run, value), "format_version": 1, "run": run["run"]})
    assert (run["status"], run["time_budget"]["batches"], messages.warnings) == ("finished", 10, [])


@pytest.mark.parametrize(
    ("stored", "fit"), [("format-1", "finished"), ("0.2.0-failed", "failed"), ("0.2.0-traced", "finished")]
)
def test_a_later_call_continues_the_files_of_an_older_release(tmp_path, stored, fit):
    shutil.copytree(STORED_RUN.with_name(stored) / "gpustats", tmp_path / "gpustats")
    before = read_run_file(tmp_path)
    make_trainer(tmp_path, [GPUStatsMonitor()]).test(Task(), loader(5), verbose=False)

    after = read_run_file(tmp_path)
    assert (after["calls"], after["status"]) == ({"fit": fit, "test": "finished"}, fit)
    kept = before.keys() - {"calls", "functions", "call_started", "ended", "loggers", "host", "flops", "time_budget"}
    assert {name: after[name] for name in kept} == {name: before[name] for name in kept}
    for section in ("flops", "time_budget"):  # These have gained fields.
        assert before.get(section, {}).items() <= after.get(section, {}).items()


def test_training_waits_for_run_json_only_at_its_start_its_first_row_and_its_end(tmp_path, monkeypatch):
    writers, replace = [], os.replace

    def note_and_replace(draft, path):
        if os.path.basename(path) == "run.json":
            writers.append(threading.current_thread())
        replace(draft, path)

    monkeypatch.setattr(os, "replace", note_and_replace)
    make_trainer(tmp_path, [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]).fit(Task(), loader(60))
    assert 0 < writers.count(threading.current_thread()) <= 3
    assert read_run_file(tmp_path)["flops"]["counted_steps"] > 1


def test_a_log_folder_may_be_a_url(tmp_path, monkeypatch, messages):
    url = f"memory://bucket/{tmp_path.name}"
    make_trainer(tmp_path, [GPUStatsMonitor()], logger=CSVLogger(url, name="", version="")).fit(Task(), loader(15))
    with fsspec.open(f"{url}/gpustats/metrics.jsonl") as file:
        assert [json.loads(line)["step"] for line in file] == [4, 9, 14]
    assert not list(tmp_path.iterdir())
    assert not messages.warnings


class Bucket(LocalFileSystem):
    """A store kept in a local folder. Like gcsfs it overwrites where it is asked to append, and it can be down."""

    protocol = "bucket"
    cachable = False
    failing_modes = ""

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("bucket://")

    def _open(self, path, mode="rb", **options):
        if mode[0] in Bucket.failing_modes:
            raise TimeoutError("the store does not answer")
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The URL of `tmp_path`, to which every row is sent at once."""
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(Bucket, "failing_modes", "")
    write = Writer.write_window
    monkeypatch.setattr(Writer, "write_window", lambda writer, *row: (write(writer, *row), writer.flush()))
    return f"bucket://{tmp_path}"


def stored_steps(folder):
    (files,) = [path.parent for path in folder.rglob("run.json")]
    parts = [files / "metrics.jsonl", *sorted(files.glob("metrics-*.jsonl"), key=lambda path: int(path.stem[8:]))]
    return [json.loads(line)["step"] for part in parts for line in part.read_text().splitlines()]


@pytest.mark.filterwarnings("ignore:You're resuming")
@pytest.mark.parametrize(("part_bytes", "parts"), [(2**20, 1), (1, 12)])
def test_a_store_that_cannot_append_keeps_every_row_across_a_resume(tmp_path, monkeypatch, bucket, part_bytes, parts):
    monkeypatch.setattr(runfiles, "_PART_BYTES", part_bytes)
    for epochs, checkpoint in ((1, None), (2, "saved.ckpt")):
        callbacks = [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]
        trainer = make_trainer(bucket, callbacks, logger=False, max_epochs=epochs)
        trainer.fit(Task(), loader(30), ckpt_path=checkpoint)
        trainer.save_checkpoint("saved.ckpt")

    assert stored_steps(tmp_path) == list(range(4, 60, 5))
    assert len(list(tmp_path.rglob("metrics*.jsonl"))) == parts
    assert len(next(tmp_path.rglob("memory-rank0.jsonl")).read_text().splitlines()) == 2
    result = load_report(tmp_path)
    assert (result.summary["steps"], result.to_dict()["run"]["status"]) == (60, "finished")


@pytest.mark.parametrize("modes", ["r", "w"], ids=["reading fails", "writing fails"])
@pytest.mark.parametrize("recovers_in", ["on_train_epoch_start", "teardown"])
def test_rows_wait_for_a_store_that_is_down(tmp_path, bucket, messages, modes, recovers_in):
    def fail_from_step_12(module, _):
        if module.global_step == 12:
            Bucket.failing_modes = modes

    model = Scripted(fail_from_step_12)
    setattr(model, recovers_in, lambda **_: setattr(Bucket, "failing_modes", ""))
    make_trainer(bucket, [GPUStatsMonitor()], logger=False, max_epochs=2).fit(model, loader(20))

    assert stored_steps(tmp_path) == list(range(4, 40, 5))
    assert len(messages.containing("the store does not answer")) == 1


@pytest.mark.slow
def test_a_long_run_in_several_files_is_reported_as_it_is_in_one(tmp_path):
    rows = [window(number, {"batch_time/intra_step_ms": 50.0 + number % 7}) for number in range(30_000)]
    whole, split = write_run(tmp_path / "whole", rows), write_run(tmp_path / "split", rows)
    lines = (whole / "gpustats" / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    for part, start in enumerate(range(0, len(lines), 2500)):
        (split / "gpustats" / runfiles.metrics_file(part)).write_bytes(b"".join(lines[start : start + 2500]))

    result = load_report(split)
    assert result.to_dict()["run"]["share_read"] < 1
    assert (result.summary["steps"], result.summary) == (300_000, load_report(whole).summary)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(max_size=300), st.text(max_size=5))
@pytest.mark.slow
def test_any_name_makes_a_key_that_mlflow_accepts_and_names_stay_apart(name, other):
    from mlflow.utils.validation import _validate_metric_name  # This takes seconds.

    _validate_metric_name(f"embedding/{name_for_key(name)}/rows")
    assert name_for_key(name).isascii()
    assert (name_for_key(name) == name_for_key(other)) == (name == other)
