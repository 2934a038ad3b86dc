"""Steps that are awkward to watch give the same weights, bit for bit, as with no callback."""

import pytest
import torch
from torch import nn

from tests.watching.running import BATCH, assert_same_weights, logged

torch.library.define("watching::bare", "(Tensor x) -> Tensor")
torch.library.impl("watching::bare", "default", lambda x: x.tanh())


@torch.library.custom_op("watching::product", mutates_args=())
def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


torch.library.define("watching::slope", "(Tensor x) -> Tensor")
torch.library.impl("watching::slope", "CompositeImplicitAutograd", torch.func.grad(lambda x: x.sin().sum()))


class Sub(torch.Tensor):
    pass


def as_complex(x):
    return torch.complex(x[0].float(), x[1].float())


def in_inference_mode(function):
    def run(layer, x):
        with torch.inference_mode():
            result = function(layer.eval(), x)
        return result.clone()

    return run


def of_input(function):
    return nn.Identity, lambda _, x: function(x)


MASK = torch.arange(256).view(4, 8, 8) % 3 == 0
CASES = {
    "operator with no autograd formula": of_input(torch.ops.watching.bare),
    "torch.func inside an operator": of_input(lambda x: torch.ops.watching.slope(x.detach())),
    "custom operator": of_input(lambda x: product(x.detach(), x[0].detach().float())),
    "tensor subclass": of_input(lambda x: Sub(x).as_subclass(torch.Tensor)),
    "GRU teacher": (lambda: nn.GRU(8, 8), in_inference_mode(lambda layer, x: layer(x)[0])),
    "bilinear": (lambda: nn.Bilinear(8, 8, 4), lambda layer, x: layer(x.float(), x.float())),
    "complex pseudo-inverse": of_input(lambda x: torch.linalg.pinv(as_complex(x)).abs()),
    "pseudo-inverse": of_input(lambda x: torch.linalg.pinv(x.detach().float())),
    "distances": of_input(lambda x: torch.cdist(x.flatten(0, 1), x.flatten(0, 1) + 1)),
    "learnt fill value": of_input(lambda x: x.masked_fill(MASK, x[0, 0, 0]) * 7),
    "eigenvalues": of_input(lambda x: torch.linalg.eigvalsh((x.mT @ x).detach().float())),
    "singular values": of_input(lambda x: torch.linalg.svdvals(x.detach().float())),
    "tied quantile": of_input(lambda x: x.float().relu().quantile(0.3, dim=-1)),
    "products of elements": of_input(lambda x: (1 + x.float() / 9).prod(-1) + torch.linalg.det(x.float())[:, None]),
}


class Network(nn.Module):
    def __init__(self, make_layer, function):
        super().__init__()
        self.first, self.layer, self.function = nn.Linear(8, 8), make_layer(), function

    def forward(self, x):
        return self.function(self.layer, self.first(x)).float().sin().mean() + self.first.bias


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", CASES)
def test_weights_are_bit_identical(name, precision, tmp_path):
    batch = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0))
    step, network = lambda module, x: module.network(x), lambda: Network(*CASES[name])
    assert_same_weights(tmp_path, step, network, batch=batch, precision=precision)
    assert logged(tmp_path)
    assert logged(tmp_path, "memory/peak_mib")


def with_parameters(module, transform):
    parameters = dict(module.network.named_parameters())
    return transform(lambda weights, x: torch.func.functional_call(module.network, weights, (x,)).tanh(), parameters)


TRANSFORMS = {
    "vmap": lambda module, x: torch.vmap(module.network)(x),
    "grad": lambda module, x: torch.func.grad(lambda x: module.network(x).sin().sum())(x),
    "per-sample gradients": lambda module, x: with_parameters(
        module, lambda f, weights: torch.vmap(torch.func.grad(lambda w, x: f(w, x).sum()), (None, 0))(weights, x)
    )["weight"],
    "vjp": lambda module, x: torch.func.vjp(module.network, x)[1](x)[0],
    "jvp": lambda module, x: torch.func.jvp(module.network, (x,), (x,))[1],
    "jacrev": lambda module, x: torch.func.jacrev(lambda x: module.network(x).tanh())(x[0]),
    "jacfwd": lambda module, x: torch.func.jacfwd(lambda x: module.network(x).tanh())(x[0]),
    "hessian": lambda module, x: torch.func.hessian(lambda x: module.network(x).tanh().sum())(x[0]),
    "functionalize": lambda module, x: torch.func.functionalize(lambda x: module.network(x).add_(1))(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name, tmp_path, messages):
    assert_same_weights(tmp_path, TRANSFORMS[name])
    assert logged(tmp_path)[0] > 0
    assert not messages.warnings


def test_vmap_counts_every_sample(tmp_path):
    assert_same_weights(tmp_path, TRANSFORMS["vmap"])
    assert logged(tmp_path) == [2 * 2 * BATCH.numel() * 8]
