"""What torch's C++ writes to stderr reaches the user as it would without us. Each run has a process of its own."""

import os
import re
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from lightning_gpustats import MemoryTracerCallback, TimeTracerCallback, monitor
from tests.every_callback.kit import Model, data, monitors
from tests.support import in_new_process, make_trainer

pytestmark = pytest.mark.slow

NEEDLESS_SEARCH = "find_unused_parameters=True was specified"


def native_lines(train, *arguments):
    with open("stderr", "w") as file:
        os.dup2(file.fileno(), 2)
    train(*arguments)
    return [line for line in Path("stderr").read_text().splitlines() if re.search(r"\w\.(cpp|h):\d+\]", line)]


def sources(lines):
    return [re.search(r"\w+\.(cpp|h)", line)[0] for line in lines]


def under_ddp(callbacks):
    strategy = pl.strategies.DDPStrategy(find_unused_parameters=True)
    make_trainer(".", callbacks, strategy=strategy).fit(Model(), data(6))


def in_a_plain_loop(callbacks):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(model, optimizer, callbacks=callbacks, log_dir=".") as run:
        for batch in torch.ones(6, 4, 8):
            with run.step(batch):
                model(batch).sum().backward()
                optimizer.step()


def test_with_default_settings_torch_writes_just_what_it_does_without_us():
    plain, watched = (in_new_process(native_lines, under_ddp, callbacks)[0] for callbacks in ([], monitors()))
    assert sum(NEEDLESS_SEARCH in line for line in watched) == 1
    assert sources(watched) == sources(plain)


@pytest.mark.parametrize("train", [under_ddp, in_a_plain_loop])
@pytest.mark.parametrize("profiles", ["time", "memory"])
def test_ddps_one_warning_is_shown_from_a_step_that_we_profile(train, profiles):
    tracer = MemoryTracerCallback(warmup=0, profile_cpu=profiles == "memory")
    callbacks = [*monitors(["GPUStatsMonitor", "MFUMonitor", "EmbeddingStatsMonitor"]), tracer]
    lines, _ = in_new_process(native_lines, train, callbacks + [TimeTracerCallback(warmup=0)] * (profiles == "time"))
    assert sum(NEEDLESS_SEARCH in line for line in lines) == 1


def test_a_warning_that_python_has_shown_once_is_not_shown_again(tmp_path):
    """Any change to the filters, however brief, makes Python forget which warnings it has shown."""

    class Warns(Model):
        def loss(self, batch):
            warnings.warn("Shown once.", stacklevel=1)
            return super().loss(batch)

    def times_shown(callbacks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            make_trainer(tmp_path, callbacks).fit(Warns(), data(12))
        return sum(str(warning.message) == "Shown once." for warning in caught)

    assert times_shown([*monitors(), TimeTracerCallback(warmup=5)]) == times_shown([]) == 1
