"""Turns the calls and events of Hugging Face's Trainer into a session's events. It never imports transformers first.

For the length of one `train`, `evaluate` or `predict`, a few of the Trainer's methods and its callbacks' hooks are
wrapped. Each wrapper passes the call on as it came, whatever its signature.
"""

import contextlib
import threading
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from lightning_gpustats import _log as log
from lightning_gpustats._core.dashboards import publish_report
from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.loggers import finalize_loggers
from lightning_gpustats._core.ranks import follow_rank_zero
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._core.timeline import PLAIN
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Function, Status
from lightning_gpustats._loops.adapter import Adapter, Settings
from lightning_gpustats._loops.hugging_face_loop import TransformersLoop, dashboards_of, is_integration
from lightning_gpustats._loops.watch import BackwardWatch
from lightning_gpustats._torch import hugging_face, patch
from lightning_gpustats._torch.operators import uncompiled

Call = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
#: Our code around one call: a generator that runs up to its `yield` before the call, and on from there after it.
Around = Generator[None, None, None]
Handler = Callable[[Arguments, Keywords], Around]

#: The ids of the Trainers that are in a monitored call. Their further calls, such as an evaluation, are part of it.
_monitored: set[int] = set()
#: The name under which a failure of ours is warned of. An unfamiliar Trainer may cause one, and gets just one warning.
_FAILURE = "failure:Monitoring"


class MonitoredTrainer:
    """What `monitor(trainer)` returns. Inside its block, the Trainer's calls are monitored."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._cancels: list[patch.Cancel] = []
        self._last_state = trainer.state

    @property
    def state(self) -> Any:
        """The Trainer's state, by which `load_report` finds the run."""
        return self._last_state if self._trainer is None else self._trainer.state

    def __enter__(self) -> "MonitoredTrainer":
        if self._trainer is None or self._cancels:
            raise RuntimeError("This `with` block has been entered before. Call monitor() again for another.")
        self._cancels = hugging_face.wrap_calls(self._trainer, partial(monitored_call, self._trainer, self._settings))
        return self

    def __exit__(self, *_: object) -> None:
        while self._cancels:
            self._cancels.pop()()
        self._last_state, self._trainer = self.state, None  # This object must not keep the model alive.


