"""Where our keys and files go, and where they do not."""

import fnmatch
import json
import os
import re
from unittest import mock

import pytest
from transformers import Trainer, TrainerCallback, TrainingArguments

from lightning_gpustats import GPUStatsMonitor, MFUMonitor, load_report, monitor
from tests.hugging_face.kit import IS_VERSION_4, curve, llama_flops, make_trainer, stored, train
from tests.support import read_tensorboard

STEP_TIME, FLOPS = "batch_time/intra_step_ms", "flops/per_batch"
EVALUATING = {"eval_strategy": "steps", "eval_steps": 7}


def steps_with(key, history):
    return [row["step"] for row in history if key in row]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"logging_steps": 5}, [5, 10, 15, 20]),
        ({"logging_steps": 13}, [13, 20]),
        ({"logging_steps": 0.25}, [5, 10, 15, 20]),
        ({"logging_steps": 10, "logging_first_step": True, **EVALUATING}, [1, 10, 20]),
        ({"logging_steps": 500, "eval_strategy": "steps", "eval_steps": 10}, [20]),
        ({"logging_strategy": "epoch", "gradient_accumulation_steps": 15}, [7, 14, 20]),
        ({"logging_strategy": "no"}, [20]),
    ],
)
def test_our_keys_are_in_the_trainers_own_entries(tmp_path, options, steps):
    plain, watched = (make_trainer(tmp_path, **options) for _ in range(2))
    plain.train()
    train(watched)

    history = watched.state.log_history
    assert steps_with(STEP_TIME, history) == steps_with(FLOPS, history) == steps
    assert [[key for key in row if "/" not in key] for row in history] == list(map(list, plain.state.log_history))
    assert {row["step"] - 1: row[STEP_TIME] for row in history if STEP_TIME in row}.items() <= curve(
        tmp_path, STEP_TIME
    ).items()
    assert max(sum("/" in key for key in row) for row in history) <= 30


def test_a_run_that_logs_seldom_still_has_rows_in_its_files(tmp_path):
    train(make_trainer(tmp_path, logging_steps=500, max_steps=35))
    train(make_trainer(tmp_path / "own", logging_steps=500, max_steps=35), log_every_n_steps=20)

    assert list(curve(tmp_path, STEP_TIME)) == [9, 19, 29, 34]
    assert list(curve(tmp_path / "own", STEP_TIME)) == [19, 34]


def test_trainer_state_json_has_them_and_the_model_card_does_not(tmp_path):
    trainer = make_trainer(tmp_path, save_strategy="steps", save_steps=10, **EVALUATING)
    with monitor(trainer):
        trainer.train()
        trainer.evaluate()
    trainer.create_model_card()

    history = json.loads((tmp_path / "checkpoint-10" / "trainer_state.json").read_text())["log_history"]
    assert {row["step"]: row[FLOPS] for row in history if FLOPS in row} == pytest.approx(
        {5: llama_flops(), 10: llama_flops()}, rel=0.01
    )
    card = (tmp_path / "README.md").read_text().lower()
    assert "validation loss" in card
    assert re.findall("throughput|batches|flops|host", card) == []


