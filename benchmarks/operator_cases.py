"""Single operators and small graphs, at sizes from real models.

A case is ONNX text that computes `y`. Operands whose names are in capitals are stored, and the others are fed.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray

Draw = Callable[[np.random.Generator], NDArray[Any]]


class Case(NamedTuple):
    body: str
    operands: Mapping[str, Any]  # each an array, or a function that draws one
    opset: int = 21
    is_random: bool = False  # then only the mean and the deviation of the result are compared
    feeds_weights: bool = False

    def operators(self) -> set[str]:
        return set(re.findall(r"(?<![\w.])((?:[a-z.]+\.)?[A-Z]\w*) *[<(]", self.body))

    def build(self, *, is_open: bool) -> tuple[bytes, dict[str, NDArray[Any]]]:
        """The model and its feeds. `is_open` leaves the first axis of each input open."""
        numbers = np.random.default_rng(0)
        arrays = {name: np.asarray(x(numbers) if callable(x) else x) for name, x in self.operands.items()}
        imports = f'"": {self.opset}, "com.microsoft": 1, "ai.onnx.ml": 3'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g () => (y) {{ {self.body} }}")
        feeds = {name: array for name, array in arrays.items() if name.islower() or self.feeds_weights}
        for name, array in arrays.items():
            if name not in feeds:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                continue
            shape = [None if is_open and not axis and name.islower() else n for axis, n in enumerate(array.shape)]
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
        return model.SerializeToString(), feeds


CASES: dict[str, Case] = {}


def graph(name: str, body: str, *, opset: int = 21, also_fed: bool = False, random: bool = False, **given: Any) -> None:
    """`also_fed` adds a second case, in which the stored operands are fed too."""
    CASES[name] = Case(
        re.sub(r"\bml\.", "ai.onnx.ml.", re.sub(r"\bms\.", "com.microsoft.", body)), given, opset, random
    )
    if also_fed:
        CASES[f"{name}/fed"] = CASES[name]._replace(feeds_weights=True)


def node(name: str, attributes: str = "", *, outputs: str = "y", **given: Any) -> None:
    """One node, with its operands in order. The name is the operator's, and may go on after a slash."""
    operands = ('""' if x is None else key for key, x in given.items() if key not in ("opset", "also_fed", "random"))
    call = f"{name.partition('/')[0]} {f'<{attributes}>' if attributes else ''} ({', '.join(operands)})"
    graph(name, f"{outputs} = {call}", **{key: x for key, x in given.items() if x is not None})


def normal(*shape: int, dtype: str = "f4", scale: float = 1) -> Draw:
    return lambda numbers: (numbers.standard_normal(shape, np.float32) * scale).astype(dtype)


def uniform(*shape: int, low: float = 0.1, high: float = 0.9, power: int = 1) -> Draw:
    return lambda numbers: numbers.uniform(low, high, shape).astype(np.float32) ** power


def below(limit: int, *shape: int, dtype: str = "i8") -> Draw:
    return lambda numbers: numbers.integers(limit, size=shape).astype(dtype)


def mask(*shape: int, share: float = 0.5) -> Draw:
    return lambda numbers: numbers.random(shape) < share


def boxes(*shape: int, side: float, largest: float = 0.2) -> Draw:
    def draw(numbers: np.random.Generator) -> NDArray[Any]:
        corners, extents = numbers.random((2, *shape, 2), np.float32)
        corners *= 1 - largest
        return np.concatenate([corners, corners + (0.1 + 0.9 * extents) * largest], -1) * side

    return draw


def ints(*values: int) -> NDArray[Any]:
    return np.array(values, np.int64)


def floats(*values: float) -> NDArray[Any]:
    return np.array(values, np.float32)


TOKENS, IMAGE, PHOTO = normal(1, 128, 768), normal(1, 64, 56, 56), normal(1, 3, 512, 512)
WIDE, SAME = normal(768), "pads = [1,1,1,1]"
BYTES, SCALE, ZERO = below(256, 1, 64, 56, 56, dtype="u1"), np.float32(0.05), np.uint8(128)

# Elementwise

for op in (
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Exp", "Erf", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh"),
    *("Asinh", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "HardSigmoid", "HardSwish"),
    *("Softplus", "Softsign", "Mish", "Shrink", "ThresholdedRelu", "IsNaN", "IsInf", "Identity", "Dropout"),
    *("ms.Gelu", "ms.FastGelu", "ms.QuickGelu"),
):
    node(op, x=TOKENS)
for op in ("Log", "Sqrt", "Reciprocal", "Asin", "Acos", "Atanh"):
    node(op, x=uniform(1, 128, 768))
node("Acosh", x=uniform(1, 128, 768, low=1, high=9))
node("Swish", x=TOKENS, opset=24)
for op in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "Equal", "Less", "LessOrEqual", "Greater"):
    node(op, x=TOKENS, z=TOKENS)
for op in ("Exp", "Tanh", "Log", "Sigmoid", "Sin", "Softmax"):
    node(f"{op}/double", x=lambda numbers: numbers.random((128, 768)))
