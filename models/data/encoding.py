"""Turns a column, as the user has it, into what a model's schema asks for, or says why it cannot.

Every path into a model passes through here, which is what makes the same id the same key everywhere.
"""

import numpy as np
import pyarrow as pa

from martlet.models.schema import ColumnSchema, Tags
from martlet.models.schema.values import inexact_id, is_missing, is_text, label_key, to_floats, unpack


def encode(column: ColumnSchema, data: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the data in the column's `batch_dtype`, or as lists of it. Only integer keys keep nulls."""
    values, offsets = unpack(column.name, data)
    if column.is_list and offsets is None and is_missing(values).all():
        values, offsets = pa.nulls(0), np.zeros(len(values) + 1, np.int64)
    if column.is_list != (offsets is not None):
        found, wanted = ("single values", "lists") if column.is_list else ("lists", "single values")
        raise ValueError(f"Column {column.name!r} holds {found}, but the schema says {wanted}.")

    if Tags.TARGET in column.tags and not column.holds_keys:
        values = _labels(column, values)
    elif not column.holds_keys:
        values = _numbers(column, values)
    else:
        values = _string_keys(column, values) if column.is_string else _integer_keys(column, values)
    if Tags.TARGET in column.tags and Tags.ID not in column.tags:
        _check_label_range(column, values)
    return values if offsets is None else _lists(column, values, offsets)


def _string_keys(column: ColumnSchema, values: pa.Array) -> pa.Array:
    if not is_text(values.type):
        if (example := _example(values)) is not None:
            raise ValueError(
                f"Column {column.name!r} holds strings in the schema, but here values such as {example!r}. "
                "Numbers are not matched to strings, since 7 could be '7' or '007'. Load it as strings."
            )
        values = pa.nulls(len(values), pa.large_string())
    return values.fill_null("") if values.null_count else values


def _integer_keys(column: ColumnSchema, values: pa.Array) -> pa.Array:
    kind = pa.from_numpy_dtype(column.batch_dtype)
    if is_text(values.type):
        if (example := _example(values)) is not None:
            raise ValueError(
                f"Column {column.name!r} holds integers in the schema, but here strings such as {example!r}. "
                "Strings are not matched to numbers, since '007' and '7' would become one id. "
                "Convert the column, or give it dtype=str in the schema before training."
            )
        return pa.nulls(len(values), kind)
    if pa.types.is_floating(values.type):
        if problem := inexact_id(values):
            raise ValueError(f"Column {column.name!r} holds {problem}.")
        missing = is_missing(values)
        values = pa.array(np.where(missing, 0, to_floats(values)).astype(np.int64), mask=missing)
    try:
        return values.cast(kind)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"Column {column.name!r} is {kind} in the schema, and an id does not fit: {error}"
        ) from None


def _numbers(column: ColumnSchema, values: pa.Array) -> pa.Array:
    if is_text(values.type):
        if (example := _example(values)) is not None:
            raise ValueError(
                f"Column {column.name!r} should hold numbers, but holds text such as {example!r}."
            )
        values = pa.nulls(len(values))
    numbers = values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    if np.isinf(numbers).any():
        raise ValueError(
            f"Column {column.name!r} holds {values[int(np.isinf(numbers).argmax())].as_py()}, which is "
            "infinite in float32. Replace it with a number, or with NaN for a missing value."
        )
    return pa.array(numbers)


def _labels(column: ColumnSchema, values: pa.Array) -> pa.Array:
    classes = column.properties.get("classes")
    if classes is None:
        return _numbers(column, values)
    positions = {None: np.nan, **{label_key(label): position for position, label in enumerate(classes)}}
    positions.update({label: position for position, label in enumerate(classes)})
    coded = values.dictionary_encode(null_encoding="encode") if len(values) > values.null_count else None
    if coded is None:
        return pa.array(np.full(len(values), np.nan, np.float32))
    found = []
    for label in coded.dictionary.to_pylist():
        if (position := positions.get(label, positions.get(label_key(label)))) is None:
            raise ValueError(
                f"Target {column.name!r} holds the label {label!r}, which is not one of its "
                f"{len(classes)} classes: {str(classes)[:200]}"
            )
        found.append(position)
    return pa.array(np.array(found, np.float32)[coded.indices.to_numpy()])


def _check_label_range(column: ColumnSchema, labels: pa.Array) -> None:
    if "classes" in column.properties or column.is_string or Tags.REGRESSION in column.tags:
        return
    numbers = to_floats(labels)
    highest = column.int_domain.max if column.int_domain else None
    if Tags.BINARY in column.tags or highest == 1:
        wrong, allowed = (numbers < 0) | (numbers > 1), "is binary, so its labels lie from 0 to 1"
    elif Tags.MULTI_CLASS in column.tags and highest is not None:
        wrong = (numbers < 0) | (numbers > highest) | (np.floor(numbers) < numbers)
        allowed = f"has the classes 0 to {highest}"
    else:
        return
    if wrong.any():
        raise ValueError(f"Target {column.name!r} {allowed}, but it holds {numbers[wrong][0]:g}.")


def _lists(column: ColumnSchema, values: pa.Array, offsets: np.ndarray) -> pa.Array:
    if values.null_count:  # integer keys: a list has no way to mark one as missing
        if Tags.SEQUENCE in column.tags:
            raise ValueError(
                f"Column {column.name!r} is a sequence with a missing integer in it. "
                "Fill it with an id of its own, or drop that event."
            )
        offsets = np.append(0, np.cumsum(~is_missing(values)))[offsets]
        values = values.drop_null()
    if (length := column.shape[1]) and not column.holds_keys:
        lengths = np.diff(offsets)
        if (wrong := lengths[(lengths != length) & (lengths != 0)]).size:
            raise ValueError(
                f"Column {column.name!r} holds vectors of {length}, but one has {wrong[0]} values."
            )
        if not lengths.all():  # a missing vector keeps its place
            filled = np.full((len(lengths), length), np.nan, np.float32)
            filled[lengths > 0] = values.to_numpy().reshape(-1, length)
            values, offsets = pa.array(filled.ravel()), np.arange(len(offsets)) * length
    return pa.LargeListArray.from_arrays(offsets, values)


def _example(values: pa.Array) -> object:
    """Return the first value that is not missing, if there is one."""
    present = values.filter(pa.array(~is_missing(values)))
    return present[0].as_py() if len(present) else None
