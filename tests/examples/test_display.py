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
