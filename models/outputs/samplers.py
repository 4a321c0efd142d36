"""Where a contrastive head's negatives come from."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.models.blocks.mlp import check_count
from martlet.models.core import Block
from martlet.models.core.config import register
from martlet.models.outputs.catalogue import Snapshot


@register
class InBatchSampler(Block):
    """`"in-batch"`: the other rows' items. They cost nothing to encode, and come by popularity."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.built = True


@register
class PopularitySampler(Block):
    """`"popularity"`: draws items for each batch, with chances in proportion to `count ** exponent`.

    The counts are those of the target column in the rows that `fit` was given.

    Args:
        num_sampled: The number of draws, which all rows of the batch share.
        exponent: 1 follows popularity, and 0 ignores it.
        min_id, max_id: Draw only integer ids in this range.
    """

    def __init__(
        self,
        num_sampled: int = 256,
        exponent: float = 1.0,
        *,
        min_id: int | None = None,
        max_id: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 <= exponent <= 2:
            raise ValueError(f"`exponent` lies from 0 to 2, not {exponent!r}.")
        self.num_sampled = check_count("num_sampled", num_sampled)
        self.exponent, self.min_id, self.max_id = float(exponent), min_id, max_id
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.built = True

    def randomness(self) -> tf.Tensor:
        """Return a number from 0 to 1 for each draw, fine enough to reach each of a billion items."""
        return keras.random.uniform((self.num_sampled,), dtype="float64", seed=self.seed_generator)

    def choose(self, counts: Snapshot, randomness: np.ndarray) -> tuple[np.ndarray, float]:
        """Return positions among the counted ids, and the sum of the weights that they were drawn by."""
        law = (self.exponent, self.min_id, self.max_id)
        if law not in counts.derived:
            counts.derived[law] = np.cumsum(self._weights(counts))
        ends = counts.derived[law]
        return np.searchsorted(ends, randomness * ends[-1], side="right").clip(max=len(ends) - 1), ends[-1]

    def _weights(self, counts: Snapshot) -> np.ndarray:
        weights = counts.rows[:, 0].astype(float) ** self.exponent
        if counts.keys.dtype == object and (self.min_id or self.max_id is not None):
            raise ValueError("`min_id` and `max_id` cannot be compared with ids that are strings.")
        if counts.keys.dtype != object:
            weights *= True if self.min_id is None else counts.keys >= self.min_id
            weights *= True if self.max_id is None else counts.keys <= self.max_id
        if not weights.any():
            raise ValueError(f"No item to sample has an id from {self.min_id} to {self.max_id}.")
        return weights


@register
class UniformSampler(PopularitySampler):
    """`"uniform"`: draws `num_sampled` items for each batch, all equally likely."""

    def __init__(self, num_sampled: int = 256, **kwargs: Any) -> None:
        super().__init__(num_sampled, 0.0, **kwargs)


InBatchSamplerV2 = InBatchSampler


def PopularityBasedSampler(
    max_id: int | None = None,
    min_id: int | None = None,
    max_num_samples: int = 10,
    unique: bool = True,
    seed: int | None = None,
) -> PopularitySampler:
    """Merlin's name for `PopularitySampler`. Ids need not be in order of frequency."""
    if not unique:
        raise ValueError("`unique=False` is not supported: an item drawn twice is always scored once.")
    return PopularitySampler(max_num_samples, min_id=min_id, max_id=max_id, seed=seed)


PopularityBasedSamplerV2 = PopularityBasedSampler

_BY_NAME: dict[str, type[Block]] = {
    "in-batch": InBatchSampler,
    "popularity": PopularitySampler,
    "uniform": UniformSampler,
}


def as_samplers(samplers: Any) -> tuple[Block, ...]:
    """Return samplers for one or a list of samplers or names."""
    given = list(samplers) if isinstance(samplers, list | tuple) else [samplers]
    made = [_BY_NAME[item]() if isinstance(item, str) and item in _BY_NAME else item for item in given]
    if not made or not all(isinstance(item, InBatchSampler | PopularitySampler) for item in made):
        raise ValueError(
            f"`negative_samplers` takes samplers or the names {list(_BY_NAME)}, not {samplers!r}."
        )
    return tuple(made)
