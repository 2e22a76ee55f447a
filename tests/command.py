"""`python -m tests.command` is `swin-det` with the tests' quick set-up, and without its report."""

import sys

from swin_det.cli.main import main
from swin_det.engine import runner
from tests.helpers import speed_up_mmengine

if __name__ == "__main__":
    speed_up_mmengine(setattr)
    runner.write_report = lambda *_: None
    sys.exit(main())
