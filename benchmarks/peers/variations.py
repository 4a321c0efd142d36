"""`dlrm-small` with one thing changed, against TorchRec. Run `compare` once first, which installs that."""

import dataclasses
import json
import runpy
import subprocess
import sys
from pathlib import Path

import workload

PYTHONS = {"torchrec": Path.home() / ".cache/martlet-peers/torchrec/bin/python", "martlet": sys.executable}
VARIATIONS = {  # width, features, Zipf exponent, steps
    "width 8": (8, 26, 1.05, 30),
    "width 128": (128, 26, 1.05, 10),
    "3 features": (16, 3, 1.05, 100),
    "200 features": (16, 200, 1.05, 2),
    "uniform ids": (16, 26, 0, 30),
}
MOST_ROWS = 500_000  # So that TorchRec's fixed tables fit in memory at width 128.


def run(system, name):
    dim, features, workload.ZIPF_EXPONENT, steps = VARIATIONS[name]
    sizes = [min(size, MOST_ROWS) for size in workload.CARDINALITIES * 8]
    small, generate = workload.WORKLOADS["dlrm-small"], workload.generate
    workload.WORKLOADS["dlrm-small"] = dataclasses.replace(small, dim=dim, bottom=(64, dim), steps=steps)

    def fewer_columns(*arguments):  # The labels depend on the first seven.
        workload.CARDINALITIES = sizes[: max(features, 7)]
        dense, rows, keys, labels = generate(*arguments)
        return dense, rows[:, :features], keys[:, :features], labels

    workload.CARDINALITIES, workload.generate, sys.argv[1:] = sizes[:features], fewer_columns, ["dlrm-small"]
    runpy.run_module(f"run_{system}")


def speed(system, name):
    done = subprocess.run([PYTHONS[system], "-B", __file__, system, name], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])["samples_per_s"]


if len(sys.argv) == 3:
    run(*sys.argv[1:])
else:
    for name in VARIATIONS:
        theirs, ours = (speed(system, name) for system in PYTHONS)
        print(f"| {name} | {ours:,} | {theirs:,} | {ours / theirs:.1f}x |", flush=True)
