"""Work on many cases at once. zlib, SimpleITK and NumPy release the interpreter, and threads die with the process."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeVar

from crswin_nnunet.brats.cases import Problem
from crswin_nnunet.environment import usable_workers
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.progress import Count
from crswin_nnunet.thread_pool import Task, ThreadPool

Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each_case(
    cases: Mapping[str, Item],
    work: Callable[[Item], Result],
    progress: Count | None = None,
    workers: int | None = None,
) -> tuple[dict[str, Result], list[Problem]]:
    """The results by case name, and the errors of the cases that have none. Few are queued, so memory stays flat."""
    results: dict[str, Result] = {}
    problems: list[Problem] = []
    queued: deque[tuple[str, Task[Result]]] = deque()

    def collect() -> None:
        name, task = queued.popleft()
        try:
            results[name] = task.result()
        except CrswinError as error:
            problems.append(Problem(name, str(error)))
        if progress:
            progress(len(results) + len(problems), len(cases))

    threads = workers or usable_workers()
    with ThreadPool(threads) as pool:
        for name, case in cases.items():
            queued.append((name, pool.start(work, case)))
            if len(queued) > 2 * threads:
                collect()
        while queued:
            collect()
    return results, problems
