"""Ragged sequences of vectors: cutting, pooling and joining them with what does not change over time."""

from collections.abc import Mapping
from typing import Any, ClassVar

import tensorflow as tf

from martlet.models.core import Block, current_batch
from martlet.models.core.config import register
from martlet.models.core.features import as_features, concat_if_several, pool
from martlet.models.schema import Schema, as_schema

# Entries that a sequence transform adds to a batch's targets, for the blocks and the head.
HAS_LABEL = "__has_label"  # for each label, whether it is to be predicted
MASKED_STEPS = "__masked_steps"  # for each step, whether the model may not see it

_COMBINERS = ("mean", "sum", "sqrtn", "max", "first", "last")


def as_steps(values: Any, mask: Any = None) -> Any:
    """Return padded `(n, time, width)` values as ragged ones, without the padding. Others pass."""
    if isinstance(values, tf.RaggedTensor) or values.shape.rank != 3:
        return values
    if not tf.is_tensor(mask):
        mask = tf.ones(tf.shape(values)[:2], tf.bool)
    lengths = tf.reduce_sum(tf.cast(mask, tf.int64), 1)
    return tf.RaggedTensor.from_row_lengths(tf.gather_nd(values, tf.where(mask)), lengths, validate=False)


def slice_steps(steps: tf.RaggedTensor, starts: Any, lengths: Any) -> tf.RaggedTensor:
    """Return `lengths[i]` steps of each row `i`, from its step `starts[i]`."""
    first = steps.row_starts() + tf.cast(starts, steps.row_splits.dtype)
    places = tf.ragged.range(first, first + tf.cast(lengths, first.dtype))
    return places.with_values(tf.gather(steps.values, places.values))


def latest_steps(steps: tf.RaggedTensor, count: Any) -> tf.RaggedTensor:
    """Return at most the last `count` steps of each row. `count` may differ by row."""
    lengths = tf.minimum(steps.row_lengths(), tf.cast(count, steps.row_splits.dtype))
    return slice_steps(steps, steps.row_lengths() - lengths, lengths)


def step_at(steps: tf.RaggedTensor, positions: Any) -> tf.Tensor:
    """Return one step of each row, or zeros where the row has no such step."""
    positions = tf.cast(positions, steps.row_splits.dtype)
    rows = tf.where((positions >= 0) & (positions < steps.row_lengths()))
    found = tf.gather(steps.values, tf.gather_nd(steps.row_starts() + positions, rows))
    shape = tf.concat([[steps.nrows(tf.int64)], tf.shape(steps.values, tf.int64)[1:]], 0)
    result = tf.tensor_scatter_nd_update(tf.zeros(shape, found.dtype), rows, found)
    result.set_shape([None, *steps.values.shape[1:]])
    return result


def last_step(values: Any) -> Any:
    """Return the last step of ragged sequences. Anything else passes."""
    return step_at(values, values.row_lengths() - 1) if isinstance(values, tf.RaggedTensor) else values


@register
class SequenceAggregator(Block):
    """Pools sequences over time, leaving out padding. An empty one gives zeros.

    Args:
        combiner: "mean", "sum", "sqrtn", "max", "first" or "last".
        axis: The axis of time, which is 1.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("combiner",)

    def __init__(self, combiner: str = "mean", axis: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if combiner not in _COMBINERS or axis not in (1, -2):
            raise ValueError(f"Sequences are pooled over axis 1 by {_COMBINERS}, not {axis} by {combiner!r}.")
        self.combiner = combiner

    def call(self, inputs: Any, mask: Any = None) -> Any:
        if isinstance(inputs, Mapping):
            masks = mask or {}
            return {name: self.call(value, masks.get(name)) for name, value in inputs.items()}
        steps = as_steps(inputs, mask)
        if not isinstance(steps, tf.RaggedTensor):
            return steps
        if self.combiner in ("first", "last"):
            return step_at(steps, 0) if self.combiner == "first" else last_step(steps)
        return pool(steps, self.combiner)


@register
class QueryVectors(Block):
    """Ends a tower. Of sequences it gives the last step, unless the batch has a label for each step."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        vectors = as_steps(concat_if_several(inputs), mask)
        batch = current_batch()
        by_step = batch and any(isinstance(labels, tf.RaggedTensor) for labels in batch.targets.values())
        return tf.cast(vectors if by_step else last_step(vectors), tf.float32)


@register
class BroadcastToSequence(Block):
    """Repeats the features that have one value a row at each step of the row's sequence.

    Args:
        context_schema: The features to repeat.
        sequence_schema: The sequences, of which the first that is present gives the lengths.

    >>> InputBlock(schema, Embeddings(schema, sequence_combiner=None), post=BroadcastToSequence(user, steps))
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("context_names", "sequence_names")

    def __init__(self, context_schema: Any, sequence_schema: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        context: Schema = as_schema(context_schema)
        self.context_names = tuple(context.column_names)
        self.sequence_names = tuple((as_schema(sequence_schema) - context).column_names)

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        return available, set()

    def call(self, inputs: Any) -> dict[str, Any]:
        features = as_features(inputs, type(self).__name__)
        sequences = [features.get(name) for name in self.sequence_names]
        steps = next((value for value in sequences if isinstance(value, tf.RaggedTensor)), None)
        if steps is None:
            raise ValueError(
                f"None of {list(self.sequence_names)} is a sequence: use `sequence_combiner=None`."
            )
        for name in self.context_names:
            if isinstance(features.get(name), tf.RaggedTensor):
                raise ValueError(f"Context feature {name!r} is a list: pool it with a `sequence_combiner`.")
            if name in features:
                features[name] = steps.with_values(tf.gather(features[name], steps.value_rowids()))
        return features
