"""What the command accepts as a run, and how it refuses the rest."""

import json
import os
import pickle
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._report.read.load import load_run
from lightning_gpustats._report.render.charts import chart_data
from lightning_gpustats._report.render.text import closing_lines
from tests.report.support import STORED_RUN, command, findings, refusal, report, window, write_run
from tests.report.workloads import Scripted, all_callbacks, fit_sleeping
from tests.support import Task, loader, make_trainer


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED_RUN, tmp_path / "run")


def test_a_run_in_format_1_opens():
    """An embedding of 4096 x 2048 and two layers of 2048 x 8192, in fp32 at 55 TFLOP/s, with 80 ms to load a batch."""
    weights, tokens = 2 * 2048 * 8192, 8 * 2048
    result = report(STORED_RUN)

    summary = result["summary"]
    assert summary["steps"] == 40
    assert summary["parameters_mib"] == (4096 * 2048 + weights) * 4 / 2**20
    assert summary["step_ms"] == pytest.approx(6 * weights * tokens / 55e12 * 1e3, rel=0.03)
    assert summary["tokens_per_s"] == pytest.approx(tokens / 0.08, rel=0.1)
    assert summary["mfu"] == pytest.approx(6 * weights * summary["tokens_per_s"] / 67e12)
    assert summary["energy_per_token_j"] == pytest.approx(summary["energy_j"] / (40 * tokens))
    assert result["modules"][0] == {"name": "network.up", "memory_mib": (2048 + tokens) * 8192 * 4 / 2**20}
    assert [finding["id"] for finding in result["findings"]] == ["slow-precision", "input-bound", "memory-headroom"]


def test_the_csv_gives_the_figures_of_the_run_files():
    from_csv, from_files = report(STORED_RUN / "metrics.csv")["summary"], report(STORED_RUN)["summary"]

    assert from_files.keys() - from_csv.keys() == {"energy_per_sample_j", "energy_per_token_j"}
    assert from_csv == pytest.approx({name: from_files[name] for name in from_csv})


@pytest.mark.parametrize("part", ["gpustats", "gpustats/run.json", "gpustats/metrics.jsonl"])
def test_any_of_a_run_s_own_files_stands_for_it(part):
    assert report(STORED_RUN / part)["summary"] == report(STORED_RUN)["summary"]


def test_a_parent_folder_means_its_highest_version_and_says_so(tmp_path):
    for number in (10, 9, 2):  # As after copying: the highest number has the oldest files.
        write_run(tmp_path / "logs" / f"version_{number}", [window(number)])
    (tmp_path / "logs" / "version_11").mkdir()

    for path in (tmp_path / "logs", tmp_path):
        assert report(path)["run"]["path"] == str(tmp_path / "logs" / "version_10")
    assert "version_10 is the newest of 3 runs" in command("report", "logs").out


def test_a_folder_with_one_run_needs_no_remark(tmp_path):
    write_run(tmp_path / "logs" / "version_0", [window(0)])

    assert command("compare", "logs", "logs").out.count("version_0") == 2  # Once in each run's path.


def test_of_named_versions_the_last_written_is_the_newest(tmp_path):
    for name, age in (("a", 30), ("b", 10), ("c", 20)):
        for file in (write_run(tmp_path / name, [window(0)]) / "gpustats").iterdir():
            os.utime(file, (1e9 - age, 1e9 - age))

    assert report(tmp_path)["run"]["path"] == str(tmp_path / "b")


@pytest.mark.slow
def test_tensorboard_first_and_csv_second_are_one_run(tmp_path):
    loggers = [TensorBoardLogger(tmp_path, name="board"), CSVLogger(tmp_path, name="csv")]
    fit_sleeping(tmp_path, 0.002, 0.01, logger=loggers)

    assert report(tmp_path)["run"]["path"] == str(tmp_path / "board" / "version_0")
    assert "input-bound" in findings(tmp_path)
    assert "input-bound" in findings(tmp_path / "csv")


