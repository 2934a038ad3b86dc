"""A Callback base for both `lightning.pytorch` and `pytorch_lightning`, whose checks accept only their own.

Attaches one session to a Trainer, from `setup` to the end of teardown, for all of our callbacks in its list.

The base of every callback here: it passes Lightning's hooks to the run's one session, and never raises.
"""

import contextlib
import copy
import importlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core import rank_zero

from lightning_gpustats import _log as log
from lightning_gpustats._core.ending import note_failed_launch
from lightning_gpustats._core.fallbacks import stand_in_for_saving, without_needless_fallbacks
from lightning_gpustats._core.probe import Probe, Stage
from lightning_gpustats._core.session import ProbeFactory, Session
from lightning_gpustats._core.spans import SpanListener
from lightning_gpustats._core.trainer import TrainerLoop, run_marks

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")
# Importing either package points these shared settings at itself. A user who had silenced the logger of their own
# import path would hear it again, under the other's name.
_SHARED_SETTINGS = ("log", "rank_zero_deprecation_category")


def _installed_bases() -> list[type]:
    user_has_chosen = any(package in sys.modules for package in _PACKAGES)
    settings = {
        name: getattr(rank_zero, name) for name in _SHARED_SETTINGS if user_has_chosen and name in vars(rank_zero)
    }
    bases: list[type] = []
    with contextlib.suppress(Exception):  # A broken second copy must not cost us the first.
        bases.append(importlib.import_module("pytorch_lightning").Callback)
    try:
        bases.insert(0, importlib.import_module("lightning.pytorch").Callback)
    except ImportError:
        if not bases:
            raise
    vars(rank_zero).update(settings)
    return list(dict.fromkeys(bases))


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:

    class Callback(*_installed_bases()):
        pass


#: The batches of each evaluation stage over a Trainer's life, which are those stages' logger steps.
_evaluated_batches: "weakref.WeakKeyDictionary[Any, Counter[str]]" = weakref.WeakKeyDictionary()


class Attachment:
    def __init__(
        self, trainer: Any, factories: Sequence[ProbeFactory], on_finished: Callable[[], None], *, is_set_up: bool
    ) -> None:
        self._trainer, self._on_finished = trainer, on_finished
        if trainer not in _evaluated_batches:
            _evaluated_batches[trainer] = Counter()
            log.forget_messages()
        self.loop = TrainerLoop(trainer, is_set_up=is_set_up)
        self.session = Session(self.loop, factories, _evaluated_batches[trainer])
        self._spans = SpanListener(trainer, self.session, self.failed)
        self._step_fetches_its_batch: dict[bool, bool] = {}

    def checkpoint_loaded(self, mark: object, step: int) -> None:
        if self.session.is_closed or self.session.writer.folder is not None:  # As when a callback restores in mid-run.
            return
        try:
            self.loop.run_mark = mark if isinstance(mark, str) else None
            self.session.writer.claim_folder(step)
        except Exception as error:
            self.session.give_up(error)

    def stage_started(self, stage: Stage) -> None:
        try:
            self._step_fetches_its_batch[stage == "train"] = self.loop.step_fetches_its_batch()
            self.session.stage_started(stage, self.loop.train_loaders if stage == "train" else ())
        except Exception as error:
            self.session.give_up(error)

    def batch_started(self, batch: Any, is_training: bool) -> None:
        self.session.batch_started(None if self._step_fetches_its_batch.get(is_training) else batch)

    def train_batch_ended(self, batch: Any, is_stopping: bool) -> None:
        try:
            self.session.batch_ended(batch, self.loop.may_step_optimizer, is_stopping)
        except Exception as error:
            self.session.give_up(error)

    def tearing_down(self) -> None:
        """Later callbacks, the module and the loggers have yet to tear down, and the job may fail in any of them."""
        self.session.end_stages()
        if self.loop.is_tearing_down and self._trainer.profiler is self._spans:
            self._spans.after_teardown(self._finished)
        else:
            self._finished()

    def _finished(self) -> None:
        self._spans.remove()
        self.session.finished()
        self._on_finished()

    def failed(self, exception: BaseException) -> None:
        self._spans.remove()
        self.session.failed(exception)

    def close(self) -> None:
        self._spans.remove()
        self.session.close()


#: A checkpoint's own entry, since Lightning warns of a callback's state wherever that callback is missing.
_MARK_KEY = "gpustats_run"


class _Relay(dict[str, Attachment | None]):
    """For each hook, the attachment if this monitor is the one to pass it on, and otherwise None.

    Lightning calls a hook on every monitor, and the session must hear it once. That falls to the first monitor that
    does not override the hook, since an override need not call `super()`. If all override it, the first to ask has it.
    """

    def __init__(self, attachment: Attachment | None = None, unclaimed: set[str] | None = None) -> None:
        self.attachment = attachment
        self.is_set_up = False
        self._unclaimed = set() if unclaimed is None else unclaimed

    def __missing__(self, hook: str) -> Attachment | None:
        self[hook] = self.attachment if hook in self._unclaimed else None
        self._unclaimed.discard(hook)
        return self[hook]


