"""What all commands share on screen."""

from rich.console import Console

# Markup and emoji codes are off: paths and case names must print as they are.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
messages = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
