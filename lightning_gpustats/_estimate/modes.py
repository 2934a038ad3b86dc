"""The dispatch mode (`AllocateOnly`) and the function mode (`Placement`) that turn the user's code into a dry run."""

import contextlib
import functools
import math
import os
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from lightning_gpustats._core.stacks import is_called_from, running_line
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.branches import read_picks_a_branch
from lightning_gpustats._estimate.fake_tensors import Contents, Layout, contents_of, fake_tensor, key_of
from lightning_gpustats._estimate.files import running_guard
from lightning_gpustats._estimate.operator_memory import Scratch, ShapeCache, map_leaves
from lightning_gpustats._estimate.record import (
    MOST_BYTES_COMPUTED,
    DryRun,
    NoEstimate,
    Provenance,
    ValueRead,
    depends_on_data,
)
from lightning_gpustats._estimate.settings import CardSpec
from lightning_gpustats._torch import patch, private
from lightning_gpustats._torch.autograd import in_backward
from lightning_gpustats._torch.estimating import UncompiledDispatchMode, storages_being_saved

aten = torch.ops.aten

#: Some operators with data-dependent shapes lack torch's tag for that. Their name or their error has one of these.
_SIGNS_OF_DYNAMIC_SHAPES = re.compile("sparse|data-dependent|get_ctx")
#: The shapes of these operators' results depend on the values of only some arguments.
_DECIDING_ARGUMENTS = {"bincount": slice(0, 1), "_ctc_loss": slice(2, 4)}
_RESIZES = {"resize_", "resize_as_"}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}
#: Autograd runs these operators in place, except under a dispatch mode.
_IN_PLACE_IN_BACKWARD = {"add", "scatter", "scatter_add", "index_put", "index_add", "masked_scatter"}
_USES_SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}

_CPU = torch.device("cpu")
#: The Trainer's device until the model is moved to the card. The index tells it from the host and survives `Module.to`.
CARD = torch.device("cpu", 0)
#: These read a tensor's memory without going through the dispatcher.
_DIRECT_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr}


class _Traits(NamedTuple):
    #: The name without its overload, and without its namespace if that is aten.
    family: str
    only_makes_views: bool
    #: The positions and names of the arguments that the operator writes to.
    written: list[tuple[int, str]]
    result_count: int
    returns_new_tensors: bool
    has_out_argument: bool
    is_random: bool


@functools.cache
def _traits(operator: Any) -> _Traits:
    schema = private.schema_of(operator)
    written = [(i, a) for i, a in enumerate(schema.arguments) if a.alias_info is not None and a.alias_info.is_write]
    family = schema.name.removeprefix("aten::")
    is_reshaping = torch.Tag.inplace_view in operator.tags and family not in _RESIZES
    return _Traits(
        family,
        operator.is_view or is_reshaping or family in _UNMARKED_VIEWS or operator.namespace == "profiler",
        [(position, argument.name) for position, argument in written],
        len(schema.returns),
        any("Tensor" in str(result.type) and result.alias_info is None for result in schema.returns),
        any(argument.kwarg_only for _, argument in written) or family in _RESIZES,
        torch.Tag.nondeterministic_seeded in operator.tags,
    )


