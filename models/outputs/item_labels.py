"""Pairs each query with the item that it should predict, and refuses a model that can see that item."""

import itertools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from martlet.models.blocks.sequences import HAS_LABEL, MASKED_STEPS, last_step, latest_steps
from martlet.models.blocks.transformer import TransformerBlock
from martlet.models.core import BatchContext, walk
from martlet.models.core.calling import CONVOLUTIONS
from martlet.models.data.batch import MISSING


class Pairs(NamedTuple):
    """Queries and their items, which count only where `valid`. `rows` are their rows in the batch."""

    queries: tf.Tensor
    ids: tf.Tensor
    valid: tf.Tensor
    rows: tf.Tensor | None = None


class Sight(NamedTuple):
    """How a model's steps see each other."""

    hides: bool  # masked steps
    ahead: list[str]  # the layers through which a step sees those after it
    too_early: list[str]  # the layers through which it sees others before any are hidden

    @classmethod
    def of(cls, model: keras.Layer) -> "Sight":
        """Look through a model's layers."""
        parts = _in_order(model)
        earlier = list(itertools.takewhile(lambda part: getattr(part, "masking", None) != "masked", parts))
        return cls(
            len(earlier) < len(parts),
            [type(part).__name__ for part in parts if _sees_ahead(part)],
            [type(part).__name__ for part in earlier if _mixes_steps(part)],
        )


def _in_order(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers as they run. A transformer's `pre` comes before the transformer."""
    if isinstance(layer, TransformerBlock):
        before, after = ([] if part is None else _in_order(part) for part in (layer.pre, layer.post))
        return [*before, layer, *after]
    if hasattr(layer, "named_children"):
        return [layer, *(part for _, child in layer.named_children() for part in _in_order(child))]
    return walk(layer)


def _mixes_steps(layer: keras.Layer) -> bool:
    if isinstance(layer, CONVOLUTIONS):
        return layer.kernel_size != (1,)
    return isinstance(layer, TransformerBlock | keras.layers.RNN | keras.layers.Bidirectional)


def _sees_ahead(layer: keras.Layer) -> bool:
    if isinstance(layer, TransformerBlock):
        return layer.masking != "causal"
    if isinstance(layer, CONVOLUTIONS):
        return layer.padding != "causal" and _mixes_steps(layer)
    return isinstance(layer, keras.layers.Bidirectional) or getattr(layer, "go_backwards", False)


def pair_up(queries: Any, labels: Any, name: str, batch: BatchContext, sight: Sight | None) -> Pairs:
    """Return the pairs of a batch whose column `name` holds `labels`: one a row, or one a step."""
    if isinstance(labels, tf.RaggedTensor):
        _check_steps(queries, name, batch, sight)
        lengths = queries.row_lengths()  # A block may have kept only the latest steps.
        ids = _as_keys(latest_steps(labels, lengths).values)
        chosen = latest_steps(batch.targets.get(HAS_LABEL, tf.ones_like(labels, tf.bool)), lengths).values
        steps = tf.where(chosen & _is_present(ids))[:, 0]
        vectors, rows = tf.gather(queries.values, steps), tf.gather(queries.value_rowids(), steps)
        return Pairs(vectors, tf.gather(ids, steps), tf.ones_like(steps, tf.bool), rows)

    if labels.dtype.is_floating and labels.shape.rank == 2:
        labels = tf.argmax(labels, 1)  # from ToTarget(one_hot=True)
    ids = _as_keys(labels if labels.shape.rank == 1 else tf.reshape(labels, [-1]))
    valid = _is_present(ids) & batch.targets.get(HAS_LABEL, True)
    missing = batch.targets.get(name + MISSING, batch.features.get(name + MISSING))
    return Pairs(last_step(queries), ids, valid if missing is None else valid & ~missing)


def _check_steps(queries: Any, name: str, batch: BatchContext, sight: Sight | None) -> None:
    if HAS_LABEL not in batch.targets and name in batch.features:
        raise ValueError(
            f"The sequence {name!r} is both input and target, so the model would only learn to copy it. "
            f"Pass a transform, such as `pre=SequencePredictNext(schema, {name!r})`."
        )
    if not isinstance(queries, tf.RaggedTensor):
        raise ValueError(
            f"There is a label for each step of {name!r}, but the model gives one vector a row. "
            "Use SequencePredictLast or SequencePredictRandom, or keep the steps."
        )
    if sight and MASKED_STEPS in batch.targets and not sight.hides:
        raise ValueError(
            "Nothing hides the masked steps, so the model would see its labels. Give the transform its "
            "`transformer=`, or use TransformerBlock(masking='masked')."
        )
    if sight and MASKED_STEPS in batch.targets and sight.too_early:
        raise ValueError(
            f"{sight.too_early[0]} shows each step to its neighbours before the masked ones are hidden, so "
            "the model would see its labels. Put it after the masked TransformerBlock."
        )
    if sight and MASKED_STEPS not in batch.targets and sight.ahead:
        raise ValueError(
            f"Through {sight.ahead[0]} a step sees the next item, which is its label. Make the layer causal "
            "(give the transform its `transformer=`), or use SequencePredictLast."
        )


def _as_keys(ids: tf.Tensor) -> tf.Tensor:
    return tf.cast(ids, tf.int64) if ids.dtype.is_integer and ids.dtype != tf.uint64 else ids


def _is_present(ids: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(ids, "") if ids.dtype == tf.string else tf.ones_like(ids, tf.bool)
