"""Summaries of a stream of rows, in bounded memory. The same rows give the same summary, however batched."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.schema.values import (
    element_type,
    inexact_id,
    is_missing,
    is_text,
    to_floats,
    unpack,
)

SKETCH_SIZE = 2**16  # distinct counts are exact below this, and within about 1% above
MAX_CLASSES = 100_000
BINS = 32
_HEAVY_KURTOSIS = 6  # twice a normal distribution's


def mix(numbers: np.ndarray) -> np.ndarray:
    """Return well-spread 64-bit hashes of integers."""
    return pd.util.hash_array(numbers.astype(np.uint64, copy=False) + np.uint64(0x9E3779B97F4A7C15))


def hash_values(values: pa.Array) -> np.ndarray:
    """Return a hash of each of `unpack`'s values, and 0 where it is missing."""
    if values.null_count == len(values):
        return np.zeros(len(values), np.uint64)
    if is_text(values.type):
        coded = values.dictionary_encode()
        words = coded.dictionary.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        hashes = pd.util.hash_array(words, categorize=False)[coded.indices.fill_null(0).to_numpy()]
    elif pa.types.is_integer(values.type):
        hashes = mix(values.fill_null(0).to_numpy())
    else:
        hashes = mix((to_floats(values) + 0.0).view(np.uint64))  # adding zero turns -0.0 into 0.0
    hashes[is_missing(values)] = 0
    return hashes


def signed_log(numbers: np.ndarray) -> np.ndarray:
    """Compress both tails: `sign(x) * log1p(|x|)`."""
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


class Moments:
    """The mean, deviation and kurtosis of a stream of numbers."""

    def __init__(self) -> None:
        self._origin = 0.0  # sums are taken about a typical value, so that they do not cancel
        self._sums = np.zeros(5)

    def add(self, numbers: np.ndarray) -> None:
        if not self._sums[0] and numbers.size:
            self._origin = float(numbers.mean())
        first = numbers - self._origin
        second = first * first
        self._sums += numbers.size, first.sum(), second.sum(), (second * first).sum(), (second**2).sum()

    def result(self) -> tuple[float, float, float]:
        _, m1, m2, m3, m4 = self._sums / max(self._sums[0], 1)
        variance = m2 - m1**2
        if variance <= (1e-7 * (self._origin + m1)) ** 2 + 1e-60:  # constant, as far as float32 can tell
            return self._origin + m1, 1.0, 0.0
        kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / variance**2
        return self._origin + m1, variance**0.5, kurtosis


