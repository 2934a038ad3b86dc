"""Has this thread make CUDA's choices for a while, and puts everything back afterwards."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from lightning_gpustats._estimate.autocast import Autocast, Policy
from lightning_gpustats._estimate.card_memory import CardSpec
from lightning_gpustats._estimate.kernels import Kernels
from lightning_gpustats._torch import private

# Our kernels must hear the calls inside torch's own composite operators, in this thread only, before the CPU's autocast
# does. So they go under a dispatch key that ranks above that one, and that nothing else here switches on.
_SPARE_KEY = "AutocastIPU"


class CudaChoices:
    def __init__(self, card: CardSpec) -> None:
        self.kernels = Kernels(card)
        self.has_met_compiler = False
        self._autocast = Autocast()
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        key = getattr(private.DispatchKey, _SPARE_KEY)
        with contextlib.ExitStack() as stack:
            everything = stack.enter_context(private.scoped_library("_", "IMPL"))
            everything.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
            self._register(stack.enter_context(private.scoped_library("aten", "IMPL")))
            stack.enter_context(private.with_key_included(key))
            stack.enter_context(private.with_key_exclusion(key, False))
            self._take_over_cuda_autocast(stack)
            self._keep_from_compiling(stack)
            stack.callback(self._autocast.cache.clear)
            yield

    def _register(self, library: Any) -> None:
        policies, stand_ins = dict(self._autocast.policies()), self.kernels.by_operator()
        # What only the CPU's autocast would cast gets a kernel too, which keeps it from doing so.
        cast_on_cpu = [name for name in private.operators_with_kernel("AutocastCPU") if name.startswith("aten::")]
        for name in {*policies, *stand_ins, *(name.removeprefix("aten::") for name in cast_on_cpu)}:
            family, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, family), overload or "default")
            library.impl(name, _kernel(operator, policies.get(name), stand_ins.get(name)), _SPARE_KEY, with_keyset=True)

    def _take_over_cuda_autocast(self, stack: contextlib.ExitStack) -> None:
        """The step's own `torch.autocast("cuda", ...)` must act on its tensors, which say "cpu"."""
        construct, clear_cache = torch.autocast.__init__, torch.clear_autocast_cache

        def construct_for_cpu(region: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if device_type == "cuda" and threading.get_ident() == self._thread:
                inherited = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16
                device_type, dtype = "cpu", dtype or inherited
            construct(region, device_type, dtype, *args, **kwargs)

        def clear_both_caches() -> None:
            clear_cache()
            if threading.get_ident() == self._thread:
                self._autocast.cache.clear()

        stack.enter_context(mock.patch.object(torch.autocast, "__init__", construct_for_cpu))
        stack.enter_context(mock.patch.object(torch, "clear_autocast_cache", clear_both_caches))

    def _keep_from_compiling(self, stack: contextlib.ExitStack) -> None:
        """If the compiler met our dispatch mode, it would give up on that code for the rest of the process."""
        pass_on = getattr(*private.locate("pass_frame_handler"))

        def run_eagerly(handler: Any) -> Any:
            if handler and threading.get_ident() == self._thread:
                self.has_met_compiler, handler = True, None
            return pass_on(handler)

        stack.enter_context(mock.patch.object(*private.locate("pass_frame_handler"), run_eagerly))
        if hasattr(torch.compiler, "set_stance"):  # In the default stance, `fullgraph=True` raises if nothing compiles.
            stack.enter_context(torch.compiler.set_stance("force_eager"))


def _kernel(operator: Any, policy: Policy | None, stand_in: Callable[..., Any] | None) -> Callable[..., Any]:
    cpu_autocast = private.DispatchKeySet(private.DispatchKey.AutocastCPU)
    spare = private.DispatchKeySet(getattr(private.DispatchKey, _SPARE_KEY))

    def run(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = NotImplemented if stand_in is None else stand_in(*args, **kwargs)
        return operator.redispatch(keys - spare - cpu_autocast, *args, **kwargs) if result is NotImplemented else result

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if policy is None or not torch.is_autocast_enabled("cpu"):
            return run(keys, args, kwargs)
        with private.with_keys_excluded(cpu_autocast):
            return run(keys, *policy(operator, args, kwargs))

    return kernel
