"""Trainers that generate what they train on, and collators that change the rows of a batch."""

import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer, SFTConfig, SFTTrainer

from tests.hugging_face import kit
from tests.hugging_face.kit import (
    BATCH,
    Plan,
    arguments,
    curve,
    findings,
    llama,
    llama_flops,
    make_trainer,
    seconds,
    stored,
    tokenizer,
    train,
)

PROMPT, COMPLETION = 4, 6
WORDS = "w5 w9 w13 w17"


def online_trainer(folder, plan, kind=GRPOTrainer, config=GRPOConfig, **options):
    """Each pass of the model sleeps for the bucket that it is part of. All completions have the same length."""

    def reward(completions, **_):
        plan.spend("reward")
        return [float(len(completion)) for completion in completions]

    model = llama()
    model.model.register_forward_pre_hook(
        lambda *_: plan.spend("training" if torch.is_grad_enabled() else "generation")
    )
    set_seed(0)
    lengths = {"max_completion_length": COMPLETION, "generation_kwargs": {"min_new_tokens": COMPLETION}}
    defaults = {"num_generations": 2, "beta": 0.0, "max_steps": 10, "learning_rate": 0.01, kit.CHECKPOINTING: False}
    settings = arguments(folder, config, **lengths, **{**defaults, **options})
    prompts = Dataset.from_dict({"prompt": [WORDS] * 64})
    return kind(model, reward, settings, prompts, prompts.take(4), processing_class=tokenizer())


def trained_flops():
    """The fused loss scores only tokens with a label after them. The TRL for torch 2.5 skips most of the prompt."""
    unscored = PROMPT - 1 if torch.__version__ < "2.6" else 1
    return llama_flops(length=PROMPT + COMPLETION) - 6 * BATCH * unscored * kit.WIDTH * kit.VOCABULARY


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, {"num_iterations": 2}, {"kind": RLOOTrainer, "config": RLOOConfig}],
    ids=["GRPO", "accumulating", "reusing completions", "RLOO"],
)
def test_generation_is_told_apart_in_time_and_in_flops(tmp_path, clock, messages, options):
    (plain := online_trainer(tmp_path, Plan(), **options)).train()
    plan = Plan(training=1, generation=0.5, reward=0.25)
    report = train(watched := online_trainer(tmp_path, plan, **options))

    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(watched.model.lm_head.weight, llama().lm_head.weight)
    planted = {"training": plan.spent["training"], "generation": plan.spent["generation"] + plan.spent["reward"]}
    assert {bucket: s for bucket, s in seconds(tmp_path).items() if s > 0.01} == pytest.approx(planted, abs=0.01)
    assert list(curve(tmp_path, "flops/per_batch").values()) == pytest.approx([trained_flops()] * 2, rel=0.01)
    rates = report.summary["samples_per_s"], report.summary["tokens_per_s"]
    assert rates == pytest.approx((BATCH, BATCH * (PROMPT + COMPLETION)), rel=0.01)
    assert [rule for rule, finding in findings(report).items() if finding["severity"] != "info"] == []
    assert "max_completion_length from 6" in " ".join(findings(report)["slow-generation"]["advice"])
    assert not messages.warnings


def test_generation_in_an_evaluation_is_evaluation(tmp_path, clock):
    plan = Plan(reward=1)
    train(online_trainer(tmp_path, plan, eval_strategy="steps", eval_steps=10))

    assert (seconds(tmp_path)["generation"], seconds(tmp_path)["evaluation"]) == pytest.approx((10, 2), abs=0.01)


@pytest.mark.slow
def test_a_slow_reward_function_is_named(tmp_path):
    finding = findings(train(online_trainer(tmp_path, Plan(reward=0.25))))["slow-generation"]

    assert (finding["severity"], finding["place"]["function"].rpartition(".")[2]) == ("warning", "spend")


@pytest.mark.parametrize("where", ["compute_loss", "get_batch_samples", "on_step_end"])
def test_a_call_of_generate_in_any_trainer_is_not_training(tmp_path, clock, where):
    def generate(place):
        if place == where:
            trainer.model.generate(torch.full((BATCH, PROMPT), 5), max_new_tokens=COMPLETION, min_new_tokens=COMPLETION)

    class Generating(Trainer):
        def compute_loss(self, *args, **kwargs):
            generate("compute_loss")
            return super().compute_loss(*args, **kwargs)

        def get_batch_samples(self, *args):
            generate("get_batch_samples")
            return super().get_batch_samples(*args)

    class Sampling(TrainerCallback):
        def on_step_end(self, *_, **__):
            generate("on_step_end")

    plan = Plan(generation=1)
    trainer = make_trainer(tmp_path, kind=Generating, callbacks=[Sampling()], max_steps=5)
    trainer.model.register_forward_pre_hook(lambda *_: None if torch.is_grad_enabled() else plan.spend("generation"))
    train(trainer)

    assert seconds(tmp_path)["hooks" if where == "on_step_end" else "generation"] == pytest.approx(
        5 * COMPLETION, abs=0.01
    )
    assert curve(tmp_path, "flops/per_batch")[4] == pytest.approx(llama_flops(), rel=0.01)


