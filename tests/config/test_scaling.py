"""`--image-size` and `--epochs` on mmdet's own configs, against values worked out by hand."""

import pytest

from swin_det import InputError
from swin_det.config.image_size import rounded_size, set_image_size
from swin_det.config.loading import load_config
from swin_det.config.schedule import set_epochs
from swin_det.config_dicts import nested_dicts

RTMDET = "mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py"
YOLOX = "mmdet::yolox/yolox_s_8xb8-300e_coco.py"


def step(part, kind):
    return next(node for node in nested_dicts(part) if node.get("type") == kind)


@pytest.mark.parametrize(("asked", "side"), [(96, 96), (100, 128)])
def test_every_canvas_scales_to_what_the_neck_takes(asked, side):
    set_image_size(cfg := load_config(RTMDET), (asked, asked))
    train, switched = cfg.train_dataloader, step(cfg.custom_hooks, "PipelineSwitchHook")
    assert step(train, "CachedMosaic").img_scale == (side, side)
    assert rounded_size(load_config(RTMDET), (asked, asked)) == (side, side)
    assert step(train, "RandomResize").scale == (2 * side, 2 * side)
    for part in (train, switched):
        assert step(part, "RandomCrop").crop_size == step(part, "Pad").size == (side, side)
    assert step(cfg.val_dataloader, "Pad").size == (side, side)


def test_borders_and_batch_sizes_scale():
    set_image_size(cfg := load_config(YOLOX), (320, 320))
    assert step(cfg.train_dataloader, "RandomAffine").border == (-160, -160)
    assert step(cfg.model, "BatchSyncRandomResize").random_size_range == (240, 400)


def test_a_square_config_takes_an_oblong_size():
    set_image_size(cfg := load_config("demo"), (1333, 800))
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        assert step(loader, "Resize").scale == (1333, 800)
    set_image_size(cfg := load_config(RTMDET), (1333, 800))
    assert step(cfg.val_dataloader, "Resize").scale == (1344, 800)
    assert step(cfg.val_dataloader, "Pad").size == (1344, 1344)  # for upright images too


def test_shortest_edges_scale():
    cfg = load_config("mmdet::maskformer/maskformer_r50_ms-16xb1-75e_coco.py")
    edges = dict(type="RandomChoiceResize", scales=[480, 800], max_size=1333)
    cfg.train_dataloader.dataset.pipeline = [edges]
    set_image_size(cfg, (1333 * 2, 400))
    assert dict(cfg.train_dataloader.dataset.pipeline[0]) == edges | dict(
        scales=[240, 400], max_size=2666
    )


@pytest.mark.parametrize("name", ["ssd/ssd300_coco", "yolact/yolact_r50_8xb8-55e_coco"])
def test_anchors_for_one_size_are_refused_by_name(name):
    with pytest.raises(InputError, match=r"cannot scale this model's \w*AnchorGenerator"):
        set_image_size(load_config(f"mmdet::{name}.py"), (128, 128))


def test_hooks_epochs_scale():
    set_epochs(cfg := load_config(RTMDET), 15)
    assert step(cfg.custom_hooks, "PipelineSwitchHook").switch_epoch == 14
    assert cfg.train_cfg.dynamic_intervals == [(14, 1)]
    set_epochs(cfg := load_config(YOLOX), 100)
    assert step(cfg.custom_hooks, "YOLOXModeSwitchHook").num_last_epochs == 5


def test_an_unknown_hooks_epoch_is_refused_by_name():
    cfg = load_config("demo")
    cfg.custom_hooks = [dict(type="ThawHook", thaw_epoch=4)]
    with pytest.raises(InputError, match="thaw_epoch=4 of ThawHook"):
        set_epochs(cfg, 2)
