"""Selecting features from a dict."""

import enum
from collections.abc import Iterable
from typing import Any

from martlet.models.core.block import Block
from martlet.models.core.config import register
from martlet.models.core.features import as_features
from martlet.models.data.batch import MISSING
from martlet.models.schema import Schema, Tags, as_schema, as_tag


@register
class Filter(Block):
    """Keeps some features of a dict.

    Args:
        inputs: A name, a schema, a column or a tag, or a list of them. Tags are looked up in the schema
            of the model, or of the blocks that the filter is connected to. A tag never selects a target.
        exclude: Keep the other features instead.
        pop: In a `ParallelBlock`, hide the selected features from the branches that follow.

    >>> numbers = Filter(Tags.CONTINUOUS).connect(MLPBlock([16]))
    """

    saved_attributes = ("names", "tags", "schema", "tagged", "exclude", "pop")

    def __init__(self, inputs: Any, exclude: bool = False, pop: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        selectors = list(inputs) if isinstance(inputs, list | tuple | set) else [inputs]
        columns = [item for item in selectors if not isinstance(item, str | enum.Enum)]
        self.schema = Schema(column for item in columns for column in as_schema(item))
        self.names = tuple(item for item in selectors if isinstance(item, str))
        self.tags = tuple(as_tag(item) for item in selectors if isinstance(item, enum.Enum))
        self.tagged: tuple[str, ...] | None = None
        self.exclude = exclude
        self.pop = pop

    def bind(self, schema: Schema) -> None:
        """Learn which columns have the filter's tags."""
        found = schema.select_by_tag(list(self.tags)).excluding_by_tag(Tags.TARGET).column_names
        self.tagged = tuple(sorted({*(self.tagged or ()), *found}))

    def select(self, names: Iterable[str]) -> list[str]:
        """Return those of the names that pass."""
        chosen = {*self.names, *self.schema.column_names, *(self.tagged or ())}
        return [name for name in names if bool({name, name.removesuffix(MISSING)} & chosen) != self.exclude]

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        return set(self.select(available)), set()

    def call(self, inputs: Any) -> dict[str, Any]:
        features = as_features(inputs, "Filter")
        if self.tags and self.tagged is None:
            raise ValueError(
                "A Filter that selects by tag needs a schema. Pass `schema=` to the Model, or filter by "
                "`schema.select_by_tag(...)`."
            )
        if not self.exclude and (absent := [name for name in self.names if name not in features]):
            raise ValueError(f"Filter found no feature named {absent}. There are {sorted(features)}.")
        return {name: features[name] for name in self.select(features)}