@pytest.mark.parametrize("disable_tqdm", [False, True])
def test_the_console_the_results_and_other_callbacks_get_nothing_of_ours(tmp_path, capsys, disable_tqdm):
    seen = set()

    class Reader(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.update(logs)

    trainer = make_trainer(
        tmp_path, callbacks=[Reader()], report_to="tensorboard", disable_tqdm=disable_tqdm, **EVALUATING
    )
    with monitor(trainer):
        returned = {**trainer.train().metrics, **trainer.evaluate(), **trainer.predict(trainer.eval_dataset).metrics}

    printed = capsys.readouterr().out
    assert "grad_norm" in printed
    assert re.findall(r"'[\w.]+/[\w.]+'", printed) == [key for key in (*seen, *returned) if "/" in key] == []


def test_a_log_of_the_users_own_is_left_alone(tmp_path):
    class Chatty(Trainer):
        def compute_loss(self, *args, **kwargs):
            self.log({"loss": 1.0, "train_loss": 1.0})
            return super().compute_loss(*args, **kwargs)

    train(trainer := make_trainer(tmp_path, kind=Chatty))

    assert steps_with(STEP_TIME, trainer.state.log_history) == [5, 10, 15, 20]
    assert all("grad_norm" in row for row in trainer.state.log_history if STEP_TIME in row)


def test_tensorboard_gets_them_on_the_losss_steps(tmp_path):
    gpu_stats = GPUStatsMonitor(keys=[STEP_TIME])
    train(make_trainer(tmp_path, report_to="tensorboard", **EVALUATING), callbacks=[gpu_stats, MFUMonitor()])

    [events] = (tmp_path / "runs").iterdir()
    curves = read_tensorboard(events)
    assert list(curves[f"train/{STEP_TIME}"]) == list(curves[f"train/{FLOPS}"]) == list(curves["train/loss"])
    assert list(curves["eval/throughput/eval_batches_per_s"]) == list(curves["eval/loss"])
    assert "train/host/rss_mib" not in curves
    assert "host/rss_mib" in gpu_stats.latest


@pytest.mark.slow
def test_wandb_gets_the_curves_and_the_verdict(tmp_path, wandb):
    run = wandb.init(dir=tmp_path)
    with mock.patch.object(wandb, "log", wraps=wandb.log) as log:
        report = train(make_trainer(tmp_path, report_to="wandb"))

    rows = [call.args[0] for call in log.call_args_list]
    assert [row["train/global_step"] for row in rows if f"train/{STEP_TIME}" in row and "train/loss" in row] == [
        5,
        10,
        15,
        20,
    ]
    assert run.summary["gpustats/verdict"] == report.verdict


@pytest.mark.slow
def test_mlflow_gets_the_curves_and_the_verdict(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    try:
        report = train(make_trainer(tmp_path, report_to="mlflow"))
        run, client = mlflow.last_active_run(), mlflow.MlflowClient()
    finally:
        mlflow.set_tracking_uri(None)

    assert [point.step for point in client.get_metric_history(run.info.run_id, STEP_TIME)] == [5, 10, 15, 20]
    data = client.get_run(run.info.run_id).data
    assert (data.tags["gpustats/verdict"], data.metrics["gpustats/goodput"]) == (
        report.verdict,
        report.summary["goodput"],
    )


def test_nothing_that_the_trainer_would_upload_is_ours(tmp_path, monkeypatch):
    from huggingface_hub import HfApi

    uploads = []

    def upload_folder(*_, folder_path, ignore_patterns=(), **__):
        files = (os.path.join(root, name) for root, _, names in os.walk(folder_path) for name in names)
        paths = (os.path.relpath(file, folder_path) for file in files)
        uploads.extend(path for path in paths if not any(fnmatch.fnmatch(path, each) for each in ignore_patterns))

    monkeypatch.setattr(
        *(("transformers.trainer.upload_folder",) if IS_VERSION_4 else (HfApi, "upload_folder")), upload_folder
    )
    train(trainer := make_trainer(tmp_path / "model", save_strategy="steps", save_steps=10))
    trainer.hub_model_id = "nobody/nothing"
    trainer.push_to_hub()

    assert stored(tmp_path / "model")["status"] == "finished"
    assert "model.safetensors" in uploads
    assert [
        path for path in uploads if "gpustats" in path or b"gpustats" in (tmp_path / "model" / path).read_bytes()
    ] == []


@pytest.mark.parametrize(
    ("log_dir", "is_refused"), [("model", True), ("model/logs", True), ("model/_logs", False), ("logs", False)]
)
def test_a_log_dir_that_would_be_uploaded_is_refused(tmp_path, log_dir, is_refused):
    trainer = make_trainer(tmp_path / "model", max_steps=2)
    trainer.args.push_to_hub = True
    if is_refused:
        with pytest.raises(ValueError, match="push_to_hub uploads"):
            monitor(trainer, log_dir=log_dir)
    else:
        train(trainer, log_dir=log_dir)
        assert load_report(log_dir).summary["steps"] == 2


def test_the_report_finds_the_run_from_the_output_dir_and_keeps_no_secret(tmp_path):
    with monitor(trainer := make_trainer(tmp_path, hub_token="hf_" + "a1" * 17)) as run:
        trainer.train()

    assert load_report(tmp_path).summary == load_report(run).summary == load_report(trainer).summary
    assert stored(tmp_path)["hyperparameters"]["per_device_train_batch_size"] == 4
    assert "a1a1" not in json.dumps(stored(tmp_path))


def test_every_setting_that_advice_names_is_a_real_one():
    from lightning_gpustats._report.advice import wording_for

    wording = wording_for("transformers")
    phrases = [phrase for phrase in wording if isinstance(phrase, str)]
    named = {
        name
        for phrase in phrases
        for name in re.findall(r"(?<=TrainingArguments\()\w+|\b\w+_(?:steps|strategy|size|mb|config)\b", phrase)
    }
    named |= set(map(wording.loader, ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")))
    named -= {"train_sampling_strategy"} if IS_VERSION_4 else set()

    assert len(named) > 15
    assert named - TrainingArguments.__dataclass_fields__.keys() == set()
