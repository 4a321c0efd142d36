"""Keras optimizers, as the rules that the native update applies to the rows of a batch."""

from typing import NamedTuple

import keras

# Each algorithm with its slots, in the order of native/table/rule.h.
SLOTS = {
    "sgd": (),
    "momentum": ("momentum",),
    "adagrad": ("accumulator",),
    "adam": ("momentum", "velocity"),
    "amsgrad": ("momentum", "velocity", "velocity_hat"),
    "rmsprop": ("velocity",),
    "rmsprop_momentum": ("velocity", "momentum"),
    "rmsprop_centered": ("velocity", "average_gradient"),
    "rmsprop_centered_momentum": ("velocity", "momentum", "average_gradient"),
    "ftrl": ("accumulator", "linear"),
    "rowwise_adagrad": ("accumulator",),
}
ALGORITHMS = tuple(SLOTS)


@keras.saving.register_keras_serializable(package="martlet")
class RowwiseAdagrad(keras.optimizers.Adagrad):
    """Adagrad that keeps one accumulator for each row of a table: the mean of its squared gradients.

    That nearly halves a table's memory. Dense weights get plain Adagrad.
    """


class Rule(NamedTuple):
    """The fields of the native `Rule`, in its order."""

    algorithm: float
    weight_decay: float = 0
    clip_norm: float = 0
    clip_value: float = 0
    global_clip_norm: float = 0
    epsilon: float = 0
    initial_accumulator: float = 0
    momentum: float = 0
    nesterov: float = 0
    mean_rate: float = 0
    square_rate: float = 0
    power: float = 0
    l1: float = 0
    l2: float = 0
    l2_shrinkage: float = 0
    beta: float = 0


def rule_for(optimizer: keras.Optimizer) -> Rule:
    """The rule that updates a row as `optimizer` would update a dense weight."""
    if optimizer.use_ema:
        raise ValueError("optimizer: tables keep no moving average of their rows, so `use_ema` must be off.")
    algorithm, settings = _algorithm(optimizer)
    return Rule(
        ALGORITHMS.index(algorithm),
        optimizer.weight_decay or 0,
        optimizer.clipnorm or 0,
        optimizer.clipvalue or 0,
        optimizer.global_clipnorm or 0,
        **settings,
    )


def _algorithm(o: keras.Optimizer) -> tuple[str, dict[str, float]]:
    def follows(kind: type[keras.Optimizer]) -> bool:  # A subclass with its own formula does not.
        return isinstance(o, kind) and type(o).update_step is kind.update_step

    if follows(keras.optimizers.SGD):
        return "momentum" if o.momentum else "sgd", {"momentum": o.momentum, "nesterov": o.nesterov}
    if follows(keras.optimizers.Adagrad):
        name = "rowwise_adagrad" if isinstance(o, RowwiseAdagrad) else "adagrad"
        return name, {"epsilon": o.epsilon, "initial_accumulator": o.initial_accumulator_value}
    if follows(keras.optimizers.Adam):
        settings = {"epsilon": o.epsilon, "mean_rate": 1 - o.beta_1, "square_rate": 1 - o.beta_2}
        return "amsgrad" if o.amsgrad else "adam", settings
    if follows(keras.optimizers.RMSprop):
        name = "rmsprop" + "_centered" * bool(o.centered) + "_momentum" * (o.momentum > 0)
        return name, {"epsilon": o.epsilon, "square_rate": 1 - o.rho, "momentum": o.momentum}
    if follows(keras.optimizers.Ftrl):
        return "ftrl", {
            "initial_accumulator": o.initial_accumulator_value,
            "power": o.learning_rate_power,
            "l1": o.l1_regularization_strength,
            "l2": o.l2_regularization_strength,
            "l2_shrinkage": o.l2_shrinkage_regularization_strength,
            "beta": o.beta,
        }
    raise ValueError(
        f"optimizer: tables train with SGD, Adagrad, Adam, AdamW, RMSprop or Ftrl, not {type(o).__name__}. "
        "To keep it for the dense weights, give the tables one of those as their own `optimizer`."
    )


def own_optimizer(identifier: str | dict | keras.Optimizer) -> keras.Optimizer:
    """A table's own optimizer, checked. It has no say in how gradients are computed."""
    optimizer = keras.optimizers.get(identifier)
    rule_for(optimizer)
    for setting in ("loss_scale_factor", "gradient_accumulation_steps"):
        if getattr(optimizer, setting):
            raise ValueError(f"optimizer: `{setting}` belongs on the model's optimizer, not on a table's.")
    return optimizer
