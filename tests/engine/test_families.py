"""A few rows of the sweep in `tests/families.py`, chosen for the ops and hooks that they need."""

import pytest

from tests.families import families, run_family

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]


@pytest.mark.parametrize("name", ["carafe", "dyhead", "guided_anchoring", "scnet", "ssd", "yolox"])
def test_trains_a_step_and_predicts(name, tmp_path):
    assert len(run_family(families()[name], tmp_path)) > 0
