"""What the session needs to know of a training loop, whoever runs it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.options import Spelling
from lightning_gpustats._format.schema import Function, LoopKind


class Loop(Protocol):
    """The session reads each member on demand. Numbers must be built-in types, since they are written as JSON."""

    kind: LoopKind
    function: Function
    rank: int
    world_size: int
    device: torch.device
    #: The id and folder of the run that the loop continues. The session sets it, and a Trainer's checkpoints keep it.
    run_mark: str | None
    #: How advice names a callback's arguments to this loop's user.
    spelling: Spelling

    @property
    def handle(self) -> object:
        """The user's object by which `load_report` finds the run, if there is one. See `_format/handles.py`."""

    @property
    def module(self) -> torch.nn.Module:
        """The user's model, without any strategy's wrapper."""

    @property
    def hyperparameters(self) -> Mapping[Any, Any]:
        """Those that the loop would give its loggers, as the user gave them."""

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]: ...

    @property
    def train_loaders(self) -> Sequence[Any]:
        """Each is a loader, or a `Loader` record of its settings. Empty if the loop cannot see them."""

    @property
    def loggers(self) -> Sequence[Any]:
        """Objects with Lightning's `log_metrics(metrics, step)`."""

    @property
    def log_dir(self) -> str | None:
        """On rank zero, the folder that the logger or the user has named for this run, if there is one."""

    @property
    def root_dir(self) -> str | None:
        """The folder under which a run with no `log_dir` gets a folder of its own. None if the loop wants no files."""

    @property
    def is_resuming(self) -> bool:
        """Whether optimizer steps were taken before this session."""

    @property
    def optimizer_steps(self) -> int:
        """The number of optimizer steps that a checkpoint saved now would restore."""

    @property
    def checkpoint_path(self) -> str | None:
        """The checkpoint that this run resumes from, if that is known."""

    @property
    def node_devices(self) -> list[torch.device]:
        """The devices that the job uses on this node."""

    @property
    def data_parallel_size(self) -> int:
        """How many different batches the job takes at a time. Tensor-parallel ranks share theirs."""

    @property
    def precision(self) -> str:
        """In Lightning's words, such as "32-true" or "bf16-mixed"."""

    @property
    def accumulate_grad_batches(self) -> int: ...

    @property
    def log_every_n_steps(self) -> int:
        """Zero means never."""

    @property
    def logger_step(self) -> int:
        """The optimizer steps finished before the current batch, those before a resume included."""

    @property
    def epoch(self) -> int | None:
        """The epoch that the loop's own rows carry just now. None if it does not count epochs."""

    @property
    def may_step_optimizer(self) -> bool:
        """False only if the running batch is sure to leave the optimizer step to a later one."""

    @property
    def is_last_batch(self) -> bool:
        """True only if training is sure to end with the running batch."""

    @property
    def batches_fetched(self) -> int:
        """The batches fetched so far in this epoch. It is read only around a step that takes `dataloader_iter`."""

    @property
    def epoch_batches(self) -> int | None:
        """The length of this rank's training loader, if that is known. Any thread may read it."""

    @property
    def synced_metrics(self) -> Sequence[tuple[str, str]]:
        """The hook and the name of each metric that this rank has asked the loop to sync. Any thread may read it."""

    def fetched_batch(self) -> Any:
        """The running batch, if the step fetched it itself through `dataloader_iter`. Otherwise None."""

    def bucket_between_batches(self, is_logging_step: bool) -> Bucket:
        """Where the time after a training batch goes, unless a section claims it."""

    @property
    def strategy(self) -> str | None:
        """The class name of Lightning's strategy or, in a plain loop, of the model's data-parallel wrapper."""

    @property
    def num_nodes(self) -> int | None: ...

    @property
    def version(self) -> str | None:
        """That of the library which runs the loop, if one does."""

    @property
    def holders(self) -> Sequence[object]:
        """A Trainer's callbacks and the Trainer itself, in which a leak's holder may be."""

    @property
    def async_checkpoints(self) -> bool | None:
        """Whether checkpoints are written in the background. None where the loop cannot tell."""
