"""Finds a model's embedding tables, and measures their memory and the rows that training has looked up."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.modules import users_name
from lightning_gpustats._core.tensors import bare, dense_parts, is_a, named_tensors
from lightning_gpustats._log import warn_of_failure, warn_once
from lightning_gpustats._torch import private
from lightning_gpustats._torch.compiler import is_compiled
from lightning_gpustats._torch.module_calls import has_own_call, watch_calls
from lightning_gpustats._torch.operators import own_operators

# Counting bool flags on a GPU first casts them to int64, so a large table is counted in pieces to save memory.
_ROWS_SUMMED_AT_ONCE = 2**22


class Lookups:
    """Flags the rows that were looked up, in one byte a row on the device, and never waits for the device.

    It reads the ids of each call. Where calls cannot be observed, as in compiled code, the gradient shows the rows.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._seen: Tensor | None = None
        #: Whether any gradient has touched every row. It stays on the device, like the flags.
        self._had_full_gradient: Tensor | None = None
        self._cleanup = contextlib.ExitStack()
        self._was_called = False
        self.is_off = False
        self.is_recording = False

    def attach(self, module: nn.Module) -> None:
        self._cleanup.callback(watch_calls([module], self))

    def detach(self) -> None:
        self._cleanup.close()
        self._seen = self._had_full_gradient = None

    def module_entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """The ids are read afterwards, once the table has accepted them."""

    @never_raises
    def module_left(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
        # While the model is exported or traced by torch.fx, neither the output nor the ids are real.
        if is_a(output, Tensor) and not torch.compiler.is_compiling() and self.is_recording:
            with private.without_torch_function():
                self._ids_were_looked_up(module, args[0] if args else kwargs["input"])

    def give_up(self, error: Exception) -> None:
        self.is_off, self._seen = True, None
        warn_of_failure(f"Counting the active rows of {self._name}", error)

    def _ids_were_looked_up(self, module: Any, ids: Tensor) -> None:
        # A JIT trace or a CUDA graph would record our write to the flags, and replay it after we have detached.
        if torch.jit.is_tracing() or (bare(ids).is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if private.is_transformed(ids):
            return
        local = bare(dense_parts(ids)[0])
        rows = rows_of(module)
        # Hide these operators from dispatch modes: selective checkpointing expects the same ones when it recomputes.
        with own_operators():
            flat = (local.values() if local.is_nested else local.detach()).reshape(-1).long()
            if getattr(module, "include_last_offset", False):  # Unread ids past the last offset may be out of range.
                flat = flat.clamp(0, rows - 1)
            self._flags(rows, flat.device).index_fill_(0, flat, True)
        self._was_called = True

    def gradient_is_ready(self, weight: Tensor | None, rows: int, *, has_padding_row: bool) -> None:
        """Call before each optimizer step. If no call was seen, flags the rows in which `weight` has a gradient.

        `weight` is None if its gradient says nothing of lookups.
        """
        was_called, self._was_called = self._was_called, False
        gradient = None if was_called or self.is_off or weight is None else weight.grad
        if type(gradient) is not Tensor or gradient.ndim != 2 or len(gradient) != rows:  # Absent, or a shard.
            return
        flags = self._flags(rows, gradient.device)
        if gradient.is_sparse:
            flags.index_fill_(0, private.sparse_indices(gradient)[0], True)
        else:
            # A penalty on the whole weight gives every row a gradient, so such a step hides which were looked up.
            touched = gradient.any(dim=1)
            is_full = _count(touched) >= rows - has_padding_row
            flags.logical_or_(touched)
            earlier = self._had_full_gradient
            self._had_full_gradient = is_full if earlier is None else is_full | earlier.to(is_full.device)

    def _flags(self, rows: int, device: torch.device) -> Tensor:
        seen = self._seen
        if seen is None or seen.shape[0] != rows or seen.device != device:
            with torch.inference_mode(False):
                self._seen = torch.zeros(rows, dtype=torch.bool, device=device)
                if seen is not None:
                    self._seen[: len(seen)] = seen[:rows]
            return self._seen
        return seen

    @property
    def is_known(self) -> bool:
        return self._seen is not None

    def count(self) -> Tensor | None:
        """The number of flagged rows, on the device. None if no lookup was seen; -1 if a gradient touched every row."""
        if self._seen is None:
            return None
        count = _count(self._seen)
        had_full = self._had_full_gradient
        return count if had_full is None else count.masked_fill(had_full.to(count.device), -1)


def _count(flags: Tensor) -> Tensor:
    if flags.is_cpu or len(flags) <= _ROWS_SUMMED_AT_ONCE:
        return flags.count_nonzero()
    return torch.stack([piece.count_nonzero() for piece in flags.split(_ROWS_SUMMED_AT_ONCE)]).sum()


def rows_of(module: Any) -> int:
    """The table's rows. A 2-D weight is trusted over `num_embeddings`, since users may swap in a larger weight."""
    weight = private.own_parameters(module).get("weight")
    return int(weight.shape[0] if weight is not None and weight.ndim == 2 else module.num_embeddings)


#: A tensor is a value that is still on its device, and None means unknown.
Figure = float | Tensor | None

_REPORTED_NAMES = ("capacity", "live_ids", "weight_bytes", "all_slots_bytes")


class Figures(NamedTuple):
    rows: Figure = None
    active_rows: Figure = None
    weight_bytes: Figure = None
    all_slots_bytes: Figure = None


class TorchTable:
    """An `nn.Embedding` or `nn.EmbeddingBag`, with any others that share its weight."""

    def __init__(self, name: str, module: nn.Module, *, is_tied: bool) -> None:
        self.name = name
        self.lookups = Lookups(name)
        self._module = module
        # Tied to another kind of layer, such as a language model's head, the weight has a gradient in every row.
        self._is_tied = is_tied

    def gradient_is_ready(self) -> None:
        weight = None if self._is_tied else private.own_parameters(self._module).get("weight")
        has_padding_row = self._module.padding_idx is not None
        self.lookups.gradient_is_ready(weight, rows_of(self._module), has_padding_row=has_padding_row)

    def weight_bytes(self) -> int:
        return _bytes(self._module.parameters())

    def figures(self, optimizers: Sequence[Any]) -> Figures:
        rows, active_rows = rows_of(self._module), self.lookups.count()
        parameters = list(self._module.parameters())
        if not parameters:  # FSDP has flattened them into a parameter that it does not divide by module.
            return Figures(rows, active_rows)
        # A sharding optimizer, such as ZeroRedundancyOptimizer, keeps this rank's state in an inner one, `optim`.
        states = (getattr(getattr(optimizer, "optim", optimizer), "state", {}) for optimizer in optimizers)
        slots = [state.get(parameter) for state in states for parameter in parameters]
        weight_bytes = _bytes(parameters)
        state_bytes = _bytes(tensor for _, tensor in named_tensors(slots) if tensor.ndim)  # Not step counters.
        return Figures(rows, active_rows, weight_bytes, weight_bytes + state_bytes)


class ReportingTable:
    """A module that describes itself through `embedding_stats()`."""

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self._module = module

    def weight_bytes(self) -> float:
        """Used only to rank tables. A reporting table ranks first, since it may start empty and outgrow any other."""
        return math.inf

    def figures(self, optimizers: Sequence[Any]) -> Figures:
        try:
            report = self._module.embedding_stats()
        except Exception as error:
            self._warn(f"raised {type(error).__name__}: {error}")
            return Figures()
        if not isinstance(report, Mapping):
            self._warn(f"must return a dict, not {type(report).__name__}")
            return Figures()
        if unknown := [key for key in report if key not in _REPORTED_NAMES]:
            self._warn(f"returned {unknown}, but the keys are {', '.join(_REPORTED_NAMES)}")
        return Figures(*(self._checked(key, report.get(key)) for key in _REPORTED_NAMES))

    def _checked(self, key: str, value: Any) -> Figure:
        if isinstance(value, Tensor) and value.numel() == 1:
            return value.detach().reshape(())
        if isinstance(value, numbers.Real) and 0 <= float(value) < math.inf:
            return float(value)
        if value is not None:
            self._warn(f"gave {value!r:.100} for {key}, which is not a count")
        return None

    def _warn(self, fault: str) -> None:
        warn_once(f"embedding:{self.name}", f"embedding_stats() of {self.name} {fault}. That part is not logged.")


Table = TorchTable | ReportingTable


def find_tables(model: nn.Module, *, step_is_compiled: bool) -> list[Table]:
    """Every table, with listeners on those whose ids can be read without changing compiled code."""
    tied = {
        id(parameter)
        for module in model.modules()
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for parameter in module.parameters(recurse=False)
    }
    tables: dict[int, Table] = {}
    for path, module, compiled in _table_modules(model, "", step_is_compiled, set()):
        name = users_name(path) or type(module).__name__
        if _reports_itself(module):
            tables[id(module)] = ReportingTable(name, module)
            continue
        identity = id(private.own_parameters(module).get("weight", module))
        table = tables.setdefault(identity, TorchTable(name, module, is_tied=identity in tied))
        # A subclass with its own `forward` may take something other than row numbers.
        takes_ids = getattr(module.forward, "__func__", None) in (nn.Embedding.forward, nn.EmbeddingBag.forward)
        if isinstance(table, TorchTable) and takes_ids and not compiled and not has_own_call(module):
            table.lookups.attach(module)
    return list(tables.values())


def _reports_itself(module: nn.Module) -> bool:
    # The method is looked up on the class, since a wrapper forwards unknown attributes to the module inside it.
    return callable(getattr(type(module), "embedding_stats", None))


def _table_modules(
    module: nn.Module, path: str, compiled: bool, visited: set[int]
) -> Iterator[tuple[str, nn.Module, bool]]:
    if id(module) in visited:
        return
    visited.add(id(module))
    compiled = compiled or is_compiled(module)
    if _reports_itself(module) or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        yield path, module, compiled
        return
    for name, child in module.named_children():
        yield from _table_modules(child, f"{path}.{name}" if path else name, compiled, visited)


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(part.nbytes for tensor in tensors for part in dense_parts(tensor))
