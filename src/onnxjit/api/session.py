"""`InferenceSession`: a model that is ready to run."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxjit import collector, forking, log
from onnxjit.api.binding import IOBinding
from onnxjit.api.feeds import FeedReader
from onnxjit.api.metadata import ModelMetadata, NodeArg
from onnxjit.api.misuse import Misuse
from onnxjit.api.options import (
    RunOptions,
    SessionOptions,
    allows_cache,
    allows_cpu_fallback,
    engine_settings,
    precompiled_folder,
    unused_weights,
    weights_folder,
)
from onnxjit.api.providers import CPU, Choice, ProviderOptions, Providers, choose_providers, refuse_unknown_providers
from onnxjit.api.trace import Trace
from onnxjit.api.values import OrtValue
from onnxjit.errors import EPFail, Error, Fail, InvalidArgument, ModelLoadCanceled
from onnxjit.model.source import ModelSource

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from onnxjit.api.assignment import OrtEpAssignedSubgraph
    from onnxjit.api.devices import OrtEpDevice
    from onnxjit.api.handles import SessionHandle
    from onnxjit.api.memory import OrtDevice, OrtMemoryInfo
    from onnxjit.engine.offers import Offers

_KEYWORDS = {"enable_fallback", "disabled_optimizers", "read_config_from_model"}
# What a pickle leaves out. The rest, a subclass's attributes included, is enough to open the session again.
_PROCESS_STATE = ("_source", "_engine", "_feeds", "_outputs_meta", "_trace", "_unended_profile")


class InferenceSession:
    """The constructor validates the model, and the first run compiles it. Any number of threads may run it."""

    _trace: Trace | None
    _unended_profile: weakref.finalize[..., InferenceSession]

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"Unable to load from type {type(path_or_bytes).__name__!r}; give a path or bytes")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions, not {type(sess_options).__name__}")
        for keyword in sorted(kwargs.keys() - _KEYWORDS):
            hint = "; did you mean 'providers'?" if keyword.startswith("provider") else ""
            warnings.warn(f"InferenceSession ignores the unknown keyword {keyword!r}{hint}", stacklevel=2)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = copy.deepcopy(sess_options) if sess_options else SessionOptions()
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", True)))
        disabled = kwargs.get("disabled_optimizers") or ()
        self._disabled_optimizers = [disabled] if isinstance(disabled, str) else list(disabled)

        _stop_if_cancelled(sess_options)
        folder = weights_folder(self._sess_options)
        self._source = _source(path_or_bytes, folder, self._sess_options)
        # Absolute, for a pickle that is opened in another working directory.
        self._origin = (self._model_bytes or _absolute(self._model_path), _absolute(folder))
        reads_config = bool(int(kwargs.get("read_config_from_model", os.getenv("ORT_LOAD_CONFIG_FROM_MODEL") == "1")))
        if reads_config or self._sess_options._policy is not None:
            self._adapt_options(reads_config)
        self._open(choose_providers(providers, provider_options, self._sess_options))
        _stop_if_cancelled(sess_options)
        if unused := unused_weights(self._sess_options, self._engine.manifest.external_files):
            warnings.warn(f"the options give the weights {unused}, which this model does not have", stacklevel=2)
        if self._sess_options.optimized_model_filepath:
            from onnxjit.api.saving import save_model

            save_model(self._source, self._engine.manifest.external_files, self._sess_options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them if `output_names` is None or empty."""
        positions = self._positions(output_names) if output_names else None
        inputs, overrides = self._feeds.read(input_feed if run_options is None else _adapted(input_feed, run_options))
        try:
            if (trace := self._trace) is None:
                outputs = self._engine.run(inputs, overrides, run_options)
            else:
                with trace.span("model_run"):
                    outputs = self._engine.run(inputs, overrides, trace.watching(run_options))
        except EPFail as error:
            self._fall_back(error)
            return InferenceSession.run(self, output_names, input_feed, run_options)
        return outputs if positions is None else _select(outputs, positions)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        # Not `self.run`: a subclass may give that method another meaning.
        outputs = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        ports = self._engine.manifest.outputs
        positions = self._positions(output_names) if output_names else range(len(ports))
        return [OrtValue(output, ports[position].type) for output, position in zip(outputs, positions, strict=True)]

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        self._sess.run_with_ortvaluevector(run_options, feed_names, feeds, fetch_names, fetches, fetch_devices)

    def _run_bound(
        self, feed: Mapping[str, Any], kept: Sequence[int], offers: Offers | None, run_options: RunOptions | None
    ) -> list[Any]:
        """Every output. Those at the positions that are `kept` stay on the device that computes them."""
        inputs, overrides = self._feeds.read(feed if run_options is None else _adapted(feed, run_options))
        try:
            if (trace := self._trace) is None:
                return self._engine.run(inputs, overrides, run_options, kept, offers)
            with trace.span("model_run"):
                return self._engine.run(inputs, overrides, trace.watching(run_options), kept, offers)
        except EPFail as error:
            self._fall_back(error)
            return self._run_bound(feed, (), None, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`. No error reads as ""."""
        feed = dict(input_feed)
        self._feeds.read(_adapted(feed, run_options))  # a feed that does not fit is the caller's to hear of at once

        def run_and_report() -> None:
            try:
                outputs, failure = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error) or type(error).__name__
            callback(outputs, user_data, failure)

        # Asking for the result makes the executor log what the callback raises, which would otherwise be lost.
        _executor(os.getpid()).submit(run_and_report).add_done_callback(lambda done: done.result())

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._engine.manifest)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return _in_host_memory(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return _in_host_memory(self._outputs_meta)

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        from onnxjit.api.devices import get_ep_devices

        return get_ep_devices()[:1] * len(self._inputs_meta)

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._provider_options)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """Which nodes run on which provider, and why any were declined, for the inputs of the latest run."""
        from onnxjit.api.assignment import assignment

        return assignment(self._engine)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        refuse_unknown_providers(providers, provider_options)
        self._start_engine(choose_providers(providers, provider_options, self._sess_options))

    def get_tuning_results(self) -> list[dict[str, Any]]:
        return []

    def set_tuning_results(self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise Misuse("no provider of onnxjit takes tuning results")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """No effect: these only trade a provider's speed for power."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """No effect: a run always reads the buffers that are bound at the time."""

    def enable_fallback(self) -> None:
        """Move to the CPU when another provider fails. This is the default."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def end_profiling(self) -> str:
        """Stop profiling, and give the name of the file that the profile was written to, or "" if there is none."""
        trace, self._trace = self._trace, None
        if trace is None:
            return ""
        self._unended_profile.detach()
        return _write_profile(trace, self._sess_options.profile_file_prefix)

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    @property
    def _sess(self) -> SessionHandle:
        from onnxjit.api.handles import SessionHandle

        return vars(self)["_sess"] if "_sess" in vars(self) else SessionHandle.of(self)

    @_sess.setter
    def _sess(self, value: SessionHandle) -> None:
        vars(self)["_sess"] = value

    @_sess.deleter
    def _sess(self) -> None:
        """Programs do this to free the session's memory, which here goes with the session itself."""
        vars(self).pop("_sess", None)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _PROCESS_STATE}
        weights = self._engine.manifest.external_files
        return state | {"_fingerprint": (weights, _fingerprint(self._source, weights))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weights, fingerprint = vars(self).pop("_fingerprint")
        self._source = _source(*self._origin, self._sess_options)
        if _fingerprint(self._source, weights) != fingerprint:
            raise Fail(f"cannot restore the session: {self._source.name} or its weights changed after it was made")
        options = copy.copy(self._sess_options)
        options._providers = [x for x in self._provider_options.items() if x[0] != CPU or allows_cpu_fallback(options)]
        self._open(choose_providers(None, None, options))

    def _adapt_options(self, reads_config: bool) -> None:
        from onnxjit.api import adapting

        self._start_engine(Choice({CPU: {}}, []))  # only to describe the model
        options, manifest = self._sess_options, self._engine.manifest
        if reads_config:
            adapting.apply_stored_options(options, manifest.custom_metadata, self._source.name)
        if options._policy is not None:
            adapting.select_providers(options, manifest)

    def _open(self, providers: Choice) -> None:
        trace = Trace() if self._sess_options.enable_profiling else None
        with trace.span("session_initialization") if trace else contextlib.nullcontext():
            self._start_engine(providers)
        self._trace = trace
        self._profiling_start_time_ns = trace.start_time_ns if trace else 0
        if trace:
            # A profile that nobody ends is written when the session goes.
            prefix = os.path.join(os.getcwd(), self._sess_options.profile_file_prefix)
            self._unended_profile = weakref.finalize(self, _write_last_profile, trace, prefix)

    @forking.postponed()
    @collector.run_seldom()
    def _start_engine(self, providers: Choice) -> None:
        # Imported here, so that importing the package stays quick.
        from onnxjit.engine.engine import Engine

        settings = engine_settings(self._sess_options, providers.options, self._disabled_optimizers)
        self._engine = Engine(self._source, settings, providers.preferred)
        self._providers = list(providers.options)
        self._provider_options = providers.options
        manifest = self._engine.manifest
        self._feeds = FeedReader(manifest, takes_device_arrays=bool(providers.preferred))
        self._inputs_meta = [NodeArg(port) for port in manifest.inputs]
        self._outputs_meta = [
            NodeArg(port, functools.partial(self._engine.model.inferred_output, position))
            for position, port in enumerate(manifest.outputs)
        ]
        self._overridable_initializers = [NodeArg(port) for port in manifest.overridable]
        self._model_meta = ModelMetadata.of(manifest)
        self._output_positions = {port.name: position for position, port in enumerate(manifest.outputs)}
        log.verbose(f"opened {self._source.name} for {', '.join(self._providers)}", settings.log_severity)

    def _fall_back(self, error: EPFail) -> None:
        if not self._enable_fallback or self._providers == [CPU] or not allows_cpu_fallback(self._sess_options):
            raise error
        warnings.warn(f"falling back from {self._providers} to the CPU: {error}", stacklevel=3)
        self._start_engine(Choice({CPU: {}}, []))

    def _positions(self, output_names: Sequence[str]) -> list[int]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names, as in [{output_names!r}]")
        known = self._output_positions
        try:
            return [known[name] for name in output_names]
        except KeyError as error:
            raise InvalidArgument(
                f"Invalid output name: {error.args[0]}. The model's outputs are {list(known)}"
            ) from None


def _source(model: str | os.PathLike[str] | bytes, folder: str | None, options: SessionOptions) -> ModelSource:
    return ModelSource(
        model,
        folder,
        may_cache=allows_cache(options),
        defers_copies=bool(precompiled_folder(options)),
        while_copying=_import_compiler,
        in_memory=options._files,
    )


def _stop_if_cancelled(options: SessionOptions | None) -> None:
    if options and options._is_load_cancelled:
        raise ModelLoadCanceled("loading the model was canceled by its options' flag")


def _in_host_memory(ports: Sequence[NodeArg]) -> list[OrtMemoryInfo]:
    from onnxjit.api.memory import host_memory

    return [host_memory() for _ in ports]


@forking.postponed()
@collector.run_seldom()
def _import_compiler() -> None:
    from onnxjit.engine.model import import_compiler

    import_compiler()


def _adapted(feed: Mapping[str, Any], run_options: RunOptions | None) -> Mapping[str, Any]:
    return {**run_options._adapted, **feed} if run_options and run_options._adapted else feed


def _select(outputs: list[Any], positions: list[int]) -> list[Any]:
    if len(set(positions)) < len(positions):
        # Even an output that is asked for twice comes in arrays of its own.
        return [copy.deepcopy(outputs[position]) for position in positions]
    return [outputs[position] for position in positions]


def _absolute(path: str | None) -> Any:
    return path and Path(path).absolute()


def _fingerprint(source: ModelSource, external_files: Iterable[str]) -> str:
    return source.digest + source.external_digest(external_files)


def _write_profile(trace: Trace, prefix: str) -> str:
    path = f"{prefix}_{datetime.fromtimestamp(trace.start_time_ns / 1e9):%Y-%m-%d_%H-%M-%S_%f}.json"
    trace.write(path)
    return path


def _write_last_profile(trace: Trace, prefix: str) -> None:
    try:
        _write_profile(trace, prefix)
    except Error as error:
        warnings.warn(str(error), stacklevel=1)


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child does not inherit threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="onnxjit-async")
