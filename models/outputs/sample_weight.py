"""Weights for the rows of one task."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from martlet.models.core import BatchContext, Block
from martlet.models.core.config import register
from martlet.models.data.batch import MISSING
from martlet.models.schema import Schema


@register
class ColumnBasedSampleWeight(Block):
    """As a head's `post`, weights each row's loss by a column. Serving does not need that column.

    Args:
        weight_column_name: A numeric column, which may be another target. A missing value weighs 0.
        binary_class_weights: `(negative, positive)`: the weights of the rows where that column, or else
            the head's own target, is 0 and 1.

    >>> like = BinaryOutput("like", post=ColumnBasedSampleWeight("click"))  # learns from clicked rows only
    """

    saved_attributes = ("weight_column_name", "binary_class_weights")
    _values: tuple[float, ...] = ()  # of a column of classes, which a batch holds as positions

    def __init__(
        self,
        weight_column_name: str | None = None,
        binary_class_weights: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if weight_column_name is None and binary_class_weights is None:
            raise ValueError("ColumnBasedSampleWeight needs `weight_column_name` or `binary_class_weights`.")
        if binary_class_weights is not None and len(binary_class_weights) != 2:
            raise ValueError(f"`binary_class_weights` is (negative, positive), not {binary_class_weights!r}.")
        self.weight_column_name = weight_column_name
        self.binary_class_weights = (
            None if binary_class_weights is None else tuple(map(float, binary_class_weights))
        )

    def bind(self, schema: Schema) -> None:
        """Find the numbers that the column's classes stand for, if it has such."""
        column = schema.get(self.weight_column_name or "")
        classes = () if column is None or column.is_string else column.properties.get("classes", ())
        self._values = tuple(map(float, classes))

    def weigh(self, batch: BatchContext, labels: Any) -> tf.Tensor:
        """Return a weight for each row, given the labels of the head."""
        name = self.weight_column_name
        values = labels if name is None else batch.targets.get(name, batch.features.get(name))
        if values is None:
            raise ValueError(f"The batch has no column {name!r} to weight its rows by.")
        weights = values = tf.cast(tf.reshape(values, [-1]), tf.float32)
        if self.binary_class_weights is not None:
            negative, positive = self.binary_class_weights
            weights = tf.where(tf.equal(values, 1.0), positive, negative)
        elif self._values:
            positions = tf.cast(tf.where(tf.math.is_nan(values), 0.0, values), tf.int32)
            weights = tf.gather(tf.constant(list(self._values)), positions)
        missing = batch.targets.get(f"{name}{MISSING}", batch.features.get(f"{name}{MISSING}", False))
        weights = tf.where(tf.math.is_nan(values) | missing, 0.0, weights)
        check = tf.debugging.Assert(
            tf.reduce_all(weights >= 0), [f"The weights in {name!r} cannot be negative."]
        )
        with tf.control_dependencies([check]):
            return tf.identity(weights)

    def call(self, inputs: Any) -> Any:
        return inputs