class AllocateOnly(UncompiledDispatchMode):
    """Every operator allocates its results as fake tensors. Only small results of known inputs are computed.

    `variant` changes the made-up and random numbers that the step reads, which shows whether its shapes depend on them.
    `is_building` is for the user's function that builds the module, which may also prepare real data.
    `computes_large` also computes the large results that follow from the batch alone.
    """

    def __init__(
        self,
        run: DryRun,
        card: CardSpec,
        shapes: ShapeCache,
        *,
        variant: bool = False,
        is_building: bool = False,
        computes_large: bool = False,
    ) -> None:
        super().__init__()
        self.run, self.history, self.scratch = run, run.history, Scratch(run, card)
        self._shapes, self._variant = shapes, variant
        self._is_worth_computing = functools.partial(Layout.is_worth_computing, computes_large=computes_large)
        self._is_building, self._process = is_building, os.getpid()
        #: Storages that are not fake but lack their values, as when the dry run has skipped a write to them.
        self._unwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        #: Where results go. None means to the card once the model is there, and to the host before that.
        self.is_on_card: bool | None = None
        #: The dry run is stopped once it has made more allocations than this.
        self.most_allocations = math.inf
        #: The last operator's operand (by key) and result, if in real training the operator might have run in place.
        self._could_reuse: tuple[int, Contents] | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._settle_reuse()
        traits, kwargs = _traits(operator), kwargs or {}
        inputs = tensors_in((*args, *kwargs.values()))
        if self.is_making_data() and not any(map(self.lacks_values, inputs)):
            return operator(*args, **kwargs)
        if operator is aten.lift_fresh.default:  # `torch.tensor` makes its result without the dispatcher.
            args[0].untyped_storage().contents = Contents(Provenance.CONSTANT)
        if self.history.is_recording and torch.is_grad_enabled() and any(map(_is_trained_by_the_caller, inputs)):
            raise self.run.refuse(_uses_the_original())  # Backward would leave a gradient on it.
        if traits.only_makes_views:
            return operator(*args, **kwargs)
        if any(tensor.is_meta for tensor in inputs) or kwargs.get("device") == torch.device("meta"):
            results = operator(*args, **kwargs)
            # Mark real results, as from `to_empty`, so that initialising them is not computed as if they were data.
            self._unwritten.update(result.untyped_storage() for result in tensors_in(results) if _is_plain(result))
            return results
        if operator.namespace not in ("aten", "prims"):
            self.run.custom_operators.add(operator.name())
        provenance = self._provenance_of(operator, inputs)
        if traits.is_random:
            provenance = max(provenance, Provenance.RANDOM)
        if traits.family == "_pack_padded_sequence":
            return self._pack(operator, args)
        if traits.returns_new_tensors:
            results = self._make(operator, args, kwargs, inputs, provenance)
        elif traits.written:
            results = self._write(operator, args, kwargs, provenance)
        elif traits.result_count:
            return self._read(operator, args, kwargs, provenance)
        else:
            return None  # An operator that returns and writes nothing is an assertion.
        if self.history.is_recording:
            is_backward = in_backward()
            self.run.has_run_backward |= is_backward
            self.scratch.take(traits.family, args, tensors_in(results), is_backward=is_backward)
            if is_backward and traits.family in _IN_PLACE_IN_BACKWARD and traits.returns_new_tensors:
                self._offer_reuse(args[0], results)
        return results

    def is_making_data(self) -> bool:
        """Whether operators run for real: in a loader's worker, or in the user's builder outside a module's `__init__`.

        Even then, an operator is not run if one of its inputs lacks values.
        """
        return os.getpid() != self._process or (self._is_building and not _is_constructing_a_module())

    def has_values(self, storage: torch.UntypedStorage) -> bool:
        contents = getattr(storage, "contents", None)
        return storage not in self._unwritten and (contents is None or contents.provenance < Provenance.GUESSED)

    def lacks_values(self, tensor: Tensor) -> bool:
        return tensor.is_meta or (_is_plain(tensor) and not self.has_values(tensor.untyped_storage()))

    def record_read(self, tensor: Tensor, provenance: Provenance) -> None:
        if provenance > Provenance.CONSTANT and self.history.is_recording and not _is_checking_a_metric():
            read = ValueRead(running_line(), provenance, tensor.dtype != torch.bool, len(self.history.allocations))
            self.run.reads.append(read)
            if provenance >= Provenance.GUESSED and read_picks_a_branch(is_number=read.is_number):
                self.run.branches.append(read.line)

    def guess(self, tensor: Tensor, *, is_all: bool = False) -> None:
        """Fills in made-up values that pass the usual checks: a loss is finite, `any()` is False, `all()` is True."""
        if tensor.dtype == torch.bool:
            tensor.fill_(is_all)
        else:
            tensor.fill_((2 if self._variant else 0) + (0.5 if tensor.is_floating_point() else 1))

    def _provenance_of(self, operator: Any, inputs: list[Tensor]) -> Provenance:
        provenance = Provenance.CONSTANT
        for tensor in inputs:
            if tensor.layout != torch.strided or tensor.is_nested:
                raise self.run.refuse(depends_on_data(running_line(), "a sparse or nested tensor"))
            if (contents := contents_of(tensor)) is not None:
                provenance = max(provenance, contents.provenance)
            elif self.lacks_values(tensor):
                provenance = Provenance.UNKNOWN
        return Provenance.CONSTANT if _traits(operator).family in _USES_SHAPE_ONLY else provenance

    def _new(self, layout: Layout, provenance: Provenance) -> Tensor:
        is_on_card = self.history.is_recording if self.is_on_card is None else self.is_on_card
        if len(self.history.allocations) > self.most_allocations:
            raise self.run.refuse(NoEstimate(f"It is far longer than training, and was cut short at {running_line()}."))
        key = self.history.allocate(layout.nbytes) if is_on_card and layout.nbytes > 0 else None
        return fake_tensor(layout, Contents(provenance, self.history, key))

    def _make(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], provenance: Provenance) -> Any:
        computed, traits = None, _traits(operator)
        if operator is aten.masked_select.default:  # CUDA's kernel does the same.
            selected, mask = torch.broadcast_tensors(*args)
            operator, args = aten.index.Tensor, (torch.atleast_1d(selected), [torch.atleast_1d(mask)])
        described, positions = args, 0
        if operator is aten.index.Tensor and (masks := list(filter(_is_mask, args[1]))):
            self._require_values(operator, masks)
            described = args[0], _masks_as_indices(args[1])
            positions = sum(index.nbytes for index in tensors_in(described[1]) if index.is_meta)
        try:
            layouts = self._shapes.of(operator, described, kwargs)
        except Exception as error:
            computed = self._run_for_shapes(operator, args, kwargs, inputs, error)
            layouts = map_leaves(lambda r: Layout.of_copy(r) if isinstance(r, Tensor) else r, computed)
        found: list[Layout] = []
        map_leaves(lambda layout: found.append(layout) if isinstance(layout, Layout) else None, layouts)
        if traits.written or not (found and all(self._is_worth_computing(one, provenance) for one in found)):
            computed = None
        elif computed is None:
            computed = _attempt(operator, args, kwargs)
        if operator is aten.native_dropout.default:  # CUDA's kernel allocates the mask before the output.
            results = tuple([self._new(layout, Provenance.UNKNOWN) for layout in layouts[::-1]][::-1])
        else:
            results = map_leaves(lambda r: self._new(r, Provenance.UNKNOWN) if isinstance(r, Layout) else r, layouts)
        if self.history.is_recording:
            self.history.borrow(positions)  # CUDA lists the positions that a mask picks.
        made, real = tensors_in(results), tensors_in(computed)
        for index, result in enumerate(made):
            if len(real) == len(made) and real[index].shape == result.shape:
                _set_provenance(result.copy_(real[index]), provenance)
            elif result.numel() == 1:
                self.guess(result, is_all=traits.family in ("all", "_is_all_true"))
                _set_provenance(result, Provenance.GUESSED)
        return results

    def _require_values(self, operator: Any, deciding: list[Tensor]) -> Provenance:
        """Refuses unless the tensors whose values decide the result's shape are constant or follow from the batch."""
        provenance, name = self._provenance_of(operator, deciding), operator.name()
        if provenance > Provenance.CONSTANT and not _is_checking_a_metric():
            if provenance > Provenance.BATCH or "sparse" in name:
                raise self.run.refuse(depends_on_data(running_line(), name))
            self.run.shaped_by_batch.append((name, running_line()))
        return provenance

    def _pack(self, operator: Any, args: Any) -> Any:
        """Runs torch's own kernel, which reads the lengths itself and leaves the sequences to other operators."""
        provenance = self._require_values(operator, [args[1]])
        with self:
            data, batch_sizes = operator.redispatch(private.DispatchKeySet(private.DispatchKey.CPU), *args)
        _set_provenance(batch_sizes, provenance)
        return data, batch_sizes

    def _run_for_shapes(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], error: Exception) -> Any:
        is_tagged = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
        if is_tagged or _SIGNS_OF_DYNAMIC_SHAPES.search(f"{operator.name()} {error}"):
            deciding = _DECIDING_ARGUMENTS.get(_traits(operator).family)
            self._require_values(operator, inputs if deciding is None else tensors_in(args[deciding]))
        elif not isinstance(error, NotImplementedError) and "fake impl" not in str(error):
            raise error
        if sum(tensor.nbytes for tensor in inputs) > MOST_BYTES_COMPUTED:
            reason = NoEstimate(
                f"The shapes that {operator.name()} returns at {running_line()} are unknown, and its inputs are "
                "too large to run it on the host. Describe them with torch.library.register_fake."
            )
            raise self.run.refuse(reason)
        return operator(*map_leaves(lambda a: a.clone() if isinstance(a, Tensor) else a, args), **kwargs)

    def _write(self, operator: Any, args: Any, kwargs: Any, provenance: Provenance) -> Any:
        traits = _traits(operator)
        written = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written]
        targets = tensors_in(written)
        if traits.has_out_argument:
            self._resize(targets, self._shapes.of(operator, args, kwargs))
        owned = [contents_of(target) for target in targets]
        is_known = all(owned) and all(self._is_worth_computing(Layout.of(target), provenance) for target in targets)
        if not is_known or _attempt(operator, args, kwargs) is NotImplemented:
            provenance = Provenance.UNKNOWN
        for target, contents in zip(targets, owned, strict=True):
            if contents is not None:
                contents.provenance = max(contents.provenance, provenance)
            elif _is_plain(target):
                self._unwritten.add(target.untyped_storage())
        returned = traits.result_count
        return tuple(written[:returned]) if returned > 1 else written[0] if returned else None

    def _resize(self, targets: list[Tensor], layouts: Any) -> None:
        for target, layout in zip(targets, [layouts] if isinstance(layouts, Layout) else layouts or (), strict=False):
            if isinstance(layout, Layout) and target.shape != layout.shape and contents_of(target) is not None:
                target.set_(self._new(layout, Provenance.CONSTANT).untyped_storage(), 0, layout.shape, layout.strides)

    def _read(self, operator: Any, args: Any, kwargs: Any, provenance: Provenance) -> Any:
        if _traits(operator).family != "_local_scalar_dense":
            is_comparison = torch.Tag.data_dependent_output in operator.tags
            return True if is_comparison and provenance == Provenance.UNKNOWN else operator(*args, **kwargs)
        self.record_read(tensor := args[0], provenance)
        if provenance == Provenance.UNKNOWN:
            self.guess(tensor := torch.empty((), dtype=tensor.dtype))
        value = operator(tensor)
        if self._variant and provenance == Provenance.RANDOM and type(value) is int and not _is_checking_a_metric():
            return value - 1 if value > 1 else value
        return value

    def _offer_reuse(self, operand: Tensor, result: Tensor) -> None:
        """Notes that the result would have reused the operand, provided that is freed before the next operator."""
        key, new = key_of(operand), contents_of(result)
        is_same_size = operand.untyped_storage().nbytes() == result.untyped_storage().nbytes()
        if private.base_of(operand) is None and is_same_size and key is not None and new is not None:
            self._could_reuse = key, new

    def _settle_reuse(self) -> None:
        if self._could_reuse is not None:
            (old_key, new), self._could_reuse = self._could_reuse, None
            if new.key is not None and self.history.hand_over(old_key, new.key):
                new.key = old_key


