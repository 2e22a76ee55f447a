"""Work folders that a release was stopped in still test, predict, export and resume as it did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.released import work_folders
from tests.released.work_folders import RUNS

pytestmark = pytest.mark.usefixtures("without_report", "in_a_copy")
RELEASE = Path(__file__).with_name("c379106")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def assert_same_objects(found, expected):
    """Up to the rounding in which processors differ."""
    assert expected["scores"]
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-4)
    np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=1e-2)
    np.testing.assert_allclose(found["areas"], expected["areas"], atol=2)


@pytest.mark.parametrize("name", RUNS)
def test_test(name):
    found, expected = work_folders.scored(name, with_config=False), EXPECTED[name]["test"]
    assert found["metrics"] == expected["metrics"]
    np.testing.assert_allclose(sorted(found["scores"]), sorted(expected["scores"]), atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_predict(name):
    found = work_folders.predicted(f"{name}/best.pth", work_folders.first_image(name))
    assert_same_objects(found, EXPECTED[name]["predict"])


def test_the_releases_own_onnx_file():
    found = work_folders.predicted("held_out.onnx", work_folders.first_image("held_out"))
    assert_same_objects(found, EXPECTED["held_out"]["export"])


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_export(name):
    assert_same_objects(work_folders.exported(name), EXPECTED[name]["export"])


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_resume(name):
    found, expected = work_folders.resumed(name), EXPECTED[name]["resume"]
    assert len(expected["losses"]) == work_folders.STEPS_LEFT
    np.testing.assert_allclose(found["losses"], expected["losses"], rtol=1e-4)
    np.testing.assert_allclose(found["weight_norms"], expected["weight_norms"], rtol=1e-3)
    assert found["metrics"] == expected["metrics"]
    assert not list(Path(name).glob("before_*"))
