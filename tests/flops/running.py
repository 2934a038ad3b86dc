"""Runs a real Trainer with an MFUMonitor."""

import tempfile
from typing import NamedTuple

from lightning_gpustats import MFUMonitor
from tests.support import Repeat, make_trainer, read_csv, read_run_file


class Run(NamedTuple):
    curves: dict
    description: dict
    rows: list

    def values(self, key):
        return list(self.curves[key].values())

    @property
    def flops(self):
        return self.values("flops/per_batch")


def fit(module, batches, monitor=None, *, validation=None, others=(), ckpt_path=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, [monitor or MFUMonitor(keys="all"), *others], **options)
        trainer.fit(module, batches, validation, ckpt_path=ckpt_path)
        return read_run(folder)


def read_run(folder):
    return Run(read_csv(folder), read_run_file(folder)["flops"], read_run_file(folder, "metrics.jsonl"))


def fit_case(case, monitor=None, steps=3, **options):
    return fit(case.module, Repeat(case.batch, steps), monitor, log_every_n_steps=steps, **options)


class Batches:
    """A loader of these very batches. Lightning would take a list for a list of loaders."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)
