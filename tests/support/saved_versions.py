"""Writes the archive in tests/saved for the current format: `python -m support.saved_versions`, from tests/.

An archive is never written again once it is released: later versions must go on reading it.
"""

import json
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
from support import doors, round_trip
from support.state import full_state

import martlet.models as mm
from martlet.embeddings.state.frames import FORMAT_VERSION

SAVED = Path(__file__).parents[1] / "saved"


def record(model, inputs, folder):
    """Keep the model's state and its outputs beside its files."""
    outputs = [np.asarray(output).tolist() for output in keras.tree.flatten(model(inputs, training=False))]
    inputs = {key: [np.asarray(array).dtype.str, np.asarray(array).tolist()] for key, array in inputs.items()}
    (folder / "expected.json").write_text(
        json.dumps({"state": full_state(model), "in": inputs, "out": outputs})
    )


def write(root):
    for name, make in round_trip.CASES.items():
        (folder := root / name).mkdir()
        model, data = make()
        model.compile("adagrad")
        round_trip.train(model, data)
        model.save(folder / "model.keras")
        if name == "dlrm":
            round_trip.save_all_ways(model, folder)
            model.save(folder / "model.martlet")
        record(model, next(mm.Loader(data, 4, shuffle=False).arrays(model.input_schema)), folder)
    (folder := root / "functional").mkdir()
    doors.train(model := doors.make("functional"))
    model.save(folder / "model.keras")
    record(model, {name: doors.rows()[name].to_numpy()[:4] for name in doors.PLAIN_COLUMNS}, folder)


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        shutil.make_archive(str(SAVED / f"version-{FORMAT_VERSION}"), "xztar", scratch)
