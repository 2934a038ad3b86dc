"""Seconds planted in each bucket come back, and the buckets add up to the clock."""

import copy
import random
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.profilers import SimpleProfiler

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback
from tests.budget.planted import BATCHES, CALLS, THREE, Plan, PlantedLoader, PlantedTask, Slow, fit_planted
from tests.every_callback.kit import monitors
from tests.gpu_stats.workloads import last, square_batches, square_task, tflops_for
from tests.report.support import findings, report
from tests.support import Repeat, Task, make_trainer, read_csv, read_run_file

pytestmark = pytest.mark.filterwarnings("ignore:(Experiment logs directory|Checkpoint directory|You're resuming)")

EVERYWHERE = dict(zip(CALLS, (3, 40, 5, 7, 11, 13, 17, 19), strict=True))
#: The speed of the simulator's link to the card, and enough copies of a batch to keep it busy.
LINK_BYTES_A_SECOND, COPIES = 25e9, 20


def seconds_of(folder):
    return {bucket: value for bucket, value in report(folder)["time_budget"]["seconds"].items() if value > 1e-4}


def about(seconds):
    return pytest.approx(seconds, rel=0.05, abs=0.1)


@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end"]
)
def test_each_bucket_gets_its_seconds_wherever_the_slow_callback_stands(tmp_path, clock, hook, position):
    plan = Plan(**EVERYWHERE)
    fit_planted(tmp_path, plan, hook=hook, position=position)

    result = report(tmp_path)
    assert seconds_of(tmp_path) == pytest.approx(plan.spent)
    assert result["time_budget"]["hooks"][0] == {"name": f"Slow.{hook}", "seconds": pytest.approx(11)}
    summary = result["summary"]
    assert result["time_budget"]["total_s"] == summary["duration_s"] == pytest.approx(clock.now)
    assert summary["goodput"] == pytest.approx(40 / clock.now)
    assert summary["wall_clock_batches_per_s"] == pytest.approx(BATCHES / clock.now)
    assert (summary["step_ms"], summary["forward_ms"], summary["optimizer_ms"]) == pytest.approx((1000, 1000, 0))


def test_the_logged_totals_grow_and_a_bare_csv_file_has_a_budget(tmp_path, clock):
    fit_planted(tmp_path, Plan(training=40, data=10))

    curves = read_csv(tmp_path)
    assert curves["time/training_s"] == pytest.approx({step: step + 1 for step in range(4, BATCHES, 5)})
    assert list(curves["time/goodput"].values()) == pytest.approx([0.8] * 8)
    assert seconds_of(tmp_path / "metrics.csv") == pytest.approx({"training": 40, "data": 10})


class Stamps(pl.Callback):
    def setup(self, *_, **__):
        self.started = time.perf_counter()

    def teardown(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.simulator)])
def test_on_the_real_clock_with_the_users_profiler(tmp_path, accelerator):
    fit_planted(tmp_path / "warm", Plan(), accelerator=accelerator, max_epochs=1)
    plan, profiler = Plan(**dict.fromkeys(CALLS, 0.4)), SimpleProfiler()
    trainer = fit_planted(tmp_path, plan, accelerator=accelerator, profiler=profiler)

    # Lightning's own work comes on top of what was planted, so the user's profiler gives the upper bounds.
    def profiled(*parts):
        return sum(sum(times) for name, times in profiler.recorded_durations.items() if name.endswith(parts))

    most = {
        "training": profiled("run_training_batch"),
        "data": profiled("train_dataloader_next"),
        "transfer": profiled(".batch_to_device"),
        "hooks": profiled("Slow.on_train_batch_end"),
        "checkpoints": profiled("}.on_validation_end", "}.on_train_epoch_end", "}.on_train_batch_end"),
    }
    seconds = seconds_of(tmp_path)
    assert {bucket for bucket in CALLS if seconds[bucket] < plan.spent[bucket] - 0.1} == set()
    assert {bucket for bucket in most if seconds[bucket] > 1.05 * most[bucket] + 0.1} == set()
    assert len(profiler.recorded_durations["run_training_batch"]) == BATCHES
    assert trainer.profiler is profiler


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.simulator)])
def test_the_buckets_add_up_to_the_clock(tmp_path, accelerator):
    stamps = Stamps()
    trainer = make_trainer(tmp_path, [stamps, *monitors(THREE)], accelerator=accelerator)
    trainer.fit(Task(), Repeat(torch.ones(4, 8), 20, 0.1), Repeat(torch.ones(4, 8), 2))

    budget = report(tmp_path)["time_budget"]
    assert sum(budget["seconds"].values()) == pytest.approx(budget["total_s"])
    assert budget["total_s"] == pytest.approx(stamps.seconds, rel=0.01)
    assert budget["seconds"]["other"] < 0.05 * budget["total_s"]


