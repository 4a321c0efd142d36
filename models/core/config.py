"""Configs that hold schemas and layers, in which a layer used twice stays one layer."""

import enum
import inspect
import re
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import keras

import martlet.embeddings as de
from martlet.embeddings.internals import flatten_layers
from martlet.models.schema import ColumnSchema, Schema, as_column, as_schema, as_tag

register = keras.saving.register_keras_serializable(package="martlet")

_KIND = "martlet_kind"
_SHARED = "shared_object_id"
_local = threading.local()


def encode_config(value: Any) -> Any:
    """Return JSON values for layers, schemas, tags and Keras objects, also inside lists and dicts."""
    if hasattr(value, "column_schemas"):
        return {_KIND: "schema", "value": as_schema(value).to_dict()}
    if hasattr(value, "tags") and hasattr(value, "properties"):
        return {_KIND: "column", "value": as_column(value).to_dict()}
    if isinstance(value, enum.Enum):
        return {_KIND: "tag", "value": value.value}
    if isinstance(value, Mapping):
        # As pairs, since Keras takes a dict with the keys "class_name" and "config" for an object.
        return {_KIND: "dict", "value": [[key, encode_config(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [encode_config(item) for item in value]
    config = keras.saving.serialize_keras_object(value)
    if isinstance(value, keras.Layer):
        # Keras marks a layer only on meeting it again, by when its first config has been copied.
        config[_SHARED] = id(value)
    return config


def decode_config(config: Any) -> Any:
    """Undo `encode_config`. A layer that occurs twice within one call comes back as one object."""
    if getattr(_local, "layers", None) is not None:
        return _decode(config, _local.layers)
    _local.layers = {}
    try:
        return _decode(config, _local.layers)
    finally:
        _local.layers = None


def _decode(config: Any, layers: dict[int, keras.Layer]) -> Any:
    if isinstance(config, list | tuple):
        return [_decode(item, layers) for item in config]
    if not isinstance(config, Mapping):
        return config
    match config.get(_KIND):
        case "schema":
            return Schema.from_dict(config["value"])
        case "column":
            return ColumnSchema.from_dict(config["value"])
        case "tag":
            return as_tag(config["value"])
        case "dict":
            return {key: _decode(item, layers) for key, item in config["value"]}
    if "class_name" not in config or "config" not in config:
        return {key: _decode(item, layers) for key, item in config.items()}
    if _SHARED not in config:
        return keras.saving.deserialize_keras_object(config)
    if config[_SHARED] not in layers:
        layers[config[_SHARED]] = keras.saving.deserialize_keras_object(config)
    return layers[config[_SHARED]]


def copy_layer(layer: keras.Layer, name: str | None = None) -> Any:
    """Return an unbuilt layer of the same design, with weights and tables of its own.

    A frozen table keeps its rows, since it could never learn them again.
    """
    originals = flatten_layers(layer)
    config = _unbuilt(keras.saving.serialize_keras_object(layer))
    config["config"] = {**config["config"], "name": name}
    if name is None:
        del config["config"]["name"]
    # The user's own classes and functions need no registration, as they are at hand.
    known: dict[str, Any] = {
        type(part).__name__: type(part) for part in originals if not _is_library(type(part))
    }
    for part in originals:
        for function in (getattr(part, "activation", None), getattr(part, "function", None)):
            if inspect.isfunction(function) and not _is_library(function):
                known[function.__name__] = function
    duplicate = keras.saving.deserialize_keras_object(config, custom_objects=known, safe_mode=False)
    for old, new in zip(de.embedding_layers(layer), de.embedding_layers(duplicate), strict=True):
        if not old.trainable and len(old.table):
            keys = old.table.keys()
            new.table.assign(keys, old.table.lookup(keys))
    return duplicate


def layer_name(text: str) -> str:
    """Return a name that Keras and TensorFlow accept, for any text such as a column's name."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_") or "column"
    return f"{readable}-{zlib.crc32(text.encode()):08x}"


def snake_case(name: str) -> str:
    """Return `mlp_block` for `MLPBlock`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()


def _is_library(value: Any) -> bool:
    return str(value.__module__).startswith(("keras.", "martlet."))


def _unbuilt(config: Any) -> Any:
    if isinstance(config, list):
        return [_unbuilt(item) for item in config]
    if isinstance(config, dict):
        # A table's config holds the seed that it drew, which would give the copy the same rows.
        dropped = ("build_config", "seed") if "table_name" in config else ("build_config",)
        return {key: _unbuilt(item) for key, item in config.items() if key not in dropped}
    return config
