"""`SessionOptions` and `RunOptions`, and what they mean to the engine."""

import operator
import os
import posixpath
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit import errors
from onnxjit.api import environment
from onnxjit.api.enumeration import Enumeration
from onnxjit.api.misuse import SEE_MIGRATING, Misuse
from onnxjit.api.values import OrtValue, unpacked_dtype
from onnxjit.providers import registry
from onnxjit.settings import Control, GivenWeight, Settings

if TYPE_CHECKING:
    from onnxjit.api.adapters import LoraAdapter
    from onnxjit.api.devices import OrtEpDevice

DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
TARGET = "onnxjit.target"
CACHE = "onnxjit.cache"
PRECOMPILED = "onnxjit.precompiled"
LOGITS = "onnxjit.genai.logits"

# onnxruntime's optimisers that are one of our rules.
_RULE_NAMES = {"ConstantFolding": "fold_constants", "CommonSubexpressionElimination": "merge_common_subexpressions"}
# What can be switched off in lowering.
_METHODS = ("chain", "fuse", "planar", "winograd")


class GraphOptimizationLevel(Enumeration):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(Enumeration):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(Enumeration):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Checked:
    """A dataclass that refuses a misspelt option, or a value of another type than the option's default."""

    def __setattr__(self, name: str, value: Any) -> None:
        declared = getattr(self, "__dataclass_fields__", {}).get(name)
        if declared is None:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        try:
            super().__setattr__(name, _like(declared.default, value))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be {type(declared.default).__name__}, not {value!r}") from None


def _like(default: object, value: Any) -> Any:
    if isinstance(default, str):
        return os.fsdecode(value)
    if isinstance(default, bool) and not isinstance(value, str):
        return bool(value)
    if isinstance(default, int):
        return type(default)(operator.index(value))
    return value


class _Borrowed:
    """Memory that its owner may still change. A copy of the options holds the bytes that it had then."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._array.tobytes(),)


@dataclass(eq=False)
class SessionOptions(_Checked):
    """Choices for a whole session, which takes a copy of them when it is made."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1

    # These are kept, but mean nothing here.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_verbosity_level: int = 0
    logid: str = ""

    _config: dict[str, str] = field(default_factory=dict, init=False)
    _fixed_dims: dict[str, int] = field(default_factory=dict, init=False)
    _denoted_dims: dict[str, int] = field(default_factory=dict, init=False)
    _libraries: list[str] = field(default_factory=list, init=False)
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list, init=False)
    _policy: Any = field(default=None, init=False)
    _weights: dict[str, GivenWeight] = field(default_factory=dict, init=False)
    _files: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _is_load_cancelled: bool = field(default=False, init=False)

    def add_provider(self, provider_name: str, options: Mapping[str, str]) -> None:
        """Ask for a provider, for sessions that are not given any. Earlier ones are preferred."""
        if provider_name not in registry.known():
            raise errors.InvalidArgument(f"there is no provider {provider_name!r}, only {registry.known()}")
        self._providers.append((provider_name, dict(options)))

    def add_provider_for_devices(self, ep_devices: Sequence["OrtEpDevice"], options: Mapping[str, str]) -> None:
        """As `add_provider`, on the first of these devices from `get_ep_devices`."""
        from onnxjit.api.devices import first_of_one_provider

        device = first_of_one_provider(ep_devices)
        self.add_provider(device.ep_name, {**options, **device.selection})

    def set_provider_selection_policy(self, policy: int) -> None:
        """Choose among `get_ep_devices` by an `OrtExecutionProviderDevicePolicy`."""
        self._policy = operator.index(policy)

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Sequence["OrtEpDevice"]]) -> None:
        """Choose by calling `delegate(ep_devices, model_metadata, runtime_metadata, max_selections)`."""
        if not callable(delegate):
            raise TypeError(f"a selection delegate must be callable, not {delegate!r}")
        self._policy = lambda *arguments: delegate(*arguments)  # so that a method's object is not copied with these

    def has_providers(self) -> bool:
        return bool(self._providers) or self._policy is not None

    def set_ep_context_data_read_func(self, *arguments: Any) -> None:
        raise errors.NotImplemented(f"onnxjit does not load a provider's saved context; {SEE_MIGRATING}")

    def clear_ep_context_data_read_func(self) -> None:
        """No effect."""

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        self._is_load_cancelled = cancel

    def add_session_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _get_entry(self, key)

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fix the size of every dim of this name, so that kernels can be specialised on it."""
        self._fixed_dims[dim_name] = _size(dim_name, dim_value)

    def add_free_dimension_override_by_denotation(self, dim_denotation: str, dim_value: int) -> None:
        """Likewise for the inputs' dims that have this denotation, such as "DATA_BATCH"."""
        self._denoted_dims[dim_denotation.lower()] = _size(dim_denotation, dim_value)

    def add_initializer(self, name: str, ortvalue: OrtValue) -> None:
        """Replace the initializer of this name, in any model that has one."""
        self._add_weight(name, ortvalue, is_required=False)

    def add_external_initializers(self, names: Sequence[str], ortvalues: Sequence[OrtValue]) -> None:
        """Replace initializers that the model must have. The files that it names for them are not opened."""
        _require_one_each(names, ortvalues)
        for name, value in zip(names, ortvalues, strict=True):
            self._add_weight(name, value, is_required=True)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the contents of files of external weights, by the locations that the model has for them."""
        _require_one_each(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            data = np.frombuffer(buffer, np.uint8)
            if not 0 <= length <= data.size:
                raise Misuse(f"the buffer for {name!r} holds {data.size} bytes, not {length}")
            self._add_file(name, buffer[:length] if isinstance(buffer, bytes) else _Borrowed(data[:length]))

    def _add_weight(self, name: str, value: OrtValue, *, is_required: bool) -> None:
        if not isinstance(value, OrtValue):
            raise Misuse(f"the initializer {name!r} must be an OrtValue, not {type(value).__name__}")
        if name in self._weights:
            raise Misuse(f"the initializer {name!r} has already been added")
        array, location = value.numpy().view(), f"onnxjit.given.{len(self._weights)}"
        weight = GivenWeight(name, unpacked_dtype(array.dtype).name, array.shape, location, is_required)
        self._add_file(location, _Borrowed(array))
        self._weights[name] = weight

    def _add_file(self, location: str, contents: bytes | _Borrowed) -> None:
        if location in self._files:
            raise Misuse(f"the file {location!r} has already been added")
        self._files[location] = contents

    def register_custom_ops_library(self, library_name: str) -> None:
        """Let these options' sessions use the operators of a library that was built for onnxruntime."""
        self._libraries.append(str(_load_library(library_name, again=True).path))


