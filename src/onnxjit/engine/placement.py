"""Which nodes run where, read from plans, so that a warm start can tell as well."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxjit.providers.registry import CPU
from onnxjit.runtime.plan import Check, Delegation, Evaluation, KernelLaunch, Plan


class Placement(NamedTuple):
    """An unbroken series of steps on one provider."""

    provider: str
    # For each node's label, why each provider that was preferred to this one declined it.
    nodes: dict[str, dict[str, str]]


def placements(plans: Iterable[Plan]) -> Iterator[Placement]:
    for plan in plans:
        reasons: dict[str, dict[str, str]] = {}
        for label, provider, reason in plan.refusals:
            reasons.setdefault(label, {}).setdefault(provider, reason)
        for provider, series in itertools.groupby(_labels(plan), key=lambda placed: placed[0]):
            # Of a node that was expanded, a provider may have taken one part and declined another.
            nodes = {label: reasons.get(label, {}) for _, label in series}
            yield Placement(provider, {label: {} if provider in why else why for label, why in nodes.items()})


def _labels(plan: Plan) -> Iterator[tuple[str, str]]:
    for _, _, detail in plan.steps:
        if isinstance(detail, KernelLaunch | Delegation):
            provider = detail.provider if isinstance(detail, Delegation) else CPU
            yield from ((provider, label) for label in detail.labels)
        elif isinstance(detail, Evaluation):
            yield from ((detail.provider, operation.label) for operation in detail.operations)
        elif isinstance(detail, Check):
            yield CPU, detail.label
