"""Measuring the ranges of activations, by running the float model on sample data one batch at a time."""

import abc
import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from onnxjit.api.options import CACHE, SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.quantization.quant_utils import Choice
from onnxjit.quantization.settings import Options
from onnxjit.quantization.statistics import EntropyHistogram, Extremes, PercentileHistogram
from onnxjit.tools.editing import Editor
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.progress import with_progress
from onnxjit.tools.protos import Names, name_set

Feed = Mapping[str, Any]

# Masks hold infinities or the type's most negative number. A grid that reached them would flatten everything else.
_MAX_ORDINARY = {dtypes.FLOAT32: 1e30, dtypes.FLOAT16: 6e4}


class CalibrationMethod(Choice):
    MinMax = 0
    Entropy = 1
    Percentile = 2
    Distribution = 3


class CalibrationDataReader(abc.ABC):
    @abc.abstractmethod
    def get_next(self) -> Feed | None:
        """The inputs of the next batch, or None after the last."""

    def __iter__(self) -> Iterator[Feed]:
        return self

    def __next__(self) -> Feed:
        if feed := self.get_next():
            return feed
        raise StopIteration


@dataclass(frozen=True)
class TensorData:
    """The range of a tensor, in its own float type."""

    lowest: Array
    highest: Array

    @classmethod
    def of(cls, given: "TensorData | tuple[Any, Any]") -> "TensorData":
        low, high = given.range_value if isinstance(given, TensorData) else given
        dtype = dtypes.FLOAT16 if np.asarray(low).dtype == dtypes.FLOAT16 else dtypes.FLOAT32
        if not -np.inf < low <= high < np.inf:
            raise InvalidArgument(f"({low}, {high}) is not a finite range")
        return cls(np.asarray(low, dtype).reshape(()), np.asarray(high, dtype).reshape(()))

    @property
    def range_value(self) -> tuple[Array, Array]:
        return self.lowest, self.highest


class TensorsData(dict[str, TensorData]):
    def __init__(self, calibration_method: CalibrationMethod, data: Mapping[str, Any]) -> None:
        super().__init__({name: TensorData.of(given) for name, given in data.items()})
        self.calibration_method = calibration_method


class CalibraterBase:
    """Collects the ranges of the named tensors. `options` are those of `create_calibrator`."""

    def __init__(
        self, model: ONNXModel, tensors: list[str], method: CalibrationMethod, providers: Any, options: Options
    ) -> None:
        supported = (choice for choice in CalibrationMethod if choice is not CalibrationMethod.Distribution)
        CalibrationMethod.require("calibrate_method", method, *supported)
        given = {name: value for name, value in (options or {}).items() if value is not None}
        if given.get("per_channel"):
            raise InvalidArgument("activations have one range each, so per_channel calibration is not supported")
        self._model, self._method, self._providers = model, method, providers
        self._symmetric = bool(given.get("symmetric", method is CalibrationMethod.Percentile))
        new_summary = _summary_maker(method, given)
        self._summaries = {name: new_summary() for name in tensors}
        self._dtypes: dict[str, DType] = {}
        self._batches = 0

    def set_execution_providers(self, execution_providers: Any = None) -> None:
        self._providers = execution_providers

    def augment_graph(self) -> None:
        """Programs call this and the next before `collect_data`, which does the work of both."""

    def create_inference_session(self) -> None:
        pass

    def collect_data(self, data_reader: CalibrationDataReader | Iterable[Feed]) -> None:
        """May be called several times. The reader may also be any iterable of feeds."""
        feeds, names = _feeds(data_reader), list(self._summaries)
        with self._session(names) as session:
            for feed in with_progress(feeds, "Calibrating", _length(data_reader)):
                self._observe(names, session.run(names, feed))
                self._batches += 1

    def compute_data(self) -> TensorsData:
        """Tensors that are not float, or that held NaN, infinity or a mask's huge numbers, get no range."""
        if not self._batches:
            raise InvalidArgument("the calibration data reader gave no batches; was it used up earlier?")
        ranges = {
            name: tuple(np.array(summary.bounds(self._symmetric), self._dtypes[name]))
            for name, summary in self._summaries.items()
            if name in self._dtypes
        }
        return TensorsData(self._method, ranges)

    def _observe(self, names: list[str], results: list[Any]) -> None:
        for name, values in zip(names, results, strict=False):
            is_float = isinstance(values, np.ndarray) and values.dtype in _MAX_ORDINARY
            if name not in self._summaries or not is_float or values.size == 0:
                continue
            low, high, limit = float(values.min()), float(values.max()), _MAX_ORDINARY[values.dtype]
            if -limit < low <= high < limit:
                self._summaries[name].add(values, low, high)
                self._dtypes[name] = values.dtype
            else:
                del self._summaries[name]

    @contextlib.contextmanager
    def _session(self, names: list[str]) -> Iterator[InferenceSession]:
        """On a copy of the model that also gives the named tensors as outputs."""
        outputs = self._model.proto.graph.output
        declared = [info.name for info in outputs]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "calibration.onnx")
            outputs.extend(helper.make_empty_tensor_value_info(name) for name in names if name not in declared)
            try:
                self._model.save_model_to_file(path, use_external_data_format=True)
            finally:
                del outputs[len(declared) :]
            options = SessionOptions()
            options.add_session_config_entry(CACHE, "0")  # this file will never be opened again
            yield InferenceSession(path, options, providers=self._providers)


