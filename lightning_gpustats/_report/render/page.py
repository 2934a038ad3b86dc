"""The report as one HTML file that needs no network. This file gathers what the templates in assets/ show."""

import functools
import html
import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_gpustats import __version__
from lightning_gpustats._format import keys, units
from lightning_gpustats._format.schema import TRACED_KINDS, OomReport, kind_label
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.diagnosis import Diagnosis
from lightning_gpustats._report.read.description import StoredBudget
from lightning_gpustats._report.read.files import CSV, is_run_file
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import (
    FIGURES,
    above_peak,
    kinds_at_peak,
    memory_by_kind,
    time_split,
    with_rest,
)
from lightning_gpustats._report.render.charts import LONGEST_NAME, NO_CHARTS, chart_data, has_charts
from lightning_gpustats._report.render.flame import flame_graphs
from lightning_gpustats._report.render.module_tree import module_table
from lightning_gpustats._report.render.profile import rate_heading, shapes_table, waterfall_heading
from lightning_gpustats._report.render.text import bucket_of, lines_heading, top_lines

if TYPE_CHECKING:
    import jinja2

#: The most modules in a tree, and the most boxes in a flame graph.
MOST_ROWS = 2_000
#: A notebook stores all that it shows, so it gets the first of these limits with which the page is small enough.
_NOTEBOOK_ROWS, _NOTEBOOK_BYTES = (200, 100, 50, 10), 250_000
_FRAME = 'title="lightning-gpustats report" sandbox="allow-scripts" style="width: 100%; height: 900px; border: 0"'
_MOST_RANKS, _MOST_HOOKS = 8, 3
#: Of the run's time. Quicker hooks count as "other".
_LEAST_HOOK_SHARE = 0.01
_RANK_PHASES = {
    "between steps": keys.INTER_STEP,
    "forward": keys.FORWARD,
    "backward, less waits": keys.OWN_BACKWARD,
    "optimizer": keys.OPTIMIZER,
}
_CAUSES = {"collections": "garbage collection", "loading": "waiting for its batch", "sizes": "a larger batch"}
_FATAL_FINDINGS = {"failed": "Failed", "killed": "Killed", "stalled": "Stalled", "out-of-memory": "Out of memory"}
#: The page runs its scripts in this order.
_SCRIPTS = ("modules.js", "flame.js", "figures.js", "charts.js")


def write_page(diagnosis: Diagnosis, target: str) -> None:
    save_page(render_page(diagnosis), target, source=diagnosis.run.path)


def save_page(page: str, target: str, source: Path | None = None) -> None:
    """`source` is what the page was made from, which it must not replace."""
    path = Path(os.path.expanduser(target))
    if path.name == CSV or is_run_file(path.name) or (source and os.path.realpath(path) == os.path.realpath(source)):
        raise ReportError(f"The page {target} would replace a run's own file or folder. Name a new .html file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ReportError(f"Cannot write {target}: {error.strerror or error}.") from None


def render_page(diagnosis: Diagnosis) -> str:
    try:
        from plotly.offline import get_plotlyjs

        page = template("report.html.j2")
    except ImportError as error:
        raise ReportError(f"The page needs two more packages: pip install plotly jinja2 ({error})") from None
    charts = chart_data(diagnosis.run)
    # Plotly is nearly all of a page's size and of its time to load, so a page with no charts goes without.
    plotly = [get_plotlyjs()] if has_charts(charts) else []
    content = _content(diagnosis) | _trees(diagnosis.run, MOST_ROWS)
    return page.render(content, charts=charts, plotly=plotly, is_abridged=False)


def render_for_notebook(diagnosis: Diagnosis) -> str | None:
    """The page without its charts, which need Plotly's 5 MB. None if Jinja2 is missing or the page stays too large."""
    try:
        page = template("report.html.j2")
    except ImportError:
        return None
    content = _content(diagnosis)
    for most_rows in _NOTEBOOK_ROWS:
        text = page.render(content | _trees(diagnosis.run, most_rows), charts=NO_CHARTS, plotly=[], is_abridged=True)
        # The frame keeps the page's styles and scripts apart from the notebook's. In single quotes, the page's many
        # double quotes need no escaping.
        source = html.escape(text, quote=False).replace("'", "&#39;")
        frame = f"<iframe {_FRAME} srcdoc='{source}'></iframe>"
        if len(json.dumps(frame)) <= _NOTEBOOK_BYTES:  # A notebook is a JSON file.
            return frame
    return None


@functools.cache  # Compiling takes longer than rendering, and `--watch` renders again and again.
def template(name: str) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        memory=units.memory,
        size=units.size,
        kind_label=kind_label,
        percent=units.percent,
        speedup=units.speedup,
        duration=units.duration,
        figure=units.figure,
    )
    environment.globals.update(
        waterfall_heading=waterfall_heading, rate_heading=rate_heading, shapes_table=shapes_table, MIB=units.MIB
    )
    environment.globals.update(lines_heading=lines_heading, bucket_of=bucket_of)
    return environment.get_template(name)


