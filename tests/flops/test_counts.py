"""Counts against closed forms, on a CPU and on CUDA."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend

from lightning_gpustats import MFUMonitor
from tests.flops import cases
from tests.flops.cases import CASES, Case
from tests.flops.models import GPT, FirstOutput, Orthogonalising, ids, mlp, mlp_flops
from tests.flops.running import fit, fit_case
from tests.support import Repeat, Task, make_trainer

FROM_LIBRARIES = ("Hugging Face", "torchvision")
RECURRENT = ["LSTM", "LSTM, bidirectional", "GRU"]
# Routing reads values, and the simulator computes none.
DATA_DEPENDENT = ["Mixture of experts", "Hugging Face Mixtral"]
CUDA_BACKENDS = [
    SDPBackend.MATH,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    pytest.param(SDPBackend.CUDNN_ATTENTION, marks=pytest.mark.physical),
]


def assert_counted(name, messages, **options):
    case = CASES[name]()
    run = fit_case(case, **options)
    assert run.flops == [pytest.approx(case.flops, rel=0.003 if name in RECURRENT else 0.001)]
    assert run.description["uncounted_operators"] == []
    assert not messages.warnings


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_lstm_counts_only_the_gradients_that_are_wanted(is_frozen):
    lstm = FirstOutput(nn.LSTM(200, 16, batch_first=True).requires_grad_(not is_frozen))
    network = nn.Sequential(nn.Linear(200, 200), lstm) if is_frozen else lstm

    run = fit(Task(network), Repeat(torch.randn(2, 64, 200), 5))

    on_inputs, on_state, linear = (2 * 2 * 64 * weights for weights in (4 * 16 * 200, 4 * 16 * 16, 200 * 200))
    expected = 2 * (linear + on_inputs + on_state) if is_frozen else 2 * on_inputs + 3 * on_state
    assert run.flops == [pytest.approx(expected, rel=0.003)]


def hardware_over_model(run):
    return run.values("flops/hfu")[0] / run.values("flops/mfu")[0]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow) if name.startswith(FROM_LIBRARIES) else name for name in CASES],
)
def test_count_matches_closed_form(name, messages):
    assert_counted(name, messages)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in CASES if name not in DATA_DEPENDENT and "fused" not in name])
def test_count_matches_closed_form_on_cuda(name, messages):
    assert_counted(name, messages, accelerator="cuda")


@pytest.mark.physical
@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_routing_on_a_real_card(name, messages):
    assert_counted(name, messages, accelerator="cuda")


#: Each with a part of the name of the operator that shows cuDNN at work.
CUDNN_CASES = {
    "attention": (partial(cases.gpt, backend=SDPBackend.CUDNN_ATTENTION), "cudnn_attention_backward"),
    "grouped convolution": (CASES["Grouped convolution"], "cudnn_convolution"),
    "depthwise convolution": (CASES["Depthwise convolution"], "cudnn_convolution"),
    "transposed convolution": (CASES["Transposed convolution"], "cudnn_convolution_transpose"),
    **{name: (CASES[name], "_cudnn_rnn_backward") for name in RECURRENT},
}


@pytest.mark.physical
@pytest.mark.parametrize("name", CUDNN_CASES)
def test_cudnn_kernels_are_counted_and_give_the_same_weights(name, messages):
    build, operator = CUDNN_CASES[name]
    options = {"accelerator": "cuda", "precision": "bf16-mixed" if name == "attention" else "32-true"}
    torch.manual_seed(0)
    plain = build()
    watched = plain._replace(module=copy.deepcopy(plain.module))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        fit_case(plain, MFUMonitor(flops_per_batch=1), **options)
    assert any(operator in event.name for event in profiler.events())
    run = fit_case(watched, **options)
    assert run.flops == [pytest.approx(plain.flops, rel=0.003)]
    assert run.description["uncounted_operators"] == []
    assert not messages.warnings
    # Some of cuDNN's backward kernels add in no fixed order, so two plain runs differ in their last bits too.
    torch.testing.assert_close(watched.module.state_dict(), plain.module.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("causal_attention", ["full", "half"])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("backend", CUDA_BACKENDS, ids=lambda backend: backend.name)
def test_each_cuda_attention_back_end(backend, kv_heads, causal_attention):
    case = cases.gpt(backend=backend, kv_heads=kv_heads)
    skipped = 1.5 * case.module.network.attention_flops(2, 48) if causal_attention == "half" else 0
    run = fit_case(case, MFUMonitor(causal_attention=causal_attention), accelerator="cuda", precision="bf16-mixed")
    assert run.flops == [pytest.approx(case.flops - skipped, rel=1e-9)]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], ids=lambda backend: backend.name)
def test_half_halves_only_causal_attention(backend, causal, reentrant):
    case = cases.gpt(backend=backend, causal=causal, reentrant=reentrant)
    skipped = 1.5 * case.module.network.attention_flops(2, 48) if causal else 0
    assert fit_case(case, MFUMonitor(causal_attention="half")).flops == [pytest.approx(case.flops - skipped, rel=1e-9)]


def test_hfu_equals_mfu_without_recomputation():
    run = fit_case(cases.gpt(backend=SDPBackend.MATH), MFUMonitor(peak_tflops=100, keys="all"))
    assert hardware_over_model(run) == 1


def test_hfu_adds_the_scores_that_fused_attention_recomputes():
    case = cases.gpt(backend=SDPBackend.FLASH_ATTENTION)
    scores = case.module.network.attention_flops(2, 48) / 2
    assert hardware_over_model(fit_case(case, MFUMonitor(peak_tflops=100, keys="all"))) == pytest.approx(
        1 + scores / case.flops
    )


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_hfu_adds_checkpointed_blocks(reentrant, accelerator):
    case = cases.gpt(backend=SDPBackend.MATH, reentrant=reentrant)
    again = case.module.network.block_flops(2, 48)
    if not reentrant:  # It stops once the inputs of each block's last matmul are saved.
        again -= 2 * (2 * 96 * 256 * 64)
    run = fit_case(case, MFUMonitor(peak_tflops=100, keys="all"), accelerator=accelerator)
    assert hardware_over_model(run) == pytest.approx(1 + again / case.flops)


class CheckpointedFunction(Task):
    def __init__(self, reentrant):
        super().__init__(nn.Linear(8, 32))
        self.weight = nn.Parameter(torch.randn(32, 32))
        self.reentrant = reentrant

    def loss(self, batch):
        layer = lambda x: (x @ self.weight).sin()  # noqa: E731
        return torch.utils.checkpoint.checkpoint(layer, self.network(batch), use_reentrant=self.reentrant).mean()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_that_calls_no_module(reentrant):
    flops = mlp_flops(4, 8, 32, 32)
    run = fit_case(
        Case(CheckpointedFunction(reentrant), torch.randn(4, 8), flops), MFUMonitor(peak_tflops=100, keys="all")
    )
    assert run.flops == [flops]
    assert hardware_over_model(run) == pytest.approx(1 + 2 * 4 * 32 * 32 / flops)


class Recomputing(torch.autograd.Function):
    """A checkpoint as libraries write their own, under a name that gives nothing away."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_another_librarys_checkpoint(accelerator):
    class Checkpointing(Task):
        def loss(self, batch):
            return Recomputing.apply(self.network[1:], self.network[0](batch)).mean()

    flops = mlp_flops(4, 8, 32, 32)
    case = Case(Checkpointing(mlp(8, 32, 32)), torch.randn(4, 8), flops)
    run = fit_case(case, MFUMonitor(peak_tflops=100, keys="all"), accelerator=accelerator)
    assert run.flops == [flops]
    assert hardware_over_model(run) == pytest.approx(1 + 2 * 4 * 32 * 32 / flops)


