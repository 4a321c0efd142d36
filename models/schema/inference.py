"""Works out a schema from data, in one pass."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from martlet.models.schema import guesses
from martlet.models.schema.column import ColumnSchema
from martlet.models.schema.leaks import gives_away
from martlet.models.schema.statistics import ColumnSummary, ConstantColumns, hash_values, mix
from martlet.models.schema.tags import Tags

SAMPLE_ROWS = 2**16  # for quantiles and for finding leaks; everything else sees every row


class Rows(Protocol):
    """What inference needs of a dataset."""

    @property
    def column_names(self) -> list[str]: ...
    @property
    def num_rows(self) -> int: ...
    def find_columns(self, names: Sequence[str]) -> list[str]: ...
    def batches(
        self, rows: int | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]: ...


@dataclass(frozen=True)
class Roles:
    """The columns that the user named in each argument of `Schema.infer`."""

    user_id: list[str]
    item_id: list[str]
    targets: list[str]
    user: list[str]
    item: list[str]
    categorical: list[str]
    continuous: list[str]
    ignore: list[str]

    def __post_init__(self) -> None:
        for role in ("user_id", "item_id"):
            if len(getattr(self, role)) > 1:
                raise ValueError(f"{role}= takes one column, not {getattr(self, role)}.")
        clashes = [("ignore", role) for role in vars(self) if role != "ignore"]
        clashes += [("continuous", role) for role in ("categorical", "user_id", "item_id")]
        clashes += [(user, item) for user in ("user", "user_id") for item in ("item", "item_id")]
        for first, second in clashes:
            if both := set(getattr(self, first)) & set(getattr(self, second)):
                raise ValueError(f"Column {min(both)!r} is listed in both {first}= and {second}=.")

    @property
    def listed(self) -> list[str]:
        return [name for names in vars(self).values() for name in names]

    def is_categorical(self, name: str) -> bool | None:
        if name in self.user_id + self.item_id + self.categorical:
            return True
        return False if name in self.continuous else None


def infer_columns(data: Rows, roles: Roles) -> list[ColumnSchema]:
    """Return the schema of each column of `data` that is neither ignored nor empty."""
    spelling = dict(zip(data.find_columns(roles.listed), roles.listed, strict=True))
    names = [spelling.get(name, name) for name in data.column_names]
    names = [name for name in names if name not in roles.ignore]
    if not names or not data.num_rows:
        raise ValueError(f"Cannot infer a schema: the data has no {'rows' if names else 'columns to use'}.")
    survey = _Survey(data, names, roles)
    for name in roles.user_id + roles.item_id + roles.targets:
        if not survey.summaries[name].count:
            raise ValueError(f"Column {name!r} has no values: all of them are missing.")
    used = [name for name in names if survey.summaries[name].count or name in roles.listed]
    columns = [_describe(name, survey, roles) for name in used]
    _refuse_leaks(columns, survey, roles)
    return columns


class _Survey:
    """Reads the data once, and holds what was found."""

    def __init__(self, data: Rows, names: list[str], roles: Roles) -> None:
        self.summaries = {name: ColumnSummary(name, keep_classes=name in roles.targets) for name in names}
        placed = roles.user_id + roles.item_id + roles.user + roles.item + roles.targets
        free = [name for name in names if name not in placed]
        towers = ((Tags.USER, roles.user_id), (Tags.ITEM, roles.item_id))
        self.constants = {tag: ConstantColumns(ids[0], free) for tag, ids in towers if ids}
        # Where the item id is a list, it is a sequence, and so is every list that keeps step with it.
        self.sequences = set(names if roles.item_id else ())

        total, start = data.num_rows, 0
        sample = np.sort(np.random.default_rng(0).choice(total, min(total, SAMPLE_ROWS), replace=False))
        with tqdm(
            desc="Inferring the schema", total=total, unit=" rows", delay=3, mininterval=1, leave=False
        ) as progress:
            for table in data.batches(columns=names):
                first, last = np.searchsorted(sample, [start, start + len(table)])
                self._add(table, sample[first:last] - start, roles)
                start += len(table)
                progress.update(len(table))

    def _add(self, table: pa.Table, sampled: np.ndarray, roles: Roles) -> None:
        hashes, offsets = {}, {}
        for name, summary in self.summaries.items():
            hashes[name], offsets[name] = summary.add(table[name], sampled)
        for constants in self.constants.values():
            constants.add(hashes)
        steps = offsets[roles.item_id[0]] if roles.item_id else None
        if steps is None:
            self.sequences.clear()
        else:
            self.sequences &= {name for name, own in offsets.items() if np.array_equal(own, steps)}  # type: ignore[arg-type]
            self.constants.pop(Tags.ITEM, None)


def _describe(name: str, survey: _Survey, roles: Roles) -> ColumnSchema:
    summary, categorical = survey.summaries[name], roles.is_categorical(name)
    ids = {Tags.USER_ID: roles.user_id, Tags.ITEM_ID: roles.item_id}
    given = {**ids, Tags.USER: roles.user, Tags.ITEM: roles.item, Tags.TARGET: roles.targets}
    tags = [tag for tag, names in given.items() if name in names]
    if name in survey.sequences:
        tags.append(Tags.SEQUENCE)
    if towers := [tag for tag, constants in survey.constants.items() if name in constants]:
        tags.append(max(towers, key=lambda tag: survey.constants[tag].repeats))

    if name in roles.targets and name not in roles.user_id + roles.item_id:
        column = guesses.target_column(summary, categorical)
    elif guesses.looks_categorical(summary) if categorical is None else categorical:
        column = guesses.categorical_column(summary)
    else:
        column = guesses.continuous_column(summary, categorical is None and name not in survey.sequences)
    return column.with_tags(tags)


def _refuse_leaks(columns: list[ColumnSchema], survey: _Survey, roles: Roles) -> None:
    single = [column for column in columns if not column.is_list]
    targets = [column for column in single if column.name in roles.targets and not column.holds_keys]
    features = [column for column in columns if column.name not in roles.listed]
    if not (targets and features):
        return
    samples = {column.name: survey.summaries[column.name].sample for column in single}
    samples |= {c.name: pa.array(survey.summaries[c.name].sampled_empty) for c in features if c.is_list}
    if len(samples) > 2:  # copies of a row agree in every column, so only one counts as evidence
        row_hashes = functools.reduce(lambda a, b: mix(a) + b, map(hash_values, samples.values()))
        rows = np.unique(row_hashes, return_index=True)[1]
        samples = {name: sample.take(rows) for name, sample in samples.items()}
    for target in targets:
        labels = samples[target.name]
        if leaks := [c.name for c in features if gives_away(samples[c.name], labels, c.holds_keys)]:
            raise ValueError(
                f"The target {target.name!r} can be read off {' and '.join(map(repr, leaks))}, "
                f"so a model would learn nothing else. Pass ignore={[*roles.ignore, *leaks]}. "
                "If such a column really is known before the target, list it in continuous= or categorical=."
            )
