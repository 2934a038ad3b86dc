"""The docs agree with the code: their samples run, their links lead somewhere, and the metrics page is complete."""

import inspect
import re
from fnmatch import fnmatchcase
from typing import get_args

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.checkpoint import checkpoint

import lightning_gpustats
from lightning_gpustats._format.keys import DECLARED, Callback
from lightning_gpustats._report.rules import RULES
from tests.every_callback.kit import EVERY_NAME, SIGNS, Model, data, monitors, tokens
from tests.support import ROOT, Repeat, in_new_process, make_trainer, read_csv, read_run_file

README, CHANGELOG, FINDINGS = ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "docs" / "findings.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
#: The guides' code is run by test_guides.py.
REFERENCE = [page for page in DOCS if page.parent.name != "guides"]


def text_of(page):
    return page.read_text(encoding="utf-8")


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in [README, *REFERENCE] if samples(page)], ids=lambda page: page.name)
def test_code_samples_run(page, tmp_path, messages):
    """Each `fit` in them finishes with no warning, and each of its callbacks logs what it is there for."""
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())

    def train_on(batch):
        model.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    namespace = {"__name__": "sample", "model": model, "train_loader": data()}
    namespace.update(optimizer=optimizer, train_on=train_on)
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), namespace)

    assert messages.warnings == []
    folders = [path.parent.parent for path in tmp_path.glob("**/gpustats/run.json")]
    assert len(folders) >= "".join(samples(page)).count(".fit(")
    for folder in folders:
        run, rows = read_run_file(folder), read_run_file(folder, "metrics.jsonl")
        groups = {key.partition("/")[0] for row in rows for key in row["metrics"]}
        assert run["status"] == "finished"
        assert {SIGNS[name].partition("/")[0] for name in run["callbacks"] if name in SIGNS} <= groups


@pytest.mark.parametrize("page", [README, CHANGELOG, *DOCS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS if f"({page.relative_to(ROOT).as_posix()})" not in text_of(README)] == []


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"^## (.*)", text_of(CHANGELOG), re.MULTILINE)[0] == lightning_gpustats.__version__


def entries():
    """Each finding's id and text. Only findings have headings in lower case."""
    return re.findall(r"^### ([a-z-]+)\n(.*?)(?=^#|\Z)", text_of(FINDINGS), re.MULTILINE | re.DOTALL)


def test_each_finding_has_one_entry_with_its_meaning_its_test_and_its_remedy():
    assert sorted(rule for rule, _ in entries()) == sorted(RULES)
    whole = re.compile(r"\n\S.+\n\n- \*\*Found:\*\* .+\n- \*\*Do:\*\* .+", re.DOTALL)
    assert [rule for rule, entry in entries() if not whole.fullmatch(entry)] == []


def thresholds_of(function, seen):
    """The public numbers of rules/ that a function uses, itself or through the helpers that it calls."""
    function = inspect.unwrap(function)
    for name in re.findall(r"\w+", inspect.getsource(function)):
        value = function.__globals__.get(name)
        if name.isupper() and name[0] != "_" and isinstance(value, int | float):
            yield name, value
        elif inspect.isfunction(value) and ".rules." in value.__module__ and value not in seen:
            seen.add(value)
            yield from thresholds_of(value, seen)


@pytest.mark.parametrize("rule", RULES)
def test_a_findings_entry_gives_the_thresholds_of_its_rule(rule):
    """Each stands in the entry, at the head of its section, under "Warm-up" or in a passage that the entry links to."""
    text, entry = text_of(FINDINGS), dict(entries())[rule]
    section = next(section for section in text.split("\n## ") if f"### {rule}\n" in section)
    passages = [entry, section.partition("###")[0]]
    for anchor in ["warm-up", *re.findall(r"\]\(#(.*?)\)", entry)]:
        passages += re.findall(rf"### {anchor.replace('-', '.')}\n(.*?)(?=\n#|\Z)", text, re.I | re.S)

    other_rules = {other.check for other in RULES.values()}
    missing = [
        (name, value)
        for name, value in thresholds_of(RULES[rule].check, other_rules)
        if not re.search(rf"(?<![\d.])({value:g}|{value:.0%})(?!\.?\d)", " ".join(passages))
    ]
    assert missing == []