def asset(name: str) -> str:
    return (resources.files("lightning_gpustats._report.render") / "assets" / name).read_text(encoding="utf-8")


def _trees(run: Run, most_rows: int) -> dict[str, Any]:
    """The parts of a page that grow with the model and the code."""
    return {"flames": flame_graphs(run, most_rows), "modules": module_table(run, most_rows)}


def _content(diagnosis: Diagnosis) -> dict[str, Any]:
    run, oom = diagnosis.run, out_of_memory(diagnosis)
    started, kinds = run.description.started, memory_by_kind(diagnosis.summary)
    budget = run.time_budget
    return {
        "diagnosis": diagnosis,
        # A page may be shared, so it does not show the folders above the run.
        "run_name": "/".join(run.path.resolve().parts[1:][-2:]),
        # The note on how a run was chosen names folders too, unless it says that only a CSV file was read.
        "notes": [note for note in diagnosis.notes if note != run.choice or run.unread_description],
        "started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(started)) if started and started < 2**35 else "",
        "version": __version__,
        "code": CodeFinder(_names_in_findings(diagnosis, oom)),
        "banner": _banner(diagnosis),
        "tiles": _tiles(diagnosis, oom),
        # A bare CSV file does not say how many ranks there were.
        "has_ranks": (run.description.world_size or 1 + bool(run.log.ranks)) > 1,
        "budget": budget,
        "hooks": _hooks(budget) if budget else {},
        "top_lines": top_lines(diagnosis),
        "split": time_split(diagnosis.summary),
        "waterfall": diagnosis.waterfall,
        "oom": oom,
        "kinds": kinds,
        "at_peak": kinds_at_peak(run.trace) if run.trace and run.trace.at_peak else {},
        "trace": run.trace,
        "ranks": _rank_evidence(run),
        "style": asset("report.css"),
        "scripts": list(map(asset, _SCRIPTS)),
    }


# Wholes and their parts


def _hooks(budget: StoredBudget) -> dict[str, float]:
    least_s = _LEAST_HOOK_SHARE * budget.total_s
    slow = {hook.name: hook.seconds for hook in budget.hooks[:_MOST_HOOKS] if hook.seconds >= least_s}
    return slow and with_rest(slow, budget.seconds["hooks"])


class RankEvidence(NamedTuple):
    #: The share of the windows in which each rank was the slowest.
    slowest: dict[str, float]
    #: The lowest and the highest time of each phase that any rank took.
    phases_ms: dict[str, tuple[float, float]]
    #: How far each step's slowest rank lags, by cause.
    causes_ms: dict[str, float]


def _rank_evidence(run: Run) -> RankEvidence:
    rows = run.settled_ranks
    slowest = Counter(map(int, rows.values(keys.SLOWEST_RANK)))
    shares = {f"rank {rank}": windows / slowest.total() for rank, windows in slowest.most_common(_MOST_RANKS)}
    phases = {}
    for phase, key in _RANK_PHASES.items():
        lowest, _, highest = map(rows.per_batch, keys.across_ranks(key))
        if lowest is not None and highest is not None and lowest <= highest:
            phases[phase] = (lowest, highest)
    causes = {_CAUSES[cause]: rows.per_batch(key) or 0.0 for cause, key in keys.IMBALANCE_BY.items()}
    return RankEvidence(
        shares and with_rest(shares, 1, "other ranks"),
        phases,
        with_rest(causes, rows.per_batch(keys.IMBALANCE) or 0.0),
    )


