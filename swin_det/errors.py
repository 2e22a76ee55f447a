"""The error for mistakes that a user can mend."""

from collections.abc import Iterable


class InputError(ValueError):
    """A bad argument, config, file or folder. The message names the cause and the remedy."""


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items for a message, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