node("GreaterOrEqual", x=TOKENS, Z=floats(0))
node("Add/channels", x=IMAGE, B=normal(64, 1, 1))
node("Add/outer", x=normal(512, 1), z=normal(1, 512))
node("Sub/three-channels", x=normal(1, 512, 512, 3), M=normal(3))
node("Mul/pairs", x=normal(1, 8400, 2), z=normal(1, 8400, 1))
node("Add/half", x=normal(128, 768, dtype="f2"), z=normal(128, 768, dtype="f2"))
node("Div/integers", x=below(10**6, 128, 768), D=ints(91), also_fed=True)
node("Mod/integers", x=below(10**6, 128, 768), D=ints(91), also_fed=True)
node("Mod/floats", "fmod = 1", x=normal(128, 768, scale=9), D=floats(6.28))
node("Pow/square", x=TOKENS, E=floats(2), also_fed=True)
node("Pow/gamma", x=uniform(1, 3, 256, 256), E=floats(2.2))
node("Pow/tensors", x=uniform(128, 768), e=normal(128, 768))
node("Pow/integers", x=below(100, 128, 768), E=ints(2), also_fed=True)
node("Clip", x=IMAGE, L=np.float32(0), H=np.float32(6), also_fed=True)
node("PRelu", x=IMAGE, S=normal(64, 1, 1))
node("Where", c=mask(1, 128, 768), x=TOKENS, z=TOKENS)
node("Where/mask", c=mask(1, 1, 128, 128), x=normal(1, 12, 128, 128), Z=floats(-1e4))
node("Not", x=mask(512, 512))
for op in ("And", "Or", "Xor"):
    node(op, x=mask(512, 512), z=mask(512, 512))
for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    node(op, x=BYTES, z=BYTES)
node("BitwiseNot", x=BYTES)
node("BitShift", 'direction = "RIGHT"', x=BYTES, N=np.uint8(4))
node("BitCast", "to = 6", x=TOKENS, opset=26)
for kind, code in (("half", 10), ("int64", 7), ("bool", 9), ("double", 11), ("int8", 3)):
    node(f"Cast/to-{kind}", f"to = {code}", x=TOKENS)
node("Cast/from-bytes", "to = 1", x=BYTES)
node("Cast/double-to-half", "to = 10", x=normal(128, 768, dtype="f8"))
graph("Cast/float8", "e = Cast <to = 17> (x)  y = Cast <to = 1> (e)", x=TOKENS)
node("CastLike", x=below(100, 128, 768), z=floats(0))
node("ms.BiasGelu", x=TOKENS, B=WIDE)

# Moving and making

node("Reshape", x=TOKENS, S=ints(1, 128, 12, 64), also_fed=True)
node("Flatten", x=IMAGE)
node("Squeeze", x=TOKENS, A=ints(0))
node("Unsqueeze", x=TOKENS, A=ints(0))
node("ms.ExpandDims", x=TOKENS, A=np.int32(0))
node("Shape", x=TOKENS)
node("Size", x=TOKENS)
node("Transpose/matrix", x=normal(1024, 1024))
node("Transpose/heads", "perm = [0,2,1,3]", x=normal(1, 128, 12, 64))
node("Transpose/to-channels-last", "perm = [0,2,3,1]", x=IMAGE)
node("Transpose/to-pixels", "perm = [0,2,3,1]", x=PHOTO)
node("Transpose/to-planes", "perm = [0,3,1,2]", x=normal(1, 512, 512, 3))
node("Transpose/bytes-to-planes", "perm = [2,0,1]", x=below(256, 720, 1280, 3, dtype="u1"))
node("Transpose/bytes-to-pixels", "perm = [0,2,3,1]", x=below(256, 1, 3, 720, 1280, dtype="u1"))
node("Transpose/detections", "perm = [0,2,1]", x=normal(1, 84, 8400))
graph(
    "Transpose/camera",
    "t = Transpose <perm = [0,3,1,2]> (x)  y = Cast <to = 1> (t)",
    x=below(256, 1, 720, 1280, 3, dtype="u1"),
)
node("Expand", x=normal(1, 1, 768), S=ints(8, 128, 768))
node("Expand/last-axis", x=normal(4096, 1), S=ints(4096, 64))
node("Tile", x=normal(1, 128, 64), R=ints(4, 1, 4))
node("Concat/channels", "axis = 1", x=IMAGE, z=IMAGE)
node("Concat/columns", "axis = 1", a=normal(8400, 1), b=normal(8400, 1), c=normal(8400, 2))
node("Split", "axis = 2, num_outputs = 3", outputs="y, k, v", x=normal(1, 128, 2304))
node("Slice/halves", x=normal(1, 12, 128, 64), S=ints(32), E=ints(64), A=ints(3), also_fed=True)
node("Slice/every-other", x=PHOTO, S=ints(0, 1), E=ints(512, 512), A=ints(2, 3), T=ints(2, 2))
node("Slice/mirror", x=PHOTO, S=ints(-1), E=ints(-999), A=ints(3), T=ints(-1))
node("Slice/swap-colours", x=below(256, 720, 1280, 3, dtype="u1"), S=ints(-1), E=ints(-9), A=ints(2), T=ints(-1))
node("DepthToSpace", "blocksize = 2", x=IMAGE)
node("DepthToSpace/pixel-shuffle", 'blocksize = 4, mode = "CRD"', x=normal(1, 48, 128, 128))
node("SpaceToDepth", "blocksize = 2", x=PHOTO)
for mode in ("constant", "reflect", "edge", "wrap"):
    node(f"Pad/{mode}", f'mode = "{mode}"', x=normal(1, 32, 128, 128), P=ints(0, 0, 4, 4, 0, 0, 4, 4), also_fed=True)
