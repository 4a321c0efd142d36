"""The processes of one `horovodrun` job. This is the only module that calls Horovod.

Outside such a job there is one worker, and Horovod is never imported. Every worker must make the
same calls here in the same order: each waits for the others.
"""

import contextlib
import functools
import io
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
import xxhash

T = TypeVar("T")

_SIZE_VARIABLES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE")  # from horovodrun on Gloo, and on MPI
_thread = threading.local()


@functools.cache
def _horovod() -> Any:
    if all(int(os.getenv(name, 1)) == 1 for name in _SIZE_VARIABLES):
        return None
    # Workers that wait for each other in different places would otherwise wait for ever.
    os.environ.setdefault("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "1800")
    try:
        import horovod.tensorflow as hvd
    except ImportError as error:
        raise ImportError("Several workers need Horovod with TensorFlow: run `make horovod`.") from error

    def start() -> None:
        # Horovod's threads inherit this policy, under which they do not interrupt each other. Otherwise,
        # on a busy core, Gloo's spins on a lock whose holder it has displaced: a sixth of each step.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        hvd.init()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(start).result()
    activity()  # A variable cannot be made while a step is traced.
    return hvd


def size() -> int:
    """The number of workers."""
    return 1 if getattr(_thread, "alone", False) or not _horovod() else _horovod().size()


def rank() -> int:
    """This worker's number, from 0."""
    return 0 if size() == 1 else _horovod().rank()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other workers. A model made or loaded here is whole, and is used here."""
    before, _thread.alone = getattr(_thread, "alone", False), True
    try:
        yield
    finally:
        _thread.alone = before


@functools.cache
def activity() -> tf.Variable:
    """1, or 0 while this worker is `idle`."""
    with tf.init_scope():
        return tf.Variable(1.0, trainable=False)


@contextlib.contextmanager
def idle() -> Iterator[None]:
    """For a step in which this worker has no rows. It runs on a stand-in batch, which counts for nothing.

    A batch that is really empty would abort the process in some of TensorFlow's kernels.
    """
    activity().assign(0)
    try:
        yield
    finally:
        activity().assign(1)


def all_to_all(post: Sequence[tf.Tensor], name: str) -> tf.Tensor:
    """Give each worker its run of a vector, and return the runs for this one, in the workers' order."""
    messages, sizes = post
    messages.set_shape([None])
    splits = tf.cast(tf.reshape(sizes, [size()]), tf.int32)
    return _horovod().alltoall(messages, splits, name=f"martlet_{name}", ignore_name_scope=True)[0]


def _unscoped() -> contextlib.AbstractContextManager:
    """Horovod pairs ops by the last part of their names, which is unique only outside any scope."""
    return tf.compat.v1.get_default_graph().name_scope(None)


def union(keys: tf.Tensor) -> tf.Tensor:
    """The distinct keys among all workers' vectors of them. An idle worker's are left out."""
    keys = tf.unique(keys).y
    if size() == 1:
        return keys

    def joined(values: tf.Tensor, name: str) -> tf.Tensor:
        with tf.device("CPU"), _unscoped():
            return _horovod().allgather(values, name=f"martlet_union_{name}", ignore_name_scope=True)

    keys = keys[: tf.size(keys) * tf.cast(activity(), tf.int32)]
    if keys.dtype != tf.string:
        return tf.unique(tf.bitcast(joined(tf.bitcast(keys, tf.int64), "keys"), keys.dtype)).y
    lengths = joined(tf.strings.length(keys), "lengths")  # Horovod carries only numbers.
    codes = joined(tf.io.decode_raw(tf.strings.reduce_join(keys), tf.uint8), "text")
    text = tf.strings.reduce_join(tf.gather([bytes([code]) for code in range(256)], tf.cast(codes, tf.int32)))
    return tf.unique(tf.strings.substr(text, tf.cumsum(lengths, exclusive=True), lengths)).y


def add_up(tensors: Sequence[Any], name: str, dtype: tf.DType = tf.float32) -> list[tf.Tensor]:
    """The sum of each tensor over the workers. They travel as one vector of `dtype`."""
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if size() == 1 or not tensors:
        return tensors
    hvd = _horovod()
    with tf.device("CPU"), _unscoped():
        joined = tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0)
        total = hvd.allreduce(
            tf.stop_gradient(joined), op=hvd.Sum, name=f"martlet_sum_of_{name}", ignore_name_scope=True
        )
    pieces = tf.split(total, tf.stack([tf.size(tensor) for tensor in tensors]), num=len(tensors))
    return [
        tf.cast(tf.reshape(piece, tf.shape(tensor)), tensor.dtype)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]


