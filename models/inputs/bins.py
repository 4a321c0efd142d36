"""Numbers as learnt vectors of their quantile bins."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.models.core.config import register
from martlet.models.inputs.base import ColumnBlock
from martlet.models.inputs.continuous import stack_numbers
from martlet.models.schema import Schema, Tags, as_schema


@register
class BinEmbeddings(ColumnBlock):
    """Gives each numeric column the vector of its quantile bin, under the name `<column>/bin`.

    This lets a network respond to a number in steps, which it learns slowly from the number alone.
    The bins' edges are `properties["quantiles"]`, from `Schema.infer`. A value on an edge has a bin of its
    own, since an edge is often a common value such as 0, and so has a missing value.
    """

    saved_attributes = ("dim", "initializer")

    def __init__(self, schema: Any, dim: int = 8, initializer: Any = "uniform", **kwargs: Any) -> None:
        schema = as_schema(schema)
        columns = binned_columns(schema)
        if not columns:
            raise ValueError(f"None of {schema.column_names} is a number with quantiles from Schema.infer.")
        super().__init__(schema, columns, **kwargs)
        self.input_schema = Schema(sorted(columns, key=lambda column: f"{column.name}/bin"))
        self.dim = dim
        self.initializer = keras.initializers.get(initializer)

    def build(self, input_shape: Any) -> None:
        """Create a vector for each bin of each column."""
        count, edges = self._edges().shape
        shape = (count, edges + 2, self.dim)
        self.vectors = self.add_weight(
            name="vectors", shape=shape, initializer=self.initializer, autocast=False
        )

    def output_names(self) -> list[str]:
        """Return the names of the outputs, in order."""
        return [f"{name}/bin" for name in self.input_schema.column_names]

    def common_width(self) -> int:
        """Return the width of the vectors."""
        return self.dim

    def joined(self, features: dict[str, Any], training: bool | None) -> Any:
        """Return all columns' vectors side by side."""
        count, bins, _ = self.vectors.shape
        values = stack_numbers(features, list(self.input_schema))
        positions = tf.searchsorted(self._edges(), values, side="right")
        positions = tf.where(tf.math.is_finite(values), positions, bins - 1)
        rows = tf.transpose(positions + np.arange(count, dtype=np.int32)[:, None] * bins)
        # Gathering from a reshaped weight makes its gradient dense, which suits so small a weight.
        return tf.reshape(tf.gather(tf.reshape(self.vectors, [-1, self.dim]), rows), [-1, count * self.dim])

    def _edges(self) -> np.ndarray:
        """Return each column's sorted edges as a row, padded with infinity."""
        rows = []
        for column in self.input_schema:
            quantiles = np.array(column.properties["quantiles"], np.float32)
            # The successor of 0 is subnormal, and TensorFlow reads those as 0.
            above = np.where(
                quantiles == 0, np.finfo(np.float32).tiny, np.nextafter(quantiles, np.float32(np.inf))
            )
            rows.append(np.unique(np.concatenate([quantiles, above])))
        longest = max(map(len, rows))
        return np.stack([np.pad(row, (0, longest - len(row)), constant_values=np.inf) for row in rows])


def binned_columns(schema: Schema) -> Schema:
    """Return the numeric features that have quantiles."""
    numbers = schema.select_by_tag(Tags.CONTINUOUS).excluding_by_tag(Tags.TARGET)
    return Schema(column for column in numbers if column.properties.get("quantiles") and not column.is_list)
