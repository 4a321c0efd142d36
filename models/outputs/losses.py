"""Losses for one positive among candidates. They take one-hot labels and logits."""

from typing import Any

import keras
import tensorflow as tf

from martlet.models.core.config import register
from martlet.models.outputs.base import FunctionLoss
from martlet.models.outputs.ranked import MIN_FLOAT, ranked_of

_CROSS_ENTROPY_NAMES = ("ce", "sce", "categorical_crossentropy", "sparse_categorical_crossentropy")
_ON_PROBABILITIES = (
    keras.losses.binary_crossentropy,
    keras.losses.binary_focal_crossentropy,
    keras.losses.kl_divergence,
    keras.losses.poisson,
)


class _CandidateLoss(keras.losses.Loss):
    def __init__(
        self, name: str | None = None, reduction: Any = "sum_over_batch_size", dtype: Any = "float32"
    ):
        super().__init__(name=name, reduction=reduction, dtype=dtype)


@register
class SoftmaxLoss(_CandidateLoss):
    """`"ce"`, `"sce"` or Keras's names for them: cross-entropy, always from logits."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        if (ranked := ranked_of(y_pred)) is not None:
            return ranked.cross_entropy
        return tf.nn.softmax_cross_entropy_with_logits(y_true, y_pred)


class PairwiseLoss(_CandidateLoss):
    """The base class of losses that compare a row's positive with each of its negatives."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        positive = tf.reduce_sum(y_true * y_pred, -1, keepdims=True)
        is_negative = (y_true <= 0) & (y_pred > MIN_FLOAT)
        return self.compare(positive, tf.where(is_negative, y_pred, 0.0), tf.cast(is_negative, y_pred.dtype))

    def compare(self, positive: tf.Tensor, scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
        """Return each row's loss, from its `(n, 1)` positive score and those `scores` that are negatives."""
        raise NotImplementedError


@register
class BPRLoss(PairwiseLoss):
    """`"bpr"` or `"logistic"`: the mean of `-log sigmoid(positive - negative)` (Rendle et al. 2009)."""

    def compare(self, positive: tf.Tensor, scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
        return _mean(tf.nn.softplus(scores - positive), is_negative)


LogisticLoss = BPRLoss


@register
class HingeLoss(PairwiseLoss):
    """`"hinge"`: the mean of `max(0, 1 + negative - positive)`."""

    def compare(self, positive: tf.Tensor, scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
        return _mean(tf.nn.relu(1 + scores - positive), is_negative)


@register
class BPRMaxLoss(PairwiseLoss):
    """`"bpr-max"`: BPR with the negatives weighted by their softmax (Hidasi and Karatzoglou 2018).

    `reg_lambda` weighs a penalty on the negatives' squared scores.
    """

    def __init__(self, reg_lambda: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reg_lambda = reg_lambda

    def compare(self, positive: tf.Tensor, scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
        log_weights = _log_softmax(scores, is_negative)
        ranking = -tf.reduce_logsumexp(log_weights + tf.math.log_sigmoid(positive - scores), -1)
        penalty = tf.reduce_sum(tf.exp(log_weights) * tf.square(scores), -1)
        return (ranking + self.reg_lambda * penalty) * tf.reduce_max(is_negative, -1)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().get_config(), "reg_lambda": self.reg_lambda}


@register
class TOP1Loss(PairwiseLoss):
    """`"top1"`: the mean of `sigmoid(negative - positive) + sigmoid(negative ** 2)` (Hidasi et al. 2016)."""

    def compare(self, positive: tf.Tensor, scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
        return _mean(_top1(positive, scores), is_negative)


@register
class TOP1v2Loss(TOP1Loss):
    """`"top1_v2"`: TOP1 less `sigmoid(positive ** 2)` divided by the number of negatives."""

    def compare(self, positive: tf.Tensor, scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
        own = tf.math.divide_no_nan(tf.sigmoid(tf.square(positive[..., 0])), tf.reduce_sum(is_negative, -1))
        return super().compare(positive, scores, is_negative) - own


@register
class TOP1MaxLoss(PairwiseLoss):
    """`"top1-max"`: TOP1 with the negatives weighted by their softmax (Hidasi and Karatzoglou 2018)."""

    def compare(self, positive: tf.Tensor, scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
        weights = tf.exp(_log_softmax(scores, is_negative)) * is_negative
        return tf.reduce_sum(weights * _top1(positive, scores), -1)


_BY_NAME: dict[str, type[keras.losses.Loss]] = {
    **dict.fromkeys(_CROSS_ENTROPY_NAMES, SoftmaxLoss),
    "bpr": BPRLoss,
    "bpr-max": BPRMaxLoss,
    "hinge": HingeLoss,
    "logistic": LogisticLoss,
    "top1": TOP1Loss,
    "top1_v2": TOP1v2Loss,
    "top1-max": TOP1MaxLoss,
}


def candidate_loss(identifier: Any) -> keras.losses.Loss:
    """Return the loss for what `compile` was given, for a head that gives logits and one-hot labels."""
    if identifier is None or (isinstance(identifier, str) and identifier in _BY_NAME):
        return _BY_NAME[identifier or "ce"]()
    loss = keras.losses.get(identifier)
    if loss is keras.losses.categorical_focal_crossentropy:
        loss = keras.losses.CategoricalFocalCrossentropy()
    config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    if getattr(loss, "fn", loss) in _ON_PROBABILITIES and not config.get("from_logits"):
        raise ValueError(f"loss: {identifier!r} needs probabilities, but this head gives logits.")
    if not isinstance(loss, keras.losses.Loss):
        return (
            SoftmaxLoss() if getattr(loss, "__name__", None) in _CROSS_ENTROPY_NAMES else FunctionLoss(loss)
        )
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        if loss.get_config()["ignore_class"] is not None:
            raise ValueError("`ignore_class` is not supported: make those labels missing instead.")
        return SoftmaxLoss(reduction=loss.reduction)
    if type(loss) is keras.losses.CategoricalCrossentropy and not loss.get_config()["label_smoothing"]:
        return SoftmaxLoss(reduction=loss.reduction)
    if isinstance(loss, keras.losses.CategoricalCrossentropy | keras.losses.CategoricalFocalCrossentropy):
        return type(loss).from_config({**loss.get_config(), "from_logits": True})
    return loss


def candidate_metric_arguments(metric: keras.Metric, one_hot: Any, logits: Any) -> tuple[Any, Any]:
    """Return labels and predictions for a metric. Most of Keras's want probabilities, and some positions."""
    source = metric.get_config()["fn"] if type(metric) is keras.metrics.MeanMetricWrapper else type(metric)
    if not getattr(source, "__module__", "").startswith("keras."):
        return one_hot, logits
    name = source.__name__.lower()
    takes_logits = "accuracy" in name or "hinge" in name or metric.get_config().get("from_logits")
    labels = tf.argmax(one_hot, 1) if name.startswith("sparse") else one_hot
    return labels, logits if takes_logits else tf.nn.softmax(logits)


def _mean(values: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(tf.reduce_sum(values * is_negative, -1), tf.reduce_sum(is_negative, -1))


def _log_softmax(scores: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
    return tf.nn.log_softmax(scores + (is_negative - 1) * 1e9)


def _top1(positive: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    return tf.sigmoid(scores - positive) + tf.sigmoid(tf.square(scores))
