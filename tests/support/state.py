"""All that a model holds, in a form that compares bit for bit."""

import hashlib

import numpy as np

import martlet.embeddings as de


def digest(array):
    array = np.asarray(array)
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return f"{array.shape} {hashlib.sha256(content).hexdigest()[:16]}"


def table_state(table):
    state = {name: digest(array) for name, array in table.records("rows", "slots", "counters").items()}
    for chunk in table.snapshot().records():
        for at in np.flatnonzero(chunk.marks):  # The default row, and the missing id's.
            state[f"special {chunk.marks[at]}"] = [
                digest(a[at]) for a in (chunk.rows, chunk.slots, chunk.counters)
            ]
    settings = table.settings
    return state | {"steps": (settings.step, settings.slot_step), "seed": settings.seed}


def full_state(model, optimizer=True):
    """Without `optimizer`, only what `get_weights` promises: weights and tables."""
    state = {}
    for number, layer in enumerate(de.embedding_layers(model)):
        state |= {f"table {number} {name}": value for name, value in table_state(layer.table).items()}
    variables = model.variables if optimizer else [w for w in model.weights if hasattr(w, "value")]
    if optimizer and getattr(model, "optimizer", None):
        variables = [*variables, *model.optimizer.variables]
    return state | {f"variable {number}": digest(v.numpy()) for number, v in enumerate(variables)}
