"""Which folder a run gets, and which run a resume continues."""

import copy
import json
import multiprocessing
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, load_report, monitor
from tests.report.support import report, window, write_run
from tests.report.workloads import Scripted
from tests.support import Task, in_new_process, loader, make_trainer, read_run_file

pytestmark = pytest.mark.filterwarnings("ignore:(You're resuming|Checkpoint directory)")


class Service(Logger):
    """A logger that, like W&B's, has a name and an id for its run but no folder."""

    name = version = None

    def __init__(self, name, version):
        self.name, self.version = name, version

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


def fit(root, steps, model=None, *, resume=None, save=None, others=(), logger=False, **options):
    callbacks = [GPUStatsMonitor(), *others]
    trainer = make_trainer(root, callbacks, logger=logger, max_steps=steps, max_epochs=-1, **options)
    trainer.fit(model or Task(), loader(5), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return trainer


def saver(step):
    """Saves at the end of an epoch. A resume from inside one shifts Lightning's logger steps."""

    def save(trainer, _):
        if trainer.global_step == step:
            trainer.save_checkpoint("saved.ckpt")

    return pl.callbacks.LambdaCallback(on_train_epoch_end=save)


def folders(root):
    """Every run below the root, in the order in which they began."""
    found = [path.parent.parent for path in root.rglob("run.json")]
    return sorted(found, key=lambda folder: read_run_file(folder)["started"])


def steps_of_runs(root):
    return [[row["step"] for row in read_run_file(folder, "metrics.jsonl")] for folder in folders(root)]


def budget_steps(folder):
    """The batches that the run's budget covers, those before a resume included."""
    return read_run_file(folder)["time_budget"]["batches"]


def test_with_no_logger_a_resume_continues_its_own_run_and_leaves_the_later_one(tmp_path):
    fit(tmp_path, 10, save="x.ckpt")
    fit(tmp_path, 15)
    x, y = folders(tmp_path)
    before = {path: path.read_bytes() for path in y.glob("gpustats/*")}
    fit(tmp_path, 20, resume="x.ckpt")

    assert steps_of_runs(tmp_path) == [[4, 9, 14, 19], [4, 9, 14]]
    assert {path: path.read_bytes() for path in y.glob("gpustats/*")} == before
    assert set((tmp_path / "gpustats").iterdir()) == {x, y}
    assert (report(tmp_path)["run"]["path"], budget_steps(x)) == (str(x), 20)


def test_in_a_used_folder_a_resume_sets_the_other_run_aside_and_finds_its_own_budget(tmp_path):
    for steps, options in ((10, {"save": "x.ckpt"}), (15, {}), (20, {"resume": "x.ckpt"})):
        fit(tmp_path, steps, logger=CSVLogger(tmp_path, name="", version=""), **options)

    assert steps_of_runs(tmp_path) == [[4, 9], [4, 9, 14], [14, 19]]
    assert budget_steps(tmp_path) == 20
    assert read_run_file(tmp_path)["resumed_from"] == read_run_file(tmp_path / "gpustats" / "previous-1")["run"]


def test_each_requeue_under_slurm_carries_the_budget_into_the_loggers_next_version(tmp_path):
    for number in (1, 2, 3):
        resume = "hpc" if number > 1 else None
        fit(tmp_path, 5 * number, resume=resume, save=f"hpc_ckpt_{number}.ckpt", logger=CSVLogger(tmp_path))

    first, second, third = map(read_run_file, folders(tmp_path))
    assert [budget_steps(folder) for folder in folders(tmp_path)] == [5, 10, 15]
    gaps = second["call_started"] - first["ended"] + third["call_started"] - second["ended"]
    assert third["time_budget"]["seconds"]["restarts"] == pytest.approx(gaps, abs=0.5)
    assert third["time_budget"]["seconds"]["restarts"] > 0


def test_a_resume_under_another_root_carries_the_budget_and_writes_nothing_to_the_first(tmp_path):
    fit(tmp_path / "a", 10, save="x.ckpt")
    fit(tmp_path / "b", 15, resume="x.ckpt")

    assert [steps_of_runs(tmp_path / root) for root in "ab"] == [[[4, 9]], [[14]]]
    assert budget_steps(folders(tmp_path / "b")[0]) == 15


def test_a_resume_in_a_copied_root_continues_the_copy(tmp_path):
    fit(tmp_path / "a", 10, save="x.ckpt")
    shutil.copytree("a", "b")
    fit(tmp_path / "b", 15, resume="x.ckpt")

    assert [steps_of_runs(tmp_path / root) for root in "ab"] == [[[4, 9]], [[4, 9, 14]]]


@pytest.mark.parametrize("mark", ["gone", None, 3, "", "abc:../..", "abc:\0", ":"])
def test_a_checkpoint_that_leads_to_no_run_starts_a_new_one(tmp_path, mark):
    fit(tmp_path, 10, save="x.ckpt")
    shutil.rmtree(folders(tmp_path)[0])
    if mark != "gone":
        torch.save({**torch.load("x.ckpt", weights_only=True), "gpustats_run": mark}, "x.ckpt")
    fit(tmp_path, 10)
    fit(tmp_path, 15, resume="x.ckpt")

    assert steps_of_runs(tmp_path) == [[4, 9], [14]]
    assert budget_steps(folders(tmp_path)[1]) == 5


def test_after_a_crash_the_run_goes_on_and_a_second_fork_of_it_is_a_run_of_its_own(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, 100, Scripted(lambda module, _: 1 / (10 - module.global_step)), others=[saver(5)])
    for steps in (15, 20):
        fit(tmp_path, steps, resume="saved.ckpt")

    first, second = folders(tmp_path)
    assert (report(first)["summary"]["steps"], report(first)["run"]["status"]) == (15, "finished")
    assert steps_of_runs(tmp_path)[1] == [9, 14, 19]
    assert (budget_steps(second), read_run_file(second)["time_budget"]["seconds"]["restarts"]) == (15, 0)


def test_a_run_that_was_stopped_after_its_last_checkpoint_goes_on_from_that(tmp_path):
    fit(tmp_path, 10, others=[saver(5)])
    fit(tmp_path, 15, resume="saved.ckpt")

    assert steps_of_runs(tmp_path) == [[4, 9, 9, 14]]
    assert read_run_file(folders(tmp_path)[0])["time_budget"]["seconds"]["restarts"] > 0


def fit_under_slurm(root, logger, requeued_at):
    """The job gets the signal of SLURM's time limit, on which Lightning saves, and is then killed."""

    def script(module, _):
        if module.global_step == requeued_at:
            signal.raise_signal(signal.SIGUSR1)
            os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(root)
    os.environ.update(PATH=str(root / "bin"), SLURM_JOB_ID="7", SLURM_JOB_NAME="train", SLURM_NTASKS="1")
    os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    fit(root, 20, Scripted(script), logger=logger and CSVLogger(root))


@pytest.mark.parametrize(("logger", "runs"), [(False, 1), (True, 2)])
@pytest.mark.slow
def test_a_job_that_slurm_requeues_keeps_its_budget(tmp_path, logger, runs):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "scontrol").write_text("#!/bin/sh\n")
    (tmp_path / "bin" / "scontrol").chmod(0o755)
    for requeued_at, exit_code in ((7, -signal.SIGKILL), (None, 0)):
        context = multiprocessing.get_context("forkserver")
        job = context.Process(target=fit_under_slurm, args=(tmp_path, logger, requeued_at))
        job.start()
        job.join()
        assert job.exitcode == exit_code

    result = report(tmp_path)
    assert (len(folders(tmp_path)), result["run"]["status"]) == (runs, "finished")
    assert result["time_budget"]["seconds"]["restarts"] > 0
    assert budget_steps(result["run"]["path"]) >= 5 + 13


