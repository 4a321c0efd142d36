"""A SavedModel of stock ops that also holds all that training needs, with the rows stored once."""

import contextlib
import itertools
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from martlet.embeddings import internals
from martlet.embeddings.columns import Columns
from martlet.embeddings.layer import embedding_layers
from martlet.embeddings.serving import ServingTable, quantized, serving_table, with_row_numbers
from martlet.embeddings.state.atomic import atomic_folder
from martlet.embeddings.state.delta import start_delta
from martlet.embeddings.state.frames import DamagedError, read_frames, write_frames
from martlet.embeddings.state.model_state import ModelState, SavedState, model_variables
from martlet.embeddings.state.shards import save_whole
from martlet.embeddings.state.table_format import RowSource

MARKER = "saved_model.pb"
STATE = "assets.extra/martlet.state"  # Servers ignore this folder.
_OWN = (MARKER, "fingerprint.pb", "variables", "assets", STATE)


def export(
    model: keras.Model,
    directory: str | os.PathLike,
    input_signature: Any = None,
    include_optimizer: bool | None = None,
    quantize: str | None = None,
) -> None:
    """Export a Keras model with tables as a SavedModel that needs only TensorFlow.

    It has the function `serve` and the signature "serving_default". `de.load_weights` reads it back
    to train on, unless `include_optimizer` is off.

    Args:
        input_signature: A list with the `tf.TensorSpec` of the model's inputs, or a list or dict of
            them. A functional model knows its own.
        quantize: "int8" stores rows in a quarter of the space. Such an export is for serving only.
    """
    if input_signature is None:
        if not getattr(model, "inputs", None):
            raise ValueError("input_signature is needed to export a subclassed model: [tf.TensorSpec(...)].")
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        input_signature = [keras.tree.map_structure(_spec_of, inputs)]
    write_export(
        model,
        Path(directory).expanduser(),
        lambda *inputs: model(*inputs, training=False),
        input_signature,
        include_optimizer,
        quantize,
    )


def _spec_of(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.ragged:
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name)


def write_export(
    model: keras.Model,
    directory: str | os.PathLike,
    serve: Callable[..., Any],
    input_signature: Any,
    include_optimizer: bool | None,
    quantize: str | None,
    notes: Callable[[], Any] = lambda: None,
    extra_signatures: Callable[[], dict[str, Any]] = dict,
) -> None:
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize must be 'int8' or None, not {quantize!r}.")
    if quantize and include_optimizer:
        raise ValueError("A quantized export is for serving only: leave `include_optimizer` out.")
    trains_on = not quantize and include_optimizer is not False
    tables = [layer.table for layer in embedding_layers(model)]

    def write() -> None:
        with quantized(tables if quantize else []):
            _write(
                model,
                directory,
                serve,
                input_signature,
                trains_on,
                notes() if trains_on else None,
                extra_signatures(),
            )

    save_whole(tables, directory, write)
    if trains_on:
        start_delta(model)


def _write(
    model: keras.Model,
    directory: str | os.PathLike,
    serve: Callable[..., Any],
    input_signature: Any,
    include_optimizer: bool,
    notes: Any,
    extra_signatures: dict[str, Any],
) -> None:
    tables = [layer.table for layer in embedding_layers(model)]
    root = tf.Module()
    with atomic_folder(directory, _OWN) as draft:
        if include_optimizer:
            state = ModelState(model, notes)
            root.tables = [ServingTable(table) for table in tables]
            chunks = [
                copy.fill(snapshot) for copy, snapshot in zip(root.tables, state.snapshots, strict=True)
            ]
            (draft / STATE).parent.mkdir(parents=True)
            with open(draft / STATE, "wb") as file:
                write_frames(file, state.payloads(without_rows=chunks))
        else:
            root.tables = [serving_table(table) for table in tables]
        root.weights = [variable.value for variable in model_variables(model)]
        layers = [
            layer for layer in internals.flatten_layers(model) if isinstance(layer, internals.ExportAware)
        ]
        root.extras = [list(layer.exported_children().values()) for layer in layers]
        root.lookups = internals.lookup_resources(model)
        root.serve = tf.function(serve, input_signature=input_signature, autograph=False)
        signatures = {"serving_default": root.serve}
        for name, (function, specs) in extra_signatures.items():
            signatures[name] = tf.function(function, input_signature=[specs], autograph=False)
        with _unmentioned(draft), _explaining_stale_traces():
            tf.saved_model.save(root, str(draft), signatures=signatures)


@contextlib.contextmanager
def _explaining_stale_traces() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        if "ServingTable" not in str(error):
            raise
        raise ValueError(
            "A tf.function in the model still holds the tables of an earlier export. Take the decorator off "
            "`call`, which Keras traces anyway, or export a copy of the model."
        ) from error


@contextlib.contextmanager
def _unmentioned(draft: Path) -> Iterator[None]:
    """In a notebook, TensorFlow would announce that it has written to the draft, which is about to move."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or str(draft) not in record.getMessage()

    tf.get_logger().addFilter(is_wanted)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_wanted)


@contextlib.contextmanager
def open_export(directory: str | os.PathLike) -> Iterator[SavedState]:
    if not Path(directory, STATE).exists():
        raise ValueError(
            "it is an export for serving only. Export with include_optimizer=True to train on from it"
        )

    def rows_of(number: int) -> RowSource:
        def with_rows(chunks: Iterable[Columns]) -> Iterator[Columns]:
            variables = tf.train.load_checkpoint(str(Path(links, "variables", "variables")))
            rows = variables.get_tensor(f"tables/{number}/rows/.ATTRIBUTES/VARIABLE_VALUE")
            for chunk, numbers in with_row_numbers(chunks):
                if numbers.max(initial=0) >= len(rows):
                    raise DamagedError("its variables do not belong to its training state")
                chunk.rows = rows[numbers].astype("float32", copy=False)
                yield chunk

        return with_rows

    with open(Path(directory, STATE), "rb") as file, tempfile.TemporaryDirectory() as links:
        # TensorFlow reads a path as a pattern, and so would miss one with brackets in it.
        Path(links, "variables").symlink_to(Path(directory, "variables").resolve())
        yield SavedState(read_frames(file), map(rows_of, itertools.count()))
