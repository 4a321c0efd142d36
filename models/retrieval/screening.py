"""Exact search in a large catalogue: a pass in bfloat16 rules most out, and the rest are scored."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

_GROUP = 16  # candidates that are ruled out together, and also the groups in a section
_SECTION = _GROUP**2
_TILE, _MOST_QUERIES = 2048, 1024  # A tile's scores stay in the cache.
_FEWEST_QUERIES, _FEWEST_CANDIDATES, _CANDIDATES_PER_RESULT = 256, 50_000, 2048  # for it to pay
_MOST_MAXIMA, _MOST_RESCORED_VALUES = 2**25, 2**18  # at a time


def screening_pays(candidates: int, queries: int, depth: int) -> bool:
    """Return whether a `Screen` is likely to be faster than scoring every candidate."""
    large = candidates >= max(_FEWEST_CANDIDATES, _CANDIDATES_PER_RESULT * depth)
    return large and queries >= _FEWEST_QUERIES and multiplies_bfloat16()


@functools.cache
def multiplies_bfloat16() -> bool:
    """Return whether the CPU has instructions for it, and TensorFlow may use them."""
    limited = {"ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"} & os.environ.keys()
    allowed = not limited and os.getenv("TF_ENABLE_ONEDNN_OPTS") != "0"
    return allowed and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


class Screen:
    """Rules a group out by its best rough score. That score's error is bounded, so no result is lost."""

    def __init__(self, vectors: np.ndarray) -> None:
        self._vectors = vectors
        tiles = np.split(vectors, range(_TILE, len(vectors), _TILE))
        tiles[-1] = np.pad(tiles[-1], [(0, -len(vectors) % _SECTION), (0, 0)], "edge")
        self._tiles, lengths, moves = zip(*map(_round, tiles), strict=True)
        self._longest, self._furthest_move = (np.concatenate(sizes).max() for sizes in (lengths, moves))
        self._served = self._asked = 0

    def find(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Return scores and positions, best first. A query with too many close scores gets only -1."""
        size = np.clip(_MOST_MAXIMA * _GROUP // len(self._vectors), 64, _MOST_QUERIES)
        parts = np.array_split(queries, max(-(-len(queries) // size), min(len(queries), 2)))
        with ThreadPoolExecutor(2) as threads:  # One's NumPy fills the gaps between the other's ops.
            scores, positions = zip(*threads.map(lambda part: self._find(part, depth), parts), strict=True)
        return np.concatenate(scores), np.concatenate(positions)

    def _find(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        found = np.zeros((len(queries), depth), np.float32), np.full((len(queries), depth), -1)
        if 2 * self._served < self._asked:  # These candidates are too much alike.
            return found
        rows, scores, positions = self._score(queries, *self._open_groups(queries, depth))
        counts = np.bincount(rows, minlength=len(queries))
        served = counts >= depth
        best = np.lexsort((-scores, rows))[(np.cumsum(counts) - counts)[served, None] + np.arange(depth)]
        found[0][served], found[1][served] = scores[best], positions[best]
        self._served, self._asked = self._served + served.sum(), self._asked + queries.any(1).sum()
        return found

    def _open_groups(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return pairs of a query and a group that may hold one of its best, and a floor under those."""
        rounded, lengths, moves = _round(queries)
        with tf.device("CPU"):
            by_group = _group_maxima(self._tiles, rounded)
            by_section = _pool(tf.reshape(by_group, [1, -1, _GROUP, len(queries)]))[0, :, 0]
            by_section = tf.transpose(tf.cast(by_section, tf.float32)).numpy()
        reached = np.partition(by_section, -depth)[:, -depth]  # by at least `depth` candidates
        error = 1e-30 + 1.05 * (
            moves * self._longest
            + (lengths + moves) * self._furthest_move
            + lengths * self._longest * (queries.shape[1] + 2) * 2.0**-22  # of sums, here and in scoring
            + np.abs(reached) * 2.0**-7  # of rounding the result
        )
        least, most_open = reached - 2 * error, by_section.shape[1] // 2
        close = by_section >= least[:, None]
        rows, sections = _where(close & (close.sum(1, keepdims=True) <= most_open))
        groups = _members(sections)
        with tf.device("CPU"):
            maxima = tf.gather(tf.reshape(by_group, [-1]), groups * len(queries) + rows[:, None])
            pairs, members = _where(tf.cast(maxima, tf.float32).numpy() >= least[rows, None])
        few = np.bincount(rows[pairs])[rows[pairs]] <= most_open
        return rows[pairs[few]], groups[pairs[few], members[few]], reached - error

    def _score(
        self, queries: np.ndarray, rows: np.ndarray, groups: np.ndarray, floors: np.ndarray
    ) -> list[np.ndarray]:
        """Return the query, score and position of each of the groups' members that reaches its floor."""
        kept, step = [], max(1, _MOST_RESCORED_VALUES // (_GROUP * queries.shape[1]))
        for first in range(0, len(rows) + 1, step):
            row, positions = rows[first : first + step], _members(groups[first : first + step])
            scores = (self._vectors.take(positions, 0, mode="clip") @ queries[row, :, None])[..., 0]
            pairs, members = _where((scores >= floors[row, None]) & (positions < len(self._vectors)))
            kept.append((row[pairs], scores[pairs, members], positions[pairs, members]))
        return [np.concatenate(parts) for parts in zip(*kept, strict=True)]


def _round(vectors: np.ndarray) -> tuple[tf.Tensor, np.ndarray, np.ndarray]:
    """Return the vectors in bfloat16, their lengths, and how far the rounding moves each."""
    with tf.device("CPU"):
        rounded = tf.cast(vectors, tf.bfloat16)
        moves = tf.cast(rounded, tf.float32).numpy() - vectors
    lengths, moves = (np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64)) for x in (vectors, moves))
    return rounded, lengths, moves


def _group_maxima(tiles: tuple[tf.Tensor, ...], queries: tf.Tensor) -> tf.Tensor:
    """Return each group's best product with each query, as `(1, groups, 1, queries)`.

    Raw ops, because the wrappers' Python would take a third of the time.
    """
    columns, shape = tf.transpose(queries), tf.constant([1, -1, _GROUP, len(queries)])
    products = (tf.raw_ops.MatMul(a=tile, b=columns) for tile in tiles)
    return tf.concat([_pool(tf.raw_ops.Reshape(tensor=scores, shape=shape)) for scores in products], 1)


def _pool(grouped: tf.Tensor) -> tf.Tensor:
    """The same as `reduce_max` over axis 2, in a fraction of its time."""
    window = [1, 1, _GROUP, 1]
    return tf.raw_ops.MaxPool(input=grouped, ksize=window, strides=window, padding="VALID")


def _members(groups: np.ndarray) -> np.ndarray:
    return groups[:, None] * _GROUP + np.arange(_GROUP)


def _where(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same as `np.nonzero`, which is slow in two dimensions."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])
