"""Changes to a model or to its inputs. Most keep it well-formed, so that they reach past the parser."""

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

# Sizes in between are left out: they are valid, and merely slow.
INTEGERS = [*range(-4, 10), 0, 1, -1, 16, 17, 33, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.3, 2.5, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan]
SIZES = [0, 1, 1, 2, 3, 5, 8, 17]
WORDS = ["", "none", "max", "mul", "edge", "wrap", "cubic", "nearest", "SAME_LOWER", "VALID", "reverse", "ii->i", "é"]
ELEMENT_TYPES = sorted(helper.get_all_tensor_dtypes())
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def changed_value(random, value):
    """An input or a weight with another shape, rank or element."""
    if isinstance(value, list):
        return [changed_value(random, item) for item in value if random.random() < 0.8]
    if not isinstance(value, np.ndarray):
        return value
    shape, choice = list(value.shape), random.random()
    if choice < 0.5 and value.size and value.dtype != object:
        changed = value.copy()
        with np.errstate(all="ignore"):
            number = np.array(random.choice(INTEGERS if value.dtype.kind in "iub" else FLOATS)).astype(value.dtype)
        changed.reshape(-1)[random.randrange(value.size)] = number
        return changed
    if choice < 0.85 and shape:
        shape[random.randrange(len(shape))] = random.choice(SIZES)
    else:
        _change_list(random, shape, SIZES)
    return np.resize(value, shape) if value.size else np.full(shape, "" if value.dtype == object else 0, value.dtype)


def changed_feeds(random, feeds):
    if not feeds:
        return feeds
    name = random.choice(list(feeds))
    if random.random() < 0.7 or not getattr(feeds[name], "ndim", 0):
        return feeds | {name: changed_value(random, feeds[name])}
    # One size changes wherever it occurs, which tends to keep the inputs valid.
    old, new = random.choice(feeds[name].shape), random.choice(SIZES)
    return {
        key: np.resize(x, [new if size == old else size for size in x.shape]) if getattr(x, "size", 0) else x
        for key, x in feeds.items()
    }


def changed_bytes(random, data):
    data = bytearray(data)
    # The structure comes first in a file, and the weights last.
    at = int(random.random() ** 3 * len(data))
    match random.randrange(8):
        case 0:
            del data[at : at + random.choice([1, 4, len(data)])]
        case 1:
            data[at:at] = random.randbytes(random.randint(1, 4))
        case 2 | 3:
            data[at] = random.choice([0, 1, 0x7F, 0x80, 0xFF])
        case _:
            data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def changed_flatbuffer(random, data):
    """Its structure is spread through the file, in words that are mostly small offsets and lengths."""
    words = np.frombuffer(data, "<u4", len(data) // 4).copy()
    small = np.flatnonzero((words > 0) & (words < len(data)))
    at = random.choice(small) if small.size and random.random() < 0.6 else random.randrange(len(words))
    old = int(words[at])
    choices = [old ^ 1 << random.randrange(32), old + 4 * random.randint(-8, 8), random.choice(INTEGERS)]
    words[at] = random.choice(choices) % (1 << 32)
    return words.tobytes()


def _change_list(random, items, choices):
    match random.randrange(4) if items else 0:
        case 0:
            items.insert(random.randint(0, len(items)), random.choice(choices))
        case 1:
            del items[random.randrange(len(items))]
        case _:
            items[random.randrange(len(items))] = random.choice(choices)


def _graphs(graph):
    inner = (a.g for node in graph.node for a in node.attribute if a.type == AttributeProto.GRAPH)
    return [graph, *(found for subgraph in inner for found in _graphs(subgraph))]


def _some_node(random, model):
    return random.choice([node for graph in _graphs(model.graph) for node in graph.node])


def _names(graph):
    return [*(value.name for value in (*graph.input, *graph.initializer)), *(y for n in graph.node for y in n.output)]


def _change_tensor(random, tensor):
    tensor.CopyFrom(numpy_helper.from_array(changed_value(random, numpy_helper.to_array(tensor)), tensor.name))


# Each mutation below changes a model and its feeds in place.


def change_attribute(random, model, feeds):
    node = _some_node(random, model)
    if onnx.defs.has(node.op_type, node.domain) and random.random() < 0.4:
        known = onnx.defs.get_schema(node.op_type, node.domain).attributes
        if absent := sorted(known.keys() - {attribute.name for attribute in node.attribute}):
            name = random.choice(absent)
            node.attribute.insert(0, AttributeProto(name=name, type=int(known[name].type)))
            for _ in range(random.randint(1, 3)):
                _change_attribute(random, node.attribute[0])
            return
    if node.attribute and random.random() < 0.1:
        del node.attribute[random.randrange(len(node.attribute))]
    elif node.attribute:
        _change_attribute(random, random.choice(node.attribute))


def _change_attribute(random, attribute):
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = random.choice(INTEGERS)
        case AttributeProto.FLOAT:
            attribute.f = random.choice(FLOATS)
        case AttributeProto.STRING:
            attribute.s = random.choice(WORDS).encode()
        case AttributeProto.INTS:
            _change_list(random, attribute.ints, INTEGERS)
        case AttributeProto.FLOATS:
            _change_list(random, attribute.floats, FLOATS)
        case AttributeProto.STRINGS:
            _change_list(random, attribute.strings, [word.encode() for word in WORDS])
        case AttributeProto.TENSOR if attribute.t.data_type:
            _change_tensor(random, attribute.t)


def change_weight(random, model, feeds):
    if model.graph.initializer:
        _change_tensor(random, random.choice(model.graph.initializer))


def change_input(random, model, feeds):
    feeds.update(changed_feeds(random, feeds))


def store_input(random, model, feeds):
    """An input becomes a weight, which the compiler may fold or pack."""
    for port in list(model.graph.input):
        if isinstance(feeds.get(port.name), np.ndarray) and random.random() < 0.6:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(port.name), port.name))
            model.graph.input.remove(port)


