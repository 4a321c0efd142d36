"""`Table`: a handle on a native table, with NumPy in and out."""

import contextlib
import ctypes
import html
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import keras
import numpy as np
import pandas as pd

from martlet.embeddings import native, workers
from martlet.embeddings.columns import COUNT, KEY_DTYPES, SEEN, Columns, key_array, key_columns
from martlet.embeddings.initializers import native_initializer
from martlet.embeddings.limits import Limits
from martlet.embeddings.optimizers import ALGORITHMS, SLOTS
from martlet.embeddings.snapshot import Snapshot

_loading = threading.local()


class Table:
    """Rows by key, growing as training meets new keys. A `DynamicEmbedding` layer owns one.

    Keys are integers or strings, whichever come first. Results are sorted by key. With several
    workers it is this worker's shard, and `de.gather_table` gives the whole.
    """

    def __init__(
        self,
        dim: int,
        initializer: str | keras.Initializer = "uniform",
        seed: int = 0,
        key_dtype: str | None = None,
        name: str | None = None,
        limits: Limits | None = None,
    ):
        if isinstance(dim, bool) or not isinstance(dim, int | np.integer) or not 1 <= dim <= native.MOST_DIM:
            raise ValueError(f"dim must be a whole number from 1 to {native.MOST_DIM}, not {dim!r}")
        if key_dtype not in (None, *KEY_DTYPES):
            raise ValueError(f"key_dtype must be one of {KEY_DTYPES} or None, not {key_dtype!r}")
        law = native_initializer(keras.initializers.get(initializer))
        fields = (limits or Limits()).as_settings() | {"worker": workers.rank(), "workers": workers.size()}
        self._open(
            native.Settings(dim=int(dim), initializer=law, seed=seed % 2**64, **fields), key_dtype, name
        )

    @classmethod
    def from_settings(cls, settings: native.Settings, key_dtype: str | None, name: str | None) -> "Table":
        """An empty table with these native settings, as loading makes one."""
        table = cls.__new__(cls)
        table._open(settings, key_dtype, name)
        return table

    def _open(self, settings: native.Settings, key_dtype: str | None, name: str | None) -> None:
        settings.has_text = key_dtype == "string"
        handle = ctypes.c_int64()
        native.call("create", settings, handle)
        self.handle, self.dim, self.key_dtype, self.name = handle.value, settings.dim, key_dtype, name
        self.workers = settings.workers or 1  # that share its keys
        self._replacements = 0
        weakref.finalize(self, native.call, "drop", self.handle).atexit = False

    def _describe(self) -> tuple[native.Settings, int, int, int]:
        settings, size, nbytes, waiting = native.Settings(), *(ctypes.c_int64() for _ in range(3))
        native.call("describe", self.handle, settings, size, nbytes, waiting)
        return settings, size.value, nbytes.value, waiting.value

    def __len__(self) -> int:
        return self._describe()[1]

    @property
    def nbytes(self) -> int:
        """Memory in use: records with their optimizer slots, and the index."""
        return self._describe()[2]

    @property
    def settings(self) -> native.Settings:
        """A copy of the native table's settings and counters."""
        return self._describe()[0]

    @property
    def limits(self) -> Limits:
        """The rules for admitting, evicting and storing rows."""
        return Limits.of(self.settings)

    def statistics(self) -> dict[str, int]:
        """Its "rows" and "bytes", the keys "inserted" and "evicted" so far, and those "waiting" for a row."""
        settings, rows, nbytes, waiting = self._describe()
        totals = {"inserted": settings.inserted, "evicted": settings.evicted}
        return {"rows": rows, "bytes": nbytes, **totals, "waiting": waiting}

    @property
    def step(self) -> int:
        """How many updates the table has had."""
        return self.settings.step

    @property
    def slot_names(self) -> tuple[str, ...]:
        """What the optimizer keeps beside each row."""
        return SLOTS[ALGORITHMS[self.settings.algorithm]]

    @property
    def version(self) -> tuple[int, int]:
        """Differs whenever the contents do."""
        return self._replacements, self.settings.clock

    def __repr__(self) -> str:
        return f"<Table {self.name!r}: {len(self):,} keys x {self.dim}, {self.nbytes / 2**20:,.1f} MiB>"

    def _repr_html_(self) -> str:
        facts = {"keys": f"{len(self):,}", "key type": self.key_dtype, "width": self.dim, "step": self.step}
        facts |= {"slots": ", ".join(self.slot_names) or "none", "memory": f"{self.nbytes / 2**20:,.1f} MiB"}
        return f"<b>{html.escape(self.name or 'Table')}</b>{pd.DataFrame([facts]).to_html(index=False)}"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Table is saved with its layer or model: pickle or copy that, or use `table.to_df()`."
        )

    def use_key_dtype(self, key_dtype: str) -> None:
        """Settle the key type at first use, and from then on refuse the other kind."""
        if self.key_dtype is None:
            self.replace(Table.from_settings(self.settings, key_dtype, self.name))
        elif (self.key_dtype == "string") != (key_dtype == "string"):
            raise ValueError(
                f"Table {self.name!r} has {self.key_dtype} keys, but was given {key_dtype} keys."
            )

    def _columns(self, keys: np.ndarray, settle: bool = False) -> Columns:
        columns, key_dtype = key_columns(keys)
        if keys.size and (settle or self.key_dtype):
            self.use_key_dtype(key_dtype)
            if key_dtype != self.key_dtype and (columns.keys >> np.uint64(63)).any():
                raise ValueError(
                    f"keys: some are out of range for the {self.key_dtype} keys of table {self.name!r}."
                )
        return columns if self.key_dtype else Columns(np.zeros(keys.size, np.uint64))

    def _find(self, keys: Any, counters: bool) -> tuple[Columns, tuple[int, ...]]:
        keys = key_array(keys)
        columns = self._columns(keys)
        if self.workers > 1:
            native.call("count_foreign", self.handle, columns.pointers(), foreign := ctypes.c_int64())
            if foreign.value:
                raise ValueError(
                    f"keys: other workers hold some of them. Read table {self.name!r} through its layer, or "
                    "`de.gather_table`, on every worker."
                )
        if counters:
            columns.counters = np.empty((keys.size, 3), np.uint32)
        else:
            columns.rows = np.empty((keys.size, self.dim), np.float32)
        native.call("lookup", self.handle, columns.pointers())
        return columns, keys.shape

    def lookup(self, keys: Any) -> np.ndarray:
        """The keys' rows, with the default row for unknown keys. Nothing is inserted."""
        columns, shape = self._find(keys, counters=False)
        return columns.arrays()["rows"].reshape(*shape, self.dim)

    def contains(self, keys: Any) -> np.ndarray:
        """Whether each key has a row."""
        columns, shape = self._find(keys, counters=True)
        return np.reshape(columns.arrays()["counters"].any(axis=1), shape)

    def assign(self, keys: Any, rows: Any) -> None:
        """Set the rows of these keys, inserting those that are new. Optimizer slots are kept."""
        keys, rows = key_array(keys), np.ascontiguousarray(rows, np.float32)
        if rows.shape != (*keys.shape, self.dim) and (keys.size or rows.size):
            raise ValueError(
                f"rows: table {self.name!r} needs shape {(*keys.shape, self.dim)}, not {rows.shape}."
            )
        if not np.isfinite(rows).all():
            raise ValueError(f"rows: table {self.name!r} was given values that are not finite.")
        if pd.Index(keys.ravel().astype(object if keys.dtype.kind in "UST" else keys.dtype)).has_duplicates:
            raise ValueError(f"keys: table {self.name!r} was given a key twice.")
        columns = self._columns(keys, settle=True)
        columns.rows = rows.reshape(-1, self.dim)
        self.put(columns)

    def merge(self, other: "Table") -> None:
        """Take the rows of another table of this width and key type, as `assign` would."""
        if other.dim != self.dim or len({self.key_dtype, other.key_dtype} - {None}) > 1:
            raise ValueError(
                f"Table {self.name!r} has width {self.dim} and {self.key_dtype} keys, "
                f"but the other has width {other.dim} and {other.key_dtype} keys."
            )
        if other.key_dtype:
            self.use_key_dtype(other.key_dtype)
            with contextlib.closing(other.snapshot()) as snapshot:
                for chunk in snapshot.records():
                    self.put(Columns(chunk.keys, rows=chunk.rows, marks=chunk.marks, text=chunk.text))

    def remove(self, keys: Any) -> None:
        """Forget these keys, with their slots and counts. Unknown ones are passed over."""
        columns = self._columns(key_array(keys))
        native.call("remove", self.handle, columns.pointers(), 0)

    def evict(self, max_size: int, policy: str = "lru") -> int:
        """Keep the `max_size` keys seen last ("lru") or most ("lfu"), and return how many went."""
        if policy not in ("lru", "lfu") or max_size < 0:
            raise ValueError(
                f"evict needs max_size >= 0 and policy 'lru' or 'lfu', not {max_size} and {policy!r}"
            )
        max_size = (max_size + self.workers - 1 - self.settings.worker) // self.workers
        records = self.records("counters")
        order = np.argsort(records["counters"][:, SEEN if policy == "lru" else COUNT], kind="stable")
        leaving = records["keys"][order[: max(len(order) - max_size, 0)]]
        columns = self._columns(leaving)
        native.call("remove", self.handle, columns.pointers(), 1)
        return len(leaving)

    def keys(self) -> np.ndarray:
        """All keys, sorted."""
        return self.records()["keys"]

    def counts(self) -> np.ndarray:
        """How often training has seen each of `keys()`."""
        return self.records("counters")["counters"][:, COUNT]

    def to_df(self) -> pd.DataFrame:
        """The rows, indexed by key, in columns "0", "1", ..."""
        records = self.records("rows")
        index = pd.Index(records["keys"], name=self.name)
        return pd.DataFrame(records["rows"], index, [str(i) for i in range(self.dim)])

    def records(self, *columns: str) -> dict[str, np.ndarray]:
        """ "keys", and any of "rows", "slots" and "counters" (count, step last seen, change stamp)."""
        parts: dict[str, list[np.ndarray]] = {name: [] for name in ("keys", *columns)}
        with contextlib.closing(self.snapshot()) as snapshot:
            for chunk in snapshot.records():
                arrays = chunk.arrays() | {"keys": chunk.key_values(self.key_dtype)}
                for name, pieces in parts.items():
                    pieces.append(arrays[name][chunk.marks == native.KEY])
        joined = {name: np.concatenate(pieces) for name, pieces in parts.items()}
        order = np.argsort(joined["keys"])
        if self.key_dtype == "string":
            with contextlib.suppress(UnicodeDecodeError):  # Keys that are not text stay bytes.
                joined["keys"] = np.array([key.decode() for key in joined["keys"]], object)
        return {name: array[order] for name, array in joined.items()}

    def snapshot(self, changes: bool = False) -> Snapshot:
        """The table as it is now, or its `changes` since `start_delta`, to read while training goes on."""
        return Snapshot(self.handle, self.name, self.key_dtype, changes)

    def start_delta(self) -> None:
        """From now on, keep track of what changes."""
        native.call("start_delta", self.handle)

    def put(self, columns: Columns, part: int = native.RECORDS) -> None:
        """Write a chunk of one part of a snapshot. `assign` is the checked way to set rows."""
        if part in (native.RECORDS, native.PENDING) and np.shape(columns.arrays()["rows"])[1:] != (self.dim,):
            raise ValueError(f"Table {self.name!r} takes only rows of width {self.dim}.")
        native.call("put", self.handle, part, columns.pointers())

    def replace(self, other: "Table") -> None:
        """Exchange contents with `other`, at once. Traced functions see the new ones."""
        native.call("swap", self.handle, other.handle)
        self.key_dtype, other.key_dtype = other.key_dtype, self.key_dtype
        self.workers, other.workers = other.workers, self.workers
        self._replacements += 1
        getattr(_loading, "replaced", []).append((self, other))


@contextlib.contextmanager
def restored_on_failure() -> Iterator[None]:
    """Undo every `Table.replace` of this thread if the block raises."""
    outer = vars(_loading).get("replaced")
    replaced = _loading.replaced = []
    try:
        yield
    except BaseException:
        for table, old in replaced[::-1]:
            table.replace(old)
        replaced.clear()
        raise
    finally:
        del _loading.replaced
        if outer is not None:
            _loading.replaced = outer + replaced
