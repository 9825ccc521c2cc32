"""The generated code that launches a kernel, and shares its tasks among threads.

A run takes a board, and posts each launch there with one word, however many threads there are. The caller has the
first *seat*, and workers that see the notice take the others. Each seat has a *share*: a range of tasks that follows
from the notice. A thread takes tasks from the front of its own share, which keeps neighbouring tasks on one core, and
then from the back of the others'. Each seat wakes two more.

The caller waits for tasks rather than for threads, so a worker that is asleep, descheduled, helping another run or
lost in a fork stalls nothing.
"""

import functools
from typing import NamedTuple, Self

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer, Variable
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, U8, Index, Vector, where
from onnxjit.compiler.plan import steps
from onnxjit.runtime.layout import APART, MAX_BOARDS, Board, Frame, Pool, Row, Run, Sleeper, Status

# A notice is a serial number and two counts, and so is a share's word: those taken from its front and from its back.
# A share whose serial number is old has had none taken, so the caller need not clear it.
_LOW_BITS, _SERIAL_SHIFT = 12, 32
_MAX_TASKS_IN_SHARE = 1 << (_LOW_BITS - 1)
# About a millisecond, which bridges the Python between two runs.
_SPINS = 30_000
# A long kernel is cut into rounds, each with enough tasks that its threads finish about together.
_LEAST_TASKS_IN_SHARE = 4
_OWN_OPERANDS = 2


