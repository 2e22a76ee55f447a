"""Intervals: against pycocotools on sets that are really resampled, and by their coverage."""

from dataclasses import replace

import numpy as np
import pytest

from swin_det.data.labels.annotations import read_annotations
from swin_det.data.labels.results import read_results
from swin_det.evaluation.bootstrap import Estimate, draw_weights, resample
from swin_det.evaluation.ranking import weighted_ap
from tests.scenes import evaluated, scenes


def with_copies(truth, found, counts):
    """The set that holds each image so many times, in the same order."""
    drawn = [image for image, count in zip(truth.images, counts, strict=True) for _ in range(count)]

    def copies(items):
        return [
            replace(item, image_id=number)
            for number, image in enumerate(drawn, 1)
            for item in items
            if item.image_id == image.id
        ]

    images = [replace(image, id=number) for number, image in enumerate(drawn, 1)]
    return replace(truth, images=images, instances=copies(truth.instances)), copies(found)


@pytest.mark.parametrize("seed", range(4))
def test_weights_equal_copies_of_images(seed, monkeypatch):
    monkeypatch.setattr("swin_det.evaluation.ranking._VALUES_AT_ONCE", 20)
    truth, found = scenes(seed, images=9, classes=6, crowds=0.15)
    weights = np.vstack([np.ones(9, np.uint8), draw_weights(9)[:4]])
    explicit = [
        evaluated(*with_copies(truth, found, row), ("bbox", "segm"), "pycocotools")
        for row in weights
    ]
    for kind, rankings in evaluated(truth, found, ("bbox", "segm")).rankings.items():
        expected = [each.metrics[f"{kind}_mAP"] for each in explicit]
        assert weighted_ap(rankings.values(), weights) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("kind", ["bbox", "segm"])
@pytest.mark.slow
def test_the_same_on_cocos_own_sample(kind, real_data):
    folder = real_data / "coco_eval_ref"
    truth = read_annotations(folder / "instances_val2014_100.json")
    truth = replace(truth, images=sorted(truth.images, key=lambda image: image.id))
    found = read_results(folder / f"instances_val2014_fake{kind}100_results.json", truth)[0]
    for number, item in enumerate(found):  # copies of a tie within an image would take turns
        item.score += number * 1e-9
    weights = draw_weights(100)[:2]
    expected = [
        evaluated(*with_copies(truth, found, w), [kind], "pycocotools").metrics for w in weights
    ]
    ours = weighted_ap(evaluated(truth, found, [kind]).rankings[kind].values(), weights)
    assert ours == pytest.approx([each[f"{kind}_mAP"] for each in expected], abs=1e-12)


def test_the_draws_never_change():
    """Saved scores are paired with new ones by these."""
    assert draw_weights(5)[[0, -1]].tolist() == [[1, 0, 0, 3, 1], [3, 0, 1, 0, 1]]


def test_ids_and_order_do_not_change_the_pairing():
    truth, found = scenes(0, images=12)

    def renumbered(items):
        return [replace(item, image_id=100 - item.image_id) for item in items]

    images = [replace(image, id=100 - image.id) for image in reversed(truth.images)]
    other = replace(truth, images=images, instances=renumbered(truth.instances))
    one, two = resample(evaluated(truth, found)), resample(evaluated(other, renumbered(found)))
    assert (one.images, one.labels) == (two.images, two.labels)
    assert one.ap["bbox"].minus(two.ap["bbox"]).interval == (0, 0)


def test_a_set_whose_draws_may_have_no_label():
    truth, found = scenes(0, images=8)
    truth = replace(truth, instances=truth.instances[:1])
    ap = resample(evaluated(truth, found)).ap["bbox"]
    assert np.isnan(ap.resampled).any() and 0 <= ap.interval[0] <= ap.value <= ap.interval[1] <= 1


def test_an_interval_stays_within_what_the_figure_can_be():
    assert Estimate(0.01, np.linspace(0, 0.1, 1000), 50).interval[0] == 0
    assert Estimate(0.99, np.linspace(0.9, 1, 1000), 50).interval[1] == 1


def test_an_interval_from_too_little_is_not_narrow():
    few = Estimate(0.9, np.linspace(0.89, 0.91, 1000), 9)
    assert few.interval == (0, 1) and few.minus(few).interval == (-1, 1)
    assert Estimate(1, np.ones(1000), 20).interval == (0.85, 1)


@pytest.mark.parametrize(
    ("images", "classes", "objects"),
    [
        (25, 1, 3),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [(13, 1, 4), (78, 1, 1.1), (100, 3, 3), (50, 30, 6)]
        ),
    ],
)
@pytest.mark.slow
def test_coverage(images, classes, objects):
    """An interval should hold the mean over many sets of that size. The second detector is the
    first with looser boxes."""
    aps, differences = [], []
    for seed in range(200):
        sets = [scenes(seed, images, classes, objects, jitter=jitter) for jitter in (0.08, 0.09)]
        one, two = (resample(evaluated(*each)).ap["bbox"] for each in sets)
        aps.append(one)
        differences.append(two.minus(one))
    for estimates in (aps, differences):
        mean = np.mean([each.value for each in estimates])
        covered = np.mean([each.interval[0] <= mean <= each.interval[1] for each in estimates])
        print(f"coverage {covered:.3f}")
        assert 0.90 <= covered <= 0.995  # three standard errors of 200 trials about 0.95
