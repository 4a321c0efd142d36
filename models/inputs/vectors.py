"""Columns that already hold a vector in each row."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from martlet.models.core import call_layer
from martlet.models.core.config import register
from martlet.models.core.features import map_rows, pool, read_column
from martlet.models.inputs.base import ColumnBlock, check_column_keys, check_combiner, feature_columns
from martlet.models.schema import Tags, as_schema


@register
class PretrainedEmbeddings(ColumnBlock):
    """Reads the columns tagged `EMBEDDING`, each a vector of fixed width. A missing vector reads as zeros.

    Args:
        schema: The columns, each with its width, as from `Schema.infer` or `dims=(None, width)`.
        output_dims: A width to project to, for all columns or by column.
        sequence_combiner: How a list of vectors is pooled, as in `Embeddings`.
        normalizer: A layer applied to each result, or "l2-norm".
    """

    saved_attributes = ("projections", "sequence_combiner", "normalizer")

    def __init__(
        self,
        schema: Any,
        output_dims: int | Mapping[str, int] | None = None,
        sequence_combiner: Any = "mean",
        normalizer: Any = None,
        block_name: str = "pretrained_embeddings",
        **kwargs: Any,
    ) -> None:
        schema = as_schema(schema)
        columns = feature_columns(schema, [Tags.EMBEDDING], type(self).__name__)
        check_column_keys({"output_dims": output_dims}, columns)
        if unsized := [column.name for column in columns if not _width(column)]:
            raise ValueError(
                f"The schema does not give the width of the vectors in {unsized}: set their `dims`."
            )
        if isinstance(normalizer, str) and normalizer != "l2-norm":
            raise ValueError(f"`normalizer` is a layer or 'l2-norm', not {normalizer!r}.")
        super().__init__(schema, columns, **{"name": block_name, **kwargs})
        names = self.input_schema.column_names
        widths = output_dims if isinstance(output_dims, Mapping) else dict.fromkeys(names, output_dims)
        self.projections = tuple(
            keras.layers.Dense(widths[name]) if widths.get(name) else None for name in names
        )
        self.sequence_combiner = check_combiner(sequence_combiner)
        self.normalizer = normalizer

    def by_column(self, features: dict[str, Any], training: bool | None) -> dict[str, Any]:
        """Return each column's vectors."""
        outputs = {}
        for column, projection in zip(self.input_schema, self.projections, strict=True):
            vectors = read_column(features, column.name, is_list=True)
            if vectors.shape.rank == 2:
                vectors = as_matrix(vectors, _width(column), column.name)
            vectors = map_rows(_finite, vectors)
            if vectors.shape.rank == 3 and self.sequence_combiner is not None:
                vectors = self._pooled(vectors, training)
            if projection is not None:
                vectors = call_layer(projection, vectors, training)
            if self.normalizer == "l2-norm":
                vectors = map_rows(lambda rows: tf.math.l2_normalize(rows, -1), vectors)
            elif self.normalizer is not None:
                vectors = call_layer(self.normalizer, vectors, training)
            outputs[column.name] = vectors
        return outputs

    def _pooled(self, vectors: Any, training: bool | None) -> Any:
        steps = vectors if isinstance(vectors, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(vectors)
        if callable(self.sequence_combiner):
            return call_layer(self.sequence_combiner, steps, training)
        return pool(steps, self.sequence_combiner)


def as_matrix(lists: Any, width: int, name: str) -> tf.Tensor:
    """Return lists of one length as a float32 matrix, in which an empty list is a row of NaN."""
    if not isinstance(lists, tf.RaggedTensor):
        if lists.shape[-1] not in (width, None):
            raise ValueError(f"Column {name!r} must hold vectors of width {width}, not {lists.shape[-1]}.")
        return tf.ensure_shape(tf.cast(lists, tf.float32), [None, width])
    lengths = lists.row_lengths()
    fits = tf.reduce_all(tf.equal(lengths, width) | tf.equal(lengths, 0))
    tf.debugging.Assert(fits, [f"Column {name!r} must hold vectors of width {width}."])
    matrix = tf.cast(lists, tf.float32).to_tensor(float("nan"), shape=[None, width])
    return tf.ensure_shape(matrix, [None, width])


def _width(column: Any) -> int:
    return (column.value_count and column.value_count.max) or 0


def _finite(values: tf.Tensor) -> tf.Tensor:
    values = tf.cast(values, tf.float32)
    return tf.where(tf.math.is_finite(values), values, 0.0)
