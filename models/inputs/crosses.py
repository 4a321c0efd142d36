"""Crosses of categorical columns, for the linear part of a model."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

import martlet.embeddings as de
from martlet.models.core.config import register
from martlet.models.core.features import concat, map_rows, read_column
from martlet.models.data.batch import MISSING
from martlet.models.inputs.base import ColumnBlock, feature_columns
from martlet.models.inputs.encoding import check_output_mode, distinct_in_rows
from martlet.models.inputs.table import EmbeddingTable, Read, embed
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema

_TABLE_KEYWORDS = (
    *(name for name in de.TABLE_OPTIONS if name != "padding_id"),
    "embeddings_initializer",
    "embeddings_regularizer",
    "l2_batch_regularization_factor",
)


class Crosses(ColumnBlock):
    """A learnt weight for each combination of values that occurs, in one dynamic table of width 1.

    A combination's key is a 64-bit hash. A cross with a list column sums over all pairings.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("crosses", "output_mode", "weights_table")

    def __init__(
        self,
        schema: Schema,
        crosses: dict[str, Sequence[ColumnSchema]],
        table_name: str,
        num_bins: int | None,
        infer_num_bins: bool,
        max_num_bins: int,
        output_mode: str,
        **kwargs: Any,
    ) -> None:
        options = {name: kwargs.pop(name) for name in _TABLE_KEYWORDS if name in kwargs}
        super().__init__(schema, Schema(column for cross in crosses.values() for column in cross), **kwargs)
        if num_bins is not None and not 1 <= num_bins < 2**40:
            raise ValueError(f"`num_bins` must be None or between 1 and 2**40, not {num_bins!r}.")

        def bins(columns: Sequence[ColumnSchema]) -> int | None:
            if num_bins is not None or not infer_num_bins:
                return num_bins
            return min(math.prod(column.cardinality or max_num_bins for column in columns), max_num_bins)

        self.crosses = tuple(
            (name, [c.name for c in crosses[name]], bins(crosses[name])) for name in sorted(crosses)
        )
        self.output_mode = check_output_mode(output_mode)
        self.weights_table = EmbeddingTable(
            1,
            table_name=f"wide/{table_name}",
            key_dtype="int64",
            **{"embeddings_initializer": "zeros", **options},
        )

    def output_names(self) -> list[str]:
        """Return the names of the crosses, in order."""
        return [name for name, _, _ in self.crosses]

    def common_width(self) -> int:
        """Return 1, the width of a weight."""
        return 1

    def joined(self, features: dict[str, Any], training: bool | None) -> Any:
        """Return each cross's weight, as `(n, crosses)`."""
        singles = [column for column in self.input_schema if not column.is_list]
        lists = {c.name: _hash_lists(features, c) for c in self.input_schema if c.is_list}
        hashes = _hash_singles(features, singles) if singles else None
        row_of = {column.name: row for row, column in enumerate(singles)}
        plain = [index for index, (_, names, _) in enumerate(self.crosses) if not lists.keys() & set(names)]
        others = [index for index in range(len(self.crosses)) if index not in plain]

        reads = []
        if plain:
            keys = _xor_rows(hashes, [[row_of[name] for name in self.crosses[index][1]] for index in plain])
            reads.append(Read(self.weights_table, self._binned(tf.transpose(keys), plain)))
        for index in others:
            names = self.crosses[index][1]
            parts = [
                lists[name] if name in lists else tf.gather(hashes, row_of[name])[:, None] for name in names
            ]
            keys = tf.ragged.cross_hashed(parts, hash_key=index + 1)
            keys = keys.with_values(self._binned(keys.values, [index]))
            reads.append(
                Read(
                    self.weights_table, keys if self.output_mode == "count" else distinct_in_rows(keys), "sum"
                )
            )
        weights = embed(reads, training)
        if plain:
            weights[0] = tf.reshape(weights[0], [-1, len(plain)])
        return tf.gather(concat(weights), np.argsort(plain + others), axis=1) if others else weights[0]

    def _binned(self, keys: tf.Tensor, indices: list[int]) -> tf.Tensor:
        """Fold the keys of the given crosses, which lie along the last axis, into their bins."""
        bins = [self.crosses[index][2] for index in indices]
        if bins[0] is None:
            return keys
        return keys % np.array(bins, np.int64) + (np.array(indices, np.int64) << 40)


@register
class HashedCross(Crosses):
    """A learnt weight for each combination of all the categorical columns of a schema, as `{name: (n, 1)}`.

    Args:
        schema: Two or more categorical columns.
        num_bins: Makes the combinations share this many weights. By default each has its own.
        sparse: Accepted from Merlin code. There is no matrix that could be sparse or dense.
        output_mode: As in `CategoryEncoding`.
        output_name: The default is `cross_<column>_<column>`.
        infer_num_bins: Use the product of the cardinalities, at most `max_num_bins`, as `num_bins`.
        **kwargs: Table options such as `optimizer` and `embeddings_regularizer`.
    """

    saved_attributes = ()

    def __init__(
        self,
        schema: Any,
        num_bins: int | None = None,
        sparse: bool = False,
        output_mode: str = "one_hot",
        output_name: str | None = None,
        infer_num_bins: bool = False,
        max_num_bins: int = 100_000,
        **kwargs: Any,
    ) -> None:
        schema = as_schema(schema)
        columns = _crossable(schema, "HashedCross")
        name = output_name or _cross_name(columns)
        super().__init__(
            schema, {name: columns}, name, num_bins, infer_num_bins, max_num_bins, output_mode, **kwargs
        )


