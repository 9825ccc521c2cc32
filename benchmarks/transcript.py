"""Printing a benchmark's results as they come, and keeping them in a file."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from llvmlite import binding


class Transcript:
    def __init__(self, path: Path, runtimes: Sequence[str], threads: int) -> None:
        self._path, self._lines = path, []
        path.parent.mkdir(parents=True, exist_ok=True)
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in runtimes)
        self.say(f"{versions}; {threads} threads on {binding.get_host_cpu_name()}.")

    def say(self, line: str) -> None:
        print(line, flush=True)
        self._lines.append(f"{line}\n")
        self._path.write_text("".join(self._lines))
