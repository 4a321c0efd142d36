"""The `dlrm-paper` workload with one core for each worker: speed, rows held, and bytes sent a step.

    tools/loopback.sh horovodrun -np 2 --network-interface lo python benchmarks/workers.py

Bytes are read from the loopback interface, so they include TCP's and Horovod's own.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[0]) for line in lines if line.strip().startswith("lo:"))


def main() -> None:
    import keras
    import pandas as pd
    from peers.workload import CARDINALITIES, LEARNING_RATE, NUM_DENSE, WORKLOADS, generate

    import martlet.models as mm
    from martlet.embeddings import workers

    numbers, ids = [f"I{i}" for i in range(NUM_DENSE)], [f"C{i}" for i in range(len(CARDINALITIES))]
    workload = WORKLOADS[sys.argv[1] if sys.argv[1:] else "dlrm-paper"]

    def frame(seed: int) -> pd.DataFrame:
        dense, _, keys, labels = generate(workload, seed)
        return pd.DataFrame(dict(zip([*numbers, *ids, "click"], [*dense.T, *keys.T, labels], strict=True)))

    keras.utils.set_random_seed(0)
    first = frame(0).head(10 * workload.batch_size)
    schema = mm.Schema.infer(first, targets=["click"], categorical=ids, continuous=numbers)
    bottom, top = mm.MLPBlock(list(workload.bottom)), mm.MLPBlock(list(workload.top))
    model = mm.DLRMModel(schema, embedding_dim=workload.dim, bottom_block=bottom, top_block=top)
    model.compile(keras.optimizers.Adagrad(LEARNING_RATE), metrics=[])
    speeds, sent = [], []
    for seed in range(4):  # The first only warms up.
        data = frame(seed) if seed else first
        loader = mm.Loader(mm.Dataset(data, schema=schema), workload.batch_size, shuffle=False)
        workers.gather(None)
        before, start = loopback_bytes(), time.perf_counter()
        loss = model.fit(loader, verbose=0).history["loss"][0]
        speeds.append(round(len(data) / (time.perf_counter() - start)))
        sent.append((loopback_bytes() - before) * workload.batch_size / len(data))
    report = {
        "workers": workers.size(),
        "samples_per_s": statistics.median(speeds[1:]),
        "epochs": speeds[1:],
        "loss": round(loss, 4),
        "rows_by_worker": workers.gather(sum(map(len, model.tables.values()))),
        "bytes_sent_by_a_worker_a_step": round(sent[-1]),
        "distinct_keys_a_batch": int(data[ids].head(workload.batch_size).nunique().sum()),
        "dense_weights": sum(
            v.numpy().size for v in model.trainable_variables if not v.overwrite_with_gradient
        ),
    }
    if workers.rank() == 0:
        print(json.dumps(report))


if __name__ == "__main__":
    cores = sorted(os.sched_getaffinity(0))  # before TensorFlow counts them
    os.sched_setaffinity(0, [cores[int(os.getenv("HOROVOD_LOCAL_RANK", 0)) % len(cores)]])
    main()
