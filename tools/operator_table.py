"""Write docs/operators.md from the definitions of the operators: `python tools/operator_table.py`."""

import dis
import functools
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

import onnxjit.ops.catalogue  # noqa: F401 (defines the operators)
from onnxjit.compiler.cpu import lower
from onnxjit.compiler.cpu.lowering import LOWERINGS
from onnxjit.compiler.plan.control import CONTROL
from onnxjit.graph.operator import CUSTOM, OPERATORS
from onnxjit.model.upgrade.rewrite import retired_operators
from onnxjit.passes.decompose import DECOMPOSITIONS

lower.register()

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

_KERNEL, _EXPANDED, _MIXED, _CONTROL, _SUBGRAPH, _NUMPY, _UPGRADED = _WAYS = (
    "Kernel",
    "Expanded",
    "Expanded or NumPy",
    "Control flow",
    "Subgraph",
    "NumPy",
    "Upgraded",
)

_INTRODUCTION = f"""\
# Operators

`python tools/operator_table.py` generates this page from the code. It shows how each operator runs on the CPU.
Each is defined in its newest form, and nodes of older opsets are upgraded to that when a model is loaded.

| Way | Meaning |
|---|---|
| {_KERNEL} | Generated machine code. |
| {_EXPANDED} | Rewritten into operators that have kernels, which then fuse, or worked out before the run. |
| {_MIXED} | The same for some attributes and operands. With others, all or part of it runs in NumPy. |
| {_CONTROL} | Generated code drives a subgraph, which is compiled. |
| {_SUBGRAPH} | Python drives a subgraph, which is compiled. |
| {_NUMPY} | Evaluated by NumPy, between the compiled parts of the graph. |
| {_UPGRADED} | Removed from ONNX, and replaced on loading by current operators. |

`Constant` nodes become weights. NumPy takes over for strings and complex128, and for these forms:

| Operator | What NumPy does |
|---|---|
| Cast, QuantizeLinear | Results that are floats of under 16 bits, and casts from float64 to 16 bits |
| DFT, STFT | A length that is open, or has a prime factor above 13, unless the signal is real and at most 512 long. \
Also an inverse with a fixed result of up to 256 numbers. |
| Det, Inverse | Matrices of over 32 rows |
| The random operators | It draws a node's key, from which a kernel makes the elements. Multinomial with over 64 \
samples, and Dropout in training with a seed or with fed settings, are NumPy's throughout. |
| Unique | Along an `axis` |
| Col2Im, ConvTranspose | Col2Im with both a stride and a dilation, and ConvTranspose with a dilation and fed weights |
| MatMulNBits | Fed weights |
| Range | Floats whose number depends on data |
| ScatterElements, ScatterND | The reduction `mean` |
| The sequence operators | All but a sequence that is only appended to and then joined, which grows in generated code |

`make bench-operators` times each operator beside onnxruntime.
"""

_NOTES = """\
## Where implementations differ

[Moving from onnxruntime](migrating.md#odd-nodes) lists the odd nodes that are accepted, and the results that differ.

| Operator | What onnxjit does |
|---|---|
| Integer products and convolutions | They are exact. onnxruntime's can saturate on x86 processors without VNNI. |
| float16 and bfloat16 | On the CPU, what is computed stays in float32. It is rounded at a Cast that the model \
has, in a key or value that is an output, in what a Loop or Scan carries or collects, and at the outputs. |
| Sums | Long reductions and products add blocks with compensation, and CumSum keeps its total in float64. |
| AveragePool | Unless the window is dilated, a tap that `ceil_mode` puts beyond the pads does not count as \
padding, as in onnxruntime. |
| RNN, GRU, LSTM | As in onnxruntime, a sequence of length zero ends in a state of zeros. |
| STFT | It returns the true values. One rewrite changes the phase that vocoders take of them: see \
[The phase of a spectrum](migrating.md#the-phase-of-a-spectrum). |
| Cast | A float that is out of an integer type's range saturates, and NaN becomes 0. Integers of under a byte \
wrap, as ONNX's tests expect. |
| ZipMap | As in onnxruntime, maps are ordered by key. |
| Classifiers | As in onnxruntime, no softmax is taken of a single score, nor by a regressor. |
| com.microsoft.RotaryEmbedding | As in onnxruntime, `scale` has no effect. |
| com.microsoft.MoE, QMoE | Only the chosen experts are read. QMoE takes integers of 2, 3, 4 or 8 bits, and needs \
its weights in the model to run natively. |
| com.microsoft.GroupQueryAttention | A cache holds floats, int8, or 4-bit codes. 8-bit floats are refused. |
| com.microsoft.LinearAttention, CausalConvWithState, WhisperBeamSearch | What onnxruntime has only on GPUs is \
refused: `state_window`, slices of the channels, and the output `cross_qk`. |
| com.microsoft.Sampling | A seed gives the tokens that onnxruntime gives on Linux. |

## Credit

`src/onnxjit/ops/gguf/codebooks.npz` holds the tables that define GGUF's codebook formats. They are the ggml
authors', under the MIT licence in `codebooks.LICENSE` beside it.
"""


