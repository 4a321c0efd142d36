"""Stepping a table by hand, and reading all of its state."""

import numpy as np
import tensorflow as tf

import martlet.embeddings as de
from martlet.embeddings import native, ops


def step(layer, ids, gradient=1.0, counted=True):
    """One update, in which each id's row has this gradient."""
    ids = tf.constant(ids, layer.table.key_dtype)
    bags = ops.Bags(layer.table, "ids", ids, None, learns=True, counted=counted)
    gradients = np.broadcast_to(np.float32(gradient), (len(ids), layer.dim))
    ops.update([[bags]], [gradients], {}, [layer.anchor.own_optimizer()], {layer.table: ops.Target(0)})


def table_state(table):
    """Everything in a table, by part, mark and key, whatever the order of its records."""
    table = de.gather_table(table)
    state = {name: getattr(table.settings, name) for name in ("step", "slot_step", "inserted", "evicted")}
    snapshot = table.snapshot()
    for part in (native.RECORDS, native.PENDING, native.WAITING):
        for chunk in snapshot.read(part):
            for i, key in enumerate(chunk.key_values("int64").tolist()):
                values = chunk.rows[i] if part != native.WAITING else [], chunk.slots[i].ravel()
                name = part, int(chunk.marks[i]), key if chunk.marks[i] == native.KEY else None
                state[name] = chunk.counters[i].tolist(), np.concatenate(values).tolist()
    return state


def model_state(model):
    variables = [*model.variables, *model.optimizer.variables]
    tables = [table_state(layer.table) for layer in de.embedding_layers(model)]
    return {"dense": [variable.numpy().tolist() for variable in variables], "tables": tables}


def assert_close(found, expected, tolerance=2e-5):
    """Two results of `model_state`: the same keys and counters, and nearly the same numbers."""
    for ours, theirs in zip(found["dense"], expected["dense"], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=10 * tolerance)
    for ours, theirs in zip(found["tables"], expected["tables"], strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in ours.items():
            if isinstance(name, str):
                assert value == theirs[name], name
                continue
            assert value[0] == theirs[name][0], name
            np.testing.assert_allclose(value[1], theirs[name][1], atol=tolerance, rtol=10 * tolerance)
