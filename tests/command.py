"""`python -m tests.command` is `swin-det` with the tests' quick set-up, and without its report."""

import sys

from swin_det.cli.main import main
from swin_det.reporting import results
from tests.helpers import speed_up_mmengine

if __name__ == "__main__":
    speed_up_mmengine(setattr)
    results.write_report = lambda *_: None
    sys.exit(main())
