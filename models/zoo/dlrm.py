"""DLRM."""

from typing import Any

import keras

from martlet.models.blocks import DLRMBlock, MLPBlock
from martlet.models.inputs import EmbeddingOptions
from martlet.models.training import Model
from martlet.models.zoo.parts import features_and_outputs


def DLRMModel(
    schema: Any,
    *,
    embeddings: keras.Layer | None = None,
    embedding_dim: int | None = None,
    embedding_options: EmbeddingOptions | None = None,
    bottom_block: keras.Layer | None = None,
    top_block: keras.Layer | None = None,
    prediction_tasks: Any = None,
) -> Model:
    """The deep learning recommendation model of Naumov et al. 2019 (https://arxiv.org/abs/1906.00091).

    The bottom block turns the numbers into one more embedding. The top block gets that vector, and the
    dot product of every pair of embeddings.

    Args:
        schema: It needs a categorical feature. Vector columns join the numbers.
        embeddings: Ready `Embeddings` of one width.
        embedding_dim: That width. The default is the bottom block's, or else 16.
        bottom_block: It must end in `embedding_dim` units. The default is `MLPBlock([64, embedding_dim])`.
        top_block: The default is `MLPBlock([128, 64])`.
        prediction_tasks: The heads. The default is `OutputBlock(schema)`.

    >>> model = DLRMModel(schema, embedding_dim=16, top_block=MLPBlock([128, 64]))
    """
    features, outputs = features_and_outputs(schema, prediction_tasks)
    body = DLRMBlock(
        features,
        embeddings=embeddings,
        embedding_dim=embedding_dim,
        embedding_options=embedding_options,
        bottom_block=bottom_block,
        top_block=MLPBlock([128, 64]) if top_block is None else top_block,
    )
    return Model(body, outputs, schema=schema)