def documented_metrics():
    """The callback, the key's template and any mark of each row of the metrics page."""
    sections = re.split(r"^## ", text_of(ROOT / "docs" / "metrics.md"), flags=re.MULTILINE)[1:]
    rows = re.compile(r"^\| `(.+?)`( ●)? \| .+ \|$", re.MULTILINE)
    return [(section.split()[0], key, mark) for section in sections for key, mark in rows.findall(section)]


def test_each_callback_declares_the_keys_that_the_metrics_page_gives_it():
    monitors(get_args(Callback))  # A callback declares its keys as it is imported.
    documented = [(key, callback) for callback, key, _ in documented_metrics()]
    assert sorted(documented) == sorted(DECLARED.items())


def test_the_metrics_page_marks_the_keys_that_are_logged_by_default():
    marked = [key for _, key, mark in documented_metrics() if mark]
    patterns = {name: getattr(lightning_gpustats, name)()._Monitor__patterns for name in get_args(Callback)}
    by_default = [key for key, name in DECLARED.items() if any(fnmatchcase(key, glob) for glob in patterns[name])]
    assert sorted(marked) == sorted(by_default)


@pytest.mark.simulator
def test_the_readmes_lines_of_pandas_plot_the_loss_utilisation_and_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    model = Model()
    model.on_train_batch_end = lambda *_: model.log("loss", 2.0)
    trainer = make_trainer(tmp_path, monitors(), accelerator="cuda", logger=CSVLogger("."))
    trainer.fit(model, Repeat(tokens(1), 15, 0.02))

    (sample,) = re.findall(r"^```py\n(.*?)^```", text_of(README), re.MULTILINE | re.DOTALL)
    *lines, plot = sample.splitlines()
    exec("\n".join(lines), namespace := {})
    drawn = {line.get_label(): list(line.get_xdata()) for axes in eval(plot, namespace) for line in axes.lines}
    assert drawn == {key: [4, 9, 14] for key in ("loss", "gpu0/utilization.gpu_pct", "gpu0/memory.used_mib")}


class Padded(Model):
    """It recomputes its activations, and its batches have a mask, so that every key has a reason to be logged."""

    def loss(self, batch):
        return checkpoint(super().loss, batch["input_ids"], use_reentrant=False)


def fit_with_everything(folder, **options):
    callbacks = [lightning_gpustats.GPUStatsMonitor(all_ranks=True, sample_interval_s=0.02, keys="all")]
    callbacks += [getattr(lightning_gpustats, name)(keys="all") for name in EVERY_NAME[1:]]
    callbacks.append(lightning_gpustats.TimeTracerCallback(warmup=3, steps=1))
    batch = {"input_ids": tokens(1), "attention_mask": torch.ones_like(tokens(1))}
    make_trainer(folder, callbacks, **options).fit(Padded(), Repeat(batch, 15, 0.02), Repeat(batch, 3))


def rows_and_strays(folder):
    """The documented templates that a run has logged, and its keys that have no row."""
    logged = {key.removeprefix("val/") for row in read_run_file(folder, "metrics.jsonl") for key in row["metrics"]}
    assert logged == {key.removeprefix("val/") for key in read_csv(folder)} - {"loss"}
    matches = {
        template: {key for key in logged if re.fullmatch(re.sub(r"\\\{\w+\\\}", r"[\\w.-]+", re.escape(template)), key)}
        for _, template, _ in documented_metrics()
    }
    return {template for template, keys in matches.items() if keys}, logged.difference(*matches.values())


@pytest.mark.slow
def test_every_key_of_a_cpu_run_has_a_row(tmp_path):
    fit_with_everything(tmp_path)
    rows, strays = rows_and_strays(tmp_path)
    assert strays == set()
    assert len(rows) > 35


@pytest.mark.simulator
def test_every_key_of_a_gpu_run_has_a_row_and_every_row_is_logged(tmp_path):
    # After a first profile of the CPU alone, torch would record no kernels in this process's later tests.
    in_new_process(fit_with_everything, tmp_path / "cpu")
    in_new_process(fit_two_ranks, tmp_path / "gpu", SIMGPU_COUNT=2, SIMGPU_FAN_PCT=55)
    (cpu_rows, _), (gpu_rows, strays) = rows_and_strays(tmp_path / "cpu"), rows_and_strays(tmp_path / "gpu")
    assert strays == set()
    assert {key for _, key, _ in documented_metrics()} - cpu_rows - gpu_rows == set()


def fit_two_ranks(folder):
    strategy = DDPStrategy(start_method="fork", process_group_backend="gloo")
    fit_with_everything(folder, accelerator="cuda", devices=2, strategy=strategy)
