"""All the state of a Keras model with tables: captured at one moment, and restored whole or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import internals
from martlet.embeddings.columns import Columns
from martlet.embeddings.layer import embedding_layers
from martlet.embeddings.state.frames import DamagedError, Pieces, header, read_header
from martlet.embeddings.state.table_format import RowSource, read_table, table_payloads
from martlet.embeddings.table import Table, restored_on_failure


def model_variables(model: keras.Model) -> list[keras.Variable]:
    """Weights, the state of dropout and the like, and the learning rates of tables' own optimizers."""
    own = [v for layer in embedding_layers(model) if layer.optimizer for v in layer.optimizer.variables]
    return [*{id(variable): variable for variable in model.variables}.values(), *own]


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
        f"it holds the state of a {saved['kind']} optimizer {cause}. Compile as the saved model was or, to start "
        "the optimizer afresh, load before compiling"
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
    """

    def __init__(self, model: keras.Model, notes: Any = None, attachments: Sequence[np.ndarray] = ()):
        if not model.built:
            raise ValueError(f"Model {model.name!r} is not built: call it on a batch first.")
        optimizer = compiled_optimizer(model)
        groups = [model_variables(model), optimizer.variables if optimizer else []]
        self._groups = [[tf.identity(variable.value) for variable in group] for group in groups]
        self._groups.append(list(attachments))
        self.snapshots = [layer.table.snapshot() for layer in embedding_layers(model)]
        self._header = header(
            "model",
            arrays=[array_specs(group) for group in self._groups],
            optimizer=describe_optimizer(model),
            tables=[snapshot.name for snapshot in self.snapshots],
            notes=notes,
        )

    def payloads(self, without_rows: Sequence[Iterable[Columns]] | None = None) -> Iterator[Pieces]:
        yield self._header
        for group in self._groups:
            yield from ([np.asarray(array)] for array in group)
        for number, snapshot in enumerate(self.snapshots):
            yield from table_payloads(snapshot, without_rows[number] if without_rows else None)


class SavedState:
    """A state file that is being read: first its header and arrays, then on request its tables."""

    def __init__(self, payloads: Iterator[np.ndarray], rows: Iterator[RowSource] | None = None):
        self._payloads, self._rows = payloads, rows
        self._fields = read_header(payloads, "model")
        self.notes = self._fields["notes"]
        self._variables, self._slots, self.attachments = (
            read_arrays(payloads, s) for s in self._fields["arrays"]
        )

    def tables(self, like: Sequence[Table] | None = None) -> Iterator[Table]:
        for number in range(len(self._fields["tables"])):
            yield read_table(
                self._payloads, like[number] if like else None, next(self._rows) if self._rows else None
            )

    def restore(self, model: keras.Model) -> None:
        """Use it inside `all_or_nothing`."""
        check_table_names(self._fields["tables"], model)
        assign_all(model_variables(model), self._variables)
        if check_optimizer(self._fields["optimizer"], model):
            assign_all(model.optimizer.variables, self._slots)
        tables = [layer.table for layer in embedding_layers(model)]
        for table, saved in zip(tables, self.tables(like=tables), strict=True):
            table.replace(saved)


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
    before = [tf.identity(variable.value) for variable in variables]
    try:
        with naming(path), restored_on_failure():
            yield
    except BaseException:
        assign_all(variables, before)
        raise
