"""An exported file works with only the packages that the manual's installation for it brings."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image
from pycocotools import mask as rle

from swin_det import Detector
from tests.manual import ROOT
from tests.runs import RELEASED

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/onnx.md").read_text()
RELEASE = RELEASED / "3d1479f"


def with_requirements(names):
    for name in names:
        yield canonicalize_name(name)
        needs = map(Requirement, requires(name) or ())
        yield from with_requirements(r.name for r in needs if not r.marker or r.marker.evaluate())


@pytest.fixture
def run(tmp_path):
    """Run a program in which no other installed package can be imported."""
    kept = {
        "swin-det",
        *with_requirements(re.search(r"pip install (onnxruntime .*)", PAGE)[1].split()),
    }
    provided = packages_distributions().items()
    absent = {
        module for module, owners in provided if kept.isdisjoint(map(canonicalize_name, owners))
    }
    assert {"torch", "mmdet", "cv2", "onnx"} <= absent
    start = f"import sys; sys.modules.update(dict.fromkeys({absent - sys.stdlib_module_names}))\n"
    shutil.copy(RELEASE / "held_out.onnx", tmp_path / "model.onnx")

    def run(program, *arguments):
        command = [sys.executable, "-c", start + program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_the_manuals_program_tiles_scales_and_draws(run, tmp_path):
    photo = np.tile(Image.open(RELEASE / "12_bit/images/0001.png"), (5, 6))
    Image.fromarray(photo).save(tmp_path / "photo.jpg", "TIFF")
    ended = run(
        re.search(r"```python\n(import json\n\nfrom swin_det.*?)```", PAGE, re.S)[1].replace(
            "512", "128"
        )
    )
    assert ended.returncode == 0, ended.stderr
    found = json.loads(ended.stdout)
    expected = Detector.load(RELEASE / "finished/best.pth").predict(photo, tile=128, score="auto")
    assert found["class_names"] == expected.class_names != [] and found["size"] == [640, 768]
    np.testing.assert_allclose(sorted(found["boxes"]), sorted(expected.boxes.tolist()), atol=1e-2)
    assert (rle.decode(found["masks"]).any(2) != expected.masks.any(0)).mean() < 1e-4
    assert Image.open(tmp_path / "drawn.jpg").size == (768, 640)


def test_the_commands(run):
    program, data = "from swin_det.cli.main import main; sys.exit(main())", RELEASE / "12_bit"
    for arguments in (
        ["predict", "model.onnx", data, "--out", "found", "--agnostic-nms", "--save", "csv"],
        ["test", "model.onnx", "--data", data, "--work-dir", "tested"],
        ["compare", "tested", RELEASE / "finished"],
    ):
        ended = run(program, *arguments)
        assert ended.returncode == 0, ended.stderr
    ended = run(program, "predict", RELEASE / "finished/best.pth", data, "--out", "found")
    assert ended.returncode == 2 and "This needs torch" in ended.stderr
