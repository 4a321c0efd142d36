"""Real Horovod jobs, against one process with the whole batch. Two launches serve all the tests."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import worker_jobs as jobs
from support.launching import LOOPBACK, require_horovod
from support.scaling import assert_close, model_state

import martlet.embeddings as de
import martlet.models as mm

TESTS = Path(__file__).parents[2]


def launch(job, count, folder):
    """Each worker's results, and the finished process."""
    require_horovod()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(TESTS), os.getenv("PYTHONPATH", "")]),
        "HOROVOD_GLOO_TIMEOUT_SECONDS": "300",  # for a busy machine
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "30",
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": os.getenv("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "180"),
        "TF_NUM_INTRAOP_THREADS": "1",
    }
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(count)]
    command = [LOOPBACK, *launcher, "--network-interface", "lo", sys.executable, jobs.__file__, job, folder]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    paths = [folder / f"{job}-{rank}.pickle" for rank in range(count)]
    (folder / f"{job}.log").write_text(process.stderr)
    errors = [line[:300] for line in process.stderr.splitlines() if "Error" in line]
    assert all(path.exists() for path in paths), "\n".join([*errors, f"See {folder / job}.log"])
    return [pickle.loads(path.read_bytes()) for path in paths], process


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def killed_job(folder):
    jobs.accumulating().save(folder / "pending on one.martlet")
    return launch("two", 2, folder)


@pytest.fixture(scope="module")
def two(killed_job):
    return killed_job[0]


@pytest.fixture(scope="module")
def three(two, folder):
    results, process = launch("three", 3, folder)
    assert process.returncode == 0, process.stderr[-8000:]
    return results


@pytest.fixture(scope="module")
def one():
    return jobs.trained_ranker()[1]


def assert_same_logs(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4, err_msg=name)


def test_two_workers_match_one_with_twice_the_batch(two, one):
    assert two[0]["state"] == two[1]["state"]
    assert_close(two[0]["state"], one["state"])
    for worker in two:
        assert worker["history"] == two[0]["history"]
        assert_same_logs(worker["history"], one["history"])
        assert_same_logs(worker["evaluation"], one["evaluation"])
        np.testing.assert_allclose(worker["predictions"], one["predictions"], atol=1e-5)


def test_each_key_lives_on_one_worker(two, one):
    assert two[0]["own rows"] + two[1]["own rows"] == one["own rows"]
    assert 0.35 < two[0]["own rows"] / one["own rows"] < 0.65
    for name, counts in one["statistics"].items():
        assert two[1]["statistics"][name] | {"bytes": 0} == counts | {"bytes": 0}


@pytest.mark.parametrize(
    "options", [{"clipnorm": 0.01}, {"global_clipnorm": 0.02, "gradient_accumulation_steps": 2}]
)
def test_workers_clip_and_skip_as_one(two, options):
    expected = jobs.clipped(**options)
    for worker in two:
        assert worker[next(iter(options))]["skipped"]
        assert_close(worker[next(iter(options))]["state"], expected["state"], tolerance=1e-6)


def test_workers_with_their_own_data_and_callbacks_stay_together(two):
    first, second = (worker["own data"] for worker in two)
    assert first["history"] == second["history"] and len(first["history"]["loss"]) == 1
    assert first["state"] == second["state"]
    assert all(np.isfinite(values).all() for values in first["state"]["dense"])
    users = first["state"]["tables"][0]
    assert users["step"] == 6 and users["inserted"] - users["evicted"] <= 41
    np.testing.assert_equal([len(first["predictions"]), len(second["predictions"])], [5, 25])


def test_a_plain_keras_model_matches_too(two, three, folder):
    expected = jobs.fit_plain(model := jobs.compiled(jobs.plain_model()))
    assert two[0]["plain"] == two[1]["plain"]
    assert_close(two[0]["plain"]["state"], expected["state"])
    assert_same_logs(two[0]["plain"]["history"], expected["history"])
    de.load_weights(model, folder / "plain")
    assert model_state(model) == three[2]["plain"] == two[0]["plain"]["state"]
    model.fit(jobs.plain_batches(1), shuffle=False, verbose=0)
    assert_close(two[0]["one row"] | {"tables": []}, model_state(model) | {"tables": []})


@pytest.mark.parametrize("name", jobs.SAVES)
def test_a_save_from_two_workers_loads_on_one_and_on_three(two, three, folder, name):
    assert model_state(mm.Model.load(folder / name)) == two[0]["state"]
    assert all(worker[name] == two[0]["state"] for worker in three)


