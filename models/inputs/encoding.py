"""The linear part of a model, for categorical columns."""

from typing import Any

import tensorflow as tf

from martlet.models.core.config import register
from martlet.models.inputs.embeddings import Embeddings
from martlet.models.inputs.table import Read
from martlet.models.schema import ColumnSchema


@register
class CategoryEncoding(Embeddings):
    """Gives each column the product of its one-hot encoding and a learnt weight vector, as `(n, 1)`.

    The weights are the rows of a dynamic table of width 1, named `wide/<column>`. They start at zero, and
    the encoding itself is never formed.

    Args:
        schema: Its categorical features are encoded.
        output_mode: With "count", an id that occurs twice in a list counts twice. With "one_hot" and
            "multi_hot" it counts once.
        sparse: Accepted from Merlin code. There is no matrix that could be sparse or dense.
        **kwargs: As for `Embeddings`.
    """

    saved_attributes = ("output_mode",)

    def __init__(
        self, schema: Any, output_mode: str = "one_hot", sparse: bool = False, **kwargs: Any
    ) -> None:
        defaults = {"embeddings_initializer": "zeros", "table_prefix": "wide/", "block_name": None}
        super().__init__(schema, dim=1, sequence_combiner="sum", **{**defaults, **kwargs})
        self.output_mode = check_output_mode(output_mode)

    def reads(self, features: dict[str, Any]) -> list[Read]:
        """Return what to look up for each column."""
        reads = super().reads(features)
        if self.output_mode == "count":
            return reads
        return [read._replace(ids=distinct_in_rows(read.ids)) if read.combiner else read for read in reads]

    def _table_name(self, column: ColumnSchema) -> str:
        # Columns that share an embedding need weights of their own, or a sum could not tell them apart.
        return column.name


def check_output_mode(output_mode: str) -> str:
    """Return an `output_mode` if it is one."""
    if output_mode not in ("one_hot", "multi_hot", "count"):
        raise ValueError(f"`output_mode` is 'one_hot', 'multi_hot' or 'count', not {output_mode!r}.")
    return output_mode


def distinct_in_rows(lists: Any) -> tf.RaggedTensor:
    """Return lists without the repeats within each."""
    lists = lists if isinstance(lists, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(lists)
    values, codes = tf.unique(lists.values, out_idx=tf.int64)
    count = tf.maximum(tf.size(values, out_type=tf.int64), 1)
    pairs = tf.unique(tf.cast(lists.value_rowids(), tf.int64) * count + codes).y
    return tf.RaggedTensor.from_value_rowids(
        tf.gather(values, pairs % count), pairs // count, lists.nrows(out_type=tf.int64), validate=False
    )