@dataclass(eq=False)
class RunOptions(_Checked, Control):
    """Choices for one run. Setting `terminate`, from any thread, stops the runs that were given this object."""

    # These are kept, but mean nothing here.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _config: dict[str, str] = field(default_factory=dict, init=False)
    _adapted: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def add_active_adapter(self, adapter: "LoraAdapter") -> None:
        """Feed its parameters to the runs that are given these options."""
        if shared := sorted(self._adapted.keys() & adapter.parameters.keys()):
            raise Misuse(f"another active adapter already gives {shared}")
        self._adapted |= adapter.parameters

    def add_run_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _get_entry(self, key)


def _size(dim: str, size: int) -> int:
    if operator.index(size) < 0:
        raise errors.InvalidArgument(f"the dim {dim!r} cannot have the size {size}")
    return operator.index(size)


def _require_one_each(names: Sequence[str], *others: Sequence[Any]) -> None:
    if isinstance(names, str) or any(len(other) != len(names) for other in others):
        raise Misuse("the names and their values must be lists of one length")


def _add_entry(config: dict[str, str], key: str, value: str) -> None:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise TypeError(f"a config entry is two strings, not {key!r} and {value!r}")
    config[key] = value


def _get_entry(options: SessionOptions | RunOptions, key: str) -> str:
    if key not in options._config:
        raise Misuse(f"{type(options).__name__} does not have configuration with key: {key}")
    return options._config[key]


def engine_settings(
    options: SessionOptions, providers: Mapping[str, Mapping[str, str]], disabled_optimizers: Iterable[str]
) -> Settings:
    disabled = [*disabled_optimizers, *re.findall(r"[^,;\s]+", options._config.get(DISABLED_OPTIMIZERS, ""))]
    _warn_of_unknown_rules(disabled)
    return Settings(
        optimise=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        disabled_rules=frozenset(_RULE_NAMES.get(name, name) for name in disabled),
        providers=tuple(providers),
        provider_options=tuple((name, *item) for name, given in providers.items() for item in sorted(given.items())),
        cpu_fallback=allows_cpu_fallback(options),
        threads=max(options.intra_op_num_threads, 0) or environment.default_threads,
        fixed_dims=tuple(sorted(options._fixed_dims.items())),
        denoted_dims=tuple(sorted(options._denoted_dims.items())),
        given_weights=tuple(options._weights.values()),
        libraries=tuple(_load_library(path).digest for path in options._libraries),
        target=options._config.get(TARGET) or None,
        logits=options._config.get(LOGITS),
        precompiled=precompiled_folder(options),
        log_severity=options.log_severity_level,
    )


def unused_weights(options: SessionOptions, external_files: Iterable[str]) -> list[str]:
    """The initializers and files from memory that a model with these files does not read."""
    names = {weight.location: weight.name for weight in options._weights.values()}
    read = set(map(posixpath.normpath, external_files))
    return [names.get(location, location) for location in options._files if posixpath.normpath(location) not in read]


def _load_library(path: str, *, again: bool = False) -> Any:
    from onnxjit.providers.plugin import operator_library

    return operator_library.load(path, again=again)


def _warn_of_unknown_rules(names: Sequence[str]) -> None:
    if not set(names) - _RULE_NAMES.keys():
        return
    from onnxjit.passes.optimise import rule_names

    known = [*rule_names(), *_METHODS, *_RULE_NAMES]
    for name in sorted(set(names).difference(known)):
        import difflib

        meant = difflib.get_close_matches(name, known, 1, cutoff=0.8)
        # onnxruntime's other optimisers, such as GeluFusion, have nothing to switch off here.
        if meant or not re.fullmatch("[A-Z][A-Za-z0-9]*", name):
            hint = f"; did you mean {meant[0]!r}?" if meant else ""
            warnings.warn(f"there is no rewrite {name!r} to disable{hint}", stacklevel=2)


def allows_cache(options: SessionOptions) -> bool:
    return options._config.get(CACHE) != "0"


def precompiled_folder(options: SessionOptions) -> str | None:
    return options._config.get(PRECOMPILED, os.environ.get("ONNXJIT_PRECOMPILED")) or None


def allows_cpu_fallback(options: SessionOptions) -> bool:
    return options._config.get(NO_CPU_FALLBACK) != "1"


def provider_config(options: SessionOptions, provider: str) -> dict[str, str]:
    """A provider's options from config entries such as `ep.qnnexecutionprovider.soc_model`."""
    prefix = f"ep.{provider.lower()}."
    return {key.removeprefix(prefix): value for key, value in options._config.items() if key.startswith(prefix)}


def weights_folder(options: SessionOptions) -> str | None:
    return options._config.get(WEIGHTS_FOLDER) or None
