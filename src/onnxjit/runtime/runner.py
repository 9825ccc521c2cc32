"""The generated code that runs a plan's kernels and shares their tasks among threads.

Each thread has a mailbox: one word that holds a range of tasks. A thread takes tasks from the
front of its own range, which keeps neighbouring tasks on one core, and then from the back of
the others'. The caller works too, and waits for tasks rather than for threads, so a worker that is
asleep, descheduled or lost in a fork stalls nothing.
"""

import functools

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, U8, Index, Vector, where
from onnxjit.runtime import threads
from onnxjit.runtime.plan import Header
from onnxjit.runtime.threads import Board, Mailbox

# A mailbox's word is: how many threads may take part, the first task, and the one after the last.
_TASK_BITS = 27
_TASK_MASK = (1 << _TASK_BITS) - 1
# About a millisecond, which bridges the Python between two runs.
_SPINS = 30_000
# The runner returns to Python after this many operations for each thread, about a fifth of a second, so that
# Ctrl-C and `terminate` are noticed. A task that has few or none counts as the least work.
_WORK_BETWEEN_RETURNS = 1 << 32
_LEAST_WORK = 1 << 20
# A longer step is cut into rounds, each with enough tasks that its threads finish about together.
_LEAST_TASKS_IN_ROUND = 4

# Where CPython and NumPy keep an object's type, a list's items and an array's data, in words.
_TYPE = object.__basicsize__ // 8 - 1
_LIST_ITEMS = _TYPE + 2
_ARRAY_DATA = _TYPE + 1


@functools.cache
def routines(target: Target) -> tuple[Routine, Routine]:
    return _run_steps(target), _serve(target)


