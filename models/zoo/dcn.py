"""DCN-v2."""

from typing import Any

import keras

from martlet.models.blocks import CrossBlock, MLPBlock
from martlet.models.core import ParallelBlock
from martlet.models.inputs import InputBlock
from martlet.models.training import Model
from martlet.models.zoo.parts import features_and_outputs


def DCNModel(
    schema: Any,
    depth: int = 2,
    deep_block: keras.Layer | None = None,
    stacked: bool = True,
    input_block: keras.Layer | None = None,
    prediction_tasks: Any = None,
    *,
    low_rank_dim: int | None = None,
) -> Model:
    """The deep and cross network of Wang et al. 2021, "DCN V2" (https://arxiv.org/abs/2008.13535).

    Args:
        schema: Any features.
        depth: The number of cross layers.
        deep_block: The default is `MLPBlock([512, 256])`.
        stacked: Whether the deep block follows the cross layers, or runs beside them.
        input_block: The default is `InputBlock(schema)`.
        prediction_tasks: The heads. The default is `OutputBlock(schema)`.
        low_rank_dim: The rank of the cross layers' matrices, if not full.

    >>> model = DCNModel(schema, depth=2, deep_block=MLPBlock([64, 32]))
    """
    features, outputs = features_and_outputs(schema, prediction_tasks)
    inputs = InputBlock(features) if input_block is None else input_block
    cross = CrossBlock(depth, low_rank_dim=low_rank_dim)
    deep = MLPBlock([512, 256]) if deep_block is None else deep_block
    body = [cross, deep] if stacked else [ParallelBlock({"cross": cross, "deep": deep}, aggregation="concat")]
    return Model(inputs, *body, outputs, schema=schema)
