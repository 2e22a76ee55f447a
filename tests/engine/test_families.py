"""mmdet's families on a narrow Swin; see `tests/families.py` and docs/configs.md."""

import re

import pytest

from tests.families import families, run_family
from tests.helpers import one_and_sweep
from tests.manual import ROOT

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]
PAGE = (ROOT / "docs/configs.md").read_text()
EXCEPTIONS = re.findall(r"(?:\||,) (\w+)(?=,| \(| \|$)", PAGE.partition("| Families |")[2], re.M)
RUNNING = [name for name in families() if name not in EXCEPTIONS]
# These have ops and hooks of their own, and find something after one step.
FINDING = ["carafe", "dyhead", "guided_anchoring", "scnet", "ssd", "yolox"]


@pytest.mark.parametrize("name", one_and_sweep(*dict.fromkeys(["yolox", *RUNNING])))
def test_trains_a_step_and_predicts(name, tmp_path):
    found = run_family(families()[name], tmp_path)
    assert found.size == (128, 128) and (len(found) > 0 or name not in FINDING)


def test_the_manual_counts_the_families():
    assert set(EXCEPTIONS) < set(families()) and f"mmdet's {len(families())} families" in PAGE