class ColumnSummary:
    """All that inference needs to know of one column."""

    def __init__(self, name: str, keep_classes: bool) -> None:
        self.name = name
        self.type = pa.null()  # of `unpack`'s values
        self.is_time = self.is_list = self.has_missing = self.has_infinity = False
        self.count = 0  # of values that are present
        self.low, self.high = np.inf, -np.inf
        self.lengths = (np.inf, 0)  # the least and greatest, of lists that are present
        self.inexact: str | None = None  # why the floats are not ids
        self.classes: set | None = set() if keep_classes else None
        self._smallest_hashes = np.zeros(0, np.uint64)
        self._raw, self._logged = Moments(), Moments()
        self._samples: list[pa.Array] = []
        self.sampled_empty = np.zeros(0, bool)  # for each sampled row of lists, whether it has no value

    def add(self, column: pa.ChunkedArray, sampled: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Take in a batch, and keep its rows `sampled`. Return a hash of each row, and a list's offsets."""
        values, offsets = unpack(self.name, column)
        hashes = hash_values(values)
        present = values if hashes.all() else values.filter(pa.array(hashes != 0))
        self.has_missing |= len(present) < len(values)
        self.is_time |= pa.types.is_temporal(element_type(column.type))
        if self.type == pa.null() or len(present):
            self.type = values.type
        if len(present):
            self._add_values(present, hashes[hashes != 0])
        empty = np.ones(len(sampled), bool) if offsets is None else np.diff(offsets)[sampled] == 0
        self.sampled_empty = np.append(self.sampled_empty, empty)
        if offsets is None:
            self._samples.append(values.take(sampled))
            return hashes, None

        self.is_list = True
        lengths = np.diff(offsets)
        if (given := lengths[column.is_valid().to_numpy()]).size:
            self.lengths = min(self.lengths[0], int(given.min())), max(self.lengths[1], int(given.max()))
        if len(values):
            self._samples.append(values.take(mix(sampled) % np.uint64(len(values))))
        positions = np.arange(len(values)) - np.repeat(offsets[:-1], lengths)
        totals = np.append(np.uint64(0), np.cumsum(mix(hashes + positions.astype(np.uint64))))
        return np.diff(totals[offsets]), offsets

    def _add_values(self, values: pa.Array, hashes: np.ndarray) -> None:
        self.count += len(values)
        if len(self._smallest_hashes) == SKETCH_SIZE:
            hashes = hashes[hashes < self._smallest_hashes[-1]]
        self._smallest_hashes = np.sort(pd.unique(np.append(self._smallest_hashes, hashes)))[
            :SKETCH_SIZE
        ].copy()
        if self.classes is not None:
            self.classes.update(pc.unique(values).to_pylist())
            if len(self.classes) > MAX_CLASSES:
                self.classes = None
        if is_text(values.type):
            return
        if pa.types.is_floating(values.type):
            self.inexact = self.inexact or inexact_id(values)
        numbers = to_floats(values)
        self.low, self.high = min(self.low, numbers.min()), max(self.high, numbers.max())
        self.has_infinity = max(-self.low, self.high) > float(np.finfo(np.float32).max)
        if not self.has_infinity:
            self._raw.add(numbers)
            self._logged.add(signed_log(numbers))

    @property
    def distinct(self) -> int:
        """The number of distinct values, estimated from how small the smallest hashes are."""
        if len(self._smallest_hashes) < SKETCH_SIZE:
            return len(self._smallest_hashes)
        return min(self.count, round((SKETCH_SIZE - 1) * 2.0**64 / float(self._smallest_hashes[-1])))

    @property
    def sample(self) -> pa.Array:
        """The sampled rows, which line up between columns; for a list column, some of its elements."""
        return pa.concat_arrays([pa.array([], self.type), *(part.cast(self.type) for part in self._samples)])

    def scaling(self) -> dict:
        """Return how a model standardises the numbers: through a logarithm if that tames heavy tails."""
        raw, logged = self._raw.result(), self._logged.result()
        log = bool(raw[2] > _HEAVY_KURTOSIS and 0 < logged[2] < 0.8 * raw[2])
        mean, std, _ = logged if log else raw
        return {"log": log, "mean": float(np.float32(mean)), "std": float(np.float32(std))}

    def quantiles(self) -> list[float]:
        """Return the boundaries of up to `BINS` bins of similar weight, each halfway between two values."""
        numbers = to_floats(self.sample)
        values, counts = np.unique(numbers[~np.isnan(numbers)].astype(np.float32), return_counts=True)
        cuts = np.arange(len(values) - 1)
        if len(values) > BINS:
            # A common value, such as zero, gets one bin and leaves the others to the rest.
            weights = counts.astype(float)
            for _ in range(BINS):
                weights = np.minimum(weights, weights.sum() / BINS)
            shares = np.cumsum(weights) / weights.sum()
            cuts = np.minimum(np.searchsorted(shares, np.arange(1, BINS) / BINS - 1e-9), len(values) - 2)
        return np.unique(values[cuts] / 2 + values[cuts + 1] / 2).tolist()


class ConstantColumns:
    """Finds the columns that have one value for each id, by following up to `SKETCH_SIZE` of the ids."""

    def __init__(self, id_name: str, candidates: list[str]) -> None:
        self._id_name = id_name
        self._ids = np.zeros(0, np.uint64)
        self._values = dict.fromkeys(candidates, self._ids)
        self.repeats = 0  # rows whose id came before: without any, there is no evidence

    def add(self, hashes: dict[str, np.ndarray]) -> None:
        if not self._values:
            return
        ids = hashes[self._id_name]
        followed = ids != 0
        if len(self._ids) == SKETCH_SIZE:
            followed &= ids <= self._ids[-1]
        ids, first, group = np.unique(
            np.append(self._ids, ids[followed]), return_index=True, return_inverse=True
        )
        self.repeats += len(group) - len(ids)
        self._ids = ids[:SKETCH_SIZE]
        for name, known in list(self._values.items()):
            values = np.append(known, hashes[name][followed])
            if np.array_equal(values[first][group], values):
                self._values[name] = values[first[:SKETCH_SIZE]]
            else:
                del self._values[name]

    def __contains__(self, name: str) -> bool:
        return self.repeats > 0 and name in self._values
