"""Python's side of the table ops. native/ops/features.h reads what is written here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from martlet.embeddings import internals, native, unknown
from martlet.embeddings.optimizers import Rule
from martlet.embeddings.table import Table

NATIVE_COMBINERS = ("sum", "mean", "sqrtn")


@dataclass(frozen=True)
class Bags:
    """One feature as the ops take it. Without offsets, each id is a row of the output."""

    table: Table
    name: str
    ids: tf.Tensor
    marks: tf.Tensor | None
    offsets: tf.Tensor | None = None
    combiner: str | None = None
    fresh_rows: bool = False  # new keys read their initial rows, and not the default row
    learns: bool = False
    counted: bool = True
    reported: bool = False  # its unknown keys are counted under its name

    @property
    def check_sign(self) -> bool:
        return self.ids.dtype.name != self.table.key_dtype


Matrix = Sequence[Bags]  # features whose rows stand side by side in one tensor


@dataclass(frozen=True)
class Optimizer:
    """A rule at one step. `other_squares` is the squared norm of the dense gradients that share it."""

    rule: Rule
    rate: Any
    other_squares: Any = 0.0


class Target(NamedTuple):
    optimizer: int  # its position among the update's; negative for a frozen table
    decays: bool = True  # False after `exclude_from_weight_decay`


def arguments(matrices: Sequence[Matrix], tables: Sequence[Table]) -> dict[str, Any]:
    native.follow_thread_setting()
    internals.mark_unsaveable(
        "This function was traced with a live table in it. Export the model, or a new tf.function around it."
    )
    position = {table.handle: i for i, table in enumerate(tables)}
    placed = [(m, bags) for m, matrix in enumerate(matrices) for bags in matrix]
    specs = [
        (
            position[bags.table.handle],
            m,
            NATIVE_COMBINERS.index(bags.combiner) if bags.combiner else -1,
            bags.marks is not None,
            bags.fresh_rows,
            bags.learns,
            bags.counted,
            bags.check_sign,
        )
        for m, bags in placed
    ]
    return {
        "ids": [bags.ids for _, bags in placed],
        "offsets": [bags.offsets for _, bags in placed if bags.offsets is not None],
        "marks": [bags.marks for _, bags in placed if bags.marks is not None],
        "tables": list(position),
        "features": [int(field) for spec in specs for field in spec],
        "names": "\n".join(ascii(bags.name) if "\n" in bags.name else bags.name for _, bags in placed),
    }


def tables_of(matrices: Sequence[Matrix]) -> list[Table]:
    return list({bags.table.handle: bags.table for matrix in matrices for bags in matrix}.values())


def lookup(matrices: Sequence[Matrix]) -> list[tf.Tensor]:
    with tf.device("CPU"):
        outputs, counts = native.ops.martlet_lookup(
            **arguments(matrices, tables_of(matrices)), matrix_count=len(matrices)
        )
    return finish_lookup(matrices, outputs, counts)


def finish_lookup(
    matrices: Sequence[Matrix], outputs: Sequence[tf.Tensor], counts: tf.Tensor
) -> list[tf.Tensor]:
    for output, matrix in zip(outputs, matrices, strict=True):
        first = matrix[0]
        rows = first.ids.shape.num_elements() if first.offsets is None else None
        output.set_shape((rows, sum(bags.table.dim for bags in matrix)))
    unknown.report([bags.name if bags.reported else "" for matrix in matrices for bags in matrix], counts)
    return list(outputs)


def stage(matrices: Sequence[Matrix], gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Leave gradients with their tables, and return a one-hot ticket for each of `tables_of(matrices)`."""
    tables = tables_of(matrices)
    with tf.device("CPU"):
        tickets = native.ops.martlet_stage(**arguments(matrices, tables), gradients=gradients, scale=1.0)
    tickets.set_shape((len(tables), native.TICKETS))
    return tf.unstack(tickets)


def update(
    matrices: Sequence[Matrix],
    gradients: Sequence[tf.Tensor],
    tickets: dict[Table, tf.Tensor],
    optimizers: Sequence[Optimizer],
    targets: dict[Table, Target],
    scale: Any = 1.0,
    apply_now: Any = True,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Update the tables in `targets`, or without `apply_now` only add to their pending gradients.

    Returns whether all was finite (if not, nothing has changed) and, for each optimizer, the squared
    norm of its tables' gradients. `scale` multiplies `gradients` and the tickets.
    """
    tables = list(dict.fromkeys([*targets, *tables_of(matrices)]))  # A frozen one may share a matrix.
    with tf.device("CPU"):
        finite, squares = native.ops.martlet_update(
            **arguments(matrices, tables),
            gradients=gradients,
            scale=scale,
            tickets=[tickets[table] * scale for table in tables if table in tickets],
            rates=[tf.cast(optimizer.rate, tf.float32) for optimizer in optimizers],
            other_squares=[optimizer.other_squares for optimizer in optimizers],
            apply_now=apply_now,
            rules=[float(value) for optimizer in optimizers for value in optimizer.rule],
            targets=[int(n) for table in tables for n in (*targets.get(table, Target(-1)), table in tickets)],
        )
    finite.set_shape(())
    squares.set_shape((len(optimizers),))
    return finite, squares


def step(table: Table) -> tf.Tensor:
    with tf.device("CPU"):
        return tf.reshape(native.ops.martlet_step(table=table.handle), ())
