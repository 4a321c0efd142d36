"""Pickles: a `.keras` archive, beside the user's own classes and functions for the pickler to carry."""

import contextlib
import inspect
import io
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from martlet.embeddings import embedding_layers, internals
from martlet.embeddings.state.shards import saving_progress


def reduce_model(model: keras.Model) -> tuple[Any, ...]:
    archive = io.BytesIO()
    tables = [layer.table for layer in embedding_layers(model)]
    with saving_progress(tables), _named_apart(_user_objects(model)) as custom_objects:
        internals.write_keras_archive(model, archive)
    return unpickle_model, (archive.getvalue(), custom_objects)


def unpickle_model(archive: bytes, custom_objects: dict[str, Any]) -> Any:
    """Saved pickles call this by name, so it must stay where it is."""
    return internals.read_keras_archive(io.BytesIO(archive), custom_objects)


def _user_objects(model: keras.Model) -> list[Any]:
    """The classes and functions in the model that neither Keras nor Martlet defines."""
    found, seen, waiting = [], set(), [model, getattr(model, "compile_arguments", None)]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if inspect.isfunction(value) or inspect.isclass(value):
            if not str(value.__module__).startswith(("keras.", "martlet.", "tensorflow.", "builtins")):
                found.append(value)
        elif isinstance(value, Mapping):
            waiting.extend(value.values())
        elif isinstance(value, list | tuple):
            waiting.extend(value)
        elif isinstance(value, inspect.BoundArguments):
            waiting.extend(value.arguments.values())
        elif hasattr(value, "get_config") or hasattr(value, "optimizer"):
            # Keras wraps each layer's own `build`, and sets the wrapper on the instance.
            waiting += [type(value), *(item for name, item in vars(value).items() if name != "build")]
    return found


@contextlib.contextmanager
def _named_apart(objects: list[Any]) -> Iterator[dict[str, Any]]:
    """Keras saves a function by its name, and a lambda without its globals. So each is lent a name."""
    named: dict[str, Any] = {}
    originals = []
    for value in sorted(objects, key=inspect.isfunction):  # Classes first: they cannot be renamed.
        name = keras.saving.get_registered_name(value)
        if inspect.isfunction(value) and (name in named or name == "<lambda>"):
            originals.append((value, value.__name__))
            name = value.__name__ = f"function_{len(named)}"
        if inspect.isclass(value) and name in named and hasattr(value, "from_config"):
            raise ValueError(
                f"The model has two different classes named {name!r}, which a save cannot tell apart. Rename "
                "one or, if a notebook cell has defined it again, make the model anew."
            )
        named[name] = value
    try:
        yield named
    finally:
        for function, name in originals:
            function.__name__ = name
