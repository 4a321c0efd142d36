"""The wide side of Wide & Deep, and the first order of a factorization machine."""

from typing import Any

import keras
import tensorflow as tf

from martlet.models.core import Block, ConcatFeatures, ParallelBlock, call_layer, current_batch, walk
from martlet.models.core.combinators import as_layers
from martlet.models.core.config import register
from martlet.models.core.features import as_features, concat
from martlet.models.inputs import BinEmbeddings, CategoryEncoding, InputBlock
from martlet.models.inputs.bins import binned_columns
from martlet.models.inputs.block import call_joined
from martlet.models.inputs.crosses import Crosses
from martlet.models.schema import Tags, as_schema


@register
class LinearBlock(Block):
    """The terms of a linear model, side by side. Their sum is its logit.

    Args:
        schema: Its categories each get a weight. Its numbers get a slope, and a weight for each quantile bin.
        encodings: Blocks such as `CategoryEncoding` and `HashedCross`, which replace the terms of the
            categories. Any other layer's outputs get a slope.
        regularizer: A penalty on the slopes, and on the other terms of each row.
        dropout: The share of terms to drop in training.
    """

    saved_attributes = ("schema", "encodings", "numbers", "slopes", "dropout", "regularizer")

    def __init__(
        self,
        schema: Any,
        encodings: Any = None,
        regularizer: Any = None,
        dropout: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.schema = as_schema(schema)
        features = self.schema.excluding_by_tag(Tags.TARGET)
        categorical = features.select_by_tag(Tags.CATEGORICAL)
        if encodings is None:
            encodings = [CategoryEncoding(categorical)] if categorical else []
        given = [part for layer in as_layers([encodings]) for part in _branches(layer)]
        weighted = [layer for layer in given if _has_own_weights(layer)]
        if binned_columns(features):
            weighted.append(BinEmbeddings(features, 1, "zeros"))
        numbers = [layer for layer in given if not _has_own_weights(layer)]
        if features.select_by_tag([Tags.CONTINUOUS, Tags.EMBEDDING]):
            numbers.append(InputBlock(features, categorical=None, bin_dim=0))
        if not weighted and not numbers:
            raise ValueError(
                f"A linear part needs a categorical or numeric feature, not {features.column_names}."
            )
        self.encodings = tuple(weighted)
        self.numbers = tuple(numbers)
        options = {"use_bias": False, "kernel_initializer": "zeros", "kernel_regularizer": regularizer}
        self.slopes = keras.layers.Dense(1, dtype="float32", **options) if numbers else None
        self.dropout = keras.layers.Dropout(dropout, dtype="float32") if dropout else None
        self.regularizer = keras.regularizers.get(regularizer)

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        features = as_features(inputs, "LinearBlock")
        terms = [call_joined(layer, features, training) for layer in self.encodings]
        if self.regularizer is not None and terms and (training is not False or current_batch() is not None):
            rows = tf.cast(tf.shape(terms[0])[0], tf.float32)
            self.add_loss(tf.math.divide_no_nan(self.regularizer(concat(terms)), rows))
        if self.slopes is not None:
            terms.append(
                self.slopes(concat([call_joined(layer, features, training) for layer in self.numbers]))
            )
        return concat(terms) if self.dropout is None else call_layer(self.dropout, concat(terms), training)


def _has_own_weights(layer: keras.Layer) -> bool:
    return any(isinstance(part, CategoryEncoding | Crosses) for part in walk(layer))


def _branches(layer: keras.Layer) -> list[keras.Layer]:
    """Take apart a block that only joins its branches, if some have weights while others need slopes."""
    if not isinstance(layer, ParallelBlock) or layer.pre is not None or layer.post is not None:
        return [layer]
    parts = [part for branch in layer.branches for part in _branches(branch)]
    only_joins = isinstance(layer.aggregation, ConcatFeatures | None)
    return parts if only_joins and not all(map(_has_own_weights, parts)) else [layer]