@steps.step
def launch(here: steps.Here) -> None:
    """the number of tasks, the number of operations, and the kernel's arguments"""
    f, run, frame, row = here
    tasks, work = (frame[word] for word in here.operands(_OWN_OPERANDS))
    task_work, first_task = (work // tasks.at_least(1)).at_least(steps.LEAST_WORK), run[Run.NEXT_TASK]
    in_share = (steps.WORK_BETWEEN_PAUSES // task_work).clamp(_LEAST_TASKS_IN_SHARE, _MAX_TASKS_IN_SHARE)
    seats = _seats(run, frame[Frame.THREADS], tasks - first_task)
    count = (tasks - first_task).at_most(in_share * seats)
    with f.when(seats > 1):
        _share(run.pointer(Run.POOL, I64), run.pointer(Run.BOARD, I64), frame, row, first_task, count, seats)
    with f.when(seats == 1):
        for task in f.range(first_task, first_task + count):
            _run_task(frame, row, task, 0, is_first=task == first_task)
    f.fail_if(frame[Frame.FAILURE] != 0, Status.FAILED)
    with f.when(first_task + count < tasks, rarely=True):
        run[Run.NEXT_TASK] = first_task + count
        frame[Frame.NEXT_STEP] -= 1
        f.leave(Status.PAUSED)
    run[Run.NEXT_TASK] = 0
    f.fail_if(run[Run.IS_WATCHED] != 0, Status.STEPPED)
    here.count_work(count * task_work)
    here.pause_if_due()


def _run_task(frame: Pointer, row: Pointer, task: Vector, seat: Index, is_first: Vector) -> None:
    f = frame.function
    scratch = frame.pointer(Frame.SCRATCH, U8) + frame[Frame.SCRATCH_BYTES] * seat
    with f.when(is_first):
        # A kernel may note here what it has left in its scratch memory for this thread's next task.
        scratch.view(I64)[0] = -1
    arguments = row.pointer(Row.OPERANDS, I32) + _OWN_OPERANDS
    failure = f.call_through(row.pointer(Row.KERNEL, U8), frame, arguments, task, scratch)
    with f.when(failure != 0, rarely=True):
        (frame + Frame.FAILURE).atomic_store(failure)


# The caller


def _board(pool: Pointer, number: Vector) -> Pointer:
    return pool.pointer(Pool.BOARDS, I64) + number * Board.SIZE


def _take_board(run: Pointer, pool: Pointer) -> None:
    """The first that is free, if any is. The entry point gives it back."""
    f = run.function
    number = f.variable(0)
    with f.forever() as leave_if:
        leave_if((run[Run.BOARD] != 0) | (number.value == pool[Pool.BOARD_COUNT]))
        board = _board(pool, number.value)
        with f.when((board + Board.IS_TAKEN).compare_and_swap(0, 1)):
            run.store_pointer(Run.BOARD, board)
            run[Run.BOARD_NUMBER] = number.value
            (pool + Pool.CALLERS).fetch_add(1)
            with f.when((pool + Pool.BOARDS_USED).atomic_load() <= number.value, rarely=True):
                (pool + Pool.BOARDS_USED).fetch_max(number.value + 1)
        number.value += 1


def _seats(run: Pointer, threads: Vector, tasks: Vector) -> Vector:
    """How many threads a launch gets. Runs that overlap use different workers, and leave a core for each caller."""
    f, pool = run.function, run.pointer(Run.POOL, I64)
    wanted, seats = threads.at_most(tasks), f.variable(1)
    with f.when(wanted > 1):
        _take_board(run, pool)
        spare_cores = threads.at_least((pool + Pool.CORES).atomic_load()) - (pool + Pool.CALLERS).atomic_load()
        workers = (pool + Pool.WORKERS).atomic_load().at_most(spare_cores)
        with f.when((run[Run.BOARD] != 0) & (workers > 0)):
            board = run.pointer(Run.BOARD, I64)
            (board + Board.WORKERS).atomic_store(workers)
            (board + Board.FIRST_WORKER).atomic_store(run[Run.BOARD_NUMBER] * (threads - 1) % workers)
            seats.value = wanted.at_most(workers + 1)
    return seats.value


def _share(
    pool: Pointer, board: Pointer, frame: Pointer, row: Pointer, first_task: Vector, tasks: Vector, seats: Vector
) -> None:
    f = board.function
    board.store_pointer(Board.FRAME, frame)
    board.store_pointer(Board.ROW, row)
    board[Board.FIRST_TASK] = first_task
    notice = _word((board[Board.NOTICE] >> _SERIAL_SHIFT) + 1, tasks, seats)
    (board + Board.NOTICE).exchange(notice)
    _Launch.on(pool, board, notice).take_part(f.constant(0), is_caller=True)

    spins, caller = f.variable(0), board + Board.CALLER
    with f.forever() as leave_if:
        leave_if((board + Board.DONE).atomic_load() == tasks)
        f.pause()
        spins.value += 1
        # The worker may need this very core.
        with f.when(spins.value > _SPINS, rarely=True):
            (caller + Sleeper.IS_ASLEEP).exchange(1)
            _sleep(pool, caller, unless=(board + Board.DONE).atomic_load() == tasks)
    (board + Board.DONE).atomic_store(0)


# Any thread


def _word(serial: Vector, high: Index, low: Index) -> Vector:
    return (serial << _SERIAL_SHIFT) + high * (1 << _LOW_BITS) + low


def _counts(word: Vector) -> tuple[Vector, Vector]:
    return (word & (1 << _SERIAL_SHIFT) - 1) >> _LOW_BITS, word & (1 << _LOW_BITS) - 1


def _sleep(pool: Pointer, sleeper: Pointer, unless: Vector) -> None:
    """For a thread that has said that it sleeps, and has then looked for work once more."""
    f = pool.function
    # Whoever clears the flag decides: if that was another thread, it releases the lock.
    must_wait = f.variable(~unless)
    with f.when(unless):
        must_wait.value = (sleeper + Sleeper.IS_ASLEEP).exchange(0) == 0
    with f.when(must_wait.value):
        f.call_through(pool.pointer(Pool.SLEEP, U8), sleeper.pointer(Sleeper.LOCK, U8), f.constant(1, I32))


def _wake(pool: Pointer, sleeper: Pointer) -> None:
    f, flag = pool.function, sleeper + Sleeper.IS_ASLEEP
    with f.when(flag.atomic_load() != 0, rarely=True), f.when(flag.exchange(0) != 0):
        f.call_through(pool.pointer(Pool.WAKE, U8), sleeper.pointer(Sleeper.LOCK, U8))


def _wrapped(number: Vector, count: Vector) -> Vector:
    """A number that is under twice the count, modulo the count."""
    return where(number < count, number, number - count)


class _Launch(NamedTuple):
    """As one thread has read it. A late worker may read words of the next one, but can then take no task."""

    pool: Pointer
    board: Pointer
    notice: Vector
    tasks: Vector
    seats: Vector
    workers: Vector
    first_worker: Vector

    @classmethod
    def on(cls, pool: Pointer, board: Pointer, notice: Vector) -> Self:
        workers, first_worker = ((board + word).atomic_load() for word in (Board.WORKERS, Board.FIRST_WORKER))
        return cls(pool, board, notice, *_counts(notice), workers, first_worker.at_most(workers - 1))

    def seat_of(self, worker: Vector) -> Vector:
        """It may be beyond the last."""
        seat = 1 + _wrapped(worker + self.workers - self.first_worker, self.workers)
        return where(worker < self.workers, seat, self.seats)

    def take_part(self, seat: Vector, *, is_caller: bool) -> None:
        f, board = self.board.function, self.board
        for other in f.range(seat * 2 + 1, (seat * 2 + 3).at_most(self.seats.at_most(self.workers + 1))):
            worker = _wrapped(self.first_worker + other - 1, self.workers)
            _wake(self.pool, self.pool.pointer(Pool.SLEEPERS, I64) + worker * Sleeper.SIZE)

        distance, is_first = f.variable(0), f.variable(f.constant(0) == 0)
        with f.forever() as leave_if:
            done = self._drain(seat, _wrapped(seat + distance.value, self.seats), is_first)
            with f.when(done > 0):
                is_last = (board + Board.DONE).fetch_add(done) + done == self.tasks
                if not is_caller:
                    with f.when(is_last):
                        _wake(self.pool, board + Board.CALLER)
            distance.value += 1
            leave_if(distance.value == self.seats)
            if is_caller:
                leave_if((board + Board.DONE).atomic_load() == self.tasks)
            else:
                leave_if((board + Board.NOTICE).atomic_load() != self.notice)

    def _drain(self, seat: Vector, owner: Vector, is_first: Variable) -> Vector:
        """Run what is left of one share, and count it. The board cannot change while a task is not yet reported."""
        f, board, serial = self.board.function, self.board, self.notice >> _SERIAL_SHIFT
        start, stop = ((self.tasks * edge + self.seats - 1) // self.seats for edge in (owner, owner + 1))
        share, done = board.pointer(Board.SHARES, I64) + owner * APART, f.variable(0)
        with f.forever() as leave_if:
            word = share.atomic_load()
            # Read second, so that the word cannot be of a later launch.
            leave_if((board + Board.NOTICE).atomic_load() != self.notice)
            front, back = _counts(where(word >> _SERIAL_SHIFT == serial, word, 0))
            leave_if(start + front + back == stop)
            is_own = (owner == seat).to(I64)
            with f.when(share.compare_and_swap(word, _word(serial, front + is_own, back + 1 - is_own))):
                task = board[Board.FIRST_TASK] + where(owner == seat, start + front, stop - 1 - back)
                _run_task(board.pointer(Board.FRAME, I64), board.pointer(Board.ROW, I64), task, seat, is_first.value)
                done.value, is_first.value = done.value + 1, False
        return done.value


# A worker


@functools.cache
def worker(target: Target) -> Routine:
    """A worker's whole life."""
    f = Function("worker", target)
    sleeper = f.pointer_parameter(I64)
    pool, seen = sleeper.pointer(Sleeper.POOL, I64), f.stack(I64, MAX_BOARDS)
    for number in f.range(MAX_BOARDS):
        seen[number] = 0
    spins = f.variable(0)
    with f.forever() as leave_if:
        is_tired = spins.value > _SPINS
        with f.when(is_tired, rarely=True):
            (sleeper + Sleeper.IS_ASLEEP).exchange(1)
        leave_if((pool + Pool.IS_CLOSED).atomic_load() != 0)
        has_worked = _help(pool, sleeper[Sleeper.NUMBER], seen)
        with f.when(is_tired, rarely=True):
            _sleep(pool, sleeper, unless=has_worked)
        spins.value = where(is_tired | has_worked, 0, spins.value + 1)
        f.pause()
    return f.finish()


def _help(pool: Pointer, worker: Vector, seen: Pointer) -> Vector:
    """Take part in each new launch that has a seat for this worker, and say whether any had."""
    f = pool.function
    has_worked = f.variable(f.constant(0) != 0)
    for number in f.range((pool + Pool.BOARDS_USED).atomic_load()):
        board = _board(pool, number)
        notice = (board + Board.NOTICE).atomic_load()
        with f.when(notice != seen[number]):
            seen[number] = notice
            new = _Launch.on(pool, board, notice)
            seat = new.seat_of(worker)
            with f.when(seat < new.seats):
                new.take_part(seat, is_caller=False)
                has_worked.value = True
    return has_worked.value
