"""The head that picks one of several classes."""

from typing import Any

import keras
import tensorflow as tf

import martlet.embeddings as de
from martlet.models.core import Scored
from martlet.models.core.config import register
from martlet.models.outputs.base import ModelOutput, fill_missing
from martlet.models.outputs.contrastive import tied_head
from martlet.models.outputs.losses import candidate_loss, candidate_metric_arguments
from martlet.models.outputs.scalar import dense_options, sole_target
from martlet.models.outputs.topk_metrics import default_topk_metrics
from martlet.models.schema import ColumnSchema, Schema, Tags

_MAX_CLASSES = 2**24  # labels travel as float32


@register
class CategoricalOutput(ModelOutput):
    """Predicts one of several classes, as logits of shape `(n, classes)`.

    Column `i` belongs to `classes[i]`. Labels may be positions or one-hot rows.

    Args:
        to_call: The target's name, column or schema. `target=` is the same. An `EmbeddingTable` gives a
            `ContrastiveOutput` tied to it, which trains by sampled softmax and predicts over all its keys.
        target_name: The column to read labels from, if it has another name.

    `ModelOutput` describes the other arguments.
    """

    saved_attributes = ("dense",)
    target_tags = (Tags.MULTI_CLASS, Tags.CATEGORICAL)

    def __new__(cls, to_call: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(to_call, de.DynamicEmbedding):
            return tied_head(to_call, *args, **kwargs)
        return super().__new__(cls, to_call, *args, **kwargs)

    def __init__(
        self,
        to_call: Any = None,
        target_name: str | None = None,
        pre: Any = None,
        post: Any = None,
        logits_temperature: float = 1.0,
        name: str | None = None,
        target: Any = None,
        **kwargs: Any,
    ) -> None:
        column = self._as_target(
            next((item for item in (to_call, target, target_name) if item is not None), None)
        )
        if to_call is not None and target is not None:
            target_name = getattr(target, "name", target)
        if column is not None and target_name is not None:
            column = column.with_name(target_name)
        options = dense_options(kwargs)
        super().__init__(column, pre, post, name, logits_temperature, **kwargs)
        # A head that was given only a name learns its width from the model's schema.
        self.dense = keras.layers.Dense(max(len(self.classes), 1), dtype="float32", **options)

    @property
    def classes(self) -> Any:
        """The label that each column of the logits stands for."""
        if self.column is None:
            return []
        domain = self.column.int_domain
        size = 0 if domain is None or domain.max is None else domain.max + 1
        return self.column.properties.get("classes") or range(2 if Tags.BINARY in self.column.tags else size)

    def bind(self, schema: Schema) -> None:
        """Take the target's classes from the model's schema."""
        if not self.classes:
            super().bind(schema)
            self.dense.units = max(len(self.classes), 1)

    def check_target(self, column: ColumnSchema) -> None:
        """Refuse a target that is no set of classes."""
        if Tags.REGRESSION in column.tags or Tags.CONTINUOUS in column.tags:
            raise ValueError(
                f"CategoricalOutput needs classes, but the schema makes {column.name!r} a number. "
                "List it under `categorical=` in Schema.infer."
            )
        if (
            column.int_domain
            and (column.int_domain.max or 0) >= _MAX_CLASSES
            and "classes" not in column.properties
        ):
            raise ValueError(
                f"Target {column.name!r} has too many classes. Tie the head to its EmbeddingTable."
            )

    def default_loss(self) -> keras.losses.Loss:
        """Return cross-entropy from logits."""
        return candidate_loss(None)

    def default_metrics(self) -> list[keras.metrics.Metric]:
        """Return accuracy and, with more than ten classes, the five top-k metrics at 10."""
        ranking = default_topk_metrics(10) if len(self.classes) > 10 else []
        return [keras.metrics.CategoricalAccuracy(name="accuracy"), *ranking]

    def resolve_loss(self, identifier: Any) -> keras.losses.Loss:
        """Return a loss object. Every form of cross-entropy is computed from the logits."""
        return candidate_loss(identifier)

    def metric_arguments(self, metric: keras.Metric, scored: Scored) -> tuple[Any, Any]:
        """Return the labels and predictions in the form that the metric takes."""
        return candidate_metric_arguments(metric, scored.targets, scored.predictions)

    def predict_from(self, inputs: Any, temperature: float, training: bool | None) -> Any:
        """Return the logits."""
        if not self.classes:
            raise ValueError(
                f"Head {self.full_name!r} does not know the classes of {self.target!r}. Give it a target "
                "column from Schema.infer, or one with an integer domain."
            )
        logits = self.dense(self.tower(inputs, training))
        return logits if temperature == 1 else logits / temperature

    def prepare_labels(self, labels: Any) -> tuple[Any, tf.Tensor | None]:
        """Return one-hot labels, and the mask of the rows that have one."""
        count = len(self.classes)
        if labels.shape.rank == 2 and labels.shape[1] != 1:
            labels = tf.cast(labels, tf.float32)
            labels = tf.where(tf.math.is_nan(labels), 0.0, labels)
            return labels, tf.cast(tf.reduce_any(labels != 0, axis=1), tf.float32)
        positions, mask = fill_missing(labels)
        tf.debugging.Assert(
            tf.reduce_all((positions >= 0) & (positions < count)),
            [f"Target {self.target!r} has a label outside its {count} classes."],
        )
        return tf.one_hot(tf.cast(positions, tf.int32), count), mask


def MultiClassClassificationTask(
    target_name: Any = None, task_name: str | None = None, task_block: Any = None, **kwargs: Any
) -> CategoricalOutput:
    """Merlin's older name for `CategoricalOutput`."""
    target = sole_target(target_name, CategoricalOutput)
    return CategoricalOutput(target, pre=task_block, name=task_name, **kwargs)
