import csv
import datetime
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.rows import encoded, real_data

from martlet.models import ColumnSchema, Dataset, Schema, Tags

CLEAN = "user,film,rating,day\n1,007,4.5,2024-01-13\n2,012,3.0,2024-02-01\n3,007,1.5,2024-03-02\n"
EXPECTED = {
    "user": [1, 2, 3],
    "film": ["007", "012", "007"],
    "rating": [4.5, 3.0, 1.5],
    "day": [datetime.datetime(2024, *day) for day in ((1, 13), (2, 1), (3, 2))],
}
HEADER, BODY = CLEAN.split("\n", 1)


def with_dates(layout, text=CLEAN):
    for day in EXPECTED["day"]:
        text = text.replace(f"{day:%Y-%m-%d}", day.strftime(layout))
    return text


@pytest.fixture
def read(tmp_path):
    def read(content, name="ratings.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dataset(tmp_path / name, **options).to_arrow().to_pydict()

    return read


SAME = {
    "clean": CLEAN,
    **{f"separator {sep!r}": CLEAN.replace(",", sep) for sep in (";", "\t", "|", "::", " , ")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "mixed line ends and quotes": CLEAN.replace("\n", "\r\n", 2).replace("007", '"007"'),
    "no last line end": CLEAN.strip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n   \n,,,\n"),
    "title": "Ratings, all of them\n\n" + CLEAN,
    "padded title": "Ratings,,,\nExported,2024-05-01,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "rule": f"{HEADER}\n---,-,-,-\n{BODY}",
    "repeated header": CLEAN.replace("\n3,", f"\n{HEADER}\n3,"),
    "closing separators": CLEAN.replace("\n", ",\n"),
    "unnamed index": "".join(f"{row or ''},{line}" for row, line in enumerate(CLEAN.splitlines(True))),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    **{f"dates {day}": with_dates(day) for day in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", '"%B %d, %Y"')},
    "zoned dates": with_dates("%Y-%m-%dT02:00:00+02:00"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_files_as_people_save_them(read, text):
    assert read(text) == EXPECTED


SETTLED = {
    "no header": (BODY, "no header.*names=", {"names": list(EXPECTED)}),
    "total": (CLEAN + "Total,,9.0,\n", "total.*skip_footer=1", {"skip_footer": 1}),
    "notes": (CLEAN + "Source: us\nSee, also\n", "too few values.*skip_footer=", {"skip_footer": 2}),
    "full-width title": ("a,b,c,d\n" + CLEAN, "skip_rows=", {"skip_rows": 1}),
    "spaces": (CLEAN.replace(",", " "), "sep=", {"sep": " "}),
    "quoted decimal commas": (
        CLEAN.replace("4.5", '"4,5"').replace("3.0", "3").replace("1.5", '"1,5"'),
        "'rating'.*decimal=",
        {"decimal": ","},
    ),
    "utf-16": (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
    "latin-1": (("Café\n" + CLEAN).encode("latin-1"), "encoding=", {"encoding": "latin-1"}),
}


@pytest.mark.parametrize(("content", "message", "options"), SETTLED.values(), ids=SETTLED)
def test_the_error_names_the_option_that_settles_it(read, content, message, options):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, **options) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "message", "options", "expected"),
    [
        (["1", "2", "unknown"], "'x'.*'unknown'.*na_values=", {"na_values": ["unknown"]}, [1, 2, None]),
        (["1", "2", "A3"], "'x'.*dtypes=", {"dtypes": {"x": str}}, ["1", "2", "A3"]),
        (["1,234", "5"], "'x'.*thousands=", {"thousands": ","}, [1234, 5]),
        (["1.234,5", "5"], "'x'.*thousands=", {"thousands": "."}, [1234.5, 5]),
        (["1 234", "5"], "'x'.*thousands=", {"thousands": " "}, [1234, 5]),
        (["$5", "€6"], "'x'.*formatted", {"dtypes": {"x": str}}, ["$5", "€6"]),
        (["01/02/2024"], "'x'.*date_format=", {"date_format": "%d/%m/%Y"}, [datetime.datetime(2024, 2, 1)]),
        (["31/02/2024"], "'x'.*no one format", {"dtypes": {"x": str}}, ["31/02/2024"]),
        (['"Big" one'], "quote=''", {"quote": ""}, ['"Big" one']),
    ],
)
def test_a_column_in_doubt_is_never_guessed(read, cells, message, options, expected):
    text = "id\tx\n" + "".join(f"1\t{cell}\n" for cell in cells)
    with pytest.raises(ValueError, match=message):
        read(text)
    assert read(text, **options)["x"] == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "n/a", "", "?", "+2"], [1, None, None, None, 2]),
        (["NA", "", "US"], ["NA", None, "US"]),
        (["TRUE", "false", ""], [True, False, None]),
        ([str(2**64 - 1), "0"], [2**64 - 1, 0]),
        ([str(2**64), "1"], [str(2**64), "1"]),
        (["[1, 2]", "[]", "", "[ 3 40  5]"], [[1, 2], [], None, [3, 40, 5]]),
        (["['a, b', 'c']", "['007' 'd']"], [["a, b", "c"], ["007", "d"]]),
        (["[np.int64(1), np.int64(2)]"], [[1, 2]]),
        (["[REC]", "Up"], ["[REC]", "Up"]),
    ],
)
def test_types(read, cells, expected):
    assert read("id\tx\n" + "".join(f"1\t{cell}\n" for cell in cells))["x"] == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "ratings.csv is empty"),
        ("\n  \n", {}, "ratings.csv is empty"),
        (CLEAN.replace("012", "0,12"), {}, "Row 2 of .* too many"),
        (CLEAN.replace("012,", ""), {}, "Row 2 of .* too few"),
        (CLEAN.replace("012", '"012'), {}, "quote"),
        (CLEAN.replace("012", '"012').replace("\n", "\r\n", 1), {}, "quote"),
        (CLEAN.replace("film", "user"), {}, "several columns named 'user'"),
        (BODY, {"names": ["a", "b"]}, "names= has 2 names"),
        (CLEAN, {"dtypes": {"flim": str}}, "no column 'flim'"),
    ],
)
def test_broken_files_are_refused(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


def test_an_unknown_option_is_an_error(read):
    with pytest.raises(TypeError, match="delimeter"):
        read(CLEAN, delimeter=";")


def test_gzip_odd_paths_and_names_over_a_header(read):
    assert read(gzip.compress(CLEAN.encode()), "it's [1].tsv.gz") == EXPECTED
    assert read(CLEAN, names=list(EXPECTED)) == EXPECTED
    assert list(read(CLEAN, names=list("abcd"), header=True)) == list("abcd")
    assert read("id,tags\n1,a|b\n2,\n", lists={"tags": "|"})["tags"] == [["a", "b"], None]
    with pytest.raises(ValueError, match=r"cut\.csv\.gz"):
        read(gzip.compress(CLEAN.encode() + BODY.encode() * 20_000)[:-40], "cut.csv.gz")


def test_types_are_settled_over_all_rows_of_all_files(tmp_path):
    (tmp_path / "1.csv").write_text("userId,price\n" + "7,1\n" * 30_000)
    (tmp_path / "2.tsv").write_text("PRICE\tUser ID\n0.5\t007\n")
    rows = encoded(tmp_path, Schema.infer(tmp_path, user_id="user_id"))
    assert rows["user_id"][-2:] == ["7", "007"] and rows["price"][-2:] == [1, 0.5]


def test_ids_are_read_as_the_models_schema_has_them(tmp_path):
    (tmp_path / "later.csv").write_text("text,number,junk\n120,123.0,1\n7,,2\n8,5,oops\n")
    schema = Schema([ColumnSchema("text", Tags.ID, dtype=str), ColumnSchema("number", Tags.ID)])
    rows = encoded(tmp_path / "later.csv", schema)
    assert rows == {"text": ["120", "7", "8"], "number": [123, 0, 5], "number__missing": [False, True, False]}


@settings(derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.text('ab,;|\t"\n é'), st.floats(-1e30, 1e30)),
        min_size=1,
    ),
    st.sampled_from(",;\t|"),
)
def test_what_pandas_writes_comes_back(read, rows, sep):
    frame = pd.DataFrame([(a, f"<{b}>", c) for a, b, c in rows], columns=["a 'b'", 'c/"d"', "数"])
    assert read(frame.to_csv(index=False, sep=sep, quoting=csv.QUOTE_MINIMAL)) == frame.to_dict("list")


