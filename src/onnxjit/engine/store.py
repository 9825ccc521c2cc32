"""Where one model's plans are kept: in a precompiled folder, if one is named, and then in the cache.

Both have a folder of entries for each model, release and set of options. Its plans may be for several processors, which
share its weights. The entry `about` spells all this out, so that a folder which is of no use can say why.
"""

import functools
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import llvmlite
from blake3 import blake3

from onnxjit import log
from onnxjit.codegen import processors
from onnxjit.codegen.processors import Processor
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.model.source import ModelSource
from onnxjit.providers.interface import Provider
from onnxjit.runtime import cache
from onnxjit.runtime.cache import Cache, DiskCache, Folder
from onnxjit.settings import Settings

_NOT_IN_CODE = {"threads", "precompiled", "processor", "log_severity"}
# These folders have no part in a plan.
_NOT_IN_RELEASE = {"__pycache__", "backend", "capi", "cli", "export", "genai", "quantization", "tools", "transformers"}
_ONLY_BESIDE_OTHERS = {"providers", "provider_options", "cpu_fallback"}


class NotCompiled(Fail):
    """A plan is missing, and may not be made."""


@dataclass(frozen=True)
class About:
    """What a folder of entries is for."""

    name: str
    model: str  # the digest of its file
    weights: str  # that of its external weights, if it has any and they are known yet
    release: str
    system: str
    options: dict[str, str]
    # By the name of each that has plans: which inputs they serve, if that was worked out.
    processors: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, source: ModelSource, settings: Settings, providers: Sequence[Provider] = ()) -> "About":
        ignored = _NOT_IN_CODE if providers else _NOT_IN_CODE | _ONLY_BESIDE_OTHERS
        choices: dict[str, Any] = vars(settings) | {"disabled_rules": sorted(settings.disabled_rules)}
        choices["devices"] = [provider.identity for provider in providers]
        options = {name: repr(value) for name, value in choices.items() if name not in ignored}
        return cls(os.path.basename(source.name), source.digest, "", _release(), sys.platform, options)

    @classmethod
    def read(cls, folder: Cache) -> "About | None":
        try:
            return cls(**json.loads(folder.read("about") or "null"))
        except TypeError:  # there is none, or another release gave it other fields
            return None

    def write(self, folder: Cache) -> None:
        folder.write("about", [json.dumps(asdict(self)).encode()])

    def record(self, folder: Cache, processor: Processor, served: Iterable[str] = ()) -> None:
        """Note that a folder has plans for a processor."""
        known = (About.read(folder) or self).processors
        lines = list(dict.fromkeys([*known.get(processor.name, ()), *served]))
        if known.get(processor.name) != lines:
            replace(self, processors=known | {processor.name: lines}).write(folder)

    @property
    def key(self) -> str:
        return f"{self.model} {self.weights} {self.release} {self.system} {self.options}"

    def best_processor(self) -> Processor | None:
        """Of those that it has plans for."""
        runnable = filter(processors.this().runs, map(processors.parse, self.processors))
        return max(runnable, key=lambda processor: (processor.rank, processor.name), default=None)


def obstacle(folder: Folder, processor: Processor | None = None) -> str | None:
    """Why no session here could use a folder's plans. In the cache, they must be for exactly the given processor."""
    if (about := About.read(folder)) is None:
        return folder.fault or "it is unfinished, or was built by another release of onnxjit"
    if about.release != _release():
        return "it was built by another release of onnxjit"
    if about.system != sys.platform:
        return f"it was built for another operating system, {about.system}"
    if about.processors and not (processor.name in about.processors if processor else about.best_processor()):
        return (
            f"it was built for another processor, {' or '.join(about.processors)}, and this is {processors.this().name}"
        )
    return None


