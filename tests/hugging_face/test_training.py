"""The Trainer's ways of training, resuming and failing."""

import contextlib
import pickle
import sys
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import EarlyStoppingCallback, GenerationMixin, PrinterCallback, Trainer, TrainerCallback

from lightning_gpustats import MemoryTracerCallback, MFUMonitor, load_report, monitor
from lightning_gpustats._torch import hugging_face
from tests.hugging_face import kit
from tests.hugging_face.kit import (
    BATCH,
    CHECKPOINTING,
    LENGTH,
    Plan,
    Texts,
    curve,
    findings,
    llama,
    llama_flops,
    make_trainer,
    seconds,
    stored,
    train,
)
from tests.support import is_observing, watched_modules


class At(TrainerCallback):
    """Calls a function at the end of one step."""

    def __init__(self, step, function):
        self.step, self.function = step, function

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.function()


def fail(*_):
    raise ZeroDivisionError("planted")


def stages(folder):
    return [(row["stage"], row["step"], row["batches"]) for row in stored(folder, "metrics.jsonl") if "batches" in row]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {CHECKPOINTING: True},
        {"bf16": True},
        {"eval_strategy": "steps", "eval_steps": 3, "neftune_noise_alpha": 5},
        pytest.param({"dataloader_num_workers": 1}, marks=pytest.mark.slow),
        pytest.param({"torch_compile": True, "torch_compile_backend": "aot_eager"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_the_weights_are_the_same_and_the_flops_are_the_closed_form(tmp_path, messages, options):
    plain, watched = (make_trainer(tmp_path, data=Texts(7 * BATCH), max_steps=10, **options) for _ in range(2))
    for trainer, run in ((plain, Trainer.train), (watched, train)):
        torch.manual_seed(0)
        torch.compiler.reset()
        run(trainer)

    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert list(curve(tmp_path, "flops/per_batch").values()) == pytest.approx([llama_flops()] * 2, rel=0.01)
    run = stored(tmp_path)
    batches = 24 if "gradient_accumulation_steps" in options else 10  # An epoch's steps have 3, 3 and 1 batches.
    assert (run["totals"]["samples"], run["totals"]["tokens"]) == (batches * BATCH, batches * BATCH * LENGTH)
    assert run["precision"] == ("bf16-mixed" if "bf16" in options else "32-true")
    assert not messages.warnings


def test_under_lora_frozen_weights_have_no_gradient_in_flops_or_memory(tmp_path):
    rank, model = 4, llama()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules=["down_proj"]))
    report = train(make_trainer(tmp_path, model))

    width, hidden, tokens = kit.WIDTH, kit.HIDDEN, BATCH * LENGTH
    layer, adapter, head = 4 * width**2 + 3 * width * hidden, rank * (hidden + width), width * kit.VOCABULARY
    forward = 2 * (2 * (layer + adapter) + head) + 2 * 4 * LENGTH * width
    # Nothing before the first layer's adapter needs a gradient.
    backward = 2 * (layer + head) + 8 * LENGTH * width + 4 * adapter + (4 * adapter - 2 * rank * hidden)
    assert curve(tmp_path, "flops/per_batch")[19] == pytest.approx(tokens * (forward + backward), rel=0.01)
    assert stored(tmp_path, "memory-rank0.jsonl")[-1]["kinds"]["gradients"] == 2 * 4 * adapter
    assert stored(tmp_path)["hyperparameters"]["peft_config.default.r"] == rank
    assert "needless-gradients" not in findings(report)


def test_checkpointing_shows_as_recomputation_and_fewer_activations(tmp_path):
    for name, options in {"plain": {}, "checkpointed": {CHECKPOINTING: True}}.items():
        train(make_trainer(tmp_path / name, **options), callbacks=[MFUMonitor(peak_tflops=1), MemoryTracerCallback()])

    def figures(name):
        mfu, hfu = (curve(tmp_path / name, f"flops/{key}")[19] for key in ("mfu", "hfu"))
        return hfu / mfu, stored(tmp_path / name, "memory-rank0.jsonl")[-1]["kinds"]["activations"]

    (plain_ratio, plain_bytes), (ratio, checkpointed_bytes) = figures("plain"), figures("checkpointed")
    assert 1.2 < ratio / plain_ratio < 4 / 3
    assert checkpointed_bytes < plain_bytes