node("Pad/audio", 'mode = "reflect"', x=normal(1, 160000), P=ints(0, 200, 0, 200))
node("ms.Pad", x=IMAGE, P=ints(0, 0, 1, 1, 0, 0, 1, 1))
node("CenterCropPad", "axes = [2,3]", x=PHOTO, S=ints(224, 224))
node("ConstantOfShape", s=ints(512, 512))
node("Range", S=np.int64(0), n=np.int64(4096), D=np.int64(1))
node("Range/floats", S=np.float32(0), n=np.float32(400), D=np.float32(0.1))
node("ms.Range", S=np.int64(0), n=np.int64(4096))
node("EyeLike", x=normal(512, 512))
node("Trilu", x=normal(512, 512))
node("ms.Trilu", x=normal(512, 512))
node("OneHot", i=below(1000, 256), D=np.int64(1000), V=floats(0, 1))
node("ReverseSequence", x=normal(100, 16, 256), n=below(100, 16))

# Indexing

node("Gather/embeddings", E=normal(8000, 768), i=below(8000, 1, 128))
node("Gather/columns", "axis = 1", x=normal(5000, 100), I=below(100, 30), also_fed=True)
node("Gather/elements", x=normal(100000), i=below(100000, 50000))
node("Gather/boxes", x=normal(8400, 4), i=below(8400, 3000))
node("GatherElements", "axis = 2", x=normal(12, 128, 512), i=below(512, 12, 128, 128))
node("GatherND", x=normal(64, 64, 128), i=below(64, 2000, 2))
node("ms.GatherND", x=normal(512, 512), i=below(512, 20000, 2))
rows = lambda numbers: numbers.integers(2708, size=(10000, 1)).repeat(64, 1)  # noqa: E731
for how in ("add", "max"):
    node(f"ScatterElements/{how}", f'reduction = "{how}"', x=normal(2708, 64), i=rows, u=normal(10000, 64))
node("ScatterND", x=normal(4096, 256), i=lambda numbers: numbers.permutation(4096)[:500, None], u=normal(500, 256))
node("ScatterND/elements", 'reduction = "add"', x=normal(512, 512), i=below(512, 50000, 2), u=normal(50000))
node("TensorScatter", c=normal(1, 8, 1024, 64), u=normal(1, 8, 1, 64), i=ints(77), opset=24)
node("NonZero", x=mask(512, 512, share=0.16))
node("NonZero/sparse", x=mask(1, 100000, share=0.001))
node("Compress", "axis = 0", x=normal(8400, 84), c=mask(8400, share=0.1))
node("Compress/elements", x=normal(100000), c=mask(100000))
graph(
    "NonZero/boolean-index",
    "m = Greater (s, T)  n = NonZero (m)  i = Transpose (n)  y = GatherND (x, i)",
    x=normal(8400, 4),
    s=normal(8400),
    T=floats(1),
)
node("Unique", outputs="y, i, j, n", x=below(1000, 20000))
node("Unique/labels", x=below(80, 300))
node("ms.Unique", outputs="y, j, n", x=lambda numbers: numbers.integers(500, size=5000).astype("f4"))

# Ranking and reducing

for name, shape, count in (
    ("classes", (1, 1000), 5),
    ("vocabulary", (1, 50257), 50),
    ("anchors", (1, 200000), 1000),
    ("experts", (512, 64), 8),
    ("neighbours", (1024, 1024), 20),
    ("sort", (1, 20000), 20000),
    ("proposals", (1, 3234), 300),
):
    node(f"TopK/{name}", outputs="y, i", x=normal(*shape), K=ints(count))
node("ArgMax/classes", "axis = 1", x=normal(1, 21, 512, 512))
node("ArgMax/vocabulary", "axis = -1", x=normal(8, 50257))
node("ArgMax/short-rows", "axis = -1", x=normal(8400, 80))
node("ArgMin", "axis = 1", x=normal(4096, 10))
node("Hardmax", x=normal(512, 1000))
for op in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"):
    node(f"Reduce{op}", x=uniform(1, 128, 768, low=0.9, high=1.1), A=ints(-1))
node("ReduceSum/all", x=uniform(2048, 2048))
node("ReduceSum/three-channels", x=normal(1, 512, 512, 3), A=ints(3))
node("ReduceSum/integers", x=below(2, 32, 512), A=ints(1))
node("ReduceMean/columns", x=normal(20000, 30), A=ints(0))
node("ReduceMean/tokens", x=normal(8, 128, 768), A=ints(1))
node("ReduceMean/channels", x=IMAGE, A=ints(1))
node("ReduceMean/colours", x=uniform(1, 512, 512, 3), A=ints(1, 2))
node("ReduceMax/classes", x=normal(1, 8400, 80), A=ints(2))
node("ReduceMax/points", x=normal(1, 2048, 1024), A=ints(1))
node("Softmax/attention", x=normal(12, 128, 128))
node("Softmax/vocabulary", x=normal(8, 50257))
node("Softmax/channels", "axis = 1", x=normal(1, 21, 128, 128))
node("Softmax/pairs", x=normal(16800, 2))
node("Softmax/short-rows", x=normal(3234, 21))
node("LogSoftmax", x=normal(8, 50257))
node("CumSum/first-axis", x=normal(512, 512), A=np.int64(0))
node("CumSum/last-axis", x=normal(512, 512), A=np.int64(1))
node("CumSum/positions", x=below(2, 8, 512), A=np.int64(1))
node("CumProd", x=uniform(1024, 64, low=0.9), A=np.int64(1), opset=26)
node("NegativeLogLikelihoodLoss", x=normal(256, 1000), t=below(1000, 256))
node("SoftmaxCrossEntropyLoss", x=normal(256, 1000), t=below(1000, 256))

# Normalising

