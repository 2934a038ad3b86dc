"""Every way of running a Trainer in one process."""

import copy
import itertools
import pickle
import sys

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import lightning_gpustats
from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from tests.every_callback.kit import (
    BATCH_SIZE,
    EVERY_NAME,
    SIGNS,
    Model,
    alone_and_together,
    assert_logged,
    assert_nothing_attached,
    assert_same_weights,
    data,
    monitors,
    network,
    tokens,
)
from tests.support import is_observing, make_trainer, read_csv, read_run_file

STEP_TIME = SIGNS["GPUStatsMonitor"]


class OtherModel(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, batch_idx):
        return self.network(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


both_import_paths = pytest.mark.parametrize(("package", "model"), [(pl, Model), (pytorch_lightning, OtherModel)])


def fit(folder, names, model=None, loaders=None, extra=(), **options):
    model = model or Model()
    trainer = make_trainer(folder, [*monitors(names, keys="all"), *extra], **options)
    trainer.fit(model, *(loaders or [data()]))
    assert_nothing_attached(model)
    curves = read_csv(folder)
    assert_logged(curves, names)
    return curves


@both_import_paths
@pytest.mark.parametrize("name", EVERY_NAME)
def test_a_callback_without_a_list_under_both_import_paths(tmp_path, package, model, name):
    logger = package.loggers.CSVLogger(tmp_path, name="", version="")
    make_trainer(tmp_path, monitors([name])[0], package.Trainer, logger=logger).fit(model(), data())
    assert_logged(read_csv(tmp_path), [name])


@pytest.mark.slow
@both_import_paths
def test_lightning_cli_from_yaml(tmp_path, monkeypatch, package, model):
    cli = pytest.importorskip(f"{package.__name__}.cli")
    (tmp_path / "config.yaml").write_text(f"""
trainer:
  accelerator: cpu
  max_epochs: 1
  log_every_n_steps: 5
  enable_progress_bar: false
  logger:
    class_path: {package.__name__}.loggers.CSVLogger
    init_args: {{save_dir: "{tmp_path}", name: run, version: one}}
  callbacks:
    - class_path: lightning_gpustats.GPUStatsMonitor
      init_args: {{host: false, sample_interval_s: 0.2}}
    - class_path: lightning_gpustats.MFUMonitor
      init_args: {{peak_tflops: 2, causal_attention: half, keys: all}}
    - class_path: lightning_gpustats.MemoryTracerCallback
      init_args: {{warmup: 1}}
    - class_path: lightning_gpustats.EmbeddingStatsMonitor
""")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    command = cli.LightningCLI(model, args=["--config", str(tmp_path / "config.yaml")], run=False)
    command.trainer.fit(command.model, data())
    curves = read_csv(tmp_path / "run" / "one")
    assert_logged(curves)
    assert "host/cpu_pct" not in curves
    assert curves["flops/peak_tflops"][9] == 2


@pytest.mark.slow
def test_order_makes_no_difference(tmp_path):
    outcomes = []
    for number, names in enumerate(itertools.permutations(EVERY_NAME)):
        curves = fit(tmp_path / str(number), names, loaders=[data(5)])
        outcomes.append(({key: list(curve) for key, curve in curves.items()}, curves["memory/peak_mib"]))
    assert all(outcome == outcomes[0] for outcome in outcomes)


@pytest.mark.slow
@alone_and_together
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_made_before_during_and_after_a_run_work(tmp_path, names, duplicate):
    originals = monitors(names)
    copies = [duplicate(originals)]

    class Copies(pl.Callback):
        def on_before_backward(self, trainer, pl_module, loss):
            copies[1:] = [duplicate(originals)]
            duplicate(pl_module.network)

    make_trainer(tmp_path / "original", [*originals, Copies()]).fit(Model(), data(3))
    for number, callbacks in enumerate([*copies, duplicate(originals), originals]):
        make_trainer(tmp_path / str(number), callbacks).fit(Model(), data())
        assert_logged(read_csv(tmp_path / str(number)), names)


PUBLIC_CLASSES = [name for name in lightning_gpustats.__all__ if isinstance(getattr(lightning_gpustats, name), type)]


@pytest.mark.parametrize("name", PUBLIC_CLASSES)
def test_each_public_class_pickles_under_its_public_name(name):
    """A pickle that named a private module would stop loading as soon as that module moved."""
    cls = getattr(lightning_gpustats, name)
    content = pickle.dumps(cls(), protocol=2)
    assert f"clightning_gpustats\n{name}\n".encode() in content
    assert type(pickle.loads(content)) is cls


@alone_and_together
def test_fit_twice_then_test(tmp_path, names):
    model, trainer = Model(), make_trainer(tmp_path, monitors(names))
    trainer.fit(model, data())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data())
    trainer.test(model, data(3))
    curves = read_csv(tmp_path)  # A prediction's rate of batches stands at the same step as the test's.
    trainer.predict(model, data(3))
    assert_nothing_attached(model)
    assert_logged(curves, names)
    assert all(max(curves[SIGNS[name]]) >= 10 for name in names)
    assert read_run_file(tmp_path)["functions"] == ["fit", "predict", "test"]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize(("saving", "resuming"), [(EVERY_NAME, EVERY_NAME), ([], EVERY_NAME), (EVERY_NAME, [])])
