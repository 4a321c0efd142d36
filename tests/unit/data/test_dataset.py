import pickle
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.rows import encoded, real_data

from martlet.models import ColumnSchema, Dataset, Loader, Schema, Tags, generate_data

IDS = Schema([ColumnSchema("id", Tags.CATEGORICAL)])


def write(folder, *tables):
    folder.mkdir(parents=True, exist_ok=True)
    for index, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{index}.parquet")
    return folder


def test_the_schema_is_inferred_only_when_read():
    data = Dataset(pd.DataFrame({"id": [1, 2], "junk": [1, "a"]}))
    assert (data.num_rows, data.column_names, data.has_schema) == (2, ["id", "junk"], False)
    with pytest.raises(ValueError, match="junk"):
        _ = data.schema
    data.schema = IDS
    assert Dataset(data).schema == IDS and data.to_ddf().compute()["junk"].tolist() == [1, "a"]


def test_a_named_index_is_a_column():
    assert encoded(pd.DataFrame({"id": [5, 6], 0: [1, 2]}).set_index("id"), IDS) == {"id": [5, 6]}


def test_large_ids_beside_missing_ones_come_back_exact():
    assert Dataset(pa.table({"id": [2**60 + 1, None]})).compute()["id"][0] == 2**60 + 1


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (np.zeros((2, 2)), {}, TypeError, "ndarray"),
        ({"id": 1}, {}, TypeError, "'id'"),
        ({"id": [1]}, {"sep": ";"}, TypeError, "sep"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, ValueError, "several columns named 'a'"),
        ("no/such/file.csv", {}, FileNotFoundError, "no/such/file.csv"),
    ],
)
def test_bad_sources(source, options, error, message):
    with pytest.raises(error, match=message):
        Dataset(source, **options)


def test_files_are_found_in_natural_order(tmp_path):
    folder = write(tmp_path / "odd [name]", *({"id": [index]} for index in range(12)))
    (folder / "_SUCCESS").touch()
    (folder / "README.md").write_text("not data")
    assert Dataset(folder).to_arrow()["id"].to_pylist() == list(range(12))
    assert Dataset(f"{tmp_path}/*/1*.parquet").to_arrow()["id"].to_pylist() == [1, 10, 11]
    assert Dataset([folder / "3.parquet", folder / "2.parquet"]).head(1)["id"].tolist() == [3]
    assert [len(table) for table in Dataset(folder).batches(5)] == [5, 5, 2]


def test_files_may_differ_in_width_order_and_extra_columns(tmp_path):
    write(
        tmp_path,
        {"id": np.int32([1]), "x": [0]},
        {
            "x": [0],
            "y": [0],
            "id": [
                2.0,
            ],
        },
        {"x": [0], "id": [None]},
    )
    assert encoded(tmp_path, IDS) == {"id": [1, 2, 0], "id__missing": [False, False, True]}
    with pytest.raises(ValueError, match=r"'y' is in some of the files, but not in .*0\.parquet"):
        Dataset(tmp_path).compute()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"id": ["2"]}, "'id' has types.*1.parquet"),
        ({"id": [2.5]}, "'id' holds the fraction"),
        ({"x": [1]}, "'id'"),
    ],
)
def test_the_check_covers_the_last_file(tmp_path, last, message):
    with pytest.raises(ValueError, match=message):
        Loader(write(tmp_path, {"id": [1]}, last), 1).check(IDS)


def test_large_ids_are_not_rounded_to_suit_a_file_of_floats(tmp_path):
    with pytest.raises(ValueError, match="'id'"):
        encoded(write(tmp_path, {"id": [2**60 + 1]}, {"id": [2.0]}), IDS)


def test_partition_folders_are_columns(tmp_path):
    write(tmp_path / "id=10" / "city=S%C3%A3o", {"x": [1, 2]})
    write(tmp_path / "id=9" / "city=007", {"x": [3]})
    assert Dataset(tmp_path).to_arrow().to_pydict() == {
        "x": [3, 1, 2],
        "id": [9, 10, 10],
        "city": ["007", "São", "São"],
    }
    assert encoded(tmp_path, IDS) == {"id": [9, 10, 10]}


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), (b"PAR1 cut off", "cannot be read")])
def test_a_bad_file_is_named(tmp_path, content, message):
    (write(tmp_path, {"id": [1]}) / "bad.parquet").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.parquet {message}"):
        Dataset(tmp_path)


def test_a_file_that_changes_is_noticed(tmp_path):
    data = Dataset(write(tmp_path, {"id": [1]}))
    write(tmp_path, {"id": [1, 2, 3]})
    with pytest.raises(ValueError, match="has changed"):
        data.compute()


