"""From a retriever's results to the rows that a ranker scores."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from martlet.models.data import Dataset, as_dataset
from martlet.models.data.encoded import take
from martlet.models.data.memory import to_pandas
from martlet.models.retrieval.encoder import read_ids
from martlet.models.retrieval.exclusions import positions_of
from martlet.models.retrieval.queries import Request
from martlet.models.schema import Schema

SCORE, RANK = "retrieval_score", "retrieval_rank"


def ranking_rows(request: Request, items: Any) -> pd.DataFrame:
    """Return a row for each query and each of its recommendations, with the columns of both."""
    item = request.top.index.column
    keys = request.candidates.keys
    catalogue = pa.table({item.name: keys})
    row_of = np.arange(len(keys))
    if items is not None:
        catalogue = Dataset(as_dataset(items), Schema([item])).to_arrow()
        positions = positions_of(request.candidates, read_ids(items, item))
        if (np.bincount(positions[positions >= 0], minlength=1) > 1).any():
            raise ValueError(f"`items` has some {item.name!r} more than once, but needs one row for each.")
        row_of = np.full(len(keys), -1)
        row_of[positions[positions >= 0]] = np.flatnonzero(positions >= 0)

    names = request.loader.dataset.column_names
    # A history under the item id's name gives way to the recommended item.
    dropped = [item.name] if item.name in names and request.top.target_column.is_list else []
    if shared := sorted((set(names) - set(dropped)) & {*catalogue.column_names, SCORE, RANK}):
        raise ValueError(
            f"The users' columns {shared} are also those of the items or results. Drop or rename them."
        )
    tables = []
    for part in request.parts(None):
        rows, places = np.nonzero(part.positions >= 0)
        chosen = row_of[part.positions[rows, places]]
        if (chosen < 0).any():
            absent = keys[part.positions[rows, places][chosen < 0][0]]
            raise ValueError(f"`items` has no row for {item.name!r} {absent}, which is recommended.")
        users, found = take(part.rows.drop_columns(dropped), rows), take(catalogue, chosen)
        columns = {name: side[name] for side in (users, found) for name in side.column_names}
        tables.append(pa.table({**columns, SCORE: part.scores[rows, places], RANK: places + 1}))
    return to_pandas(pa.concat_tables(tables, promote_options="permissive"))
