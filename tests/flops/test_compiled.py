"""torch.compile: the model stays compiled, with no extra compilation, and is counted."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from lightning_gpustats import MemoryTracerCallback, MFUMonitor
from tests.flops.cases import CASES, Case
from tests.flops.models import GAN, GPT, Compilable, LoRA, ids, mlp, mlp_flops
from tests.flops.running import Batches, fit, fit_case, read_run
from tests.support import Repeat, Task, make_trainer

pytestmark = pytest.mark.slow


class Backend:
    """Compiles forward and backward graphs as Inductor does, without generating code, and counts their calls."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self.calls += 1
            return compiled(*args)

        return run


def whole_module(task, **options):
    return torch.compile(task, **options)


def submodule(task, **options):
    task.network = torch.compile(task.network, fullgraph=True, **options)
    return task


def regional(task, **options):
    for block in task.network.blocks:
        block.compile(fullgraph=True, **options)
    return task


def function(task, **options):
    task.loss = torch.compile(task.loss, fullgraph=True, **options)
    return task


def train(folder, compile_it, callbacks, lengths=(16,) * 6, model=None, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    task = Compilable(GPT(width=16, **(model or {})))
    trainer = make_trainer(folder, callbacks, log_every_n_steps=len(lengths))
    trainer.fit(compile_it(task, **options), Batches(ids(2, length) for length in lengths))
    return list(task.parameters())


@pytest.mark.parametrize("compile_it", [whole_module, submodule, regional, function])
def test_it_stays_compiled_with_no_extra_compilation(compile_it, tmp_path, messages):
    plain, watched = Backend(), Backend()
    model = {"layers": 2 if compile_it is regional else 1}  # Regional compilation shares code between the blocks.
    expected = train(tmp_path / "plain", compile_it, [], model=model, backend=plain)
    weights = train(tmp_path, compile_it, [MFUMonitor(), MemoryTracerCallback(warmup=3)], model=model, backend=watched)
    assert (watched.graphs, watched.calls) == (plain.graphs, plain.calls)
    assert plain.calls >= 6
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    run = read_run(tmp_path)
    assert run.flops == [GPT(width=16, **model).flops(2, 16)]
    assert "throughput/train_batches_per_s" in run.curves


def shortened(name):
    """A case without the layers that only repeat earlier ones, since compiling takes as long for each.

    For a torchvision network the reference is then the eager count, which test_counts.py holds to the published figure.
    """
    if name.startswith(("GPT", "Grouped-query", "Hugging Face")):
        return CASES[name](layers=1)
    if name not in ("torchvision ResNet-18", "torchvision MobileNetV2"):
        return CASES[name]()
    whole = CASES[name]().module.network
    if "ResNet" in name:
        stages = [whole.conv1, whole.bn1, whole.relu, whole.maxpool, whole.layer1[0], whole.layer2[0], whole.avgpool]
    else:
        stages = [*whole.features[:4], nn.AdaptiveAvgPool2d(1)]
    network = nn.Sequential(*stages, nn.Flatten(), nn.LazyLinear(10))
    network(images := torch.randn(1, 3, 64, 64))
    return Case(Task(network), images, fit(Task(network), Repeat(images, 1), log_every_n_steps=1).flops[0])


@pytest.mark.parametrize("name", CASES)
def test_count_matches_closed_form_when_compiled(name):
    # Torch cannot differentiate a compiled backward graph.
    case, backend = shortened(name), "eager" if name == "Gradient penalty" else "aot_eager"
    counters.clear()
    for network in case.module.children():
        for part in network if isinstance(network, nn.ModuleList) else [network]:
            part.forward = torch.compile(part.forward, backend=backend)
    run = fit_case(case, steps=6)
    assert counters["frames"]["total"]
    assert run.flops == [pytest.approx(case.flops, rel=0.003)]
    assert run.description["uncounted_operators"] == []


def test_inductor_with_dropout_and_changing_lengths(tmp_path):
    lengths, graphs, weights = (16, 16, 24, 40, 32, 20, 28, 36), [], []
    for folder, callbacks in [(tmp_path, [MFUMonitor()]), (tmp_path / "plain", [])]:
        counters.clear()
        torch.compiler.reset()
        torch.manual_seed(0)
        task = submodule(Task(nn.Sequential(mlp(8, 32, 8), nn.Dropout())))
        make_trainer(folder, callbacks, log_every_n_steps=8).fit(task, Batches(torch.ones(n, 8) for n in lengths))
        graphs.append(counters["stats"]["unique_graphs"])
        weights.append(list(task.parameters()))
    assert graphs == [2, 2]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_run(tmp_path).flops == [pytest.approx(mlp_flops(sum(lengths), 8, 32, 8) / 8)]


@pytest.mark.parametrize("compile_it", [submodule, regional], ids=["checkpoints inside", "checkpoints outside"])
def test_recomputation_in_compiled_code_is_not_model_work(compile_it, tmp_path):
    monitor = MFUMonitor(peak_tflops=100, keys="all")
    train(tmp_path, compile_it, [monitor], model={"reentrant": False}, backend="aot_eager")
    run = read_run(tmp_path)
    assert run.flops == [GPT(width=16).flops(2, 16)]
    assert run.values("flops/hfu")[0] > 1.15 * run.values("flops/mfu")[0]


@pytest.mark.cuda
@pytest.mark.parametrize("graph_safe", [True, False])
def test_attention_with_dropout_in_a_compiled_checkpoint(graph_safe):
    network = GPT(layers=1, dropout=0.1, reentrant=False)
    with torch._functorch.config.patch(graphsafe_rng_functionalization=graph_safe):
        task = submodule(Task(network), backend="aot_eager")
        run = fit(task, Repeat(ids(2, 48), 5), accelerator="cuda", precision="bf16-mixed")
    assert run.flops == [network.flops(2, 48)]
    assert run.description["uncounted_operators"] == []


def test_recomputation_of_frozen_layers_in_compiled_code():
    def flops(reentrant, compiled):
        network = GPT(width=16, reentrant=reentrant).requires_grad_(False)
        for block in network.blocks:
            block.q = LoRA(16, 2)
        task = submodule(Task(network), backend="aot_eager") if compiled else Task(network)
        return fit(task, Repeat(ids(2, 24), 5)).flops

    assert flops(reentrant=False, compiled=True) == flops(reentrant=None, compiled=False)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(lambda x, layer=layer: layer(x).sin(), x, use_reentrant=False)
        return x


class Untransposed(nn.Linear):
    """As GPT-2's layers are."""

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize(
    ("layer", "backend"), [(nn.Linear, "aot_eager"), (nn.Linear, "inductor"), (Untransposed, "aot_eager")]
)
def test_recomputation_in_a_frozen_network_that_has_only_linear_layers(layer, backend):
    frozen = [layer(64, 64).requires_grad_(False) for _ in range(3)]
    network = nn.Sequential(nn.Linear(16, 64), Checkpointed(*frozen))

    run = fit(submodule(Task(network), backend=backend), Repeat(torch.randn(32, 16), 5))

    # The first layer has its weight's gradient, and each frozen one its input's.
    assert run.flops == [2 * 2 * 32 * (16 * 64 + 3 * 64 * 64)]


class Tied(nn.Module):
    """The gradient of the second matmul has the shapes and strides of the first."""

    def __init__(self, hidden=24, width=64):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(hidden, width))

    def forward(self, x):
        return (x @ self.weight.T).sin() @ self.weight


