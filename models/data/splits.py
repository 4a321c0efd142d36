"""Chooses the rows to hold out, keeping one bit for each row in memory."""

import itertools
import numbers
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xxhash

from martlet.models.data.database import connect, stream
from martlet.models.data.memory import MemorySource
from martlet.models.data.sources import Source
from martlet.models.schema.statistics import hash_values, mix
from martlet.models.schema.values import count_true, is_missing, is_text, one_array, unpack

_BLOCK = 2**20


class SubsetSource(Source):
    """The rows of another source whose bits are set."""

    def __init__(self, whole: Source, bits: np.ndarray) -> None:
        super().__init__()
        self._whole, self._bits = whole, bits
        self._starts = [0, *itertools.accumulate(whole.part_rows)]

    @property
    def column_names(self) -> list[str]:
        return self._whole.column_names

    @cached_property
    def part_rows(self) -> list[int]:
        bounds = itertools.pairwise(self._starts)
        return [count_true(_mask(self._bits, start, stop - start)) for start, stop in bounds]

    @property
    def values_per_row(self) -> float:
        return self._whole.values_per_row

    def find(self, name: str) -> str:
        return self._whole.find(name)

    def complete_integers(self, name: str) -> bool:
        return self._whole.complete_integers(name)

    def read(self, part: int, columns: Sequence[str], rows: int, text: Collection[str]) -> Iterator[pa.Table]:
        start = self._starts[part]
        for table in self._whole.read(part, columns, rows, text):
            yield table.filter(_mask(self._bits, start, len(table)))
            start += len(table)

    def fingerprint(self) -> str:
        return self._whole.fingerprint()[:8] + xxhash.xxh3_64_hexdigest(self._bits.tobytes())[:8]


def _mask(bits: np.ndarray, start: int, rows: int) -> pa.BooleanArray:
    return pa.Array.from_buffers(pa.bool_(), rows, [None, pa.py_buffer(bits)], offset=start)


def split_source(
    source: Source,
    size: float | None,
    order: str | None,
    by: str | None,
    at: Any,
    seed: int | None,
    random: bool,
) -> tuple[Source, Source]:
    """Return the rows kept and the rows held out. See `Dataset.split`."""
    total = sum(source.part_rows)
    if seed is not None and not random:
        raise ValueError("seed= has no effect with order= or shuffle=False, which decide the split.")
    if at is not None:
        if order is None or by is not None or size is not None:
            raise ValueError("at= needs order=, and goes with neither size nor by=.")
        held = _from_time(source, order, at)
    else:
        size = 0.2 if size is None else size
        if not (size >= 1 if isinstance(size, numbers.Integral) else 0 < size < 1):
            raise ValueError(f"size is a share between 0 and 1, or a whole number of rows, not {size!r}.")
        count = min(total, int(size) if size >= 1 else round(size * total))
        if order is not None or by is not None:
            held = _last_rows(source, size if by else count, order, by, (seed or 0) if random else None)
        elif random:
            held = _at_random(total, count, seed or 0)
        else:
            held = (np.arange(row, min(row + _BLOCK, total)) for row in range(total - count, total, _BLOCK))

    bits = np.zeros((total + 7) // 8, np.uint8)
    for rows in held:
        np.bitwise_or.at(bits, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
    if (count := count_true(_mask(bits, 0, total))) in (0, total):
        raise ValueError(f"This split holds out {count} of {total} rows, which leaves one side empty.")
    if isinstance(source, MemorySource):
        mask = _mask(bits, 0, total).to_numpy(zero_copy_only=False)
        return source.filter(~mask), source.filter(mask)
    return SubsetSource(source, ~bits), SubsetSource(source, bits)


def _at_random(total: int, count: int, seed: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    for start in range(0, total, _BLOCK):
        stop = min(start + _BLOCK, total)
        share = count * stop // total - count * start // total
        yield start + rng.choice(stop - start, share, replace=False)


def _from_time(source: Source, order: str, at: Any) -> Iterator[np.ndarray]:
    start, name = 0, source.find(order)
    for table in source.scan([name]):
        is_time = _is_time(table[name].type)
        if is_time == isinstance(at, numbers.Real):
            raise ValueError(
                f"at={at!r} cannot be compared with column {order!r}, of type {table[name].type}."
            )
        cutoff = at
        if is_time:  # a date without a zone is in the column's
            moment, zone = pd.Timestamp(at), getattr(table[name].type, "tz", None)
            cutoff = (moment.tz_localize(zone) if moment.tz is None else moment).value
        yield start + np.flatnonzero(order_key(order, table[name]).to_numpy(zero_copy_only=False) >= cutoff)
        start += len(table)


def order_key(name: str, column: pa.ChunkedArray) -> pa.Array:
    """Return the numbers by which a column of times sorts. Refuse one that gives no order."""
    values, offsets = unpack(name, column)
    if offsets is not None or is_text(values.type):
        raise ValueError(
            f"To order rows, column {name!r} must hold numbers or times. Try pandas.to_datetime."
        )
    if is_missing(values).any():
        raise ValueError(f"Column {name!r} has missing values, so the rows have no order. Drop or fill them.")
    if not _is_time(column.type):
        return values
    # Whole nanoseconds: as seconds in a float, close times would tie.
    return one_array(column).cast(pa.timestamp("ns", getattr(column.type, "tz", None))).cast(pa.int64())


def _is_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def _last_rows(
    source: Source, size: float, order: str | None, by: str | None, seed: int | None
) -> Iterator[np.ndarray]:
    """Rank the rows in DuckDB, which spills to disk. Without an order, a seed makes the rank random."""
    names = {name: source.find(name) for name in (order, by) if name is not None}
    with connect() as database:
        start = 0
        for table in source.scan(list(dict.fromkeys(names.values()))):
            rows = np.arange(start, start + len(table))
            moments = rows if seed is None else mix(mix(rows) + np.uint64(seed))
            keys = {
                "position": rows,
                "moment": order_key(order, table[names[order]]) if order else moments,
                "owner": _group_key(by, table[names[by]]) if by else np.zeros(len(rows), np.int8),
            }
            database.register("incoming", pa.table(keys))
            database.execute(
                f"{'INSERT INTO events' if start else 'CREATE OR REPLACE TABLE events AS'} FROM incoming"
            )
            start += len(table)
        if not start:
            return
        # Each group keeps a row to train on. The small margin stops 15 * 0.2 from rounding up to 4.
        wanted = "$size" if size >= 1 else "ceil($size * count(*) OVER everything - 1e-9)"
        query = database.sql(
            f"""SELECT position FROM events
            WINDOW everything AS (PARTITION BY owner)
            QUALIFY row_number() OVER (PARTITION BY owner ORDER BY moment DESC, position DESC)
                <= least({wanted}, count(*) OVER everything - {int(by is not None)})""",
            params={"size": int(size) if size >= 1 else float(size)},
        )
        for table in stream(query, _BLOCK):
            yield table["position"].to_numpy()


def _group_key(name: str, column: pa.ChunkedArray) -> np.ndarray:
    values, offsets = unpack(name, column)
    if offsets is not None:
        raise ValueError(f"by= needs one value in each row, but column {name!r} holds lists.")
    return hash_values(values)
