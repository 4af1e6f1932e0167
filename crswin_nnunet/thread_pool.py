"""A thread pool that Ctrl-C cannot leave waiting: a ``Future`` that is interrupted may keep its lock."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

from crswin_nnunet.environment import ctrl_c_put_off

Result = TypeVar("Result")


class Task(Generic[Result]):
    def __init__(self, future: Future[Result]) -> None:
        self._future = future

    def done(self) -> bool:
        with ctrl_c_put_off():
            return self._future.done()

    def result(self) -> Result:
        with ctrl_c_put_off():
            return self._future.result()


class ThreadPool:
    """On exit, it waits for the tasks that are running and drops the rest."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "crswin")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def start(self, work: Callable[..., Result], *arguments: object) -> Task[Result]:
        with ctrl_c_put_off():
            return Task(self._executor.submit(work, *arguments))
