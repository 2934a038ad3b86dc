"""A thread of ours that works beside training until it is told to stop."""

import threading
from collections.abc import Callable

from lightning_gpustats._log import warn_of_failure


class Background:
    """An error ends the thread with one warning. It runs at most once, so `start` and `stop` are safe to repeat."""

    def __init__(self, name: str, what: str) -> None:
        """`what` names the work in that warning."""
        self._name, self._what = name, what
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        #: Released to wake the thread. To wait for a bare lock costs far less than to wait for an event.
        self._alarm = threading.Lock()
        self._alarm.acquire()

    @property
    def may_start(self) -> bool:
        return self._thread is None and not self._is_stopped

    def start(self, work: Callable[[], None]) -> None:
        if self.may_start:
            thread = threading.Thread(target=self._run, args=[work], name=self._name, daemon=True)
            thread.start()
            self._thread = thread  # A thread that could not start cannot be joined.

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            warn_of_failure(self._what, error)

    def sleep(self, seconds: float) -> bool:
        """For the thread's own loop. It returns False as soon as the thread is to stop."""
        return not (self._is_stopped or self._alarm.acquire(timeout=seconds))

    def stop(self, patience_s: float) -> None:
        """A thread that takes longer than `patience_s` to end is left behind."""
        if not self._is_stopped:
            self._is_stopped = True
            self._alarm.release()
            if self._thread is not None:
                self._thread.join(patience_s)
