"""`Trainer`: `fit`, `evaluate` and `predict`, with Keras's and Merlin's arguments."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pyarrow as pa

from martlet.embeddings import internals
from martlet.models.core import walk
from martlet.models.data import Dataset, Loader, as_dataset
from martlet.models.training import distributed, feeds, loops, steps
from martlet.models.training.compiled import CompiledModel
from martlet.models.training.given_columns import is_batched, read_by, split_off_validation, with_columns
from martlet.models.training.steps import StepOptions


class Trainer(CompiledModel):
    """The side of `Model` that works on whole datasets."""

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | None = None,
        class_weight: Mapping[Any, Any] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        train_metrics_steps: int = 1,
        pre: Any = None,
    ) -> keras.callbacks.History:
        """Train on a DataFrame, a path, a `Dataset` or a `Loader`. Arguments not listed are Keras's.

        Args:
            batch_size: 256 by default. A `Loader` brings its own, and its own `shuffle`.
            shuffle: On by default.
            sample_weight: A column's name, which also applies to validation data that has it, or an array.
            train_metrics_steps: Update the training metrics on every n-th batch only.
            pre: A layer from `(features, targets=)` to both, applied to validation batches too.
        """
        counts = {"steps_per_epoch": steps_per_epoch, "validation_steps": validation_steps}
        _check_counts(**counts, train_metrics_steps=train_metrics_steps)
        due: Any = validation_freq
        if np.ndim(due) == 0:
            _check_counts(validation_freq=due)
            due = range(0, epochs + 1, due)
        self._check_ready("fit")
        x, weights = with_columns(self, x, y, sample_weight)
        held_out = None
        if validation_split and validation_data is not None:
            raise ValueError("Give `validation_split` or `validation_data`, not both.")
        if validation_split:
            x, validation_data = split_off_validation(x, validation_split)
        feed = self._feed(x, batch_size, shuffle, "fit", weights, pre)
        if validation_data is not None:
            given = validation_data if isinstance(validation_data, tuple) else (validation_data,)
            valid, valid_weights = with_columns(self, *keras.utils.unpack_x_y_sample_weight(given))
            if not is_batched(valid) and weights and weights in as_dataset(valid).column_names:
                valid_weights = valid_weights or weights
            if validation_batch_size is None and not (isinstance(valid, Loader) or is_batched(valid)):
                validation_batch_size = x.batch_size if isinstance(x, Loader) else batch_size
            held_out = self._feed(valid, validation_batch_size, None, "evaluate", valid_weights, pre)
        trained = set(map(id, internals.optimized_variables(self.optimizer)))
        if not trained >= set(map(id, self.trainable_variables)):
            raise ValueError("Blocks were unfrozen since `compile`: compile again, with a new optimizer.")
        options = StepOptions(pre, steps.class_weights(self, class_weight), train_metrics_steps)
        listed = loops.make_callbacks(
            self, callbacks, verbose, epochs=epochs, steps=steps_per_epoch or feed.size
        )

        def validate(epoch: int) -> dict[str, Any]:
            if held_out is None or epoch + 1 not in due:
                return {}
            runner = self._runner("test", StepOptions(pre))
            logs = loops.evaluate(self, runner, held_out, listed, validation_steps, dict)
            return {f"val_{name}": value for name, value in logs.items()}

        runner, span = self._runner("train", options), range(initial_epoch, epochs)
        return loops.fit(
            self, runner, feed, listed, span, steps_per_epoch, validate if held_out else None, pre
        )

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        pre: Any = None,
    ) -> Any:
        """Return the loss and metrics. The dict also has `unknown_keys/<column>`: the share of new ids."""
        _check_counts(steps=steps)
        self._check_ready("evaluate")
        x, weights = with_columns(self, x, y, sample_weight)
        feed = self._feed(x, batch_size, None, "evaluate", weights, pre)
        listed = loops.make_callbacks(self, callbacks, verbose, steps=steps or feed.size)
        runner, unknown = self._runner("test", StepOptions(pre)), self._unknown_keys()
        unknown.take()
        logs = loops.evaluate(self, runner, feed, listed, steps, unknown.take)
        return (
            logs
            if return_dict
            else [value for name, value in logs.items() if not name.startswith("unknown_keys/")]
        )

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = 0,
        steps: int | None = None,
        callbacks: Any = None,
        pre: Any = None,
    ) -> Any:
        """Return an array with a row for each row of `x`, in order, or a dict of them for several heads."""
        _check_counts(steps=steps)
        feed = self._feed(x, batch_size, None, "predict", None, pre)
        listed = loops.make_callbacks(self, callbacks, verbose, steps=steps or feed.size)
        return loops.predict(self, self._runner("predict", StepOptions(pre)), feed, listed, steps)

    def batch_predict(self, dataset: Any, batch_size: int | None = None) -> Dataset:
        """Return a lazy `Dataset` of the input columns and one for each head. Its `to_parquet` streams."""
        loader = self.make_loader(dataset, batch_size, None, "predict")
        if taken := [head.full_name for head in self.heads if head.full_name in loader.dataset.column_names]:
            raise ValueError(f"The data already has the columns {taken}, which batch_predict would add.")

        def scored() -> Iterator[pa.Table]:
            for table in read_by(self, loader.dataset).batches():
                part = Dataset(table, schema=loader.schema if loader.transforms else None)
                for name, values in self.name_outputs(self.predict(loader.replace(dataset=part))).items():
                    rows = values.reshape(len(table), -1)
                    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
                    table = table.append_column(name, column.values if rows.shape[1] == 1 else column)
                yield table

        return Dataset.from_batches(scored, num_rows=loader.dataset.num_rows)

    def make_loader(self, data: Any, batch_size: int | None, shuffle: bool | None, purpose: str) -> Loader:
        """Return the `Loader` for one call of "fit", "evaluate" or "predict"."""
        loader = feeds.as_loader(data, batch_size, shuffle, purpose)
        for head in self.heads if purpose == "fit" else ():
            if hasattr(head, "observe"):  # It samples negatives by the target's counts.
                head.observe(loader, self)
        return loader

    def _feed(
        self, data: Any, batch_size: Any, shuffle: Any, purpose: str, weights: Any, pre: Any
    ) -> feeds.Feed:
        if not self.schema and not is_batched(data):
            self.adopt_schema(data.output_schema if isinstance(data, Loader) else as_dataset(data).schema)
        self.ensure_built()
        for layer in walk(pre) if isinstance(pre, keras.Layer) else ():
            if hasattr(layer, "check_model_inputs"):
                layer.check_model_inputs(self.input_schema)
        distributed.synchronize(self)
        return feeds.make_feed(self, data, batch_size, shuffle, purpose, weights, pre)


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}.")
