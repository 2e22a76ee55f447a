"""The kinds of mistake and their costs, by hand and against the tidecv package."""

import csv
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import read_annotations
from swin_det.data.labels.results import read_results
from swin_det.evaluation.error_types import ERROR_KINDS, break_down
from swin_det.reporting.detection_files import write_mistakes
from tests.scenes import evaluated, scenes


def assert_as_tide(truth, found, monkeypatch):
    from tidecv import TIDE, Data

    # TIDE's recalls differ from COCO's in the last bit, which can move a step of the curve.
    monkeypatch.setattr("swin_det.evaluation.ranking.RECALLS", np.arange(101) / 100)
    labels, detections, tide = Data("labels"), Data("detections"), TIDE()
    for image in truth.images:
        labels.add_image(image.id, image.file_name)
    for item in truth.instances:
        labels.add_ground_truth(item.image_id, item.category_id, item.bbox)
    for item in found:
        detections.add_detection(item.image_id, item.category_id, item.score, item.bbox)
    run = tide.evaluate(labels, detections, mode=TIDE.BOX)
    kind_of = dict(zip(["Miss", "Bkg", "Cls", "Loc", "Dupe", "Both"], ERROR_KINDS, strict=True))
    costs = {kind_of[name]: c / 100 for name, c in tide.get_main_errors()["detections"].items()}
    ours = break_down(evaluated(truth, found))
    assert ours.costs == pytest.approx(costs, abs=1e-12) and max(costs.values()) > 0.01
    assert Counter(e.kind for e in ours.errors) == Counter(
        kind_of[e.short_name] for e in run.errors
    )


@pytest.mark.parametrize("seed", range(5))
def test_equal_to_tide(seed, monkeypatch):
    assert_as_tide(*scenes(seed, images=25), monkeypatch)


def test_equal_to_tide_on_cocos_own_sample(real_data, monkeypatch):
    """Without what TIDE counts and COCO does not: crowds, classes with no label, and ties."""
    folder = real_data / "coco_eval_ref"
    truth = read_annotations(folder / "instances_val2014_100.json")
    truth = replace(truth, instances=[item for item in truth.instances if not item.iscrowd])
    found = read_results(folder / "instances_val2014_fakebbox100_results.json", truth)[0]
    labelled = {item.category_id for item in truth.instances}
    found = [replace(item, score=item.score + n * 1e-9) for n, item in enumerate(found)]
    assert_as_tide(truth, [item for item in found if item.category_id in labelled], monkeypatch)


def test_a_row_for_each_mistake(tmp_path):
    def box(x, kind, score=1.0, width=10, **more):
        return Annotation(1, kind, [x, 0, width, 10], area=100, score=score, **more)

    labels = [box(0, 1), box(20, 1), box(40, 1), box(60, 2), box(100, 1, width=50, iscrowd=1)]
    found = [box(0, 1, 0.9), box(1, 1, 0.8), box(20, 2, 0.7), box(45, 1, 0.6), box(80, 1, 0.95)]
    found += [box(110, 1, 0.99), box(65, 1, 0.1)]
    names = {1: "=1+1", 2: "été, 007"}
    truth = replace(scenes(0, 1)[0], instances=labels, categories=names, all_categories=names)
    evaluation = evaluated(truth, found)
    write_mistakes(evaluation, break_down(evaluation).errors, path := tmp_path / "mistakes.csv")
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert [(r["kind"], r["class"], r["score"], r["left"], r["labelled_as"]) for r in rows] == [
        ("background", "'=1+1", "0.95", "80", ""),
        ("duplicate", "'=1+1", "0.8", "1", "'=1+1"),
        ("wrong class", "été, 007", "0.7", "20", "'=1+1"),
        ("loose box", "'=1+1", "0.6", "45", "'=1+1"),
        ("wrong class", "'=1+1", "0.1", "65", "été, 007"),
        ("missed", "été, 007", "", "60", ""),
    ]
    assert (rows[3]["image"], rows[3]["right"], rows[3]["iou"]) == ("1.png", "55", "0.333")


def test_with_no_detection_every_label_is_missed():
    truth, _ = scenes(0, images=5)
    errors, costs = break_down(evaluated(truth, []))
    assert [error.kind for error in errors] == ["missed"] * len(truth.instances)
    assert costs == dict.fromkeys(ERROR_KINDS, 0) | dict(missed=1)
