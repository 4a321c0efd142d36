"""What was saved in any released format still opens, whole."""

import json
import tarfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.round_trip import LOADERS
from support.saved_versions import SAVED
from support.state import full_state

import martlet.models as mm
from martlet.embeddings.state.frames import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_saved_models_open_whole(version, tmp_path):
    with tarfile.open(SAVED / f"version-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    saves = [path for path in tmp_path.glob("*/*") if path.suffix != ".json"]
    assert len(saves) > 10
    for path in saves:
        expected = json.loads(path.with_name("expected.json").read_text())
        model = LOADERS.get(path.name, mm.Model.load)(path)
        assert json.loads(json.dumps(full_state(model))) == expected["state"], path
        inputs = {
            key: tf.constant(np.array(values, dtype), tf.string if "O" in dtype else None)
            for key, (dtype, values) in expected["in"].items()
        }
        for output, value in zip(
            keras.tree.flatten(model(inputs, training=False)), expected["out"], strict=True
        ):
            np.testing.assert_allclose(output, value, atol=1e-5, rtol=1e-5, err_msg=str(path))
