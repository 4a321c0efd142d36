import copy
import json
import pickle

import numpy as np
import pytest
from support.rows import real_data

from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema, create_categorical_column
from martlet.models.schema.merlin_files import read_schema, write_schema


@pytest.fixture
def schema():
    return Schema(
        [
            create_categorical_column("user", 99, tags=[Tags.USER_ID]),
            ColumnSchema("item", ["item_id", "categorical"], {"cardinality": np.int64(7)}, str),
            ColumnSchema("age", [Tags.USER, Tags.CONTINUOUS, "mine"], {"quantiles": (1.5, 2)}, nullable=True),
            create_categorical_column("seen", 9, domain_name="item", min_value_count=1, max_value_count=4),
            ColumnSchema("vector", [Tags.ITEM, Tags.EMBEDDING], dims=(None, 4)),
            ColumnSchema("tags", "categorical", {"domain": {"name": "words"}}, str, is_list=True),
            ColumnSchema("liked", [Tags.TARGET, Tags.BINARY_CLASSIFICATION], {"classes": ["no", "yes"]}, str),
        ]
    )


@pytest.mark.parametrize(
    ("tags", "names"),
    [
        (Tags.USER, ["user", "age"]),
        (Tags.ITEM_ID, ["item"]),
        ([Tags.USER_ID, Tags.ITEM_ID], ["user", "item"]),
        ("target", ["liked"]),
        (Tags.BINARY, ["liked"]),
        (["mine", Tags.EMBEDDING], ["age", "vector"]),
    ],
)
def test_selection_by_tag(schema, tags, names):
    assert schema.select_by_tag(tags).column_names == names
    assert schema.excluding_by_tag(tags).column_names == [n for n in schema.column_names if n not in names]


def test_selection_by_name(schema):
    assert schema.select_by_tag([Tags.USER, Tags.CONTINUOUS], all).column_names == ["age"]
    assert schema.select_by_name(["age", "unknown", "user"]).column_names == ["age", "user"]
    assert schema.without("age") == schema - schema[["age"]] == schema.remove_col("age")
    assert len(schema) == 7 and schema.first.name == "user" and schema.get("unknown") is None
    with pytest.raises(KeyError, match="unknown"):
        schema["unknown"]


def test_adding_merges_a_shared_column(schema):
    joined = schema + Schema([ColumnSchema("age", "context", {"unit": "years"}), ColumnSchema("new")])
    assert joined.column_names == [*schema.column_names, "new"]
    assert joined["age"].tags.to_list() == ["context", "continuous", "mine", "user"]
    assert joined["age"].properties == {"quantiles": [1.5, 2], "unit": "years"}


def test_what_a_column_says(schema):
    assert (schema["user"].cardinality, schema["item"].cardinality, schema["age"].cardinality) == (
        100,
        7,
        None,
    )
    assert [schema[name].table_name for name in ("item", "seen", "tags")] == ["item", "item", "words"]
    assert [schema[name].shape for name in ("age", "seen", "vector")] == [(None,), (None, None), (None, 4)]
    assert [column.batch_dtype.kind for column in schema] == list("iOfifOf")
    assert schema["user"].int_domain.max == 99 and schema["seen"].value_count[:2] == (1, 4)


def test_copies_leave_the_original_alone(schema):
    user = schema["user"]
    changed = user.with_name("u").with_tags("context").with_properties({"a": 1}).with_dtype("int64", True)
    assert (changed.name, changed.dtype, changed.is_ragged, changed.properties["a"]) == (
        "u",
        np.int64,
        True,
        1,
    )
    assert "context" in changed.tags and "context" not in user.tags and "a" not in user.properties
    assert not schema["vector"].with_shape((None,)).is_list
    with pytest.raises(AttributeError):
        user.name = "other"


@pytest.mark.parametrize(
    "arguments",
    [
        {"tags": ["categorical", "continuous"]},
        {"tags": ["item_id", "embedding"]},
        {"dims": (None, 2, 3)},
        {"is_list": False, "is_ragged": True},
        {"dtype": "whole"},
        {"properties": {"when": object()}},
    ],
)
def test_a_contradictory_column_is_refused_by_name(arguments):
    with pytest.raises((ValueError, TypeError), match="'price'"):
        ColumnSchema("price", **arguments)


def test_other_objects_are_not_schemas():
    with pytest.raises(TypeError, match=r"Schema\.infer"):
        as_schema({"user": [1]})


def test_round_trips(schema):
    assert Schema.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema
    assert pickle.loads(pickle.dumps(schema)) == copy.deepcopy(schema) == schema
    assert schema != schema + ColumnSchema("age", "context")


@pytest.mark.parametrize("file", [".merlin/schema.json", "schema.pbtxt"])
def test_merlin_files_round_trip(schema, tmp_path, file):
    write_schema(schema, tmp_path)
    assert read_schema(tmp_path / file) == schema


def test_files_written_by_merlin():
    schema = read_schema(real_data("merlin-core/schema.json"))
    assert schema == read_schema(real_data("merlin-core/schema.pbtxt"))
    assert schema.select_by_tag(Tags.USER_ID).first.int_domain == (0, 99, "user_id")
    assert schema["item_history"].table_name == "item_id" and schema["item_history"].is_ragged
    assert schema["item_emb"].shape == (None, 4) and schema["genres"].dtype == np.int32
    assert schema["item_id"].properties["embedding_sizes"] == {"cardinality": 50, "dimension": 16}


@pytest.mark.parametrize("name", ["schema.json", "schema.pbtxt"])
def test_a_damaged_schema_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("feature { nam")
    with pytest.raises(ValueError, match=name):
        read_schema(tmp_path)


def test_display(schema):
    lines = dict(line.split(maxsplit=1) for line in repr(schema).splitlines())
    assert "0 = no, 1 = yes" in lines["liked"] and "table item; length 1 to 4" in lines["seen"]
    html = Schema([ColumnSchema("<b>&")])._repr_html_()
    assert "&lt;b&gt;&amp;" in html and "<b>" not in html
    assert schema.to_pandas().set_index("name").loc["user", "properties.domain.max"] == 99
