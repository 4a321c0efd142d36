"""Keras callbacks for models with tables."""

import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import workers
from martlet.embeddings.layer import embedding_layers
from martlet.embeddings.state.loading import tables_by_name
from martlet.embeddings.state.model_state import compiled_optimizer, model_variables

__all__ = ["Synchronize", "TableStatistics", "table_statistics"]


def table_statistics(model: keras.Model) -> dict[str, dict[str, int]]:
    """Return `Table.statistics` for each table of a model, summed over the workers."""
    tables = tables_by_name([layer.table for layer in embedding_layers(model)])
    shards = workers.gather({name: table.statistics() for name, table in tables.items()})
    return {
        name: {key: sum(shard[name][key] for shard in shards) for key in counts}
        for name, counts in shards[0].items()
    }


class TableStatistics(keras.callbacks.Callback):
    """Logs each table's rows, bytes, insertions, evictions and waiting keys to TensorBoard.

    They appear as `tables/<name>/<figure>`, against the tables' step.

    Args:
        log_dir: The folder of the event files.
        update_freq: "epoch", or a number of batches.
    """

    def __init__(self, log_dir: str | os.PathLike, update_freq: int | str = "epoch"):
        super().__init__()
        if update_freq != "epoch" and not (isinstance(update_freq, int) and update_freq >= 1):
            raise ValueError(f"update_freq must be 'epoch' or a number of batches, not {update_freq!r}.")
        self.log_dir, self.update_freq = os.fspath(log_dir), update_freq

    def on_train_begin(self, logs: Any = None) -> None:
        self._writer = None if workers.rank() else tf.summary.create_file_writer(self.log_dir)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._written = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if isinstance(self.update_freq, int) and batch + 1 - self._written >= self.update_freq:
            self._written = batch + 1
            self._write()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._write()

    def _write(self) -> None:
        statistics = table_statistics(self.model)
        if self._writer is None:
            return
        step = max((layer.table.step for layer in embedding_layers(self.model)), default=0)
        with self._writer.as_default(step):
            for name, counts in statistics.items():
                for key, count in counts.items():
                    tf.summary.scalar(f"tables/{name}/{key}", float(count))
        self._writer.flush()


class Synchronize(keras.callbacks.Callback):
    """Keeps the workers of a plain Keras model in step. Give it to `fit` and `evaluate` on every worker.

    They start from the first one's state, and their metrics are those of all rows. After each
    epoch they share its moving statistics, and stop together. An `mm.Model` does this itself.
    """

    def _begin(self) -> None:
        self._agreed: list[Any] | None = None

    def _share_metrics(self) -> None:
        if workers.size() == 1 or hasattr(self.model, "log_variables"):
            return
        variables = [v for metric in self.model.metrics for v in metric.variables]
        before = self._agreed or [0] * len(variables)
        self._agreed = workers.combine(variables, since=before)
        for tracker in (metric for metric in self.model.metrics if metric.name == "loss"):
            # A batch's loss is the mean of the workers' losses, however its rows are shared out.
            total, count = ([id(v) for v in variables].index(id(part)) for part in tracker.variables)
            own = tf.math.divide_no_nan(tracker.total - before[total], tracker.count - before[count])
            mean = np.mean(workers.gather(own.numpy()))
            self._agreed[total] = before[total] + mean * (self._agreed[count] - before[count])
        for variable, value in zip(variables, self._agreed, strict=True):
            variable.assign(value)

    def on_train_begin(self, logs: Any = None) -> None:
        if workers.size() > 1 and self.model.built and (optimizer := compiled_optimizer(self.model)):
            workers.broadcast([*model_variables(self.model), *optimizer.variables])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._begin()

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin()
        workers.broadcast(model_variables(self.model))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._share_metrics()
        self.model.stop_training = any(workers.gather(self.model.stop_training))

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._share_metrics()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        workers.broadcast(self.model.non_trainable_variables)
        self.model.stop_training = any(workers.gather(self.model.stop_training))
