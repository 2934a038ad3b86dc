"""`GPUSTATS=1` and `lightning-gpustats run`, which reach a Trainer through Lightning's entry points."""

import copy
import importlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys

import pytest
import torch
import yaml

from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from tests.console import only_light_dependencies, run_forked
from tests.support import ROOT, Task, loader, make_trainer, read_csv, read_run_file

ALL_THREE = ["GPUStatsMonitor", "MFUMonitor", "MemoryTracerCallback"]
RUN = [sys.executable, "-m", "lightning_gpustats", "run"]
TRAIN = """
import sys
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

if __name__ == "__main__":
    logger = CSVLogger(".", name="", version="")
    Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_steps=5, logger=logger).fit(BoringModel())
"""


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    """The entry points as pyproject.toml has them now, whenever this environment was installed."""
    record = tmp_path / "site" / "lightning_gpustats-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning-gpustats\nVersion: 0\n")
    groups = re.findall(r'entry-points\."(.*)"\]\n(.*) = "(.*)"', (ROOT / "pyproject.toml").read_text())
    (record / "entry_points.txt").write_text("".join("[{}]\n{} = {}\n".format(*group) for group in groups))
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(record.parent), str(ROOT), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.delenv("GPUSTATS", raising=False)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_variable_adds_the_three_monitors(tmp_path, monkeypatch, package):
    monkeypatch.setenv("GPUSTATS", "1")
    model = importlib.import_module(f"{package}.demos.boring_classes").BoringModel()
    make_trainer(tmp_path, [], importlib.import_module(package).Trainer, max_steps=10).fit(model)

    assert read_run_file(tmp_path)["callbacks"] == ALL_THREE
    assert {"batch_time/intra_step_ms", "flops/per_batch", "memory/peak_mib"} <= read_csv(tmp_path).keys()


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("setting", ["1", "trace-time"])
def test_nothing_that_a_script_saves_needs_this_package(tmp_path, monkeypatch, package, setting):
    lightning, saved = importlib.import_module(package), []

    def save(trainer, model, *_):
        saved.append(pickle.dumps((callbacks[1:], trainer.callbacks[1:], model, trainer.optimizers, trainer.profiler)))

    monkeypatch.setenv("GPUSTATS", setting)
    model = importlib.import_module(f"{package}.demos.boring_classes").BoringModel()
    callbacks = [lightning.callbacks.LambdaCallback(on_train_batch_end=save, on_validation_end=save, on_fit_end=save)]
    trainer = make_trainer(tmp_path, callbacks, lightning.Trainer, max_steps=15, val_check_interval=5)
    trainer.fit(model)
    save(trainer, model)
    trainer.save_checkpoint("saved.ckpt")
    saved += [yaml.dump(callbacks[1:]).encode(), repr(torch.load("saved.ckpt", weights_only=True)).encode()]

    assert set(ALL_THREE) <= set(read_run_file(tmp_path)["callbacks"])
    assert [content for content in saved if b"lightning_gpustats" in content] == []
    assert {type(callback) for callback in pickle.loads(saved[0])[0]} == {lightning.Callback}


def test_a_copy_of_a_trainer_is_still_monitored_and_a_scripts_own_monitor_is_still_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSTATS", "1")
    trainer = make_trainer(tmp_path, [MFUMonitor(peak_tflops=123)])
    copy.deepcopy(trainer).fit(Task(), loader(10))

    assert read_run_file(tmp_path)["callbacks"] == ALL_THREE
    assert type(pickle.loads(pickle.dumps(trainer.callbacks))[0]) is MFUMonitor


@pytest.mark.parametrize("given_by", ["trainer", "module"])
def test_a_scripts_own_monitor_keeps_its_settings_and_is_not_doubled(tmp_path, monkeypatch, given_by):
    class Mine(GPUStatsMonitor):
        pass

    monkeypatch.setenv("GPUSTATS", "1")
    model, own = Task(), [MFUMonitor(peak_tflops=123), Mine(intra_step_time=False)]
    model.configure_callbacks = lambda: own if given_by == "module" else []
    make_trainer(tmp_path, own if given_by == "trainer" else []).fit(model, loader(20))

    curves = read_csv(tmp_path)
    assert read_run_file(tmp_path)["callbacks"] == ALL_THREE
    assert set(curves["flops/peak_tflops"].values()) == {123}
    assert "batch_time/intra_step_ms" not in curves


