"""The losses and metrics of a model's heads, and the logs that they add up to."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import workers
from martlet.models.core import Scored
from martlet.models.core.batch import is_batch_sum
from martlet.models.outputs import ModelOutput
from martlet.models.training import distributed

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


def for_each_head(heads: Sequence[ModelOutput], value: Any, argument: str, by_position: bool) -> list[Any]:
    """Spread an argument over the heads: a dict by head or target, a list in their order, or one value."""
    if isinstance(value, Mapping) and "class_name" not in value:
        known = {name for head in heads for name in (head.full_name, head.target)}
        if unknown := [name for name in value if name not in known]:
            raise ValueError(
                f"`{argument}` names {unknown}, but the heads are {[head.full_name for head in heads]}."
            )
        return [value.get(head.full_name, value.get(head.target)) for head in heads]
    if not by_position:
        return [value] * len(heads)
    if len(value) != len(heads):
        raise ValueError(
            f"`{argument}` has {len(value)} entries, for the heads {[h.full_name for h in heads]}."
        )
    return list(value)


class _Task:
    """One head's part."""

    def __init__(self, head: ModelOutput, loss: Any, weight: Any, metrics: Any, weighted: Any, shared: bool):
        self._head = head
        self.name, self.loss = head.full_name, head.resolve_loss(loss)
        self.weight = 1.0 if weight is None else float(weight)
        self.prefix = f"{self.name}/" if shared else ""
        self.metrics = head.default_metrics() if metrics is None else _metrics(head, metrics, shared)
        self.weighted_metrics = _metrics(head, weighted or [], copy=True)
        for group in (self.metrics, self.weighted_metrics):
            if len({metric.name for metric in group}) < len(group):
                raise ValueError(
                    f"Head {self.name!r} has two metrics of one name: {[m.name for m in group]}."
                )

    def loss_and_count(self, scored: Scored) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean loss of the rows that have a label, and how many they are."""
        # Not from the predictions if it can be helped: a retrieval head's are computed only when read.
        sized = tf.nest.flatten(scored.predictions)[0] if scored.mask is None else scored.mask
        rows = tf.cast(tf.shape(sized)[0], tf.float32)
        loss = tf.reduce_sum(
            self.loss(scored.targets, scored.predictions, _product(scored.weights, scored.mask))
        )
        if scored.mask is None:
            return tf.cast(loss, tf.float32), rows
        count = tf.reduce_sum(scored.mask)
        if self.loss.reduction == "sum_over_batch_size":
            loss *= tf.math.divide_no_nan(rows, count)
        return tf.cast(loss, tf.float32), count

    def update_metrics(self, scored: Scored) -> None:
        for group, weights in ((self.metrics, None), (self.weighted_metrics, scored.weights)):
            weights = _product(weights, scored.mask)
            for metric in group:
                metric.update_state(*self._head.metric_arguments(metric, scored), sample_weight=weights)

    def results(self) -> dict[str, Any]:
        return {
            f"{self.prefix}{kind}{name}": value
            for kind, group in (("", self.metrics), ("weighted_", self.weighted_metrics))
            for metric in group
            for name, value in named_results(metric).items()
        }


class Objective:
    """What `compile` was told, for each head. Sums are kept so that logs do not depend on the batch size."""

    def __init__(
        self, heads: Sequence[ModelOutput], loss: Any, loss_weights: Any, metrics: Any, weighted_metrics: Any
    ):
        def nested(value: Any) -> bool:
            return isinstance(value, list | tuple) and any(isinstance(item, list | tuple) for item in value)

        spread = zip(
            heads,
            for_each_head(heads, loss, "loss", isinstance(loss, list | tuple)),
            for_each_head(heads, loss_weights, "loss_weights", isinstance(loss_weights, list | tuple)),
            for_each_head(heads, metrics, "metrics", nested(metrics)),
            for_each_head(heads, weighted_metrics, "weighted_metrics", nested(weighted_metrics)),
            strict=True,
        )
        self.tasks = [_Task(*arguments, shared=len(heads) > 1) for arguments in spread]
        # For each head and then for regularization: the sum of the loss over rows, and their number.
        self._sums = tf.Variable(np.zeros((2, len(heads) + 1)), False, aggregation=tf.VariableAggregation.SUM)
        self._latest = tf.Variable(0.0, trainable=False)
        self._batches = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._skipped = tf.Variable(0, trainable=False, dtype=tf.int64)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [metric for task in self.tasks for metric in (*task.metrics, *task.weighted_metrics)]

    @property
    def variables(self) -> list[Any]:
        """All that the logs of a running epoch depend on."""
        own = [self._sums, self._latest, self._batches, self._skipped]
        return [*own, *(variable for metric in self.metrics for variable in metric.variables)]

    def reset(self) -> None:
        for variable in (self._sums, self._latest, self._batches, self._skipped):
            variable.assign(tf.zeros_like(variable))
        for metric in self.metrics:
            metric.reset_state()

    def loss(
        self, scored: Mapping[str, Scored], added: Sequence[Any]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The batch's loss, its parts for `record`, and among several workers this one's weight."""
        if silent := [task.name for task in self.tasks if task.name not in scored]:
            raise ValueError(f"The heads {silent} are in the model, but it never calls them.")
        losses, counts = map(
            list, zip(*(task.loss_and_count(scored[task.name]) for task in self.tasks), strict=True)
        )
        terms = [
            loss if task.weight == 1 else task.weight * loss
            for task, loss in zip(self.tasks, losses, strict=True)
        ]
        penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in added]
        weights, share = tf.stack([*counts, tf.add_n(counts)]), None
        if workers.size() == 1:
            total = tf.add_n(terms + penalties)
        else:  # The mean of these totals over the workers is the loss of all their rows.
            weights *= workers.activity()
            *by_head, share = tf.unstack(distributed.shares(weights))
            of_sums = workers.size() * workers.activity()
            factors = [
                factor if task.loss.reduction in _MEANS else of_sums
                for task, factor in zip(self.tasks, by_head, strict=True)
            ]
            penalties = [
                penalty * tf.math.divide_no_nan(of_sums, share) if is_batch_sum(given) else penalty
                for penalty, given in zip(penalties, added, strict=True)
            ]
            total = tf.add_n([*map(tf.multiply, terms, factors), *(share * x for x in penalties)])
        self._latest.assign(total)
        means = tf.stack([*losses, tf.add_n(penalties) if penalties else 0.0])
        return total, tf.stack([tf.math.multiply_no_nan(means, weights), weights]), share

    def record(self, scored: Mapping[str, Scored], parts: tf.Tensor, metrics_every: int = 1) -> None:
        def update_all() -> None:
            for task in self.tasks:
                task.update_metrics(scored[task.name])

        def update_metrics() -> None:
            tf.cond(workers.activity() > 0, update_all, lambda: None) if workers.size() > 1 else update_all()

        self._sums.assign_add(tf.cast(parts, tf.float64))
        if metrics_every == 1:
            update_metrics()
        else:
            tf.cond(
                tf.equal((self._batches.assign_add(1) - 1) % metrics_every, 0), update_metrics, lambda: None
            )

    def record_skipped(self) -> None:
        self._skipped.assign_add(1)

    def results(self) -> dict[str, Any]:
        """The logs so far, as tensors, in Merlin's order."""
        means = tf.unstack(tf.cast(tf.math.divide_no_nan(self._sums[0], self._sums[1]), tf.float32))
        *losses, penalty = means
        logs = {
            "loss": tf.add_n(
                [penalty, *(task.weight * x for task, x in zip(self.tasks, losses, strict=True))]
            )
        }
        if len(self.tasks) > 1:
            logs |= {f"{task.name}_loss": loss for task, loss in zip(self.tasks, losses, strict=True)}
        for task in self.tasks:
            logs |= task.results()
        return logs | {
            "regularization_loss": penalty,
            "loss_batch": self._latest + 0,
            "skipped_batches": self._skipped + 0,
        }


def named_results(metric: keras.Metric) -> dict[str, Any]:
    result = metric.result()
    return dict(result) if isinstance(result, Mapping) else {metric.name: result}


def _metrics(head: ModelOutput, given: Any, copy: bool) -> list[keras.Metric]:
    defaults = {metric.name: metric for metric in head.default_metrics()}
    made = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if item in ("accuracy", "acc"):  # What it means depends on the head.
            binary = "binary_accuracy" in defaults
            metric = (keras.metrics.BinaryAccuracy if binary else keras.metrics.CategoricalAccuracy)(
                name=item
            )
        elif isinstance(item, keras.Metric):
            metric = type(item).from_config(item.get_config()) if copy else item
        elif isinstance(item, str) and item.lower() in defaults:
            metric = defaults[item.lower()]
        else:
            metric = keras.metrics.get(item)
        made.append(
            metric
            if isinstance(metric, keras.Metric)
            else keras.metrics.MeanMetricWrapper(metric, metric.__name__)
        )
    return made


def _product(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first * second
