"""DeepFM."""

from typing import Any

import keras

from martlet.models.blocks import FMBlock, MLPBlock
from martlet.models.core import SequentialBlock, call_layer
from martlet.models.core.config import register
from martlet.models.training import Model
from martlet.models.zoo.parts import can_add_terms, features_and_outputs, join_sides


def DeepFMModel(
    schema: Any,
    embedding_dim: int | None = None,
    deep_block: keras.Layer | None = None,
    input_block: keras.Layer | None = None,
    wide_input_block: keras.Layer | None = None,
    wide_logit_block: keras.Layer | None = None,
    deep_logit_block: keras.Layer | None = None,
    prediction_tasks: Any = None,
) -> Model:
    """A factorization machine plus an MLP on the same embeddings: Guo et al. 2017 (https://arxiv.org/abs/1703.04247).

    Args:
        schema: It needs two features that are categories or numbers.
        embedding_dim: The width of the embeddings. The default is 16.
        deep_block: The default is `MLPBlock([128, 64])`.
        input_block: Replaces the embeddings, as `fm_input_block` in `FMBlock`.
        wide_input_block: Replaces the first-order weights of the categories, as in `FMBlock`.
        wide_logit_block: Replaces the sum of the first-order terms.
        deep_logit_block: A layer between the deep block and the head.
        prediction_tasks: The heads. The default is `OutputBlock(schema)`.

    >>> model = DeepFMModel(schema, embedding_dim=16, deep_block=MLPBlock([64, 32]))
    """
    features, outputs = features_and_outputs(schema, prediction_tasks)
    deep = SequentialBlock(
        MLPBlock([128, 64]) if deep_block is None else deep_block, deep_logit_block or [], name="deep"
    )
    fm_arguments = (features, input_block, wide_input_block, wide_logit_block, embedding_dim)
    return Model(DeepFM(deep, can_add_terms(outputs), *fm_arguments), outputs, schema=schema)


@register
class DeepFM(FMBlock):
    """The body of `DeepFMModel`."""

    saved_attributes = ("deep", "add_terms")

    def __init__(self, deep: keras.Layer, add_terms: bool, *fm_arguments: Any) -> None:
        super().__init__(*fm_arguments)
        self.deep = deep
        self.add_terms = add_terms

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        vectors, terms = self.parts(inputs, training)
        return join_sides(call_layer(self.deep, vectors, training), terms, self.add_terms)
