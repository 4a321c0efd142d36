"""What happens to one batch in training, evaluation and prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import workers
from martlet.embeddings.tape import TableTape
from martlet.embeddings.unknown import counting_unknown_keys
from martlet.models.core import BatchContext, Scored, prepare_features
from martlet.models.outputs import BinaryOutput
from martlet.models.training import distributed
from martlet.models.training.objective import for_each_head
from martlet.models.training.updates import apply_gradients

if TYPE_CHECKING:
    from martlet.models.training.model import Model

SAMPLE_WEIGHT = "__sample_weight"  # its key among the targets

ClassWeights = tuple[tuple[tuple[float, float], ...], ...]  # for each head, (label, weight) pairs


@dataclass(frozen=True)
class StepOptions:
    """The arguments of one call of `fit`, `evaluate` or `predict` that change the traced step."""

    pre: Any = None
    class_weights: ClassWeights = ()
    metrics_every: int = 1


def class_weights(model: "Model", given: Mapping[Any, Any] | None) -> ClassWeights:
    """Check `class_weight`: a dict by label, or with several heads a dict of those by head."""
    if not given:
        return ()
    by_head = all(isinstance(weights, Mapping) for weights in given.values())
    if not by_head and len(model.heads) > 1:
        raise ValueError(
            "class_weight: with several heads, give a dict by head, such as {'click': {0: 1, 1: 5}}."
        )
    spread = for_each_head(model.heads, given, "class_weight", False) if by_head else [given]
    checked = []
    for head, weights in zip(model.heads, spread, strict=True):
        classes = list(head.label_schema.first.properties.get("classes", ())) if head.label_schema else []
        known = classes or [0, 1] * isinstance(head, BinaryOutput)
        if unknown := [
            label for label in weights or () if (label not in known if known else isinstance(label, str))
        ]:
            raise ValueError(
                f"class_weight: {head.full_name!r} has no class {unknown[0]!r}, only {known or 'numbers'}."
            )
        checked.append(
            tuple((float(classes.index(k) if classes else k), float(w)) for k, w in (weights or {}).items())
        )
    return tuple(checked)


class UnknownKeys:
    """The share of each column's keys that evaluation did not find in their table."""

    def __init__(self, names: list[str]):
        self._names = names
        self._counts = tf.Variable(np.zeros((len(names), 2), np.int64), trainable=False)

    def add(self, names: list[str], counts: tf.Tensor) -> None:
        belongs = np.array([[name == column for name in names] for column in self._names], np.int64)
        if belongs.any():
            self._counts.assign_add(tf.matmul(belongs, tf.reshape(counts, (len(names), 2))))

    def take(self) -> dict[str, float]:
        """The shares since the last call, for the columns that have unknown keys."""
        counts = np.sum(workers.gather(self._counts.numpy()), axis=0)
        self._counts.assign(np.zeros_like(counts))
        pairs = zip(self._names, counts, strict=True)
        return {f"unknown_keys/{name}": float(unknown / total) for name, (unknown, total) in pairs if unknown}


def train_step(model: "Model", data: Any, options: StepOptions) -> None:
    objective, optimizer = model.objective, model.optimizer
    # Batch normalization learns in the forward pass, before a fault can be known.
    statistics = [
        w for w in model.non_trainable_weights if isinstance(w, keras.Variable) and "moving" in w.name
    ]
    before = [tf.identity(statistic.value) for statistic in statistics]
    with TableTape() as tape:
        scored = _score(model, data, options, training=True)
        loss, parts, share = objective.loss(scored, model.losses)
        scaled_loss = optimizer.scale_loss(loss)
    pairs, tables = tape.gradients(scaled_loss, model.trainable_variables)
    if share is not None:
        loss, pairs = distributed.average(share, loss, pairs, statistics)

    def undo() -> None:
        objective.record_skipped()
        for statistic, value in zip(statistics, before, strict=True):
            statistic.assign(value)

    apply_gradients(
        optimizer, loss, pairs, tables, lambda: objective.record(scored, parts, options.metrics_every), undo
    )


def test_step(model: "Model", data: Any, options: StepOptions, unknown: UnknownKeys) -> None:
    with counting_unknown_keys() as counted:
        scored = _score(model, data, options, training=False)
    model.objective.record(scored, model.objective.loss(scored, model.losses)[1])
    for names, counts in counted:
        unknown.add(names, counts * tf.cast(workers.activity(), tf.int64) if workers.size() > 1 else counts)


def predict_step(model: "Model", data: Any, options: StepOptions) -> Any:
    features, _, _ = _unpack(model, data)
    if options.pre is not None:
        features = options.pre(features, targets=None, training=False)
        features = features[0] if isinstance(features, tuple) else features
    return model(features, training=False)


def _unpack(model: "Model", data: Any) -> tuple[dict[str, Any], dict[str, Any], Any]:
    features, targets, weights = keras.utils.unpack_x_y_sample_weight(data)
    features = prepare_features(features)
    targets = _as_targets(model, targets, features)
    return features, targets, targets.pop(SAMPLE_WEIGHT, weights)


def _as_targets(model: "Model", targets: Any, features: Mapping[str, Any]) -> dict[str, Any]:
    """Targets by column. A lone tensor is that of the only head, and a label may wait among the features."""
    if targets is not None and not isinstance(targets, Mapping):
        if len(model.heads) > 1:
            raise ValueError(f"The heads {[head.full_name for head in model.heads]} need a dict of targets.")
        targets = {(model.heads[0].target if model.heads else None) or "target": targets}
    among_features = {name: features[name] for name in model.label_schema.column_names if name in features}
    return among_features | prepare_features(targets or {})


def _score(model: "Model", data: Any, options: StepOptions, training: bool) -> dict[str, Scored]:
    features, targets, weights = _unpack(model, data)
    if weights is not None:  # Among the targets, they follow whatever a transform does to the rows.
        targets[SAMPLE_WEIGHT] = tf.reshape(tf.cast(weights, tf.float32), [-1])
    if options.pre is not None:
        features, changed = options.pre(features, targets=targets, training=training)
        targets = dict(changed) if isinstance(changed, Mapping) else targets | _as_targets(model, changed, {})
    features, targets = model.transform_batch(features, dict(targets), training)
    if weights is not None and SAMPLE_WEIGHT not in targets:
        raise ValueError("sample_weight cannot be used with a transform that makes its own targets.")
    weights = targets.pop(SAMPLE_WEIGHT, None)
    with BatchContext(features, targets, weights) as batch:
        model(features, training=training)
    for head, by_class in zip(model.heads, options.class_weights or [()] * len(model.heads), strict=True):
        factors = [] if batch.weights is None else [batch.weights]
        if by_class:
            labels = tf.reshape(tf.cast(head.read_labels(batch), tf.float32), [-1, 1])
            classes, class_factors = np.array(by_class, np.float32).T
            factors.append(1 + tf.reduce_sum(tf.where(tf.equal(labels, classes), class_factors - 1, 0.0), 1))
        for factor in factors:
            scored = batch.scored[head.full_name]
            if (rows := getattr(scored, "rows", None)) is not None:
                factor = tf.gather(factor, rows)
            batch.scored[head.full_name] = scored._replace(
                weights=factor if scored.weights is None else scored.weights * factor
            )
    return batch.scored
