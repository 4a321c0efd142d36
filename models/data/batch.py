"""The flat dict of arrays that a model reads.

A column is an array of shape `(rows,)` under its own name. A list column is `<name>__values` and
`<name>__offsets`. An integer category that may be missing has the boolean `<name>__missing` beside it.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from martlet.models.data.encoding import encode
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema
from martlet.models.schema.values import one_array

Arrays = dict[str, np.ndarray]

VALUES, OFFSETS, MISSING = "__values", "__offsets", "__missing"


def marks_missing(column: ColumnSchema) -> bool:
    """Whether the column needs `<name>__missing` to say that a value is absent. Others have NaN or ""."""
    return column.holds_keys and not column.is_string and not column.is_list


def to_arrays(table: pa.Table, nullable: Collection[str], arrow_text: bool = False) -> Arrays:
    """Flatten a table of encoded columns, copying little. With `arrow_text`, strings stay in Arrow."""

    def plain(array: pa.Array) -> Any:
        is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
        return array if arrow_text and is_text else array.to_numpy(zero_copy_only=False)

    arrays = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        array = one_array(column)
        if pa.types.is_large_list(array.type):
            offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int64)
            arrays[name + VALUES] = plain(array.flatten())
            arrays[name + OFFSETS] = offsets - offsets[0]
        elif name in nullable:
            arrays[name] = (array.fill_null(0) if array.null_count else array).to_numpy()
            arrays[name + MISSING] = array.is_null().to_numpy(zero_copy_only=False)
        elif array.null_count:
            raise ValueError(
                f"Column {name!r} has missing values that it lacked before: the data has changed."
            )
        else:
            arrays[name] = plain(array)
    return arrays


def slice_arrays(arrays: Arrays, lists: Collection[str], start: int, stop: int) -> Arrays:
    """Return some rows, as views. `lists` names the list columns."""
    part = {key: array[start:stop] for key, array in arrays.items()}
    for name in lists:
        offsets = arrays[name + OFFSETS][start : stop + 1]
        part[name + VALUES] = arrays[name + VALUES][offsets[0] : offsets[-1]]
        part[name + OFFSETS] = offsets - offsets[0]
    return part


def to_tensors(arrays: Arrays, lists: Collection[str], batch_size: int) -> list[dict[str, Any]]:
    """Cut rows into batches of tensors: at least one, even if there are no rows.

    One conversion and one split for each column cost a third of converting every batch.
    """
    import tensorflow as tf  # all else in this package works without it

    pieces = {}
    for name in lists:
        offsets = arrays[name + OFFSETS]
        cuts = [
            offsets[start : start + batch_size + 1] for start in range(0, len(offsets) - 1 or 1, batch_size)
        ]
        pieces[name + VALUES] = tf.split(tf.constant(arrays[name + VALUES]), [c[-1] - c[0] for c in cuts])
        pieces[name + OFFSETS] = [tf.constant(cut - cut[0]) for cut in cuts]
    for key, array in arrays.items():
        if key not in pieces:
            full, rest = divmod(len(array), batch_size)
            stacked = tf.constant(array[: full * batch_size].reshape(full, batch_size))
            pieces[key] = tf.raw_ops.Unpack(value=stacked, num=full) if full else []
            if rest or not full:
                pieces[key].append(tf.constant(array[full * batch_size :]))
    return [
        dict(zip(arrays, batch, strict=True)) for batch in zip(*(pieces[key] for key in arrays), strict=True)
    ]


def keys_of(column: ColumnSchema) -> list[str]:
    """Return the keys under which a batch may hold the column."""
    if column.is_list:
        return [column.name + VALUES, column.name + OFFSETS]
    return [column.name, column.name + MISSING] if marks_missing(column) else [column.name]


def refuse_clashing_names(schema: Schema) -> None:
    """Raise if one column's name is another's key in a batch."""
    for column in schema:
        for key in keys_of(column):
            if key != column.name and key in schema:
                raise ValueError(
                    f"Rename column {key!r}: batches use that name for a part of {column.name!r}."
                )


def sample_arrays(schema: Any, batch_size: int = 2) -> Arrays:
    """Return a batch of made-up values, always the same, from a schema alone. Models are built on it.

    >>> sample_arrays(Schema([ColumnSchema("user", tags="categorical")]), batch_size=3)
    {'user': array([0, 1, 2])}
    """
    schema = as_schema(schema)
    refuse_clashing_names(schema)
    table = pa.table({column.name: encode(column, _made_up(column, batch_size)) for column in schema})
    return to_arrays(table, [column.name for column in schema if column.nullable and marks_missing(column)])


def _made_up(column: ColumnSchema, rows: int) -> pa.Array:
    length = (column.shape[1] or 2) if column.is_list else 1  # equal lengths keep sequences in step
    numbers = np.arange(rows * length)
    if classes := column.properties.get("classes"):
        values = pa.array(classes).take(numbers % len(classes))
    elif column.holds_keys and column.is_string:
        values = pa.array(numbers).cast(pa.string())
    elif column.holds_keys and Tags.TARGET not in column.tags:
        values = pa.array(numbers % (column.cardinality or 2**31))
    else:
        values = pa.array(numbers % min(2, column.cardinality or 2))
    return pa.LargeListArray.from_arrays(np.arange(rows + 1) * length, values) if column.is_list else values
