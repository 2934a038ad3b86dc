"""Leads from a Trainer, or from what `monitor()` returns, to the files of its run.

The run's address is an attribute of a handle, which for a Trainer is its `state`. Lightning sends that object back from
spawned workers, so the parent gets the address too. It is a plain tuple, so a pickle loads without this package.
"""

import weakref
from typing import NamedTuple, Protocol

_ATTRIBUTE = "_gpustats_run"


class Address(NamedTuple):
    folder: str
    #: Empty on any rank but zero.
    run: str
    has_trained: bool


class _Flushable(Protocol):
    def flush(self) -> None: ...


_writers: "weakref.WeakValueDictionary[str, _Flushable]" = weakref.WeakValueDictionary()


def attach(handle: object, address: Address, writer: _Flushable) -> None:
    """Stores the address, unless it would replace that of a training. Under spawn a later `test` is a new run."""
    _writers[address.run] = writer
    earlier = getattr(handle, _ATTRIBUTE, None)
    if handle is not None and (address.has_trained or earlier is None or not Address(*earlier).has_trained):
        setattr(handle, _ATTRIBUTE, tuple(address))


def flushed_address(owner: object) -> Address | None:
    """The address of the owner's run, whose queued rows are written first. None if it has had no run."""
    if (stored := getattr(getattr(owner, "state", owner), _ATTRIBUTE, None)) is None:
        return None
    address = Address(*stored)
    if (writer := _writers.get(address.run)) is not None:
        writer.flush()
    return address
