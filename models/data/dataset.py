"""Rows and their schema."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from martlet.models.data.file_source import FileSource
from martlet.models.data.memory import MemorySource, to_pandas
from martlet.models.data.opening import is_place, open_files, open_object, stored_schema
from martlet.models.data.sources import Source, StreamSource, first_rows, join, rebatch
from martlet.models.data.splits import split_source
from martlet.models.data.writing import write_parquet
from martlet.models.schema import Schema, as_schema
from martlet.models.schema.schema import Names, as_names


class Dataset:
    """A table of rows, in memory or in files. Files are streamed, so they may be larger than memory.

    Args:
        source: A DataFrame, an Arrow table, a dict of columns, a `merlin.io.Dataset`, or Parquet, CSV or
            TSV files given as a path, a folder, a glob or a list.
        schema: What the columns are for. Without it, the schema stored beside the files is used, or else
            one is inferred when `.schema` is first read.
        engine: `"parquet"` or `"csv"`, to insist on a format.
        **csv_options: For text files whose layout cannot be told from their contents: `names`, `header`,
            `sep`, `quote`, `encoding`, `skip_rows`, `skip_footer`, `na_values`, `decimal`, `thousands`,
            `date_format`, `dtypes` and `lists`. An error names the one that is needed.

    >>> train, test = Dataset({"user": [1, 1, 2, 2], "day": [1, 2, 1, 2]}).split(1, by="user", order="day")
    >>> test.compute()["day"].tolist()
    [2, 2]
    """

    def __init__(
        self, source: Any, schema: Any = None, *, engine: str | None = None, **csv_options: Any
    ) -> None:
        self.source: Source
        if is_place(source):
            self.source = open_files(source, engine, csv_options)
        elif engine or csv_options:
            raise TypeError(f"{next(iter(csv_options), 'engine')}= is not an argument for data in memory.")
        else:
            self.source = source.source if isinstance(source, Dataset) else open_object(source)
        self._schema: Schema | None
        if schema is not None:
            self._schema = as_schema(schema)
        else:
            self._schema = (
                source._schema if isinstance(source, Dataset) else stored_schema(source, self.source)
            )
        self._inferred: Schema | None = None

    @classmethod
    def from_batches(
        cls,
        make_iterator: Callable[[], Iterable[pa.Table]],
        schema: Any = None,
        *,
        column_names: Sequence[str] | None = None,
        num_rows: int | None = None,
    ) -> "Dataset":
        """Make a lazy dataset. Each pass calls `make_iterator` again, which must give the same Arrow tables.

        Giving `column_names` and `num_rows` saves the passes that would find them.
        """
        return cls(StreamSource([make_iterator], column_names, num_rows), schema)

    @property
    def schema(self) -> Schema:
        """What the columns are for. It can be assigned."""
        if self._schema is not None:
            return self._schema
        if self._inferred is None:
            self._inferred = Schema.infer(self)
        return self._inferred

    @schema.setter
    def schema(self, schema: Any) -> None:
        self._schema = as_schema(schema)

    @property
    def has_schema(self) -> bool:
        """Whether the schema was given or stored with the data, rather than left to inference."""
        return self._schema is not None

    @property
    def column_names(self) -> list[str]:
        """The names of all columns in the data, whether or not the schema uses them."""
        return list(self.source.column_names)

    @property
    def num_rows(self) -> int:
        """The number of rows. Text files are read once to count them."""
        return sum(self.source.part_rows)

    def find_columns(self, names: Sequence[str]) -> list[str]:
        """Return the data's own name for each column, or raise an error that names a missing one."""
        return [self.source.find(name) for name in names]

    def fingerprint(self) -> str:
        """Return a short digest that tells whether this is the same data. It samples, so it is quick."""
        return self.source.fingerprint()

    def batches(self, rows: int | None = None, columns: Names = None) -> Iterator[pa.Table]:
        """Give the rows in order as Arrow tables of `rows` (by default about 16 MB), the last shorter."""
        if rows is not None and rows < 1:
            raise ValueError(f"rows must be at least 1, not {rows}.")
        return rebatch(self._scan(columns), rows or self.source.chunk_rows)

    def to_arrow(self, columns: Names = None) -> pa.Table:
        """Read all rows into one Arrow table."""
        return self._collect(self._scan(columns), columns)

    def compute(self) -> pd.DataFrame:
        """Read all rows into a DataFrame."""
        frame = self._frame
        return to_pandas(self.to_arrow()) if frame is None else frame.copy()

    to_pandas = compute

    def to_ddf(self) -> "Dataset":
        """Return the dataset itself, so that Merlin's `to_ddf().compute()` and `to_ddf().head()` work."""
        return self

    def head(self, n: int = 5) -> pd.DataFrame:
        """Return the first rows as a DataFrame."""
        if (frame := self._frame) is not None:
            return frame.head(n).copy()
        return to_pandas(self._collect(first_rows(self._scan(None), n), None))

    def to_parquet(self, path: str | os.PathLike) -> None:
        """Stream the rows to a folder, with the schema, that Merlin reads too; or to one `.parquet` file.

        An earlier output at `path` is replaced once the new one is complete.
        """

        def groups() -> Iterator[pa.Table]:
            tables = self.batches()
            yield next(tables, None) or self.to_arrow()
            yield from tables

        write_parquet(groups(), Path(path), self._schema)

    def split(
        self,
        size: float | None = None,
        *,
        order: str | None = None,
        by: str | None = None,
        at: Any = None,
        seed: int | None = None,
        shuffle: bool = True,
    ) -> tuple["Dataset", "Dataset"]:
        """Return `(train, test)`. Both keep the order of the rows, and files stay on disk.

        Args:
            size: How much to hold out: a share (0.2 by default), or a whole number of rows.
            order: Hold out the last rows by this column, instead of random ones. Ties go by position.
            by: Hold out `size` of each user's rows, rounded up, but always leave the user one.
            at: With `order`, hold out the rows from this time on.
            seed: Chooses the random rows.
            shuffle: Without `order`, False holds out the rows that stand last instead of random ones.
        """
        kept, held = split_source(self.source, size, order, by, at, seed, shuffle and order is None)
        return Dataset(kept, self._schema), Dataset(held, self._schema)

    def __len__(self) -> int:
        return self.num_rows

    def __bool__(self) -> bool:
        return True  # or else `if dataset:` would count its rows

    def __repr__(self) -> str:
        if isinstance(self.source, FileSource):
            paths = self.source.paths
            place = f"in {paths[0]}" if len(paths) == 1 else f"in {len(paths)} files from {paths[0]}"
        else:
            place = f"{self.num_rows:,} rows" if isinstance(self.source, MemorySource) else "made on demand"
        return f"Dataset({len(self.column_names)} columns, {place})"

    def _repr_html_(self) -> str:
        # `to_html` would write out long lists and texts, where a DataFrame's own display cuts them short.
        return f"<p>{escape(repr(self))}</p>{self.head()._repr_html_() or ''}"

    @property
    def _frame(self) -> pd.DataFrame | None:
        data = self.source.data if isinstance(self.source, MemorySource) else None
        return data if isinstance(data, pd.DataFrame) else None

    def _scan(self, columns: Names) -> Iterator[pa.Table]:
        names = self.column_names if columns is None else list(dict.fromkeys(as_names(columns)))
        text = [column.name for column in self._schema or () if column.is_string and column.name in names]
        tables = self.source.scan(self.find_columns(names), self.find_columns(text))
        return (table.rename_columns(names) for table in tables)

    def _collect(self, tables: Iterable[pa.Table], columns: Names) -> pa.Table:
        names = self.column_names if columns is None else as_names(columns)
        return join(list(tables) or [pa.table({name: [] for name in names})])


def as_dataset(data: Any) -> Dataset:
    """Return a `Dataset` itself, a `Loader`'s dataset, or a new one from anything else that makes one."""
    if isinstance(data, Dataset):
        return data
    inner = None if isinstance(data, pd.DataFrame) else getattr(data, "dataset", None)
    return inner if isinstance(inner, Dataset) else Dataset(data)


Schema._open_data = as_dataset
