"""Merlin's older way to describe embeddings."""

from dataclasses import dataclass
from typing import Any

from martlet.models.inputs.embeddings import Embeddings, infer_embedding_dim
from martlet.models.schema import ColumnSchema, as_schema


@dataclass
class EmbeddingOptions:
    """Arguments of `Embeddings` under their older names. The default width is 64."""

    embedding_dims: dict[str, int] | None = None
    embedding_dim_default: int = 64
    infer_embedding_sizes: bool = False
    infer_embedding_sizes_multiplier: float = 2.0
    infer_embeddings_ensure_dim_multiple_of_8: bool = False
    embeddings_initializers: Any = None
    embeddings_l2_reg: float = 0.0
    combiner: Any = "mean"

    def to_embeddings(self, schema: Any, **kwargs: Any) -> Embeddings:
        """Return the `Embeddings` that these options describe."""
        arguments = {
            "dim": self.embedding_dims,
            "infer_dim_fn": self._width,
            "sequence_combiner": self.combiner,
            "embeddings_initializer": self.embeddings_initializers,
            "l2_batch_regularization_factor": self.embeddings_l2_reg,
        }
        return Embeddings(schema, **{**arguments, **kwargs})

    def _width(self, column: ColumnSchema) -> int:
        if not self.infer_embedding_sizes:
            return self.embedding_dim_default
        multiplier = self.infer_embedding_sizes_multiplier
        return infer_embedding_dim(column, multiplier, self.infer_embeddings_ensure_dim_multiple_of_8)


class EmbeddingFeatures:
    """Merlin's older name for `Embeddings`."""

    @staticmethod
    def from_schema(
        schema: Any, embedding_options: EmbeddingOptions | None = None, tags: Any = None, **kwargs: Any
    ) -> Embeddings:
        """Return `Embeddings` for a schema's categorical columns, or those of them with any of the tags."""
        schema = as_schema(schema) if tags is None else as_schema(schema).select_by_tag(tags)
        return (embedding_options or EmbeddingOptions()).to_embeddings(schema, **kwargs)
