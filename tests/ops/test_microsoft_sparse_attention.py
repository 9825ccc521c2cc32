"""SparseAttention, against onnxruntime and against GroupQueryAttention with a mask."""

import numpy as np
import onnxruntime
import pytest
from microsoft_support import evaluate, floats, model_of, rejects, rotary_tables
from support import assert_same

OP, HEAD, BLOCK, BLOCKS = "SparseAttention", 16, 16, 5
HEADS = {"num_heads": 4, "kv_num_heads": 2}
ROW, COLUMN = np.indices((BLOCKS, BLOCKS))
LAYOUTS = np.array([(COLUMN == ROW) | ((COLUMN < ROW) & (COLUMN % stride == 1)) for stride in (2, 3)])


def step(new, lengths, *, packed=False):
    batch, columns = len(lengths), np.full((2, 12), -1, np.int32)
    for listed, layout in zip(columns, LAYOUTS, strict=True):
        listed[: layout.sum()] = layout.nonzero()[1]
    inputs = {"q": floats(batch, new, (8 if packed else 4) * HEAD)}
    inputs |= {name: None if packed else floats(batch, new, 2 * HEAD) for name in "kv"}
    inputs |= {name: floats(batch, 2, BLOCK * BLOCKS, HEAD) for name in ("past_key", "past_value")}
    inputs |= {"rows": np.pad(LAYOUTS.sum(2).cumsum(1), [(0, 0), (1, 0)]).astype(np.int32), "columns": columns}
    inputs |= {"total": np.array(max(lengths), np.int32), "lengths": np.int32(lengths)}
    return inputs | rotary_tables(BLOCK * BLOCKS, HEAD // 2)


def peer_in_place(inputs, **attributes):
    """onnxruntime runs it only with each present bound to its past."""
    session = onnxruntime.InferenceSession(model_of(OP, inputs, 3, **attributes).SerializeToString())
    binding, feeds = session.io_binding(), {port.name: inputs[port.name].copy() for port in session.get_inputs()}
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output("y0")
    for present, past in (("y1", "past_key"), ("y2", "past_value")):
        binding.bind_ortvalue_output(present, onnxruntime.OrtValue.ortvalue_from_numpy(feeds[past]))
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(("new", "lengths"), [(70, [70, 70]), (1, [49]), (1, [80, 80])])
@pytest.mark.parametrize("attributes", [{"scale": 0.4}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}])
def test_steps(new, lengths, attributes):
    inputs, attributes = step(new, lengths, packed="scale" not in attributes), attributes | HEADS
    got = evaluate(OP, inputs, 3, sparse_block_size=BLOCK, compiles="scale" in attributes, **attributes)
    want = peer_in_place(inputs, sparse_block_size=BLOCK, **attributes)
    assert_same(got[0], want[0], 1e-4, 1e-5)
    assert_same([x[:, :, : lengths[0]] for x in got[1:]], [x[:, :, : lengths[0]] for x in want[1:]], 1e-4, 1e-5)


@pytest.mark.parametrize(("new", "lengths"), [(1, [80, 35]), (20, [60])])
def test_ragged_batches_and_later_chunks(new, lengths):
    inputs = step(new, lengths)
    places = np.int64(lengths)[:, None] + np.arange(-new, 0)
    seen = LAYOUTS[np.arange(4) % 2][:, places // BLOCK][..., np.arange(max(lengths)) // BLOCK].swapaxes(0, 1)
    dense = {name: inputs[name] for name in ("q", "k", "v", "past_key", "past_value")}
    dense |= {"last": inputs["lengths"] - 1} | {name: inputs[name] for name in ("total", "cos", "sin")}
    dense |= {"positions": None, "bias": np.where(seen, 0, -np.inf).astype(np.float32)}
    want = evaluate("GroupQueryAttention", dense, 3, do_rotary=1, compiles=False, **HEADS)
    assert_same(evaluate(OP, inputs, 3, sparse_block_size=BLOCK, do_rotary=1, **HEADS), want, 1e-4, 1e-5)


def test_bad_layouts_are_refused():
    inputs = step(1, [49])
    rejects(OP, inputs, "layouts are shorter", sparse_block_size=8, **HEADS)
    for name, change in (("columns", BLOCKS), ("columns", -9), ("rows", 20)):
        rejects(OP, inputs | {name: inputs[name] + change}, "range|bounds", sparse_block_size=BLOCK, **HEADS)
