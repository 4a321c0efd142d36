"""Splits, sequences and catalogues, against pandas."""

import math

import numpy as np
import pandas as pd
import pytest
from support.rows import encoded

from martlet.models import Dataset, Schema, Tags, to_sequences, unique_by_tag

ROWS = 3000


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("martlet.models.data.sources.CHUNK_VALUES", 1)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    users, items = rng.zipf(1.5, ROWS) % 200, rng.integers(40, size=ROWS)
    return pd.DataFrame(
        {
            "row": range(ROWS),
            "user": [f"u{user}" for user in users],
            "item": items,
            "age": users % 50,
            "genres": [[item, item + 1] for item in items],
            "time": pd.Timestamp("2024") + pd.to_timedelta(rng.integers(300, size=ROWS), "D"),
        }
    )


@pytest.fixture(params=["memory", "files"])
def data(request, frame, tmp_path):
    if request.param == "memory":
        return Dataset(frame)
    Dataset(frame).to_parquet(tmp_path / "rows")
    return Dataset(tmp_path / "rows")


def held_out(data, *size, **options):
    train, test = (part.compute().row.tolist() for part in data.split(*size, **options))
    assert train == sorted(set(range(ROWS)) - set(test)) and test == sorted(test)
    return test


def test_split_at_random(data):
    rows = held_out(data)
    assert len(rows) == 600 and np.mean(rows) == pytest.approx(ROWS / 2, rel=0.1)
    assert rows == held_out(data, 600, seed=0) != held_out(data, seed=1)


def test_split_by_position(data, frame):
    assert held_out(data, 10, shuffle=False) == list(range(ROWS - 10, ROWS))
    assert held_out(data, 1, by="item", shuffle=False) == sorted(frame.groupby("item").row.max())


def test_split_by_time(data, frame):
    assert held_out(data, 0.1, order="time") == sorted(frame.sort_values(["time", "row"]).row[-300:])
    assert held_out(data, order="time", at="2024-09-01") == frame.row[frame.time >= "2024-09-01"].tolist()
    assert held_out(data, order="age", at=40) == frame.row[frame.age >= 40].tolist()


@pytest.mark.parametrize("size", [1, 3, 0.25])
def test_split_by_each_users_last_rows(data, frame, size):
    expected = []
    for _, rows in frame.sort_values(["time", "row"]).groupby("user").row:
        count = min(size if size >= 1 else math.ceil(size * len(rows)), len(rows) - 1)
        expected += rows.tolist()[len(rows) - count :]
    assert held_out(data, size, by="user", order="time") == sorted(expected)
    at_random = held_out(data, size, by="user")
    assert at_random != sorted(expected) and sorted(frame.user[at_random]) == sorted(frame.user[expected])


def test_a_split_keeps_the_schema_and_splits_again(data):
    data.schema = Schema.infer(data, categorical="row")
    train, valid = data.split(0.5)[0].split(500, order="time")
    assert train.schema == data.schema and (len(train), len(valid)) == (1000, 500)
    assert encoded(valid, valid.schema)["row"] == valid.compute().row.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 1.5}, "size"),
        ({"size": ROWS}, "one side empty"),
        ({"order": "user"}, "'user' must hold numbers or times"),
        ({"by": "genres"}, "'genres'"),
        ({"at": 3}, "at= needs order="),
        ({"order": "time", "at": 3}, "cannot be compared"),
        ({"order": "time", "seed": 1}, "seed="),
    ],
)
def test_bad_splits(frame, options, message):
    with pytest.raises(ValueError, match=message):
        Dataset(frame).split(**options)


@pytest.mark.parametrize(("longest", "shortest"), [(None, 1), (3, 2)])
def test_sequences(data, frame, longest, shortest):
    sessions = to_sequences(data, "user", "time", max_length=longest, min_length=shortest, context=["age"])
    assert sessions.column_names == ["user", "age", "row", "item", "time"]
    groups = frame.sort_values(["time", "row"]).groupby("user")
    expected = [
        {"user": user, "age": rows.age.iloc[0], "item": rows["item"].tolist()[-(longest or ROWS) :]}
        for user, rows in groups
        if len(rows) >= shortest
    ]
    assert sessions.to_arrow(["user", "age", "item"]).to_pylist() == expected


def test_sequences_take_context_from_the_schema_and_skip_events_without_a_user(frame):
    frame.loc[frame.user == "u1", "user"] = None
    data = Dataset(frame, Schema.infer(frame, user_id="user", item_id="item"))
    sessions = to_sequences(data, by="user", columns=["item"])
    assert sessions.column_names == ["user", "age", "item"] and len(sessions) == frame.user.nunique()
    with pytest.raises(ValueError, match="'genres' holds lists"):
        to_sequences(data, by="user", columns=["genres"])


def test_catalogue(data, frame):
    schema = Schema.infer(data, user_id="user", item_id="item", item=["row"])
    items = unique_by_tag(data, Tags.ITEM, Tags.ITEM_ID, schema=schema)
    assert items.schema == schema[["row", "item", "genres"]]
    expected = frame.drop_duplicates("item", keep="last").sort_values("item")
    assert items.to_arrow().to_pydict() == expected[items.column_names].to_dict("list")
    with pytest.raises(ValueError, match="schema="):
        unique_by_tag(data, Tags.ITEM)
