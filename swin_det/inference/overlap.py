"""Do the host's work in threads while the model runs, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_BYTES_AHEAD = 2**27  # of pixels, in each stage
_MOST_THREADS = 6  # more would only wait for Python's lock
_LEAST_AHEAD = 4


def cores_at_hand() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Threads(NamedTuple):
    """How many threads each stage of `predict` has. With 0, the caller does the work itself."""

    files: int  # to decode, and as many to draw and write
    model: int  # so that one resizes images or pastes masks while another has the GPU

    @classmethod
    def suiting(cls, device: str, cores: int) -> "Threads":
        if device == "cpu":  # the model keeps most of the cores busy
            return cls(min(cores // 4, _MOST_THREADS), 0)
        return cls(min(cores // 2, _MOST_THREADS), min(cores - 1, 3))


def in_order(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    bytes_of: Callable[[Item], int],
) -> Generator[Result, None, None]:
    """Yield `work` of each item, which threads do a few items ahead. Large items go one by one.

    The items are taken in the caller's thread. Work that has been handed out is always finished.
    """
    if not threads:
        yield from map(work, items)
        return
    pending: deque[tuple[Future[Result], int]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append((pool.submit(work, item), bytes_of(item)))
            del item
            while pending and (
                len(pending) > max(threads, _LEAST_AHEAD)
                or sum(size for _, size in pending) > _MAX_BYTES_AHEAD
            ):
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()


def read_ahead(items: Iterator[Item], threads: int) -> Iterator[Item]:
    """Yield the items, none of which is None, and of which one thread takes the next few."""
    taken = in_order(lambda _: next(items, None), repeat(None), min(threads, 1), lambda _: 0)
    while (item := next(taken)) is not None:
        yield item
