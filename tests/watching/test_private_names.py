"""Any private name, or any function that we patch, may go in a later release. Each goes here in turn.

A monitor then loses one feature and gives one warning, and training goes on. An estimate raises an error that names it.
Each name is tested by a run that needs it, and the test fails if that run never looks the name up.
"""

import contextlib
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import lightning_gpustats
from lightning_gpustats import (
    EmbeddingStatsMonitor,
    GPUStatsMonitor,
    MemoryTracerCallback,
    MFUMonitor,
    TimeTracerCallback,
)
from lightning_gpustats._core.ranks import collectives_started, shared_store
from lightning_gpustats._flops.peak import measure_peaks
from lightning_gpustats._torch import patch, private
from lightning_gpustats._torch.dispatcher import TAP
from tests.support import ROOT, in_new_process, read_csv
from tests.watching.running import Stepping, train

ROWS = {**private.NAMES, **private.PATCHED}
STEPS = 5
#: A key for each part of the package.
SIGNS = {"batch_time/intra_step_ms", "throughput/samples_per_s", "flops/per_batch", "memory/peak_mib"}
SIGNS.add("embedding/network.0/active_rows")
#: These names take `flops/per_batch` with them. The others take only some detail.
COUNTING = {"operator_names", "find_operator", "has_kernel", "kernel_library", "keys_below", "DispatchKey"}
COUNTING.add("parse_schema")


@contextlib.contextmanager
def removed(name):
    """Torch itself needs most of these names, so only our way to the name is cut."""
    table, locate, looked_up = private.NAMES if name in private.NAMES else private.PATCHED, private.locate, set()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(table, name, table[name]._replace(path="torch:_gone"))
        monkeypatch.setattr(private, "locate", lambda wanted: looked_up.add(wanted) or locate(wanted))
        vars(private).pop(name, None)
        try:
            yield
        finally:
            vars(private).pop(name, None)
            # Where autograd's thread cannot be told from an unknown one, the counter's kernels rightly stay for good.
            TAP._has_unseen_thread = False
            TAP.withdraw()
    assert name in looked_up, f"This run does not need {name}. Give it one that does, or delete its row."


def look_up(module, ids):
    return module.network(ids)


def fit(callbacks, step=look_up, folder=".", **options):
    def network():
        return nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8))

    return train(Path(folder), step, callbacks, network, torch.arange(4), STEPS, **options)


@functools.cache
def unwatched_weights():
    return fit([], folder="plain").state_dict()


def monitored(accelerator="cpu", *more, profile_cpu=False):
    """Returns the keys that were lost."""
    monitors = [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback(profile_cpu=profile_cpu), EmbeddingStatsMonitor()]
    module = fit([*monitors, *more], accelerator=accelerator)
    assert module.global_step == STEPS
    if accelerator == "cpu":
        torch.testing.assert_close(module.state_dict(), unwatched_weights(), rtol=0, atol=0)
    return SIGNS - read_csv(".").keys()


def with_the_cpus_profiler():
    return monitored(profile_cpu=True)


def with_time_traced():
    return monitored("cpu", TimeTracerCallback(warmup=1, steps=1))


def beside_compiled_code():
    importlib.import_module("torch._inductor.codecache")
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(torch.ones(1))
    return monitored()


def beside_triton():
    pytest.importorskip("triton.runtime.jit")
    return monitored()


def as_on_an_older_torch():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(torch.autograd.SavedTensor, "data", raising=False)
        return monitored()


def in_a_process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        # A run asks for these only with several ranks, and the second only once a rank has stalled.
        shared_store()
        collectives_started()
        return monitored()
    finally:
        torch.distributed.destroy_process_group()


def running_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        fit([MemoryTracerCallback()], lambda *_: torch.empty(2**40, device="cuda"), accelerator="cuda")
    assert Path("gpustats/oom-rank0.json").exists()
    return set()


def measuring_the_fp8_peak():
    assert measure_peaks(torch.device("cpu"), ["fp8"]) == {}
    return set()


#: The names that an ordinary run does not need, and a run that does.
SPECIAL_RUNS = {
    **dict.fromkeys(("is_profiling", "profiler_types", "prepare_profiler", "enable_profiler"), with_the_cpus_profiler),
    **dict.fromkeys(("disable_profiler", "user_prepares_profiler", "user_enables_profiler"), with_the_cpus_profiler),
    **dict.fromkeys(("enter_range", "exit_range", "custom_operators"), with_time_traced),
    **dict.fromkeys(("default_store", "collectives_started"), in_a_process_group),
    "run_backward": running_out_of_memory,
    "generated_code": beside_compiled_code,
    "launch_triton": beside_triton,
    "user_hooks_saved_tensors": as_on_an_older_torch,
    "scaled_mm": measuring_the_fp8_peak,
}
FOR_ESTIMATES = [name for name, row in ROWS.items() if "estimating memory" in row.feature]
ONLY_ON_CUDA = [name for name, row in ROWS.items() if "cuda" in row.path.lower() or name == "run_backward"]
#: An ordinary run looks these up on either device. On CUDA, backward has a thread of its own.
ORDINARY = sorted(ROWS.keys() - {*SPECIAL_RUNS, *ONLY_ON_CUDA, *FOR_ESTIMATES} | COUNTING)
#: A process looks these up once.
ONCE = {"attach_oom_observer", "DispatchMode"}


