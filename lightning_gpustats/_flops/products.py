"""Takes note of one step's products as they run. Equal products share a note, so a long step needs no more memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_gpustats._flops import uncounted
from lightning_gpustats._flops.arguments import noted, tensor_notes
from lightning_gpustats._flops.origin import Origin, Origins
from lightning_gpustats._flops.registry import counted_operators
from lightning_gpustats._torch import autograd, private
from lightning_gpustats._torch.dispatcher import Call

#: These have a kernel of their own only on some devices and layouts, and otherwise call another product.
_MAY_DELEGATE = frozenset({"aten::linear", "aten::matmul"})
#: Attention's math back end runs as two plain products. If it is causal, it first makes its mask with this.
_CAUSAL_MASK = "aten::tril"


@dataclass(slots=True, eq=False)
class Signature:
    """What equal calls have in common. It is made for the first of them."""

    name: str
    args: Any
    #: As pairs of a name and a value.
    kwargs: Any
    result: Any
    schema: str
    operand_sizes: list[int]


#: A call, why it ran, and whether it was part of causal attention.
Product = tuple[Signature, Origin, bool]


@dataclass(slots=True)
class _Source:
    """The products of one thread or backward pass.

    Each thread numbers its own nodes. A number and the size of an operand together tie a product to its gradients.
    """

    products: Counter[Product] = field(default_factory=Counter)
    forward_ties: set[tuple[int, int]] = field(default_factory=set)
    backward_ties: set[tuple[int, int]] = field(default_factory=set)


class ProductNotes:
    """Only products on devices of `device`'s type count, since they alone use its peak."""

    def __init__(self, device: torch.device, *, halves_causal: bool) -> None:
        self.origins = Origins()
        self._device_type = device.type
        self._halves_causal = halves_causal
        self._counted = counted_operators()
        self._sources: defaultdict[Hashable, _Source] = defaultdict(_Source)
        self._signatures: dict[Hashable, Signature | None] = {}
        self._causal_calls: list[Hashable] = []
        self._causal_nodes: set[tuple[int, int]] = set()

    def wants(self, name: str) -> bool:
        return name in self._counted or uncounted.may_be_heavy(name) or (self._halves_causal and name == _CAUSAL_MASK)

    def _is_covered(self, call: Call | None) -> bool:
        """Whether a formula stands for all that runs inside the call."""
        while call is not None and (call.name not in self._counted or call.name in _MAY_DELEGATE):
            call = call.outer
        return call is not None

    def take(self, call: Call) -> None:
        if call.name == _CAUSAL_MASK:
            self._causal_calls = 2 * [_place_of(call)]
        elif (outer := call.outer) is None or not self._is_covered(outer):
            with private.without_torch_function():
                is_explained = self in call.explained_to or self._note(call)
            if is_explained and outer is not None and self not in outer.explained_to:
                outer.explained_to += (self,)

    def _note(self, call: Call) -> bool:
        key = call.operator, noted(call.args), noted(call.kwargs.items()) if call.kwargs else ()
        if (signature := self._signatures.get(key)) is None:
            signature = self._signatures[key] = self._signature_of(call, *key[1:])
            if signature is None:
                return False
        node = private.running_node()
        origin = self.origins.of(call, node)
        if origin is not Origin.OPTIMIZER:
            source = self._sources[self.origins.source()]
            is_gradient = node is not None and origin is not Origin.RECOMPUTATION
            # Autograd has made a forward product's node by now.
            number = autograd.number_of(node) if is_gradient else private.next_node_number() - 1
            ties = [(number, size) for size in signature.operand_sizes]
            (source.backward_ties if is_gradient else source.forward_ties).update(ties)
            is_causal = call.name == "aten::bmm" and self._is_causal(call, ties, node if is_gradient else None)
            source.products[signature, origin, is_causal] += 1
        return True

    def _signature_of(self, call: Call, args: Hashable, kwargs: Hashable) -> Signature | None:
        """None for a call that is light, or on another kind of device."""
        operands = tensor_notes((args, kwargs))
        if not any(operand.device.type == self._device_type for operand in operands):
            return None
        if call.name not in self._counted and not uncounted.is_heavy(call.name, operands):
            return None
        (result,), sizes = noted([call.result]), [math.prod(operand.shape) for operand in operands]
        return Signature(call.name, args, kwargs, result, str(call.operator.schema()), sizes)

    def _is_causal(self, call: Call, ties: list[tuple[int, int]], node: Any) -> bool:
        """Whether it ran in the same Python call that made a causal mask, or is a gradient of one that did."""
        if node is not None:
            return node.name() == "BmmBackward0" and not self._causal_nodes.isdisjoint(ties)
        is_causal = bool(self._causal_calls) and self._causal_calls.pop() == _place_of(call)
        if is_causal:
            self._causal_nodes.update(ties)
        return is_causal

    def swap_own(self, products: Counter[Product]) -> Counter[Product]:
        """Note the step's products in `products` from now on. Returns where they were noted until now."""
        own = self._sources[None]
        earlier, own.products = own.products, products
        return earlier

    def add_own(self, products: Counter[Product]) -> None:
        self._sources[None].products.update(products)

    def of_the_step(self) -> Counter[Product]:
        """With those of any thread whose graph backward ran through, and of a pass that started unheard.

        A loader's threads, another run's, and those that a kernel starts for itself are left out.
        """
        own = self._sources[None]
        products, made_elsewhere = own.products.copy(), own.backward_ties - own.forward_ties
        for other in [source for source in list(self._sources.values()) if source is not own]:
            is_own_pass = not self.origins.has_heard_backward and other.backward_ties & own.forward_ties
            if is_own_pass or other.forward_ties & made_elsewhere:
                products.update(other.products)
        return products


def _place_of(call: Call) -> Hashable:
    return None if call.caller is None else (id(call.caller), call.caller.f_lasti)
