import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.rows import read_rows

from martlet.models import ColumnSchema, Dataset, Loader, Schema, Tags

ROWS, FILES = 2400, 8
SCHEMA = Schema(
    [
        ColumnSchema("row", Tags.CATEGORICAL),
        ColumnSchema("name", Tags.CATEGORICAL, dtype=str),
        ColumnSchema("bag", Tags.CATEGORICAL, is_list=True),
        ColumnSchema("rare", Tags.CATEGORICAL),
    ]
)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("martlet.models.data.sources.CHUNK_VALUES", 1)  # many windows from few rows


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    frame = pd.DataFrame(
        {
            "row": range(ROWS),
            "name": [f"n{row}" for row in range(ROWS)],
            "bag": [[row] * (row % 4) for row in range(ROWS)],
            "rare": pd.array([1] * (ROWS - 1) + [None], "Int64"),
        }
    )
    parquet, text = tmp_path_factory.mktemp("parquet"), tmp_path_factory.mktemp("csv")
    for index, rows in enumerate(np.array_split(np.arange(ROWS), FILES)):
        pq.write_table(pa.Table.from_pandas(frame.iloc[rows]), parquet / f"{index * 2}.parquet")
        frame.iloc[rows].to_csv(text / f"{index * 2}.csv", index=False)
    return {"memory": Dataset(frame), "parquet": Dataset(parquet), "csv": Dataset(text)}


def order(loader, **options):
    return read_rows(loader.arrays(SCHEMA[["row"]], **options)).get("row", [])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", ["memory", "parquet", "csv"])
def test_every_row_comes_once_and_whole(datasets, kind, shuffle):
    items = list(Loader(datasets[kind], 70, shuffle).arrays(SCHEMA, steps=3))
    assert [len(item["row"]) for item in items] == [210] * 11 + [90]
    assert all(item.keys() == items[0].keys() for item in items)
    rows = read_rows(items)
    assert sorted(rows["row"]) == list(range(ROWS))
    assert (rows["row"] != list(range(ROWS))) == shuffle
    assert rows["name"] == [f"n{row}" for row in rows["row"]]
    assert rows["bag"] == [[row] * (row % 4) for row in rows["row"]]
    assert rows["rare__missing"] == [row == ROWS - 1 for row in rows["row"]]


