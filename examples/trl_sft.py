"""Fine-tunes distilgpt2 with LoRA in TRL's SFTTrainer, inside `monitor()`, then reports.

It needs `pip install trl peft`, and downloads the model (350 MB) on its first run.
"""

import argparse
import random

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from lightning_gpustats import load_report, monitor

MODEL = "distilbert/distilgpt2"
GOODS = ("apples", "bolts", "candles", "drums", "eggs", "forks", "gloves", "hats")
LENGTH = 32


def order(chance: random.Random) -> str:
    """Longer than `LENGTH` tokens, so that no batch needs padding."""
    items = [(chance.randint(2, 9), chance.choice(GOODS)) for _ in range(5)]
    asked = " and ".join(f"{count} {good}" for count, good in items)
    return f"Order: {asked}. Receipt: " + ", ".join(f"{good} x{count}" for count, good in items)


def make_trainer(output_dir: str, steps: int, batch_size: int) -> SFTTrainer:
    set_seed(0)
    chance, has_gpu = random.Random(0), torch.cuda.is_available()
    settings = SFTConfig(
        output_dir,
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        max_length=LENGTH,
        learning_rate=2e-3,
        use_cpu=not has_gpu,
        bf16=has_gpu and torch.cuda.get_device_capability() >= (8, 0),
        dataloader_pin_memory=has_gpu,
        report_to="none",
    )
    return SFTTrainer(
        MODEL,
        settings,
        train_dataset=Dataset.from_dict({"text": [order(chance) for _ in range(steps * batch_size)]}),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True),
    )


def main(argv: list[str] | None = None) -> SFTTrainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", default="demo_logs/trl_sft")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=64 if torch.cuda.is_available() else 4)
    trainer = make_trainer(**vars(parser.parse_args(argv)))
    with monitor(trainer):
        trainer.train()
    print(load_report(trainer))
    return trainer


if __name__ == "__main__":
    main()
