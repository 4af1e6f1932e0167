"""Overlaps reading, computing and writing, with a bounded number of cases in memory. No torch."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.thread_pool import Task, ThreadPool

Item = TypeVar("Item")
Read = TypeVar("Read")
Computed = TypeVar("Computed")
Result = TypeVar("Result")


def overlapped(
    items: Sequence[Item],
    read: Callable[[Item], Read],
    compute: Callable[[Read], Computed],
    write: Callable[[Item, Computed], Result],
    workers: int,
) -> Generator[tuple[Item, Result | CrswinError], None, None]:
    """Yield each item, in order, with its result or with the ``CrswinError`` of any of its steps.

    ``compute`` runs in the calling thread, where Ctrl-C reaches it. At most ``workers`` items are being read meanwhile,
    and as many written. Threads need no shared memory and cannot outlive the process.
    """
    with ThreadPool(2 * workers) as pool:
        reading = deque(pool.start(read, item) for item in items[:workers])
        writing: deque[tuple[Item, Task[Result]]] = deque()
        for index, item in enumerate(items):
            reading.extend(pool.start(read, later) for later in items[index + workers : index + workers + 1])
            writing.append((item, _then_write(pool, item, reading.popleft(), compute, write)))
            while writing and (len(writing) > workers or writing[0][1].done()):
                yield _outcome(*writing.popleft())
        while writing:
            yield _outcome(*writing.popleft())


def _then_write(
    pool: ThreadPool,
    item: Item,
    reading: Task[Read],
    compute: Callable[[Read], Computed],
    write: Callable[[Item, Computed], Result],
) -> Task[Result]:
    try:
        return pool.start(write, item, compute(reading.result()))
    except CrswinError as error:
        failed: Future[Result] = Future()
        failed.set_exception(CrswinError(str(error)))  # without the traceback, which holds the case's arrays
        return Task(failed)


def _outcome(item: Item, writing: Task[Result]) -> tuple[Item, Result | CrswinError]:
    try:
        return item, writing.result()
    except CrswinError as error:
        return item, CrswinError(str(error))
