"""An endless stream of new ids, in a table with `max_size` and in one without: speed, memory, longest step.

The model is only a table of width 16 with Adagrad, so nothing hides the cost of eviction.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

BATCH, IDS_PER_ROW, STEPS, EPOCHS = 4096, 26, 50, 6
CASES = {
    "unbounded": {},
    "lru": {"max_size": 2_000_000},
    "lfu": {"max_size": 2_000_000, "eviction": "lfu"},
    "ttl": {"ttl_steps": 20},
}


def resident_mib() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20


def measure(case: str) -> dict:
    import keras
    import numpy as np
    import tensorflow as tf

    import martlet.embeddings as de

    layer = de.DynamicEmbedding(16, optimizer=keras.optimizers.Adagrad(0.01), **CASES[case])
    model = keras.Sequential([keras.Input((IDS_PER_ROW,), dtype="int64"), layer])
    model.compile("sgd", lambda _, rows: tf.reduce_mean(tf.square(rows)))
    first_ids = np.arange(BATCH * IDS_PER_ROW).reshape(BATCH, IDS_PER_ROW)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    steps, memory = [], []
    for epoch in range(EPOCHS):
        numbers = tf.data.Dataset.range(epoch * STEPS, (epoch + 1) * STEPS)
        data = numbers.map(lambda n: ((first_ids + n * first_ids.size) * 0x5851F42D4C957F2D, 0.0)).prefetch(2)
        ends.clear()
        model.fit(data, verbose=0, shuffle=False, callbacks=[clock])
        steps += list(np.diff(ends)) if epoch else []  # The first epoch traces, and fills the table.
        memory.append(resident_mib())
    return {
        "case": case,
        "ids_per_s": round(first_ids.size / np.mean(steps)),
        "median_step_ms": round(1000 * np.median(steps), 1),
        "longest_step_ms": round(1000 * max(steps), 1),
        "rows": len(layer.table),
        "table_mib": layer.table.nbytes >> 20,
        "process_mib_by_epoch": memory,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    cases = parser.parse_args().cases
    if len(cases) == 1:
        print(json.dumps(measure(*cases)))
    else:
        for name in cases:
            subprocess.run([sys.executable, __file__, name], check=True)
