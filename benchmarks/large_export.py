"""Export a table whose rows pass protobuf's 2 GB limit, and check it in a process with only TensorFlow."""

import subprocess
import sys
import tempfile

import keras
import numpy as np
from measuring import Memory

import martlet.embeddings as de

KEYS, DIM = 4_500_000, 128
SERVE = f"""
import sys, tensorflow as tf
served = tf.saved_model.load(sys.argv[1])
rows = served.serve(tf.constant([5, {KEYS - 1}, -1], tf.int64)).numpy()
assert rows[:, -1].tolist() == [5, {KEYS - 1}, 0], rows
"""

ids, layer = keras.Input((), dtype="int64"), de.DynamicEmbedding(DIM)
model = keras.Model(ids, layer(ids))
for keys in np.split(np.arange(KEYS), 45):
    layer.table.assign(keys, np.broadcast_to(keys[:, None], (len(keys), DIM)))
with tempfile.TemporaryDirectory() as folder:
    with Memory() as export:
        de.export(model, folder)
    subprocess.run([sys.executable, "-c", SERVE, folder], check=True)
print(f"{4 * KEYS * DIM / 1e9:.1f} GB of rows: exported in {export.seconds:.0f} s, and served")
