"""Tags say what a column is for."""

from collections.abc import Iterable, Iterator, Set
from enum import Enum
from typing import Any


class Tags(Enum):
    """The standard tags. Their values, such as `"target"`, are accepted in their place."""

    CATEGORICAL = "categorical"
    CONTINUOUS = "continuous"
    LIST = "list"
    SEQUENCE = "sequence"
    EMBEDDING = "embedding"
    TEXT = "text"
    TOKENIZED = "tokenized"
    TIME = "time"

    ID = "id"
    USER = "user"
    ITEM = "item"
    SESSION = "session"
    CONTEXT = "context"

    TARGET = "target"
    BINARY = "binary"
    REGRESSION = "regression"
    CLASSIFICATION = "classification"
    MULTI_CLASS = "multi_class"

    # Shorthands: a column stores their parts.
    USER_ID = "user_id"
    ITEM_ID = "item_id"
    SESSION_ID = "session_id"
    TEXT_TOKENIZED = "text_tokenized"
    BINARY_CLASSIFICATION = "binary_classification"
    MULTI_CLASS_CLASSIFICATION = "multi_class_classification"


Tag = Tags | str

_BY_VALUE = {tag.value: tag for tag in Tags}
_PARTS: dict[Tag, set[Tag]] = {
    Tags.USER_ID: {Tags.USER, Tags.ID},
    Tags.ITEM_ID: {Tags.ITEM, Tags.ID},
    Tags.SESSION_ID: {Tags.SESSION, Tags.ID},
    Tags.TEXT_TOKENIZED: {Tags.TEXT, Tags.TOKENIZED},
    Tags.BINARY_CLASSIFICATION: {Tags.BINARY},
    Tags.MULTI_CLASS_CLASSIFICATION: {Tags.MULTI_CLASS},
}


def as_tag(tag: Any) -> Tag:
    """Return the `Tags` member for one of ours, one of merlin-core's, or its value. Other strings stay."""
    text = tag.value if isinstance(tag, Enum) else tag
    if not isinstance(text, str):
        raise TypeError(f"A tag is a member of Tags or a string, not {tag!r}.")
    return _BY_VALUE.get(text.lower(), text)


def as_tags(tags: Any) -> list[Tag]:
    """Return one tag, or several, as a list."""
    if tags is None:
        return []
    several = isinstance(tags, Iterable) and not isinstance(tags, str)
    return [as_tag(tag) for tag in (tags if several else [tags])]


def _parts(tag: Tag) -> set[Tag]:
    return _PARTS.get(tag, {tag})


def _text(tag: Tag) -> str:
    return tag.value if isinstance(tag, Tags) else tag


class TagSet(Set):
    """A column's tags. `Tags.ITEM_ID in tags` holds when both `ITEM` and `ID` are there."""

    def __init__(self, tags: Any = ()) -> None:
        self._tags = frozenset(part for tag in as_tags(tags) for part in _parts(tag))

    def __contains__(self, tag: object) -> bool:
        return _parts(as_tag(tag)) <= self._tags

    def __iter__(self) -> Iterator[Tag]:
        return iter(sorted(self._tags, key=_text))

    def __len__(self) -> int:
        return len(self._tags)

    def __hash__(self) -> int:
        return hash(self._tags)

    def __repr__(self) -> str:
        return "{" + ", ".join(self.to_list()) + "}"

    def to_list(self) -> list[str]:
        """Return the tags as sorted strings."""
        return [_text(tag) for tag in self]
