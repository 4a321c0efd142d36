"""Metrics of binary heads that Keras lacks under Merlin's name."""

from typing import Any

import keras

from martlet.models.core.config import register


@register
class LogLossMetric(keras.metrics.BinaryCrossentropy):
    """Binary cross-entropy, logged as `logloss`."""

    def __init__(self, name: str = "logloss", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