class Monitor(Callback):
    """A subclass stores its settings and makes a `Probe`. It has no state of its own in a checkpoint."""

    _relay = _Relay()
    _log_settings: log.LogSettings | None = None

    def _make_probe(self, session: Session) -> Probe | None:
        """Called on every rank as the first stage starts. None means that there is nothing to do on this one."""
        raise NotImplementedError

    def _make_probe_for_early_failure(self, session: Session) -> Probe | None:
        """Called instead if the run fails before any stage starts, when the model may be neither built nor placed."""
        return None

    def _probe_for(self, session: Session) -> Probe | None:
        return self._make_probe_for_early_failure(session) if session.has_failed_early else self._make_probe(session)

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: value for name, value in vars(self).items() if name != "_relay"}
        return {**settings, "_log_settings": log.LogSettings.current()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        stand_in = stand_in_for_saving(self)
        return super().__reduce_ex__(protocol) if stand_in is None else (stand_in, ())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Monitor":
        """A copy is not a save, so that of a fallback goes on monitoring."""
        memo[id(self)] = twin = object.__new__(type(self))
        getattr(twin, "__setstate__", vars(twin).update)(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._relay.attachment is None or self._relay.is_set_up or self._relay.attachment.session.is_closed:
            _attach(trainer, self, is_set_up=True)
        vars(self).get("_relay", _Relay()).is_set_up = True

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if (attachment := self._relay.attachment) is not None:
            attachment.tearing_down()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # A job that fails before `setup` must leave a failed run, or the one before it would be taken for its own.
        if self._relay.attachment is None and trainer.global_rank == 0:
            if _spawns_workers(trainer):
                with contextlib.suppress(Exception):  # The user's exception is the one to show.
                    note_failed_launch(TrainerLoop(trainer, is_set_up=False))
            else:
                _attach(trainer, self, is_set_up=False)
        if (attachment := vars(self).pop("_relay", self._relay).attachment) is not None:
            attachment.failed(exception)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if attachment := self._relay["on_save_checkpoint"]:
            attachment.session.checkpoint_saving()
        if (mark := run_marks.get(trainer)) is not None:
            checkpoint[_MARK_KEY] = mark

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if attachment := self._relay["on_load_checkpoint"]:
            attachment.checkpoint_loaded(checkpoint.get(_MARK_KEY), checkpoint.get("global_step", 0))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_stage("on_train_start", "train")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if attachment := self._relay["on_train_epoch_start"]:
            attachment.session.switch_to("data")  # The loader starts its workers before Lightning's span for fetching.

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if attachment := self._relay["on_train_batch_start"]:
            attachment.batch_started(batch, True)

    # Under manual optimization these three run inside `training_step`, where the compiler must not trace them.
    @torch.compiler.disable  # type: ignore[misc, untyped-decorator]
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if attachment := self._relay["on_before_backward"]:
            attachment.session.backward_started()

    @torch.compiler.disable  # type: ignore[misc, untyped-decorator]
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if attachment := self._relay["on_after_backward"]:
            attachment.session.backward_ended()

    @torch.compiler.disable  # type: ignore[misc, untyped-decorator]
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: torch.optim.Optimizer) -> None:
        if attachment := self._relay["on_before_optimizer_step"]:
            attachment.session.optimizer_started()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if attachment := self._relay["on_train_batch_end"]:
            attachment.train_batch_ended(batch, trainer.should_stop)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_stage("on_train_end")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_stage("on_validation_start", "sanity" if trainer.sanity_checking else "val")

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_evaluation_batch("on_validation_batch_start", batch)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._end_evaluation_batch("on_validation_batch_end", batch)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_stage("on_validation_end")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_stage("on_test_start", "test")

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_evaluation_batch("on_test_batch_start", batch)

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._end_evaluation_batch("on_test_batch_end", batch)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_stage("on_test_end")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_stage("on_predict_start", "predict")

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_evaluation_batch("on_predict_batch_start", batch)

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._end_evaluation_batch("on_predict_batch_end", batch)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_stage("on_predict_end")

    def _start_stage(self, hook: str, stage: Stage) -> None:
        if attachment := self._relay[hook]:
            attachment.stage_started(stage)

    def _start_evaluation_batch(self, hook: str, batch: Any) -> None:
        if attachment := self._relay[hook]:
            attachment.batch_started(batch, False)

    def _end_evaluation_batch(self, hook: str, batch: Any) -> None:
        if attachment := self._relay[hook]:
            attachment.session.batch_ended(batch)

    def _end_stage(self, hook: str) -> None:
        if attachment := self._relay[hook]:
            attachment.session.stage_ended()


def probe_factories(monitors: Sequence[Monitor]) -> list[ProbeFactory]:
    return [(_name_of(monitor), monitor._probe_for) for monitor in without_needless_fallbacks(monitors)]


def _name_of(monitor: Monitor) -> str:
    """A user's subclass goes by the name of our class, which the report knows."""
    return next((kind for kind in type(monitor).__mro__ if Monitor in kind.__bases__), Monitor).__name__


def _spawns_workers(trainer: Any) -> bool:
    return hasattr(trainer.strategy.launcher, "_start_method")


def _attach(trainer: Any, first: Monitor, *, is_set_up: bool) -> None:
    listed = [callback for callback in trainer.callbacks if isinstance(callback, Monitor)]
    # Another callback may pass its hooks on to a monitor that is not in the list.
    monitors = list(dict.fromkeys(listed)) if first in listed else [first]

    def detach() -> None:
        for monitor in monitors:
            vars(monitor).pop("_relay", None)

    for monitor in monitors:
        if monitor._relay.attachment is not None:  # From a run whose end we never heard of.
            monitor._relay.attachment.close()
    try:
        if first._log_settings is not None:
            first._log_settings.apply_in_worker()
        attachment = Attachment(trainer, probe_factories(monitors), detach, is_set_up=is_set_up)
    except Exception as error:
        log.warn_of_failure("Monitoring", error)
        return
    unclaimed = {name for name in vars(Monitor) if name.startswith("on_")}
    for monitor in monitors:
        monitor._relay = _Relay(attachment, unclaimed)
        for hook in list(unclaimed):
            if getattr(getattr(monitor, hook), "__func__", None) is getattr(Monitor, hook):
                monitor._relay[hook] = attachment
                unclaimed.remove(hook)