def test_during_a_run_the_profiler_still_behaves_as_the_users(tmp_path):
    profiler, seen = SimpleProfiler(), []

    class Uses(Task):
        def training_step(self, batch, batch_idx):
            ours = self.trainer.profiler
            with ours.profile(f"mine {batch_idx}") as name:
                copies = type(copy.copy(ours))
                seen.append((name, isinstance(ours, SimpleProfiler), ours.recorded_durations, copies))
            return self.loss(batch)

    make_trainer(tmp_path, [GPUStatsMonitor()], profiler=profiler).fit(Uses(), Repeat(torch.ones(4, 8), 1))
    assert seen == [("mine 0", True, profiler.recorded_durations, SimpleProfiler)]
    assert len(profiler.recorded_durations["mine 0"]) == 1


def test_what_a_hook_sets_on_the_profiler_is_set_on_the_users(tmp_path):
    profiler, described = SimpleProfiler(), []
    profiler.unwanted = True

    class Sets(Task):
        def on_fit_start(self):
            ours, describe = self.trainer.profiler, self.trainer.profiler.describe
            ours.dirpath, ours.filename, ours._session = tmp_path / "profiles", "mine", "the user's"
            ours.describe = lambda: described.append(describe())
            del ours.unwanted

    make_trainer(tmp_path, [GPUStatsMonitor()], profiler=profiler).fit(Sets(), Repeat(torch.ones(4, 8), 1))
    assert [path.name for path in (tmp_path / "profiles").iterdir()] == ["fit-mine.txt"]
    assert (profiler._session, hasattr(profiler, "unwanted"), len(described)) == ("the user's", False, 1)
    assert read_run_file(tmp_path)["status"] == "finished"


@pytest.mark.slow
def test_a_compiled_step_that_uses_the_profiler_compiles_as_without_us(tmp_path):
    class Uses(Task):
        def training_step(self, batch, batch_idx):
            doubled = 2 * batch
            with self.trainer.profiler.profile("mine"):
                return self.loss(doubled)

    def graphs(folder, callbacks):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        make_trainer(folder, callbacks).fit(torch.compile(Uses(), backend="eager"), Repeat(torch.ones(4, 8), 4))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert graphs(tmp_path / "with", [GPUStatsMonitor()]) == graphs(tmp_path / "without", []) > 0
    torch.compiler.reset()


@pytest.mark.parametrize("folder_of_resume", ["", "version_1"], ids=["the same folder", "a new folder"])
def test_the_time_between_attempts_and_steps_done_twice_are_restarts(tmp_path, clock, folder_of_resume):
    steps = iter(range(1, 100))

    def fail_after_thirty_steps():
        if next(steps) > 30:
            raise KeyError

    with pytest.raises(KeyError):
        fit_planted(tmp_path, Plan(training=40), others=[Slow(fail_after_thirty_steps, "on_train_batch_start")])
    time.sleep(100)
    checkpoint = tmp_path / "checkpoints" / "epoch=0.ckpt"
    fit_planted(tmp_path / folder_of_resume, Plan(training=40, startup=3), ckpt_path=checkpoint)

    result = report(tmp_path / folder_of_resume)
    assert seconds_of(tmp_path / folder_of_resume) == pytest.approx({"training": 40, "restarts": 110, "startup": 3})
    assert result["summary"]["wall_clock_batches_per_s"] == pytest.approx(BATCHES / 153)


