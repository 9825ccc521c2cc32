"""The job that attention becomes, however it was spelt: softmax(f(Q K^T)) V for any elementwise f."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from onnxjit.compiler.loops.jobs import Job, buffer_of
from onnxjit.compiler.loops.lowering import Lowering
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer


class ZeroRows(Enum):
    """Which rows give zeros in place of NaN. Where there are no keys at all, every row does."""

    NONE = auto()
    MASKED = auto()  # those in which every score is minus infinity
    UNDEFINED = auto()  # those, and any other whose softmax is NaN


@dataclass(eq=False)
class Attention(Job):
    """All tensors begin with the same batch axes, and then an axis for the group of heads that share keys and values.

    A row is one query of one head. Rows are numbered with the heads innermost, so neighbours see about the same keys.
    """

    queries: Tensor  # [queries, depth], in memory
    keys: Tensor  # [keys, depth], in memory, where it may be narrow if it is contiguous along the depth
    values: Tensor  # [keys, width], likewise
    scores: Tensor  # [queries, keys], in terms of the accumulator
    result: Tensor  # [queries, width], contiguous along the width
    zero_rows: ZeroRows
    # [queries, 1], the same for all of a group: the first key that is seen, and the one after the last.
    # Both lie between 0 and the number of keys. None leaves that side open.
    starts: Tensor | None = None
    stops: Tensor | None = None
    sinks: Tensor | None = None  # [1, 1]: one more score, which has no value
    reads_int8: ClassVar[bool] = False  # whether keys and values may be as narrow as that

    @property
    def batch_shape(self) -> tuple[Dim, ...]:
        return self.scores.shape[:-3]

    @property
    def group(self) -> Dim:
        return self.scores.shape[-3]

    @property
    def rows(self) -> Dim:
        return self.group * self.scores.shape[-2]

    def add_to(self, lowering: Lowering) -> None:
        """A provider may add further jobs beside this one."""
        self.labels = self.labels.union(*(x.labels for x in self.inputs()))
        lowering.add(self)

    def inputs(self) -> list[Tensor]:
        optional = filter(None, (self.starts, self.stops, self.sinks))
        return [self.queries, self.keys, self.values, self.scores, *optional]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def multiply_adds(self) -> Dim:
        return self.scores.size * (self.queries.shape[-1] + self.values.shape[-1])