def lost_without(name, accelerator):
    with removed(name):
        return SPECIAL_RUNS[name]() if name in SPECIAL_RUNS else monitored(accelerator)


@pytest.mark.slow
@pytest.mark.plants_failure
@pytest.mark.parametrize(
    ("name", "accelerator"),
    [(name, "cpu") for name in (*ORDINARY, *SPECIAL_RUNS) if name not in ONLY_ON_CUDA]
    + [pytest.param(name, "cuda", marks=pytest.mark.simulator) for name in (*ORDINARY, *ONLY_ON_CUDA)],
)
def test_training_goes_on_without_each_name(name, accelerator, messages):
    if name in ONCE:
        lost, messages = in_new_process(lost_without, name, accelerator)
    else:
        lost = lost_without(name, accelerator)
    warnings = [warning for warning in messages.warnings if "ran out of memory" not in warning]
    assert len(lost) <= len(warnings) <= 1
    assert warnings == messages.containing("has no torch._gone")
    assert name not in COUNTING or lost == {"flops/per_batch"}


def attend(features):
    heads = features.view(1, 1, 4, 8)
    return functional.scaled_dot_product_attention(heads, heads, heads)


#: The names that only some steps need: the layer, the card and the precision of such a step.
SPECIAL_ESTIMATES = {
    "cudnn_attention": (attend, "H100", "bf16-true"),
    "flash_attention": (attend, "L4", "bf16-true"),
    "efficient_attention": (attend, "L4", "32-true"),
    "math_attention": (attend, "L4", "64-true"),
    "fused_lstm_cell": (lambda features: nn.LSTMCell(8, 8)(features)[0], "L4", "32-true"),
    "fused_gru_cell": (lambda features: nn.GRUCell(8, 8)(features), "L4", "32-true"),
}


def estimate_without(name):
    layer, gpu, precision = SPECIAL_ESTIMATES.get(name, (torch.relu, "L4", "bf16-mixed"))
    module = Stepping(lambda module, batch: layer(module.network(batch)))
    patched_before = set(patch._patches)
    with removed(name), pytest.raises((private.MissingTorchName, ValueError), match=r"has no torch\._gone"):
        lightning_gpustats.estimate_memory(module, torch.ones(4, 8), gpu=gpu, precision=precision)
    assert set(patch._patches) == patched_before
    Path("written").touch()  # The guard has been lifted.


@pytest.mark.slow
@pytest.mark.parametrize("name", FOR_ESTIMATES)
def test_an_estimate_names_what_is_missing(name):
    if name == "cudnn_attention" and (torch.__version__ < "2.11" or not torch.backends.cuda.cudnn_sdp_enabled()):
        pytest.skip("this torch does not prefer cuDNN's attention")
    in_new_process(estimate_without, name) if name in ONCE else estimate_without(name)


def test_every_name_is_in_this_torch():
    needs_a_cuda_build = {*ONLY_ON_CUDA, "launch_triton"}
    for name in ROWS.keys() - (set() if torch.version.cuda else needs_a_cuda_build):
        private.locate(name)


def without_node_numbers():
    del torch._C._autograd._get_sequence_nr
    return monitored()


@pytest.mark.slow
def test_a_name_that_is_really_gone():
    lost, messages = in_new_process(without_node_numbers)
    assert lost == set()
    assert len(messages.warnings) == len(messages.containing("has no torch._C._autograd._get_sequence_nr")) == 1


@pytest.mark.parametrize(
    "pattern",
    [
        r"^\s*(from|import) torch[\w.]*(\._| import _)|^[^#\"]*\b(torch|dist)(\.\w+)*\._[^_]",
        r"^\s*(from|import) unittest|\bwrap_attribute\b",
    ],
    ids=["private names", "patches"],
)
def test_no_other_folder_has_any(pattern):
    package = ROOT / "lightning_gpustats"
    files = (path for path in package.rglob("*.py") if package / "_torch" not in path.parents)
    assert [path.name for path in files if re.search(pattern, path.read_text(), re.MULTILINE)] == []
