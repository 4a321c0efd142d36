"""What the retrieval models share."""

from typing import Any

import keras

from martlet.models.blocks import L2Norm
from martlet.models.core.combinators import as_block
from martlet.models.outputs import ContrastiveOutput
from martlet.models.retrieval import Encoder, RetrievalModel
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema

_KINDS = [Tags.CATEGORICAL, Tags.CONTINUOUS, Tags.EMBEDDING, Tags.ID]
_COSINE_TEMPERATURE = 0.2


def one_column(schema: Schema, choice: Any, argument: str) -> ColumnSchema:
    """Return the column with a tag or name. Beside single ids, lists are histories and do not count."""
    found = schema.select_by_name(choice) if isinstance(choice, str) and choice in schema else None
    columns = list(found or schema.select_by_tag(choice))
    columns = [column for column in columns if not column.is_list] or columns
    if len(columns) != 1:
        raise ValueError(
            f"The model needs one column for {getattr(choice, 'name', choice)}, but has {len(columns)} among "
            f"{schema.column_names}. Pass `{argument}=` to Schema.infer."
        )
    return columns[0]


def split_features(schema: Any, item: ColumnSchema, query_tag: Any, item_tag: Any) -> tuple[Schema, Schema]:
    """Return the query's and the item's features. Histories and context belong to the query."""
    features = as_schema(schema).excluding_by_tag(Tags.TARGET).select_by_tag(_KINDS).without(item.name)
    histories = Schema(
        c for c in features if c.is_list and (Tags.SEQUENCE in c.tags or c.table_name == item.table_name)
    )
    query = features.select_by_tag(query_tag) + histories
    items = features.select_by_tag(item_tag) - histories
    query += features.select_by_tag([Tags.SESSION, Tags.CONTEXT]) - items
    if both := [name for name in query.column_names if name in items]:
        raise ValueError(f"The features {both} are tagged for both towers, but can be in only one.")
    if neither := (features - query - items).column_names:
        raise ValueError(
            f"The features {neither} belong neither to the user nor to the item, so no tower can read them. "
            "List each under `user=`, `item=` or `ignore=` in Schema.infer."
        )
    return query, items


def two_towers(
    query: Encoder,
    candidate: Encoder,
    item: ColumnSchema,
    *,
    outputs: Any,
    samplers: Any,
    similarity: str | None,
    logits_temperature: float | None,
    post: Any = None,
    **options: Any,
) -> RetrievalModel:
    """Return the model of two towers. A `similarity` of None is the cosine, unless the head is the user's."""
    if similarity not in ("cosine", "dot", None):
        raise ValueError(f"`similarity` is 'cosine' or 'dot', not {similarity!r}.")
    cosine = similarity == "cosine" or (similarity is None and outputs is None)
    if outputs is None:
        default = _COSINE_TEMPERATURE if cosine else 1.0
        temperature = default if logits_temperature is None else logits_temperature
        outputs = ContrastiveOutput(None, samplers or None, logits_temperature=temperature, schema=[item])
    else:
        outputs = own_head(outputs, samplers=samplers or None, logits_temperature=logits_temperature)
    ending = [L2Norm()] if cosine or post == "l2-norm" else []
    ending = ending if post in (None, "l2-norm") else [as_block(post), *ending]
    query, candidate = (_ended(tower, ending) for tower in (query, candidate))
    return RetrievalModel(query=query, candidate=candidate, output=outputs, **options)


def own_head(outputs: Any, **unused: Any) -> ContrastiveOutput:
    """Return the head that the user gave, and refuse the arguments that only a default head would take."""
    if given := [name for name, value in unused.items() if value is not None]:
        raise ValueError(f"{given} would have no effect beside your own head: set them on the head.")
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def _ended(tower: Encoder, layers: list[keras.Layer]) -> Encoder:
    if not layers:
        return tower
    post = layers if tower.post is None else [tower.post, *layers]
    return Encoder(*tower.blocks, pre=tower.pre, post=post if len(post) > 1 else post[0], schema=tower.schema)