class OutOfMemory(NamedTuple):
    step: OomReport
    #: Each part's bytes, by the CSS class that colours it. The parts add up to the card's memory, if that is known.
    parts: dict[str, float]
    #: Whether the run was later resumed and got past the failed step.
    is_past: bool


def out_of_memory(diagnosis: Diagnosis) -> OutOfMemory | None:
    """The failed step of the rank that the out-of-memory finding is about."""
    finding = diagnosis.findings.get("out-of-memory")
    if finding is None:
        return None
    step = next(report for report in diagnosis.run.oom_reports if report.rank == finding.evidence["rank"])
    parts = with_rest({kind: step.kinds.get(kind, 0) for kind in TRACED_KINDS}, step.allocated_bytes, "unknown")
    if step.allocated_bytes or step.total_bytes:
        parts["unused"] = step.reserved_bytes - step.allocated_bytes
    if step.total_bytes and step.free_bytes is not None:
        parts |= {"outside": step.total_bytes - step.free_bytes - step.reserved_bytes, "free": step.free_bytes}
    return OutOfMemory(step, with_rest(parts, step.total_bytes, "rest"), is_past=not diagnosis.ran_out_of_memory)


# The top of the page: how the run ended, and its main figures


class Tile(NamedTuple):
    label: str
    value: str
    detail: str
    #: How full the tile's bar is, from 0 to 1. None for a figure that has no upper limit.
    fill: float | None = None
    #: The CSS class for a figure that is itself the fault.
    tone: str = ""
    #: Why the figure cannot be trusted.
    flag: str = ""


def _banner(diagnosis: Diagnosis) -> tuple[str, str]:
    """The banner's text and CSS class. Both are empty if the run finished, or if its files cannot record an end."""
    fatal = [
        _FATAL_FINDINGS[rule]
        for rule, finding in diagnosis.findings.items()
        if rule in _FATAL_FINDINGS and finding.severity == "critical"
    ]
    if fatal:
        return ", ".join(fatal).capitalize(), "critical"
    if not (ending := diagnosis.run.ending).is_unfinished or ending.is_normal:
        return "", ""
    return ending.in_words.capitalize(), "info" if ending.in_words == "running" else "warning"


def _tiles(diagnosis: Diagnosis, oom: OutOfMemory | None) -> list[Tile]:
    run, summary = diagnosis.run, diagnosis.summary
    shown = {name: FIGURES[name].show(value) for name, value in summary.items()}

    def detail(**templates: str) -> str:
        """Fill in the first template whose figure the run has."""
        return next((form.format(shown[name]) for name, form in templates.items() if name in shown), "")

    tiles = []
    if "duration_s" in summary:
        label = "Duration" + (", to the last row" if run.is_cut_at_last_row else ", at least" * run.outlived_budget)
        tiles.append(Tile(label, shown["duration_s"], f"{shown['goodput']} training", summary["goodput"]))
    rates = [name for name in ("tokens_per_s", "samples_per_s", "batches_per_s") if name in summary]
    if rates:
        second = "".join(f"{shown[name]} {FIGURES[name].label.lower()}" for name in rates[1:2])
        tiles.append(Tile(FIGURES[rates[0]].label, shown[rates[0]], second))
    of_peak, flag = detail(peak_tflops="{}"), above_peak(summary, run.highest_mfu)
    if "mfu" in summary:
        if of_peak and "tflops" in shown:
            number, unit = shown["tflops"].split()
            of_peak = f"{number} of {of_peak}" if of_peak.endswith(unit) else f"{number} {unit} of {of_peak}"
        label = "MFU, measured peak" if run.description.flops.peak_source == "measured" else "MFU"
        tiles.append(Tile(label, shown["mfu"], of_peak, summary["mfu"], flag=flag))
    elif "tflops" in summary:
        tiles.append(Tile("Model compute", shown["tflops"], f"of {of_peak}" if of_peak else "no known peak", flag=flag))
    if "batch_ms" in summary:
        tiles.append(Tile("Batch time", shown["batch_ms"], detail(wait_ms="{} between steps")))
    if "gpu_utilization_pct" in summary:
        state = ", ".join(shown[name] for name in ("power_w", "temperature_c") if name in shown)
        tiles.append(Tile("GPU utilisation", shown["gpu_utilization_pct"], state, summary["gpu_utilization_pct"] / 100))
    if oom and not oom.is_past and (held := oom.step.allocated_bytes):
        # The logged peak is that of the steps that fitted, and would look healthy.
        step = oom.step
        asked = f"{units.size(step.requested_bytes)} refused" if step.requested_bytes else ""
        fill = held / step.total_bytes if step.total_bytes else None
        tiles.append(Tile("Held as it ran out", units.size(held), asked, fill, tone="critical"))
    elif peak := next((name for name in ("peak_memory_mib", "used_memory_mib") if name in summary), None):
        fill = summary[peak] / summary["capacity_mib"] if summary.get("capacity_mib") else None
        tiles.append(Tile(FIGURES[peak].label, shown[peak], detail(capacity_mib="of {}"), fill))
    if "energy_j" in summary:
        each = detail(energy_per_token_j="{} a token", energy_per_sample_j="{} a sample")
        tiles.append(Tile("Energy", shown["energy_j"], each))
    return tiles