node("LayerNormalization", x=TOKENS, S=WIDE, B=WIDE, also_fed=True)
node("RMSNormalization", x=TOKENS, S=WIDE, opset=23)
node("SimplifiedLayerNormalization", x=TOKENS, S=WIDE)
node("ms.SkipLayerNormalization", x=TOKENS, s=TOKENS, G=WIDE, B=WIDE)
node("ms.SkipSimplifiedLayerNormalization", x=TOKENS, s=TOKENS, G=WIDE)
node("InstanceNormalization", x=normal(1, 32, 128, 128), S=normal(32), B=normal(32))
node("GroupNormalization", "num_groups = 32", x=IMAGE, S=normal(64), B=normal(64))
node("BatchNormalization", x=IMAGE, S=normal(64), B=normal(64), M=normal(64), V=uniform(64), also_fed=True)
node("MeanVarianceNormalization", x=IMAGE)
node("LpNormalization", x=normal(256, 384))
node("LRN", "size = 5", x=IMAGE)
node(
    "ms.EmbedLayerNormalization",
    outputs="y, n",
    i=below(8000, 1, 128, dtype="i4"),
    s=below(2, 1, 128, dtype="i4"),
    W=normal(8000, 768),
    P=normal(512, 768),
    T=normal(2, 768),
    G=WIDE,
    B=WIDE,
)

# Pooling and resampling

HALVING = "kernel_shape = [2,2], strides = [2,2]"
for op in ("MaxPool", "AveragePool", "LpPool"):
    node(f"{op}/halving", HALVING, x=normal(1, 64, 112, 112))
    node(f"{op}/same", f"kernel_shape = [3,3], {SAME}", x=normal(1, 192, 35, 35))
for op in ("MaxPool", "AveragePool"):
    node(f"{op}/stem", f"kernel_shape = [3,3], strides = [2,2], {SAME}", x=normal(1, 64, 112, 112))
    node(f"{op}/five", "kernel_shape = [5,5], pads = [2,2,2,2]", x=normal(1, 128, 40, 40))
    node(f"{op}/thirteen", "kernel_shape = [13,13], pads = [6,6,6,6]", x=normal(1, 256, 20, 20))
    node(f"{op}/audio", "kernel_shape = [4], strides = [4]", x=normal(1, 64, 8000))
    node(f"{op}/volume", "kernel_shape = [2,2,2], strides = [2,2,2]", x=normal(1, 16, 32, 32, 32))
node("AveragePool/whole", "kernel_shape = [7,7]", x=normal(1, 2048, 7, 7))
node("AveragePool/trend", "kernel_shape = [25]", x=normal(32, 7, 360))
node("MaxPool/indices", HALVING, outputs="m, y", x=normal(1, 64, 112, 112))
node("MaxPool/bytes", f"kernel_shape = [3,3], strides = [2,2], {SAME}", x=BYTES)
node("ms.NhwcMaxPool", HALVING, x=below(256, 1, 56, 56, 64, dtype="u1"))
graph("MaxUnpool", f"m, i = MaxPool <{HALVING}> (x)  y = MaxUnpool <{HALVING}> (m, i)", x=IMAGE)
for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
    node(op, x=normal(1, 1280, 7, 7))
node("GlobalAveragePool/large", x=IMAGE)
for name, how, image, factor in (
    ("nearest", 'mode = "nearest"', normal(1, 128, 40, 40), 2),
    ("nearest-down", 'mode = "nearest"', PHOTO, 0.6),
    ("linear", 'mode = "linear"', normal(1, 21, 65, 65), 8),
    ("linear-twice", 'mode = "linear"', IMAGE, 2),
    ("linear-down", 'mode = "linear"', normal(1, 3, 1080, 1920), 1 / 3),
    ("cubic", 'mode = "cubic"', normal(1, 3, 256, 256), 2),
    ("antialias", 'mode = "linear", antialias = 1', normal(1, 3, 1080, 1920), 0.25),
):
    node(f"Resize/{name}", how, x=image, roi=None, S=floats(1, 1, factor, factor), also_fed=name == "linear-twice")
node("Resize/sizes", 'mode = "linear"', x=IMAGE, roi=None, scales=None, S=ints(1, 64, 100, 100), also_fed=True)
node("Resize/pixels", 'mode = "linear"', x=normal(1, 480, 640, 3), roi=None, scales=None, S=ints(1, 224, 224, 3))
node("Resize/bytes", 'mode = "nearest"', x=below(256, 1, 480, 640, 3, dtype="u1"), roi=None, S=floats(1, 2, 2, 1))
node("Resize/audio", 'mode = "linear"', x=normal(1, 80, 500), roi=None, S=floats(1, 1, 4))
node("Resize/volume", 'mode = "linear"', x=normal(1, 8, 24, 24, 24), roi=None, S=floats(1, 1, 2, 2, 2))
node("GridSample/deformable", x=normal(8, 32, 80, 80), g=normal(8, 300, 4, 2, scale=0.5))
node("GridSample/warp", x=normal(1, 3, 256, 256), g=uniform(1, 256, 256, 2, low=-1))
node("GridSample/nearest", 'mode = "nearest"', x=IMAGE, g=uniform(1, 56, 56, 2, low=-1))
node("ms.GridSample", x=IMAGE, g=uniform(1, 56, 56, 2, low=-1))
node("AffineGrid", t=normal(4, 2, 3), S=ints(4, 3, 128, 128))
node("Col2Im", SAME, x=normal(1, 32 * 9, 56 * 56), I=ints(56, 56), B=ints(3, 3))
node("Col2Im/overlap-add", "strides = [1,256]", x=normal(1, 1024, 200), I=ints(1, 51968), B=ints(1, 1024))

