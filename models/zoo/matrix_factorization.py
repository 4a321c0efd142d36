"""A vector for each user and each item."""

from typing import Any

from martlet.models.inputs import Embeddings
from martlet.models.retrieval import Encoder, RetrievalModel
from martlet.models.schema import Schema, Tags, as_schema
from martlet.models.zoo.towers import one_column, two_towers

_OLDER_NAMES = {
    "item_id_tag": "candidate_id_tag",
    "embeddings_l2_reg": "embeddings_l2_batch_regularization",
    "samplers": "negative_samplers",
    "prediction_tasks": "outputs",
}


def MatrixFactorizationModelV2(
    schema: Any,
    dim: int = 64,
    query_id_tag: Any = Tags.USER_ID,
    candidate_id_tag: Any = Tags.ITEM_ID,
    embeddings_initializers: Any = None,
    embeddings_l2_batch_regularization: float = 0.0,
    post: Any = None,
    outputs: Any = None,
    negative_samplers: Any = None,
    logits_temperature: float | None = None,
    *,
    similarity: str | None = None,
    positives: Any = None,
    **table_options: Any,
) -> RetrievalModel:
    """Two towers that are only tables. Of the schema's features, only the two ids are read.

    With `similarity="dot"`, uniform negatives and the loss "bpr", it is the BPR-MF of Rendle et al. 2009.

    Args:
        dim: The width of the vectors.
        query_id_tag, candidate_id_tag: The tags or names of the ids.
        embeddings_initializers: One initializer, or a dict by column.
        embeddings_l2_batch_regularization: The tables' `l2_batch_regularization_factor`.
        outputs: A `ContrastiveOutput` of your own.
        **table_options: Options of `Embeddings`, such as `optimizer`.

    `two_towers_from_schema` describes the other arguments.

    >>> model = MatrixFactorizationModel(schema, dim=64)
    """
    schema = as_schema(schema)
    user, item = one_column(schema, query_id_tag, "user_id"), one_column(schema, candidate_id_tag, "item_id")
    if lists := [column.name for column in (user, item) if column.is_list]:
        raise ValueError(f"Matrix factorization needs one id a row, but {lists[0]!r} holds lists.")
    ids = Schema(column.without_tags(Tags.TARGET) for column in (user, item))
    tables = Embeddings(
        ids,
        dim,
        embeddings_initializer=embeddings_initializers,
        l2_batch_regularization_factor=embeddings_l2_batch_regularization,
        **table_options,
    )
    query, candidate = (Encoder(Embeddings([column], tables=tables, aggregation="concat")) for column in ids)
    return two_towers(
        query,
        candidate,
        item,
        outputs=outputs,
        samplers=negative_samplers,
        similarity=similarity,
        logits_temperature=logits_temperature,
        post=post,
        schema=schema,
        positives=positives,
    )


def MatrixFactorizationModel(*args: Any, **kwargs: Any) -> RetrievalModel:
    """See `MatrixFactorizationModelV2`. This also takes the keywords of Merlin's older model."""
    renamed = {_OLDER_NAMES.get(name, name): value for name, value in kwargs.items()}
    if len(renamed) < len(kwargs):
        raise TypeError(f"An argument is given under both of its names, among {list(kwargs)}.")
    return MatrixFactorizationModelV2(*args, **renamed)
