"""What the values of an Arrow column mean, whichever of Arrow's many types they arrive in."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MISSING_LABELS = {"", "?", "#n/a", "n/a", "na", "nan", "null"}


def is_list(kind: pa.DataType) -> bool:
    """Whether the type is any of Arrow's lists."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    """Whether the type holds strings or bytes."""
    return str(kind).removeprefix("large_").startswith(("string", "binary", "fixed_size_binary"))


def element_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of a column's single values, looking through lists and dictionaries."""
    kind = kind.value_type if is_list(kind) else kind
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the column in one piece, without copying if it already is."""
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    if pa.types.is_string(column.type):
        column = column.cast(pa.large_string())  # 32-bit offsets end at 2 GB
    return column.combine_chunks() if column.num_chunks else pa.array([], column.type)


def unpack(name: str, column: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray | None]:
    """Return a column's values, and for a list column the offsets of its rows. A missing list is empty.

    The values are booleans, integers, floats, large strings or bytes, or of the null type. Times are seconds.
    """
    array = one_array(column)
    if not is_list(array.type):
        return _simplify(name, array), None
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), out=offsets[1:])
    return _simplify(name, array.flatten()), offsets


def _simplify(name: str, array: pa.Array) -> pa.Array:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _simplify(name, array.dictionary).take(array.indices)
    if isinstance(array, pa.ExtensionArray):
        return _simplify(name, array.storage)
    if is_text(kind):
        return array.cast(pa.large_string() if "string" in str(kind) else pa.large_binary())
    if pa.types.is_date(kind):
        return _simplify(name, array.cast(pa.timestamp("ms")))
    if pa.types.is_temporal(kind) and hasattr(kind, "unit"):
        ticks = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
        return pc.divide(ticks.cast(pa.float64(), safe=False), float(_TICKS_PER_SECOND[kind.unit]))
    if pa.types.is_decimal(kind):
        # Databases export integer ids as decimals without a fraction. Text keeps the ones past 64 bits.
        for simpler in (pa.int64(), pa.uint64()) if kind.scale == 0 else (pa.float64(),):
            try:
                return array.cast(simpler)
            except pa.ArrowInvalid:
                continue
        return array.cast(pa.large_string())
    if pa.types.is_float16(kind):
        return pa.array(array.to_numpy(zero_copy_only=False).astype(np.float32))
    if pa.types.is_null(kind) or (pa.types.is_primitive(kind) and not pa.types.is_temporal(kind)):
        return array
    raise ValueError(
        f"Column {name!r} holds values of type {kind}. A model reads numbers, text, booleans and times, "
        "or one list of them in each row. Convert the column, or leave it out with ignore= in Schema.infer."
    )


def is_missing(values: pa.Array) -> np.ndarray:
    """Return which values are null or NaN."""
    return values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def count_true(flags: pa.Array) -> int:
    """Count the true values. `BooleanArray.true_count` can crash in pyarrow 14."""
    return pc.sum(flags).as_py() or 0


def to_floats(values: pa.Array) -> np.ndarray:
    """Return numbers or booleans as float64, with NaN where missing."""
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def inexact_id(values: pa.Array) -> str | None:
    """Say why these floats cannot stand for integer ids, or return None if they can."""
    bits = 53 if pa.types.is_float64(values.type) else 24
    floats = values.to_numpy(zero_copy_only=False)
    if (fractions := floats[np.floor(floats) < floats]).size:
        return f"the fraction {fractions[0]}, which cannot be an id or a category"
    if (rounded := floats[np.abs(floats) >= 2.0**bits]).size:
        return (
            f"the float {rounded[0]}, and floats from 2^{bits} up have lost an id's last digits. "
            "Load the column as integers (pandas' 'Int64' allows missing values) or as strings"
        )
    return None


def label_key(label: object) -> object:
    """Return what identifies a label: text without case, padding or a final full stop. None if missing."""
    if isinstance(label, bytes):
        label = label.decode()
    if isinstance(label, str):
        key = label.strip().removesuffix(".").casefold()
        return None if key in _MISSING_LABELS else key
    return None if label != label else label
