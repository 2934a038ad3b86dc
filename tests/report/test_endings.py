"""Runs that fail, are killed, or stand still."""

import contextlib
import json
import math
import multiprocessing
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor, MFUMonitor, monitor
from lightning_gpustats._core import watchdog, writer
from lightning_gpustats._format.codec import to_dict
from lightning_gpustats._format.processes import identify_this_process
from lightning_gpustats._format.runfiles import RunFolder
from tests.report.support import budget, command, findings, refusal, report, unchecked, window, write_run
from tests.report.workloads import Scripted
from tests.support import Repeat, Task, in_new_process, loader, make_trainer, read_run_file

BATCH = torch.ones(4, 8)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def refused_gate(run):
    return refusal("compare", write_run("baseline", map(window, range(4))), run, "--fail-below", "batch_ms=0.0001")


def divide_by_zero_at_step_7(module, index):
    return 1 / (7 - module.global_step)


def crash(folder):
    trainer, model = make_trainer(folder, [GPUStatsMonitor()]), Scripted(divide_by_zero_at_step_7)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, loader(20))
    return trainer, model


def test_a_failed_run_leads_with_its_exception_step_and_place(tmp_path):
    crash(tmp_path)

    result, line = report(tmp_path), divide_by_zero_at_step_7.__code__.co_firstlineno + 1
    assert result["verdict"] == (
        f"The run failed with ZeroDivisionError at step 7, in divide_by_zero_at_step_7 (test_endings.py:{line})."
    )
    place = {"file": __file__, "line": line, "function": "divide_by_zero_at_step_7"}
    assert result["findings"][0]["place"] == place
    evidence = result["findings"][0]["evidence"]
    assert (evidence["phase"], evidence["message"]) == ("forward", "division by zero")
    assert "ended with an exception" in refused_gate(tmp_path)
    assert "ended with an exception" in refused_gate(tmp_path / "metrics.csv")


def score_unequal_shapes(module, index):
    torchmetrics.functional.mean_squared_error(torch.ones(2), torch.ones(3))


def test_a_failure_inside_a_library_also_names_the_users_line(tmp_path):
    with pytest.raises(RuntimeError, match="same shape") as raised:
        make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Scripted(score_unequal_shapes), loader(2))

    innermost, line = raised.traceback[-1], score_unequal_shapes.__code__.co_firstlineno + 1
    assert report(tmp_path)["verdict"] == (
        f"The run failed with RuntimeError at step 0, in {innermost.name} ({innermost.path.name}:"
        f"{innermost.lineno + 1}), called from score_unequal_shapes (test_endings.py:{line})."
    )
    assert findings(tmp_path)["failed"]["place"]["line"] == line


def test_only_another_fit_makes_a_failed_fit_good(tmp_path):
    trainer, model = crash(tmp_path)
    verdict = report(tmp_path)["verdict"]

    trainer.test(model, loader(3), verbose=False)
    assert (read_run_file(tmp_path)["status"], report(tmp_path)["verdict"]) == ("failed", verdict)

    model.script = lambda *_: None
    trainer.fit(model, loader(20))
    assert report(tmp_path)["run"]["status"] == "finished"
    assert "failed" not in findings(tmp_path)


def test_a_failed_test_is_made_good_by_the_next_test(tmp_path):
    trainer, model = make_trainer(tmp_path, [MFUMonitor()]), Task()
    trainer.fit(model, loader(5))
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.test(model, loader(3, features=5), verbose=False)
    assert "RuntimeError at step 0 during the test" in report(tmp_path)["verdict"]

    trainer.test(model, loader(3), verbose=False)
    assert report(tmp_path)["run"]["status"] == "finished"


def test_a_failure_before_the_first_step_is_recorded_and_keeps_the_earlier_rows(tmp_path):
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), loader(10))
    with pytest.raises(TypeError):
        make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(optimizer=None), loader(10))

    result = report(tmp_path)
    assert result["verdict"].startswith("The run failed with TypeError before its first step, in configure_optimizers")
    assert result["summary"]["steps"] == 10


