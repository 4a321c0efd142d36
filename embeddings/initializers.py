"""Keras initializers, as the laws that the native table draws new rows from."""

import keras

from martlet.embeddings import native

_UNIFORM, _NORMAL, _TRUNCATED_NORMAL = range(3)


def native_initializer(initializer: keras.Initializer) -> native.Initializer:
    kinds = keras.initializers
    kind, config = type(initializer), initializer.get_config() if hasattr(initializer, "get_config") else {}
    if kind is kinds.RandomUniform:
        low, high = config["minval"], config["maxval"]
        return native.Initializer(_UNIFORM, (low + high) / 2, (high - low) / 2)
    if kind in (kinds.RandomNormal, kinds.TruncatedNormal):
        law = _NORMAL if kind is kinds.RandomNormal else _TRUNCATED_NORMAL
        return native.Initializer(law, config["mean"], config["stddev"])
    if kind in (kinds.Zeros, kinds.Ones):
        return native.Initializer(_UNIFORM, kind is kinds.Ones, 0)
    if kind is kinds.Constant and isinstance(initializer.value, int | float):
        return native.Initializer(_UNIFORM, initializer.value, 0)
    raise ValueError(
        f"initializer: a table draws one row at a time, so it cannot use {kind.__name__}. Use 'uniform', "
        "'normal', 'truncated_normal' or a constant, or set rows with `table.assign(keys, rows)`."
    )
