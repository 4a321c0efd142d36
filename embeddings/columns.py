"""Records as NumPy columns: the form in which they enter and leave the native table."""

import ctypes
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from martlet.embeddings import native

KEY_DTYPES = ("int64", "uint64", "string")
VALUE_DTYPES = {name: tf.as_dtype(name).as_numpy_dtype for name in ("float32", "bfloat16", "float16")}
COUNT, SEEN, CHANGED = range(3)  # the columns of `counters`


@dataclass
class Columns:
    """A run of records. With string keys, `keys` holds where each ends in `text`."""

    keys: np.ndarray
    counters: np.ndarray | None = None
    rows: np.ndarray | None = None
    slots: np.ndarray | None = None
    marks: np.ndarray | None = None
    text: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def arrays(self) -> dict[str, np.ndarray]:
        """The columns that are present, widest type first, so that joined they stay aligned."""
        return {f.name: array for f in fields(self) if (array := getattr(self, f.name)) is not None}

    def pointers(self) -> native.Pointers:
        addresses = {name: array.ctypes.data for name, array in self.arrays().items()}
        return native.Pointers(
            size=len(self), text_size=0 if self.text is None else len(self.text), **addresses
        )

    def filled(self, pointers: native.Pointers, has_text: bool) -> "Columns":
        """The part that the native side has written, with its own copy of the text."""
        part = Columns(**{name: array[: pointers.size] for name, array in self.arrays().items()})
        if has_text:
            part.text = np.frombuffer(ctypes.string_at(pointers.text, pointers.text_size), np.uint8)
        return part

    def key_values(self, key_dtype: str | None) -> np.ndarray:
        """The keys as integers, or as `bytes` objects."""
        if self.text is None:
            return self.keys.view(key_dtype or "int64").copy()
        offsets = np.concatenate([np.zeros(1, np.uint64), self.keys])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.text)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers).to_numpy(zero_copy_only=False)


def key_array(keys: Any) -> np.ndarray:
    """Users' keys as an array, without turning large integers into floats or mixed lists into text."""
    if not isinstance(keys, list | tuple | range):
        return np.asarray(keys)
    array = np.array(keys, dtype=object)
    if all(isinstance(key, int | np.integer) for key in array.flat):
        try:
            return array.astype(
                "uint64" if array.size and array.max() >= 2**63 and array.min() >= 0 else "int64"
            )
        except OverflowError:
            raise ValueError("keys must all fit in 64 bits, either signed or unsigned") from None
    return array


def key_columns(keys: np.ndarray) -> tuple[Columns, str]:
    """Columns that hold only these keys, and the keys' type."""
    keys = keys.ravel()
    if keys.dtype.kind == "O" and keys.size and not isinstance(keys[0], str | bytes):
        keys = key_array(keys.tolist())
    if keys.dtype.kind in "iub":
        key_dtype = "uint64" if keys.dtype == np.uint64 else "int64"
        return Columns(np.ascontiguousarray(keys, key_dtype).view(np.uint64)), key_dtype
    if keys.dtype.kind not in "OUST":
        raise ValueError(f"keys must be integers or strings, not {keys.dtype}")
    try:
        strings = pa.array(keys.astype(object), pa.large_binary(), from_pandas=True).fill_null(b"")
    except pa.ArrowException as error:
        raise ValueError(f"keys must be all integers or all strings ({error})") from None
    ends = np.frombuffer(strings.buffers()[1], np.uint64)[1 : len(keys) + 1]
    return Columns(ends, text=np.frombuffer(strings.buffers()[2] or b"", np.uint8)), "string"