def test_an_exceptions_text_stays_text(tmp_path):
    def fail(*_):
        raise ValueError("<img src=x onerror=alert(1)>\x1b[2J\ud800" + "x" * 10**6)

    with pytest.raises(ValueError, match="img"):
        make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Scripted(fail), loader(2))

    out = " ".join(command("report", tmp_path, "--html", "page.html").out.split())
    assert r"<img src=x onerror=alert(1)>\x1b[2J" in out
    assert len(out) < 3000
    assert "&lt;img src=x" in (tmp_path / "page.html").read_text()


class KillsItsWorker(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.02)
        if index == 40:
            os.kill(os.getpid(), signal.SIGKILL)
        return BATCH


def fit_until_a_worker_dies(folder):
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        make_trainer(folder, [GPUStatsMonitor()]).fit(
            Task(), DataLoader(KillsItsWorker(), None, num_workers=1, prefetch_factor=1, multiprocessing_context="fork")
        )


@pytest.mark.slow
def test_a_dead_loader_worker_leads_and_more_workers_are_not_advised(tmp_path):
    in_new_process(fit_until_a_worker_dies, tmp_path)

    result = report(tmp_path)
    assert result["verdict"].endswith("a DataLoader worker died.")
    assert [finding["id"] for finding in result["findings"]][:2] == ["failed", "input-bound"]
    assert result["findings"][1]["advice"][0].startswith("Do not add loader workers")


def test_an_interrupted_run_passes_no_gate(tmp_path):
    def interrupt(module, index):
        if index == 12:
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with contextlib.suppress(SystemExit):
        make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Scripted(interrupt), loader(20))
    signal.signal(signal.SIGINT, handler)

    assert "failed" not in findings(tmp_path)
    assert "was interrupted" in refused_gate(tmp_path)


@pytest.mark.parametrize("is_hung", [True, False])
@pytest.mark.slow
def test_ctrl_c_on_a_hang_names_its_line_and_the_loader_is_not_called_slow(tmp_path, monkeypatch, is_hung):
    def batches():
        yield from [BATCH] * 14
        time.sleep(2.0 if is_hung else 0.7)
        raise KeyboardInterrupt

    class Hanging(torch.utils.data.IterableDataset):
        __iter__ = staticmethod(batches)

    monkeypatch.setattr(watchdog, "SHORTEST_INTERRUPTED_STALL_S", 1.5)
    monkeypatch.setattr(watchdog, "_LONGEST_TICK_S", 0.05)
    monkeypatch.setattr(watchdog, "TIMES_LONGEST_WAIT", 0)  # On a busy machine the first step may take a second.
    handler = signal.getsignal(signal.SIGINT)
    with contextlib.suppress(SystemExit):
        make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), DataLoader(Hanging(), None))
    signal.signal(signal.SIGINT, handler)

    result, line = report(tmp_path), batches.__code__.co_firstlineno + 3
    found = {finding["id"]: finding for finding in result["findings"]}
    assert (result["run"]["status"], "stalled" in found, "input-bound" in found) == ("interrupted", is_hung, False)
    assert result["verdict"].endswith(f"in the wait for data, at batches (test_endings.py:{line}).") == is_hung


def fit_for_ever(folder):
    make_trainer(folder, [MFUMonitor()]).fit(Task(), Repeat(BATCH, 10**6, 0.01))


@pytest.mark.slow
def test_a_killed_run_is_told_from_a_running_one_at_once(tmp_path):
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=fit_for_ever, args=(tmp_path,))
    process.start()
    try:
        wait_until(lambda: all((tmp_path / "gpustats" / name).exists() for name in ("metrics.jsonl", "heartbeat.json")))
        running = report(tmp_path)
        assert "has not finished" in refused_gate(tmp_path)
    finally:
        process.kill()
        process.join()

    assert running["run"]["status"] == "running"
    assert "killed" not in json.dumps([running["verdict"], running["findings"]])
    assert report(tmp_path)["run"]["status"] == "killed"
    assert report(tmp_path)["verdict"].startswith("The run was killed at or after step")
    assert "was killed" in refused_gate(tmp_path)
    make_trainer(tmp_path, [MFUMonitor()]).test(Task(), loader(3), verbose=False)
    assert next(iter(findings(tmp_path))) == "killed"


