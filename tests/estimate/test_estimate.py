"""`estimate_memory` with no card, against closed forms."""

import dataclasses
import functools
import json
import logging
import os
import pickle
import random
import re
import sys
import threading
import warnings
from pathlib import Path

import lightning.pytorch as pl
import numpy
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.architectures import ARCHITECTURES, Task, classify, from_timm, from_torchvision, labelled
from benchmarks.on_the_card import quick_estimate
from lightning_gpustats import estimate_memory
from lightning_gpustats._estimate import as_on_cuda
from lightning_gpustats._estimate.settings import cards_called, known_cards, short_name
from lightning_gpustats._format.units import MIB
from tests.estimate.support import DEPTH, ROW, WEIGHT, WIDTH, WORKSPACES, Block, Stack, near, peak, rows

MODEL = DEPTH * WEIGHT
BATCH = 65536
GIB = 1024 * MIB


def line_of(function):
    return f"{__file__}:{function.__code__.co_firstlineno}"


@pytest.fixture(scope="module")
def estimate():
    return estimate_memory(Stack, rows(BATCH), memory_gib=4)


def test_the_peak_is_split_by_kind_and_by_block(estimate):
    # The batch and two tensors a layer are kept. The last layer's gradient then takes the place of its output.
    assert estimate.peak_bytes == near(3 * MODEL + (2 * DEPTH + 1) * BATCH * ROW + WORKSPACES + MODEL)
    assert sum(estimate.kinds.values()) == estimate.peak_bytes
    assert (estimate.kinds["parameters"], estimate.kinds["optimizer"]) == (MODEL, 2 * MODEL)
    assert estimate.kinds["activations"] >= 2 * DEPTH * BATCH * ROW
    blocks = {block.name: block for block in estimate.modules}
    assert blocks["layers.*.linear"].count == DEPTH
    assert blocks["layers.*"].memory_bytes == sum(
        blocks[f"layers.*.{part}"].memory_bytes for part in ("linear", "gelu")
    )


def test_the_answer_and_the_largest_batch(estimate):
    assert (estimate.fits, estimate.capacity_bytes) == ("no", 4 * GIB)
    assert estimate.peak_bytes < estimate.needed_bytes[0] < estimate.needed_bytes[1]
    most_conceivable = (4 * GIB - 3 * MODEL - WORKSPACES) / ((2 * DEPTH + 1) * ROW)
    assert 0.65 * most_conceivable < estimate.max_batch_size < 0.85 * most_conceivable
    sizes = (estimate.max_batch_size, int(0.88 * most_conceivable))
    assert [quick_estimate(Stack, rows(size), memory_gib=4).fits for size in sizes] == ["yes", "borderline"]


