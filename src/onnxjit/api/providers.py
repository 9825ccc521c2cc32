"""Reading a session's `providers` and `provider_options`."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onnxjit.api.misuse import Misuse
from onnxjit.api.options import NO_CPU_FALLBACK, SessionOptions, allows_cpu_fallback, provider_config
from onnxjit.errors import EPFail, Fail, InvalidArgument
from onnxjit.providers import registry
from onnxjit.providers.interface import Provider

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]]

CPU = "CPUExecutionProvider"

# onnxruntime's that are not here. Asking for one is no mistake, and it is skipped as any that is unavailable.
_OTHERS = "Azure CANN CoreML Dnnl MIGraphX Nnapi NvTensorRTRTX Rknpu ROCM Tensorrt VitisAI VSINPU Xnnpack"

# From here, through the session's method, to its caller.
_CALLER = 3


class Choice(NamedTuple):
    options: dict[str, dict[str, str]]  # for each provider in order of preference; the CPU is always among them
    preferred: list[Provider]  # those that come before the CPU


def choose_providers(providers: Providers | None, options: ProviderOptions | None, session: SessionOptions) -> Choice:
    """Make the providers that are asked for, and warn of those that cannot be used."""
    pairs = _pairs(providers, options)
    if pairs and session.has_providers():
        warnings.warn("the providers in the SessionOptions give way to those passed here", stacklevel=_CALLER)
    choice, unusable = Choice({}, []), []
    for name, given in pairs or session._providers:
        if name in choice.options:
            warnings.warn(f"Duplicate provider {name!r} is ignored", stacklevel=_CALLER)
        elif name == CPU:
            choice.options[CPU] = {}  # it takes no options
        else:
            settings = provider_config(session, name) | _as_strings(given)
            try:
                provider = registry.create(name, settings)
            except EPFail as error:
                unusable.append(f"Specified provider {name!r} is not in available provider names: {error}")
                continue
            choice.preferred.extend([] if CPU in choice.options else [provider])
            choice.options[name] = settings
    if not allows_cpu_fallback(session):
        _require_no_fallback(choice, unusable)
    for message in unusable:
        warnings.warn(f"{message}. It is skipped.", stacklevel=_CALLER)
    choice.options.setdefault(CPU, {})
    return choice


def refuse_unknown_providers(providers: Providers | None, options: ProviderOptions | None) -> None:
    known = {*registry.known(), *(f"{name}ExecutionProvider" for name in _OTHERS.split())}
    for name, _ in _pairs(providers, options):
        if name not in known:
            raise Misuse(f"Unknown Provider Type: {name}. The providers are {registry.known()}")


def check_and_normalize_provider_args(
    providers: Providers | None, provider_options: ProviderOptions | None, available_provider_names: Sequence[str]
) -> tuple[list[str], list[dict[str, str]]]:
    """Each provider once, and its options as strings."""
    found: dict[str, dict[str, str]] = {}
    for name, given in _pairs(providers, provider_options):
        if name not in available_provider_names:
            warnings.warn(f"Specified provider {name!r} is not in available provider names", stacklevel=2)
        if name in found:
            warnings.warn(f"Duplicate provider {name!r} is ignored", stacklevel=2)
        found.setdefault(name, _as_strings(given))
    return list(found), list(found.values())


def _as_strings(options: Mapping[Any, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in options.items()}


def _require_no_fallback(choice: Choice, unusable: list[str]) -> None:
    if CPU in choice.options:
        raise InvalidArgument(f"{CPU} was asked for, which conflicts with {NO_CPU_FALLBACK}")
    if not choice.preferred:
        raise Fail(". ".join([*unusable, f"Only the CPU is left, but {NO_CPU_FALLBACK} is set"]))


def _pairs(providers: Providers | None, options: ProviderOptions | None) -> list[Any]:
    providers = [providers] if isinstance(providers, str) else providers or []
    if not isinstance(providers, Collection) or not isinstance(options, Collection | None):
        raise ValueError("'providers' and 'provider_options' must be sequences")
    pairs: list[Any]
    if options is None or not providers:
        pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in providers]
    elif len(options) == len(providers):
        pairs = list(zip(providers, options, strict=True))
    else:
        raise ValueError("'providers' and 'provider_options' must have the same length")
    for pair in pairs:
        match pair:
            case (str(), Mapping()):
                pass
            case _:
                raise ValueError(f"a provider is a name, or a name and a dict of options, not {pair!r}")
    return pairs
