"""Small blocks that route tensors."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from martlet.models.core.block import Block
from martlet.models.core.calling import call_layer
from martlet.models.core.config import register


@register
class NoOp(Block):
    """Returns its input."""

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        return available, set()

    def call(self, inputs: Any) -> Any:
        return inputs


@register
class AsTabular(Block):
    """Returns `{output_name: inputs}`."""

    saved_attributes = ("output_name",)

    def __init__(self, output_name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_name = output_name

    def call(self, inputs: Any) -> dict[str, Any]:
        return {self.output_name: inputs}


@register
class MapValues(Block):
    """Applies one layer to each value of a dict, or to a tensor."""

    saved_attributes = ("layer",)

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = layer

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if isinstance(inputs, Mapping):
            return {name: call_layer(self.layer, inputs[name], training) for name in sorted(inputs)}
        return call_layer(self.layer, inputs, training)


@register
class Cond(Block):
    """Takes each row from `true` where `condition` holds, and else from `false` or the input.

    `condition` returns one boolean for the batch, or one for each row. Both branches always run.
    """

    saved_attributes = ("condition", "true", "false")

    def __init__(
        self, condition: keras.Layer, true: keras.Layer, false: keras.Layer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.condition = condition
        self.true = true
        self.false = NoOp() if false is None else false

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        condition, true, false = (
            call_layer(layer, inputs, training) for layer in (self.condition, self.true, self.false)
        )

        def choose(if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
            by_row = tf.reshape(tf.cast(condition, tf.bool), [-1] + [1] * (if_true.shape.rank - 1))
            return tf.where(by_row, if_true, tf.cast(if_false, if_true.dtype))

        return tf.nest.map_structure(choose, true, false)
