"""What a session tells its caller about a model. It is cached, so that a warm start parses nothing."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    type: str  # as in "tensor(float)" or "seq(map(int64,tensor(float)))"
    shape: list[int | str | None] | None  # None if even the rank is not stated
    dtype: str | None  # NumPy's name for the elements of a tensor, or of the tensors in a sequence or optional


@dataclass(frozen=True)
class Manifest:
    inputs: list[Port]  # those that must be fed
    overridable: list[Port]  # initializers that may be fed
    outputs: list[Port]
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata: dict[str, str]
    external_files: dict[str, int]  # the bytes that each file of weights needs, by its location in the model
    is_inferred: bool  # otherwise the outputs have their stated shapes, to which inference may add

    def to_dict(self) -> dict[str, Any]:
        """Plain data that JSON can hold."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        ports = {key: [Port(**port) for port in data[key]] for key in ("inputs", "overridable", "outputs")}
        return cls(**{**data, **ports})