def test_resume_mid_epoch_with_or_without_us(tmp_path, saving, resuming, recwarn):
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=3)
    make_trainer(tmp_path / "a", [*monitors(saving), saver], enable_checkpointing=True, max_steps=3).fit(
        Model(), data()
    )
    checkpoint = torch.load(tmp_path / "saved.ckpt", weights_only=True)
    assert all(key.startswith("ModelCheckpoint") for key in checkpoint["callbacks"])
    make_trainer(tmp_path / "b", monitors(resuming), max_epochs=2).fit(
        Model(), data(), ckpt_path=tmp_path / "saved.ckpt"
    )
    curves = read_csv(tmp_path / "b")
    assert_logged(curves, resuming)
    if resuming:
        assert set(curves["loss"]) <= set(curves[STEP_TIME])
    assert not [warning for warning in recwarn if any(name in str(warning.message) for name in EVERY_NAME)]


@alone_and_together
def test_fast_dev_run_leaves_no_files(tmp_path, names, messages):
    model, trainer = Model(), make_trainer(tmp_path, monitors(names), fast_dev_run=3)
    trainer.fit(model, data(), data())
    assert trainer.global_step == 3
    assert not list(tmp_path.iterdir())
    assert not messages.warnings
    assert_nothing_attached(model)


@alone_and_together
def test_overfit_batches(tmp_path, names):
    curves = fit(tmp_path, names, loaders=[data(), data()], overfit_batches=2, max_epochs=5)
    assert list(curves["loss"]) == [4, 9]


@alone_and_together
def test_early_stopping(tmp_path, names):
    stopper = EarlyStopping("loss", min_delta=100, patience=1, check_on_train_epoch_end=True)
    curves = fit(tmp_path, names, loaders=[data(4)], extra=[stopper], max_epochs=50)
    assert max(step for curve in curves.values() for step in curve) <= 7


@pytest.mark.slow
@alone_and_together
def test_the_tuner(tmp_path, names):
    class Tunable(Model):
        batch_size, lr = BATCH_SIZE, 0.01
        validation_step = pl.LightningModule.validation_step

        def train_dataloader(self):
            return DataLoader(TensorDataset(tokens(40)), batch_size=self.batch_size)

    model, trainer = Tunable(), make_trainer(tmp_path, monitors(names))
    Tuner(trainer).scale_batch_size(model, max_trials=2, init_val=BATCH_SIZE)
    Tuner(trainer).lr_find(model, num_training=5, update_attr=False)
    assert not (tmp_path / "gpustats").exists()
    model.batch_size = BATCH_SIZE
    trainer.fit_loop._combined_loader = None  # Older versions keep the last trial's loader.
    trainer.fit(model)
    assert_logged(read_csv(tmp_path), names)
    assert_nothing_attached(model)


@alone_and_together
def test_an_iterable_dataset_and_several_validation_loaders(tmp_path, names):
    class Stream(IterableDataset):
        def __iter__(self):
            yield from tokens(12)

    loaders = [DataLoader(Stream(), batch_size=BATCH_SIZE), [data(2), data(4)]]
    curves = fit(tmp_path, names, loaders=loaders, num_sanity_val_steps=2)
    if "GPUStatsMonitor" in names:
        assert (list(curves[STEP_TIME]), list(curves[f"val/{STEP_TIME}"])) == ([4, 9, 11], [11])