def test_the_alternatives(estimate):
    by_change = {(row.change, row.devices): row for row in estimate.alternatives}
    fsdp = [("FSDP with auto_wrap_policy={Block}", count) for count in (2, 4, 8, 16, 32, 64)]
    mixed, checkpointed = ('precision="bf16-mixed"', 1), ("activation checkpointing of each Block", 1)
    assert list(by_change) == [mixed, checkpointed, ("accumulate_grad_batches=2", 1), ("DDP", 2), *fsdp]
    assert by_change[mixed].peak_bytes < 0.7 * estimate.peak_bytes
    assert by_change[checkpointed].peak_bytes < estimate.peak_bytes - BATCH * ROW
    assert (by_change["DDP", 2].batch_size, by_change["DDP", 2].fits) == (BATCH // 2, "yes")
    assert {by_change[row].fits for row in fsdp} == {"no"}  # Sharding does nothing for activations.


@pytest.mark.parametrize(("fewest", "printed"), [(2, [2]), (8, [2, 4, 8]), (128, [2, 4, 8, 16, 32, 64])])
def test_the_printed_table_stops_at_the_fewest_cards_that_fit(estimate, fewest, printed):
    sharded = [row for row in estimate.alternatives if row.change.startswith("FSDP")]
    judged = [dataclasses.replace(row, fits="yes" if row.devices >= fewest else "borderline") for row in sharded]
    text = str(dataclasses.replace(estimate, alternatives=judged))
    assert [int(cards) for cards in re.findall(r"\{Block\} +(\d+)", text)] == printed


def test_it_prints_pickles_and_turns_into_json(estimate):
    assert str(estimate).startswith("no: It does not fit on the 4 GiB card with a batch of 65,536.")
    assert "layers.* (x4)" in str(estimate)
    assert len(estimate.limits) == 1
    assert pickle.loads(pickle.dumps(estimate)) == estimate
    assert json.loads(json.dumps(estimate.to_dict())) == estimate.to_dict()
    assert estimate.to_dict()["format_version"] == 1


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (torch.optim.Adam, 5),  # Weights, gradients, two moments, and foreach's square roots.
        (functools.partial(torch.optim.Adam, fused=True), 4),
        (functools.partial(torch.optim.SGD, momentum=0.9), 3),
    ],
)
def test_optimizers_run_as_on_cuda(optimizer, copies):
    assert peak(lambda: Stack(optimizer=optimizer)) == near(copies * MODEL + WORKSPACES)


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({"precision": "bf16-true"}, 2.5),
        ({"precision": 64}, 10),
        ({"devices": 2}, 6),
        ({"devices": 2, "strategy": DDPStrategy(gradient_as_bucket_view=True)}, 5),
        # The whole model is gathered, and its gradients are joined into one, beside the shards of weights and moments.
        ({"devices": 8, "strategy": "fsdp"}, 3 + 3 / 8),
    ],
)
def test_precisions_and_strategies(settings, copies):
    assert peak(**settings) == near(copies * MODEL + WORKSPACES)


def test_fsdp_gathers_one_block_at_a_time():
    assert peak(strategy=FSDPStrategy(auto_wrap_policy={Block}), devices=64) < WORKSPACES + 5 * WEIGHT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "operation", "expected"),
    [
        ("16-mixed", lambda x: x, torch.float16),
        ("bf16-mixed", lambda x: x.softmax(-1), torch.float32),
        ("bf16-mixed", lambda x: functional.layer_norm(x, (WIDTH,)), torch.float32),
        ("bf16-mixed", lambda x: x**2, torch.float32),
        ("bf16-mixed", lambda x: functional.avg_pool3d(x.view(1, 2, 2, 2, -1), 2), torch.bfloat16),  # The CPU: fp32.
        (
            "bf16-mixed",
            lambda x: torch.autocast("cuda", enabled=False)(torch.mm)(x.float(), x.float().T),
            torch.float32,
        ),
        ("32-true", lambda x: torch.autocast("cuda")(torch.mm)(x, x.T), torch.float16),
    ],
)
def test_autocast_follows_cudas_lists(precision, operation, expected):
    seen = set()
    peak(lambda: Stack(lambda _, x: seen.add(operation(x).dtype) or x.sum()), precision=precision)
    assert seen == {expected}


def test_the_autocast_lists_cover_torchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    ours = {
        "LOWER_PRECISION_FP": as_on_cuda.LOWER_PRECISION,
        "FP32": as_on_cuda.FULL_PRECISION,
        "PROMOTE": as_on_cuda.WIDEST,
        "FP32_SET_OPT_DTYPE": as_on_cuda.FULL_PRECISION_RESULT,
    }
    for macro, names in ours.items():
        body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header + "\n\n", re.DOTALL)[1]
        assert {name.replace(", ", ".") for name in re.findall(r" _\((.*?)\)", body)} <= set(names.split())


def test_attention_keeps_its_matrix_only_where_the_card_has_no_fused_kernel():
    def attend(_, features):
        heads = features.view(1, -1, 32, 64).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).sum()

    matrix = 32 * 4096 * 4096 * 2
    fused, unfused = (peak(lambda: Stack(attend), rows(4096), gpu=gpu, precision="bf16-true") for gpu in ("H100", "T4"))
    assert fused < matrix < unfused / 2


class OperatorNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.name())
        return operator(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "width", "is_masked", "preferred", "otherwise"),
    [
        ("H100", 64, False, "cudnn", "flash"),
        ("H100", 256, True, "cudnn", "efficient"),
        ("B200", 128, False, "cudnn", "flash"),
        ("B200", 256, False, "flash", "flash"),
        ("H100", 4, False, "flash", "flash"),
        ("A100-40GB", 64, False, "flash", "flash"),
    ],
)
def test_the_newest_cards_prefer_cudnns_attention(gpu, width, is_masked, preferred, otherwise):
    mode = OperatorNames()

    def attend(_, features):
        heads = features.view(1, 16, -1, width).transpose(1, 2)
        with mode:
            mask = features.new_ones(16, 16, dtype=torch.bool) if is_masked else None
            return functional.scaled_dot_product_attention(heads, heads, heads, mask).sum()

    peak(lambda: Stack(attend), rows(16), gpu=gpu, precision="bf16-true")
    kernel = preferred if torch.__version__ >= "2.11" and torch.backends.cuda.cudnn_sdp_enabled() else otherwise
    assert {name for name in mode.names if "attention" in name} == {f"aten::_scaled_dot_product_{kernel}_attention"}


def test_the_backward_of_attention_takes_the_workspace_of_its_kernel():
    heads, length, width = 32, 2048, 72
    nbytes, row_sums = heads * length * width * 2, heads * length * 4

    def attend(table, _):
        return functional.scaled_dot_product_attention(*[table.weight.view(1, heads, length, width)] * 3).sum()

    # Both hold the input, the output, three gradients, and the queries' gradient once more in fp32. Flash attention
    # rounds the width of that one up to 96, and copies the output and its gradient to a layout of its own.
    cudnn, flash = 7 * nbytes + 2 * row_sums, (7 + 2 * 96 / width) * nbytes + 2 * row_sums
    is_preferred = torch.__version__ >= "2.11" and torch.backends.cuda.cudnn_sdp_enabled()
    module = Task(nn.Embedding(heads * length, width), attend, torch.optim.SGD)
    peaks = [peak(module, gpu=gpu, precision="bf16-true") for gpu in ("H100", "A100-40GB")]
    assert peaks == [near(cudnn if is_preferred else flash), near(flash)]


def test_dropout_keeps_one_byte_an_element():
    def build(count):
        return lambda: Stack(lambda _, features: nn.Sequential(*[nn.Dropout()] * count)(features).sum())

    assert peak(build(6), rows(BATCH)) - peak(build(2), rows(BATCH)) == near(4 * BATCH * WIDTH)


def test_a_terabyte_takes_no_memory():
    def build():
        module = Stack(optimizer=torch.optim.SGD)
        module.unused = nn.Linear(2**19, 2**19, bias=False)
        return module

    assert peak(build) == near(2**40)


def test_hooks_that_build_the_model_and_ask_the_trainer():
    class Late(pytorch_lightning.LightningModule):
        def configure_model(self):
            self.layers = nn.Sequential(*(Block() for _ in range(DEPTH)))

        def training_step(self, batch, batch_idx):
            return self.layers(batch["rows"].cuda() + torch.ones(1, device="cuda:0")).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def prepare_data(self):
            raise AssertionError("This would download")

        on_train_end = on_fit_end = teardown = prepare_data

    module = Late()
    assert peak(module, {"rows": rows(2), "names": ["a", "b"]}) == near(5 * MODEL + WORKSPACES)
    assert not hasattr(module, "layers")


@pytest.mark.slow
def test_a_step_that_logs_checks_and_keeps_metrics():
    def finish(module, features):
        loss, labels = features.sum(), torch.zeros(len(features), dtype=torch.long, device=module.device)
        assert torch.isfinite(loss)
        assert not features.isnan().any()
        module.log_dict({"loss": loss.item(), "right": int((features.argmax(-1) == labels).sum())})
        module.log("accuracy", module.accuracy(features, labels), prog_bar=True)
        module.logger.experiment.add_text("first", f"{features[0].detach().cpu().numpy()[0]} {loss:.2f}")
        return loss

    module = Stack(finish)
    module.accuracy = torchmetrics.Accuracy("multiclass", num_classes=WIDTH)
    result = estimate_memory(module, rows(2), memory_gib=0.5)
    assert result.peak_bytes >= 5 * MODEL + WORKSPACES
    assert result.uncovered == []
    assert module.accuracy.update_count == 0


