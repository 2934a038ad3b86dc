"""The report as one HTML file that needs no network."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from lightning_gpustats import __version__
from lightning_gpustats._format import keys, units
from lightning_gpustats._report.diagnosis import Diagnosis
from lightning_gpustats._report.errors import ReportError
from lightning_gpustats._report.read.locate import CSV, is_run_file
from lightning_gpustats._report.read.summary import time_split
from lightning_gpustats._report.render.charts import chart_data, has_charts
from lightning_gpustats._report.render.headline import banner_of, tiles_of
from lightning_gpustats._report.render.memory import OutOfMemory, kind_rows, out_of_memory
from lightning_gpustats._report.render.module_tree import module_table
from lightning_gpustats._report.render.profile import page_content
from lightning_gpustats._report.render.prose import CodeFinder

_MOST_RANKS = 8
#: In the order in which they run.
_SCRIPTS = ("modules.js", "figures.js", "charts.js")


def write_page(diagnosis: Diagnosis, target: str) -> None:
    path = Path(os.path.expanduser(target))
    if path.name == CSV or is_run_file(path.name) or os.path.realpath(path) == os.path.realpath(diagnosis.run.path):
        raise ReportError(f"The page {target} would replace a run's own file or folder. Name a new .html file.")
    page = render_page(diagnosis)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ReportError(f"Cannot write {target}: {error.strerror or error}.") from None


def render_page(diagnosis: Diagnosis) -> str:
    try:
        import jinja2
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise ReportError(f"The page needs two more packages: pip install plotly jinja2 ({error})") from None
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        memory=units.memory,
        percent=units.percent,
        speedup=units.speedup,
        duration=units.duration,
        figure=units.figure,
    )
    template = environment.get_template("report.html.j2")
    content = _content(diagnosis)
    # Plotly is nearly all of a page's size and of its time to load, so a page with no charts goes without.
    plotly = [get_plotlyjs()] if has_charts(content["charts"]) else []
    return template.render(content, style=_asset("report.css"), scripts=[*plotly, *map(_asset, _SCRIPTS)])


def _asset(name: str) -> str:
    return (resources.files("lightning_gpustats._report.render") / "assets" / name).read_text(encoding="utf-8")


def _content(diagnosis: Diagnosis) -> dict[str, Any]:
    run, oom = diagnosis.run, out_of_memory(diagnosis)
    started = run.description.started
    return {
        "diagnosis": diagnosis,
        # The page gets shared, and the folders above the run are nobody's business.
        "run_name": "/".join(run.path.resolve().parts[1:][-2:]),
        "notes": [note for note in diagnosis.notes if note != run.choice],
        "started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(started)) if started and started < 2**35 else "",
        "version": __version__,
        "code": CodeFinder(_names(diagnosis, oom)),
        "banner": banner_of(diagnosis),
        "tiles": tiles_of(diagnosis, oom),
        "budget": run.time_budget,
        "split": time_split(diagnosis.summary),
        "profile": diagnosis.waterfall and page_content(diagnosis.waterfall),
        "oom": oom,
        "kinds": kind_rows(diagnosis),
        "trace": run.trace,
        "modules": module_table(run, diagnosis.waterfall),
        "slowest_ranks": _slowest_ranks(diagnosis),
        "charts": chart_data(run),
    }


def _names(diagnosis: Diagnosis, oom: OutOfMemory | None) -> Iterator[str]:
    """The modules and the places in the user's code that a finding may name."""
    run = diagnosis.run
    yield from (module.name for module in (run.profile.modules if run.profile else ()))
    yield from (hook.name for hook in (run.time_budget.hooks if run.time_budget else ()))
    if oom:
        yield oom.step.repeated_block.name if oom.step.repeated_block else ""
    for finding in diagnosis.findings.values():
        named = (finding.evidence.get(field) for field in ("module", "place", "function"))
        yield from (name for name in named if isinstance(name, str))


def _slowest_ranks(diagnosis: Diagnosis) -> list[tuple[int, float]]:
    """Each rank that was ever the slowest, with its share of the windows."""
    ranks = diagnosis.run.settled_ranks.values(keys.SLOWEST_RANK)
    return [(rank, times / len(ranks)) for rank, times in Counter(map(int, ranks)).most_common(_MOST_RANKS)]
