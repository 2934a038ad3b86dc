"""What a sample says of a stack. A profile function stops at a chosen native call, so nothing is left to chance."""

import gc
import sys
import time
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.nn.functional import gelu

from lightning_gpustats._core.sampled_stack import read_stack
from tests.support import Task, loader, make_trainer

X, ARRAY = torch.ones(4, 4), np.ones(4)
OPTIONS = SimpleNamespace(activation=gelu)


def sample_at(native, action):
    """The stack as `action` first calls the native function of that name."""
    copies = []

    def stop(frame, event, function):
        if event == "c_call" and function.__name__ == native and not copies:
            copies.extend((f.f_code, f.f_lasti, f.f_globals) for f, _ in traceback.walk_stack(frame))

    sys.setprofile(stop)
    try:
        action()
    finally:
        sys.setprofile(None)
    return read_stack(copies, "training")


def in_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        nn.Linear(4, 4)(X)


@pytest.mark.parametrize(
    ("native", "action", "doing", "inside"),
    [
        ("sleep", lambda: time.sleep(0), "python", "time.sleep"),
        ("sorted", lambda: sorted([2, 1]), "python", "sorted"),
        ("zeros", lambda: np.zeros(len(X)), "python", "np.zeros"),
        ("collect", lambda: gc.collect(0), "python", "gc.collect"),
        ("reduce", lambda: np.mean([1.0]), "python", "numpy.mean"),
        ("mm", lambda: torch.mm(X, X), "operator", "torch.mm"),
        ("sum", lambda: X.abs().sum(), "operator", "sum"),
        ("gelu", lambda: gelu(X), "operator", "gelu"),
        ("gelu", lambda: OPTIONS.activation(X), "operator", "OPTIONS.activation"),
        ("count", lambda: [1].count(1), "python", "count"),
        ("argsort", lambda: ARRAY.argsort(), "python", "ARRAY.argsort"),
        ("tolist", lambda: ARRAY.tolist(), "python", "ARRAY.tolist"),
        ("relu", lambda: functional.relu(X), "operator", "torch.relu"),
        ("item", lambda: X.sum().item(), "sync", "item"),
        ("item", lambda: max(X.sum().item() * 2, 1), "sync", "item"),
        ("sorted", lambda: [sorted([1] if OPTIONS else [], key=None or abs), 1, 2, 3], "python", "sorted"),
        ("cat", lambda: torch.cat(*[[X for _ in range(2)]], **vars(SimpleNamespace(dim=0))), "operator", "torch.cat"),
        ("cpu", lambda: X.cpu(), "sync", "X.cpu"),
        ("tolist", lambda: str(X), "sync", "__repr__"),
        ("linear", lambda: nn.Linear(4, 4)(X), "model", "forward"),
        ("run_backward", lambda: torch.ones((), requires_grad=True).backward(), "model", "backward"),
        ("sum", lambda: torchmetrics.MeanSquaredError()(X, X), "python", "forward"),
        ("_getframe", in_anomaly_mode, "anomaly", "forward"),
    ],
)
def test_the_users_line_the_call_that_it_is_in_and_what_that_does(native, action, doing, inside):
    sample = sample_at(native, action)

    first, place = action.__code__.co_firstlineno, sample.place
    assert (place.file, place.is_library, place.line) == (__file__, False, first + 2 * (doing == "anomaly"))
    assert (sample.doing, sample.inside[-len(inside) :]) == (doing, inside)


def test_a_method_that_tensors_have_too_is_plain_python_where_its_result_is_dropped():
    own = SimpleNamespace(ids=[2, 1], seen=set(), weights=X.clone())

    def step():
        own.ids.sort()
        own.seen.add(1)
        own.weights.mul_(1)
        id(own.weights.round())

    doings = {native: sample_at(native, step).doing for native in ("sort", "add", "mul_", "round")}
    assert doings == {"sort": "python", "add": "python", "mul_": "operator", "round": "operator"}


def test_code_that_has_no_hash_as_the_compiler_makes_it():
    def wait():
        time.sleep(0)

    wait.__code__ = wait.__code__.replace(co_consts=(*wait.__code__.co_consts, []))
    assert sample_at("sleep", wait).inside == "time.sleep"


def test_no_argument_of_a_call_is_kept():
    assert sample_at("len", lambda: len("a secret (in brackets)")).inside == "len"


def test_the_line_that_called_fit_is_not_a_place(tmp_path):
    sample = sample_at("run_backward", lambda: make_trainer(tmp_path, []).fit(Task(), loader(1)))
    assert (sample.place, sample.doing) == (None, "model")
    assert sample.inside.endswith("backward")


def test_with_no_code_of_the_users_the_place_is_the_innermost_line_outside_torch_and_lightning(tmp_path):
    source = "import time\ndef wait():\n    time.sleep(0)\ndef step(self, batch, index):\n    wait()\n"
    exec(compile(source, "/env/site-packages/zoo/models.py", "exec"), library := {})
    task = type("Zoo", (Task,), {"training_step": library["step"]})()

    place = sample_at("sleep", lambda: make_trainer(tmp_path, []).fit(task, loader(1))).place
    assert (place.file, place.line, place.function, place.is_library) == ("zoo/models.py", 3, "wait", True)
