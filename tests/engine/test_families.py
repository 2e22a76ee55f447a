"""mmdet's families on a narrow Swin; see `tests/families.py` and docs/configs.md."""

import re

import pytest

from tests.families import families, run_family
from tests.helpers import one_and_sweep
from tests.manual import ROOT

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]
PAGE = (ROOT / "docs/configs.md").read_text()
RUNNING = re.search(r"^\| Runs \| (.*) \|$", PAGE, re.MULTILINE)[1].split(", ")
# These have ops and hooks of their own, and find something after one step.
FINDING = ["carafe", "dyhead", "guided_anchoring", "scnet", "ssd", "yolox"]


@pytest.mark.parametrize("name", one_and_sweep(*dict.fromkeys(["yolox", *RUNNING])))
def test_trains_a_step_and_predicts(name, tmp_path):
    found = run_family(families()[name], tmp_path)
    assert found.size == (128, 128) and (len(found) > 0 or name not in FINDING)
