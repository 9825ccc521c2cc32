"""The entry point, which turns every expected failure into one line and an exit status."""

import warnings
from collections.abc import Sequence

import click

import onnxjit
from onnxjit.cli import bench, cache, chat, display, execute, explain, export, inspection, quantize, run, verify

_INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120})
@click.version_option(onnxjit.__version__, prog_name="onnxjit")
def commands() -> None:
    """Run ONNX models as machine code, and see what they are doing."""


for command in (
    run.run,
    inspection.inspect,
    bench.bench,
    explain.explain,
    verify.verify,
    cache.compile_ahead,
    export.export,
    cache.cache,
    quantize.quantize,
    chat.chat,
    execute.execute,
):
    commands.add_command(command)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: display.note(f"warning: {message}")
            outcome = commands.main(arguments, "onnxjit", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except click.Abort:
        return _fail("interrupted", _INTERRUPTED)
    except (onnxjit.Error, OSError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__, 1)
    # A user's program starts out here, where its exceptions and warnings stay its own.
    return outcome() if callable(outcome) else outcome or 0


def _fail(message: str, status: int) -> int:
    display.note(f"error: {message}")
    return status
