"""Steps that differ: in their shapes, in what they train, or in what they do."""

import random

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_gpustats import MFUMonitor
from lightning_gpustats._flops.counter import Work
from lightning_gpustats._flops.counting import Planner
from tests.flops.models import GAN, GPT, Compilable, ids, mlp, mlp_flops
from tests.flops.running import Batches, fit, read_run
from tests.report.support import report
from tests.support import Repeat, Task, loader, make_trainer


def window_means(values, size):
    return [sum(values[start : start + size]) / size for start in range(0, len(values), size)]


@pytest.mark.parametrize("batch_sizes", [(2, 2), (1, 4)], ids=["length", "length and batch size"])
@pytest.mark.slow
def test_a_random_shape_in_every_batch(batch_sizes):
    choose = random.Random(0).randint
    shapes = [(choose(*batch_sizes), choose(4, 200)) for _ in range(300)]
    network = GPT(width=8, layers=1, heads=1, kv_heads=1)
    run = fit(Task(network), Batches(ids(*shape) for shape in shapes), log_every_n_steps=10)
    assert run.flops == pytest.approx(window_means([network.flops(*shape) for shape in shapes], 10), rel=0.02)
    assert run.description["counted_steps"] <= 14 + 300 / 67


@pytest.mark.slow
def test_images_of_random_sizes():
    choose = random.Random(0).randint
    sizes = [(choose(24, 64), choose(24, 64)) for _ in range(200)]
    network = nn.Sequential(nn.Conv2d(1, 4, 3, stride=2), nn.Conv2d(4, 8, 3, stride=2))
    run = fit(Task(network), Batches(torch.ones(1, 1, *size) for size in sizes), log_every_n_steps=50)

    def flops(height, width):
        once, twice = ((height - 1) // 2, (width - 1) // 2), ((height - 3) // 4, (width - 3) // 4)
        return 2 * 2 * once[0] * once[1] * 4 * 9 + 3 * 2 * twice[0] * twice[1] * 8 * 4 * 9

    assert run.flops == pytest.approx(window_means([flops(*size) for size in sizes], 50), rel=0.02)


def test_a_short_last_batch():
    data = torch.utils.data.DataLoader(torch.randn(39, 8), batch_size=4)
    run = fit(Task(), data, max_epochs=3, log_every_n_steps=1)
    epoch = 9 * [mlp_flops(4, 8, 16, 4)] + [mlp_flops(3, 8, 16, 4)]
    assert run.flops == 3 * epoch


def test_fixed_shapes_are_seldom_counted():
    assert fit(Task(), loader(400), log_every_n_steps=100).description["counted_steps"] == 3


class Unfreeze(pl.Callback):
    def __init__(self, layer, step):
        self.layer, self.step = layer, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            self.layer.requires_grad_(True)


@pytest.mark.parametrize(("layers", "delay"), [(3, 0), (40, 10)])
def test_unfreezing_one_layer_in_mid_epoch(layers, delay):
    widths = [8] * (layers + 1)
    network = mlp(*widths)
    network[2].requires_grad_(False)
    run = fit(Task(network), loader(32), others=[Unfreeze(network[2], 20)], log_every_n_steps=1)
    curve = run.curves["flops/per_batch"]
    assert {curve[step] for step in range(20)} == {mlp_flops(4, *widths) - 2 * 4 * 8 * 8}
    assert {curve[step] for step in range(20 + delay, 32)} == {mlp_flops(4, *widths)}


def test_batches_before_unfreezing_keep_their_flops_within_its_window():
    network = mlp(8, 8, 8, 8)
    network[2].requires_grad_(False)
    run = fit(Task(network), loader(50), others=[Unfreeze(network[2], 40)], log_every_n_steps=50)
    assert run.flops == [pytest.approx(mlp_flops(4, 8, 8, 8, 8) - 40 / 50 * 2 * 4 * 8 * 8)]


class ExtraWork(Task):
    def __init__(self, when):
        super().__init__()
        self.when = when

    def training_step(self, batch, batch_idx):
        if self.when(batch_idx):
            torch.ones(50, 50) @ torch.ones(50, 50)
        return super().training_step(batch, batch_idx)


def test_extra_work_in_the_first_step_is_not_taken_for_the_rule():
    run = fit(ExtraWork(lambda step: step == 0), loader(30), log_every_n_steps=10)
    assert run.flops[1:] == 2 * [mlp_flops(4, 8, 16, 4)]


def test_a_recheck_finds_a_change_that_nothing_announces():
    run = fit(ExtraWork(lambda step: step >= 20), loader(100), log_every_n_steps=10)
    assert run.flops[0] == mlp_flops(4, 8, 16, 4)
    assert run.flops[-4:] == 4 * [mlp_flops(4, 8, 16, 4) + 2 * 50**3]
    assert run.description["inference_error"] == pytest.approx(run.flops[-1] / run.flops[0] - 1, abs=1e-3)


def total(run, window):
    return window * sum(run.flops)


def random_lengths(seed, count, *, vary):
    choose = random.Random(seed).randint
    return [choose(4, 60) if vary else 20 for _ in range(count)]


SEEDS = pytest.mark.parametrize("seed", range(3))
LENGTHS = pytest.mark.parametrize("vary", [False, True], ids=["fixed", "varying"])


class SecondLoss(Task):
    """On some steps, it adds a loss from a second network."""

    def __init__(self, when):
        super().__init__(GPT(width=8, layers=1, heads=1, kv_heads=1))
        self.second, self.when = GPT(width=16, layers=1, heads=1, kv_heads=1, vocabulary=92), when

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.second(batch).square().mean() if self.when(batch_idx) else 0)

    def flops(self, lengths):
        return [self.network.flops(2, n) + self.when(step) * self.second.flops(2, n) for step, n in enumerate(lengths)]


