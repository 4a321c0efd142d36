"""Kills, full disks and damaged files lose nothing. MARTLET_KILLS sets the number of kills."""

import multiprocessing
import os
import shutil
import time

import numpy as np
import pytest
from support import crashes
from support.doors import make, rows, train
from support.process import in_new_process
from support.state import full_state

import martlet.embeddings as de
import martlet.models as mm
from martlet.embeddings.state import frames


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("saves"), crashes.new_model()
    crashes.stamp(model, 1)
    for name, save in crashes.SAVES.items():
        save(model, folder / name)
    return folder, model


@pytest.mark.parametrize("seed", range(int(os.getenv("MARTLET_KILLS", len(crashes.SAVES)))))
def test_after_a_kill_the_old_or_the_new_model_loads_whole(saves, seed):
    folder, model = saves
    path, first = folder / list(crashes.SAVES)[seed % len(crashes.SAVES)], 100 * (seed + 1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["martlet.models"])  # So that each process need not import TensorFlow.
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=crashes.save_until_killed, args=(path, first, sender))).start()
    sender.close()
    receiver.recv()  # The first save also warms up, so it takes longer than the others.
    time.sleep(np.random.default_rng(seed).uniform(0, receiver.recv()))
    process.kill()
    process.join()
    assert process.exitcode == -9
    assert first < crashes.generation_in(model, path) < first + 100


def test_a_full_disk_raises_and_leaves_the_old_model(saves):
    folder, model = saves
    before = {name: crashes.generation_in(model, folder / name) for name in crashes.SAVES}
    assert in_new_process(crashes.save_to_a_full_disk, folder) == list(crashes.SAVES)
    assert {name: crashes.generation_in(model, folder / name) for name in crashes.SAVES} == before
    assert not list(folder.rglob(".*partial*"))


@pytest.fixture(scope="module")
def small_saves(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("small"), make("martlet")
    train(model, callbacks=[mm.Checkpoint(folder / "run")])
    for name in ("model.keras", "unzipped", "model.weights.h5", "export"):
        crashes.SAVES[name](model, folder / name)
    live = make("martlet")
    train(live, day=1)
    return folder, model, live


ALL_DAMAGE = ("cut", "row", "dense weight", "optimizer slot")
FILES = [
    ("model.keras", "", ALL_DAMAGE),
    ("model.weights.h5", "", ALL_DAMAGE),
    ("unzipped", "model.weights.h5", ALL_DAMAGE),
    ("export", "assets.extra/martlet.state", ("cut", "dense weight", "optimizer slot")),
    ("export", "variables/variables.data-00000-of-00001", ("cut", "row")),
    ("run", "checkpoint-00000001.martlet", ALL_DAMAGE),
]


@pytest.mark.parametrize(("name", "file", "damage"), [(n, f, d) for n, f, kinds in FILES for d in kinds])
def test_a_damaged_file_is_named_and_leaves_the_model_alone(small_saves, name, file, damage, tmp_path):
    folder, saved, live = small_saves
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / name
    content = bytearray((path / file).read_bytes())
    needle = {
        "row": saved.tables["user"].to_df().to_numpy()[3],
        "dense weight": saved.last.dense.kernel.numpy(),
        "optimizer slot": saved.optimizer.variables[-3].numpy(),
    }.get(damage)
    if damage == "cut":
        del content[len(content) // 2 :]
    else:
        content[content.index(needle.tobytes())] ^= 1
    (path / file).write_bytes(content)
    before = full_state(live)
    for load in (live.load_weights, mm.Model.load)[: 1 if name.endswith(".h5") else 2]:
        with pytest.raises(ValueError, match=f"Cannot load {path}"):
            load(path)
    assert full_state(live) == before


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "export", "run"])
def test_a_file_from_a_newer_version_is_refused(small_saves, name, tmp_path, monkeypatch):
    live = small_saves[2]
    with monkeypatch.context() as newer:
        newer.setattr(frames, "FORMAT_VERSION", frames.FORMAT_VERSION + 1)
        crashes.SAVES[name](make("martlet"), tmp_path / name)
    before = full_state(live)
    with pytest.raises(ValueError, match=f"(?s){name}.*upgrade Martlet"):
        live.load_weights(tmp_path / name)
    assert full_state(live) == before


def test_a_plain_model_is_left_alone_too(tmp_path):
    saved, live = make("functional"), make("functional")
    train(saved)
    saved.save_weights(path := tmp_path / "plain.weights.h5")
    content = bytearray(path.read_bytes())
    content[content.index(saved.get_layer("items").table.to_df().to_numpy()[0].tobytes())] ^= 1
    path.write_bytes(content)
    train(live, day=1)
    before = full_state(live)
    with pytest.raises(ValueError, match=r"(?s)plain.weights.h5.*damaged"):
        de.load_weights(live, path)
    assert full_state(live) == before


@pytest.mark.parametrize("name", ["model.weights.h5", "export"])
def test_other_tables_and_optimizers_are_named(small_saves, name):
    path = small_saves[0] / name
    schema = small_saves[1].schema
    fewer = mm.Model(
        mm.InputBlock(schema.without(["shop"])), mm.MLPBlock([8], dropout=0.2), mm.BinaryOutput("click")
    )
    with pytest.raises(ValueError, match=r"(?s)it has the tables \[.*'shop'.*and the model has"):
        fewer.load_weights(path)
    other = make("martlet")
    other.compile("rmsprop")
    with pytest.raises(ValueError, match="Adam optimizer and the model is compiled with RMSprop"):
        other.load_weights(path)


def test_a_save_never_replaces_what_is_not_its_own(small_saves, tmp_path):
    model = small_saves[1]
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        model.export(tmp_path)
    model.export(export := tmp_path / "export")
    (export / "assets.extra" / "warmup").write_text("mine")
    model.export(export, include_optimizer=False)
    assert [path.name for path in (export / "assets.extra").iterdir()] == ["warmup"]
    with pytest.raises(ValueError, match="serving only"):
        mm.Model.load(export)
    assert len(model.predict(rows())) == 400
