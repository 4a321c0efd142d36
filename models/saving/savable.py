"""`SavableModel`: a Keras model that gives all of itself back, whichever way it is saved."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import tensorflow as tf

import martlet.embeddings as de
from martlet.embeddings import internals
from martlet.embeddings.state.delta import start_delta
from martlet.embeddings.state.doors import expose_to_checkpoints
from martlet.embeddings.state.export import write_export
from martlet.embeddings.state.loading import STATE_SUFFIX, holds_state, locate, open_state, save_weights
from martlet.embeddings.state.model_state import all_or_nothing, compiled_optimizer, naming
from martlet.embeddings.state.shards import save_whole
from martlet.models.saving import keras_files, pickling
from martlet.models.saving.signature_names import signature_names, with_signature_names

PathLike = str | os.PathLike


class SavableModel(internals.CheckpointAware, keras.Model):
    """The saving side of `Model`. A subclass builds itself in `build()`, and says how it serves."""

    def __init__(self, **kwargs: Any):
        super().__init__(**kwargs)
        self._seal = keras_files.Seal(self)  # Keras saves private attributes last.

    def serving_specs(self) -> dict[str, tf.TensorSpec]:
        """The inputs of the export's signature."""
        raise NotImplementedError

    def signature_names(self) -> dict[str, str]:
        """The name that each input has in the export's signature, where `user id` becomes `user_id`."""
        return signature_names(self.serving_specs())

    def serve(self, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The export's outputs for those inputs."""
        raise NotImplementedError

    def extra_signatures(self) -> dict[str, Any]:
        """Further signatures of the export, by name: a function like `serve`, and its specs."""
        return {}

    def ensure_built(self) -> None:
        """Make all weights, and the optimizer's slots, if that has not happened yet."""
        if not self.built:
            self.build(None)
        compiled_optimizer(self)

    def save(
        self,
        filepath: PathLike,
        overwrite: bool = True,
        zipped: bool | None = None,
        include_optimizer: bool = True,
    ) -> None:
        """Save to a `.keras` or `.martlet` file, a folder with `zipped=False`, or else as `export` does."""
        path = _writable(filepath, overwrite)
        if path.suffix in (".h5", ".hdf5"):
            raise ValueError(f"{path}: the legacy .h5 format has no place for tables. Save as .keras.")
        if path.suffix == STATE_SUFFIX:
            if zipped is not None or not include_optimizer:
                raise ValueError(f"{path}: a {STATE_SUFFIX} file takes no `zipped` or `include_optimizer`.")
            self.ensure_built()
            return save_weights(self, path, {"config": internals.config_json(self)})
        if zipped is None and path.suffix != ".keras":
            return self.export(path, include_optimizer=include_optimizer)
        if (zipped is not False) != (path.suffix == ".keras"):
            raise ValueError(f"{path}: a zipped model's name ends in .keras, and an unzipped one's does not.")
        if not include_optimizer:
            raise ValueError("include_optimizer=False is for exports: a .keras file holds the whole model.")
        self._save_whole(path, lambda: keras_files.save_archive(self, path, zipped is not False))

    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """Save weights, tables and optimizer state, without the design, streaming the tables to disk."""
        path = _writable(filepath, overwrite)
        if path.suffix == STATE_SUFFIX and max_shard_size is None:
            return self.save(path)
        self._save_whole(path, lambda: keras_files.save_weights(self, path, max_shard_size))

    def _save_whole(self, path: Path, save: Callable[[], None]) -> None:
        self.ensure_built()
        save_whole([layer.table for layer in de.embedding_layers(self)], path, save)
        start_delta(self)

    def save_delta(self, filepath: PathLike) -> None:
        """Write what has changed since the last `save`, `save_weights`, `export`, load or delta."""
        de.save_delta(self, _writable(filepath))

    def load_delta(self, filepath: PathLike) -> None:
        """Apply the next delta. One that does not follow the model's state raises, and changes nothing."""
        self.ensure_built()
        de.load_delta(self, filepath)

    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        include_optimizer: bool | None = None,
        quantize: str | None = None,
    ) -> None:
        """Write a SavedModel that serves raw columns with only TensorFlow.

        `Model.load` gets the whole model back from it, unless `include_optimizer` is off, or
        `quantize="int8"` stores its rows in a quarter of the space.
        """
        if format != "tf_saved_model":
            raise ValueError(f"format: a model with tables exports only as 'tf_saved_model', not {format!r}.")
        self.ensure_built()
        path, specs = _writable(filepath), [with_signature_names(self.serving_specs())]

        def notes() -> dict[str, Any]:
            return {"config": internals.config_json(self)}

        def extras() -> dict[str, Any]:
            return {
                name: (function, with_signature_names(inputs))
                for name, (function, inputs) in self.extra_signatures().items()
            }

        write_export(self, path, self.serve, specs, include_optimizer, quantize, notes, extras)

    @classmethod
    def load(
        cls,
        path: PathLike,
        custom_objects: dict[str, Any] | None = None,
        compile: bool = True,
        safe_mode: bool = True,
    ) -> Self:
        """Return the model in a `.keras` file, an export or a checkpoint, ready to train on."""
        path = locate(path)
        with naming(path):
            if not holds_state(path):
                return keras.saving.load_model(path, custom_objects, compile, safe_mode)
            with open_state(path) as state:
                if not state.notes:
                    raise ValueError(
                        "it holds a plain Keras model. Build that again, and use de.load_weights"
                    )
                model = internals.model_from_json(state.notes["config"], custom_objects, compile, safe_mode)
                state.restore(model)
                start_delta(model)
                return model

    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False) -> None:
        """Replace weights, tables and optimizer state from any kind of save. See `de.load_weights`."""
        self.ensure_built()
        de.load_weights(self, filepath, skip_mismatch)

    def warm_start(self, source: Any, tables: Sequence[str] | Mapping[str, str] | None = None) -> list[str]:
        """Merge the rows of chosen tables from a saved model into this one's. See `de.warm_start`."""
        return de.warm_start(self, source, tables)

    def get_weights(self) -> list[Any]:
        """The dense weights as arrays, and each table as an array of bytes."""
        self.ensure_built()
        return super().get_weights()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Take what `get_weights` gave. On any error the model stays as it was."""
        self.ensure_built()
        with all_or_nothing(self, "these weights"):
            super().set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        keras_files.write_preamble(self, store)

    def load_own_variables(self, store: Any) -> None:
        own = [name for name in list(store.keys()) if not name.startswith(keras_files.MODEL_FRAMES)]
        super().load_own_variables({name: store[name] for name in own})
        keras_files.read_preamble(self, store)

    def before_checkpoint(self) -> None:
        self.ensure_built()
        expose_to_checkpoints(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.ensure_built()
        return pickling.reduce_model(self)


def _writable(filepath: PathLike, overwrite: bool = True) -> Path:
    if "://" in str(filepath):
        raise ValueError(f"{filepath}: saves are atomic, which needs a local path. Save locally and copy.")
    path = Path(filepath).expanduser()
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists, and overwrite is off.")
    return path