@pytest.mark.parametrize("ending", ["finishes", "is killed"])
@pytest.mark.slow
def test_a_copy_of_a_running_job_is_not_called_killed(tmp_path, ending):
    context, original = multiprocessing.get_context("forkserver"), tmp_path / "original"
    process = context.Process(target=fit_until_told, args=(original,))
    process.start()
    try:
        wait_until((original / "gpustats" / "metrics.jsonl").exists)
        copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
        assert report(copy)["run"]["status"] == "running"
    finally:
        (original / "stop").touch() if ending == "finishes" else process.kill()
        process.join()

    assert report(original)["run"]["status"] == ("finished" if ending == "finishes" else "killed")
    result = report(copy)
    assert (result["run"]["status"], "killed" in findings(copy)) == ("unknown", False)
    assert result["notes"][0].startswith("These files are a copy")
    assert "not known to have finished" in refused_gate(copy)
    assert report(original.rename(tmp_path / "moved"))["run"]["status"] != "unknown"


def fit_until_told(folder):
    model = Scripted(lambda _, index: index < 7 or wait_until((folder / "stop").exists))
    make_trainer(folder, [GPUStatsMonitor()]).fit(model, loader(10))


def write_file(folder, name, **record):
    (folder / "gpustats" / name).write_text(json.dumps({"format_version": 1, **record}))


@pytest.mark.parametrize(("silent_s", "status"), [(60, "running"), (200, "killed")])
def test_a_run_on_another_machine_is_judged_by_its_heartbeat(tmp_path, silent_s, status):
    now = time.time()
    write_run(tmp_path, map(window, range(4)), status="running")
    process = {"machine": "elsewhere", "pid": os.getpid()}
    write_file(
        tmp_path, "heartbeat.json", time=now - silent_s, every_s=5, process=process, step=44, step_time=now - 300
    )

    result = report(tmp_path)
    assert result["run"]["status"] == status
    assert 300 <= result["run"]["last_step_age_s"] <= 300 + time.time() - now
    assert any(note.startswith("The last step was 5.") for note in result["notes"]) == (status == "running")


@pytest.mark.parametrize(("silent_s", "is_stalled"), [(100, False), (400, True)])
def test_a_live_process_whose_watchdog_cannot_run_is_stalled_and_not_killed(tmp_path, silent_s, is_stalled):
    write_run(tmp_path, map(window, range(4)), status="running")
    beat = {"process": to_dict(identify_this_process()), "every_s": 5, "stall_after_s": 180}
    write_file(tmp_path, "heartbeat.json", time=time.time() - silent_s, **beat)

    assert list(findings(tmp_path)) == ["stalled"] * is_stalled


@pytest.mark.parametrize(("ticks_later", "status"), [(0, "running"), (1, "killed")])
def test_a_process_is_known_by_its_start_in_clock_ticks_as_0_2_0_stored_it(tmp_path, ticks_later, status):
    started = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    process = {**to_dict(identify_this_process()), "started": str(started + ticks_later)}
    write_run(tmp_path, map(window, range(4)), status="running")
    write_file(tmp_path, "heartbeat.json", time=time.time(), every_s=5, process=process)

    assert report(tmp_path)["run"]["status"] == status


@pytest.mark.parametrize(("silent_s", "is_stalled", "added_s"), [(0, True, 600), (200, True, 400), (0, False, 0)])
def test_the_duration_holds_a_stall_up_to_now_or_to_the_kill(tmp_path, silent_s, is_stalled, added_s):
    before = time.time()
    stored = {**budget(training=40), "until": before - 600}
    write_run(tmp_path, map(window, range(4)), status="running", time_budget=stored)
    write_file(tmp_path, "heartbeat.json", time=before - silent_s, every_s=5)
    if is_stalled:
        write_file(tmp_path, "stall-rank0.json", stage="train", step=40, phase="forward", since=before - 600)

    result = report(tmp_path)
    assert result["summary"]["duration_s"] == pytest.approx(40 + added_s, abs=time.time() - before + 1e-3)
    seconds = result["time_budget"]["seconds"]
    assert (seconds["training"], seconds["other"]) == (40, 0)
    assert seconds["stalled"] == pytest.approx(result["summary"]["duration_s"] - 40)


