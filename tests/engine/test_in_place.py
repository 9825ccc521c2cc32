"""Writing outputs where they are bound, and updating what nothing reads again."""

import gc
import weakref

import numpy as np
import pytest
from support import assert_same, parse, plain, run_with_kernels, session
from tracing import normal

import onnxjit
from onnxjit.api import values
from onnxjit.engine import offers

UPDATE = "new = ScatterND(cache, at, row)"
PORTS = "(float[n,8] cache, int64[1,1] at, float[1,8] row, bool c)"
FEED = {"cache": normal(5, 8), "at": np.int64([[2]]), "row": normal(1, 8), "c": np.array(True)}
IN_BRANCH = """new = If(c) <
    then_branch = t () => (p) { p = ScatterND(cache, at, row) }, else_branch = e () => (q) { q = Neg(cache) }>"""
OF_SAME = IN_BRANCH.replace("cache", "same")


def run_bound(compiled, feed, buffers):
    """The kinds of kernel that ran, and the other outputs."""
    binding, options, events = compiled.io_binding(), onnxjit.RunOptions(), []
    options.observe = events.append
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for port in compiled.get_outputs():
        if port.name in buffers:
            binding.bind_ortvalue_output(port.name, onnxjit.OrtValue.ortvalue_from_numpy(buffers[port.name]))
        else:
            binding.bind_output(port.name)
    compiled.run_with_iobinding(binding, options)
    return [event.kernel.rpartition("_")[0] for event in events], binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("text", [UPDATE, IN_BRANCH, "i = NonZero(at) first = Neg(cache) new = Mul(first, row)"])
def test_a_bound_output_is_written_directly(text, monkeypatch):
    model, buffer = parse(f"{PORTS} => (new) {{ {text} }}"), np.zeros((5, 8), np.float32)
    monkeypatch.setattr(values, "fill", lambda *_: pytest.fail("the output was copied"))
    run_bound(session(model), FEED, {"new": buffer})
    assert_same([buffer], plain(model, FEED))


@pytest.mark.parametrize("text", [UPDATE, IN_BRANCH])
def test_a_cache_that_is_bound_twice_is_updated_without_a_copy(text):
    model, cache = parse(f"{PORTS} => (new) {{ {text} }}"), FEED["cache"].copy()
    compiled = session(model)
    kernels, _ = run_bound(compiled, FEED | {"cache": cache}, {"new": cache})
    assert kernels == ["scatter"]
    assert_same([cache], plain(model, FEED))
    before = FEED["cache"].copy()
    compiled.run(None, FEED)
    assert_same(FEED["cache"], before)


@pytest.mark.parametrize(
    "text",
    [
        f"{UPDATE} other = Sub(new, cache)",
        f"{UPDATE} other = Identity(cache)",
        f"{IN_BRANCH} other = Sub(new, cache)",
        f"items = SequenceConstruct(cache) {UPDATE} other = SequenceAt(items, zero)",
        f"items = SequenceConstruct(cache) same = SequenceAt(items, zero) {OF_SAME} other = Sub(new, same)",
        "t = Transpose(cache) g = MatMul(cache, t) new = MatMul(g, cache) other = Neg(row)",
    ],
    ids=["read later", "an output", "read after the branch", "held by NumPy", "returned by NumPy", "not a copy"],
)
def test_an_input_that_is_still_needed_is_not_written_over(text):
    model, cache = parse(f"{PORTS} => (new, other) {{ {text} }}", zero=np.int64(0)), FEED["cache"].copy()
    _, outputs = run_bound(session(model), FEED | {"cache": cache}, {"new": cache})
    assert_same([cache, outputs[1]], plain(model, FEED), atol=1e-4)


def test_buffers_that_partly_overlap_inputs_get_the_right_values():
    model, memory = parse(f"{PORTS} => (new) {{ {UPDATE} }}"), normal(6, 8)
    for feed in (FEED | {"cache": memory[1:]}, FEED | {"cache": memory[:5], "row": memory[:1]}):
        expected = plain(model, feed)
        run_bound(session(model), feed, {"new": memory[:5]})
        assert_same([memory[:5]], expected)