def test_an_optimizer_that_is_stepped_by_a_hook_in_backward_is_left_out():
    def step_early(weight):
        Orthogonalising([weight], lr=0.01).step(lambda: None)

    module = Task(mlp(8, 16, 4))
    module.network[0].weight.register_post_accumulate_grad_hook(step_early)
    assert fit(module, Repeat(torch.randn(4, 8), 5)).flops == [mlp_flops(4, 8, 16, 4)]


def test_every_closure_of_lbfgs_counts_and_its_own_matmuls_do_not():
    class Counting(Task):
        closures = 0

        def loss(self, batch):
            self.closures += 1
            return super().loss(batch)

    module = Counting(mlp(24, 64, 10), partial(torch.optim.LBFGS, max_iter=4))
    run = fit(module, Repeat(torch.randn(8, 24), 3), log_every_n_steps=3)
    assert module.closures > 6
    assert run.flops == [pytest.approx(mlp_flops(8, 24, 64, 10) * module.closures / 3)]


def test_matmuls_on_another_kind_of_device_are_left_out():
    class AlsoOnMeta(Task):
        def loss(self, batch):
            torch.ones(64, 64, device="meta") @ torch.ones(64, 64, device="meta")
            return super().loss(batch)

    assert fit(AlsoOnMeta(), Repeat(torch.randn(4, 8), 5)).flops == [mlp_flops(4, 8, 16, 4)]


