"""Models and training steps of unusual shapes."""

import copy
import io
import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from lightning_gpustats import MemoryTracerCallback
from tests.memory.support import DIVISOR_BYTES, At, Transformer, attached, course, fit, mlp, parameter_bytes, rows
from tests.support import Repeat, Task, make_trainer


@pytest.fixture
def batch(device):
    return torch.randn(4, 8, device=device)


def backward_order(trace):
    return [event.split()[-1] for event in course(trace) if event.startswith("before backward network.")]


def test_in_place_operations_on_outputs_and_views(tmp_path, device):
    network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 4), nn.ReLU(inplace=True))
    trace = fit(tmp_path, network, torch.randn(4, 3, 8, device=device))  # With three dimensions, Linear returns a view.
    assert backward_order(trace) == ["network.3", "network.2", "network.1", "network.0"]
    assert rows(trace)["network.0"]["activation_bytes"] == 4 * 3 * 16 * 4
    assert rows(trace)["network.1"]["activation_bytes"] == 0


@dataclass
class Output:
    note: str
    value: object


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda y: {"y": y, "none": None}, lambda out: out["y"]),
        (lambda y: Output("text", y), lambda out: out.value),
        (lambda y: [(1, {"deep": Output("", [y])})], lambda out: out[0][1]["deep"].value[0]),
    ],
)
def test_outputs_in_containers(tmp_path, batch, wrap, unwrap):
    class Wrapping(nn.Linear):
        def forward(self, x):
            return wrap(super().forward(x))

    class Unwrapping(nn.Linear):
        def forward(self, x):
            return super().forward(unwrap(x))

    trace = fit(tmp_path, nn.Sequential(Wrapping(8, 16), Unwrapping(16, 4)), batch)
    assert backward_order(trace) == ["network.1", "network.0"]
    assert rows(trace)["network.0"]["activation_bytes"] == 4 * 16 * 4


def test_tied_weights_count_once_and_serve_both_modules(tmp_path, device):
    network, tracer = Transformer(layers=1), MemoryTracerCallback()
    trace = fit(tmp_path, network, torch.randint(300, (2, 8), device=device), tracer=tracer)
    assert trace["kinds"]["parameters"] == sum(row["parameter_bytes"] for row in trace["modules"])
    assert trace["kinds"]["parameters"] == trace["kinds"]["gradients"] == parameter_bytes(network)
    assert rows(trace)["network.head"]["parameter_bytes"] == 0
    # Embedding, attention, norm, two linears, norm and head, then the same backwards.
    assert tracer.stats.param_used_step("network.head.weight") == [0, 6, 7, 13]
    assert tracer.stats.param_used_step("network.blocks.0.self_attn.out_proj.weight") == [1, 12]


def test_a_shared_module_adds_up_its_calls(tmp_path, batch):
    layer = nn.Linear(8, 8)
    trace = fit(tmp_path, nn.Sequential(layer, layer, layer), batch)
    assert backward_order(trace) == ["network.0"] * 3
    assert rows(trace)["network.0"]["parameter_bytes"] == trace["kinds"]["parameters"] == 4 * 72
    assert rows(trace)["network.0"]["activation_bytes"] == 3 * batch.nbytes


def test_frozen_modules_have_no_gradients_state_or_backward(tmp_path, batch):
    network = mlp(8, 16, 4)
    network[0].requires_grad_(False)
    trace = fit(tmp_path, Task(network, torch.optim.Adam), batch)
    assert trace["kinds"]["parameters"] == parameter_bytes(network)
    assert trace["kinds"]["gradients"] == parameter_bytes(network[2])
    assert trace["kinds"]["optimizer"] == pytest.approx(2 * parameter_bytes(network[2]), abs=8)
    assert backward_order(trace) == ["network.2"]


def test_lazy_modules_that_are_built_in_the_traced_step(tmp_path, batch):
    network = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d())
    trace = fit(tmp_path, network, batch, batches=1)
    assert trace["kinds"]["parameters"] == trace["kinds"]["gradients"] == 4 * (8 * 16 + 16 + 2 * 16)
    assert trace["events"]["model_data_bytes"][0] == 0
    assert (rows(trace)["network.0"]["class"], rows(trace)["network.0"]["parameter_bytes"]) == ("Linear", 4 * 144)