@pytest.mark.parametrize("kind", ["memory", "parquet", "csv"])
def test_the_order_depends_on_seed_and_epoch_alone(datasets, kind):
    loader = Loader(datasets[kind], 64)
    first = order(loader, seed=1)
    assert len({row * FILES // ROWS for row in first[:64]}) == FILES
    assert first != order(loader, seed=2) and first != order(loader, seed=1, epoch=1)
    assert first == read_rows(loader.arrays(SCHEMA, seed=1, steps=5))["row"]
    assert first == order(loader.replace(seed=1, batch_size=7), seed=2)


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    kind=st.sampled_from(["memory", "parquet"]),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    batch_size=st.sampled_from([11, 100, 1199, 3000]),
    workers=st.integers(1, 4),
    steps=st.integers(1, 5),
    skip=st.integers(0, 9),
)
def test_workers_share_each_batch(datasets, kind, shuffle, drop_last, batch_size, workers, steps, skip):
    single = Loader(datasets[kind], batch_size * workers, shuffle, drop_last=drop_last)
    expected = [item["row"].tolist() for item in single.arrays(SCHEMA)]
    shares = []
    for rank in range(workers):
        loader = single.replace(batch_size=batch_size, global_size=workers, global_rank=rank)
        assert len(loader) == len(expected)
        items = [read_rows([item])["row"] for item in loader.arrays(SCHEMA, steps=steps, skip=skip)]
        shares.append(
            [rows[i : i + batch_size] for rows in items for i in range(0, len(rows) or 1, batch_size)]
        )
    assert [[row for part in parts for row in part] for parts in zip(*shares, strict=True)] == expected[skip:]


def test_a_worker_gets_an_empty_last_batch(datasets):
    loader = Loader(datasets["memory"], 109, global_size=11, global_rank=5)
    last = list(loader.arrays(SCHEMA, steps=4))[-1]
    assert len(last["row"]) == len(last["bag__values"]) == 0 and last["bag__offsets"].tolist() == [0]


def test_rows_in_order_are_not_copied():
    ids = np.arange(1000)
    item = next(Loader(pa.table({"row": ids}), 100, shuffle=False).arrays(SCHEMA[["row"]]))
    assert np.shares_memory(item["row"], ids)


def test_the_thread_ends_with_the_iterator(datasets):
    before = set(threading.enumerate())
    items = Loader(datasets["parquet"], 8).arrays(SCHEMA)
    next(items)
    assert set(threading.enumerate()) - before
    items.close()
    assert not set(threading.enumerate()) - before


def test_an_error_in_the_thread_reaches_the_caller():
    passes = iter([True, False])

    def tables():
        yield pa.table({"row": [1]})
        if not next(passes):
            raise OSError("disk gone")

    loader = Loader(Dataset.from_batches(tables, column_names=["row"], num_rows=1), 1)
    loader.check(SCHEMA[["row"]])
    with pytest.raises(OSError, match="disk gone"):
        order(loader)


@pytest.mark.parametrize("targets", [[], ["a"], ["a", "b"]])
def test_iterating_gives_features_and_targets(targets):
    data = {"user": range(10), "tags": [["x"]] * 10, "a": [0, 1] * 5, "b": [0.5] * 10}
    loader = Loader(data, 10, schema=Schema.infer(data, targets=targets, ignore={"a", "b"} - set(targets)))
    peeked = loader.peek()[0]["user"].numpy().tolist()
    [(features, labels)] = loader
    assert features.keys() == {"user", "tags__values", "tags__offsets"}
    assert features["user"].numpy().tolist() == peeked != next(iter(loader))[0]["user"].numpy().tolist()
    if targets:
        np.testing.assert_equal((labels["a"] if "b" in targets else labels).numpy(), np.array(peeked) % 2)
    else:
        assert labels is None


@pytest.mark.parametrize(("batch_size", "workers"), [(70, 1), (109, 11)])
def test_tensors_equal_the_arrays(datasets, batch_size, workers):
    loader = Loader(
        datasets["memory"], batch_size, schema=SCHEMA, global_size=workers, global_rank=workers - 1
    )
    for (features, _), arrays in zip(
        loader.batches(2, 5, 1), loader.arrays(SCHEMA, epoch=2, seed=5, skip=1), strict=True
    ):
        arrays["name"] = np.array([name.encode() for name in arrays["name"]], object)
        np.testing.assert_equal({key: tensor.numpy() for key, tensor in features.items()}, arrays)


def test_long_columns_of_repeated_strings(monkeypatch):
    monkeypatch.setattr("martlet.models.data.sources.CHUNK_VALUES", 2**21)
    rows = range(70_000)
    data = {
        "row": rows,
        "name": [f"n{row % 9}" for row in rows],
        "tags": [["a", str(row % 3)] for row in rows],
    }
    schema = SCHEMA[["row", "name"]] + ColumnSchema("tags", Tags.CATEGORICAL, dtype=str, is_list=True)
    read = read_rows(Loader(data, 4096).arrays(schema))
    assert sorted(read["row"]) == list(rows)
    assert all(read[name] == [data[name][row] for row in read["row"]] for name in ("name", "tags"))


def test_transforms_apply_in_order():
    loader = Loader({"user": [1, 2]}, 2, shuffle=False, transforms=[lambda x, _: (x, x["user"] + 1)])
    assert loader.map(lambda x, y: (x, y * 10)).peek()[1].numpy().tolist() == [20, 30]
    assert loader.peek()[1].numpy().tolist() == [2, 3]


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"global_size": 2},
        {"global_rank": 1},
        {"seed": -1},
        {"shufle": 1},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        Loader({"row": [1]}, **{"batch_size": 1, **arguments})


def test_no_rows_is_an_error():
    with pytest.raises(ValueError, match="no rows"):
        Loader({"row": []}, 1).check(SCHEMA[["row"]])
