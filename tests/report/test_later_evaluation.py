"""A folder's report is about its newest training, although other Trainers have evaluated since."""

import json
import time

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_gpustats import GPUStatsMonitor
from tests.report.records import rows, store
from tests.report.support import command, refusal, report
from tests.support import Task, loader, make_trainer

GATE = "--fail-below=batch_ms=0.000001"


def trainer(has_logger=True):
    return make_trainer(".", [GPUStatsMonitor()], logger=has_logger and CSVLogger("."))


def job(number, function, status="finished"):
    logged = rows() if function == "fit" else []
    store(f"logs/version_{number}", logged, functions=[function], status=status, call_started=1e9 + number)


@pytest.mark.parametrize("function", ["validate", "test", "predict"])
@pytest.mark.parametrize(("fit_logs", "later_logs"), [(True, True), (True, False), (False, False)])
def test_later_evaluations_give_way_and_the_report_says_so(function, fit_logs, later_logs):
    for batches in (5, 10):
        trainer(fit_logs).fit(Task(), loader(batches))
    for model in (Task(), type("Baseline", (Task,), {})()):
        getattr(trainer(later_logs), function)(model, loader(1))

    result = report(".")
    assert (result["run"]["stage"], result["summary"]["steps"]) == ("train", 10)
    assert "is the last that trained of 4 runs" in result["notes"][0]
    assert result["notes"][0].endswith(f"only ran {function}.")


def test_an_evaluation_is_reported_if_it_is_named_or_nothing_trained():
    trainer().predict(Task(), loader(1))
    assert report(".")["run"]["stage"] == "predict"

    trainer().fit(Task(), loader())
    assert report("lightning_logs/version_0")["run"]["stage"] == "predict"


def test_a_gate_judges_the_training_only_once_the_later_job_has_finished():
    store("baseline", rows())
    job(0, "fit")
    for status, cause in (("running", "A later predict, version_1, has not finished"), ("failed", "an exception")):
        job(1, "predict", status)
        assert cause in refusal("compare", "baseline", "logs", GATE)

    job(1, "predict")
    assert command("compare", "baseline", "logs", GATE).status == 0


def test_a_later_job_that_failed_is_not_hidden_unless_the_training_goes_on():
    job(0, "fit")
    job(1, "test", "failed")
    result = report("logs")
    assert (result["run"]["path"], result["run"]["status"]) == ("logs/version_1", "failed")
    assert "The last training is version_0." in result["notes"][0]

    job(0, "fit", "running")
    result = report("logs")
    assert result["run"]["path"] == "logs/version_0"
    assert "A later test, version_1, has not finished: its status is failed." in result["notes"]


@pytest.mark.parametrize(("end", "last"), [("finished", "logs/version_0"), ("failed", "logs/version_1")])
def test_watch_stays_with_the_training_and_waits_for_the_later_job(monkeypatch, end, last):
    job(0, "fit", "running")
    events = iter([(1, "predict", "running"), (0, "fit"), (1, "predict", end)])
    monkeypatch.setattr(time, "sleep", lambda _: job(*next(events)))

    shown = [json.loads(line)["run"] for line in command("report", "logs", "--watch", "--json").out.splitlines()]
    assert [run["path"] for run in shown] == ["logs/version_0"] * 3 + [last]
    assert shown[-1]["status"] == end