def test_a_gradient_penalty_is_a_backward_inside_forward(tmp_path, batch):
    class Penalised(Task):
        def loss(self, batch):
            x = batch.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.network(x).sum(), x, create_graph=True)
            return slope.square().mean() + self.network(x).mean()

    network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    trace = fit(tmp_path, Penalised(network), batch)
    phases = [event.split()[1] for event in course(trace) if event.startswith("before") and "network" not in event]
    assert phases == ["forward", "backward", "forward", "backward", "optimizer"]
    assert trace["kinds"]["gradients"] == parameter_bytes(network)


def test_a_module_that_differentiates_inside_its_forward(tmp_path, batch):
    class Force(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy, self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 8)

        def forward(self, x):
            x = x.clone().requires_grad_()
            return self.head(torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0])

    events = course(fit(tmp_path, Force(), batch))
    order = ["after forward network.energy", "before backward network.energy.1", "before forward network.head"]
    positions = [events.index(event) for event in [*order, "after forward network"]]
    assert positions == sorted(positions)


def test_function_transforms(tmp_path, batch):
    class Mapped(Task):
        def loss(self, batch):
            return torch.func.vmap(torch.func.grad(lambda x: self.network(x).square().sum()))(batch).square().mean()

    task = Mapped()
    assert fit(tmp_path, task, batch)["kinds"]["parameters"] == parameter_bytes(task)


