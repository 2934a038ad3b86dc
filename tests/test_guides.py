"""The README's report and the guides work as written: their commands run, and print what the pages show."""

import sys

import pytest

from tests.console import SIMULATOR, Console, agrees, blocks, commands
from tests.support import ROOT
from tests.test_unchanged_scripts import _installed  # noqa: F401

GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))


def commands_of(page, *, simulated):
    chosen = [block for block in blocks(page, "console") if (SIMULATOR in block) == simulated]
    if sys.version_info < (3, 11) and page in GUIDES:  # These run now, and its frames do not know their classes.
        chosen = [block.replace("at RemoteTexts.", "at ") for block in chosen]
    return [command for block in chosen for command in commands(block)]


@pytest.fixture(autouse=True)
def _in_a_clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")


def test_the_readme_shows_the_stored_run_to_the_digit():
    Console().follow(commands_of(ROOT / "README.md", simulated=False))


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_works_with_no_gpu(guide):
    Console().follow(commands_of(guide, simulated=False))


@pytest.mark.simulator
@pytest.mark.parametrize("guide", [g for g in GUIDES if commands_of(g, simulated=True)], ids=lambda guide: guide.stem)
def test_a_guide_works_on_the_simulator(guide):
    Console().follow(commands_of(guide, simulated=True))


def test_the_guides_quote_the_examples():
    scripts = [script.read_text(encoding="utf-8") for script in (ROOT / "examples").glob("*.py")]
    quotes = [quote for guide in GUIDES for quote in blocks(guide, "python")]
    assert quotes
    assert [quote for quote in quotes if not any(quote in script for script in scripts)] == []


@pytest.mark.parametrize(
    ("printed", "verdict"),
    [
        ("Took 1.20 min: data 99%.\nIt held\n  1.02 GiB at step 3. Done", True),
        ("Took 3.00 s: training 60%, data 40%. It held 1,000 MiB at step 3.", True),
        ("Took 3.00 s: training 60%, data 40%. It held 1.10 GiB at step 3.", False),
        ("Took 3.00 s: training 60%, data 40%. It held 1.00 GiB at step 4.", False),
        ("Took 3.00 s: training 60%, data 40%. It kept 1.00 GiB at step 3.", False),
        ("First. Took 3.00 s: training 60%, data 40%. It held 1.00 GiB at step 3.", False),
    ],
)
def test_only_times_may_differ_freely(printed, verdict):
    assert agrees("Took 3.00 s: training 60%, data 40%.\nIt held 1.00 GiB at step 3.\n...", printed) is verdict
