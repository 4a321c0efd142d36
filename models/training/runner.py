"""Running a step on many batches in one call, so that Python's cost is paid once for all of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from martlet.embeddings import workers
from martlet.models.core.features import OFFSETS, VALUES

_OVERLAPPING_BATCHES = 3


@dataclass(frozen=True)
class Split:
    """Sorts a batch's columns into a step's features and targets. Each pair is a name there, and a column."""

    features: tuple[tuple[str, str], ...]
    targets: tuple[tuple[str, str], ...]

    def __call__(self, batch: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        sides = self.features, self.targets
        return tuple({name: batch[key] for name, key in side if key in batch} for side in sides)


@dataclass
class Block:
    """Consecutive batches: either columns to slice by `batch_size`, or one batch as it is."""

    data: Any
    batches: int = 1
    batch_size: int | None = None
    split: Split | None = None
    idle: bool = False  # it only stands in, while other workers still have rows

    def unrolled(self) -> Iterator["Block"]:
        """Each batch, as a block of its own."""
        if self.batch_size is None or self.split is None or self.idle:
            yield self
            return
        columns = self.data
        for index in range(self.batches):
            yield Block(self.split(_slice(columns, index * self.batch_size, self.batch_size)))


class Runner:
    """Traces a step once for each structure of data, whatever the batch size.

    With `collect`, `run` returns a list of the steps' outputs, in which some may be joined already.
    Otherwise it returns the last step's.
    """

    def __init__(self, step: Callable[[Any], Any], eager: bool, collect: bool):
        self._step, self._eager, self._collect = step, eager, collect
        self._traced = tf.function(step, autograph=False)
        self._functions: dict[Any, Any] = {}

    def run(self, block: Block, first: int, stop: int) -> Any:
        """Run the block's batches from `first` up to `stop`."""
        if block.idle:
            with workers.idle():
                output = self.run(replace(block, idle=False), first, stop)
            return tf.nest.map_structure(lambda rows: rows[:0], output) if self._collect else output
        if block.batch_size is None:
            data = tf.nest.map_structure(to_tensor, block.data)
            features = keras.utils.unpack_x_y_sample_weight(data)[0]
            if workers.size() == 1 and any(has_no_rows(*column) for column in features.items()):
                # A filter may leave such a batch, and oneDNN's products abort the process on it.
                if self._collect:
                    raise ValueError("x has a batch with no rows to predict.")
                return {}
            output = self._step(data) if self._eager else self._single(data)(data)
            return [output] if self._collect else output
        columns = block.data
        if loop := None if self._eager else self._loop(columns, block.split):
            output = loop(columns, tf.constant([first, stop, block.batch_size], tf.int64))
            return [output] if self._collect else output
        assert block.split is not None
        batches = (
            _slice(columns, index * block.batch_size, block.batch_size) for index in range(first, stop)
        )
        outputs = [self.run(Block(block.split(batch)), 0, 1) for batch in batches]
        return [output for (output,) in outputs] if self._collect else outputs[-1]

    def _single(self, data: Any) -> Any:
        specs = tf.nest.map_structure(_any_rows, data)
        if (key := ("single", repr(specs))) not in self._functions:
            self._functions[key] = self._traced.get_concrete_function(specs)
        return self._functions[key]

    def _loop(self, columns: dict[str, tf.Tensor], split: Any) -> Any:
        """The function for blocks like this one, or None if its outputs cannot be joined in a loop."""
        key = ("loop", split, *((name, column.dtype) for name, column in columns.items()))
        if key in self._functions:
            return self._functions[key]
        step = self._single(split(columns))
        outputs = tf.nest.flatten(step.structured_outputs)
        if not all(isinstance(o, tf.Tensor) and o.shape[self._collect :].is_fully_defined() for o in outputs):
            return self._functions.setdefault(key, None)

        def loop(columns: dict[str, tf.Tensor], bounds: tf.Tensor) -> Any:
            first, stop, batch_size = tf.unstack(bounds)

            def body(index: tf.Tensor, so_far: list[Any]) -> tuple[tf.Tensor, list[Any]]:
                latest = tf.nest.flatten(step(split(_slice(columns, index * batch_size, batch_size))))
                if self._collect:
                    position = tf.cast(index - first, tf.int32)
                    latest = [
                        array.write(position, value) for array, value in zip(so_far, latest, strict=True)
                    ]
                return index + 1, latest

            count = tf.cast(stop - first, tf.int32)
            start = [
                tf.TensorArray(o.dtype, count, element_shape=[None, *o.shape[1:]], infer_shape=False)
                if self._collect
                else tf.zeros(o.shape, o.dtype)
                for o in outputs
            ]
            # A batch starts once the one before has run its stateful ops, so predictions can overlap.
            overlap = _OVERLAPPING_BATCHES if self._collect else 1
            _, results = tf.while_loop(
                lambda index, _: index < stop, body, (first, start), parallel_iterations=overlap
            )
            results = [array.concat() for array in results] if self._collect else results
            return tf.nest.pack_sequence_as(step.structured_outputs, results)

        specs = tf.nest.map_structure(_any_rows, columns), tf.TensorSpec([3], tf.int64)
        return self._functions.setdefault(
            key, tf.function(loop, autograph=False).get_concrete_function(*specs)
        )


def has_no_rows(key: str, column: Any) -> bool:
    return not key.endswith(VALUES) and column.shape[0] == int(key.endswith(OFFSETS))


def _slice(columns: dict[str, tf.Tensor], start: Any, batch_size: Any) -> dict[str, tf.Tensor]:
    begin, end = (
        tf.reshape(tf.cast(start, tf.int64), [1]),
        tf.reshape(tf.cast(start + batch_size, tf.int64), [1]),
    )
    batch = {}
    for key, column in columns.items():
        name = key.removesuffix(OFFSETS)
        if key.endswith(OFFSETS) and name + VALUES in columns:
            offsets = tf.strided_slice(column, begin, end + 1)
            batch[name + VALUES] = tf.strided_slice(columns[name + VALUES], offsets[:1], offsets[-1:])
            batch[key] = offsets - offsets[0]
        elif not (key.endswith(VALUES) and key.removesuffix(VALUES) + OFFSETS in columns):
            batch[key] = tf.strided_slice(column, begin, end)
    return batch


class Strings:
    """Makes tensors of Arrow's strings by cutting up their one buffer, without a Python object for each."""

    def __init__(self, strings: pa.Array):
        _, offsets, text = (strings := strings.cast(pa.large_binary())).buffers()
        ends = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
        self._text = tf.constant(text[ends[0] : ends[-1]].to_pybytes() if text else b"")
        self._starts, self._lengths = ends[:-1] - ends[0], np.diff(ends)

    def take(self, rows: np.ndarray | slice) -> tf.Tensor:
        return tf.raw_ops.Substr(input=self._text, pos=self._starts[rows], len=self._lengths[rows])


def to_tensor(value: Any) -> Any:
    if value is None or tf.is_tensor(value) or isinstance(value, tf.RaggedTensor):
        return value
    if isinstance(value, pa.Array):
        return Strings(value).take(slice(None))
    array = np.asarray(value)
    return tf.convert_to_tensor(array, tf.string if array.dtype == object else None)


def _any_rows(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec(
            [None, *value.shape[1:]], value.dtype, value.ragged_rank, value.row_splits.dtype
        )
    if isinstance(value, tf.SparseTensor):
        return tf.SparseTensorSpec([None] * value.shape.rank, value.dtype)
    return tf.TensorSpec([None, *value.shape[1:]][: value.shape.rank], value.dtype)
