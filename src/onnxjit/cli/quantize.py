"""`onnxjit quantize`."""

from collections.abc import Sequence
from pathlib import Path

import click

from onnxjit import InferenceSession
from onnxjit.cli import display, options
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import read_feed


@click.command()
@options.model_argument
@click.argument("output", type=options.FILE)
@click.option("--mode", type=click.Choice(["dynamic", "static", "nbits"]), default="dynamic", help="See above.")
@click.option(
    "--calibration",
    multiple=True,
    metavar="PATH",
    help="Static: one run's typical inputs, as a .npz or .npy file or a test-data folder. Repeat it.",
)
@click.option("--per-channel", is_flag=True, help="Dynamic and static: a scale for each output channel.")
@click.option("--bits", type=click.Choice([2, 4, 8]), default=4, help="Nbits: the width of a weight.")
@click.option("--block-size", type=click.Choice([16, 32, 64, 128, 256]), default=32, help="Nbits: weights to a scale.")
@click.option("--exclude", multiple=True, metavar="NODE", help="Leave this node as it is.")
@options.json_flag
def quantize(
    model: Path,
    output: Path,
    mode: str,
    calibration: tuple[str, ...],
    per_channel: bool,
    bits: int,
    block_size: int,
    exclude: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write a smaller model with integer weights.

    \b
    dynamic  8-bit weights; activations are scaled as the model runs
    static   8-bit weights and activations, scaled from --calibration data
    nbits    blocks of narrow weights for MatMul, as language models use
    """
    if (mode == "static") != bool(calibration):
        raise click.UsageError("--mode static and --calibration go together")
    options.check_destination(output, model, map(Path, calibration))
    with display.progress(f"Quantising {model}"):
        from onnxjit import quantization
        from onnxjit.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        session = InferenceSession(model)
        excluded = list(exclude)
        is_split = len(options.model_files(model)) > 1
        try:
            if mode == "nbits":
                quantizer = MatMulNBitsQuantizer(model, bits=bits, block_size=block_size, nodes_to_exclude=excluded)
                quantizer.process()
                quantizer.model.save_model_to_file(output, is_split)
            elif mode == "static":
                samples = (read_feed(source, session.get_inputs()) for source in calibration)
                quantization.quantize_static(
                    model,
                    output,
                    samples,
                    per_channel=per_channel,
                    nodes_to_exclude=excluded,
                    use_external_data_format=is_split,
                )
            else:
                quantization.quantize_dynamic(
                    model, output, per_channel=per_channel, nodes_to_exclude=excluded, use_external_data_format=is_split
                )
        except ValueError as error:
            raise click.ClickException(f"cannot quantise {model}: {error}") from error
    written = options.model_files(output)
    sizes = {"bytes_before": _size(options.model_files(model)), "bytes_after": _size(written)}
    display.publish({"mode": mode, "files": list(map(str, written)), **sizes}, as_json, _show)


def _size(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _show(report: Report) -> None:
    before, after = display.size(report["bytes_before"]), display.size(report["bytes_after"])
    display.line(f"Wrote {' and '.join(report['files'])}: {after}, from {before}.")