def _run_steps(target: Target) -> Routine:
    """Run the steps from `first` up to `stop`, and return the one that is next or that failed."""
    f = Function("run_steps", target)
    frame, objects = f.pointer_parameter(I64, bounded=False), f.pointer_parameter(I64, bounded=False)
    first, stop = f.parameter(), f.parameter()
    board = frame.pointer(Header.POOL, I64)

    items = objects.pointer(_LIST_ITEMS, I64)
    for slot in f.range(frame[Header.SLOTS]):
        item = items.pointer(slot, I64)
        with f.when(item[_TYPE] == board[Board.ARRAY_TYPE]):
            frame.store_pointer(slot + Header.SIZE, item.pointer(_ARRAY_DATA, U8))

    frame[Header.STATUS] = f.constant(0)
    allowance = frame[Header.THREADS] * _WORK_BETWEEN_RETURNS
    spent = f.variable(0)
    for index in f.range(first, stop):
        step = frame.pointer(Header.STEPS, I64) + index * threads.STEP_WORDS
        tasks, first_task = frame[step[2]], frame[Header.NEXT_TASK]
        work = (frame[step[3]] // tasks.at_least(1)).at_least(_LEAST_WORK)
        most = (allowance // work).at_least(frame[Header.THREADS] * _LEAST_TASKS_IN_ROUND)
        count = (tasks - first_task).at_most(most)
        _run_round(f, board, frame, step, first_task, count)
        is_unfinished = first_task + count < tasks
        frame[Header.NEXT_TASK] = where(is_unfinished, first_task + count, f.constant(0))
        with f.when(is_unfinished | (frame[Header.STATUS] != 0), rarely=True):
            f.leave(index)
        spent.value += count * work
        with f.when(spent.value > allowance):
            f.leave(index + 1)
    f.leave(stop)
    return f.finish()


def _run_round(f: Function, board: Pointer, frame: Pointer, step: Pointer, first_task: Vector, tasks: Vector) -> None:
    team = frame[Header.THREADS].at_most(tasks)
    is_shared = f.variable(f.constant(0) != 0)
    with f.when(team > 1):
        # While another run has the workers, this one works alone.
        is_shared.value = (board + Board.OWNED).compare_and_swap(0, 1)
    with f.when(is_shared.value):
        board[Board.FIRST_TASK] = first_task
        _share(f, board, frame, step, tasks, team)
        (board + Board.OWNED).atomic_store(0)
    with f.when(~is_shared.value):
        for task in f.range(first_task, first_task + tasks):
            _run_task(f, frame, step, task, 0, is_first=task == first_task)


def _run_task(f: Function, frame: Pointer, step: Pointer, task: Vector, thread: Index, is_first: Vector) -> None:
    scratch = frame.pointer(Header.SCRATCH, U8) + frame[Header.SCRATCH_BYTES] * thread
    with f.when(is_first):
        # A kernel may note here what it has left in its scratch memory for this thread's next task.
        scratch.view(I64)[0] = -1
    status = f.call_through(step.pointer(0, U8), frame, step.pointer(1, I32), task, scratch)
    with f.when(status != 0, rarely=True):
        (frame + Header.STATUS).atomic_store(status)


def _mailbox(board: Pointer, thread: Index) -> Pointer:
    return board + (thread * Mailbox.SIZE + Board.SIZE)


def _share(f: Function, board: Pointer, frame: Pointer, step: Pointer, tasks: Vector, team: Vector) -> None:
    board.store_pointer(Board.FRAME, frame)
    board.store_pointer(Board.STEP, step)
    (board + Board.DONE).atomic_store(0)
    for thread in f.range(team):
        mailbox = _mailbox(board, thread)
        front, back = (tasks * thread + team - 1) // team, (tasks * (thread + 1) + team - 1) // team
        mailbox.exchange((team << 2 * _TASK_BITS) | (front << _TASK_BITS) | back)
        with f.when((mailbox + Mailbox.ASLEEP).atomic_load() != 0), f.when((mailbox + Mailbox.ASLEEP).exchange(0) != 0):
            f.procedure("PyThread_release_lock", mailbox.pointer(Mailbox.LOCK, U8))
    _drain(f, board, f.constant(0), team)

    spins = f.variable(0)
    with f.forever() as leave_if:
        leave_if((board + Board.DONE).atomic_load() == tasks)
        _pause(f)
        spins.value += 1
        with f.when(spins.value > _SPINS, rarely=True):
            # The worker may need this very core. Nobody releases this lock, so waiting for it is a short sleep.
            never_free, microseconds = board.pointer(Mailbox.LOCK + Board.SIZE, U8), f.constant(50)
            f.external("PyThread_acquire_lock_timed", [never_free, microseconds, f.constant(0, I32)], I32)


def _has_tasks(word: Vector) -> Vector:
    return ((word >> _TASK_BITS) & _TASK_MASK) < (word & _TASK_MASK)


def _drain(f: Function, board: Pointer, thread: Vector, team: Vector) -> None:
    """Run tasks until no mailbox has any. The board cannot change while a task is taken and not yet reported."""
    done = f.variable(0)
    for distance in f.range(team):
        neighbour = thread + distance
        mailbox = _mailbox(board, where(neighbour < team, neighbour, neighbour - team))
        with f.forever() as leave_if:
            word = mailbox.atomic_load()
            leave_if(~_has_tasks(word) | (thread >= word >> 2 * _TASK_BITS))
            is_own = distance == 0
            with f.when(mailbox.compare_and_swap(word, where(is_own, word + (1 << _TASK_BITS), word - 1))):
                task = board[Board.FIRST_TASK] + (where(is_own, word >> _TASK_BITS, word - 1) & _TASK_MASK)
                frame, step = board.pointer(Board.FRAME, I64), board.pointer(Board.STEP, I64)
                _run_task(f, frame, step, task, thread, is_first=done.value == 0)
                done.value += 1
    with f.when(done.value > 0):
        (board + Board.DONE).fetch_add(done.value)


def _serve(target: Target) -> Routine:
    """A worker's whole life."""
    f = Function("serve", target)
    mailbox = f.pointer_parameter(I64, bounded=False)
    thread = mailbox[Mailbox.THREAD]
    board = mailbox + (thread * -Mailbox.SIZE - Board.SIZE)
    spins = f.variable(0)
    with f.forever():
        word = mailbox.atomic_load()
        with f.when(_has_tasks(word)):
            _drain(f, board, thread, word >> 2 * _TASK_BITS)
            spins.value = 0
        _pause(f)
        spins.value += 1
        with f.when(spins.value > _SPINS):
            asleep = mailbox + Mailbox.ASLEEP
            asleep.exchange(1)
            # Whoever clears the flag decides: if that was the caller, it has released the lock.
            must_wait = f.variable(~_has_tasks(mailbox.atomic_load()))
            with f.when(~must_wait.value):
                must_wait.value = asleep.exchange(0) == 0
            with f.when(must_wait.value):
                f.external("PyThread_acquire_lock", [mailbox.pointer(Mailbox.LOCK, U8), f.constant(1, I32)], I32)
            spins.value = 0
    return f.finish()


def _pause(f: Function) -> None:
    if f.target.has("sse2"):
        f.procedure("llvm.x86.sse2.pause")
    elif f.target.has("neon"):
        f.procedure("llvm.aarch64.isb", f.constant(15, I32))
