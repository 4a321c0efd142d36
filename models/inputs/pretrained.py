"""Pretrained vectors for a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from martlet.models.schema import Schema


class TensorInitializer:
    """Vectors that a table starts with, as `embeddings_initializer=`. Other keys start at random.

    Args:
        weights: A DataFrame indexed by key, a dict of vectors by key, or a matrix.
        keys: The key of each row of a matrix. Without them, row `i` belongs to the id `i`.

    >>> vectors = TensorInitializer(matrix, keys=movies["movieId"])
    >>> Embeddings(schema, embeddings_initializer={"movieId": vectors}, trainable={"movieId": False})
    """

    def __init__(self, weights: Any, keys: Any = None) -> None:
        if hasattr(weights, "compute"):
            weights = weights.compute()
        self._names = list(weights.columns) if isinstance(weights, pd.DataFrame) else []
        if keys is None and isinstance(weights, pd.DataFrame | pd.Series):
            keys = weights.index
        if isinstance(weights, Mapping):
            if keys is not None:
                raise ValueError("A dict of vectors brings its own keys: leave `keys` out.")
            keys, weights = list(weights), list(weights.values())
        self.rows = np.asarray(weights.to_list() if isinstance(weights, pd.Series) else weights, np.float32)
        if self.rows.ndim != 2:
            raise ValueError(f"Pretrained vectors must form a matrix, but their shape is {self.rows.shape}.")
        if not np.isfinite(self.rows).all():
            row = np.flatnonzero(~np.isfinite(self.rows).all(axis=1))[0]
            raise ValueError(f"Row {row} of the pretrained vectors holds a missing or infinite value.")
        self.keys = None if keys is None else pd.Index(np.asarray(keys))
        if self.keys is not None and len(self.keys) != len(self.rows):
            raise ValueError(f"There are {len(self.keys)} keys for {len(self.rows)} pretrained vectors.")
        if self.keys is not None and self.keys.has_duplicates:
            raise ValueError(f"The key {self.keys[self.keys.duplicated()][0]!r} has two pretrained vectors.")

    @classmethod
    def from_dataset(cls, data: Any) -> "TensorInitializer":
        """Take the vectors from a `Dataset` or DataFrame with a column for each dimension."""
        return cls(data)

    @property
    def dim(self) -> int:
        """The width of the vectors."""
        return self.rows.shape[1]

    def keys_for(self, columns: Schema, dim: int) -> np.ndarray:
        """Return the keys of the rows, after checking that they fit a table of these columns."""
        names = ", ".join(map(repr, columns.column_names)) or "the table"
        if ids := [name for name in columns.column_names if name in self._names]:
            raise ValueError(
                f"The pretrained vectors have the column {ids[0]!r}: make it their index, by set_index."
            )
        if dim != self.dim:
            raise ValueError(f"The pretrained vectors for {names} have width {self.dim}, but `dim` is {dim}.")
        keys = np.arange(len(self.rows)) if self.keys is None else self.keys.to_numpy()
        for column in columns:
            if len(keys) and column.is_string != isinstance(keys[0], str | bytes):
                raise ValueError(
                    f"Column {column.name!r} holds {'text' if column.is_string else 'integers'}, but its "
                    f"pretrained keys are like {keys[0]!r}. Pass TensorInitializer(matrix, keys=...)."
                )
            needed = column.int_domain.max + 1 if column.int_domain and column.int_domain.max else 0
            if self.keys is None and len(keys) < needed:
                raise ValueError(
                    f"Column {column.name!r} has ids up to {needed - 1}, so it needs {needed} pretrained "
                    f"vectors, but got {len(keys)}. To cover some ids only, pass their `keys`."
                )
        return keys


def as_pretrained(value: Any) -> TensorInitializer | None:
    """Return the vectors if an initializer is a set of them, and None for a Keras initializer."""
    if isinstance(value, TensorInitializer):
        return value
    by_key = isinstance(value, Mapping) and "class_name" not in value
    return TensorInitializer(value) if by_key or hasattr(value, "shape") else None
