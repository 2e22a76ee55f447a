#!/usr/bin/env python3
"""The same as `swin-det test`."""

import sys

from swin_det.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
