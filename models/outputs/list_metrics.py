"""Metrics of what is recommended, whether or not it is relevant: how much of the catalogue, and how rare."""

from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from martlet.models.core.config import register
from martlet.models.outputs.counts import as_frequencies
from martlet.models.outputs.ranked import ranked_of
from martlet.models.outputs.topk_metrics import MeanAtK


class ListMetric(MeanAtK):
    """The base class. Use it with a top-k model, or with a head whose columns are the ids 0, 1, ..."""

    def start(self, keys: np.ndarray, counts: pd.Series) -> None:
        """Take the candidates' ids, and how often training saw each, before lists of them are counted."""
        raise NotImplementedError

    def update_lists(self, lists: np.ndarray) -> None:
        """Count `(n, k)` positions among the candidates, with -1 for an empty place."""
        raise NotImplementedError

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count the best columns of a batch of scores."""
        scores = tf.cast(y_pred, tf.float32)
        width = scores.shape[-1]
        if ranked_of(y_pred) is not None or width is None:
            raise ValueError(f"{self.name} needs the whole catalogue: compile `to_top_k_encoder()` with it.")
        lists = tf.math.top_k(scores, min(self.k, width)).indices
        if sample_weight is not None:
            lists = tf.boolean_mask(lists, tf.reshape(sample_weight, [-1]) > 0)

        def update(lists: tf.Tensor) -> None:
            if not self.sums[1]:
                self.start(np.arange(width), pd.Series([], dtype=float))
            self.update_lists(lists.numpy())

        tf.py_function(update, [lists], [])


@register
class ItemCoverageAt(ListMetric):
    """The share of the catalogue that is in anyone's list. Its size is `num_unique_items`, if given."""

    label = "item_coverage"

    def __init__(self, num_unique_items: int | None = None, k: int = 5, **kwargs: Any) -> None:
        super().__init__(k, **kwargs)
        self.num_unique_items = num_unique_items

    def start(self, keys: np.ndarray, counts: pd.Series) -> None:
        self._listed = np.zeros(len(keys), bool)

    def update_lists(self, lists: np.ndarray) -> None:
        lists = lists[:, : self.k]
        self._listed[lists[lists >= 0]] = True
        self.sums.assign(np.array([self._listed.sum(), self.num_unique_items or len(self._listed)], float))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().get_config(), "num_unique_items": self.num_unique_items}


@register
class PopularityBiasAt(ListMetric):
    """The mean, over all places of all lists, of the item's share of the training rows.

    Args:
        item_freq_probs: Counts or shares by id: a dict, a Series, or an array for the ids 0, 1, ... A top-k
            model brings its own. An item that has none is taken to be as rare as the rarest.
        k: The length of the lists.
    """

    label = "popularity_bias"

    def __init__(self, item_freq_probs: Any = None, k: int = 10, **kwargs: Any) -> None:
        super().__init__(k, **kwargs)
        self.frequencies = None if item_freq_probs is None else as_frequencies(item_freq_probs)

    def of_shares(self, shares: np.ndarray) -> np.ndarray:
        """Return the value of an item with each share."""
        return shares

    def start(self, keys: np.ndarray, counts: pd.Series) -> None:
        known = counts if self.frequencies is None else self.frequencies
        known = known[known > 0]
        if known.empty:
            raise ValueError(
                f"{self.name} needs `item_freq_probs`: these candidates have no training counts."
            )
        self._values = self.of_shares(known.reindex(keys, fill_value=known.min()).to_numpy() / known.sum())

    def update_lists(self, lists: np.ndarray) -> None:
        lists = lists[:, : self.k]
        self.add(self._values[lists[lists >= 0]])

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        known = self.frequencies
        return {
            **super().get_config(),
            "by_id": None if known is None else [known.index.tolist(), known.tolist()],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PopularityBiasAt":
        """Make the metric from the result of `get_config`."""
        options = dict(config)
        pairs = options.pop("by_id")
        return cls(pairs and pd.Series(pairs[1], pairs[0]), **options)


@register
class NoveltyAt(PopularityBiasAt):
    """The mean of `-ln(share of the training rows)` over listed items. See `PopularityBiasAt`."""

    label = "novelty"

    def of_shares(self, shares: np.ndarray) -> np.ndarray:
        return -np.log(shares)
