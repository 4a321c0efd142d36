"""One batch to try blocks on."""

from typing import Any

import tensorflow as tf

from martlet.models.core import features as batch_features
from martlet.models.data import Loader


def sample_batch(
    dataset_or_loader: Any,
    batch_size: int | None = None,
    shuffle: bool = False,
    include_targets: bool = True,
    prepare_features: bool = True,
) -> Any:
    """Return one batch of tensors, as `(features, targets)` or the features alone.

    Args:
        dataset_or_loader: A `Loader`, or anything that `Dataset` takes.
        batch_size: The number of rows. A loader brings its own.
        shuffle: Draw the rows at random. A loader brings its own order.
        include_targets: Whether to return the targets too.
        prepare_features: Whether lists are ragged tensors, rather than values and offsets.

    >>> InputBlock(schema)(sample_batch(train, 4, include_targets=False)).shape
    """
    if isinstance(dataset_or_loader, Loader):
        loader = dataset_or_loader
        if shuffle or batch_size not in (None, loader.batch_size):
            raise ValueError("A Loader brings its own `batch_size` and `shuffle`: set them there.")
    elif batch_size is None:
        raise ValueError("sample_batch needs a `batch_size`, unless it is given a Loader.")
    else:
        loader = Loader(dataset_or_loader, batch_size, shuffle=shuffle)
    features, targets = tf.nest.map_structure(
        lambda value: value if value is None or tf.is_tensor(value) else tf.convert_to_tensor(value),
        tuple(loader.peek()[:2]),
    )
    if prepare_features:
        features = batch_features.prepare_features(features)
    return (features, targets) if include_targets else features
