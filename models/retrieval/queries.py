"""Runs a top-k model over rows of queries, a bounded part at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np
import pyarrow as pa

from martlet.embeddings import workers
from martlet.models.blocks.mlp import check_count
from martlet.models.blocks.sequence_transforms import SequenceTransform
from martlet.models.data import Dataset, Loader
from martlet.models.retrieval.exclusions import Exclusions, listed_positions
from martlet.models.retrieval.search import Lists
from martlet.models.schema import ColumnSchema, Schema
from martlet.models.training.feeds import as_loader
from martlet.models.training.given_columns import is_batched

if TYPE_CHECKING:
    from martlet.models.retrieval.top_k import TopKEncoder

_MOST_ROWS, _MOST_RESULTS = 2**14, 2**21  # in a part


class Part(NamedTuple):
    """Some rows of the queries, with the scores and positions of their recommendations."""

    rows: pa.Table
    scores: np.ndarray
    positions: np.ndarray


@dataclass
class Request:
    """What `predict`, `batch_predict` and `evaluate` share. Making one checks it."""

    top: "TopKEncoder"
    data: Any
    batch_size: int | None = None
    k: int | None = None
    exclude: Any = None
    exclude_history: bool = False
    pre: Any = None
    verbose: int | str = 0

    def __post_init__(self) -> None:
        top = self.top
        if is_batched(self.data):
            raise ValueError("A top-k model takes rows. For a batch of tensors, call it: `top(batch)`.")
        self.loader: Loader = as_loader(self.data, self.batch_size, None, "predict")
        self.candidates = top.index.rows.snapshot()
        if not len(self.candidates.keys):
            raise ValueError("The model has no candidates: give it some with `refresh`.")
        self.depth = min(top.k if self.k is None else check_count("k", self.k), len(self.candidates.keys))
        self.exclusions = None
        if self.exclude is not None:
            self.exclusions = Exclusions(
                self.exclude, self.candidates, top.index.column, top.user_column, self.loader.dataset.num_rows
            )
        self.histories = top.history_columns if self.exclude_history else []
        if self.exclude_history and not self.histories:
            raise ValueError(
                f"exclude_history: the tower reads no list of {top.index.column.name!r}. Use `exclude=`."
            )
        self.columns = Schema() if self.loader.transforms else top.input_schema
        self.columns += Schema([self.exclusions.user] if self.exclusions and self.exclusions.user else [])
        self.loader.dataset.find_columns(self.columns.column_names)
        if not self.loader.dataset.num_rows:
            raise ValueError("The data has no rows to recommend for.")
        if not workers.agree(self.loader.dataset.fingerprint):
            raise ValueError(
                "A top-k model needs the same rows on every worker. For rows of its own, a worker loads the "
                "saved model inside `de.workers.alone()`."
            )

    def parts(self, also: list[ColumnSchema] | None) -> Iterator[Part]:
        """Give the results, beside the columns that they need and those in `also`, or with None all."""
        loader, top, done = self.loader, self.top, 0
        own_schema = loader.schema if loader.transforms else None
        columns = Schema(also) + self.columns
        read = None if also is None or loader.transforms or self.pre is not None else columns.column_names
        size = int(np.clip(_MOST_RESULTS // self.depth, 1, _MOST_ROWS))
        progress = keras.utils.Progbar(
            loader.dataset.num_rows, verbose=int(bool(self.verbose) and not workers.rank()), unit_name="row"
        )
        for table in Dataset(loader.dataset, own_schema or columns).batches(size, read):
            if top.index.rows.table.version != self.candidates.version:
                raise ValueError("The candidates have been refreshed since this was asked for. Ask again.")
            vectors = top.query_encoder.predict(
                loader.replace(dataset=Dataset(table, own_schema)), pre=self.pre
            )
            excluded = self.exclusions.of(table, done) if self.exclusions else Lists.empty(len(table))
            for column in self.histories:
                excluded = excluded.joined(self._history(table, column))
            yield Part(table, *top.index.search(vectors, self.depth, excluded))
            done += len(table)
            progress.update(done)

    def _history(self, table: pa.Table, column: ColumnSchema) -> Lists:
        rows, positions = listed_positions(self.candidates, self.top.index.column, table[column.name])
        if isinstance(self.pre, SequenceTransform) and column.name in self.pre.sequence_names:
            positions = np.where(is_last(rows), -1, positions)  # It is held out, and so not yet seen.
        return Lists.of_pairs(rows, positions, len(table))


def is_last(rows: np.ndarray) -> np.ndarray:
    """Return whether each value of some lists ends its list, given the list that each is in."""
    return np.diff(rows, append=-1) != 0
