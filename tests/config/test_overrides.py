import pytest

from swin_det.config.classes import set_classes
from swin_det.config.image_size import set_image_size
from swin_det.config.loading import load_config
from swin_det.config.schedule import limit_warm_up, set_accumulation, set_epochs, warm_up_for
from swin_det.config_dicts import nested_dicts


@pytest.fixture
def cfg():
    return load_config("cascade_mask_rcnn_swin_t")


@pytest.mark.parametrize(
    ("epochs", "warm_up", "milestones"), [(24, 1000, [16, 22]), (6, 250, [4, 6]), (1, 42, [1, 1])]
)
def test_epochs_scale_the_schedule(cfg, epochs, warm_up, milestones):
    set_epochs(cfg, epochs)
    ramp, steps = cfg.param_scheduler
    assert (ramp.end, steps.milestones, steps.end) == (warm_up, milestones, epochs)


@pytest.mark.parametrize(("steps", "warm_up"), [(88_000, 500), (186, 19), (4, 2)])
def test_warm_up_is_a_small_part_of_a_run(cfg, steps, warm_up):
    limit_warm_up(cfg, warm_up_for(steps))
    assert cfg.param_scheduler[0].end == warm_up


def test_image_size_scales_every_size(cfg):
    set_image_size(cfg, (448, 320))
    (plain,), (first, crop, last) = cfg.train_dataloader.dataset.pipeline[3].transforms
    assert plain == last
    assert (plain.scales[0], plain.scales[-1]) == ((448, 192), (448, 320))
    assert (first.scales[0], crop.crop_size) == ((448, 160), (154, 240))
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        assert loader.dataset.pipeline[1].scale == (448, 320)


def test_classes_reach_every_head(cfg):
    set_classes(cfg, ["a", "b"])
    assert [n["num_classes"] for n in nested_dicts(cfg.model) if "num_classes" in n] == [2] * 4


def test_mask2former_follows_the_size_and_the_classes():
    cfg = load_config("mask2former_swin_t")
    set_image_size(cfg, (448, 320))
    set_classes(cfg, ["a", "b"])
    assert cfg.train_dataloader.dataset.pipeline[4].crop_size == (410, 410)
    assert cfg.model.data_preprocessor.batch_augments[0].size == (416, 416)
    assert cfg.model.panoptic_head.loss_cls.class_weight == [1, 1, 0.1]
    assert cfg.model.panoptic_fusion_head.num_things_classes == 2


def test_accumulation_keeps_the_recipe_in_updates(cfg):
    set_accumulation(cfg, 8)
    ramp, steps = cfg.param_scheduler
    assert (ramp.end, steps.milestones, cfg.auto_scale_lr.base_batch_size) == (4000, [8, 11], 2)
