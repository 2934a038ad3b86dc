"""The waterfall and the table of operators, in Chromium."""

import pytest

from lightning_gpustats._report.read.summary import ABOVE_PEAK
from tests.report.page.support import WITHOUT_CHARTS
from tests.time.test_rules import hooks, matmuls_at, traced_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(open_report, tmp_path_factory):
    """Two batches of 50 ms, with 20 of waiting each. They hold 20 ms of matmuls, 15 launched earlier, and 50 x 0.5."""
    trace = matmuls_at(("c10::BFloat16", 120), ("c10::BFloat16", 20))
    trace.kernel("gemm", 10, correlation=901)
    trace.kernel("Memset", 5, category="gpu_memset", correlation=902)
    trace.idle(30)
    with trace.step(1):
        for number in range(50):
            trace.small(0.5, name=f"aten::small{number}")
    ordinary = {"batch_time/intra_step_ms": 30, "batch_time/inter_step_ms": 20, "flops/mfu": 1.2}
    folder = tmp_path_factory.mktemp("run")
    traced_run(folder, trace, ordinary, rated_tflops={"bf16": 100}, time_budget=hooks(on_train_batch_end=3.4))
    return open_report(folder, **WITHOUT_CHARTS)


def shares(page, section):
    rows = page.locator(f"{section} tbody tr").all()
    cells = ((row.locator(".lead").inner_text(), row.locator(".number b").inner_text()) for row in rows)
    return [(name, float(share.strip("\N{MINUS SIGN}%"))) for name, share in cells]


def test_the_waterfall_adds_up_and_says_why_it_ends_at_the_matmuls(page):
    assert {name: share for name, share in shares(page, "#waterfall") if share} == {
        "outside steps": 40,
        "other kernels": 25,
        "launched before the trace": 15,
        "= matmuls": 20,
    }
    assert f"since an MFU of 120% is {ABOVE_PEAK}" in page.locator("#waterfall p").inner_text()


def test_outside_steps_names_its_hook(page):
    assert page.locator("#waterfall td.name").first.inner_text() == "Plot.on_train_batch_end 17.0 ms, data 3.00 ms"


def test_the_operators_add_up_with_a_row_for_the_rest(page):
    rows = shares(page, "#operators")
    assert "60% in all" in page.locator("#operators h2").inner_text()
    assert sum(share for _, share in rows) == 60
    assert (rows[0], rows[-1]) == (("(launched before the trace)", 15), ("the rest", 13 * 0.5))


def test_only_the_rate_above_the_peak_is_flagged(page):
    flagged = page.locator("#operators tr", has_text=ABOVE_PEAK)
    assert flagged.locator("td").last.inner_text() == "120 of 100"
