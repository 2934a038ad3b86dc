"""Operators with no formula, registering one, and what counting leaves behind when a step goes wrong."""

from typing import Sequence  # noqa: UP035 (torch 2.5 knows no other)

import lightning.pytorch as pl
import pytest
import torch
from markupsafe import _speedups
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from lightning_gpustats import MFUMonitor, register_flop_formula
from lightning_gpustats._flops import formulas
from tests.flops.models import mlp_flops
from tests.flops.running import fit, read_run
from tests.support import Task, is_observing, loader, make_trainer

FLOPS = mlp_flops(4, 8, 16, 4)


@torch.library.custom_op("flops_test::mix", mutates_args=())
def mix(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """NumPy stands in for a kernel of the user's own."""
    return torch.from_numpy(left.numpy() @ right.numpy())


@torch.library.custom_op("flops_test::squash", mutates_args=())
def squash(values: torch.Tensor) -> torch.Tensor:
    return values.tanh()


class WithKernels(Task):
    def loss(self, batch):
        return super().loss(squash(mix(batch[0], torch.eye(8))))


def test_a_heavy_operator_with_no_formula_is_named_once(messages):
    run = fit(WithKernels(), loader(20))
    assert run.description["uncounted_operators"] == ["flops_test::mix"]
    assert len(messages.warnings) == len(messages.containing("No FLOP formula for flops_test::mix.")) == 1
    assert run.flops == 4 * [FLOPS]


@pytest.mark.parametrize(
    "operator", [mix, "flops_test::mix", torch.ops.flops_test.mix, torch.ops.flops_test.mix.default], ids=repr
)
def test_a_registered_formula_is_used(operator, messages):
    register_flop_formula(operator, lambda left, right: 2 * left.numel() * right.shape[1])
    assert fit(WithKernels(), loader(5)).flops == [FLOPS + 2 * 4 * 8 * 8]
    assert not messages.warnings


@torch.library.custom_op("flops_test::scaled", mutates_args=())
def scaled(
    x: torch.Tensor, sizes: Sequence[int], dtype: torch.dtype, eps: float = 1e-8, *, name: str = "a"
) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((0.5,), {}), ((), {"name": 'say "b"'})])
def test_a_formula_gets_the_arguments_that_the_operator_got(args, kwargs):
    calls = []
    register_flop_formula(scaled, lambda x, *args, **kwargs: calls.append((x.shape, x.dtype, args, kwargs)) or 7)

    class Scaling(Task):
        def loss(self, batch):
            return super().loss(scaled(batch[0], [2, 3], torch.bfloat16, *args, **kwargs))

    assert fit(Scaling(), loader(5)).flops == [FLOPS + 7]
    assert calls[0] == ((4, 8), torch.float32, ([2, 3], torch.bfloat16, *args), kwargs)


@torch.library.custom_op("flops_test::wrapped", mutates_args=())
def wrapped(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


def test_a_custom_operator_that_calls_torchs_matmuls_needs_no_formula(messages):
    class Wrapping(Task):
        def loss(self, batch):
            return super().loss(wrapped(batch[0], torch.eye(8)))

    assert fit(Wrapping(), loader(5)).flops == [FLOPS + 2 * 4 * 8 * 8]
    assert not messages.warnings


def test_a_registered_formula_replaces_ours():
    register_flop_formula(torch.ops.aten.addmm, lambda *args: 0)
    assert fit(Task(), loader(5)).flops == [FLOPS - 2 * 4 * (8 * 16 + 16 * 4)]


def test_a_formula_given_to_torchs_counter_is_used():
    torch.utils.flop_counter.register_flop_formula(torch.ops.flops_test.mix)(lambda left, right, out_shape: 1000)
    try:
        assert fit(WithKernels(), loader(5)).flops == [FLOPS + 1000]
    finally:
        del flop_registry[torch.ops.flops_test.mix]


@pytest.mark.parametrize(("formula", "fault"), [(lambda: 1, "raised TypeError"), (lambda *args: -1, "returned -1")])
def test_a_faulty_formula_is_named_and_training_goes_on(formula, fault, messages):
    register_flop_formula(mix, formula)
    run = fit(WithKernels(), loader(10))
    assert run.flops == [FLOPS, FLOPS]
    assert run.description["uncounted_operators"] == ["flops_test::mix"]
    assert len(messages.warnings) == len(messages.containing(f"its FLOP formula {fault}")) == 1


@pytest.mark.parametrize(
    ("operator", "formula", "error", "cause"),
    [(torch.mm, len, TypeError, "operator"), ("mix", len, ValueError, "operator"), (mix, 5, TypeError, "formula")],
)
def test_bad_registrations(operator, formula, error, cause):
    with pytest.raises(error, match=f"^{cause} must"):
        register_flop_formula(operator, formula)


class DirectKernel(torch.autograd.Function):
    """NumPy stands in for a Triton kernel: it too fills a tensor out of the dispatcher's sight."""

    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        result = torch.empty_like(gradient)
        result.numpy()[:] = gradient.numpy()
        return result


class PlainFunction(DirectKernel):
    @staticmethod
    def backward(ctx, gradient):
        result = torch.empty_like(gradient)
        result[:2], result[2:] = gradient[:2], gradient[2:]
        return result


def _through_an_extension(gradient):
    _speedups._escape_inner("")  # Any compiled module stands in for one of CUDA kernels.
    return gradient


class ExtensionKernel(DirectKernel):
    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        return _through_an_extension(gradient)

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, values):
        return values.clone()


