"""What one card, DDP and FSDP each do with the model's memory. No second process is started."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.fake_tensors import Contents, Layout, contents_of, fake_tensor, map_tensors
from lightning_gpustats._estimate.record import AllocationHistory, Provenance, UnfitModel
from lightning_gpustats._estimate.settings import Settings, disabled_scaler, lightning_of
from lightning_gpustats._format.units import MIB
from lightning_gpustats._torch import private
from lightning_gpustats._torch.autograd import in_backward

_CPU = torch.device("cpu")
# DistributedDataParallel's defaults.
_FIRST_BUCKET, _BUCKET, _BROADCAST_BUCKET = MIB, 25 * MIB, 250 * MIB
_GATHER_STREAM, _CAST_STREAM, _REDUCE_STREAM = 1, 2, 3
#: FSDP lets the host run this many units ahead of the card. Their memory is not reusable until the card catches up.
_UNITS_IN_FLIGHT = 2

#: A module, one of its attributes, and the parameter there.
_Place = tuple[nn.Module, str, nn.Parameter]


class SingleDevice:
    """The base strategy, which only moves the model. `DryRunCallback` calls these methods as the Trainer runs."""

    def __init__(self, history: AllocationHistory, settings: Settings) -> None:
        self._history, self._settings = history, settings

    def place(self, module: nn.Module) -> None:
        module.to(_CPU)

    def batch_arrived(self, batch: Any, number: int) -> Any:
        return batch

    def backward_started(self) -> None:
        pass

    def backward_ended(self) -> None:
        pass

    def optimizer_started(self) -> None:
        pass

    def optimizer_ended(self) -> None:
        pass


def _bucket_sizes(sizes: list[int], first: int, later: int) -> list[int]:
    buckets = [0]
    for size in sizes:
        if buckets[-1] >= (first if len(buckets) == 1 else later):
            buckets.append(0)
        buckets[-1] += size
    return buckets


class Ddp(SingleDevice):
    """DDP keeps a second copy of the gradients, in buckets."""

    def place(self, module: nn.Module) -> None:
        super().place(module)
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        messages = _bucket_sizes([p.nbytes for p in module.parameters()], _BROADCAST_BUCKET, _BROADCAST_BUCKET)
        for first in range(0, len(messages), 2):  # Rank zero's weights are broadcast, two messages at a time.
            self._history.borrow(*messages[first : first + 2])
        self._buckets = [self._history.allocate(sum(p.nbytes for p in self._trained), kind="gradients")]
        if self._settings.gradients_are_buckets:
            for parameter in self._trained:
                parameter.register_post_accumulate_grad_hook(self._move_into_bucket)

    def batch_arrived(self, batch: Any, number: int) -> Any:
        if number == 1 and len(self._buckets) == 1:  # After one step, DDP cuts its one bucket into many.
            self._history.release(*self._buckets)
            sizes = _bucket_sizes([parameter.nbytes for parameter in reversed(self._trained)], _FIRST_BUCKET, _BUCKET)
            self._buckets = [self._history.allocate(size, kind="gradients") for size in sizes]
        return batch

    def _move_into_bucket(self, parameter: Tensor) -> None:
        parameter.grad = _unrecorded(Layout.of(parameter))


def _unrecorded(layout: Layout, contents: Contents | None = None) -> Tensor:
    with private.without_dispatch_modes():
        return fake_tensor(layout, contents or Contents(Provenance.UNKNOWN))


class _FsdpUnit:
    """The parameters that FSDP flattens, shards and gathers together."""

    def __init__(self, name: str, places: list[_Place], dtype: torch.dtype) -> None:
        self.name, self.places = name, places
        self.parameters = list({id(parameter): parameter for *_, parameter in places}.values())
        if len({parameter.dtype for parameter in self.parameters}) > 1:
            raise UnfitModel(
                f"FSDP needs one dtype for the weights of {name or 'the model'}, which has several. Cast them, or "
                'estimate with precision="bf16-true".'
            )
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.stored = Layout((sum(self.sizes),), (1,), self.parameters[0].dtype)
        self.flat = _unrecorded(self.stored._replace(dtype=dtype))
        self.flat.requires_grad_(any(parameter.requires_grad for parameter in self.parameters))
        #: The key of the allocation that holds the all-gathered parameters. None while the unit is sharded.
        self.gathered: int | None = None

    def pieces_of(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter, piece in zip(self.parameters, flat.split(self.sizes), strict=True):
            yield parameter, piece.view(parameter.shape)

    def use_flat_views(self) -> None:
        views = {id(parameter): view for parameter, view in self.pieces_of(self.flat)}
        for module, attribute, parameter in self.places:
            private.own_parameters(module)[attribute] = views[id(parameter)]  # type: ignore[assignment]

    def use_parameters(self) -> None:
        for module, attribute, parameter in self.places:
            private.own_parameters(module)[attribute] = parameter


class Fsdp(SingleDevice):
    """FSDP with full sharding, as Lightning sets it up.

    The module's parameters stay whole but are not recorded. Their shards and all-gathered copies are recorded instead.
    Autograd runs through a real flat parameter, so it allocates and frees the unsharded gradients as FSDP would.
    """

    def place(self, module: nn.Module) -> None:
        settings, history = self._settings, self._history
        # Under mixed precision, some releases of Lightning gather half-precision weights, and others full ones.
        precision = lightning_of(module).plugins.FSDPPrecision(settings.precision, disabled_scaler(settings.precision))
        self._dtype = precision.mixed_precision_config.param_dtype
        if settings.precision == "32-true" and not isinstance(module, lightning_of(module).LightningModule):
            self._dtype = next(module.parameters()).dtype  # Outside Lightning, nothing casts half-precision weights.
        names = {submodule: name for name, submodule in module.named_modules()}
        wrapped = settings.fsdp_wrapped(module) if settings.fsdp_wrapped else ()
        self._units: dict[nn.Module, _FsdpUnit] = {}
        self._find_units(module, {module, *wrapped}, names)
        self._root = self._units.get(module)
        self._finished_forward: list[_FsdpUnit] = []
        for holder, unit in self._units.items():
            originals = [self._take_over(parameter) for parameter in unit.parameters]
            flat = history.allocate(unit.stored.nbytes)
            history.release(*originals)
            history.allocate(unit.stored.nbytes, kind="parameters", owner=unit.name, is_sharded=True)
            history.release(flat)
            if unit.flat.requires_grad:
                unit.flat.register_post_accumulate_grad_hook(lambda _, unit=unit: self._reduce(unit))
            if holder is not module:
                holder.register_forward_pre_hook(lambda *_, unit=unit: self._before_forward(unit))
                holder.register_forward_hook(lambda _, __, output, unit=unit: self._after_forward(unit, output))
        for submodule in names:
            for name, buffer in submodule.named_buffers(recurse=False):
                dtype = self._dtype if buffer.is_floating_point() else None
                private.own_buffers(submodule)[name] = buffer.to(_CPU, dtype)
        largest = max((unit.flat.nbytes for unit in self._units.values() if unit is not self._root), default=0)
        for stream in (_GATHER_STREAM, 0) * _UNITS_IN_FLIGHT:
            history.allocate(largest, stream=stream, is_allowance=True)
        history.is_sharding = True  # The optimizers come next, and some make their state at once.

    def _take_over(self, parameter: Tensor) -> int:
        """Returns the key of an allocation for the unsharded parameter, which the caller must release.

        If `setup` has already moved the parameter to the card, its allocation is reused and the tensor loses the key.
        """
        if (contents := contents_of(parameter)) is None or contents.key is None:
            return self._history.allocate(parameter.nbytes)
        key, contents.key = contents.key, None
        return key

    def _find_units(self, module: nn.Module, wrapped: set[nn.Module], names: dict[nn.Module, str]) -> list[_Place]:
        """Makes a unit of each wrapped module. Returns the parameters that are left for an enclosing unit."""
        places = [(module, name, one) for name, one in private.own_parameters(module).items() if one is not None]
        for child in module.children():
            places += self._find_units(child, wrapped, names)
        if places and module in wrapped:
            self._units[module] = _FsdpUnit(names[module], places, self._dtype)
            return []
        return places

    def batch_arrived(self, batch: Any, number: int) -> Any:
        self._finished_forward.clear()
        if self._root is not None:
            self._before_forward(self._root)
        self._uncast_batch = batch  # A real Trainer keeps the batch for the whole step, beside the cast copy.
        return map_tensors(lambda tensor: tensor.to(self._dtype) if tensor.is_floating_point() else tensor, batch)

    def _gather(self, unit: _FsdpUnit) -> None:
        if unit.gathered is None:
            history, nbytes, is_cast = self._history, unit.flat.nbytes, unit.flat.dtype != unit.stored.dtype
            cast = history.allocate(nbytes, stream=_CAST_STREAM, is_sharded=True) if is_cast else None
            unit.gathered = history.allocate(nbytes, kind="parameters", owner=unit.name, stream=_GATHER_STREAM)
            history.release(cast)

    def _reshard(self, unit: _FsdpUnit) -> None:
        self._history.release(unit.gathered)
        unit.gathered = None

    def _before_forward(self, unit: _FsdpUnit) -> None:
        self._gather(unit)
        if not in_backward():  # A recomputation uses the views that forward made.
            unit.use_flat_views()

    def _after_forward(self, unit: _FsdpUnit, output: Any) -> None:
        if in_backward():
            return
        self._reshard(unit)
        position = len(self._finished_forward)
        self._finished_forward.append(unit)
        if trained := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
            register_multi_grad_hook(trained, lambda _: self._before_backward(position), mode="any")

    def _before_backward(self, position: int) -> None:
        for unit in self._finished_forward[position + 1 :]:
            if not unit.flat.requires_grad:
                self._reshard(unit)
        for unit in reversed(self._finished_forward[max(0, position - 1) : position + 1]):  # FSDP prefetches one unit.
            self._gather(unit)

    def backward_started(self) -> None:
        if self._finished_forward and self._root is not None:
            self._gather(self._finished_forward[-1])

    def _reduce(self, unit: _FsdpUnit) -> None:
        history = self._history
        self._reshard(unit)
        allocate = partial(history.allocate, kind="gradients", owner=unit.name, stream=_REDUCE_STREAM, is_sharded=True)
        shard = allocate(unit.flat.nbytes)
        if unit.flat.dtype != unit.stored.dtype:
            reduced, shard = shard, allocate(unit.stored.nbytes)
            history.release(reduced)
        gradients = _unrecorded(unit.stored, Contents(Provenance.UNKNOWN, history, shard))
        for parameter, piece in unit.pieces_of(gradients):
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = piece
        unit.flat.grad = None

    def backward_ended(self) -> None:
        for unit in self._units.values():
            self._reshard(unit)
            unit.use_parameters()

    def optimizer_started(self) -> None:
        self._history.is_sharding = True

    def optimizer_ended(self) -> None:
        self._history.is_sharding, self._uncast_batch = False, None


PARALLELISM = {"single": SingleDevice, "ddp": Ddp, "fsdp": Fsdp}
