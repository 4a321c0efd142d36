"""The loops of `fit`, `evaluate` and `predict`."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf
import xxhash
from keras.callbacks import Callback

from martlet.embeddings import internals, progress, workers
from martlet.models.training import distributed
from martlet.models.training.feeds import Feed
from martlet.models.training.runner import Block, Runner

if TYPE_CHECKING:
    from martlet.models.training.model import Model


@dataclass
class Position:
    """Where training stands. It lives in a variable of the model, so every save holds it."""

    seed: int
    passes: int = 0  # finished passes over the data, which with the seed decide the shuffle
    offset: int = 0  # batches read of the current pass
    done: int = 0  # batches trained of the current epoch, which differs with `steps_per_epoch`
    data: int = 0  # a digest of the data that the offset is in


@dataclass
class Run:
    """One call of `fit`, as a callback that resumes it sees it."""

    identity: list[Any]
    epoch: int
    validates: bool
    callbacks: list[Callback] = field(default_factory=list)
    history: Any = None
    variables: Sequence[keras.Variable] = ()  # of `pre`, which is no part of the model
    logs_restored: bool = False


class ResumingCallback(Callback):
    """Runs after all other callbacks, and may move the run on to where an earlier one stopped."""

    run: Run

    def steps_until_due(self) -> int | None:
        """How many batches may run before the callback must be called, or None for any number."""
        raise NotImplementedError


class History(keras.callbacks.History):
    """Also notes the epochs of each key, since some, as under `validation_freq`, are not logged in all."""

    def __init__(self) -> None:
        super().__init__()
        self.logged_epochs: dict[str, list[int]] = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        for key in logs or ():
            self.logged_epochs.setdefault(key, []).append(epoch)


def make_callbacks(model: "Model", given: Any, verbose: Any, **params: Any) -> keras.callbacks.CallbackList:
    listed = list(
        given.callbacks
        if isinstance(given, keras.callbacks.CallbackList)
        else keras.tree.flatten(given or [])
    )
    if "epochs" in params and not any(isinstance(callback, keras.callbacks.History) for callback in listed):
        listed.append(History())
    verbose = 0 if workers.rank() else 1 if verbose == "auto" else verbose
    callbacks = keras.callbacks.CallbackList(
        listed, add_progbar=bool(verbose), model=model, verbose=verbose,
        **{"epochs": 1, **params},
    )  # fmt: skip
    callbacks.callbacks.sort(key=lambda callback: isinstance(callback, ResumingCallback))
    return callbacks


def _stride(model: "Model", callbacks: Sequence[Callback], phase: str) -> float:
    """How many batches may run between calls of the callbacks: one, if any of them watches batches."""
    if model.compile_arguments.get("steps_per_execution"):
        return model.compile_arguments["steps_per_execution"]
    hooks = [
        f"on_{phase}_batch_begin",
        f"on_{phase}_batch_end",
        *["on_batch_begin", "on_batch_end"] * (phase == "train"),
    ]
    for callback in callbacks:
        by_epoch = "epoch" in (getattr(callback, "save_freq", None), getattr(callback, "update_freq", None))
        owners = [getattr(getattr(callback, hook), "__qualname__", "").partition(".")[0] for hook in hooks]
        patient = {"Callback", "ProgbarLogger", "Checkpoint"}
        if (
            set(owners)
            - patient
            - (
                {"ModelCheckpoint", "BackupAndRestore", "TensorBoard", "TableStatistics"}
                if by_epoch
                else set()
            )
        ):
            return 1
    return math.inf


def _spans(blocks: Iterator[Block], most: Callable[[], float]) -> Iterator[tuple[Block, int, int]]:
    """Each block in runs of at most `most()` batches, until that is 0."""
    for block in blocks:
        first = 0
        while first < block.batches:
            stop = int(min(block.batches, first + most()))
            yield block, first, stop
            first = stop
            if most() <= 0:
                return


def fit(
    model: "Model",
    runner: Runner,
    feed: Feed,
    callbacks: keras.callbacks.CallbackList,
    epochs: range,
    steps_per_epoch: int | None,
    validate: Callable[[int], dict[str, Any]] | None,
    pre: Any,
) -> keras.callbacks.History:
    start, identity = model.position, feed.identity()
    digest = xxhash.xxh32_intdigest(repr(identity).encode()) if steps_per_epoch else 0
    carries_on = steps_per_epoch is not None and start.data == digest
    model.position = (
        Position(start.seed, start.passes, start.offset, data=digest)
        if carries_on
        else Position(start.seed, start.passes)
    )
    run = Run(
        [*identity, steps_per_epoch],
        epochs.start,
        validate is not None,
        callbacks.callbacks,
        model.history,
        pre.variables if isinstance(pre, keras.Layer) else (),
    )
    resuming = [callback for callback in callbacks.callbacks if isinstance(callback, ResumingCallback)]
    for callback in resuming:
        callback.run = run
    stride = min(workers.gather(_stride(model, callbacks.callbacks, "train")))
    watched = any(workers.gather(callbacks.callbacks != [model.history]))  # Workers may differ in theirs.

    def most() -> float:
        due = [callback.steps_until_due() or math.inf for callback in resuming]
        return 0 if model.stop_training else min(stride, (steps_per_epoch or math.inf) - at.done, *due)

    model.stop_training = False
    callbacks.on_train_begin()
    logs: dict[str, Any] = {}
    for epoch in range(max(internals.take_initial_epoch(model) or 0, run.epoch), epochs.stop):
        if model.stop_training:
            break
        if not run.logs_restored:
            model.reset_metrics()
        run.epoch, run.logs_restored, at, own_logs = epoch, False, model.position, {}
        callbacks.on_epoch_begin(epoch)
        distributed.gather_catalogues(model, training=True)
        while most() > 0:
            began = at.offset
            with closing(feed.blocks(at.seed, at.passes, at.offset)) as blocks:
                for block, first, stop in _spans(blocks, most):
                    callbacks.on_train_batch_begin(at.done)
                    own_logs = runner.run(block, first, stop)
                    at.offset, at.done = at.offset + stop - first, at.done + stop - first
                    at.data = digest
                    model.position = at
                    if watched:
                        callbacks.on_train_batch_end(at.done - 1, _batch_logs(model, own_logs))
                        model.stop_training = any(workers.gather(model.stop_training))
            if at.offset == began == 0:
                raise ValueError("x has no batches to train on.")
            if most() > 0 or at.offset == feed.size:
                at.passes, at.offset, at.data = at.passes + 1, 0, 0
                if steps_per_epoch is None:
                    break
        at.done = 0
        model.position = at
        logs = model.get_metrics_result() | _plain(own_logs)
        if skipped := logs.pop("skipped_batches", 0):
            _report_skipped(model, int(skipped), epoch)
        logs |= validate(epoch) if validate else {}
        callbacks.on_epoch_end(epoch, logs)
        model.stop_training = any(workers.gather(model.stop_training))
    if epochs:
        model.optimizer.finalize_variable_values(internals.optimized_variables(model.optimizer))
    callbacks.on_train_end(logs)
    return run.history


def _batch_logs(model: "Model", own_logs: Any) -> dict[str, Any]:
    logs = model.get_metrics_result() | _plain(own_logs)
    logs.pop("skipped_batches", None)
    # The mean leaves skipped batches out, but TerminateOnNaN should see this one.
    return logs if np.isfinite(logs["loss_batch"]) else logs | {"loss": logs["loss_batch"]}


def _report_skipped(model: "Model", skipped: int, epoch: int) -> None:
    scaling = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    if not scaling or float(model.optimizer.dynamic_scale) < 1:  # Overflows are how it finds its scale.
        warnings.warn(
            f"Epoch {epoch + 1} skipped {skipped} batches whose loss or gradient was not finite. No weight "
            "was changed by them. Look for extreme inputs, or lower the learning rate.",
            RuntimeWarning,
            stacklevel=4,
        )


def _plain(logs: Any) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in (logs or {}).items()}


def _one_pass(
    model: "Model", runner: Runner, feed: Feed, callbacks: Any, phase: str, steps: int | None
) -> Iterator[tuple[int, Any]]:
    """Run a step on each batch, giving the number of the last one run and the output of each call."""
    done, stride = 0, min(workers.gather(_stride(model, callbacks.callbacks, phase)))
    stop_flag = "stop_evaluating" if phase == "test" else "stop_predicting"
    setattr(model, stop_flag, False)
    distributed.gather_catalogues(model, training=False)

    def most() -> float:
        return 0 if getattr(model, stop_flag) else min(stride, (steps or math.inf) - done)

    with closing(feed.blocks()) as blocks:
        for block, first, stop in _spans(blocks, most):
            getattr(callbacks, f"on_{phase}_batch_begin")(done)
            output = runner.run(block, first, stop)
            done += stop - first
            yield done - 1, output
    if not done:
        raise ValueError("x has no batches.")


def evaluate(
    model: "Model",
    runner: Runner,
    feed: Feed,
    callbacks: Any,
    steps: int | None,
    extra: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    callbacks.on_test_begin()
    model.reset_metrics()
    own_logs: Any = {}
    watched = any(workers.gather(bool(callbacks.callbacks)))
    for number, own_logs in _one_pass(model, runner, feed, callbacks, "test", steps):
        if watched:
            callbacks.on_test_batch_end(number, _batch_logs(model, own_logs))
    logs = model.get_metrics_result() | _plain(own_logs) | extra()
    del logs["skipped_batches"]
    callbacks.on_test_end(logs)
    return logs


def predict(model: "Model", runner: Runner, feed: Feed, callbacks: Any, steps: int | None) -> Any:
    callbacks.on_predict_begin()
    parts = []
    for number, outputs in _one_pass(model, runner, feed, callbacks, "predict", steps):
        parts += outputs
        progress.advance(sum(tf.nest.flatten(output)[0].shape[0] for output in outputs), "rows")
        callbacks.on_predict_batch_end(number, {"outputs": outputs[-1]})
    callbacks.on_predict_end()
    return tf.nest.map_structure(_joined, *parts)


def _joined(*parts: Any) -> Any:
    return tf.concat(parts, 0) if isinstance(parts[0], tf.RaggedTensor) else np.concatenate(parts)
