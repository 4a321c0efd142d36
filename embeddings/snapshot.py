"""A table as it was at one moment, read piece by piece while training goes on."""

import ctypes
import math
import weakref
from collections.abc import Iterator

import numpy as np

from martlet.embeddings import native, progress
from martlet.embeddings.columns import Columns
from martlet.embeddings.optimizers import ALGORITHMS, SLOTS


def part_shapes(part: int, size: int, settings: native.Settings) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and type of each column of a part but the text, in the order of `Columns.arrays`."""
    if part in (native.REMOVED, native.WAITING_REMOVED):
        return {"keys": ((size,), "<u8")}
    algorithm, dim = ALGORITHMS[settings.algorithm], 1 if part == native.WAITING else settings.dim
    slots = len(SLOTS[algorithm]) if part == native.RECORDS else 0
    return {
        "keys": ((size,), "<u8"),
        "counters": ((size, 3), "<u4"),
        "rows": ((size, dim), "<f4"),
        "slots": ((size, slots, 1 if algorithm == "rowwise_adagrad" else dim), "<f4"),
        "marks": ((size,), "u1"),
    }


class Snapshot:
    """Opening one copies nothing: the table hands over a record only when it is about to change it.

    It can be read once. Until then it holds the old copy of each record that has changed.
    With `changes`, it has only what has changed since `Table.start_delta`, if that was called.
    """

    def __init__(self, handle: int, name: str | None, key_dtype: str | None, changes: bool = False):
        self.name, self.key_dtype, self.settings = name, key_dtype, native.Settings()
        address, size, since = ctypes.c_int64(), ctypes.c_int64(), ctypes.c_int64()
        native.call("snapshot_open", handle, int(changes), address, self.settings, size, since)
        self._address, self.size, self.changes_only = address.value, size.value, bool(since.value)
        self.close = weakref.finalize(self, native.call, "snapshot_close", self._address)
        self.close.atexit = False  # A background writer may still be reading.
        self.algorithm = ALGORITHMS[self.settings.algorithm]

    def records(self) -> Iterator[Columns]:
        """Every record, the default and missing ones included. Each item overwrites the one before."""
        return self.read(native.RECORDS)

    def read(self, part: int) -> Iterator[Columns]:
        """The records, the accumulated gradients (as rows), the keys that wait, or those removed."""
        specs = part_shapes(part, 1, self.settings).values()
        record_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in specs)
        has_text = self.key_dtype == "string" and part not in (native.WAITING, native.WAITING_REMOVED)
        # Small enough to stay in the cache, and to fit the shards of a sharded weights file.
        chunk_bytes = int(np.clip(self.size * record_bytes // 128, 1 << 16, 1 << 22))
        shapes = part_shapes(part, chunk_bytes // record_bytes + 1, self.settings)
        buffer = Columns(**{name: np.empty(*spec) for name, spec in shapes.items()})
        while True:
            if not self.close.alive:
                raise ValueError("This snapshot is closed.")
            pointers = buffer.pointers()
            native.call("snapshot_read", self._address, part, pointers)
            if not pointers.size:
                return
            if part == native.RECORDS:
                progress.advance(pointers.size, "keys")
            yield buffer.filled(pointers, has_text)
