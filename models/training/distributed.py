"""What a `Model` does on several workers, so that they act as one with all their batches joined."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from martlet.embeddings import workers
from martlet.embeddings.state.model_state import model_variables
from martlet.models.core import walk
from martlet.models.data import Loader
from martlet.models.outputs.catalogue import SortedRows

if TYPE_CHECKING:
    from martlet.models.training.model import Model


def synchronize(model: "Model") -> None:
    """Give every worker the first one's weights, optimizer state and place in the data."""
    if workers.size() == 1:
        return
    if any(schema != model.input_schema for schema in workers.gather(model.input_schema)):
        raise ValueError(
            "The workers' schemas differ. Infer the schema from the same data on each, or load it."
        )
    workers.broadcast([*model_variables(model), *(model.optimizer.variables if model.compiled else ())])


def gather_catalogues(model: "Model", training: bool) -> None:
    """Fetch the tables that steps read whole. Waiting for the others inside a step could stall it."""
    for layer in walk(model) if workers.size() > 1 else ():
        if isinstance(layer, SortedRows) and (not training or hasattr(layer.layer, "never_learns")):
            layer.snapshot()


def share_out(loader: Loader, purpose: str) -> tuple[Loader, bool]:
    """This worker's loader, and whether all workers are sure to get as many batches.

    Workers with the same data each take a share of every batch, but each predicts all rows.
    Workers with different data read their own.
    """
    if workers.size() == 1:
        return loader, True
    options = loader.batch_size, loader.shuffle, loader.seed, loader.drop_last, loader.global_size
    prints, all_options, ranks = zip(
        *workers.gather((loader.dataset.fingerprint(), options, loader.global_rank)), strict=True
    )
    if any(other != prints[0] for other in prints):
        return loader, False
    if len(set(all_options)) > 1:
        raise ValueError("Workers that share data need the same batch_size, shuffle, seed and drop_last.")
    if loader.global_size > 1 and (loader.global_size != workers.size() or len(set(ranks)) < len(ranks)):
        raise ValueError(
            f"global_size and global_rank do not fit the {workers.size()} workers: leave them out."
        )
    if purpose == "predict" or loader.global_size > 1:
        return loader, True
    return loader.replace(global_size=workers.size(), global_rank=workers.rank()), True


def shares(counts: tf.Tensor) -> tf.Tensor:
    """Weights on this worker's means that make the mean over workers that of all their rows."""
    (totals,) = workers.add_up([counts], "rows")
    return tf.stop_gradient(tf.where(totals > 0, counts * workers.size() / tf.maximum(totals, 1e-30), 1.0))


def average(
    share: tf.Tensor, loss: tf.Tensor, pairs: Sequence[tuple[Any, keras.Variable]], statistics: Sequence[Any]
) -> tuple[tf.Tensor, list[tuple[Any, keras.Variable]]]:
    """The loss and dense gradients of all workers' rows. Moving statistics are averaged in place."""
    values = [loss, *(g for g, _ in pairs), *(v.value * tf.cast(share, v.dtype) for v in statistics)]
    # An idle worker's values count for nothing, even if they are not finite.
    values = [
        tf.where(share > 0, value, tf.zeros((), value.dtype)) for value in map(tf.convert_to_tensor, values)
    ]
    loss, *means = (total / workers.size() for total in workers.add_up(values, "gradients"))
    for statistic, mean in zip(statistics, means[len(pairs) :], strict=True):
        statistic.assign(mean)
    return loss, [(mean, variable) for mean, (_, variable) in zip(means, pairs, strict=False)]


@contextlib.contextmanager
def combined(model: "Model") -> Iterator[None]:
    """Within the block, the model's logs are those of all workers."""
    if workers.size() == 1:
        yield
        return
    variables = model.log_variables
    own = [variable.numpy() for variable in variables]
    try:
        for variable, value in zip(variables, workers.combine(variables), strict=True):
            variable.assign(value)
        yield
    finally:
        for variable, value in zip(variables, own, strict=True):
            variable.assign(value)


def spread_logs(variables: Sequence[Any]) -> None:
    """Every worker has loaded the combined state of the logs. Leave the sums to the first."""
    for variable in variables:
        if workers.rank() and workers.is_summed(variable):
            variable.assign(tf.zeros(variable.shape, variable.dtype))
