"""Pretrained vectors that stay outside the model."""

from typing import Any

import tensorflow as tf

from martlet.models.core import prepare_features
from martlet.models.data.batch import OFFSETS, VALUES
from martlet.models.inputs.pretrained import TensorInitializer
from martlet.models.inputs.table import EmbeddingTable, Read, embed
from martlet.models.schema import ColumnSchema, Schema, Tags


class EmbeddingOperator:
    """A `Loader` transform that adds a vector column, looked up by an id column. Unknown ids get zeros.

    The vectors are not saved with the model, so serving must supply that column too. To keep them in the
    model, give them to `Embeddings` as a frozen table instead.

    Args:
        embeddings: The vectors, in a form that `TensorInitializer` takes.
        lookup_key: The id column. For a list of ids, the new column is the mean of their vectors.
        embedding_name: The new column.
        id_lookup_table: The key of each row of a matrix.

    >>> loader = Loader(train, 1024, transforms=[EmbeddingOperator(matrix, "movieId", "plot")])
    >>> inputs = InputBlock(loader.output_schema)
    """

    def __init__(
        self,
        embeddings: Any,
        lookup_key: str = "id",
        embedding_name: str = "embeddings",
        id_lookup_table: Any = None,
    ) -> None:
        self.vectors = TensorInitializer(embeddings, id_lookup_table)
        self.lookup_key = lookup_key
        self.embedding_name = embedding_name
        self.table = EmbeddingTable(self.vectors.dim, weights=self.vectors, trainable=False, dtype="float32")

    def compute_output_schema(self, schema: Schema) -> Schema:
        """Return the schema with the new column, which belongs to the same tower as its id column."""
        ids = schema[self.lookup_key]
        self.vectors.keys_for(Schema([ids]), self.vectors.dim)
        tags = [Tags.EMBEDDING, *(tag for tag in (Tags.USER, Tags.ITEM, Tags.CONTEXT) if tag in ids.tags)]
        return schema + Schema([ColumnSchema(self.embedding_name, tags, dims=(None, self.vectors.dim))])

    def __call__(self, features: dict[str, Any], targets: Any = None) -> tuple[dict[str, Any], Any]:
        column = ColumnSchema(self.lookup_key, is_list=self.lookup_key + VALUES in features)
        rows = embed([Read.of(self.table, column, prepare_features(features), "mean")], training=False)[0]
        offsets = tf.range(tf.shape(rows, tf.int64)[0] + 1) * self.vectors.dim
        added = {self.embedding_name + VALUES: tf.reshape(rows, [-1]), self.embedding_name + OFFSETS: offsets}
        return {**features, **added}, targets