@pytest.mark.parametrize(("utilization_pct", "lost_s"), [(98, None), (49, 0.5 * 40)])
def test_a_stall_that_passed_is_not_taken_for_the_idling_of_ordinary_steps(tmp_path, utilization_pct, lost_s):
    rows = [window(number, {"gpu0/utilization.gpu_pct": utilization_pct}, time=None) for number in range(40)]
    rows[4]["metrics"].update({"batch_time/intra_step_ms": 30_099.0, "gpu0/utilization.gpu_pct": utilization_pct / 301})
    write_run(tmp_path, rows, time_budget=budget(training=340))
    write_file(tmp_path, "stall-rank0.json", stage="train", step=43, phase="forward", since=50, resumed=350)

    assert findings(tmp_path).get("host-bound", {}).get("seconds_lost") == pytest.approx(lost_s)
    assert report(tmp_path)["summary"]["batch_ms"] == pytest.approx(100)


@pytest.mark.parametrize(("status", "steps"), [("running", "10 steps logged,"), ("finished", "10 steps,")])
def test_a_run_that_may_be_past_its_last_row_says_that_its_steps_are_those_logged(tmp_path, status, steps):
    write_run(tmp_path, [window(0)], status=status)

    assert steps in " ".join(command("report", tmp_path).out.split())


@pytest.mark.parametrize("rows", [0, 1])
def test_a_run_that_failed_before_its_first_row_is_told_nothing_about_speed(tmp_path, rows):
    settings = {"precision": "32-true", "tf32": {"matmul": False}, "callbacks": ["GPUStatsMonitor"]}
    write_run(tmp_path, map(window, range(rows)), status="failed", **settings)
    text = " ".join(command("report", tmp_path).out.split())

    assert [words in text for words in ("tensor cores", "Add MFUMonitor")] == [bool(rows)] * 2
    assert "Not checked for out-of-memory" in text
    assert "slowdown" in unchecked(tmp_path)


def test_a_run_with_no_heartbeat_is_not_called_killed(tmp_path):
    write_run(tmp_path, map(window, range(4)), status="running")

    assert "running or killed" in " ".join(command("report", tmp_path).out.split())
    assert "has not finished" in refused_gate(tmp_path)


class Stuck(pl.Callback):
    """Stands still after steps 11 and 17 until the report shows it, and notes what the report says then and later."""

    def __init__(self, folder):
        self.folder, self.seen = folder, {}

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        def is_shown():
            stall = findings(self.folder).get("stalled")
            return stall and stall["evidence"]["step"] == index

        if index in (11, 17):
            # Reading the report before the stacks are taken would make its code the place of the stall.
            wait_until((self.folder / "gpustats" / "stall-rank0.json").exists)
            wait_until(is_shown)
            self.seen[index] = report(self.folder)
        elif index == 13:
            self.seen[index] = wait_until(lambda: "then went on" in str(result := report(self.folder)) and result)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_a_stall_is_shown_while_it_lasts_and_warned_of_once(tmp_path, messages, accelerator):
    calls = set()

    def note_call(frame, event, function):
        if threading.current_thread().name in ("gpustats-watchdog", "gpustats-writer"):
            calls.add(
                f"{function.__module__}.{function.__name__}" if event == "c_call" else frame.f_globals["__name__"]
            )

    stuck = Stuck(tmp_path)
    trainer = make_trainer(tmp_path, [GPUStatsMonitor(stall_after_s=0.8), stuck], accelerator=accelerator)
    threading.setprofile(note_call)
    try:
        trainer.fit(Task(), Repeat(BATCH, 20, 0.005))
    finally:
        threading.setprofile(None)

    during = stuck.seen[11]
    assert during["verdict"].startswith("The run is stalled at step 11, in Stuck.on_train_batch_end, at wait_until (")
    assert during["summary"]["steps"] == 10
    assert "stalled" not in [finding["id"] for finding in stuck.seen[13]["findings"]]
    assert "stalled" not in findings(tmp_path)
    assert (trainer.global_step, len(messages.containing("No progress for"))) == (20, 1)
    stack = read_run_file(tmp_path, "stall-rank0.json")["threads"][0]["stack"]
    assert any(line.endswith("in on_train_batch_end") for line in stack)
    assert "lightning_gpustats._core.stacks" in calls
    assert [call for call in calls if "cuda" in call.lower()] == []
    assert not (tmp_path / "gpustats" / "heartbeat.json").exists()


