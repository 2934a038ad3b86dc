"""`lightning-gpustats runs`: which runs it finds, what it says of each, and in which order."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger

from benchmarks import many_runs
from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from tests.console import only_light_dependencies
from tests.report.records import rows, store
from tests.report.support import command, refusal, report, stored_report
from tests.support import ROOT, Task, loader, make_trainer

STORED = Path(__file__).parent / "runs"


class Tuned(Task):
    def __init__(self, width=16, lr=0.1, activation="relu"):
        super().__init__(torch.nn.Linear(8, width))
        self.save_hyperparameters()


def listing(*arguments):
    result = command("runs", *arguments, "--json")
    assert (result.status, result.err) == (0, "")
    return json.loads(result.out)


def names(*arguments):
    return [run["name"] for run in listing(*arguments)["runs"]]


def stored(folder, rate=100, peak_mib=9000, **description):
    figures = {"throughput/samples_per_s": rate, "flops/mfu": rate / 1000, "gpu0/torch.peak_allocated_mib": peak_mib}
    return store(folder, rows(figures), **description)


@pytest.mark.slow
def test_a_sweep_shows_each_runs_own_figures_and_only_what_differs(tmp_path):
    for width, batch_size in ((16, 4), (32, 4), (32, 2)):
        trainer = make_trainer(tmp_path, [GPUStatsMonitor(), MFUMonitor(peak_tflops=1)], logger=CSVLogger(tmp_path))
        trainer.fit(Tuned(width), loader(20, batch_size))
    make_trainer(tmp_path, [GPUStatsMonitor()], logger=CSVLogger(tmp_path)).predict(Tuned(32), loader(2))

    result = listing(tmp_path)
    assert (result["hyperparameters"], result["settings"]) == (["width"], ["parameters", "batch_size"])
    assert [(run["name"], run["stage"], run["hyperparameters"], run["settings"]) for run in result["runs"]] == [
        ("version_0", "train", {"width": 16}, {"parameters": 9 * 16, "batch_size": 4}),
        ("version_1", "train", {"width": 32}, {"parameters": 9 * 32, "batch_size": 4}),
        ("version_2", "train", {"width": 32}, {"parameters": 9 * 32, "batch_size": 2}),
        ("version_3", "predict", {"width": 32}, {"parameters": 9 * 32}),
    ]
    for run in result["runs"]:
        own = report(run["path"])
        assert (run["status"], run["summary"]) == ("finished", own["summary"])
        assert (run["finding"] or {}).get("id") == next((each["id"] for each in own["findings"]), None)
    text = command("runs", tmp_path).out
    assert re.search(r"version_3 +finished predict", text)
    assert "activation" not in text


def test_the_text_has_one_row_for_each_run():
    stored("logs/version_2", 250, 2048, hyperparameters={"lr": 0.001, "layers": [8, 4]})
    stored("logs/version_10", 500, 70_000, hyperparameters={"lr": 3e-5}, status="failed")

    assert [re.split("  +", line) for line in command("runs", "logs").out.splitlines()] == [
        ["Run", "Status", "Samples/s", "MFU", "Peak memory", "lr", "layers", "First finding"],
        ["version_2", "finished", "250", "25%", "2.00 GiB", "0.001", "[8, 4]", "low-mfu"],
        ["version_10", "failed", "500", "50%", "68.4 GiB", "3e-05", "-", "failed"],
    ]


@pytest.mark.parametrize(
    "layout",
    [
        "multirun/2026-01-01/12-00-00/{}/lightning_logs/version_0",
        "ray_results/train_2026/train_ab12_0000{}_lr=0.1/lightning_logs/version_0",
        "optuna/trial_{}/version_0",
        "root/gpustats/brisk-sun-{}",
        "root/gpustats/previous-{}",
    ],
)
def test_runs_are_found_in_the_trees_that_sweeps_make_and_each_only_once(tmp_path, layout):
    folders = [stored(Path("all", layout.format(number))) for number in range(3)]
    (tmp_path / "all" / "latest").symlink_to(folders[0].absolute())
    (folders[1] / "loop").symlink_to(tmp_path / "all")
    (tmp_path / "all" / "notes.txt").touch()

    for arguments in (["all"], [*folders, "all", "all/notes.txt"], [folder / "gpustats" for folder in folders]):
        assert sorted(run["path"] for run in listing(*arguments)["runs"]) == list(map(str, folders))
    assert "lightning_logs" not in command("runs", "all").out


@pytest.mark.slow
@pytest.mark.parametrize("first", ["tensorboard", "mlflow"])
def test_a_second_loggers_csv_file_is_no_second_run(tmp_path, monkeypatch, first):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for width in (16, 32):
        logger = TensorBoardLogger("board") if first == "tensorboard" else MLFlowLogger(save_dir=str(tmp_path / "ml"))
        make_trainer(tmp_path, [GPUStatsMonitor()], logger=[logger, CSVLogger("csv")]).fit(Tuned(width), loader())

    assert [run["hyperparameters"] for run in listing(".", "--sort", "width")["runs"]] == [{"width": 16}, {"width": 32}]
    assert names("csv") == ["version_0", "version_1"]


@pytest.mark.parametrize(
    ("sort", "order"),
    [("speed", "bca"), ("samples_per_s", "bca"), ("mfu", "bca"), ("peak_memory_mib", "cab"), ("lr", "acb")],
)
def test_sort_puts_the_best_first_and_runs_without_the_figure_last(sort, order):
    for name, rate, peak_mib, lr in (("a", 9, 2000, 2), ("b", 100, 3000, 10), ("c", 20, 1000, 3.5)):
        stored(f"logs/{name}", rate, peak_mib, hyperparameters={"lr": lr})
    store("logs/0-empty", [])

    assert names("logs", "--sort", sort) == [*order, "0-empty"]


def test_an_evaluation_that_failed_before_its_first_row_is_not_taken_for_training():
    store("logs/a", [], functions=["predict"], status="failed")

    assert "failed predict" in command("runs", "logs").out


def test_a_figure_that_is_sorted_by_gets_a_column():
    stored("logs/a")

    assert re.search(r"Batch time .*\n.* 100 ms", command("runs", "logs", "--sort", "batch_ms").out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["logs", "--sort", "sample_per_s"], "Did you mean samples_per_s?"),
        (["logs", "--sort", "colour"], "a setting or a figure: steps, samples_per_s"),
        (["logs", "--sort", "energy_j"], "No run has energy_j"),
        (["logs", "nowhere"], "nowhere does not exist"),
        (["empty"], "No run is in empty"),
        (["s3://bucket/logs"], "is a URL"),
        (["logs", "--html", "logs/a/gpustats/run.json"], "would replace a run's own file"),
    ],
)
def test_bad_input_is_refused_in_one_line(arguments, cause):
    stored("logs/a")
    os.mkdir("empty")

    assert cause in refusal("runs", *arguments)


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"run.json": b"{", "metrics.jsonl": b"\x00"}, "run.json is damaged"),
        ({"run.json": b"{"}, "run.json is damaged"),
        ({"metrics.jsonl": b"\xff\n"}, "1 unfinished or damaged line"),
        ({"run.json": b'{"format_version": 2}'}, "format version 2"),
        ({"metrics.jsonl": None}, "not a regular file"),
    ],
)
def test_a_damaged_run_costs_its_own_row_which_says_why(tmp_path, files, why):
    for name, rate in (("a", 10), ("b", 20), ("c", 30)):
        stored(tmp_path / "logs" / name, rate)
    for name, content in files.items():
        (path := tmp_path / "logs" / "b" / "gpustats" / name).unlink()
        os.mkfifo(path) if content is None else path.write_bytes(content)

    a, b, c = listing(tmp_path)["runs"]
    assert [run["summary"]["samples_per_s"] for run in (a, c)] == pytest.approx([10, 30])
    assert a["problem"] is c["problem"] is None
    assert why in b["problem"]
    assert why in command("runs", tmp_path, "--html", "page.html").out.splitlines()[2]
    assert str(tmp_path) not in Path("page.html").read_text()


@pytest.mark.parametrize("lines", [0, 2, 4])
def test_a_run_whose_rows_were_cut_off_says_so(lines):
    make_trainer("logs/a", [GPUStatsMonitor()]).fit(Task(), loader(20))
    rows = Path("logs/a/gpustats/metrics.jsonl")
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:lines]))

    (run,) = listing("logs")["runs"]
    assert ("lacks the last rows" in (run["problem"] or "")) == (lines < 4)


def test_the_runs_of_earlier_releases_are_listed_as_their_reports_had_them():
    for run in listing(STORED)["runs"]:
        then = stored_report(run["name"])
        assert (run["status"], run["finding"]["id"]) == (then["run"]["status"], then["findings"][0]["id"])
        assert run["summary"] == pytest.approx(then["summary"])
    assert len(names(STORED)) == 6


def test_hparams_yaml_gives_what_a_new_run_records(tmp_path):
    given = {
        "sizes": (8, 4),
        "data": Path("/data/set"),
        "args": argparse.Namespace(depth=2),
        "optimizer": torch.optim.SGD,
    }
    model = Task()
    model.save_hyperparameters({**given, "lr": 0.1, "api_key": "one"})
    make_trainer("logs/new", [GPUStatsMonitor()]).fit(model, loader(1))
    old = shutil.copytree(STORED / "0.2.0-traced", tmp_path / "logs" / "old")
    save_hparams_to_yaml(old / "hparams.yaml", {**given, "lr": 1e-05, "api_key": "two"})

    assert [run["hyperparameters"] for run in listing("logs")["runs"]] == [{"lr": 0.1}, {"lr": 1e-5}]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("lr: !!python/object/apply:os.mkdir [made]", {"lr": "<mkdir>"}),
        ("lr: &a [*a]", {}),
        ("lr: " + "[" * 30_000, None),
        ("lr: [", None),
        ("- 1", None),
        ("lr: " + "1" * 2**17, None),
    ],
    ids=["call", "cycle", "deep", "cut", "list", "large"],
)
@pytest.mark.slow
def test_nothing_in_hparams_yaml_is_run_and_its_damage_costs_only_the_hyperparameters(text, read):
    (stored(Path("logs/a")) / "hparams.yaml").write_text(text)
    stored("logs/b", hyperparameters={})

    a, _ = listing("logs")["runs"]
    assert (a["status"], a["hyperparameters"]) == ("finished", read)
    assert not os.path.exists("made")


def test_dozens_of_hyperparameters_go_on_in_tables_that_fit_a_narrow_terminal(monkeypatch):
    for number in range(2):
        stored(f"logs/{number}", hyperparameters={f"setting_{n}": f"v{n}.{number}." for n in range(40)})
    monkeypatch.setattr("lightning_gpustats._report.render.terminal._WIDEST", 60)

    text = command("runs", "logs").out
    assert max(map(len, text.splitlines())) <= 60
    for number in range(2):
        cells = [cell for line in text.splitlines() if line.startswith(str(number)) for cell in line.split()]
        assert [cell for cell in cells if cell[0] == "v"] == [f"v{n}.{number}." for n in range(40)]


def test_a_hyperparameter_that_only_another_model_takes_is_no_difference():
    stored("logs/a", model="CNN", hyperparameters={"lr": 1, "channels": 8})
    stored("logs/b", model="GPT", hyperparameters={"lr": 2, "heads": 4})
    stored("logs/c", model="GPT", hyperparameters={"lr": 2, "heads": 4, "rank": 8})

    assert [run["hyperparameters"] for run in listing("logs")["runs"]] == [{"lr": 1}, {"lr": 2}, {"lr": 2, "rank": 8}]


def test_a_further_table_lists_only_the_runs_that_have_one_of_its_hyperparameters():
    for model in ("cnn", "gpt", "rnn"):
        stored(f"logs/{model}", hyperparameters={f"{model}_setting_{n}": f"{model}.{n}." for n in range(20)})

    first, *further = (table.splitlines()[1:] for table in command("runs", "logs").out.split("\n\n"))
    assert [row.split()[0] for row in first] == ["cnn", "gpt", "rnn"]
    assert all("." in row for table in further for row in table)
    cells = [cell for table in (first, *further) for row in table for cell in row.split() if cell.endswith(".")]
    assert sorted(cells) == sorted(f"{model}.{n}." for model in ("cnn", "gpt", "rnn") for n in range(20))


def test_long_names_are_given_once_and_further_tables_go_by_number():
    for number in range(2):
        stored(f"logs/{'trial_' * 12}{number}", hyperparameters={"lr": number})

    first, second = (table.splitlines() for table in command("runs", "logs").out.split("\n\n"))
    assert [line.split()[:2] for line in first] == [
        ["#", "Run"],
        ["1", "trial_" * 12 + "0"],
        ["2", "trial_" * 12 + "1"],
    ]
    assert [line.split() for line in second] == [["#", "lr"], ["1", "0"], ["2", "1"]]


def test_a_users_text_cannot_drive_the_terminal():
    stored("logs/a\x1b[2J", hyperparameters={"[red]x\n": "\x1b]0;t\x07"})
    stored("logs/b", hyperparameters={})

    heading, a, _ = command("runs", "logs").out.splitlines()
    assert r"[red]x\n" in heading
    assert a.startswith(r"a\x1b[2J")
    assert r"\x1b]0;t\x07" in a


def test_it_needs_no_torch(tmp_path):
    stored("logs/a")
    environment = {**os.environ, "PYTHONPATH": only_light_dependencies(tmp_path / "light")}
    arguments = [sys.executable, "-S", "-m", "lightning_gpustats", "runs", "logs"]

    assert "finished" in subprocess.check_output(arguments, env=environment, text=True)


@pytest.mark.slow
def test_a_large_sweep_is_sampled_says_so_and_has_the_right_figures(tmp_path):
    many_runs.write_sweep(tmp_path, 250)
    arguments = [sys.executable, "-m", "lightning_gpustats", "runs", tmp_path, "--json"]

    result = json.loads(subprocess.check_output(arguments, cwd=ROOT))
    assert many_runs.check(result, 250)
    assert "Of 250 long runs only a sample" in result["notes"][0]