def test_legacy_names_and_a_logger_s_prefix(tmp_path):
    logger = CSVLogger(tmp_path, name="", version="", prefix="my-job")
    fit_sleeping(tmp_path, 0.002, 0.01, callbacks=[GPUStatsMonitor(legacy_names=True)], logger=logger)

    assert "my-job-batch_time/inter_step (ms)" in (tmp_path / "metrics.csv").read_text()
    assert report(tmp_path / "metrics.csv")["summary"]["wait_ms"] == pytest.approx(
        report(tmp_path)["summary"]["wait_ms"]
    )


def test_a_run_that_is_still_going(tmp_path):
    seen = []

    def look(module, index):
        if index == 12:
            seen.append(report(tmp_path))

    make_trainer(tmp_path, all_callbacks()).fit(Scripted(look), loader(15))

    assert seen[0]["run"]["status"] == "running"
    assert seen[0]["summary"]["steps"] in (5, 10)
    assert seen[0]["summary"]["parameters_mib"] == (8 * 16 + 16 + 16 * 4 + 4) * 4 / 2**20


def test_a_run_that_only_tests(tmp_path):
    make_trainer(tmp_path, all_callbacks()).test(Task(), loader(30), verbose=False)

    for path in (tmp_path, tmp_path / "metrics.csv"):
        result = report(path)
        assert (result["run"]["stage"], result["summary"]["steps"]) == ("test", 30)
        assert result["summary"]["batches_per_s"] == pytest.approx(1e3 / result["summary"]["batch_ms"])


def test_validation_and_a_later_test_stay_out_of_training_s_figures(tmp_path):
    trainer, model = make_trainer(tmp_path, all_callbacks()), Task()
    trainer.fit(model, loader(20), loader(40))
    before = report(tmp_path)["summary"]
    trainer.test(model, loader(50), verbose=False)

    assert before["steps"] == report(tmp_path / "metrics.csv")["summary"]["steps"] == 20
    assert report(tmp_path)["summary"] == before


def test_a_reused_folder_and_the_run_that_was_set_aside(tmp_path):
    for batches in (10, 20):
        make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), loader(batches))

    assert report(tmp_path)["summary"]["steps"] == 20
    assert report(tmp_path / "gpustats" / "previous-1")["summary"]["steps"] == 10


def test_half_lines_and_another_run_s_rows_are_left_out(run):
    expected = report(run)["summary"]
    path = run / "gpustats" / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    foreign = json.dumps({"format_version": 1, **window(99), "run": "another"}) + "\n"
    path.write_text("".join([*lines[:3], lines[3][:200], "\n", foreign, *lines[3:], lines[0][:-9]]))
    with open(run / "gpustats" / "memory-rank0.jsonl", "a") as file:
        file.write('{"format_version":1,"step":500,"peak_bytes":99999999999')

    assert report(run)["summary"] == expected
    assert "Left out 2 unfinished or damaged lines of metrics.jsonl." in report(run)["notes"]


def test_with_its_own_files_damaged_a_run_is_read_from_the_csv(run):
    (run / "gpustats" / "run.json").write_text('{"format_ver')
    (run / "gpustats" / "metrics.jsonl").write_text("")

    assert "input-bound" in findings(run)
    assert any("run.json is damaged" in note for note in report(run)["notes"])