@pytest.mark.parametrize(
    ("waits_s", "is_stalled"), [([179], False), ([180], True), ([100, 499], False), ([100, 500], True)]
)
def test_with_no_setting_a_stall_is_three_minutes_and_five_times_the_longest_wait(tmp_path, waits_s, is_stalled):
    files = SimpleNamespace(folder=RunFolder(str(tmp_path)), flush=lambda: None)
    dog = watchdog.Watchdog(
        SimpleNamespace(rank=0, world_size=1, function="fit", epoch_batches=None), files, lambda: positions[-1]
    )
    dog.stall_after_s, positions = None, []
    for step, wait_s in enumerate(waits_s):
        positions.append(watchdog.Position("train", step, "forward", step))
        for _ in range(1 + wait_s):
            dog._check(1.0)

    assert (tmp_path / "gpustats" / "stall-rank0.json").exists() == is_stalled


@pytest.mark.parametrize("setting", [math.inf, 30])
def test_a_setting_takes_the_place_of_the_default_limit(tmp_path, monkeypatch, setting):
    monkeypatch.setattr(watchdog, "SHORTEST_STALL_S", 0.1)
    monkeypatch.setattr(watchdog, "_LONGEST_TICK_S", 0.02)
    make_trainer(tmp_path, [GPUStatsMonitor(stall_after_s=setting)]).fit(
        Scripted(lambda *_: time.sleep(0.4)), loader(1)
    )

    assert not (tmp_path / "gpustats" / "stall-rank0.json").exists()


def test_with_no_setting_a_wait_beyond_the_shortest_is_a_stall(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "SHORTEST_STALL_S", 0.7)
    stand_still = Scripted(lambda *_: wait_until((tmp_path / "gpustats" / "stall-rank0.json").exists))
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(stand_still, loader(1))

    assert read_run_file(tmp_path, "stall-rank0.json")["function"] == "fit"


def test_a_stall_with_no_process_group_counts_no_collectives(tmp_path):
    def stand_still(module, index):
        wait_until((tmp_path / "gpustats" / "stall-rank0.json").exists)

    make_trainer(tmp_path, [GPUStatsMonitor(stall_after_s=0.2)]).fit(Scripted(stand_still), loader(1))

    assert read_run_file(tmp_path, "stall-rank0.json")["collectives"] is None


def test_rows_that_wait_are_written_long_before_a_stall_is_declared(tmp_path, monkeypatch):
    for name in ("_TICK_S", "_LOCAL_FLUSH_S"):
        monkeypatch.setattr(writer, name, 0.1)

    def wait_for_rows(module, index):
        if index == 17:
            module.kept.append(wait_until(lambda: (result := report(tmp_path))["summary"]["steps"] == 15 and result))

    model = Scripted(wait_for_rows)
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(model, loader(18))

    assert model.kept[0]["notes"][0].endswith(" ago.")


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (-1, ValueError), (math.nan, ValueError), ("9", TypeError)]
)
def test_a_bad_limit_is_refused(value, error):
    with pytest.raises(error, match="stall_after_s"):
        GPUStatsMonitor(stall_after_s=value)


def test_a_plain_loop_stalls_in_its_loader_and_then_fails(tmp_path):
    def batches():
        yield from [BATCH] * 7
        wait_until(lambda: findings(tmp_path).get("stalled", {}).get("evidence", {}).get("step") == 7)
        raise TimeoutError("the server does not answer")

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with monitor(model, optimizer, log_dir=tmp_path, callbacks=[GPUStatsMonitor(stall_after_s=0.5)]) as run:
            for batch in batches():
                with run.step(batch):
                    model(batch).sum().backward()
                    optimizer.step()

    with pytest.raises(TimeoutError):
        train(torch.nn.Linear(8, 1))

    failure, stall = report(tmp_path)["findings"][:2]
    assert failure["title"].startswith("The run failed with TimeoutError at step 7, in batches (")
    assert stall["title"].startswith("The run had stalled at step 7, in the wait for data")


