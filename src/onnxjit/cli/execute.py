"""`onnxjit exec`."""

import functools
import os
import runpy
import sys
from collections.abc import Callable

import click

from onnxjit.api import replace


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as for python -m.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def execute(is_module: bool, program: str, arguments: tuple[str, ...]) -> Callable[[], int]:
    """Run a Python program, and those that it starts, with onnxruntime replaced by onnxjit.

    \b
    onnxjit exec script.py --its-own-option
    onnxjit exec -m pytest tests
    """
    if not is_module and not os.path.exists(program):
        raise click.ClickException(f"there is no program {program}")
    replace.install()
    return functools.partial(_start, is_module, program, arguments)


def _start(is_module: bool, program: str, arguments: tuple[str, ...]) -> int:
    sys.argv = [program, *arguments]
    # Python put this command's folder first, where it would have put the program's.
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))
    replace.pass_on_to_new_processes()
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")
    return 0