@pytest.mark.slow
def test_jobs_that_start_together_each_keep_their_rows(tmp_path):
    context = multiprocessing.get_context("forkserver")
    start = context.Barrier(4)
    jobs = [context.Process(target=fit_with_others, args=(tmp_path, start, steps)) for steps in (5, 10, 15, 20)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()

    assert sorted(steps_of_runs(tmp_path)) == [list(range(4, steps, 5)) for steps in (5, 10, 15, 20)]


def fit_with_others(root, start, steps):
    """Every job has the same id, and all of them set up at the same moment."""
    model = Task()
    model.prepare_data = model.on_train_end = lambda: start.wait(120)
    fit(root, steps, model, logger=Service("sweep", 0))


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_end"])
@pytest.mark.parametrize("shared", ["root", "folder", "id", "checkpoint"])
def test_a_job_that_starts_while_another_runs_never_shares_its_folder(tmp_path, shared, hook):
    def logger():
        return {"folder": CSVLogger(tmp_path, name="", version=""), "id": Service("a", "b")}.get(shared, False)

    def second_job(*_):
        if not seen:
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(fit, tmp_path, 20, logger=logger(), resume=resume).result())

    seen, resume = [], "x.ckpt" if shared == "checkpoint" else None
    if resume:
        fit(tmp_path, 5, save=resume)
    fit(tmp_path, 15, logger=logger(), resume=resume, others=[pl.callbacks.LambdaCallback(**{hook: second_job})])

    assert sorted(steps_of_runs(tmp_path), key=max) == [[4, 9, 14], [9, 14, 19] if resume else [4, 9, 14, 19]]
    assert [read_run_file(folder)["status"] for folder in folders(tmp_path)] == ["finished"] * 2
    assert not list(tmp_path.rglob("previous-*")) + list(tmp_path.rglob("starting-*"))


