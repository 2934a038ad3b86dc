"""Models whose FLOPs have closed forms, and the ways of training them."""

import contextlib
from itertools import pairwise

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.support import Task


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def mlp_flops(batch, *widths):
    """Three matmuls a layer, but the input needs no gradient."""
    layers = [2 * batch * a * b for a, b in pairwise(widths)]
    return 3 * sum(layers) - layers[0]


class Block(nn.Module):
    def __init__(self, width, heads, kv_heads, backend, dropout, causal):
        super().__init__()
        self.heads, self.kv_heads, self.backend, self.dropout, self.causal = heads, kv_heads, backend, dropout, causal
        self.norm = nn.LayerNorm(width)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * kv_heads * width // heads)
        self.out = nn.Linear(width, width)
        self.mlp = mlp(width, 4 * width, width)

    def forward(self, x):
        normed = self.norm(x)
        q = self.q(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k, v = self.kv(normed).unflatten(-1, (2 * self.kv_heads, -1)).transpose(1, 2).chunk(2, dim=1)
        grouped = self.heads != self.kv_heads
        if grouped and self.backend == torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION:
            k, v = (t.repeat_interleave(self.heads // self.kv_heads, dim=1) for t in (k, v))
            grouped = False
        with contextlib.nullcontext() if self.backend is None else sdpa_kernel(self.backend):
            mixed = F.scaled_dot_product_attention(
                q, k, v, is_causal=self.causal, dropout_p=self.dropout, enable_gqa=grouped
            )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """`reentrant` chooses a kind of activation checkpointing for each block; None means none."""

    def __init__(
        self,
        width=64,
        layers=2,
        heads=4,
        kv_heads=4,
        vocabulary=96,
        *,
        backend=None,
        dropout=0.0,
        causal=True,
        reentrant=None,
    ):
        super().__init__()
        self.width, self.kv_width, self.vocabulary = width, kv_heads * width // heads, vocabulary
        self.reentrant = reentrant
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads, backend, dropout, causal) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)

    def attention_flops(self, batch, length):
        """Forward, in all blocks: the scores and the mixing."""
        return len(self.blocks) * 4 * batch * length**2 * self.width

    def block_flops(self, batch, length):
        """Forward, in all blocks."""
        weights = 10 * self.width**2 + 2 * self.width * self.kv_width
        return len(self.blocks) * 2 * batch * length * weights + self.attention_flops(batch, length)

    def flops(self, batch, length):
        return 3 * (self.block_flops(batch, length) + 2 * batch * length * self.width * self.vocabulary)


def ids(batch, length):
    return torch.arange(batch * length).remainder(90).view(batch, length) + 2


class LoRA(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Experts(nn.Module):
    """Sends each row to its best two experts."""

    def __init__(self, width, hidden, experts):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(mlp(width, hidden, width) for _ in range(experts))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == index)
            result = result.index_add(0, rows, expert(x[rows]) * weights[rows, places, None])
        return result


class FirstOutput(nn.Module):
    """For recurrent layers and Hugging Face models."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)[0]


class Compilable(Task):
    """Without the logging and the type test that the oldest compiler cannot trace."""

    def loss(self, batch):
        return self.network(batch).float().square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


class GradientPenalty(Task):
    def loss(self, batch):
        x = batch.detach().requires_grad_()
        score = self.network(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score + slope.square().sum()


class GAN(pl.LightningModule):
    """Two optimizers. The generator trains on one step in `generator_every`."""

    def __init__(self, generator_every=1):
        super().__init__()
        self.automatic_optimization = False
        self.generator_every = generator_every
        self.generator, self.critic = nn.Linear(16, 48), nn.Linear(48, 8)

    def training_step(self, noise, batch_idx):
        for_generator, for_critic = self.optimizers()
        with torch.no_grad():
            fake = self.generator(noise)
        self._update(for_critic, lambda: self.critic(fake).tanh().mean())
        if (batch_idx + 1) % self.generator_every == 0:
            self._update(for_generator, lambda: -self.critic(self.generator(noise)).tanh().mean())

    def _update(self, optimizer, loss):
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss())
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [Orthogonalising(network.parameters(), lr=0.01) for network in (self.generator, self.critic)]

    @staticmethod
    def flops(batch):
        """Of the critic's update, and of the generator's."""
        generator, critic = 2 * batch * 16 * 48, 2 * batch * 48 * 8
        return generator + 2 * critic, 2 * generator + 2 * critic


class Orthogonalising(torch.optim.Optimizer):
    """Multiplies matrices in its update, as Muon and Shampoo do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        loss = closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim == 2:
                    gradient = F.normalize(weight.grad)
                    weight.detach().sub_(gradient @ gradient.T @ gradient, alpha=group["lr"])
        return loss