def change_type(random, model, feeds):
    code, share = random.choice(ELEMENT_TYPES), random.choice([0.4, 1])
    dtype = helper.tensor_dtype_to_np_dtype(code)
    for port in model.graph.input:
        x = feeds.get(port.name)
        if isinstance(x, np.ndarray) and x.dtype.kind in "fiub" and random.random() < share:
            with np.errstate(all="ignore"):
                feeds[port.name] = x.astype(str).astype(object) if dtype.kind == "O" else x.astype(dtype)
            port.type.tensor_type.elem_type = code


def rewire(random, model, feeds):
    graph = random.choice([graph for graph in _graphs(model.graph) if graph.node])
    node, names = random.choice(graph.node), _names(model.graph) + _names(graph)
    if random.random() < 0.8:
        _change_list(random, node.input, ["", *names])
    else:
        _change_list(random, node.output, ["", "spare"])


def change_subgraph_port(random, model, feeds):
    """A subgraph gives another value, or takes or gives one too few."""
    if subgraphs := [graph for graph in _graphs(model.graph)[1:] if graph.output]:
        graph = random.choice(subgraphs)
        if random.random() < 0.8:
            name = random.choice(_names(graph) or _names(model.graph))
            random.choice(graph.output).CopyFrom(helper.make_empty_tensor_value_info(name))
        else:
            (graph.input if graph.input and random.random() < 0.5 else graph.output).pop()


def change_operator(random, model, feeds):
    node = _some_node(random, model)
    node.op_type = random.choice(OPERATORS)
    del node.attribute[:]


def add_reader(random, model, feeds):
    """A further node reads an output, which tries it as part of a fused kernel or before another region."""
    output = random.choice(model.graph.output)
    op = random.choice(["Abs", "Transpose", "ReduceMax", "Flatten", "Softmax", "Shape", "NonZero", "Add", "MatMul"])
    operands = [output.name] * (2 if op in ("Add", "MatMul") else 1)
    output.CopyFrom(helper.make_empty_tensor_value_info(f"{output.name}'"))
    model.graph.node.append(helper.make_node(op, operands, [output.name]))


def change_opset(random, model, feeds):
    random.choice(model.opset_import).version = random.randint(0, onnx.defs.onnx_opset_version() + 1)


MUTATIONS = {
    change_attribute: 6,
    change_weight: 3,
    change_input: 4,
    store_input: 3,
    change_type: 2,
    rewire: 2,
    change_subgraph_port: 2,
    change_operator: 1,
    add_reader: 2,
    change_opset: 1,
}


def declare_inputs(random, model, feeds):
    """Make the inputs' shapes open, or those of the feeds, so that few are refused at the door."""
    style = random.choice(["fixed", "open", "no rank"])
    for port in model.graph.input:
        if isinstance(x := feeds.get(port.name), np.ndarray):
            shape = {"fixed": x.shape, "open": [None] * x.ndim, "no rank": None}[style]
            port.type.CopyFrom(helper.make_tensor_type_proto(port.type.tensor_type.elem_type, shape))
