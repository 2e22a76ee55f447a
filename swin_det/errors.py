"""The errors that commands report without a traceback, and helpers for their messages."""

from collections.abc import Iterable
from importlib import import_module
from signal import Signals
from types import ModuleType
from unicodedata import category


class InputError(ValueError):
    """Raised for a bad argument, config, file or folder.

    The message names the cause and the remedy. A command prints it and exits with status 2.

    Example:
        >>> try:
        ...     Detector.load("absent.pth")
        ... except InputError as error:
        ...     print(error)
        There is no checkpoint file at ...
    """


class RunError(RuntimeError):
    """Raised when a run fails although its input was valid.

    Examples are a full disk, too little memory, and a loss that stays infinite. The message names
    the cause and the remedy. A command prints it and exits with status 1.

    Example:
        >>> try:
        ...     scores = evaluate("run/best.pth", batch_size=2)
        ... except RunError:
        ...     scores = evaluate("run/best.pth", batch_size=1)
    """


class GraphError(RunError):
    """The GPU has failed in a run that used CUDA graphs, and this process cannot go on."""

    def __init__(self) -> None:
        super().__init__(
            "The GPU failed in a run with CUDA graphs, and cannot go on. What the run has saved "
            "is whole. --execution batched uses no graphs; in training, add --resume."
        )


class MissingOpError(NotImplementedError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The mmcv op {name} needs a compiled mmcv; docs/install.md lists those that swin_det "
            "supplies. Use a model without this op, or replace mmcv-lite with a compiled mmcv 2.1."
        )


class Stopped(KeyboardInterrupt):
    """The run was told to stop, and has saved what it needs to go on."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"Stopped by {Signals(signal_number).name} after step {step}.")
        self.signal_number = signal_number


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
        raise InputError(f'{module} is missing: pip install "swin-det[{extra}]"') from error