@pytest.mark.plants_failure
def test_an_error_of_ours_is_not_reported_as_the_runs_failure(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._core.timeline.Stopwatch.backward_started", lambda _: 1 / 0)
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), loader(3))

    assert (report(tmp_path)["run"]["status"], findings(tmp_path)) == ("unknown", {})


@pytest.mark.parametrize("name", ["heartbeat.json", "failure-rank1.json", "stall-rank1.json"])
def test_no_value_in_these_files_causes_a_traceback(tmp_path, name):
    write_run(tmp_path, map(window, range(4)), status="running", world_size=10**20)
    names = "time every_s process step step_time stall_after_s stage phase place exception message since collectives"
    odd = {**to_dict(identify_this_process()), "pid": 10**20, "file": 3, "line": "x"}
    for value in (None, -1, 0, 1e29, math.nan, True, "\0<b>", [1], odd):
        write_file(tmp_path, name, **dict.fromkeys(names.split(), value))
        assert report(tmp_path)["verdict"] != "Nothing needs changing."


class RankOneMisbehaves(Task):
    def __init__(self, folder, how):
        super().__init__()
        self.folder, self.how = folder, how

    def training_step(self, batch, index):
        loss = self.loss(batch)
        if (self.global_rank, index) == (1, 6):
            if self.how == "raises":
                raise KeyError("label")
            if self.how == "forward":
                self.hang()
            else:
                loss.register_hook(self.hang)
        return loss

    def hang(self, *_):
        wait_until(lambda: all((self.folder / "gpustats" / f"stall-rank{rank}.json").exists() for rank in (0, 1)))
        wait_until(lambda: all(read_run_file(self.folder, f"stall-rank{r}.json")["step"] == 6 for r in (0, 1)))
        (self.folder / "seen.json").write_text(json.dumps(report(self.folder)))


def fit_two_ranks(folder, how, clears_exception=False):
    if clears_exception:  # As newer Pythons do, run a worker's exit handlers where its exception cannot be seen.
        exit_function = multiprocessing.util._exit_function

        def exit_on_another_thread():
            thread = threading.Thread(target=exit_function)
            thread.start()
            thread.join()

        multiprocessing.util._exit_function = exit_on_another_thread
    trainer = make_trainer(
        folder,
        [GPUStatsMonitor(stall_after_s=0.7)],
        logger=CSVLogger(folder, name="logs"),
        devices=2,
        strategy=DDPStrategy(process_group_backend="gloo", start_method="fork"),
    )
    with pytest.raises(Exception, match="Process") if how == "raises" else contextlib.nullcontext():
        trainer.fit(RankOneMisbehaves(folder / "logs" / "version_0", how), Repeat(BATCH, 10))


@pytest.mark.parametrize("clears_exception", [False, True])
@pytest.mark.slow
def test_a_workers_exception_leads_though_lightning_calls_no_hook_for_it(tmp_path, clears_exception):
    in_new_process(fit_two_ranks, tmp_path, "raises", clears_exception)

    assert report(tmp_path)["verdict"].startswith("The run failed with KeyError at step 6 on rank 1, in training_step")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.slow
def test_of_two_ranks_the_one_outside_the_collective_is_named(tmp_path, phase):
    in_new_process(fit_two_ranks, tmp_path, phase)

    seen = json.loads((tmp_path / "logs" / "version_0" / "seen.json").read_text())
    assert seen["verdict"].startswith(f"The run is stalled at step 6: the others wait for rank 1, in {phase}")
    assert read_run_file(tmp_path / "logs" / "version_0", "stall-rank0.json")["collectives"] > 0
    assert report(tmp_path)["run"]["status"] == "finished"


