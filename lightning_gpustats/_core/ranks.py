"""Passes values between ranks through the store of torch.distributed, which, unlike a collective, waits for no rank."""

import contextlib
import os
import time
from typing import Any

import torch.distributed as dist

from lightning_gpustats._torch import private

_LOG_DIR_KEY = "log_dir"
_PATIENCE_S = 30.0
_POLL_S = 0.01


def shared_store() -> Any | None:
    """The default process group's store, under this package's key prefix. None if there is no process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    store = private.default_store()
    return None if store is None else dist.PrefixStore(f"lightning_gpustats/{_restarts()}", store)


def _restarts() -> str:
    """Torchrun's restart count, which keeps each attempt's keys apart, since the store outlives a restart.

    It is empty in a multi-node job, because each node has its own count and the counts may differ.
    """
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if os.environ.get("GROUP_WORLD_SIZE") == "1" else ""


def announce_log_dir(log_dir: str) -> None:
    if (store := shared_store()) is not None:
        store.set(_LOG_DIR_KEY, os.fsencode(log_dir))


def announced_log_dir() -> str | None:
    store = shared_store()
    return os.fsdecode(store.get(_LOG_DIR_KEY)) if store is not None and store.check([_LOG_DIR_KEY]) else None


def follow_rank_zero(rank: int) -> None:
    """Wait until rank zero has made this call as often as this rank. Unlike a barrier, it gives up after a while."""
    if (store := shared_store()) is None:
        return
    calls, give_up_at = store.add(f"calls/{rank}", 1), time.monotonic() + _PATIENCE_S
    while store.add("calls/0", 0) < calls and time.monotonic() < give_up_at:
        time.sleep(_POLL_S)


def collectives_started() -> int | None:
    """How many collectives this rank has begun in the default group. It is a counter on the host, and sends nothing."""
    group = dist.group.WORLD if dist.is_available() else None
    if group is not None:  # Torch's native method takes None for a null pointer, which would crash the process.
        with contextlib.suppress(Exception):  # Not every back end counts.
            return int(private.collectives_started(group))
    return None
