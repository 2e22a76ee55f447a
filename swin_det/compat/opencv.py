"""Name the remedy where OpenCV cannot load. mmcv 2 and mmengine 0.10 require `opencv-python`,
which links to a desktop's libraries."""

import sys
from pathlib import Path


def require() -> None:
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        if "cannot open shared object file" not in str(error):
            raise
        message = (
            f"OpenCV cannot load ({error}). Run `apt-get install libgl1 libglib2.0-0` or, without "
            "root, `pip uninstall -y opencv-python && pip install opencv-python-headless`."
        )
        if Path(sys.argv[0]).name == "swin-det":  # the command has no chance to catch it
            print(f"swin-det: error: {message}", file=sys.stderr)
            raise SystemExit(2) from error
        raise ImportError(message) from error
