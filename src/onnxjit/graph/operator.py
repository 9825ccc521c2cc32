"""How an operator is defined. The definitions themselves are in `onnxjit.ops`.

Inputs are positional parameters (an optional one defaults to `None`) and attributes are
keyword-only ones, with ONNX's names and defaults. A parameter called `outputs` receives the
number of outputs that the node has. Several results are returned as a tuple; a list is a sequence.
A function rejects its operands by raising `ValueError`; the caller adds the node and the shapes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol, TypeVar

from onnxjit.errors import NodeFailure
from onnxjit.graph.ir import Declared, Node, Value, failure

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type[Any])

OPERATORS: dict[str, Operator] = {}
# The names of those that users have added.
CUSTOM: set[str] = set()

# What NumPy and plain Python raise on operands that do not fit.
REJECTIONS = (ValueError, IndexError, TypeError, KeyError, ArithmeticError, MemoryError)


class Subgraph(Protocol):
    """A graph attribute as an evaluation sees it, with its outer-scope values already bound."""

    @property
    def declared_inputs(self) -> list[tuple[str, Declared]]:
        """With their names."""

    @property
    def declared_outputs(self) -> list[Declared]: ...

    def output_types(self, *inputs: Any) -> list[Declared | None]:
        """What it would give for these inputs, as far as that can be told without running it."""

    def offer(self, buffers: Mapping[int, Any]) -> None:
        """Later calls may write an output to the buffer for its position, which may be one of their inputs."""

    def __call__(self, *inputs: Any) -> list[Any]: ...


@dataclass(eq=False)
class Operator:
    name: str
    # Arrays to arrays, in NumPy. Without it, the expansion is evaluated.
    evaluation: Callable[..., Any] | None = None
    # Attributes to an object whose `run` is the evaluation. See `prepared`.
    preparation: Callable[..., Any] | None = None
    # Values to `TensorType`s. Without it or an expansion, types are read off the results, which ends a region.
    rule: Callable[..., Any] | None = None
    # A builder and values to values, in terms of other operators. It may return None to keep the node.
    expansion: Callable[..., Any] | None = None
    # Object arrays of dims to the same, for integer operators that shapes are computed with.
    dim_evaluation: Callable[..., Any] | None = None
    # Whether that evaluation compares dims. It then runs only on demand, since comparisons add guards.
    compares_dims: bool = False
    # Which inputs have their elements only moved, so that the evaluation itself works on dims.
    moves: Literal["first", "all"] | None = None
    # Each output element depends on the same element of the inputs, broadcast together.
    elementwise: bool = False
    # False for results that differ from run to run: such nodes are never folded or merged.
    pure: bool = True
    # False where kernels want the operands more than the result, as with quantised weights.
    foldable: bool = True
    # Why Python runs it, where its operands and results do not show that.
    reason: str = ""

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        assert self.evaluation is not None
        return self.evaluation(*inputs, **attributes)

    def infer(self, rule: Function) -> Function:
        self.rule = rule
        return rule

    def expand(self, expansion: Function) -> Function:
        self.expansion = expansion
        return expansion

    def on_dims(self, evaluation: Function) -> Function:
        self.dim_evaluation = evaluation
        return evaluation

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The inputs and attributes."""
        if self.evaluation is not None:
            return inspect.signature(self.evaluation)
        assert self.expansion is not None
        return inspect.signature(functools.partial(self.expansion, None))

    @functools.cached_property
    def _keywords(self) -> dict[str, Any]:
        return {p.name: p.default for p in self.signature.parameters.values() if p.kind is p.KEYWORD_ONLY}

    def complete(self, attributes: Mapping[str, Any], outputs: int) -> dict[str, Any]:
        """The attributes with their defaults. Every function of the operator is called with all of them."""
        completed = {name: value for name, value in self._keywords.items() if value is not inspect.Parameter.empty}
        completed.update(attributes)
        if "outputs" in self._keywords:
            completed["outputs"] = outputs
        return completed


def define(name: str, **traits: Any) -> Operator:
    if name in OPERATORS:
        raise ValueError(f"the operator {name} is already defined")
    OPERATORS[name] = Operator(name, **traits)
    return OPERATORS[name]


def operator(name: str, **traits: Any) -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator by its NumPy evaluation."""
    return lambda evaluation: define(name, evaluation=evaluation, **traits)


def prepared(name: str, **traits: Any) -> Callable[[Class], Class]:
    """Define an operator by a class, for one that Python runs on every request.

    The constructor takes the attributes and builds its tables, once for a node. The method `run` takes the inputs.
    It may be called from several threads at once, and its results share no memory with anything.
    """

    def declare(kind: Class) -> Class:
        def evaluation(*inputs: Any, **attributes: Any) -> Any:
            return kind(**attributes).run(*inputs)

        _, *operands = inspect.signature(kind.run).parameters.values()
        keywords = inspect.signature(kind).parameters.values() if "__init__" in vars(kind) else ()
        vars(evaluation)["__signature__"] = inspect.Signature([*operands, *keywords])
        define(name, evaluation=evaluation, preparation=kind, **traits)
        return kind

    return declare


def composite(name: str, **traits: Any) -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator by its expansion alone."""
    return lambda expansion: define(name, expansion=expansion, **traits)


def follows_from(node: Node, is_known: Callable[[Value], bool]) -> bool:
    """Whether known values alone decide a node's results."""
    return all(map(is_known, node.reads())) and OPERATORS[node.op].pure and not node.subgraphs()


def blame(label: str, operands: Sequence[Any], error: Exception) -> NoReturn:
    """Raise what an evaluation raised: as a failure that names the node, if the operands were the cause."""
    if isinstance(error, REJECTIONS):
        raise NodeFailure(failure(label, operands, error)) from error
    # Operators on tensors ask their operands for a type or a shape without testing what they are.
    if isinstance(error, AttributeError):
        is_absent = error.obj is None and any(operand is None for operand in operands)
        if is_absent or isinstance(error.obj, list | dict):
            raise NodeFailure(failure(label, operands, "an operand is not a tensor")) from error
    raise error


def require(condition: object, cause: str) -> None:
    if not condition:
        raise ValueError(cause)