def _mentions(code: CodeType) -> Iterator[str]:
    """The names and strings in a function and those nested in it."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _mentions(instruction.argval)
        elif isinstance(instruction.argval, str):
            yield instruction.argval


def _emitted(expansion: object) -> set[str]:
    """Every operator that an expansion's code, or any code of ours that it can reach, names."""
    names: set[str] = set()
    seen: dict[int, object] = {}
    waiting = [expansion]
    while waiting:
        found = waiting.pop()
        if id(found) in seen:
            continue
        seen[id(found)] = found
        is_ours = str(getattr(found, "__module__", "")).startswith("onnxjit.ops")
        if isinstance(found, str):
            names.add(found)
        elif isinstance(found, functools.partial):
            waiting += [found.func, *found.args]
        elif isinstance(found, dict):
            waiting += found.values()
        elif is_ours and inspect.isclass(found):
            waiting += vars(found).values()
        elif is_ours and inspect.isfunction(found):
            mentioned = set(_mentions(found.__code__))
            names |= mentioned
            waiting += [found.__globals__[name] for name in mentioned if name in found.__globals__]
            waiting += [cell.cell_contents for cell in found.__closure__ or ()]
    return names & OPERATORS.keys()


def _is_compiled(op: str, expanding: frozenset[str] = frozenset()) -> bool:
    """Whether nothing that this operator may turn into is left to NumPy."""
    operator = OPERATORS[op]
    if op in LOWERINGS:
        return True
    if operator.expansion is None or "None" in str(inspect.signature(operator.expansion).return_annotation):
        return False
    expanding |= {op}
    return all(_is_compiled(part, expanding) for part in _emitted(operator.expansion) - expanding)


def way_of(op: str) -> str:
    if op not in OPERATORS:
        return _UPGRADED
    operator = OPERATORS[op]
    if op in LOWERINGS:
        return _KERNEL
    if op in CONTROL or op == "Scan":
        return _CONTROL
    if op in DECOMPOSITIONS:
        return _MIXED if op == "Unique" else _EXPANDED
    if operator.expansion is not None:
        return _EXPANDED if _is_compiled(op) else _MIXED
    return _SUBGRAPH if {"body", "then_branch", "decoder"} & operator.signature.parameters.keys() else _NUMPY


def page() -> str:
    domains: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for op in sorted((OPERATORS.keys() - CUSTOM) | retired_operators()):
        domain, _, name = op.rpartition(".")
        if domain != "onnxjit":  # these are internal
            domains[domain or "ai.onnx"][way_of(op)].append(name)
    sections = []
    for domain, ways in sorted(domains.items()):
        lists = [
            textwrap.fill(f"**{way}** ({len(ways[way])}): {', '.join(ways[way])}", 116) for way in _WAYS if way in ways
        ]
        sections.append("\n\n".join([f"## {domain}", *lists]) + "\n")
    return "\n".join([_INTRODUCTION, *sections, _NOTES])


if __name__ == "__main__":
    PAGE.write_text(page())