def monitored_call(
    trainer: Any, settings: Settings, function: Function, call: Call, /, *args: Any, **kwargs: Any
) -> Any:
    """Make one of `hugging_face.CALLS` inside a session."""
    if id(trainer) in _monitored:
        return call(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        _monitored.add(id(trainer))
        stack.callback(_monitored.discard, id(trainer))
        if function == "fit":
            log.run_started()
        try:
            adapter = _TrainerAdapter(trainer, function, settings)
            stack.push(adapter.close)
            adapter.attach()
        except Exception as error:
            log.warn_of_failure("Monitoring", error)
        return call(*args, **kwargs)


class _TrainerAdapter(Adapter):
    """One session of a Trainer. A batch lasts from `training_step` to the event that follows it."""

    def __init__(self, trainer: Any, function: Function, settings: Settings) -> None:
        self._trainer, self._loop = trainer, TransformersLoop(trainer, function, settings)
        super().__init__(self._loop, settings.monitors)
        self._session.stopwatch.fetches_whole_steps = True
        self._timed_classes: set[type] = set()
        self._dashboards: list[Any] = []
        #: Whether the next fetch skips the batches that were trained on before a resume.
        self._skips_batches = False
        self._has_run_step = False
        self._status: Status = "finished"
        self._is_evaluating = function != "fit"
        #: Whether the step is making its batch from prompts, and whether `compute_loss` is known to get that batch.
        self._awaits_batch, self._computes_loss = False, True
        #: Our metrics, which are added to the logs that the integrations get during `on_log`.
        self._row: dict[str, float] = {}

    def close(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._cleanup.close()
        self._end_session(exception)
        self._loop.release()
        del self._trainer

    @never_raises
    def _end_session(self, exception: BaseException | None) -> None:
        self._session.writer.attach_to_handle()  # Each attempt at training gives the Trainer a new state.
        if exception is not None:
            self._session.failed(exception)
        else:
            if self._session.writer.folder is None and self._loop.rank == 0:
                log.warn_once(_FAILURE, f"{type(self._trainer).__name__} has a loop of its own, so nothing was seen.")
            self._session.finished(self._status)
        publish_report(self._loop, self._dashboards, self._session.writer.folder)
        finalize_loggers(self._loop, "success" if exception is None else "failed")

    # The wrappers.

    @never_raises
    def attach(self) -> None:
        handlers: dict[str, Handler] = {
            "trainer.evaluation_loop": self._evaluation_loop,
            "trainer.prediction_step": self._prediction_step,
            "trainer.callback_handler.on_log": self._on_log,
        }
        if self._loop.function == "fit":
            sections = hugging_face.SECTIONS.items()
            has_ranks = self._loop.world_size > 1
            handlers |= {
                **{path: partial(self._section, bucket) for path, bucket in sections if has_ranks or bucket != "ranks"},
                hugging_face.TRAINING_LOOP: self._training_loop,
                "trainer.get_batch_samples": self._get_batch_samples,
                "trainer.training_step": self._training_step,
                "trainer.compute_loss": self._compute_loss,
                "trainer.evaluate": self._evaluate,
                "trainer.predict": self._evaluate,
                "trainer.callback_handler.on_train_begin": self._on_train_begin,
                "trainer.callback_handler.on_pre_optimizer_step": self._on_pre_optimizer_step,
                "trainer.callback_handler.on_substep_end": self._on_substep_end,
                "trainer.callback_handler.on_step_end": self._on_step_end,
                "trainer.callback_handler.on_epoch_end": self._on_epoch_end,
            }
            self._backward = BackwardWatch(self._backward_started, self._session.backward_ended, self._cleanup)
        elif self._loop.world_size > 1:
            follow_rank_zero(self._loop.rank)
        missing = []
        for path, handler in handlers.items():
            if (cancel := hugging_face.wrap(self._trainer, path, self._wrapper(handler))) is None:
                missing.append(path.replace(":", "."))
            else:
                self._cleanup.callback(cancel)
        if missing:
            log.warn_once(
                _FAILURE,
                f"With transformers {self._loop.version} there is no {', '.join(missing)}, so some time may be shown "
                "as `other`, or some figures may be absent. Training goes on.",
            )
        self._time_callbacks()

    def _wrapper(self, handler: Handler) -> patch.Wrapper:
        def wrapper(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return call(*args, **kwargs)
            self._resume(around := handler(args, kwargs))
            try:
                result = call(*args, **kwargs)
            except BaseException as exception:
                self._session.note_where_raised(exception)
                around.close()
                raise
            self._resume(around)
            return result

        return wrapper

    @uncompiled
    @never_raises
    def _resume(self, around: Around) -> None:
        next(around, None)

    def _time_callbacks(self) -> None:
        for kind in set(map(type, self._trainer.callback_handler.callbacks)) - self._timed_classes:
            self._timed_classes.add(kind)
            for cancel in hugging_face.wrap_hooks(kind, lambda name: self._wrapper(partial(self._hook, name))):
                self._cleanup.callback(cancel)

    def _hook(self, name: str, args: Arguments, kwargs: Keywords) -> Around:
        owner = type(args[0])  # It may be a subclass that calls its base's hook.
        if not is_integration(owner):
            section = self._session.section("hooks", f"{owner.__name__}.{name}")
        else:
            section = self._session.section("logging")
            if name == "on_log" and self._row:  # Other callbacks would print our keys, so these alone get them.
                kwargs["logs"] = {**kwargs["logs"], **self._row}
        with section:
            yield

    def _section(self, bucket: Bucket, *_: object) -> Around:
        """Books a call's time to `bucket`. Inside a hook, only a save does so, and other calls stay that hook's."""
        outer = self._session.stopwatch.activity
        if (outer.name or "").startswith(hugging_face.SAVES_ON_SIGTERM):  # The Trainer will return as if it were done.
            self._status = "interrupted"
        has_own_section = bucket == "checkpoints" or outer.bucket in ("training", "data")
        with self._session.section(bucket) if has_own_section else contextlib.nullcontext():
            yield

    # Training.

    def _training_loop(self, *_: object) -> Around:
        self._end_earlier_attempt()
        yield

    def _end_earlier_attempt(self) -> None:
        if self._session.stage is not None:
            self._session.start_again()

    def _on_train_begin(self, *_: object) -> Around:
        loop, session = self._loop, self._session
        self._end_earlier_attempt()
        self._time_callbacks()
        yield
        loop.follow_trainer()
        if session.writer.folder is None:
            session.writer.claim_folder(loop.optimizer_steps)
            if loop.world_size > 1:
                follow_rank_zero(loop.rank)
        session.writer.attach_to_handle()
        self._dashboards = dashboards_of(self._trainer)
        self._skips_batches = loop.is_resuming and not self._trainer.args.ignore_data_skip
        session.stage_started("train")

    def _get_batch_samples(self, *_: object) -> Around:
        bucket: Bucket = "restarts" if self._skips_batches else "data"
        self._skips_batches = False
        self._end_evaluation()
        self._session.switch_to("other")
        with self._session.section(bucket):
            yield

    def _training_step(self, args: Arguments, kwargs: Keywords) -> Around:
        """If the inputs hold no tensor, as with GRPO's prompts, the batch starts once `compute_loss` gets tensors."""
        self._has_run_step, inputs = True, self._inputs_in(args, kwargs)
        self._end_evaluation()
        self._awaits_batch = self._computes_loss and not tensors_in(inputs)
        if self._awaits_batch:  # Every Trainer of TRL's that generates has this setting.
            self._session.switch_to("generation" if hasattr(self._trainer.args, "use_vllm") else "data")
        else:
            self._session.batch_started(inputs)
        self._backward.thread = self._thread
        try:
            yield
        finally:
            self._backward.thread = None
        if self._awaits_batch:
            self._awaits_batch = self._computes_loss = False

    def _compute_loss(self, args: Arguments, kwargs: Keywords) -> Around:
        if self._awaits_batch:
            self._awaits_batch = False
            self._session.batch_started(self._inputs_in(args, kwargs))
        yield

    def _backward_started(self, outputs: Sequence[Any]) -> None:
        self._session.backward_started(next(iter(outputs), None))

    def _on_pre_optimizer_step(self, *_: object) -> Around:
        yield
        self._session.optimizer_started()

    def _on_substep_end(self, *_: object) -> Around:
        self._end_batch(ends_group=False)
        yield

    def _on_step_end(self, *_: object) -> Around:
        self._end_batch(ends_group=True)
        self._loop.follow_trainer()
        yield
        self._prepare_to_log()

    def _end_batch(self, *, ends_group: bool) -> None:
        if not self._has_run_step:
            raise RuntimeError(f"{type(self._trainer).__name__} took a step without calling its training_step.")
        self._end_evaluation()
        self._session.batch_ended(self._session.step.batch, ends_group)

    def _on_epoch_end(self, *_: object) -> Around:
        self._session.epoch_ended()
        self._time_callbacks()
        yield
        self._prepare_to_log()

    # Logging.

    def _prepare_to_log(self) -> None:
        """The Trainer waits for its loss before it logs, so a row that is closed now is ready by then."""
        if self._trainer.control.should_log:
            self._session.row_is_due()
            self._session.switch_to("logging")

    def _on_log(self, args: Arguments, kwargs: Keywords) -> Around:
        session, history = self._session, self._trainer.state.log_history
        entry = history[-1] if history else {}
        is_due, is_summary = session.stopwatch.activity is PLAIN["logging"], "total_flos" in entry
        if self._is_evaluating:
            # These stay out of the history, since the model card shows an evaluation's entry whole.
            self._row = {f"eval_{key.removeprefix('val/')}": value for key, value in self._loop.log.take().items()}
        elif is_due or is_summary:  # The user's own calls of `log` get nothing.
            if is_summary:
                session.end_stages()
            session.backlog.write_ready()
            self._row = self._loop.log.take()
            entry.update(self._row)
        try:
            yield
        finally:
            self._row = {}
        if is_due and session.stage is not None:
            session.switch_to("other")

    # Evaluation and prediction.

    def _evaluate(self, *_: object) -> Around:
        before, self._is_evaluating = self._is_evaluating, True
        try:
            with self._session.section("evaluation"), self._loop.log.apart():
                yield
        finally:
            self._is_evaluating = before

    def _evaluation_loop(self, *_: object) -> Around:
        """An evaluation that a callback runs before training begins, or after it ends, gets no stage."""
        self._end_evaluation()
        if self._loop.function != "fit" or self._session.stage == "train":
            self._session.stage_started("predict" if self._loop.function == "predict" else "val")
        yield
        self._end_evaluation()

    def _end_evaluation(self) -> None:
        """Also called from training: an evaluation that raised stays open, and the user may have caught the error."""
        if self._session.stage not in (None, "train"):
            self._session.stage_ended()

    def _prediction_step(self, args: Arguments, kwargs: Keywords) -> Around:
        if self._session.stage not in (None, "train"):
            self._session.batch_started(batch := self._inputs_in(args, kwargs))
            yield
            self._session.batch_ended(batch)

    def _inputs_in(self, args: Arguments, kwargs: Keywords) -> Any:
        return self._loop.own_part(kwargs["inputs"] if "inputs" in kwargs else args[1])
