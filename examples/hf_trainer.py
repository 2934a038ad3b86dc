"""A tiny GPT-2 in Hugging Face's Trainer, whose storage is slow. See docs/guides/hugging-face.md.

It needs `pip install transformers accelerate`, and downloads nothing.
"""

import time

import torch
from torch.utils.data import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_gpustats import monitor

STEPS, BATCH_SIZE, LENGTH, VOCABULARY = 60, 16, 32, 256


class RemoteTexts(Dataset):
    def __len__(self) -> int:
        return STEPS * BATCH_SIZE

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        time.sleep(0.005)  # This stands for a read over the network.
        tokens = (index + torch.arange(LENGTH)) % VOCABULARY
        return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    config = GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    settings = TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_pin_memory=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(GPT2LMHeadModel(config), settings, train_dataset=RemoteTexts())
    with monitor(trainer):
        trainer.train()


if __name__ == "__main__":
    main()
