"""Trying cases in a process of their own, where a crash, a hang or a flood of memory harms nothing else."""

import faulthandler
import multiprocessing
import os
import pickle
import resource
import signal
import threading
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

from ownership import assert_no_descriptor_is_lost, assert_outputs_are_apart

import onnxjit

MEMORY_BYTES = 3 << 30
# A valid model may run for ever, but then it must heed the terminate flag.
SECONDS_TO_TERMINATE = 2
# Of processor time, which does not depend on what else the machine is doing.
SECONDS_TO_HANG = 30
SECONDS_TO_DEADLOCK = 300


class Case(NamedTuple):
    name: str
    model: bytes
    feeds: list[dict]  # for one session, in this order
    optimise: bool = True
    may_run_for_ever: bool = True


class Outcome(NamedTuple):
    kind: str  # "ran", "refused", or what went wrong and where
    details: str = ""

    @property
    def is_finding(self):
        return self.kind not in ("ran", "refused")


def attempt(case):
    """In this process. Only onnxjit's own exceptions are acceptable."""
    try:
        return Outcome("ran" if _run(case) else "refused")
    except onnxjit.Error:
        return Outcome("refused")
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome(f"{type(error).__name__} in {Path(place.filename).stem}.{place.name}", traceback.format_exc())


def _run(case):
    options = onnxjit.SessionOptions()
    options.intra_op_num_threads = 2
    if not case.optimise:
        options.graph_optimization_level = onnxjit.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxjit.InferenceSession(case.model, options)
    names = [port.name for port in session.get_inputs()]
    if any(case.feeds[0].get(name) is None for name in names):
        return False
    accepted = [_accepts(session, {x: feeds[x] for x in names}, case.may_run_for_ever) for feeds in case.feeds]
    return any(accepted)


def _accepts(session, feeds, may_run_for_ever):
    before, options = pickle.dumps(feeds), onnxjit.RunOptions()
    timer = threading.Timer(SECONDS_TO_TERMINATE, setattr, (options, "terminate", True))
    if may_run_for_ever:
        timer.start()
    try:
        outputs = session.run(None, feeds, options)
    except onnxjit.Error:
        return options.terminate  # a run that had to be stopped was not refused
    finally:
        timer.cancel()
        assert pickle.dumps(feeds) == before, "the run changed its inputs"
    assert_outputs_are_apart(outputs, feeds.values())
    assert_no_descriptor_is_lost(session)
    return True


def prepare_process(folder):
    os.environ.update(ONNXJIT_CHECKED="1", ONNXJIT_CACHE_DIR=str(folder / "cache"), ONNXJIT_CACHE_BYTES=str(64 << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    warnings.simplefilter("ignore")


def _serve(connection, folder):
    prepare_process(folder)
    with open(folder / "last-words", "w") as last_words:
        faulthandler.enable(last_words)
        faulthandler.register(signal.SIGPROF, last_words, chain=True)
        for case in iter(connection.recv, None):
            signal.setitimer(signal.ITIMER_PROF, SECONDS_TO_HANG)
            connection.send(attempt(case))


class Subject:
    """A child process that tries case after case, and is replaced when it dies."""

    def __init__(self, folder):
        self._folder = folder
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._folder), daemon=True)
        self._process.start()
        theirs.close()

    def attempt(self, case):
        try:
            self._connection.send(case)
            if self._connection.poll(SECONDS_TO_DEADLOCK):
                return self._connection.recv()
            self._process.kill()
        except (EOFError, ConnectionError):
            pass
        self._process.join()
        code = self._process.exitcode
        kind = "hang" if -code in (signal.SIGPROF, signal.SIGKILL) else f"crash with status {code}"
        outcome = Outcome(f"{kind} from {case.name}", (self._folder / "last-words").read_text())
        self.close()
        self._start()
        return outcome

    def close(self):
        self._process.kill()
        self._process.join()
        self._connection.close()