def test_a_later_test_leaves_the_budget_of_fit_and_a_new_fit_starts_its_own(tmp_path, clock):
    plan = Plan(training=40)
    trainer = fit_planted(tmp_path, plan)
    time.sleep(100)
    trainer.test(PlantedTask(plan), PlantedLoader(Plan(data=40)))
    assert seconds_of(tmp_path) == pytest.approx({"training": 40})
    fit_planted(tmp_path, Plan(training=8))
    assert seconds_of(tmp_path) == pytest.approx({"training": 8})


def test_the_budget_is_on_disk_while_the_run_goes_on(tmp_path, clock):
    stored = []
    look = Slow(lambda: stored.append(read_run_file(tmp_path)), "on_train_epoch_end")
    fit_planted(tmp_path, Plan(training=40), others=[look])
    assert stored[0]["status"] == "running"
    assert stored[0]["time_budget"]["seconds"]["training"] >= 5


def test_a_slow_first_step_is_startup_and_a_traced_one_is_monitoring(tmp_path, clock):
    class Uneven(Task):
        def training_step(self, batch, batch_idx):
            time.sleep({0: 8, 2: 4}.get(batch_idx, 1))  # The third batch is traced.
            return self.loss(batch)

    make_trainer(tmp_path, monitors(THREE)).fit(Uneven(), Repeat(torch.ones(4, 8), 10))
    assert seconds_of(tmp_path) == pytest.approx({"training": 10, "startup": 7, "monitoring": 3})


@pytest.mark.parametrize("warmup", [0, 4], ids=["the first step is traced", "a later step is traced"])
def test_under_accumulation_the_optimizers_own_time_is_not_monitoring(tmp_path, clock, warmup):
    class Slowly(torch.optim.SGD):
        def step(self, closure):
            loss = super().step(closure)
            time.sleep(next(seconds, 5))
            return loss

    task, seconds = Task(), iter([5 if warmup else 25])
    task.configure_optimizers = lambda: Slowly(task.parameters(), 0.1)
    trainer = make_trainer(tmp_path, [MemoryTracerCallback(warmup=warmup)], accumulate_grad_batches=4)
    trainer.fit(task, Repeat(torch.ones(4, 8), 24))
    assert seconds_of(tmp_path) == pytest.approx({"training": 30} if warmup else {"training": 30, "startup": 20})


@pytest.mark.slow
def test_the_batch_after_a_compilation_is_not_monitoring_although_it_is_traced(tmp_path, clock):
    class Compiles(Task):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                torch.compile(lambda x: 2 * x, backend="eager")(batch)
            time.sleep(4 if batch_idx == 2 else 1)  # As if it recorded CUDA graphs.
            return self.loss(batch)

    make_trainer(tmp_path, [MemoryTracerCallback()]).fit(Compiles(), Repeat(torch.ones(4, 8), 10))
    torch.compiler.reset()
    assert seconds_of(tmp_path) == pytest.approx({"training": 10, "compilation": 3})


def test_starting_a_loader_is_charged_to_the_stage_that_it_serves(tmp_path, clock):
    class SlowToStart(Repeat):
        def __iter__(self):
            time.sleep(5)
            return super().__iter__()

    batch = torch.ones(4, 8)
    began = []  # Lightning starts the first epoch's loader before training, and how often depends on its version.
    callbacks = [GPUStatsMonitor(), Slow(lambda: began.append(clock.now), "on_train_start")]
    make_trainer(tmp_path, callbacks, max_epochs=3).fit(Task(), SlowToStart(batch, 5), SlowToStart(batch, 1))
    assert seconds_of(tmp_path) == pytest.approx({"startup": began[0], "data": 10, "evaluation": 15})
    assert read_csv(tmp_path)["batch_time/inter_step_ms"][14] == pytest.approx(5000 / 5)


