"""A query tower and the items that it learns to find."""

from typing import Any

import keras

from martlet.models.blocks.sequence_transforms import SequenceTransform
from martlet.models.blocks.sequences import HAS_LABEL
from martlet.models.core import ParallelBlock, bind_schema
from martlet.models.core.config import register
from martlet.models.data import Loader, as_dataset
from martlet.models.outputs import ContrastiveOutput
from martlet.models.outputs.catalogue import Transient
from martlet.models.retrieval.encoder import Encoder, Vectors, single, table_encoder
from martlet.models.retrieval.positives import as_conditions, positive_rows
from martlet.models.retrieval.top_k import TopKEncoder
from martlet.models.schema import Tags
from martlet.models.training import Model


@register
class RetrievalModel(Model):
    """Learns vectors for queries and items, whose products rank the catalogue. Each row is a positive pair.

    The metrics of `fit` rank an item only among its batch's negatives, so they move with the batch size.
    `to_top_k_encoder` gives the model that ranks the whole catalogue.

    Args:
        query: The query's `Encoder`.
        output: A `ContrastiveOutput`. Without a candidate tower it is tied to the item table.
        candidate: The item's `Encoder`.
        schema: The data's columns, with any targets.
        positives: The rows to learn from: "all", a binary column's name, or least values such as
            `{"rating": 4}`. The default is the rows where the schema's one binary target is 1.
        sequence_transform: Makes the labels from a sequence, unless `fit` is given another as `pre`.
    """

    def __init__(
        self,
        *,
        query: Encoder,
        output: ContrastiveOutput,
        candidate: Encoder | None = None,
        schema: Any = None,
        positives: Any = None,
        sequence_transform: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(query, Encoder) or not isinstance(candidate, Encoder | None):
            raise TypeError("A retrieval model's towers must be Encoders: `Encoder(schema, *blocks)`.")
        if not isinstance(output, ContrastiveOutput) or (output.items is None) == (candidate is None):
            raise ValueError(
                "`output` must be a ContrastiveOutput: with a table, or else beside a `candidate` tower."
            )
        if output.pre is not None:
            raise ValueError("The head's `pre` would be left out of the query vectors: put it in the tower.")
        body: keras.Layer = query
        if candidate is not None:
            body = ParallelBlock({"query": query, "candidate": candidate})
            output.bind(candidate.input_schema)
            output.candidate_tower = candidate
        bind_schema([body, output], schema)
        if output.negatives is None:
            raise ValueError(
                "The model has no item id. Pass `item_id=` to Schema.infer, or tag one as ITEM_ID."
            )
        if output.target in query.input_schema and not query.input_schema[str(output.target)].is_list:
            raise ValueError(
                f"The query tower reads {output.target!r}, which it is to predict. Leave that out."
            )
        super().__init__(body, output, schema=schema, **kwargs)
        self.sequence_transform = sequence_transform
        if isinstance(sequence_transform, SequenceTransform):
            sequence_transform.check_model_inputs(self.input_schema)
        self._rows = Transient(positives=positives, conditions=as_conditions(positives, self.schema))

    @property
    def positives(self) -> Any:
        """What the model was told of the rows that count."""
        return self._rows.positives

    @property
    def query_encoder(self) -> Encoder:
        """The query tower."""
        return self.first if self.last.items is not None else self.first["query"]

    @property
    def candidate_encoder(self) -> Encoder:
        """The item tower, which for a tied head only reads the table."""
        head = self.last
        return head.candidate_tower if head.items is None else table_encoder(head.tables[0], head.column)

    def query_embeddings(
        self, dataset: Any = None, index: Any = None, batch_size: int | None = None
    ) -> Vectors:
        """Return the vector of each row's query, by user id. `Encoder.encode` describes the arguments."""
        ids = self.schema.select_by_tag([Tags.USER_ID, Tags.SESSION_ID])
        return self.query_encoder.encode(dataset, ids.first if index is None and ids else index, batch_size)

    def candidate_embeddings(
        self, data: Any = None, index: Any = None, batch_size: int | None = None
    ) -> Vectors:
        """Return the vector of each row's item, by item id. `Encoder.encode` describes the arguments."""
        return self.candidate_encoder.encode(
            data, single(self.last.column) if index is None else index, batch_size
        )

    def item_embeddings(self, dataset: Any = None, **options: Any) -> Vectors:
        """Merlin's older name for `candidate_embeddings`."""
        return self.candidate_embeddings(dataset, **options)

    def to_top_k_encoder(
        self,
        candidates: Any = None,
        candidate_id: Any = Tags.ITEM_ID,
        strategy: str = "exact",
        k: int = 10,
        batch_size: int | None = None,
        **options: Any,
    ) -> TopKEncoder:
        """Return a snapshot that recommends from `candidates`: a row for each item, with its features.

        A model that knows items only by id needs no rows. `TopKEncoder` describes the other arguments.
        """
        name = getattr(candidate_id, "name", candidate_id)
        if candidate_id is not Tags.ITEM_ID and name != self.last.target:
            raise ValueError(f"`candidate_id` is {name!r}, but the model predicts {self.last.target!r}.")
        return TopKEncoder.from_model(
            self, candidates, k=k, strategy=strategy, batch_size=batch_size, **options
        )

    def to_top_k_recommender(
        self, item_corpus: Any = None, k: int | None = None, **options: Any
    ) -> TopKEncoder:
        """Merlin's older name for `to_top_k_encoder`."""
        return self.to_top_k_encoder(item_corpus, k=10 if k is None else k, **options)

    def evaluate(self, x: Any, *args: Any, item_corpus: Any = None, **kwargs: Any) -> Any:
        """Return the loss and metrics or, with `item_corpus`, what the top-k model of those items gives."""
        if item_corpus is None:
            return super().evaluate(x, *args, **kwargs)
        top = self.to_top_k_encoder(item_corpus)
        if self.compiled and (metrics := self.objective.metrics):
            top.compile(metrics=[type(metric).from_config(metric.get_config()) for metric in metrics])
        return top.evaluate(x, *args, **kwargs)

    def make_loader(self, data: Any, batch_size: int | None, shuffle: bool | None, purpose: str) -> Loader:
        """Keep only the positive rows, except to predict."""
        if purpose != "predict":
            rows = positive_rows(as_dataset(data), self._rows.conditions)
            data = data.replace(dataset=rows) if isinstance(data, Loader) else rows
        return super().make_loader(data, batch_size, shuffle, purpose)

    def transform_batch(
        self, features: dict[str, Any], targets: dict[str, Any], training: bool
    ) -> tuple[Any, Any]:
        """Make the labels of a sequence, unless `pre` has."""
        if self.sequence_transform is None or HAS_LABEL in targets:
            return features, targets
        return self.sequence_transform(features, targets=targets, training=training)

    def constructor_arguments(self) -> dict[str, Any]:
        """Return what makes this model again."""
        return {
            "blocks": [],
            "query": self.query_encoder,
            "candidate": self.last.candidate_tower,
            "output": self.last,
            "schema": self.schema,
            "positives": self.positives,
            "sequence_transform": self.sequence_transform,
        }


RetrievalModelV2 = RetrievalModel