@pytest.mark.parametrize("cell", ["a b", '"a, b"', '"a\nb"'])
def test_a_file_of_many_buffers(tmp_path, cell):
    rows = 60_000
    (tmp_path / "long.csv").write_text(
        "id,text,pad\n" + "".join(f"{n},{cell},{'x' * 150}\n" for n in range(rows))
    )
    table = Dataset(tmp_path / "long.csv").to_arrow()
    assert table["id"].to_pylist() == list(range(rows)) and set(table["text"].to_pylist()) == {
        cell.strip('"')
    }


def test_adult_reads_as_it_is():
    schema = Schema.infer(real_data("adult/adult.data"), targets=["income"])
    assert len(schema.select_by_tag(Tags.CONTINUOUS)) == 6
    rows = encoded(real_data("adult/adult.test"), schema)
    expected = pd.read_csv(real_data("adult/adult.test"), skipinitialspace=True)
    assert rows["income"] == (expected.income == ">50K.").tolist()
    assert rows["workclass"] == expected.workclass.tolist() and rows["age"] == expected.age.tolist()


def test_census_income_reads_as_it_is():
    path, names = real_data("census-income/census-income.test.gz"), [f"c{index}" for index in range(42)]
    frame, expected = Dataset(path, names=names).compute(), pd.read_csv(path, names=names, na_filter=False)
    assert len(frame) == 99_762
    for name in names:
        numeric = expected[name].dtype.kind in "if"
        assert np.array_equal(frame[name], expected[name] if numeric else expected[name].str.strip())
