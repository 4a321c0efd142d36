"""`lookup`: the rows of many features, of any shape, from one op."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from martlet.embeddings import internals, native, ops, serving, sharded
from martlet.embeddings.anchor import anchored_lookup
from martlet.embeddings.columns import key_array
from martlet.embeddings.tape import TableTape

if TYPE_CHECKING:
    from martlet.embeddings.layer import DynamicEmbedding

COMBINERS = (*ops.NATIVE_COMBINERS, "max")

_KEEPING_VALUES = ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze", "StridedSlice")

Finish = Callable[[tf.Tensor], Any]  # from the op's (rows, dim) output to the feature's shape


@dataclass
class Feature:
    """Ids to look up in a layer's table.

    `combiner` pools the last axis of lists. Where `missing` is true the missing id's row is read,
    and where `mask` is false there is padding. Ids that are not `counted`, such as sampled
    negatives, train without changing their key's count or recency. Errors start with `name`,
    and `evaluate` reports unknown keys under it.
    """

    layer: "DynamicEmbedding"
    ids: Any
    combiner: str | None = None
    missing: Any = None
    counted: bool = True
    name: str | None = None
    mask: Any = None


_counting = contextvars.ContextVar("counting", default=True)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Within it, no lookup changes a key's count or recency: for running a tower on sampled items."""
    token = _counting.set(False)
    try:
        yield
    finally:
        _counting.reset(token)


def check_combiner(combiner: str | None) -> None:
    if combiner is not None and combiner not in COMBINERS:
        raise ValueError(f"combiner must be one of {COMBINERS} or None, not {combiner!r}")


def check_id_dtype(dtype: tf.DType, name: str) -> None:
    if not (dtype.is_integer or dtype in (tf.string, tf.bool)):
        raise ValueError(
            f"{name}: ids must be integers or strings, not {dtype.name}, in which large ids collide. Keras "
            "assumes floats unless told: use keras.Input(..., dtype='int64'), or export with a signature."
        )


@tf.autograph.experimental.do_not_convert
def lookup(features: Sequence[Feature], training: bool | None = None, concat: bool = False) -> Any:
    """A list with each feature's rows or, with `concat`, one (batch, sum of widths) tensor.

    In training, a new key reads the row that it will start from; otherwise, the default row.
    `training=None` means training under a gradient tape.
    """
    if training is None:
        training = internals.could_possibly_record()
    flat = [_flatten(feature, bool(training)) for feature in features]
    side_by_side = concat and all(finish is None for _, finish in flat)
    matrices = [[bags for bags, _ in flat]] if side_by_side else [[bags] for bags, _ in flat]
    outputs = _read(matrices, features) if features else []
    if side_by_side:
        return tf.cast(outputs[0], features[0].layer.compute_dtype)
    results = [
        tf.cast(finish(output) if finish else output, feature.layer.compute_dtype)
        for output, (_, finish), feature in zip(outputs, flat, features, strict=True)
    ]
    return tf.concat(results, -1) if concat else results


def _read(matrices: list[list[ops.Bags]], features: Sequence[Feature]) -> list[tf.Tensor]:
    guessed = any(bags.ids.dtype.is_floating for matrix in matrices for bags in matrix)
    if guessed or internals.in_symbolic_scope():  # Keras wants only shapes.
        return [
            tf.zeros((tf.size(m[0].ids) if m[0].offsets is None else tf.size(m[0].offsets) - 1, _width(m)))
            for m in matrices
        ]
    if internals.in_save_context():
        return serving.lookup(matrices)
    if not sharded.is_sharded(ops.tables_of(matrices)) and (tape := TableTape.current()):
        return tape.lookup(matrices)
    anchors = {f.layer.table: f.layer.anchor for f in features if f.layer.trainable}
    if anchors and (tf.inside_function() or internals.could_possibly_record()):
        return anchored_lookup(matrices, anchors)
    return sharded.lookup(matrices)


def _width(matrix: ops.Matrix) -> int:
    return sum(bags.table.dim for bags in matrix)