# Detecting

BINS, FEATURES = "output_height = 7, output_width = 7", normal(1, 256, 50, 50)
node("RoiAlign", f"{BINS}, sampling_ratio = 2", x=FEATURES, r=boxes(200, side=50), i=below(1, 200))
node("RoiAlign/adaptive", BINS, x=FEATURES, r=boxes(100, side=50, largest=0.6), i=below(1, 100))
node("RoiAlign/few", f"{BINS}, sampling_ratio = 2", x=normal(1, 256, 200, 200), r=boxes(5, side=200), i=below(1, 5))
node(
    "MaxRoiPool",
    "pooled_shape = [7,7]",
    x=FEATURES,
    r=lambda numbers: np.pad(boxes(100, side=50, largest=0.6)(numbers), [(0, 0), (1, 0)]),
)
node("ms.CropAndResize", x=FEATURES, r=boxes(100, side=1), i=below(1, 100, dtype="i4"), S=np.int32([14, 14]))
node(
    "NonMaxSuppression/classes",
    b=boxes(1, 8400, side=640),
    s=uniform(1, 80, 8400, low=0, high=1, power=200),
    N=ints(100),
    O=floats(0.45),
    T=floats(0.25),
    also_fed=True,
)
node("NonMaxSuppression/proposals", b=boxes(1, 4000, side=800), s=uniform(1, 1, 4000), N=ints(2**63 - 1), O=floats(0.7))
node("NonMaxSuppression/best", b=boxes(1, 20000, side=800), s=uniform(1, 1, 20000), N=ints(20), O=floats(0.5))

# Signals

for length, step in ((400, 160), (1024, 256), (4096, 1024), (1200, 300)):
    node(f"STFT/{length}", x=normal(1, 160000, 1), S=np.int64(step), W=np.hanning(length).astype("f4"))
for op in ("HannWindow", "HammingWindow", "BlackmanWindow"):
    node(op, n=np.int64(1024))
node("DFT/real", "onesided = 1", x=normal(200, 512, 1))
node("DFT/long", x=normal(1, 65536, 1))
node("DFT/complex", x=normal(256, 256, 2))
node("DFT/inverse", "inverse = 1", x=normal(200, 1024, 2))
node("DFT/prime", x=normal(64, 101, 2))
node("DFT/columns", x=normal(8, 64, 64, 2), n=None, A=np.int64(1))

# Random numbers

node("RandomNormal", "shape = [192,1000]", random=True)
node("RandomUniform", "shape = [192,1000]", random=True)
node("RandomNormalLike", x=normal(1, 192, 1000), random=True)
node("RandomNormalLike/small", x=normal(1, 2, 1000), random=True)
node("RandomUniformLike", "seed = 1.0", x=normal(1, 192, 1000), random=True)
node("Bernoulli", x=uniform(128, 768), random=True)
node("Multinomial", "sample_size = 16", x=normal(8, 50257), random=True)
node("Dropout/training", x=uniform(128, 768), R=np.float32(0.1), T=np.True_, random=True)

# Products

node("MatMul", x=TOKENS, W=normal(768, 768), also_fed=True)
node("MatMul/integers", x=below(9, 128, 256, dtype="i4"), W=below(9, 256, 256, dtype="i4"))
node("Gemm", "transB = 1", x=normal(16, 2048), W=normal(1000, 2048), B=normal(1000), also_fed=True)
node("ms.FusedMatMul", "transB = 1, alpha = 0.125", q=normal(12, 128, 64), k=normal(12, 128, 64))
node("ms.TransposeMatMul", "transB = 1", q=normal(12, 128, 64), k=normal(12, 128, 64))
node("ms.FusedGemm", 'activation = "Relu"', x=normal(128, 768), W=normal(768, 768), B=WIDE)
node("ms.CDist", 'metric = "sqeuclidean"', x=normal(100, 64), C=normal(2000, 64))
node("Einsum/masks", 'equation = "bchw,bkc->bkhw"', a=normal(1, 256, 64, 64), b=normal(1, 100, 256))
node("Einsum/dots", 'equation = "bd,bd->b"', a=normal(4096, 128), b=normal(4096, 128))
node("Einsum/outer", 'equation = "i,j->ij"', a=normal(2048), b=normal(64))
node("Einsum/diagonal", 'equation = "bii->bi"', a=normal(64, 128, 128))
for size in (3, 4, 16):
    matrices = lambda numbers, n=size: normal(2000, n, n, scale=0.1)(numbers) + np.eye(n, dtype="f4")  # noqa: E731
    node(f"Det/{size}", x=matrices)
    node(f"ms.Inverse/{size}", x=matrices)
FILTERS = normal(64, 64, 3, 3, scale=0.05)
node("Conv", SAME, x=IMAGE, W=FILTERS, B=normal(64), also_fed=True)
node("Conv/depthwise", f"group = 64, {SAME}", x=IMAGE, W=normal(64, 1, 3, 3), also_fed=True)
node("ConvTranspose", "strides = [2,2]", x=IMAGE, W=normal(64, 32, 2, 2), also_fed=True)
node("ms.FusedConv", f'activation = "Relu", {SAME}', x=IMAGE, W=FILTERS)
node("DeformConv", SAME, x=IMAGE, W=FILTERS, o=normal(1, 18, 56, 56), B=normal(64), m=uniform(1, 9, 56, 56), opset=22)
for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    gate_weights = normal(1, gates * 128, 128, scale=0.05)
    node(op, "hidden_size = 128", x=normal(100, 1, 128), W=gate_weights, R=gate_weights, also_fed=True)