@pytest.mark.slow
@SEEDS
@LENGTHS
def test_a_loss_that_starts_late(seed, vary):
    start = random.Random(seed).randrange(60, 140)
    module, lengths = SecondLoss(lambda step: step >= start), random_lengths(seed, 200, vary=vary)
    run = fit(module, Batches(ids(2, length) for length in lengths), log_every_n_steps=50)
    assert total(run, 50) == pytest.approx(sum(module.flops(lengths)), rel=0.01)
    assert run.description["counted_steps"] <= (14 + 200 / 67 if vary else 5)


@pytest.mark.slow
@pytest.mark.parametrize(("period", "offset"), [(16, 0), (16, 15), (16, 7), (4, 0)])
@LENGTHS
def test_a_regulariser_on_every_few_steps(period, offset, vary):
    module, lengths = SecondLoss(lambda step: step % period == offset), random_lengths(offset, 400, vary=vary)
    run = fit(module, Batches(ids(2, length) for length in lengths), log_every_n_steps=50)
    assert total(run, 50) == pytest.approx(sum(module.flops(lengths)), rel=0.01)
    # With varying lengths, the first rows rest on one or two counts of the regulariser. Later rows are exact.
    settled = 3 if vary else 0
    assert run.flops[settled:] == pytest.approx(window_means(module.flops(lengths), 50)[settled:], rel=0.003)
    assert run.description["counted_steps"] <= (14 + 400 / 67 if vary else 6)


class LayerDrop(GPT):
    def __init__(self, seed):
        super().__init__(width=8, layers=12, heads=1, kv_heads=1)
        self.chance, self.flops_run = random.Random(seed), 0

    def forward(self, ids):
        x, kept = self.embedding(ids), [block for block in self.blocks if self.chance.random() >= 0.1]
        for block in kept:
            x = block(x)
        self.flops_run += self.flops(*ids.shape) - 3 * self.block_flops(*ids.shape) * (1 - len(kept) / 12)
        return self.head(x)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@LENGTHS
def test_layerdrop(seed, vary):
    network = LayerDrop(seed)
    run = fit(Task(network), Batches(ids(2, n) for n in random_lengths(seed, 40, vary=vary)), log_every_n_steps=10)
    assert total(run, 10) == pytest.approx(network.flops_run, rel=0.01)


