"""Scores of one positive against many candidates, and the short way to their loss and metrics."""

from typing import Any, NamedTuple

import tensorflow as tf

MIN_FLOAT = -655.04  # the score of a negative that is the positive: low, yet safe in half precision
UNRANKED = 2**30  # the rank of a positive that is no candidate
_MOST_SCORES = 2**24  # in memory at a time


class Ranked(NamedTuple):
    """For each row: the positive's cross-entropy, and how many candidates come before it."""

    cross_entropy: tf.Tensor
    rank: tf.Tensor


def with_ranked(logits: tf.Tensor, ranked: Ranked) -> tf.Tensor:
    """Attach what the usual loss and metrics need, as Keras attaches logits to probabilities.

    A traced step then never builds `logits`, unless another loss or metric reads it.
    """
    logits.martlet_ranked = ranked
    return logits


def ranked_of(logits: Any) -> Ranked | None:
    """Return what `with_ranked` attached, if anything."""
    return getattr(logits, "martlet_ranked", None)


def rank_sampled(positive: tf.Tensor, negatives: tf.Tensor) -> Ranked:
    """Rank `(n,)` scores against `(n, negatives)`. A tie counts against the positive."""
    before = tf.reduce_sum(tf.cast(negatives >= positive[:, None], tf.float32), 1)
    rank = tf.where(tf.math.is_nan(positive), UNRANKED, tf.cast(before, tf.int32))
    return Ranked(_cross_entropy(positive, negatives), rank)


def rank_in_catalogue(queries: tf.Tensor, items: tf.Tensor, positions: tf.Tensor) -> Ranked:
    """Rank each query's item among all `items`, a few queries at a time. Ties go by position.

    An item at position -1 is unknown: it has no rank, and the loss of one more item that scores 0.
    """
    count, width = tf.shape(queries)[0], tf.shape(items)[0]
    step = tf.maximum(_MOST_SCORES // tf.maximum(width, 1), 1)
    columns = tf.range(width, dtype=tf.int64)

    def rank_part(start: tf.Tensor, losses: tf.Tensor, ranks: tf.Tensor) -> tuple[tf.Tensor, ...]:
        scores = tf.matmul(queries[start : start + step], items, transpose_b=True)
        own = positions[start : start + step]
        known = tf.where(own >= 0)
        cells = tf.concat([known, tf.gather(own, known)], 1)
        positive = tf.tensor_scatter_nd_update(
            tf.zeros_like(own, tf.float32), known, tf.gather_nd(scores, cells)
        )
        before = tf.where(columns < own[:, None], scores >= positive[:, None], scores > positive[:, None])
        rank = tf.where(
            (own < 0) | tf.math.is_nan(positive), UNRANKED, tf.math.count_nonzero(before, 1, dtype=tf.int32)
        )
        loss = _cross_entropy(
            positive, tf.tensor_scatter_nd_update(scores, cells, tf.fill([tf.size(known)], -1e30))
        )
        return start + step, tf.concat([losses, loss], 0), tf.concat([ranks, rank], 0)

    _, losses, ranks = tf.while_loop(
        lambda start, *_: start < count,
        rank_part,
        (0, tf.zeros([0]), tf.zeros([0], tf.int32)),
        (tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([None])),
        parallel_iterations=1,
    )
    return Ranked(losses, ranks)


@tf.custom_gradient
def _cross_entropy(positive: tf.Tensor, negatives: tf.Tensor) -> Any:
    """Softmax cross-entropy, in half as many passes over the matrix as the stock op and its gradient."""
    top = tf.maximum(tf.reduce_max(negatives, 1), positive)
    powers, own = tf.exp(negatives - top[:, None]), tf.exp(positive - top)
    total = tf.reduce_sum(powers, 1) + own

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return upstream * (own / total - 1), powers * (upstream / total)[:, None]

    return tf.math.log(total) + top - positive, gradient
