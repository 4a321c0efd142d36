"""A source's rows as one schema reads them, in order or shuffled."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.data.batch import Arrays, keys_of, marks_missing, refuse_clashing_names, to_arrays
from martlet.models.data.encoding import encode
from martlet.models.data.memory import MemorySource
from martlet.models.data.sources import Source, rebatch
from martlet.models.schema import ColumnSchema, Schema, Tags
from martlet.models.schema.values import is_text, one_array

# An open file holds a page of each column, so wide data is mixed from fewer files at once.
_OPEN_COLUMNS, _FEWEST_OPEN_PARTS, _MOST_OPEN_PARTS = 128, 4, 16
_THREADED_ROWS, _MOST_THREADS = 2**16, 4


class _SharedStrings:
    """A column's distinct strings, which its rows refer to by number."""

    def __init__(self, strings: pa.Array) -> None:
        self._strings = strings

    @functools.cached_property
    def _objects(self) -> np.ndarray:
        return self._strings.to_numpy(zero_copy_only=False)

    def take(self, numbers: np.ndarray, in_arrow: bool) -> Any:
        if in_arrow:
            return pa.DictionaryArray.from_arrays(numbers, self._strings, safe=False)
        return self._objects.take(numbers)


class EncodedRows:
    """Checks every value of `source` against `schema` when made, and remembers the result in the source.

    Attributes:
        table: All rows, encoded, if the source is in memory.
    """

    def __init__(self, source: Source, schema: Schema) -> None:
        if not schema:
            raise ValueError("The schema has no columns to read.")
        refuse_clashing_names(schema)
        self._source, self._columns = source, list(schema)
        self._own_names = {column.name: source.find(column.name) for column in schema}
        keys = {column.name: repr(column.to_dict()) for column in schema}
        unchecked = [column for column in schema if keys[column.name] not in source.checked]

        self.table: pa.Table | None = None
        self._strings: dict[str, _SharedStrings] = {}
        if isinstance(source, MemorySource):
            done = _map(
                lambda column: _with_shared_strings(encode(column, source.column(column.name))),
                unchecked,
                len(source.data) * any(column.is_string for column in unchecked),  # numbers take no time
            )
            source.checked.update(zip((keys[column.name] for column in unchecked), done, strict=True))
            self.table = pa.table({name: source.checked[key][0] for name, key in keys.items()})
            for column in schema:
                if (strings := source.checked[keys[column.name]][1]) is not None:
                    self._strings[keys_of(column)[0]] = strings
            nulls = {name: self.table[name].null_count for name in keys}
        else:
            source.checked.update({keys[name]: count for name, count in self._count_nulls(unchecked).items()})
            nulls = {name: source.checked[key] for name, key in keys.items()}
        self._nullable = {c.name for c in schema if marks_missing(c) and (c.nullable or nulls[c.name])}

    def to_arrays(self, table: pa.Table, arrow_text: bool) -> Arrays:
        """Turn some of these rows into a batch."""
        arrays = to_arrays(table, self._nullable, arrow_text)
        return arrays | {key: strings.take(arrays[key], arrow_text) for key, strings in self._strings.items()}

    def _count_nulls(self, columns: list[ColumnSchema]) -> dict[str, int]:
        """Encode, and so check, every column in which a value could be wrong or missing."""
        nulls = dict.fromkeys((column.name for column in columns), 0)
        if doubtful := [column for column in columns if not self._is_safe(column)]:
            for part in range(self._source.num_parts):
                for table in self._read(part, doubtful, self._source.chunk_rows):
                    for column in doubtful:
                        nulls[column.name] += table[column.name].null_count
        return nulls

    def _is_safe(self, column: ColumnSchema) -> bool:
        takes_any_integer = column.batch_dtype.kind in "if" and Tags.TARGET not in column.tags
        own_name = self._own_names[column.name]
        return takes_any_integer and not column.is_list and self._source.complete_integers(own_name)

    def _read(self, part: int, columns: list[ColumnSchema], rows: int) -> Iterator[pa.Table]:
        names = [self._own_names[column.name] for column in columns]
        text = {name for name, column in zip(names, columns, strict=True) if column.is_string}
        for table in self._source.read(part, list(dict.fromkeys(names)), rows, text):
            yield pa.table({c.name: encode(c, table[name]) for name, c in zip(names, columns, strict=True)})

    def in_order(self) -> Iterator[pa.Table]:
        """Give all rows in their own order."""
        if self.table is not None:
            yield self.table
            return
        for part in range(self._source.num_parts):
            yield from self._read(part, self._columns, self._source.chunk_rows)

    def shuffled(self, rng: np.random.Generator) -> Iterator[pa.Table]:
        """Give all rows once: windows of rows drawn from several parts in turn, each window shuffled.

        The order depends on the source and `rng` alone, not on which columns are read.
        """
        for window in rebatch(self._interleaved(rng), 2 * self._source.chunk_rows):
            yield take(window, rng.permutation(len(window)))

    def _interleaved(self, rng: np.random.Generator) -> Iterator[pa.Table]:
        source = self._source
        open_parts = int(
            np.clip(_OPEN_COLUMNS // len(source.column_names), _FEWEST_OPEN_PARTS, _MOST_OPEN_PARTS)
        )
        rows = source.chunk_rows // open_parts
        waiting = deque(rng.permutation(source.num_parts).tolist())
        readers: deque[Iterator[pa.Table]] = deque()
        while waiting or readers:
            while waiting and len(readers) < open_parts:
                readers.append(rebatch(self._read(waiting.popleft(), self._columns, rows), rows))
            reader = readers.popleft()
            if (table := next(reader, None)) is not None:
                readers.append(reader)
                yield table


def take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Return the given rows, which must exist. Going column by column keeps each in the cache."""
    indices = pa.array(rows.astype(np.int32 if len(table) < 2**31 else np.int64, copy=False))
    columns = _map(
        lambda column: pc.take(one_array(column), indices, boundscheck=False), table.columns, len(rows)
    )
    return pa.table(columns, table.column_names)


def _map(function: Callable, columns: Sequence, rows: int) -> list:
    """Apply a function to each column, on threads if the columns are long: Arrow releases the GIL."""
    if rows < _THREADED_ROWS or len(columns) < 2:
        return list(map(function, columns))
    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
        return list(pool.map(function, columns))


def _with_shared_strings(array: pa.Array) -> tuple[pa.Array, _SharedStrings | None]:
    """Replace strings that repeat by their positions among the distinct ones, which are returned too.

    A batch then takes references to these, at a sixth of the cost of making new ones.
    """
    is_list = pa.types.is_large_list(array.type)
    values = array.values if is_list else array
    if not is_text(values.type) or 2 * len((coded := values.dictionary_encode()).dictionary) > len(values):
        return array, None
    positions = pa.LargeListArray.from_arrays(array.offsets, coded.indices) if is_list else coded.indices
    return positions, _SharedStrings(coded.dictionary)