@pytest.mark.parametrize(("silent_s", "is_taken_over"), [(30, False), (300, True)])
def test_a_folder_is_taken_from_a_job_on_another_machine_only_once_that_is_silent(tmp_path, silent_s, is_taken_over):
    files = (
        write_run(tmp_path, [window(0)], status="running", functions=["fit"], started=1, call_started=1) / "gpustats"
    )
    beat = {"time": time.time() - silent_s, "every_s": 5, "inode": str(files.stat().st_ino)}
    (files / "heartbeat.json").write_text(json.dumps({"format_version": 1, **beat}))
    fit(tmp_path, 5, logger=CSVLogger(tmp_path, name="", version=""))

    earlier, ours = folders(tmp_path)
    assert (earlier == tmp_path, ours == tmp_path) == (not is_taken_over, is_taken_over)
    assert report(earlier / "gpustats")["run"]["status"] == ("killed" if is_taken_over else "running")
    assert report(tmp_path)["run"]["path"] == str(ours)


@pytest.mark.parametrize(
    ("name", "run_id"), [("../../up", "/etc"), ("é" * 999, "\0\n*"), (".hidden", ".."), ("previous", 1), ("-x", None)]
)
def test_any_name_and_id_make_one_plain_folder_and_are_recorded(tmp_path, name, run_id):
    fit(tmp_path / "root", 5, logger=Service(name, run_id))

    (folder,) = folders(tmp_path)
    assert folder.parent == tmp_path / "root" / "gpustats"
    assert folder.name.isascii()
    assert folder.name[0].isalnum() or folder.name[0] == "_"
    assert report(tmp_path / "root")["run"]["path"] == str(folder)
    assert read_run_file(folder)["loggers"] == [{"class": "Service", "name": name, "id": run_id and str(run_id)}]


def test_ids_that_differ_only_in_what_a_name_cannot_hold_stay_apart(tmp_path):
    for run_id in ("a/b", "a_b", "a" * 200 + "x", "a" * 200 + "y"):
        fit(tmp_path, 5, logger=Service("name", run_id))

    assert [folder.parent for folder in folders(tmp_path)] == [tmp_path / "gpustats"] * 4


def test_with_no_logger_one_trainers_calls_are_one_run_and_another_trainers_test_does_not_hide_it(tmp_path):
    trainer = fit(tmp_path, 10)
    trainer.test(trainer.lightning_module, loader(5), verbose=False)
    make_trainer(tmp_path, [GPUStatsMonitor()], logger=False).test(Task(), loader(5), verbose=False)

    assert [read_run_file(folder)["functions"] for folder in folders(tmp_path)] == [["fit", "test"], ["test"]]
    assert report(tmp_path)["run"]["stage"] == "train"

    with pytest.raises(RuntimeError, match="shapes"):
        make_trainer(tmp_path, [GPUStatsMonitor()], logger=False).test(Task(), loader(5, features=3))
    assert report(tmp_path)["run"]["status"] == "failed"


