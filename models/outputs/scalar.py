"""Heads that predict one number a row."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from martlet.models.core.config import register
from martlet.models.outputs.base import ModelOutput, fill_missing
from martlet.models.schema import ColumnSchema, Schema, Tags

# In a dict given to a scalar head, this entry of shape (n, 1) bypasses the head's weights.
ADDED_LOGIT = "added_logit"


class ScalarOutput(ModelOutput):
    """A head with one unit. Keywords of `Dense`, such as `kernel_regularizer`, go to that unit."""

    saved_attributes = ("dense",)

    def __init__(
        self,
        target: Any = None,
        pre: Any = None,
        post: Any = None,
        name: str | None = None,
        logits_temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        options = dense_options(kwargs)
        super().__init__(target, pre, post, name, logits_temperature, **kwargs)
        self.dense = keras.layers.Dense(1, dtype="float32", **options)

    def logits(self, inputs: Any, temperature: float, training: bool | None) -> tf.Tensor:
        """Return the unit's output, plus any added logit."""
        if isinstance(inputs, Mapping) and ADDED_LOGIT in inputs:
            added = tf.cast(inputs[ADDED_LOGIT], tf.float32)
            rest = {key: value for key, value in inputs.items() if key != ADDED_LOGIT}
            rest = rest or tf.zeros_like(added)  # With no other input, the unit is only its bias.
            logits = self.dense(self.tower(rest, training)) + added
        else:
            logits = self.dense(self.tower(inputs, training))
        return logits if temperature == 1 else logits / temperature

    def prepare_labels(self, labels: Any) -> tuple[Any, tf.Tensor | None]:
        """Return the labels as `(n, 1)`, and the mask of the rows that have one."""
        labels, mask = fill_missing(labels)
        return tf.expand_dims(labels, 1), mask

    def check_target(self, column: ColumnSchema) -> None:
        """Refuse a column of lists."""
        if column.is_list:
            raise ValueError(
                f"{type(self).__name__} predicts one value a row, but {column.name!r} holds lists."
            )

    def check_model_inputs(self, inputs: Schema) -> None:
        """Refuse a model that reads the target."""
        if self.target in inputs:
            raise ValueError(
                f"Column {self.target!r} is both the target of {self.full_name!r} and an input of the model. "
                "Tag it as a target, or leave it out of the input block's schema."
            )


@register
class BinaryOutput(ScalarOutput):
    """Predicts the probability that a target is 1, as `(n, 1)`. `ModelOutput` describes the arguments.

    >>> model = Model(InputBlock(schema), MLPBlock([64]), BinaryOutput("click"))
    """

    target_tags = (Tags.BINARY,)

    def default_loss(self) -> keras.losses.Loss:
        """Return binary cross-entropy."""
        return keras.losses.BinaryCrossentropy(dtype="float32")

    def default_metrics(self) -> list[keras.metrics.Metric]:
        """Return precision, recall, accuracy and AUC."""
        return [
            keras.metrics.Precision(name="precision"),
            keras.metrics.Recall(name="recall"),
            keras.metrics.BinaryAccuracy(name="binary_accuracy"),
            keras.metrics.AUC(name="auc"),
        ]

    def predict_from(self, inputs: Any, temperature: float, training: bool | None) -> Any:
        """Return probabilities, from which Keras's losses recover the logits."""
        return keras.activations.sigmoid(self.logits(inputs, temperature, training))

    def check_target(self, column: ColumnSchema) -> None:
        """Refuse a column that is known to hold more than two values."""
        super().check_target(column)
        if Tags.BINARY in column.tags:
            return
        domain = column.float_domain or column.int_domain
        is_share = domain is not None and domain.min == 0 and domain.max == 1
        if (column.cardinality or 0) > 2 or (Tags.REGRESSION in column.tags and not is_share):
            raise ValueError(
                f"BinaryOutput needs labels of 0 and 1, but {column.name!r} has others. "
                "Use RegressionOutput or CategoricalOutput, or derive a binary column."
            )


@register
class RegressionOutput(ScalarOutput):
    """Predicts a number, as `(n, 1)`. `ModelOutput` describes the arguments.

    Where the schema knows the target's mean and spread, the unit's output is in standard deviations from
    that mean, so that a target of any size is learnt equally fast. Predictions are in the target's units.
    """

    target_tags = (Tags.REGRESSION, Tags.CONTINUOUS)

    def default_loss(self) -> keras.losses.Loss:
        """Return the mean squared error."""
        return keras.losses.MeanSquaredError(dtype="float32")

    def default_metrics(self) -> list[keras.metrics.Metric]:
        """Return the root of the mean squared error."""
        return [keras.metrics.RootMeanSquaredError(name="root_mean_squared_error")]

    def predict_from(self, inputs: Any, temperature: float, training: bool | None) -> Any:
        """Return values in the target's units."""
        values = self.logits(inputs, temperature, training)
        scaling = self.column.properties.get("scaling") if self.column else None
        if not scaling:
            return values
        center, spread = scaling["mean"], scaling["std"]
        if scaling["log"]:  # the same point and slope, back in the target's units
            center, spread = math.copysign(math.expm1(abs(center)), center), math.exp(abs(center)) * spread
        return values * spread + center

    def check_target(self, column: ColumnSchema) -> None:
        """Refuse classes, whose labels arrive as positions rather than values."""
        super().check_target(column)
        classes = column.properties.get("classes")
        if classes is not None and classes != list(range(len(classes))):
            raise ValueError(
                f"RegressionOutput needs numbers, but the schema makes {column.name!r} a set of classes. "
                "If it holds numbers, list it under `continuous=` in Schema.infer."
            )


def dense_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the keywords that belong to a head's dense layer."""
    return {key: kwargs.pop(key) for key in list(kwargs) if key.startswith(("kernel_", "bias_", "use_bias"))}


def BinaryClassificationTask(
    target: Any = None, task_name: str | None = None, task_block: Any = None, **kwargs: Any
) -> BinaryOutput:
    """Merlin's older name for `BinaryOutput`. A schema stands for its binary target."""
    return BinaryOutput(sole_target(target, BinaryOutput), pre=task_block, name=task_name, **kwargs)


def RegressionTask(
    target: Any = None, task_name: str | None = None, task_block: Any = None, **kwargs: Any
) -> RegressionOutput:
    """Merlin's older name for `RegressionOutput`. A schema stands for its regression target."""
    return RegressionOutput(sole_target(target, RegressionOutput), pre=task_block, name=task_name, **kwargs)


def sole_target(target: Any, head: type[ModelOutput]) -> Any:
    """Narrow a schema of several columns to the targets that fit a head."""
    if hasattr(target, "column_schemas") and len(target) > 1:
        return Schema(target).select_by_tag(Tags.TARGET).select_by_tag(list(head.target_tags))
    return target