@pytest.mark.parametrize(
    "finish",
    [
        lambda _, x: torch.distributions.Normal(x, x.exp()).rsample().sum(),
        lambda _, x: x.to(torch.promote_types(x.dtype, torch.half)).sum(),
        lambda module, x: module.lazy(x).sum(),
        lambda module, x: torch.autograd.grad(x.sum(), x, create_graph=True)[0].norm() + module.all_gather(x).sum(),
    ],
)
def test_less_usual_steps(finish):
    module = Stack(finish)
    module.lazy = nn.LazyLinear(1)
    assert peak(module) == near(5 * MODEL + WORKSPACES)
    assert module.lazy.has_uninitialized_params()


def test_fsdp_shards_state_that_an_optimizer_makes_at_once():
    adagrad = peak(lambda: Stack(optimizer=torch.optim.Adagrad), strategy="fsdp", devices=8)
    assert adagrad == near((3 + 2 / 8) * MODEL + WORKSPACES)


def swallows_the_error(_, features):
    try:
        return features[features > 0].sum()
    except Exception:
        return features.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "finish",
    [
        lambda _, x: x[x > 0].sum(),
        lambda _, x: x[:, x[0].nonzero()].sum(),
        lambda _, x: x.unique().sum(),
        lambda _, x: x.to_sparse().sum(),
        lambda _, x: x[:, : int(x.argmax())].exp().sum(),
        lambda _, x: sum(part.sum() for part in x.split(x.argmax(0)[:2].tolist(), 1)),
    ],
)
def test_shapes_that_depend_on_data_get_the_line_and_no_number(finish):
    with pytest.raises(ValueError, match=rf"(?s)(?=.*depends? on data).*{re.escape(line_of(finish))}"):
        estimate_memory(lambda: Stack(finish), rows(2), gpu="H100")


def test_the_refusal_stands_even_if_the_step_catches_it():
    with pytest.raises(ValueError, match="Shapes depend on data"):
        peak(lambda: Stack(swallows_the_error))


def test_a_selection_that_depends_on_no_data_is_fine():
    evens = Stack(lambda _, features: features[:, torch.arange(WIDTH) % 2 == 0].sum())
    assert peak(evens) == near(5 * MODEL + WORKSPACES)


@torch.library.custom_op("gpustats_tests::halve", mutates_args=())
def halve(features: torch.Tensor) -> torch.Tensor:
    return features[:, ::2].clone()