@alone_and_together
def test_several_training_loaders(tmp_path, names):
    class Picks(Model):
        def loss(self, batch):
            return super().loss(batch["a"])

    assert list(fit(tmp_path, names, Picks(), [{"a": data(), "b": data(3)}])["loss"]) == [4, 9]


@alone_and_together
@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("sized", [True, False])
def test_steps_that_take_dataloader_iter(tmp_path, names, sized):
    class Fetches(Model):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

        def validation_step(self, dataloader_iter):
            self.loss(next(dataloader_iter)[0])

    curves = fit(tmp_path, names, Fetches(), [data() if sized else iter(list(data())), data(2)])
    if "GPUStatsMonitor" in names:
        assert list(curves[STEP_TIME]) == [4, 9]


@pytest.mark.slow
@alone_and_together
def test_forked_loader_workers(tmp_path, names):
    loader = data(4, num_workers=2, multiprocessing_context="fork")
    assert list(fit(tmp_path, names, loaders=[loader], max_epochs=3)["loss"]) == [4, 9]
    assert [row["step"] for row in read_run_file(tmp_path, "metrics.jsonl")] == [4, 9, 11]


@alone_and_together
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("skipped", [0, 2, 6])
def test_a_step_that_returns_none(tmp_path, names, skipped):
    class Skips(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == skipped else super().training_step(batch, batch_idx)

    model = Skips()
    make_trainer(tmp_path, monitors(names)).fit(model, data(15))
    curves = read_csv(tmp_path)
    assert {SIGNS[name] for name in names} <= set(curves)
    assert_logged({key: {14: curve[max(curve)]} for key, curve in curves.items()}, names)
    assert_nothing_attached(model)


@alone_and_together
@pytest.mark.parametrize("stop_at", [0, 2])
def test_on_train_batch_start_returning_minus_one(tmp_path, names, stop_at):
    class Stops(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (0, stop_at) else None

        def on_train_epoch_end(self):
            assert not is_observing()

    assert "loss" in fit(tmp_path, names, Stops(), max_epochs=2)


@pytest.mark.slow
@alone_and_together
def test_the_users_profiler_keeps_its_trace(tmp_path, names):
    def profiled_matmuls(folder, names):
        profiler = PyTorchProfiler(folder, "profile", export_to_chrome=False, profile_memory=True)
        make_trainer(folder, monitors(names), profiler=profiler).fit(Model(), data())
        return sum(event.name == "aten::linear" for event in profiler.function_events)

    assert profiled_matmuls(tmp_path / "with", names) == profiled_matmuls(tmp_path / "without", []) > 0
    assert_logged(read_csv(tmp_path / "with"), names)


@pytest.mark.parametrize("theirs_first", [True, False])
def test_another_callbacks_dispatch_mode_is_left_working(tmp_path, theirs_first):
    class Counts(pl.Callback):
        def __init__(self):
            self.counts = []

        def on_train_batch_start(self, *_):
            self.counter = FlopCounterMode(display=False)
            self.counter.__enter__()

        def on_train_batch_end(self, *_):
            self.counter.__exit__(None, None, None)
            self.counts.append(self.counter.get_total_flops())

    theirs, model = Counts(), Model()
    make_trainer(tmp_path, [theirs, *monitors()] if theirs_first else [*monitors(), theirs]).fit(model, data())
    assert len(set(theirs.counts)) == 1
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert_nothing_attached(model)
    assert_logged(read_csv(tmp_path))


class Silent(Model):
    """The oldest torch cannot compile `self.log`."""

    def training_step(self, batch, batch_idx):
        return self.network(batch[0]).float().square().mean()


def trained_weights(folder, names, prepare=lambda model: model, **options):
    model = Silent()
    make_trainer(folder, monitors(names), max_epochs=2, **options).fit(prepare(model), data(shuffle=True), data(2))
    return {**model.state_dict(), "random stream": torch.get_rng_state()}


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}])
def test_weights_are_bit_identical(tmp_path, options):
    assert_same_weights(
        trained_weights(tmp_path / "a", EVERY_NAME, **options), trained_weights(tmp_path / "b", [], **options)
    )


