"""What all heads share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from martlet.models.core import BatchContext, Block, Scored, call_layer, current_batch, walk
from martlet.models.core.combinators import as_block
from martlet.models.core.config import layer_name, snake_case
from martlet.models.core.features import concat_if_several
from martlet.models.data.batch import MISSING
from martlet.models.outputs.sample_weight import ColumnBasedSampleWeight
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema


class ModelOutput(Block):
    """The base class of heads. A head predicts one target, and brings its own loss and metrics.

    A head is called on a tensor, or on a dict. From a dict it takes the entry under its own full name or
    its target's name, as expert blocks give, or else all entries concatenated.

    Args:
        target: The target's name or column. It may be left out where the model's schema has one that fits.
        pre: A layer before the head: the task's tower.
        post: A layer applied to the predictions, or a `ColumnBasedSampleWeight`.
        name: Replaces the full name, which is `<target>/<class>`, such as `click/binary_output`.
        logits_temperature: Divides the logits in training and evaluation.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("full_name", "column", "pre", "post", "logits_temperature")
    target_tags: ClassVar[tuple[Tags, ...]] = ()

    def __init__(
        self,
        target: Any = None,
        pre: Any = None,
        post: Any = None,
        name: str | None = None,
        logits_temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        column = self._as_target(target)
        kind = snake_case(type(self).__name__)
        full_name = name or (f"{column.name}/{kind}" if column else kind)
        super().__init__(**{"name": layer_name(full_name.replace("/", ".")), "dtype": "float32", **kwargs})
        if not logits_temperature > 0:
            raise ValueError(f"`logits_temperature` must be positive, not {logits_temperature!r}.")
        self.full_name = full_name
        self.column = column
        self.pre = as_block(pre)
        self.post = as_block(post)
        self.logits_temperature = float(logits_temperature)
        if column is not None:
            self.check_target(column)

    @property
    def target(self) -> str | None:
        """The name of the target column."""
        return None if self.column is None else self.column.name

    @property
    def label_schema(self) -> Schema:
        """The columns that the head needs only in training and evaluation."""
        weights = [part.weight_column_name for part in self._weightings()]
        names = [name for name in dict.fromkeys(weights) if name not in (None, self.target)]
        return Schema([*([self.column] if self.column else []), *map(ColumnSchema, names)])

    def default_loss(self) -> keras.losses.Loss:
        """Return a new loss of the head's usual kind."""
        raise NotImplementedError

    def default_metrics(self) -> list[keras.metrics.Metric]:
        """Return new metrics of the head's usual kinds."""
        raise NotImplementedError

    def resolve_loss(self, identifier: Any) -> keras.losses.Loss:
        """Return a loss object for a name, function or object given to `compile`."""
        if identifier is None:
            return self.default_loss()
        loss = keras.losses.get(identifier)
        return loss if isinstance(loss, keras.losses.Loss) else FunctionLoss(loss)

    def metric_arguments(self, metric: keras.Metric, scored: Scored) -> tuple[Any, Any]:
        """Return the labels and predictions in the form that the metric takes."""
        return scored.targets, scored.predictions

    def predict_from(self, inputs: Any, temperature: float, training: bool | None) -> Any:
        """Return the predictions for what the head was called on."""
        raise NotImplementedError

    def prepare_labels(self, labels: Any) -> tuple[Any, tf.Tensor | None]:
        """Return the labels as the loss takes them, and the mask of the rows that have one."""
        raise NotImplementedError

    def check_target(self, column: ColumnSchema) -> None:
        """Refuse a column that the head cannot predict."""

    def bind(self, schema: Schema) -> None:
        """Take the target's full description from the model's schema."""
        if self.column is None:
            targets = schema.select_by_tag(Tags.TARGET)
            fitting = targets.select_by_tag(list(self.target_tags)) or targets
            column = fitting.first if len(fitting) == 1 else None
        else:
            column = schema.get(self.column.name)
        if column is not None and Tags.TARGET in column.tags and not self.built:
            self.check_target(column)
            self.column = column

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        batch = current_batch()
        predictions = self.predict_from(inputs, 1.0 if batch is None else self.logits_temperature, training)
        if self.post is not None:
            predictions = call_layer(self.post, predictions, training)
        if batch is not None:
            labels = self.read_labels(batch)
            targets, mask = self.prepare_labels(labels)
            # Integer labels cannot be NaN, so a flag beside them marks the missing ones.
            if (missing := batch.targets.get(f"{self.target}{MISSING}")) is not None:
                mask = tf.where(missing, 0.0, 1.0 if mask is None else mask)
            batch.scored[self.full_name] = Scored(predictions, targets, self.weigh(batch, labels), mask)
        return predictions

    def tower(self, inputs: Any, training: bool | None) -> Any:
        """Return the head's own part of the inputs, after `pre`, as one tensor."""
        if isinstance(inputs, Mapping):
            inputs = next((inputs[key] for key in (self.full_name, self.target) if key in inputs), inputs)
        if self.pre is not None:
            inputs = call_layer(self.pre, inputs, training)
        return concat_if_several(inputs)

    def read_labels(self, batch: BatchContext) -> Any:
        """Return the head's column of the batch's targets."""
        if self.target is None and len(batch.targets) == 1:
            return next(iter(batch.targets.values()))
        if self.target not in batch.targets:
            wanted = "to be told its target" if self.target is None else f"the target {self.target!r}"
            raise ValueError(f"Head {self.full_name!r} needs {wanted}. The batch has {list(batch.targets)}.")
        return batch.targets[self.target]

    def weigh(self, batch: BatchContext, labels: Any) -> tf.Tensor | None:
        """Return the product of the sample weights in `post`, or None."""
        weights = None
        for weighting in self._weightings():
            factor = weighting.weigh(batch, labels)
            weights = factor if weights is None else weights * factor
        return weights

    def _weightings(self) -> list[ColumnBasedSampleWeight]:
        parts = [] if self.post is None else walk(self.post)
        return [part for part in parts if isinstance(part, ColumnBasedSampleWeight)]

    @classmethod
    def _as_target(cls, target: Any) -> ColumnSchema | None:
        if target is None:
            return None
        if isinstance(target, str):
            return ColumnSchema(target, tags=[Tags.TARGET, *cls.target_tags[:1]])
        columns = as_schema(target)
        if len(columns) != 1:
            raise ValueError(f"{cls.__name__} predicts one column, but got {columns.column_names}.")
        return columns.first


class FunctionLoss(keras.losses.Loss):
    """A loss object for a function of `(labels, predictions)`."""

    def __init__(self, function: Any) -> None:
        super().__init__(name=getattr(function, "__name__", None), dtype="float32")
        self.function = function

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self.function(y_true, y_pred)


def find_heads(layer: keras.Layer) -> list[ModelOutput]:
    """Return the heads in a layer, in the order of their names."""
    heads = [part for part in walk(layer) if isinstance(part, ModelOutput)]
    return sorted(heads, key=lambda head: head.full_name)


def fill_missing(labels: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Return float labels of shape `(n,)` with 0 in place of NaN, and the mask of the others."""
    labels = tf.cast(labels if labels.shape.rank == 1 else tf.reshape(labels, [-1]), tf.float32)
    present = tf.equal(labels, labels)
    return tf.where(present, labels, 0.0), tf.cast(present, tf.float32)
