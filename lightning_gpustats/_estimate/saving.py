"""Keeps tensors whose values were never computed out of temporary files too, which a large model would fill."""

import contextlib
import io
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from lightning_gpustats._core.stacks import is_called_from, running_line
from lightning_gpustats._estimate.dry_run import DryRun
from lightning_gpustats._estimate.errors import NoEstimate
from lightning_gpustats._estimate.files import running_guard
from lightning_gpustats._torch import private


@contextlib.contextmanager
def saving_checked(dry_run: DryRun) -> Iterator[None]:
    """`torch.save`, which pickling a tensor also calls, is stopped before it opens its file, so an older one survives.

    The check goes into the function that `torch.save` calls first, since the user may hold `save` under another name.
    """
    check_file, thread = getattr(*private.locate("check_file_to_save")), threading.get_ident()

    def check_file_and_values(file: Any) -> None:
        check_file(file)
        # Lightning pickles the hyperparameters only to see whether it can.
        if threading.get_ident() == thread and not is_called_from(lambda _, function: function == "is_picklable"):
            arguments = sys._getframe(1).f_locals
            for storage in _storages_in(arguments["obj"], arguments["pickle_module"], arguments["pickle_protocol"]):
                if not dry_run.has_values(storage):
                    raise dry_run.refuse(_never_computed())

    with mock.patch.object(*private.locate("check_file_to_save"), check_file_and_values):
        yield


def check_export(dry_run: DryRun, function: Callable[..., Any], tensor: Tensor) -> None:
    """Called as a tensor's memory leaves torch. A step may pass made-up values to numpy, because it logs that way."""
    if dry_run.lacks_values(tensor):
        if function is Tensor.data_ptr:
            is_saved = is_called_from(lambda module, name: module == "safetensors.torch" and name.startswith("save"))
        else:
            is_saved = dry_run.is_making_data()
            if (guard := running_guard()) is not None:
                guard.has_exported = True
        if is_saved:
            raise dry_run.refuse(_never_computed())


def _storages_in(value: Any, pickle_module: Any, protocol: int) -> list[torch.UntypedStorage]:
    found: list[torch.UntypedStorage] = []

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            if not isinstance(part, torch.UntypedStorage | torch.TypedStorage):
                return None
            # A typed storage's `untyped()` gives a deprecation warning.
            found.append(part if isinstance(part, torch.UntypedStorage) else part._untyped_storage)
            return len(found)

    Finder(io.BytesIO(), protocol=protocol).dump(value)
    return found


def _never_computed() -> NoEstimate:
    return NoEstimate(
        f"At {running_line()} a tensor is saved or exported whose values were never computed, so it was stopped. An "
        "estimate computes no weights, nor anything large in a module's constructor, hooks or step. Do that work once "
        "outside the estimate, or skip it there."
    )
