"""`TableTape`: the gradients of every lookup in a step, as tensors, for one fused update."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from martlet.embeddings import ops
from martlet.embeddings.anchor import Anchor
from martlet.embeddings.table import Table

_active = threading.local()


class TableGradients(NamedTuple):
    """What one backward pass gave the tables, as `ops.update` takes it."""

    matrices: list[ops.Matrix]
    gradients: list[tf.Tensor]
    tickets: dict[Table, tf.Tensor]
    anchors: list[Anchor]  # of the tables that it reached


class TableTape(tf.GradientTape):
    """A gradient tape that watches the lookups made under it, and so needs no staging.

    A lookup in another graph, such as a branch of `tf.cond`, still goes through its anchor.
    """

    def __enter__(self) -> "TableTape":
        self._graph = tf.compat.v1.get_default_graph()
        self._lookups: list[tuple[ops.Matrix, tf.Tensor]] = []
        self._outer, _active.tape = getattr(_active, "tape", None), self
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _active.tape = self._outer
        super().__exit__(*exception)

    @staticmethod
    def current() -> "TableTape | None":
        tape = getattr(_active, "tape", None)
        return tape if tape and tape._graph is tf.compat.v1.get_default_graph() else None

    def lookup(self, matrices: Sequence[ops.Matrix]) -> list[tf.Tensor]:
        outputs = ops.lookup(matrices)
        for matrix, output in zip(matrices, outputs, strict=True):
            if any(bags.learns for bags in matrix):
                self.watch(output)
                self._lookups.append((matrix, output))
        return outputs

    def gradients(
        self, loss: tf.Tensor, variables: Sequence[keras.Variable]
    ) -> tuple[list[tuple[Any, keras.Variable]], TableGradients]:
        """The (gradient, variable) pairs of the dense variables that have one, and the tables' part."""
        of_variables, of_outputs = self.gradient(
            loss, (list(variables), [output for _, output in self._lookups])
        )
        pairs = [(g, v) for g, v in zip(of_variables, variables, strict=True) if g is not None]
        reached = [
            (matrix, g) for (matrix, _), g in zip(self._lookups, of_outputs, strict=True) if g is not None
        ]
        tickets = {v.table: g for g, v in pairs if isinstance(v, Anchor)}
        learning = {bags.table for matrix, _ in reached for bags in matrix if bags.learns} | set(tickets)
        return [(g, v) for g, v in pairs if not isinstance(v, Anchor)], TableGradients(
            [matrix for matrix, _ in reached],
            [tf.convert_to_tensor(g) for _, g in reached],
            tickets,
            [v for v in variables if isinstance(v, Anchor) and v.table in learning],
        )
