"""How long jobs report their progress."""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""Called with the name of a stage and the share of it that is done, where that is known."""
Count = Callable[[int, int], None]
"""Called with the number of cases done and the number in all."""