@pytest.mark.parametrize(
    ("function", "named"),
    [(DirectKernel, ["DirectKernel"]), (ExtensionKernel, ["ExtensionKernel"]), (PlainFunction, [])],
)
def test_a_function_that_launches_its_own_kernels_is_named(function, named):
    class Applying(Task):
        def loss(self, batch):
            return function.apply(self.network(batch[0])).square().mean()

    assert fit(Applying(), loader(5)).description["uncounted_operators"] == named


@pytest.mark.cuda
@pytest.mark.parametrize(("function", "named"), [("Squaring", ["Squaring", "_square"]), ("Doubling", [])])
def test_a_function_with_a_triton_kernel_is_named_if_that_multiplies(function, named):
    from tests.flops import triton_kernel

    class Applying(Task):
        def loss(self, batch):
            return getattr(triton_kernel, function).apply(self.network(batch[0])).square().mean()

    assert fit(Applying(), loader(5), accelerator="cuda").description["uncounted_operators"] == named


@pytest.mark.cuda
@pytest.mark.parametrize(("launch", "named"), [("squared", ["_square"]), ("_doubled", [])])
def test_a_triton_kernel_outside_any_graph_is_named_if_it_multiplies(launch, named):
    from tests.flops import triton_kernel

    class Launching(Task):
        def loss(self, batch):
            getattr(triton_kernel, launch)(torch.ones(16, 16, device="cuda"))
            return super().loss(batch)

    assert fit(Launching(), loader(5), accelerator="cuda").description["uncounted_operators"] == named


# This must outlive its test. Once a library has been collected, torch 2.8 and 2.10 can no longer import Inductor.
LATE_LIBRARY = torch.library.Library("flops_late", "DEF")


def test_an_operator_that_is_defined_in_the_counted_step_is_not_missed():
    class Importing(Task):
        def loss(self, batch):
            if not self.global_step:
                LATE_LIBRARY.define("mix(Tensor left, Tensor right) -> Tensor")
                LATE_LIBRARY.impl("mix", lambda left, right: left.clone(), "CPU")
            return super().loss(torch.ops.flops_late.mix(batch[0], batch[0]))

    register_flop_formula("flops_late::mix", lambda left, right: 1000)
    assert fit(Importing(), loader(3), log_every_n_steps=3).flops == [FLOPS + 1000]


def test_zero_is_never_logged(messages):
    run = fit(Task(nn.LayerNorm(8)), loader(10), MFUMonitor(peak_tflops=1, keys="all"))
    assert not [key for key in run.curves if key.startswith("flops/")]
    assert "throughput/samples_per_s" in run.curves
    assert len(messages.warnings) == len(messages.containing("ran no matmul")) == 1


@pytest.mark.plants_failure
def test_an_error_of_ours_in_the_users_step_costs_only_the_flops(messages, monkeypatch):
    monkeypatch.setitem(formulas.FORMULAS, "aten::mm", lambda call, result: 1 / 0)
    run = fit(Task(), loader(20))
    assert len(run.curves["loss"]) == len(run.curves["throughput/samples_per_s"]) == 4
    assert "flops/per_batch" not in run.curves
    assert len(messages.warnings) == len(messages.containing("FLOP counting failed and is off")) == 1


@pytest.mark.parametrize("hook", ["training_step", "on_after_backward", "on_before_optimizer_step"])
def test_an_exception_in_a_counted_step_passes_through_and_leaves_no_observer(hook, tmp_path):
    module = Task()

    def fail(*args, **kwargs):
        if module.global_step == 3:
            torch.ones(2, 3) @ torch.ones(2, 3)
        return getattr(Task, hook)(module, *args, **kwargs)

    setattr(module, hook, fail)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        make_trainer(tmp_path, [MFUMonitor()]).fit(module, loader())
    assert not is_observing()
    assert read_run(tmp_path).flops == [FLOPS]


def test_a_counted_step_that_is_skipped_leaves_no_observer():
    class Skipping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if self.current_epoch < 2 else None

        def on_train_epoch_start(self):
            assert not is_observing()

    assert set(fit(Skipping(), loader(), max_epochs=3).flops) == {FLOPS}


@pytest.mark.parametrize("ours_first", [True, False])
def test_another_callbacks_mode_is_left_working(ours_first, tmp_path):
    class Theirs(pl.Callback):
        def __init__(self):
            self.counts = []

        def on_train_batch_start(self, *_):
            self.counter = FlopCounterMode(display=False).__enter__()

        def on_train_batch_end(self, *_):
            self.counter.__exit__(None, None, None)
            self.counts.append(self.counter.get_total_flops())

    theirs = Theirs()
    make_trainer(tmp_path, [MFUMonitor(), theirs][:: 1 if ours_first else -1]).fit(Task(), loader(5))
    assert not is_observing()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert theirs.counts == 5 * [FLOPS]
    assert read_run(tmp_path).flops == [FLOPS]
