"""What `make gpu-check` keeps when tests hang, fail or lack a package."""

import pytest

from benchmarks.gpu_check import run_tests

FILES = {
    "test_a.py": "import a_package_that_is_not_there\n",
    "test_b.py": """
def test_passes(): pass
def test_lacks_a_package(): import another_that_is_not_there
""",
    "test_c.py": """
import time
import pytest
def test_lacks_our_own_module(): import lightning_gpustats.not_there
def test_hangs(): time.sleep(600)
def test_comes_after(): pass
@pytest.mark.physical
def test_needs_a_card(): pass
""",
}


def outcomes_of(folder, names, seconds):
    for name in names:
        (folder / name).write_text(FILES[name])
    result = run_tests(seconds, [str(folder), f"--rootdir={folder}"])
    return result, {name.rpartition(":")[2]: outcome for name, outcome in result["outcomes"].items()}


@pytest.mark.slow
def test_a_missing_package_leaves_its_tests_out_and_fails_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    result, outcomes = outcomes_of(tmp_path, ["test_a.py", "test_b.py"], 300)
    assert (result["passed"], result["timed_out"], result["unfinished"]) == (True, False, [])
    assert outcomes == {
        "test_a.py": "skipped: needs a_package_that_is_not_there",
        "test_passes": "passed",
        "test_lacks_a_package": "skipped: needs another_that_is_not_there",
    }


@pytest.mark.slow
def test_a_timeout_keeps_what_had_finished(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for seconds in (3, 15, 90):  # On a busy machine pytest may need longer to reach the test that hangs.
        result, outcomes = outcomes_of(tmp_path, ["test_c.py"], seconds)
        if "test_lacks_our_own_module" in outcomes:
            break
    assert (result["passed"], result["timed_out"]) == (False, True)
    assert outcomes["test_needs_a_card"] == "passed"
    assert outcomes["test_lacks_our_own_module"].startswith("failed: ")
    assert result["unfinished"] == ["test_c.py::test_hangs", "test_c.py::test_comes_after"]
