"""Batches and modules' outputs are read without running any code of the user's."""

import dataclasses
import enum
from collections import OrderedDict, UserDict
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_gpustats import EmbeddingStatsMonitor, GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, monitor
from lightning_gpustats._core.tensors import BatchArrays
from tests.loops.kit import curves
from tests.support import read_run_file

#: The methods of the user's that have run.
calls = []


def four_monitors():
    return [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback(), EmbeddingStatsMonitor()]


def recording(*names):
    """Overrides the methods with ones that record each call."""

    def recorded(name, original):
        return lambda *arguments: calls.append(name) or original(*arguments)

    def decorate(cls):
        for name in names:
            setattr(cls, name, recorded(name, getattr(cls, name)))
        return cls

    return decorate


EVERY_READ = ("__getattribute__", "__getitem__", "__iter__", "__len__", "__contains__")


@recording(*EVERY_READ, "items", "keys", "values")
class Dict(OrderedDict):
    pass


@recording(*EVERY_READ, "items")
class Encoding(UserDict):
    pass


@recording(*EVERY_READ, "copy")
class List(list):
    pass


@recording(*EVERY_READ)
class Tuple(tuple):
    pass


@recording("__getattribute__")
class Array(np.ndarray):
    pass


@recording("__getattribute__")
@dataclasses.dataclass(slots=True)
class Slotted:
    input_ids: torch.Tensor
    unset: int = dataclasses.field(init=False)


@recording(*EVERY_READ)
class Wrapper(Mapping):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getitem__(self, key):
        return torch.randint(9, (3, 7))

    def __iter__(self):
        return iter(["input_ids"])

    def __len__(self):
        return 1


class Proxy:
    __class__ = property(lambda self: calls.append("__class__") or dict)
    __dict__ = property(lambda self: calls.append("__dict__") or {})

    def __getattr__(self, name):
        calls.append(name)
        raise AttributeError(name)


@recording("__str__", "__eq__", "__hash__")
class Key(str, enum.Enum):
    IDS = "input_ids"


@recording("__str__", "__repr__")
class ObjectKey:
    pass


class Loud(torch.Tensor):
    shape = property(lambda self: calls.append("shape") or super().shape)

    def untyped_storage(self):
        calls.append("untyped_storage")
        return super().untyped_storage()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(str(function))
        return super().__torch_function__(function, types, args, kwargs)


class Wrapping(torch.Tensor):
    def __tensor_flatten__(self):
        calls.append("__tensor_flatten__")
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        calls.append(str(function))


def wrapping(inner):
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapping, inner.shape, dtype=inner.dtype)
    wrapper.inner, wrapper.itself = inner, wrapper
    return wrapper


def ids():
    return torch.zeros(3, 7, dtype=torch.long)


class Returns(nn.Module):
    def forward(self, value):
        return value


def train(folder, batch, forward, is_monitored=True):
    """Returns what the user's code was asked, apart from what building the batch asked."""
    model = nn.ModuleDict({"embedding": nn.Embedding(9, 4), "returns": Returns()})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        forward(model, batch).sum().backward()
        optimizer.step()

    calls.clear()
    if is_monitored:
        with monitor(model, optimizer, log_dir=folder, log_every_n_steps=5, callbacks=four_monitors()) as run:
            for _ in range(5):
                with run.step(batch):
                    step()
    else:
        for _ in range(5):
            step()
    return calls.copy()


@pytest.mark.parametrize(
    ("batch", "samples", "tokens"),
    [
        pytest.param(lambda: Dict(input_ids=ids()), 3, 21, id="dict"),
        pytest.param(lambda: Encoding(input_ids=ids(), attention_mask=ids() + 1), 3, 21, id="UserDict"),
        pytest.param(lambda: List([ids(), Tuple("abc")]), 3, 21, id="list"),
        pytest.param(lambda: Tuple([List(5 * [torch.ones(3, 2)]), List(range(5))]), 5, None, id="listed samples"),
        pytest.param(lambda: [np.ones((3, 2)).view(Array)], 3, None, id="array"),
        pytest.param(lambda: {"text": Slotted(ids())}, 3, 21, id="dataclass"),
        pytest.param(lambda: Wrapper(entries={"input_ids": ids()}), 3, 21, id="wrapper of a dict"),
        pytest.param(lambda: Wrapper(_tensordict={"input_ids": ids()}, _batch_size=(3,)), 3, 21, id="TensorDict"),
        pytest.param(Wrapper, None, None, id="lazy mapping"),
        pytest.param(lambda: Wrapper(data={"input_ids": ids()}, rows=slice(2)), None, None, id="view of a data set"),
        pytest.param(Proxy, None, None, id="proxy"),
        pytest.param(lambda: [Proxy(), torch.ones(3)], 3, None, id="proxy in a list"),
        pytest.param(lambda: {ObjectKey(): torch.ones(3), Key.IDS: ids()}, 3, 21, id="keys"),
        pytest.param(lambda: {"input_ids": ids().as_subclass(Loud)}, 3, 21, id="tensor subclass"),
        pytest.param(lambda: wrapping(ids()), 3, 21, id="wrapper subclass"),
    ],
)
def test_a_batch_that_a_module_takes_and_returns_is_read_from_what_it_stores(tmp_path, batch, samples, tokens):
    def forward(model, batch):
        model.returns(batch)
        return model.embedding(ids())

    assert train(tmp_path, batch(), forward) == []
    (row,) = read_run_file(tmp_path, "metrics.jsonl")
    assert (row.get("samples"), row.get("tokens")) == (samples and 5 * samples, tokens and 5 * tokens)
    assert read_run_file(tmp_path, "memory-rank0.jsonl")[0]["batch_size"] == samples


def test_a_wrapper_subclass_has_the_memory_of_what_it_wraps(tmp_path):
    train(tmp_path, wrapping(ids()), lambda model, batch: model.embedding(ids()))
    assert read_run_file(tmp_path, "memory-rank0.jsonl")[0]["batch_bytes"] == 3 * 7 * 8


def test_a_subclass_that_flows_through_the_model_sees_only_the_models_calls(tmp_path):
    def forward(model, batch):
        return model.returns(model.embedding(batch)).as_subclass(torch.Tensor)

    batch = ids().as_subclass(Loud)
    assert train(tmp_path, batch, forward) == train(tmp_path, batch, forward, is_monitored=False) != []
    assert curves(tmp_path)["embedding/embedding/active_rows"] == {4: 1}


def test_a_function_mode_does_not_see_a_batch_being_sized():
    class Records(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    batch, seen = [ids()], []
    with Records():
        assert BatchArrays(batch).shapes == ((3, 7),)
    assert seen == []