# Attention

HEADS = normal(1, 12, 128, 64)
node("Attention", q=HEADS, k=HEADS, v=HEADS, opset=23)
node("RotaryEmbedding", x=HEADS, C=normal(512, 32), S=normal(512, 32), p=below(512, 1, 128), opset=23)
node("ms.RotaryEmbedding", x=HEADS, p=below(512, 1, 128), C=normal(512, 32), S=normal(512, 32))
node("ms.Attention", "num_heads = 12", x=TOKENS, W=normal(768, 2304, scale=0.03), B=normal(2304))
node("ms.MultiHeadAttention", "num_heads = 12", q=TOKENS, k=TOKENS, v=TOKENS)
node(
    "ms.GroupQueryAttention",
    "num_heads = 12, kv_num_heads = 4",
    outputs="y, a, b",
    q=TOKENS,
    k=normal(1, 128, 256),
    v=normal(1, 128, 256),
    pk=None,
    pv=None,
    n=np.int32([127]),
    t=np.int32(128),
)

# Quantised

ROWS, MATRIX = below(256, 128, 768, dtype="u1"), below(128, 768, 768, dtype="u1")
GRID, OUT = {"S": SCALE, "Z": ZERO}, {"YS": np.float32(0.1), "YZ": ZERO}
for op in ("QuantizeLinear", "ms.QuantizeLinear"):
    node(op, x=IMAGE, S=SCALE, Z=ZERO, also_fed=True)
for op in ("DequantizeLinear", "ms.DequantizeLinear"):
    node(op, x=BYTES, S=SCALE, Z=ZERO, also_fed=True)
node("QuantizeLinear/channels", x=IMAGE, S=uniform(64), Z=below(256, 64, dtype="u1"), also_fed=True)
node("DequantizeLinear/blocks", "block_size = 32", x=ROWS, s=uniform(128, 24))
node("DynamicQuantizeLinear", outputs="y, s, z", x=TOKENS)
node("MatMulInteger", x=ROWS, W=MATRIX, Z=ZERO, WZ=np.uint8(64), also_fed=True)
node("ConvInteger", SAME, x=BYTES, W=below(128, 64, 64, 3, 3, dtype="u1"), Z=ZERO, also_fed=True)
WEIGHT_GRID = {"WS": np.float32(0.001), "WZ": np.uint8(64)}
node("QLinearMatMul", x=ROWS, **GRID, W=MATRIX, **WEIGHT_GRID, **OUT, also_fed=True)
node("QLinearConv", SAME, x=BYTES, **GRID, W=below(128, 64, 64, 3, 3, dtype="u1"), **WEIGHT_GRID, **OUT, also_fed=True)
node("ms.QLinearConv", SAME, x=BYTES, **GRID, W=below(128, 64, 64, 3, 3, dtype="u1"), **WEIGHT_GRID, **OUT)
node(
    "ms.QAttention",
    "num_heads = 12",
    x=below(256, 1, 128, 768, dtype="u1"),
    W=below(128, 768, 2304, dtype="u1"),
    B=normal(2304),
    S=np.float32(0.001),
    WS=np.float32(0.01),
    mask=None,
    Z=ZERO,
    WZ=np.uint8(64),
)
node("ms.QGemm", x=ROWS, **GRID, W=MATRIX, **WEIGHT_GRID)
node("ms.MatMulIntegerToFloat", x=ROWS, W=MATRIX, S=SCALE, WS=SCALE, Z=ZERO, WZ=np.uint8(64))
node("ms.DynamicQuantizeMatMul", x=TOKENS, W=MATRIX, **WEIGHT_GRID, also_fed=True)
node("ms.MatMulInteger16", x=below(99, 128, 256, dtype="i2"), W=below(99, 256, 256, dtype="i2"))
for op in ("ms.QLinearAdd", "ms.QLinearMul"):
    node(op, x=BYTES, **GRID, z=BYTES, ZS=np.float32(0.031), ZZ=ZERO, **OUT)
for op, settings in (
    ("Sigmoid", ""),
    ("LeakyRelu", ""),
    ("Softmax", "opset = 13"),
    ("GlobalAveragePool", ""),
    ("AveragePool", "kernel_shape = [3,3]"),
):
    node(f"ms.QLinear{op}", settings, x=BYTES, **GRID, YS=np.float32(1 / 256), YZ=np.uint8(0))
node("ms.QLinearConcat", "axis = 1", YS=np.float32(0.07), YZ=ZERO, x=BYTES, **GRID, z=BYTES, ZS=SCALE, ZZ=ZERO)
node(
    "ms.QLinearWhere", c=mask(1, 64, 56, 56), x=BYTES, **GRID, z=BYTES, ZS=SCALE, ZZ=ZERO, YS=np.float32(0.07), YZ=ZERO
)
node(
    "ms.MatMulNBits",
    "K = 2048, N = 2048, bits = 4, block_size = 32",
    x=normal(1, 2048),
    W=below(256, 2048, 64, 16, dtype="u1"),
    S=uniform(2048, 64),
    also_fed=True,
)
node(
    "ms.MatMulBnb4",
    "K = 1024, N = 1024, block_size = 64, quant_type = 1",
    x=normal(1, 1024),
    W=below(256, 1024 * 512, dtype="u1"),
    S=uniform(1024 * 16),
)
node(
    "ms.GatherBlockQuantized",
    "bits = 8, block_size = 32",
    W=below(256, 8000, 768, dtype="u1"),
    i=below(8000, 1, 128),
    S=uniform(8000, 24),
)

