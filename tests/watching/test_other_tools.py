"""Tools that copy, rewrite or compile a model in the middle of a watched step find nothing of ours on it."""

import copy
import io

import lightning.pytorch as pl
import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters

from tests.memory.support import course, traces
from tests.support import watched_modules
from tests.watching.running import assert_same_weights, train, watchers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")

IDS = torch.arange(4)


def network():
    return nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"lightning_gpustats" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(model):
    """As DataParallel makes one, with other weights."""
    twin = model._replicate_for_data_parallel()
    twin._modules = {name: copy.deepcopy(child) for name, child in model.named_children()}
    twin._modules["4"] = nn.Flatten(0)
    return lambda ids: twin(ids).view(8).view(4, 2) if twin(ids).ndim == 1 else None


TOOLS = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, IDS),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (IDS,), strict=False).module(),
    "deepcopy": copy.deepcopy,
    "pickle": saved_and_loaded,
    "replica": replica,
}


@pytest.mark.slow
@pytest.mark.parametrize("has_compiled", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_in_a_watched_step(tmp_path, tool, has_compiled, messages):
    finish = torch.compile(torch.sin, backend="eager") if has_compiled else torch.sin
    made = []

    def step(module, ids):
        if module.global_step == 3:
            made.append(TOOLS[tool](module.network))
            torch.testing.assert_close(made[-1](ids), module.network(ids), rtol=0, atol=0)
        return finish(module.network(ids))

    assert_same_weights(tmp_path, step, network, batch=IDS)
    assert made[-1](IDS).shape == (4, 2)
    assert not messages.warnings


def test_quantization_aware_training_that_starts_in_mid_run(tmp_path):
    def step(module, ids):
        if module.global_step == 2:
            module.network[0].qconfig = quantization.default_embedding_qat_qconfig
            quantization.prepare_qat(module.network, quantization.get_embedding_qat_module_mappings(), inplace=True)
        return module.network(ids)

    module = assert_same_weights(tmp_path, step, network, batch=IDS)
    assert "qat" in type(module.network[0]).__module__
    assert not watched_modules(module.network[1:])


def test_a_model_that_is_quantized_as_training_ends(tmp_path):
    def quantize(trainer, module):
        settings = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
        quantization.quantize_dynamic(module.network, settings, inplace=True)

    callbacks = [pl.callbacks.LambdaCallback(on_train_end=quantize), *watchers()]
    module = train(tmp_path, lambda module, ids: module.network(ids), callbacks, network, IDS)
    assert "quantized" in type(module.network[0]).__module__
    assert module.network(IDS).shape == (4, 2)
    assert not watched_modules(module)


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [0, 2])
def test_compiled_autograd_with_no_graph_break(tmp_path, first_step):
    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable

    def step(module, ids):
        if module.global_step >= first_step:
            loss = module.network(ids).sin().mean()
            with enable(lambda graph: torch.compile(graph, backend="eager", fullgraph=True)):
                loss.backward()
        return module.network(ids)

    try:
        plain = train(tmp_path / "plain", step, [], network, IDS)
        counters.clear()
        torch.compiler.reset()
        watched = train(tmp_path, step, watchers(), network, IDS)
        assert counters["compiled_autograd"]["captures"]
    finally:
        counters.clear()
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert "before forward network.1" in course(traces(tmp_path)[-1])
