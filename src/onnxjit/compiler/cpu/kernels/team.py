"""Tasks that work together on a series of rounds, each of which needs the one before it.

A launch for each round would cost more than a short round does. So the first task to arrive leads, and does whatever
lies between rounds; the others wait for each round and take their own share of it. The leader takes any share that
nobody has claimed, so a task that starts late, or never while the leader runs, stalls nothing.
"""

from collections.abc import Iterator

from onnxjit.codegen.memory import CACHE_LINE, Pointer
from onnxjit.codegen.vectors import BOOL, I64, Vector
from onnxjit.compiler.cpu.kernel import CpuKernel

MAX_MEMBERS = 8
# Each word has two cache lines to itself. A share's word holds the latest round in which it was claimed.
_SPACING = 2 * CACHE_LINE // I64.itemsize
_ARRIVALS, _ROUND, _SHARES_DONE, _FIRST_CLAIM = range(0, 4 * _SPACING, _SPACING)
WORDS = _FIRST_CLAIM + MAX_MEMBERS * _SPACING
_ENDED = -1


class Team:
    """`words` begin as zeros. A team of one never touches them."""

    def __init__(self, k: CpuKernel, words: Pointer, size: Vector) -> None:
        self._k, self._words, self.size = k, words, size
        self._rounds, member = k.variable(0), k.variable(0)
        with k.when(size > 1):
            member.value = (words + _ARRIVALS).fetch_add(k.constant(1))
        self._member = member.value
        self.is_leader = self._member == 0

    def lead_round(self) -> Iterator[Vector]:
        """A loop over the shares that fall to the leader. After it, all of the round is done."""
        k, words, is_shared = self._k, self._words, self.size > 1
        self._rounds.value += 1
        with k.when(is_shared):
            (words + _SHARES_DONE).atomic_store(0)
            (words + _ROUND).atomic_store(self._rounds.value)
        left_to_others = k.variable(self.size)
        for share in k.range(self.size):
            is_ours = k.variable(k.constant(True, BOOL))
            with k.when(share > 0):
                is_ours.value = self._claim(share, self._rounds.value)
            with k.when(is_ours.value):
                left_to_others.value -= 1
                yield share
        with k.when(is_shared), k.forever() as leave_if:
            leave_if((words + _SHARES_DONE).atomic_load() == left_to_others.value)
            k.pause()

    def end(self) -> None:
        with self._k.when(self.size > 1):
            (self._words + _ROUND).atomic_store(_ENDED)

    def follow(self) -> Iterator[tuple[Vector, Vector]]:
        """A loop over the rounds, counted from 0, in which this member gets its share; and that share."""
        k, seen = self._k, self._k.variable(0)
        with k.forever() as leave_if:
            latest = (self._words + _ROUND).atomic_load()
            leave_if(latest == _ENDED)
            with k.when(latest != seen.value), k.when(self._claim(self._member, latest)):
                yield latest - 1, self._member
                (self._words + _SHARES_DONE).fetch_add(k.constant(1))
            seen.value = latest
            k.pause()

    def _claim(self, share: Vector, round_number: Vector) -> Vector:
        return (self._words + (share * _SPACING + _FIRST_CLAIM)).compare_and_swap(round_number - 1, round_number)
