"""The dict of tensors that blocks pass along, and ways to read and join its values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from martlet.models.data.batch import OFFSETS, VALUES


def prepare_features(features: Mapping[str, Any]) -> dict[str, Any]:
    """Return a new dict in which each `<col>__values` and `<col>__offsets` pair is one `tf.RaggedTensor`."""
    prepared = dict(features)
    for key in features:
        name = key.removesuffix(VALUES)
        if key.endswith(VALUES) and name + OFFSETS in features:
            values, offsets = prepared.pop(key), prepared.pop(name + OFFSETS)
            prepared[name] = tf.RaggedTensor.from_row_splits(values, offsets, validate=False)
    return prepared


def as_features(inputs: Any, reader: str) -> dict[str, Any]:
    """Return prepared features, or explain that the block named `reader` needs a dict."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"{reader} takes a dict of tensors by name, but got {type(inputs).__name__}.")
    return prepare_features(inputs)


def read_column(features: Mapping[str, Any], name: str, is_list: bool = False) -> Any:
    """Return a column of the batch: shape `(n,)` for single values, and lists as they came."""
    if name not in features:
        raise ValueError(f"The batch has no column {name!r}. It has {sorted(features)}.")
    value = features[name]
    if is_list:
        return tf.RaggedTensor.from_sparse(value) if isinstance(value, tf.SparseTensor) else value
    if value.shape.rank == 2 and value.shape[1] == 1 and not isinstance(value, tf.RaggedTensor):
        return tf.squeeze(value, 1)
    if value.shape.rank not in (1, None):
        raise ValueError(f"Column {name!r} holds lists, but the schema says that it holds single values.")
    return value


def map_rows(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply a function of the last axis to a tensor, or to each step of ragged sequences."""
    if isinstance(inputs, tf.RaggedTensor):
        return inputs.with_flat_values(function(inputs.flat_values))
    return function(inputs)


def sorted_values(inputs: Any) -> list[Any]:
    """Return a dict's values in the order of its keys, a list's in their own, as floats of one type."""
    named: list[tuple[Any, Any]]
    if isinstance(inputs, Mapping):
        features = prepare_features(inputs)
        named = [(name, features[name]) for name in sorted(features)]
    else:
        named = list(enumerate(inputs if isinstance(inputs, list | tuple) else [inputs]))
    if not named:
        raise ValueError("There are no features to combine: a Filter may have selected nothing.")
    for name, value in named:
        if value.dtype == tf.string:
            raise TypeError(f"Feature {name!r} holds text, which must go through Embeddings first.")
    dtypes = {value.dtype for _, value in named}
    dtype = named[0][1].dtype if len(dtypes) == 1 and named[0][1].dtype.is_floating else tf.float32
    return [_with_feature_axis(tf.cast(value, dtype)) for _, value in named]


def combine(function: Callable[[list[Any]], Any], values: Sequence[Any]) -> Any:
    """Apply a function to tensors, or to the steps of ragged sequences of the same lengths."""
    ragged = [isinstance(value, tf.RaggedTensor) for value in values]
    if not any(ragged):
        return function(list(values))
    if not all(ragged):
        raise ValueError(
            "Sequences cannot be combined with features that have one value a row. Pool them with a "
            "`sequence_combiner`, or repeat the others along time with BroadcastToSequence."
        )
    message = (
        "Sequences that are combined need the same length in each row. A masked TransformerBlock adds a "
        "step, and any drops those beyond its `max_length`, so a shortcut cannot go around it."
    )
    first = values[0].row_splits
    checks = [
        tf.debugging.Assert(tf.reduce_all(tf.equal(first, tf.cast(value.row_splits, first.dtype))), [message])
        for value in values
        if value.row_splits is not first
    ]
    with tf.control_dependencies(checks):
        return values[0].with_flat_values(function([value.flat_values for value in values]))


def concat(inputs: Any) -> Any:
    """Join a dict or list of features along the last axis. A tensor comes back as floats."""
    values = sorted_values(inputs)
    return values[0] if len(values) == 1 else combine(lambda parts: tf.concat(parts, -1), values)


def concat_if_several(inputs: Any) -> Any:
    """Join a dict or list of features along the last axis, and leave a tensor as it is."""
    return concat(inputs) if isinstance(inputs, Mapping | list | tuple) else inputs


def pool(sequences: tf.RaggedTensor, combiner: str) -> tf.Tensor:
    """Pool ragged `(n, None, width)` values over time. An empty list gives zeros."""
    if combiner == "max":
        filled = tf.expand_dims(sequences.row_lengths() > 0, 1)
        return tf.where(filled, tf.reduce_max(sequences, axis=1), 0.0)
    total = tf.reduce_sum(sequences, axis=1)
    if combiner == "sum":
        return total
    count = tf.maximum(tf.cast(tf.expand_dims(sequences.row_lengths(), 1), total.dtype), 1.0)
    return total / (count if combiner == "mean" else tf.sqrt(count))


def _with_feature_axis(value: Any) -> Any:
    return map_rows(lambda rows: tf.expand_dims(rows, -1) if rows.shape.rank == 1 else rows, value)
