"""`Trainer`: `compile`, `fit`, `evaluate` and `predict`, with Keras's and Merlin's arguments."""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from martlet.embeddings import internals
from martlet.embeddings.state.model_state import describe_optimizer, model_variables
from martlet.models.core import decode_config, encode_config, walk
from martlet.models.data import Dataset, Loader, as_dataset
from martlet.models.saving import SavableModel
from martlet.models.training import distributed, feeds, loops, steps
from martlet.models.training.objective import Objective, named_results
from martlet.models.training.runner import Block, Runner
from martlet.models.training.steps import StepOptions
from martlet.models.training.updates import prepare_optimizer

_MOST_RUNNERS = 8


@dataclasses.dataclass
class _Session:
    """What `compile` and tracing leave behind. Keras neither tracks nor saves a plain object."""

    position: keras.Variable
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    objective: Objective | None = None
    unknown_keys: steps.UnknownKeys | None = None
    options: StepOptions = dataclasses.field(default_factory=StepOptions)
    runners: dict[Any, Runner] = dataclasses.field(default_factory=dict)
    read_logs: Any = None


class Trainer(SavableModel):
    """The training side of `Model`."""

    def __init__(self, **kwargs: Any):
        super().__init__(**kwargs)
        with tf.init_scope():
            start = np.array([random.getrandbits(62), 0, 0, 0])  # keras.utils.set_random_seed sets this.
            self._session = _Session(
                keras.Variable(start, dtype="int64", trainable=False, name="data_position")
            )
        internals.track(self, "data_position", self._session.position)

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        metrics: Any = None,
        loss_weights: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool | None = None,
        steps_per_execution: int | None = None,
        jit_compile: bool | str | None = None,
        auto_scale_loss: bool = True,
    ) -> None:
        """Choose the optimizer, which tables follow too. Each head brings its own loss and metrics.

        `loss`, `metrics`, `loss_weights` and `weighted_metrics` take one value, or a dict by head or
        target. `metrics=[]` turns metrics off. By default many batches run in each call into
        TensorFlow, unless a callback watches batches; `steps_per_execution` sets the most.
        """
        if jit_compile is True:
            raise ValueError("jit_compile: XLA cannot compile the tables' ops.")
        if steps_per_execution is not None and steps_per_execution < 1:
            raise ValueError(f"steps_per_execution must be at least 1, not {steps_per_execution}.")
        objective = Objective(self.heads, loss, loss_weights, metrics, weighted_metrics)
        optimizer = keras.optimizers.get(optimizer)
        prepare_optimizer(optimizer, self)
        half = any(layer.compute_dtype == "float16" for layer in walk(self))
        if half and auto_scale_loss and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        self.optimizer, self.run_eagerly, self.jit_compile = optimizer, bool(run_eagerly), False
        self.compiled, self.stop_training = True, False
        arguments = {"optimizer": optimizer, "loss": loss, "metrics": metrics, "loss_weights": loss_weights}
        arguments |= {"weighted_metrics": weighted_metrics, "run_eagerly": run_eagerly}
        arguments |= {"steps_per_execution": steps_per_execution, "auto_scale_loss": auto_scale_loss}
        self._session = _Session(self._session.position, arguments, objective)
        if self.built:
            self.ensure_built()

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
        self._check_ready("fit")
        x, weights = feeds.with_columns(self, x, y, sample_weight)
        held_out = None
        if validation_split and validation_data is not None:
            raise ValueError("Give `validation_split` or `validation_data`, not both.")
        if validation_split:
            x, validation_data = feeds.split_off_validation(x, validation_split)
        feed = self._feed(x, batch_size, shuffle, "fit", weights, pre)
        if validation_data is not None:
            given = validation_data if isinstance(validation_data, tuple) else (validation_data,)
            valid, valid_weights = feeds.with_columns(self, *keras.utils.unpack_x_y_sample_weight(given))
            if not feeds.is_batched(valid) and weights and weights in as_dataset(valid).column_names:
                valid_weights = valid_weights or weights
            if validation_batch_size is None and not (isinstance(valid, Loader) or feeds.is_batched(valid)):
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
            listed_epochs = isinstance(validation_freq, list | tuple)
            if epoch + 1 not in validation_freq if listed_epochs else (epoch + 1) % validation_freq:
                return {}
            runner = self._runner("test", StepOptions(pre))
            logs = loops.evaluate(self, runner, held_out, listed, validation_steps, dict)
            return {f"val_{name}": value for name, value in logs.items()}

        runner, span = self._runner("train", options), range(initial_epoch, epochs)
        return loops.fit(self, runner, feed, listed, span, steps_per_epoch, validate if held_out else None)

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
        x, weights = feeds.with_columns(self, x, y, sample_weight)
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

        def scored() -> Iterator[pa.Table]:
            for table in loader.dataset.batches():
                part = Dataset(table, schema=loader.schema if loader.transforms else None)
                for name, values in self.name_outputs(self.predict(loader.replace(dataset=part))).items():
                    rows = values.reshape(len(table), -1)
                    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
                    table = table.append_column(name, column.values if rows.shape[1] == 1 else column)
                yield table

        return Dataset.from_batches(scored, num_rows=loader.dataset.num_rows)

    # Steps, which a subclass may override. What they return joins the logs.

    def make_loader(self, data: Any, batch_size: int | None, shuffle: bool | None, purpose: str) -> Loader:
        """Return the `Loader` for one call of "fit", "evaluate" or "predict"."""
        loader = feeds.as_loader(data, batch_size, shuffle, purpose)
        for head in self.heads if purpose == "fit" else ():
            if hasattr(head, "observe"):  # It samples negatives by the target's counts.
                head.observe(loader, self)
        return loader

    def transform_batch(
        self, features: dict[str, Any], targets: dict[str, Any], training: bool
    ) -> tuple[Any, Any]:
        """Change each batch of training and evaluation."""
        return features, targets

    def train_step(self, data: Any) -> dict[str, Any]:
        steps.train_step(self, data, self._session.options)
        return {}

    def test_step(self, data: Any) -> dict[str, Any]:
        steps.test_step(self, data, self._session.options, self._unknown_keys())
        return {}

    def predict_step(self, data: Any) -> Any:
        return steps.predict_step(self, data, self._session.options)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Take one step on a dict of tensors, as `sample_batch` gives."""
        options = StepOptions(class_weights=steps.class_weights(self, class_weight))
        return self._on_batch("train", options, (x, y, sample_weight), return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        return self._on_batch("test", StepOptions(), (x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        return self.predict([(x,)])

    # Logs and state.

    @property
    def compile_arguments(self) -> dict[str, Any]:
        """What `compile` was given."""
        return self._session.arguments

    @property
    def objective(self) -> Objective:
        """The compiled losses and metrics of all heads."""
        if self._session.objective is None:
            raise ValueError("Call `compile` first.")
        return self._session.objective

    @property
    def position(self) -> loops.Position:
        """Where training stands in its data."""
        return loops.Position(*self._session.position.numpy().tolist())

    @position.setter
    def position(self, position: loops.Position) -> None:
        self._session.position.value.assign(np.array(dataclasses.astuple(position)))

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, self._session.position]

    @property
    def metrics(self) -> list[keras.Metric]:
        return self._layer_metrics()

    @property
    def log_variables(self) -> list[Any]:
        """All that the logs of a running epoch depend on."""
        return [*self.objective.variables, *(v for metric in self._layer_metrics() for v in metric.variables)]

    def reset_metrics(self) -> None:
        self.objective.reset()
        for metric in self._layer_metrics():
            metric.reset_state()

    def get_metrics_result(self) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            logs = self.objective.results()
            logs |= {name: x for metric in self._layer_metrics() for name, x in named_results(metric).items()}
            names[:] = logs
            return logs

        if self._session.read_logs is None:
            names: list[str] = []
            self._session.read_logs = tf.function(read, autograph=False).get_concrete_function(), names
        read_logs, names = self._session.read_logs
        with distributed.combined(self):
            logs = read_logs()
        return {name: logs[name].numpy().tolist() for name in names}

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        self.ensure_built()
        return {
            "arguments": encode_config(self.compile_arguments),
            "trains": describe_optimizer(self)["trains"],
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = decode_config(config["arguments"])
        optimizer, variables = arguments["optimizer"], model_variables(self)
        prepare_optimizer(optimizer, self)
        optimizer.build([variables[position] for position in config["trains"]])  # Blocks may be frozen since.
        self.compile(**arguments)

    def _layer_metrics(self) -> list[keras.Metric]:
        return [metric for layer in walk(self) for metric in internals.own_metrics(layer)]

    def _unknown_keys(self) -> steps.UnknownKeys:
        if self._session.unknown_keys is None:
            with tf.init_scope():
                self._session.unknown_keys = steps.UnknownKeys(self.input_schema.column_names)
        return self._session.unknown_keys

    def _check_ready(self, method: str) -> None:
        if not self.heads:
            raise ValueError(f"A model needs a head, such as BinaryOutput, to {method}.")
        if not self.compiled:
            raise ValueError(f"Call `compile` before `{method}`.")

    def _feed(
        self, data: Any, batch_size: Any, shuffle: Any, purpose: str, weights: Any, pre: Any
    ) -> feeds.Feed:
        if not self.schema and not feeds.is_batched(data):
            self.adopt_schema(data.output_schema if isinstance(data, Loader) else as_dataset(data).schema)
        self.ensure_built()
        distributed.synchronize(self)
        return feeds.make_feed(self, data, batch_size, shuffle, purpose, weights, pre)

    def _runner(self, phase: str, options: StepOptions) -> Runner:
        session, method = self._session, getattr(self, f"{phase}_step")
        if phase == "test":
            self._unknown_keys()

        def step(data: Any) -> Any:
            session.options = options
            try:
                return method(data)
            finally:
                session.options = StepOptions()

        key = phase, options, self.run_eagerly, tuple(layer.trainable for layer in walk(self))
        runner = session.runners.pop(key, None) or Runner(step, self.run_eagerly, collect=phase == "predict")
        session.runners = dict([*session.runners.items(), (key, runner)][-_MOST_RUNNERS:])
        return runner

    def _on_batch(self, phase: str, options: StepOptions, data: Any, return_dict: bool) -> Any:
        self._check_ready(f"{phase}_on_batch")
        self.ensure_built()
        distributed.synchronize(self)
        self.reset_metrics()
        self._runner(phase, options).run(Block(data), 0, 1)
        logs = self.get_metrics_result()
        if logs.pop("skipped_batches"):
            logs["loss"] = float("nan")
        return logs if return_dict else list(logs.values())


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}.")
