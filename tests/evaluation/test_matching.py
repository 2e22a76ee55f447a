"""Our matching and its figures against pycocotools', on scenes made to be awkward."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_det.data.geometry.masks import outline_of
from swin_det.data.geometry.objects import Annotation
from swin_det.evaluation.coco import limit_of, score_detections
from tests.scenes import scenes


def on_a_grid(seed, images, classes, objects):
    """Few places, sides and scores, so that IoUs and scores tie and areas lie on the bounds."""
    random = np.random.default_rng(seed)

    def item(**more):
        box = [
            *random.choice([0, 16, 32], 2).tolist(),
            *random.choice([16, 32, 48, 96, 128], 2).tolist(),
        ]
        ids = int(random.integers(images)) + 1, int(random.integers(classes)) + 1
        return Annotation(*ids, box, outline_of(box), box[2] * box[3], **more)

    labels = [item(iscrowd=int(random.random() < 0.15)) for _ in range(objects)]
    for label in labels[::7]:
        label.segmentation = None
    found = [item(score=random.integers(5) / 4) for _ in range(random.integers(4 * objects + 2))]
    truth = scenes(0, images, classes)[0]
    return replace(truth, images=truth.images[::-1], instances=labels), found


@settings(max_examples=80)
@given(
    st.integers(0, 999),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(0, 40),
    st.sampled_from([None, 1, 3, 12]),
)
def test_every_figure_is_that_of_pycocotools(seed, images, classes, objects, limit):
    truth, found = on_a_grid(seed, images, classes, objects)
    ours = score_detections(truth, found, max_detections=limit)
    theirs = score_detections(truth, found, scorer="pycocotools", max_detections=limit)
    assert ours.metrics == pytest.approx(theirs.metrics, abs=1e-12)


def test_a_precision_curve_averages_to_ap50():
    evaluation = score_detections(*scenes(0, images=20, classes=1, crowds=0.1))
    curve = evaluation.rankings["bbox"][0].precision()
    assert curve.mean() == pytest.approx(evaluation.metrics["bbox_mAP_50"]) and curve[0] > curve[-1]


def test_a_models_classes_do_not_change_a_score():
    truth, found = scenes(0, images=10)
    found = [item for item in found if item.category_id == 1]
    extra = [replace(item, category_id=4) for item in found]
    alone = score_detections(truth, found)
    assert alone.metrics["bbox_AP/class 2"] == 0 < alone.metrics["bbox_AP/class 1"]
    of_model = score_detections(truth, found + extra, model_classes=["other", "class 1"])
    assert of_model.metrics == alone.metrics and of_model.class_of_id[4] == "other"


@pytest.mark.parametrize(
    ("objects", "classes", "limit"), [(100, 1, 100), (101, 1, 200), (200, 2, 100), (400, 2, 300)]
)
def test_the_limit_is_cocos_unless_one_class_fills_an_image(objects, classes, limit):
    labels = [Annotation(1, n % classes + 1, [n, 0, 1, 1]) for n in range(objects)]
    assert limit_of(replace(scenes(0, 1)[0], instances=labels)) == limit