def _flatten(feature: Feature, training: bool) -> tuple[ops.Bags, Finish | None]:
    """The feature as flat bags, and the way back to its shape if that is not (rows, dim)."""
    check_combiner(feature.combiner)
    ids, dim = feature.ids, feature.layer.dim
    if isinstance(ids, tf.SparseTensor):
        return _flatten_sparse(feature, training)

    if isinstance(ids, tf.RaggedTensor):
        inner = replace(feature, ids=ids.values, missing=_values(feature.missing), mask=_values(feature.mask))
        if feature.combiner and ids.shape.rank == 2:
            return _pooled(_bags(inner, training), tf.cast(ids.row_splits, tf.int64), feature.combiner)
        bags, finish = _flatten(inner, training)
        return bags, lambda rows: ids.with_values(finish(rows) if finish else rows)

    bags, finish = _bags(feature, training), None
    if bags.ids.shape.rank is None:
        raise ValueError(f"{bags.name}: the ids' rank must be known")
    if bags.ids.shape.rank == 1:  # One id a row: there is nothing to pool.
        return bags, None
    shape, static_shape = tf.shape(bags.ids, tf.int64), bags.ids.shape
    if feature.combiner and static_shape.rank:
        offsets = tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]
        bags, finish = _pooled(bags, offsets, feature.combiner)
        if static_shape.rank == 2:
            return bags, finish
        shape, static_shape = shape[:-1], static_shape[:-1]

    def reshape(rows: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(finish(rows) if finish else rows, tf.concat([shape, [dim]], 0))
        rows.set_shape([*static_shape, dim])
        return rows

    return bags, reshape


def _flatten_sparse(feature: Feature, training: bool) -> tuple[ops.Bags, Finish | None]:
    ids, dim = tf.sparse.reorder(feature.ids), feature.layer.dim
    if feature.missing is not None or feature.mask is not None:
        raise ValueError(f"{feature.name}: sparse ids take no mask; leave the entries out instead")
    bags = _bags(replace(feature, ids=ids.values), training)
    if not feature.combiner or ids.shape.rank == 1:
        return bags, lambda rows: tf.scatter_nd(ids.indices, rows, tf.concat([ids.dense_shape, [dim]], 0))
    outer = ids.dense_shape[:-1]
    bag_of = tf.reduce_sum(ids.indices[:, :-1] * tf.math.cumprod(outer, exclusive=True, reverse=True), 1)
    offsets = tf.searchsorted(bag_of, tf.range(tf.reduce_prod(outer) + 1), out_type=tf.int64)
    bags, finish = _pooled(bags, offsets, feature.combiner)
    if ids.shape.rank == 2:
        return bags, finish
    return bags, lambda rows: tf.reshape(finish(rows) if finish else rows, tf.concat([outer, [dim]], 0))


def _pooled(bags: ops.Bags, offsets: tf.Tensor, combiner: str) -> tuple[ops.Bags, Finish | None]:
    if combiner in ops.NATIVE_COMBINERS:
        return replace(bags, offsets=offsets, combiner=combiner), None
    return bags, lambda rows: serving.pool(rows, offsets, bags.marks, combiner)


def _values(flags: Any) -> Any:
    return flags.values if isinstance(flags, tf.RaggedTensor) else flags


def _bags(feature: Feature, training: bool) -> ops.Bags:
    layer = feature.layer
    name = feature.name or layer.table.name or layer.name
    ids = as_tensor(feature.ids)
    if not (ids.dtype.is_floating and internals.guessing_inputs()):
        check_id_dtype(ids.dtype, name)
        ids = _unless_rounded(ids, name)
        ids = ids if ids.dtype in (tf.string, tf.uint64) else tf.cast(ids, tf.int64)
        layer.table.use_key_dtype(ids.dtype.name)

    def mark(flags: Any, value: int) -> tf.Tensor:
        return tf.cast(tf.reshape(flags, tf.shape(ids)), tf.uint8) * value

    marks = [] if feature.missing is None else [mark(feature.missing, native.MISSING)]
    if feature.mask is not None:
        marks.append(mark(tf.logical_not(tf.cast(feature.mask, tf.bool)), native.PADDING))
    if layer.padding_id is not None and not ids.dtype.is_floating:
        padding = layer.is_padding(ids)
        if feature.missing is not None:  # The value beneath a missing id means nothing.
            padding &= tf.equal(marks[0], 0)
        marks.append(mark(padding, native.PADDING))
    combined = marks[0] if marks else None
    for more in marks[1:]:
        combined = tf.maximum(combined, more)
    learns = layer.trainable
    return ops.Bags(
        layer.table,
        name,
        ids,
        combined,
        fresh_rows=training and learns,
        learns=learns,
        counted=feature.counted and _counting.get(),
        reported=feature.name is not None,
    )


def _unless_rounded(ids: tf.Tensor, name: str) -> tf.Tensor:
    """Keras casts floats to an input's integer type unasked, by way of float32, where large ids collide."""
    source = ids
    while tf.is_symbolic_tensor(source) and source.dtype.is_integer and source.op.type in _KEEPING_VALUES:
        source = source.op.inputs[0]
    if not source.dtype.is_floating:
        return ids
    limit = 2.0 ** (53 if source.dtype == tf.float64 else 24)
    message = f"{name}: the ids came as floats, and some are missing or too large to be exact. Give integers."
    exact = tf.reduce_all(tf.abs(tf.cast(ids, tf.float64)) < limit)
    with tf.control_dependencies([tf.debugging.Assert(exact, [message])]):
        return tf.identity(ids)


def as_tensor(ids: Any) -> Any:
    if tf.is_tensor(ids) or isinstance(ids, tf.RaggedTensor):
        return ids
    array = key_array(ids)
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], float | np.floating):
        array = array.astype(float)  # So that the error is the one about floats.
    return tf.convert_to_tensor(array)
