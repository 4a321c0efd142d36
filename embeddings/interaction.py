"""Pairwise dot products of embeddings, as DLRM uses them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from martlet.embeddings import internals, native


def dot_interaction(
    parts: Sequence[tf.Tensor], keep_first: bool = False, self_interaction: bool = False
) -> tf.Tensor:
    """The dot product of each pair of features, row by row of the upper triangle.

    Each part is (batch, dim) or (batch, features, dim). With `keep_first`, the first feature's
    vector stands in front of the products.
    """
    parts = [tf.convert_to_tensor(part) for part in parts]
    if len({part.shape[-1] for part in parts}) != 1 or any(part.shape.rank not in (2, 3) for part in parts):
        raise ValueError(
            f"Interacting features need one width, but the shapes are {[p.shape for p in parts]}"
        )
    if internals.in_save_context() or tf.config.get_visible_devices("GPU"):
        return stock_dot_interaction(parts, keep_first, self_interaction)
    native.follow_thread_setting()
    internals.mark_unsaveable("This function was traced with a native op in it. Export the model itself.")
    floats = [tf.cast(part, tf.float32) for part in parts]
    dots = native.ops.martlet_dot_interaction(floats, int(keep_first), int(self_interaction))
    longest = _feature_count(parts) - (not self_interaction)
    dots.set_shape((parts[0].shape[0], keep_first * parts[0].shape[-1] + longest * (longest + 1) // 2))
    return tf.cast(dots, parts[0].dtype)


def stock_dot_interaction(parts: Sequence[tf.Tensor], keep_first: bool, self_interaction: bool) -> tf.Tensor:
    """The same from stock ops, for exports and GPUs."""
    count = _feature_count(parts)
    stacked = tf.concat([part if part.shape.rank == 3 else part[:, None] for part in parts], 1)
    products = tf.reshape(tf.matmul(stacked, stacked, transpose_b=True), (-1, count * count))
    upper = np.flatnonzero(np.triu(np.ones((count, count)), 0 if self_interaction else 1))
    dots = tf.gather(products, upper, axis=1)
    return tf.concat([stacked[:, 0], dots], 1) if keep_first else dots


def _feature_count(parts: Sequence[tf.Tensor]) -> int:
    return sum(part.shape[1] if part.shape.rank == 3 else 1 for part in parts)


@tf.RegisterGradient("MartletDotInteraction")
def _gradient(op: Any, upstream: tf.Tensor) -> list[tf.Tensor]:
    options = op.get_attr("keep_first"), op.get_attr("self_interaction")
    gradients = native.ops.martlet_dot_interaction_grad(list(op.inputs), upstream, *options)
    for gradient, part in zip(gradients, op.inputs, strict=True):
        gradient.set_shape(part.shape)
    return gradients
