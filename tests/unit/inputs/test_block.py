"""How an input block is told its columns and pretrained vectors."""

import pandas as pd
import pytest

import martlet.models as mm

SCHEMA = mm.Schema.infer({"user": ["a", "b"], "shop": ["c", "d"], "tag": ["e", "f"], "x": [0.5, 1.5]})


def test_columns_are_chosen_by_name():
    block = mm.InputBlock(SCHEMA, categorical=["user", "shop"], continuous="x")
    assert sorted(block.input_schema.column_names) == ["shop", "user", "x"]


@pytest.mark.parametrize(
    "options,message",
    [
        ({"categorical": ["shpo"]}, "no column or tag"),
        ({"categorical": ["x"]}, "does not make"),
        ({"continuous": mm.Continuous(SCHEMA), "bin_dim": 4}, "`bin_dim` has no effect"),
    ],
)
def test_what_would_be_left_out_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mm.InputBlock(SCHEMA, **options)


def test_pretrained_vectors_come_by_key_and_not_with_an_id_column():
    embeddings = mm.Embeddings(SCHEMA, embeddings_initializer={"shop": {"c": [1, 2]}})
    assert embeddings["shop"].table.lookup(["c"]).tolist() == [[1, 2]]
    ids = mm.Schema.infer({"item": [7, 8]}, item_id="item")
    with pytest.raises(ValueError, match="set_index"):
        mm.Embeddings(ids, embeddings_initializer={"item": pd.DataFrame({"item": [7, 8], "a": [1.0, 2.0]})})
