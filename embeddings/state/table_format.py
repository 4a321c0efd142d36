"""A table as frames: a header, chunks of records in columns, and an end mark."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from martlet.embeddings import native
from martlet.embeddings.columns import KEY_DTYPES, Columns, shapes
from martlet.embeddings.optimizers import ALGORITHMS, SLOTS
from martlet.embeddings.snapshot import Snapshot
from martlet.embeddings.state.frames import DamagedError, Pieces, header, read_header
from martlet.embeddings.table import Table

_CHUNK = struct.Struct("<II")  # kind, records
_END, _RECORDS, _RECORDS_WITHOUT_ROWS, _PENDING = range(4)
_SAVED_SETTINGS = ("dim", "seed", "step", "slot_step", "clock", "initial_accumulator")

RowSource = Callable[
    [Iterable[Columns]], Iterable[Columns]
]  # gives chunks the rows that were stored elsewhere


def table_payloads(snapshot: Snapshot, without_rows: Iterable[Columns] | None = None) -> Iterator[Pieces]:
    """`without_rows` stands for the snapshot's records where an export has taken their rows."""
    with closing(snapshot):
        yield header(
            "table",
            name=snapshot.name,
            key_dtype=snapshot.key_dtype,
            value_dtype="float32",
            algorithm=snapshot.algorithm,
            slots=SLOTS[snapshot.algorithm],
            size=snapshot.size,
            **{name: getattr(snapshot.settings, name) for name in _SAVED_SETTINGS},
        )
        for chunk in snapshot.records() if without_rows is None else without_rows:
            yield _encode(_RECORDS if without_rows is None else _RECORDS_WITHOUT_ROWS, chunk)
        for chunk in snapshot.pending():
            yield _encode(_PENDING, chunk)
        yield [_CHUNK.pack(_END, 0)]


def _encode(kind: int, chunk: Columns) -> Pieces:
    left_out = "rows" if kind == _RECORDS_WITHOUT_ROWS else None
    return [
        _CHUNK.pack(kind, len(chunk)),
        *(array for name, array in chunk.arrays().items() if name != left_out),
    ]


def _decode(payload: np.ndarray, table: Table, slot_count: int) -> tuple[int, Columns]:
    if len(payload) < _CHUNK.size:
        raise DamagedError("it is damaged: a chunk is too short")
    kind, size = _CHUNK.unpack_from(payload.data)
    arrays, at = {}, _CHUNK.size
    for name, (shape, dtype) in shapes(size, table.dim, 0 if kind == _PENDING else slot_count).items():
        if name == "rows" and kind == _RECORDS_WITHOUT_ROWS:
            continue
        end = at + math.prod(shape) * np.dtype(dtype).itemsize
        if end > len(payload) or kind > _PENDING:
            raise DamagedError("it is damaged: a chunk does not hold what it says")
        arrays[name], at = payload[at:end].view(dtype).reshape(shape), end
    return kind, Columns(**arrays, text=payload[at:] if table.key_dtype == "string" else None)


def read_table(
    payloads: Iterator[np.ndarray], like: Table | None = None, rows: RowSource | None = None
) -> Table:
    """A new table from the next frames. With `like` it is checked against that table, ready to replace it."""
    fields = read_header(payloads, "table")
    table = _empty_table(fields, like)
    slot_count = len(table.slot_names)

    def chunks() -> Iterator[Columns]:
        while True:
            kind, chunk = _decode(next(payloads), table, slot_count)
            if kind == _END:
                return
            if kind == _PENDING:
                table.put(chunk, pending=True)
            else:
                yield chunk

    for chunk in rows(chunks()) if rows else chunks():
        if chunk.rows is None or chunk.rows.shape != (len(chunk), table.dim):
            raise DamagedError("it is damaged: rows are missing")
        table.put(chunk)
    if len(table) != fields["size"]:
        raise DamagedError(
            f"it is damaged: table {table.name!r} has {len(table)} of its {fields['size']} keys"
        )
    return table


def _empty_table(fields: dict[str, Any], like: Table | None) -> Table:
    try:
        name, key_dtype, _ = fields["name"], fields["key_dtype"], fields["size"]
        settings = native.Settings(
            algorithm=ALGORITHMS.index(fields["algorithm"]),
            **{field: fields[field] for field in _SAVED_SETTINGS},
        )
        if key_dtype not in (None, *KEY_DTYPES) or fields["value_dtype"] != "float32":
            raise ValueError("unknown type")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DamagedError(f"it is damaged: a table's header is wrong ({error})") from None
    if like is not None:
        key_dtype = key_dtype or like.key_dtype
        saved, live = (name, settings.dim, key_dtype), (like.name, like.dim, like.key_dtype or key_dtype)
        if saved != live:
            describe = "table {!r} (width {}, {} keys)".format
            raise ValueError(f"it has {describe(*saved)} where the model has {describe(*live)}")
        settings.initializer = like.settings.initializer
    return Table.from_settings(settings, key_dtype, name)
