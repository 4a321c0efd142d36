"""Metrics of recommendations from the whole catalogue."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pyarrow as pa

from martlet.models.outputs.list_metrics import ItemCoverageAt, ListMetric, NoveltyAt
from martlet.models.outputs.topk_metrics import TopKMetric, TopKMetricsAggregator, default_topk_metrics
from martlet.models.retrieval.encoder import read_ids
from martlet.models.retrieval.exclusions import listed_positions
from martlet.models.retrieval.queries import Request, is_last
from martlet.models.schema import ColumnSchema
from martlet.models.schema.values import is_missing, one_array, unpack

_MOST_HITS = 2**22  # in memory at a time


def default_metrics(k: int, has_counts: bool) -> list[keras.metrics.Metric]:
    """Return the five metrics of relevance, coverage and, if training's counts are known, novelty."""
    return [*default_topk_metrics(k), ItemCoverageAt(k=k), *([NoveltyAt(k=k)] if has_counts else [])]


def as_metrics(metrics: Any) -> list[Any]:
    """Return one metric or a list as a flat list, and refuse those that cannot judge a list of k."""
    flat = []
    for metric in keras.tree.flatten(metrics):
        flat += metric.topk_metrics if isinstance(metric, TopKMetricsAggregator) else [metric]
    if not flat or not all(isinstance(metric, TopKMetric | ListMetric) for metric in flat):
        raise ValueError(
            f"A top-k model takes metrics such as RecallAt(10) and NoveltyAt(k=10), not {metrics!r}."
        )
    if len({metric.name for metric in flat}) < len(flat):
        raise ValueError(f"Two metrics have one name, among {[metric.name for metric in flat]}.")
    return flat


def evaluate(
    request: Request, metrics: Sequence[Any], target: ColumnSchema, by_user: bool
) -> dict[str, float]:
    """Return each metric over the request's rows, whose column `target` is, or ends in, the wanted item."""
    top, data = request.top, request.loader.dataset
    users = _codes(read_ids(data, top.user_column)) if by_user else np.arange(data.num_rows)
    is_first = np.zeros(len(users), bool)
    is_first[np.unique(users, return_index=True)[1]] = True
    of_lists = [metric for metric in metrics if isinstance(metric, ListMetric)]
    counts = top.index.counts.to_series() if of_lists else None
    for metric in metrics:
        metric.reset_state()
    for metric in of_lists:
        metric.start(request.candidates.keys, counts)

    ranks, items, done = [], [], 0
    for part in request.parts([target]):
        rows, wanted = listed_positions(request.candidates, top.index.column, part.rows[target.name])
        ids, last = unpack(target.name, part.rows[target.name])[0], is_last(rows)
        # A list's only item has no history to be predicted from.
        judged = last & ~is_missing(ids) & ((np.diff(rows, prepend=-1) == 0) | (not target.is_list))
        found = (part.positions[rows[judged]] == wanted[judged, None]) & (wanted[judged, None] >= 0)
        ranks.append(
            np.c_[users[done + rows[judged]], np.where(found.any(1), found.argmax(1), request.depth)]
        )
        items.append(ids.filter(pa.array(judged)))
        for metric in of_lists:
            metric.update_lists(part.positions[is_first[done : done + len(part.rows)]])
        done += len(part.rows)
    if not sum(map(len, ranks)):
        raise ValueError(f"No row has an item in {target.name!r} to compare the recommendations with.")

    owners, places = np.concatenate(ranks).T
    if by_user:  # An item that a user has twice is relevant once.
        codes = _codes(one_array(pa.chunked_array(items)))
        distinct = np.unique(owners * (codes.max() + 1) + codes, return_index=True)[1]
        owners, places = owners[distinct], places[distinct]
    _count_hits(
        [metric for metric in metrics if isinstance(metric, TopKMetric)], owners, places, request.depth
    )
    return {metric.name: float(metric.result()) for metric in metrics}


def _codes(ids: pa.Array) -> np.ndarray:
    """Number the distinct ids. Each missing one is taken to be someone else."""
    codes = ids.dictionary_encode().indices.fill_null(0).to_numpy().astype(np.int64)
    return np.where(is_missing(ids), len(ids) + np.arange(len(ids)), codes)


def _count_hits(metrics: Sequence[TopKMetric], owners: np.ndarray, places: np.ndarray, depth: int) -> None:
    """Give the metrics one list for each owner, with a hit at each of its places below `depth`."""
    order = np.lexsort((places, owners))
    _, starts, owners, relevant = np.unique(owners[order], True, True, True)
    # A user's rows may be different queries. Of two hits at one place, the second moves down.
    within, apart = np.arange(len(owners)) - starts[owners], owners * (depth + len(owners))
    places = np.maximum.accumulate(places[order] - within + apart) - apart + within
    size = max(1, _MOST_HITS // max([depth, *(metric.k for metric in metrics)]))
    for first in range(0, len(relevant), size):
        span = slice(*np.searchsorted(owners, [first, first + size]))
        hits = np.zeros((len(relevant[first : first + size]), depth + 1), np.float32)
        hits[owners[span] - first, places[span].clip(max=depth)] = 1
        for metric in metrics:
            metric.update_hits(hits[:, :depth], relevant[first : first + size])


class TopKValidation(keras.callbacks.Callback):
    """After each epoch, ranks the whole catalogue and logs `val_catalogue_<metric>`.

    List it before the callbacks that monitor those.

    Args:
        data: The validation rows.
        candidates: One row for each item, unless the model knows items only by id.
        every_epochs: Skip the epochs between.
        **options: For `TopKEncoder.evaluate`, such as `exclude`, `k` and `average`.

    >>> stop = keras.callbacks.EarlyStopping("val_catalogue_ndcg_at_10", mode="max", patience=3)
    >>> model.fit(train, epochs=50, callbacks=[TopKValidation(valid, exclude=train), stop])
    """

    def __init__(self, data: Any, candidates: Any = None, every_epochs: int = 1, **options: Any) -> None:
        super().__init__()
        self.data, self.candidates, self.every_epochs, self.options = data, candidates, every_epochs, options

    def on_train_begin(self, logs: Any = None) -> None:
        self._top: Any = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        from martlet.models.retrieval.top_k import TopKEncoder  # which imports this module

        if (epoch + 1) % self.every_epochs:
            return
        if self._top is None:
            self._top = TopKEncoder.from_model(self.model, self.candidates)
        else:
            self._top.refresh(self.candidates)
        results = self._top.evaluate(self.data, return_dict=True, **self.options)
        logs.update({f"val_catalogue_{name}": value for name, value in results.items()})
