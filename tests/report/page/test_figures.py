"""The page's figures add up, say whose they are, and are flagged where they cannot be right. In Chromium."""

import random
import re

import pytest

from lightning_gpustats._format import keys, schema
from tests.report.page.support import (
    WITHOUT_CHARTS,
    assert_adds_up,
    assert_modules_add_up,
    eventually,
    hover_label,
    run_with_every_section,
)
from tests.report.records import budget, rows, stack, store, store_csv

pytestmark = pytest.mark.slow

GIB = 2**30
FLAG = "above the peak, so not right"


def planted(folder, seed):
    """A run in which every whole has parts that are small, unlisted or of no known kind."""
    draw = random.Random(seed).uniform
    seconds = {"training": draw(40, 90), "data": draw(5, 30), "hooks": draw(10, 20)}
    spent = budget(**dict.fromkeys(keys.BUCKETS, 0.05) | seconds)
    spent.hooks = [schema.HookTime(f"Mine.hook{number}", draw(1.5, 2)) for number in range(5)]
    stacks = [stack(draw(4, 8), line) for line in range(4)] + [stack(draw(1, 9)), stack(2, 0, inside="time.sleep")]
    phases = {key: draw(10, 30) for key in (keys.FORWARD, keys.BACKWARD, keys.OPTIMIZER, keys.INTER_STEP)}
    at_peak = {kind: int(draw(1, 2) * GIB) for kind in ("parameters", "activations", "temporary")}
    names = ["", "net", "net.0", "net.0.mlp", "net.1", "net.1.mlp"]
    trace = schema.MemoryTrace(
        peak_bytes=7 * GIB,
        at_peak=at_peak,
        kinds={"gradients": GIB, **dict.fromkeys(at_peak, 3 * GIB)},
        modules=[schema.ModuleMemory(name, "Block", False, *(int(draw(0, GIB)) for _ in range(3))) for name in names],
    )
    oom = schema.OomReport(
        time=2e9,
        allocated_bytes=70 * GIB,
        reserved_bytes=73 * GIB,
        free_bytes=[None, GIB, 8 * GIB][seed],
        total_bytes=80 * GIB,
        kinds=at_peak if seed else {},
    )
    return store(folder, rows(phases), trace, oom, stacks=stacks, time_budget=spent, accelerator="cpu")


def assert_table_adds_up(table, column):
    *parts, whole = table.locator(f":is(tbody, tfoot) td:nth-last-child({-column})").all_inner_texts()
    assert_adds_up(parts, whole)
    return whole


def assert_key_adds_up(key, whole):
    assert_adds_up(key.locator("b").all_inner_texts(), "100.0%")
    assert_adds_up(key.locator("span").all_inner_texts(), whole)


@pytest.mark.parametrize("seed", range(3))
def test_every_table_bar_and_key_adds_up_to_its_whole(open_report, tmp_path, seed):
    page = open_report(planted(tmp_path, seed), **WITHOUT_CHARTS)

    def tile(label):
        return page.locator(".tile", has_text=label).locator("b").inner_text()

    assert_key_adds_up(page.locator("#budget .key"), tile("Duration"))
    assert_key_adds_up(page.locator("#phases .key"), tile("Batch time"))
    for bar in page.locator(".stack").all():
        assert_adds_up([f"{width}%" for width in re.findall(r"grow: ([\d.]+)", bar.inner_html())], "100.000%")
    in_hooks = page.locator("#budget li", has_text="hooks").locator("span").inner_text()
    assert_adds_up(page.locator("#hooks span").all_inner_texts(), in_hooks)
    assert assert_table_adds_up(page.locator("#memory table"), -2) == "7.00 GiB"
    assert "do not add up to the peak" in page.locator("#memory").inner_text()
    # The third run's figures were read at different moments, and come to more than its card.
    assert assert_table_adds_up(page.locator("#failed-step table"), -1) == ["80.0 GiB", "80.0 GiB", "81.0 GiB"][seed]
    assert assert_table_adds_up(page.locator("#lines table"), -2) == "100%"
    assert_table_adds_up(page.locator("#lines table"), -1)
    assert_modules_add_up(page)

    def time_of(box):
        return re.search(r": ([\d.]+ \w+) \(", box.get_attribute("title"))[1]

    assert_key_adds_up(page.locator(".flame .key"), time_of(page.locator(".flame button").first))
    assert page.locator(".flame button", has_text=re.compile("^(itself|other)$")).count() == 2
    for parent in page.locator(".flame li:has(> ul)").all():
        children = parent.locator("> ul > li > button").all()
        assert_adds_up(list(map(time_of, children)), time_of(parent.locator("> button")))


def test_a_bare_csv_says_that_its_duration_ends_at_its_last_row(open_report, tmp_path):
    logged = rows(dict.fromkeys(keys.BUCKET_KEYS.values(), 1.0))
    bare = open_report(store_csv(tmp_path / "metrics.csv", logged), **WITHOUT_CHARTS)
    whole = open_report(store(tmp_path / "run", logged, time_budget=budget(training=20)), **WITHOUT_CHARTS)

    assert bare.locator(".tile").first.inner_text().startswith("Duration, to the last row")
    assert "up to the last logged row" in bare.locator("#budget h2").inner_text()
    assert "last" not in whole.locator("#summary").inner_text() + whole.locator("#budget").inner_text()


def test_a_killed_run_says_that_it_lasted_at_least_as_long(open_report, tmp_path):
    heartbeat = schema.Heartbeat(time=1030, every_s=5)
    run = store(tmp_path, rows(), heartbeat, status="running", time_budget=budget(training=20))

    assert open_report(run, **WITHOUT_CHARTS).locator(".tile").first.inner_text().startswith("Duration, at least")


