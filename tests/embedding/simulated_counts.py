"""The simulator's kernels compute nothing, so a count of rows is whatever bits its memory held."""

from unittest import mock

from lightning_gpustats._core.devices import Readback


def any_bits_as_a_count():
    """A context in which such a count cannot be negative, which would leave it out of the logs by chance."""
    values = Readback.values
    return mock.patch.object(Readback, "values", lambda readback: [abs(value) for value in values(readback)])