@pytest.mark.parametrize(("setting", "warnings"), [(None, 0), ("0", 0), ("", 0), ("maybe", 1)])
def test_nothing_is_added_unless_it_is_asked_for(tmp_path, monkeypatch, messages, setting, warnings):
    if setting is not None:
        monkeypatch.setenv("GPUSTATS", setting)

    assert make_trainer(tmp_path, []).callbacks == []
    assert len(messages.containing("GPUSTATS must be 1, 0 or trace-time, not 'maybe'")) == warnings


def test_without_the_variable_the_entry_points_import_only_the_standard_library():
    script = """
from importlib.metadata import entry_points
groups = [f"{package}.callbacks_factory" for package in ("lightning.pytorch", "pytorch_lightning")]
print([entry_points(group=group)["lightning_gpustats"].load()() for group in groups])
"""
    assert subprocess.check_output([sys.executable, "-S", "-c", script], text=True) == "[[], []]\n"


def test_trace_time_adds_the_time_tracer_too(tmp_path, monkeypatch):
    (tmp_path / "show.py").write_text("import os, sys; print(os.environ['GPUSTATS'], *sys.argv[1:])")
    done = subprocess.run([*RUN, "--trace-time", "show.py", "--trace-time"], capture_output=True, text=True)
    assert done.stdout.split() == ["trace-time", "--trace-time"]

    monkeypatch.setenv("GPUSTATS", "trace-time")
    model = importlib.import_module("lightning.pytorch.demos.boring_classes").BoringModel()
    make_trainer(tmp_path, [], max_steps=15).fit(model)

    assert read_run_file(tmp_path)["callbacks"] == [*ALL_THREE, "TimeTracerCallback"]
    assert "step_time/products_ms" in read_csv(tmp_path)


def test_run_gives_the_script_its_own_arguments_name_and_exit_status(tmp_path):
    script = "import json, os, sys; print(json.dumps([__name__, sys.argv, os.environ['GPUSTATS']])); sys.exit(7)"
    (tmp_path / "train.py").write_text(script)

    done = subprocess.run([*RUN, "train.py", "--help", "--", "a b", "--json"], capture_output=True)

    assert (done.returncode, done.stderr) == (7, b"")
    assert json.loads(done.stdout) == ["__main__", ["train.py", "--help", "--", "a b", "--json"], "1"]


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGUSR1, 42), (signal.SIGTERM, -signal.SIGTERM)])
def test_signals_reach_the_script(tmp_path, sent, status):
    script = "import signal, sys; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(42)); print(flush=True); input()"
    (tmp_path / "train.py").write_text(script)

    with subprocess.Popen([*RUN, "train.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(sent)
        assert process.wait(60) == status


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "needs a script"), (["nothing.py"], "nothing.py does not exist")]
)
def test_run_refuses_what_it_cannot_start(arguments, cause):
    done = subprocess.run([*RUN, *arguments], capture_output=True, text=True)

    assert done.returncode == 2
    assert cause in done.stderr


def test_run_does_not_train_unmonitored_where_we_are_not_installed(tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    environment = {**os.environ, "PYTHONPATH": only_light_dependencies(tmp_path / "light")}

    done = subprocess.run([RUN[0], "-S", *RUN[1:], "train.py"], capture_output=True, text=True, env=environment)

    assert (done.returncode, done.stdout) == (2, "")
    assert "Install it with pip" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_every_rank_is_monitored(tmp_path, launcher):
    """Only the launching process is forked. Its workers start afresh, and get the monitors from the variable."""
    (tmp_path / "train.py").write_text(TRAIN)
    command = ["lightning-gpustats", "run", str(tmp_path / "train.py"), launcher]
    if launcher == "torchrun":
        (tmp_path / "torchrun.py").write_text("from torch.distributed.run import main; main()")
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = ["GPUSTATS=1", "python", "torchrun.py", *rendezvous, "--nproc-per-node=2", "train.py", "ddp"]

    status, output = run_forked([f"PYTHONPATH={os.environ['PYTHONPATH']}", *command])

    assert status == 0, output
    description = read_run_file(tmp_path)
    assert [description[name] for name in ("status", "world_size", "callbacks")] == ["finished", 2, ALL_THREE]
