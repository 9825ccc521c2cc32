"""How the time to load and compile grows with a graph.

python -m benchmarks.scaling [SHAPE ...] [--nodes 6000 60000]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node

WIDTH = 8
WEIGHTS = {"w": np.eye(WIDTH, dtype=np.float32), "half": np.float32(0.5), "row": np.int64([1, WIDTH])}
UNARY = ("Abs", "Neg", "Relu", "Floor", "Ceil", "Sign")

# A block leads from one named value to another. It is told its number, and may use `y` as a prefix for names.
Block = Callable[[int, str, str], Iterator[NodeProto]]


def chain(number: int, x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("Mul", [x, "half"], [f"{y}.a"])
    yield make_node("Tanh", [f"{y}.a"], [f"{y}.b"])
    yield make_node("Add", [f"{y}.b", x], [y])


def layers(number: int, x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("MatMul", [x, "w"], [f"{y}.a"])
    yield make_node("Add", [f"{y}.a", "half"], [f"{y}.b"])
    yield make_node("Relu", [f"{y}.b"], [y])


def wide(number: int, x: str, y: str) -> Iterator[NodeProto]:
    """Branches that all start at the input and are all outputs."""
    yield make_node("Constant", [], [f"{y}.a"], value_float=number + 2.0)
    yield make_node("Add", ["x", f"{y}.a"], [f"{y}.b"])
    yield make_node("MatMul", [f"{y}.b", "w"], [y])


def numpy_steps(number: int, x: str, y: str) -> Iterator[NodeProto]:
    """No kernel takes 8-bit floats."""
    yield make_node("Cast", [x], [f"{y}.a"], to=TensorProto.FLOAT8E4M3FN)
    yield make_node("Cast", [f"{y}.a"], [f"{y}.b"], to=TensorProto.FLOAT)
    yield make_node("Add", [f"{y}.b", "half"], [y])


def regions(number: int, x: str, y: str) -> Iterator[NodeProto]:
    """Each block's shapes depend on the data of the one before."""
    yield make_node("Abs", [x], [f"{y}.a"])
    yield make_node("NonZero", [f"{y}.a"], [f"{y}.b"])
    yield make_node("Cast", [f"{y}.b"], [f"{y}.c"], to=TensorProto.FLOAT)
    yield make_node("ReduceMean", [f"{y}.c"], [f"{y}.d"])
    yield make_node("Add", [f"{y}.d", "x"], [f"{y}.e"])
    yield make_node("Reshape", [f"{y}.e", "row"], [y])


def distinct_kernels(number: int, x: str, y: str) -> Iterator[NodeProto]:
    """The block's number, in base six, chooses the operators that are fused after a product."""
    yield make_node("MatMul", [x, "w"], [f"{y}.0"])
    for place in range(5):
        yield make_node(UNARY[number // 6**place % 6], [f"{y}.{place}"], [f"{y}.{place + 1}"])
    yield make_node("Add", [f"{y}.5", x], [f"{y}.6"])
    yield make_node("Tanh", [f"{y}.6"], [y])


SHAPES: dict[str, Block] = {f.__name__: f for f in (chain, layers, wide, numpy_steps, regions, distinct_kernels)}


def build(block: Block, count: int) -> bytes:
    nodes, names = [], ["x"]
    while len(nodes) < count:
        nodes += block(len(names), names[-1], f"v{len(names)}")
        names.append(f"v{len(names)}")
    outputs = names[1:] if block is wide else names[-1:]
    graph = helper.make_graph(
        nodes,
        block.__name__,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", WIDTH])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", WIDTH]) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in WEIGHTS.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def measure(shape: str, count: int) -> list[float]:
    """Seconds of processor time to load, to compile and run, and to run again."""
    import onnxjit

    feed = {"x": np.ones((1, WIDTH), np.float32)}
    options = onnxjit.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as os.environ["ONNXJIT_CACHE_DIR"]:
        onnxjit.InferenceSession(build(chain, 1), options).run(None, feed)  # imports are not timed
        model = build(SHAPES[shape], count)
        marks = [time.process_time()]
        session = onnxjit.InferenceSession(model, options)
        marks.append(time.process_time())
        for _ in range(2):
            session.run(None, feed)
            marks.append(time.process_time())
    return np.diff(marks).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="Time loading and compiling graphs of several sizes.")
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(SHAPES)} (default: all)")
    parser.add_argument("--nodes", nargs="+", type=int, default=[6000, 60000])
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - SHAPES.keys():
        parser.error(f"there is no shape {unknown.pop()}")
    print("| Graph | Nodes | Load, s | First run, s | Next run, s |\n|---|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for shape in arguments.shapes or SHAPES:
            for count in arguments.nodes:
                load, first, again = fresh_process.submit(measure, shape, count).result()
                print(f"| {shape} | {count:,} | {load:.1f} | {first:.1f} | {again:.3f} |", flush=True)


if __name__ == "__main__":
    main()
