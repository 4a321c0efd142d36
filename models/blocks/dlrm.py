"""The body of DLRM."""

import warnings
from typing import Any

import keras
import tensorflow as tf

import martlet.embeddings as de
from martlet.models.blocks.interaction import DEFAULT_DIM, table_width
from martlet.models.blocks.mlp import MLPBlock
from martlet.models.core import Block, call_layer
from martlet.models.core.config import register
from martlet.models.core.features import as_features
from martlet.models.inputs import EmbeddingOptions, Embeddings, InputBlock
from martlet.models.inputs.block import call_joined
from martlet.models.schema import Schema, Tags, as_schema


@register
class DLRMBlock(Block):
    """`DLRMModel` without its heads. With no `top_block` it returns the bottom vector and the dots."""

    saved_attributes = ("schema", "dim", "embeddings", "numbers", "bottom_block", "top_block")

    def __init__(
        self,
        schema: Any,
        *,
        embedding_dim: int | None = None,
        embedding_options: EmbeddingOptions | None = None,
        embeddings: keras.Layer | None = None,
        bottom_block: keras.Layer | None = None,
        top_block: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.schema = as_schema(schema)
        features = self.schema.excluding_by_tag(Tags.TARGET)
        has_numbers = bool(features.select_by_tag([Tags.CONTINUOUS, Tags.EMBEDDING]))
        bottom_width = output_width(bottom_block) if has_numbers else None
        if embeddings is None:
            embeddings = _embeddings(features, embedding_dim, embedding_options, bottom_width)
        elif embedding_options is not None:
            raise ValueError("Give DLRM either `embeddings` or `embedding_options`.")
        self.dim = table_width(embeddings, embedding_dim, "DLRM")
        if bottom_width not in (None, self.dim):
            raise ValueError(
                f"`bottom_block` ends in {bottom_width} units, but `embedding_dim` is {self.dim}."
            )
        if bottom_block is not None and not has_numbers:
            warnings.warn(
                "DLRM leaves out `bottom_block`, as the schema has no continuous column.", stacklevel=3
            )
        self.embeddings = embeddings
        self.numbers = InputBlock(features, categorical=None, bin_dim=0) if has_numbers else None
        if not has_numbers:
            bottom_block = LearntVector(self.dim)
        self.bottom_block = MLPBlock([64, self.dim]) if bottom_block is None else bottom_block
        self.top_block = top_block

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        features = as_features(inputs, "DLRMBlock")
        embedded = tf.cast(call_joined(self.embeddings, features, training), tf.float32)
        numbers = embedded if self.numbers is None else self.numbers(features, training=training)
        bottom = tf.cast(call_layer(self.bottom_block, numbers, training), tf.float32)
        if bottom.shape[-1] != self.dim:
            raise ValueError(
                f"`bottom_block` ends in {bottom.shape[-1]} units, but `embedding_dim` is {self.dim}."
            )
        if embedded.shape.rank == 2:
            embedded = tf.reshape(embedded, [-1, embedded.shape[-1] // self.dim, self.dim])
        outputs = de.dot_interaction([bottom, embedded], keep_first=True)
        return outputs if self.top_block is None else call_layer(self.top_block, outputs, training)


@register
class LearntVector(Block):
    """One learnt vector for every row: what a bottom MLP comes to when it has no inputs.

    Its dot products with the embeddings are what lets DLRM learn each feature's effect on its own.
    """

    saved_attributes = ("dim",)

    def __init__(self, dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dim = dim

    def build(self, input_shape: Any) -> None:
        """Create the vector."""
        self.vector = self.add_weight(name="vector", shape=(1, self.dim), initializer="ones", autocast=False)

    def call(self, inputs: Any) -> tf.Tensor:
        return tf.tile(self.vector, [tf.shape(inputs)[0], 1])


def output_width(block: keras.Layer | None) -> int | None:
    """Return the width of an MLP's output, or None for another kind of block."""
    layers = block.layers if isinstance(block, MLPBlock) else [block]
    return next((layer.units for layer in reversed(layers) if isinstance(layer, keras.layers.Dense)), None)


def _embeddings(
    features: Schema, dim: int | None, options: EmbeddingOptions | None, bottom_width: int | None
) -> Any:
    categorical = features.select_by_tag(Tags.CATEGORICAL)
    if not categorical:
        raise ValueError(f"DLRM needs a categorical feature, but has only {features.column_names}.")
    if options is None:
        return Embeddings(categorical, (bottom_width or DEFAULT_DIM) if dim is None else dim)
    return options.to_embeddings(categorical, **({} if dim is None else {"infer_dim_fn": lambda _: dim}))
