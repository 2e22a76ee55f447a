"""Test-time augmentation: its views, its voting, and the same result by every road."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from swin_det import Detector, InputError, evaluate
from swin_det.choices import View
from swin_det.cli.main import main
from swin_det.config.flips import drop_flips
from swin_det.config.image_size import set_image_size
from swin_det.config.loading import load_config
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.voting import Vote, merge_votes
from swin_det.inference.augmented import AugmentedPredictor
from swin_det.inference.base import Options
from swin_det.inference.detections import Detections
from swin_det.planning.views import Variety, variety_in_training, views_of
from swin_det.weights.checkpoint import read_checkpoint, write_checkpoint
from tests.predictions import assert_same


def square(x, score, label=0, side=10):
    mask = CroppedMask(np.ones((side, side), bool), x, 0)
    return Detection(np.array([x, 0, x + side, side], float), score, label, mask)


def test_voting_by_hand():
    seen = [[square(0, 0.6), square(1, 0.1)], [square(2, 0.2), square(0, 0.4, label=1)], []]
    votes = [Vote.of(item, view) for view, items in enumerate(seen) for item in items]
    both, other_class, second_in_view = merge_votes(votes, views=3)
    assert both.score == pytest.approx(0.8 / 3) and both.box == pytest.approx([0.5, 0, 10.5, 10])
    assert both.mask.box == (0, 0, 10, 10) and both.mask.pixels.all()
    assert (other_class.label, second_in_view.box[0]) == (1, 1)
    assert len(merge_votes(votes, 3, min_score=0.1)) == len(merge_votes(votes, 3, limit=2)) == 2


def test_masks_without_boxes_and_boxes_with_empty_masks():
    boxless = [Vote.of(square(x, 0.5)._replace(box=np.zeros(4)), n) for n, x in enumerate((5, 6))]
    assert [item.score for item in merge_votes(boxless, 2)] == [0.5]
    empty = square(0, 0.5)._replace(mask=CroppedMask.of(np.zeros((2, 2), bool)))
    (merged,) = merge_votes([Vote.of(empty, 0), Vote.of(empty, 1)], 2)
    assert not merged.mask.pixels.size


class BrightFinder:
    """Finds each grey level as an object, exactly."""

    classes, has_masks = ("bright",), True

    def with_resizing(self, steps):
        return self

    def limit(self, options):
        return None, ""

    def predict(self, images, options):
        (image,) = images
        masks = [CroppedMask.of(image[..., 0] == level) for level in range(1, image.max() + 1)]
        rows = [Detection(np.array(mask.box, float), 0.75, 0, mask) for mask in masks]
        return [Detections.of(rows, self.classes, image.shape[:2], True)]


@pytest.mark.parametrize("flip", [(), (0,), (1,), (0, 1)])
def test_every_mirror_is_undone(flip):
    image = np.zeros((31, 50, 3), np.uint8)
    image[3:12, 5:21] = np.tri(9, 16)[..., None]
    (plain,) = BrightFinder().predict([image], Options())
    (found,) = AugmentedPredictor(BrightFinder(), [View((), (flip,))]).predict([image], Options())
    assert (found.boxes == plain.boxes).all() and (found.masks == plain.masks).all()


def test_memory_does_not_grow_with_views_times_pixels():
    image = np.zeros((1200, 1200, 3), np.uint8)
    for level in range(1, 11):
        image[level * 100 : level * 100 + 40, 100:140] = level
    peaks = []
    for views in (2, 12):
        tracemalloc.start()
        AugmentedPredictor(BrightFinder(), [View((), ((1,),) * views)]).predict([image], Options())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def sizes_and_flips(cfg):
    views = views_of(cfg, variety_in_training(cfg))
    return [(view.resizing[0]["scale"], view.flips) for view in views]


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ("mask_rcnn_swin_t_lite", [(448, 320), (336, 240)]),
        ("mask2former_swin_t", [(448, 320), (336, 240), (560, 400)]),
        ("demo", [(448, 320)]),
    ],
)
def test_the_usual_views_are_those_that_training_had(config, sizes):
    set_image_size(cfg := load_config(config), (448, 320))
    assert sizes_and_flips(cfg) == [(size, ((), (1,))) for size in sizes]
    drop_flips(cfg)
    assert sizes_and_flips(cfg) == [(size, ((),)) for size in sizes]


def test_a_configs_own_views_follow_the_image_size():
    cfg = load_config("mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py")
    assert sizes_and_flips(cfg) == [((side, side), ((1,), ())) for side in (640, 320, 960)]
    set_image_size(cfg, (96, 96))
    assert [size for size, _ in sizes_and_flips(cfg)] == [(96, 96), (48, 48), (144, 144)]
    assert {view.resizing[1]["size"] for view in views_of(cfg, Variety())} == {(160, 160)}


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (dict(type="os.system"), "has the step os.system"),
        (dict(type="RandomFlip", prob=0.5), "a prob of 0 or 1"),
        (dict(type="TestTimeAug", transforms=[[]]), "lists of one or more steps"),
        (dict(type="TestTimeAug", transforms=[[dict(type="Pad")] * 9] * 2), "over 64 views"),
    ],
)
def test_views_that_cannot_be_undone_are_refused(step, cause):
    cfg = load_config("demo")
    cfg.tta_pipeline = [step]
    with pytest.raises(InputError, match=cause):
        views_of(cfg, Variety())


def changed_copy(source, target, **config):
    checkpoint = read_checkpoint(source)
    meta = checkpoint.meta | dict(cfg_dict=checkpoint.config | config)
    meta["run"] = replace(checkpoint.record, no_flip=config.get("no_flip", False)).to_saved()
    write_checkpoint(dict(state_dict=checkpoint.weights, meta=meta), target)
    return target


def test_a_checkpoint_keeps_its_views_and_its_no_flip(trained, shapes, tmp_path):
    best, photo = trained[0] / "best.pth", shapes / "val/0001.png"
    plain = Detector.load(best).predict(photo)
    pipeline = read_checkpoint(best).config["test_dataloader"]["dataset"]["pipeline"]
    mirrored = [*pipeline, dict(type="RandomFlip", prob=1.0)]

    detector = Detector.load(changed_copy(best, tmp_path / "a.pth", tta_pipeline=mirrored))
    found = detector.predict(photo, tta=True)
    by_hand = detector.predict(Image.open(photo).transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    assert (found.scores == by_hand.scores).all() and (
        found.masks == by_hand.masks[..., ::-1]
    ).all()

    unmirrored = changed_copy(best, tmp_path / "b.pth", tta_pipeline=mirrored, no_flip=True)
    assert_same(Detector.load(unmirrored).predict(photo, tta=True), plain)

    faulty = Detector.load(changed_copy(best, tmp_path / "c.pth", tta_pipeline=[dict(type="x")]))
    assert_same(faulty.predict(photo), plain)


@pytest.mark.filterwarnings("ignore:An image reached")
def test_test_and_predict_agree(trained, shapes, tmp_path, without_report, capsys):
    best = trained[0] / "best.pth"
    plain = evaluate(best, data=shapes, work_dir=tmp_path / "plain")
    scores = evaluate(best, data=shapes, work_dir=tmp_path / "tta", tta=True, batch_size=2)
    assert scores != plain and scores["coco/segm_mAP"] > 0.5 * plain["coco/segm_mAP"] > 0
    tested = json.loads((tmp_path / "tta/detections.json").read_text())
    tested = [each for each in tested if each["score"] >= 0.2]

    command = ["predict", best, shapes / "val", "--out", tmp_path, "--tta", "--score=0.2"]
    assert main(list(map(str, command))) == 0
    found = json.loads((tmp_path / "results.json").read_text())
    assert [each["segmentation"] for each in found] == [each["segmentation"] for each in tested]

    capsys.readouterr()
    assert main(["compare", str(tmp_path / "plain"), str(tmp_path / "tta"), "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert (first["settings"]["test-time views"], second["settings"]["test-time views"]) == (
        None,
        2,
    )


def test_with_tiles(trained, shapes):
    photo = np.asarray(Image.open(shapes / "val/0001.png"))
    photo = np.pad(photo, ((0, 0), (0, 120), (0, 0)), "edge")
    detector = Detector.load(trained[0] / "best.pth")
    plain, found = (detector.predict(photo, tile=128, tta=tta, score=0.2) for tta in (False, True))
    assert found.masks.shape[1:] == photo.shape[:2] and found.scores[0] != plain.scores[0]
    overlaps = (found.masks & plain.masks[0]).sum((1, 2)) / (found.masks | plain.masks[0]).sum(
        (1, 2)
    )
    assert overlaps.max() > 0.7