def compile_network(model):
    model.network = torch.compile(model.network)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [torch.compile, compile_network])
def test_under_inductor_weights_are_bit_identical_and_nothing_more_is_compiled(tmp_path, prepare):
    outcomes = []
    for names in ([], EVERY_NAME):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        weights = trained_weights(tmp_path / str(len(names)), names, prepare)
        outcomes.append((weights, torch._dynamo.utils.counters["stats"]["unique_graphs"]))
    torch.compiler.reset()
    (plain, plain_graphs), (monitored, graphs) = outcomes
    assert_same_weights(plain, monitored)
    assert graphs == plain_graphs > 0
    assert {SIGNS["GPUStatsMonitor"], SIGNS["MemoryTracerCallback"]} <= set(read_csv(tmp_path / str(len(EVERY_NAME))))


@pytest.mark.slow
def test_compiled_manual_optimization_compiles_nothing_more(tmp_path):
    class Manual(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    def compiled_graphs(folder, callbacks):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        make_trainer(folder, callbacks).fit(torch.compile(Manual(), backend="aot_eager"), data())
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert compiled_graphs(tmp_path / "a", monitors()) == compiled_graphs(tmp_path / "b", [pl.Callback()]) > 0
    torch.compiler.reset()


def test_a_subclass_may_have_helpers_with_plain_names(tmp_path):
    class Mine(GPUStatsMonitor):
        def _attach(self, module):
            self._attachment = module

        def on_fit_start(self, trainer, pl_module):
            self._attach(pl_module)

    make_trainer(tmp_path, [Mine()]).fit(Model(), data())
    assert SIGNS["GPUStatsMonitor"] in read_csv(tmp_path)


def test_a_subclass_keeps_the_hooks_that_it_overrides(tmp_path):
    class Counting(MFUMonitor):
        calls = 0

        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            self.calls += 1

    callbacks = [*monitors(["GPUStatsMonitor"]), Counting()]
    make_trainer(tmp_path, callbacks).fit(Model(), data())
    assert callbacks[1].calls == 10
    assert_logged(read_csv(tmp_path), EVERY_NAME[:2])


@pytest.mark.parametrize(
    "hook",
    [
        "setup",
        "on_train_start",
        "on_train_batch_start",
        "on_before_backward",
        "on_train_batch_end",
        "on_train_end",
        "teardown",
    ],
)
def test_a_first_listed_subclass_that_swallows_a_hook_silences_nobody(tmp_path, hook):
    swallows = type("Swallows", (MFUMonitor,), {hook: lambda *_, **__: None})()
    others = [name for name in EVERY_NAME if name != "MFUMonitor"]
    for attempt in ("first", "second"):
        model = Model()
        make_trainer(tmp_path / attempt, [swallows, *monitors(others)]).fit(model, data())
        curves = read_csv(tmp_path / attempt)
        assert_logged(curves)
        assert list(curves["batch_time/backward_ms"]) == [4, 9]
        assert read_run_file(tmp_path / attempt)["status"] == "finished"
        assert_nothing_attached(model)


def test_a_hook_that_every_monitor_overrides_reaches_the_session_once(tmp_path):
    def passing_on(base):
        return type("Mine", (base,), {"on_train_batch_end": lambda *arguments: base.on_train_batch_end(*arguments)})()

    make_trainer(tmp_path, [passing_on(type(monitor)) for monitor in monitors()]).fit(Model(), data())
    assert_logged(read_csv(tmp_path))
    assert [row["batches"] for row in read_run_file(tmp_path, "metrics.jsonl")] == [5, 5]


@pytest.mark.parametrize("integer", [np.int64, np.int32])
def test_numpy_integers_in_the_trainers_settings(tmp_path, integer):
    settings = {"accumulate_grad_batches": 2, "log_every_n_steps": 2, "max_steps": 4}
    loader = data(num_workers=integer(0))
    curves = fit(tmp_path, EVERY_NAME, loaders=[loader], **{name: integer(value) for name, value in settings.items()})
    assert list(curves[STEP_TIME]) == [1, 3]
    run = read_run_file(tmp_path)
    assert (run["accumulate_grad_batches"], run["log_every_n_steps"]) == (2, 2)
    assert run["train_loaders"][0]["num_workers"] == 0