def test_parquet_round_trip_keeps_rows_and_schema(tmp_path):
    rows = {
        'a "b"/c.d': ["007", None],
        "用户 id": np.uint64([2**63, 1]),
        "new": [True, False],
        "tags": [["x"], ["y"]],
        "price": [1.5, None],
        "liked": ["no", "yes"],
    }
    data = Dataset(rows, Schema.infer(rows, targets="liked"))
    data.to_parquet(tmp_path / "out")
    back = Dataset(tmp_path / "out")
    assert back.has_schema and back.schema == data.schema
    np.testing.assert_equal(encoded(back, back.schema), encoded(data, data.schema))


def test_writing_replaces_an_earlier_output_only_when_complete(tmp_path, monkeypatch):
    monkeypatch.setattr("martlet.models.data.sources.CHUNK_VALUES", 1)
    out = tmp_path / "out"
    Dataset({"id": range(5000)}).to_parquet(out)
    assert len(list(out.glob("*.parquet"))) == 2

    def failing():
        yield pa.table({"id": range(1000)})
        raise OSError("disk gone")

    with pytest.raises(OSError, match="disk gone"):
        Dataset.from_batches(failing).to_parquet(out)
    assert Dataset(out).to_arrow()["id"].to_pylist() == list(range(5000))
    Dataset({"id": [7]}).to_parquet(out)
    assert Dataset(out).num_rows == 1 and list(tmp_path.iterdir()) == [out]
    (out / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        Dataset({"id": [8]}).to_parquet(out)


def test_a_single_file_can_be_written_even_with_no_rows(tmp_path):
    Dataset(pa.table({"id": [1]})[:0]).to_parquet(tmp_path / "one.parquet")
    assert pq.read_table(tmp_path / "one.parquet").schema == pa.schema({"id": pa.int64()})


def test_a_lazy_dataset_makes_only_what_is_asked_for():
    made = []

    def tables():
        for start in range(0, 100, 10):
            made.append(start)
            yield pa.table({"id": range(start, start + 10)})

    data = Dataset.from_batches(tables, column_names=["id"], num_rows=100)
    assert len(data) == 100 and repr(data) and not made
    assert data.head(12)["id"].tolist() == list(range(12)) and made == [0, 10]


def test_fingerprints_follow_the_data(tmp_path):
    first, same, other = (generate_data("music-streaming", 300, seed=seed) for seed in (0, 0, 1))
    assert first.fingerprint() == same.fingerprint() != other.fingerprint()
    assert Dataset(first.compute()).fingerprint() != Dataset(first.compute()[::-1]).fingerprint()
    first.to_parquet(tmp_path / "first")
    other.to_parquet(tmp_path / "other")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    first, same, other = (Dataset(tmp_path / name) for name in ("first", "copy", "other"))
    assert first.fingerprint() == same.fingerprint() != other.fingerprint()
    assert first.split(seed=1)[0].fingerprint() != first.split(seed=2)[0].fingerprint()


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_datasets_of_files_pickle(tmp_path, name):
    getattr(pd.DataFrame({"id": [1, 2]}), f"to_{name[5:]}")(tmp_path / name)
    data = Dataset(tmp_path / name)
    assert encoded(data, IDS) == encoded(pickle.loads(pickle.dumps(data)), IDS) == {"id": [1, 2]}


@pytest.mark.parametrize("removed", ["schema.pbtxt", ".merlin"])
def test_a_folder_written_by_merlin(tmp_path, removed):
    shutil.copytree(
        real_data("merlin-core/parquet"), tmp_path / "rows", ignore=shutil.ignore_patterns(removed)
    )
    data = Dataset(tmp_path / "rows")
    assert data.schema.select_by_tag(Tags.TARGET).column_names == ["click", "rating"]
    expected = pd.concat(pd.read_parquet(path) for path in sorted((tmp_path / "rows").glob("*.parquet")))
    assert encoded(data, data.schema)["item_history"] == [list(row) for row in expected.item_history]


def test_display_escapes_text():
    html = Dataset({"<i>": ["<b>"]})._repr_html_()
    assert "1 rows" in html and "&lt;i&gt;" in html and "&lt;b&gt;" in html and "<b>" not in html


def test_python_lists_hold_unsigned_ids():
    lists = [[2**64 - 1, 3], [], [2**63]]
    assert Dataset(pd.DataFrame({"ids": lists})).to_arrow()["ids"].to_pylist() == lists
