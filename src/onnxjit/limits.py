"""How large a model may be. Each limit is far above what real models need."""

MAX_RANK = 32
# Integer tensors up to this size may decide a shape, and so have symbolic contents: enough for the highest rank's pads.
MAX_SYMBOLIC_ELEMENTS = 2 * MAX_RANK
MAX_TENSOR_BYTES = 1 << 38
# Subgraphs inside subgraphs, and functions that call functions.
MAX_NESTING = 64
# Counted after functions are inlined.
MAX_NODES = 2_000_000
# Constant folding may always produce this much, and otherwise no more than twice what it reads.
MAX_FOLDED_BYTES = 1 << 20
