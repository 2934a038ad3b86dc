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

from lightning_gpustats import GPUStatsMonitor, MFUMonitor, load_report
from lightning_gpustats._format import options
from tests.console import only_light_dependencies, run_forked
from tests.loops.kit import batches, network, train
from tests.report.support import refusal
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
    monkeypatch.delenv("GPUSTATS_RUN", raising=False)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_variable_adds_the_three_monitors(tmp_path, monkeypatch, package):
    monkeypatch.setenv("GPUSTATS", "1")
    model = importlib.import_module(f"{package}.demos.boring_classes").BoringModel()
    make_trainer(tmp_path, [], importlib.import_module(package).Trainer, max_steps=10).fit(model)

    assert read_run_file(tmp_path)["callbacks"] == ALL_THREE
    assert {"batch_time/intra_step_ms", "throughput/samples_per_s", "memory/peak_mib"} <= read_csv(tmp_path).keys()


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
    model, own = Task(), [MFUMonitor(peak_tflops=123, keys="all"), Mine(intra_step_time=False)]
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


# Options


def added_by(monkeypatch, setting):
    monkeypatch.setenv("GPUSTATS", setting)
    return {type(callback).__name__: callback for callback in make_trainer(".", []).callbacks}


def test_an_option_reaches_every_monitor_that_takes_it_or_the_one_that_it_names(monkeypatch, messages):
    setting = (
        "every_n_steps=4, steps=2,trace-time,peak-tflops=5e2,all_ranks=True,MemoryTracerCallback.every_n_steps=none"
    )
    stats, flops, memory, time = added_by(monkeypatch, setting).values()

    assert (flops.peak_tflops, time.steps) == (500, 2)
    assert (flops.every_n_steps, memory.every_n_steps, time.every_n_steps) == (4, None, 4)
    assert stats.all_ranks is memory.all_ranks is time.all_ranks is True
    assert messages.warnings == []


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("keys=all", "all"),
        ("keys=gpu*/power.*", ["gpu*/power.*"]),
        ("keys=host/*,flops/*,trace-time,warmup=1", ["host/*", "flops/*"]),
        ("keys=host/*,warmup=1,keys=Flops/*", ["host/*", "Flops/*"]),
    ],
)
def test_several_patterns_follow_one_another_or_repeat_the_name(text, keys):
    given = options.parse(text)

    assert (given.arguments["keys"], given.strays) == (keys, [])


def test_each_pattern_goes_to_the_monitor_whose_keys_it_matches(monkeypatch, messages):
    monkeypatch.setenv("GPUSTATS", "keys=host/cpu*,memory/peak_mib")
    make_trainer("set", []).fit(Task(), loader(10))
    monkeypatch.setenv("GPUSTATS", "0")
    make_trainer("usual", [MFUMonitor()]).fit(Task(), loader(10))

    assert read_csv("set").keys() == read_csv("usual").keys() | {"host/cpu_pct", "memory/peak_mib"}
    assert messages.warnings == []


BAD_OPTIONS = [
    ("keys=host/*,nothing/*", "keys=nothing/* can match no key"),
    ("power=false,keys=gpu*/power.*", "other arguments leave out"),
    ("peak_tflop=500", "No monitor takes 'peak_tflop'. Did you mean peak_tflops?"),
    ("colour=red", "Choose from all_ranks, causal_attention, "),
    ("peak_tflops=fast", "peak_tflops must be a number, 'measure' or None, not 'fast'"),
    ("peak_tflops=-1", "peak_tflops must be positive"),
    ("fan_speed=2", "fan_speed must be True"),
    ("top_modules=1,000", "'000' is neither NAME=VALUE nor trace-time"),
    ("batch_size_fn=len", "the script must add MFUMonitor(batch_size_fn=...) itself"),
    ("keep_trace=false", "so it needs trace-time"),
]


@pytest.mark.parametrize(("option", "cause"), BAD_OPTIONS)
def test_a_bad_option_in_the_variable_costs_one_warning_and_no_other_option(monkeypatch, messages, option, cause):
    monkeypatch.setenv("GPUSTATS", f"flops_per_batch=7,{option}")
    make_trainer(".", []).fit(Task(), loader(10))

    assert [cause in warning for warning in messages.warnings] == [True]
    assert (read_run_file(".")["status"], read_run_file(".")["callbacks"]) == ("finished", ALL_THREE)
    assert read_run_file(".")["flops"]["source"] == "given"


@pytest.mark.parametrize(("option", "cause"), [*BAD_OPTIONS, ("all_ranks", "takes NAME=VALUE"), ("=1", "NAME=VALUE")])
def test_run_refuses_a_bad_option_before_the_script_starts(tmp_path, monkeypatch, option, cause):
    (tmp_path / "train.py").touch()
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("The script was started."))

    assert cause in refusal("run", "--set", option, "train.py")


def test_an_option_that_the_scripts_own_monitor_keeps_out_is_named(monkeypatch, messages):
    monkeypatch.setenv("GPUSTATS", "peak_tflops=500,top_modules=1")
    make_trainer(".", [MFUMonitor(peak_tflops=123)]).fit(Task(), loader(10))

    assert load_report(".").summary["peak_tflops"] == pytest.approx(123)
    assert messages.warnings == [
        "The script has its own MFUMonitor, which keeps its settings. Give it peak_tflops there."
    ]


