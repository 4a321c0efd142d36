"""What Keras and TensorFlow find in place of a table, on each way that they reach a layer's state."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import internals
from martlet.embeddings.state.frames import opened, read_frames, sealed, write_frames
from martlet.embeddings.state.shards import gather_table
from martlet.embeddings.state.table_format import read_table, table_payloads
from martlet.embeddings.table import Table

TABLE_FRAMES = "table_frame_"


def table_frames(table: Table) -> Iterator[np.ndarray]:
    return map(np.concatenate, sealed(table_payloads(gather_table(table).snapshot())))


def load_table(table: Table, payloads: Iterator[np.ndarray]) -> None:
    try:
        table.replace(read_table(payloads, like=table))
    except ValueError as error:
        raise ValueError(f"Cannot load the saved table: {error}.") from None


class _Handover:
    """An array that nobody else holds, so it can serve as the copy that Keras makes before writing."""

    def __init__(self, array: np.ndarray):
        self._array = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._array


def write_store(store: Any, prefix: str, frames: Iterable[np.ndarray]) -> None:
    for number, frame in enumerate(frames):
        store[f"{prefix}{number}"] = _Handover(frame)


def read_store(store: Any, prefix: str) -> Iterator[np.ndarray]:
    count = sum(name.startswith(prefix) for name in list(store.keys()))
    if not count:
        raise ValueError("The file has nothing saved in this place: it comes from a model with other layers.")
    return opened(np.asarray(store[f"{prefix}{number}"]) for number in range(count))


class _AnyShape(tuple):
    """The table's shape today. `set_weights` compares it with that of a table's bytes, which fit any."""

    def __ne__(self, other: object) -> bool:
        return False


class TableWeight:
    """Stands for a table in `layer.weights`, which is all that `get_weights` and `EarlyStopping` see."""

    trainable = False  # Gradients go to the anchor.
    regularizer = None
    dtype = "float32"
    ndim = 2

    def __init__(self, table: Table, layer_name: str):
        self.table, self.name, self.path = table, "table", f"{layer_name}/table"

    @property
    def shape(self) -> tuple[int, int]:
        return _AnyShape((len(self.table), self.table.dim))

    def numpy(self) -> np.ndarray:
        """The whole table, as bytes."""
        buffer = io.BytesIO()
        write_frames(buffer, table_payloads(gather_table(self.table).snapshot()))
        return np.frombuffer(buffer.getbuffer(), np.uint8)

    def assign(self, value: np.ndarray) -> None:
        if value.dtype != np.uint8:
            raise ValueError(
                f"Table {self.table.name!r} takes only what `get_weights` gave. Set rows with `table.assign`."
            )
        load_table(self.table, read_frames(io.BytesIO(np.ascontiguousarray(value).data)))

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        """A sample of the rows, for TensorBoard's histograms."""
        return tf.constant(next(self.table.snapshot().records()).rows, dtype)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError(
            f"Table {self.table.name!r} is no array. Use `table.to_df()`, or save as .keras, not .h5."
        )


class TableCheckpoint(internals.Checkpointed):
    """Stands for a table in a `tf.train.Checkpoint`."""

    def __init__(self, table: Table):
        self.table = table

    def to_strings(self) -> list[bytes]:
        return [frame.tobytes() for frame in table_frames(self.table)]

    def from_strings(self, strings: list[bytes]) -> None:
        load_table(self.table, opened(strings))


def expose_to_checkpoints(model: keras.Layer) -> None:
    """`tf.train.Checkpoint` misses layers in lists and dicts, and the state of dropout. Show it those."""
    for number, layer in enumerate(internals.flatten_layers(model)[1:]):
        internals.track(model, f"martlet_layer_{number}", layer)
    for layer in internals.flatten_layers(model):
        for number, generator in enumerate(internals.seed_generators(layer)):
            internals.track(layer, f"martlet_seed_{number}", generator.state.value)
