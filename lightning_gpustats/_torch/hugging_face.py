"""The inner functions of transformers and Accelerate that we wrap, tested on transformers 4.57 and 5.27.

No callback event marks the start of a batch, of loading, of evaluation or of saving, nor an exception.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Function
from lightning_gpustats._torch.patch import Cancel, Wrapper, wrap_attribute

#: The Trainer's methods that each make one session.
CALLS: dict[str, Function] = {"train": "fit", "evaluate": "validate", "predict": "predict"}

#: `auto_find_batch_size` calls this again after running out of memory.
TRAINING_LOOP = "trainer._inner_training_loop"
#: Calls whose time goes to a bucket. A path starts from the Trainer, or names a module before its colon.
SECTIONS: dict[str, Bucket] = {
    "trainer._save_checkpoint": "checkpoints",
    "trainer.save_model": "checkpoints",
    "accelerate.data_loader:send_to_device": "transfer",
    "transformers:GenerationMixin.generate": "generation",
    # These collectives lie inside loading or inside TRL's losses, where they would pass for this rank's own work.
    "trainer.accelerator.gather": "ranks",
    "accelerate.data_loader:broadcast": "ranks",
    "accelerate.data_loader:broadcast_object_list": "ranks",
    "accelerate.data_loader:synchronize_rng_states": "ranks",
}
#: The callback of `enable_jit_checkpoint`, which saves only once the job has been told to stop.
SAVES_ON_SIGTERM = "JITCheckpointCallback."
#: The classes whose hooks are empty, or only set a flag.
_IDLE_CALLBACKS = ("TrainerCallback.", "DefaultFlowCallback.")


def wrap_calls(owner: Any, wrapper: Wrapper) -> list[Cancel]:
    """Wrap the `CALLS` of a Trainer or of its class. `wrapper` gets the session's function first."""
    return [wrap_attribute(owner, name, partial(wrapper, function)) for name, function in CALLS.items()]


def wrap(trainer: Any, path: str, wrapper: Wrapper) -> Cancel | None:
    """None if this release has no such function."""
    module, _, attributes = path.removeprefix("trainer.").rpartition(":")
    *owners, attribute = attributes.split(".")
    try:
        owner = reduce(getattr, owners, importlib.import_module(module) if module else trainer)
        return wrap_attribute(owner, attribute, wrapper) if callable(getattr(owner, attribute)) else None
    except (ImportError, AttributeError):
        return None


def wrap_hooks(callback: type, wrapper_for: Callable[[str], Wrapper]) -> list[Cancel]:
    """Wrap the hooks of a callback's class. An instance may be pickled, or replaced as a checkpoint is loaded."""
    hooks = {name: inspect.getattr_static(callback, name) for name in dir(callback) if name.startswith("on_")}
    return [
        wrap_attribute(callback, name, wrapper_for(name))
        for name, hook in hooks.items()
        if inspect.isfunction(hook) and not hook.__qualname__.startswith(_IDLE_CALLBACKS)
    ]