def test_a_damaged_section_costs_only_that_section_and_a_note(run):
    before, path = report(run), run / "gpustats" / "run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "devices": "two"}))

    after = report(run)
    assert after["run"] == {**before["run"], "devices": []}
    assert after["summary"]["mfu"] == before["summary"]["mfu"]
    assert [note for note in after["notes"] if "damaged" in note] == [
        "`devices` in run.json is damaged, and what could not be read was left out."
    ]


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "memory-rank0.jsonl", "oom-rank3.json"])
def test_a_newer_format_is_refused(run, name):
    (run / "gpustats" / name).write_text('{"format_version": 2}\n')

    message = refusal("report", run)
    assert f"{name} has format version 2" in message
    assert "the release that wrote it" in message


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"name,price\napple,3\n", "is not a Lightning metrics.csv"),
        (b"epoch,loss,step\n0,0.5,49\n", "has none of this package's metrics"),
        (b"flops/mfu,flops/hfu\n0.4,0.5\n", "no `step` column"),
        (b"flops/mfu,step\n", "holds no rows"),
        (b"flops/mfu,FLOPS/MFU,step\n0.4,0.5,1\n", "'flops/mfu' more than once"),
        (b"PK\x03\x04\x14\x00", "a workbook"),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "a binary file"),
        (b"{" * 300_000, "is not a Lightning metrics.csv"),
        (pickle.dumps(Tripwire()), "a pickle, which is never opened"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unrelated_file_gets_one_line(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)

    assert cause in refusal("report", "file")
    assert not os.path.exists("unpickled")


def test_a_wrong_path_gets_one_line(tmp_path):
    os.mkfifo("pipe")

    assert "nowhere\\nat all does not exist" in refusal("report", "nowhere\nat all")
    assert "empty path" in refusal("report", "")
    assert "holds no run" in refusal("report", tmp_path)
    assert "is a URL" in refusal("report", "memory://logs")
    assert "not a regular file" in refusal("report", "pipe")
    assert closing_lines("memory://logs") is None


@pytest.mark.parametrize(
    ("name", "size"),
    [("gpustats/metrics.jsonl", 16 * 2**30), ("gpustats/run.json", 16 * 2**20), ("metrics.csv", 16 * 2**30)],
)
def test_a_file_past_the_limit_is_refused(run, name, size):
    os.truncate(run / name, size + 1)  # Sparse: it takes no disk.

    assert f"over the limit of {size // 2**20:,} MiB" in refusal("report", run / name)
    os.remove(run / name)


def test_one_endless_line_is_refused(run):
    os.truncate(run / "gpustats" / "metrics.jsonl", 2**30)

    assert "has a line of over 1 MiB" in refusal("report", run)


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    return [path, *(found for key, child in children for found in paths_in(child, (*path, key)))]


WRONG_VALUES = st.sampled_from(
    [
        None,
        True,
        0,
        -1,
        0.5,
        1e-320,
        1e29,
        10**400,
        float("nan"),
        float("inf"),
        "",
        "\ud800\x1b",
        [],
        [[]],
        {},
        {"a": []},
    ]
)
FILES = ("run.json", "metrics.jsonl", "memory-rank0.jsonl", "oom-rank0.json")
OOM = {
    "format_version": 1,
    "step": 3,
    "time": 1.0,
    "module": "m",
    "requested_bytes": 1,
    "advice": ["a"],
    "cause": "size",
}


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_value_in_a_run_file_causes_a_traceback(run, data):
    texts = {name: (STORED_RUN / "gpustats" / name).read_text() for name in FILES[:3]} | {FILES[3]: json.dumps(OOM)}
    if data.draw(st.booleans()):
        texts[FILES[3]] = ""
    for name, text in texts.items():
        records = [json.loads(part) for part in (text.splitlines() if name.endswith("l") else filter(None, [text]))]
        paths = [path for record in records[:3] for path in paths_in(record) if path and path != ("format_version",)]
        for *parents, key in data.draw(st.lists(st.sampled_from(paths), max_size=6)) if paths else ():
            value = data.draw(WRONG_VALUES)
            for holder in records:
                for parent in parents:
                    holder = holder[parent] if has(holder, parent) else None
                if has(holder, key):
                    holder[key] = value
        (run / "gpustats" / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    assert report(run)["format_version"] == 1
    assert command("report", run).status == command("compare", run, STORED_RUN).status == 0
    assert json.dumps(chart_data(load_run(str(run))), allow_nan=False)


def has(holder, key):
    return key in holder if isinstance(holder, dict) else isinstance(holder, list) and key in range(len(holder))
