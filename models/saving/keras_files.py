"""Keras's own formats, written atomically and sealed with what Keras leaves out."""

import os
import uuid
import weakref
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from martlet.embeddings import embedding_layers, internals
from martlet.embeddings.state import doors, frames
from martlet.embeddings.state.atomic import atomic_file, atomic_folder, scratch_beside
from martlet.embeddings.state.delta import start_delta
from martlet.embeddings.state.loading import shard_files
from martlet.embeddings.state.model_state import (
    array_specs,
    assign_all,
    check_optimizer,
    check_table_names,
    checksum,
    describe_optimizer,
    model_variables,
    read_arrays,
)

MODEL_FRAMES = "model_frame_"
_UNZIPPED = ("config.json", "metadata.json", "model.weights.h5", "assets")


def save_archive(model: keras.Model, path: Path, zipped: bool) -> None:
    with atomic_file(path) if zipped else atomic_folder(path, _UNZIPPED) as draft:
        keras.saving.save_model(model, draft, zipped=zipped)


def save_weights(model: keras.Model, path: Path, max_shard_size: float | None) -> None:
    if max_shard_size is None:
        with atomic_file(path) as draft:
            keras.Model.save_weights(model, draft)
        return
    if not path.name.endswith((".weights.h5", ".weights.json")):
        raise ValueError(f"The name of sharded weights must end in .weights.json, unlike {path}.")
    # Shards get new names each time, so that replacing the index switches all of them at once.
    index, stem = path.with_suffix(".json"), path.stem.replace(".weights", "")
    earlier = shard_files(index) if index.exists() else []
    with scratch_beside(index) as scratch:
        draft = scratch / f"{stem}-{uuid.uuid4().hex[:8]}.weights.json"
        keras.Model.save_weights(model, draft, max_shard_size=max_shard_size)
        for shard in shard_files(draft):
            shard.replace(index.with_name(shard.name))
        first = index.with_name(f"{stem}_00000.weights.h5")  # Keras opens this before it reads the index.
        if not first.exists():
            with atomic_file(first) as placeholder:
                h5py.File(placeholder, "w").close()
        os.replace(draft, index)
    for shard in set(earlier) - {first}:
        shard.unlink(missing_ok=True)


def write_preamble(model: keras.Model, store: Any) -> None:
    """The format version, what the model consists of, and the variables that are no weights."""
    values = [variable.numpy() for variable in _unsaved_variables(model)]
    header = frames.header(
        "keras model",
        tables=[layer.table.name for layer in embedding_layers(model)],
        optimizer=describe_optimizer(model),
        arrays=array_specs(values),
    )
    doors.write_store(
        store, MODEL_FRAMES, map(np.concatenate, frames.sealed([header, *([v] for v in values)]))
    )


def read_preamble(model: keras.Model, store: Any) -> None:
    payloads = doors.read_store(store, MODEL_FRAMES)
    try:
        fields = frames.read_header(payloads, "keras model")
        check_table_names(fields["tables"], model)
        assign_all(_unsaved_variables(model), read_arrays(payloads, fields["arrays"]))
        check_optimizer(fields["optimizer"], model)
    except ValueError as error:
        raise ValueError(f"The file does not fit: {error}.") from None


def _unsaved_variables(model: keras.Model) -> list[keras.Variable]:
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model_variables(model) if id(variable) not in weights]


class Seal(internals.Saveable):
    """Checksums of the dense state, which HDF5 does not protect. Keras reaches it after all of that."""

    def __init__(self, model: keras.Model):
        self._model = weakref.ref(model)

    def _checksums(self) -> np.ndarray:
        model: Any = self._model()
        optimizer = getattr(model, "optimizer", None)
        sums = [checksum(model_variables(model)), checksum(optimizer.variables) if optimizer else 0]
        return np.array(sums, np.uint64).view(np.uint8)

    def save_own_variables(self, store: Any) -> None:
        store["checksums"] = self._checksums()

    def load_own_variables(self, store: Any) -> None:
        (weights, optimizer), live = store["checksums"].view(np.uint64), self._checksums().view(np.uint64)
        if weights != live[0] or (optimizer and live[1] and optimizer != live[1]):
            raise ValueError(
                "The dense state differs from what was saved: the file is damaged, or was not all read."
            )
        start_delta(self._model())
