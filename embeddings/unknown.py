"""Counting the keys that lookups do not find."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import tensorflow as tf

_active = threading.local()

Counted = tuple[list[str], tf.Tensor]  # features' names, and for each its unknown keys and all its keys


@contextlib.contextmanager
def counting_unknown_keys() -> Iterator[list[Counted]]:
    """Collect the counts of each lookup made in this block, outside any inner `tf.cond` or function."""
    outer = getattr(_active, "scope", None)
    counted: list[Counted] = []
    _active.scope = tf.compat.v1.get_default_graph(), counted
    try:
        yield counted
    finally:
        _active.scope = outer


def report(names: Sequence[str], counts: tf.Tensor) -> None:
    scope = getattr(_active, "scope", None)
    if scope and scope[0] is tf.compat.v1.get_default_graph():
        scope[1].append((list(names), counts))
