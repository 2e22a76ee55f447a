import json
import shutil

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_det.cli.main import main
from swin_det.constants import SCORERS
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import read_annotations
from swin_det.data.labels.earlier_holdout import divide
from swin_det.errors import InputError
from swin_det.evaluation.coco import FIGURES, score_detections
from swin_det.evaluation.results_file import score
from tests.datasets import annotation_file, edited_copy, first, for_each, renumbered


def write(path, records):
    path.write_text(json.dumps(records))
    return path


def jittered(truth):
    random = np.random.default_rng(0)
    return [
        {key: label[key] for key in ("image_id", "category_id")}
        | dict(bbox=(label["bbox"] + random.normal(0, 3, 4)).tolist(), score=random.integers(4) / 4)
        for label in json.loads(truth.read_text())["annotations"] * 2
    ]


@pytest.mark.parametrize("scorer", [None, *SCORERS])
def test_equal_to_pycocotools(scorer, shapes, tmp_path):
    truth = annotation_file(shapes, "train")
    found = write(tmp_path / "found.json", jittered(truth))
    run = COCOeval(COCO(truth), COCO(truth).loadRes(str(found)), "bbox")
    run.evaluate(), run.accumulate(), run.summarize()
    scores = score(truth, found, scorer)
    expected = [None if figure < 0 else pytest.approx(figure, abs=1e-12) for figure in run.stats]
    assert [scores[f"coco/bbox_{key}"] for key in FIGURES] == expected


@pytest.mark.parametrize("scorer", [None, *SCORERS])
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_cocos_own_sample(kind, scorer, real_data):
    folder = real_data / "coco_eval_ref"
    found = folder / f"instances_val2014_fake{kind}100_results.json"
    scores = score(folder / "instances_val2014_100.json", found, scorer)
    expected = json.loads((folder / "expected.json").read_text())[kind]
    assert [scores[f"coco/{kind}_{key}"] for key in FIGURES] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("tool", ["roboflow", "makesense"])
def test_real_exports_score_1_against_themselves(tool, real_data):
    scores = score(*[real_data / "exports" / f"{tool}.json"] * 2)
    assert scores["coco/bbox_mAP"] == scores["coco/segm_mAP"] == 1


@pytest.mark.parametrize(
    "edit",
    [
        renumbered(lambda key: f"id-{key}"),
        first("annotations", bbox=[-40, 100, 90, 90]),
        first("annotations", segmentation=None),
        for_each("images", lambda record: record.update(width=None, height=None)),
    ],
)
def test_the_truth_as_results_scores_1(edit, shapes, tmp_path):
    truth = annotation_file(edited_copy(shapes, tmp_path, edit), "val")
    labels = json.loads(truth.read_text())["annotations"]
    scores = score(truth, write(tmp_path / "found.json", [r | dict(score=1) for r in labels]))
    assert scores["coco/bbox_mAP"] == scores["coco/segm_mAP"] == 1


@pytest.mark.parametrize("scorer", SCORERS)
def test_no_detections_score_0_and_no_labels_give_a_reason(scorer, shapes, tmp_path, capsys):
    command = ["eval", str(annotation_file(shapes, "val")), str(write(tmp_path / "none.json", []))]
    assert main([*command, "--json", "--scorer", scorer]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["coco/bbox_mAP"], scores["coco/segm_AP/disc"]) == (0, 0)
    assert scores["coco/bbox_mAP_l"] is None
    main(command)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "AP large" in line)
    assert "n/a" in line and "no labelled object is large" in line


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(image_id=99), "unknown images"),
        (dict(category_id=0), "label numbers"),
        (dict(score=None), "no score"),
        (dict(segmentation=dict(size=[128, 128], counts="12")), "add up"),
    ],
)
def test_bad_results_are_refused(fields, message, shapes, tmp_path):
    truth = annotation_file(shapes, "val")
    with pytest.raises(InputError, match=f"{message}"):
        score(truth, write(tmp_path / "found.json", [jittered(truth)[0] | fields]))


def test_mistakes_worked_by_hand(tmp_path):
    def box(category, x, **fields):
        return dict(image_id=1, category_id=category, bbox=[x, 0, 10, 10], **fields)

    labels = [box(1, 0), box(1, 20), box(2, 40), box(2, 60), box(1, 80, iscrowd=1)]
    categories = [dict(id=1, name="a"), dict(id=2, name="b")]
    contents = dict(images=[dict(id=1), dict(id=2)], categories=categories, annotations=labels)
    found = [
        box(1, 0, score=0.9),  # right
        box(2, 20, score=0.8),  # the wrong class
        box(1, 80, score=0.8),  # on a crowd
        box(2, 100, score=0.7),  # on nothing
        box(2, 42, score=0.6),  # right, but loose
        box(1, 120, score=0.1),  # too weak to count
    ]
    truth = read_annotations(write(tmp_path / "truth.json", contents))
    found = [Annotation(**item) for item in found]
    mistakes = score_detections(truth, found, ["bbox"]).mistakes
    assert mistakes.threshold == 0.35  # midway between the last to keep and the first to drop
    assert mistakes.rates.scores.tolist() == [0.9, 0.8, 0.7, 0.6, 0.1]
    assert mistakes.rates.precision.tolist() == [1, 1 / 2, 1 / 3, 2 / 4, 2 / 5]
    assert mistakes.rates.recall.tolist() == [1 / 4, 1 / 4, 1 / 4, 2 / 4, 2 / 4]
    assert "4 detections for 4 objects, with precision 0.50, recall 0.50" in mistakes.advice
    verdicts = [mistakes.verdicts.get(id(item)) for item in (*truth.instances, *found)]
    assert verdicts[:5] == [None, "wrong class", None, "missed", None]
    assert verdicts[5:] == [None, "wrong class", None, "false", None, None]
    assert mistakes.confusion.tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 0]]
    assert mistakes.by_image == {1: 3, 2: 0}
    assert mistakes.lowest_iou == {1: pytest.approx(8 / 12), 2: 1}


def test_data_is_scored_on_its_hold_out_and_truth_as_a_whole(shapes, tmp_path, capsys):
    truth = shutil.copy(annotation_file(shapes, "train"), tmp_path / "result.json")
    held_out = divide(read_annotations(truth), covers_classes=True)["val"].instances
    perfect = [item.to_coco() | dict(score=1) for item in held_out]
    results = str(write(tmp_path / "found.json", perfect))

    def box_ap(*arguments):
        assert main(["eval", *map(str, arguments), results, "--json"]) == 0
        printed, told = capsys.readouterr()
        return json.loads(printed)["coco/bbox_mAP"], told

    ap, told = box_ap("--data", tmp_path)
    assert ap == pytest.approx(1) and "the 2 of its 8 images that training holds out" in told
    for whole in ([tmp_path], [truth], ["--data", tmp_path, "--val-file", truth]):
        ap, told = box_ap(*whole)
        assert ap < 0.5 and "8 images" in told and "warning" not in told
    truth.rename(tmp_path / "instances_val2017.json")  # as in a download of COCO's val2017 alone
    ap, told = box_ap("--data", tmp_path)
    assert ap < 0.5 and "All images" in told
