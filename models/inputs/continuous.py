"""Numeric columns, scaled inside the model."""

import enum
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from martlet.models.core import SequentialBlock, call_layer
from martlet.models.core.config import register
from martlet.models.core.features import map_rows, pool, read_column
from martlet.models.inputs.base import ColumnBlock, by_name, check_combiner, feature_columns
from martlet.models.inputs.vectors import as_matrix
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema


@register
class Continuous(ColumnBlock):
    """Gives each numeric column as `(n, 1)`, scaled as the schema says. A missing value becomes the mean.

    A column without `properties["scaling"]`, which `Schema.infer` adds, passes unscaled.

    Args:
        inputs: A schema, whose continuous features are read; or names or tags, which are looked up in the
            model's schema. The default is all its continuous features.
        sequence_combiner: How ragged lists of numbers are pooled, as in `Embeddings`. Lists of a fixed
            length are vectors, unless this is None.
    """

    saved_attributes = ("selectors", "sequence_combiner")

    def __init__(self, inputs: Any = None, *, sequence_combiner: Any = "mean", **kwargs: Any) -> None:
        selectors = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        if inputs is None or all(isinstance(item, str | enum.Enum) for item in selectors):
            schema = Schema()
            selectors = [Tags.CONTINUOUS] if inputs is None else selectors
            columns = Schema(
                ColumnSchema(name, [Tags.CONTINUOUS]) for name in selectors if isinstance(name, str)
            )
        else:
            schema, selectors = as_schema(inputs), []
            columns = feature_columns(schema, [Tags.CONTINUOUS], "Continuous")
        super().__init__(schema, columns, **kwargs)
        if text := [column.name for column in columns if column.is_string]:
            raise ValueError(f"Continuous needs numbers, but {text} hold text.")
        self.selectors = tuple(selectors)
        self.sequence_combiner = check_combiner(sequence_combiner)

    @classmethod
    def from_schema(cls, schema: Any, tags: Any = None, **kwargs: Any) -> Self:
        """Return the block for a schema's continuous columns, or those of them with any of the tags."""
        return cls(as_schema(schema) if tags is None else as_schema(schema).select_by_tag(tags), **kwargs)

    def bind(self, schema: Schema) -> None:
        """Find the columns that were given by name or tag."""
        if self.selectors and not (self.built and self.schema):
            names = [item for item in self.selectors if isinstance(item, str)]
            tags = [item for item in self.selectors if not isinstance(item, str)]
            tagged = schema.select_by_tag(Tags.CONTINUOUS).select_by_tag(tags).excluding_by_tag(Tags.TARGET)
            self.schema = self.schema + schema.select_by_name(names) + tagged
            self.input_schema = by_name(self.input_schema + self.schema)

    def by_column(self, features: dict[str, Any], training: bool | None) -> dict[str, Any]:
        """Return each column's scaled values."""
        columns = self._columns(features)
        singles = [column for column in columns if not column.is_list]
        values = tf.split(scaled_numbers(features, singles), len(singles), axis=1) if singles else []
        outputs = {column.name: value for column, value in zip(singles, values, strict=True)}
        return outputs | {c.name: self._scaled_list(features, c, training) for c in columns if c.is_list}

    def joined(self, features: dict[str, Any], training: bool | None) -> Any:
        """Return all columns as one matrix, scaled together."""
        columns = self._columns(features)
        if any(column.is_list for column in columns):
            return super().joined(features, training)
        return scaled_numbers(features, columns)

    def _columns(self, features: dict[str, Any]) -> list[ColumnSchema]:
        if self.input_schema:
            return list(self.input_schema)
        floats = [name for name in sorted(features) if features[name].dtype.is_floating]
        if self.selectors != (Tags.CONTINUOUS,) or not floats:
            raise ValueError("Continuous found no column to read. Give it a schema.")
        return [ColumnSchema(name, is_list=isinstance(features[name], tf.RaggedTensor)) for name in floats]

    def _scaled_list(self, features: dict[str, Any], column: ColumnSchema, training: bool | None) -> Any:
        lists = read_column(features, column.name, is_list=True)
        if column.shape[1] and self.sequence_combiner is not None:
            return _scale(as_matrix(lists, column.shape[1], column.name), [column])
        lists = lists if isinstance(lists, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(lists)
        steps = map_rows(lambda values: _scale(tf.cast(values, tf.float32)[:, None], [column]), lists)
        if callable(self.sequence_combiner):
            return call_layer(self.sequence_combiner, steps, training)
        return steps if self.sequence_combiner is None else pool(steps, self.sequence_combiner)


ContinuousFeatures = Continuous


def ContinuousProjection(schema: Any, projection: keras.Layer) -> SequentialBlock:
    """Return a block that gives the scaled numbers, side by side, to `projection`."""
    return SequentialBlock(Continuous(schema, aggregation="concat"), projection)


@register
class ContinuousEmbeddings(ColumnBlock):
    """Gives each numeric column as its scaled value times a learnt vector."""

    saved_attributes = ("dim", "initializer")

    def __init__(self, schema: Any, dim: int, initializer: Any = "uniform", **kwargs: Any) -> None:
        schema = as_schema(schema)
        super().__init__(schema, feature_columns(schema, [Tags.CONTINUOUS], type(self).__name__), **kwargs)
        if lists := [column.name for column in self.input_schema if column.is_list]:
            raise ValueError(f"ContinuousEmbeddings needs one number a row, but {lists} hold lists.")
        self.dim = dim
        self.initializer = keras.initializers.get(initializer)

    def build(self, input_shape: Any) -> None:
        """Create a vector for each column."""
        shape = (len(self.input_schema), self.dim)
        self.vectors = self.add_weight(
            name="vectors", shape=shape, initializer=self.initializer, autocast=False
        )

    def common_width(self) -> int:
        """Return the width of the vectors."""
        return self.dim

    def joined(self, features: dict[str, Any], training: bool | None) -> Any:
        """Return all columns' vectors side by side."""
        count = len(self.input_schema)
        # A product with a block-diagonal matrix is faster than broadcasting, above all in its gradient.
        blocks = tf.reshape(tf.eye(count)[:, :, None] * self.vectors, [count, count * self.dim])
        return tf.matmul(scaled_numbers(features, list(self.input_schema)), blocks)


def stack_numbers(features: dict[str, Any], columns: Sequence[ColumnSchema]) -> tf.Tensor:
    """Return raw columns of single numbers as float32, with shape `(columns, n)`."""
    return tf.stack([tf.cast(read_column(features, column.name), tf.float32) for column in columns])


def scaled_numbers(features: dict[str, Any], columns: Sequence[ColumnSchema]) -> tf.Tensor:
    """Return columns of single numbers, scaled, with shape `(n, columns)`."""
    return tf.transpose(_scale(stack_numbers(features, columns), columns))


def _scale(values: tf.Tensor, columns: Sequence[ColumnSchema]) -> tf.Tensor:
    """Scale a matrix that has a row for each column, or any number of rows for one column."""
    scalings = [column.properties.get("scaling") or {} for column in columns]
    log = np.array([[bool(scaling.get("log"))] for scaling in scalings])
    mean = np.array([[scaling.get("mean", 0)] for scaling in scalings], np.float32)
    std = np.array([[scaling.get("std") or 1] for scaling in scalings], np.float32)
    if log.any():
        logs = tf.sign(values) * tf.math.log1p(tf.abs(values))
        values = logs if log.all() else tf.where(log, logs, values)
    if any(scalings):
        values = (values - mean) / std
    return tf.where(tf.math.is_finite(values), values, 0.0)
