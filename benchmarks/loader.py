"""Time one shuffled pass of a Loader over a DataFrame, as tensors, with no model.

    python benchmarks/loader.py [--rows N] [--merlin PYTHON]

`--merlin` names an interpreter that has Merlin Models, whose Loader is then timed on the same rows.
Each pass makes a new Dataset and Loader, so that converting and checking the columns is counted.
"""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable

import pandas as pd
from criteo_like import IDS, NUMBERS, make_frame

BATCH_SIZE = 4096


def martlet_loader(frame: pd.DataFrame) -> Callable[[], Iterable]:
    import martlet.models as mm

    schema = mm.Schema.infer(frame.head(50_000), targets=["click"], categorical=IDS, continuous=NUMBERS)
    return lambda: mm.Loader(mm.Dataset(frame, schema), BATCH_SIZE, shuffle=True)


def merlin_loader(frame: pd.DataFrame) -> Callable[[], Iterable]:
    import merlin.models.tf as mm
    from merlin.io import Dataset
    from merlin.schema import ColumnSchema, Schema

    tags = {**dict.fromkeys(NUMBERS, "continuous"), **dict.fromkeys(IDS, "categorical"), "click": "target"}
    schema = Schema([ColumnSchema(name, tags=[tag], dtype=frame[name].dtype) for name, tag in tags.items()])
    return lambda: mm.Loader(Dataset(frame, schema=schema), BATCH_SIZE, shuffle=True)


def rows_per_second(make_loader: Callable[[], Iterable]) -> float:
    speeds = []
    for _ in range(6):
        start = time.perf_counter()
        rows = sum(targets.shape[0] for _, targets in make_loader())
        speeds.append(rows / (time.perf_counter() - start))
    return statistics.median(speeds[1:])  # the first pass warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100 * BATCH_SIZE)
    parser.add_argument("--merlin", metavar="PYTHON")
    parser.add_argument("--as-merlin", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    frame = make_frame(args.rows)
    if args.as_merlin:
        print(rows_per_second(merlin_loader(frame)))
        return
    ours = rows_per_second(martlet_loader(frame))
    print(f"Martlet: {ours:,.0f} rows/s")
    if args.merlin:
        command = [args.merlin, __file__, "--as-merlin", "--rows", str(args.rows)]
        theirs = float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])
        print(f"Merlin:  {theirs:,.0f} rows/s, so Martlet is {ours / theirs:.1f}x as fast")


if __name__ == "__main__":
    main()
