"""A table as frames: a header, chunks of records in columns, and an end mark."""

import dataclasses
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from martlet.embeddings import native
from martlet.embeddings.columns import KEY_DTYPES, VALUE_DTYPES, Columns
from martlet.embeddings.limits import Limits
from martlet.embeddings.optimizers import ALGORITHMS, SLOTS
from martlet.embeddings.snapshot import Snapshot, part_shapes
from martlet.embeddings.state.frames import DamagedError, Pieces, header, read_header
from martlet.embeddings.table import Table

_CHUNK = struct.Struct("<II")  # kind, records
_END, _RECORDS_WITHOUT_ROWS = 0, 2
_KINDS = {
    native.RECORDS: 1,
    native.PENDING: 3,
    native.WAITING: 4,
    native.REMOVED: 5,
    native.WAITING_REMOVED: 6,
}
_PARTS = {kind: part for part, kind in _KINDS.items()} | {_RECORDS_WITHOUT_ROWS: native.RECORDS}
_SAVED_SETTINGS = ("dim", "seed", "step", "slot_step", "clock", "initial_accumulator", "inserted", "evicted")

# Gives chunks the rows that were stored elsewhere.
RowSource = Callable[[Iterable[Columns]], Iterable[Columns]]


def table_payloads(snapshot: Snapshot, without_rows: Iterable[Columns] | None = None) -> Iterator[Pieces]:
    """`without_rows` stands for the snapshot's records where an export has taken their rows."""
    limits = Limits.of(snapshot.settings)
    with closing(snapshot):
        yield header(
            "table",
            name=snapshot.name,
            key_dtype=snapshot.key_dtype,
            algorithm=snapshot.algorithm,
            slots=SLOTS[snapshot.algorithm],
            size=snapshot.size,
            changes_only=snapshot.changes_only,
            workers=snapshot.settings.workers or 1,
            **dataclasses.asdict(limits),
            **{name: getattr(snapshot.settings, name) for name in _SAVED_SETTINGS},
        )
        for part in (native.REMOVED, native.WAITING_REMOVED, native.RECORDS, native.PENDING, native.WAITING):
            if part == native.RECORDS and without_rows is not None:
                for chunk in without_rows:
                    yield _encode(_RECORDS_WITHOUT_ROWS, dataclasses.replace(chunk, rows=None))
                continue
            for chunk in snapshot.read(part):
                if part == native.RECORDS:
                    chunk.rows = chunk.arrays()["rows"].astype(VALUE_DTYPES[limits.value_dtype], copy=False)
                yield _encode(_KINDS[part], chunk)
        yield [_CHUNK.pack(_END, 0)]


def _encode(kind: int, chunk: Columns) -> Pieces:
    return [_CHUNK.pack(kind, len(chunk)), *chunk.arrays().values()]