class Store:
    """One that keeps nothing."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.name = processor, "a graph"
        self.cache = Cache()  # which gets the new plans
        self.precompiled = Cache()

    @property
    def folders(self) -> tuple[Cache, Cache]:
        return self.precompiled, self.cache

    def add(self, name: str, plan: bytes) -> None:
        self.cache.write(name, [plan])

    def allow_compiling(self, wanted: str, cause: str) -> str:
        """Call this before a plan is made. It gives the fuller cause."""
        return cause

    def report_faults(self) -> None:
        pass


class ModelStore(Store):
    """A session's. It warns at most once."""

    def __init__(self, about: About, settings: Settings, *, is_cached: bool) -> None:
        super().__init__(processors.this())
        self.name, self._about, self._settings = about.name, about, settings
        self._may_compile, self._has_warned = _may_compile(), False
        self._root = Path(settings.precompiled).absolute() if settings.precompiled else None
        if is_cached:
            self.cache = DiskCache(about.key, about.model)
        self._served: list[str] | None = None  # by the precompiled folder, if that has plans for this processor
        if self._root:
            self.precompiled = Folder(self._root / cache.folder_name(about.key, about.model))
            if (found := About.read(self.precompiled)) and (best := found.best_processor()):
                self.processor, self._served = best, found.processors[best.name]

    def add(self, name: str, plan: bytes) -> None:
        super().add(name, plan)
        self._about.record(self.cache, self.processor)

    def with_weights(self, digest: str) -> "ModelStore":
        """The store for the plans of a model that has external weights. This one has only its manifest."""
        about, is_cached = replace(self._about, weights=digest), isinstance(self.cache, DiskCache)
        store = ModelStore(about, self._settings, is_cached=is_cached)
        for first, second in zip(self.folders, store.folders, strict=True):
            second.fault = second.fault or first.fault
        return store

    def add_manifest(self, manifest: bytes) -> None:
        self.cache.write("manifest", [manifest])
        if About.read(self.cache) is None:
            self._about.write(self.cache)

    def require_plans(self) -> None:
        """If nothing may be compiled and nothing is stored, fail now rather than at the first request."""
        if not self._may_compile and self._served is None and not self._has_cached_plans():
            self.allow_compiling(self.name, "nothing is stored for it")

    def allow_compiling(self, wanted: str, cause: str) -> str:
        fault = self._fault() or self._passed_over_in_cache()
        if not fault and self._served:
            cause += f"; {self._root} serves {'; '.join(self._served)}"
        if not self._may_compile:
            raise NotCompiled(f"cannot compile {wanted}, since ONNXJIT_COMPILE is never: {fault or cause}")
        self._warn(fault)
        return fault or cause

    def report_faults(self) -> None:
        self._warn(self._fault())

    def _warn(self, fault: str | None) -> None:
        if fault and not self._has_warned:
            self._has_warned = True
            log.warn(fault, self._settings.log_severity)

    def _fault(self) -> str | None:
        if reason := self.precompiled.fault or (self._root and self._served is None and self._mismatch(self._root)):
            return f"the precompiled folder {self._root} cannot serve {self.name}: {reason}"
        return self._blame_cache(self.cache.fault)

    def _blame_cache(self, reason: str | None) -> str | None:
        return reason and f"the cache {cache.root()} cannot serve {self.name}: {reason}"

    def _mismatch(self, root: Path) -> str:
        """What the folder that comes nearest differs in."""
        try:
            folders = [Folder(path) for path in cache.folders_of(root, self._about.model)]
        except OSError as error:
            return f"it cannot be read ({error.strerror})"
        differences = [self._differences(folder) for folder in folders]
        nearest = min(filter(None, differences), key=len, default=["it has no plans for a model with this content"])
        return ", and ".join(nearest)

    def _differences(self, folder: Folder) -> list[str]:
        found, wanted, reason = About.read(folder), self._about, obstacle(folder)
        differences = [reason] if reason else []
        if found and found.processors and found.release == wanted.release:
            if wanted.weights and found.weights != wanted.weights:
                differences.append("it was built with other external weights")
            for name in sorted(found.options.keys() & wanted.options.keys()):
                if found.options[name] != wanted.options[name]:
                    differences.append(f"it was built with {name} = {found.options[name]}, not {wanted.options[name]}")
        return differences

    def _has_cached_plans(self) -> bool:
        found = About.read(self.cache)
        return found is not None and self.processor.name in found.processors

    def _passed_over_in_cache(self) -> str | None:
        """Before a model's first plan: whether there are plans that someone may have meant for this session."""
        if not isinstance(self.cache, DiskCache) or self._served is not None or self._has_cached_plans():
            return None
        try:
            paths = cache.folders_of(self.cache.folder.parent, self._about.model)
        except OSError:
            return None
        folders = (Folder(path, is_private=True) for path in paths)
        # One that does not say what it is for may be being written, or its disk may be full.
        reasons = (obstacle(folder, self.processor) for folder in folders if About.read(folder) or folder.fault)
        return self._blame_cache(next(filter(None, reasons), None))


def _may_compile() -> bool:
    choice = os.environ.get("ONNXJIT_COMPILE") or "auto"
    if choice not in ("auto", "never"):
        raise InvalidArgument(f"ONNXJIT_COMPILE must be auto or never, not {choice!r}")
    return choice == "auto"


@functools.cache
def _release() -> str:
    digest = blake3(f"{llvmlite.__version__}".encode())
    # Every start pays for this, and pathlib would take twice as long.
    for folder, subfolders, names in os.walk(Path(__file__).parents[1]):
        subfolders[:] = sorted(name for name in subfolders if name not in _NOT_IN_RELEASE)
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(file.readall())
    return digest.hexdigest()
