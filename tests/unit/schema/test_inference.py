import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from martlet.models import Dataset, Schema, Tags

ROWS = 2000


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    users, items = rng.integers(100, size=ROWS), rng.integers(50, size=ROWS)
    return pd.DataFrame(
        {
            "user": users,
            "item": [f"i{item}" for item in items],
            "age": 20 + users % 40,
            "genres": [[item % 3, item % 7] for item in items],
            "price": rng.lognormal(3, 1.5, ROWS),
            "rating": rng.integers(1, 11, ROWS) / 2,
        }
    )


def infer(frame, **roles):
    return Schema.infer(frame, user_id="user", item_id="item", **roles)


@pytest.mark.parametrize(
    ("name", "values", "tag"),
    [
        ("shopId", np.arange(200), Tags.CATEGORICAL),
        ("MOVIEID", np.arange(200.0), Tags.CATEGORICAL),
        ("merchant", np.arange(200), Tags.CATEGORICAL),
        ("C1", np.arange(200) << 45, Tags.CATEGORICAL),
        ("slot", np.arange(200) % 5, Tags.CATEGORICAL),
        ("slot", np.append(np.arange(200) % 5, np.nan), Tags.CATEGORICAL),
        ("flag", np.arange(200) % 2 == 0, Tags.CATEGORICAL),
        ("colour", pd.Categorical(["red", "blue"] * 100), Tags.CATEGORICAL),
        ("band", pd.cut(np.arange(200), 4), Tags.CATEGORICAL),
        ("paid", np.arange(200), Tags.CONTINUOUS),
        ("user_age", np.arange(200) % 5, Tags.CONTINUOUS),
        ("num_items", np.arange(200) % 5, Tags.CONTINUOUS),
        ("slot", np.arange(200.0) % 5, Tags.CONTINUOUS),
        ("timestamp", 1_700_000_000_000 + np.arange(200), Tags.TIME),
        ("when", pd.date_range("2020", periods=200, tz="Asia/Tokyo"), Tags.TIME),
        ("text_vector", list(np.linspace(0, 1, 800).reshape(200, 4)), Tags.EMBEDDING),
    ],
)
def test_guesses(name, values, tag):
    assert tag in Schema.infer(pd.DataFrame({name: values})).first.tags


def test_the_user_overrules_the_guess(frame):
    schema = infer(frame, categorical="age", user=["price"], ignore=["rating"])
    assert schema.column_names == ["user", "item", "age", "genres", "price"]
    assert Tags.CATEGORICAL in schema["age"].tags and Tags.USER in schema["price"].tags


def test_columns_that_are_constant_for_an_id_go_to_its_tower(frame):
    schema = infer(frame)
    assert schema.select_by_tag(Tags.USER).column_names == ["user", "age"]
    assert schema.select_by_tag(Tags.ITEM).column_names == ["item", "genres"]
    frame.loc[ROWS - 1, "age"] = 99
    assert Tags.USER not in infer(frame)["age"].tags


def test_ids_seen_once_are_no_evidence_for_a_tower(frame):
    schema = infer(frame.assign(user=range(ROWS)))
    assert schema.select_by_tag(Tags.USER).column_names == ["user"]


def test_scaling_matches_numpy(frame):
    frame.loc[::10, "price"] = np.nan
    schema = infer(frame)
    logged = np.log1p(frame.price.dropna().to_numpy())
    assert schema["price"].properties["scaling"] == pytest.approx(
        {"log": True, "mean": logged.mean(), "std": logged.std()}
    )
    assert schema["age"].properties["scaling"] == pytest.approx(
        {"log": False, "mean": frame.age.mean(), "std": frame.age.std(ddof=0)}
    )
    counts = np.bincount(np.searchsorted(schema["price"].properties["quantiles"], frame.price.dropna()))
    assert len(counts) == 32 and np.ptp(counts) <= 1
    assert schema["price"].nullable and not schema["age"].nullable


def test_a_common_value_leaves_the_bins_to_the_rest():
    gains = np.append(np.zeros(9500), np.arange(1.0, 501))
    assert len(Schema.infer({"gain": gains}).first.properties["quantiles"]) >= 30


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(width=32, allow_infinity=False), min_size=1, max_size=80))
def test_any_numbers_scale_to_finite_values(values):
    properties = Schema.infer({"x": values}, continuous="x").first.properties
    quantiles, scaling = properties["quantiles"], properties["scaling"]
    assert len(quantiles) <= 31 and quantiles == sorted(set(quantiles))
    assert np.isfinite([*quantiles, scaling["mean"], scaling["std"]]).all() and scaling["std"] > 0


def test_cardinality_is_exact_then_close():
    ids = np.arange(300_000)
    schema = Schema.infer({"many_id": ids * 7919, "some_id": ids % 50_000})
    assert schema["some_id"].cardinality == 50_000
    assert schema["many_id"].cardinality == pytest.approx(300_000, rel=0.02)


def test_a_stream_gives_the_schema_of_its_rows(frame, monkeypatch):
    expected = infer(frame, targets="rating")
    monkeypatch.setattr("martlet.models.data.sources.CHUNK_VALUES", 1)
    table = pa.Table.from_pandas(frame)
    stream = Dataset.from_batches(lambda: (table.slice(start, 300) for start in range(0, ROWS, 300)))
    assert infer(stream, targets="rating") == expected


