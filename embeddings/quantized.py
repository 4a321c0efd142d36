"""Exported rows in 8 bits: each is int8 values, and one byte for their scale."""

import numpy as np
import tensorflow as tf

# Four steps to each doubling, from 2**-40, so that a row's largest value is at least 107 of 127.
_SCALES = np.exp2(np.arange(256) / 4 - 40).astype(np.float32)


def quantize(rows: np.ndarray) -> np.ndarray:
    """The rows as int8, with each one's scale in a last column."""
    codes = np.searchsorted(_SCALES, np.abs(rows).max(axis=1) / 127)
    if codes.max(initial=0) >= len(_SCALES):
        raise ValueError(f"quantize: a row has a value over {127 * _SCALES[-1]:.0e}, which int8 cannot hold.")
    return np.column_stack([np.rint(rows / _SCALES[codes, None]), codes - 128]).astype(np.int8)


def dequantize(stored: tf.Tensor) -> tf.Tensor:
    scales = tf.gather(_SCALES, tf.cast(stored[:, -1:], tf.int32) + 128)
    return tf.cast(stored[:, :-1], tf.float32) * scales
