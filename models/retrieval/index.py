"""The candidates of a top-k model: their vectors by id, and the search among them."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from martlet.embeddings import internals
from martlet.models.blocks.mlp import check_count
from martlet.models.core import Block
from martlet.models.core.config import register
from martlet.models.outputs.catalogue import Snapshot, SortedRows, key_dtype
from martlet.models.outputs.contrastive import check_widths
from martlet.models.outputs.counts import ItemCounts, StateTable
from martlet.models.retrieval.approximate import FEWEST_CANDIDATES, ApproximateIndex
from martlet.models.retrieval.search import Lists, Searcher
from martlet.models.schema import ColumnSchema

_STRATEGIES = {"exact": "exact", "brute-force-topk": "exact", "approximate": "approximate"}


class TopKPrediction(NamedTuple):
    """`(n, k)` scores, best first, and their ids. An empty place has the score -inf."""

    scores: Any
    identifiers: Any


@register
class CandidateIndex(Block):
    """Turns query vectors into a `TopKPrediction`. Equal scores stand in the order of their ids.

    The vectors are in a frozen table, and so are saved with the model. What faiss builds from them is not.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = (
        "column",
        "k",
        "strategy",
        "recall",
        "effort",
        "rows",
        "counts",
    )

    def __init__(
        self, column: ColumnSchema, dim: int, k: int, strategy: str, recall: float | None, **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        if strategy not in _STRATEGIES:
            raise ValueError(f"`strategy` is 'exact' or 'approximate', not {strategy!r}.")
        if recall is not None and (strategy != "approximate" or not 0 < recall < 1):
            raise ValueError(
                f"`recall` lies between 0 and 1, and is for the approximate strategy: {recall!r}."
            )
        self.column, self.k, self.strategy = column, check_count("k", k), _STRATEGIES[strategy]
        self.recall = 0.95 if recall is None else float(recall)
        self.effort: Any = None
        self.rows = SortedRows(StateTable.named(f"candidates/{column.name}", dim, key_dtype(column)))
        self.counts = ItemCounts.of_column(column)

    @property
    def padding_id(self) -> Any:
        """The id in an empty place, which no candidate has: "" for strings, and usually -1 for integers."""
        snapshot = self.rows.snapshot()
        if snapshot.keys.dtype == object:
            return ""
        if "padding" not in snapshot.derived:
            choices = (-1 - np.arange(len(snapshot.keys) + 1)).astype(snapshot.keys.dtype)
            snapshot.derived["padding"] = choices[np.argmax(~np.isin(choices, snapshot.keys))]
        return snapshot.derived["padding"]

    def assign(self, ids: np.ndarray, vectors: np.ndarray) -> None:
        """Replace the candidates."""
        order = np.argsort(ids)  # In this order, an export has no need to sort them.
        self.rows.assign(ids[order], vectors[order])
        self.effort = None

    def tune(self, queries: np.ndarray) -> None:
        """Find how much of the approximate index to read, for such queries to get their `recall`."""
        snapshot = self.rows.snapshot()
        if len(snapshot.keys) >= FEWEST_CANDIDATES:
            k = min(self.k, len(snapshot.keys))
            self.effort = _approximate(snapshot).effort_for(_searcher(snapshot), queries, k, self.recall)

    def search(self, queries: np.ndarray, k: int | None, excluded: Lists) -> tuple[np.ndarray, np.ndarray]:
        """Return scores and positions among the sorted ids. `k` is cut to the number of candidates."""
        snapshot = self.rows.snapshot()
        k = min(self.k if k is None else check_count("k", k), len(snapshot.keys))
        roughly = self.effort is not None and len(snapshot.keys) >= FEWEST_CANDIDATES
        finder = _approximate(snapshot).finder(self.effort) if roughly else None
        return _searcher(snapshot).search(queries, k, excluded, finder)

    def identify(self, positions: np.ndarray) -> np.ndarray:
        """Return the ids at these positions, and `padding_id` for -1."""
        ids = self.rows.snapshot().keys[positions]
        if (positions < 0).any():
            ids[positions < 0] = self.padding_id
        return ids

    def call(self, inputs: Any, k: Any = None, exclude: Any = None) -> TopKPrediction:
        check_widths(inputs, self.rows.table.dim)
        queries, k = tf.cast(inputs, tf.float32), tf.cast(self.k if k is None else k, tf.int32)
        cells = tf.zeros((0, 2), tf.int64)
        if exclude is not None:
            ids = (
                exclude.values if exclude.dtype == tf.string else tf.cast(exclude.values, self.rows.key_type)
            )
            cells = tf.stack([tf.cast(exclude.value_rowids(), tf.int64), self.rows.positions(ids)], 1)
            message = "`exclude` needs one list for each row."
            same = tf.debugging.Assert(tf.equal(exclude.nrows(tf.int32), tf.shape(queries)[0]), [message])
            with tf.control_dependencies([same]):
                cells = tf.gather_nd(cells, tf.where(cells[:, 1] >= 0))
        if internals.in_save_context():
            return self._with_stock_ops(queries, k, cells if exclude is not None else None)

        def search(queries: np.ndarray, k: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores, positions = self.search(
                queries, int(k), Lists.of_pairs(cells[:, 0], cells[:, 1], len(queries))
            )
            return scores, self.identify(positions)

        results = tf.numpy_function(search, [queries, k, cells], [tf.float32, self.rows.key_type])
        return TopKPrediction(*(tf.ensure_shape(result, [None, None]) for result in results))

    def _with_stock_ops(self, queries: tf.Tensor, k: tf.Tensor, excluded: tf.Tensor | None) -> TopKPrediction:
        scores = self.rows.scores(queries)
        if excluded is not None:
            scores = tf.tensor_scatter_nd_update(scores, excluded, tf.fill(tf.shape(excluded)[:1], -np.inf))
        scores, positions = tf.math.top_k(scores, tf.minimum(k, len(self.rows.table)))
        ids = self.rows.exported_keys(positions)
        return TopKPrediction(
            scores, tf.where(scores > -np.inf, ids, tf.constant(self.padding_id, ids.dtype))
        )


def _searcher(snapshot: Snapshot) -> Searcher:
    if "searcher" not in snapshot.derived:
        snapshot.derived["searcher"] = Searcher(snapshot.rows)
    return snapshot.derived["searcher"]


def _approximate(snapshot: Snapshot) -> ApproximateIndex:
    if "approximate" not in snapshot.derived:
        snapshot.derived["approximate"] = ApproximateIndex(_searcher(snapshot).vectors)
    return snapshot.derived["approximate"]
