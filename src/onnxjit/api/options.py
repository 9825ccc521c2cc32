"""`SessionOptions` and `RunOptions`, and what they mean to the engine."""

import enum
import operator
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxjit import errors
from onnxjit.api.devices import OrtEpDevice, first_of_one_provider
from onnxjit.api.misuse import Misuse
from onnxjit.providers import registry
from onnxjit.settings import Control, Settings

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


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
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
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list, init=False)

    def add_provider(self, provider_name: str, options: Mapping[str, str]) -> None:
        """Ask for a provider, for sessions that are not given any. Earlier ones are preferred."""
        if provider_name not in registry.known():
            raise errors.InvalidArgument(f"there is no provider {provider_name!r}, only {registry.known()}")
        self._providers.append((provider_name, dict(options)))

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> None:
        """As `add_provider`, on the first of these devices from `get_ep_devices`."""
        device = first_of_one_provider(ep_devices)
        self.add_provider(device.ep_name, {**options, **device.selection})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_session_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _get_entry(self._config, key)

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fix the size of every dim of this name, so that kernels can be specialised on it."""
        if operator.index(dim_value) < 0:
            raise errors.InvalidArgument(f"the dim {dim_name!r} cannot have the size {dim_value}")
        self._fixed_dims[dim_name] = operator.index(dim_value)

    def register_custom_ops_library(self, library_name: str) -> None:
        raise errors.NotImplemented(
            f"cannot load {library_name}: operator libraries are not supported; use onnxjit.register_operator"
        )


@dataclass(eq=False)
class RunOptions(_Checked, Control):
    """Choices for one run. Setting `terminate`, from any thread, stops the runs that were given this object."""

    # These are kept, but mean nothing here.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _config: dict[str, str] = field(default_factory=dict, init=False)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def add_run_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _get_entry(self._config, key)


def _add_entry(config: dict[str, str], key: str, value: str) -> None:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise TypeError(f"a config entry is two strings, not {key!r} and {value!r}")
    config[key] = value


def _get_entry(config: dict[str, str], key: str) -> str:
    if key not in config:
        raise Misuse(f"there is no config entry {key!r}")
    return config[key]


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
        threads=max(options.intra_op_num_threads, 0),
        fixed_dims=tuple(sorted(options._fixed_dims.items())),
        target=options._config.get(TARGET) or None,
        logits=options._config.get(LOGITS),
        precompiled=precompiled_folder(options),
        log_severity=options.log_severity_level,
    )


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
