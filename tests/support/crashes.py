"""Saving in a process that is killed, or whose disk fills up."""

import itertools
import resource
import signal
import time

import numpy as np
from support.doors import make, rows

import martlet.models as mm

KEYS = np.arange(40_000)


def save_checkpoint(model, path):
    model.fit(rows(size=1), callbacks=[mm.Checkpoint(path, background=False, resume=False)], verbose=0)


SAVES = {
    "model.keras": lambda model, path: model.save(path),
    "unzipped": lambda model, path: model.save(path, zipped=False),
    "model.weights.h5": lambda model, path: model.save_weights(path),
    "shards.weights.json": lambda model, path: model.save_weights(path, max_shard_size=0.001),
    "export": lambda model, path: model.export(path),
    "run": save_checkpoint,
}


def new_model():
    model = make("martlet")
    model.compile(
        model.optimizer.from_config(model.optimizer.get_config() | {"learning_rate": 0.0}), metrics=[]
    )
    model.ensure_built()
    return model


def stamp(model, generation):
    """Write one number into a table and a dense weight, so that a mix of two saves shows."""
    table = model.tables["user"]
    table.assign(KEYS, np.full((len(KEYS), table.dim), generation))
    model.last.dense.bias.assign([generation])


def generation_in(model, path):
    model.load_weights(path)
    (generation,) = {*np.unique(model.tables["user"].lookup(KEYS)), float(model.last.dense.bias[0])}
    return generation


def save_until_killed(path, first, pipe):
    """Save once, send the time that it took, and go on saving."""
    model = new_model()
    for generation in itertools.count(first):
        stamp(model, generation)
        began = time.perf_counter()
        SAVES[path.name](model, path)
        pipe.send(time.perf_counter() - began)


def save_to_a_full_disk(folder):
    """Which saves raised, when no file may grow past 100 kB."""
    model, failed = new_model(), []
    stamp(model, -1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    for name, save in SAVES.items():
        try:
            save(model, folder / name)
        except Exception:
            failed.append(name)
    return failed
