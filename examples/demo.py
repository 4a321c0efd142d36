"""Train a DLRM on raw ids, evaluate it, and get it back three ways. Takes a MovieLens folder, if any."""

import pickle
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import martlet.models as mm

keras.utils.set_random_seed(0)
if len(sys.argv) > 1:
    train, test = mm.get_movielens(sys.argv[1])
else:
    train, test = mm.generate_data("e-commerce", 100_000, set_sizes=(0.8, 0.2))
schema = train.schema.without(["conversion"])
print(schema, end="\n\n")

model = mm.DLRMModel(schema, embedding_dim=16)
model.compile("adam")
model.fit(train, batch_size=1024, epochs=3)
model.summary()
logs = model.evaluate(test, return_dict=True, verbose=0)
print(f"\nAUC on {test.num_rows:,} held-out rows: {logs['auc']:.3f}")

predictions = model.predict(test)
with tempfile.TemporaryDirectory() as folder:
    model.save(Path(folder, "model.keras"))
    model.export(Path(folder, "export"))
    copies = {
        ".keras file": keras.models.load_model(Path(folder, "model.keras")),
        "pickle": pickle.loads(pickle.dumps(model)),
        "export": mm.Model.load(Path(folder, "export")),
    }
for way, copy in copies.items():
    if not np.array_equal(copy.predict(test), predictions):
        sys.exit(f"{way}: the predictions differ")
    print(f"{way}: the predictions match")