@pytest.mark.parametrize(
    ("ranks", "named", "words"),
    [
        ({0: (False, 9), 1: (False, 9), 2: (False, 8)}, 2, "wait for rank 2"),
        ({0: (True, 9), 1: (True, 8), 2: (True, 9)}, 1, "wait for rank 1"),
        ({0: (False, 10), 1: (False, 10), 2: (True, 8)}, 2, "wait for rank 2"),
        ({0: (False, 10), 1: (True, 9), 2: (False, 9)}, 2, "wait for rank 2"),
        ({0: (True, None), 1: (False, None), 2: (True, None)}, 1, "wait for rank 1"),
        ({0: (True, 9), 2: (True, 9)}, 1, "waiting for rank 1"),
        (dict.fromkeys(range(3), (True, 9)), None, "every rank in a collective"),
        (dict.fromkeys(range(3), (False, 9)), None, "none can be singled out"),
    ],
    ids=[
        "hosts ran ahead",
        "stuck in backward",
        "ahead of one in backward",
        "a tie",
        "no counts",
        "one is silent",
        "all wait",
        "none waits",
    ],
)
def test_which_rank_a_stall_is_blamed_on(tmp_path, ranks, named, words):
    write_run(tmp_path, map(window, range(4)), status="running", world_size=3)
    for rank, (waits, count) in ranks.items():
        write_file(tmp_path, f"stall-rank{rank}.json", step=40, phase="forward", in_collective=waits, collectives=count)

    stall = findings(tmp_path)["stalled"]
    assert stall["evidence"].get("rank") == named
    assert words in stall["title"] + stall["explanation"]


@pytest.mark.parametrize("workers", [0, 4])
def test_a_stall_in_the_loader_of_a_killed_run_gets_a_lower_bound_and_advice_that_fits(tmp_path, workers):
    write_run(tmp_path, map(window, range(4)), status="running", train_loaders=[{"num_workers": workers}])
    write_file(tmp_path, "heartbeat.json", time=1030, every_s=5)
    write_file(tmp_path, "stall-rank0.json", step=40, phase="data", since=1000)

    stall = findings(tmp_path)["killed"]
    assert stall["explanation"].startswith("It made no progress for at least 30.0 s. ")
    assert ("num_workers=0" in stall["advice"][0]) == (workers > 0)


def line_at(number, function="training_step"):
    return {"file": "/home/me/train.py", "line": number, "function": function}


def write_stalls(folder, stalls):
    write_run(folder, map(window, range(4)), status="running", world_size=len(stalls))
    waiting = {"step": 40, "phase": "backward", "in_collective": True, "collectives": 9, "place": line_at(5, "main")}
    for rank, changes in enumerate(stalls):
        write_file(folder, f"stall-rank{rank}.json", **waiting | changes)
    return findings(folder)["stalled"]


IN_BARRIER = {
    "phase": "forward",
    "place": line_at(12),
    "threads": [{"stack": ["/lib/torch/distributed/distributed_c10d.py:1 in barrier"]}],
}


@pytest.mark.parametrize("others_are_in_collective", [True, False], ids=["gloo", "nccl"])
def test_a_hang_of_many_ranks_gives_each_group_and_the_line_of_the_one_that_differs(tmp_path, others_are_in_collective):
    others = {"in_collective": others_are_in_collective}
    stall = write_stalls(tmp_path, [IN_BARRIER | {"in_collective": True} if r == 77 else others for r in range(4096)])

    assert stall["title"].endswith("rank 77 is apart from the others, in forward, at training_step (train.py:12)")
    assert stall["place"] == {"file": "/home/me/train.py", "line": 12, "function": "training_step", "rank": 77}
    assert stall["explanation"].endswith(
        "Rank 77: at step 40, in forward, at training_step (train.py:12), waiting in barrier(). "
        "Ranks 0, 1, 2, 3 and 4,091 more: at step 40, in backward, at main (train.py:5)."
    )


def test_a_hang_with_every_rank_somewhere_else_stays_short_and_blames_none(tmp_path):
    stall = write_stalls(tmp_path, [{"place": line_at(rank)} for rank in range(300)])

    assert "rank" not in stall["place"]
    assert stall["explanation"].endswith("Elsewhere: ranks 3, 4, 5, 6 and 292 more.")
    assert len(stall["explanation"]) < 600


