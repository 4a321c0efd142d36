"""Dense gradients and batches in a plain Keras model, on several workers."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from martlet.embeddings import internals, workers


class Averaging(keras.Optimizer):
    """Goes in front of an optimizer's class, and averages gradients over the workers before it sees them."""

    _in_step = False

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[keras.Variable] | None = None) -> Any:
        variables = list(trainable_variables or internals.optimized_variables(self))
        if not self._in_step:
            workers.broadcast(variables)
            self._in_step = True
        # A table's gradient is a ticket for rows that have travelled already.
        dense = [i for i, v in enumerate(variables) if grads[i] is not None and not v.overwrite_with_gradient]
        sums = dict(zip(dense, workers.add_up([grads[i] for i in dense], "gradients"), strict=True))
        means = [sums[i] / workers.size() if i in sums else gradient for i, gradient in enumerate(grads)]
        return super().apply(means, variables)


def DistributedOptimizer(optimizer: str | keras.Optimizer) -> keras.Optimizer:
    """Return a new optimizer like this one that averages gradients over the workers.

    Its first step starts from the first worker's weights. It is saved as the plain optimizer.
    An `mm.Model` does not need it.
    """
    plain = keras.optimizers.get(optimizer)
    workers.refuse_horovod_optimizer(plain, "Give `de.DistributedOptimizer` the plain optimizer.")
    if workers.size() == 1 or isinstance(plain, Averaging):
        return plain
    kind = type(plain)
    averaging: Any = type(kind.__name__, (Averaging, kind), {"__module__": kind.__module__})
    made = averaging.from_config(plain.get_config())
    if plain.built:  # as after `load_model`
        made.build(internals.optimized_variables(plain))
        made.set_weights(plain.variables)
    return made


def shard_batches(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Give this worker its rows of each batch of `(x, y)` or `(x, y, sample_weight)`.

    Every worker must read the same batches in the same order. Shares may differ in size, so rows are
    weighted to count as they would in the whole batch. In place of an empty share, on which some of
    TensorFlow's kernels abort, a worker gets another's row with weight 0.
    """
    count, rank = workers.size(), workers.rank()

    def share(x: Any, y: Any, weights: Any = None) -> tuple[Any, Any, Any]:
        rows = tf.shape(tf.nest.flatten(y)[0])[0]
        start, end = rows * rank // count, rows * (rank + 1) // count
        weights = tf.ones([rows]) if weights is None else weights
        x, y, weights = tf.nest.map_structure(
            lambda column: column[start : tf.maximum(end, start + 1)], (x, y, weights)
        )
        factor = tf.cast((end - start) * count / rows, tf.float32)
        return x, y, tf.nest.map_structure(lambda column: tf.cast(column, tf.float32) * factor, weights)

    return batches if count == 1 else batches.map(share)
