"""Workarounds for imports that fail: OpenCV's on a server, and mmcv's in a spawned process."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import current_process

_LEFT_OUT_FOR_SERVING = ("torch", "torchvision", "mmengine", "mmcv", "mmdet", "cv2", "av")


class MissingLibraryError(ImportError):
    pass


@contextmanager
def explaining_missing_libraries() -> Iterator[None]:
    """Name the remedy where a library cannot load. An environment for exported files lacks most,
    and `opencv-python`, which mmcv 2 and mmengine 0.10 require, links to a desktop's libraries."""
    try:
        yield
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _LEFT_OUT_FOR_SERVING:
            raise MissingLibraryError(
                f"This needs {error.name}, which is not installed. Install swin_det with its "
                "dependencies: `pip install .` in its checkout."
            ) from error
        if not re.match(r"lib(GL|glib|gthread|xcb|X|SM|ICE).*cannot open shared", str(error)):
            raise
        raise MissingLibraryError(
            f"OpenCV cannot load ({error}). Run `apt-get install libgl1 libglib2.0-0` or, without "
            "root, `pip uninstall -y opencv-python && pip install opencv-python-headless`."
        ) from error


def import_us_first() -> None:
    """Have spawned processes import swin_det before anything else.

    A data worker on macOS or Windows starts from nothing and unpickles its data set. For one of
    mmdet's own classes that imports `mmcv.ops`, which fails unless swin_det has supplied the ops.
    """
    # Each child inherits this dict, and unpickles it before its target and arguments. A function
    # is pickled by its name, so restoring it imports this package.
    current_process()._config["swin_det"] = import_us_first  # type: ignore[attr-defined]
