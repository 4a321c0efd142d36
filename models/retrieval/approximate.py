"""An inverted-file index, and how much of it to read for a wanted recall."""

import bisect
import functools

import numpy as np

from martlet.models.retrieval.search import Finder, Searcher

FEWEST_CANDIDATES = 10_000  # Below this, exact search is as fast.
_SHORTLIST_FACTORS = (4, 16, 64)

Effort = tuple[int, int]  # the cells to read, and how many times the wanted number to score exactly


class ApproximateIndex:
    """Clusters the candidates, and scans four-bit codes of those in the cells nearest to a query.

    The same vectors always give the same index, so only they are saved.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        import faiss

        count, width = vectors.shape
        self.cells = int(np.sqrt(count))
        padding = "" if width % 2 == 0 else f"Pad{width + 1},"
        self._codes = faiss.index_factory(
            width, f"{padding}IVF{self.cells},PQ{(width + 1) // 2}x4fsr", faiss.METRIC_INNER_PRODUCT
        )
        sample = np.random.default_rng(0).choice(count, min(count, 64 * self.cells), replace=False)
        self._codes.train(vectors[np.sort(sample)])
        self._codes.add(vectors)
        self._index = faiss.IndexRefineFlat(self._codes, faiss.swig_ptr(vectors))

    def finder(self, effort: Effort) -> Finder:
        """Return the search that spends this effort."""
        return functools.partial(self._find, effort)

    def _find(self, effort: Effort, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        import faiss

        cells, options = faiss.SearchParametersIVF(), faiss.IndexRefineSearchParameters()
        (cells.nprobe, options.k_factor), options.base_index_params = effort, cells
        return self._index.search(queries, depth, params=options)

    def effort_for(self, searcher: Searcher, queries: np.ndarray, k: int, recall: float) -> Effort | None:
        """Return the least effort that finds this share of the queries' top k, or None if none does."""
        kth_best = searcher.exact(queries, k)[0][:, -1:]

        def reaches(effort: Effort) -> bool:
            shares = (self._find(effort, queries, k)[0] >= kth_best - 1e-6 * np.abs(kth_best)).mean(1)
            return shares.mean() - 2 * shares.std() / np.sqrt(len(shares)) >= recall  # Other queries differ.

        efforts = []
        for factor in _SHORTLIST_FACTORS:
            steps = np.unique(np.geomspace(1, self.cells / 2, 32).astype(int)).tolist()
            place = bisect.bisect_left(steps, True, key=lambda cells: reaches((cells, factor)))
            efforts += [(steps[place], factor)] if place < len(steps) else []
        # Scoring one candidate exactly costs about as much as scanning 100 codes.
        per_cell = len(searcher.vectors) / self.cells
        return min(efforts, key=lambda effort: effort[0] * per_cell + 100 * effort[1] * k, default=None)
