"""How far a table may grow, and how it stores its rows."""

import numbers
from dataclasses import dataclass
from typing import Any

from martlet.embeddings import native
from martlet.embeddings.columns import VALUE_DTYPES

POLICIES = ("lru", "lfu")
_MOST = 4_000_000_000  # keys of one table on one worker, and steps


@dataclass(frozen=True)
class Limits:
    """The options of `DynamicEmbedding` with these names."""

    min_count: int = 1
    max_size: int | None = None
    eviction: str = "lru"
    ttl_steps: int | None = None
    value_dtype: str = "float32"
    max_waiting: int = 1_000_000

    def __post_init__(self) -> None:
        for name in ("min_count", "max_waiting", "max_size", "ttl_steps"):
            value, most = getattr(self, name), 2**62 if name.startswith("max") else _MOST
            if value is None and name in ("max_size", "ttl_steps"):
                continue
            if (
                isinstance(value, bool)
                or not isinstance(value, numbers.Integral)
                or not 1 <= int(value) <= most
            ):
                raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
            object.__setattr__(self, name, int(value))
        object.__setattr__(self, "value_dtype", getattr(self.value_dtype, "name", self.value_dtype))
        for name, choices in (("eviction", POLICIES), ("value_dtype", tuple(VALUE_DTYPES))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.eviction != "lru" and self.max_size is None:
            raise ValueError(f"eviction={self.eviction!r} needs a max_size")

    @classmethod
    def of(cls, settings: native.Settings) -> "Limits":
        return cls(
            settings.min_count,
            settings.max_size or None,
            POLICIES[settings.policy],
            settings.ttl_steps or None,
            list(VALUE_DTYPES)[settings.value_type],
            settings.max_waiting,
        )

    def as_settings(self) -> dict[str, Any]:
        """The fields of `native.Settings` that they stand for."""
        return {
            "min_count": self.min_count,
            "max_waiting": self.max_waiting,
            "max_size": self.max_size or 0,
            "ttl_steps": self.ttl_steps or 0,
            "policy": POLICIES.index(self.eviction),
            "value_type": list(VALUE_DTYPES).index(self.value_dtype),
        }