class Copying(torch.autograd.Function):
    """As Inductor's padding does, it copies the weight, so that forward and a gradient have the same strides."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T.contiguous()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


class Padded(nn.Linear):
    def forward(self, x):
        return Copying.apply(x, self.weight)


@pytest.mark.parametrize("layers", [[Padded], [Padded, Untransposed], [Padded, Untransposed, nn.Linear]], ids=len)
def test_the_gradient_of_a_copied_square_weight_is_no_recomputation(layers):
    network = nn.Sequential(nn.Linear(16, 64), *(layer(64, 64, bias=False) for layer in layers))
    run = fit(submodule(Task(network), backend="aot_eager"), Repeat(torch.randn(32, 16), 5))
    assert run.flops == [2 * 32 * (2 * 16 * 64 + 3 * len(layers) * 64 * 64)]


@pytest.mark.cuda
def test_inductors_own_padding_is_no_recomputation():
    network = nn.Sequential(nn.Linear(16, 62), Untransposed(62, 62), nn.Tanh(), Tied(62, 62))
    with torch._inductor.config.patch(force_shape_pad=True):
        run = fit(submodule(Task(network)), Repeat(torch.randn(32, 16), 5), accelerator="cuda")
    assert run.flops == [2 * 32 * (2 * 16 * 64 + 3 * 3 * 64 * 64)]  # Padding rounds 62 up to 64.


def test_the_gradient_of_a_tied_weight_is_no_recomputation():
    run = fit(submodule(Task(Tied()), backend="aot_eager"), Repeat(torch.randn(32, 64), 5))
    assert run.flops == [5 * 2 * 32 * 24 * 64]


class Experts(nn.Module):
    """Splits the rows between two experts, which run in one batched matmul."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 64, 64))

    def forward(self, x):
        return torch.bmm(x.view(2, -1, 64), self.weight).flatten(0, 1)