class SavedTable:
    """A table, or one worker's shard of it, that is being read: first its header, then its chunks."""

    def __init__(self, payloads: Iterator[np.ndarray], like: Table | None = None):
        self._payloads, fields = payloads, read_header(payloads, "table")
        try:
            self.name, self.key_dtype, self.size = fields["name"], fields["key_dtype"], int(fields["size"])
            self.changes_only, self.workers = bool(fields["changes_only"]), fields["workers"]
            self.limits = Limits(**{field.name: fields[field.name] for field in dataclasses.fields(Limits)})
            self.settings = native.Settings(
                algorithm=ALGORITHMS.index(fields["algorithm"]),
                **(like.limits if like is not None else self.limits).as_settings(),
                **{field: fields[field] for field in _SAVED_SETTINGS},
            )
            if self.key_dtype not in (None, *KEY_DTYPES):
                raise ValueError("unknown type")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise DamagedError(f"it is damaged: a table's header is wrong ({error})") from None
        if like is not None:
            self._fit(like)

    def _fit(self, like: Table) -> None:
        self.key_dtype = self.key_dtype or like.key_dtype
        saved = self.name, self.settings.dim, self.key_dtype, self.limits.value_dtype
        live = like.name, like.dim, like.key_dtype or self.key_dtype, like.limits.value_dtype
        if saved != live:
            describe = "table {!r} (width {}, {} keys, {} rows)".format
            raise ValueError(f"it has {describe(*saved)} where the model has {describe(*live)}")
        own = like.settings
        self.settings.initializer, self.settings.worker = own.initializer, own.worker
        self.settings.workers = own.workers

    def chunks(self) -> Iterator[tuple[int, Columns]]:
        """Each chunk, with the part of the table that it belongs to."""
        while True:
            payload = next(self._payloads)
            if len(payload) < _CHUNK.size:
                raise DamagedError("it is damaged: a chunk is too short")
            kind, size = _CHUNK.unpack_from(payload.data)
            if kind == _END:
                return
            if kind not in _PARTS:
                raise DamagedError("it is damaged: a chunk is of no known kind")
            yield _PARTS[kind], self._decode(payload, kind, size)

    def _decode(self, payload: np.ndarray, kind: int, size: int) -> Columns:
        part, at = _PARTS[kind], _CHUNK.size
        arrays: dict[str, Any] = {}
        for name, (shape, dtype) in part_shapes(part, size, self.settings).items():
            if name == "rows" and kind == _RECORDS_WITHOUT_ROWS:
                continue
            stored = (
                VALUE_DTYPES[self.limits.value_dtype] if (name, part) == ("rows", native.RECORDS) else dtype
            )
            end = at + math.prod(shape) * np.dtype(stored).itemsize
            if end > len(payload):
                raise DamagedError("it is damaged: a chunk does not hold what it says")
            arrays[name], at = np.require(payload[at:end].view(stored).reshape(shape), dtype, "A"), end
        has_text = self.key_dtype == "string" and part not in (native.WAITING, native.WAITING_REMOVED)
        return Columns(**arrays, text=payload[at:] if has_text else None)


def joined_settings(shards: Sequence[SavedTable]) -> native.Settings:
    """Settings for the table that takes these shards. Shared out anew, totals go to the first worker."""
    settings = native.Settings.from_buffer_copy(shards[0].settings)
    counts = settings.worker == 0 or shards[0].workers == settings.workers
    for name in ("inserted", "evicted"):
        setattr(settings, name, counts * sum(getattr(s.settings, name) for s in shards))
    return settings


def joined_chunks(shards: Sequence[SavedTable]) -> Iterator[tuple[int, Columns]]:
    for number, shard in enumerate(shards):
        keys = 0
        for part, chunk in shard.chunks():
            if part == native.RECORDS:
                keys += int(np.count_nonzero(chunk.marks == native.KEY))
            if part == native.PENDING and number:  # Each shard has all of the default row's gradient.
                arrays = chunk.arrays()
                chunk.rows = np.where((arrays["marks"] == native.DEFAULT)[:, None], 0, arrays["rows"])
            yield part, chunk
        if keys != shard.size and not shard.changes_only:
            raise DamagedError(f"it is damaged: table {shard.name!r} has {keys} of its {shard.size} keys")


def read_table(
    payloads: Iterator[np.ndarray],
    like: Table | None = None,
    rows: RowSource | None = None,
    more_shards: Sequence[Iterator[np.ndarray]] = (),
) -> Table:
    """A new table from the next frames. With `like` it is checked against that table, ready to replace it."""
    return build_table([SavedTable(shard, like) for shard in (payloads, *more_shards)], rows)


def build_table(shards: Sequence[SavedTable], rows: RowSource | None = None) -> Table:
    first = shards[0]
    if first.changes_only:
        raise ValueError("it is a delta. Load the save that it follows, and then use `load_delta`")
    table = Table.from_settings(joined_settings(shards), first.key_dtype, first.name)

    def records() -> Iterator[Columns]:
        for part, chunk in joined_chunks(shards):
            if part == native.RECORDS:
                yield chunk
            else:
                table.put(chunk, part)

    for chunk in rows(records()) if rows else records():
        if chunk.rows is None or chunk.rows.shape != (len(chunk), table.dim):
            raise DamagedError("it is damaged: rows are missing")
        table.put(chunk)
    if table.workers == 1 and len(table) != sum(shard.size for shard in shards):
        raise DamagedError(f"it is damaged: table {table.name!r} has a key twice")
    return table
