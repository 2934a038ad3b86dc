"""Which tensors are on the card. All of them say "cpu", so moves are caught where the user's code asks for them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.dry_run import DryRun
from lightning_gpustats._estimate.hollow import Layout, Provenance, contents_of, key_of
from lightning_gpustats._estimate.saving import check_export
from lightning_gpustats._torch import private

_CPU = torch.device("cpu")
#: The Trainer's device until the model is placed. The index tells it from the host, and survives `Module.to`.
CARD = torch.device("cpu", 0)
#: These read a tensor's memory without going through the dispatcher.
_DIRECT_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr}


def _names_the_card(value: Any) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cuda" or value == CARD
    return isinstance(value, str) and (value.partition(":")[0] == "cuda" or value == str(CARD))


def _is_on_card(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and key_of(tensor) is not None


class Placement(TorchFunctionMode):
    """Decides whether a call's results go to the card.

    Once the model is placed they do, apart from a move to the string "cpu". Before that, as in `setup`, they do only
    if the call names the card or has an operand there.
    """

    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self._dry_run = dry_run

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
            with self._results(on_card=True):  # Torch would copy the storage, out of our sight.
                return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if function is functional.multi_head_attention_forward:
            self._dry_run.scratch.allow_for_fast_path(*args, **kwargs)
        if function is Tensor.pin_memory:
            return args[0]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if function in _EXPORTS:
            check_export(self._dry_run, function, args[0])
        if function in _DIRECT_READS:
            self._before_direct_read(args[0])
        if not self._dry_run.tape.is_setting_up:
            return function(*args, **kwargs)
        with self._results(on_card=names_the_card or any(map(_is_on_card, tensors_in((args, kwargs))))):
            return function(*args, **kwargs)

    def _move(self, tensor: Tensor, args: list[Any], kwargs: dict[str, Any], names_the_card: bool) -> Tensor:
        tape, destination = self._dry_run.tape, kwargs.get("device", args[0] if args else None)
        has_card = tape.is_recording or tape.is_setting_up
        if not has_card or tensor.layout != torch.strided or tensor.is_meta or is_lazy(tensor):
            return tensor.to(*args, **kwargs)
        wants_card = is_on_card = _is_on_card(tensor)
        if isinstance(destination, Tensor):
            wants_card = tape.is_recording or _is_on_card(destination)
        elif isinstance(destination, str | torch.device):
            wants_card = names_the_card or (tape.is_recording and not isinstance(destination, str))
        with self._results(on_card=wants_card):
            moved = tensor.to(*args, **kwargs)
            return tensor.clone() if moved is tensor and wants_card != is_on_card else moved

    @contextlib.contextmanager
    def _results(self, *, on_card: bool) -> Iterator[None]:
        self._dry_run.is_on_card = on_card
        try:
            yield
        finally:
            self._dry_run.is_on_card = None

    def _before_direct_read(self, tensor: Tensor) -> None:
        if (contents := contents_of(tensor)) is None:
            return
        self._dry_run.note_read(tensor, contents.provenance)
        if contents.provenance == Provenance.UNKNOWN and Layout.of(tensor).is_worth_computing:
            with private.without_dispatch_modes():
                self._dry_run.guess(tensor.data)
