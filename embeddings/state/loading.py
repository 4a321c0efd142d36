"""Loading any kind of saved state into a model that exists: all of it, or chosen tables."""

import contextlib
import errno
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import keras

from martlet.embeddings.layer import embedding_layers
from martlet.embeddings.state import doors
from martlet.embeddings.state.delta import start_delta
from martlet.embeddings.state.export import MARKER, open_export
from martlet.embeddings.state.model_state import (
    ModelState,
    SavedState,
    all_or_nothing,
    naming,
    open_state_file,
)
from martlet.embeddings.state.shards import saving_progress
from martlet.embeddings.state.table_format import read_table
from martlet.embeddings.table import Table

STATE_SUFFIX = ".martlet"
_KERAS_WEIGHTS = "model.weights.h5"


def checkpoints_in(directory: Path) -> list[Path]:
    """The checkpoints of a training run, oldest first."""
    return sorted(directory.glob(f"checkpoint-{'[0-9]' * 8}{STATE_SUFFIX}"))


def locate(path: str | os.PathLike) -> Path:
    """The file that a path stands for: in a folder of checkpoints, the latest."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return (checkpoints_in(path) or [path])[-1] if path.is_dir() else path


def holds_state(path: Path) -> bool:
    """Whether it is an export or a checkpoint, and not one of Keras's formats."""
    return path.suffix == STATE_SUFFIX or (path / MARKER).exists()


@contextlib.contextmanager
def open_state(path: Path) -> Iterator[SavedState]:
    with open_export(path) if path.is_dir() else open_state_file(path) as state:
        yield state


def save_weights(model: keras.Model, path: str | os.PathLike, notes: Any = None) -> None:
    """Save weights, tables and optimizer state to a `.martlet` file. Workers write in parallel."""
    if Path(path).suffix != STATE_SUFFIX:
        raise ValueError(f"{path}: the name must end in {STATE_SUFFIX}.")
    with saving_progress([layer.table for layer in embedding_layers(model)]):
        ModelState(model, notes).write(Path(path).expanduser())
    start_delta(model)


def load_weights(model: keras.Model, path: str | os.PathLike, skip_mismatch: bool = False) -> None:
    """Replace a model's weights, tables and optimizer state. On any error the model stays as it was.

    Args:
        path: A folder from `export`, a checkpoint or their folder, or a file or folder that Keras saved.
        skip_mismatch: With Keras's formats, warn of layers that do not fit and leave them as they are.
    """
    path = locate(path)
    with all_or_nothing(model, path):
        if not holds_state(path):
            keras.Model.load_weights(model, path / _KERAS_WEIGHTS if path.is_dir() else path, skip_mismatch)
        elif skip_mismatch:
            raise ValueError(
                "skip_mismatch works only with Keras's formats. `warm_start` takes chosen tables"
            )
        else:
            with open_state(path) as state:
                state.restore(model)
    start_delta(model)


def warm_start(
    model: keras.Model, source: Any, tables: Sequence[str] | Mapping[str, str] | None = None
) -> list[str]:
    """Merge the rows of saved tables into the model's, which keep their other keys. Returns their names.

    Optimizer slots and counts stay the model's own, and start afresh for new keys.

    Args:
        source: A model, or any path that `load_weights` takes.
        tables: Names, or a dict from the model's names to the source's. By default, all that both have.
    """
    in_order = isinstance(source, keras.Model) or holds_state(locate(source))
    if isinstance(source, keras.Model):
        saved = tables_by_name([layer.table for layer in embedding_layers(source)])
    else:
        with naming(source):
            saved = tables_by_name(list(_read_tables(locate(source))))
    live = tables_by_name([layer.table for layer in embedding_layers(model)])
    names = (
        [name for name in live if name in saved]
        if tables is None
        else [tables]
        if isinstance(tables, str)
        else tables
    )
    pairs = names if isinstance(names, Mapping) else {name: name for name in names}
    if not pairs or not (pairs.keys() <= live.keys() and set(pairs.values()) <= saved.keys()):
        raise ValueError(
            f"Cannot warm start {list(pairs)}: the model has {list(live)}, and the source {list(saved)}."
        )
    for name, saved_name in pairs.items():
        ours, theirs = live[name], saved[saved_name]
        if not in_order and sum(table.name == theirs.name for table in saved.values()) > 1:
            raise ValueError(
                f"Several tables in {source} are named {theirs.name!r}, and Keras's formats do not keep "
                "their order. Give each layer a `name`, or load that model and warm start from it."
            )
        if ours.dim != theirs.dim or len({ours.key_dtype, theirs.key_dtype} - {None}) > 1:
            raise ValueError(
                f"Table {name!r} has width {ours.dim} and {ours.key_dtype} keys, "
                f"but the source's has width {theirs.dim} and {theirs.key_dtype} keys."
            )
    for name, saved_name in pairs.items():
        live[name].merge(saved[saved_name])
    return list(pairs)


def tables_by_name(tables: Sequence[Table]) -> dict[str, Table]:
    """Tables that share a name, or have none, are told apart by "#2", "#3"..."""
    named: dict[str, Table] = {}
    for table in tables:
        name, copies = table.name or "table", 1
        while (key := name if copies == 1 else f"{name}#{copies}") in named:
            copies += 1
        named[key] = table
    return named


def _read_tables(path: Path) -> Iterator[Table]:
    if holds_state(path):
        with open_state(path) as state:
            yield from state.tables()
        return
    with contextlib.ExitStack() as stack:
        sources: list[Any] = [path / _KERAS_WEIGHTS if path.is_dir() else path]
        if path.suffix == ".keras":
            sources = [io.BytesIO(stack.enter_context(zipfile.ZipFile(path)).read(_KERAS_WEIGHTS))]
        elif path.suffix == ".json":
            sources = shard_files(path)
        stores: dict[str, dict[str, Any]] = {}

        def collect(name: str, item: Any) -> None:
            group, _, key = name.rpartition("/")
            if key.startswith(doors.TABLE_FRAMES):
                stores.setdefault(group, {})[key] = item

        for source in sources:
            stack.enter_context(h5py.File(source, "r")).visititems(collect)
        for store in stores.values():
            yield read_table(doors.read_store(store, doors.TABLE_FRAMES))


def shard_files(index: Path) -> list[Path]:
    """The shards that a `.weights.json` file lists."""
    listed = json.loads(index.read_text())["weight_map"].values()
    return [index.with_name(name) for name in sorted(set(keras.tree.flatten(list(listed))))]
