"""`eval` of results as other tools write them."""

import json
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pytest

from swin_det import InputError
from swin_det.evaluation.results_file import score
from tests.datasets import folder_of, noise
from tests.predictions import run

BOXES = {0: [30, 9, 20, 12], 1: [50, 36, 20, 18]}  # by class
LINES = "0 0.5 0.25 0.25 0.2{0}\n1 0.75 0.75 0.25 0.3{0}\n"


def yolo_truth(folder, stems, names="[red, blue, green]"):
    files = {"data.yaml": f"train: images/train\nval: images/val\nnames: {names}"}
    for number, name in enumerate(["train/x", *(f"val/{stem}" for stem in stems)]):
        lines = LINES.format("").splitlines()[number % 2]
        files |= {f"images/{name}.png": noise(number), f"labels/{name}.txt": lines}
    return folder_of(folder / "truth", files)


def written(folder, contents, name="found.json"):
    return folder_of(folder, {name: json.dumps(contents)}) / name


@pytest.mark.parametrize("first_class", [0, 1])
@pytest.mark.parametrize(
    ("stems", "ids"),
    [(["a.1", "b"], ["a.1", "b"]), (["002", "001"], [2, 1]), (["10", "2"], [10, 2])],
)
def test_images_by_their_stems(stems, ids, first_class, tmp_path):
    found = [
        dict(image_id=key, category_id=label + first_class, bbox=BOXES[label], score=0.9)
        for key, label in zip(ids, (1, 0), strict=True)
    ]
    metrics = score(yolo_truth(tmp_path, stems), written(tmp_path, found))
    assert metrics["coco/bbox_mAP"] == pytest.approx(1)


@pytest.mark.parametrize(
    "others", [{}, {"classes.txt": "red\nblue"}, {"a.jpg": None, "labels/c.txt": ""}], ids=str
)
def test_a_folder_of_yolos_predictions(others, tmp_path):
    files = {
        "labels/a.txt": "1 .75 .75 .25 .3 .8\n1 .1 .1 .1 .1 .06",
        "labels/b.txt": "0 .5 .25 .25 .2 .9",
    }
    truth, found = yolo_truth(tmp_path, "abc"), folder_of(tmp_path / "runs/found", files | others)
    metrics = score(truth, found)
    assert metrics["coco/bbox_AP/red"] == pytest.approx(1)
    assert metrics["coco/bbox_AP/blue"] == pytest.approx(51 / 101)  # c's object is missed


def coco_truth(boxes, **fields):
    images = [dict(id=n, file_name=f"{n}.png", width=64, height=64) for n in (1, 2)]
    labels = [
        dict(id=n, image_id=n, category_id=1, bbox=b, **fields) for n, b in enumerate(boxes, 1)
    ]
    return dict(images=images, annotations=labels, categories=[dict(id=1, name="red")])


TRUTH = coco_truth([[44, 44, 20, 20], [30, 16, 20, 14]])


@pytest.mark.parametrize(
    ("convert", "form"),
    [
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], r"as centres, \[x, y, width, height\]\."),
        (lambda x, y, w, h: [x, y, x + w, y + h], r"as corners, \[left, top, right, bottom\]\."),
        (lambda *box: [n / 64 for n in box], r"as \[left, top, width, height\], in shares"),
        (lambda x, y, w, h: [n / 64 for n in (y, x, y + h, x + w)], r"\[top, left, .* in shares"),
    ],
)
def test_another_box_form_is_named(convert, form, tmp_path):
    found = [each | dict(bbox=convert(*each["bbox"]), score=0.9) for each in TRUTH["annotations"]]
    with pytest.raises(InputError, match=form):
        score(written(tmp_path, TRUTH, "truth.json"), written(tmp_path, found))


def test_detections_are_not_clipped(tmp_path):
    as_set = coco_truth([[44, 44, 34, 34], [30, 16, 20, 14]], score=0.9)
    truth = written(tmp_path, TRUTH, "truth.json")
    for found in (as_set, as_set["annotations"]):
        metrics = score(truth, written(tmp_path, found))
        assert metrics["coco/bbox_mAP"] == pytest.approx(0.5 * 51 / 101)


def test_mask_ap_leaves_out_images_without_masks(tmp_path):
    triangle = [[44, 44, 64, 44, 64, 64]]
    truth = coco_truth([[44, 44, 20, 20], [5, 5, 9, 9]])
    truth["annotations"][0]["segmentation"] = triangle
    found = [dict(image_id=n, category_id=1, segmentation=triangle, score=n / 30) for n in (1, 2)]
    metrics = score(written(tmp_path, truth, "truth.json"), written(tmp_path, found))
    assert metrics["coco/segm_mAP"] == pytest.approx(1)


def lvis_case(seed):
    random, images, labels, found = np.random.default_rng(seed), [], [], []
    for key in range(1, 13):
        order = (random.permutation(6) + 1).tolist()
        images.append(dict(id=key, width=200, height=200, coco_url=f"val2017/{key}.jpg"))
        images[-1].update(neg_category_ids=order[3:5], not_exhaustive_category_ids=order[:1])
        for category in order * (60 if key == 1 else 2):
            box = random.uniform(10, 95, 4).round().tolist()
            ids = dict(image_id=key, category_id=category)
            if category in order[:3] and (
                random.random() < 0.6 or not any(ids.items() <= each.items() for each in labels)
            ):
                labels.append(ids | dict(id=len(labels) + 1, bbox=box, area=box[2] * box[3]))
            found.append(
                ids | dict(bbox=(box + random.uniform(0, 5, 4)).tolist(), score=random.random())
            )
    categories = [dict(id=n, name=str(n), frequency="rcf"[n % 3]) for n in range(1, 7)]
    return dict(images=images, annotations=labels, categories=categories), found


@pytest.mark.parametrize("seed", range(3))
def test_lvis_is_scored_by_its_own_rule(seed, tmp_path):
    hotcoco = pytest.importorskip("hotcoco")
    truth, found = lvis_case(seed)
    files = written(tmp_path, truth, "lvis_v1_val.json"), written(tmp_path, found)
    with redirect_stdout(StringIO()):
        labels = hotcoco.COCO(str(files[0]))
        oracle = hotcoco.LVISeval(labels, hotcoco.LVISResults(labels, str(files[1])), "bbox")
        oracle.run()
    expected, metrics = oracle.get_results(), score(*files)
    for ours, theirs in dict(mAP="AP", mAP_50="AP50", APr="APr", APc="APc", APf="APf").items():
        assert metrics[f"coco/bbox_{ours}"] == pytest.approx(expected[theirs], abs=1e-9)


def test_results_that_were_cut_are_not_scored_as_whole(trained, shapes, tmp_path, caplog):
    best, results = trained[0] / "best.pth", tmp_path / "results.json"
    assert run(best, shapes / "val", "--out", tmp_path, "--score", 0.05) == 0
    assert score(shapes, results)["coco/bbox_mAP"] > 0
    cut = sorted(record["score"] for record in json.loads(results.read_text()))[-3]
    assert run(best, shapes / "val", "--out", tmp_path, "--score", cut) == 0
    with pytest.raises(InputError, match=rf"score {cut} or more.*--score 0\.05"):
        score(shapes, results)
    score(shapes, written(tmp_path, json.loads(results.read_text())))
    assert "No detection scores under" in caplog.text
