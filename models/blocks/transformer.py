"""Self-attention over ragged sequences."""

from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from martlet.models.blocks.mlp import check_count
from martlet.models.blocks.sequences import MASKED_STEPS, SequenceAggregator, as_steps, latest_steps
from martlet.models.core import Block, call_layer, current_batch
from martlet.models.core.combinators import as_block
from martlet.models.core.config import register
from martlet.models.core.features import concat_if_several

_FARTHEST = 32  # steps farther apart share one learnt bias
_POOLINGS = {
    "sequence_mean": "mean",
    "sequence_last": "last",
    "sequence_first": "first",
    "sequence_cls_index": "last",
}


@register
class TransformerBlock(Block):
    """A transformer from sequences of width `d_model` to ragged sequences of the same width.

    Attention knows only how far apart two steps are, through a bias for each distance. So no position goes
    untrained, and a history may be longer in serving than it was in training.

    Args:
        d_model: The width of a step.
        n_head: Attention heads, which divide `d_model` among them.
        n_layer: Layers, each with attention and a dense network, normalized before either.
        hidden_act: The dense network's activation.
        initializer_range: The spread of new weights. The default is Glorot's.
        pre: A layer before the block.
        post: A layer after it, or a pooling: "sequence_mean", "sequence_last" or "sequence_first".
        masking: "causal": a step sees only those before it, as in SASRec. "masked": a step sees all, but a
            learnt vector replaces those that `SequenceMaskRandom` hides, and is otherwise appended to stand
            for the next item, as in BERT4Rec. None: a step sees all, for a label of the whole sequence.
        max_length: Only this many of the latest steps are read and returned.
        inner_dim: The dense network's width. The default is `4 * d_model`.

    >>> Model(inputs, MLPBlock([64]), TransformerBlock(64), CategoricalOutput(item_table))
    """

    saved_attributes: ClassVar[tuple[str, ...]] = (
        "d_model",
        "masking",
        "max_length",
        "pre",
        "dropout",
        "layers",
        "norm",
        "post",
    )

    def __init__(
        self,
        d_model: int,
        n_head: int = 2,
        n_layer: int = 2,
        hidden_act: Any = "gelu",
        initializer_range: float | None = None,
        layer_norm_eps: float = 1e-6,
        dropout: float = 0.2,
        *,
        pre: Any = None,
        post: Any = None,
        masking: str | None = "causal",
        max_length: int = 512,
        inner_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if check_count("d_model", d_model) % check_count("n_head", n_head):
            raise ValueError(
                f"`d_model` must be a multiple of `n_head`, but they are {d_model} and {n_head}."
            )
        if masking not in ("causal", "masked", None):
            raise ValueError(f"`masking` is 'causal', 'masked' or None, not {masking!r}.")
        if isinstance(post, str) and post not in _POOLINGS:
            raise ValueError(f"`post` is a layer or one of {list(_POOLINGS)}, not {post!r}.")
        inner_dim = 4 * d_model if inner_dim is None else check_count("inner_dim", inner_dim)
        self.d_model = int(d_model)
        self.masking = masking
        self.max_length = check_count("max_length", max_length)
        self.pre = as_block(pre)
        self.dropout = keras.layers.Dropout(dropout)
        self.layers = tuple(
            AttentionLayer(d_model, n_head, inner_dim, hidden_act, initializer_range, layer_norm_eps, dropout)
            for _ in range(check_count("n_layer", n_layer))
        )
        self.norm = keras.layers.LayerNormalization(epsilon=layer_norm_eps)
        self.post = SequenceAggregator(_POOLINGS[post]) if isinstance(post, str) else as_block(post)

    def build(self, input_shape: Any) -> None:
        """Create the vector that stands for a hidden step."""
        self.mask_vector = self.add_weight(name="mask_vector", shape=(self.d_model,), initializer="uniform")

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        steps = as_steps(concat_if_several(inputs), mask)
        if self.pre is not None:
            steps = call_layer(self.pre, steps, training)
        if not isinstance(steps, tf.RaggedTensor) or steps.shape[-1] != self.d_model:
            raise ValueError(
                f"TransformerBlock needs sequences of width {self.d_model}, not shape {steps.shape}. Embed "
                f"lists with `sequence_combiner=None`, and put MLPBlock([{self.d_model}]) before the block."
            )
        steps = tf.cast(steps, self.compute_dtype)
        steps = latest_steps(self._hide(steps) if self.masking == "masked" else steps, self.max_length)

        lengths = steps.row_lengths()
        is_step = tf.sequence_mask(lengths, tf.maximum(tf.reduce_max(lengths), 1))
        rows = self.dropout(tf.convert_to_tensor(steps.values), training=training)
        for layer in self.layers:
            rows = layer(rows, is_step, causal=self.masking == "causal", training=training)
        steps = steps.with_values(self.norm(rows))
        return steps if self.post is None else call_layer(self.post, steps, training)

    def _hide(self, steps: tf.RaggedTensor) -> tf.RaggedTensor:
        vector = tf.cast(self.mask_vector, steps.dtype)
        batch = current_batch()
        if batch is None or MASKED_STEPS not in batch.targets:
            return tf.concat([steps, tf.tile(vector[None, None], [steps.nrows(), 1, 1])], 1)
        hidden = latest_steps(batch.targets[MASKED_STEPS], steps.row_lengths())
        return steps.with_values(tf.where(hidden.values[:, None], vector, steps.values))


@register
class AttentionLayer(Block):
    """One layer of a transformer. It takes all sequences' steps as rows, and pads only for attention."""

    def __init__(
        self,
        width: int,
        heads: int,
        inner_dim: int,
        activation: Any,
        spread: float | None,
        epsilon: float,
        dropout: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)

        def dense(units: int, activation: Any = None) -> keras.Layer:
            initializer = (
                "glorot_uniform" if spread is None else keras.initializers.TruncatedNormal(0, spread)
            )
            return keras.layers.Dense(units, activation, kernel_initializer=initializer)

        self.width, self.heads = width, heads
        self.attention_norm = keras.layers.LayerNormalization(epsilon=epsilon)
        self.projections, self.merge = dense(3 * width), dense(width)
        self.dense_norm = keras.layers.LayerNormalization(epsilon=epsilon)
        self.expand, self.shrink = dense(inner_dim, activation), dense(width)
        self.dropout = keras.layers.Dropout(dropout)

    def build(self, input_shape: Any) -> None:
        """Create each head's bias for each distance."""
        shape = (2 * _FARTHEST + 1, self.heads)
        self.distance_bias = self.add_weight(
            name="distances", shape=shape, initializer="zeros", autocast=False
        )

    def call(self, rows: Any, is_step: Any, causal: bool = True, training: bool | None = None) -> Any:
        attended = self._attend(self.projections(self.attention_norm(rows)), is_step, causal)
        rows += self.dropout(self.merge(attended), training=training)
        return rows + self.dropout(self.shrink(self.expand(self.dense_norm(rows))), training=training)

    def _attend(self, projected: tf.Tensor, is_step: tf.Tensor, causal: bool) -> tf.Tensor:
        places, (count, length) = tf.where(is_step), tf.unstack(tf.shape(is_step, tf.int64))
        size = self.width // self.heads
        padded = tf.scatter_nd(places, projected, [count, length, 3 * self.width])
        padded = tf.transpose(tf.reshape(padded, [count, length, 3, self.heads, size]), [2, 0, 3, 1, 4])
        query, key, value = tf.unstack(padded, 3)
        logits = tf.cast(tf.matmul(query * size**-0.5, key, transpose_b=True), tf.float32)
        logits += self._bias(length, causal)
        if not causal:  # A causal step never reaches the padding, which comes after it.
            logits += tf.where(is_step, 0.0, -1e9)[:, None, None, :]
        mixed = tf.matmul(tf.cast(tf.nn.softmax(logits), value.dtype), value)
        return tf.reshape(tf.gather_nd(tf.transpose(mixed, [0, 2, 1, 3]), places), [-1, self.width])

    def _bias(self, length: tf.Tensor, causal: bool) -> tf.Tensor:
        """Return `(heads, length, length)`: what is learnt, on a fixed slope (ALiBi, Press et al. 2022)."""
        distance = tf.range(length)[:, None] - tf.range(length)
        learnt = tf.gather(
            tf.convert_to_tensor(self.distance_bias) + 0.0,  # A copy, so that the gradient is dense.
            tf.clip_by_value(distance, -_FARTHEST, _FARTHEST) + _FARTHEST,
        )
        slopes = 2.0 ** -np.linspace(1, 6, self.heads, dtype=np.float32)
        bias = tf.transpose(learnt - tf.cast(tf.abs(distance), tf.float32)[..., None] * slopes, [2, 0, 1])
        return tf.where(distance < 0, -1e9, bias) if causal else bias


# Merlin's names choose between the two kinds of attention. Nothing else of those architectures is kept.
GPT2Block = TransformerBlock
BertBlock = AlbertBlock = RobertaBlock = partial(TransformerBlock, masking=None)
BertBlock.__doc__ = "A `TransformerBlock` in which each step sees the whole sequence."


def XLNetBlock(
    d_model: int, n_head: int, n_layer: int, attn_type: str = "bi", **kwargs: Any
) -> TransformerBlock:
    """Merlin's name for a `TransformerBlock` that sees both ways or, with `attn_type="uni"`, is causal."""
    if attn_type not in ("bi", "uni"):
        raise ValueError(f"`attn_type` is 'bi' or 'uni', not {attn_type!r}.")
    return TransformerBlock(
        d_model, n_head, n_layer, masking="causal" if attn_type == "uni" else None, **kwargs
    )
