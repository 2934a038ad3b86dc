"""Training steps with their FLOPs from a closed form or a published figure. The benchmark prints these too."""

from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend

from tests.flops.models import (
    GAN,
    GPT,
    Experts,
    FirstOutput,
    GradientPenalty,
    LoRA,
    Orthogonalising,
    ids,
    mlp,
    mlp_flops,
)
from tests.support import Task


class Case(NamedTuple):
    module: Any
    batch: Any
    flops: float


CASES = {}


def case(name):
    def register(build):
        CASES[name] = build
        return build

    return register


@case("MLP")
def _mlp(optimizer=torch.optim.SGD):
    return Case(Task(mlp(24, 64, 48, 10), optimizer), torch.randn(8, 24), mlp_flops(8, 24, 64, 48, 10))


CASES["MLP, optimizer with matmuls"] = partial(_mlp, Orthogonalising)


def _convolution(groups):
    network = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3, stride=2, padding=1, groups=groups))
    stem, layer = 2 * 2 * 16 * 16 * 3 * 32, 2 * 2 * 8 * 8 * 32 * (32 // groups) * 9
    return Case(Task(network), torch.randn(2, 3, 16, 16), 2 * stem + 3 * layer)


CASES["Grouped convolution"] = partial(_convolution, 4)
CASES["Depthwise convolution"] = partial(_convolution, 32)


@case("Transposed convolution")
def _transposed():
    network = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ConvTranspose2d(16, 24, 4, stride=2, padding=1, groups=2))
    stem, layer = 2 * 2 * 64 * 3 * 16, 2 * 2 * 64 * 16 * 12 * 16
    return Case(Task(network), torch.randn(2, 3, 8, 8), 2 * stem + 3 * layer)


def gpt(**options):
    network = GPT(**options)
    return Case(Task(network), ids(2, 48), network.flops(2, 48))


CASES["GPT, fused attention"] = partial(gpt, backend=SDPBackend.FLASH_ATTENTION)
CASES["GPT, math attention"] = partial(gpt, backend=SDPBackend.MATH)
CASES["Grouped-query attention"] = partial(gpt, kv_heads=2)
CASES["Grouped-query attention, math"] = partial(gpt, kv_heads=2, backend=SDPBackend.MATH)
CASES["GPT, checkpointed"] = partial(gpt, reentrant=False)
CASES["GPT, reentrant checkpoints"] = partial(gpt, reentrant=True)


def _encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 80, batch_first=True)
    forward = 2 * (2 * 3 * 20 * (4 * 32**2 + 2 * 32 * 80) + 4 * 3 * 20**2 * 32)
    return nn.Embedding(96, 32), nn.TransformerEncoder(layer, 2), forward


@case("TransformerEncoder")
def _trained_encoder():
    embedding, encoder, forward = _encoder()
    return Case(Task(nn.Sequential(embedding, encoder)), ids(3, 20), 3 * forward)


class _OnFeatures(Task):
    def __init__(self, backbone, head, context):
        super().__init__(head)
        self.backbone, self.context = backbone.requires_grad_(False), context

    def loss(self, batch):
        with self.context():
            features = self.backbone.eval()(batch)
        return super().loss(features.clone())


@case("Frozen TransformerEncoder, fast path")
def _frozen_encoder():
    embedding, encoder, forward = _encoder()
    module = _OnFeatures(nn.Sequential(embedding, encoder), nn.Linear(32, 8), torch.no_grad)
    return Case(module, ids(3, 20), forward + mlp_flops(60, 32, 8))


@case("Frozen GPT under inference_mode")
def _teacher():
    teacher = GPT()
    module = _OnFeatures(teacher, nn.Linear(96, 8), torch.inference_mode)
    return Case(module, ids(2, 48), teacher.flops(2, 48) / 3 + mlp_flops(96, 96, 8))


@case("MLP, middle layer frozen")
def _frozen():
    network = mlp(24, 64, 48, 10)
    network[2].requires_grad_(False)
    return Case(Task(network), torch.randn(8, 24), mlp_flops(8, 24, 64, 48, 10) - 2 * 8 * 64 * 48)


@case("LoRA")
def _lora():
    base, adapter = 2 * 8 * 64 * 64, 2 * 8 * 64 * 4
    first, later = base + 5 * adapter, 2 * base + 6 * adapter
    return Case(Task(nn.Sequential(*(LoRA(64, 4) for _ in range(3)))), torch.randn(8, 64), first + 2 * later)