def test_deltas_pickles_and_further_training_agree_on_any_number(two, three, folder):
    expected, model = two[0]["after delta"], mm.Model.load(folder / "m.keras")
    model.load_delta(folder / "delta")
    assert model_state(model) == model_state(pickle.loads(two[1]["pickle"])) == expected
    assert two[1]["reloaded"] == three[1]["after delta"] == expected
    assert_close(three[0]["trained on"], expected)


def test_penalties_are_those_of_the_whole_batch(two):
    expected = jobs.penalized()
    for worker in two:
        assert_close(worker["penalized"]["state"], expected["state"])
        assert_same_logs(worker["penalized"]["history"], expected["history"])


def test_pending_gradients_move_between_one_worker_and_two(two, folder):
    expected = jobs.accumulated_on(folder / "pending on one.martlet")
    assert_close(jobs.accumulated_on(folder / "pending on two.martlet"), expected)
    for worker in two:
        assert_close(worker["accumulated"], expected)


def test_towers_recommend_on_workers_as_in_one_process(two, folder):
    top, expected = jobs.recommendations(mm.Model.load(folder / "towers.martlet"), jobs.catalogue())
    counts = pd.concat([jobs.rows(0), jobs.rows(1)]).item.value_counts().to_dict()
    for found in (worker["retriever"] for worker in two):
        assert found["ids"] == found["alone"]["ids"] == expected["ids"]
        assert found["metrics"] == pytest.approx(expected["metrics"])
        assert found["counts"] == counts
        assert "the same rows on every worker" in found["own rows"]
    ids = top.predict(jobs.rows(1)).identifiers
    np.testing.assert_equal(mm.Model.load(folder / "top").predict(jobs.rows(1)).identifiers, ids)
    assert mm.Dataset(folder / "recommended").compute()["id_0"].tolist() == ids[:, 0].tolist()


def test_a_tied_head_scores_the_whole_catalogue_on_workers(two):
    expected = jobs.tied_head()
    for found in (worker["tied head"] for worker in two):
        assert_same_logs(found["validation"], expected["validation"])
        np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-4)
        pd.testing.assert_frame_equal(found["vectors"], expected["vectors"], atol=1e-4)
        assert np.mean(np.equal(found["ids"], expected["ids"])) > 0.98  # Near ties may fall either way.


def test_the_export_serves_with_only_tensorflow(two, folder):
    frame = jobs.rows(1)
    inputs = {
        "user": frame.user.fillna(0).to_numpy("int64"),
        "user__missing": frame.user.isna().to_numpy(),
        "item": frame.item.tolist(),
        "genres__values": np.concatenate(frame.genres).astype("int64"),
        "genres__offsets": np.r_[0, frame.genres.map(len).cumsum()],
    }
    script = (
        "import pickle, sys, tensorflow as tf\n"
        "loaded = tf.saved_model.load(sys.argv[1])\n"
        "inputs = {name: tf.constant(x) for name, x in pickle.load(sys.stdin.buffer).items()}\n"
        "(scores,) = loaded.signatures['serving_default'](**inputs).values()\n"
        "assert not {'martlet', 'horovod'} & set(sys.modules)\n"
        "pickle.dump(scores.numpy(), sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, folder / "export"], input=pickle.dumps(inputs)
    )
    np.testing.assert_allclose(pickle.loads(output), two[0]["predictions"], atol=1e-5)


def test_a_save_has_one_current_shard_for_each_further_worker(two, folder, tmp_path):
    (shard,) = folder.glob("m.martlet.*")
    shutil.copy(folder / "m.martlet", tmp_path)
    with pytest.raises(ValueError, match=f"{shard.name} is not beside it"):
        mm.Model.load(tmp_path / "m.martlet")


def test_a_killed_job_fails_and_resumes_on_three_workers(killed_job, three, tmp_path):
    assert killed_job[1].returncode != 0
    expected = jobs.long_run(tmp_path)
    for worker in three:
        assert worker["resumed"]["batches"] == 12 - 6
        assert_close(worker["resumed"]["state"], expected["state"])
        assert_same_logs(worker["resumed"]["history"], expected["history"])


@pytest.mark.parametrize(
    "case,message",
    [
        ("horovod in mm", "Give `compile` the plain optimizer"),
        ("horovod in keras", "would drift apart. Wrap a plain Keras optimizer in `de.DistributedOptimizer`"),
        ("no averaging", "`de.DistributedOptimizer`"),
        ("foreign keys", "other workers hold some"),
        ("failed save", "m.keras"),
    ],
)
def test_what_would_go_wrong_is_refused_on_every_worker(two, case, message):
    assert all(message in worker["refusals"][case] for worker in two)
