"""The generated code that launches a kernel, and shares its tasks among threads.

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
from onnxjit.compiler.plan import steps
from onnxjit.runtime.layout import Board, Frame, Mailbox, Row, Run, Status

# A mailbox's word is: how many threads may take part, the first task, and the one after the last.
_TASK_BITS = 27
_TASK_MASK = (1 << _TASK_BITS) - 1
# About a millisecond, which bridges the Python between two runs.
_SPINS = 30_000
# A long kernel is cut into rounds, each with enough tasks that its threads finish about together.
_LEAST_TASKS_IN_ROUND = 4
_OWN_OPERANDS = 2


@steps.step
def launch(here: steps.Here) -> None:
    """the number of tasks, the number of operations, and the kernel's arguments"""
    f, run, frame, row = here
    tasks, work = (frame[word] for word in here.operands(_OWN_OPERANDS))
    task_work, first_task = (work // tasks.at_least(1)).at_least(steps.LEAST_WORK), run[Run.NEXT_TASK]
    in_round = (steps.WORK_BETWEEN_PAUSES // task_work).at_least(_LEAST_TASKS_IN_ROUND) * frame[Frame.THREADS]
    count = (tasks - first_task).at_most(in_round)
    _run_round(f, run.pointer(Run.POOL, I64), frame, row, first_task, count)
    f.fail_if(frame[Frame.FAILURE] != 0, Status.FAILED)
    with f.when(first_task + count < tasks, rarely=True):
        run[Run.NEXT_TASK] = first_task + count
        frame[Frame.NEXT_STEP] -= 1
        f.leave(Status.PAUSED)
    run[Run.NEXT_TASK] = 0
    f.fail_if(run[Run.IS_WATCHED] != 0, Status.STEPPED)
    here.count_work(count * task_work)
    here.pause_if_due()


def _run_round(f: Function, board: Pointer, frame: Pointer, row: Pointer, first_task: Vector, tasks: Vector) -> None:
    team = frame[Frame.THREADS].at_most(tasks)
    is_shared = f.variable(f.constant(0) != 0)
    with f.when(team > 1):
        # While another run has the workers, this one works alone.
        is_shared.value = (board + Board.OWNED).compare_and_swap(0, 1)
    with f.when(is_shared.value):
        board[Board.FIRST_TASK] = first_task
        _share(f, board, frame, row, tasks, team)
        (board + Board.OWNED).atomic_store(0)
    with f.when(~is_shared.value):
        for task in f.range(first_task, first_task + tasks):
            _run_task(f, frame, row, task, 0, is_first=task == first_task)


def _run_task(f: Function, frame: Pointer, row: Pointer, task: Vector, thread: Index, is_first: Vector) -> None:
    scratch = frame.pointer(Frame.SCRATCH, U8) + frame[Frame.SCRATCH_BYTES] * thread
    with f.when(is_first):
        # A kernel may note here what it has left in its scratch memory for this thread's next task.
        scratch.view(I64)[0] = -1
    arguments = row.pointer(Row.OPERANDS, I32) + _OWN_OPERANDS
    failure = f.call_through(row.pointer(Row.KERNEL, U8), frame, arguments, task, scratch)
    with f.when(failure != 0, rarely=True):
        (frame + Frame.FAILURE).atomic_store(failure)


def _sleep(board: Pointer, mailbox: Pointer, microseconds: int) -> None:
    """Until the mailbox's lock is released, or for so long unless that is -1."""
    f, lock = board.function, mailbox.pointer(Mailbox.LOCK, U8)
    f.call_through(board.pointer(Board.SLEEP, U8), lock, f.constant(microseconds), f.constant(0, I32))


def _mailbox(board: Pointer, thread: Index) -> Pointer:
    return board + (thread * Mailbox.SIZE + Board.SIZE)


def _share(f: Function, board: Pointer, frame: Pointer, row: Pointer, tasks: Vector, team: Vector) -> None:
    board.store_pointer(Board.FRAME, frame)
    board.store_pointer(Board.ROW, row)
    (board + Board.DONE).atomic_store(0)
    for thread in f.range(team):
        mailbox = _mailbox(board, thread)
        front, back = (tasks * thread + team - 1) // team, (tasks * (thread + 1) + team - 1) // team
        mailbox.exchange((team << 2 * _TASK_BITS) | (front << _TASK_BITS) | back)
        with f.when((mailbox + Mailbox.ASLEEP).atomic_load() != 0), f.when((mailbox + Mailbox.ASLEEP).exchange(0) != 0):
            f.call_through(board.pointer(Board.WAKE, U8), mailbox.pointer(Mailbox.LOCK, U8))
    _drain(f, board, f.constant(0), team)

    spins = f.variable(0)
    with f.forever() as leave_if:
        leave_if((board + Board.DONE).atomic_load() == tasks)
        f.pause()
        spins.value += 1
        with f.when(spins.value > _SPINS, rarely=True):
            # The worker may need this very core. Nobody releases this lock, so waiting for it is a short sleep.
            _sleep(board, _mailbox(board, 0), microseconds=50)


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
                frame, row = board.pointer(Board.FRAME, I64), board.pointer(Board.ROW, I64)
                _run_task(f, frame, row, task, thread, is_first=done.value == 0)
                done.value += 1
    with f.when(done.value > 0):
        (board + Board.DONE).fetch_add(done.value)


@functools.cache
def worker(target: Target) -> Routine:
    """A worker's whole life."""
    f = Function("worker", target)
    mailbox = f.pointer_parameter(I64)
    thread = mailbox[Mailbox.THREAD]
    board = mailbox + (thread * -Mailbox.SIZE - Board.SIZE)
    spins = f.variable(0)
    with f.forever():
        word = mailbox.atomic_load()
        with f.when(_has_tasks(word)):
            _drain(f, board, thread, word >> 2 * _TASK_BITS)
            spins.value = 0
        f.pause()
        spins.value += 1
        with f.when(spins.value > _SPINS):
            asleep = mailbox + Mailbox.ASLEEP
            asleep.exchange(1)
            # Whoever clears the flag decides: if that was the caller, it has released the lock.
            must_wait = f.variable(~_has_tasks(mailbox.atomic_load()))
            with f.when(~must_wait.value):
                must_wait.value = asleep.exchange(0) == 0
            with f.when(must_wait.value):
                _sleep(board, mailbox, microseconds=-1)
            spins.value = 0
    return f.finish()