@case("Gradient penalty")
def _penalty():
    # Each layer: forward, the slope, the two gradients of forward and the two of the slope. The last layer's slope
    # starts from a constant, which needs none.
    first, last = 2 * 8 * 24 * 64, 2 * 8 * 64 * 10
    return Case(GradientPenalty(mlp(24, 64, 10)), torch.randn(8, 24), 6 * first + 5 * last)


@case("Two optimizers")
def _gan():
    return Case(GAN(), torch.randn(8, 16), sum(GAN.flops(8)))


def recurrent(layer, gates, **options):
    """Backward through time, as usually counted: twice forward. The first state needs no gradient, which is 0.3%."""
    directions = 2 if options.get("bidirectional") else 1
    network = nn.Sequential(nn.Embedding(96, 24), FirstOutput(layer(24, 32, 2, batch_first=True, **options)))
    weights = directions * gates * 32 * ((24 + 32) + (directions * 32 + 32))
    return Case(Task(network), ids(2, 64), 3 * 2 * 2 * 64 * weights)


CASES["LSTM"] = partial(recurrent, nn.LSTM, 4)
CASES["LSTM, bidirectional"] = partial(recurrent, nn.LSTM, 4, bidirectional=True)
CASES["GRU"] = partial(recurrent, nn.GRU, 3)


@case("Mixture of experts")
def _experts():
    network = nn.Sequential(nn.Linear(8, 32), Experts(32, 64, 6))
    routed = 2 * 40 * 32 * 6 + 2 * (2 * 40 * 2 * 32 * 64)
    return Case(Task(network), torch.randn(40, 8), mlp_flops(40, 8, 32) + 3 * routed)


class _Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.both = nn.Linear(8, 12), nn.Linear(8, 20), nn.Bilinear(12, 20, 6)

    def forward(self, x):
        return self.both(self.left(x), self.right(x))


@case("Bilinear")
def _bilinear():
    """A matmul of three operands has three gradients."""
    return Case(Task(_Pair()), torch.randn(5, 8), mlp_flops(5, 8, 32) + 4 * 2 * 5 * 12 * 20 * 6)


def _language_model(name, feed_forward_weights, layers=2, **config):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=96, num_hidden_layers=layers, use_cache=False, **sizes, **config
    )
    network = getattr(transformers, f"{name}ForCausalLM")(config)
    per_token = layers * (2 * 64 * 64 + 2 * 64 * 32 + feed_forward_weights) + 64 * 96
    return Case(Task(FirstOutput(network)), ids(2, 32), 3 * (2 * 64 * per_token + layers * 4 * 2 * 32**2 * 64))


CASES["Hugging Face Llama"] = partial(_language_model, "Llama", 3 * 64 * 96)
CASES["Hugging Face Mixtral"] = partial(
    _language_model, "Mixtral", 64 * 4 + 2 * 3 * 64 * 96, num_local_experts=4, num_experts_per_tok=2
)


@case("Hugging Face GPT-2")
def _gpt2(layers=2):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=layers, n_head=4, bos_token_id=0, eos_token_id=0)
    return Case(Task(FirstOutput(transformers.GPT2LMHeadModel(config))), ids(2, 32), GPT(layers=layers).flops(2, 32))


def _torchvision(name, stem_weights):
    """Torchvision publishes each model's billions of multiply-adds for one image."""
    models = pytest.importorskip("torchvision.models")
    forward = 2e9 * models.get_model_weights(name).DEFAULT.meta["_ops"]
    stem = 2 * 112 * 112 * stem_weights
    return Case(Task(models.get_model(name)), torch.randn(1, 3, 224, 224), 3 * forward - stem)


CASES["torchvision ResNet-18"] = partial(_torchvision, "resnet18", 64 * 3 * 7 * 7)
CASES["torchvision MobileNetV2"] = partial(_torchvision, "mobilenet_v2", 32 * 3 * 3 * 3)


@case("torchvision ViT")
def _vit():
    models = pytest.importorskip("torchvision.models")
    network = models.VisionTransformer(32, 8, num_layers=2, num_heads=4, hidden_dim=32, mlp_dim=80, num_classes=10)
    patches = 2 * 2 * 16 * (3 * 8 * 8) * 32
    encoder = 2 * (2 * 2 * 17 * (4 * 32**2 + 2 * 32 * 80) + 4 * 2 * 17**2 * 32)
    return Case(Task(network), torch.randn(2, 3, 32, 32), 2 * patches + 3 * (encoder + 2 * 2 * 32 * 10))