def _gather_bytes(data: tf.Tensor, channel: str = "") -> tf.Tensor:
    return _horovod().allgather(data, name=f"martlet_{channel}")


# Only in a graph does the op get its name, which keeps the calls of two threads apart.
_gather_named = tf.function(_gather_bytes, autograph=False, reduce_retracing=True)


def gather(value: T, channel: str = "values") -> list[T]:
    """Every worker's value, in the workers' order. A second thread needs its own `channel`."""
    if size() == 1:
        return [value]
    with tf.init_scope():
        try:
            own = tf.constant(np.frombuffer(pickle.dumps(value), np.uint8))
            data = _gather_bytes(own) if channel == "values" else _gather_named(own, channel)
        except tf.errors.OpError as error:
            raise RuntimeError(
                "Another worker has stopped, or is doing something else. Every worker must make the same "
                "calls to build, fit, evaluate, predict, save and load: do not put them under `if rank == 0`."
            ) from error
        pickles = io.BytesIO(data.numpy())
    return [pickle.load(pickles) for _ in range(size())]


def agree(describe: Callable[[], Any]) -> bool:
    """Whether `describe` gives the same on every worker. A lone worker does not call it."""
    return size() == 1 or len(set(gather(describe()))) == 1


def from_first(value: T) -> T:
    """The first worker's value."""
    return gather(value if rank() == 0 else None)[0]  # type: ignore[return-value]


def together(work: Callable[[], T], channel: str = "values") -> list[T]:
    """Every worker's result of `work`, which makes no call here. If it fails on one, it raises on all."""
    if size() == 1:
        return [work()]
    try:
        result = work()
    except Exception as error:
        plain = type(error).__module__.startswith(("builtins", "martlet."))  # so that it can be pickled
        gather((None, error if plain else RuntimeError(f"{type(error).__name__}: {error}")), channel)
        raise
    results = gather((result, None), channel)
    for worker, (_, failure) in enumerate(results):
        if failure is not None:
            failure.add_note(f"This happened on worker {worker}.")
            raise failure
    return [result for result, _ in results]


def broadcast(variables: Sequence[keras.Variable]) -> None:
    """Give these variables the first worker's values."""
    if size() == 1:
        return
    with tf.init_scope():
        values = [np.asarray(variable.numpy()) for variable in variables]
        prints = gather([(value.shape, xxhash.xxh3_64_intdigest(value.tobytes())) for value in values])
        if all(others == prints[0] for others in prints):
            return
        if len({tuple(shape for shape, _ in others) for others in prints}) > 1:
            raise ValueError("The workers have built different models: their weights differ in shape.")
        for variable, value in zip(variables, from_first(values), strict=True):
            variable.value.assign(value)


def is_summed(variable: Any) -> bool:
    """Whether a metric's variable adds up over workers. Others are averaged."""
    return variable.aggregation in ("sum", tf.VariableAggregation.SUM)


def combine(variables: Sequence[Any], since: Sequence[Any] | None = None) -> list[np.ndarray]:
    """The values that metrics' variables have over all workers, which last agreed on the values `since`."""
    combined = []
    for i, values in enumerate(zip(*gather([variable.numpy() for variable in variables]), strict=True)):
        start = since[i] if since else 0
        total = start + sum(value - start for value in values)
        mean = np.mean(values, axis=0, dtype=np.float64)
        combined.append(np.asarray(total if is_summed(variables[i]) else mean, values[0].dtype))
    return combined


def refuse_horovod_optimizer(optimizer: Any, remedy: str) -> None:
    if hasattr(optimizer, "_allreduce_grads"):
        raise ValueError(
            "optimizer: under Keras 3, hvd.DistributedOptimizer does not average gradients, so the workers' "
            f"weights would drift apart. {remedy}"
        )
