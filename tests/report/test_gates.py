"""A gate judges the job that was meant, and only if that job came to its end."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._core import writer as ending
from tests.report.support import command, refusal, report
from tests.support import Task, in_new_process, loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Experiment logs directory")

#: Any run that can be judged passes this gate.
GATE = "--fail-below=batch_ms=0.000001"
LOGGERS = {
    "versions": lambda root: CSVLogger(root, name=""),
    "one folder": lambda root: CSVLogger(root, name="", version=""),
    "no logger": lambda _: False,
}


def fit(root, logger="versions", model=None, batches=10, **options):
    trainer = make_trainer(root, [GPUStatsMonitor()], logger=LOGGERS[logger](root), **options)
    trainer.fit(model or Task(), loader(batches))
    return root


def raises(*_, **__):
    raise OSError("the change broke this")


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("baseline"))


@pytest.mark.slow
@pytest.mark.parametrize("logger", LOGGERS)
@pytest.mark.parametrize("hook", ["prepare_data", "setup", "on_fit_start", "on_train_end", "on_fit_end", "teardown"])
def test_an_exception_in_any_hook_passes_no_gate_until_a_later_job_finishes(tmp_path, baseline, logger, hook):
    root, model = fit(tmp_path / "jobs", logger), Task()
    setattr(model, hook, raises)
    with pytest.raises(OSError, match="broke"):
        fit(root, logger, model)

    assert "ended with an exception" in refusal("compare", baseline, root, GATE)
    assert command("compare", baseline, fit(root, logger), GATE).status == 0


@pytest.mark.parametrize("part", ["callback", "data module's setup", "data module's teardown", "logger", "profiler"])
def test_an_exception_around_our_own_hooks_passes_no_gate(tmp_path, baseline, part):
    root, later, data = fit(tmp_path / "jobs"), pl.Callback(), pl.LightningDataModule()
    data.train_dataloader = loader
    trainer = make_trainer(root, [GPUStatsMonitor(), later], logger=TensorBoardLogger(root, name=""))
    owner, name = {
        "callback": (later, "teardown"),
        "data module's setup": (data, "setup"),
        "data module's teardown": (data, "teardown"),
        "logger": (trainer.logger, "finalize"),
        "profiler": (trainer.profiler, "describe"),
    }[part]
    setattr(owner, name, raises)
    with pytest.raises(OSError, match="broke"):
        trainer.fit(Task(), datamodule=data)

    assert "version_1 ended with an exception" in refusal("compare", baseline, root, GATE)


class FailsOnRankOne(Task):
    def teardown(self, stage):
        if self.global_rank == 1:
            raises()


def fit_two_ranks(root):
    # Newer Pythons have cleared a worker's exception by the time that its exit handlers run.
    ending._exception_at_exit = lambda: None
    strategy = DDPStrategy(process_group_backend="gloo", start_method="fork")
    with pytest.raises(Exception, match="broke"):
        fit(root, "no logger", FailsOnRankOne(), devices=2, strategy=strategy)


@pytest.mark.slow
def test_an_exception_in_another_ranks_teardown_passes_no_gate(tmp_path, baseline):
    in_new_process(fit_two_ranks, tmp_path / "jobs")

    assert "ended with an exception" in refusal("compare", baseline, tmp_path / "jobs", GATE)
    assert "on rank 1" in report(tmp_path / "jobs")["verdict"]


def fail_in_workers(root, logger, hook):
    model = Task()
    setattr(model, hook, raises)
    with pytest.raises(Exception, match="broke"):
        fit(root, logger, model, devices=2, strategy=DDPStrategy(process_group_backend="gloo", start_method="fork"))


@pytest.mark.slow
@pytest.mark.parametrize("logger", LOGGERS)
@pytest.mark.parametrize("hook", ["prepare_data", "on_train_start"])
def test_spawned_workers_that_fail_pass_no_gate_whether_or_not_they_left_a_run(tmp_path, baseline, logger, hook):
    root, left_no_run = fit(tmp_path / "jobs", logger), hook == "prepare_data"
    in_new_process(fail_in_workers, root, logger, hook)

    cause = "workers have failed" if left_no_run else "ended with an exception"
    assert cause in refusal("compare", baseline, root, GATE)
    assert len(list(root.rglob("starting-*"))) == left_no_run
    assert command("compare", baseline, fit(root, logger), GATE).status == 0
    assert (report(root)["run"]["path"] == str(root)) == (logger == "one folder")


def fit_until_killed(root, logger, hook):
    killer = pl.Callback()
    setattr(killer, hook, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    callbacks = [GPUStatsMonitor(), killer] if hook == "teardown" else [killer, GPUStatsMonitor()]
    trainer = make_trainer(root, callbacks, logger=LOGGERS[logger](root), num_sanity_val_steps=1)
    trainer.fit(Task(), loader(), loader(1))


@pytest.mark.slow
@pytest.mark.parametrize("logger", LOGGERS)
@pytest.mark.parametrize(("hook", "cause"), [("on_sanity_check_start", "died in setup"), ("teardown", "was killed")])
def test_a_job_that_is_killed_outside_its_stages_passes_no_gate(tmp_path, baseline, logger, hook, cause):
    root = fit(tmp_path / "jobs", logger)
    job = multiprocessing.get_context("forkserver").Process(target=fit_until_killed, args=(root, logger, hook))
    job.start()
    job.join()

    assert job.exitcode == -signal.SIGKILL
    assert cause in refusal("compare", baseline, root, GATE)
    assert command("compare", baseline, fit(root, logger), GATE).status == 0


def test_a_later_job_that_was_not_monitored_does_not_pass_on_the_run_before_it(tmp_path, baseline):
    root = fit(tmp_path / "jobs")
    make_trainer(root, [], logger=TensorBoardLogger(root, name="")).fit(Task(), loader(1))

    assert "version_1 is newer than version_0" in refusal("compare", baseline, root, GATE)
    assert "version_1 is newer than version_0" in " ".join(report(root)["notes"])
    assert command("compare", baseline, root / "version_0", GATE).status == 0


@pytest.mark.parametrize("b", ["baseline", "baseline/version_0/gpustats", "baseline/version_0/metrics.csv", "copy"])
def test_a_run_passes_no_gate_against_itself(baseline, b):
    baseline = shutil.copytree(baseline, Path("baseline"))
    shutil.copytree(baseline, "copy")

    assert "holds the same run" in refusal("compare", baseline / "version_0", b, GATE)
    assert command("compare", baseline / "version_0", b).status == 0


@pytest.mark.parametrize("logger", ["versions", "no logger"])
def test_a_run_from_before_the_baseline_is_judged_only_if_it_is_named(tmp_path, logger):
    stale, baseline = fit(tmp_path / "jobs", logger), fit(tmp_path / "baseline")

    assert "is older than" in refusal("compare", baseline, stale, GATE)
    assert command("compare", baseline, report(stale)["run"]["path"], GATE).status == 0


@pytest.mark.parametrize(("batches", "status"), [(10, 0), (5, 2)])
def test_a_csv_file_alone_must_reach_the_baselines_last_step(tmp_path, baseline, batches, status):
    shutil.rmtree(fit(tmp_path / "job", "one folder", batches=batches) / "gpustats")

    assert command("compare", baseline, "job/metrics.csv", GATE).status == status
    assert "holds the same run" in refusal("compare", "job", "job/metrics.csv", GATE)