@pytest.mark.parametrize(
    ("seconds", "heading"),
    [({}, "Checks"), ({"compilation": 70}, "Suggestions"), ({"compilation": 210}, "What to change")],
)
def test_only_a_fault_stands_under_what_to_change(open_report, tmp_path, seconds, heading):
    run = store(tmp_path, rows(count=8), time_budget=budget(training=200, **seconds))

    assert open_report(run, **WITHOUT_CHARTS).locator("#findings h2").inner_text() == heading


# Above the peak


def test_one_row_above_the_peak_is_flagged_though_the_chart_is_thinned_and_the_mean_is_below(open_report, tmp_path):
    page = open_report(store(tmp_path, rows(lambda n: {keys.MFU: 1.3 if n == 1200 else 0.4}, count=1201)))
    chart = page.get_by_role("slider", name="MFU")

    assert page.locator(".tile .flag").inner_text() == f"MFU or HFU reached 130%: {FLAG}"
    assert page.locator("#over-time .flag").all_inner_texts() == [f"The red points are {FLAG}."]
    assert chart.locator(".point").evaluate_all("all => all.filter(point => point.getBBox().width > 4).length") == 1
    chart.press("End")
    assert chart.get_attribute("aria-valuetext") == f"step 12,009: MFU 130 % ({FLAG})"
    eventually(lambda: FLAG in hover_label(chart), True)
    chart.press("ArrowLeft")
    assert chart.get_attribute("aria-valuetext") == "step 11,989: MFU 40 %"


@pytest.mark.parametrize(
    ("metrics", "flags"),
    [
        ({keys.MFU: 1.2}, 2),
        ({keys.TFLOPS: 120, keys.PEAK_TFLOPS: 100}, 2),
        ({keys.MFU: 0.9, keys.HFU: 1.2}, 1),
        ({keys.MFU: 1.0}, 0),
    ],
)
def test_a_tile_and_a_single_reading_are_flagged_too(open_report, tmp_path, metrics, flags):
    page = open_report(store(tmp_path, rows(metrics, count=1)), **WITHOUT_CHARTS)

    assert page.locator(".tile, .readings dd").filter(has_text=FLAG).count() == flags


# Several ranks


def test_with_several_ranks_each_section_and_chart_says_whose_it_is(open_report, tmp_path):
    run = run_with_every_section(tmp_path)
    assert open_report(run, **WITHOUT_CHARTS).locator(":is(h2, #over-time) .whose").count() == 0
    metrics = {keys.SAMPLE_RATE: 80, keys.MFU: 0.4, "ranks/forward_ms_min": 20, "ranks/forward_ms_max": 21}
    store(run, rows(metrics), stacks=[stack(9, 1)], time_budget=budget(training=10), world_size=4)

    page = open_report(run, **WITHOUT_CHARTS)

    for section in ("budget", "lines", "waterfall", "operators", "phases", "memory", "modules"):
        assert page.locator(f"#{section} h2").text_content().count("rank 0") == 1, section
    captions = page.locator("#over-time figcaption, #ranks figcaption").all_text_contents()
    assert dict(re.split(" +(?=all ranks|across|rank 0)", caption) for caption in captions) == {
        "Throughput": "all ranks",
        **dict.fromkeys(["MFU", "Allocator memory", "Host memory"], "rank 0"),
        **dict.fromkeys(["GPU utilisation", "Clock"], "rank 0's node"),
        **dict.fromkeys(["Time in a batch", "Forward"], "across ranks"),
    }
    assert "the rest is rank 0's" in page.locator("#summary").inner_text()


def cells(finding):
    return [row.split("\t") for row in finding.locator("tbody tr, tfoot tr").all_inner_texts()]


def test_the_slow_rank_s_evidence_is_inside_its_finding(open_report, tmp_path):
    across = {"forward_ms_min": 20, "forward_ms_max": 21, "inter_step_ms_min": 1, "inter_step_ms_max": 31}
    metrics = {keys.SLOWEST_LAG: 30} | {f"ranks/{name}": ms for name, ms in across.items()}
    logged = rows(lambda number: metrics | {keys.SLOWEST_RANK: 1 if number == 5 else 2}, count=11)
    page = open_report(store(tmp_path, logged, world_size=4))
    finding = page.locator("#straggler")

    assert "Slowest rank 2 in 90% of logging intervals, rank 1 in 10%" in finding.inner_text()
    assert cells(finding) == [
        ["between steps", "1.00 ms", "31.0 ms", "30.0 ms"],
        ["forward", "20.0 ms", "21.0 ms", "1.00 ms"],
    ]
    assert finding.get_by_role("slider").get_attribute("aria-valuetext") == "step 19: slowest rank 30 ms"
    assert page.locator(".evidence").count() == 1


def test_uneven_ranks_have_their_causes_inside_the_finding(open_report, tmp_path):
    metrics = {keys.SLOWEST_LAG: 1, keys.IMBALANCE: 30, keys.IMBALANCE_BY["sizes"]: 20, keys.IMBALANCE_BY["loading"]: 4}
    logged = rows(lambda number: metrics | {keys.SLOWEST_RANK: number % 4})
    finding = open_report(store(tmp_path, logged, world_size=4), **WITHOUT_CHARTS).locator("#uneven-ranks")

    assert cells(finding) == [
        ["waiting for its batch", "4.00 ms"],
        ["a larger batch", "20.0 ms"],
        ["other", "6.00 ms"],
        ["Its lag behind the mean, a batch", "30.0 ms"],
    ]
    assert finding.get_by_role("slider", name="Lag").count() == 1
