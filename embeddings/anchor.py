"""How a table trains under a stock optimizer, in a plain Keras model or a custom loop.

The optimizer sees one small variable, the table's anchor. The backward pass leaves the rows'
gradients with the table, and gives the anchor a one-hot ticket for them as its gradient. Tickets
add up and scale like any gradient. When the optimizer hands them to the anchor, the table applies
exactly those gradients, in one update; gradients that were computed and dropped change nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import internals, native, ops, sharded, workers
from martlet.embeddings.averaging import Averaging
from martlet.embeddings.optimizers import ALGORITHMS, Rule, rule_for
from martlet.embeddings.table import Table

_UNSUPPORTED = ("loss_scale_factor", "gradient_accumulation_steps", "global_clipnorm", "use_ema")
_DEFAULT_ADAM = ops.Optimizer(
    Rule(ALGORITHMS.index("adam"), epsilon=1e-7, mean_rate=0.1, square_rate=0.001), 0.001
)


class Anchor(keras.Variable):
    """Stands for a table among a model's trainable variables. Its own value is always zero."""

    def __init__(self, table: Table, optimizer: keras.Optimizer | None):
        with tf.init_scope():
            zeros = np.zeros(native.TICKETS, np.float32)
            super().__init__(zeros, name="table_anchor", autocast=False)
        self.overwrite_with_gradient = True  # So optimizers pass the gradient to `assign`, untouched.
        self.table, self.optimizer = table, optimizer

    def own_optimizer(self) -> ops.Optimizer:
        """The table's own optimizer at the table's own step, or else Adam."""
        if self.optimizer is None:
            return _DEFAULT_ADAM
        rate = internals.learning_rate_source(self.optimizer)
        scheduled = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        rate = rate(ops.step(self.table)) if scheduled else self.optimizer.learning_rate
        return ops.Optimizer(rule_for(self.optimizer), rate)

    def assign(self, value: Any) -> Any:
        optimizers = internals.callers(keras.Optimizer, "apply")
        if not optimizers:
            if tf.is_symbolic_tensor(value) or np.any(value):
                raise ValueError(
                    f"Table {self.table.name!r} trains only through a Keras optimizer's `apply`."
                )
            return value
        self._check(optimizers)
        tickets = tf.convert_to_tensor(value)
        target = ops.Target(0, self.optimizer is None or internals.decays(self.optimizer, self))
        finite, _ = sharded.update(
            [], [], {self.table: tickets}, [self.own_optimizer()], {self.table: target}
        )
        report = f"Table {self.table.name!r} skipped a step whose gradient was not finite."

        def warn() -> None:
            tf.print(report)

        tf.cond(finite, lambda: None, warn)
        return value

    def _check(self, optimizers: list[keras.Optimizer]) -> None:
        remedy = "Wrap a plain Keras optimizer in `de.DistributedOptimizer`."
        workers.refuse_horovod_optimizer(optimizers[-1], remedy)
        if self.table.workers > 1 and not isinstance(optimizers[-1], Averaging):
            raise ValueError(f"optimizer: with several workers, gradients must be averaged. {remedy}")
        refused = [
            name for optimizer in optimizers for name in _UNSUPPORTED if getattr(optimizer, name, None)
        ]
        if any(isinstance(optimizer, keras.optimizers.LossScaleOptimizer) for optimizer in optimizers):
            refused.append("loss scaling (which mixed_float16 turns on, and mixed_bfloat16 does not)")
        if tf.distribute.has_strategy():
            refused.append("a tf.distribute strategy")
        if refused:
            raise ValueError(
                f"Outside an mm.Model, table {self.table.name!r} cannot train with {refused[0]}."
            )


def anchored_lookup(matrices: Sequence[ops.Matrix], anchors: dict[Table, Anchor]) -> list[tf.Tensor]:
    """A lookup whose gradient reaches the tables through their anchors."""

    @tf.custom_gradient
    def with_gradient(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        def backward(*gradients: Any) -> list[tf.Tensor]:
            staged = sharded.stage(matrices, [tf.convert_to_tensor(gradient) for gradient in gradients])
            tickets = dict(zip(ops.tables_of(matrices), staged, strict=True))
            return [tickets[table] for table in anchors]

        return sharded.lookup(matrices), backward

    return with_gradient(*(tf.convert_to_tensor(anchor) for anchor in anchors.values()))
