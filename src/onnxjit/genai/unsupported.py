"""The parts of onnxruntime-genai that onnxjit lacks, each of which is refused by name."""

from collections.abc import Callable
from typing import Any, NoReturn

from onnxjit import errors

IMAGES, AUDIO, MEDIA, ADAPTERS = "images", "audio", "images and audio", "adapters"
SPECULATION, BATCHING = "speculative decoding", "continuous batching"


class Unsupported(errors.NotImplemented, NotImplementedError):
    """It is a RuntimeError, as all of onnxruntime-genai's exceptions are."""


def refuse(subject: str, feature: str) -> NoReturn:
    raise Unsupported(f"{subject} needs {feature}, which onnxjit.genai does not support")


def method(name: str, feature: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(name, feature)


class _Refusing(type):
    _feature: str

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse(cls.__name__, cls._feature)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return method(f"{cls.__name__}.{name}", cls._feature)


_NAMES = {
    IMAGES: "Images",
    AUDIO: "Audios StreamingProcessor",
    MEDIA: "MultiModalProcessor NamedTensors",
    ADAPTERS: "Adapters",
    SPECULATION: "MtpGenerator",
    BATCHING: "Engine EngineCapabilities EngineErrorCode EngineEvent EngineEventBuffer EngineEventFlags FinishReason"
    " Request RequestOptions TurnOptions TurnUsage",
}
CLASSES = {
    name: _Refusing(name, (), {"_feature": feature}) for feature, names in _NAMES.items() for name in names.split()
}
