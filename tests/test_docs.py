"""The docs agree with the code: their samples run, their links lead somewhere, and the metrics page is complete."""

import importlib
import re

import pytest
import torch

import lightning_gpustats
from lightning_gpustats._format import keys as _metrics
from lightning_gpustats._report.rules.catalogue import RULES
from tests.every_callback.kit import SIGNS, Model, data, monitors
from tests.support import ROOT, make_trainer, read_csv, read_run_file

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


def test_the_findings_give_the_thresholds_of_the_code():
    """Each public number in a rule's file stands in one of that file's entries, or in a passage that it shares."""
    text, missing = text_of(FINDINGS), []
    for file in sorted((ROOT / "lightning_gpustats" / "_report" / "rules").glob("[a-z]*.py")):
        module = importlib.import_module(f"lightning_gpustats._report.rules.{file.stem}")
        own = [(rule, entry) for rule, entry in entries() if RULES[rule].__module__ == module.__name__]
        passages = [entry for _, entry in own] or [text]
        for rule, entry in own:
            section = next(section for section in text.split("\n## ") if f"### {rule}\n" in section)
            passages.append(section.partition("###")[0])
            for anchor in re.findall(r"\]\(#(.*?)\)", entry):
                passages += re.findall(rf"### {anchor.replace('-', '.')}\n(.*?)(?=\n#|\Z)", text, re.I | re.S)
        for names in re.findall(r"^([A-Z][A-Z0-9_, ]*) = \d", text_of(file), re.MULTILINE):
            for name in names.split(", "):
                value = getattr(module, name)
                if not re.search(rf"(?<![\d.])({value:g}|{value:.0%})(?!\.?\d)", " ".join(passages)):
                    missing.append((name, value))
    assert missing == []


def test_the_metrics_page_equals_the_code():
    sections = re.split(r"^## ", text_of(ROOT / "docs" / "metrics.md"), flags=re.MULTILINE)[1:]
    documented = {
        section.split()[0]: re.findall(r"^\| `(.*?)` \| (.*?) \| (.*) \|$", section, re.MULTILINE)
        for section in sections
    }
    assert documented == _metrics.BY_CALLBACK


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_logged_key_is_a_documented_one(tmp_path, accelerator):
    callbacks = monitors()
    callbacks[0].all_ranks = True
    make_trainer(tmp_path, callbacks, accelerator=accelerator).fit(Model(), data(), data(3))
    templates = [re.escape(metric.key) for metrics in _metrics.BY_CALLBACK.values() for metric in metrics]
    documented = re.compile("(val/)?(" + re.sub(r"\\\{\w+\\\}", r"[\\w.-]+", "|".join(templates)) + ")", re.ASCII)
    keys = set(read_csv(tmp_path)) - {"loss"}
    assert len(keys) > 40
    assert [key for key in keys if not documented.fullmatch(key)] == []