@pytest.mark.slow
def test_run_adds_its_options_to_those_of_the_variable(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN.replace("devices=2", "devices=1"))
    command = ["lightning-gpustats", "run", "--set", "peak_tflops=500", "train.py", "auto"]

    status, output = run_forked(["GPUSTATS=peak_tflops=1,flops_per_batch=7", *command])

    assert status == 0, output
    description = read_run_file(tmp_path)
    assert (description["flops"]["peak_tflops"], description["flops"]["source"]) == (500, "given")
    assert description["launcher"] == "run"


@pytest.mark.parametrize(
    ("variables", "own", "spelling"),
    [
        ({"GPUSTATS": "1", "GPUSTATS_RUN": ""}, [], "`--set peak_tflops=measure`"),
        ({"GPUSTATS": "1"}, [GPUStatsMonitor], "`GPUSTATS=peak_tflops=measure`"),
        ({"GPUSTATS": "1", "GPUSTATS_RUN": ""}, [MFUMonitor], 'MFUMonitor(peak_tflops="measure")'),
        ({}, [MFUMonitor], 'MFUMonitor(peak_tflops="measure")'),
    ],
)
def test_the_reports_advice_is_spelled_as_the_monitor_was_added(monkeypatch, variables, own, spelling):
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        make_trainer(".", [kind() for kind in own]).fit(Task(), loader(20))

    assert f"The device has no known peak: {spelling} gives MFU." in load_report(".").to_dict()["notes"]


def test_a_warning_during_the_run_is_spelled_as_the_monitor_was_added(monkeypatch, messages):
    monkeypatch.setenv("GPUSTATS", "1")
    make_trainer(".", []).fit(Task(torch.nn.LayerNorm(8)), loader(10))

    assert messages.warnings == [
        "A training step ran no matmul, convolution or attention. "
        "Pass `GPUSTATS=flops_per_batch=...` to log FLOPs and MFU."
    ]


@pytest.mark.parametrize(("callbacks", "peak"), [(None, 500), ([MFUMonitor(peak_tflops=7)], 7)])
def test_options_reach_a_loops_default_monitors_and_not_its_own(monkeypatch, messages, callbacks, peak):
    monkeypatch.setenv("GPUSTATS", "peak_tflops=500,keys=all")
    model = network()
    train(".", model, torch.optim.SGD(model.parameters()), batches(10), callbacks=callbacks)

    assert load_report(".").summary["peak_tflops"] == pytest.approx(peak)
    assert len(messages.containing("Give it peak_tflops, keys there")) == (callbacks is not None)


def test_advice_never_offers_a_function_as_an_option():
    under_run, in_script = options.Spelling("run"), options.Spelling("run", ["MFUMonitor"])

    assert (
        in_script.function("MFUMonitor", "batch_size_fn", "tokens_fn") == "MFUMonitor(batch_size_fn=..., tokens_fn=...)"
    )
    assert "the script must add" in under_run.function("MFUMonitor", "tokens_fn")


# Nothing to monitor

NOTHING = "gpustats: Nothing was monitored"
OWN_LOOP = """
import torch
from lightning_gpustats import monitor
model = torch.nn.Linear(2, 2)
with monitor(model, None) as run, run.step(torch.ones(1, 2), "predict"):
    pass
"""


def run_script(tmp_path, script, *arguments, **variables):
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "temporary").mkdir(exist_ok=True)
    variables = {**os.environ, "TMPDIR": str(tmp_path / "temporary"), **variables}
    done = subprocess.run([*RUN, "train.py", *arguments], capture_output=True, text=True, env=variables)
    assert list(tmp_path.glob("temporary/gpustats-run-*")) == []
    return done


def test_a_script_with_no_trainer_is_told_once_whatever_processes_it_starts(tmp_path):
    script = """
import multiprocessing, os, subprocess, sys
if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "pass"])
    for method in ("fork", "spawn"):
        (worker := multiprocessing.get_context(method).Process()).start()
        worker.join()
    if not os.fork():
        sys.exit()
    os.wait()
    print("last", file=sys.stderr)
    sys.exit(3)
"""
    done = run_script(tmp_path, script)

    assert (done.returncode, done.stdout) == (3, "")
    first, second = done.stderr.splitlines()
    assert first == "last"
    assert second.startswith(NOTHING)
    assert "monitor(" in second


def test_another_rank_is_silent(tmp_path):
    assert run_script(tmp_path, "", SLURM_PROCID="1").stderr == ""


@pytest.mark.parametrize("has_own", [False, True])
def test_the_script_sees_what_it_would_under_python_and_ends_with_its_own_traceback(tmp_path, has_own):
    script = """
import os, sys
print(sys.path, os.environ.get("PYTHONPATH"), sys.modules.get("sitecustomize"), __spec__, __file__, sorted(globals()))
raise KeyError(1)
"""
    if has_own:
        (tmp_path / "site" / "sitecustomize.py").touch()
    done = run_script(tmp_path, script)
    plain = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)

    assert (done.returncode, done.stdout, done.stderr) == (1, plain.stdout, plain.stderr)
    assert (str(tmp_path / "site" / "sitecustomize.py") in done.stdout) == has_own


@pytest.mark.slow
def test_monitoring_in_a_process_that_the_script_starts_counts(tmp_path):
    (tmp_path / "trial.py").write_text(OWN_LOOP)
    done = run_script(tmp_path, "import subprocess, sys; subprocess.run([sys.executable, 'trial.py'], check=True)")

    assert done.returncode == 0, done.stderr
    assert NOTHING not in done.stderr
    assert load_report(tmp_path).to_dict()["run"]["stage"] == "predict"
