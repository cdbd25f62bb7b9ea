"""Work done ahead of its use."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int = 0, writes: bool = False
) -> Generator[Result, None, None]:
    """`map`, on `workers` threads that stay a bounded number of items ahead.

    Decoding audio releases the GIL. Unlike processes, threads cannot outlive a killed run, copy a
    large manifest, or exhaust shared memory. Work that `writes` ends before a failure is passed on.
    """
    if not workers:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > max(ahead, 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=writes, cancel_futures=True)


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Advance an iterator, which never yields `None`, on another thread."""
    for item in prefetch(lambda _: next(items, None), repeat(None), workers=1):
        if item is None:
            return
        yield item
