import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    """Accelerate keeps one state for a process, and `TrainingArguments` leaves settings in the environment."""
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
