"""What plain loops, Fabric and Hugging Face's Trainer share: the user's settings, and a session's start and end."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_gpustats._core.callback import Monitor, probe_factories, spelling_beside
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.session import Session
from lightning_gpustats._loops.environment import default_monitors


class Settings(NamedTuple):
    """The arguments of `monitor()`, checked. None stands for the default, which depends on the kind of loop."""

    log_dir: str | None = None
    loggers: Sequence[Any] = ()
    log_every_n_steps: int | None = None
    monitors: Sequence[Monitor] | None = None


class Adapter:
    """Turns a loop's events into those of one session. An error in a `never_raises` method turns the session off."""

    def __init__(self, loop: Loop, monitors: Sequence[Monitor] | None) -> None:
        loop.spelling = spelling_beside(monitors or (), loop.rank)
        self._session = Session(loop, probe_factories(default_monitors(loop.rank) if monitors is None else monitors))
        #: The thread that runs the loop. Work on any other takes none of the loop's time.
        self._thread = threading.get_ident()
        #: Removes our hooks and patches as the run ends.
        self._cleanup = contextlib.ExitStack()

    @property
    def is_off(self) -> bool:
        return self._session.is_off

    def give_up(self, error: Exception) -> None:
        self._session.give_up(error)
