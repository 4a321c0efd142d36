"""All the state of a Keras model with tables: captured at one moment, and restored whole or not at all."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import xxhash

from martlet.embeddings import internals, workers
from martlet.embeddings.columns import Columns
from martlet.embeddings.layer import embedding_layers
from martlet.embeddings.state import layer_state
from martlet.embeddings.state.frames import DamagedError, Pieces, as_bytes, header, read_frames, read_header
from martlet.embeddings.state.shards import open_shard, write_sharded
from martlet.embeddings.state.table_format import RowSource, SavedTable, build_table, table_payloads
from martlet.embeddings.table import Table, restored_on_failure


def model_variables(model: keras.Model) -> list[keras.Variable]:
    """Weights, the state of dropout and the like, and the learning rates of tables' own optimizers."""
    own = [v for layer in embedding_layers(model) if layer.optimizer for v in layer.optimizer.variables]
    return [*{id(variable): variable for variable in model.variables}.values(), *own]


def checksum(variables: Sequence[keras.Variable]) -> int:
    digest = xxhash.xxh3_64()
    for variable in variables:
        digest.update(as_bytes(np.asarray(variable.numpy())).data)
    return digest.intdigest()


def compiled_optimizer(model: keras.Model) -> keras.Optimizer | None:
    """The model's optimizer, with its slots made if it has not taken a step yet."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    return optimizer


def describe_optimizer(model: keras.Model) -> dict[str, Any] | None:
    """What must match for the optimizer's state to mean the same in another model."""
    if (optimizer := compiled_optimizer(model)) is None:
        return None
    position = {id(variable): i for i, variable in enumerate(model_variables(model))}
    kinds = [optimizer, getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())]
    return {
        "kind": " of ".join(type(kind).__name__ for kind in kinds if kind is not None),
        "trains": [position.get(id(variable)) for variable in internals.optimized_variables(optimizer)],
        "size": len(optimizer.variables),
    }


def check_optimizer(saved: dict[str, Any] | None, model: keras.Model) -> bool:
    """Whether there is optimizer state to restore. State that does not fit is an error."""
    live = describe_optimizer(model)
    if saved is None or live is None or saved == live:
        return saved == live is not None
    cause = "with other settings, or other layers frozen"
    cause = cause if saved["kind"] == live["kind"] else f"and the model is compiled with {live['kind']}"
    raise ValueError(
        f"it holds the state of a {saved['kind']} optimizer {cause}. Compile as the saved model was or, "
        "to start the optimizer afresh, load before compiling"
    )


def check_table_names(saved: Sequence[str | None], model: keras.Model) -> None:
    live = [layer.table.name for layer in embedding_layers(model)]
    if list(saved) != live:
        raise ValueError(
            f"it has the tables {list(saved)}, and the model has {live}. `warm_start` takes chosen ones"
        )


def array_specs(arrays: Iterable[Any]) -> list[list[Any]]:
    return [[keras.backend.standardize_dtype(array.dtype), [int(n) for n in array.shape]] for array in arrays]


def read_arrays(payloads: Iterator[np.ndarray], specs: Sequence[Sequence[Any]]) -> list[np.ndarray]:
    try:
        return [
            next(payloads).view(tf.as_dtype(dtype).as_numpy_dtype).reshape(shape) for dtype, shape in specs
        ]
    except DamagedError:
        raise
    except (TypeError, ValueError):
        raise DamagedError("it is damaged: an array does not have its stated size") from None


