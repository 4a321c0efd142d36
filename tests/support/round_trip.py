"""The three main ways to save, for every model in the `cases_*` modules."""

import importlib
import pickle
import traceback
from pathlib import Path

import keras
from support.state import digest, full_state

import martlet.models as mm

CASES = {
    name: make
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    for name, make in importlib.import_module(f"support.{path.stem}").CASES.items()
}
LOADERS = {
    "model.keras": keras.models.load_model,
    "model.pickle": lambda path: pickle.loads(path.read_bytes()),
    "export": mm.Model.load,
}
BATCH_SIZE = 64


def train(model, data):
    model.fit(data, batch_size=BATCH_SIZE, verbose=0)


def save_all_ways(model, folder):
    model.save(folder / "model.keras")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    model.export(folder / "export")


def observe(model, data):
    """The model as it is, and after one more epoch."""
    seen = {"class": type(model).__name__, "schema": model.schema.to_dict(), "state": full_state(model)}
    seen["predictions"] = keras.tree.map_structure(digest, model.predict(data, batch_size=BATCH_SIZE))
    train(model, data)
    return seen | {"trained on": full_state(model)}


def reload_all(folder, names):
    seen = {}
    for name in names:
        data = CASES[name]()[1]
        for way, load in LOADERS.items():
            try:
                seen[name, way] = observe(load(folder / name / way), data)
            except Exception:
                seen[name, way] = {"error": traceback.format_exc()}
    return seen
