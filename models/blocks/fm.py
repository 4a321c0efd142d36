"""Factorization machines."""

from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from martlet.models.blocks.interaction import DEFAULT_DIM, as_fields, table_width
from martlet.models.blocks.linear import LinearBlock
from martlet.models.core import Block, call_layer
from martlet.models.core.config import register
from martlet.models.core.features import as_features, concat
from martlet.models.inputs import ContinuousEmbeddings, Embeddings, InputBlock
from martlet.models.inputs.block import call_joined
from martlet.models.schema import Schema, Tags, as_schema


@register
class FMPairwiseInteraction(Block):
    """The sum of the element-wise products of all pairs of features, as `(n, dim)`, in linear time.

    It takes `(n, features, dim)`, or a dict of `(n, dim)`.
    """

    def call(self, inputs: Any) -> tf.Tensor:
        parts = as_fields(inputs, type(self).__name__)
        fields = parts[0] if parts[0].shape.rank == 3 else tf.stack(parts, 1)
        return 0.5 * (tf.square(tf.reduce_sum(fields, 1)) - tf.reduce_sum(tf.square(fields), 1))


@register
class FMBlock(Block):
    """The logit of a factorization machine (Rendle 2010), without its bias, as `(n, 1)`.

    Args:
        schema: Each category and number gets a weight and a vector of factors.
        fm_input_block: Replaces the factors. Those of its outputs that are as wide as its tables interact.
        wide_input_block: Replaces the weights of the categories, as `encodings` in `LinearBlock`.
        wide_logit_block: Replaces the sum of the first-order terms.
        factors_dim: The width of the factors. The default is 16.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("schema", "dim", "factors", "linear", "wide_logit_block")

    def __init__(
        self,
        schema: Any,
        fm_input_block: keras.Layer | None = None,
        wide_input_block: keras.Layer | None = None,
        wide_logit_block: keras.Layer | None = None,
        factors_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.schema = as_schema(schema)
        features = self.schema.excluding_by_tag(Tags.TARGET)
        if fm_input_block is None:
            self.dim = DEFAULT_DIM if factors_dim is None else factors_dim
            self.factors = _default_factors(features, self.dim)
        else:
            self.dim = table_width(fm_input_block, factors_dim, "A factorization machine")
            self.factors = fm_input_block
        self.linear = LinearBlock(features, wide_input_block)
        self.wide_logit_block = wide_logit_block

    def parts(self, inputs: Any, training: bool | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Return all the inputs' vectors side by side, and the terms whose sum is the logit."""
        features = as_features(inputs, type(self).__name__)
        vectors, fields = self._vectors(features, training)
        first_order = self.linear(features, training=training)
        if self.wide_logit_block is not None:
            first_order = call_layer(self.wide_logit_block, first_order, training)
        return vectors, concat([first_order, _second_order(tf.cast(fields, tf.float32), self.dim)])

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return tf.reduce_sum(self.parts(inputs, training)[1], 1, keepdims=True)

    def _vectors(self, features: dict[str, Any], training: bool | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Return all vectors, and those that interact, each side by side."""
        block = self.factors
        if isinstance(block, InputBlock) and block.post is None and block.pre is None:
            branches = [call_joined(branch, features, training) for branch in block.branches]
            widths = [getattr(branch, "common_width", lambda: None)() for branch in block.branches]
            fields = [part for part, width in zip(branches, widths, strict=True) if width == self.dim]
            if fields:
                vectors = concat(branches)
                return vectors, vectors if len(fields) == len(branches) else concat(fields)
        outputs = call_layer(block, features, training)
        if isinstance(outputs, dict):
            return concat(outputs), concat({k: v for k, v in outputs.items() if v.shape[-1] == self.dim})
        fields = as_fields(outputs, type(self).__name__)[0]
        flat = tf.reshape(fields, [-1, fields.shape[1] * self.dim])
        return flat, flat


def _second_order(fields: tf.Tensor, dim: int) -> tf.Tensor:
    """Return the sum of the dot products of all pairs among `(n, features * dim)`, as `(n, 1)`."""
    adder = np.tile(np.eye(dim, dtype=np.float32), (fields.shape[1] // dim, 1))
    # Sums over the middle axis are slow on a CPU, and products with a matrix are not.
    total = tf.matmul(fields, adder)
    return 0.5 * (
        tf.reduce_sum(tf.square(total), 1, keepdims=True) - tf.reduce_sum(tf.square(fields), 1, keepdims=True)
    )


def _default_factors(features: Schema, dim: int) -> InputBlock:
    categorical = features.select_by_tag(Tags.CATEGORICAL)
    numbers = Schema(column for column in features.select_by_tag(Tags.CONTINUOUS) if not column.is_list)
    if len(categorical) + len(numbers) < 2:
        raise ValueError(
            f"A factorization machine needs two features to pair, but has {features.column_names}."
        )
    extra = {"number_factors": ContinuousEmbeddings(numbers, dim)} if numbers else {}
    embeddings = Embeddings(categorical, dim) if categorical else None
    return InputBlock(features - numbers, embeddings, aggregation=None, **extra)
