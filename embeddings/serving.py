"""Tables and lookups made of stock ops, for exports that need only TensorFlow."""

import contextvars
import uuid
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import tensorflow as tf

from martlet.embeddings import internals, native, ops
from martlet.embeddings.columns import VALUE_DTYPES, Columns
from martlet.embeddings.quantized import dequantize, quantize
from martlet.embeddings.snapshot import Snapshot
from martlet.embeddings.table import Table

DEFAULT_ROW, MISSING_ROW, FIRST_KEY_ROW = range(3)

# A copy lasts only as long as an export, or a graph traced for one, holds it.
_copies: "weakref.WeakValueDictionary[tuple, ServingTable]" = weakref.WeakValueDictionary()
_held_by_graphs: "weakref.WeakKeyDictionary[tf.Graph, list[ServingTable]]" = weakref.WeakKeyDictionary()
_quantized: set[int] = set()  # handles of the tables that are being exported in int8


@contextmanager
def quantized(tables: Sequence[Table]) -> Iterator[None]:
    """Within the block, the stock-op copies of these tables hold int8 rows."""
    handles = {table.handle for table in tables}
    _quantized.update(handles)
    try:
        yield
    finally:
        _quantized.difference_update(handles)


def _copy_key(table: Table) -> tuple:
    return table.handle, table.version, table.handle in _quantized


def with_row_numbers(chunks: Iterable[Columns]) -> Iterator[tuple[Columns, np.ndarray]]:
    """Each chunk of a snapshot, and where its records stand among the exported rows."""
    end = FIRST_KEY_ROW
    for chunk in chunks:
        is_key = chunk.marks == native.KEY
        special = np.where(chunk.marks == native.MISSING, MISSING_ROW, DEFAULT_ROW)
        yield chunk, np.where(is_key, end - 1 + np.cumsum(is_key), special)
        end += int(np.count_nonzero(is_key))


class ServingTable(tf.saved_model.experimental.TrackableResource):
    """A hash table from keys to row numbers, filled at load from variables: a graph is limited to 2 GB."""

    def __init__(self, table: Table):
        super().__init__(device="CPU")
        self.shared_name = f"martlet_{uuid.uuid4().hex}"
        self.key_type = tf.string if table.key_dtype == "string" else tf.int64
        self.row_type = np.int8 if table.handle in _quantized else VALUE_DTYPES[table.limits.value_dtype]
        _copies[_copy_key(table)] = self
        with tf.init_scope():  # A handle first asked for in a trace would name a table that no load fills.
            _ = self.resource_handle

    def fill(self, snapshot: Snapshot) -> Iterator[Columns]:
        """Take the snapshot's rows, passing each chunk on for whoever saves the rest of it."""
        in_int8 = self.row_type == np.int8
        rows = np.empty((FIRST_KEY_ROW + snapshot.size, snapshot.settings.dim + in_int8), self.row_type)
        keys = np.full(len(rows), b"" if self.key_type == tf.string else 0, self.key_type.as_numpy_dtype)
        has_missing_row = False
        for chunk, numbers in with_row_numbers(snapshot.records()):
            rows[numbers] = quantize(chunk.arrays()["rows"]) if in_int8 else chunk.rows
            keys[numbers] = chunk.key_values("int64")
            has_missing_row |= MISSING_ROW in numbers
            yield chunk
        if not has_missing_row:
            rows[MISSING_ROW] = rows[DEFAULT_ROW]
        # An empty hash table fails to load, so it gets one key, which leads to the default row.
        self.first_row = FIRST_KEY_ROW if snapshot.size else DEFAULT_ROW
        with tf.device("CPU"):
            self.keys = tf.Variable(
                keys[FIRST_KEY_ROW:] if snapshot.size else keys[:1], False, dtype=self.key_type
            )
            self.rows = tf.Variable(rows, trainable=False)
        internals.track(self, "keys", self.keys)
        internals.track(self, "rows", self.rows)

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.HashTableV2(
            key_dtype=self.key_type, value_dtype=tf.int64, shared_name=self.shared_name
        )

    def _initialize(self) -> tf.Operation:
        numbers = tf.range(tf.size(self.keys, tf.int64)) + self.first_row
        return tf.raw_ops.LookupTableImportV2(
            table_handle=self.resource_handle, keys=self.keys, values=numbers
        )

    def as_floats(self, stored: tf.Tensor) -> tf.Tensor:
        """Some or all of `rows`, in float32."""
        return dequantize(stored) if self.row_type == np.int8 else tf.cast(stored, tf.float32)

    def read(self, bags: ops.Bags) -> tf.Tensor:
        ids = bags.ids if bags.ids.shape.rank == 1 else tf.reshape(bags.ids, [-1])
        if ids.dtype == tf.uint64:
            ids = tf.bitcast(ids, tf.int64)
        default = tf.constant(DEFAULT_ROW, tf.int64)
        numbers = tf.raw_ops.LookupTableFindV2(
            table_handle=self.resource_handle, keys=ids, default_value=default
        )
        numbers.set_shape(ids.shape)
        if bags.check_sign:  # The table cannot hold such an id, though it may hold one with the same bits.
            numbers = tf.where(ids < 0, default, numbers)
        marks = None if bags.marks is None else tf.reshape(bags.marks, [-1])
        if marks is not None:
            numbers = tf.where(tf.equal(marks, native.MISSING), tf.constant(MISSING_ROW, tf.int64), numbers)
        rows = self.as_floats(self.rows.sparse_read(numbers))
        if bags.combiner:
            return pool(rows, bags.offsets, marks, bags.combiner)
        return rows if marks is None else tf.where(tf.equal(marks, native.PADDING)[:, None], 0.0, rows)


def serving_table(table: Table) -> ServingTable:
    """The stock-op copy of the table as it is now."""

    def make() -> ServingTable:
        copy = ServingTable(table)
        with closing(table.snapshot()) as snapshot:
            for _ in copy.fill(snapshot):
                pass
        return copy

    copy = _copies.get(_copy_key(table))
    if copy is None:
        with ThreadPoolExecutor(1) as thread:  # Variables cannot be made in a thread that is saving.
            copy = thread.submit(contextvars.copy_context().run, make).result()
    if tf.inside_function():
        _held_by_graphs.setdefault(tf.compat.v1.get_default_graph(), []).append(copy)
    return copy


def lookup(matrices: Sequence[ops.Matrix]) -> list[tf.Tensor]:
    return [tf.concat([serving_table(bags.table).read(bags) for bags in matrix], 1) for matrix in matrices]


def pool(rows: tf.Tensor, offsets: tf.Tensor, marks: tf.Tensor | None, combiner: str) -> tf.Tensor:
    """Combine each bag's rows, leaving out padding. An empty bag gives zeros."""
    count = tf.size(offsets) - 1
    bag_of = tf.raw_ops.UpperBound(
        sorted_inputs=offsets[None, 1:], values=tf.range(offsets[-1])[None], out_type=tf.int32
    )[0]
    if marks is not None:  # Segment ops drop negative numbers.
        bag_of = tf.where(tf.equal(tf.reshape(marks, [-1]), native.PADDING), -1, bag_of)
    if combiner == "sum":
        return tf.math.unsorted_segment_sum(rows, bag_of, count)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(bag_of, tf.float32), bag_of, count)[:, None]
    if combiner == "max":
        return tf.where(sizes > 0, tf.math.unsorted_segment_max(rows, bag_of, count), 0.0)
    sums = tf.math.unsorted_segment_sum(rows, bag_of, count)
    return tf.math.divide_no_nan(sums, sizes if combiner == "mean" else tf.sqrt(sizes))