def test_autocast_is_seen_in_the_dtypes():
    class PartlyAutocast(Task):
        def loss(self, batch):
            with torch.autocast("cpu", torch.bfloat16):
                hidden = self.network[0](batch)
            return self.network[2](hidden.float()).mean()

    run = fit(PartlyAutocast(mlp(8, 16, 4)), Repeat(torch.randn(4, 8), 5))
    first, second = 2 * (2 * 4 * 8 * 16), 3 * (2 * 4 * 16 * 4)
    shares = {"bf16": first / (first + second), "fp32": second / (first + second)}
    assert run.description["share_by_dtype"] == pytest.approx(shares)


def trained_weights(build, callbacks, folder):
    torch.manual_seed(0)
    case = build()
    make_trainer(folder, callbacks).fit(case.module, Repeat(case.batch, 6))
    return case.module.state_dict(), torch.get_rng_state()


def _noisy_cnn():
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Mish(),
        nn.Dropout(),
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
    ]
    return Case(Task(nn.Sequential(*layers, nn.Conv2d(8, 4, 3)), torch.optim.AdamW), torch.randn(4, 3, 8, 8), 0)


class _Products(nn.Module):
    """Torch has a second formula for these gradients, which it uses under a dispatch mode."""

    def forward(self, x):
        x = 1 + x / 10
        return x.prod(-1) + x.prod() + x.cumprod(-1).sum(-1) + torch.linalg.det(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Case(Task(nn.Sequential(nn.Linear(8, 8), _Products()), torch.optim.Adam), torch.randn(8, 8), 0),
        _noisy_cnn,
        lambda: Case(Task(GPT(dropout=0.2, reentrant=False), torch.optim.AdamW), ids(2, 16), 0),
        *(
            CASES[name]
            for name in ["Frozen GPT under inference_mode", "TransformerEncoder", "LSTM", "Gradient penalty"]
        ),
    ],
)
def test_weights_and_the_random_stream_are_bit_identical(build, tmp_path):
    plain = trained_weights(build, [], tmp_path / "plain")
    watched = trained_weights(build, [MFUMonitor()], tmp_path / "watched")
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)


@pytest.mark.parametrize("recomputes", [True, False])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_function_that_multiplies_again_in_backward(accelerator, recomputes):
    """The weight is square, so its gradients have the shapes of the forward matmul too."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, weight):
            ctx.save_for_backward(inputs, weight, result := (inputs @ weight.T).tanh())
            return result

        @staticmethod
        def backward(ctx, gradient):
            inputs, weight, result = ctx.saved_tensors
            gradient = gradient * (1 - ((inputs @ weight.T).tanh() if recomputes else result).square())
            return gradient @ weight, gradient.T @ inputs

    class Fusing(Task):
        def loss(self, batch):
            return Fused.apply(batch.clone().requires_grad_(), self.network.weight).sum()

    monitor = MFUMonitor(peak_tflops=1, keys="all")
    run = fit(Fusing(nn.Linear(8, 8)), Repeat(torch.ones(8, 8), 3), monitor, accelerator=accelerator)

    assert run.flops == [3 * 2 * 8**3]
    assert hardware_over_model(run) == pytest.approx(4 / 3 if recomputes else 1)