# Tables

TABLE, NUMBERS = normal(1000, 30), [round(0.1 + number / 30, 2) for number in range(30)]
node("ml.ArrayFeatureExtractor", x=TABLE, I=below(30, 10))
node("ml.Binarizer", x=TABLE)
node("ml.Scaler", f"offset = {NUMBERS}, scale = {NUMBERS}", x=TABLE)
node("ml.Imputer", f"imputed_value_floats = {NUMBERS}", x=TABLE)
node("ml.Normalizer", 'norm = "L2"', x=TABLE)
node("ml.FeatureVectorizer", "inputdimensions = [30,30]", x=TABLE, z=TABLE)
node("ml.OneHotEncoder", f"cats_int64s = {list(range(20))}", x=below(20, 1000, 1))
node("ml.LabelEncoder", f"keys_int64s = {list(range(50))}, values_int64s = {list(range(50, 100))}", x=below(60, 1000))
LINES = f"coefficients = {NUMBERS + NUMBERS[::-1] + NUMBERS[5:] + NUMBERS[:5]}, intercepts = [0.1,0.2,0.3]"
node("ml.LinearRegressor", f"{LINES}, targets = 3", x=TABLE)
node("ml.LinearClassifier", f'{LINES}, classlabels_ints = [0,1,2], post_transform = "SOFTMAX"', outputs="c, y", x=TABLE)
node("ms.MurmurHash3", x=below(10**6, 10000, dtype="i4"))

# Small graphs from real models

graph(
    "graph/decode-boxes",
    """c, s = Split <axis = 2, num_outputs = 2> (x)  e = Exp (s)  w = Mul (e, A)  m = Mul (c, A)
      l = Sub (m, w)  r = Add (m, w)  y = Concat <axis = 2> (l, r)""",
    x=normal(1, 16800, 4),
    A=uniform(16800, 2),
)
graph(
    "graph/box-distances",
    """r = Reshape (x, S)  t = Transpose <perm = [0,2,1,3]> (r)  p = Softmax <axis = 1> (t)
      y = Conv (p, W)""",
    x=normal(1, 64, 8400),
    S=ints(0, 4, 16, 8400),
    W=normal(1, 16, 1, 1),
)
graph(
    "graph/box-overlaps",
    """a = Unsqueeze (x, ONE)  l = Max (a, z)  h = Min (a, z)  d = Sub (l, h)
      y = ReduceProd <keepdims = 0> (d, TWO)""",
    x=normal(300, 2),
    z=normal(1000, 2),
    ONE=ints(1),
    TWO=ints(2),
)
graph(
    "graph/heatmap-peaks",
    f"""m = MaxPool <kernel_shape = [3,3], {SAME}> (x)  e = Equal (m, x)  p = Where (e, x, Z)
      f = Flatten (p)  y, i = TopK (f, K)""",
    x=uniform(1, 80, 128, 128),
    Z=floats(0),
    K=ints(100),
)
graph(
    "graph/mean-of-tokens",
    """u = Unsqueeze (m, TWO)  f = Cast <to = 1> (u)  p = Mul (x, f)  s = ReduceSum (p, ONE)
      n = ReduceSum (f, ONE)  y = Div (s, n)""",
    x=normal(16, 128, 384),
    m=below(2, 16, 128),
    ONE=ints(1),
    TWO=ints(2),
)
graph(
    "graph/nucleus",
    "p = Softmax (x)  s, i = TopK (p, K)  y = CumSum (s, ONE)",
    x=normal(1, 32000),
    K=ints(32000),
    ONE=np.int64(1),
)
graph(
    "graph/channel-shuffle",
    "r = Reshape (x, S)  t = Transpose <perm = [0,2,1,3,4]> (r)  y = Reshape (t, T)",
    x=normal(1, 116, 28, 28),
    S=ints(0, 2, 58, 28, 28),
    T=ints(0, 116, 28, 28),
)
graph(
    "graph/roll", "a, b = Split <axis = 2> (x, N)  y = Concat <axis = 2> (b, a)", x=normal(1, 56, 56, 96), N=ints(3, 53)
)
graph(
    "graph/unfold",
    "a = Gather <axis = 2> (x, I)  b = Gather <axis = 4> (a, I)  y = Transpose <perm = [0,1,2,4,3,5]> (b)",
    x=normal(1, 16, 58, 58),
    I=np.arange(3)[:, None] + np.arange(56),
)
graph(
    "graph/magnitudes",
    "s = Mul (x, x)  t = ReduceSum <keepdims = 0> (s, A)  r = Sqrt (t)  y = Log (r)",
    x=normal(1, 1000, 257, 2),
    A=ints(3),
)
graph(
    "graph/rotate-pairs",
    """e = Slice (x, ZERO, END, LAST, TWO)  o = Slice (x, ONE, END, LAST, TWO)  n = Neg (o)
      a = Unsqueeze (n, LAST)  b = Unsqueeze (e, LAST)  y = Concat <axis = -1> (a, b)""",
    x=HEADS,
    ZERO=ints(0),
    ONE=ints(1),
    TWO=ints(2),
    END=ints(64),
    LAST=ints(-1),
)
graph(
    "graph/to-picture",
    """m = Mul (x, H)  c = Clip (m, L, H)  b = Cast <to = 2> (c)  y = Transpose <perm = [0,2,3,1]> (b)""",
    x=PHOTO,
    L=np.float32(0),
    H=np.float32(255),
)
graph(
    "graph/colour-labels",
    "i = ArgMax <axis = 1, keepdims = 0> (x)  y = Gather (P, i)",
    x=normal(1, 2, 512, 512),
    P=below(256, 2, 3, dtype="u1"),
)
graph(
    "graph/embedding-sums",
    "g = Gather (E, i)  y = ReduceSum (g, A)",
    E=normal(50000, 16),
    i=below(50000, 512, 26),
    A=ints(1),
)
graph(
    "graph/point-distances",
    "a = Unsqueeze (x, ONE)  d = Sub (a, z)  y = ReduceSumSquare (d, TWO)",
    x=normal(512, 3),
    z=normal(2048, 3),
    ONE=ints(1),
    TWO=ints(2),
)
graph(
    "graph/histogram",
    'y = ScatterElements <reduction = "add"> (Z, i, u)',
    Z=np.zeros(256, "f4"),
    i=below(256, 100000),
    u=uniform(100000),
)
graph(
    "graph/causal-mask",
    "t = Trilu <upper = 0> (m)  y = Where (t, x, Z)",
    m=mask(1, 512, 512),
    x=normal(1, 512, 512),
    Z=floats(-9),
)

