"""The numbers that decide how values are laid out, and which of them are stored rather than computed again."""

from onnxjit.graph.dims import Dim, Expr

# What every open dim is taken to be. The inputs at hand play no part, so every plan of a model makes the same choices.
OPEN_DIM_HINT = 64

# A larger or deeper term is stored, which bounds compile time and recursion.
MAX_TERM_SIZE, MAX_TERM_DEPTH = 300, 100
# Up to this cost, rematerialising a term is no dearer than storing and loading it.
CHEAP = 5
# The same for a reduction's operand that is read again, and for a GPU's weights, which are smaller unexpanded.
CHEAP_OPERAND = 12
# Each store of an epilogue is a stream of writes, and a core has few buffers to combine them in.
MAX_STORES = 4

# A loop with fewer rows than this has too few to share among threads.
FEW_ROWS = 8
# Above this many elements, such a loop's reductions are stored first, so that the rest can be shared out.
LARGE_LOOP = 12_500
# Above this many elements, such a reduction stores partial results: one for each row, or for each chunk of a row.
LONG_REDUCTION = 2048
REDUCTION_CHUNK = 8192


def size_hint(dim: Dim) -> int:
    """A magnitude to judge by, which adds no guard."""
    if isinstance(dim, Expr):
        return sum(abs(factor) * OPEN_DIM_HINT ** len(monomial) for monomial, factor in dim.terms.items())
    return abs(dim)
