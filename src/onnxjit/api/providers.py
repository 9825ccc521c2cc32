"""Reading a session's `providers` and `provider_options`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnxjit.providers import registry

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]]

CPU = "CPUExecutionProvider"

# From here, through the session's method, to its caller.
_CALLER = 3


def choose_providers(providers: Providers | None, options: ProviderOptions | None) -> dict[str, dict[str, str]]:
    """The providers to use in order of preference, each with its options. The CPU is always among them."""
    chosen: dict[str, dict[str, str]] = {}
    for name, given in _pairs([providers] if isinstance(providers, str) else providers or [], options):
        if name in chosen:
            warnings.warn(f"Duplicate provider {name!r} is ignored", stacklevel=_CALLER)
        # Finding the other providers can mean loading their drivers.
        elif name == CPU or name in registry.available():
            chosen[name] = {str(key): str(value) for key, value in given.items()}
        else:
            available = ", ".join(registry.available())
            warnings.warn(
                f"Specified provider {name!r} is not in available provider names ({available}), and is skipped",
                stacklevel=_CALLER,
            )
    chosen[CPU] = {}  # it takes no options
    return chosen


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
