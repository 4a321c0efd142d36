"""One step's gradients, applied to dense weights and tables alike: unscaled, checked, clipped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from martlet.embeddings import embedding_layers, internals, ops, sharded, workers
from martlet.embeddings.averaging import Averaging
from martlet.embeddings.optimizers import rule_for
from martlet.embeddings.tape import TableGradients
from martlet.models.training.optimizers import MultiOptimizer

Pair = tuple[Any, keras.Variable]  # a gradient and its variable


def unwrap(optimizer: keras.Optimizer) -> keras.Optimizer:
    return (
        optimizer.inner_optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else optimizer
    )


def members(optimizer: keras.Optimizer) -> Sequence[keras.Optimizer]:
    """The optimizers that do the work."""
    inner = unwrap(optimizer)
    return inner.optimizers if isinstance(inner, MultiOptimizer) else [inner]


def route(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> list[keras.Optimizer]:
    inner = unwrap(optimizer)
    return inner.route(variables) if isinstance(inner, MultiOptimizer) else [inner] * len(variables)


def prepare_optimizer(optimizer: keras.Optimizer, model: keras.Model) -> None:
    """Refuse, at `compile`, an optimizer that the model's tables cannot follow."""
    inner = unwrap(optimizer)
    for member in (optimizer, *members(optimizer)):
        workers.refuse_horovod_optimizer(
            member, "Give `compile` the plain optimizer: the model averages them."
        )
        if isinstance(member, Averaging):
            raise ValueError("optimizer: an mm.Model averages gradients itself. Give it the plain optimizer.")
    if isinstance(inner, keras.optimizers.MultiOptimizer):
        raise ValueError("optimizer: use mm.MultiOptimizer, which knows of tables, in place of Keras's.")
    if isinstance(inner, MultiOptimizer):
        inner.bind(model)
    if any(member.use_ema for member in members(optimizer)) and any(
        e.trainable for e in embedding_layers(model)
    ):
        raise ValueError("optimizer: tables keep no moving average of their rows, so `use_ema` must be off.")
    followers = [
        layer.anchor for layer in embedding_layers(model) if layer.trainable and layer.optimizer is None
    ]
    for member in route(optimizer, followers):
        rule_for(member)


@dataclass
class _Group:
    """The dense gradients of one optimizer, and the positions of its tables' rules in the update op."""

    optimizer: keras.Optimizer
    pairs: list[Pair] = field(default_factory=list)
    rule: int | None = None

    def totals(self, unscale: Any) -> list[Any]:
        """The gradients that the optimizer is going to clip: with accumulation, their running mean."""
        gradients = [_times(tf.convert_to_tensor(g), unscale) for g, _ in self.pairs]
        if not (steps := self.optimizer.gradient_accumulation_steps):
            return gradients
        earlier = [internals.accumulated_gradient(self.optimizer, v) for _, v in self.pairs]
        return [(g + before) / steps for g, before in zip(gradients, earlier, strict=True)]

    def squares(self, unscale: Any) -> tf.Tensor:
        """Their squared norm if it is clipped, and otherwise a number that is finite if they are."""
        if self.optimizer.global_clipnorm:
            gradients = self.totals(unscale)
        else:
            gradients = [g.values if isinstance(g, tf.IndexedSlices) else g for g, _ in self.pairs]
        return 2 * tf.add_n([tf.nn.l2_loss(tf.cast(g, tf.float32)) for g in gradients] or [tf.constant(0.0)])

    def apply(self, unscale: Any, squares: Any, apply_now: Any) -> None:
        optimizer = self.optimizer
        if not self.pairs:  # Schedules and accumulation count steps all the same.
            internals.micro_step(optimizer).assign_add(1)
            return
        gradients = [_times(g, unscale) for g, _ in self.pairs]
        if (limit := optimizer.global_clipnorm) and self.rule is not None:
            # Keras clips by the dense norm alone. Clipped here by the whole norm, they pass through that.
            excess = tf.where(apply_now, 1 - limit / tf.maximum(tf.sqrt(squares), limit), 0.0)
            steps = optimizer.gradient_accumulation_steps or 1
            totals = self.totals(unscale)
            gradients = [g - excess * steps * total for g, total in zip(gradients, totals, strict=True)]
        rescale = optimizer.loss_scale_factor or 1  # It divides by that itself.
        optimizer.apply([_times(g, rescale) for g in gradients], [v for _, v in self.pairs])


def apply_gradients(
    optimizer: keras.Optimizer,
    loss: tf.Tensor,
    pairs: Sequence[Pair],
    tables: TableGradients,
    if_applied: Callable[[], None],
    if_skipped: Callable[[], None],
) -> None:
    """Update everything or, if the loss or any gradient is not finite, nothing."""
    unscale = 1 / optimizer.scale_loss(1.0)
    groups = {member: _Group(member) for member in members(optimizer)}
    for pair, member in zip(pairs, route(optimizer, [v for _, v in pairs]), strict=True):
        groups[member].pairs.append(pair)
    first = members(optimizer)[0]
    steps = first.gradient_accumulation_steps
    apply_now = tf.equal((internals.micro_step(first) + 1) % steps, 0) if steps else True

    dense_squares = {member: group.squares(unscale) for member, group in groups.items()}
    fault = 0 * tf.add_n([tf.cast(loss, tf.float32), *dense_squares.values()])  # 0 or NaN
    rules: list[ops.Optimizer] = []
    targets = {}
    for anchor, member in zip(tables.anchors, route(optimizer, tables.anchors), strict=True):
        group, position = groups[member], len(rules)
        if anchor.optimizer is not None:
            rules.append(replace(anchor.own_optimizer(), other_squares=fault))
        elif group.rule is None:
            group.rule = position
            rules.append(ops.Optimizer(rule_for(member), member.learning_rate, dense_squares[member] + fault))
        else:
            position = group.rule
        targets[anchor.table] = ops.Target(position, internals.decays(anchor.optimizer or member, anchor))
    if rules:
        scale = _times(unscale, 1 / (steps or 1))
        finite, table_squares = sharded.update(*tables[:3], rules, targets, scale, apply_now)
    else:
        finite, table_squares = tf.equal(fault, 0), None

    def apply() -> None:
        for member, group in groups.items():
            clipped = member.global_clipnorm and group.rule is not None
            group.apply(
                unscale, dense_squares[member] + table_squares[group.rule] if clipped else None, apply_now
            )
        _adapt_loss_scale(optimizer, overflowed=False)
        if_applied()

    def skip() -> None:
        _adapt_loss_scale(optimizer, overflowed=True)
        if_skipped()

    tf.cond(finite, apply, skip)


def _adapt_loss_scale(optimizer: keras.Optimizer, overflowed: bool) -> None:
    """What a `LossScaleOptimizer` does in its `apply`, which would overlook the tables."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return
    good_steps = 0 if overflowed else (optimizer.step_counter + 1) % optimizer.dynamic_growth_steps
    factor = 0.5 if overflowed else tf.where(tf.equal(good_steps, 0), 2.0, 1.0)
    optimizer.dynamic_scale.assign(optimizer.dynamic_scale * factor)
    optimizer.step_counter.assign(good_steps)


def _times(value: Any, factor: Any) -> Any:
    if isinstance(factor, int | float) and factor == 1:
        return value
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(value.values * factor, value.indices, value.dense_shape)
    return value * factor
