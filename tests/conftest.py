"""Marks that decide where a test can run, and fixtures for every test."""

import contextlib
import gc
import logging
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger

from lightning_gpustats import _log as log
from lightning_gpustats._estimate import isolation
from tests.clock import ScriptedClock
from tests.embedding.simulated_counts import any_bits_as_a_count

SIMULATED = os.environ.get("SIMGPU") == "1"

# No test may reach beyond this machine.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
# Each of Inductor's workers would import torch, to compile a few small kernels.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulator") or item.get_closest_marker("physical"):
            item.add_marker("cuda")


def pytest_collection_finish():
    """The test files import many libraries, and each garbage collection would take a second to walk their objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _as_in_a_small_program(request):
    """An estimate searches the globals of the user's modules, which here would lead to every test and to pytest."""
    is_users_file, tests = isolation._is_users_file, Path(__file__).parent
    searched = (str(request.path), str(tests / "estimate"))

    def is_searched(path):
        return is_users_file(path) and (path.startswith(searched) or not path.startswith(str(tests)))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(isolation, "_is_users_file", is_searched)
        monkeypatch.setattr(isolation, "_LEAVES", (*isolation._LEAVES, pytest.Config, pytest.Session, pytest.Item))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not (SIMULATED or torch.cuda.is_available()):
        pytest.skip("no GPU, and " + os.environ.get("SIMGPU_UNAVAILABLE", "not started through tests/simgpu/run"))
    if item.get_closest_marker("simulator") and not SIMULATED:
        pytest.skip("needs the simulator's ground truth")
    if item.get_closest_marker("physical") and SIMULATED:
        pytest.skip("needs a physical card")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"In CI a skip is a failure: {report.longrepr}"


@pytest.fixture(autouse=True)
def _own_folder_and_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log.forget_messages()
    yield
    log.set_log_level("INFO")
    log.log_to_file(None)
    log.set_rank(0)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A job that a shell starts in the background ignores Ctrl-C, and so does Lightning once it has had one."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(autouse=True)
def _simulated_counts():
    """Whatever a test counts on the simulated card is stale bits, which depend on the tests before it."""
    with any_bits_as_a_count() if SIMULATED else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _no_earlier_peak():
    """A run logs no peak while the allocator's high-water mark is that of an earlier test."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


@pytest.fixture(autouse=True)
def messages(request):
    """The package's log records. Our own errors become warnings, so a test fails on any that it did not plant."""
    from tests.support import Messages

    handler = Messages()
    logging.getLogger("lightning_gpustats").addHandler(handler)
    yield handler
    logging.getLogger("lightning_gpustats").removeHandler(handler)
    if not request.node.get_closest_marker("plants_failure"):
        assert not handler.containing("failed and is off")


@pytest.fixture
def debug_level():
    """`messages` also gets the notices that the user cannot act on. `_own_folder_and_log` puts the level back."""
    log.set_log_level("DEBUG")


@pytest.fixture
def clock(monkeypatch):
    """`time.sleep` returns at once, and only it moves `time.perf_counter` and `time.time`."""
    return ScriptedClock(monkeypatch)


@pytest.fixture
def mlflow_logger(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return MLFlowLogger(save_dir=str(tmp_path / "mlruns"), tracking_uri=None)


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "wandb-home"))
    yield wandb
    wandb.finish()
    wandb.teardown()


@pytest.fixture
def without_collections():
    gc.disable()
    yield
    gc.enable()