# Code in sentences, which the page sets in another font

# Patterns are tried only at the start of a word. Otherwise a long word would take quadratic time.
_WORD_START = r"(?<![\w.])"
_WORD_END = r"(?![\w(=]|\.[\w*])"
_QUOTED = r"`[^`]+`"
# A call, an assignment, a command or a name with underscores.
_CODE = r"\.?[A-Za-z_][\w.]*\([^()]*\)|[A-Za-z_]\w*=[\w:\"-]+|nvidia-smi(?: -\w+)*(?: [A-Z]{2,})?|[a-z]+(?:_[a-z]+)+\b"


class TextPiece(NamedTuple):
    text: str
    is_code: bool


class CodeFinder:
    """Splits a sentence into pieces of code and of plain text. The template escapes both."""

    def __init__(self, names: Iterable[str]) -> None:
        """`names` are the run's modules, and places in the user's code."""
        # A name in brackets, such as "(optimizer)", stands for work that belongs to no module.
        usable = {name for name in names if 0 < len(name) <= LONGEST_NAME and not name.startswith("(")}
        self._names = sorted(usable, key=lambda name: (-len(name), name))

    def in_statement(self, text: str) -> list[TextPiece]:
        """Split a finding's text. Only known names count as code, since it may quote the user's exception message."""
        names = self._names_in(text)
        return _split(text, f"{_WORD_START}(?:{'|'.join(names)})") if names else [TextPiece(text, False)]

    def in_advice(self, text: str) -> list[TextPiece]:
        pieces = _split(text, f"{_QUOTED}|{_WORD_START}(?:{'|'.join([*self._names_in(text), _CODE])})")
        return [TextPiece(piece.text.strip("`"), True) if piece.is_code else piece for piece in pieces]

    def _names_in(self, text: str) -> list[str]:
        """A pattern for each name in the text.

        A module may be called `model` or `memory`, so a plain word counts only where a module's name would stand:
        after "in", "of" or "each", or before a figure in brackets.
        """
        place = r"(?:(?<=\b[Ii]n )|(?<=\bof )(?<!out of )|(?<=\beach )|(?=\w+ \([\d<]))"
        return [place * name.isalpha() + re.escape(name) + _WORD_END for name in self._names if name in text]


def _split(text: str, pattern: str) -> list[TextPiece]:
    return [TextPiece(piece, number % 2 == 1) for number, piece in enumerate(re.split(f"({pattern})", text)) if piece]


def _names_in_findings(diagnosis: Diagnosis, oom: OutOfMemory | None) -> Iterator[str]:
    """The modules and the places in the user's code that a finding may name."""
    run = diagnosis.run
    yield from (module.name for module in (run.profile.modules if run.profile else ()))
    yield from (hook.name for hook in (run.time_budget.hooks if run.time_budget else ()))
    yield from (name for line in diagnosis.hot_lines for name in (line.name, line.usual.inside))
    if oom:
        yield oom.step.repeated_block.name if oom.step.repeated_block else ""
    for finding in diagnosis.findings.values():
        named = (finding.evidence.get(field) for field in ("module", "place", "function"))
        yield from (name for name in named if isinstance(name, str))
