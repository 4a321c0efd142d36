"""Each model against its paper's formula, with weights set by hand."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ranking import (
    batch,
    category,
    dense,
    fill,
    inside,
    number,
    randomize,
    relu_mlp,
    sigmoid,
    target,
)

import martlet.models as mm

SCHEMA = mm.Schema(
    [
        category("item", str, tags=["item_id"]),
        category("user", tags=["user_id"], properties={"domain": {"min": 0, "max": 10**6}}),
        number("price"),
        target("click"),
    ]
)
COLUMNS = {"item": ["a", "b", "a"], "user": [10**6, 2, 3], "price": [0.5, -1.0, 2.0]}
PRICE = np.array(COLUMNS["price"])[:, None]


def by_hand(model):
    """Set all weights. Returns the predictions, each table's rows for the batch, and the head's unit."""
    model(batch(**COLUMNS))
    randomize(model)
    rows = {}
    for seed, table in enumerate(inside(model, mm.EmbeddingTable)):
        ids = COLUMNS[table.col_schema.name]
        vectors = fill(table, sorted(set(ids)), seed)
        rows[table.table.name] = np.stack([vectors[key] for key in ids])
    return model(batch(**COLUMNS)), rows, inside(model, mm.BinaryOutput)[0].dense


def dots(*vectors):
    return np.stack([(a * b).sum(1) for a, b in itertools.combinations(vectors, 2)], 1)


def test_dlrm():
    bottom, top = mm.MLPBlock([5, 4]), mm.MLPBlock([6, 3])
    predictions, rows, head = by_hand(
        mm.DLRMModel(SCHEMA, embedding_dim=4, bottom_block=bottom, top_block=top)
    )
    numbers = relu_mlp(bottom, PRICE)
    hidden = relu_mlp(top, np.hstack([numbers, dots(numbers, rows["item"], rows["user"])]))
    assert_allclose(predictions, sigmoid(dense(head, hidden)), atol=1e-6)


def test_wide_and_deep():
    deep = mm.MLPBlock([6, 3])
    model = mm.WideAndDeepModel(SCHEMA, deep)
    predictions, rows, head = by_hand(model)
    wide = rows["wide/item"] + rows["wide/user"] + dense(inside(model, mm.LinearBlock)[0].slopes, PRICE)
    hidden = relu_mlp(deep, np.hstack([rows["item"], rows["user"], PRICE]))
    assert_allclose(predictions, sigmoid(wide + dense(head, hidden)), atol=1e-6)


def test_the_wide_side_alone_is_logistic_regression():
    predictions, rows, head = by_hand(mm.WideAndDeepModel(SCHEMA, None, wide_schema=SCHEMA.without("price")))
    assert_allclose(
        predictions, sigmoid(rows["wide/item"] + rows["wide/user"] + head.bias.numpy()), atol=1e-6
    )


@pytest.mark.parametrize(("stacked", "rank"), [(True, None), (False, None), (True, 2)])
def test_dcn(stacked, rank):
    deep = mm.MLPBlock([6, 3])
    model = mm.DCNModel(SCHEMA, 2, deep, stacked, low_rank_dim=rank)
    predictions, rows, head = by_hand(model)
    x = first = np.hstack([rows["item"], rows["user"], PRICE])
    for step in inside(model, mm.CrossBlock)[0].steps:
        x = first * dense(step.dense, dense(step.down, x) if rank else x) + x
    hidden = relu_mlp(deep, x) if stacked else np.hstack([x, relu_mlp(deep, first)])
    assert_allclose(predictions, sigmoid(dense(head, hidden)), atol=1e-5)


def test_deepfm():
    deep = mm.MLPBlock([6, 3])
    model = mm.DeepFMModel(SCHEMA, 4, deep)
    predictions, rows, head = by_hand(model)
    fields = [rows["item"], rows["user"], PRICE * inside(model, mm.ContinuousEmbeddings)[0].vectors.numpy()]
    first_order = (
        rows["wide/item"] + rows["wide/user"] + dense(inside(model, mm.LinearBlock)[0].slopes, PRICE)
    )
    logit = first_order + dots(*fields).sum(1, keepdims=True) + dense(head, relu_mlp(deep, np.hstack(fields)))
    assert_allclose(predictions, sigmoid(logit), atol=1e-6)


@pytest.mark.parametrize("aggregation", [None, "stack"])
def test_a_factorization_machine_on_given_embeddings(aggregation):
    ids = SCHEMA.without("price")
    block = mm.FMBlock(ids, mm.Embeddings(ids, 3, aggregation=aggregation))
    predictions, rows, head = by_hand(mm.Model(block, mm.BinaryOutput("click")))
    logit = rows["wide/item"] + rows["wide/user"] + dots(rows["item"], rows["user"])
    assert_allclose(predictions, sigmoid(dense(head, logit)), atol=1e-6)


def test_ncf():
    mlp = mm.MLPBlock([6, 3])
    model = mm.benchmark.NCFModel(SCHEMA, 4, mlp)
    predictions, rows, head = by_hand(model)
    hidden = [
        rows["mf/item"] * rows["mf/user"],
        relu_mlp(mlp, np.hstack([rows["mlp/item"], rows["mlp/user"]])),
    ]
    assert_allclose(predictions, sigmoid(dense(head, np.hstack(hidden))), atol=1e-6)
    assert sorted(model.input_schema.column_names) == ["item", "user"]


def test_numbers_in_a_given_wide_block_get_slopes():
    wide = mm.InputBlock(SCHEMA, categorical=mm.CategoryEncoding(SCHEMA))
    model = mm.WideAndDeepModel(SCHEMA, None, wide_input_block=wide)
    predictions, rows, head = by_hand(model)
    logit = rows["wide/item"] + rows["wide/user"] + dense(inside(model, mm.LinearBlock)[0].slopes, PRICE)
    assert_allclose(predictions, sigmoid(logit + head.bias.numpy()), atol=1e-6)
