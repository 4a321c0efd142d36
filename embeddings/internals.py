"""Every use of a private Keras or TensorFlow name. Each is here because no public one does the job."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.saving import saving_lib
from keras.src.saving.keras_saveable import KerasSaveable
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.saved_model.save_context import in_save_context

__all__ = ["could_possibly_record", "in_save_context", "in_symbolic_scope"]

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"Martlet needs Keras on TensorFlow, not {keras.backend.backend()}: set KERAS_BACKEND=tensorflow"
    )


def flatten_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and each layer inside it, once, depth first in the order in which they were attached.

    Saved state lists tables in this order, so it is ours to keep, whatever Keras does with its own.
    """
    found: dict[int, keras.Layer] = {}
    waiting = [layer]
    while waiting:
        if id(current := waiting.pop()) not in found:
            found[id(current)] = current
            waiting.extend(reversed(current._layers))
    return list(found.values())


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    return list(layer._seed_generators)


def lookup_resources(model: keras.Layer) -> list[Any]:
    """The hash tables of Keras's own `StringLookup` and the like, which an export must hold."""
    found = (value for layer in flatten_layers(model) for value in vars(layer).values())
    return [value for value in found if isinstance(value, tf.saved_model.experimental.TrackableResource)]


def take_initial_epoch(model: keras.Model) -> int | None:
    """The epoch at which `BackupAndRestore` wants this fit to start. It does not carry over to the next."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def own_metrics(layer: keras.Layer) -> list[keras.Metric]:
    return list(layer._metrics)


def accept_raw_inputs(layer: keras.Layer) -> None:
    """Stop Keras from converting a layer's inputs, which would pass ids through floats."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def mark_unsaveable(reason: str) -> None:
    """Make it an error to export the function being traced, which holds a native op."""
    if tf.inside_function():
        tf.compat.v1.get_default_graph().mark_as_unsaveable(reason)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


def callers(kind: type, *functions: str) -> list[Any]:
    """The first arguments, of this kind, of the named functions that are running, innermost first.

    Keras tells a variable nothing of the optimizer that updates it, nor a layer of its model.
    """
    running = (frame for frame in _frames() if frame.f_code.co_name in functions and frame.f_code.co_argcount)
    firsts = (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in running)
    return [first for first in firsts if isinstance(first, kind)]


def guessing_inputs() -> bool:
    """Whether Keras is tracing a model on floats for want of a signature, and will not keep the result."""
    return in_symbolic_scope() or bool(callers(object, "_filter_and_track_resources"))


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that an optimizer was built for."""
    return list(optimizer._trainable_variables) if optimizer.built else []


def learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function behind `optimizer.learning_rate`."""
    return optimizer._learning_rate


def micro_step(optimizer: keras.Optimizer) -> keras.Variable:
    """Calls of `apply`, where `iterations` counts only those that end an accumulation."""
    return optimizer._iterations


def accumulated_gradient(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Variable:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether `exclude_from_weight_decay` has left this variable alone."""
    if not hasattr(optimizer, "_is_excluded_from_weight_decay"):  # Keras 3.15
        return optimizer._use_weight_decay(variable)
    return not optimizer._is_excluded_from_weight_decay(variable)


def write_keras_archive(model: keras.Model, file: Any) -> None:
    weights_format = ["h5"] if keras.version().startswith("3.15.") else []
    saving_lib._save_model_to_fileobj(model, file, *weights_format)


def read_keras_archive(file: Any, custom_objects: dict[str, Any]) -> Any:
    """For pickles only, which can run code anyway."""
    return saving_lib._load_model_from_fileobj(file, custom_objects, compile=True, safe_mode=False)


def config_json(model: keras.Model) -> str:
    """The model's class, config and compile config, as a `.keras` file holds them."""
    return saving_lib._serialize_model_as_json(model)[0]


def model_from_json(
    config: str, custom_objects: dict[str, Any] | None, compile: bool, safe_mode: bool
) -> Any:
    return saving_lib._model_from_config(config, custom_objects, compile, safe_mode)


class Saveable(KerasSaveable):
    """Not a layer, yet Keras calls its `save_own_variables` and `load_own_variables`."""

    def _obj_type(self) -> str:
        return "Layer"


def track(parent: Any, name: str, child: Any) -> None:
    """Let `tf.train.Checkpoint` reach `child` from `parent`, and finish any restore waiting for it."""
    parent._maybe_initialize_trackable()
    if parent._lookup_dependency(name) is not child:
        with tf.init_scope():
            parent._track_trackable(child, name, overwrite=True)


class Checkpointed(tf.__internal__.tracking.Trackable):
    """State that `tf.train.Checkpoint` saves as a vector of byte strings."""

    def to_strings(self) -> list[bytes]:
        raise NotImplementedError

    def from_strings(self, strings: list[bytes]) -> None:
        raise NotImplementedError

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.device("CPU"):
            return {"state": tf.py_function(lambda: tf.constant(self.to_strings()), [], tf.string)}

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        if tf.executing_eagerly():
            return self.from_strings(list(restored["state"].numpy()))
        return tf.py_function(lambda state: self.from_strings(list(state.numpy())), [restored["state"]], [])

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        raise ValueError("Tables cannot be part of an asynchronous tf.train.Checkpoint: use mm.Checkpoint.")


class ExportAware(keras.Layer):
    """A layer that shows a SavedModel other children than it shows a checkpoint."""

    def exported_children(self) -> dict[str, Any]:
        """What a SavedModel must hold for this layer, by name."""
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type != "savedmodel":
            return children
        kept = {name: child for name, child in children.items() if not isinstance(child, Checkpointed)}
        return kept | self.exported_children()


class CheckpointAware(keras.Layer):
    """A layer that is told before a `tf.train.Checkpoint` walks it, to save or to restore."""

    def before_checkpoint(self) -> None:
        """Make all state reachable, just before `tf.train.Checkpoint` looks for it."""
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type != "savedmodel":
            self.before_checkpoint()
        return super()._trackable_children(save_type, **kwargs)
