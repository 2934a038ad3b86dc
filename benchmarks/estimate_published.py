"""Rebuilds memory figures that others measured on physical cards, and prints the estimate's error on each.

No card is needed. Each row's source is named beside it. Nothing in the estimator is fitted to these rows.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional

from benchmarks import architectures
from benchmarks.architectures import Task, classify, labelled, own_loss
from benchmarks.harness import keep_quiet
from lightning_gpustats._estimate.runner import DryRunner
from lightning_gpustats._estimate.settings import checked_card, checked_settings
from lightning_gpustats._estimate.verdict import judge
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.fit import replay

GB, GIB = 1e9, 1024 * MIB
ALLOCATED_TOLERANCE = 0.02
IMAGE = labelled(3, 224, 224)


class Row(NamedTuple):
    name: str
    build: Callable[[], pl.LightningModule]
    batch: Any
    published_bytes: float = 0
    gpu: str = "A100-80GB"
    precision: str = "32-true"
    accumulation: int = 1

    def dry_run(self) -> tuple[Any, Any]:
        settings = checked_settings(checked_card(self.gpu, None), self.precision, "auto", 1, self.accumulation)
        return DryRunner(self.build, self.batch, settings.card).run(settings).history, settings


class OwnLoop(pl.LightningModule):
    """A script that was not written for Lightning: `step(module, batch)` does everything."""

    def __init__(self, step: Callable[..., None], optimizer: Any = None, **members: Any) -> None:
        super().__init__()
        self.automatic_optimization, self.step, self.make_optimizer = False, step, optimizer
        for name, member in members.items():
            setattr(self, name, member)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.step(self, batch)

    def configure_optimizers(self) -> Any:
        return self.make_optimizer and self.make_optimizer(self.parameters())


def leaf(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def liger_rows() -> Iterator[Row]:
    """linkedin/Liger-Kernel@ead96b61, benchmark/data/all_benchmark_data.csv: forward and backward of one layer."""

    def cross_entropy() -> OwnLoop:
        return OwnLoop(lambda m, y: functional.cross_entropy(m.x, y).backward(), x=leaf(16384, 32768))

    def linear_cross_entropy() -> OwnLoop:
        heads = {name: nn.Linear(4096, 128256, bias=False) for name in ("head", "unused")}
        return OwnLoop(lambda m, y: functional.cross_entropy(m.head(m.x), y).backward(), x=leaf(8192, 4096), **heads)

    def gated(size: int, activation: nn.Module) -> OwnLoop:
        def step(m: Any, _: Any) -> None:
            output = m.down(activation(m.gate(m.x)) * m.up(m.x))
            output.backward(torch.randn_like(output), retain_graph=True)

        widening = {name: nn.Linear(4096, 11008, bias=False) for name in ("gate", "up")}
        return OwnLoop(step, x=leaf(size, 8192, 4096), down=nn.Linear(11008, 4096, bias=False), **widening)

    def layer_norm() -> OwnLoop:
        members = {"x": leaf(4096, 16384), "dy": leaf(4096, 16384).requires_grad_(False), "norm": nn.LayerNorm(16384)}
        return OwnLoop(lambda m, _: m.norm(m.x).backward(m.dy, retain_graph=True), **members)

    def labels(count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.long)

    half = {"precision": "bf16-true"}
    yield Row("cross-entropy", cross_entropy, labels(16384), 10240.125 * MIB)
    yield Row("linear and cross-entropy", linear_cross_entropy, labels(8192), 9162.3134 * MIB, **half)
    yield Row("SwiGLU", lambda: gated(4, nn.SiLU()), labels(1), 6372.25 * MIB, **half)
    yield Row("GeGLU", lambda: gated(8, nn.GELU("tanh")), labels(1), 12212.25 * MIB, **half)
    yield Row("layer norm", layer_norm, labels(1), 1280.5312 * MIB)


def vit(optimizer: Any, classes: int = 10) -> Callable[[], Task]:
    return lambda: Task(architectures.from_torchvision("vit_l_16", num_classes=classes)(), classify, optimizer)


def tutorial_rows() -> Iterator[Row]:
    """pytorch/tutorials@2a488705, optimizer_step_in_backward_tutorial.py, read from a chart to one digit."""

    def update(optimizer: torch.optim.Optimizer, _: Any) -> None:
        optimizer.step()
        optimizer.zero_grad()

    def step_in_backward(m: Any, batch: Any) -> None:
        if m.trainer.fit_loop.total_batch_idx == 0:
            for parameter in m.parameters():
                optimizer = torch.optim.Adam([parameter], foreach=False)
                parameter.register_post_accumulate_grad_hook(functools.partial(update, optimizer))
        m.network(batch[0]).sum().backward()

    network = architectures.from_torchvision("vit_l_16")
    yield Row("ViT-L, foreach Adam", vit(torch.optim.Adam, 1000), IMAGE(1), 6 * GB)
    yield Row("ViT-L, Adam inside backward", lambda: OwnLoop(step_in_backward, network=network()), IMAGE(1), 4 * GB)


def vit_rows() -> Iterator[Row]:
    """rasbt/pytorch-memory-optim@f6eddcd2, logs.md. The card is not stated, and validation is included."""
    for size, precision, accumulation, optimizer, gigabytes in (
        (64, "32-true", 1, torch.optim.Adam, 26.79),
        (64, "16-mixed", 1, torch.optim.Adam, 18.21),
        (64, "bf16-true", 1, torch.optim.Adam, 13.82),
        (16, "bf16-true", 1, torch.optim.Adam, 5.69),
        (4, "bf16-true", 4, torch.optim.Adam, 3.91),
        (4, "bf16-true", 4, torch.optim.SGD, 2.02),
    ):
        name = f"ViT-L, {precision}, {optimizer.__name__}, batch {size}"
        yield Row(name, vit(optimizer), IMAGE(size), gigabytes * GB, "A100-80GB", precision, accumulation)


def bert_rows() -> Iterator[Row]:
    """The docs of transformers 4.21, perf_train_gpu_one: NVML's figure, less a context measured at 1,343 MiB."""

    class KeepsGradients(Task):
        def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
            optimizer.zero_grad(set_to_none=False)

    def build(checkpoints: bool) -> Task:
        large = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
        network = architectures.from_transformers(
            "BertForSequenceClassification", vocab_size=30522, attn_implementation="eager", **large
        )()
        if checkpoints:
            network.gradient_checkpointing_enable()
        return KeepsGradients(network, own_loss, functools.partial(torch.optim.AdamW, foreach=False))

    for size, precision, checkpoints, mib in (
        (4, "32-true", False, 14949),
        (1, "32-true", False, 8681),
        (1, "32-true", True, 6775),
        (4, "16-mixed", False, 13939),
    ):
        batch = {"input_ids": torch.ones(size, 512, dtype=torch.long), "labels": torch.zeros(size, dtype=torch.long)}
        name = f"BERT-large, {precision}, batch {size}" + (", checkpointed" if checkpoints else "")
        yield Row(
            name, functools.partial(build, checkpoints), batch, (mib - 1343) * MIB, "V100-16GB", precision, 4 // size
        )


