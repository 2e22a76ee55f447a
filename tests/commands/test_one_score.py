"""Validation, both roads of `test`, `test` of the ONNX file and `eval` agree."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from swin_det import evaluate, train
from swin_det.evaluation.comparison import compare
from swin_det.evaluation.results_file import score
from swin_det.export.writing import export
from tests.datasets import annotation_file
from tests.helpers import one_and_sweep
from tests.runs import FROZEN

GRID, SIDE = 8, 128  # of the mosaic that crowds an image, and of the demo's images


def awkward_set(folder, source, seed):
    """Its validation set has a crowded image, empty ones, and many classes that training lacks."""
    random = np.random.default_rng(seed)
    shutil.copytree(source, folder)
    contents = json.loads(annotation_file(folder, "val").read_text())
    images, labels = contents["images"], contents["annotations"]
    mosaic, crowd = Image.new("RGB", (GRID * SIDE,) * 2), []
    for cell, image in enumerate(random.choice(images, GRID**2)):
        corner = np.multiply(divmod(cell, GRID), SIDE)
        mosaic.paste(Image.open(folder / "val" / image["file_name"]), tuple(corner.tolist()))
        for label in (each for each in labels if each["image_id"] == image["id"]):
            outline = (np.reshape(label["segmentation"], (-1, 2)) + corner).reshape(1, -1)
            crowd.append(dict(image_id=90, category_id=1, segmentation=outline.tolist()))
    mosaic.save(folder / "val/crowded.png")
    Image.new("RGB", (SIDE, SIDE), tuple(random.integers(256, size=3).tolist())).save(
        folder / "val/empty.png"
    )
    images += [dict(id=90, file_name="crowded.png"), dict(id=91, file_name="empty.png")]
    contents["categories"] += [
        dict(id=n, name=f"class {n}") for n in range(4, 4 + random.integers(30, 300))
    ]
    unknown = [label | dict(category_id=4 + n % 3) for n, label in enumerate(labels[::3])]
    contents["annotations"] = [each for each in labels if each["image_id"] != 2] + crowd + unknown
    annotation_file(folder, "val").write_text(json.dumps(contents))
    assert len(crowd) > 100
    return folder


@pytest.mark.parametrize(
    ("seed", "tile"), [(0, 128), *one_and_sweep((1, None), (2, None), (3, 128))]
)
def test_one_ap(seed, tile, trained, shapes, tmp_path, monkeypatch, without_report):
    monkeypatch.chdir(tmp_path)
    data = awkward_set(tmp_path / "data", shapes, seed)
    options = dict(data=data, epochs=1, seed=seed, tile=tile, cfg_options=FROZEN)
    validated = train("demo", start_from=trained[0] / "best.pth", work_dir="run", **options)
    assert validated["coco/segm_mAP"] > 0 == validated["coco/bbox_AP/class 4"]

    export("run/best.pth", "model.onnx", "end-to-end")
    assert evaluate("run/best.pth", data=data, work_dir="alone") == validated
    assert evaluate("demo", "run/best.pth", data=data, work_dir="in_runner") == validated
    exported = evaluate("model.onnx", data=data, work_dir="exported")
    assert exported == pytest.approx(validated, abs=2e-3)
    for folder in ("run", "alone", "exported"):
        saved = json.loads((tmp_path / folder / "metrics.json").read_text())
        evaluated = score(data, f"{folder}/detections.json", as_in_training=True)
        assert {key: value and round(value, 3) for key, value in evaluated.items()} == saved
    for record in compare(["run", "alone", "in_runner", "exported"])[1:]:
        assert record["box_difference"] == pytest.approx(0, abs=1e-3)
