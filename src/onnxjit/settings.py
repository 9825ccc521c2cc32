"""What a caller chooses: `Settings` for a whole session, and a `Control` for one run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from onnxjit.codegen.processors import Processor

# What a decoder gains if `Settings.logits` is set: an input, and a key of its metadata that lists inputs as JSON.
POSITIONS, BUFFERED_INPUTS = "onnxjit.positions", "onnxjit.buffered_inputs"


class GivenWeight(NamedTuple):
    """An initializer whose elements the caller gives, in a file of external weights that is held in memory."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    location: str
    is_required: bool  # whether a model that has no such initializer is refused


@dataclass(frozen=True)
class Settings:
    optimise: bool = True  # False turns off every optional rewrite, and fusion
    disabled_rules: frozenset[str] = frozenset()
    providers: tuple[str, ...] = ("CPUExecutionProvider",)
    provider_options: tuple[tuple[str, str, str], ...] = ()  # a provider, a key and its value
    cpu_fallback: bool = True  # whether the CPU may run what the other providers decline
    threads: int = 0  # 0: as many as this process may use
    fixed_dims: tuple[tuple[str, int], ...] = ()  # sizes for the inputs' named dims
    denoted_dims: tuple[tuple[str, int], ...] = ()  # the same by their denotations, in lower case
    given_weights: tuple[GivenWeight, ...] = ()
    libraries: tuple[str, ...] = ()  # the digests of operator libraries that are loaded
    target: str | None = None  # a name from `codegen.targets`; None: the processor's best
    processor: "Processor | None" = None  # what the code is for; None: this machine
    checked: bool = False  # whether kernels test every access against its buffer
    logits: str | None = None  # the output of a decoder that is to be fitted to text generation
    precompiled: str | None = None  # a folder of plans to trust
    log_severity: int = -1

    def allows(self, name: str) -> bool:
        """Whether an optional rewrite or method is switched on."""
        return self.optimise and name not in self.disabled_rules


class StepEvent(NamedTuple):
    """One executed step of a profiled run."""

    kernel: str  # "numpy" for a step that NumPy evaluates
    provider: str
    nodes: list[str]  # the labels of the model's nodes that it computes
    start: float  # time.perf_counter()
    seconds: float
    multiply_adds: int
    reason: str = ""  # why a step of NumPy's is not generated code


@dataclass
class Control:
    terminate: bool = False  # may be set from another thread
    observe: Callable[[StepEvent], Any] | None = None