class ScratchBlock(nn.Module):
    """GPT-2's block as LLMs-from-scratch writes it. `native` names the parts that are replaced by torch's own."""

    def __init__(self, native: tuple[str, ...]) -> None:
        super().__init__()
        self.native, self.dropout = native, nn.Dropout(0.1)
        self.norms = nn.ModuleList(nn.LayerNorm(768) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(768, 768, bias=False) for _ in range(3))
        self.out, self.up, self.down = nn.Linear(768, 768), nn.Linear(768, 3072), nn.Linear(3072, 768)

    def normalise(self, x: torch.Tensor, norm: Any) -> torch.Tensor:
        if "layers" in self.native:
            return norm(x)
        centred = x - x.mean(-1, keepdim=True)
        return norm.weight * (centred / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5)) + norm.bias

    def attend(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (part(x).unflatten(-1, (12, 64)).transpose(1, 2) for part in self.qkv)
        if "attention" in self.native:
            return functional.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        scores = (query @ key.mT).masked_fill_(x.new_ones(1024, 1024, dtype=torch.bool).triu(1), -torch.inf)
        return self.dropout(torch.softmax(scores / 8, -1)) @ value

    def activate(self, x: torch.Tensor) -> torch.Tensor:
        if "layers" in self.native:
            return functional.gelu(x, approximate="tanh")
        return 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.044715 * torch.pow(x, 3))))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.dropout(self.out(self.attend(self.normalise(x, self.norms[0])).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(self.activate(self.up(self.normalise(x, self.norms[1])))))


def gpt_rows() -> Iterator[Row]:
    """rasbt/LLMs-from-scratch@28c65cdf, ch05/10_llm-training-speed. Evaluation and generation are included."""

    def step(m: Any, batch: Any) -> None:
        m.optimizers().zero_grad()
        m.manual_backward(classify(m.network, batch))
        m.optimizers().step()

    def build(native: tuple[str, ...], fused: bool) -> OwnLoop:
        blocks = [ScratchBlock(native) for _ in range(12)]
        head = nn.LayerNorm(768), nn.Linear(768, 50257, bias=False)
        network = nn.Sequential(nn.Embedding(50257, 768), nn.Dropout(0.1), *blocks, *head)
        return OwnLoop(step, functools.partial(torch.optim.AdamW, fused=fused or None), network=network)

    for precision, native, gib in (
        ("32-true", (), 26.2617),
        ("bf16-true", (), 13.7871),
        ("bf16-true", ("layers",), 11.5645),
        ("bf16-true", ("layers", "attention"), 5.9004),
    ):
        name = f"GPT-2, {precision}" + (f", torch's {' and '.join(native)}" if native else "")
        builder = functools.partial(build, native, precision != "32-true")
        yield Row(name, builder, architectures.token_pairs(1024)(8), gib * GIB, precision=precision)


#: huggingface/pytorch-image-models@aa4b5850, results/benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv: the image's
#: side, the largest batch that ran, and the next that the script tries, which is inferred to have failed.
TIMM = {
    "resnet152": (224, 192, 256),
    "vgg16": (224, 384, 512),
    "densenet121": (224, 256, 384),
    "regnety_032": (224, 384, 512),
    "efficientnet_b4": (320, 96, 128),
    "mixer_b16_224": (224, 256, 384),
    "vit_base_patch16_224": (224, 192, 256),
    "vit_large_patch16_224": (224, 64, 96),
    "convnext_large": (224, 96, 128),
}


def check_timm() -> bool:
    os.environ["TIMM_FUSED_ATTN"] = "0"

    def step(m: Any, batch: Any) -> None:
        m.optimizers().zero_grad(set_to_none=False)
        with torch.autocast("cuda"):
            classify(m.network, batch).backward()
        m.optimizers().step()

    def build(name: str) -> OwnLoop:
        optimizer = functools.partial(torch.optim.SGD, lr=1e-4, momentum=0.9, nesterov=True, foreach=False)
        return OwnLoop(step, optimizer, network=architectures.from_timm(name)())

    print("\nRTX 3090, 24 GiB: the batch that ran must not get no, and the one that failed must not get yes")
    is_right = True
    for name, (side, ran, failed) in TIMM.items():
        cells = []
        for size, wrong in ((ran, "no"), (failed, "yes")):
            row = Row(name, functools.partial(build, name), labelled(3, side, side)(size), gpu="RTX 3090")
            verdict = judge(*row.dry_run())
            is_right &= verdict.fits != wrong
            low, high = (nbytes / GIB for nbytes in verdict.needed_bytes)
            cells.append(
                f"{size:4}: {low:.1f} to {high:.1f} GiB, {verdict.fits + ' (WRONG)' * (verdict.fits == wrong):11}"
            )
        print(f"  {name:24}{''.join(cells)}", flush=True)
    return is_right


def errors_of(title: str, rows: Iterator[Row], figure: str) -> list[float]:
    print(f"\n{title}")
    errors = []
    for row in rows:
        usage = replay(row.dry_run()[0].requests(1, with_allowances=False))
        estimate = getattr(usage, figure)
        errors.append(estimate / row.published_bytes - 1)
        figures = f"{estimate / MIB:9,.1f} MiB, published {row.published_bytes / MIB:9,.1f}"
        print(f"  {row.name:52}{figures}  {errors[-1]:+.2%}", flush=True)
    return errors


def check_allocated() -> bool:
    errors = errors_of("max_memory_allocated(), within 2%", liger_rows(), "allocated")
    errors_of("Allocated memory, published to one digit, and not judged", tutorial_rows(), "allocated")
    return max(map(abs, errors)) <= ALLOCATED_TOLERANCE


def show_reserved() -> bool:
    for rows in (vit_rows, bert_rows, gpt_rows):
        errors_of(f"Reserved memory, not judged. {rows.__doc__}", rows(), "reserved")
    return True


PARTS = {"allocated": check_allocated, "reserved": show_reserved, "timm": check_timm}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append")
    keep_quiet()
    torch.backends.cudnn.enabled = True  # The simulator turns it off, and the published runs had it.
    return not all([PARTS[name]() for name in parser.parse_args().part or PARTS])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
