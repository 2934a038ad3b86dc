"""The dry run: every operator allocates its results, and only small ones with known inputs compute them."""

import functools
import math
import os
import re
import sys
import traceback
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gpustats._core.stacks import is_called_from, running_line
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.branches import read_picks_a_branch
from lightning_gpustats._estimate.card_memory import CardSpec
from lightning_gpustats._estimate.errors import NoEstimate, depends_on_data
from lightning_gpustats._estimate.hollow import Contents, Layout, Provenance, contents_of, hollow_tensor
from lightning_gpustats._estimate.scratch import Scratch
from lightning_gpustats._estimate.shapes import ShapeCache, map_leaves
from lightning_gpustats._estimate.tape import Tape
from lightning_gpustats._torch import private
from lightning_gpustats._torch.autograd import in_backward

aten = torch.ops.aten

#: An operator with no meta kernel is run for real to learn its shapes, if its inputs are no larger than this.
_MOST_BYTES_RUN = 2**28
#: Not every operator whose shapes depend on data is tagged so. These words are in its name or its error.
_SIGNS_OF_DYNAMIC_SHAPES = re.compile("sparse|pack_padded|data-dependent|get_ctx")
_UNMARKED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.set_}
#: Autograd does these in place, except under a dispatch mode.
_IN_PLACE_IN_BACKWARD = {aten.add, aten.scatter, aten.scatter_add, aten.index_put, aten.index_add, aten.masked_scatter}
_USES_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


class ValueRead(NamedTuple):
    """The step has turned a tensor into a Python value."""

    line: str
    provenance: Provenance
    #: False for a truth value, which only picks a branch.
    is_number: bool
    #: How many allocations came before it.
    after: int


@dataclass
class Observations:
    reads: list[ValueRead] = field(default_factory=list)
    custom_operators: set[str] = field(default_factory=set)
    #: The lines that took a branch on a value that was never computed, apart from checks.
    branches: list[str] = field(default_factory=list)
    has_run_backward: bool = False
    #: Kept, because the user's code may catch the exception and carry on.
    refusal: NoEstimate | None = None


class _Traits(NamedTuple):
    only_makes_views: bool
    #: The positions and names of the arguments that it writes.
    written: list[tuple[int, str]]
    returns_new_tensors: bool
    has_out_argument: bool
    is_random: bool


@functools.cache
def _traits(operator: Any) -> _Traits:
    schema = operator._schema
    written = [(i, a) for i, a in enumerate(schema.arguments) if a.alias_info is not None and a.alias_info.is_write]
    family = operator.overloadpacket
    is_reshaping = torch.Tag.inplace_view in operator.tags and family not in (aten.resize_, aten.resize_as_)
    return _Traits(
        operator.is_view or is_reshaping or family in _UNMARKED_VIEWS or operator.namespace == "profiler",
        [(position, argument.name) for position, argument in written],
        any("Tensor" in str(result.type) and result.alias_info is None for result in schema.returns),
        any(argument.kwarg_only for _, argument in written) or family in (aten.resize_, aten.resize_as_),
        torch.Tag.nondeterministic_seeded in operator.tags,
    )


