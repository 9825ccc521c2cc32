"""`onnxjit inspect`. It reads the file as it is written, so it also describes a model that cannot run."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from onnxjit import Error
from onnxjit.api.saving import messages_in
from onnxjit.cli import display, options
from onnxjit.cli.display import Report
from onnxjit.graph import dtypes
from onnxjit.model.source import ModelSource


@click.command()
@options.model_argument
@options.json_flag
def inspect(model: Path, as_json: bool) -> None:
    """List a model's inputs, outputs, operators and weights, and say whether it will run.

    The exit status is 1 if it will not.
    """
    with display.progress(f"Reading {model}"):
        source = ModelSource(model)
        problem = _problem(source)
        report = _contents(source) | {"will_run": problem is None, "problem": problem}
    display.publish(report, as_json, _show)
    if problem:
        raise click.ClickException(problem)


def _problem(source: ModelSource) -> str | None:
    from onnxjit.model.load import load

    try:
        load(source)
    except Error as error:
        return str(error)
    return None


def _contents(source: ModelSource) -> Report:
    import onnx

    from onnxjit.model.protobuf import parse, text

    proto = parse(source.main)
    messages = list(messages_in(proto))
    nodes = [message for message in messages if isinstance(message, onnx.NodeProto)]
    operators = Counter(".".join(filter(None, (text(node.domain), text(node.op_type)))) for node in nodes)
    initializers = {tensor.name for tensor in proto.graph.initializer}
    return {
        "producer": f"{text(proto.producer_name)} {text(proto.producer_version)}".strip(),
        "ir_version": proto.ir_version,
        "opsets": {text(opset.domain) or "ai.onnx": opset.version for opset in proto.opset_import},
        "metadata": {text(entry.key): text(entry.value) for entry in proto.metadata_props},
        "inputs": [_port(info) for info in proto.graph.input if info.name not in initializers],
        "outputs": [_port(info) for info in proto.graph.output],
        "operators": dict(operators.most_common()),
        "weights": _weights(message for message in messages if isinstance(message, onnx.TensorProto)),
    }


def _port(info: Any) -> Report:
    from onnxjit.model.ports import type_string
    from onnxjit.model.protobuf import text

    tensor = info.type.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else text(dim.dim_param) or None for dim in tensor.shape.dim]
    return {
        "name": text(info.name),
        "type": type_string(info.type),
        "shape": shape if tensor.HasField("shape") else None,
    }


def _weights(tensors: Iterable[Any]) -> list[Report]:
    """Totals for each element type."""
    elements = {element.code: element for element in dtypes.ELEMENTS}
    totals: dict[int, Counter[str]] = {}
    for tensor in tensors:
        if element := elements.get(tensor.data_type):
            count = math.prod(tensor.dims)
            size = sum(map(len, tensor.string_data)) or (count * element.bits + 7) // 8
            totals.setdefault(element.code, Counter()).update(tensors=1, elements=count, bytes=size)
    weights: list[Report] = [{"type": elements[code].onnx_name, **total} for code, total in totals.items()]
    return sorted(weights, key=lambda total: -total["bytes"])


def _show(report: Report) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    display.line(f"Made by {report['producer'] or 'an unnamed tool'}; IR version {report['ir_version']}; {opsets}")
    display.line("")
    for heading, ports in (("Input", report["inputs"]), ("Output", report["outputs"])):
        display.table([heading, "Type", "Shape"], ([x["name"], x["type"], _shape(x["shape"])] for x in ports))
    display.table(["Operator", ">Nodes"], report["operators"].items())
    display.table(
        ["Weights", ">Tensors", ">Elements", ">Size"],
        ([x["type"], x["tensors"], f"{x['elements']:,}", display.size(x["bytes"])] for x in report["weights"]),
    )
    if report["will_run"]:
        display.line("The model is valid, and onnxjit has all of its operators.")


def _shape(shape: list[int | str | None] | None) -> str:
    return "" if shape is None else f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"
