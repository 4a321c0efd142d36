"""Runs an iterator ahead of its consumer."""

import contextvars
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterator[T], ahead: int = 2) -> Generator[T, None, None]:
    """Give the items, made on a thread that ends when the result is exhausted, closed or dropped."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="martlet-loader")
    context = contextvars.copy_context()  # So that the items move the caller's progress bar.

    def take() -> T | None:
        return context.run(lambda: next(items, None))

    try:
        coming = deque(pool.submit(take) for _ in range(ahead))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(take))
            yield item
    finally:
        # The garbage collector may close this on the pool's own thread, which cannot wait for itself.
        on_own_thread = threading.current_thread().name.startswith("martlet-loader")
        pool.shutdown(wait=not on_own_thread, cancel_futures=True)
