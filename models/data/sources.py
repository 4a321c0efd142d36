"""Where a dataset's rows come from. Every source gives Arrow tables, one part of the data at a time."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from martlet.models.schema.statistics import hash_values
from martlet.models.schema.values import unpack

CHUNK_VALUES = 2**21  # how many values are handled at a time: about 16 MB


class Source(ABC):
    """Rows in parts, such as files, that can be read independently and any number of times."""

    def __init__(self) -> None:
        self.checked: dict[str, Any] = {}  # what encoding has learnt of each column, so that it is done once

    @property
    @abstractmethod
    def column_names(self) -> list[str]:
        """The names of the columns."""

    @property
    @abstractmethod
    def part_rows(self) -> list[int]:
        """The number of rows in each part."""

    @abstractmethod
    def read(self, part: int, columns: Sequence[str], rows: int, text: Collection[str]) -> Iterable[pa.Table]:
        """Give a part's rows in order, in tables of about `rows`.

        Formats without types, such as CSV, give the columns in `text` as written.
        """

    @property
    def num_parts(self) -> int:
        return len(self.part_rows)

    @property
    def values_per_row(self) -> float:
        """How wide a row is, with each element of a list counted."""
        return len(self.column_names)

    @property
    def chunk_rows(self) -> int:
        """How many rows fit the memory set aside for one step of a stream."""
        return max(256, int(CHUNK_VALUES / max(self.values_per_row, 4)))

    def scan(self, columns: Sequence[str], text: Collection[str] = ()) -> Iterator[pa.Table]:
        """Give all rows in order."""
        for part in range(self.num_parts):
            yield from self.read(part, columns, self.chunk_rows, text)

    def complete_integers(self, name: str) -> bool:
        """Whether the column is known, without reading it, to hold signed integers and no nulls."""
        return False

    def find(self, name: str) -> str:
        """Return the source's own name for a column, or raise an error that names it."""
        if name in self.column_names:
            return name
        by_case = {own.casefold(): own for own in self.column_names}
        close = difflib.get_close_matches(str(name).casefold(), by_case, n=1, cutoff=0.75)
        hint = f" Is it {by_case[close[0]]!r}?" if close else ""
        raise ValueError(f"The data has no column {name!r}.{hint} Its columns are {self.column_names}.")

    def fingerprint(self) -> str:
        """Return a digest of the columns' names, the number of rows and a sample of the values."""
        digest = xxhash.xxh3_64(repr((sorted(self.column_names), self.part_rows)).encode())
        for name in sorted(self.column_names):
            try:
                for column in self._sample(name):
                    digest.update(hash_values(unpack(name, column)[0]).tobytes())
            except ValueError:
                continue  # no model can read this column, so it cannot matter to one
        return digest.hexdigest()

    def _sample(self, name: str) -> Iterator[pa.ChunkedArray]:
        return (table[name] for table in self._first_rows)

    @cached_property
    def _first_rows(self) -> list[pa.Table]:
        return list(first_rows(self.scan(self.column_names), 1024))


class StreamSource(Source):
    """Rows that functions make on demand: one function for each part."""

    def __init__(
        self,
        parts: Sequence[Callable[[], Iterable[pa.Table]]],
        column_names: Sequence[str] | None = None,
        num_rows: int | None = None,
    ) -> None:
        super().__init__()
        self._parts, self._column_names, self._num_rows = parts, column_names, num_rows

    @cached_property
    def column_names(self) -> list[str]:
        if self._column_names is not None:
            return list(self._column_names)
        return next((table.column_names for part in self._parts for table in part()), [])

    @property
    def num_parts(self) -> int:
        return len(self._parts)

    @cached_property
    def part_rows(self) -> list[int]:
        if self._num_rows is not None:
            return [self._num_rows]
        return [sum(map(len, part())) for part in self._parts]

    def read(self, part: int, columns: Sequence[str], rows: int, text: Collection[str]) -> Iterator[pa.Table]:
        return (table.select(columns) for table in self._parts[part]())


def join(tables: Sequence[pa.Table]) -> pa.Table:
    """Put tables end to end without copying, widening types that differ."""
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="permissive")


def rebatch(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Give the same rows in tables of exactly `rows`, the last perhaps shorter. None is empty."""
    held: list[pa.Table] = []
    wanted = rows
    for table in tables:
        while len(table) >= wanted:
            ready, table = join([*held, table.slice(0, wanted)]), table.slice(wanted)
            held, wanted = [], rows
            yield ready
        if len(table):
            held.append(table)
            wanted -= len(table)
    if held:
        yield join(held)


def first_rows(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Give the first `rows` rows, reading no further."""
    for table in tables:
        yield table.slice(0, rows)
        rows -= len(table)
        if rows <= 0:
            return


def later_rows(tables: Iterable[pa.Table], skipped: int) -> Iterator[pa.Table]:
    """Give all but the first `skipped` rows."""
    for table in tables:
        if skipped < len(table):
            yield table.slice(max(skipped, 0))
        skipped -= len(table)