def test_evaluations_are_rows_at_the_training_step_and_later_calls_join_the_run(tmp_path):
    sets = {"short": Texts(2 * BATCH), "long": Texts(3 * BATCH)}
    trainer = make_trainer(tmp_path, evaluation=sets, max_steps=5, eval_strategy="steps", eval_steps=5)
    with monitor(trainer):
        trainer.train()
        trainer.evaluate(sets["long"])
        trainer.predict(sets["short"])

    assert stages(tmp_path) == [("train", 4, 5), ("val", 4, 2), ("val", 4, 3), ("val", 5, 3), ("predict", 5, 2)]
    assert stored(tmp_path)["calls"] == {"fit": "finished", "validate": "finished", "predict": "finished"}
    assert load_report(trainer).summary["steps"] == 5


def test_early_stopping_and_the_best_model(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0}
    callbacks = [EarlyStoppingCallback(2)]
    trainer = make_trainer(
        tmp_path, callbacks=callbacks, load_best_model_at_end=True, metric_for_best_model="loss", **options
    )

    assert train(trainer).summary["steps"] == trainer.state.global_step == 6
    assert stored(tmp_path)["status"] == "finished"


@pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers refuses to load an optimizer with this torch")
def test_a_resume_goes_on_in_its_run_and_skipping_batches_is_not_loading(tmp_path, clock):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (texts[index] for index in range(len(texts)))

    plan = Plan(data=0.25)
    texts = Texts(on_read=lambda: plan.spend("data"))
    options = {"data": Stream(), "save_strategy": "steps", "save_steps": 10}
    with pytest.raises(ZeroDivisionError):
        train(make_trainer(tmp_path, callbacks=[At(14, fail)], **options))
    first = stored(tmp_path)
    clock.now += 100
    report = train(make_trainer(tmp_path, **options), resume=True)

    run = stored(tmp_path)
    assert (first["status"], run["status"], run["run"], run["began_at"]) == ("failed", "finished", first["run"], 10)
    assert (report.summary["steps"], run["time_budget"]["steps"]) == (20, 20)
    # Each attempt reads one batch ahead. The second passes over ten batches, and repeats four.
    assert (seconds(tmp_path)["data"], seconds(tmp_path)["restarts"]) == pytest.approx((21, 115), abs=0.01)


def test_training_again_is_a_new_run_and_keeps_the_old(tmp_path):
    trainer = Trainer(model_init=lambda: llama(), args=kit.arguments(tmp_path), train_dataset=Texts())
    with monitor(trainer):
        trainer.train()
        first = stored(tmp_path)["run"]
        trainer.train()

    assert stored(tmp_path)["run"] != first
    assert (stored(tmp_path)["began_at"], stored(tmp_path)["totals"]["samples"]) == (0, 20 * BATCH)
    assert load_report(tmp_path / "_gpustats" / "gpustats" / "previous-1").summary["steps"] == 20


@pytest.mark.parametrize("fails_at", [0, 7])
def test_auto_find_batch_size_is_one_run_whose_failed_attempts_are_restarts(tmp_path, clock, messages, fails_at):
    class Limited(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            clock.now += 1
            if len(inputs["input_ids"]) > 6 and self.state.global_step == fails_at:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **kwargs)

    trainer = make_trainer(tmp_path, kind=Limited, auto_find_batch_size=True, per_device_train_batch_size=7)
    report = train(trainer)

    run, size = stored(tmp_path), trainer.state.train_batch_size
    assert (run["status"], run["train_loaders"][0]["batch_size"], report.summary["steps"]) == ("finished", size, 20)
    assert stored(tmp_path, "memory-rank0.jsonl")[-1]["batch_size"] == size < 7
    assert curve(tmp_path, "flops/per_batch")[19] == pytest.approx(llama_flops(size), rel=0.01)
    assert (seconds(tmp_path)["training"], seconds(tmp_path)["restarts"]) == pytest.approx((20, fails_at + 1), abs=0.01)
    assert not messages.warnings


def too_large(folder, **options):
    """A sample's activations take over 1 GiB, and the simulated card has 80."""
    model, data = llama(1024, 4096, layers=4), Texts(512, 4096)
    return make_trainer(folder, model, data, use_cpu=False, per_device_train_batch_size=64, max_steps=6, **options)


@pytest.mark.simulator
def test_on_a_card_the_batch_size_that_is_found_is_the_same_as_without_us(tmp_path, messages):
    def found(run):
        run(trainer := too_large(tmp_path, auto_find_batch_size=True))
        return trainer.state.train_batch_size

    assert found(Trainer.train) == found(train) < 64
    assert "out-of-memory" not in findings(load_report(tmp_path))
    assert not messages.containing("ran out of memory")


