"""Compare `fit` from files with `fit` from memory, and the peak memory of few files with that of many.

    python benchmarks/streaming.py speed  [--format csv]
    python benchmarks/streaming.py memory [--format csv] [--files 4]

`memory` runs `Schema.infer`, `fit`, `evaluate` and `batch_predict` in a new process for each folder.
The larger folder has ten times the files, with the same ids.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
from criteo_like import IDS, NUMBERS, make_frame

import martlet.models as mm

BATCH_SIZE, ROWS_PER_FILE = 4096, 25 * 4096


def make_model(data: object) -> mm.Model:
    schema = mm.Schema.infer(data, targets=["click"], categorical=IDS, continuous=NUMBERS)
    model = mm.DLRMModel(
        schema, embedding_dim=16, bottom_block=mm.MLPBlock([64, 16]), top_block=mm.MLPBlock([128, 64])
    )
    model.compile(keras.optimizers.Adagrad(0.01), metrics=[])
    return model


def write_files(folder: Path, files: int, file_format: str) -> None:
    folder.mkdir()
    for index in range(files):
        frame = make_frame(ROWS_PER_FILE, seed=index)
        getattr(frame, f"to_{file_format}")(folder / f"{index}.{file_format}", index=False)


def speed(folder: Path) -> None:
    sources = {"memory": mm.Dataset(folder).compute(), "files": folder}
    model = make_model(sources["memory"])
    seconds: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(6):
        for name, data in sources.items():  # each call opens and checks the data again
            start = time.perf_counter()
            model.fit(data, batch_size=BATCH_SIZE, verbose=0)
            seconds[name].append(time.perf_counter() - start)
    memory, files = (len(sources["memory"]) / statistics.median(times[1:]) for times in seconds.values())
    print(f"From memory {memory:,.0f} rows/s, from files {files:,.0f}: {files / memory:.0%}")


def memory(folder: Path) -> None:
    larger = folder.with_name("larger")
    larger.mkdir()
    for copy in range(10):
        for path in folder.iterdir():
            (larger / f"{copy}-{path.name}").hardlink_to(path)
    peaks = []
    for place in (folder, larger):
        command = [sys.executable, __file__, "memory", "--only", str(place)]
        peaks.append(int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
        print(f"{len(list(place.iterdir()))} files: peak {peaks[-1]:,} MiB", flush=True)
    print(f"Ten times the files take {peaks[1] / peaks[0]:.2f}x the memory")


def whole_job(folder: Path) -> None:
    data = mm.Dataset(folder)
    model = make_model(data)
    model.fit(data, batch_size=BATCH_SIZE, verbose=0)
    model.evaluate(data, batch_size=BATCH_SIZE, verbose=0)
    model.batch_predict(data, batch_size=BATCH_SIZE).to_parquet(folder.with_name("scores"))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--only", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return whole_job(args.only)
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch, "rows"), args.files, args.format)
        {"speed": speed, "memory": memory}[args.measure](Path(scratch, "rows"))


if __name__ == "__main__":
    main()
