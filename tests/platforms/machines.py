"""The systems that `install.sh` sets up, and running programs on them."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

REPOSITORY = Path(__file__).parents[2]
INSTALLED = REPOSITORY / ".venv" / "platforms"
ARM_CC, ARM_SYSROOT = "aarch64-linux-gnu-gcc", "/usr/aarch64-linux-gnu"
# Far more than anything here takes, even on a busy machine. It only turns a hang into a failure.
_PATIENCE_SECONDS = 900


def run(*command, environment=None, folder=None, may_fail=False):
    """What a program prints."""
    done = subprocess.run(
        [*map(str, command)],
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (environment or {}),
        cwd=folder,
        input="",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PATIENCE_SECONDS,
        check=False,
    )
    if done.returncode and not may_fail:
        pytest.fail(f"status {done.returncode}\n{done.stdout[-20_000:]}\n{done.stderr[-5_000:]}", pytrace=False)
    return done.stdout


def qemu_arm(cpu="neoverse-n1"):
    """What goes before the command line of a program for Arm Linux."""
    return "qemu-aarch64", "-L", ARM_SYSROOT, "-cpu", cpu


class Python(NamedTuple):
    """An interpreter that finds onnxjit and the tests' modules in this repository."""

    command: tuple[str | Path, ...]
    environment: dict[str, str]

    def run(self, *arguments, folder=REPOSITORY, **environment):
        return run(*self.command, *arguments, environment=self.environment | environment, folder=folder)

    def as_a_mac(self):
        return self._replace(command=(*self.command, "-m", "platforms.as_a_mac"))

    def test(self, *arguments):
        """Run some of the ordinary tests in it."""
        return self.run("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments)


_FOLDERS = [f"{REPOSITORY}/src", f"{REPOSITORY}/tests"]
_ON_LINUX = {"PYTHONPATH": ":".join(_FOLDERS)}
THIS_PYTHON = Python((sys.executable,), _ON_LINUX)


def native(name):
    return Python((INSTALLED / name / "bin" / "python",), _ON_LINUX)


def on_arm(cpu):
    return Python((*qemu_arm(cpu), INSTALLED / "arm" / "bin" / "python"), _ON_LINUX)


def on_x86(cpu):
    # The environment may have told NumPy's BLAS what the processor outside is.
    return Python(("qemu-x86_64", "-cpu", cpu, *THIS_PYTHON.command), _ON_LINUX | {"OPENBLAS_CORETYPE": cpu})


@contextlib.contextmanager
def under_wine(prefix):
    """`prefix` is an empty folder for Wine's C: drive. Its Z: drive is this machine's root."""
    environment = {
        "PYTHONPATH": ";".join(f"Z:{folder}" for folder in _FOLDERS),
        "WINEPREFIX": str(prefix),
        "WINEPATH": f"Z:{INSTALLED}/windows/Library/bin",
        # No offers to download .NET or a browser, no entries in the desktop's menus, and no debugger after a crash.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d",
        "WINEDEBUG": "-all",
    }
    # Wine's services outlive the program that starts them, and would hold its pipes open.
    detached = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = functools.partial(subprocess.run, env=os.environ | environment, timeout=_PATIENCE_SECONDS, **detached)
    try:
        start(["wineserver", "--persistent"], check=True)
        start(["wine", "winecfg", "-v", "win10"], check=True)
        # Wine orphans a child process, and reports its end only once it is reaped, which a container may be slow to do.
        yield Python(("tini", "-s", "--", "wine", INSTALLED / "windows" / "python.exe"), environment)
    finally:
        start(["wineserver", "--kill"])  # that of this prefix alone
        start(["wineserver", "--wait"])
        shutil.rmtree(prefix)