@pytest.mark.slow
def test_a_branch_that_starts_late_in_compiled_code():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.is_late = nn.Linear(8, 8), nn.Linear(8, 8), False

        def forward(self, x):
            return self.second(self.first(x)) if self.is_late else self.first(x)

    class Switch(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            network.is_late = trainer.global_step >= 70

    network = Branching()
    module = Compilable(torch.compile(network, backend="aot_eager"))
    run = fit(module, Repeat(torch.randn(4, 8), 100), others=[Switch()], log_every_n_steps=50)
    assert total(run, 50) == 70 * mlp_flops(4, 8, 8) + 30 * mlp_flops(4, 8, 8, 8)


@pytest.mark.slow
def test_recompiling_for_a_new_shape_keeps_the_counts():
    sizes = [size for size in (4, 9, 6, 5) for _ in range(3)] + 20 * [4] + [7] + 17 * [5, 6, 9]
    module = Compilable(torch.compile(nn.Linear(8, 8), backend="aot_eager", dynamic=False))
    run = fit(module, Batches(torch.ones(size, 8) for size in sizes), log_every_n_steps=42)
    assert run.flops == pytest.approx(window_means([mlp_flops(size, 8, 8) for size in sizes], 42))
    assert run.description["counted_steps"] == 5  # One for each of the first four sizes, and one after the fifth.


class Unrolled(nn.Module):
    """A loop over time, so that each length has its own number of autograd nodes."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 8)

    def forward(self, x):
        state = 0
        for row in x.unbind(1):
            state = self.cell(row + state).tanh()
        return state


@pytest.mark.slow
def test_a_loop_over_time_needs_few_counts(messages):
    lengths = random_lengths(0, 100, vary=True)
    run = fit(Task(Unrolled()), Batches(torch.ones(2, length, 8) for length in lengths), log_every_n_steps=50)
    assert run.flops == pytest.approx(window_means([(3 * length - 1) * 2 * 2 * 8 * 8 for length in lengths], 50))
    assert (run.description["counted_steps"] <= 8, messages.warnings) == (True, [])


@pytest.mark.slow
def test_nodes_that_vary_to_no_effect_cost_no_row_and_no_warning(messages):
    class Wobbling(Task):
        def loss(self, batch):
            return sum([super().loss(batch)] * chance.randint(1, 9))

    chance = random.Random(0)
    run = fit(Wobbling(), loader(200), log_every_n_steps=1)
    assert run.flops == pytest.approx(200 * [mlp_flops(4, 8, 16, 4)])
    assert (run.description["counted_steps"] <= 8, messages.warnings) == (True, [])


@pytest.mark.parametrize("period", [2, 3, 5])
def test_a_generator_that_trains_every_few_steps(period):
    critic, generator = GAN.flops(8)
    run = fit(GAN(period), Repeat(torch.randn(8, 16), 90), log_every_n_steps=30)
    assert run.flops == pytest.approx(3 * [critic + generator / period])


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_steps_that_return_none_cost_only_their_forward():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return None if batch_idx % 4 == 2 else loss

    forward = 2 * 4 * (8 * 16 + 16 * 4)
    run = fit(Skipping(), loader(40), log_every_n_steps=20)
    assert run.flops == pytest.approx(2 * [(3 * mlp_flops(4, 8, 16, 4) + forward) / 4])


def planned(steps, flops_of, window=50):
    """Each window's estimated total over its true total, and the steps counted, for a model given as a function."""
    planner, ratios, counted = Planner(), [], 0
    for start in range(0, len(steps), window):
        true = estimated = 0
        uncounted = []
        for step, shapes in enumerate(steps[start : start + window], start):
            flops = flops_of(shapes)
            true += flops
            if planner.wants_count(step, shapes, may_recheck=True):
                planner.record(shapes, 1, 0, Work({"fp32": flops}))
                counted += 1
                estimated += flops
            else:
                uncounted.append(shapes)
        ratios.append((estimated + sum(planner.estimate(shapes, 1, 0).model for shapes in uncounted)) / true)
    return ratios, counted


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from([8, 64, 1024]), st.sampled_from([1, 16]))
def test_any_encoder_decoder_is_inferred(seed, width, most_samples):
    choose = random.Random(seed).randint

    def batch():
        samples, source, target = choose(1, most_samples), choose(8, 512), choose(8, 256)
        return (samples, source), (samples, source), (samples, target), (samples, target - 1)

    def flops(shapes):
        (samples, source), _, (_, target), _ = shapes
        return samples * (width * (16 * source + 14 * target) + 2 * (source**2 + source * target + target**2))

    ratios, counted = planned([batch() for _ in range(1000)], flops)
    assert ratios == pytest.approx([1] * 20, rel=0.02)
    assert counted <= 30


@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_batches_sorted_by_length(order):
    steps = [((8, length),) for length in range(10, 1010)][::order]
    ratios, counted = planned(steps, lambda shapes: 8 * (600 * shapes[0][1] + shapes[0][1] ** 2))
    assert ratios == pytest.approx([1] * 20, rel=0.02)
    assert counted <= 30


def test_lists_of_images_with_any_number_of_sizes():
    choose = random.Random(0).randint
    steps = [tuple((3, choose(50, 99), choose(50, 99)) for _ in range(choose(2, 8))) for _ in range(1000)]
    ratios, counted = planned(steps, lambda shapes: sum(100 * height * width + 1e5 for _, height, width in shapes))
    assert ratios == pytest.approx([1] * 20, rel=0.02)
    assert counted <= 30


def test_work_that_varies_by_chance_is_averaged_and_counts_thin_out():
    chance = random.Random(0)
    ratios, counted = planned(
        [((8, 8),)] * 100_000, lambda shapes: sum(chance.random() < 0.9 for _ in range(24)) * 1e6, window=5000
    )
    assert ratios == pytest.approx([1] * 20, rel=0.05)
    assert counted <= 150


def test_a_long_steady_run_is_counted_a_few_times():
    ratios, counted = planned([((8, 8),)] * 100_000, lambda shapes: 1e6, window=100_000)
    assert ratios == [1]
    assert 5 <= counted <= 10