@pytest.mark.parametrize("seed", range(3))
def test_with_uneven_steps_the_phases_add_up_to_the_step(tmp_path, clock, seed):
    chance, forwards = random.Random(seed), []

    class Uneven(Task):
        def training_step(self, batch, batch_idx):
            forwards.append(60 if chance.random() < 0.15 else 4)
            time.sleep(forwards[-1] / 1e3)
            loss = self.loss(batch)
            loss.register_hook(lambda _: time.sleep(0.002))
            return loss

    make_trainer(tmp_path, [GPUStatsMonitor()], log_every_n_steps=25).fit(Uneven(), Repeat(torch.ones(4, 8), 100))

    curves, summary = read_csv(tmp_path), report(tmp_path)["summary"]
    for step in (49, 74, 99):
        forward_ms = sum(forwards[step - 24 : step + 1]) / 25
        logged = [curves[f"batch_time/{name}_ms"][step] for name in ("forward", "backward", "intra_step")]
        assert logged == pytest.approx([forward_ms, 2, forward_ms + 2], rel=1e-3)
    assert summary["forward_ms"] + summary["backward_ms"] + summary["optimizer_ms"] == pytest.approx(summary["step_ms"])


def fit_on_the_card(folder, monkeypatch, callbacks, loader=None, task=None):
    """Twenty steps, each with 100 ms of matmuls."""
    make_trainer(folder / "warm", [], accelerator="cuda").fit(Task(), Repeat(torch.ones(4, 8), 2))
    monkeypatch.setenv("SIMGPU_TFLOPS", tflops_for(50))
    make_trainer(folder, callbacks, accelerator="cuda").fit(task or square_task(), loader or square_batches(20))
    return report(folder)["time_budget"]["seconds"]


@pytest.mark.simulator
def test_host_work_behind_queued_kernels_costs_nothing(tmp_path, monkeypatch):
    import simgpu

    syncs = []
    note = {hook: lambda *_: syncs.append(simgpu.counter("sync")) for hook in ("on_train_start", "on_train_epoch_end")}
    callbacks = [Slow(lambda: time.sleep(0.02)), GPUStatsMonitor(), pl.callbacks.LambdaCallback(**note)]
    seconds = fit_on_the_card(tmp_path, monkeypatch, callbacks, square_batches(20, loading_s=0.02))
    assert (seconds["training"], seconds["hooks"], seconds["data"]) == about((2, 0, 0))
    assert syncs[0] == syncs[1]


@pytest.mark.simulator
@pytest.mark.parametrize("hook", ["on_after_backward", "on_train_batch_end"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_hook_that_waits_for_the_device_is_charged_only_for_what_it_does_afterwards(
    tmp_path, monkeypatch, hook, is_first
):
    plan = Plan(hooks=1.2)
    slow = Slow(lambda: (torch.cuda.synchronize(), plan.spend("hooks")), hook)
    seconds = fit_on_the_card(tmp_path, monkeypatch, [slow, GPUStatsMonitor()][:: 1 if is_first else -1])
    assert seconds["hooks"] == about(plan.spent["hooks"])
    assert seconds["training"] >= 1.9


@pytest.mark.simulator
def test_kernels_that_a_hook_queues_are_its_own(tmp_path, monkeypatch):
    square = next(iter(square_batches(1)))
    seconds = fit_on_the_card(tmp_path, monkeypatch, [GPUStatsMonitor(), Slow(lambda: square @ square)])
    assert (seconds["training"], seconds["hooks"]) == about((2, 1))
    assert last(read_csv(tmp_path)["batch_time/intra_step_ms"]) == pytest.approx(100, rel=0.05)


@pytest.mark.simulator
def test_a_copy_that_the_host_never_waits_for_is_told_from_loading(tmp_path, monkeypatch):
    class Copies(Task):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            for _ in range(COPIES):
                on_card = batch.to(device, non_blocking=True)
            return on_card[:32].view(4, 8)

    batch = torch.empty(2**24, pin_memory=True)
    seconds = fit_on_the_card(tmp_path, monkeypatch, [GPUStatsMonitor()], Repeat(batch, 20), Copies())
    assert (seconds["transfer"], seconds["data"]) == about((20 * COPIES * batch.nbytes / LINK_BYTES_A_SECOND, 0))
    finding = findings(tmp_path)["input-bound"]
    assert "copied" in finding["title"]
    assert not [advice for advice in finding["advice"] if "num_workers" in advice]