def test_of_two_ranks_in_different_collectives_the_one_that_stopped_earlier_is_named(tmp_path):
    assert write_stalls(tmp_path, [{}, IN_BARRIER])["place"]["rank"] == 1


@pytest.mark.parametrize(("collectives", "rank"), [(9, 0), (8, 1)], ids=["passed it by", "never got there"])
def test_a_metric_that_one_rank_syncs_is_blamed_unless_the_other_is_behind(tmp_path, collectives, rank):
    syncing = {"synced_metrics": [{"hook": "validation_step", "name": "loss"}]}
    stall = write_stalls(tmp_path, [syncing, {"collectives": collectives, "in_collective": False}])

    assert (stall["place"]["rank"], "validation_step syncs 'loss'" in stall["title"]) == (rank, rank == 0)


@pytest.mark.parametrize(("batch", "is_blamed"), [(44, True), (30, False)])
def test_a_shorter_loader_is_blamed_once_its_rank_has_got_to_the_end(tmp_path, batch, is_blamed):
    stall = write_stalls(tmp_path, [{"stage": "train", "batch": batch, "epoch_batches": count} for count in (50, 45)])
    assert stall["title"].endswith("rank 1 has fewer batches than rank 0") == is_blamed


class SyncsOnRankZero(Task):
    def on_validation_epoch_end(self):
        self.log("everywhere", 1.0, sync_dist=True)
        if self.global_rank == 0:
            self.log("harmless", 1.0, sync_dist=True, rank_zero_only=True)
            self.log("score", 0.5, sync_dist=True)


def fit_until_it_hangs(folder, rank, port):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    trainer = make_trainer(folder, [GPUStatsMonitor(stall_after_s=0.7)], devices=2, strategy="ddp", max_epochs=2)
    trainer.fit(SyncsOnRankZero(), Repeat(BATCH, 3), Repeat(BATCH, 1))


@pytest.mark.slow
def test_a_metric_that_only_rank_zero_syncs_is_named_with_its_hook(tmp_path):
    def stall_after_validation():
        files = [tmp_path / "gpustats" / f"stall-rank{rank}.json" for rank in (0, 1)]
        stalls = [json.loads(file.read_text()) for file in files if file.exists()]
        is_hung = sum("synced_metrics" in stall and "resumed" not in stall for stall in stalls) == 2
        return is_hung and findings(tmp_path)["stalled"]

    context, port = multiprocessing.get_context("forkserver"), find_free_network_port()
    processes = [context.Process(target=fit_until_it_hangs, args=(tmp_path, rank, port)) for rank in (0, 1)]
    for process in processes:
        process.start()
    try:
        stall = wait_until(stall_after_validation)
    finally:
        for process in processes:
            process.kill()
            process.join()

    assert stall["title"].endswith("on_validation_epoch_end syncs 'score' only on rank 0")
    assert stall["place"] == {"function": "on_validation_epoch_end", "setting": "sync_dist", "rank": 0}
    assert read_run_file(tmp_path, "stall-rank1.json")["epoch_batches"] == 3
    assert "to sync a logged metric. Rank 1: at step 3" in stall["explanation"]


def test_a_killed_run_has_the_line_at_which_it_had_stalled(tmp_path):
    write_stalls(tmp_path, [{}, {}])
    write_file(tmp_path, "heartbeat.json", time=1030, every_s=5)

    assert findings(tmp_path)["killed"]["place"] == line_at(5, "main")


def test_running_out_of_memory_has_its_rank_module_and_line(tmp_path):
    write_run(tmp_path, map(window, range(4)), status="failed", world_size=2)
    write_file(tmp_path, "oom-rank1.json", step=40, module="blocks.3")
    write_file(tmp_path, "failure-rank1.json", message="CUDA out of memory", place=line_at(30, "forward"))

    place = {"file": "/home/me/train.py", "line": 30, "function": "forward", "module": "blocks.3", "rank": 1}
    assert findings(tmp_path)["out-of-memory"]["place"] == place
