"""The tree of modules, in Chromium."""

import pytest
from torch import nn

from lightning_gpustats import MemoryTracerCallback, TimeTracerCallback
from lightning_gpustats._format.codec import to_dict
from lightning_gpustats._profile.explain import explain_trace
from tests.report.page.support import WITHOUT_CHARTS, assert_modules_add_up, module_rows, write_file, write_trace
from tests.report.support import write_run
from tests.support import Task, loader, make_trainer
from tests.time.traces import TraceWriter

pytestmark = pytest.mark.slow

MIB = 2**20


def layer(width):
    return nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU())


def write_modules(run, sizes):
    """`sizes` are each module's class, and its own parameters, activations and peak in MiB."""
    modules = [
        {
            "name": name,
            "class": kind,
            "parameter_bytes": own * MIB,
            "activation_bytes": kept * MIB,
            "peak_bytes": peak * MIB,
        }
        for name, (kind, own, kept, peak) in sizes.items()
    ]
    write_file(write_run(run, []), "memory-rank0.jsonl", step=2, peak_bytes=900 * MIB, modules=modules)
    return run


@pytest.fixture(scope="module")
def opened(open_report, tmp_path_factory):
    sizes = {
        "Task": ("Task", 0, 5, 100),
        "layers.0": ("Block", 0, 1, 100),  # Their list is never called, and has no figures of its own.
        "layers.0.mlp": ("Linear", 100, 10, 200),
        "layers.0.norm": ("LayerNorm", 1, 30, 300),
        "layers.1": ("Block", 0, 1, 100),
        "layers.1.mlp": ("Linear", 200, 10, 400),
        "layers.1.norm": ("LayerNorm", 1, 30, 500),
        "head": ("Linear", 20, 120, 900),
    }
    return open_report(write_modules(tmp_path_factory.mktemp("run"), sizes))


@pytest.fixture
def page(opened):
    yield opened
    opened.get_by_label("Filter modules").fill("")
    opened.get_by_label("Repeats together").check()
    for title in ("Module", "Memory"):
        opened.get_by_role("button", name=title).click()


def figures(memory, parameters, activations, peak):
    return {"Memory": memory, "Parameters": parameters, "Activations": activations, "Peak": peak}


def test_parents_include_their_children_and_repeats_come_together(page):
    assert list(module_rows(page).items()) == [
        ("layers", figures("384 MiB", "302 MiB", "82.0 MiB", "500 MiB")),
        ("layers.*", figures("384 MiB", "302 MiB", "82.0 MiB", "500 MiB")),
        ("layers.*.mlp", figures("320 MiB", "300 MiB", "20.0 MiB", "400 MiB")),
        ("layers.*.norm", figures("62.0 MiB", "2.00 MiB", "60.0 MiB", "500 MiB")),
        ("layers.*.(itself)", figures("2.00 MiB", "–", "2.00 MiB", "100 MiB")),  # noqa: RUF001
        ("head", figures("140 MiB", "20.0 MiB", "120 MiB", "900 MiB")),
        ("(outside modules)", figures("5.00 MiB", "–", "5.00 MiB", "100 MiB")),  # noqa: RUF001
    ]
    starts = [page.locator(f'[data-name="{name}"] code').first.bounding_box()["x"] for name in module_rows(page)]
    assert starts[0] < starts[1] < starts[2] == starts[3]
    assert starts[5] == pytest.approx(starts[0], abs=1)


def test_each_repeat_can_be_seen_on_its_own(page):
    page.get_by_label("Repeats together").uncheck()

    assert [(name, row["Memory"]) for name, row in module_rows(page).items()][:6] == [
        ("layers", "384 MiB"),
        ("layers.1", "242 MiB"),
        ("layers.1.mlp", "210 MiB"),
        ("layers.1.norm", "31.0 MiB"),
        ("layers.1.(itself)", "1.00 MiB"),
        ("layers.0", "142 MiB"),
    ]


def test_a_branch_closes_and_opens_by_keyboard_or_all_at_once(page):
    everything = list(module_rows(page))
    branch = page.get_by_role("button", name="layers", exact=True)

    branch.press("Enter")
    assert (list(module_rows(page)), branch.get_attribute("aria-expanded")) == (["layers", *everything[5:]], "false")
    page.get_by_role("button", name="Expand all").click()
    assert list(module_rows(page)) == everything
    page.get_by_role("button", name="Collapse all").click()
    branch.press("Enter")
    assert list(module_rows(page)) == [*everything[:2], *everything[5:]]
    page.get_by_role("button", name="Expand all").click()


def test_sorting_is_by_value_and_keeps_children_under_their_parent(page):
    page.get_by_role("button", name="Activations").click()
    assert list(module_rows(page)) == [
        "head",
        "layers",
        "layers.*",
        "layers.*.norm",
        "layers.*.mlp",
        "layers.*.(itself)",
        "(outside modules)",
    ]
    page.get_by_role("button", name="Activations").click()
    assert list(module_rows(page)) == [
        "(outside modules)",
        "layers",
        "layers.*",
        "layers.*.(itself)",
        "layers.*.mlp",
        "layers.*.norm",
        "head",
    ]


def test_a_filter_finds_a_name_or_class_inside_a_closed_branch(page):
    branch = page.get_by_role("button", name="layers", exact=True)
    branch.click()

    page.get_by_label("Filter modules").fill("layernorm")
    assert list(module_rows(page)) == ["layers", "layers.*", "layers.*.norm"]
    page.get_by_label("Filter modules").fill("hea")
    assert list(module_rows(page)) == ["head"]
    page.get_by_label("Filter modules").fill("")
    assert list(module_rows(page)) == ["layers", "head", "(outside modules)"]
    branch.click()


