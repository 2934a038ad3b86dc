"""What `monitor()` adds to Hugging Face's Trainer: to a tiny step on a CPU, and to a run that keeps a GPU busy."""

import contextlib
import tempfile
import time
from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

from benchmarks.harness import Spread, default_device, describe_machine, interleave, keep_quiet
from lightning_gpustats import monitor

ROUNDS = 5


def ms_a_step(device: str, steps: int, *, is_monitored: bool) -> float:
    """Start-up, counted and traced steps, and the closing report are included."""
    width, length = (2048, 1024) if device == "cuda" else (16, 8)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 2 * width, "num_hidden_layers": 2}
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2))
    ids = torch.ones(length, dtype=torch.long)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=16,
            use_cpu=device == "cpu",
            bf16=device == "cuda",
            dataloader_pin_memory=device == "cuda",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}] * 16 * steps)
        trainer.remove_callback(PrinterCallback)
        started = time.perf_counter()
        with monitor(trainer) if is_monitored else contextlib.nullcontext():
            trainer.train()
        return 1e3 * (time.perf_counter() - started) / steps


def compare(device: str, steps: int) -> None:
    ms_a_step(device, 5, is_monitored=True)  # Imports and first calls belong to no run.
    runs = {name: partial(ms_a_step, device, steps, is_monitored=name == "on") for name in ("off", "on")}
    results = interleave(runs, ROUNDS)
    added = Spread.of([on - off for on, off in zip(results["on"], results["off"], strict=True)])
    print(f"\n{describe_machine(device)}\n{steps} steps of {Spread.of(results['off']):.1f} ms, {ROUNDS} rounds")
    print(f"  monitor() adds {added:.2f} ms a step: {Spread.of_ratios(results['on'], results['off']):.3f} of the run")


if __name__ == "__main__":
    keep_quiet()
    for device in dict.fromkeys([default_device(), "cpu"]):
        compare(device, 500)