class Opaque(torch.Tensor):
    """A wrapper subclass that does not say what it wraps."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return args[0]


def test_a_wrapper_subclass_is_not_taken_for_memory(tmp_path, batch):
    task = Task()

    def add_buffer(index):
        task._buffers["opaque"] = torch.Tensor._make_wrapper_subclass(Opaque, (1000, 1000), device=batch.device)

    trace = fit(tmp_path, task, batch, before=[At(add_buffer)], after=[At(end=lambda index: task._buffers.clear())])
    assert trace["kinds"]["buffers"] == 0


def test_a_teacher_in_inference_mode(tmp_path):
    class Teacher(nn.Module):
        def forward(self, x):
            with torch.inference_mode():
                x.expand(1000, 4, 8).contiguous()  # Here torch calls this copy a view.
            return x

    tracer = MemoryTracerCallback(profile_cpu=True)
    trace = fit(tmp_path, nn.Sequential(Teacher(), nn.Linear(8, 4)), torch.randn(4, 8), tracer=tracer)
    assert rows(trace)["network.0"]["rise_bytes"] == 1000 * 4 * 8 * 4


def test_sparse_gradients_count_their_indices_and_values(tmp_path):
    class Lookup(nn.Embedding):
        def forward(self, rows):
            return super().forward(rows.clone())  # Or the gradient's indices would be the batch itself.

    trace = fit(tmp_path, Lookup(10_000, 16, sparse=True), torch.arange(6))
    assert trace["at_end"]["gradients"] == 6 * 8 + 6 * 16 * 4


def test_several_optimizers_under_manual_optimization(tmp_path, batch):
    class Adversaries(Task):
        def __init__(self):
            super().__init__(nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 1)]))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.manual_backward(self.network[1](self.network[0](batch)).square().mean())
                optimizer.step()
                self.zero_grad()

        def configure_optimizers(self):
            first, second = (layer.parameters() for layer in self.network)
            return torch.optim.Adam(first), torch.optim.SGD(second, lr=0.1, momentum=0.9)

    trace = fit(tmp_path, Adversaries(), batch)
    phases = [event.split()[1] for event in course(trace) if event.startswith("before") and "network" not in event]
    assert phases == ["forward", "backward", "optimizer"] * 2
    assert trace["kinds"]["optimizer"] == pytest.approx(2 * 4 * 72 + 4 * 9, abs=8)
    assert trace["kinds"]["gradients"] == 4 * (72 + 9)
    assert trace["step"] == 2


def test_backward_and_step_called_without_lightning(tmp_path, batch):
    class Bare(Task):
        def training_step(self, batch, batch_idx):
            self.loss(batch).backward()
            self.optimizers(use_pl_optimizer=False).step()
            self.zero_grad()

    task = Bare()
    task.automatic_optimization = False
    trace = fit(tmp_path, task, batch)
    assert backward_order(trace) == ["network.2", "network.1", "network.0"]
    assert trace["kinds"]["gradients"] == parameter_bytes(task)


def test_an_optimizer_with_many_closures(tmp_path):
    task = Task(optimizer=lambda parameters, lr: torch.optim.LBFGS(parameters, lr=lr, max_iter=3))
    trace = fit(tmp_path, task, torch.randn(4, 8))
    assert course(trace).count("before backward network.0") == 3
    assert trace["kinds"]["optimizer"] > 4 * parameter_bytes(task)


def test_a_step_that_calls_no_module(tmp_path, batch):
    class Functional(Task):
        def __init__(self):
            super().__init__(nn.ParameterList([torch.ones(8, 100)]))

        def loss(self, batch):
            return (batch @ self.network[0]).square().mean()

    tracer = MemoryTracerCallback()
    trace = fit(tmp_path, Functional(), batch, tracer=tracer)
    assert rows(trace)["Functional"]["activation_bytes"] == pytest.approx(
        4 * 100 * 4 + DIVISOR_BYTES[batch.device.type], abs=16
    )
    assert tracer.stats.param_used_step("network.0") == [0, 1]


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_step_that_returns_none(tmp_path, batch):
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            self.loss(batch)

    trace = fit(tmp_path, Skipping(), batch)
    assert trace["kinds"]["gradients"] == trace["kinds"]["activations"] == 0
    assert backward_order(trace) == []


def test_an_error_that_the_step_catches(tmp_path, batch):
    class Retrying(Task):
        def loss(self, batch):
            with pytest.raises(RuntimeError, match="shapes"):
                self.network(batch[:, :3])
            return super().loss(batch)

    trace = fit(tmp_path, Retrying(), batch)
    assert course(trace).count("after forward network.0") == 2
    assert backward_order(trace) == ["network.2", "network.1", "network.0"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module(tmp_path):
    network = nn.Sequential(torch.jit.script(mlp(8, 16, 8)), nn.Linear(8, 4))
    tracer = MemoryTracerCallback()
    trace = fit(tmp_path, network, torch.randn(4, 8), tracer=tracer)
    assert trace["kinds"]["parameters"] == trace["kinds"]["gradients"] == parameter_bytes(network)
    assert len(tracer.stats.param_order()) == 6


def test_another_thread_that_runs_the_model_is_not_part_of_the_step(tmp_path):
    class Threaded(Task):
        def loss(self, batch):
            thread = threading.Thread(target=self.network, args=(batch,))
            thread.start()
            thread.join()
            return super().loss(batch)

    assert course(fit(tmp_path, Threaded(), torch.randn(4, 8))).count("before forward network") == 1


def test_copies_made_in_a_traced_step_keep_nothing_of_ours(tmp_path):
    task, copies, saved = Task(), [], io.BytesIO()

    def copy_and_save(index):
        if index == 2:
            assert attached(task)
            copies.append(copy.deepcopy(task.network))
            copies[0](torch.randn(4, 8))
            torch.save(task.network, saved)

    trace = fit(tmp_path, task, torch.randn(4, 8), after=[At(copy_and_save)])
    assert course(trace).count("before forward network") == 1
    assert attached(copies[0]) == attached(task) == 0
    saved.seek(0)
    assert torch.load(saved, weights_only=False)(torch.randn(4, 8)).shape == (4, 4)
    assert b"lightning_gpustats._" not in saved.getvalue()


def test_validation_between_the_batches_of_a_traced_step(tmp_path, batch):
    task, tracer, seen = Task(), MemoryTracerCallback(warmup=0), []
    task.on_validation_batch_start = lambda *_: seen.append(attached(task))
    options = {"accumulate_grad_batches": 2, "val_check_interval": 1, "accelerator": batch.device.type}
    make_trainer(tmp_path, [tracer], **options).fit(task, Repeat(batch, 2), Repeat(batch, 1))
    assert seen == [0, 0]
    assert tracer.stats.param_used_step("network.0.weight") == [0, 3, 4, 7]


@pytest.mark.slow
def test_a_hugging_face_model(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    network = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))

    class Language(Task):
        def loss(self, batch):
            return self.network(**batch, use_cache=False).loss

    tokens = torch.randint(100, (2, 16), device=device)
    trace = fit(tmp_path, Language(network), {"input_ids": tokens, "labels": tokens}, accelerator=device)
    assert trace["batch_shapes"] == {"input_ids": [2, 16], "labels": [2, 16]}
    assert trace["kinds"]["gradients"] == parameter_bytes(network)
    layers = [name for name in backward_order(trace) if rows(trace)[name]["class"] == "LlamaDecoderLayer"]
    assert layers == ["network.model.layers.1", "network.model.layers.0"]
    assert rows(trace)["network.model.layers.0.mlp.up_proj"]["activation_bytes"] == 2 * 16 * 64 * 4