class DryRun(private.DispatchMode):  # type: ignore[misc, name-defined]
    """`variant` changes the numbers that the step reads, which shows whether its shapes depend on them.

    `is_building` is for the user's function that builds the module, and that may prepare data too.
    """

    def __init__(
        self, tape: Tape, card: CardSpec, shapes: ShapeCache, *, variant: bool = False, is_building: bool = False
    ) -> None:
        super().__init__()
        self.tape, self.scratch, self.seen = tape, Scratch(tape, card), Observations()
        self._shapes, self._variant = shapes, variant
        self._is_building, self._process = is_building, os.getpid()
        #: Storages that are not hollow, and yet lack their values, because a write to them was left out.
        self._unwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        #: Where results go. None means to the card once the model is there, and to the host before that.
        self.is_on_card: bool | None = None
        #: The rehearsal is stopped once the tape has more.
        self.most_allocations = math.inf
        #: The key of the last operator's operand, and the contents of a result that could have taken its place.
        self._could_reuse: tuple[int, Contents] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in a rehearsal, and torch's guard against that costs time at each operator."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._settle_reuse()
        traits, kwargs = _traits(operator), kwargs or {}
        inputs = tensors_in((*args, *kwargs.values()))
        if self.is_making_data() and not any(map(self.lacks_values, inputs)):
            return operator(*args, **kwargs)
        if operator is aten.lift_fresh.default:  # `torch.tensor` has made this one out of our sight.
            args[0].untyped_storage().contents = Contents(Provenance.CONSTANT)
        if self.tape.is_recording and torch.is_grad_enabled() and any(map(_is_trained_by_the_caller, inputs)):
            raise self.refuse(_uses_the_original())  # Backward would leave a gradient on it.
        if traits.only_makes_views:
            return operator(*args, **kwargs)
        if any(tensor.is_meta for tensor in inputs) or kwargs.get("device") == torch.device("meta"):
            results = operator(*args, **kwargs)
            # Initialising what `to_empty` gives must not be taken for making data.
            self._unwritten.update(result.untyped_storage() for result in tensors_in(results) if _is_plain(result))
            return results
        if operator.namespace not in ("aten", "prims"):
            self.seen.custom_operators.add(operator.name())
        provenance = self._provenance_of(operator, inputs)
        if traits.is_random:
            provenance = max(provenance, Provenance.SAMPLED)
        if traits.returns_new_tensors:
            results = self._make(operator, args, kwargs, inputs, provenance)
        elif traits.written:
            results = self._write(operator, args, kwargs, provenance)
        elif operator._schema.returns:
            return self._read(operator, args, kwargs, provenance)
        else:
            return None  # An assertion.
        if self.tape.is_recording:
            is_backward = in_backward()
            self.seen.has_run_backward |= is_backward
            self.scratch.take(operator, args, tensors_in(results), is_backward=is_backward)
            if is_backward and operator.overloadpacket in _IN_PLACE_IN_BACKWARD and traits.returns_new_tensors:
                self._offer_reuse(args[0], results)
        return results

    def is_making_data(self) -> bool:
        """Data is computed for real. A loader's worker makes it, as does a builder outside modules' constructors."""
        return os.getpid() != self._process or (self._is_building and not _is_constructing_a_module())

    def has_values(self, storage: torch.UntypedStorage) -> bool:
        contents = getattr(storage, "contents", None)
        return storage not in self._unwritten and (contents is None or contents.provenance < Provenance.GUESSED)

    def lacks_values(self, tensor: Tensor) -> bool:
        return tensor.is_meta or (_is_plain(tensor) and not self.has_values(tensor.untyped_storage()))

    def refuse(self, reason: NoEstimate) -> NoEstimate:
        self.seen.refusal = self.seen.refusal or reason
        return reason

    def note_read(self, tensor: Tensor, provenance: Provenance) -> None:
        if provenance > Provenance.CONSTANT and self.tape.is_recording and not _is_checking_a_metric():
            read = ValueRead(running_line(), provenance, tensor.dtype != torch.bool, len(self.tape.allocations))
            self.seen.reads.append(read)
            if provenance >= Provenance.GUESSED and read_picks_a_branch(is_number=read.is_number):
                self.seen.branches.append(read.line)

    def guess(self, tensor: Tensor, *, is_all: bool = False) -> None:
        """A guess passes the usual checks: the loss is finite, `any()` finds no fault, and `all()` is well."""
        if tensor.dtype == torch.bool:
            tensor.fill_(is_all)
        else:
            tensor.fill_((2 if self._variant else 0) + (0.5 if tensor.is_floating_point() else 1))

    def _provenance_of(self, operator: Any, inputs: list[Tensor]) -> Provenance:
        provenance = Provenance.CONSTANT
        for tensor in inputs:
            if tensor.layout != torch.strided or tensor.is_nested:
                raise self.refuse(depends_on_data(running_line(), "a sparse or nested tensor"))
            if (contents := contents_of(tensor)) is not None:
                provenance = max(provenance, contents.provenance)
            elif self.lacks_values(tensor):
                provenance = Provenance.UNKNOWN
        return Provenance.CONSTANT if operator.overloadpacket in _USES_SHAPE_ONLY else provenance

    def _new(self, layout: Layout, provenance: Provenance) -> Tensor:
        is_on_card = self.tape.is_recording if self.is_on_card is None else self.is_on_card
        if len(self.tape.allocations) > self.most_allocations:
            raise self.refuse(NoEstimate(f"It is far longer than training, and was cut short at {running_line()}."))
        key = self.tape.allocate(layout.nbytes) if is_on_card and layout.nbytes > 0 else None
        return hollow_tensor(layout, Contents(provenance, self.tape, key))

    def _make(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], provenance: Provenance) -> Any:
        computed = None
        if operator is aten.index.Tensor and self._provenance_of(operator, tensors_in(args[1])) == Provenance.CONSTANT:
            args = args[0], _masks_as_indices(args[1])
        try:
            layouts = self._shapes.of(operator, args, kwargs)
        except Exception as error:
            computed = self._run_for_shapes(operator, args, kwargs, inputs, provenance, error)
            layouts = map_leaves(lambda r: Layout.of_copy(r) if isinstance(r, Tensor) else r, computed)
        found: list[Layout] = []
        map_leaves(lambda layout: found.append(layout) if isinstance(layout, Layout) else None, layouts)
        if (
            provenance == Provenance.UNKNOWN
            or _traits(operator).written
            or not all(one.is_worth_computing for one in found)
        ):
            computed = None
        elif computed is None:
            computed = _attempt(operator, args, kwargs)
        if operator is aten.native_dropout.default:  # It allocates its mask first.
            results = tuple([self._new(layout, Provenance.UNKNOWN) for layout in layouts[::-1]][::-1])
        else:
            results = map_leaves(lambda r: self._new(r, Provenance.UNKNOWN) if isinstance(r, Layout) else r, layouts)
        made, real = tensors_in(results), tensors_in(computed)
        for index, result in enumerate(made):
            if len(real) == len(made) and real[index].shape == result.shape:
                _set_provenance(result.copy_(real[index]), provenance)
            elif result.numel() == 1:
                self.guess(result, is_all=operator.overloadpacket in (aten.all, aten._is_all_true))
                _set_provenance(result, Provenance.GUESSED)
        return results

    def _run_for_shapes(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], provenance: Provenance, error: Exception
    ) -> Any:
        is_tagged = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
        if is_tagged or _SIGNS_OF_DYNAMIC_SHAPES.search(f"{operator.name()} {error}"):
            if provenance > Provenance.CONSTANT and not _is_checking_a_metric():
                raise self.refuse(depends_on_data(running_line(), operator.name()))
        elif not isinstance(error, NotImplementedError) and "fake impl" not in str(error):
            raise error
        if sum(tensor.nbytes for tensor in inputs) > _MOST_BYTES_RUN:
            raise self.refuse(
                NoEstimate(
                    f"The shapes that {operator.name()} returns at {running_line()} are unknown, and its inputs are "
                    "too large to run it on the host. Describe them with torch.library.register_fake."
                )
            )
        return operator(*map_leaves(lambda a: a.clone() if isinstance(a, Tensor) else a, args), **kwargs)

    def _write(self, operator: Any, args: Any, kwargs: Any, provenance: Provenance) -> Any:
        traits = _traits(operator)
        written = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written]
        targets = tensors_in(written)
        if traits.has_out_argument:
            self._resize(targets, self._shapes.of(operator, args, kwargs))
        owned = [contents_of(target) for target in targets]
        is_known = (
            provenance < Provenance.UNKNOWN and all(owned) and all(Layout.of(t).is_worth_computing for t in targets)
        )
        if not is_known or _attempt(operator, args, kwargs) is NotImplemented:
            provenance = Provenance.UNKNOWN
        for target, contents in zip(targets, owned, strict=True):
            if contents is not None:
                contents.provenance = max(contents.provenance, provenance)
            elif _is_plain(target):
                self._unwritten.add(target.untyped_storage())
        returned = len(operator._schema.returns)
        return tuple(written[:returned]) if returned > 1 else written[0] if returned else None

    def _resize(self, targets: list[Tensor], layouts: Any) -> None:
        for target, layout in zip(targets, [layouts] if isinstance(layouts, Layout) else layouts or (), strict=False):
            if isinstance(layout, Layout) and target.shape != layout.shape and contents_of(target) is not None:
                target.set_(self._new(layout, Provenance.CONSTANT).untyped_storage(), 0, layout.shape, layout.strides)

    def _read(self, operator: Any, args: Any, kwargs: Any, provenance: Provenance) -> Any:
        if operator is not aten._local_scalar_dense.default:
            is_comparison = torch.Tag.data_dependent_output in operator.tags
            return True if is_comparison and provenance == Provenance.UNKNOWN else operator(*args, **kwargs)
        self.note_read(tensor := args[0], provenance)
        if provenance == Provenance.UNKNOWN:
            self.guess(tensor := torch.empty((), dtype=tensor.dtype))
        value = operator(tensor)
        if self._variant and provenance == Provenance.SAMPLED and type(value) is int and not _is_checking_a_metric():
            return value - 1 if value > 1 else value
        return value

    def _offer_reuse(self, operand: Tensor, result: Tensor) -> None:
        old, new = contents_of(operand), contents_of(result)
        is_whole = operand._base is None and operand.untyped_storage().nbytes() == result.untyped_storage().nbytes()
        if is_whole and old is not None and old.key is not None and new is not None and new.key is not None:
            self._could_reuse = old.key, new

    def _settle_reuse(self) -> None:
        if self._could_reuse is not None:
            (old_key, new), self._could_reuse = self._could_reuse, None
            if new.key is not None and self.tape.hand_over(old_key, new.key):
                new.key = old_key


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has one storage, in real memory."""
    return tensor.layout == torch.strided and not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor)


def _is_constructing_a_module() -> bool:
    return any(
        isinstance(frame.f_locals.get(frame.f_code.co_varnames[0]), torch.nn.Module)
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount
    )


def _is_trained_by_the_caller(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.layout == torch.strided and contents_of(tensor) is None


def _masks_as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """Shapes can be inferred from indices, and not from a mask."""
    result: list[Tensor | None] = []
    for index in indices:
        result.extend(index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index])
    return result


def _set_provenance(tensor: Tensor, provenance: Provenance) -> None:
    tensor.untyped_storage().contents.provenance = provenance  # type: ignore[attr-defined]


def _attempt(operator: Any, args: Any, kwargs: Any) -> Any:
    """The CPU lacks some of CUDA's kernels, and may reject a guessed index. The result is then unknown."""
    try:
        return operator(*args, **kwargs)
    except (RuntimeError, IndexError):
        return NotImplemented


def _is_checking_a_metric() -> bool:
    """torchmetrics reads and sifts its inputs to validate them, which has no bearing on memory."""
    return is_called_from(lambda module, _: module.startswith("torchmetrics."))


def _uses_the_original() -> NoEstimate:
    return NoEstimate(
        f"At {running_line()} the step trains a tensor that is not part of the copy of the module, such as one that a "
        "closure or a global holds. Pass a function that builds the module instead."
    )
