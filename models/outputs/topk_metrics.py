"""Metrics of the k best candidates: how many are relevant, and how high they stand."""

from collections.abc import Iterable
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from martlet.models.blocks.mlp import check_count
from martlet.models.core.config import register
from martlet.models.outputs.ranked import ranked_of


class MeanAtK(keras.metrics.Metric):
    """A weighted mean over lists of length `k`, logged as `<label>_at_<k>`."""

    label: ClassVar[str]

    def __init__(self, k: int = 10, name: str | None = None, dtype: Any = None) -> None:
        self.k = check_count("k", k)
        super().__init__(name=name or f"{self.label}_at_{self.k}", dtype=dtype)
        # In double precision, so that the result does not depend on how rows are batched.
        self.sums = self.add_variable((2,), "zeros", dtype="float64", aggregation="sum", name="sums")

    def add(self, values: Any, weights: Any = None) -> None:
        """Count a value for each list."""
        values = tf.cast(values, tf.float64)
        weights = tf.ones_like(values) * (
            1 if weights is None else tf.cast(tf.reshape(weights, [-1]), tf.float64)
        )
        self.sums.assign_add(tf.stack([tf.reduce_sum(values * weights), tf.reduce_sum(weights)]))

    def result(self) -> Any:
        """Return the mean so far."""
        return tf.cast(tf.math.divide_no_nan(self.sums[0], self.sums[1]), tf.float32)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().get_config(), "k": self.k}


class TopKMetric(MeanAtK):
    """The base class. Labels are multi-hot rows over the candidates, and predictions are their scores.

    A tie counts against the relevant candidate, so a model that scores all alike gets nothing.

    Args:
        k: The length of the list.
        pre_sorted: The candidates already stand best first, so the scores are not read.
    """

    def __init__(
        self, k: int = 10, pre_sorted: bool = False, name: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__(k, name, dtype)
        self.pre_sorted = pre_sorted

    def score(self, hits: tf.Tensor, relevant: tf.Tensor) -> tf.Tensor:
        """Return each list's value, from its `(n, k)` hits and the `(n,)` numbers of relevant items."""
        raise NotImplementedError

    def update_hits(self, hits: Any, relevant: Any, weights: Any = None) -> None:
        """Count lists, given which of their places hold a relevant item, and how many such there are."""
        hits = tf.cast(hits, tf.float32)[:, : self.k]
        hits = tf.pad(hits, [[0, 0], [0, self.k - tf.shape(hits)[1]]])
        self.add(self.score(hits, tf.maximum(tf.cast(relevant, tf.float32), 1.0)), weights)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count a batch."""
        if (ranked := ranked_of(y_pred)) is not None:
            return self.update_hits(tf.one_hot(ranked.rank, self.k), tf.ones_like(ranked.rank), sample_weight)
        y_true, scores = tf.convert_to_tensor(y_true), tf.cast(y_pred, tf.float32)
        if y_true.shape.rank == 1 or (y_true.shape[-1] == 1 and scores.shape[-1] != 1):
            y_true = tf.one_hot(tf.cast(tf.reshape(y_true, [-1]), tf.int32), tf.shape(scores)[-1])
        is_relevant = tf.cast(y_true, tf.float32) > 0
        hits = is_relevant if self.pre_sorted else _hits(is_relevant, scores, self.k)
        return self.update_hits(hits, tf.math.count_nonzero(is_relevant, 1), sample_weight)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().get_config(), "pre_sorted": self.pre_sorted}

    @property
    def _places(self) -> np.ndarray:
        return np.arange(1, self.k + 1, dtype=np.float32)


def _hits(is_relevant: tf.Tensor, scores: tf.Tensor, k: int) -> tf.Tensor:
    """Place each of the best relevant candidates behind the others that score at least as much."""
    depth = tf.minimum(k, tf.shape(scores)[1])
    good = tf.math.top_k(tf.where(is_relevant, scores, -np.inf), depth).values
    others = tf.math.top_k(tf.where(is_relevant, -np.inf, scores), depth).values
    places = tf.searchsorted(-others, -good, side="right") + tf.range(depth)
    counted = tf.where((good > -np.inf) & (places < k))
    cells = tf.stack([counted[:, 0], tf.cast(tf.gather_nd(places, counted), tf.int64)], 1)
    return tf.scatter_nd(cells, tf.ones(tf.shape(cells)[0]), [tf.shape(scores, tf.int64)[0], k])


@register
class RecallAt(TopKMetric):
    """The share of the relevant items that are in the list. With one relevant item it is the hit rate.

    With `capped`, at most `k` items count as relevant, as in Merlin.
    """

    label = "recall"

    def __init__(self, k: int = 10, pre_sorted: bool = False, *, capped: bool = False, **kwargs: Any) -> None:
        super().__init__(k, pre_sorted, **kwargs)
        self.capped = capped

    def score(self, hits: tf.Tensor, relevant: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(hits, 1) / (tf.minimum(relevant, self.k) if self.capped else relevant)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().get_config(), "capped": self.capped}


@register
class PrecisionAt(TopKMetric):
    """The share of the `k` places that hold a relevant item."""

    label = "precision"

    def score(self, hits: tf.Tensor, relevant: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(hits, 1)


@register
class MRRAt(TopKMetric):
    """One over the place of the first relevant item, or 0 if the list has none."""

    label = "mrr"

    def score(self, hits: tf.Tensor, relevant: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(hits / self._places, 1)


@register
class NDCGAt(TopKMetric):
    """The sum of `1 / log2(place + 1)` over the hits, as a share of what the best list would get."""

    label = "ndcg"

    def score(self, hits: tf.Tensor, relevant: tf.Tensor) -> tf.Tensor:
        gains = 1 / np.log2(self._places + 1)
        best = tf.gather(np.cumsum(gains), tf.cast(tf.minimum(relevant, self.k), tf.int32) - 1)
        return tf.reduce_sum(hits * gains, 1) / best


@register
class AvgPrecisionAt(TopKMetric):
    """The sum of the precisions at the hits, divided by the number of relevant items or by `k` if less."""

    label = "map"

    def score(self, hits: tf.Tensor, relevant: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(hits * tf.cumsum(hits, 1) / self._places, 1) / tf.minimum(relevant, self.k)


def default_topk_metrics(k: int = 10) -> list[keras.metrics.Metric]:
    """Return new metrics of recall, MRR, NDCG, MAP and precision at `k`."""
    return [kind(k) for kind in (RecallAt, MRRAt, NDCGAt, AvgPrecisionAt, PrecisionAt)]


@register
class TopKMetricsAggregator(keras.metrics.Metric):
    """Several top-k metrics as one, each logged under its own name. A plain list does the same."""

    def __init__(self, *metrics: keras.metrics.Metric, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name or "top_k", dtype=dtype)
        self.topk_metrics = list(metrics)

    @staticmethod
    def default_metrics(top_ks: Iterable[int]) -> list[keras.metrics.Metric]:
        """Return the five usual metrics for each k."""
        return [metric for k in top_ks for metric in default_topk_metrics(k)]

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count a batch."""
        for metric in self.topk_metrics:
            metric.update_state(y_true, y_pred, sample_weight)

    def result(self) -> dict[str, Any]:
        """Return each metric's value by its name."""
        return {metric.name: metric.result() for metric in self.topk_metrics}

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().get_config(), "metrics": list(map(keras.metrics.serialize, self.topk_metrics))}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TopKMetricsAggregator":
        """Make the metric from the result of `get_config`."""
        options = dict(config)
        return cls(*map(keras.metrics.get, options.pop("metrics")), **options)
