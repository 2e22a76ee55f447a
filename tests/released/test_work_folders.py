"""Work folders that a release was stopped in still test, predict, export and resume as it did."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from swin_det import evaluate, train
from swin_det.evaluation.comparison import compare
from swin_det.weights.checkpoint import read_checkpoint
from swin_det.weights.format_1 import record_in
from tests.helpers import one_and_sweep
from tests.released import work_folders
from tests.released.work_folders import RUNS
from tests.runs import FROZEN, RELEASED

pytestmark = pytest.mark.usefixtures("without_report")
FORMAT_1, FORMAT_2 = "c379106", "3d1479f"


@pytest.fixture(autouse=True, params=[FORMAT_1, FORMAT_2])
def release(request, tmp_path, monkeypatch):
    """The test runs in a copy of the release's files."""
    monkeypatch.chdir(shutil.copytree(RELEASED / request.param, tmp_path / "release"))
    return RELEASED / request.param


def only(commit):
    return pytest.mark.parametrize("release", [commit], indirect=True)


def recorded(name):
    return json.loads(Path("expected.json").read_text())[name]


def assert_same_objects(found, expected):
    """Up to the rounding in which processors differ."""
    assert expected["scores"]
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-4)
    np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=1e-2)
    np.testing.assert_allclose(found["areas"], expected["areas"], atol=2)


@pytest.mark.parametrize("name", RUNS)
def test_test(name):
    found, expected = work_folders.scored(name, with_config=False), recorded(name)["test"]
    assert found["metrics"] == expected["metrics"]
    np.testing.assert_allclose(sorted(found["scores"]), sorted(expected["scores"]), atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_predict(name):
    found = work_folders.predicted(f"{name}/best.pth", work_folders.first_image(name))
    assert_same_objects(found, recorded(name)["predict"])


def test_the_releases_own_onnx_file():
    found = work_folders.predicted("held_out.onnx", work_folders.first_image("held_out"))
    assert_same_objects(found, recorded("held_out")["export"])


@pytest.mark.slow
@pytest.mark.parametrize("name", one_and_sweep("lite", "held_out", "tiled"))
def test_export(name):
    assert_same_objects(work_folders.exported(name), recorded(name)["export"])


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_resume(name, release):
    found, expected = work_folders.resumed(name), recorded(name)["resume"]
    assert len(expected["losses"]) == work_folders.STEPS_LEFT
    np.testing.assert_allclose(found["losses"], expected["losses"], rtol=1e-4)
    np.testing.assert_allclose(found["weight_norms"], expected["weight_norms"], rtol=1e-3)
    assert found["metrics"] == expected["metrics"]
    assert not list(Path(name).glob("before_*"))
    before, after = (read_checkpoint(f / name / "last.pth") for f in (release, Path()))
    groups = [len(each.extras["optimizer"]["param_groups"]) for each in (before, after)]
    assert groups[1] <= 3 and groups[0] > 50


@pytest.mark.parametrize("name", RUNS)
def test_test_with_the_config(name):
    """The release took the `image_size` of lite's config for a flag, and scored it otherwise."""
    assert (
        work_folders.scored(name, with_config=True)["metrics"] == recorded(name)["test"]["metrics"]
    )


@only(FORMAT_1)
def test_the_choices_of_format_1():
    held_out, tiled, lite = (read_checkpoint(f"{name}/last.pth").record for name in RUNS)
    assert (held_out.image_size, tiled.image_size, lite.image_size) == ((96, 96), (96, 96), None)
    assert held_out.hold_out.covers_classes and tiled.hold_out is None
    assert held_out.value_range[1] > 255 and tiled.value_range is None
    assert (tiled.tile, tiled.started_from, lite.tile) == (96, "held_out/best.pth", None)
    assert (lite.epochs, lite.proposals, lite.max_detections) == (44, 20, None)
    assert lite.category_ids == (("disc", 1), ("square", 2), ("triangle", 3))


@only(FORMAT_1)
def test_a_configs_own_variables_are_no_choices_of_its_run():
    config = read_checkpoint("lite/last.pth").config
    variables = dict(
        tile=512, proposals=300, max_detections=7, boxes_only=True, category_ids=[4, 9]
    )
    spec = record_in(config | variables)
    assert spec == replace(record_in(config), proposals=None, category_ids=())


@pytest.mark.slow
@only(FORMAT_1)
def test_lite_with_its_unused_stage_starts_a_run_without():
    options = dict(data="8_bit", epochs=1, work_dir="new", cfg_options=FROZEN)
    scores = train("lite.py", start_from="lite/best.pth", **options)
    assert scores == recorded("lite")["test"]["metrics"]
    before, after = (read_checkpoint(f"{name}/best.pth").weights for name in ("lite", "new"))
    unused = {name for name in before if "stages.3." in name or "stages.2.downsample" in name}
    assert before.keys() - after.keys() == unused != set()


@only(FORMAT_2)
def test_the_scores_of_a_finished_run_pair_with_new_ones():
    evaluate("finished/best.pth", data="12_bit", work_dir="again")
    released, again = compare(["finished", "again"])
    assert released["box_ap"] == pytest.approx(again["box_ap"]) and released["box_ap"] > 0
    one, other = (
        json.loads(Path(name, "scores.json").read_text()) for name in ("finished", "again")
    )
    assert one["ap"]["bbox"]["resampled"] == other["ap"]["bbox"]["resampled"]
