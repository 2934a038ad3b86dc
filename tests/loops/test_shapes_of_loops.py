"""`monitor()` finds backward and the optimizer's step however a loop is written."""

import itertools
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpustats import EmbeddingStatsMonitor, GPUStatsMonitor, load_report, monitor
from tests.loops.kit import FLOPS, PHASES, WIDTH, Calls, batches, curves, loss_of, network, train, windows
from tests.support import read_run_file

pytestmark = pytest.mark.usefixtures("clock")

MS = {"forward": 10, "backward": 20, "optimizer": 30, "inter_step": 15}


def spend(name):
    time.sleep(MS[name] / 1e3)


def exactly(milliseconds):
    """Each reading of the scripted clock adds a ten-thousandth of a millisecond."""
    return pytest.approx(milliseconds, abs=0.01)


class SlowSGD(torch.optim.Optimizer):
    """Its update has a matmul, which is no part of the model's FLOPs."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        spend("optimizer")
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * parameter.grad @ torch.eye(WIDTH)


def inside(run, model, optimizers, batch, is_due):
    with run.step(batch):
        loss_of(model, batch).backward()
        if is_due:
            update(optimizers)


def outside(run, model, optimizers, batch, is_due):
    with run.step(batch):
        loss_of(model, batch).backward()
    if is_due:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        update(optimizers)


def closure(run, model, optimizers, batch, is_due):
    with run.step(batch):
        optimizers[0].zero_grad()
        optimizers[0].step(lambda: loss_of(model, batch).backward())


def layer_by_layer(run, model, optimizers, batch, is_due):
    with run.step(batch):
        for layer in model:
            batch = layer.forward(batch)
        torch.autograd.backward([batch.square().mean()])
        update(optimizers)


def update(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("body", "accumulation", "optimizer_count"),
    [
        (inside, 1, 1),
        (inside, 3, 1),
        (inside, 1, 2),
        (outside, 1, 1),
        (outside, 3, 1),
        (outside, 1, 2),
        (closure, 1, 1),
        (layer_by_layer, 1, 1),
    ],
)
def test_phases_steps_and_flops(tmp_path, body, accumulation, optimizer_count):
    model = network(Calls(lambda: spend("forward"), lambda: spend("backward")))
    optimizers = [SlowSGD(list(model.parameters())[i::optimizer_count]) for i in range(optimizer_count)]
    with monitor(model, optimizers, log_dir=tmp_path, log_every_n_steps=4) as run:
        for index, batch in enumerate(batches(12 * accumulation), start=1):
            spend("inter_step")
            body(run, model, optimizers, batch, index % accumulation == 0)
    size = 4 * accumulation
    assert windows(tmp_path) == [(3, size), (7, size), (11, size)]
    assert read_run_file(tmp_path)["accumulate_grad_batches"] == accumulation
    logged = curves(tmp_path)
    assert set(logged["flops/per_batch"].values()) == {FLOPS}
    expected = {**MS, "optimizer": MS["optimizer"] * optimizer_count / accumulation}
    assert {name: logged[f"batch_time/{name}_ms"][11] for name in expected} == exactly(expected)
    (trace,) = read_run_file(tmp_path, "memory-rank0.jsonl")
    assert set(trace["events"]["phase"]) == set(PHASES)


def test_two_optimizers_that_take_turns_make_one_step(tmp_path):
    models = nn.ModuleDict({name: network(Calls(lambda: spend("forward"))) for name in ("first", "second")})
    optimizers = [SlowSGD(model.parameters()) for model in models.values()]

    def step(models, optimizers, batch):
        for model, optimizer in zip(models.values(), optimizers, strict=True):
            loss_of(model, batch).backward()
            update([optimizer])

    train(tmp_path, models, optimizers, batches(10), step)
    logged = curves(tmp_path)
    assert logged["flops/per_batch"] == {4: 2 * FLOPS, 9: 2 * FLOPS}
    for phase in ("forward", "optimizer"):
        assert logged[f"batch_time/{phase}_ms"][9] == exactly(2 * MS[phase])


def test_a_gradient_that_the_forward_takes_is_part_of_the_forward(tmp_path):
    model = network()
    slow = Calls(backward=lambda: spend("forward"))

    def step(model, optimizer, batch):
        probe = batch.clone().requires_grad_()
        (direction,) = torch.autograd.grad(slow(probe).square().sum(), probe)
        loss_of(model, batch + direction).backward()
        update([optimizer])

    train(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), batches(10), step)
    logged = curves(tmp_path)
    assert logged["batch_time/forward_ms"][9] == exactly(MS["forward"])
    assert logged["batch_time/backward_ms"][9] == exactly(0)


def test_a_backward_pass_inside_another_is_part_of_it(tmp_path):
    model = network()
    slow = Calls(backward=lambda: spend("backward"))

    def step(model, optimizer, batch):
        checkpoint(model[2], slow(model[1](model[0](batch))), use_reentrant=True).square().mean().backward()
        update([optimizer])

    train(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), batches(10), step)
    logged = curves(tmp_path)
    assert logged["batch_time/backward_ms"][9] == exactly(MS["backward"])
    assert logged["flops/per_batch"][9] == FLOPS


def test_lbfgs_makes_one_step_of_many_passes(tmp_path):
    model, passes = network(), itertools.count()

    def step(model, optimizer, batch):
        def evaluate():
            next(passes)
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        optimizer.step(closure=evaluate)

    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3, tolerance_change=0, tolerance_grad=0)
    train(tmp_path, model, optimizer, batches(10), step)
    assert next(passes) == 30
    assert curves(tmp_path)["flops/per_batch"] == {4: 3 * FLOPS, 9: 3 * FLOPS}


def test_an_optimizer_that_steps_during_backward(tmp_path):
    model = network()
    optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda parameter: update([optimizers[parameter]]))

    def step(model, optimizers, batch):
        loss_of(model, batch).backward()

    train(tmp_path, model, list(optimizers.values()), batches(10), step)
    assert curves(tmp_path)["flops/per_batch"] == {4: FLOPS, 9: FLOPS}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("style", ["inside", "clears first", "outside"])
def test_a_step_that_the_scaler_skips_counts_as_it_does_for_a_trainer(tmp_path, style, accumulation):
    model = network()
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=16.0)
    skipped = (0, 1, 4, 7)

    def finish():
        scaler.step(optimizer)
        scaler.update()
        if style != "clears first":
            optimizer.zero_grad()

    with monitor(model, optimizer, log_dir=tmp_path, log_every_n_steps=5) as run:
        for index, batch in enumerate(batches(15 * accumulation)):
            step, position = divmod(index, accumulation)
            is_due = position == accumulation - 1
            with run.step(batch):
                if style == "clears first" and not position:
                    optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = loss_of(model, batch)
                scaler.scale(loss * (float("inf") if step in skipped else 1.0)).backward()
                if is_due and style != "outside":
                    finish()
            if is_due and style == "outside":
                finish()
    assert optimizer.state[model[0].weight]["step"] == 15 - len(skipped)
    assert windows(tmp_path) == [(step, 5 * accumulation) for step in (4, 9, 14)]
    described = read_run_file(tmp_path)
    assert (described["accumulate_grad_batches"], described["precision"]) == (accumulation, "bf16-mixed")
    assert read_run_file(tmp_path, "memory-rank0.jsonl")


def test_an_epoch_that_ends_with_a_short_step_outside_the_block(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(model, optimizer, log_dir=tmp_path, log_every_n_steps=3) as run:
        for _ in range(3):
            for index, batch in enumerate(batches(7), start=1):
                inside(run, model, [optimizer], batch, index % 3 == 0)
            update([optimizer])
    assert windows(tmp_path) == [(2, 7), (5, 7), (8, 7)]
    assert read_run_file(tmp_path)["accumulate_grad_batches"] == 3


@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "32"), (torch.bfloat16, "bf16"), (torch.float64, "64")])
def test_the_precision_follows_the_weights(tmp_path, dtype, name):
    model = network().to(dtype)
    train(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), [batch.to(dtype) for batch in batches(2)])
    assert read_run_file(tmp_path)["precision"] == f"{name}-true"


def test_other_stages_have_their_own_keys_at_the_training_step_and_look_up_no_rows(tmp_path):
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ids = iter(torch.arange(100).view(-1, 1, 1))
    callbacks = [GPUStatsMonitor(), EmbeddingStatsMonitor()]
    with monitor(model, optimizer, log_dir=tmp_path, callbacks=callbacks, log_every_n_steps=4) as run:
        for stage in ("val", "train", "val", "test", "train", "predict", "train"):
            for batch in itertools.islice(ids, 4):
                with run.step(batch, stage=stage):
                    loss = loss_of(model, batch)
                    if stage == "train":
                        loss.backward()
                        update([optimizer])
    logged = curves(tmp_path)
    assert logged["embedding/0/active_rows"] == {3: 4, 7: 8, 11: 12}
    assert {stage: list(logged[f"{stage}/batch_time/intra_step_ms"]) for stage in ("val", "test", "predict")} == {
        "val": [0, 3],
        "test": [3],
        "predict": [7],
    }
    assert not model[0]._forward_hooks


def test_a_run_that_only_evaluates_adds_to_the_training_in_its_folder(tmp_path):
    model = network()
    train(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), batches(10))
    budget = read_run_file(tmp_path)["time_budget"]
    with monitor(model, None, log_dir=tmp_path) as run, torch.no_grad():
        for stage in ("test", "predict"):
            for batch in batches(3):
                with run.step(batch, stage=stage):
                    model(batch)
    described = read_run_file(tmp_path)
    assert (described["functions"], described["time_budget"]) == (["fit", "test"], budget)
    assert [windows(tmp_path, stage) for stage in ("train", "test", "predict")] == [
        [(4, 5), (9, 5)],
        [(2, 3)],
        [(2, 3)],
    ]


@pytest.mark.parametrize("is_restored", [True, False])
def test_a_restored_optimizer_continues_the_run_and_a_new_one_starts_another(tmp_path, is_restored):
    model = network()
    first, second = (torch.optim.Adam(model.parameters()) for _ in range(2))
    train(tmp_path, model, first, batches(10))
    if is_restored:
        second.load_state_dict(first.state_dict())
    train(tmp_path, model, second, batches(5))
    assert windows(tmp_path) == ([(4, 5), (9, 5), (14, 5)] if is_restored else [(4, 5)])
    assert read_run_file(tmp_path)["time_budget"]["batches"] == (15 if is_restored else 5)
    assert load_report(tmp_path).verdict
