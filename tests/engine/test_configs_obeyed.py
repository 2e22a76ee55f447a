"""Configs that mmdet runs, and that must mean here what they mean there."""

import multiprocessing
import signal
import time

import pytest

from swin_det import Detector, InputError, evaluate, train
from swin_det.engine.signals import StopRequest
from tests.datasets import edited_copy, for_each
from tests.runs import load

pytestmark = pytest.mark.usefixtures("without_report")

PURE_PYTHON = """
from mmcv.ops import nms
from mmcv.transforms import LoadImageFromFile
from mmengine.dataset import DefaultSampler
from mmengine.hooks import CheckpointHook
from mmengine.optim import LinearLR, OptimWrapper
from mmengine.runner import EpochBasedTrainLoop, TestLoop, ValLoop
from torch.nn import GroupNorm
from torch.optim import AdamW

from swin_det import SwinBackbone
from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, Resize
from mmdet.evaluation import CocoMetric
from mmdet.models import FCOS, FPN, DetDataPreprocessor, FCOSHead

model = dict(
    type=FCOS,
    data_preprocessor=dict(type=DetDataPreprocessor, mean=[128] * 3, std=[64] * 3),
    backbone=dict(type=SwinBackbone, embed_dims=4, depths=(1, 1), num_heads=(1, 1), window_size=4),
    neck=dict(type=FPN, in_channels=[4, 8], out_channels=4, num_outs=2),
    bbox_head=dict(
        type=FCOSHead, num_classes=80, in_channels=4, feat_channels=4, stacked_convs=1,
        strides=[4, 8], regress_ranges=((-1, 16), (16, 1e8)),
        norm_cfg=dict(type=GroupNorm, num_groups=2),
    ),
    test_cfg=dict(nms_pre=9, score_thr=0, nms=dict(type=nms, iou_threshold=0.5), max_per_img=9),
)
_steps = [dict(type=LoadImageFromFile), dict(type=LoadAnnotations)]
_steps += [dict(type=Resize, scale=(64, 64)), dict(type=PackDetInputs)]
train_dataloader = val_dataloader = test_dataloader = dict(
    batch_size=4,
    sampler=dict(type=DefaultSampler),
    dataset=dict(type=CocoDataset, ann_file="a.json", pipeline=_steps),
)
val_evaluator = test_evaluator = dict(type=CocoMetric, ann_file="a.json")
train_cfg = dict(type=EpochBasedTrainLoop, max_epochs=12)
val_cfg, test_cfg = dict(type=ValLoop), dict(type=TestLoop)
optim_wrapper = dict(type=OptimWrapper, optimizer=dict(type=AdamW, lr=1e-3))
param_scheduler = [dict(type=LinearLR, start_factor=0.001, by_epoch=False, begin=0, end=500)]
default_hooks = dict(checkpoint=dict(type=CheckpointHook, interval=1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("scope", [None, "mmdet"])
def test_a_pure_python_config_trains_tests_and_predicts(scope, shapes, tmp_path):
    (config := tmp_path / "config.py").write_text(f"{PURE_PYTHON}default_scope = {scope!r}")
    scores = train(config, data=shapes, epochs=1, work_dir=tmp_path / "run")
    assert scores["coco/bbox_mAP"] is not None
    assert load(tmp_path / "run")["meta"]["cfg_dict"]["param_scheduler"][0]["end"] == 2
    best = tmp_path / "run/best.pth"
    assert evaluate(config, best, data=shapes, work_dir=tmp_path / "test") == scores
    assert len(Detector.load(best).predict(shapes / "val/0001.png", score=0)) > 0


def test_an_endless_sampler_gives_every_epoch(tiny, shapes, tmp_path):
    options = {"train_dataloader.sampler.type": "InfiniteSampler", "train_cfg.val_interval": 9}
    train(tiny, data=shapes, epochs=3, batch_size=4, work_dir=tmp_path, cfg_options=options)
    assert load(tmp_path)["meta"]["iter"] == 6


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_a_child_process_has_none_of_our_signal_handlers():
    before = handlers()
    with StopRequest().listening():
        assert handlers() != before
        pool = multiprocessing.get_context("fork").Pool(1)
        in_child = pool.apply(handlers)
        pool.close()
    assert in_child == before == handlers()


def test_a_child_that_is_ended_as_it_starts_ends():
    with StopRequest().listening():
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_mmdets_voc_metric_ends(tiny, shapes, tmp_path):
    metric = dict(_delete_=True, type="VOCMetric", metric="mAP", eval_mode="11points")
    options = dict(val_evaluator=metric)
    scores = train(tiny, data=shapes, epochs=1, work_dir=tmp_path, cfg_options=options)
    assert 0 <= scores["pascal_voc/mAP"] <= 1


def test_each_class_has_its_ap_at_another_iou(trained, shapes, tmp_path):
    def at(*ious):
        options = {"test_evaluator.iou_thrs": list(ious), "test_evaluator.classwise": True}
        return evaluate(
            trained[0] / "best.pth", data=shapes, work_dir=tmp_path, cfg_options=options
        )

    scores = at(0.3)
    for kind in ("bbox", "segm"):
        by_class = [value for key, value in scores.items() if f"{kind}_AP/" in key]
        assert sum(by_class) / len(by_class) == pytest.approx(scores[f"coco/{kind}_mAP"], abs=2e-3)
        assert len(by_class) == 3 and max(by_class) > 0


def test_class_weights_for_other_classes_are_refused(tiny, shapes, tmp_path):
    options = {"model.roi_head.bbox_head.loss_cls.class_weight": [*range(81)]}
    with pytest.raises(InputError, match="class_weight of 81 values, and needs 4"):
        train(tiny, data=shapes, work_dir=tmp_path, cfg_options=options)


def test_no_box_is_a_masks_target(shapes, tmp_path):
    def without_masks(record):
        if record["image_id"] % 2:
            del record["segmentation"]

    data = edited_copy(shapes, tmp_path / "data", for_each("annotations", without_masks))
    for config in ("mask2former_swin_t", "htc_swin_l"):
        with pytest.raises(InputError, match="would learn their boxes as masks"):
            train(config, data=data, work_dir=tmp_path / "run")
