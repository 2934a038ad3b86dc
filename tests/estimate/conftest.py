import gc

import pytest

from tests.support import ROOT


@pytest.fixture(autouse=True, scope="module")
def as_in_a_small_program():
    """An estimate searches the globals of the user's modules, which here would be every test file that was collected.

    That search, and the collections of a large heap that it sets off, would take most of each test's time.
    """
    from lightning_gpustats._estimate import isolation

    is_users_file, tests, own = isolation._is_users_file, str(ROOT / "tests"), str(ROOT / "tests" / "estimate")

    def is_searched(path):
        return is_users_file(path) and (path.startswith(own) or not path.startswith(tests))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(isolation, "_is_users_file", is_searched)
        gc.freeze()
        yield
        gc.unfreeze()
