"""Dense layers."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from martlet.models.core import Block, SequentialBlock, call_layer, copy_layer
from martlet.models.core.config import register
from martlet.models.core.features import combine, concat_if_several, map_rows


@register
class MLPBlock(SequentialBlock):
    """Dense layers, each followed by its dropout and normalization. A dict is concatenated first.

    Args:
        dimensions: The units of each layer.
        activation: One activation, or one for each layer.
        dropout: The share of units to drop in training.
        normalization: "batch_norm", "layer_norm", or a layer to copy after each dense layer.
        filter: What `Filter` takes, applied to the input.
        no_activation_last_layer: Leave out the last layer's activation and dropout.

    The other arguments are those of `keras.layers.Dense`.

    >>> MLPBlock([128, 64], dropout=0.1)
    """

    saved_attributes = ()

    def __init__(
        self,
        dimensions: Sequence[int],
        activation: Any = "relu",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        dropout: float | None = None,
        normalization: Any = None,
        filter: Any = None,
        no_activation_last_layer: bool = False,
        **kwargs: Any,
    ) -> None:
        sizes = [] if isinstance(dimensions, numbers.Number) else list(dimensions)
        if not sizes or not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
            raise ValueError(f"`dimensions` is a list of positive integers, not {dimensions!r}.")
        activations = list(activation) if isinstance(activation, list | tuple) else [activation] * len(sizes)
        if len(activations) != len(sizes):
            raise ValueError(f"There are {len(activations)} activations for {len(sizes)} layers.")
        dtype = kwargs.get("dtype")
        layers: list[keras.Layer] = []
        for position, (size, function) in enumerate(zip(sizes, activations, strict=True)):
            bare = no_activation_last_layer and position == len(sizes) - 1
            is_layer = isinstance(function, keras.Layer)
            dense = keras.layers.Dense(
                int(size),
                None if bare or is_layer else function,
                use_bias,
                fresh_initializer(kernel_initializer),
                fresh_initializer(bias_initializer),
                kernel_regularizer,
                bias_regularizer,
                activity_regularizer,
                dtype=dtype,
            )
            layers += [dense, copy_layer(function)] if is_layer and not bare else [dense]
            if dropout and not bare:
                layers.append(keras.layers.Dropout(dropout, dtype=dtype))
            if normalization is not None:
                layers.append(_normalization(normalization, dtype))
        super().__init__(layers, filter=filter, **kwargs)


@register
class DenseResidualBlock(Block):
    """`depth` steps of `activation(x + normalization(dense(x)))`, which keep the width.

    With `low_rank_dim`, each dense layer passes through that many units.
    """

    saved_attributes = ("steps", "activation")

    def __init__(
        self,
        low_rank_dim: int | None = None,
        activation: Any = "relu",
        use_bias: bool = True,
        dropout: float | None = None,
        normalization: Any = "batch_norm",
        depth: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        steps = []
        for _ in range(check_count("depth", depth)):
            layers = [SquareDense(low_rank_dim, use_bias=use_bias, dtype=self.dtype_policy)]
            layers += [keras.layers.Dropout(dropout, dtype=self.dtype_policy)] if dropout else []
            layers += [] if normalization is None else [_normalization(normalization, self.dtype_policy)]
            steps.append(SequentialBlock(layers))
        self.steps = tuple(steps)
        self.activation = keras.activations.get(activation)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = concat_if_several(inputs)
        for step in self.steps:
            change = step(outputs, training=training)
            outputs = combine(
                lambda parts: self.activation(tf.add_n(parts)), [tf.cast(outputs, change.dtype), change]
            )
        return outputs


@register
class SquareDense(Block):
    """A linear layer as wide as its input, whose matrix may be the product of two of low rank."""

    saved_attributes = ("down", "dense")

    def __init__(self, low_rank_dim: int | None = None, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name)
        self.down = None
        if low_rank_dim is not None:
            self.down = keras.layers.Dense(
                check_count("low_rank_dim", low_rank_dim),
                use_bias=False,
                kernel_initializer=fresh_initializer(options.get("kernel_initializer", "glorot_uniform")),
                kernel_regularizer=options.get("kernel_regularizer"),
                dtype=options.get("dtype"),
            )
        self.dense = keras.layers.Dense(1, **options)

    def build(self, input_shape: Any) -> None:
        """Take the width from the input."""
        self.dense.units = input_shape[-1]

    def call(self, inputs: Any) -> Any:
        return call_layer(self.dense, inputs if self.down is None else call_layer(self.down, inputs))


@register
class L2Norm(Block):
    """Scales each vector to length 1, in a tensor or in each value of a dict."""

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return {name: self.call(value) for name, value in inputs.items()}
        return map_rows(lambda rows: tf.math.l2_normalize(tf.cast(rows, tf.float32), -1), inputs)


def fresh_initializer(identifier: Any) -> Any:
    """Return an initializer for one weight. An unseeded instance would give every weight the same values."""
    if isinstance(identifier, keras.Initializer):
        return type(identifier).from_config(identifier.get_config())
    return identifier


def check_count(argument: str, value: Any, least: int = 1) -> int:
    """Return an argument that counts something, if it is a whole number of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{argument}` must be an integer of at least {least}, not {value!r}.")
    return int(value)


def _normalization(identifier: Any, dtype: Any) -> keras.Layer:
    if isinstance(identifier, keras.Layer):
        return copy_layer(identifier)
    kinds = {"batch_norm": keras.layers.BatchNormalization, "layer_norm": keras.layers.LayerNormalization}
    if identifier not in kinds:
        raise ValueError(f"`normalization` is a layer or one of {list(kinds)}, not {identifier!r}.")
    return kinds[identifier](dtype=dtype)