def assign_all(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    if len(variables) != len(values):
        raise ValueError(f"it has {len(values)} variables where the model has {len(variables)}")
    for variable, value in zip(variables, values, strict=True):
        if array_specs([variable]) != array_specs([value]):
            raise ValueError(
                f"it has {array_specs([value])[0]} where {variable.path} is {array_specs([variable])[0]}"
            )
        variable.assign(value)


class ModelState:
    """Capturing is quick: tensors and tables copy only what training changes afterwards.

    `notes` (JSON values) and `attachments` (arrays) are saved along, for the caller's use.
    Of the kind "delta", it has only what has changed in the tables.
    """

    def __init__(
        self,
        model: keras.Model,
        notes: Any = None,
        attachments: Sequence[np.ndarray] = (),
        kind: str = "model",
    ):
        if not model.built:
            raise ValueError(f"Model {model.name!r} is not built: call it on a batch first.")
        optimizer = compiled_optimizer(model)
        groups = [model_variables(model), optimizer.variables if optimizer else []]
        self._groups = [[tf.identity(variable.value) for variable in group] for group in groups]
        self._groups += [list(attachments), layer_state.capture(model)]
        self.snapshots = [layer.table.snapshot(kind == "delta") for layer in embedding_layers(model)]
        self._header = functools.partial(
            header,
            kind,
            arrays=[array_specs(group) for group in self._groups],
            optimizer=describe_optimizer(model),
            tables=[snapshot.name for snapshot in self.snapshots],
            notes=notes,
        )

    def payloads(
        self, without_rows: Sequence[Iterable[Columns]] | None = None, shards: Sequence[str] = ()
    ) -> Iterator[Pieces]:
        yield self._header(shards=shards)
        for group in self._groups:
            yield from ([np.asarray(array)] for array in group)
        yield from self._table_payloads(without_rows)

    def _table_payloads(self, without_rows: Sequence[Iterable[Columns]] | None = None) -> Iterator[Pieces]:
        for number, snapshot in enumerate(self.snapshots):
            yield from table_payloads(snapshot, without_rows[number] if without_rows else None)

    def write(self, path: Path, channel: str = "values") -> None:
        """Write it atomically, with a file beside `path` for each further worker."""
        write_sharded(path, lambda names: self.payloads(shards=names), self._table_payloads(), channel)


class SavedState:
    """A state file that is being read: first its header and arrays, then on request its tables."""

    def __init__(
        self,
        payloads: Iterator[np.ndarray],
        rows: Iterator[RowSource] | None = None,
        kind: str = "model",
        open_shard: Callable[[str], Iterator[np.ndarray]] | None = None,
    ):
        self._payloads, self._rows, self._open_shard = payloads, rows, open_shard
        self._fields = read_header(payloads, kind)
        self.notes = self._fields["notes"]
        self._variables, self._slots, self.attachments, self._layers = (
            read_arrays(payloads, s) for s in self._fields["arrays"]
        )

    def shards(self, like: Sequence[Table] | None = None) -> Iterator[list[SavedTable]]:
        """For each table, the shards that may have keys for this worker. Read them before the next."""
        names = [None, *self._fields["shards"]]
        if like and like[0].workers == len(names):
            names = [names[like[0].settings.worker]]
        files = [self._open_shard(name) if name and self._open_shard else self._payloads for name in names]
        for number in range(len(self._fields["tables"])):
            yield [SavedTable(file, like[number] if like else None) for file in files]

    def tables(self, like: Sequence[Table] | None = None) -> Iterator[Table]:
        for shards in self.shards(like):
            yield build_table(shards, next(self._rows) if self._rows else None)

    def restore(self, model: keras.Model) -> None:
        """Use it inside `all_or_nothing`."""
        self.restore_dense(model)
        tables = [layer.table for layer in embedding_layers(model)]

        def replace_tables() -> None:
            for table, saved in zip(tables, self.tables(like=tables), strict=True):
                table.replace(saved)

        workers.together(replace_tables)

    def restore_dense(self, model: keras.Model) -> None:
        check_table_names(self._fields["tables"], model)
        assign_all(model_variables(model), self._variables)
        layer_state.restore(model, self._layers)
        if check_optimizer(self._fields["optimizer"], model):
            assign_all(model.optimizer.variables, self._slots)


@contextlib.contextmanager
def open_state_file(path: Path, kind: str = "model") -> Iterator[SavedState]:
    with contextlib.ExitStack() as stack:
        payloads = read_frames(stack.enter_context(open(path, "rb")))
        yield SavedState(payloads, kind=kind, open_shard=lambda name: open_shard(path.parent, name, stack))


@contextlib.contextmanager
def naming(path: str | os.PathLike) -> Iterator[None]:
    """Put the file's name in whatever goes wrong in reading it."""
    try:
        yield
    except (MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        cause = str(error).removesuffix(".") or type(error).__name__
        raise ValueError(
            cause if cause.startswith(f"Cannot load {path}") else f"Cannot load {path}: {cause}."
        ) from error


@contextlib.contextmanager
def all_or_nothing(model: keras.Model, path: str | os.PathLike) -> Iterator[None]:
    """Leave the model as it was if loading from `path` fails."""
    if not model.built:
        raise ValueError(f"Model {model.name!r} is not built: call it on a batch before loading {path}.")
    optimizer = compiled_optimizer(model)
    variables = [*model_variables(model), *(optimizer.variables if optimizer else ())]
    before, layers = [tf.identity(variable.value) for variable in variables], layer_state.capture(model)
    try:
        with naming(path), restored_on_failure():
            yield
    except BaseException:
        assign_all(variables, before)
        layer_state.restore(model, layers)
        raise
