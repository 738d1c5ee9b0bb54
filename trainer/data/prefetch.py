"""Overlap loading with computation."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[T, U](load: Callable[[T], U], items: Iterable[T], thread_count: int = 1) -> Generator[U, None, None]:
    """`map(load, items)`, with the next `thread_count` results prepared on other threads."""
    executor = ThreadPoolExecutor(thread_count)
    queue: deque[Future[U]] = deque()
    try:
        for item in items:
            queue.append(executor.submit(load, item))
            if len(queue) > thread_count:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
