"""A table as it was at one moment, read piece by piece while training goes on."""

import ctypes
import weakref
from collections.abc import Iterator

import numpy as np

from martlet.embeddings import native
from martlet.embeddings.columns import Columns, empty_columns
from martlet.embeddings.optimizers import ALGORITHMS, SLOTS


class Snapshot:
    """Opening one copies nothing: the table hands over a record only when it is about to change it.

    It can be read once. Until then it holds the old copy of each record that has changed.
    """

    def __init__(self, handle: int, name: str | None, key_dtype: str | None):
        self.name, self.key_dtype, self.settings = name, key_dtype, native.Settings()
        address, size = ctypes.c_int64(), ctypes.c_int64()
        native.call("snapshot_open", handle, address, self.settings, size)
        self._address, self.size = address.value, size.value
        self.close = weakref.finalize(self, native.call, "snapshot_close", self._address)
        self.close.atexit = False  # A background writer may still be reading.
        self.algorithm = ALGORITHMS[self.settings.algorithm]

    def records(self) -> Iterator[Columns]:
        """Every record, the default and missing ones included. Each item overwrites the one before."""
        return self._read(pending=False, slot_count=len(SLOTS[self.algorithm]))

    def pending(self) -> Iterator[Columns]:
        """Gradients that have accumulated towards the next update, in the place of rows."""
        return self._read(pending=True, slot_count=0)

    def _read(self, pending: bool, slot_count: int) -> Iterator[Columns]:
        record_bytes = 21 + 4 * self.settings.dim * (1 + slot_count)
        # Small enough to stay in the cache, and to fit the shards of a sharded weights file.
        chunk_bytes = int(np.clip(self.size * record_bytes // 128, 1 << 16, 1 << 22))
        buffer = empty_columns(chunk_bytes // record_bytes + 1, self.settings.dim, slot_count)
        while True:
            if not self.close.alive:
                raise ValueError("This snapshot is closed.")
            pointers = buffer.pointers()
            native.call("snapshot_read", self._address, int(pending), pointers)
            if not pointers.size:
                return
            yield buffer.filled(pointers, self.key_dtype == "string")
