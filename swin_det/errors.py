"""The errors that a user can mend, and the wording of messages."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from unicodedata import category


class InputError(ValueError):
    """A bad argument, config, file or folder. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A fault in a run whose input was sound. The message names the cause and the remedy."""


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items for a message, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(ascii(c)[1:-1] if category(c) in ("Cc", "Cs") else c for c in text)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'This needs {module}, from the "{extra}" extra: pip install "swin-det[{extra}]"'
        ) from error
