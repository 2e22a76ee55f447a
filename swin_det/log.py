"""What a command tells its user. It goes through the logger `swin_det`, to standard error."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from tqdm import tqdm

from swin_det.errors import printable


class _Console(logging.Handler):
    """Prints above any progress bar, unless the program has set up a console log of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not any(type(handler) is logging.StreamHandler for handler in logging.root.handlers):
            kind = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(printable(f"swin-det: {kind}{record.getMessage()}"), sys.stderr)


logger = logging.getLogger("swin_det")
logger.addHandler(_Console())
logger.setLevel(logger.level or logging.INFO)


class Notes(list[tuple[int, str]]):
    """Lines for a log and a report, with each one's level. Empty texts are ignored."""

    def info(self, *texts: str | None) -> None:
        self.extend((logging.INFO, printable(text)) for text in texts if text)

    def warn(self, *texts: str | None) -> None:
        self.extend((logging.WARNING, printable(text)) for text in texts if text)

    def log(self, to: logging.Logger = logger) -> None:
        for level, text in self:
            to.log(level, text)


def progress_bar(total: int | None, unit: str, is_shown: bool = True, **options: Any) -> tqdm:
    """Return a bar that shows only on a terminal."""
    is_shown = is_shown and sys.stderr.isatty()
    return tqdm(total=total, unit=unit, disable=not is_shown, dynamic_ncols=True, **options)


@contextmanager
def logging_warnings() -> Iterator[None]:
    """Log the Python warnings that arise within, in any thread, each only the first time.

    What is wrong with one image is such a warning, which a program can filter or catch.
    """
    told, lock = set[str](), Lock()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        with lock:
            if str(message) not in told:
                told.add(str(message))
                logger.warning(str(message))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=UserWarning, module=r"swin_det\.")
        warnings.showwarning = show
        yield
