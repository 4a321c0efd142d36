"""A schema as a table that people read."""

from collections.abc import Iterable
from html import escape

from martlet.models.schema.column import ColumnSchema

Rows = list[list[str]]


def describe(columns: Iterable[ColumnSchema]) -> Rows:
    """Return a header and a row of text for each column."""
    rows = [[c.name, _type(c), ", ".join(c.tags.to_list()), "; ".join(_details(c))] for c in columns]
    return [["column", "type", "tags", "details"], *rows]


def text_table(rows: Rows) -> str:
    """Return the rows with their cells aligned."""
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def html_table(rows: Rows) -> str:
    """Return the rows as HTML, the first as the header."""

    def line(row: list[str], tag: str) -> str:
        cells = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{cells}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _type(column: ColumnSchema) -> str:
    name = "string" if column.is_string else column.dtype.name
    return f"list of {name}" if column.is_list else name


def _details(column: ColumnSchema) -> Iterable[str]:
    properties = column.properties
    if classes := properties.get("classes"):
        shown = ", ".join(f"{label} = {name}" for label, name in enumerate(classes[:4]))
        yield shown if len(classes) <= 4 else f"{shown}, ... ({len(classes):,} classes)"
    elif column.holds_keys and column.cardinality is not None:
        yield f"{column.cardinality:,} distinct"
    if column.table_name != column.name:
        yield f"table {column.table_name}"
    if scaling := properties.get("scaling"):
        yield f"{'log scale, ' * scaling['log']}mean {scaling['mean']:.4g}, std {scaling['std']:.4g}"
    if (count := column.value_count) and count.max is not None:
        yield f"length {count.max}" if count.min == count.max else f"length {count.min or 0} to {count.max}"
    if column.nullable:
        yield "some missing"
