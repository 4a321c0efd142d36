"""The best candidates for query vectors, with exclusions, and with ties broken by position."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from martlet.models.retrieval.screening import Screen, screening_pays

# From queries and a depth to the scores and positions of that many candidates, best first; -1 for none.
Finder = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

_SPARE = 4  # candidates beyond the k-th, which show whether rounding could have decided its place
_MOST_VALUES = 2**23  # in any one array


class Lists(NamedTuple):
    """A list of candidates' positions for each query."""

    positions: np.ndarray
    lengths: np.ndarray

    @classmethod
    def empty(cls, count: int) -> "Lists":
        """Return `count` empty lists."""
        return cls(np.zeros(0, np.int64), np.zeros(count, np.int64))

    @classmethod
    def of_pairs(cls, rows: np.ndarray, positions: np.ndarray, count: int) -> "Lists":
        """Return `count` sorted lists without repeats. Pairs with a negative number are left out."""
        known = (rows >= 0) & (positions >= 0)
        width = positions.max(initial=0) + 1
        rows, positions = np.divmod(_distinct(rows[known].astype(np.int64) * width + positions[known]), width)
        return cls(positions, np.bincount(rows, minlength=count))

    @property
    def rows(self) -> np.ndarray:
        """The list that each position is in."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def take(self, rows: np.ndarray, starts: np.ndarray | None = None) -> "Lists":
        """Return these lists, and an empty one for -1. Giving each list's start saves finding it."""
        starts = np.cumsum(self.lengths) - self.lengths if starts is None else starts
        lengths = np.where(rows >= 0, self.lengths[rows], 0)
        shifts = np.repeat(starts[rows] - np.cumsum(lengths) + lengths, lengths)
        return Lists(self.positions[shifts + np.arange(len(shifts))], lengths)

    def joined(self, other: "Lists") -> "Lists":
        """Return the union of each list with that of `other`."""
        rows, positions = np.r_[self.rows, other.rows], np.r_[self.positions, other.positions]
        return Lists.of_pairs(rows, positions, len(self.lengths))

    def contain(self, positions: np.ndarray) -> np.ndarray:
        """Return whether each of a matrix of positions is in its row's list."""
        if not len(self.positions):
            return np.zeros(positions.shape, bool)
        width = max(positions.max(initial=0), self.positions.max()) + 2
        listed, asked = (
            self.rows * width + self.positions,
            np.arange(len(positions))[:, None] * width + positions,
        )
        return listed[np.searchsorted(listed, asked).clip(max=len(listed) - 1)] == asked


def _distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)
    return values[np.r_[True, values[1:] != values[:-1]][: len(values)]]


class Searcher:
    """Searches a matrix of candidates by inner product.

    faiss or a `Screen` makes a shortlist, which is scored again in double precision. So an exact result is
    the same whichever queries share a batch, though products round differently for different batch sizes.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = np.ascontiguousarray(vectors, np.float32)
        self._longest = np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors).max(initial=0))

    def search(
        self, queries: np.ndarray, k: int, excluded: Lists, approximate: Finder | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `(n, k)` scores and positions. Where candidates run out, they are -inf and -1."""
        queries = np.ascontiguousarray(queries, np.float32)
        if not np.isfinite(queries).all():
            raise ValueError("The query tower gave vectors that are not finite.")
        total, width = self.vectors.shape
        scores, positions = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1)
        depths = np.minimum(k + _SPARE + excluded.lengths, total)
        # Queries with about as many exclusions are searched together, so that one long list slows no other.
        levels = np.log2(depths.clip(min=32)).astype(int) // 2
        for level in np.unique(levels) if total and k else ():
            group = np.flatnonzero(levels == level)
            depth = int(depths[group].max())
            size = max(1, _MOST_VALUES // max(depth, (k + _SPARE) * width))
            for rows in np.split(group, range(size, len(group), size)):
                scores[rows], positions[rows] = self._search(
                    queries[rows], k, depth, excluded.take(rows), approximate
                )
        return scores, positions

    def exact(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the best candidates in single precision, with ties in any order."""
        import faiss  # Loading it takes a while, and only searching needs it.

        if not screening_pays(len(self.vectors), len(queries), depth):
            return faiss.knn(queries, self.vectors, depth, faiss.METRIC_INNER_PRODUCT)
        scores, positions = self._screen.find(queries, depth)
        if (left := positions[:, 0] < 0).any():
            scores[left], positions[left] = faiss.knn(
                queries[left], self.vectors, depth, faiss.METRIC_INNER_PRODUCT
            )
        return scores, positions

    @cached_property
    def _screen(self) -> Screen:
        return Screen(self.vectors)

    def _search(self, queries: np.ndarray, k: int, depth: int, excluded: Lists, approximate: Any) -> Any:
        rough, found = (approximate or self.exact)(queries, depth)
        scores, positions = self._best(queries, found, k, excluded)
        if approximate:  # The cells that it looked in may have held too few.
            again = (positions >= 0).sum(1) < np.minimum(k, len(self.vectors) - excluded.lengths)
            rows = np.flatnonzero(again)
            if len(rows):
                scores[rows], positions[rows] = self._search(
                    queries[rows], k, depth, excluded.take(rows), None
                )
            return scores, positions
        # The last candidate that was scored again bounds all that were not.
        allowed = (found >= 0) & ~excluded.contain(found)
        last = (np.cumsum(allowed, 1) < k + _SPARE).sum(1)
        complete = (last >= depth - 1) & (depth == len(self.vectors))
        bound = np.take_along_axis(rough, last.clip(max=depth - 1)[:, None], 1)[:, 0] + self._error(queries)
        rows = np.flatnonzero(~complete & (bound >= scores[:, -1]))
        if len(rows):
            distinct, which = np.unique(
                queries[rows], axis=0, return_inverse=True
            )  # Unknown users are alike.
            found = np.stack([self._settle(query, depth) for query in distinct])[which.reshape(-1)]
            scores[rows], positions[rows] = self._best(queries[rows], found, k, excluded.take(rows))
        return scores, positions

    def _best(self, queries: np.ndarray, found: np.ndarray, k: int, excluded: Lists) -> Any:
        """Return the k best of each row of `found` that are not excluded."""
        found = np.where(excluded.contain(found), -1, found)
        if found.shape[1] > k + _SPARE:
            found = np.take_along_axis(found, np.argsort(found < 0, 1, kind="stable")[:, : k + _SPARE], 1)
        found = np.pad(found, [(0, 0), (0, max(k - found.shape[1], 0))], constant_values=-1)
        scores = np.where(found >= 0, self._precise(queries[:, None], found), -np.inf)
        order = np.lexsort((found, -scores))[:, :k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(found, order, 1)

    def _settle(self, query: np.ndarray, depth: int) -> np.ndarray:
        """Return the best candidates of a query for which many score about the same."""
        if not query.any():
            return np.arange(depth)
        rough = self.vectors @ query
        close = np.flatnonzero(rough >= np.partition(rough, -depth)[-depth] - 2 * self._error(query))
        return close[np.argsort(-self._precise(query, close), kind="stable")[:depth]]

    def _precise(self, queries: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.einsum("...j,...j->...", queries, self.vectors[positions], dtype=np.float64).astype(
            np.float32
        )

    def _error(self, queries: np.ndarray) -> np.ndarray:
        """Return the most by which a product in single precision can be off."""
        return np.linalg.norm(queries, axis=-1) * self._longest * (self.vectors.shape[1] + 2) * 2.0**-24
