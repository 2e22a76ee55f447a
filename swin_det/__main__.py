"""`python -m swin_det` is `swin-det`, for launchers that take a module."""

import sys

from swin_det.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
