"""`CompiledModel`: `compile`, the steps that it makes possible, and their logs."""

import dataclasses
import random
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import internals
from martlet.embeddings.state.model_state import describe_optimizer, model_variables
from martlet.models.core import decode_config, encode_config, walk
from martlet.models.saving import SavableModel
from martlet.models.training import distributed, loops, steps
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


class CompiledModel(SavableModel):
    """The side of `Model` that works on single batches."""

    def __init__(self, **kwargs: Any):
        super().__init__(**kwargs)
        seed = random.getrandbits(62)  # keras.utils.set_random_seed sets this.
        with tf.init_scope():
            start = np.array(dataclasses.astuple(loops.Position(seed)))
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

    # Steps, which a subclass may override. What they return joins the logs.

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
        described: Any = describe_optimizer(self)
        return {"arguments": encode_config(self.compile_arguments), "trains": described["trains"]}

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
        distributed.gather_catalogues(self, training=phase == "train")
        self.reset_metrics()
        self._runner(phase, options).run(Block(data), 0, 1)
        logs = self.get_metrics_result()
        if logs.pop("skipped_batches"):
            logs["loss"] = float("nan")
        return logs if return_dict else list(logs.values())
