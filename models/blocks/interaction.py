"""Dot products between all pairs of features."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import martlet.embeddings as de
from martlet.models.core import Block, walk
from martlet.models.core.aggregation import same_width
from martlet.models.core.config import register
from martlet.models.inputs import EmbeddingTable

DEFAULT_DIM = 16
_BILINEAR_KINDS = ("field_all", "field_each", "field_interaction")


@register
class DotProductInteraction(Block):
    """The dot product of each pair of features, as the rows of the upper triangle one after another.

    It takes `(n, features, dim)`, or a dict of `(n, dim)` in the order of its names.

    Args:
        interaction_type: Puts a learnt matrix between the two vectors, as in FiBiNET: one for all pairs
            ("field_all"), for each left feature ("field_each"), or for each pair ("field_interaction").
        self_interaction: Include each feature's product with itself.
    """

    saved_attributes = ("interaction_type", "self_interaction")

    def __init__(
        self, interaction_type: str | None = None, self_interaction: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if interaction_type not in (None, *_BILINEAR_KINDS):
            raise ValueError(
                f"`interaction_type` is None or one of {_BILINEAR_KINDS}, not {interaction_type!r}."
            )
        self.interaction_type = interaction_type
        self.self_interaction = self_interaction

    def build(self, input_shape: Any) -> None:
        """Create the matrices of a bilinear interaction."""
        if self.interaction_type is None:
            return
        shapes = list(input_shape.values()) if isinstance(input_shape, Mapping) else None
        count, dim = (len(shapes), shapes[0][-1]) if shapes else input_shape[1:]
        matrices = dict(zip(_BILINEAR_KINDS, (1, count, len(self._pairs(count)[0])), strict=True))
        self.kernel = self.add_weight(
            name="kernel",
            shape=(matrices[self.interaction_type], dim, dim),
            initializer=lambda shape, dtype: tf.eye(dim, batch_shape=shape[:1], dtype=dtype),
            autocast=False,
        )

    def call(self, inputs: Any) -> tf.Tensor:
        parts = as_fields(inputs, type(self).__name__)
        if self.interaction_type is None:
            return de.dot_interaction(parts, self_interaction=self.self_interaction)
        fields = parts[0] if parts[0].shape.rank == 3 else tf.stack(parts, 1)
        left, right = self._pairs(fields.shape[1])
        matrices = dict(zip(_BILINEAR_KINDS, (left * 0, left, np.arange(len(left))), strict=True))
        kernels = tf.gather(tf.reshape(self.kernel, self.kernel.shape), matrices[self.interaction_type])
        mapped = tf.einsum("npd,pde->npe", tf.gather(fields, left, axis=1), kernels)
        return tf.reduce_sum(mapped * tf.gather(fields, right, axis=1), -1)

    def _pairs(self, count: int) -> tuple[np.ndarray, ...]:
        return np.triu_indices(count, 0 if self.self_interaction else 1)


def DotProductInteractionBlock() -> DotProductInteraction:
    """Merlin's name for a `DotProductInteraction` that takes a dict, which every one here does."""
    return DotProductInteraction()


def as_fields(inputs: Any, reader: str) -> list[tf.Tensor]:
    """Return float32 vectors of one width: several `(n, dim)`, or one `(n, features, dim)`."""
    several = isinstance(inputs, Mapping | list | tuple)
    parts = same_width(inputs, "multiply") if several else [inputs]
    if any(isinstance(part, tf.RaggedTensor) for part in parts) or not (several or inputs.shape.rank == 3):
        raise ValueError(
            f"{reader} needs a dict of vectors or a tensor of (n, features, dim), but got shapes "
            f"{[tuple(part.shape) for part in parts]}. Aggregate by 'stack' or None, and pool any lists."
        )
    return [tf.cast(part, tf.float32) for part in parts]


def table_width(block: keras.Layer, dim: int | None, reader: str) -> int:
    """Return the one width of a block's tables, which must be `dim` if that is given."""
    parts = walk(block)
    if any(getattr(part, "keeps_sequences", False) for part in parts):
        raise ValueError(
            f"{reader} needs one vector for each feature: give the embeddings a `sequence_combiner`."
        )
    widths = {table.name: table.table.dim for table in parts if isinstance(table, EmbeddingTable)}
    widths |= {} if dim is None else {"the width asked for": dim}
    if len(set(widths.values())) != 1:
        raise ValueError(f"{reader} needs embeddings of one width, but they have {widths}.")
    return next(iter(widths.values()))
