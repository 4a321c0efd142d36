"""Merlin's schema files: `.merlin/schema.json` and the older `schema.pbtxt`, in TensorFlow Metadata's format.

Both go through the JSON form of that format. Merlin leaves `@type` out of `extraMetadata`, which protobuf's
own JSON parser refuses, so `schema.json` is read as plain JSON.
"""

import json
from pathlib import Path
from typing import Any

from martlet.models.schema.column import ColumnSchema
from martlet.models.schema.schema import Schema
from martlet.models.schema.tags import Tags

JSON_FILE, TEXT_FILE = ".merlin/schema.json", "schema.pbtxt"
_STRUCT = "type.googleapis.com/google.protobuf.Struct"


def read_schema(place: Path) -> Schema | None:
    """Read a schema file, or the one in a folder. Return None if the folder has none."""
    candidates = [place] if place.is_file() else [place / JSON_FILE, place / "schema.json", place / TEXT_FILE]
    for path in filter(Path.is_file, candidates):
        try:
            text = path.read_text(encoding="utf-8")
            document = json.loads(text) if path.suffix == ".json" else _parse_text(text)
            if "feature" in document or path != place / "schema.json":  # other tools use that name too
                return Schema(map(_to_column, document.get("feature", ())))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a Merlin schema file: {error}") from None
    return None


def write_schema(schema: Schema, folder: Path) -> None:
    """Write both files into a folder."""
    from google.protobuf import json_format, struct_pb2, text_format  # noqa: F401 (registers Struct)
    from tensorflow_metadata.proto.v0 import schema_pb2

    features = [_to_feature(column) for column in schema]
    (folder / JSON_FILE).parent.mkdir(parents=True, exist_ok=True)
    (folder / JSON_FILE).write_text(json.dumps({"feature": features}))
    for annotation in (feature["annotation"] for feature in features):
        annotation["extraMetadata"] = [{"@type": _STRUCT, "value": annotation["extraMetadata"][0]}]
    message = json_format.ParseDict({"feature": features}, schema_pb2.Schema())
    (folder / TEXT_FILE).write_text(text_format.MessageToString(message), encoding="utf-8")


def _parse_text(text: str) -> dict:
    from google.protobuf import json_format, struct_pb2, text_format  # noqa: F401 (registers Struct)
    from tensorflow_metadata.proto.v0 import schema_pb2

    try:
        return json_format.MessageToDict(text_format.Parse(text, schema_pb2.Schema()))
    except text_format.ParseError as error:
        raise ValueError(error) from None


def _to_column(feature: dict) -> ColumnSchema:
    annotation = feature.get("annotation", {})
    tags = list(annotation.get("tag", ()))
    extra: dict = next(iter(annotation.get("extraMetadata", ())), {})
    properties = dict(extra.get("value", {}) if "@type" in extra else extra)
    bits = int(properties.pop("dtype_item_size", None) or 64)
    dtype = {"INT": f"int{bits}", "FLOAT": f"float{bits}", "BYTES": "string"}.get(feature.get("type", ""))

    for key, number in (("intDomain", int), ("floatDomain", float)):
        if domain := feature.get(key):
            limits = {end: number(domain.get(end) or 0) for end in ("min", "max") if "max" in domain}
            properties["domain"] = limits | ({"name": domain["name"]} if domain.get("name") else {})
            if domain.get("isCategorical") and Tags.CONTINUOUS.value not in tags:
                tags.append(Tags.CATEGORICAL.value)

    dims = properties.pop("_dims", None) or ()
    is_list = bool(properties.pop("is_list", False)) or len(dims) > 1 or bool(feature.get("valueCount"))
    is_ragged = properties.pop("is_ragged", None)
    count = {end: int(size) for end, size in (feature.get("valueCount") or {}).items() if size}
    if shape := feature.get("shape", {}).get("dim"):  # how older versions wrote a fixed length
        is_list, count = True, dict.fromkeys(("min", "max"), int(shape[0]["size"]))
    if count:
        properties["value_count"] = {"min": count.get("min", 0), "max": count.get("max")}
    nullable = properties.pop("nullable", False)
    return ColumnSchema(feature["name"], tags, properties, dtype, is_list, is_ragged, nullable=nullable)


def _to_feature(column: ColumnSchema) -> dict:
    extra: dict[str, Any] = {**column.properties, "is_list": column.is_list, "is_ragged": column.is_ragged}
    feature: dict[str, Any] = {"name": column.name, "type": "BYTES"}
    if not column.is_string:
        feature["type"] = "FLOAT" if column.dtype.kind == "f" else "INT"
        extra["dtype_item_size"] = 8 * column.dtype.itemsize
    # Merlin takes a domain without a maximum to end at zero, so such a domain stays among the properties.
    if (domain := column.int_domain or column.float_domain) and domain.max is not None:
        del extra["domain"]
        limits = {key: value for key, value in domain._asdict().items() if value is not None}
        if column.int_domain:
            limits |= {"min": str(int(domain.min or 0)), "max": str(int(domain.max))}
            feature["intDomain"] = limits | {"isCategorical": Tags.CATEGORICAL in column.tags}
        else:
            feature["floatDomain"] = limits
    extra["_dims"] = []
    if column.is_list:
        count = extra.pop("value_count", {})
        low, high = count.get("min") or 0, count.get("max")
        feature["valueCount"] = {"min": str(low), "max": str(high)} if high else {}
        extra["_dims"] = [[0, None], column.shape[1] or [0 if low == high else low, high or None]]
    if column.nullable:
        extra["nullable"] = True
    return feature | {"annotation": {"tag": column.tags.to_list(), "extraMetadata": [extra]}}
