"""From a log of events to one row for each user or item."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.data.dataset import Dataset, as_dataset
from martlet.models.data.encoded import take
from martlet.models.data.sources import join
from martlet.models.data.splits import order_key
from martlet.models.schema import Schema, Tags
from martlet.models.schema.schema import Names, as_names
from martlet.models.schema.tags import as_tags
from martlet.models.schema.values import is_list, is_missing, one_array, unpack


def to_sequences(
    events: Any,
    by: str,
    order: str | None = None,
    *,
    max_length: int | None = None,
    min_length: int = 1,
    columns: Names = None,
    context: Names = None,
) -> Dataset:
    """Turn a log with a row for each event into a dataset with a row of lists for each user, sorted by user.

    Args:
        events: Anything that `Dataset` takes. With `max_length`, only the result has to fit in memory.
        by: The column of users or sessions. Events that lack it belong to no sequence.
        order: The column of times. Ties, or all rows if there is none, keep the order of the log.
        max_length: Keep this many of each user's latest events.
        min_length: Leave out users with fewer events.
        columns: The columns to make lists of. By default, all that are not context and not lists already.
        context: Columns to keep as they are in each user's latest event. By default, those that the
            dataset's schema, if it was given one, tags as the user's.

    >>> log = {"user": [2, 1, 2], "item": [7, 8, 9], "time": [5, 1, 3]}
    >>> to_sequences(log, by="user", order="time").to_arrow()["item"].to_pylist()
    [[8], [9, 7]]
    """
    if min_length < 1 or (max_length is not None and max_length < min_length):
        raise ValueError(f"min_length={min_length} must lie from 1 to max_length={max_length}.")
    data = as_dataset(events)
    if context is None and data.has_schema:
        context = data.schema.select_by_tag(Tags.USER).without(as_names(columns)).column_names
    single = list(dict.fromkeys([by, *as_names(context)]))
    taken = data.find_columns(single)
    listed = (
        [name for name in data.column_names if name not in taken] if columns is None else as_names(columns)
    )

    held: list[pa.Table] = []
    for table in data.batches(columns=[*single, *listed, *as_names(order)]):
        held.append(table)
        if max_length and sum(map(len, held)) > 4 * len(held[0]):  # rarely enough to stay linear
            held = [_latest(join(held), by, order, max_length, 1)[0]]
    if not held:
        raise ValueError("There are no events to make sequences of.")
    table, offsets = _latest(join(held), by, order, max_length, min_length)

    if nested := [name for name in listed if is_list(table[name].type) and columns is not None]:
        raise ValueError(f"Column {nested[0]!r} holds lists, and a sequence of lists is not supported.")
    result = {name: table[name].take(offsets[1:] - 1) for name in single}
    for name in listed:
        if name not in result and not is_list(table[name].type):
            values = one_array(table[name])
            values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
            result[name] = pa.ListArray.from_arrays(offsets, values)
    return Dataset(pa.table(result))


def _latest(
    table: pa.Table, by: str, order: str | None, longest: int | None, shortest: int
) -> tuple[pa.Table, np.ndarray]:
    """Return each group's latest rows, sorted, and where each group starts."""
    owners = _ids(by, table[by])
    keys = {"owner": owners} | ({"moment": order_key(order, table[order])} if order else {})
    rows = pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys]).to_numpy()  # a stable sort
    rows = rows[~is_missing(owners)[rows]]
    groups = owners.take(rows).dictionary_encode().indices.to_numpy()
    counts = np.bincount(groups)
    lengths = np.where(counts < shortest, 0, np.minimum(counts, longest or len(rows)))
    kept = np.arange(len(rows)) >= (np.cumsum(counts) - lengths)[groups]
    return take(table, rows[kept]), np.append(0, np.cumsum(lengths[lengths > 0]))


def _ids(name: str, column: pa.ChunkedArray) -> pa.Array:
    values, offsets = unpack(name, column)
    if offsets is not None:
        raise ValueError(f"Rows cannot be grouped by column {name!r}, because it holds lists.")
    return values


def unique_by_tag(
    dataset: Any, features_tag: Any, grouping_tag: Any = Tags.ID, *, schema: Any = None
) -> Dataset:
    """Return one row for each id, with the columns that have `features_tag`: a catalogue, for example.

    The result is sorted by id. Of an id's rows, the last one counts. Rows without an id are dropped.

    Args:
        dataset: Anything that `Dataset` takes. Only the result has to fit in memory.
        features_tag: The columns to keep, such as `Tags.ITEM`.
        grouping_tag: Marks the id among them.
        schema: Supplies the tags, if the dataset has no schema of its own.

    >>> from martlet.models.data import generate_data
    >>> unique_by_tag(generate_data("transactions", 5000), Tags.ITEM).column_names
    ['article_id', 'price']
    """
    data = Dataset(as_dataset(dataset), schema)
    kept: Schema = data.schema.select_by_tag(features_tag) if data.has_schema else Schema()
    ids = kept.select_by_tag(grouping_tag).column_names
    if len(ids) != 1:
        raise ValueError(
            f"One column must be tagged both {as_tags(features_tag)} and {as_tags(grouping_tag)}, "
            f"but {ids} are. Pass schema=, made by Schema.infer with user_id= and item_id=."
        )
    held: list[pa.Table] = []
    for table in data.batches(columns=kept.column_names):
        held.append(_latest(table, ids[0], None, 1, 1)[0])
        if sum(map(len, held)) > 4 * len(held[0]):
            held = [_latest(join(held), ids[0], None, 1, 1)[0]]
    return Dataset(
        _latest(join(held), ids[0], None, 1, 1)[0] if held else data.to_arrow(kept.column_names), kept
    )


unique_rows_by_features = unique_by_tag