def test_a_kind_of_step_that_counts_keep_missing_is_doubted_and_seldom_sought():
    planner, shapes, counted, chance = Planner(), ((8, 8),), 0, random.Random(0)
    for step in range(5000):
        if planner.wants_count(step, shapes, may_recheck=True):
            planner.record(shapes, 1, 100, Work({"fp32": 1e6}))
            counted += 1
        else:
            planner.step_went_uncounted(step, shapes, 1, 200 if chance.random() < 0.02 else 100)
    assert [planner.estimate(shapes, 1, nodes).doubt for nodes in (100, 200)] == [0, 0.5e6]
    assert counted <= 4 + 12  # The usual rechecks, and about the square root of 100 sightings.


def five_lengths(choose):
    return tuple((4, choose(1, 200)) for _ in range(5))


def five_encoders(shapes):
    return sum(length * (width + length) for (_, length), width in zip(shapes, (100, 10, 50, 300, 1), strict=True))


#: How to draw a batch's shapes, and its FLOPs.
POLYNOMIALS = {
    "five inputs": (five_lengths, lambda shapes: 100 * shapes[0][1] + sum(length for _, length in shapes[1:])),
    "five encoders": (five_lengths, five_encoders),
    "a graph with idle edges": (five_lengths, lambda shapes: sum(length for _, length in shapes[:3])),
    "attention over pixels": (
        lambda choose: ((2, *2 * [choose(4, 24)], 16),),
        lambda shapes: 64 * shapes[0][1] ** 2 + 6 * shapes[0][1] ** 4,
    ),
    "triangle attention": (
        lambda choose: ((choose(1, 8), choose(20, 300)),),
        lambda shapes: shapes[0][0] * (300 * shapes[0][1] ** 2 + 2 * shapes[0][1] ** 3),
    ),
    "eight images": (
        lambda choose: tuple((3, choose(50, 99), choose(50, 99)) for _ in range(8)),
        lambda shapes: sum(100 * height * width + 1e5 for _, height, width in shapes),
    ),
    "images padded to the largest": (
        lambda choose: tuple((3, choose(50, 99), choose(50, 99)) for _ in range(choose(2, 8))),
        lambda shapes: len(shapes) * max(shape[1] for shape in shapes) * max(shape[2] for shape in shapes),
    ),
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", POLYNOMIALS)
def test_many_sizes_and_high_powers_are_inferred(name, seed):
    draw, flops = POLYNOMIALS[name]
    choose = random.Random(seed).randint
    ratios, counted = planned([draw(choose) for _ in range(600)], flops)
    assert ratios == pytest.approx([1] * 12, rel=0.02)
    assert counted <= 24


class RowsByValue(Task):
    """Works on as many rows as the batch's first value says, which no shape shows."""

    def loss(self, batch):
        return super().loss(torch.ones(int(batch[0]), 8))


def fit_rows(folder, rows_of):
    """Returns the logged and the true FLOPs of each window, run.json's part, and the report's notes on FLOPs."""
    chance = random.Random(0)
    lengths = [chance.randint(50, 400) for _ in range(150)]
    batches = [torch.full([length], float(rows_of(length, chance))) for length in lengths]
    make_trainer(folder, [MFUMonitor()], log_every_n_steps=50).fit(RowsByValue(), Batches(batches))
    run = read_run(folder)
    assert len(run.values("throughput/train_batches_per_s")) == 3
    true = window_means([mlp_flops(int(batch[0]), 8, 16, 4) for batch in batches], 50)
    notes = [note for note in report(folder)["notes"] if note.startswith("FLOPs and MFU")]
    return list(run.curves.get("flops/per_batch", {}).values()), true, run.description, notes


def test_exact_inference_says_nothing(tmp_path, messages):
    logged, true, description, notes = fit_rows(tmp_path, lambda length, chance: length)
    assert logged == pytest.approx(true)
    assert (description["inference_error"], description["windows_left_out"], notes, messages.warnings) == (0, 0, [], [])


@pytest.mark.slow
def test_inexact_inference_gives_its_error(tmp_path, messages):
    logged, true, description, (note,) = fit_rows(tmp_path, lambda length, chance: length * chance.uniform(0.85, 1.15))
    # A step lies 7.5% from the mean on average, and a fit to a dozen counts adds some more.
    assert 0.04 < description["inference_error"] < 0.2
    assert logged == pytest.approx(true, rel=description["inference_error"])
    assert "may be off by about" in note
    assert len(messages.warnings) == len(messages.containing("may be off by about")) == 1


@pytest.mark.slow
def test_work_that_cannot_be_inferred_gets_no_figure(tmp_path, messages):
    logged, _, description, (note,) = fit_rows(tmp_path, lambda length, chance: 10 ** chance.uniform(1, 3))
    assert (logged, description["windows_left_out"]) == ([], 3)
    assert "left out of 3 rows" in note
    assert len(messages.warnings) == len(messages.containing("left out")) == 1
