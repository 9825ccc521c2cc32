"""A progress bar on standard error, shown only on a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int | None) -> Iterable[Item]:
    console = Console(stderr=True)
    # A bare iterator, since `track` would ask for a length that a data reader need not have.
    steps = (item for item in items)
    return track(steps, description, total=total, console=console, transient=True) if console.is_terminal else steps
