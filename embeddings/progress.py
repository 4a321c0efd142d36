"""One progress bar for a whole job, which code deep inside the job moves on."""

import contextlib
import contextvars
from collections.abc import Iterator

from tqdm import tqdm

from martlet.embeddings import workers

QUIET_SECONDS = 1  # Shorter jobs print nothing.

# New threads start without it, so a background checkpoint never writes over the bar of `fit`.
_bar: contextvars.ContextVar[tqdm | None] = contextvars.ContextVar("bar", default=None)


@contextlib.contextmanager
def showing(description: str, total: int | None, unit: str) -> Iterator[None]:
    """Within the block, `advance` moves a bar. It appears if the job takes long, and goes when it ends."""
    if _bar.get() is not None or workers.rank():
        yield
        return
    with tqdm(
        desc=description, total=total, unit=f" {unit}", unit_scale=True, delay=QUIET_SECONDS, leave=False
    ) as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


def advance(count: int, unit: str) -> None:
    """Report work done. It counts only if a bar in that unit is showing."""
    bar = _bar.get()
    if bar is not None and bar.unit == f" {unit}":
        bar.update(count if bar.total is None else min(count, bar.total - bar.n))
