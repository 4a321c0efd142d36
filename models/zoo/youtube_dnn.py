"""YouTube's candidate generator."""

from typing import Any

import keras

from martlet.models.blocks import MLPBlock, SequencePredictRandom
from martlet.models.core import SequentialBlock, walk
from martlet.models.inputs import Embeddings, EmbeddingTable, InputBlock
from martlet.models.outputs import ContrastiveOutput, PopularitySampler
from martlet.models.outputs.contrastive import item_table
from martlet.models.retrieval import Encoder, RetrievalModel
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema
from martlet.models.zoo.towers import one_column, own_head, split_features


def YoutubeDNNRetrievalModel(
    schema: Any,
    candidate_id_tag: Any = Tags.ITEM_ID,
    top_block: keras.Layer | None = None,
    post: Any = None,
    inputs: keras.Layer | None = None,
    outputs: Any = None,
    logits_temperature: float | None = None,
    num_sampled: int | None = None,
    min_sampled_id: int | None = None,
    *,
    positives: Any = None,
) -> RetrievalModel:
    """From Covington et al. 2016, "Deep Neural Networks for YouTube Recommendations".

    An MLP on the user's features and pooled history learns by sampled softmax over the item table, which the
    history shares. Items are known only by id. If the item id is a sequence, a random step is the label.

    Args:
        candidate_id_tag: The tag or name of the item id.
        top_block: The MLP. Its last width is the item table's. The default has 128 and 64 units.
        post: A layer for the query vectors.
        inputs: An input block of your own.
        outputs: A tied head of your own.
        logits_temperature: Divides the scores in training.
        num_sampled: Negatives for each batch, drawn by popularity. The default is 256.
        min_sampled_id: Draw no id below this one.
        positives: The rows to learn from: see `RetrievalModel`.

    >>> model = YoutubeDNNRetrievalModel(schema, top_block=MLPBlock([128, 64], no_activation_last_layer=True))
    """
    schema = as_schema(schema)
    item = one_column(schema, candidate_id_tag, "item_id")
    top_block = MLPBlock([128, 64], no_activation_last_layer=True) if top_block is None else top_block
    if inputs is None:
        features = split_features(schema, item, Tags.USER, Tags.ITEM)[0]
        features += Schema([item.without_tags(Tags.TARGET)] if item.is_list else [])
        if not features:
            raise ValueError("The query has no feature. Pass `user_id=` or `user=` to Schema.infer.")
        columns = features.select_by_tag([Tags.CATEGORICAL, Tags.ID])
        wide = [c.name for c in columns if c.table_name == item.table_name or Tags.ID in c.tags]
        embeddings = Embeddings(columns, dict.fromkeys(wide, _width(top_block))) if columns else None
        inputs = InputBlock(features, embeddings)
    query = Encoder(inputs, top_block, post=post)

    if outputs is None:
        table = _shared_table(inputs, item) or item_table(
            item, _width(SequentialBlock(top_block, post or []))
        )
        sampler = PopularitySampler(256 if num_sampled is None else num_sampled, min_id=min_sampled_id)
        temperature = 1.0 if logits_temperature is None else logits_temperature
        outputs = ContrastiveOutput(table, sampler, item.name, logits_temperature=temperature, schema=[item])
    else:
        unused = {"num_sampled": num_sampled, "min_sampled_id": min_sampled_id}
        outputs = own_head(outputs, logits_temperature=logits_temperature, **unused)
    transform = SequencePredictRandom(schema, item.name) if item.is_list else None
    return RetrievalModel(
        query=query, output=outputs, schema=schema, positives=positives, sequence_transform=transform
    )


YoutubeDNNRetrievalModelV2 = YoutubeDNNRetrievalModel


def _width(block: keras.Layer) -> int:
    widths = [layer.units for layer in _in_order(block) if isinstance(layer, keras.layers.Dense)]
    if not widths:
        raise ValueError("`top_block` must end in a dense layer, whose width the item table takes.")
    return widths[-1]


def _in_order(block: keras.Layer) -> list[keras.Layer]:
    inner = block.layers if isinstance(block, SequentialBlock | keras.Sequential) else None
    return walk(block) if inner is None else [layer for part in inner for layer in _in_order(part)]


def _shared_table(inputs: keras.Layer, item: ColumnSchema) -> Any:
    tables = [layer for layer in walk(inputs) if isinstance(layer, EmbeddingTable)]
    return next((t for t in tables if any(column.table_name == item.table_name for column in t.schema)), None)
