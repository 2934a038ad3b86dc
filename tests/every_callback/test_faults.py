"""The user's failures pass through unchanged, and ours cost one warning."""

import contextlib
import json
import multiprocessing
import os
import signal
import time

import lightning.pytorch as pl
import pytest

from lightning_gpustats._cli.main import main
from lightning_gpustats._core.probe import ProbeSet
from lightning_gpustats._core.timeline import Stopwatch
from lightning_gpustats._core.writer import Writer
from lightning_gpustats._memory.module_tracker import CallStack
from tests.every_callback.kit import (
    EVERY_NAME,
    SIGNS,
    Model,
    assert_logged,
    assert_nothing_attached,
    assert_same_weights,
    data,
    monitors,
)
from tests.support import Repeat, make_trainer, read_csv, read_run_file

ONCE = "setup on_fit_start on_sanity_check_start on_train_start on_train_epoch_start on_train_epoch_end on_train_end"
EACH_BATCH = (
    "on_train_batch_start on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step "
    "on_train_batch_end on_validation_batch_start on_validation_batch_end"
)
# The first batch is counted and the third is traced.
MOMENTS = [(hook, 0) for hook in f"{ONCE} on_validation_start on_validation_end on_fit_end teardown".split()] + [
    (hook, call) for hook in EACH_BATCH.split() for call in (0, 2)
]


class Interferes(pl.Callback):
    def __init__(self, hook, call, action):
        calls = iter(range(10**9))
        setattr(self, hook, lambda *_, **__: action() if next(calls) == call else None)


def raiser(error):
    def action(*_, **__):
        raise error

    return action


@pytest.mark.slow
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(("hook", "call"), MOMENTS)
def test_an_exception_in_any_hook_reaches_the_user_and_leaves_nothing(tmp_path, hook, call, ours_first):
    error, model, ours = RuntimeError("the user's"), Model(), monitors()
    theirs = Interferes(hook, call, raiser(error))
    trainer = make_trainer(tmp_path, [*ours, theirs] if ours_first else [theirs, *ours], num_sanity_val_steps=1)
    with pytest.raises(RuntimeError) as raised:
        trainer.fit(model, data(4), data(3))
    assert raised.value is error
    assert_nothing_attached(model)
    make_trainer(tmp_path / "again", ours).fit(model, data(5))
    assert_logged(read_csv(tmp_path / "again"))


@pytest.mark.parametrize(("stop", "call"), [(signal.SIGINT, 2), (signal.SIGINT, 7), (signal.SIGTERM, 7)])
def test_ctrl_c_and_sigterm_keep_what_was_measured(tmp_path, stop, call):
    model = Model()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    interferes = Interferes("on_before_backward", call, lambda: signal.raise_signal(stop))
    try:
        with contextlib.suppress(SystemExit):
            make_trainer(tmp_path, [*monitors(), interferes]).fit(model, data(20))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_nothing_attached(model)
    assert read_run_file(tmp_path)["status"] == "interrupted"
    finished_batches = call + (stop == signal.SIGTERM)
    assert sum(row["batches"] for row in read_run_file(tmp_path, "metrics.jsonl")) == finished_batches
    assert max(read_csv(tmp_path)[SIGNS["GPUStatsMonitor"]]) == finished_batches - 1


def train_until_killed(folder):
    make_trainer(folder, monitors(), log_every_n_steps=1).fit(Model(), Repeat(next(iter(data())), 10**6, 0.005))


@pytest.mark.slow
def test_after_sigkill_what_was_written_still_loads(tmp_path, capsys):
    process = multiprocessing.get_context("forkserver").Process(target=train_until_killed, args=(tmp_path,))
    process.start()
    rows = tmp_path / "gpustats" / "metrics.jsonl"
    while process.is_alive() and not (rows.exists() and rows.read_text().count("\n") > 20):
        time.sleep(0.05)
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    assert read_run_file(tmp_path)["status"] == "running"
    assert not main(["report", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["summary"]


@pytest.fixture(scope="module")
def plain_weights(tmp_path_factory):
    model = Model()
    make_trainer(tmp_path_factory.mktemp("plain"), []).fit(model, data(), data(2))
    return model.state_dict()


def train_with_a_bug(folder, callbacks, plain_weights, messages):
    model = Model()
    make_trainer(folder, callbacks).fit(model, data(), data(2))
    assert_same_weights(model.state_dict(), plain_weights)
    assert_nothing_attached(model)
    assert len(messages.containing("planted")) == len(messages.containing("failed and is off")) > 0
    return read_csv(folder)


@pytest.mark.plants_failure
@pytest.mark.parametrize("name", EVERY_NAME)
@pytest.mark.parametrize("event", ["creation", "batch_started", "backward_ended", "batch_ended", "window_closed"])
def test_a_bug_in_one_callback_turns_off_that_one(tmp_path, monkeypatch, plain_weights, messages, name, event):
    add = ProbeSet.add

    def add_with_bug(probes, probe_name, make_probe):
        def make_buggy_probe():
            probe = make_probe()
            probe.__class__ = type("Buggy", (type(probe),), {event: then_fail(getattr(type(probe), event))})
            return probe

        buggy = raiser(ZeroDivisionError("planted")) if event == "creation" else make_buggy_probe
        add(probes, probe_name, buggy if probe_name == name else make_probe)

    def then_fail(method):
        def buggy(probe, argument):
            method(probe, argument)
            raise ZeroDivisionError("planted")

        return buggy

    monkeypatch.setattr(ProbeSet, "add", add_with_bug)
    curves = train_with_a_bug(tmp_path, monitors(), plain_weights, messages)
    assert len(messages.containing("planted")) == 1
    assert SIGNS[name] not in curves
    assert_logged(curves, [other for other in EVERY_NAME if other != name])


@pytest.mark.plants_failure
def test_a_bug_that_strikes_inside_a_module_does_not_reach_the_step(tmp_path, monkeypatch, plain_weights, messages):
    monkeypatch.setattr(CallStack, "enter", raiser(ZeroDivisionError("planted")))
    assert_logged(train_with_a_bug(tmp_path, monitors(), plain_weights, messages), ["GPUStatsMonitor", "MFUMonitor"])


@pytest.mark.plants_failure
@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Writer, "__init__"),
        (Writer, "open"),
        (Writer, "write_window"),
        (Writer, "close"),
        (Stopwatch, "backward_started"),
        (Stopwatch, "enter"),
    ],
)
def test_a_bug_in_the_shared_core_stops_monitoring_alone(tmp_path, monkeypatch, plain_weights, messages, owner, method):
    def buggy(*arguments, **options):
        if method == "close":  # Nothing else would stop the writer's thread.
            close(*arguments, **options)
        raise ZeroDivisionError("planted")

    close = Writer.close
    monkeypatch.setattr(owner, method, buggy)
    assert list(train_with_a_bug(tmp_path, monitors(), plain_weights, messages)["loss"]) == [4, 9]
    assert len(messages.containing("planted")) == 1


@pytest.mark.parametrize("call", [0, 2])
def test_nothing_is_left_when_an_earlier_callback_fails_in_on_exception(tmp_path, call):
    model, mailer = Model(), Interferes("on_exception", 0, raiser(OSError("the mail server is down")))
    trainer = make_trainer(tmp_path, [mailer, *monitors(), Interferes("on_before_backward", call, raiser(KeyError()))])
    profiler = trainer.profiler
    with pytest.raises(OSError, match="mail server"):
        trainer.fit(model, data())
    assert_nothing_attached(model)
    assert trainer.profiler is profiler
    assert read_run_file(tmp_path)["status"] == "failed"
