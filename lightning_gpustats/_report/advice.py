"""Phrases of advice that depend on the kind of loop, since each has its own arguments and hooks."""

from typing import NamedTuple

from lightning_gpustats._format.schema import LoopKind


class Wording(NamedTuple):
    """Phrases that a rule puts into a sentence. A field with a default is the same for most loops."""

    float16: str
    bfloat16: str
    shard: str
    pick_cards: str
    use_gpu: str
    accumulate_more: str
    accumulation: str
    log_less: str
    save_less: str
    validate_less: str
    avoid_syncs: str
    prepare_data: str
    collate: str
    reset_metrics: str
    after_epoch: str
    #: Whole sentences, which warn that unmarked time between steps counts as data loading. A Trainer has none.
    mark_sections: tuple[str, ...]
    #: The class that takes a loader's settings, and what it puts before their names.
    loader_class: str = "DataLoader"
    loader_prefix: str = ""
    batch_size: str = "batch_size"
    evaluation_batch_size: str = "batch_size"
    logging_interval: str = "log_every_n_steps"
    compiling: str = "torch.compile(model)"
    fusing: str = "an optimizer with fused=True"
    no_optimizer_copy: str = "an optimizer with `fused=True` or `foreach=False`"
    tf32: str = 'call torch.set_float32_matmul_precision("high") before training'
    copy_without_waiting: str = "non_blocking=True"
    checkpointing: str = "activation checkpointing on {}"
    less_state: str = "an optimizer with less state"
    half_weights: str = 'precision="bf16-true"'
    shard_while_building: str = "; build it in configure_model(), and wrap each block"
    group_lengths: str = "a length-grouped sampler"
    pack: str = "position ids or a mask that keeps them apart"
    tune_ddp: str = "halve the traffic with bf16_compress_hook, or lower bucket_cap_mb"
    #: Whole sentences, for a loop that itself gathers an evaluation's outputs on the GPU.
    gather_less: tuple[str, ...] = ()

    def loader(self, setting: str) -> str:
        """The name of one of a DataLoader's settings."""
        return self.loader_prefix + setting

    def the_loaders(self, *settings: str) -> str:
        """Such as "the DataLoader's num_workers or prefetch_factor". A prefix already says whose they are."""
        return ("" if self.loader_prefix else "the DataLoader's ") + " or ".join(map(self.loader, settings))

    def loader_with(self, **settings: object) -> str:
        return f"{self.loader_class}({', '.join(f'{self.loader(name)}={value}' for name, value in settings.items())})"


_TRAINER = Wording(
    float16='Trainer(precision="16-mixed")',
    bfloat16='Trainer(precision="bf16-mixed")',
    shard='Trainer(strategy="fsdp")',
    pick_cards="Trainer(devices=[...])",
    use_gpu='Trainer(accelerator="gpu")',
    accumulate_more="raise Trainer(accumulate_grad_batches=...)",
    accumulation="accumulate_grad_batches",
    log_less="raise Trainer(log_every_n_steps=...)",
    save_less="raise every_n_train_steps, every_n_epochs or train_time_interval in ModelCheckpoint()",
    validate_less=(
        "less often, by raising val_check_interval or check_val_every_n_epoch, or on fewer batches, with "
        "limit_val_batches"
    ),
    avoid_syncs=".item(), .cpu(), print() and self.log(prog_bar=True) out of training_step",
    prepare_data="in prepare_data(); augment whole batches in on_after_batch_transfer()",
    collate="a few large tensors, and keep other work out of transfer_batch_to_device()",
    reset_metrics="that you update without passing it to self.log()",
    after_epoch="in on_train_epoch_end()",
    mark_sections=(),
)
_PLAIN = Wording(
    float16='torch.autocast("cuda", torch.float16) with a torch.amp.GradScaler',
    bfloat16='torch.autocast("cuda", torch.bfloat16)',
    shard="torch.distributed.fsdp",
    pick_cards="CUDA_VISIBLE_DEVICES",
    use_gpu='model.to("cuda")',
    accumulate_more="accumulate gradients over more batches",
    accumulation="the batches in each optimizer step",
    log_less="log less often, as with monitor(log_every_n_steps=...)",
    save_less="leave more steps between checkpoints",
    validate_less="less often, or on fewer batches",
    avoid_syncs=".item(), .cpu() and print() of tensors out of the loop",
    prepare_data="before training; augment whole batches on the device",
    collate="a few large tensors",
    reset_metrics="once you have read it",
    after_epoch="after each epoch",
    mark_sections=(
        "Unmarked time between steps counts as loading. If the loop also saves, evaluates or logs there, put that in "
        "run.section().",
    ),
)
_FABRIC = _PLAIN._replace(
    float16='Fabric(precision="16-mixed")',
    bfloat16='Fabric(precision="bf16-mixed")',
    shard='Fabric(strategy="fsdp")',
    pick_cards="Fabric(devices=[...])",
    use_gpu='Fabric(accelerator="gpu")',
)
_TRANSFORMERS = Wording(
    float16="TrainingArguments(fp16=True)",
    bfloat16="TrainingArguments(bf16=True)",
    shard="TrainingArguments(fsdp=...)",
    pick_cards="CUDA_VISIBLE_DEVICES",
    use_gpu="TrainingArguments(use_cpu=False)",
    accumulate_more="raise gradient_accumulation_steps",
    accumulation="gradient_accumulation_steps",
    log_less="raise logging_steps",
    save_less='raise save_steps, with save_strategy="steps"',
    validate_less='less often, by raising eval_steps with eval_strategy="steps", or on a smaller eval_dataset',
    avoid_syncs=".item(), .cpu() and print() of tensors out of compute_loss and callbacks",
    prepare_data="with Dataset.map() before training, and not in the data_collator",
    collate="a few large tensors",
    reset_metrics="once you have read it",
    after_epoch="in a callback's on_epoch_end()",
    mark_sections=(),
    loader_class="TrainingArguments",
    loader_prefix="dataloader_",
    batch_size="per_device_train_batch_size",
    evaluation_batch_size="per_device_eval_batch_size",
    logging_interval="logging_steps",
    compiling="TrainingArguments(torch_compile=True)",
    fusing='TrainingArguments(optim="adamw_torch_fused")',
    no_optimizer_copy='TrainingArguments(optim="adamw_torch_fused")',
    tf32="use TrainingArguments(tf32=True)",
    copy_without_waiting='accelerator_config={"non_blocking": True}',
    checkpointing="gradient_checkpointing=True (activation_checkpointing in the newest transformers)",
    less_state='an optimizer with less state, such as optim="adamw_bnb_8bit"',
    half_weights="from_pretrained(..., dtype=torch.bfloat16)",
    shard_while_building="",
    group_lengths='train_sampling_strategy="group_by_length" (group_by_length=True in transformers 4)',
    pack="packing=True in TRL's SFTConfig, or DataCollatorWithFlattening",
    gather_less=(
        "The Trainer gathers every batch's predictions on the GPU. Set eval_accumulation_steps=1, which moves them to "
        "the CPU.",
        "Or keep less: take the argmax in preprocess_logits_for_metrics, or set batch_eval_metrics=True.",
    ),
    tune_ddp="lower ddp_bucket_cap_mb, and set ddp_find_unused_parameters=False",
)


def wording_for(kind: LoopKind) -> Wording:
    return {"trainer": _TRAINER, "fabric": _FABRIC, "plain": _PLAIN, "transformers": _TRANSFORMERS}[kind]
