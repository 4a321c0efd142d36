"""Calling any layer on what the block before it returned."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from martlet.embeddings.internals import flatten_layers
from martlet.models.core.features import concat, map_rows, pool, sorted_values

_MERGES = (
    layers.Add,
    layers.Average,
    layers.Concatenate,
    layers.Dot,
    layers.Maximum,
    layers.Minimum,
    layers.Multiply,
    layers.Subtract,
)
CONVOLUTIONS = (layers.Conv1D, layers.DepthwiseConv1D, layers.SeparableConv1D)
_ON_STEPS = (
    *CONVOLUTIONS,
    layers.Bidirectional,
    layers.GlobalAveragePooling1D,
    layers.GlobalMaxPooling1D,
    layers.RNN,
    layers.SpatialDropout1D,
    layers.TimeDistributed,
)
_ROW_WISE = (
    layers.Activation,
    layers.AlphaDropout,
    layers.BatchNormalization,
    layers.Dense,
    layers.Dropout,
    layers.ELU,
    layers.GaussianDropout,
    layers.GaussianNoise,
    layers.LayerNormalization,
    layers.LeakyReLU,
    layers.PReLU,
    layers.ReLU,
    layers.RMSNormalization,
    layers.UnitNormalization,
)


def call_layer(layer: keras.Layer, inputs: Any, training: bool | None = None) -> Any:
    """Call a layer as the combinators do, so that plain Keras layers fit anywhere.

    Every layer gets its own copy of a dict. Keras's merging layers get its values in key order, and
    `Dense`, RNNs and their like get them concatenated. Ragged sequences go step by step through those
    that work on rows. For RNNs, convolutions and their like they are padded, and come back ragged.
    """
    if isinstance(inputs, Mapping):
        if isinstance(layer, _MERGES):
            return layer(sorted_values(inputs))
        inputs = concat(inputs) if _works_on_rows(layer) or _works_on_steps(layer) else dict(inputs)
    if isinstance(inputs, tf.RaggedTensor):
        if _works_on_rows(layer):
            return map_rows(lambda rows: layer(rows, training=training), inputs)
        if isinstance(layer, keras.Sequential):
            return functools.reduce(lambda x, part: call_layer(part, x, training), layer.layers, inputs)
        if isinstance(layer, layers.GlobalMaxPooling1D):
            return pool(inputs, "max")[:, None] if layer.keepdims else pool(inputs, "max")
        if _works_on_steps(layer) or (type(layer).__module__.startswith("keras.") and _takes_mask(layer)):
            return _call_padded(layer, inputs, training)
        if type(layer).__module__.startswith("keras.") and type(layer).__name__.endswith("1D"):
            raise ValueError(f"{type(layer).__name__} needs sequences of one length, and these are ragged.")
    return layer(inputs, training=training)


def _call_padded(layer: keras.Layer, steps: tf.RaggedTensor, training: bool | None) -> Any:
    keeps_length = getattr(layer, "padding", None) != "valid" or layer.kernel_size == (1,)
    if isinstance(layer, CONVOLUTIONS) and (layer.strides != (1,) or not keeps_length):
        raise ValueError(
            f"On ragged sequences, {type(layer).__name__} needs strides=1 and padding 'causal' or 'same'."
        )
    lengths, padded = steps.row_lengths(), steps.to_tensor()
    longest = tf.maximum(tf.reduce_max(lengths), 1)  # These layers fail on a batch with no step at all.
    more = [0, tf.cast(longest, tf.int32) - tf.shape(padded)[1]]
    padded = tf.pad(padded, [[0, 0], more, *[[0, 0]] * (steps.shape.rank - 2)])
    padded.set_shape(steps.shape)
    mask = tf.sequence_mask(lengths, longest)
    for part in flatten_layers(layer):
        part.supports_masking = True  # Keras's RNNs honour a mask, yet warn that they lose it.
    outputs = layer(padded, training=training, **({"mask": mask} if _takes_mask(layer) else {}))
    pools = isinstance(layer, layers.GlobalAveragePooling1D) or not getattr(layer, "return_sequences", True)
    if pools or not _works_on_steps(layer) or not tf.is_tensor(outputs):
        return outputs
    kept = tf.where(mask[:, ::-1] if getattr(layer, "go_backwards", False) else mask)
    return steps.with_values(tf.gather_nd(outputs, kept))


def call_keeping_names(layer: keras.Layer, inputs: Any, training: bool | None = None) -> Any:
    """Call a `pre` or `post` layer. One without weights, such as `Dropout`, acts on each feature."""
    weightless = (layers.Activation, layers.Dropout, layers.GaussianNoise, layers.UnitNormalization)
    if isinstance(inputs, Mapping) and isinstance(layer, weightless):
        return {name: call_layer(layer, inputs[name], training) for name in sorted(inputs)}
    return call_layer(layer, inputs, training)


def _works_on_rows(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Sequential):
        return all(_works_on_rows(part) for part in layer.layers)
    return isinstance(layer, _ROW_WISE) and not isinstance(layer, _ON_STEPS)


def _works_on_steps(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Sequential):
        return any(_works_on_steps(part) for part in layer.layers)
    return isinstance(layer, _ON_STEPS)


def _takes_mask(layer: keras.Layer) -> bool:
    return "mask" in inspect.signature(layer.call).parameters
