"""Output for a terminal or a pipe, laid out by rich: paragraphs, tables and a progress bar.

Names and paths come from the user's files. They reach rich only as escaped `Text`, so neither rich nor the terminal
finds markup, emoji codes or control characters in them.
"""

import contextlib
import io
import itertools
import re
import shutil
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from rich.theme import Theme

_WIDEST = 110
_NARROWEST = 60
#: These limits keep a report on about one screen. Lengths are in characters.
TABLE_ROWS = 5
LONGEST_CELL = 44
_LONGEST_NAME = 48
_THEME = Theme({"critical": "bold red", "warning": "bold yellow", "info": "bold cyan", "good": "bold green"})
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[KMG]iB|[mµ]?s|[kmµ]?J|MHz|W|°C)\b)")
# Rich would break a line even at a no-break space. `printable` escapes this character, so no text contains it.
_UNBREAKABLE_SPACE = "\ue000"
#: Work that ends sooner gets no progress bar.
PROGRESS_AFTER_S = 0.5


class OutputError(Exception):
    """A write to a stream failed, for example because the disk is full or the pipe's reader has gone."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(f"Cannot write the output: {cause.strerror or cause}.")
        self.is_pipe_closed = isinstance(cause, BrokenPipeError)


def shortened(name: str, longest: int = _LONGEST_NAME) -> str:
    return name if len(name) <= longest else f"...{name[3 - longest :]}"


def printable(text: str) -> str:
    """Escape what a terminal would obey: control sequences, line breaks, and the marks that reverse text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def width_of(text: str) -> int:
    """The columns that the text takes on a `Screen`."""
    return cell_len(printable(text))


def write(stream: TextIO, text: str) -> None:
    """Write and flush without rich, which would raise for an unencodable character and exit on a closed pipe."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        text = text.replace("°", "").replace("µ", "u").encode(encoding, "backslashreplace").decode(encoding)
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        raise OutputError(error) from None


class Screen:
    """Collects lines, and gives them as the text to write to `stream`. Without a stream, the text is plain.

    A style is "bold", "dim", "good" or a finding's severity.
    """

    def __init__(self, stream: TextIO | None = None) -> None:
        is_terminal = stream is not None and stream.isatty()
        self.width = max(_NARROWEST, min(_WIDEST, shutil.get_terminal_size().columns)) if is_terminal else _WIDEST
        self._console = Console(
            file=io.StringIO(), width=self.width, force_terminal=is_terminal, force_jupyter=False, theme=_THEME
        )
        self._lines: list[Text] = []

    def paragraph(self, text: str, *, label: str = "", style: str = "", label_style: str = "") -> None:
        """Add wrapped text, indented to the right of `label`. Empty text adds nothing, not even the label."""
        margin = Text.assemble((printable(label), label_style))
        for line in self._wrap(printable(text), self.width - margin.cell_len):
            self._lines.append(Text.assemble(margin, (line, style)))
            margin = Text(" " * margin.cell_len)

    def _wrap(self, text: str, width: int) -> Iterator[str]:
        """Wrap the text. Unlike in rich, a word longer than a line stays whole, so that a path can be copied."""
        words = _SPACE_BEFORE_UNIT.sub(_UNBREAKABLE_SPACE, text).split(" ")
        for is_too_long, group in itertools.groupby(words, lambda word: cell_len(word) > width):
            lines = list(group)
            if not is_too_long:
                lines = [line.plain.rstrip() for line in Text(" ".join(lines).strip()).wrap(self._console, width)]
            yield from (line.replace(_UNBREAKABLE_SPACE, " ") for line in lines if line)

    def table(
        self,
        heading: Sequence[str],
        rows: Sequence[Sequence[str]],
        *,
        right: Container[int],
        styles: Sequence[str] = (),
    ) -> None:
        """Add a table, unless it has no rows. A heading, if there is one, comes after a blank line.

        Args:
            right: The columns that are aligned to the right.
            styles: A style for each row.
        """
        if not rows:
            return
        if heading:
            self.gap()
            rows, styles = [heading, *rows], ["bold", *styles]
        # Rich's `Table` would take seconds for a thousand runs. A table that is wider than the terminal runs over,
        # since to squeeze it would cut names and figures.
        widths = [max(map(width_of, column)) for column in zip(*rows, strict=True)]
        for row, style in itertools.zip_longest(rows, styles):
            cells = ((printable(cell), " " * (width - width_of(cell))) for cell, width in zip(row, widths, strict=True))
            padded = (pad + cell if index in right else cell + pad for index, (cell, pad) in enumerate(cells))
            self._lines.append(Text.assemble(("  ".join(padded).rstrip(), style or "")))

    def gap(self) -> None:
        """Add a blank line, but never two in a row."""
        if self._lines and self._lines[-1]:
            self._lines.append(Text())

    def render(self, *, clears: bool = False) -> str:
        """Return the text. With `clears`, it starts with the codes that clear a terminal."""
        text = Text("\n").join(self._lines)
        text.rstrip()
        with self._console.capture() as capture:
            if clears:
                self._console.clear()
            # Under NO_COLOR, rich would still write the codes for bold and dim.
            self._console.print(Text(text.plain) if self._console.no_color else text, soft_wrap=True)
        return capture.get()


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None] | None]:
    """Yield a function that takes the fraction of the work that is done, or None if stderr is not a terminal.

    The bar appears on stderr once the work has proved slow, and is erased as the block ends.
    """
    if sys.stderr is None or not sys.stderr.isatty() or not (console := Console(stderr=True)).is_interactive:
        yield None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = progress.add_task(printable(description), total=1)
    show_at = time.monotonic() + PROGRESS_AFTER_S

    def advance(fraction: float) -> None:
        # The work may go on after its last call, and rich would stop the clock of a task that is complete.
        progress.update(task, completed=min(fraction, 0.99))
        if time.monotonic() >= show_at:
            progress.start()

    try:
        yield advance
    finally:
        progress.stop()
