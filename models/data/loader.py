"""Batches of a dataset."""

import numbers
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from martlet.embeddings.prefetch import prefetch
from martlet.models.data.batch import Arrays, keys_of, slice_arrays, to_tensors
from martlet.models.data.dataset import as_dataset
from martlet.models.data.encoded import EncodedRows, take
from martlet.models.data.sources import first_rows, later_rows, rebatch
from martlet.models.schema import Schema, Tags, as_schema

Transform = Callable[[Any, Any], tuple[Any, Any]]

_MOST_CONVERTED_BATCHES = 64
_BLOCKS_PER_GATHER = 4  # the more rows are gathered at once, the more often each is found in the cache


class Loader:
    """Cuts a dataset into batches. Iterating gives `(features, targets)` tensors, in a new order each pass.

    `features` is a dict. A list column is `<name>__values` with `<name>__offsets`. `targets` is a tensor for
    one target, a dict for several, and None for none.

    Args:
        paths_or_dataset: A `Dataset`, or anything that makes one.
        batch_size: Rows in a batch, for each worker.
        shuffle: Data in memory is shuffled as a whole. Files are mixed several at a time, in bounded memory.
        seed: Fixes the order of every epoch. Without it, `fit` supplies the model's.
        seed_fn: Merlin's spelling of `seed`: a function that returns it.
        global_size, global_rank: The number of workers, and which one this is. Each takes its share of
            every batch of `global_size * batch_size` rows.
        drop_last: Leave out a last batch that is not full.
        schema: The columns to load when iterating, instead of the dataset's. A model reads its own.
        transforms: Functions from `(features, targets)` to the same, applied to each batch.

    >>> len(Loader({"user_id": range(10)}, batch_size=4))
    3
    """

    def __init__(
        self,
        paths_or_dataset: Any,
        batch_size: int,
        shuffle: bool = True,
        *,
        seed: int | None = None,
        seed_fn: Callable[[], int] | None = None,
        global_size: int | None = None,
        global_rank: int | None = None,
        drop_last: bool = False,
        schema: Any = None,
        transforms: Transform | Iterable[Transform] | None = None,
    ) -> None:
        if seed is not None and seed_fn is not None:
            raise ValueError("Give seed= or seed_fn=, not both.")
        if (global_size or 1) > 1 and global_rank is None:
            raise ValueError("global_size= needs global_rank=, or every worker would read the same rows.")
        seed = seed_fn() if seed_fn else seed
        self.dataset = as_dataset(paths_or_dataset)
        self.batch_size = _whole("batch_size", batch_size, 1)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.seed = None if seed is None else _whole("seed", seed, 0)
        self.global_size = _whole("global_size", 1 if global_size is None else global_size, 1)
        self.global_rank = _whole("global_rank", global_rank or 0, 0)
        if self.global_rank >= self.global_size:
            raise ValueError(f"global_rank={global_rank} must be below global_size={self.global_size}.")
        self.transforms = [transforms] if callable(transforms) else list(transforms or ())
        self._schema = None if schema is None else as_schema(schema)
        self._passes = 0

    @property
    def schema(self) -> Schema:
        """The columns that iterating loads."""
        return self.dataset.schema if self._schema is None else self._schema

    input_schema = schema

    @property
    def output_schema(self) -> Schema:
        """The schema after the transforms, of which those that change it have `compute_output_schema`."""
        schema = self.schema
        for transform in self.transforms:
            if hasattr(transform, "compute_output_schema"):
                schema = transform.compute_output_schema(schema)
        return schema

    def replace(self, **changes: Any) -> "Loader":
        """Return a copy with some of the constructor's arguments changed. `dataset=` changes the data."""
        kept = ("batch_size", "shuffle", "seed", "global_size", "global_rank", "drop_last", "transforms")
        arguments: dict[str, Any] = {name: getattr(self, name) for name in kept}
        arguments |= {"schema": self._schema, **changes}
        return Loader(arguments.pop("dataset", self.dataset), **arguments)

    def map(self, fn: Transform) -> "Loader":
        """Return a copy that also applies `fn(features, targets)` to each batch."""
        return self.replace(transforms=[*self.transforms, fn])

    def check(self, schema: Any) -> None:
        """Raise if a column is missing, or anywhere an id cannot be matched or a label is out of range."""
        self._encoded(schema)

    def arrays(
        self,
        schema: Any,
        *,
        steps: int = 1,
        epoch: int = 0,
        seed: int | None = None,
        skip: int = 0,
        arrow_text: bool = False,
    ) -> Generator[Arrays, None, None]:
        """Give one epoch as flat dicts of NumPy arrays, encoded by `schema`, without the transforms.

        Args:
            schema: The columns to read, targets included, and their types.
            steps: Batches in each dict; the last may hold fewer. With several workers, a last batch
                that is not full comes in a dict of its own, which may have no rows.
            epoch, seed: Decide the order, which depends on nothing else. The loader's own seed wins.
            skip: Leave out this many batches at the start.
            arrow_text: Leave strings as Arrow arrays, which makes no Python object for each.
        """
        schema = as_schema(schema)
        item_rows, skip = _whole("steps", steps, 1) * self.batch_size, _whole("skip", skip, 0)
        rng = np.random.default_rng([self.seed if self.seed is not None else seed or 0, epoch])
        blocks = self._blocks(self._encoded(schema), item_rows, rng, skip, arrow_text)
        return _items(blocks, item_rows, [column.name for column in schema if column.is_list])

    def batches(
        self, epoch: int = 0, seed: int | None = None, skip: int = 0
    ) -> Generator[tuple[Any, Any], None, None]:
        """Give one epoch as `(features, targets)` after the transforms, in the order of `arrays`."""
        schema = self.schema
        target_keys = [key for column in schema.select_by_tag(Tags.TARGET) for key in keys_of(column)]
        lists = [column.name for column in schema if column.is_list]
        steps = int(np.clip(self.dataset.source.chunk_rows // self.batch_size, 1, _MOST_CONVERTED_BATCHES))
        with closing(self.arrays(schema, steps=steps, epoch=epoch, seed=seed, skip=skip)) as items:
            for features in (
                batch for arrays in items for batch in to_tensors(arrays, lists, self.batch_size)
            ):
                labels = {key: features.pop(key) for key in target_keys if key in features}
                targets = next(iter(labels.values())) if len(labels) == 1 else labels or None
                for transform in self.transforms:
                    features, targets = transform(features, targets)
                yield features, targets

    def peek(self) -> tuple[Any, Any]:
        """Return the batch that the next pass starts with."""
        with closing(self.batches(self._passes)) as batches:
            for batch in batches:
                return batch
        raise ValueError(f"The data has too few rows for a batch of {self.batch_size}, and drop_last is set.")

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        self._passes += 1
        return self.batches(self._passes - 1)

    def __len__(self) -> int:
        full, rest = divmod(self.dataset.num_rows, self.batch_size * self.global_size)
        return full + bool(rest and not self.drop_last)

    def __repr__(self) -> str:
        return f"Loader({self.dataset!r}, batch_size={self.batch_size}, shuffle={self.shuffle})"

    def _encoded(self, schema: Any) -> EncodedRows:
        if not self.dataset.num_rows:
            raise ValueError(f"The data has no rows: {self.dataset!r}.")
        return EncodedRows(self.dataset.source, as_schema(schema))

    def _blocks(
        self, rows: EncodedRows, item_rows: int, rng: np.random.Generator, skip: int, arrow_text: bool
    ) -> Iterator[tuple[Arrays, int]]:
        """Give this worker's rows, and their number, in blocks large enough to make gathering cheap."""
        total, round_rows = self.dataset.num_rows, self.batch_size * self.global_size
        whole = rows.table if self.shuffle else None
        tables: Iterable[pa.Table]
        if whole is not None:  # shuffle and share out row numbers, and gather only this worker's rows
            tables = [pa.table({"row": rng.permutation(total)})]
        else:
            tables = rows.shuffled(rng) if self.shuffle else rows.in_order()
        if self.drop_last:
            tables = first_rows(tables, total - total % round_rows)
        block_rows = item_rows * max(1, self.dataset.source.chunk_rows // (item_rows * self.global_size))
        gathered_rows = block_rows * self.global_size * (1 if whole is None else _BLOCKS_PER_GATHER)
        for block in rebatch(later_rows(tables, skip * round_rows), gathered_rows):
            for own in self._share(block):
                table = own if whole is None else take(whole, own["row"].to_numpy())
                for start in range(0, max(len(table), 1), block_rows):
                    part = table.slice(start, block_rows)
                    yield rows.to_arrays(part, arrow_text), len(part)

    def _share(self, block: pa.Table) -> Iterator[pa.Table]:
        workers, rank = self.global_size, self.global_rank
        if workers == 1:
            yield block
            return
        rest = len(block) % (workers * self.batch_size)
        full = len(block) - rest
        if full:
            yield take(block, np.arange(full).reshape(-1, workers, self.batch_size)[:, rank].ravel())
        if rest:
            yield take(block, np.array_split(np.arange(full, len(block)), workers)[rank])


def _items(
    blocks: Iterator[tuple[Arrays, int]], item_rows: int, lists: list[str]
) -> Generator[Arrays, None, None]:
    with closing(prefetch(blocks)) as ready:
        for arrays, rows in ready:
            for start in range(0, max(rows, 1), item_rows):
                yield slice_arrays(arrays, lists, start, start + item_rows)


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
