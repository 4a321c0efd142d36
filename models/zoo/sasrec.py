"""The next item of a sequence, by self-attention."""

from collections.abc import Sequence
from typing import Any

import keras

from martlet.models.blocks import (
    BroadcastToSequence,
    SequenceMaskRandom,
    SequencePredictNext,
    TransformerBlock,
)
from martlet.models.inputs import Embeddings, InputBlock
from martlet.models.outputs import ContrastiveOutput
from martlet.models.retrieval import Encoder, RetrievalModel
from martlet.models.schema import Schema, Tags, as_schema
from martlet.models.schema.schema import as_names


def SASRecModel(
    schema: Any,
    dim: int = 64,
    n_head: int = 2,
    n_layer: int = 2,
    dropout: float = 0.2,
    *,
    max_length: int = 200,
    features: str | Sequence[str] = (),
    masking_prob: float | None = None,
    negative_samplers: Any = None,
    logits_temperature: float = 1.0,
    positives: Any = None,
    **table_options: Any,
) -> RetrievalModel:
    """From Kang and McAuley 2018, "Self-Attentive Sequential Recommendation" (https://arxiv.org/abs/1808.09781).

    A causal transformer predicts each item of a sequence from those before it, by sampled softmax over the
    table that embeds them. `evaluate` holds out each sequence's last item and ranks all items.

    Args:
        schema: Its item id is a sequence, as `to_sequences` makes. Only that and `features` are read.
        dim, n_head, n_layer, dropout, max_length: The `TransformerBlock`'s size.
        features: Further columns: sequences in step with the items, or context, which is repeated along them.
        masking_prob: Train as BERT4Rec (Sun et al. 2019) does, by hiding this share of the items.
        negative_samplers: See `ContrastiveOutput`.
        logits_temperature: Divides the scores in training.
        positives: The rows to learn from: see `RetrievalModel`.
        **table_options: Options of `Embeddings`, such as `optimizer`.

    >>> model = SASRecModel(Schema.infer(to_sequences(events, "userId", "timestamp"), item_id="movieId"))
    """
    schema = as_schema(schema)
    items = [column for column in schema.select_by_tag(Tags.ITEM_ID) if column.is_list]
    if len(items) != 1:
        raise ValueError(
            f"SASRec needs one item id that holds lists, but has {len(items)} among {schema.column_names}. "
            "Make them with `to_sequences`, and pass `item_id=` to Schema.infer."
        )
    item, extra = items[0].without_tags(Tags.TARGET), schema[as_names(features)].without(items[0].name)
    if targets := extra.select_by_tag(Tags.TARGET).column_names:
        raise ValueError(f"`features` lists the targets {targets}.")
    steps = Schema([item.with_tags(Tags.SEQUENCE)]) + extra.select_by_tag(Tags.SEQUENCE)
    read, context = Schema([item]) + extra, extra - steps

    combiners = dict.fromkeys(steps.select_by_tag([Tags.CATEGORICAL, Tags.ID]).column_names)
    embeddings = Embeddings(read, {item.name: dim}, sequence_combiner=combiners, **table_options)
    blocks: list[keras.Layer] = [
        InputBlock(read, embeddings, post=BroadcastToSequence(context, steps) if context else None)
    ]
    blocks += [keras.layers.Dense(dim)] if extra else []
    transformer = TransformerBlock(dim, n_head, n_layer, dropout=dropout, max_length=max_length)
    transform = (
        SequencePredictNext(steps, item.name, transformer, evaluate_last=True)
        if masking_prob is None
        else SequenceMaskRandom(steps, item.name, masking_prob, transformer)
    )
    head = ContrastiveOutput(
        embeddings[item.name], negative_samplers, item.name, None, None, logits_temperature
    )
    return RetrievalModel(
        query=Encoder(*blocks, transformer),
        output=head,
        schema=schema,
        positives=positives,
        sequence_transform=transform,
    )
