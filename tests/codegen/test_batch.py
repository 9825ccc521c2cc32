"""Compiling routines on several threads."""

import os
import threading

import pytest

from onnxjit.codegen import batch, llvm, maths, targets
from onnxjit.codegen.function import Function
from onnxjit.codegen.vectors import F32


@pytest.fixture
def routines(monkeypatch):
    batch._wait_for_begun()  # for sessions that other tests made and never ran
    monkeypatch.setattr(batch, "_remembered", batch.OrderedDict())
    made = []
    for number in range(batch._MAX_WAITING + 8):
        f = Function("scale", targets.select())
        data = f.pointer_parameter(F32)
        for position in f.range(f.parameter()):
            data[position] = maths.exp(data[position]) * number
        if made:
            f.call(made[0], data, 1)
        made.append(f.finish(optimise=number % 3 > 0))
    return made


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "onnxjit-compiler"]


def one_by_one(routines):
    return {routine.name: llvm.compile_object(routine.source, llvm.host()) for routine in routines}


@pytest.mark.parametrize("threads", [1, 4])
def test_the_code_is_the_same_on_any_number_of_threads(routines, threads):
    with batch.Batch(llvm.host(), threads) as compiling:
        compiling.start(routines[-1])
        assert list(compiling.objects(routines).items()) == list(one_by_one(routines).items())
    assert not helpers()


def test_the_caller_works_alone_if_no_thread_can_start(routines, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with batch.Batch(llvm.host(), 4) as compiling:
        assert compiling.objects(routines[:3]) == one_by_one(routines[:3])


def test_an_interrupted_batch_leaves_no_thread_and_spoils_no_later_one(routines):
    with pytest.raises(KeyboardInterrupt), batch.Batch(llvm.host(), 2) as compiling:
        for routine in routines:
            compiling.start(routine)
        raise KeyboardInterrupt
    assert not helpers()
    with batch.Batch(llvm.host(), 2) as compiling:
        assert compiling.objects(routines) == one_by_one(routines)


def test_a_routine_is_compiled_once_in_a_process(routines, monkeypatch):
    with batch.Batch(llvm.host(), 1) as compiling:
        first = compiling.objects(routines[:2])
    monkeypatch.setattr(batch, "Module", None)
    with batch.Batch(llvm.host(), 1) as compiling:
        assert compiling.objects(routines[:2]) == first


def test_the_next_batch_takes_over_what_was_begun_ahead(routines, monkeypatch):
    monkeypatch.setattr(batch, "_begun", {})
    batch.begin(routines[:5], llvm.host(), 2)
    monkeypatch.setattr(batch, "Module", None)
    with batch.Batch.resumed(llvm.host(), 1) as compiling:
        assert compiling.objects(routines[:5]) == one_by_one(routines[:5])
    assert not helpers() and not batch._begun


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_fork_waits_for_what_was_begun_ahead(routines, monkeypatch):
    monkeypatch.setattr(batch, "_begun", {})
    batch.begin(routines[:20], llvm.host(), 2)
    if not (child := os.fork()):
        os._exit(20 - len(batch._remembered))
    assert os.waitpid(child, 0)[1] == 0 and not helpers() and not batch._begun