class _ByOperator(CalibraterBase):
    """For the inputs and outputs of all nodes of the given types. It leaves no file behind."""

    method: CalibrationMethod

    def __init__(
        self,
        model_path: FilePath | ModelProto,
        op_types_to_calibrate: Names = None,
        augmented_model_path: FilePath = "augmented_model.onnx",
        **options: Any,
    ) -> None:
        model, op_types = ONNXModel(model_path), name_set("op_types_to_calibrate", op_types_to_calibrate)
        scope = Editor(model).root
        nodes = [node for node in scope.graph.node if not op_types or node.op_type in op_types]
        names = dict.fromkeys(name for node in nodes for name in (*node.input, *node.output))
        super().__init__(model, [name for name in names if name and not scope.weight(name)], self.method, None, options)


class MinMaxCalibrater(_ByOperator):
    method = CalibrationMethod.MinMax


class EntropyCalibrater(_ByOperator):
    method = CalibrationMethod.Entropy


class PercentileCalibrater(_ByOperator):
    method = CalibrationMethod.Percentile


def create_calibrator(
    model: FilePath | ModelProto,
    op_types_to_calibrate: Names = None,
    augmented_model_path: FilePath = "augmented_model.onnx",
    calibrate_method: CalibrationMethod = CalibrationMethod.MinMax,
    use_external_data_format: bool = False,
    providers: Any = None,
    extra_options: Options = None,
) -> CalibraterBase:
    kinds = {kind.method: kind for kind in (MinMaxCalibrater, EntropyCalibrater, PercentileCalibrater)}
    CalibrationMethod.require("calibrate_method", calibrate_method, *kinds)
    calibrater = kinds[calibrate_method](model, op_types_to_calibrate, **(extra_options or {}))
    calibrater.set_execution_providers(providers)
    return calibrater


def _summary_maker(method: CalibrationMethod, options: Mapping[str, Any]) -> Callable[[], Extremes]:
    if method is CalibrationMethod.Percentile:
        percentile, bins = options.get("percentile", 99.999), options.get("num_bins", 2048)
        if not 0 < percentile <= 100 or not 0 < bins <= 1 << 20:
            raise InvalidArgument(f"cannot take the percentile {percentile} from {bins} bins")
        return lambda: PercentileHistogram(percentile, bins)
    if method is CalibrationMethod.Entropy:
        # As in onnxruntime, the defaults leave nothing to cut. A transformer needs its outliers.
        bins, levels = options.get("num_bins", 128), options.get("num_quantized_bins", 128)
        if not 0 < levels <= bins <= 1 << 20:
            raise InvalidArgument(f"cannot compare {bins} bins with {levels} quantised ones")
        return lambda: EntropyHistogram(bins, levels)
    averaging = options.get("averaging_constant", 0.01) if options.get("moving_average") else None
    if averaging is not None and not 0 <= averaging <= 1:
        raise InvalidArgument(f"the averaging constant must lie between 0 and 1, not {averaging}")
    return lambda: Extremes(averaging)


def _feeds(reader: Any) -> Iterable[Feed]:
    if hasattr(reader, "get_next"):
        return iter(lambda: reader.get_next() or None, None)
    if isinstance(reader, Iterable) and not isinstance(reader, Mapping | str):
        return reader
    raise InvalidArgument(f"calibration needs a CalibrationDataReader or a list of feeds, not {type(reader).__name__}")


def _length(reader: Any) -> int | None:
    try:
        return len(reader)
    except (TypeError, NotImplementedError):
        return None