@pytest.mark.simulator
@pytest.mark.filterwarnings("error::FutureWarning")
def test_running_out_of_memory_is_explained_in_the_trainers_names(tmp_path):
    with pytest.raises(torch.OutOfMemoryError):
        train(too_large(tmp_path))

    advice = " ".join(findings(load_report(tmp_path))["out-of-memory"]["advice"])
    names = ["per_device_train_batch_size) from 64 to 32", "gradient_accumulation_steps", "gradient_checkpointing=True"]
    assert [name for name in (*names, "bf16=True") if name not in advice] == []


@pytest.mark.simulator
def test_a_callback_that_keeps_tensors_is_named(tmp_path):
    class Keeper(TrainerCallback):
        def __init__(self):
            self.kept = []

        def on_step_end(self, *_, **__):
            self.kept.append(torch.empty(2**25, device="cuda"))

    report = train(make_trainer(tmp_path, callbacks=[Keeper()], use_cpu=False, max_steps=120))

    assert findings(report)["memory-leak"]["place"]["setting"] == "Keeper.kept"


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("data", ("train", "data")),
        ("forward", ("train", "forward")),
        ("callback", ("train", "At.on_step_end")),
        ("evaluation", ("val", "evaluation")),
        ("saving", ("train", "checkpoints")),
        ("setup", ("setup", "startup")),
    ],
)
def test_a_failure_is_recorded_where_it_happened(tmp_path, place, expected):
    options = {
        "data": {"data": Texts(on_read=fail)},
        "callback": {"callbacks": [At(3, fail)]},
        "evaluation": {"evaluation": Texts(on_read=fail), "eval_strategy": "steps", "eval_steps": 3},
    }
    trainer = make_trainer(tmp_path, **{"save_strategy": "steps", "save_steps": 5, **options.get(place, {})})
    if place == "forward":
        trainer.model.register_forward_pre_hook(fail)
    elif place == "saving":
        trainer.model.register_state_dict_pre_hook(fail)
    elif place == "setup":
        trainer.get_train_dataloader = fail
    with pytest.raises(ZeroDivisionError, match="planted"):
        train(trainer)

    failure = stored(tmp_path, "failure-rank0.json")
    assert (failure["stage"], failure["phase"]) == expected
    assert findings(load_report(trainer))["failed"]["place"]["function"] == "fail"


def test_an_evaluation_that_fails_and_is_caught_costs_nothing(tmp_path, messages):
    def evaluate():
        with pytest.raises(ZeroDivisionError):
            trainer.evaluate(Texts(on_read=fail))

    train(trainer := make_trainer(tmp_path, callbacks=[At(3, evaluate)]))

    assert stages(tmp_path) == [("train", step, 5) for step in (4, 9, 14, 19)]
    assert not messages.warnings


def test_a_loss_that_the_trainer_hides_is_found(tmp_path):
    trainer = make_trainer(tmp_path, callbacks=[At(6, lambda: trainer.model.lm_head.weight.data.fill_(torch.nan))])

    assert "non-finite-loss" in findings(train(trainer))


@pytest.mark.parametrize("ending", [None, ZeroDivisionError, KeyboardInterrupt])
def test_nothing_is_left_behind_and_callbacks_can_be_pickled_meanwhile(tmp_path, ending):
    def meanwhile():
        assert b"gpustats" not in pickle.dumps((trainer.callback_handler.callbacks[-1], trainer.args))
        if ending:
            raise ending

    def snapshot():
        owners = (trainer, trainer.callback_handler, trainer.accelerator, At, PrinterCallback, GenerationMixin)
        owners += (sys.modules["accelerate.data_loader"],)
        return [{name: value for name, value in vars(owner).items() if hasattr(value, "__code__")} for owner in owners]

    trainer = make_trainer(tmp_path, callbacks=[At(3, meanwhile)])
    before = snapshot()
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        train(trainer)

    assert snapshot() == before
    assert (is_observing(), watched_modules(trainer.model)) == (False, [])
    assert stored(tmp_path)["status"] == {None: "finished", ZeroDivisionError: "failed"}.get(ending, "interrupted")


@pytest.mark.parametrize(
    "renamed",
    [
        ["_inner_training_loop"],
        ["_save_checkpoint", "get_batch_samples"],
        ["training_step"],
        ["evaluation_loop", "compute_loss"],
    ],
)
@pytest.mark.plants_failure
def test_a_trainer_whose_methods_were_renamed_costs_one_warning_and_trains_on(tmp_path, monkeypatch, messages, renamed):
    options = {"save_strategy": "steps", "save_steps": 10, "eval_strategy": "steps", "eval_steps": 10}
    plain = make_trainer(tmp_path / "plain", **options)
    plain.train()
    rename(monkeypatch, renamed)
    with monitor(watched := make_trainer(tmp_path, **options)):
        watched.train()

    assert len(messages.warnings) == 1
    assert [name for name in renamed if name not in messages.warnings[0]] == []
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def rename(monkeypatch, names):
    """Gives the Trainer's methods new names, in its class and in all of its code that calls them."""
    for name, method in list(vars(Trainer).items()):
        if (code := getattr(method, "__code__", None)) is not None:
            new_names = tuple(f"{used}_v2" if used in names else used for used in code.co_names)
            monkeypatch.setattr(method, "__code__", code.replace(co_names=new_names))
        if name in names:
            monkeypatch.setattr(Trainer, f"{name}_v2", method, raising=False)
            monkeypatch.delattr(Trainer, name)


