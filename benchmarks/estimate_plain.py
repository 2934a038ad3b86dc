"""Estimates of plain and Hugging Face models, against `max_memory_allocated()` on the card or the simulator.

`python -m benchmarks.estimate_plain` measures a plain model in a plain loop, and a Hugging Face model in its Trainer.
"""

import argparse
import copy
import functools
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.architectures import ARCHITECTURES, mlp
from benchmarks.estimate_accuracy import TOLERANCE
from benchmarks.harness import keep_quiet
from benchmarks.on_the_card import empty_the_card
from lightning_gpustats._estimate.runner import DryRunner
from lightning_gpustats._estimate.settings import checked_card, checked_settings
from lightning_gpustats._estimate.verdict import verdict_on
from lightning_gpustats._format.units import MIB

STEPS = 3
#: The simulator computes no values, so the tensors that decide shapes stay on the host in a measured run.
ON_THE_HOST = {"lengths", "is_labelled"}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = mlp()

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(features), labels)


class Tagger(nn.Module):
    def __init__(self, kind: type[nn.RNNBase] = nn.LSTM) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 256), nn.Linear(1024, 100)
        self.layers = kind(256, 512, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.layers(packed)[0], batch_first=True)[0]).square().mean()


class GraphNetwork(nn.Module):
    """Passes messages along the edges that end at a labelled node."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))

    def forward(self, nodes: Tensor, edge_index: Tensor, is_labelled: Tensor) -> Tensor:
        source, target = edge_index[:, is_labelled]
        for layer in self.layers:
            nodes = torch.zeros_like(nodes).index_add_(0, target, layer(nodes.index_select(0, source)).relu())
        return nodes.square().mean()


def sequences() -> dict[str, Tensor]:
    return {"tokens": torch.ones(2048, 16, dtype=torch.long), "lengths": torch.arange(2048) % 12 + 1}


def graph() -> dict[str, Tensor]:
    edges = torch.arange(2**21).view(2, -1) % 2**16
    return {"nodes": torch.ones(2**16, 256), "edge_index": edges, "is_labelled": edges[1] % 4 == 0}


class Case(NamedTuple):
    model: Callable[[], Any]
    batch: Callable[[], dict[str, Tensor]]
    precision: str = "32-true"
    is_checkpointed: bool = False


def from_transformers(name: str, *settings: Any) -> Case:
    architecture = ARCHITECTURES[name]
    return Case(architecture.network, functools.partial(architecture.batch, architecture.batch_size), *settings)


def examples(size: int) -> Callable[[], dict[str, Tensor]]:
    return lambda: {"features": torch.ones(size, 1024), "labels": torch.zeros(size, dtype=torch.long)}


CASES = {
    "mlp": Case(Classifier, examples(16384)),
    "mlp, small batch": Case(Classifier, examples(1024), "bf16-mixed"),
    "packed lstm": Case(Tagger, sequences),
    "packed gru": Case(functools.partial(Tagger, nn.GRU), sequences, "bf16-mixed"),
    "graph": Case(GraphNetwork, graph),
    "llama": from_transformers("llama"),
    "llama, bf16": from_transformers("llama", "bf16-mixed"),
    "llama, checkpointed": from_transformers("llama", "bf16-mixed", True),
    "lora": from_transformers("llama-lora", "bf16-mixed"),
    "lora, checkpointed": from_transformers("llama-lora", "32-true", True),
    "gpt2": from_transformers("gpt2", "bf16-mixed"),
    "bert": from_transformers("bert", "bf16-mixed"),
    "t5": from_transformers("t5"),
}


def train_in_a_loop(model: nn.Module, batch: dict[str, Tensor], case: Case) -> None:
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        moved = {name: tensor if name in ON_THE_HOST else tensor.cuda() for name, tensor in batch.items()}
        with torch.autocast("cuda", torch.bfloat16, enabled=case.precision == "bf16-mixed"):
            loss = model(**moved)
        loss.backward()
        optimizer.step()


def train_in_a_trainer(model: nn.Module, batch: dict[str, Tensor], case: Case) -> None:
    import accelerate
    import transformers

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # It would keep the last case's precision.
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            optim="adamw_torch",
            bf16=case.precision == "bf16-mixed",
            gradient_checkpointing=case.is_checkpointed,
            per_device_train_batch_size=1,
            **quiet,
        )
        trainer = transformers.Trainer(model, arguments, lambda _: dict(batch), [0] * STEPS)
        trainer.remove_callback(transformers.PrinterCallback)
        # With no cache, a decoder reads its positions to look for packing, and the simulator gives it nonsense.
        model.config.use_cache = getattr(type(model.config)(), "use_cache", False) and not case.is_checkpointed
        trainer.train()


def estimated_and_measured(case: Case) -> tuple[int, int]:
    model, batch = case.model(), case.batch()
    twin = copy.deepcopy(model)
    if case.is_checkpointed:
        twin.gradient_checkpointing_enable({"use_reentrant": False})
    settings = checked_settings(checked_card(None, None), case.precision, "auto", 1, 1)
    estimate = verdict_on(DryRunner(twin, batch, settings.card).run_first(settings), settings).peak_bytes
    empty_the_card()
    left_over = torch.cuda.memory_allocated()
    (train_in_a_trainer if hasattr(model, "config") else train_in_a_loop)(model, batch, case)
    return estimate, torch.cuda.max_memory_allocated() - left_over


def compare(names: Sequence[str]) -> dict[str, tuple[int, int]]:
    return {name: estimated_and_measured(CASES[name]) for name in names}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to take (default: all)")
    keep_quiet()
    pairs = compare(parser.parse_args().names or list(CASES))
    for name, (estimate, truth) in pairs.items():
        print(f"{name:22}{estimate / MIB:9,.1f} MiB, measured {truth / MIB:9,.1f}  {estimate / truth - 1:+.2%}")
    worst = max(abs(estimate / truth - 1) for estimate, truth in pairs.values())
    print(f"{len(pairs)} cases. The worst error is {worst:.2%}, and the target {TOLERANCE['auto']:.0%}.")
    return worst > TOLERANCE["auto"]


if __name__ == "__main__":
    sys.exit(main())
