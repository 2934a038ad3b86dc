"""A pretrained model with LoRA, under the plain Trainer and under TRL's, against the closed form of its FLOPs."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, set_seed

from examples import trl_sft
from tests.hugging_face.kit import Texts, curve, make_trainer, stored, train
from tests.support import download

pytestmark = pytest.mark.slow

LAYERS, WIDTH, VOCABULARY, RANK = 6, 768, 50257, 8
SAMPLES, LENGTH, STEPS = 2, trl_sft.LENGTH, 4


@pytest.fixture(autouse=True)
def _model_on_a_cpu(monkeypatch):
    download(trl_sft.MODEL)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def closed_form(*, first_input_has_gradient, scored):
    """A frozen matmul has one gradient, an adapter's has two, and attention has twice its forward."""
    frozen, adapter = 12 * WIDTH**2, RANK * 4 * WIDTH
    a_token = LAYERS * (4 * frozen + 6 * adapter + 12 * LENGTH * WIDTH)
    if not first_input_has_gradient:
        a_token -= 2 * (3 * WIDTH**2 + RANK * WIDTH)
    return SAMPLES * (LENGTH * a_token + scored * 4 * WIDTH * VOCABULARY)


def assert_same_weights(watched, plain):
    weights = watched.model.state_dict()
    torch.testing.assert_close(weights, plain.model.state_dict(), rtol=0, atol=0)
    assert all(weight.any() for name, weight in weights.items() if "lora_B" in name)  # They start as zeros.


def test_the_trainer(tmp_path, messages):
    def trained(run):
        set_seed(0)
        config = LoraConfig(task_type="CAUSAL_LM", r=RANK, target_modules=["c_attn"], fan_in_fan_out=True)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(trl_sft.MODEL), config)
        options = {"per_device_train_batch_size": SAMPLES, "max_steps": STEPS, "learning_rate": 2e-3}
        run(trainer := make_trainer(tmp_path, model, Texts(length=LENGTH), **options))
        return trainer

    assert_same_weights(trained(train), trained(lambda trainer: trainer.train()))
    expected = closed_form(first_input_has_gradient=False, scored=LENGTH)
    assert curve(tmp_path, "flops/per_batch") == pytest.approx({STEPS - 1: expected}, rel=0.01)
    assert not messages.warnings


def test_the_example_with_trls_trainer(tmp_path, messages, capsys):
    """TRL checkpoints every layer, and its fused loss computes the logits twice. Neither is the model's work."""
    watched = trl_sft.main([f"--output-dir={tmp_path}", f"--steps={STEPS}", f"--batch-size={SAMPLES}"])
    (plain := trl_sft.make_trainer("plain", STEPS, SAMPLES)).train()

    assert_same_weights(watched, plain)
    # Checkpointing gives the embeddings a gradient, and no label follows the last token.
    expected = closed_form(first_input_has_gradient=True, scored=LENGTH - 1)
    assert curve(tmp_path, "flops/per_batch") == pytest.approx({STEPS - 1: expected}, rel=0.01)
    assert stored(tmp_path)["flops"]["uncounted_operators"] == []
    assert stored(tmp_path)["totals"]["tokens"] == STEPS * SAMPLES * LENGTH
    assert "Throughput" in capsys.readouterr().out
    assert not messages.warnings