class Placement(TorchFunctionMode):
    """Decides whether a call's results go to the card. Every tensor reports the CPU, so moves are caught at the call.

    Once the model is on the card, all results go there, except those of `.cpu()` and `.to("cpu")`. Before that, as in
    `setup`, a result goes to the card only if the call names the card or has an operand there.
    """

    def __init__(self, mode: AllocateOnly) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if names_the_card := _names_the_card(kwargs.get("device")):
            kwargs = {**kwargs, "device": _CPU}
        if function is Tensor.cuda:
            function, args, kwargs = Tensor.to, (args[0], CARD), {}
        if function is Tensor.cpu:
            function, args = Tensor.to, (args[0], "cpu")
        if function is Tensor.to:
            rest = [_CPU if _names_the_card(arg) else arg for arg in args[1:]]
            return self._move(args[0], rest, kwargs, names_the_card or any(map(_names_the_card, args[1:])))
        if function is Tensor.__deepcopy__ and _is_on_card(args[0]):
            with self._results(on_card=True):  # Torch would copy the storage without the dispatcher.
                return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if function is functional.multi_head_attention_forward:
            self._mode.scratch.allow_for_fast_path(*args, **kwargs)
        if function is Tensor.pin_memory:
            return args[0]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if function in _EXPORTS:
            self._before_export(function, args[0])
        if function in _DIRECT_READS:
            self._before_direct_read(args[0])
        if not self._mode.history.is_setting_up:
            return function(*args, **kwargs)
        with self._results(on_card=names_the_card or any(map(_is_on_card, tensors_in((args, kwargs))))):
            return function(*args, **kwargs)

    def _move(self, tensor: Tensor, args: list[Any], kwargs: dict[str, Any], names_the_card: bool) -> Tensor:
        history, destination = self._mode.history, kwargs.get("device", args[0] if args else None)
        has_card = history.is_recording or history.is_setting_up
        if not has_card or tensor.layout != torch.strided or tensor.is_meta or is_lazy(tensor):
            return tensor.to(*args, **kwargs)
        wants_card = is_on_card = _is_on_card(tensor)
        if isinstance(destination, Tensor):
            wants_card = history.is_recording or _is_on_card(destination)
        elif isinstance(destination, str | torch.device):
            wants_card = names_the_card or (history.is_recording and not isinstance(destination, str))
        with self._results(on_card=wants_card):
            moved = tensor.to(*args, **kwargs)
            return tensor.clone() if moved is tensor and wants_card != is_on_card else moved

    @contextlib.contextmanager
    def _results(self, *, on_card: bool) -> Iterator[None]:
        self._mode.is_on_card = on_card
        try:
            yield
        finally:
            self._mode.is_on_card = None

    def _before_export(self, function: Callable[..., Any], tensor: Tensor) -> None:
        """Refuses to pass a tensor that lacks real values to a safetensors save, or to numpy while `is_making_data`.

        Any other export is allowed, since steps often log through numpy.
        """
        if not self._mode.lacks_values(tensor):
            return
        if function is Tensor.data_ptr:
            is_saved = is_called_from(lambda module, name: module == "safetensors.torch" and name.startswith("save"))
        else:
            is_saved = self._mode.is_making_data()
            if (guard := running_guard()) is not None:
                guard.has_exported = True
        if is_saved:
            raise self._mode.run.refuse(_never_computed())

    def _before_direct_read(self, tensor: Tensor) -> None:
        if (contents := contents_of(tensor)) is None:
            return
        self._mode.record_read(tensor, contents.provenance)
        if contents.provenance == Provenance.UNKNOWN and Layout.of(tensor).is_worth_computing(Provenance.GUESSED):
            with private.without_dispatch_modes():
                self._mode.guess(tensor.data)


