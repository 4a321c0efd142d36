"""A table's rows in the order of their keys, for scoring them all: in NumPy, in a step, and in an export."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

import martlet.embeddings as de
from martlet.embeddings import internals, serving
from martlet.models.core.config import decode_config, encode_config, register
from martlet.models.data import Dataset
from martlet.models.data.encoding import encode
from martlet.models.schema import ColumnSchema, Schema


def key_dtype(column: ColumnSchema) -> str:
    """Return the `key_dtype` of a table for the column's ids."""
    return "string" if column.is_string else "uint64" if column.dtype == "uint64" else "int64"


def encoded_tables(dataset: Dataset, columns: Schema) -> Iterator[pa.Table]:
    """Give the rows in order, with these columns as a model reads them."""
    for table in Dataset(dataset, columns).batches(columns=columns.column_names):
        yield pa.table({column.name: encode(column, table[column.name]) for column in columns})


class Snapshot:
    """A table's sorted keys and their rows at one version. `derived` holds what others build from them.

    With several workers, all make one together, and each holds the whole table.
    """

    def __init__(self, table: de.Table) -> None:
        self.version = table.version
        records = de.gather_table(table).records("rows")
        self.keys = records["keys"].astype(
            object if table.key_dtype == "string" else table.key_dtype or "int64"
        )
        self.rows = records["rows"]
        self.derived: dict[Any, Any] = {}

    @cached_property
    def index(self) -> pd.Index:
        """The keys, for finding their positions."""
        return pd.Index(self.keys, self.keys.dtype)

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Return where each id stands among the keys, or -1. Strings may be bytes, as tensors give them."""
        if ids.dtype == object and len(ids) and isinstance(ids[0], bytes):
            ids = np.array([key.decode() for key in ids], object)
        return self.index.get_indexer(pd.Index(ids, ids.dtype)).astype(np.int64)


class Transient(SimpleNamespace):
    """Holds values where Keras and TensorFlow do not look for state to save."""


@register
class SortedRows(internals.ExportAware):
    """Reads all of a table at once. A snapshot is made when needed, and kept until the table changes."""

    def __init__(self, layer: de.DynamicEmbedding, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.layer = layer
        self._cache = Transient(snapshot=None, export_version=None, export={})
        self.built = True

    @property
    def table(self) -> de.Table:
        """The table."""
        return self.layer.table

    @property
    def key_type(self) -> tf.DType:
        """The type of its keys."""
        return tf.as_dtype(self.table.key_dtype or "int64")

    def snapshot(self) -> Snapshot:
        """Return the table as it is now."""
        snapshot = self._cache.snapshot
        if snapshot is None or snapshot.version != self.table.version:
            snapshot = self._cache.snapshot = Snapshot(self.table)
        return snapshot

    def assign(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Replace the table's contents, at once or not at all."""
        fresh = de.Table(self.table.dim, "zeros", 0, self.table.key_dtype, self.table.name)
        fresh.assign(keys, rows)
        self.table.replace(fresh)

    def matrix(self) -> tf.Tensor:
        """Return the rows as they are whenever the step runs."""
        rows = tf.numpy_function(lambda: self.snapshot().rows, [], tf.float32)
        return tf.ensure_shape(rows, [None, self.table.dim])

    def scores(self, queries: tf.Tensor) -> tf.Tensor:
        """Return the product of each query with each row. In an export this takes only stock ops."""
        if not internals.in_save_context():
            return tf.matmul(queries, self.matrix(), transpose_b=True)
        exported = self.exported_children()
        scores = tf.matmul(queries, exported["copy"].as_floats(exported["copy"].rows), transpose_b=True)
        if "row_numbers" in exported:
            return tf.gather(scores, exported["row_numbers"], axis=1)
        return scores[:, serving.FIRST_KEY_ROW :]

    def positions(self, ids: tf.Tensor) -> tf.Tensor:
        """Return where each id stands among the keys, or -1."""
        if not internals.in_save_context():
            found = tf.numpy_function(lambda ids: self.snapshot().positions(ids), [ids], tf.int64)
            return tf.ensure_shape(found, ids.shape)
        exported = self.exported_children()
        numbers = tf.raw_ops.LookupTableFindV2(
            table_handle=exported["copy"].resource_handle,
            keys=tf.bitcast(ids, tf.int64) if ids.dtype == tf.uint64 else ids,
            default_value=tf.constant(serving.DEFAULT_ROW, tf.int64),
        )
        numbers = tf.ensure_shape(numbers, ids.shape)
        if "positions" in exported:
            return exported["positions"].sparse_read(numbers)
        return tf.maximum(numbers - serving.FIRST_KEY_ROW, -1)

    def exported_keys(self, positions: tf.Tensor) -> tf.Tensor:
        """In an export, return the keys at these positions."""
        exported = self.exported_children()
        if "row_numbers" in exported:
            positions = exported["row_numbers"].sparse_read(positions) - serving.FIRST_KEY_ROW
        keys = exported["copy"].keys.sparse_read(positions)
        return tf.bitcast(keys, tf.uint64) if self.key_type == tf.uint64 else keys

    def exported_children(self) -> dict[str, Any]:
        """Return the table's stock-op copy and, if its rows are not sorted by key, their order."""
        copy = serving.serving_table(self.table)
        if self._cache.export_version != copy.shared_name:
            with ThreadPoolExecutor(1) as thread:  # Variables cannot be made in a thread that is saving.
                self._cache.export = thread.submit(self._order_of, copy).result()
            self._cache.export_version = copy.shared_name
        return {"copy": copy, **self._cache.export}

    def _order_of(self, copy: serving.ServingTable) -> dict[str, tf.Variable]:
        keys = copy.keys.numpy()[: copy.rows.shape[0] - serving.FIRST_KEY_ROW]
        order = np.argsort(keys.view(np.uint64) if self.key_type == tf.uint64 else keys)
        if (order == np.arange(len(order))).all():
            return {}
        positions = np.r_[np.full(serving.FIRST_KEY_ROW, -1), np.argsort(order)]
        arrays = {"row_numbers": order + serving.FIRST_KEY_ROW, "positions": positions}
        return {name: tf.Variable(array, trainable=False) for name, array in arrays.items()}

    def get_config(self) -> dict[str, Any]:
        """Return the layer's design."""
        return {**super().get_config(), "layer": encode_config(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SortedRows":
        """Make the layer from the result of `get_config`."""
        return cls(**decode_config(config))