def test_the_tuner_leaves_no_folder(tmp_path):
    model = Task()
    model.lr = 0.1
    Tuner(make_trainer(tmp_path, [GPUStatsMonitor()], logger=False)).lr_find(model, loader(), num_training=3)

    assert not (tmp_path / "gpustats").exists()


def test_a_checkpoint_gains_one_string(tmp_path):
    fit(tmp_path, 5, save="ours.ckpt")
    plain = make_trainer(tmp_path, [], logger=False)
    plain.fit(Task(), loader(5))
    plain.save_checkpoint("plain.ckpt")

    ours, without = (torch.load(name, weights_only=True) for name in ("ours.ckpt", "plain.ckpt"))
    assert type(ours.pop("gpustats_run")) is str
    assert (ours.keys(), ours["callbacks"]) == (without.keys(), without["callbacks"])


def fit_two_ranks(root, steps, resume):
    checkpoints = pl.callbacks.ModelCheckpoint(root, "saved", every_n_train_steps=10)
    strategy = DDPStrategy(process_group_backend="gloo", start_method="fork")
    others = [checkpoints, MemoryTracerCallback(all_ranks=True)]
    fit(root, steps, resume=resume, others=others, devices=2, strategy=strategy, enable_checkpointing=True)


@pytest.mark.slow
def test_every_rank_follows_a_resume_to_its_runs_folder(tmp_path):
    for steps, resume in ((10, None), (15, tmp_path / "saved.ckpt")):
        in_new_process(fit_two_ranks, tmp_path, steps, resume)

    (folder,) = (tmp_path / "gpustats").iterdir()
    assert [len(read_run_file(folder, f"memory-rank{rank}.jsonl")) for rank in (0, 1)] == [2, 2]


def train_plain(width, steps, state=None, **options):
    model = torch.nn.Linear(4, width)
    optimizer = torch.optim.Adam(model.parameters())
    if state:
        optimizer.load_state_dict(state)
    with monitor(model, optimizer, callbacks=[GPUStatsMonitor()], log_every_n_steps=5, **options) as run:
        for batch in torch.ones(steps, 2, 4):
            with run.step(batch):
                model(batch).sum().backward()
                optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(("other_width", "other_steps"), [(3, 10), (2, 15)], ids=["another model", "a longer run"])
@pytest.mark.parametrize("log_dir", [None, "logs"])
def test_a_plain_loops_resume_finds_the_run_that_fits_it(tmp_path, log_dir, other_width, other_steps):
    state = train_plain(2, 10, log_dir=log_dir)
    train_plain(other_width, other_steps, log_dir=log_dir)
    train_plain(2, 10, state, log_dir=log_dir)

    assert steps_of_runs(tmp_path)[1] == list(range(4, other_steps, 5))
    resumed = load_report(log_dir or ".").to_dict()["run"]["path"]
    assert (len(folders(tmp_path)), budget_steps(resumed)) == (3 if log_dir else 2, 20)


def test_a_plain_loop_goes_on_in_its_log_dir_from_a_state_before_its_end(tmp_path):
    state = copy.deepcopy(train_plain(2, 5, log_dir="logs"))
    for steps in (5, 10):
        train_plain(2, steps, copy.deepcopy(state), log_dir="logs")

    assert steps_of_runs(tmp_path) == [[4, 9, 9, 14]]


def test_a_plain_loops_resume_that_two_runs_fit_takes_neither_unless_the_logger_tells(tmp_path):
    state, _ = (train_plain(2, 5, loggers=Service("run", run_id)) for run_id in "ab")
    for loggers in ((), Service("run", "a")):
        train_plain(2, 5, copy.deepcopy(state), loggers=loggers)

    assert steps_of_runs(tmp_path) == [[4, 9], [4], [9]]
