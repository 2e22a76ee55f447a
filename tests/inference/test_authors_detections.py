"""Against detections that the Swin authors' own code made with the same weights."""

import json

import numpy as np
import pytest
from pycocotools import mask as rle

from swin_det.cli.main import main


@pytest.mark.parametrize("model", ["mask_rcnn", "cascade"])
@pytest.mark.parametrize("execution", ["auto", "batched"])
@pytest.mark.slow
@pytest.mark.usefixtures("full_precision")
def test_all_200_are_found(model, execution, real_data, tmp_path, caplog):
    folder = real_data / "official"
    expected = json.loads((folder / f"detections_{model}.json").read_text())
    images = {str(real_data / "tiny_coco/val2017" / each["file_name"]) for each in expected}
    flags = f"--config {folder}/{model}.py --image-size 448 320 --score 0.05 --out {tmp_path}"
    flags += f" --execution {execution}"
    assert main(["predict", f"{folder}/{model}.pth", *images, *flags.split()]) == 0
    assert "mmdet's heads" not in caplog.text
    found = json.loads((tmp_path / "results.json").read_text())
    assert len(found) == len(expected) == 200

    def is_same(ours, theirs):
        return (
            all(ours[key] == theirs[key] for key in ("file_name", "category_id", "category_name"))
            and np.abs(np.subtract(ours["bbox"], theirs["bbox"])).max() < 0.01
            and abs(ours["score"] - theirs["score"]) < 1e-4
            and (rle.decode(ours["segmentation"]) != rle.decode(theirs["segmentation"])).sum() <= 3
        )

    for theirs in expected:
        found.remove(next(ours for ours in found if is_same(ours, theirs)))
