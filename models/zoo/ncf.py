"""Neural collaborative filtering."""

from typing import Any

import keras

from martlet.models.blocks import MLPBlock
from martlet.models.core import ParallelBlock
from martlet.models.inputs import Embeddings
from martlet.models.schema import Schema, Tags
from martlet.models.training import Model
from martlet.models.zoo.parts import features_and_outputs


def NCFModel(
    schema: Any,
    embedding_dim: int = 16,
    mlp_block: keras.Layer | None = None,
    prediction_tasks: Any = None,
    embeddings_l2_reg: float = 0.0,
) -> Model:
    """NeuMF, from He et al. 2017, "Neural Collaborative Filtering" (https://arxiv.org/abs/1708.05031).

    The head gets the element-wise product of a user's and an item's vectors, and the output of an MLP on
    another pair of their vectors. The tables are named `mf/<column>` and `mlp/<column>`.

    Args:
        schema: It needs a user id and an item id, and only those are read.
        embedding_dim: The width of all four tables.
        mlp_block: The default is `MLPBlock([64, 32])`.
        prediction_tasks: The heads. The default is `OutputBlock(schema)`.
        embeddings_l2_reg: The `l2_batch_regularization_factor` of the tables.

    >>> model = NCFModel(schema, embedding_dim=32, mlp_block=MLPBlock([64, 32]))
    """
    features, outputs = features_and_outputs(schema, prediction_tasks)
    ids = _id_column(features, Tags.USER_ID) + _id_column(features, Tags.ITEM_ID)

    def embeddings(side: str, aggregation: str) -> Embeddings:
        options: dict[str, Any] = {
            "table_prefix": f"{side}/",
            "block_name": f"{side}_embeddings",
            "aggregation": aggregation,
        }
        return Embeddings(ids, embedding_dim, l2_batch_regularization_factor=embeddings_l2_reg, **options)

    mlp = embeddings("mlp", "concat").connect(MLPBlock([64, 32]) if mlp_block is None else mlp_block)
    body = ParallelBlock({"mf": embeddings("mf", "elementwise-multiply"), "mlp": mlp}, aggregation="concat")
    return Model(body, outputs, schema=schema)


def _id_column(features: Schema, tag: Tags) -> Schema:
    columns = Schema(column for column in features.select_by_tag(tag) if not column.is_list)
    if len(columns) != 1:
        raise ValueError(
            f"NCF needs one column tagged {tag.name}, but has {len(columns)} among {features.column_names}. "
            f"Pass `{tag.value}=` to Schema.infer."
        )
    return columns
