"""Wraps a plain or a Hugging Face model in a LightningModule, so that it takes the same dry runs as any other."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.record import UnfitModel
from lightning_gpustats._estimate.settings import lightning_of


class Names(NamedTuple):
    """What each setting is called where the user would change it."""

    bfloat16: str
    float16: str
    #: A template with `size` and `steps`.
    accumulation: str
    #: A template with `block`.
    sharding: str


LIGHTNING = Names(
    'precision="bf16-mixed"',
    'precision="16-mixed"',
    "accumulate_grad_batches={steps}",
    "FSDP with auto_wrap_policy={{{block}}}",
)
_PLAIN = Names(
    'torch.autocast("cuda", torch.bfloat16)',
    'torch.autocast("cuda", torch.float16)',
    "gradient accumulation over {steps} batches",
    "FSDP that wraps each {block}",
)
_TRANSFORMERS = _PLAIN._replace(
    bfloat16="bf16=True",
    float16="fp16=True",
    accumulation="per_device_train_batch_size={size}, gradient_accumulation_steps={steps}",
)


class Wrapper(nn.Module):
    """The hooks of a LightningModule that trains `model` as a plain loop, or Hugging Face's Trainer, would."""

    def __init__(self, model: nn.Module, optimizer: Callable[..., Any] | None) -> None:
        super().__init__()
        self.model, self.has_default_optimizer = model, optimizer is None
        # A closure is never copied, whereas a bound method or a partial function would be, with all that it holds.
        self.make_optimizer = lambda parameters: (optimizer or torch.optim.AdamW)(parameters)

    def setup(self, stage: str) -> None:
        self.model.train()  # `from_pretrained` leaves a model in eval mode, which has no dropout and no checkpointing.

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return _loss_in(self.forward(batch), self.model)

    def forward(self, batch: Any) -> Any:
        args, kwargs = _arguments(self.model, batch)
        output = self.model(*args, **kwargs)
        if _is_from_transformers(self.model) and torch.is_autocast_enabled("cpu"):
            # Under mixed precision its Trainer casts the outputs to fp32, which for logits can make the peak.
            _ = [tensor.float() for tensor in tensors_in(output) if tensor.is_floating_point()]
        return output

    def configure_optimizers(self) -> Any:
        if not (trained := [parameter for parameter in self.model.parameters() if parameter.requires_grad]):
            raise UnfitModel("No parameter of the model requires a gradient, so there is no training to estimate.")
        own = set(map(id, trained))
        if not isinstance(optimizer := self.make_optimizer(trained), torch.optim.Optimizer):
            raise UnfitModel(f"optimizer must return a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
        if not all(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
            raise UnfitModel("optimizer must use the parameters that it is given, which are copies of the model's.")
        return optimizer

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        optimizer_closure()
        optimizer.step()
        optimizer.zero_grad()  # Lightning would keep the gradients until the next forward has ended.


def wrapped(model: nn.Module, optimizer: Any, *, validates: bool) -> Any:
    if optimizer is not None and not callable(optimizer):
        raise TypeError(
            "optimizer must be an optimizer's class, or a function of the parameters such as "
            f"lambda parameters: torch.optim.SGD(parameters, momentum=0.9), not a {type(optimizer).__name__}"
        )

    def validation_step(self: Wrapper, batch: Any, batch_idx: int) -> None:
        self.forward(batch)

    hooks = {"validation_step": validation_step} if validates else {}
    return type("Wrapped", (Wrapper, lightning_of(model).LightningModule), hooks)(model, optimizer)


def users_model(module: nn.Module) -> nn.Module:
    return module.model if isinstance(module, Wrapper) else module


def _is_from_transformers(model: Any) -> bool:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT wraps the model that it adapts.
    return isinstance(base, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def names_for(module: nn.Module) -> Names:
    if not isinstance(module, Wrapper):
        return LIGHTNING
    return _TRANSFORMERS if _is_from_transformers(module.model) else _PLAIN


def checkpoints_itself(module: Any) -> bool:
    """Whether it wraps a model for which `TrainingArguments(gradient_checkpointing=True)` works."""
    return names_for(module) is _TRANSFORMERS and bool(module.model.supports_gradient_checkpointing)


def enable_own_checkpointing(model: Any) -> list[nn.Module]:
    """Turns on a Hugging Face model's own checkpointing, which leaves no block for the dry run to wrap."""
    # Transformers 5 renames the method, and warns of the older name.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    return []


def _arguments(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Unpacks a mapping, a tuple or a list, unless forward's signature shows that it takes the batch whole."""
    if not isinstance(batch, Mapping | tuple | list) or isinstance(batch, PackedSequence):
        return (batch,), {}
    args, kwargs = ((), batch) if isinstance(batch, Mapping) else (batch, {})
    try:
        signature = inspect.signature(model.forward)
    except ValueError:  # A traced model's forward has none.
        return args, kwargs
    first = next(iter(signature.parameters.values()), None)
    if first is None or first.default is not first.empty or first.kind is first.VAR_POSITIONAL:
        return args, kwargs
    # A forward such as `forward(batch, reduction="mean")` could bind a pair, but only its name tells that apart.
    wants_batch = first.name == "batch" or not _binds(signature, *args, **kwargs)
    return ((batch,), {}) if wants_batch and first.name not in kwargs and _binds(signature, batch) else (args, kwargs)


def _binds(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _loss_in(output: Any, model: nn.Module) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if isinstance(loss, Tensor) and loss.numel() == 1:
        if not loss.requires_grad:
            raise UnfitModel(f"The loss of {type(model).__name__} depends on no parameter that requires a gradient.")
        return loss
    if isinstance(loss, Tensor):
        found = f"a tensor of shape {tuple(loss.shape)}"
    else:
        found = f"only {', '.join(map(str, output))}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
    if _is_from_transformers(model):
        advice = "Put labels in the batch, and take a class that has a head, such as AutoModelForCausalLM."
    else:
        advice = (
            "It must return a scalar tensor, a tuple that starts with one, or an object or a dict that has one as "
            "loss. If the loss is computed elsewhere, pass a small module whose forward calls the model and the loss."
        )
    raise UnfitModel(f"The forward of {type(model).__name__} gave no loss, but {found}. {advice}")


def describe_call(model: nn.Module, batch: Any) -> str:
    args, kwargs = _arguments(model, batch)
    call = "**batch" if kwargs else "*batch" if args is batch else "batch"
    return f"The model is called as model({call}), and must return the loss."


def describe_loop(module: Wrapper) -> str:
    loop = "The loop is taken to keep only the loss of forward's output, and to clear the gradients after each step."
    if not module.has_default_optimizer:
        return loop
    default = "The optimizer is taken to be torch.optim.AdamW. For another, pass optimizer."
    if names_for(module) is _TRANSFORMERS:
        default += ' With optim="adamw_torch_fused", a step needs up to one copy of the trained weights less.'
    return f"{default} {loop}"
