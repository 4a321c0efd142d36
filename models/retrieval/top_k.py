"""The model that recommends: a query tower and a search among the candidates."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from martlet.models.blocks.mlp import check_count
from martlet.models.blocks.sequence_transforms import SequencePredictLast, SequenceTransform
from martlet.models.core import decode_config, encode_config, walk
from martlet.models.core.config import register
from martlet.models.data import Dataset, Loader, as_dataset
from martlet.models.data.batch import OFFSETS, VALUES
from martlet.models.outputs.catalogue import Transient
from martlet.models.retrieval import evaluation
from martlet.models.retrieval.encoder import Encoder, single
from martlet.models.retrieval.exclusions import lists_by_position
from martlet.models.retrieval.index import CandidateIndex, TopKPrediction
from martlet.models.retrieval.positives import as_conditions, kept_rows, positive_mask
from martlet.models.retrieval.queries import Request
from martlet.models.retrieval.ranking_rows import ranking_rows
from martlet.models.retrieval.sources import Towers, candidate_vectors, find_item_id, tuning_vectors
from martlet.models.schema import ColumnSchema, Tags
from martlet.models.training import Model


@register
class TopKEncoder(Model):
    """Gives each query its k best candidates, as `(scores, identifiers)`, with the ids as they were given.

    It holds a copy of the query tower and the candidates' vectors, so further training leaves it as it is
    until `refresh`. `RetrievalModel.to_top_k_encoder` is the usual way to make one.

    Args:
        query_encoder: The query tower.
        topk_layer: "exact", or "approximate" for a large catalogue. An export always searches exactly.
        candidates: One row for each item: with the item tower's columns, or with ready vectors.
        candidate_encoder: The item tower.
        k: How many to recommend, unless a call asks for another number.
        target: The item id's name or column.
        schema: Tells the item id, the user id and the targets.
        positives: The rows that `evaluate` counts, as in `RetrievalModel`.
        recall: The share of the exact top k that approximate search is to find. The default is 0.95.
        queries: Rows to measure that share on. By default they are made from ids that the tower knows.
        batch_size: Candidates to encode at a time.
    """

    def __init__(
        self,
        query_encoder: Encoder,
        topk_layer: Any = "exact",
        candidates: Any = None,
        candidate_encoder: Encoder | None = None,
        k: int = 10,
        *,
        target: Any = None,
        schema: Any = None,
        positives: Any = None,
        recall: float | None = None,
        queries: Any = None,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        restored = isinstance(topk_layer, CandidateIndex)
        schema = query_encoder.schema + (candidate_encoder and candidate_encoder.input_schema) + schema
        if target is None or isinstance(target, str):
            target = find_item_id(schema, target, candidates)
        if not restored:
            dim = query_encoder(query_encoder.get_sample_inputs()).shape[-1]
            topk_layer = CandidateIndex(single(target), dim, k, topk_layer, recall)
        tower = query_encoder if restored else query_encoder.snapshot()
        super().__init__(tower, topk_layer, schema=schema, **kwargs)
        self._own = Transient(target=target, positives=positives, metrics=None, towers=None)
        if not restored:
            self._own.towers = Towers(query_encoder, candidate_encoder)
            self._index(candidates, self._own.towers, queries, batch_size)

    @classmethod
    def from_model(cls, model: Model, candidates: Any = None, strategy: str = "exact", **options: Any) -> Any:
        """Return the top-k model of a `RetrievalModel`, or of any model that ends in a tied head."""
        towers = Towers.of(model)
        head: Any = towers.head
        known = {
            "target": head.column,
            "schema": model.schema,
            "positives": getattr(model, "positives", "all"),
        }
        top = cls(towers.query, strategy, candidates, towers.candidate, **{**known, **options})
        top._own.towers = towers
        top.index.counts.assign(head.negatives.counts.to_series())
        return top

    @property
    def query_encoder(self) -> Encoder:
        """The copy of the query tower."""
        return self.first

    @property
    def index(self) -> CandidateIndex:
        """The candidates, and the search among them."""
        return self.last

    @property
    def k(self) -> int:
        """How many items are recommended by default. It can be assigned."""
        return self.index.k

    @k.setter
    def k(self, k: int) -> None:
        self.index.k = check_count("k", k)

    @property
    def padding_id(self) -> Any:
        """The id, beside the score -inf, where a query has fewer than k candidates left."""
        return self.index.padding_id

    @property
    def target_column(self) -> ColumnSchema:
        """The column that holds the wanted item in `evaluate`."""
        return self._own.target

    @property
    def user_column(self) -> Any:
        """The user's or else the session's id, or None."""
        ids = [c for tag in (Tags.USER_ID, Tags.SESSION_ID) for c in self.schema.select_by_tag(tag)]
        return next((column for column in ids if not column.is_list), None)

    @property
    def history_columns(self) -> list[ColumnSchema]:
        """The lists of item ids that the query tower reads."""
        item = self.target_column
        tables = [layer.schema for layer in walk(self.query_encoder) if hasattr(layer, "add_feature")]
        beside = {column.name for columns in tables if item.name in columns for column in columns}
        return [
            column
            for column in self.input_schema
            if column.is_list
            and (column.name in beside or column.table_name == item.table_name or Tags.ITEM_ID in column.tags)
        ]

    def refresh(
        self, candidates: Any = None, model: Any = None, queries: Any = None, batch_size: int | None = None
    ) -> None:
        """Replace the candidates, and take the query tower as it is now in the model that this came from.

        A reloaded top-k model has lost that model. Pass it as `model`, or give candidates that are vectors.
        """
        towers = self._own.towers if model is None else Towers.of(model)
        self._index(candidates, towers, queries, batch_size, copy_tower=towers is not None)
        self._own.towers = towers

    def _index(self, candidates: Any, towers: Any, queries: Any, size: Any, copy_tower: bool = False) -> None:
        index = self.index
        if queries is not None and index.strategy != "approximate":
            raise ValueError("`queries` tune the approximate strategy, and this search is exact.")
        ids, vectors = candidate_vectors(
            candidates, towers and towers.candidate, index.column, index.rows.table.dim, size
        )
        if not np.isfinite(vectors).all():
            raise ValueError("Some candidates' vectors are not finite.")
        if copy_tower:
            self.query_encoder.set_weights(towers.query.get_weights())
        index.assign(ids, vectors)
        if towers and towers.head is not None:
            index.counts.assign(towers.head.negatives.counts.to_series())
        if index.strategy == "approximate":
            index.tune(tuning_vectors(self.query_encoder, queries))

    def call(self, inputs: Any, training: bool | None = None, k: Any = None, exclude: Any = None) -> Any:
        """Recommend for a batch of tensors. `exclude` is a ragged tensor with a list of ids for each row."""
        return self.index(self.query_encoder(inputs, training=False), k=k, exclude=exclude)

    def predict(  # type: ignore[override]
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = 0,
        *,
        k: int | None = None,
        exclude: Any = None,
        exclude_history: bool = False,
        pre: Any = None,
    ) -> TopKPrediction:
        """Return `(scores, identifiers)` with a row for each row of `x`.

        Args:
            k: How many to recommend. It is cut to the number of candidates.
            exclude: What not to recommend: rows of a user and an item, a dict or Series of lists by user,
                or a list of ids for each row.
            exclude_history: Leave out the items in the row's own sequence.
            pre: A transform of each batch.
        """
        request = Request(self, x, batch_size, k, exclude, exclude_history, pre, verbose)
        results = [(part.scores, self.index.identify(part.positions)) for part in request.parts([])]
        return TopKPrediction(*(np.concatenate(side) for side in zip(*results, strict=True)))

    def batch_predict(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Dataset:
        """Return a lazy `Dataset` of the input columns, `score_0`, ... and `id_0`, ...

        Its `to_parquet` streams. Empty places are null. The options are those of `predict`.
        """
        request = Request(self, dataset, batch_size, **options)
        added = [f"{kind}_{place}" for kind in ("score", "id") for place in range(request.depth)]
        if taken := sorted(set(added) & set(request.loader.dataset.column_names)):
            raise ValueError(f"The data already has the columns {taken}, which batch_predict would add.")

        def tables() -> Iterator[pa.Table]:
            for part in request.parts(None):
                ids, empty = self.index.identify(part.positions), part.positions.T < 0
                kinds = (pa.float32(), pa.string() if ids.dtype == object else pa.from_numpy_dtype(ids.dtype))
                columns = [
                    pa.array(values, kind, mask=mask)
                    for side, kind in zip((part.scores, ids), kinds, strict=True)
                    for values, mask in zip(side.T, empty, strict=True)
                ]
                yield pa.table([*part.rows.columns, *columns], [*part.rows.column_names, *added])

        names = [*request.loader.dataset.column_names, *added]
        return Dataset.from_batches(tables, column_names=names, num_rows=request.loader.dataset.num_rows)

    def ranking_rows(
        self, users: Any, items: Any = None, batch_size: int | None = None, **options: Any
    ) -> Any:
        """Return a DataFrame for a ranker: a row for each user and recommended item, with their columns.

        It also has `retrieval_score` and `retrieval_rank`, from 1. The options are those of `predict`.
        """
        return ranking_rows(Request(self, users, batch_size, **options), items)

    def compile(self, *, metrics: Any = None, k: int | None = None) -> None:  # type: ignore[override]
        """Choose the metrics of `evaluate`, and the default `k`. Both are optional, and so is this call."""
        self._own.metrics = None if metrics is None else evaluation.as_metrics(metrics)
        self.k = self.k if k is None else k

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse: the retrieval model is what learns."""
        raise ValueError("A top-k model cannot be fitted. Fit the retrieval model, and then call `refresh`.")

    def evaluate(  # type: ignore[override]
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = 0,
        *,
        return_dict: bool = False,
        k: int | None = None,
        metrics: Any = None,
        average: str = "rows",
        exclude: Any = None,
        exclude_history: bool = False,
        pre: Any = None,
    ) -> Any:
        """Rank the whole catalogue for each positive row's item, or for each sequence's last.

        Args:
            k: The length of list for the default metrics.
            metrics: Replace the compiled or default ones.
            average: "rows": each row is a case, so recall is the hit rate. "users": each user is a case, with
                all of their items relevant.

        `predict` describes the other arguments.
        """
        if average not in ("rows", "users") or (average == "users" and self.user_column is None):
            raise ValueError(
                f"`average` is 'rows' or, if the schema has a user id, 'users', not {average!r}."
            )
        if k is not None and metrics is not None:
            raise ValueError("`k` is for the default metrics. Given `metrics` bring their own.")
        chosen = self._own.metrics if metrics is None and k is None else metrics
        has_counts = len(self.index.counts.rows.snapshot().keys) > 0
        chosen = evaluation.as_metrics(
            chosen or evaluation.default_metrics(self.k if k is None else k, has_counts)
        )
        conditions = as_conditions(self._own.positives, self.schema)
        rows = as_dataset(x)
        keep = positive_mask(rows, conditions, labels_optional=True)
        rows, lists = kept_rows(rows, keep), lists_by_position(exclude, self.user_column)
        if keep is not None and lists is not None:
            if len(lists) != len(keep):
                raise ValueError(f"`exclude` needs a list of ids for each of the {len(keep)} rows.")
            exclude = list(itertools.compress(lists, keep))
        target = self.target_column
        if target.is_list and not isinstance(pre, SequenceTransform):
            if pre is not None:
                raise ValueError("`pre` must be a sequence transform here, to hold out each last item.")
            pre = vars(self._own).setdefault("hold_out", SequencePredictLast(self.input_schema, target.name))
        data = x.replace(dataset=rows) if isinstance(x, Loader) else rows
        depth = max(metric.k for metric in chosen)
        request = Request(self, data, batch_size, depth, exclude, exclude_history, pre, verbose)
        results = evaluation.evaluate(request, chosen, target, average == "users")
        return results if return_dict else list(results.values())

    def extra_signatures(self) -> dict[str, Any]:
        """Return the signature "recommend", which also takes `k` and ids to exclude for each row."""
        own = {
            "k": tf.TensorSpec([], tf.int32, "k"),
            f"exclude{VALUES}": tf.TensorSpec([None], self.index.rows.key_type, f"exclude{VALUES}"),
            f"exclude{OFFSETS}": tf.TensorSpec([None], tf.int64, f"exclude{OFFSETS}"),
        }
        if taken := sorted(own.keys() & self.serving_specs().keys()):
            raise ValueError(f"The export needs the names {taken} for itself: rename those columns.")

        def recommend(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            features = dict(inputs)
            k, values, offsets = (features.pop(name) for name in own)
            return self.name_outputs(
                self(features, k=k, exclude=tf.RaggedTensor.from_row_splits(values, offsets))
            )

        return {"recommend": (recommend, self.serving_specs() | own)}

    def get_config(self) -> dict[str, Any]:
        """Return the model's design, with its metrics."""
        own = {name: encode_config(getattr(self._own, name)) for name in ("target", "positives", "metrics")}
        return {**super().get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """Make the model from the result of `get_config`."""
        model = super().from_config({k: v for k, v in config.items() if k != "metrics"}, custom_objects)
        model.compile(metrics=decode_config(config["metrics"]))
        return model
