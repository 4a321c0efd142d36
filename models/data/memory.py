"""Rows that are in memory already, and the ways between pandas and Arrow."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.data.sources import Source
from martlet.models.schema.values import is_list

_SAMPLED_ROWS = 4096


class MemorySource(Source):
    """A DataFrame or an Arrow table. A column is converted when first used, mostly without a copy."""

    def __init__(self, data: pd.DataFrame | pa.Table) -> None:
        super().__init__()
        if isinstance(data, pd.DataFrame):
            levels = [name for name in data.index.names if name is not None and name not in data.columns]
            data = data.reset_index(levels) if levels else data.copy(deep=False)
            data.columns = [str(name) for name in data.columns]
        self.data = data
        self._names = list(data.columns if isinstance(data, pd.DataFrame) else data.column_names)
        self._columns: dict[str, pa.ChunkedArray] = {}
        if repeated := [name for name, count in Counter(self._names).items() if count > 1]:
            raise ValueError(f"The data has several columns named {repeated[0]!r}.")

    @property
    def column_names(self) -> list[str]:
        return self._names

    @property
    def part_rows(self) -> list[int]:
        return [len(self.data)]

    @cached_property
    def values_per_row(self) -> float:
        if isinstance(self.data, pa.Table):
            lists = [column for column in self.data.slice(0, 64).columns if is_list(column.type)]
            lengths = [pc.mean(pc.list_value_length(column)).as_py() or 0 for column in lists]
        else:
            first = self.data.iloc[:1].select_dtypes(exclude="number").to_numpy().ravel()
            lengths = [len(value) for value in first if isinstance(value, list | np.ndarray)]
        return len(self._names) + sum(lengths)

    def column(self, name: str) -> pa.ChunkedArray:
        """Return a whole column."""
        if isinstance(self.data, pa.Table):
            return self.data[name]
        if name not in self._columns:
            array = _to_arrow(name, self.data[name])
            self._columns[name] = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
        return self._columns[name]

    def read(self, part: int, columns: Sequence[str], rows: int, text: Collection[str]) -> Iterator[pa.Table]:
        table = pa.table({name: self.column(name) for name in columns})
        return (table.slice(start, rows) for start in range(0, max(len(table), 1), rows))

    def filter(self, keep: np.ndarray) -> "MemorySource":
        """Return the rows marked in `keep`."""
        return MemorySource(
            self.data.filter(pa.array(keep)) if isinstance(self.data, pa.Table) else self.data[keep]
        )

    def with_columns(self, added: dict[str, np.ndarray]) -> "MemorySource":
        """Return the rows with these columns too, in place of any of their names."""
        if isinstance(self.data, pd.DataFrame):
            frame = self.data.copy(deep=False)
            for name, values in added.items():
                frame[name] = values
            return MemorySource(frame)
        columns = dict(zip(self._names, self.data.columns, strict=True))
        return MemorySource(
            pa.table(columns | {name: _to_arrow(name, pd.Series(x)) for name, x in added.items()})
        )

    def _sample(self, name: str) -> Iterator[pa.ChunkedArray]:
        rows = len(self.data)
        yield self.column(name).take(np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), dtype=np.int64))


def _to_arrow(name: str, series: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf":
        return pa.array(series.to_numpy())  # NaN stays NaN, which saves a pass over the values
    if isinstance(series.dtype, pd.CategoricalDtype) and isinstance(series.cat.categories, pd.IntervalIndex):
        series = series.cat.rename_categories(str)  # the bins of `pd.cut`
    try:
        try:
            return pa.array(series, from_pandas=True)
        except OverflowError:  # Python integers from 2^63 up
            in_lists = pd.api.types.is_list_like(series.dropna().iloc[0])
            return pa.array(series, pa.list_(pa.uint64()) if in_lists else pa.uint64(), from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        kinds = sorted({kind.__name__ for kind in map(type, series.dropna())})
        raise ValueError(
            f"Column {name!r} holds values of type {' and '.join(kinds)} that do not fit one type ({error}). "
            "Convert it, for example with .astype(str)."
        ) from None


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Return a DataFrame in which integers with missing values stay exact, rather than become floats."""
    frame = table.to_pandas(ignore_metadata=True)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and column.null_count:
            frame[name] = pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return frame
