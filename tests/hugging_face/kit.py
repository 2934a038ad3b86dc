"""Tiny models, data and Trainers, and the closed form of a Llama's FLOPs."""

import os
import time
from collections import Counter
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

from lightning_gpustats import load_report, monitor
from tests.support import read_run_file

IS_VERSION_4 = transformers.__version__.startswith("4.")
VOCABULARY, WIDTH, HIDDEN, LAYERS, LENGTH, BATCH = 64, 16, 48, 2, 12, 4
#: Newer releases have renamed this argument, and warn of the old name.
CHECKPOINTING = next(n for n in ("activation_checkpointing", "gradient_checkpointing") if hasattr(TrainingArguments, n))


def llama(width=WIDTH, hidden=HIDDEN, layers=LAYERS, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2))


def llama_flops(samples=BATCH, length=LENGTH):
    """Of forward and backward, with every weight trained and the whole attention matrix."""
    weights = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * HIDDEN) + WIDTH * VOCABULARY
    return samples * length * (6 * weights + 12 * LAYERS * length * WIDTH)


def tokenizer():
    """Knows the words "w3" to "w63"."""
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    plain = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<pad>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


class Plan:
    """Sleeps where it is told to, and measures how long that really took."""

    def __init__(self, **seconds):
        self.seconds, self.spent = seconds, Counter()

    def spend(self, bucket):
        if bucket in self.seconds:
            started = time.perf_counter()
            time.sleep(self.seconds[bucket])
            self.spent[bucket] += time.perf_counter() - started


class Texts(torch.utils.data.Dataset):
    def __init__(self, samples=400, length=LENGTH, on_read=lambda: None):
        self.ids = torch.randint(3, VOCABULARY, (samples, length), generator=torch.Generator().manual_seed(0))
        self.on_read = on_read

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        self.on_read()
        return {"input_ids": self.ids[index], "labels": self.ids[index]}


def arguments(folder, kind=TrainingArguments, **options):
    defaults = {
        "max_steps": 20,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "logging_steps": 5,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **{**defaults, **options})


def make_trainer(folder, model=None, data=None, kind=Trainer, callbacks=(), evaluation=None, **options):
    return kind(
        llama() if model is None else model,
        arguments(folder, **options),
        train_dataset=Texts() if data is None else data,
        eval_dataset=Texts(2 * BATCH) if evaluation is None else evaluation,
        callbacks=list(callbacks),
    )


def train(trainer, resume=None, **options):
    with monitor(trainer, **options):
        trainer.train(resume_from_checkpoint=resume)
    return load_report(trainer) if trainer.is_world_process_zero() else None


def stored(folder, name="run.json"):
    return read_run_file(Path(folder, "_gpustats"), name)


def seconds(folder):
    return Counter(stored(folder)["time_budget"]["seconds"])


def curve(folder, key):
    """A key's values in the run files, by step."""
    return {row["step"]: row["metrics"][key] for row in stored(folder, "metrics.jsonl") if key in row["metrics"]}


def findings(report):
    return {finding["id"]: finding for finding in report.to_dict()["findings"]}


def as_under_torchrun():
    """Adds the variables that `run_ranks` leaves out. Returns the rank."""
    os.environ.update(RANK=os.environ["LOCAL_RANK"], LOCAL_WORLD_SIZE="2")
    return int(os.environ["RANK"])
