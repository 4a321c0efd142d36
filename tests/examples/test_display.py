"""What a notebook shows stays short, and users' text stays text."""

import pandas as pd

import martlet.models as mm

TAG = "<b>x</b>"


def test_long_cells_of_a_dataset_are_cut_short():
    shown = mm.Dataset({"history": [list(range(5000))], "review": ["word " * 5000]})._repr_html_()
    assert "[0, 1, 2" in shown and "word word" in shown and len(shown) < 2000


def test_names_and_values_are_escaped():
    data = mm.Dataset(pd.DataFrame({TAG: [TAG, "y"]}))
    model = mm.Encoder(data.schema)
    for value in (data, data.schema, model, model.tables[TAG]):
        assert "&lt;b&gt;x" in value._repr_html_() and TAG not in value._repr_html_()


def test_a_retrieval_model_shows_the_inside_of_each_tower_once():
    schema = mm.generate_data("transactions", 10).schema
    tree = repr(mm.TwoTowerModel(schema, mm.MLPBlock([7])))
    assert tree.count("Dense(7") == 2
    assert tree.count("(customer_id, dim=64") == tree.count("(article_id, dim=64") == 1
