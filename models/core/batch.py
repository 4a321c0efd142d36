"""The batch of a train or test step, which heads read their labels from and report their scores to."""

import threading
from typing import Any, NamedTuple

import tensorflow as tf

_local = threading.local()


class Scored(NamedTuple):
    """What a head hands to its loss and metrics.

    Attributes:
        predictions: The head's output.
        targets: The labels, shaped for the loss, with a harmless value where one is missing.
        weights: One weight a row for the loss and the weighted metrics, or None.
        mask: 1 for each row that has a label and 0 for the others, or None.
        rows: Where there is a label for each step of a sequence, the row of the batch that each is from.
    """

    predictions: Any
    targets: Any
    weights: tf.Tensor | None = None
    mask: tf.Tensor | None = None
    rows: tf.Tensor | None = None


class BatchContext:
    """Shows a batch's features, targets and sample weights to the blocks called inside it, on this thread.

    After the forward pass, `scored` holds a `Scored` for each head, by its full name.
    """

    def __init__(self, features: dict[str, Any], targets: dict[str, Any], weights: Any = None) -> None:
        self.features = features
        self.targets = targets
        self.weights = weights
        self.scored: dict[str, Scored] = {}

    def __enter__(self) -> "BatchContext":
        self._outer = current_batch()
        _local.batch = self
        return self

    def __exit__(self, *exception: object) -> None:
        _local.batch = self._outer


def as_batch_sum(penalty: tf.Tensor) -> tf.Tensor:
    """Mark a penalty as a sum over the batch's rows, so that workers add theirs and do not average them."""
    penalty.martlet_batch_sum = True
    return penalty


def is_batch_sum(penalty: Any) -> bool:
    """Return whether `as_batch_sum` marked it."""
    return hasattr(penalty, "martlet_batch_sum")


def current_batch() -> BatchContext | None:
    """Return the batch of the running train or test step, or None in prediction."""
    return getattr(_local, "batch", None)
