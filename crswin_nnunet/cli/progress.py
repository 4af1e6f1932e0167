"""Shows the stages of a long job, with the time left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from crswin_nnunet.cli.display import messages
from crswin_nnunet.progress import Count, Progress

_SECONDS_BETWEEN_LINES = 30


class _Stages:
    """One line for each stage. The time left is shown in place on a terminal, and now and then in a log."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.show = show
        self.stage = ""
        self.began, self.done_at_start, self.printed = 0.0, 0.0, 0.0

    def __call__(self, stage: str, done: float | None) -> None:
        now = time.monotonic()
        if stage != self.stage:
            self.stage, self.began, self.done_at_start, self.printed = stage, now, done or 0.0, now
            messages.print(stage)
            self.show("")
        elif done is not None and done > self.done_at_start:
            left = (1 - done) * (now - self.began) / (done - self.done_at_start)
            text = f"{done:.0%}, {timedelta(seconds=round(left))} left"
            self.show(text)
            if not messages.is_terminal and now - self.printed >= _SECONDS_BETWEEN_LINES:
                self.printed = now
                messages.print(f"  {text}")


@contextmanager
def stages() -> Iterator[Progress]:
    from rich import progress as bars

    with bars.Progress(
        bars.SpinnerColumn(),
        "{task.description}",
        console=messages,
        transient=True,
        disable=not messages.is_terminal,
        redirect_stdout=False,
        refresh_per_second=2,
    ) as spinner:
        task = spinner.add_task("", total=None)
        yield _Stages(lambda text: spinner.update(task, description=text))


@contextmanager
def counting(stage: str) -> Iterator[Count]:
    """``stages`` for a job of one stage, which reports its cases done and their total."""
    with stages() as progress:
        yield lambda done, total: progress(stage, done / total)
