"""Saved state with several workers, each of which holds a shard of every table."""

import contextlib
import glob
import io
import itertools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from martlet.embeddings import progress, workers
from martlet.embeddings.state.atomic import atomic_file, scratch_beside
from martlet.embeddings.state.frames import (
    DamagedError,
    Pieces,
    header,
    read_frames,
    read_header,
    write_frames,
)
from martlet.embeddings.state.table_format import read_table, table_payloads
from martlet.embeddings.table import Table

_NOT_SHARED = "The workers must save to one folder that they all see, but {} is not there for the first."


def gather_table(table: Table) -> Table:
    """Return the whole of a table. With several workers each must call this, and gets a copy."""
    if table.workers == 1:
        return table
    shard = io.BytesIO()
    write_frames(shard, table_payloads(table.snapshot()))
    first, *others = (read_frames(io.BytesIO(data)) for data in workers.gather(shard.getvalue()))
    return read_table(first, more_shards=others)


def write_sharded(
    path: Path,
    main: Callable[[list[str]], Iterator[Pieces]],
    tables: Iterator[Pieces],
    channel: str = "values",
) -> None:
    """The first worker writes `main(names of the shard files)`, while each other writes its `tables`.

    Shard files get new names each time, so that replacing the main file commits all of them at once.
    """
    rank, token = workers.rank(), workers.gather(uuid.uuid4().hex[:12], channel)[0]
    shards = [path.with_name(f"{path.name}.{token}.shard{n}") for n in range(1, workers.size())]

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(shards[rank - 1] if rank else stack.enter_context(atomic_file(path)), "wb") as file:
            if rank:
                write_frames(file, itertools.chain([header("shard", name=shards[rank - 1].name)], tables))
            else:
                write_frames(file, main([shard.name for shard in shards]))

    def commit() -> None:
        if rank == 0:
            _check_shared(shards)
            stack.close()
            for stale in set(shard_paths(path)) - set(shards):
                stale.unlink(missing_ok=True)

    with contextlib.ExitStack() as stack:
        try:
            workers.together(write, channel)
        except Exception:
            if rank:
                with contextlib.suppress(OSError):
                    shards[rank - 1].unlink()
            raise
        workers.together(commit, channel)


def _check_shared(paths: Sequence[Path]) -> None:
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(_NOT_SHARED.format(path))


def shard_paths(path: Path) -> list[Path]:
    """The shard files beside a main file, with those of saves that were never committed."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.shard[0-9]*"))


def open_shard(folder: Path, name: str, stack: contextlib.ExitStack) -> Iterator[np.ndarray]:
    path = folder / Path(name).name
    if not path.exists():
        raise DamagedError(f"its shard {path.name} is not beside it")
    payloads = read_frames(stack.enter_context(path.open("rb")))
    if read_header(payloads, "shard")["name"] != name:
        raise DamagedError(f"{path.name} is a shard of another save")
    return payloads


def save_whole(tables: Sequence[Table], target: str | os.PathLike, save: Callable[[], None]) -> None:
    """Run `save` once, on whole tables, for a format that has no shards.

    The workers write their shards in parallel beside `target`, and the first one joins them.
    """
    with saving_progress(tables):
        return save() if workers.size() == 1 else _save_joined(tables, target, save)


def saving_progress(tables: Sequence[Table]) -> contextlib.AbstractContextManager:
    """A bar over the keys of these tables. A worker does not know how many the others hold."""
    return progress.showing("Saving", sum(map(len, tables)) if workers.size() == 1 else None, "keys")


def _save_joined(tables: Sequence[Table], target: str | os.PathLike, save: Callable[[], Any]) -> None:
    first = workers.rank() == 0
    with contextlib.ExitStack() as stack:

        def make_scratch() -> Any:
            return stack.enter_context(scratch_beside(Path(target).resolve())) if first else None

        scratch = workers.together(make_scratch)[0]
        paths = [scratch / f"shard{n}" for n in range(workers.size())]

        def write() -> None:
            if not scratch.exists():
                raise FileNotFoundError(
                    f"The workers must save to a folder that they all see, unlike {target}."
                )
            with open(paths[workers.rank()], "wb") as file:
                write_frames(file, (p for table in tables for p in table_payloads(table.snapshot())))

        def join() -> None:
            with workers.alone(), contextlib.ExitStack() as swaps:
                own, *others = (read_frames(swaps.enter_context(path.open("rb"))) for path in paths)
                for table in tables:
                    whole = read_table(own, more_shards=others)
                    table.replace(whole)
                    swaps.callback(table.replace, whole)
                save()

        workers.together(write)
        try:
            workers.together(join if first else lambda: None)
        finally:
            for table in tables:  # A new version on every worker, so that all or none use what they cached.
                table.replace(table)
