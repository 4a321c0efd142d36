import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rows import encoded

from martlet.models import ColumnSchema, Loader, Schema, sample_arrays


def read(values, *tags, **column):
    data = pa.table({"x": values}) if isinstance(values, pa.Array) else pd.DataFrame({"x": values})
    return encoded(data, Schema([ColumnSchema("x", tags, **column)]))


@pytest.mark.parametrize("schema_type", ["int32", "int64", "uint64"])
@pytest.mark.parametrize(
    "ids",
    [
        *(pd.Series([123, 0, 7], dtype=kind) for kind in ("int8", "int32", "uint64", "Int64", "float32")),
        pd.Series([123, 0, 7], dtype="category"),
        pd.Series([123, 0, 7], dtype=object),
        pd.Series([123.0, -0.0, 7.0], dtype="category"),
        pa.array([Decimal(123), Decimal(0), Decimal(7)]),
    ],
)
def test_the_same_id_is_the_same_key(ids, schema_type):
    assert read(ids, "categorical", dtype=schema_type) == {"x": [123, 0, 7]}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.none() | st.integers(-(2**63), 2**63 - 1), min_size=1), st.sampled_from([object, "Int64"]))
def test_integer_keys_are_exact_and_missing_ones_are_marked(ids, kind):
    series = pd.Series(pd.array(ids, dtype=kind))
    rows = read(series, "categorical", nullable=True)
    assert rows == {"x": [key or 0 for key in ids], "x__missing": [key is None for key in ids]}


def test_missing_ids_are_marked_although_training_had_none():
    assert read([123.0, np.nan], "categorical") == {"x": [123, 0], "x__missing": [False, True]}


def test_the_largest_unsigned_ids_survive_inference():
    frame = pd.DataFrame({"user": pd.Series([2**64 - 1, None, 5], dtype=object)})
    assert encoded(frame, Schema.infer(frame))["user"] == [2**64 - 1, 0, 5]


@pytest.mark.parametrize("kind", [object, "string", "category"])
def test_string_keys_stay_as_they_are(kind):
    ids = pd.Series(["007", None, "7", "日本"], dtype=kind)
    assert read(ids, "categorical", dtype=str) == {"x": ["007", "", "7", "日本"]}


def test_a_column_of_nothing_fits_any_type():
    assert read([np.nan], "categorical", dtype=str) == {"x": [""]}
    assert read([None], "categorical") == {"x": [0], "x__missing": [True]}
    assert read([None], "categorical", is_list=True) == {"x": [[]]}
    assert np.isnan(read([None], "continuous")["x"]).all()


def test_times_are_seconds_and_booleans_are_numbers():
    day = 86_400.0
    assert read(pd.to_datetime(["1970-01-02"]), "continuous") == {"x": [day]}
    assert read(pd.to_datetime(["1970-01-02 09:00+09:00"]), "continuous") == {"x": [day]}
    assert read([datetime.date(1970, 1, 2)], "continuous") == {"x": [day]}
    assert read(pd.to_timedelta(["1 day"]), "continuous") == {"x": [day]}
    assert read([True, False], "continuous") == read([True, False], "categorical") == {"x": [1, 0]}


def test_labels():
    np.testing.assert_equal(read([True, None, False], "target", "binary")["x"], [1, np.nan, 0])
    classes = {"classes": ["<=50K", ">50K"]}
    labels = read([">50K", " <=50k.", None, "?"], "target", "binary", properties=classes, dtype=str)
    np.testing.assert_equal(labels["x"], [1, 0, np.nan, np.nan])
    assert read([5.0, 1.0], "target", "multi_class", properties={"classes": [1, 3, 5]}) == {"x": [2, 0]}
    assert read([2**60 + 1], "target", "item_id", "categorical") == {"x": [2**60 + 1]}


def test_lists():
    assert read([[1, None, 2], None, [], [3]], "categorical", is_list=True) == {"x": [[1, 2], [], [], [3]]}
    assert read([["a", None]], "categorical", is_list=True, dtype=str) == {"x": [["a", ""]]}
    vectors = pa.array([[0, 0], [1, 2], None], pa.list_(pa.float64(), 2))[1:]
    np.testing.assert_equal(read(vectors, "embedding", dims=(None, 2))["x"], [[1, 2], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("values", "column", "message"),
    [
        ([1.5], {"tags": "categorical"}, "fraction 1.5"),
        ([2.0**53], {"tags": "categorical"}, r"2\^53"),
        (np.float32([2**24]), {"tags": "categorical"}, r"2\^24"),
        (["123"], {"tags": "categorical"}, "integers in the schema, but here strings"),
        ([7], {"tags": "categorical", "dtype": str}, "strings in the schema"),
        (np.uint64([2**63]), {"tags": "categorical"}, "does not fit"),
        ([-1], {"tags": "categorical", "dtype": "uint64"}, "does not fit"),
        ([-np.inf], {"tags": "continuous"}, "infinite"),
        ([1e300], {"tags": "continuous"}, "infinite"),
        (["cheap"], {"tags": "continuous"}, "text such as 'cheap'"),
        ([0, 2], {"tags": ["target", "binary"]}, "from 0 to 1, but it holds 2"),
        (["maybe"], {"tags": "target", "properties": {"classes": ["no", "yes"]}}, "label 'maybe'"),
        (
            [4],
            {"tags": ["target", "multi_class"], "properties": {"domain": {"max": 3}}, "dtype": int},
            "0 to 3",
        ),
        ([[1]], {"tags": "categorical"}, "holds lists"),
        ([1], {"tags": "categorical", "is_list": True}, "holds single values"),
        ([[1.0]], {"tags": "embedding", "dims": (None, 2)}, "vectors of 2"),
        ([[1, None]], {"tags": ["categorical", "sequence"], "is_list": True}, "missing integer"),
    ],
)
def test_values_that_cannot_be_matched_are_refused_by_name(values, column, message):
    loader = Loader(pd.DataFrame({"the column": values}), 1)
    with pytest.raises(ValueError, match=f"'the column' .*{message}"):
        loader.check(Schema([ColumnSchema("the column", **column)]))


def test_extra_columns_do_not_matter_and_missing_ones_are_named():
    frame = pd.DataFrame({"junk": [1, "a"], "x": [1, 2]})
    assert encoded(frame, Schema([ColumnSchema("x", "categorical")])) == {"x": [1, 2]}
    with pytest.raises(ValueError, match="no column 'price'"):
        encoded(frame, Schema([ColumnSchema("price")]))


def test_a_name_that_a_batch_needs_is_refused():
    with pytest.raises(ValueError, match="'a__values'"):
        sample_arrays(Schema([ColumnSchema("a", is_list=True), ColumnSchema("a__values")]))


def test_sample_arrays_look_like_real_batches():
    data = {
        "user": [1, None, 3],
        "hash": np.uint64([1, 2, 3]),
        "new": [True, False, True],
        "words": [["a"], [], ["b"]],
        "vector": np.full((3, 5), 0.5),
        "price": [0.5, 1.5, 2.0],
        "y": ["a", "b", "c"],
    }
    schema = Schema.infer(data, targets="y")
    real, made_up = next(Loader(data, 3).arrays(schema)), sample_arrays(schema, 3)
    assert {key: a.dtype for key, a in made_up.items()} == {key: a.dtype for key, a in real.items()}
    assert made_up["vector__offsets"].tolist() == [0, 5, 10, 15] and made_up["price"].shape == (3,)
