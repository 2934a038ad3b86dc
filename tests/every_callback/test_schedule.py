"""Steps that one probe has reserved are left alone by the others."""

from lightning_gpustats import MemoryTracerCallback, MFUMonitor
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.probe import Probe
from tests.every_callback.kit import Model, assert_logged, data
from tests.support import make_trainer, read_csv, read_run_file


def test_counting_and_tracing_wait_until_reserved_steps_have_passed(tmp_path):
    slowed = []

    class Looks(Probe):
        def batch_ended(self, step):
            if step.slowed_by == "monitoring":
                slowed.append(step.group)

    class Reserves(Monitor):
        def __init__(self):
            self._select_keys(())

        def _make_probe(self, session):
            session.schedule.reserve("trace time", range(2, 7))
            return Looks()

    make_trainer(tmp_path, [MFUMonitor(), MemoryTracerCallback(), Reserves()]).fit(Model(), data())
    assert slowed[0] == 7
    assert [trace["step"] for trace in read_run_file(tmp_path, "memory-rank0.jsonl")] == [6]
    assert_logged(read_csv(tmp_path), ["MFUMonitor", "MemoryTracerCallback"])
