#!/usr/bin/env python3
"""The same as `swin-det train`."""

import sys

from swin_det.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
