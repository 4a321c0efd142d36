"""Questions about a whole tree of blocks."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from martlet.embeddings.internals import flatten_layers
from martlet.models.schema import Schema, Tags, as_schema


def walk(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layer and each layer inside it, once, in a stable order."""
    return list(flatten_layers(layer))


def bind_schema(layers: Iterable[keras.Layer], schema: Any = None) -> Schema:
    """Tell blocks that select by tag or name which columns there are, and return that schema.

    It is `schema`, plus the columns of the schemas that the blocks were given.
    """
    parts = [part for layer in layers for part in walk(layer)]
    columns = {} if schema is None else dict(as_schema(schema).column_schemas)
    for part in parts:
        if hasattr(getattr(part, "schema", None), "column_schemas"):
            for column in as_schema(part.schema):
                columns.setdefault(column.name, column)
    known = Schema(columns)
    for part in parts:
        if known and hasattr(part, "bind"):
            part.bind(known)
    return known


def columns_read(layers: Sequence[keras.Layer], schema: Any = None) -> Schema:
    """Return the columns that layers, run in order on a batch, read from it.

    A layer that does not say what it reads is taken to read every feature that reaches it.
    """
    known = bind_schema(layers, schema)
    passed, read = trace_chain(layers, set(known.excluding_by_tag(Tags.TARGET).column_names))
    columns = {column.name: column for column in known if column.name in passed | read}
    for layer in layers:
        columns |= {column.name: column for column in _declared(layer) if column.name not in columns}
    result = Schema(columns)
    for part in (part for layer in layers for part in walk(layer)):
        if hasattr(part, "check_model_inputs"):
            part.check_model_inputs(result)
    return result


def trace_chain(layers: Iterable[keras.Layer], available: set[str]) -> tuple[set[str], set[str]]:
    """Return which raw columns come out of layers run in order, and which they use up."""
    read: set[str] = set()
    for layer in layers:
        if hasattr(layer, "trace_columns"):
            available, used = layer.trace_columns(available)
        else:
            declared = set(_declared(layer).column_names)
            available, used = set(), declared or available
        read |= used
    return available, read


def _declared(layer: keras.Layer) -> Schema:
    """Return the columns that the readers inside a layer name. Containers only pass columns along."""
    columns: dict[str, Any] = {}
    parts = walk(layer)
    # A shared table lists all the columns that use it, so the block that holds it says which are read.
    holders = {id(part): part.tables for part in parts if isinstance(vars(part).get("tables"), tuple)}
    held = {id(table) for tables in holders.values() for table in tables}
    for part in parts:
        reads = id(part) in holders or not (id(part) in held or hasattr(part, "trace_columns"))
        if reads and getattr(part, "input_schema", None) is not None:
            columns |= as_schema(part.input_schema).column_schemas
    return Schema(columns)
