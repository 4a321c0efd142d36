"""Every model, saved three ways with dropout and shuffling on, and reloaded in one new process."""

import keras
import numpy as np
import pytest
from support.process import in_new_process
from support.round_trip import BATCH_SIZE, CASES, LOADERS, observe, reload_all, save_all_ways, train
from support.serving import serve_all

import martlet.models as mm


@pytest.fixture(scope="module")
def saved(tmp_path_factory, request):
    """Only the cases that were selected are made, so `-k` keeps this quick."""
    folder = tmp_path_factory.mktemp("models")
    items = [item for item in request.session.items if item.module is request.module]
    results = {}
    for name in dict.fromkeys(item.callspec.params["name"] for item in items):
        keras.utils.set_random_seed(0)
        model, data = CASES[name]()
        model.compile(keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.01, 5, 0.5)))
        train(model, data)
        (folder / name).mkdir()
        save_all_ways(model, folder / name)
        batch = next(mm.Loader(data, BATCH_SIZE, shuffle=False).arrays(model.input_schema))
        outputs = model.name_outputs(model(batch, training=False))
        results[name] = {"batch": batch, "outputs": outputs, "original": observe(model, data)}
    return folder, results


@pytest.fixture(scope="module")
def reloaded(saved):
    return in_new_process(reload_all, saved[0], list(saved[1]))


@pytest.fixture(scope="module")
def served(saved):
    folder, results = saved
    return in_new_process(
        serve_all, {name: (folder / name / "export", r["batch"]) for name, r in results.items()}
    )


@pytest.mark.parametrize("way", LOADERS)
@pytest.mark.parametrize("name", CASES)
def test_all_comes_back_and_training_goes_on_as_if_uninterrupted(saved, reloaded, name, way):
    original, seen = saved[1][name]["original"], reloaded[name, way]
    assert "error" not in seen, seen["error"]
    assert original["state"] != original["trained on"]
    for part in original:
        assert seen[part] == original[part], part


@pytest.mark.parametrize("name", CASES)
def test_the_export_serves_with_only_tensorflow(saved, served, name):
    expected = saved[1][name]["outputs"]
    assert served[name].keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(served[name][key], value, atol=1e-5, rtol=1e-5)
