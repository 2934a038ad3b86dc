"""The one wrapper that keeps an error of ours out of the user's training."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar


class Guarded(Protocol):
    """A part of the monitoring that can fail by itself. A class needs only these two members, not this base."""

    @property
    def is_off(self) -> bool:
        """While this is true, the `never_raises` methods do nothing. A plain attribute will do."""

    def give_up(self, error: Exception, /) -> None:
        """Turn the part off, and warn or keep the error for later. This must not raise.

        Keep only `error.with_traceback(None)`, since a traceback leads to the user's frames, which hold activations.
        """


_Part = TypeVar("_Part", bound=Guarded)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def never_raises(
    method: Callable[Concatenate[_Part, _Arguments], _Result],
) -> Callable[Concatenate[_Part, _Arguments], _Result | None]:
    """Decorates a method of a `Guarded` class. It returns None if the part is off, or if the method has raised.

    An exception goes to the part's `give_up`. `KeyboardInterrupt` and `SystemExit` are the user's, and pass through.
    """

    @functools.wraps(method)
    def guarded(part: _Part, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        if not part.is_off:
            try:
                return method(part, *args, **kwargs)
            except Exception as error:
                part.give_up(error)
        return None

    return guarded
