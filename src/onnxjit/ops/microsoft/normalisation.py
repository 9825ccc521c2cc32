"""Normalisations of a sum: of a residual connection, or of BERT's embeddings."""

from typing import Any

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import float_dtype, require_broadcast, require_rank, require_shape, with_size
from onnxjit.ops.layers import along, narrow, reshape, widen
from onnxjit.ops.microsoft.operands import add_all, look_up, on_channels_first, takes_attributes_of
from onnxjit.ops.microsoft.quantised import dequantise
from onnxjit.ops.normalisation import Normalised, layer_norm, rms_norm


def _residual_sum(b: Builder, x: Value, skip: Value, bias: Value | None, *affine: Value | None) -> Value:
    float_dtype(x, skip)
    require(x.rank in (2, 3), "the input must have rank 2 or 3")
    require_broadcast("skip", skip.shape, x.shape)
    for vector in (bias, *affine):
        require_shape("each of gamma, beta and the bias", vector, x.shape[-1:])
    return add_all(b, widen(b, x), skip, bias)


def _skip_outputs(b: Builder, x: Value, total: Value, normalised: Normalised) -> tuple[Value, ...]:
    y, mean, inverse_deviation = normalised
    mean = mean or b.Expand(b.constant(0, dtypes.FLOAT32), inverse_deviation.shape)
    statistics = b.cast(mean, dtypes.FLOAT32), b.cast(inverse_deviation, dtypes.FLOAT32)
    return b.cast(y, x.dtype), *statistics, b.cast(total, x.dtype)


@composite("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _residual_sum(b, x, skip, bias, gamma, beta)
    return _skip_outputs(b, x, total, layer_norm(b, total, gamma, beta, epsilon))


@composite("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _residual_sum(b, x, skip, bias, gamma)
    return _skip_outputs(b, x, total, rms_norm(b, total, gamma, epsilon))


@composite("com.microsoft.GroupNorm")
def group_norm(
    b: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    require(activation in (0, 1), "the activation must be 0 (none) or 1 (SiLU)")

    def normalise(image: Value) -> Value:
        return b.GroupNormalization(image, gamma, beta, num_groups=groups, epsilon=epsilon)

    y = on_channels_first(b, widen(b, x), channels_last, normalise)
    return b.cast(b.Mul(y, b.Sigmoid(y)) if activation else y, x.dtype)


@composite("com.microsoft.SkipGroupNorm")
@takes_attributes_of(group_norm)
def skip_group_norm(
    b: Builder, x: Value, gamma: Value, beta: Value, skip: Value, bias: Value | None = None, **attributes: Any
) -> tuple[Value, Value]:
    dtype = float_dtype(x, skip, bias)
    require_rank("the input", x, 4)
    axis = 3 if attributes["channels_last"] else 1
    if skip.rank == 2:
        skip = reshape(b, skip, with_size([skip.shape[0], 1, 1, 1], axis, skip.shape[1]))
    require_broadcast("skip", skip.shape, x.shape)
    require_shape("the bias", bias, [x.shape[axis]])
    total = add_all(b, widen(b, x), skip, bias and along(b, bias, axis, 4))
    return b.cast(b.call(group_norm.name, total, gamma, beta, **attributes), dtype), b.cast(total, dtype)


def _embeddings(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    position_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
) -> list[Value]:
    """Each token's rows of the word, position and segment tables."""
    require_rank("input_ids", ids, 2)
    require((segment_ids is None) == (segments is None), "segment_ids and segment_embedding must be given together")
    require_shape("segment_ids", segment_ids, ids.shape)
    is_alike = all(
        table.rank == 2 and table.shape[1:] == words.shape[1:] for table in (words, places, segments) if table
    )
    require(is_alike, "the embeddings must be equally wide matrices")
    rows = [look_up(b, words, ids)]
    if position_ids is None:
        require(ids.shape[1] <= places.shape[0], "the sequence is longer than position_embedding")
        rows.append(narrow(b, places, 0, 0, ids.shape[1]))
    else:
        require_broadcast("position_ids", position_ids.shape, ids.shape)
        rows.append(look_up(b, places, position_ids))
    if segments and segment_ids:
        rows.append(look_up(b, segments, segment_ids))
    return rows


def _token_counts(b: Builder, ids: Value, mask: Value | None) -> Value:
    if mask is None:
        return b.Expand(b.constant(0, dtypes.INT32), ids.shape[:1])
    require_shape("the mask", mask, ids.shape)
    return b.ReduceSum(b.cast(b.Equal(mask, 1), dtypes.INT32), [1], keepdims=0)


@composite("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    dtype = float_dtype(words, places, segments, gamma, beta)
    rows = _embeddings(b, ids, segment_ids, position_ids, words, places, segments)
    total = add_all(b, *(widen(b, row) for row in rows))
    y = layer_norm(b, total, gamma, beta, epsilon).y
    return b.cast(y, dtype), _token_counts(b, ids, mask), b.cast(total, dtype)


@composite("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_normalization(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    place_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Value,
    place_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    require((segments is None) == (segment_scale is None), "segment_embedding and its scale must be given together")
    rows = _embeddings(b, ids, segment_ids, None, words, places, segments)
    parameters = zip(
        rows, (word_scale, place_scale, segment_scale), (word_zero, place_zero, segment_zero), strict=False
    )
    total = add_all(b, *(dequantise(b, row, scale, zero) for row, scale, zero in parameters if scale))
    gamma, beta = dequantise(b, gamma, gamma_scale, gamma_zero), dequantise(b, beta, beta_scale, beta_zero)
    return layer_norm(b, total, gamma, beta, epsilon).y, _token_counts(b, ids, mask)