@pytest.mark.parametrize(
    ("labels", "roles", "tag", "classes"),
    [
        ([True, False, None], {}, Tags.BINARY, None),
        ([0.0, 1.0, np.nan], {}, Tags.BINARY, None),
        ([1, -1], {}, Tags.BINARY, [-1, 1]),
        (["Yes", "no", "yes.", "n/a"], {}, Tags.BINARY, ["no", "Yes"]),
        (["c", "a", "b"], {}, Tags.MULTI_CLASS, ["a", "b", "c"]),
        ([5, 1, 3], {}, Tags.REGRESSION, None),
        ([5, 1, 3], {"categorical": "y"}, Tags.MULTI_CLASS, [1, 3, 5]),
        ([0, 1], {"continuous": "y"}, Tags.REGRESSION, None),
    ],
)
def test_targets(labels, roles, tag, classes):
    column = Schema.infer({"y": labels}, targets=["y"], **roles).first
    assert Tags.TARGET in column.tags and tag in column.tags and not column.holds_keys
    assert column.properties.get("classes") == classes


@pytest.mark.parametrize(
    "leak",
    [
        lambda frame: frame.rating,
        lambda frame: -frame.rating + frame.price / frame.price.max() / 10,
        lambda frame: frame.rating.astype(str) + " stars",
        lambda frame: frame.price.where(frame.rating >= 4),
        lambda frame: (frame.price - frame.price.mean()).where(frame.rating >= 4, 0),
        lambda frame: [f"order {n}" if rating >= 4 else "" for n, rating in enumerate(frame.rating)],
        lambda frame: [[n] if rating >= 4 else [] for n, rating in enumerate(frame.rating)],
    ],
)
def test_a_column_that_gives_the_target_away_is_refused_unless_listed(frame, leak):
    frame = frame.assign(hint=leak(frame), liked=frame.rating >= 4).drop(columns="rating")
    with pytest.raises(ValueError, match=r"'liked' can be read off 'hint'.*ignore=\['hint'\]"):
        infer(frame, targets=["liked"])
    assert "hint" in infer(frame, targets=["liked"], item=["hint"])
    assert "hint" not in infer(frame, targets=["liked"], ignore=["hint"])


def test_a_cut_of_the_target_is_refused_but_a_second_target_is_not(frame):
    frame["liked"] = frame.rating >= 4
    with pytest.raises(ValueError, match="'rating' can be read off 'liked'"):
        infer(frame, targets=["rating"])
    assert len(infer(frame, targets=["rating", "liked"]).select_by_tag(Tags.TARGET)) == 2


def test_innocent_columns_are_not_accused(frame):
    rng = np.random.default_rng(1)
    strong = frame.assign(liked=frame.rating + rng.normal(0, 0.3, ROWS) >= 4, serial=frame.index.map(str))
    assert "rating" in infer(strong, targets="liked")
    per_user = frame.assign(churned=frame.user % 2, height=rng.random(100)[frame.user]).drop(columns="age")
    assert "height" in infer(per_user, targets="churned")
    copies = pd.concat([frame.head(4).assign(liked=lambda rows: rows.price > rows.price.median())] * 100)
    assert "price" in infer(copies, targets="liked")


def test_lists_in_step_with_the_item_list_are_sequences():
    sessions = {"item": [[1, 2], [3, 4]], "dwell": [[0.5, 1.5], [2.5, 1.0]], "tags": [["a"], ["b", "c"]]}
    schema = Schema.infer(sessions, item_id="item")
    assert schema.select_by_tag(Tags.SEQUENCE).column_names == ["item", "dwell"]
    assert Tags.CONTINUOUS in schema["dwell"].tags and all(column.is_ragged for column in schema)


@pytest.mark.parametrize(
    ("column", "roles", "message"),
    [
        ([1, 2], {"targets": "Bad"}, "no column 'Bad'. Is it 'bad'"),
        ([1, 2], {"categorical": "bad", "continuous": "bad"}, "'bad' is listed in both"),
        ([1.0, 2.5], {"user_id": "bad"}, "'bad' holds the fraction 2.5"),
        ([1.0, 2.0**53], {"user_id": "bad"}, "'bad' holds the float"),
        ([1.0, np.inf], {}, "'bad' holds an infinity"),
        (["a", "b"], {"continuous": "bad"}, "'bad' should hold numbers"),
        ([f"{n},5" for n in range(50)], {}, "'bad' holds numbers as text"),
        ([1, "a"], {}, "'bad' holds values of type int and str"),
        ([{"a": 1}], {}, "'bad' holds values of type struct"),
        ([[[1]], [[2]]], {}, "'bad' holds values of type list"),
        ([None, None], {"targets": "bad"}, "'bad' has no values"),
        (["a", "a"], {"targets": "bad"}, "'bad' needs at least two classes"),
        ([], {}, "no rows"),
    ],
)
def test_bad_input_is_named(column, roles, message):
    with pytest.raises(ValueError, match=message):
        Schema.infer({"bad": column}, **roles)


def test_times_with_a_unit_and_vectors_with_a_gap_are_no_ids():
    vectors = [np.array([np.nan if n == 0 else 1, 0, n % 2]) for n in range(200)]
    schema = Schema.infer(pd.DataFrame({"event_time_ms": 17 * 10**11 + np.arange(200), "v": vectors}))
    assert Tags.TIME in schema["event_time_ms"].tags and Tags.EMBEDDING in schema["v"].tags
