"""Transforms for `fit(pre=...)` that turn a sequence into inputs and the labels to predict from them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from martlet.models.blocks.sequences import HAS_LABEL, MASKED_STEPS, slice_steps, step_at
from martlet.models.blocks.transformer import TransformerBlock
from martlet.models.core import Block, walk
from martlet.models.core.config import register
from martlet.models.core.features import prepare_features
from martlet.models.schema import Schema, Tags, as_schema

Batch = tuple[dict[str, Any], dict[str, Any]]


class SequenceTransform(Block):
    """The base class. Outside training, it holds out each sequence's last item, so that results repeat.

    Args:
        schema: Its sequences are cut in step: the columns tagged `SEQUENCE`, or else all lists.
        target: The name, tag or column of the sequence to predict.
        transformer: A `TransformerBlock` whose `masking` is to be set to suit this transform.
        seed: For the transforms that draw at random.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("target", "sequence_names")
    masking: ClassVar[str | None] = None

    def __init__(self, schema: Any, target: Any, transformer: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        schema = as_schema(schema)
        lists = as_schema([column for column in schema if column.is_list])
        if isinstance(target, Tags):
            named = lists.select_by_tag(target)
        else:
            named = lists.select_by_name(
                target if isinstance(target, str) else as_schema(target).column_names
            )
        if len(named) != 1:
            raise ValueError(f"`target` must be one of the lists {lists.column_names}, not {target!r}.")
        self.target = named.first.name
        self.sequence_names = tuple(((lists.select_by_tag(Tags.SEQUENCE) or lists) + named).column_names)
        if transformer is not None:
            blocks = [part for part in walk(transformer) if isinstance(part, TransformerBlock)]
            if not blocks:
                raise TypeError(
                    f"`transformer` must be a TransformerBlock, not {type(transformer).__name__}."
                )
            for block in blocks:
                block.masking = self.masking or block.masking

    def check_model_inputs(self, inputs: Schema) -> None:
        """Refuse a model that reads a sequence which this would leave whole."""
        sequences = inputs.select_by_tag(Tags.SEQUENCE).excluding_by_name(self.sequence_names)
        if whole := [column.name for column in sequences if column.is_list]:
            raise ValueError(
                f"The model reads {whole}, which {type(self).__name__} does not cut, so it would see the "
                "step that it is to predict. Give the transform those columns too. If one does not run in "
                f"step with {self.target!r}, take the tag SEQUENCE off it."
            )

    def call(self, inputs: Any, targets: Any = None, training: bool | None = None) -> Batch:
        features = prepare_features(inputs)
        if not isinstance(targets, Mapping | None):
            raise ValueError(f"{type(self).__name__} takes its targets as a dict by name, or none.")
        targets = prepare_features(targets or {})
        items = features.get(self.target, targets.get(self.target))
        if not isinstance(items, tf.RaggedTensor):
            raise ValueError(f"The batch has no sequence {self.target!r}. It has {sorted(features)}.")
        checks = [
            tf.debugging.Assert(
                tf.reduce_all(tf.equal(features[name].row_lengths(), items.row_lengths())),
                [f"Sequences {name!r} and {self.target!r} differ in length in some row."],
            )
            for name in self.sequence_names
            if name in features and name != self.target
        ]
        with tf.control_dependencies(checks):
            features, labels = self.split(features, items, bool(training))
        return features, targets | labels

    def split(self, features: dict[str, Any], items: tf.RaggedTensor, training: bool) -> Batch:
        """Return what the model sees, and the labels."""
        return self.predict_step(features, items, items.row_lengths() - 1)

    def predict_step(self, features: dict[str, Any], items: tf.RaggedTensor, positions: tf.Tensor) -> Batch:
        """Predict one step of each row from those before it. A row with none before has no label."""
        labels = {self.target: step_at(items, positions), HAS_LABEL: positions > 0}
        return self.first_steps(features, tf.maximum(positions, 0)), labels

    def first_steps(self, features: dict[str, Any], lengths: tf.Tensor) -> dict[str, Any]:
        """Return the features with every sequence cut to these lengths."""
        names = [name for name in self.sequence_names if name in features]
        return features | {name: slice_steps(features[name], 0, lengths) for name in names}


@register
class SequencePredictLast(SequenceTransform):
    """Predicts each sequence's last item from the others. `SequenceTransform` describes the arguments."""


@register
class SequenceMaskLast(SequenceTransform):
    """Predicts each sequence's last item with a masked transformer, which puts its mask in that place."""

    masking = "masked"


@register
class SequencePredictNext(SequenceTransform):
    """Predicts every item from those before it, with a causal transformer or an RNN that returns sequences.

    Evaluation scores every step too, or with `evaluate_last` only the last.

    >>> model.fit(sessions, batch_size=128, pre=SequencePredictNext(schema, "item_id"))
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("evaluate_last",)
    masking = "causal"

    def __init__(
        self, schema: Any, target: Any, transformer: Any = None, *, evaluate_last: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(schema, target, transformer, **kwargs)
        self.evaluate_last = evaluate_last

    def split(self, features: dict[str, Any], items: tf.RaggedTensor, training: bool) -> Batch:
        """Return all steps but the last, and as labels all but the first."""
        if self.evaluate_last and not training:
            return super().split(features, items, training)
        lengths = tf.maximum(items.row_lengths() - 1, 0)
        labels = slice_steps(items, 1, lengths)
        return self.first_steps(features, lengths), {
            self.target: labels,
            HAS_LABEL: tf.ones_like(labels, tf.bool),
        }


@register
class SequencePredictRandom(SequenceTransform):
    """Cuts each sequence at a random step, and predicts the item there from those before it."""

    def __init__(
        self, schema: Any, target: Any, transformer: Any = None, *, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(schema, target, transformer, **kwargs)
        self.seed_generator = keras.random.SeedGenerator(seed)

    def split(self, features: dict[str, Any], items: tf.RaggedTensor, training: bool) -> Batch:
        """Return the steps before a random one, and that one's item."""
        if not training:
            return super().split(features, items, training)
        lengths = items.row_lengths()
        return self.predict_step(features, items, lengths - 1 - _below(lengths - 1, self.seed_generator))


@register
class SequenceMaskRandom(SequenceTransform):
    """Hides a share `masking_prob` of each sequence from a masked transformer, which predicts those items.

    One step of each sequence is always hidden, and of two or more steps one is always left.
    """

    masking = "masked"

    def __init__(
        self,
        schema: Any,
        target: Any,
        masking_prob: float = 0.2,
        transformer: Any = None,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(masking_prob, keras.Layer):  # in the place that it has in the other transforms
            masking_prob, transformer = 0.2, masking_prob
        super().__init__(schema, target, transformer, **kwargs)
        if not 0 < masking_prob < 1:
            raise ValueError(f"`masking_prob` lies between 0 and 1, not {masking_prob!r}.")
        self.masking_prob = masking_prob
        self.seed_generator = keras.random.SeedGenerator(seed)

    def split(self, features: dict[str, Any], items: tf.RaggedTensor, training: bool) -> Batch:
        """Return whole sequences, and the steps to hide."""
        if not training:
            return super().split(features, items, training)
        lengths, rows = items.row_lengths(), items.value_rowids()
        positions = tf.ragged.range(lengths).values
        hidden = _below(lengths, self.seed_generator)
        shown = (hidden + 1 + _below(lengths - 1, self.seed_generator)) % tf.maximum(lengths, 1)
        drawn = keras.random.uniform((tf.size(rows),), seed=self.seed_generator) < self.masking_prob
        masked = tf.equal(positions, tf.gather(hidden, rows)) | (
            drawn & tf.not_equal(positions, tf.gather(shown, rows))
        )
        steps = items.with_values(masked)
        return features, {self.target: items, HAS_LABEL: steps, MASKED_STEPS: steps}


def _below(limits: tf.Tensor, seed: keras.random.SeedGenerator) -> tf.Tensor:
    """Return a random whole number below each limit, or 0 where there is none."""
    draws = keras.random.randint((tf.size(limits),), 0, 2**31 - 1, seed=seed)
    return tf.cast(draws, limits.dtype) % tf.maximum(limits, 1)