def test_a_loop_updates_what_it_carries_without_copying_it():
    body = """b (int64 i, bool go, h) => (again, g) {
        again = Identity(go) before = Sub(i, one) previous = Gather(h, before) next = Unsqueeze(previous, front)
        place = Unsqueeze(i, axes) g = ScatterND(h, place, next)
    }"""
    text = f"(float[n,8] x, int64 count) => (y) {{ y = Loop<body = {body}>(count, , x) }}"
    model = parse(text, one=np.int64(1), front=np.int64([0]), axes=np.int64([0, 1]))
    compiled, x = session(model), normal(9, 8)
    steps = []
    for count in (1, 2, 3):
        feed = {"x": x.copy(), "count": np.array(count)}
        outputs, kernels = run_with_kernels(compiled, feed)
        assert_same([*outputs, feed["x"]], [*plain(model, feed), x])
        steps.append(len(kernels))
    # Only the first iteration copies, since its operand is the caller's.
    assert steps[2] - steps[1] == steps[1] - steps[0] == steps[0] - 1


def bind(compiled, feed, **buffers):
    binding = compiled.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for name, array in buffers.items():
        binding.bind_ortvalue_output(name, onnxjit.OrtValue.ortvalue_from_numpy(array))
    return binding


def test_a_repeated_run_looks_only_at_the_inputs_that_were_bound_again(monkeypatch):
    compiled, cache = session(parse(f"{PORTS} => (new) {{ {UPDATE} }}")), np.zeros((5, 8), np.float32)
    binding = bind(compiled, FEED | {"cache": cache}, new=cache)
    compiled.run_with_iobinding(binding)
    looked_at, extent = [], offers.extent
    monkeypatch.setattr(offers, "extent", lambda descriptor: looked_at.append(descriptor) or extent(descriptor))
    monkeypatch.setattr(values, "fill", lambda *_: pytest.fail("the output was copied"))
    for row in range(5):
        binding.bind_cpu_input("at", np.int64([[row]]))
        compiled.run_with_iobinding(binding)
    assert len(looked_at) == 5
    assert_same([cache], [FEED["row"].repeat(5, 0)])


def test_a_binding_stays_right_whatever_happens_between_its_runs():
    model, memory = parse(f"{PORTS} => (new) {{ {UPDATE} }}"), normal(11, 8)
    compiled, random = session(model), np.random.default_rng(0)
    choices = {"cache": [memory[:5], memory[1:6], memory[6:], memory[:10:2]], "row": [memory[:1], memory[5:6]]}
    feeds, buffers = [dict(FEED), dict(FEED)], [memory[:5], memory[6:]]
    bindings = [bind(compiled, FEED, new=buffer) for buffer in buffers]
    for _ in range(200):
        memory[:], which = random.standard_normal(memory.shape), random.integers(2)
        binding, feed = bindings[which], feeds[which]
        for name, arrays in choices.items():
            if random.random() < 0.3:
                feed[name] = arrays[random.integers(len(arrays))]
                binding.bind_cpu_input(name, feed[name])
        if random.random() < 0.1:
            compiled.run(None, FEED | {"cache": normal(7, 8)})
        if random.random() < 0.1:
            with pytest.raises(onnxjit.Fail):
                compiled.run(None, FEED | {"at": np.int64([[9]])})
        expected = plain(model, feed)
        compiled.run_with_iobinding(binding)
        assert_same([buffers[which]], expected)


def test_a_session_keeps_nothing_of_a_binding():
    compiled, cache = session(parse(f"{PORTS} => (new) {{ {UPDATE} }}")), FEED["cache"].copy()
    compiled.run_with_iobinding(bind(compiled, FEED | {"cache": cache}, new=cache))
    alive = weakref.ref(cache)
    del cache
    gc.collect()
    assert alive() is None
