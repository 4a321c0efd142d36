"""Blocks that turn a dict of features into one tensor, and the names that stand for them."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from martlet.models.core.block import Block
from martlet.models.core.config import register
from martlet.models.core.features import as_features, combine, concat, map_rows, sorted_values
from martlet.models.schema import Schema, Tags, as_schema


@register
class ConcatFeatures(Block):
    """`"concat"`: joins features along the last axis, in the order of their names."""

    def call(self, inputs: Any) -> Any:
        return concat(inputs)


@register
class StackFeatures(Block):
    """`"stack"`: stacks features of one width as `(n, features, width)`, in the order of their names."""

    saved_attributes = ("axis",)

    def __init__(self, axis: int = -2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Any) -> Any:
        return combine(lambda parts: tf.stack(parts, self.axis), same_width(inputs, "stack"))


@register
class ElementwiseSum(Block):
    """`"sum"` or `"element-wise-sum"`: adds features of one width."""

    def call(self, inputs: Any) -> Any:
        return combine(tf.add_n, same_width(inputs, "add"))


@register
class ElementwiseMultiply(Block):
    """`"elementwise-multiply"`: multiplies features of one width."""

    def call(self, inputs: Any) -> Any:
        return combine(lambda parts: functools.reduce(tf.multiply, parts), same_width(inputs, "multiply"))


@register
class ElementwiseSumItemMulti(Block):
    """`"element-wise-sum-item-multi"`: the item id's embedding times the sum of the other features."""

    saved_attributes = ("item_id",)

    def __init__(self, schema: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.item_id: str | None = None
        if schema is not None:
            self.bind(as_schema(schema))

    def bind(self, schema: Schema) -> None:
        """Find the item id in the model's schema."""
        self.item_id = self.item_id or next(iter(schema.select_by_tag(Tags.ITEM_ID).column_names), None)

    def call(self, inputs: Any) -> Any:
        features = as_features(inputs, type(self).__name__)
        if self.item_id not in features or len(features) < 2:
            raise ValueError(
                f"This aggregation needs the item id and another feature, not {sorted(features)}."
            )
        values = same_width(features, "add")
        item = values.pop(sorted(features).index(self.item_id))
        return combine(lambda parts: parts[0] * tf.add_n(parts[1:]), [item, *values])


@register
class CosineSimilarity(Block):
    """`"cosine"` or `"cosine-similarity"`: the cosine between two features, as `(n, 1)`."""

    def call(self, inputs: Any) -> Any:
        values = same_width(inputs, "compare")
        if len(values) != 2:
            raise ValueError(f"A cosine needs two features, but got {len(values)}.")
        unit = [map_rows(lambda rows: tf.math.l2_normalize(rows, -1), value) for value in values]
        return combine(lambda parts: tf.reduce_sum(parts[0] * parts[1], -1, keepdims=True), unit)


@register
class SumResidual(Block):
    """`"sum-residual"`: adds the feature `shortcut_name` to each of the others, then activates."""

    saved_attributes = ("activation", "shortcut_name")

    def __init__(self, activation: Any = "relu", shortcut_name: str = "shortcut", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = keras.activations.get(activation)
        self.shortcut_name = shortcut_name

    def call(self, inputs: Any) -> Any:
        shortcut, others = _split_off(inputs, self.shortcut_name)
        outputs = {
            name: combine(self._add, same_width({name: value, self.shortcut_name: shortcut}, "add"))
            for name, value in others.items()
        }
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _add(self, parts: list[Any]) -> Any:
        return self.activation(tf.add_n(parts))


@register
class AddLeft(Block):
    """`"add-left"`: adds the feature `left_name` to the concatenation of the others."""

    saved_attributes = ("left_name",)

    def __init__(self, left_name: str = "bias", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.left_name = left_name

    def call(self, inputs: Any) -> Any:
        left, others = _split_off(inputs, self.left_name)
        return combine(lambda parts: parts[0] + parts[1], sorted_values([left, concat(others)]))


_BY_NAME: dict[str, Callable[[], Block]] = {
    "add-left": AddLeft,
    "concat": ConcatFeatures,
    "cosine": CosineSimilarity,
    "cosine-similarity": CosineSimilarity,
    "element-wise-sum": ElementwiseSum,
    "element-wise-sum-item-multi": ElementwiseSumItemMulti,
    "elementwise-multiply": ElementwiseMultiply,
    "stack": StackFeatures,
    "sum": ElementwiseSum,
    "sum-residual": SumResidual,
}


def get_aggregation(identifier: Any) -> keras.Layer | None:
    """Return the layer for an aggregation's name. A layer or None comes back as it is."""
    if identifier is None or isinstance(identifier, keras.Layer):
        return identifier
    if not isinstance(identifier, str) or identifier not in _BY_NAME:
        raise ValueError(f"Unknown aggregation {identifier!r}. Pass a layer or one of {list(_BY_NAME)}.")
    return _BY_NAME[identifier]()


def same_width(inputs: Any, verb: str) -> list[Any]:
    """Return the features in order, or an error that gives the width of each."""
    values = sorted_values(inputs)
    widths = [value.shape[-1] for value in values]
    if len(set(widths)) > 1:
        names = sorted(as_features(inputs, verb)) if isinstance(inputs, dict) else range(len(values))
        raise ValueError(
            f"Cannot {verb} features of different widths: {dict(zip(names, widths, strict=True))}."
        )
    return values


def _split_off(inputs: Any, name: str) -> tuple[Any, dict[str, Any]]:
    features = as_features(inputs, "This aggregation")
    if name not in features or len(features) < 2:
        raise ValueError(f"This aggregation needs {name!r} and another feature, but got {sorted(features)}.")
    return features.pop(name), features
