"""Deltas: the dense state, and what the tables have gained, changed and lost since the last save."""

import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import keras

from martlet.embeddings import native, workers
from martlet.embeddings.layer import embedding_layers
from martlet.embeddings.state.model_state import (
    ModelState,
    all_or_nothing,
    checksum,
    model_variables,
    open_state_file,
)
from martlet.embeddings.state.table_format import SavedTable, build_table, joined_chunks, joined_settings
from martlet.embeddings.table import Table

_bases: "weakref.WeakKeyDictionary[keras.Model, list]" = weakref.WeakKeyDictionary()


def _identity(model: keras.Model) -> list:
    """The same for a model and its reloaded copy, and different after any change to either."""
    tables = [layer.table.settings for layer in embedding_layers(model)]
    return [checksum(model_variables(model)), [[table.step, table.clock, table.seed] for table in tables]]


def start_delta(model: keras.Model) -> None:
    """The model has just been saved or loaded: its next delta starts here."""
    _bases.pop(model, None)
    for layer in embedding_layers(model):
        layer.table.start_delta()
    _bases[model] = _identity(model)


def save_delta(model: keras.Model, path: str | os.PathLike) -> None:
    """Write the dense state, and the rows that changed or went since the last save, load or delta."""
    if model not in _bases:
        raise ValueError(
            "A delta follows a full save: use `save`, `save_weights` or `export` first, or load one."
        )
    ModelState(model, {"follows": _bases[model]}, kind="delta").write(Path(path).expanduser())
    start_delta(model)


def load_delta(model: keras.Model, path: str | os.PathLike) -> None:
    """Apply a delta to the state that it follows. On any error the model stays as it was."""
    with all_or_nothing(model, path), open_state_file(Path(path).expanduser(), "delta") as state:
        _check_follows(state.notes["follows"], _identity(model))
        state.restore_dense(model)
        tables = [layer.table for layer in embedding_layers(model)]
        changes: list[Callable[[], None]] = []
        workers.together(lambda: changes.extend(map(_read_change, tables, state.shards(tables))))
        for change in changes:  # Every byte has been checked by now.
            change()
    start_delta(model)


def _check_follows(wanted: list, found: list) -> None:
    if wanted == found:
        return
    before, now = (max((table[0] for table in identity[1]), default=0) for identity in (wanted, found))
    if before > now:
        raise ValueError(
            f"it follows step {before}, and the model is at step {now}: an earlier delta is missing"
        )
    if before < now:
        raise ValueError(f"it follows step {before}, and the model is at step {now} already")
    raise ValueError(
        "it follows another state than the model's: a delta is missing or repeated, it is from another "
        "run, or the model has changed since it was loaded"
    )


def _read_change(table: Table, shards: Sequence[SavedTable]) -> Callable[[], None]:
    if not shards[0].changes_only:  # The table was replaced, as by `set_weights`.
        whole = build_table(shards)
        return lambda: table.replace(whole)
    chunks, settings = list(joined_chunks(shards)), joined_settings(shards)

    def apply() -> None:
        native.call("adopt", table.handle, settings, 1)
        for part, chunk in chunks:
            table.put(chunk, part)
        native.call("adopt", table.handle, settings, 0)  # Removals have moved the clock on.

    return apply
