"""Finding a model's blocks by object or by name."""

from typing import Any

import keras

from martlet.models.core import walk


def select_blocks(model: keras.Model, blocks: Any) -> list[keras.Layer]:
    """The layers for a block, a name, or a list of them. A name may be a layer's, a table's or a head's."""
    layers = walk(model)
    selected = []
    for wanted in blocks if isinstance(blocks, list | tuple | set) else [blocks]:
        if isinstance(wanted, str):
            found = [layer for layer in layers if wanted in _names(layer)]
        else:
            # A selection from a block is a new wrapper around the model's own layers.
            found = [wanted] if wanted in layers else [layer for layer in walk(wanted) if layer in layers]
        if not found:
            names = sorted({name for layer in layers[1:] for name in _names(layer)})
            raise ValueError(f"The model has no block {getattr(wanted, 'name', wanted)!r}. It has {names}.")
        selected += found
    return selected


def _names(layer: keras.Layer) -> set[str]:
    table = getattr(layer, "table", None)
    return {layer.name, getattr(layer, "full_name", layer.name), getattr(table, "name", None) or layer.name}