# Control flow

graph(
    "Loop",
    """y = Loop (n, "", x) <body = b (int64 i, bool c, float[?,64] h) => (bool d, float[?,64] g) {
      d = Identity (c)  p = MatMul (h, W)  s = Add (p, x)  g = Tanh (s) }>""",
    x=normal(1, 64),
    n=np.int64(500),
    W=normal(64, 64, scale=0.05),
)
graph(
    "Scan",
    """s, y = Scan (H, x) <num_scan_inputs = 1,
      body = b (float[64] h, float[64] e) => (float[64] g, float[64] o) {
      p = Mul (h, K)  g = Add (p, e)  o = Identity (g) }>""",
    x=normal(500, 64),
    H=normal(64),
    K=floats(0.9),
)
graph(
    "If",
    """y = If (c) <then_branch = t () => (float[?,64] a) { a = Relu (x) },
      else_branch = e () => (float[?,64] n) { n = Neg (x) }>""",
    x=normal(1, 64),
    c=np.True_,
)
graph(
    "SequenceInsert",
    """e = SequenceConstruct (x)  s = SequenceInsert (e, x)  y = ConcatFromSequence <axis = 0> (s)""",
    x=TOKENS,
)
graph(
    "SplitToSequence",
    "s = SplitToSequence <axis = 1> (x, N)  a = SequenceAt (s, I)  y = Relu (a)",
    x=IMAGE,
    N=np.int64(16),
    I=np.int64(1),
)

# The operators that have no case, by the reason.
UNTIMED = {
    "onnxruntime has no kernel of it for the CPU": """
        Expm1 Log1p LogCumSumExp GeGLU SwiGLU GroupedMatMul Pack Unpack DequantizePacked ImageDecoder
        ai.onnx.preview.FlexAttention ai.onnx.preview.training.Adagrad ai.onnx.preview.training.Adam
        ai.onnx.preview.training.Momentum com.microsoft.BiasAdd com.microsoft.BiasSoftmax com.microsoft.BiasSplitGelu
        com.microsoft.GemmFastGelu com.microsoft.GroupNorm com.microsoft.SkipGroupNorm com.microsoft.NhwcConv
        com.microsoft.QLinearReduceMean""",
    "it is a standard operator in onnxruntime's own layout": """
        com.microsoft.nchwc.AveragePool com.microsoft.nchwc.Conv com.microsoft.nchwc.GlobalAveragePool
        com.microsoft.nchwc.GlobalMaxPool com.microsoft.nchwc.MaxPool com.microsoft.nchwc.ReorderInput
        com.microsoft.nchwc.ReorderOutput com.microsoft.nchwc.Upsample""",
    "models give it constants, so it is worked out before the run": "MelWeightMatrix",
    "its operand is sparse, and a case holds only dense tensors": "com.microsoft.SparseToDenseMatMul",
    "it only hands tensors on": """
        Optional OptionalGetElement OptionalHasElement SequenceEmpty SequenceErase SequenceLength SequenceMap""",
    "it works on strings or maps, and a case holds only numbers": """
        RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer com.microsoft.Tokenizer
        ai.onnx.ml.CastMap ai.onnx.ml.CategoryMapper ai.onnx.ml.DictVectorizer ai.onnx.ml.ZipMap""",
    "its time depends on a fitted model": """
        ai.onnx.ml.SVMClassifier ai.onnx.ml.SVMRegressor ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier
        ai.onnx.ml.TreeEnsembleRegressor""",
    "it is a part of a language model, whose time is that of the whole with its state": """
        CausalConvWithState LinearAttention com.microsoft.BeamSearch com.microsoft.CausalConvWithState
        com.microsoft.DecoderMaskedMultiHeadAttention com.microsoft.GatedAdd com.microsoft.GatedDeltaNet
        com.microsoft.GatedRMSNorm com.microsoft.GreedySearch com.microsoft.LinearAttention
        com.microsoft.LinearAttentionGate com.microsoft.MRotaryEmbedding com.microsoft.MoE com.microsoft.QMoE
        com.microsoft.Sampling com.microsoft.SparseAttention com.microsoft.WhisperBeamSearch
        com.microsoft.VarlenCausalConvWithState""",
    "it is a dequantisation, and then an operator that has a case": """
        com.microsoft.DynamicQuantizeLSTM com.microsoft.QEmbedLayerNormalization""",
}