@pytest.mark.parametrize("computes_loss", [True, False])
def test_a_trainer_that_tokenises_in_its_step_is_not_generating(tmp_path, clock, computes_loss):
    class Tokenising(Trainer):
        def training_step(self, model, texts, *args):
            clock.now += 1
            ids = torch.full((len(texts), kit.LENGTH), 5)
            if computes_loss:
                return super().training_step(model, {"input_ids": ids, "labels": ids}, *args)
            (loss := model(ids, labels=ids).loss).backward()
            return loss.detach()

    trainer = make_trainer(tmp_path, data=[WORDS] * 80, kind=Tokenising, remove_unused_columns=False)
    trainer.data_collator = list
    train(trainer)

    expected = {"data": 20} if computes_loss else {"data": 1, "training": 19}
    assert {bucket: s for bucket, s in seconds(tmp_path).items() if s > 0.01} == pytest.approx(expected, abs=0.01)
    assert curve(tmp_path, "flops/per_batch")[19] == pytest.approx(llama_flops(), rel=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["two rows a sample", "one row a batch"])
def test_samples_are_counted_as_the_batch_size_counts_them(tmp_path, layout):
    """Advice on `per_device_train_batch_size` would otherwise be off by a factor."""
    common = {"processing_class": tokenizer()}
    if layout == "two rows a sample":
        pairs = Dataset.from_dict({"prompt": [WORDS] * 40, "chosen": [" w6 w7"] * 40, "rejected": [" w8 w9"] * 40})
        trainer = DPOTrainer(
            llama(), llama(), arguments(tmp_path, DPOConfig, max_steps=5), train_dataset=pairs, **common
        )
    else:
        settings = arguments(tmp_path, SFTConfig, max_steps=5, padding_free=True, max_length=None)
        trainer = SFTTrainer(llama(), settings, train_dataset=Dataset.from_dict({"text": [WORDS] * 40}), **common)
    train(trainer)

    assert stored(tmp_path)["totals"]["samples"] == 5 * BATCH
    assert stored(tmp_path, "memory-rank0.jsonl")[-1]["batch_size"] == BATCH


def test_a_prompt_that_both_answers_hold_is_not_counted_a_third_time(tmp_path):
    """These are the fields of a batch of ORPO's, whose Trainer is in TRL's experimental part."""

    class Preferring(Trainer):
        def compute_loss(self, model, inputs, **_):
            ids = torch.cat([inputs["chosen_input_ids"], inputs["rejected_input_ids"]])
            return model(ids, labels=ids).loss

    whole = torch.full((PROMPT + COMPLETION,), 5)
    pair = {"prompt_input_ids": whole[:PROMPT], "chosen_input_ids": whole, "rejected_input_ids": whole}
    data = [{**pair, "chosen_labels": whole, "rejected_labels": whole}] * 40
    train(make_trainer(tmp_path, data=data, kind=Preferring, remove_unused_columns=False, max_steps=5))

    assert stored(tmp_path)["totals"]["tokens"] == 5 * 2 * BATCH * len(whole)


@pytest.mark.slow
@pytest.mark.parametrize(("place", "stalls"), [("reward", 0), ("training", 1)])
def test_a_long_generation_is_no_stall(tmp_path, monkeypatch, messages, place, stalls):
    monkeypatch.setattr("lightning_gpustats._core.watchdog.SHORTEST_STALL_S", 1.0)
    train(online_trainer(tmp_path, Plan(**{place: 2.5}), max_steps=1))

    assert len(messages.containing("in forward. The run is left alone" if stalls else "in generation")) == stalls


def test_padding_to_a_multiple_is_named(tmp_path):
    """On a card with cuDNN's attention, TRL sets this by itself."""
    settings, texts = arguments(tmp_path, SFTConfig, pad_to_multiple_of=32), Dataset.from_dict({"text": [WORDS] * 80})
    report = train(SFTTrainer(llama(), settings, train_dataset=texts, processing_class=tokenizer()))

    assert "lower pad_to_multiple_of from 32" in findings(report)["padding"]["advice"][0]