@contextlib.contextmanager
def on_fake_tensors(mode: AllocateOnly) -> Iterator[None]:
    """Runs a block under both modes, and refuses to save tensors whose values were never computed.

    That holds even for a temporary file, since a large model would fill the disk.
    `torch.save`, which pickling a tensor also calls, is stopped before it opens its file, so an older file survives.
    The check goes into the function that `torch.save` calls first, since the user may hold `save` under another name.
    """
    thread = threading.get_ident()

    def check_file_and_values(check_file: Any, file: Any) -> None:
        check_file(file)
        # Lightning pickles the hyperparameters only to see whether it can.
        if threading.get_ident() != thread or is_called_from(lambda _, function: function == "is_picklable"):
            return
        if not all(map(mode.has_values, storages_being_saved())):
            raise mode.run.refuse(_never_computed())

    with patch.wrapped("check_file_to_save", check_file_and_values), Placement(mode), mode:
        yield


def _names_the_card(value: Any) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cuda" or value == CARD
    return isinstance(value, str) and (value.partition(":")[0] == "cuda" or value == str(CARD))


def _is_on_card(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and key_of(tensor) is not None


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has one storage, in real memory."""
    return tensor.layout == torch.strided and not tensor.is_meta and not is_lazy(tensor)


def _is_constructing_a_module() -> bool:
    return any(
        isinstance(frame.f_locals.get(frame.f_code.co_varnames[0]), torch.nn.Module)
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount
    )


def _is_trained_by_the_caller(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.layout == torch.strided and contents_of(tensor) is None


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _masks_as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """Replaces boolean masks with meta indices, since a meta kernel cannot infer the result's shape from a mask."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            result += [torch.empty(int(index.count_nonzero()), dtype=torch.long, device="meta")] * index.dim()
        else:
            result.append(index)
    return result


def _set_provenance(tensor: Tensor, provenance: Provenance) -> None:
    tensor.untyped_storage().contents.provenance = provenance  # type: ignore[attr-defined]


def _attempt(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs the operator, or returns NotImplemented if the CPU lacks the kernel or rejects a made-up index."""
    try:
        return operator(*args, **kwargs)
    except (RuntimeError, IndexError):
        return NotImplemented


def _is_checking_a_metric() -> bool:
    """Whether torchmetrics is on the stack. Its validation reads and filters inputs, which has no bearing on memory."""
    return is_called_from(lambda module, _: module.startswith("torchmetrics."))


def _uses_the_original() -> NoEstimate:
    return NoEstimate(
        f"At {running_line()} the step trains a tensor that is not part of the copy of the module, such as one that a "
        "closure or a global holds. Pass a function that builds the module instead."
    )


def _never_computed() -> NoEstimate:
    return NoEstimate(
        f"At {running_line()} a tensor is saved or exported whose values were never computed, so it was stopped. An "
        "estimate computes no weights, nor anything large in a module's constructor, hooks or step. Do that work once "
        "outside the estimate, or skip it there."
    )
