"""Two towers, one for the query and one for the item."""

from typing import Any

import keras

from martlet.models.blocks import MLPBlock
from martlet.models.core import columns_read, copy_layer
from martlet.models.inputs import EmbeddingOptions, Embeddings, InputBlock
from martlet.models.retrieval import Encoder, RetrievalModel
from martlet.models.schema import Schema, Tags, as_schema
from martlet.models.zoo.towers import one_column, split_features, two_towers

_ID_DIM = 64


def TwoTowerModel(*args: Any, **kwargs: Any) -> RetrievalModel:
    """Two towers, from Yi et al. 2019, "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item
    Recommendations".

    `TwoTowerModel(schema, ...)` builds them: see `two_towers_from_schema`.
    `TwoTowerModel(query_encoder, candidate_encoder, ...)` takes ready ones: see `TwoTowerModelV2`.

    >>> model = TwoTowerModel(schema, query_tower=MLPBlock([64, 32]))
    """
    ready = isinstance(args[0], keras.Layer) if args else "candidate_tower" in kwargs
    return (TwoTowerModelV2 if ready else two_towers_from_schema)(*args, **kwargs)


def two_towers_from_schema(
    schema: Any,
    query_tower: keras.Layer | None = None,
    item_tower: keras.Layer | None = None,
    query_tower_tag: Any = Tags.USER,
    item_tower_tag: Any = Tags.ITEM,
    embedding_options: EmbeddingOptions | None = None,
    post: Any = None,
    prediction_tasks: Any = None,
    logits_temperature: float | None = None,
    samplers: Any = (),
    *,
    similarity: str | None = None,
    positives: Any = None,
) -> RetrievalModel:
    """Return two towers on a schema's features.

    Args:
        schema: Each feature must belong to the user or to the item. Context and histories go to the query.
        query_tower: A block, before which the inputs are put, or one with inputs of its own. The default
            is an MLP of 128 and 64 units.
        item_tower: The same. The default is a copy of the query tower.
        query_tower_tag, item_tower_tag: Mark each tower's features.
        embedding_options: The tables' widths. By default the ids have 64, and the others go by cardinality.
        post: A layer for the vectors of both towers.
        prediction_tasks: A `ContrastiveOutput` of your own.
        logits_temperature: Divides the scores in training. The default is 0.2 for the cosine, and else 1.
        samplers: What `ContrastiveOutput` takes as `negative_samplers`. The default is in-batch.
        similarity: "cosine" or "dot". The default is the cosine, unless the head is your own.
        positives: The rows to learn from: see `RetrievalModel`.
    """
    schema = as_schema(schema)
    item = one_column(schema, Tags.ITEM_ID, "item_id")
    if item.is_list:
        raise ValueError(f"Two towers need one item a row, but {item.name!r} holds lists. Try SASRecModel.")
    query_tower = MLPBlock([128, 64], no_activation_last_layer=True) if query_tower is None else query_tower
    if item_tower is None and _has_inputs(query_tower):
        raise ValueError(
            "The query tower has inputs of its own, so it cannot be copied: give an `item_tower`."
        )
    towers = [query_tower, copy_layer(query_tower) if item_tower is None else item_tower]

    features = [Schema(), Schema()]
    if not all(map(_has_inputs, towers)):
        query, items = split_features(schema, item, query_tower_tag, item_tower_tag)
        sides = (query, Schema([item.without_tags(Tags.TARGET)]) + items)
        features = [
            Schema() if _has_inputs(tower) else side for tower, side in zip(towers, sides, strict=True)
        ]
        if not query and not _has_inputs(query_tower):
            raise ValueError("The query tower has no feature. Pass `user_id=` or `user=` to Schema.infer.")
    elif embedding_options is not None:
        raise ValueError("`embedding_options` has no effect, since both towers have inputs of their own.")
    tables = _tables(features[0] + features[1], embedding_options)
    encoders = [
        _encoder(tower, side, tables, embedding_options) for tower, side in zip(towers, features, strict=True)
    ]
    return two_towers(
        encoders[0],
        encoders[1],
        item,
        outputs=prediction_tasks,
        samplers=samplers,
        similarity=similarity,
        logits_temperature=logits_temperature,
        post=post,
        schema=schema,
        positives=positives,
    )


def TwoTowerModelV2(
    query_tower: Encoder,
    candidate_tower: Encoder,
    candidate_id_tag: Any = Tags.ITEM_ID,
    outputs: Any = None,
    logits_temperature: float | None = None,
    negative_samplers: Any = None,
    schema: Any = None,
    *,
    similarity: str = "dot",
    positives: Any = None,
) -> RetrievalModel:
    """Return the model of two ready `Encoder`s, whose vectors are multiplied as they are unless `similarity`
    is "cosine". `schema` adds the targets, and an item id that the tower does not read.

    `two_towers_from_schema` describes the other arguments.

    >>> TwoTowerModel(Encoder(users, MLPBlock([32])), Encoder(items, MLPBlock([32])), similarity="cosine")
    """
    if not isinstance(query_tower, Encoder) or not isinstance(candidate_tower, Encoder):
        raise TypeError("Without a schema first, both towers must be Encoders: `Encoder(schema, *blocks)`.")
    return two_towers(
        query_tower,
        candidate_tower,
        one_column(candidate_tower.schema + schema, candidate_id_tag, "item_id"),
        outputs=outputs,
        samplers=negative_samplers,
        similarity=similarity,
        logits_temperature=logits_temperature,
        schema=schema,
        positives=positives,
    )


def _has_inputs(tower: keras.Layer) -> bool:
    return bool(columns_read([tower]))


def _tables(features: Schema, options: EmbeddingOptions | None) -> list[Any]:
    """Return tables for both towers at once, so that a history shares the item's."""
    columns = features.select_by_tag([Tags.CATEGORICAL, Tags.ID])
    if not columns:
        return []
    if options is not None:
        return list(options.to_embeddings(columns))
    return list(Embeddings(columns, dict.fromkeys(columns.select_by_tag(Tags.ID).column_names, _ID_DIM)))


def _encoder(tower: keras.Layer, features: Schema, tables: list[Any], options: Any) -> Encoder:
    if not features:
        return tower if isinstance(tower, Encoder) else Encoder(tower)
    columns = features.select_by_tag([Tags.CATEGORICAL, Tags.ID])
    combiner = "mean" if options is None else options.combiner
    embeddings = Embeddings(columns, sequence_combiner=combiner, tables=tables) if columns else None
    return Encoder(InputBlock(features, embeddings), tower)
