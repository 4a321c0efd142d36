"""State that a layer keeps outside its variables, and saves by Keras's hooks: a vocabulary, for one."""

import io
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from martlet.embeddings import internals

_HOOKS = ("save_own_variables", "load_own_variables")


def _has_own_state(layer: keras.Layer) -> bool:
    # Keras's and Martlet's versions of these hooks save nothing that a `ModelState` does not hold already.
    ours = all(getattr(type(layer), hook).__module__.startswith(("keras.", "martlet.")) for hook in _HOOKS)
    return not ours or hasattr(layer, "save_assets")


def capture(model: keras.Model) -> list[np.ndarray]:
    """Return the bytes of one archive for each such layer."""
    archives = []
    for layer in filter(_has_own_state, internals.flatten_layers(model)):
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        arrays = {f"store/{name}": np.asarray(value) for name, value in store.items()}
        with tempfile.TemporaryDirectory() as folder:
            getattr(layer, "save_assets", bool)(folder)
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                arrays[f"assets/{path.relative_to(folder)}"] = np.fromfile(path, np.uint8)
        if objects := [name for name, array in arrays.items() if array.dtype == object]:
            raise ValueError(
                f"Layer {layer.name!r} saves Python objects as {objects}, where arrays are needed."
            )
        np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        archives.append(np.frombuffer(archive.getvalue(), np.uint8))
    return archives


def restore(model: keras.Model, archives: list[np.ndarray]) -> None:
    """Give each layer its archive, once the variables have their values."""
    layers = list(filter(_has_own_state, internals.flatten_layers(model)))
    if len(layers) != len(archives):
        raise ValueError(
            f"it has {len(archives)} layers with state of their own, and the model {len(layers)}"
        )
    for layer, archive in zip(layers, archives, strict=True):
        store = {}
        with tempfile.TemporaryDirectory() as folder:
            for name, array in np.load(io.BytesIO(archive.tobytes())).items():
                kind, _, name = name.partition("/")
                if kind == "store":
                    store[name] = array
                    continue
                if not (path := Path(folder, name).resolve()).is_relative_to(Path(folder).resolve()):
                    raise ValueError(f"it has an asset outside its folder, {name!r}")
                path.parent.mkdir(parents=True, exist_ok=True)
                array.tofile(path)
            layer.load_own_variables(store)
            getattr(layer, "load_assets", bool)(folder)
    for layer in internals.flatten_layers(model):
        if isinstance(layer, keras.layers.Normalization):  # It computes with a copy of its variables.
            layer.finalize_state()