@pytest.mark.parametrize(("layer", "weights"), [(Experts, 64 * 64), (Tied, 2 * 24 * 64)], ids=["batched", "tied"])
@pytest.mark.parametrize("rows", [24, 32, 64, 128], ids="{} rows".format)  # Some equal a side of a weight.
@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "trained"])
@pytest.mark.parametrize("stack", [Checkpointed, nn.Sequential])
def test_recomputation_with_batched_and_tied_weights(layer, weights, rows, is_frozen, stack):
    network = nn.Sequential(nn.Linear(16, 64), stack(layer(), layer()).requires_grad_(not is_frozen))

    run = fit(submodule(Task(network), backend="aot_eager"), Repeat(torch.randn(rows, 16), 5))

    assert run.flops == [2 * rows * (2 * 16 * 64 + (2 if is_frozen else 3) * 2 * weights)]


class Attending(nn.Module):
    def forward(self, x):
        heads = x.view(1, 1, *x.shape)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads).view_as(x)


class OnTheLeft(nn.Linear):
    def forward(self, x):
        return torch.bmm(self.weight[None], x.T[None])[0].T.contiguous()


@pytest.mark.parametrize("stack", [Checkpointed, nn.Sequential])
def test_fused_attention_hides_no_recomputed_matmul_of_its_own_size(stack):
    network = nn.Sequential(nn.Linear(16, 64), stack(OnTheLeft(64, 64, bias=False), Attending()))
    run = fit(submodule(Task(network), backend="aot_eager"), Repeat(torch.randn(32, 16), 5))
    assert run.flops == [2 * 32 * (2 * 16 * 64 + 3 * 64 * 64 + 3 * 2 * 32 * 64)]


def test_a_compiled_module_with_manual_optimization():
    class Toggling(GAN):  # Torch 2.5 cannot compile these two of Lightning's methods.
        toggle_optimizer = torch.compiler.disable(GAN.toggle_optimizer)
        untoggle_optimizer = torch.compiler.disable(GAN.untoggle_optimizer)

    run = fit(torch.compile(Toggling(), backend="aot_eager"), Repeat(torch.randn(8, 16), 5))
    assert run.flops == [sum(GAN.flops(8))]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.taken, self.other, self.head = mlp(8, 32, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        with torch.no_grad():
            x = torch.cond(x.sum() > 0, self.taken, self.other, (x,))
        return self.head(x)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch runs both branches, to trace them, at every call")
def test_only_the_branch_that_ran_is_counted():
    run = fit(Task(Branching()), Repeat(torch.ones(4, 8), 5))
    assert run.flops == [2 * 2 * 4 * 8 * 32 + mlp_flops(4, 8, 4)]


def test_an_exported_model_with_a_branch():
    class Choice(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x @ x.t() @ x, lambda x: x.sin(), (x,))

    exported = torch.export.export(Choice(), (torch.ones(4, 8),)).module()
    torch.compiler.reset()

    class Using(Task):
        def loss(self, batch):
            return self.network(exported(batch)).mean()

    assert fit(Using(nn.Linear(8, 4)), Repeat(torch.ones(4, 8), 5)).flops == [
        2 * 4 * 8 * 4 + 2 * 4 * 4 * 8 + mlp_flops(4, 8, 4)
    ]


class Flex(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(8, 3 * 16)

    def forward(self, x):
        return flex_attention(*self.projection(x).chunk(3, dim=-1))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    run = fit(Task(Flex()), Repeat(torch.ones(2, 4, 128, 8), 5), accelerator="cuda")
    assert run.flops == [mlp_flops(2 * 4 * 128, 8, 48) + 3 * 4 * 2 * 4 * 128**2 * 16]


@pytest.mark.cuda
def test_kernels_that_inductor_writes_are_named(messages):
    try:
        task = submodule(Task(Flex()))
        run = fit(task, Repeat(torch.ones(2, 4, 128, 8), 5), accelerator="cuda", precision="bf16-mixed")
    finally:
        PyCodeCache.cache_clear()
    assert run.description["uncounted_operators"] == ["Inductor's Triton templates"]
    assert len(messages.containing("No FLOP formula for Inductor's Triton templates")) == 1


@pytest.mark.cuda
def test_the_count_from_before_cuda_graphs_were_recorded_stands():
    task = submodule(Task(mlp(64, 256, 64)), mode="reduce-overhead")
    run = fit(task, Repeat(torch.ones(32, 64), 60), accelerator="cuda", log_every_n_steps=10)
    assert not counters["inductor"]["cudagraph_skips"]
    assert run.flops == 6 * [mlp_flops(32, 64, 256, 64)]
