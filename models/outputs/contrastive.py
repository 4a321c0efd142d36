"""The head that picks one item out of a catalogue."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

import martlet.embeddings as de
from martlet.models.blocks.sequences import as_steps, last_step
from martlet.models.core import BatchContext, Block, Scored, call_layer, current_batch
from martlet.models.core.config import layer_name, register
from martlet.models.core.features import prepare_features
from martlet.models.data import as_dataset
from martlet.models.inputs import EmbeddingTable
from martlet.models.outputs.base import ModelOutput
from martlet.models.outputs.catalogue import SortedRows, Transient, key_dtype
from martlet.models.outputs.counts import PopularityLogitsCorrection
from martlet.models.outputs.item_labels import Pairs, Sight, pair_up
from martlet.models.outputs.losses import candidate_loss, candidate_metric_arguments
from martlet.models.outputs.negatives import Negatives
from martlet.models.outputs.ranked import MIN_FLOAT, rank_in_catalogue, rank_sampled, with_ranked
from martlet.models.outputs.samplers import as_samplers
from martlet.models.outputs.topk_metrics import default_topk_metrics
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema


@register
class DotProduct(Block):
    """The product of the entries `query` and `candidate` of a dict, row by row, as `(n, 1)`."""

    def call(self, inputs: Any) -> Any:
        query, candidate = (tf.cast(last_step(inputs[side]), tf.float32) for side in ("query", "candidate"))
        check_widths(query, candidate.shape[-1])
        return tf.reduce_sum(query * candidate, -1, keepdims=True)


@register
class ContrastiveOutput(ModelOutput):
    """Trains a query to score its item above negatives. Column 0 of the logits is the positive.

    Between two towers, `predict` scores each row's pair, and `evaluate` ranks it among its batch's items.
    Tied to a table, both score all of the table's keys, in the order of `classes`.

    Args:
        to_call: The items' `EmbeddingTable`; `DotProduct()` or None for two towers; or the item id's column,
            for a table of the head's own, whose width is `dim`.
        negative_samplers: "in-batch", "uniform", "popularity", a sampler, or a list to mix. The default is
            in-batch between towers, and otherwise popularity with uniform.
        target_name: The column of ids to predict, where the table or schema leaves that open.
        post: A layer applied to the logits, a `ColumnBasedSampleWeight`, or a `PopularityLogitsCorrection`.
        schema: Holds the item id. By default it is found in the model's.
        downscore_false_negatives: Give `false_negative_score` to a negative that is the row's own item.
        store_negative_ids: For Merlin's code. A `PopularityLogitsCorrection` gets the ids either way.
        logq_sampling_correction: Subtract from each logit the log of the item's chance of being sampled.
            Without it, training punishes popular items for being sampled often.

    `ModelOutput` describes the other arguments.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = (
        "tables",
        "items",
        "samplers",
        "negatives",
        "candidate_tower",
        "false_negative_score",
        "logq_sampling_correction",
    )

    def __init__(
        self,
        to_call: Any = None,
        negative_samplers: Any = None,
        target_name: str | None = None,
        pre: Any = None,
        post: Any = None,
        logits_temperature: float = 1.0,
        name: str | None = None,
        *,
        schema: Any = None,
        dim: int | None = None,
        downscore_false_negatives: bool = True,
        false_negative_score: float = MIN_FLOAT,
        store_negative_ids: bool = False,
        logq_sampling_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        columns = Schema() if schema is None else as_schema(schema)
        table = to_call if isinstance(to_call, de.DynamicEmbedding) else None
        own_table = table is None and not isinstance(to_call, DotProduct | None)
        if own_table != (dim is not None):
            raise ValueError(
                "`dim` is needed when `to_call` is a column, for the head's own table, and only then."
            )
        columns += as_schema(to_call) if own_table else getattr(table, "schema", None)
        column = item_column(columns, target_name)
        if own_table:
            table = item_table(column or columns.first, dim)  # type: ignore[arg-type]
        super().__init__(column or target_name, pre, post, name, logits_temperature, **kwargs)
        default = "in-batch" if table is None else ["popularity", "uniform"]
        self.tables: tuple[Any, ...] = () if table is None else (table,)
        self.items = None if table is None else SortedRows(table)
        self.samplers = as_samplers(default if negative_samplers is None else negative_samplers)
        self.negatives: Any = None if column is None else Negatives(self.samplers, column)
        self.candidate_tower: Any = None  # A RetrievalModel sets it, to encode the items that are drawn.
        self.false_negative_score = float(false_negative_score) if downscore_false_negatives else None
        self.logq_sampling_correction = logq_sampling_correction

    def named_children(self) -> list[tuple[str, keras.Layer]]:
        """Leave out the bookkeeping, and the item tower, which the model's tree shows already."""
        return [
            child for child in super().named_children() if child[0] not in ("negatives", "candidate_tower")
        ]

    @property
    def classes(self) -> np.ndarray:
        """The id that each column of a tied head's predictions stands for: the table's keys, sorted."""
        if self.items is None:
            raise AttributeError("Only a head that is tied to a table has classes.")
        return self.items.snapshot().keys

    def bind(self, schema: Schema) -> None:
        """Find the item id in the model's schema."""
        if self.negatives is None and (column := item_column(schema, self.target)) is not None:
            self.column, self.negatives = column, Negatives(self.samplers, column)

    def check_model_inputs(self, inputs: Schema) -> None:
        """Refuse a tied head whose model reads the id that it is to predict."""
        if self.items is not None and self.target in inputs and not inputs[str(self.target)].is_list:
            raise ValueError(
                f"Column {self.target!r} is both the target of {self.full_name!r} and an input of the model. "
                "Leave it out of the input block's schema."
            )

    def observe(self, data: Any, model: keras.Layer | None = None) -> None:
        """Count the items in the training rows, for sampling and its correction. `fit` does this."""
        padding_id = self.tables[0].padding_id if self.tables else None
        self.negatives.observe(as_dataset(data), self._column(), self._item_features(), padding_id)
        self._seen = Transient(sight=None if model is None else Sight.of(model))

    def default_loss(self) -> keras.losses.Loss:
        """Return softmax cross-entropy."""
        return candidate_loss(None)

    def default_metrics(self) -> list[keras.metrics.Metric]:
        """Return recall, MRR, NDCG, MAP and precision at 10."""
        return default_topk_metrics(10)

    def resolve_loss(self, identifier: Any) -> keras.losses.Loss:
        """Return a loss object, also for the names of pairwise losses such as "bpr"."""
        return candidate_loss(identifier)

    def metric_arguments(self, metric: keras.Metric, scored: Scored) -> tuple[Any, Any]:
        """Return the labels and predictions in the form that the metric takes."""
        return candidate_metric_arguments(metric, scored.targets, scored.predictions)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if self.items is None and not (
            isinstance(inputs, Mapping) and {"query", "candidate"} <= inputs.keys()
        ):
            raise ValueError(
                f"Head {self.full_name!r} has no table, so it needs a 'query' and a 'candidate'."
            )
        queries = self.tower(inputs["query"] if self.items is None else inputs, training)
        queries = tf.cast(as_steps(queries, mask), tf.float32)
        candidates = tf.cast(inputs["candidate"], tf.float32) if self.items is None else None
        check_widths(queries, self.items.table.dim if self.items else inputs["candidate"].shape[-1])
        if (batch := current_batch()) is not None:
            return self._score(batch, queries, candidates, bool(training))
        if self.items is None:
            return self._finish(tf.reduce_sum(last_step(queries) * candidates, -1, keepdims=True), training)
        return self._finish(self.items.scores(last_step(queries)), training)

    def _score(self, batch: BatchContext, queries: Any, candidates: Any, training: bool) -> tf.Tensor:
        name = self._column().name
        labels = batch.targets[name] if name in batch.targets else batch.features.get(name)
        labels = self.read_labels(batch) if labels is None else labels
        pairs = pair_up(queries, labels, name, batch, getattr(getattr(self, "_seen", None), "sight", None))
        pairs = pairs._replace(queries=pairs.queries / self.logits_temperature)
        if self.tables and self.tables[0].padding_id is not None:
            pairs = pairs._replace(valid=pairs.valid & ~self.tables[0].is_padding(pairs.ids))

        if self.items is not None and not training:
            rows, positions = self.items.matrix(), self.items.positions(pairs.ids)
            logits = tf.matmul(pairs.queries, rows, transpose_b=True)
            logits = with_ranked(logits, rank_in_catalogue(pairs.queries, rows, positions))
            one_hot = tf.one_hot(positions, tf.shape(rows)[0])
        else:
            logits = self._against_negatives(pairs, candidates, name in batch.features, training)
            one_hot = tf.one_hot(tf.zeros_like(pairs.valid, tf.int32), tf.shape(logits)[1])
        logits = self._finish(logits, training)
        weights = self.weigh(batch, labels)
        weights = weights if weights is None or pairs.rows is None else tf.gather(weights, pairs.rows)
        mask = tf.cast(pairs.valid, tf.float32)
        batch.scored[self.full_name] = Scored(logits, one_hot, weights, mask, pairs.rows)
        return logits

    def _against_negatives(self, pairs: Pairs, candidates: Any, is_input: bool, training: bool) -> tf.Tensor:
        if candidates is None:  # The items of a sequence have been counted as inputs.
            feature = de.Feature(self.tables[0], pairs.ids, counted=not is_input, mask=pairs.valid)
            candidates = tf.cast(de.lookup([feature], training)[0], tf.float32)
        in_batch = self.negatives.in_batch or not training
        own = tf.where(pairs.valid)[:, 0]
        parts = [(tf.gather(pairs.ids, own), _take(candidates, own))] if in_batch else []
        draw = None
        if training and self.negatives.drawing:
            draw = self.negatives.draw(self._column(), self._item_features())
            parts.append((draw.features[self.target], self._encode(draw.features)))
        ids, vectors = (tf.concat(list(side), 0) for side in zip(*parts, strict=True))

        # Each distinct negative is scored once. They come first in `distinct`, before the other positives.
        distinct, codes = tf.unique(tf.concat([ids, pairs.ids], 0), tf.int64)
        drawn, codes = codes[: tf.size(ids)], codes[tf.size(ids) :]
        count = tf.maximum(tf.reduce_max(drawn), -1) + 1
        first = tf.math.unsorted_segment_min(tf.range(tf.size(ids)), drawn, count)
        positive = tf.reduce_sum(pairs.queries * candidates, 1)
        negatives = tf.matmul(pairs.queries, _take(vectors, first), transpose_b=True)

        shifts = None
        if isinstance(self.post, PopularityLogitsCorrection):
            shifts = self.post(tf.zeros(()), distinct)
        elif self.logq_sampling_correction:
            shifts = -self.negatives.log_chance(distinct, tf.size(own) if in_batch else None, draw, training)
        if shifts is not None:
            positive, negatives = (
                positive + tf.gather(shifts, codes),
                tf.nn.bias_add(negatives, shifts[:count]),
            )
        if self.false_negative_score is not None:
            rows = tf.where(codes < count)[:, 0]
            cells = tf.stack([rows, tf.gather(codes, rows)], 1)
            negatives = tf.tensor_scatter_nd_update(
                negatives, cells, tf.fill(tf.shape(rows), self.false_negative_score)
            )
        return with_ranked(tf.concat([positive[:, None], negatives], 1), rank_sampled(positive, negatives))

    def _encode(self, features: dict[str, tf.Tensor]) -> tf.Tensor:
        if self.tables:
            feature = de.Feature(self.tables[0], features[self._column().name], counted=False)
            return tf.cast(de.lookup([feature], training=True)[0], tf.float32)
        if self.candidate_tower is None:
            raise ValueError("Only a RetrievalModel, or a head with a table, can encode sampled negatives.")
        with de.uncounted():
            return tf.cast(self.candidate_tower(prepare_features(features), training=True), tf.float32)

    def _finish(self, logits: tf.Tensor, training: bool | None) -> tf.Tensor:
        plain = isinstance(self.post, PopularityLogitsCorrection | None)
        return logits if plain else call_layer(self.post, logits, training)

    def _item_features(self) -> Schema:
        tower = self.candidate_tower
        return Schema() if tower is None else tower.input_schema.without(self._column().name)

    def _column(self) -> ColumnSchema:
        if self.column is None or self.negatives is None:
            raise ValueError(
                f"Head {self.full_name!r} found no item id. Give it `target_name=` and a schema."
            )
        return self.column


def tied_head(
    table: de.DynamicEmbedding,
    target_name: str | None = None,
    pre: Any = None,
    post: Any = None,
    logits_temperature: float = 1.0,
    name: str | None = None,
    target: Any = None,
    negative_samplers: Any = None,
    **kwargs: Any,
) -> ContrastiveOutput:
    """Return what `CategoricalOutput(table, ...)` stands for, under the name that such a head has."""
    described = None if isinstance(target, str | None) else as_schema(target)
    target_name = target_name or (described.first.name if described else target)
    column = item_column(getattr(table, "schema", Schema()) + described, target_name)
    label = target_name or (column and column.name)
    name = name or (f"{label}/categorical_output" if label else "categorical_output")
    options = {"schema": described, **kwargs}
    return ContrastiveOutput(
        table, negative_samplers, target_name, pre, post, logits_temperature, name, **options
    )


def item_column(columns: Schema, name: str | None) -> ColumnSchema | None:
    """Return the column of ids that a head predicts, described so that a batch holds its ids as they are."""
    found = (
        columns.select_by_name(name) if name else columns.select_by_tag(Tags.TARGET).select_by_tag(Tags.ID)
    )
    if not name:
        found = found or columns.select_by_tag(Tags.ITEM_ID) or columns
        found = Schema(column for column in found if not column.is_list) if len(found) > 1 else found
    if len(found) != 1:
        return None
    column = found.first
    if column.holds_keys:
        return column
    if column.dtype.kind not in "iuO":
        raise ValueError(f"Column {column.name!r} must hold ids, which are integers or strings.")
    properties = {key: value for key, value in column.properties.items() if key != "classes"}
    return (
        column.replace(properties=properties).without_tags([Tags.MULTI_CLASS, Tags.BINARY]).with_tags(Tags.ID)
    )


def item_table(column: ColumnSchema, dim: int, **options: Any) -> EmbeddingTable:
    """Return a table for a column of ids that no input block reads."""
    name = column.table_name
    return EmbeddingTable(dim, name=layer_name(name), table_name=name, key_dtype=key_dtype(column), **options)


def check_widths(queries: Any, width: int) -> None:
    """Refuse queries that cannot be multiplied with items of this width."""
    if queries.shape[-1] != width:
        raise ValueError(
            f"Queries have width {queries.shape[-1]} and items {width}, but the two must be equal."
        )


def _take(rows: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    return tf.gather_nd(rows, positions[:, None])
