"""The cross network of DCN-v2."""

from typing import Any

import tensorflow as tf

from martlet.models.blocks.mlp import SquareDense, check_count, fresh_initializer
from martlet.models.core import Block
from martlet.models.core.combinators import shortcut
from martlet.models.core.config import register
from martlet.models.core.features import combine, concat_if_several
from martlet.models.core.tree import trace_chain


@register
class CrossBlock(Block):
    """Explicit feature crosses: `depth` steps of `x = x0 * (W x + b) + x`. A dict is concatenated first.

    From Wang et al. 2021, "DCN V2" (https://arxiv.org/abs/2008.13535).

    Args:
        depth: The number of steps. The result is a polynomial of degree `depth + 1`.
        filter: What `Filter` takes, applied to the input.
        low_rank_dim: Makes each `W` the product of two matrices of this rank.

    The other arguments are those of `keras.layers.Dense`.
    """

    saved_attributes = ("filter", "steps")

    def __init__(
        self,
        depth: int = 1,
        filter: Any = None,
        low_rank_dim: int | None = None,
        use_bias: bool = True,
        kernel_initializer: Any = "truncated_normal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filter = None if filter is None else shortcut(filter)
        self.steps = tuple(
            SquareDense(
                low_rank_dim,
                use_bias=use_bias,
                kernel_initializer=fresh_initializer(kernel_initializer),
                bias_initializer=fresh_initializer(bias_initializer),
                kernel_regularizer=kernel_regularizer,
                bias_regularizer=bias_regularizer,
                dtype=self.dtype_policy,
            )
            for _ in range(check_count("depth", depth))
        )

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        return set(), set().union(*trace_chain([] if self.filter is None else [self.filter], available))

    def call(self, inputs: Any) -> Any:
        first = concat_if_several(inputs if self.filter is None else self.filter(inputs))
        outputs = first = tf.cast(first, self.compute_dtype)
        for step in self.steps:
            outputs = combine(lambda parts: parts[0] * parts[1] + parts[2], [first, step(outputs), outputs])
        return outputs
