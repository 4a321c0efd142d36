"""The items that each query must not be shown, from any of the ways to say so."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from martlet.models.data import Dataset, as_dataset
from martlet.models.data.encoding import encode
from martlet.models.outputs.catalogue import Snapshot
from martlet.models.retrieval.search import Lists
from martlet.models.schema import ColumnSchema, Schema
from martlet.models.schema.values import is_missing, unpack


def positions_of(candidates: Snapshot, ids: pa.Array) -> np.ndarray:
    """Return where each encoded id stands among the candidates, or -1 if it is unknown or missing."""
    if pa.types.is_integer(ids.type):
        return np.where(is_missing(ids), -1, candidates.positions(ids.fill_null(0).to_numpy()))
    coded = ids.dictionary_encode()  # Each distinct string is looked up once.
    return candidates.positions(coded.dictionary.to_numpy(zero_copy_only=False))[coded.indices.to_numpy()]


def listed_positions(candidates: Snapshot, item: ColumnSchema, column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the position of each id in a raw column of ids, or of lists of them."""
    values, offsets = unpack(item.name, column)
    rows = np.arange(len(column)) if offsets is None else np.repeat(np.arange(len(column)), np.diff(offsets))
    return rows, positions_of(candidates, encode(item, values))


class Exclusions:
    """Gives the lists for consecutive parts of the queries.

    Args:
        exclude: Rows of a user and an item, or of a user and a list of items; a dict or Series of lists by
            user; or a list for each query.
        candidates: What the lists' positions refer to.
        item, user: The columns of ids.
        count: The number of queries.
    """

    def __init__(self, exclude: Any, candidates: Snapshot, item: ColumnSchema, user: Any, count: int) -> None:
        self.user: ColumnSchema | None = None
        if (lists := lists_by_position(exclude, user)) is not None:
            exclude = lists
            if len(exclude) != count or not all(map(pd.api.types.is_list_like, exclude)):
                raise ValueError(f"`exclude` needs a list of ids for each of the {count} rows.")
            ids = as_dataset({item.name: pd.Series([key for ids in exclude for key in ids], dtype=object)})
            positions = listed_positions(candidates, item, ids.to_arrow()[item.name])[1]
            self._lists = Lists.of_pairs(
                np.repeat(np.arange(count), list(map(len, exclude))), positions, count
            )
        else:
            if user is None:
                raise ValueError(
                    "To exclude rows by user, the model needs a user id: pass `user_id=` to Schema.infer. "
                    "Or give a list for each row, or `exclude_history=True`."
                )
            self.user = user
            if isinstance(exclude, pd.Series) or (isinstance(exclude, Mapping) and item.name not in exclude):
                items = [list(ids) if pd.api.types.is_list_like(ids) else [ids] for _, ids in exclude.items()]
                exclude = {user.name: list(exclude.keys()), item.name: items}
            self._users, self._lists = _by_user(as_dataset(exclude), candidates, item, user)
        self._starts = np.cumsum(self._lists.lengths) - self._lists.lengths

    def of(self, queries: pa.Table, first_row: int) -> Lists:
        """Return the lists of these queries, the first of which has this number."""
        if self.user is None:
            return self._lists.take(np.arange(first_row, first_row + len(queries)), self._starts)
        if not len(self._users):
            return Lists.empty(len(queries))
        users = encode(self.user, queries[self.user.name])
        rows = self._users.get_indexer(_plain(users))
        return self._lists.take(np.where(is_missing(users), -1, rows), self._starts)


def lists_by_position(exclude: Any, user: ColumnSchema | None) -> Any:
    """Return `exclude` if it has a list for each query, and None if it goes by user."""
    if isinstance(exclude, pd.Series) and user is not None and exclude.index.name == user.name:
        return None
    exclude = exclude.to_list() if isinstance(exclude, tf.RaggedTensor) else exclude
    listed = isinstance(exclude, list | tuple | np.ndarray | pd.Series) and not _are_paths(exclude)
    return exclude if listed else None


def _are_paths(items: Any) -> bool:
    return len(items) > 0 and all(isinstance(item, str | os.PathLike) for item in items)


def _by_user(
    data: Any, candidates: Snapshot, item: ColumnSchema, user: ColumnSchema
) -> tuple[pd.Index, Lists]:
    data.find_columns([user.name, item.name])
    users, positions = [pa.array([], pa.large_string() if user.is_string else user.batch_dtype.name)], []
    for table in Dataset(data, Schema([user, item])).batches(columns=[user.name, item.name]):
        rows, found = listed_positions(candidates, item, table[item.name])
        users.append(encode(user, table[user.name]).take(rows).cast(users[0].type))
        positions.append(found)
    coded = pc.dictionary_encode(pa.concat_arrays(users))
    rows = coded.indices.fill_null(-1).to_numpy()
    lists = Lists.of_pairs(rows, np.concatenate([np.zeros(0, np.int64), *positions]), len(coded.dictionary))
    return _plain(coded.dictionary), lists


def _plain(ids: pa.Array) -> pd.Index:
    values = (ids.fill_null(0) if ids.null_count else ids).to_numpy(zero_copy_only=False)
    return pd.Index(values, values.dtype)
