"""Lookups and updates on tables that are shared out among workers.

All features of a lookup travel together, each key once: one all-to-all carries the keys to their
owners, one the rows back, and one the gradients. Those wait there under a ticket, as in anchor.py.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from martlet.embeddings import native, ops, workers
from martlet.embeddings.table import Table


def is_sharded(tables: Sequence[Table]) -> bool:
    for table in tables:
        if table.workers != workers.size():
            raise ValueError(
                f"Table {table.name!r} was made for {table.workers} worker(s), not {workers.size()}. "
                "A model is used either inside `workers.alone()` or outside it."
            )
    return workers.size() > 1


def lookup(matrices: Sequence[ops.Matrix]) -> list[tf.Tensor]:
    """`ops.lookup`, on any number of workers."""
    tables, count = ops.tables_of(matrices), workers.size()
    if not is_sharded(tables):
        return ops.lookup(matrices)
    features, handles = ops.arguments(matrices, tables), [table.handle for table in tables]
    with tf.device("CPU"):
        asked = native.ops.martlet_ask(**features, matrix_count=len(matrices), workers=count)
        answers = native.ops.martlet_answer(workers.all_to_all(asked, "keys"), tables=handles, workers=count)
        outputs, counts = native.ops.martlet_read(
            **features, mail=workers.all_to_all(answers, "rows"), matrix_count=len(matrices), workers=count
        )
    return ops.finish_lookup(matrices, outputs, counts)


def stage(matrices: Sequence[ops.Matrix], gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`ops.stage`, on any number of workers. A key gets the mean of their gradients."""
    tables, count = ops.tables_of(matrices), workers.size()
    if not is_sharded(tables):
        return ops.stage(matrices, gradients)
    with tf.device("CPU"):
        sent = native.ops.martlet_send(
            **ops.arguments(matrices, tables),
            gradients=gradients,
            scale=workers.activity() / count,
            workers=count,
        )
        tickets, defaults = native.ops.martlet_receive(
            workers.all_to_all(sent, "gradients"), tables=[table.handle for table in tables], workers=count
        )
    by_table = dict(zip(tables, tf.unstack(tf.reshape(tickets, (len(tables), native.TICKETS))), strict=True))
    if admitting := [table for table in tables if table.limits.min_count > 1]:
        for table, ticket in zip(admitting, _stage_defaults(admitting, defaults), strict=True):
            by_table[table] += ticket
    return list(by_table.values())


def _stage_defaults(tables: Sequence[Table], defaults: tf.Tensor) -> list[tf.Tensor]:
    """Every worker has the default row, so each gives it the gradients of all keys that still wait."""
    (total,) = workers.add_up([tf.reshape(defaults, [-1])], "default_rows")
    sums = tf.split(total, [table.dim + 1 for table in tables])
    matrices = []
    for table, part in zip(tables, sums, strict=True):
        mark = tf.cast(tf.where(part[-1:] > 0, native.DEFAULT, native.PADDING), tf.uint8)
        ids = tf.zeros([1], table.key_dtype)
        matrices.append([ops.Bags(table, "default", ids, mark, learns=True, counted=False)])
    return ops.stage(matrices, [part[:-1] for part in sums])


def update(
    matrices: Sequence[ops.Matrix],
    gradients: Sequence[tf.Tensor],
    tickets: dict[Table, tf.Tensor],
    optimizers: Sequence[ops.Optimizer],
    targets: dict[Table, ops.Target],
    scale: Any = 1.0,
    apply_now: Any = True,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`ops.update`, on any number of workers. Norms for clipping are those of whole tables."""
    if workers.size() == 1 or not any(o.rule.clip_norm or o.rule.global_clip_norm for o in optimizers):
        return ops.update(matrices, gradients, tickets, optimizers, targets, scale, apply_now)
    # Each table gets a rule of its own, so that a first pass tells each one's part of the norm.
    apart = {table: target._replace(optimizer=i) for i, (table, target) in enumerate(targets.items())}
    rules = [optimizers[target.optimizer] for target in targets.values()]
    finite, own = ops.update(matrices, gradients, tickets, rules, apart, scale, apply_now=False)
    (whole,) = workers.add_up([own], "norms")
    squares = tf.math.unsorted_segment_sum(whole, [t.optimizer for t in targets.values()], len(optimizers))
    fault = tf.where(finite, 0.0, float("nan"))
    for i, (rule, target) in enumerate(zip(rules, targets.values(), strict=True)):
        norm = whole[i] if rule.rule.clip_norm else squares[target.optimizer] + rule.other_squares
        limit = rule.rule.clip_norm or rule.rule.global_clip_norm
        as_global = rule.rule._replace(clip_norm=0, global_clip_norm=limit)
        rules[i] = replace(rule, rule=as_global, other_squares=norm - own[i] + fault)
    return ops.update([], [], {}, rules, apart, apply_now=apply_now)[0], squares