@pytest.mark.parametrize("wanted", ["layers.1.mlp", "1.ML", "layers.*.mlp"])
def test_a_filter_finds_one_repeat_while_repeats_are_together(page, wanted):
    page.get_by_label("Filter modules").fill(wanted)
    assert list(module_rows(page)) == ["layers", "layers.*", "layers.*.mlp"]

    page.get_by_label("Repeats together").uncheck()
    assert list(module_rows(page))[:3] == ["layers", "layers.1", "layers.1.mlp"]
    assert ("layers.0.mlp" in module_rows(page)) == ("*" in wanted)


@pytest.mark.parametrize("wanted", ["layers.1.attention", "h.ad", "<b>[(\\"])
def test_a_filter_says_when_nothing_matches(page, wanted):
    page.get_by_label("Filter modules").fill(wanted)
    assert page.locator("#module-table tbody tr:visible").count() == 0
    assert page.get_by_role("status").inner_text() == f"No module in this table has “{wanted}” in its name or class."

    page.get_by_label("Filter modules").fill("head")
    assert not page.get_by_role("status").is_visible()


@pytest.mark.parametrize("run", ["tests/report/runs/0.2.0-traced", "examples/simulated_run"])
def test_children_add_up_to_their_parent_in_time_and_memory_grouped_or_not(open_report, run, pytestconfig):
    page = open_report(pytestconfig.rootpath / run)

    assert_modules_add_up(page)
    assert page.locator("#module-table .total:visible .time").inner_text() == "100%"
    page.get_by_label("Repeats together").uncheck()
    assert_modules_add_up(page)
    assert "repeats, timed together" in page.locator('[data-name="blocks.*"]:visible').inner_text()


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (390, "screen"), (700, "print")])
def test_long_names_break_at_their_dots(open_report, tmp_path, width, media):
    name = ".".join(["language_model", "encoder_layers", "self_attention", "query_key_value", "lora_adapter"] * 2)
    run = write_modules(tmp_path, {"Task": ("Task", 0, 0, 0), name: ("Linear", 1, 1, 1)})
    trace = TraceWriter()
    with trace.step(0), trace.module(name):
        trace.matmul(10)
    trace.write(tmp_path / "trace.json")
    write_file(run, "time-rank0.jsonl", **to_dict(explain_trace(tmp_path / "trace.json")))
    modules = [{"name": name, "parameter_bytes": 8}]
    write_file(
        run, "oom-rank0.json", module=name, explanation=f"It was in {name}.", kinds={"buffers": 8}, modules=modules
    )
    page = open_report(run, viewport={"width": width, "height": 900})
    page.emulate_media(media=media)

    line_ends = page.locator("code:visible, td.name:not(#modules *)", has_text="language_model").evaluate_all(
        """all => all.flatMap(name => {
            const [walker, range, letters] = [document.createTreeWalker(name, NodeFilter.SHOW_TEXT), new Range(), []];
            for (let node; (node = walker.nextNode()); ) [...node.data].forEach((letter, index) => {
                range.setStart(node, index);
                range.setEnd(node, index + 1);
                const { top, width } = range.getBoundingClientRect();
                // A name ends at a space, which a line may also break at.
                if (width || letter === " ") letters.push({ letter, top });
            });
            return letters.filter(({ top }, index) => letters[index + 1]?.top > top + 5).map(({ letter }) => letter);
        })"""
    )

    assert set(line_ends) - {" "} == {"."}


def test_a_real_run_has_time_beside_memory_in_the_same_rows(open_report, tmp_path):
    callbacks = [MemoryTracerCallback(), TimeTracerCallback(warmup=4, steps=1)]
    task = Task(nn.Sequential(*(layer(64) for _ in range(3))))
    make_trainer(tmp_path, callbacks).fit(task, loader(10, features=64))

    rows = module_rows(open_report(tmp_path, **WITHOUT_CHARTS))

    assert {name for name in rows if name.startswith("network") and "itself" not in name} == {
        "network",
        "network.*",
        "network.*.0",
        "network.*.1",
    }
    for name in ("network", "network.*", "network.*.0"):
        assert rows[name]["Parameters"] == "48.0 KiB"  # Three matrices of 64 by 64 floats.
        assert rows[name]["Time"].endswith("%")
        assert rows[name]["Backward"].endswith("s")


def test_a_trace_file_has_a_tree_of_time(open_report, tmp_path):
    rows = module_rows(open_report(write_trace(tmp_path / "trace.json")))

    assert [(name, *row.values()) for name, row in rows.items()] == [
        ("network", "100%", "100 ms"),
        ("network.up", "60%", "60.0 ms"),
        ("network.down", "30%", "30.0 ms"),
        ("network.(itself)", "10%", "10.0 ms"),
    ]


def test_a_large_model_starts_closed_and_its_lightest_modules_still_count(open_report, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._report.render.page.MOST_ROWS", 40)
    sizes = {f"{part}.m{size}": ("Linear", size, 0, 0) for part in "abc" for size in range(1, 26)}
    page = open_report(write_modules(tmp_path, {"Task": ("Task", 0, 0, 0), **sizes}))

    rows = module_rows(page)
    assert [rows[part]["Memory"] for part in "abc"] == ["325 MiB"] * 3  # The sum of 1 to 25.
    assert len(rows) <= 20
    assert page.locator("#module-table tr[data-name]:not([data-name$=')'])").count() == 40
    assert page.locator("[data-name='a.(itself and lighter modules)'] .memory").text_content() == "78.0 MiB"  # 1 to 12.
    assert_modules_add_up(page)
    assert "The 39 lightest have no row" in page.locator("#module-table").inner_text()
