import keras
import numpy as np
import pandas as pd
import pytest
from support.doors import make, rows
from support.state import full_state

import martlet.models as mm


class Crash(keras.callbacks.Callback):
    def __init__(self, after_batches):
        super().__init__()
        self.left = after_batches

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt


def run(folder, seed=0, extra=(), epochs=9, data=None, **options):
    """Eight batches an epoch. The labels of the validation rows are flipped, so it stops early."""
    keras.utils.set_random_seed(seed)
    model = make("martlet")
    callbacks = [
        mm.Checkpoint(folder, **{"every_steps": 3, "monitor": "val_loss", **options}),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(patience=2),
        *extra,
    ]
    flipped = rows().assign(click=lambda frame: 1 - frame["click"])
    data = rows() if data is None else data
    history = model.fit(
        data, batch_size=50, epochs=epochs, validation_data=flipped, callbacks=callbacks, verbose=0
    )
    return model, history


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    model, history = run(folder)
    assert 3 < len(history.epoch) < 9 and len(set(history.history["learning_rate"])) > 1
    return folder, full_state(model), history


def test_a_run_that_is_interrupted_again_and_again_ends_bit_equal(uninterrupted, tmp_path):
    for seed, batches in enumerate([4, 5, 14]):  # Mid-epoch, at an epoch's end, and with patience running.
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, seed, [Crash(batches)])
    model, history = run(tmp_path, seed=9)
    assert (history.epoch, history.history) == (uninterrupted[2].epoch, uninterrupted[2].history)
    assert full_state(model) == uninterrupted[1]
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2


def test_a_damaged_checkpoint_falls_back_to_the_one_before(uninterrupted, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, extra=[Crash(13)], background=False)
    latest = max(tmp_path.glob("checkpoint-*"))
    latest.write_bytes(latest.read_bytes()[:-40])
    with pytest.warns(RuntimeWarning, match=latest.name):
        assert full_state(run(tmp_path, seed=5)[0]) == uninterrupted[1]


def test_the_best_is_kept_apart_and_fit_can_end_on_it(tmp_path):
    states = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(full_state(watch.model)))
    keras.utils.set_random_seed(0)
    model = make("martlet")
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=[1, 3, 2, 0][epoch])
    )
    checkpoint = mm.Checkpoint(tmp_path, every_epochs=3, monitor="score", end_on="best")
    model.fit(rows(), epochs=4, callbacks=[checkpoint, score, watch], verbose=0)
    assert full_state(model) == full_state(mm.Model.load(tmp_path / "best.martlet")) == states[1]
    assert full_state(mm.Model.load(tmp_path)) == states[3]


def test_the_next_day_trains_from_the_live_model(tmp_path):
    model = make("martlet")
    for day in (0, 0, 1):
        history = model.fit(
            rows(day), batch_size=100, epochs=2, callbacks=[mm.Checkpoint(tmp_path)], verbose=0
        )
        assert history.epoch == [0, 1]
    assert model.tables["user"].step == 24
    assert full_state(mm.Model.load(tmp_path)) == full_state(model)


def test_an_unfinished_run_on_other_data_is_neither_resumed_nor_overwritten(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, extra=[Crash(4)], background=False)
    with pytest.raises(ValueError, match="unfinished fit with other data"):
        run(tmp_path, data=rows(day=1))
    assert mm.Model.load(tmp_path).tables["user"].step == 3
    assert run(tmp_path, data=rows(day=1), epochs=1, resume=False)[0].tables["user"].step == 8


def test_a_failed_background_write_surfaces_in_fit(tmp_path):
    def obstruct(epoch, logs):
        (tmp_path / "checkpoint-00000001.martlet" / "in the way").mkdir(parents=True, exist_ok=True)

    callbacks = [mm.Checkpoint(tmp_path), keras.callbacks.LambdaCallback(on_epoch_begin=obstruct)]
    with pytest.raises(OSError, match=r"Cannot write a checkpoint.*checkpoint-00000001"):
        make("martlet").fit(rows(), epochs=2, callbacks=callbacks, verbose=0)


def test_backup_and_restore_resumes_in_the_middle_of_an_epoch(tmp_path):
    def fit(seed, *extra):
        keras.utils.set_random_seed(seed)
        model = make("martlet")
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), save_freq=3)
        model.fit(rows(), batch_size=50, epochs=2, callbacks=[backup, *extra], verbose=0)
        return model

    expected = full_state(fit(0))
    with pytest.raises(KeyboardInterrupt):
        fit(0, Crash(13))
    assert full_state(fit(1)) == expected


def test_a_misspelt_monitor_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="no 'val_auk'"):
        run(tmp_path, monitor="val_auk")


def test_a_random_transform_resumes_too(tmp_path):
    class Jitter(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator()

        def call(self, features, targets=None):
            return features | {
                "price": features["price"] * keras.random.uniform((), seed=self.seeds)
            }, targets

    def fit(seed, *extra):
        keras.utils.set_random_seed(seed)
        model, callbacks = make("martlet"), [mm.Checkpoint(tmp_path, every_steps=3), *extra]
        model.fit(rows(), batch_size=50, pre=Jitter(), callbacks=callbacks, verbose=0)
        return full_state(model)

    expected = fit(0)
    with pytest.raises(KeyboardInterrupt):
        fit(0, Crash(4))
    assert fit(1) == expected


def test_towers_resume_drawing_negatives_with_their_features(tmp_path):
    frame = pd.DataFrame({"user": np.arange(200) % 17, "item": np.arange(200) % 23})
    frame["kind"] = "k" + (frame["item"] % 5).astype(str)
    schema = mm.Schema.infer(frame, user_id="user", item_id="item", item=["kind"])

    def train(folder, *extra):
        keras.utils.set_random_seed(0)
        model = mm.TwoTowerModel(schema, query_tower=mm.MLPBlock([4]), samplers="uniform")
        model.compile("adam")
        model.fit(frame, batch_size=50, epochs=2, verbose=0, callbacks=[mm.Checkpoint(folder, 1, 3), *extra])
        return full_state(model)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "resumed", Crash(5))
    assert train(tmp_path / "resumed") == train(tmp_path / "whole")


def test_the_folder_ends_with_the_weights_that_early_stopping_restored(uninterrupted):
    assert full_state(mm.Model.load(uninterrupted[0])) == uninterrupted[1]


def test_a_run_does_not_resume_under_another_monitor(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, extra=[Crash(12)])
    with pytest.raises(ValueError, match="unfinished fit with other"):
        run(tmp_path, monitor="val_auc")