@pytest.mark.slow
def test_compilation_and_custom_kernels_are_limits_and_the_compiler_still_works():
    graphs = []

    def add_up(features):
        return features.sum()

    total = torch.compile(add_up, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    module = Stack(lambda _, features: total(features) + halve(features.detach()).sum())
    module.layers[0].compile(backend="eager")
    module.layers[1] = torch.compile(module.layers[1], backend="eager")
    module.layers[2].forward = torch.compile(module.layers[2].forward, backend="eager")
    result = estimate_memory(module, rows(2), memory_gib=0.5)
    assert result.peak_bytes == near(5 * MODEL + WORKSPACES)
    assert "torch.compile" in result.limits[0]
    assert "gpustats_tests::halve" in result.limits[1]
    assert (len(graphs), total(torch.ones(3)).item(), len(graphs)) == (0, 3, 1)


def state_of_the_process():
    with torch.autocast("cpu"):
        cast = torch.ones(2).bfloat16().softmax(0).dtype, torch.ones(2, 2).mm(torch.ones(2, 2)).dtype
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    patched = torch.autocast.__init__, torch.clear_autocast_cache, threading.Thread.start, os.write, sys.meta_path[:]
    level = logging.getLogger("lightning.pytorch").level
    return cast, generators, patched, level, dict(os.environ), threading.active_count(), os.listdir()


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_the_module_and_the_process_are_left_as_they_were(fails, capsys, monkeypatch):
    monkeypatch.setenv("GPUSTATS", "1")
    module = Stack(lambda m, features: m.kept.append(1) or m.norm(features).sum() / (1 // (not fails)))
    module.norm, module.kept, module.lock = nn.BatchNorm1d(WIDTH), [], threading.Lock()
    module.eval()
    batch = torch.randn(2, WIDTH)
    weights, process, attributes = pickle.dumps(module.norm), state_of_the_process(), dict(vars(module))
    original_batch, original_weight = batch.clone(), module.layers[0].linear.weight.clone()
    if fails:
        with pytest.raises(ValueError, match=rf"{re.escape(__file__)}:\d+ it raised ZeroDivisionError"):
            estimate_memory(module, batch, memory_gib=0.5, precision="bf16-true")
    else:
        estimate_memory(module, batch, memory_gib=0.5, precision="bf16-true")
    assert (pickle.dumps(module.norm), state_of_the_process(), vars(module)) == (weights, process, attributes)
    assert torch.equal(batch, original_batch)
    assert torch.equal(module.layers[0].linear.weight, original_weight)
    assert (module.kept, [parameter.grad for parameter in module.layers.parameters()]) == ([], [None] * DEPTH)
    assert capsys.readouterr() == ("", "")


def test_the_steps_warnings_and_filters_are_the_users_own():
    def finish(_, features):
        warnings.warn("Said by the step", stacklevel=1)
        return features.sum()

    with pytest.warns(UserWarning, match="Said by the step") as caught:
        peak(lambda: Stack(finish).eval())
    assert not [warning for warning in caught if "eval mode" in str(warning.message)]  # That is Lightning's advice.
    with warnings.catch_warnings():
        peak(lambda: Stack(lambda _, features: warnings.filterwarnings("ignore", "Set meanwhile") or features.sum()))
        assert warnings.filters[0][1].pattern == "Set meanwhile"


class Graph:
    """A batch that moves itself in place, as those of PyTorch Geometric do."""

    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        self.nodes = self.nodes.to(device)
        return self


def test_a_batch_of_a_class_of_its_own_is_counted_and_left_as_it_was():
    class OnGraphs(Stack):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.nodes, batch_idx)

    batch = Graph(nodes := rows(BATCH))
    assert peak(OnGraphs, batch) == near(4 * MODEL + (2 * DEPTH + 1) * BATCH * ROW + WORKSPACES)
    assert batch.nodes is nodes


def test_a_closure_over_the_original_is_refused_and_gets_no_gradient():
    module = Stack()
    module.finish = lambda _, features: module.layers[0](features).sum()
    with pytest.raises(ValueError, match="Pass a function that builds the module"):
        peak(module)
    assert module.layers[0].linear.weight.grad is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [
        from_torchvision("vit_b_16", num_classes=10),
        from_torchvision("regnet_y_400mf"),
        from_timm("convnext_atto", drop_path_rate=0.1),
    ],
)
def test_constructors_that_read_values(network):
    built = []
    nbytes = peak(
        lambda: built.append(network()) or Task(built[0], classify, torch.optim.Adam), labelled(3, 224, 224)(2)
    )
    model = sum(parameter.nbytes for parameter in built[0].parameters())
    assert 5 * model < nbytes - WORKSPACES < 5 * model + 200 * MIB


@pytest.mark.slow
def test_lora_keeps_state_only_for_its_adapters():
    architecture = ARCHITECTURES["llama-lora"]
    result = estimate_memory(architecture.module, architecture.batch(1), memory_gib=0.5, precision="64-true")
    # In each of three layers, two adapters of rank 8: from 512 to 512, and from 512 to 128.
    assert result.kinds["optimizer"] == 2 * 8 * 3 * 8 * (512 + 512 + 512 + 128)
    assert result.max_batch_size == 0
    assert any("checkpointing of each LlamaDecoderLayer" in row.change for row in result.alternatives)


class Frozen(Block):
    """If gradients flow through it, it keeps two tensors, and one when checkpointed."""

    def forward(self, features):
        return self.gelu(super().forward(features))


@pytest.mark.slow
@pytest.mark.parametrize(("is_prompted", "expected"), [(False, "Block"), (True, "Frozen")])
def test_checkpointing_picks_the_blocks_that_keep_activations(is_prompted, expected):
    class Distilling(Stack):
        def __init__(self):
            super().__init__(optimizer=torch.optim.SGD)
            self.frozen = nn.Sequential(*(Frozen() for _ in range(4 * DEPTH))).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            if is_prompted:
                return self.frozen(self.layers(batch)).sum()
            self.frozen(batch)
            return self.layers(batch).sum()

    result = estimate_memory(Distilling, rows(BATCH), memory_gib=0.5, precision="bf16-true")
    [row] = [row for row in result.alternatives if row.change.startswith("activation")]
    assert row.change == f"activation checkpointing of each {expected}"
    assert row.peak_bytes < result.peak_bytes - (3 * DEPTH if is_prompted else 1) * BATCH * ROW / 2
    assert any(row.change == "FSDP with auto_wrap_policy={Frozen}" for row in result.alternatives)


@pytest.mark.slow
def test_a_batch_that_cannot_be_resized_has_no_largest_size():
    @dataclasses.dataclass
    class Sample:
        features: torch.Tensor

    class Fixed(Stack):
        def transfer_batch_to_device(self, batch, device, index):
            return batch.features.to(device).view(3, WIDTH)

    result = estimate_memory(Fixed, Sample(rows(3)), gpu="H100", precision="bf16-true")
    assert (result.fits, result.max_batch_size) == ("yes", None)
    assert any(limit.startswith("The largest batch is unknown") for limit in result.limits)


@pytest.mark.parametrize(
    ("name", "mib"),
    [
        ("h100", 81559),
        ("NVIDIA H100 NVL", 95830),
        ("A100 80GB PCIe", 81920),
        ("a100-40g", 40960),
        ("rtx4090", 24564),
        ("L4 24 GB", 23034),
    ],
)
def test_cards_by_their_usual_names(name, mib):
    assert [card.memory_bytes for card in cards_called(name)] == [mib * MIB]


def test_every_listed_choice_names_its_own_card():
    assert [cards_called(short_name(card)) for card in known_cards()] == [[card] for card in known_cards()]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gpu": "H1000"}, ValueError, "gpu='H1000' is not a known card.*T4.*H200"),
        ({"gpu": "A100"}, ValueError, "several sizes.*A100-40GB, A100-80GB"),
        ({"gpu": 0}, TypeError, "gpu must be"),
        ({"memory_gib": -1}, ValueError, "memory_gib"),
        ({"precision": "fp8"}, ValueError, "precision='fp8'.*bf16-mixed"),
        ({"strategy": "deepspeed"}, ValueError, "strategy='deepspeed'.*ddp, fsdp"),
        ({"strategy": FSDPStrategy(cpu_offload=True)}, ValueError, "without cpu_offload"),
        ({"devices": 0}, ValueError, "devices"),
        ({"accumulate_grad_batches": 1.5}, TypeError, "accumulate_grad_batches"),
        ({"module": "gpt2"}, TypeError, "LightningModule, an nn.Module.*not a str"),
        ({"optimizer": torch.optim.SGD}, ValueError, "configure_optimizers"),
        ({"module": pl.LightningModule}, ValueError, "training_step"),
        ({"module": lambda: Stack(lambda *_: None)}, ValueError, "never led to a backward pass"),
        ({"callbacks": [pl.Callback]}, TypeError, "callbacks must be instances"),
        ({"val_batch": rows(2)}, ValueError, "no validation_step"),
        ({"val_batch": rows(0)}, ValueError, "val_batch has no samples"),
        ({"batch": rows(0)}, ValueError, "no samples"),
        ({"batch": torch.ones(2, 3)}, ValueError, r"support.py:\d+ it raised RuntimeError"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        estimate_memory(**{"module": Stack, "batch": rows(2), "gpu": "H100", **arguments})
