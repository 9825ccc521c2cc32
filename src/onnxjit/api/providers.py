"""Reading a session's `providers` and `provider_options`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onnxjit.api.options import NO_CPU_FALLBACK, SessionOptions, allows_cpu_fallback, provider_config
from onnxjit.errors import EPFail, Fail, InvalidArgument
from onnxjit.providers import registry
from onnxjit.providers.interface import Provider

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]]

CPU = "CPUExecutionProvider"

# From here, through the session's method, to its caller.
_CALLER = 3


class Choice(NamedTuple):
    options: dict[str, dict[str, str]]  # for each provider in order of preference; the CPU is always among them
    preferred: list[Provider]  # those that come before the CPU


def choose_providers(providers: Providers | None, options: ProviderOptions | None, session: SessionOptions) -> Choice:
    """Make the providers that are asked for, and warn of those that cannot be used."""
    pairs = _pairs([providers] if isinstance(providers, str) else providers or [], options)
    if pairs and session.has_providers():
        warnings.warn("the providers in the SessionOptions give way to those passed here", stacklevel=_CALLER)
    choice, unusable = Choice({}, []), []
    for name, given in pairs or session._providers:
        if name in choice.options:
            warnings.warn(f"Duplicate provider {name!r} is ignored", stacklevel=_CALLER)
        elif name == CPU:
            choice.options[CPU] = {}  # it takes no options
        else:
            settings = provider_config(session, name) | {str(key): str(value) for key, value in given.items()}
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


def _require_no_fallback(choice: Choice, unusable: list[str]) -> None:
    if CPU in choice.options:
        raise InvalidArgument(f"{CPU} was asked for, which conflicts with {NO_CPU_FALLBACK}")
    if not choice.preferred:
        raise Fail(". ".join([*unusable, f"Only the CPU is left, but {NO_CPU_FALLBACK} is set"]))


def _pairs(providers: Providers, options: ProviderOptions | None) -> list[Any]:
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
