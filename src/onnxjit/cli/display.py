"""Showing results. Text from a model reaches the terminal only through `printable`, and never as markup."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import click
from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

Report: TypeAlias = dict[str, Any]

# Output that goes to a file or a pipe is not folded to the width of a screen.
_PIPE_COLUMNS = 1000


def printable(text: object) -> str:
    """With line breaks, terminal escapes and other invisible characters spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def line(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(f"onnxjit: {printable(text)}", err=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" is aligned to the right."""
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        is_number = heading.startswith(">")
        shown.add_column(heading.removeprefix(">"), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        shown.add_row(*(Text("" if cell is None else printable(cell)) for cell in row))
    if shown.row_count:
        console = Console()
        if not console.is_terminal:
            console.width = _PIPE_COLUMNS
        console.print(shown)
        console.print()


def publish(report: Report, as_json: bool, show: Callable[[Report], None]) -> None:
    if as_json:
        click.echo(json.dumps(_without_infinities(report), indent=2))
    else:
        show(report)


def _without_infinities(data: Any) -> Any:
    """JSON has no numbers for NaN and infinity, so they become strings."""
    if isinstance(data, dict):
        return {key: _without_infinities(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_without_infinities(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Shows on a terminal's standard error what is going on, and gives a function that changes the words."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # older releases of rich end even a disabled display with an empty line
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    # Redrawing is kept rare, since it competes with what is being timed.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as shown:
        task = shown.add_task(printable(activity))
        yield lambda words: shown.update(task, description=printable(words), refresh=True)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