@pytest.mark.plants_failure
@pytest.mark.parametrize("change", ["signature", "unused", "own loop"])
def test_a_trainer_that_uses_its_methods_otherwise_costs_one_warning_too(tmp_path, monkeypatch, messages, change):
    class Changed(Trainer):
        if change == "signature":

            def training_step_v2(self, model, inputs, *_):
                return self.training_step(everything=(model, inputs))

            def training_step(self, everything):
                return Trainer.training_step_v2(self, *everything)

        elif change == "unused":
            training_step = fail
        else:

            def train(self):
                self.state.global_step = 20

    rename(monkeypatch, ["training_step"])
    with monitor(trainer := make_trainer(tmp_path, kind=Changed)):
        trainer.train()

    assert (trainer.state.global_step, len(messages.warnings)) == (20, 1)


def test_every_function_that_we_wrap_is_there(tmp_path):
    trainer = make_trainer(tmp_path)
    cancels = {
        path: hugging_face.wrap(trainer, path, fail) for path in (*hugging_face.SECTIONS, hugging_face.TRAINING_LOOP)
    }
    for cancel in filter(None, cancels.values()):
        cancel()

    assert [path for path, cancel in cancels.items() if cancel is None] == []


def test_arguments_that_a_trainer_cannot_use_are_refused(tmp_path):
    trainer = make_trainer(tmp_path)
    with pytest.raises(TypeError, match="optimizer and fabric must be left out"):
        monitor(trainer, torch.optim.SGD(trainer.model.parameters()))
    with pytest.raises(TypeError, match="callbacks must be this package's"):
        monitor(trainer, callbacks=[PrinterCallback()])


@pytest.mark.parametrize("use_cpu", [True, pytest.param(False, marks=pytest.mark.cuda)])
def test_the_trainer_is_freed_with_no_garbage_collection(tmp_path, without_collections, use_cpu):
    """The next trial of a sweep needs its memory, and persistent workers stop only when their loader is freed."""
    trainer = make_trainer(tmp_path, use_cpu=use_cpu, eval_strategy="steps", eval_steps=10)
    with monitor(trainer) as run:
        trainer.train()
        trainer.evaluate()
    references = list(map(weakref.ref, (trainer, trainer.model, trainer.optimizer, *trainer.model.parameters())))
    del trainer

    assert [reference for reference in references if reference() is not None] == []
    assert load_report(run).summary["steps"] == 20


@pytest.mark.parametrize("is_signalled", [True, False])
def test_a_job_that_saves_on_sigterm_and_stops_is_interrupted(tmp_path, is_signalled):
    def stop():
        if is_signalled:  # The signal's handler starts a timer that does this.
            callbacks = trainer.callback_handler.callbacks
            next(each for each in callbacks if hasattr(each, "jit_manager")).jit_manager.is_checkpoint_requested = True
        else:
            trainer.control.should_training_stop = True

    is_signalled &= not kit.IS_VERSION_4  # It has no such setting.
    trainer = make_trainer(tmp_path, callbacks=[At(7, stop)], **{"enable_jit_checkpoint": True} if is_signalled else {})
    train(trainer)

    assert (stored(tmp_path)["status"], trainer.state.global_step) == (
        ("interrupted", 8) if is_signalled else ("finished", 7)
    )


@pytest.mark.simulator
@pytest.mark.filterwarnings("error::FutureWarning")
def test_predictions_that_fill_the_card_get_the_trainers_remedies(tmp_path):
    """Each batch's logits take 4 GiB, which the Trainer keeps for `compute_metrics`."""
    options = {"use_cpu": False, "eval_strategy": "steps", "eval_steps": 2, "evaluation": Texts(30 * BATCH, 2048)}
    trainer = make_trainer(tmp_path, llama(vocabulary=2**17), **options)
    trainer.compute_metrics = lambda _: {}
    with pytest.raises(torch.OutOfMemoryError):
        train(trainer)

    advice = " ".join(findings(load_report(tmp_path))["out-of-memory"]["advice"])
    assert ("eval_accumulation_steps" in advice, "compute_on_cpu" in advice) == (True, False)
