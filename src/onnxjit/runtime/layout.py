"""The records that generated code and Python share. Each is an array of 64-bit words, and these are their indices.

    Run ── FRAME ──> Frame ── CALLER ──> Frame ...      the plans that are running, the innermost first
                       ├─ a slot ──> Descriptor         a tensor that passes between plans, or to Python
                       └─ a site ──> Frame ── SIBLING ──> Frame ...    the plans that a step can call

The one entry point takes a run, works until it needs Python, and returns a `Status`. Calling it again goes on.
"""

from enum import IntEnum

ALIGNMENT = 64
# A descriptor has room for any NumPy array, though a plan's own tensors keep to `limits.MAX_RANK`.
DESCRIPTOR_AXES = 64
# A descriptor that is let go keeps a block of up to this size, for its next use.
KEPT_BLOCK_BYTES = 32 << 10
# A smaller arena is not worth giving back.
LARGE_ARENA_BYTES = 256 << 10
# The references to an input that may be written over, since nothing but its writer can still read it.
PYTHON_AND_ONE_SLOT = 2


class Status(IntEnum):
    GO_ON = 0  # what a step gives when the next may follow; the entry point never returns it
    DONE = 1
    PAUSED = 2  # after a bounded amount of work, so that Python can look out for Ctrl-C
    STEPPED = 3  # a kernel has ended, and the run is being watched
    MISSED = 4  # no plan at a site accepts the arguments
    NEEDS_PYTHON = 5  # to do the last step
    FAILED = 6  # the last step met bad data
    NO_MEMORY = 7


class Run(IntEnum):
    FRAME = 0  # null between runs
    POOL = 1
    # Functions that the caller provides: `allocate(bytes)`, `free(block)`, and `madvise` or null.
    ALLOCATE = 2
    FREE = 3
    ADVISE = 4
    # What to call: a site, and arrays of descriptors as for any other call.
    SITE = 5
    ARGUMENTS = 6
    RESULTS = 7
    OFFERS = 8
    # Lists of descriptors: every one, those that are free, and those that Python has yet to take back.
    ALL = 9
    FREE_LIST = 10
    RETURNED = 11
    WORK = 12  # operations since the last pause
    NEXT_TASK = 13  # of a kernel that was paused
    IS_WATCHED = 14
    HAS_LARGE_ARENA = 15
    WANTED_BYTES = 16  # what could not be allocated
    SPARES = 17  # a list of the blocks of earlier outputs that nobody reads any more
    BOARD = 18  # null unless it has shared a launch since the entry point was called
    BOARD_NUMBER = 19
    SIZE = 20


class Spare(IntEnum):
    """The first words of a spare block."""

    NEXT = 0
    CAPACITY = 1


class Site(IntEnum):
    FIRST = 0  # the first of the frames to try
    LATEST = 1  # the one that last accepted a call
    SIZE = 2


class Frame(IntEnum):
    """One plan's state in one run. The slots of its inputs follow, and then whatever words the planner adds."""

    STEPS = 0
    BINDER = 1  # `bind(frame, arguments)`: checks the guards, and works out the frame's numbers
    INPUTS = 2  # how many there are
    THREADS = 3
    SIBLING = 4
    ARENA_OWNER = 5  # a descriptor, which the frames at one depth of calls share
    # Set by the binder.
    IS_BOUND = 6
    ARENA_BYTES = 7
    SCRATCH_BYTES = 8  # for each thread
    # Set by each call.
    NEXT_STEP = 9
    CALLER = 10
    RESULTS = 11
    OFFERS = 12  # null, or for each result null or a descriptor of memory that it may be written to
    ARENA = 13
    SCRATCH = 14
    # Set by a kernel that fails: which of its failures it met, plus one, and the number to show.
    FAILURE = 15
    CULPRIT = 16
    SIZE = 17


class Row(IntEnum):
    """A step in a plan's table."""

    ROUTINE = 0  # `step(run, frame, row)`, which gives a `Status`
    OPERANDS = 1  # an array of 32-bit numbers, most of which are indices into the frame
    KERNEL = 2  # `kernel(frame, arguments, task, scratch)`, or null
    SIZE = 3


class Descriptor(IntEnum):
    """A dense tensor, or one of Python's objects."""

    REFERENCES = 0
    TYPE = 1  # ONNX's code for the element type, `ABSENT` or `OBJECT`
    ITEM_BYTES = 2
    RANK = 3
    FIXED_AXES = 4  # a bit for each axis whose size is a constant of the plan that made it
    DATA = 5  # null while the elements are on a device
    IS_LENT = 6  # whether the data is Python's. It is then never changed in place.
    BLOCK = 7  # memory from `allocate`, or null
    CAPACITY = 8  # of the block, in bytes from its first aligned address
    PEAK = 9  # of an arena: the most bytes that this run has needed
    INPUT = 10  # of an offer: the descriptor of the run's input that has the same memory, or null
    NEXT = 11  # in the free or the returned list
    NEXT_OF_ALL = 12
    SHAPE = 13
    SIZE = SHAPE + DESCRIPTOR_AXES


# An optional without a value, or rows of which there is none yet; a sequence or a map; and ONNX's code for strings.
ABSENT, OBJECT, STRING = 0, -1, 8
# Added to the code of a narrow float whose elements are held as float32, since they have not been rounded yet.
UNROUNDED = 256


MAX_THREADS = 256
# Any further runs that overlap work alone.
MAX_BOARDS = 32
# Words that different threads write are this far apart: two cache lines.
APART = 16


class Pool(IntEnum):
    """What the workers and all the runs that they help have in common."""

    # The caller's functions: `sleep(lock, 1)` takes a lock, and `wake(lock)` releases it.
    SLEEP = 0
    WAKE = 1
    SLEEPERS = 2  # an array with one for each worker
    WORKERS = 3
    BOARDS = 4  # an array
    BOARD_COUNT = 5
    BOARDS_USED = 6  # the most that have been taken at once
    CORES = 7  # or 0, until runs have overlapped
    IS_CLOSED = 8
    CALLERS = APART  # how many runs hold a board
    SIZE = 2 * APART


class Sleeper(IntEnum):
    """How a thread that has nothing to do is woken."""

    IS_ASLEEP = 0
    LOCK = 1
    # Of a worker.
    POOL = 2
    NUMBER = 3
    SIZE = APART


class Board(IntEnum):
    """Where one run at a time posts its launches."""

    NOTICE = 0  # of the latest launch: its serial number, and how many tasks and threads it has
    FRAME = 1
    ROW = 2
    FIRST_TASK = 3
    # It is helped by the first so many workers. They take the seats in turn, beginning with this one.
    WORKERS = 4
    FIRST_WORKER = 5
    SHARES = 6  # an array with a word for each seat, `APART`
    IS_TAKEN = APART
    DONE = 2 * APART  # how many tasks are
    CALLER = 3 * APART  # a sleeper
    SIZE = 4 * APART