@register
class HashedCrossAll(Crosses):
    """A `HashedCross` for each set of two to `max_level` categorical columns, all in one table.

    `ignore_combinations` lists sets of columns to leave out, with every larger set that contains them.
    `num_bins` is for each cross.
    """

    saved_attributes = ()

    def __init__(
        self,
        schema: Any,
        num_bins: int | None = None,
        infer_num_bins: bool = False,
        max_num_bins: int = 100_000,
        max_level: int = 2,
        sparse: bool = False,
        output_mode: str = "one_hot",
        ignore_combinations: Sequence[Sequence[str]] = (),
        **kwargs: Any,
    ) -> None:
        schema = as_schema(schema)
        columns = _crossable(schema, "HashedCrossAll")
        if unknown := [name for names in ignore_combinations for name in names if name not in schema]:
            raise ValueError(
                f"`ignore_combinations` names {unknown}, but the columns are {schema.column_names}."
            )
        levels = range(2, min(max_level, len(columns)) + 1)
        if (count := sum(math.comb(len(columns), level) for level in levels)) > 100_000:
            raise ValueError(f"`max_level={max_level}` gives {count:,} crosses, and the limit is 100,000.")
        crosses: dict[str, Sequence[ColumnSchema]] = {}
        for cross in (cross for level in levels for cross in itertools.combinations(columns, level)):
            if not any({column.name for column in cross} >= set(names) for names in ignore_combinations):
                name = _cross_name(cross)
                crosses[f"{name}_{len(crosses)}" if name in crosses else name] = cross
        if not crosses:
            raise ValueError(
                f"No cross is left of {schema.column_names}: see `max_level` and `ignore_combinations`."
            )
        super().__init__(
            schema, crosses, "crosses", num_bins, infer_num_bins, max_num_bins, output_mode, **kwargs
        )


def _crossable(schema: Schema, reader: str) -> list[ColumnSchema]:
    columns = feature_columns(schema, [Tags.CATEGORICAL, Tags.ID], reader)
    if len(columns) < 2:
        raise ValueError(f"{reader} needs two categorical columns, but got only {columns.column_names}.")
    return sorted(columns, key=lambda column: column.name)


def _cross_name(columns: Sequence[ColumnSchema]) -> str:
    return "_".join(["cross", *(column.name for column in columns)])


def _hash_singles(features: dict[str, Any], columns: list[ColumnSchema]) -> tf.Tensor:
    """Return hashes of shape `(columns, n)`, which differ between columns also for equal values."""
    rows = []
    for column in columns:
        ids = _as_integers(read_column(features, column.name))
        if column.name + MISSING in features:
            ids = tf.where(read_column(features, column.name + MISSING), _salt(column.name + MISSING), ids)
        rows.append(ids)
    return _mix(tf.stack(rows), np.array([[_salt(column.name)] for column in columns]))


def _hash_lists(features: dict[str, Any], column: ColumnSchema) -> Any:
    lists = read_column(features, column.name, is_list=True)
    return map_rows(lambda ids: _mix(_as_integers(ids), _salt(column.name)), lists)


def _xor_rows(hashes: Any, crosses: list[list[int]]) -> tf.Tensor:
    """Combine the hashes of each cross's columns, for all crosses at once."""
    level = max(map(len, crosses))
    zero_row = hashes.shape[0]
    hashes = tf.pad(hashes, [[0, 1], [0, 0]])
    rows = np.array([cross + [zero_row] * (level - len(cross)) for cross in crosses])
    keys = tf.gather(hashes, rows[:, 0])
    for position in range(1, level):
        keys = tf.bitwise.bitwise_xor(keys, tf.gather(hashes, rows[:, position]))
    return keys


def _as_integers(ids: tf.Tensor) -> tf.Tensor:
    if ids.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(ids, 2**63 - 1)
    if ids.dtype.is_floating:
        raise TypeError("A cross needs integer or string ids, but got floats.")
    return tf.cast(ids, tf.int64)


def _salt(name: str) -> np.int64:
    return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<i8")[0]


def _mix(ids: tf.Tensor, salt: Any) -> tf.Tensor:
    """Scramble ids with SplitMix64's finalizer, which maps distinct ids to distinct hashes."""
    bits = tf.bitcast(tf.bitwise.bitwise_xor(ids, salt), tf.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, np.uint64(shift)))
        bits = bits if factor is None else bits * np.uint64(factor)
    return tf.bitcast(bits, tf.int64)
