"""`dlrm-small` with one thing changed, against TorchRec. Run `compare` once first, which installs that.

Name some variations to run only those.
"""

import dataclasses
import json
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import workload

PYTHONS = {"torchrec": Path.home() / ".cache/martlet-peers/torchrec/bin/python", "martlet": sys.executable}
VARIATIONS = {
    "width 8": {"dim": 8},
    "width 128": {"dim": 128, "steps": 10},
    "3 features": {"features": 3, "steps": 100},
    "200 features": {"features": 200, "steps": 2},
    "uniform ids": {"exponent": 0},
    "lists of 5": {"list_length": 5, "steps": 16},
    "string keys": {"text_keys": True},
    "Adam": {"optimizer": "Adam"},
    "default metrics": {"metrics": True},
}
MOST_ROWS = 500_000  # So that TorchRec's fixed tables fit in memory at width 128.
ROUNDS = 3


def run(system, features=26, exponent=workload.ZIPF_EXPONENT, dim=16, steps=48, **changes):
    sizes = [min(size, MOST_ROWS) for size in workload.CARDINALITIES * 8]
    small, generate = workload.WORKLOADS["dlrm-small"], workload.generate
    varied = dataclasses.replace(small, dim=dim, bottom=(64, dim), steps=steps, **changes)

    def generate_varied(*arguments):
        workload.CARDINALITIES = sizes[: max(features, 7)]  # The labels depend on the first seven.
        dense, *ids, labels = generate(*arguments)
        ids = [array[:, :features] for array in ids]
        if varied.list_length > 1:  # Each row also gets the ids of rows in other batches.
            shifts = np.arange(varied.list_length) * varied.batch_size
            ids = [np.stack([np.roll(array, shift, 0) for shift in shifts], 2) for array in ids]
        return dense, *ids, labels

    workload.WORKLOADS["dlrm-small"], workload.ZIPF_EXPONENT = varied, exponent
    workload.CARDINALITIES, workload.generate, sys.argv[1:] = (
        sizes[:features],
        generate_varied,
        ["dlrm-small"],
    )
    runpy.run_module(f"run_{system}")


def speed(system, name):
    done = subprocess.run([PYTHONS[system], "-B", __file__, system, name], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])["samples_per_s"]


if sys.argv[1:] and sys.argv[1] in PYTHONS:
    run(sys.argv[1], **VARIATIONS[sys.argv[2]])
else:
    for name in sys.argv[1:] or VARIATIONS:
        rounds = [[speed(system, name) for system in PYTHONS] for _ in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds))
        print(f"| {name} | {ours:,} | {theirs:,} | {ours / theirs:.1f}x |", flush=True)
