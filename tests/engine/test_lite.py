"""`mask_rcnn_swin_t_lite`. Its export and its run in two processes are tested with the others'."""

import pytest

from swin_det import train
from swin_det.config.caps import fit_proposals
from swin_det.config.loading import load_config
from swin_det.config.pixels import drop_unfit_jitter
from swin_det.config.schedule import fit_length
from swin_det.config.trained import config_for, read_detector
from swin_det.errors import Stopped
from tests.detectors import tiny_config
from tests.engine.test_resuming import ON_CPU, assert_same_run, load, signal_at

pytestmark = pytest.mark.usefixtures("without_report")
LITE = "mask_rcnn_swin_t_lite"


@pytest.fixture
def lite(tmp_path):
    tiny_config(LITE).dump(tmp_path / "lite.py")
    return tmp_path / "lite.py"


@pytest.mark.parametrize(("images", "epochs"), [(3, 44), (20, 39), (64, 22), (256, 11), (5000, 6)])
def test_the_length_follows_the_data(images, epochs):
    assert f"get {epochs} epochs" in fit_length(cfg := load_config(LITE), images, None, None)
    assert cfg.train_cfg.max_epochs == cfg.param_scheduler[-1].end == epochs
    assert 3 <= epochs // cfg.train_cfg.val_interval <= 4


def test_a_chosen_length_stays():
    cfg = load_config(LITE)
    assert fit_length(cfg, 5000, cfg.auto_epochs, None) is None
    cfg.train_cfg.max_epochs = 3
    assert fit_length(cfg, 5000, None, None) is None
    assert cfg.train_cfg.max_epochs == 3


@pytest.mark.parametrize(
    ("name", "objects", "proposals"),
    [(LITE, 3, 128), (LITE, 90, 450), ("demo", 90, 100)],
)
def test_the_proposals_follow_the_data_where_a_config_asks(name, objects, proposals):
    fit_proposals(cfg := load_config(name), objects)
    assert cfg.model.test_cfg.rpn.max_per_img == proposals


@pytest.mark.parametrize(
    ("loading", "is_kept"),
    [
        ({}, True),
        (dict(color_type="grayscale"), False),
        (dict(color_type="unchanged"), False),
        (dict(to_float32=True), False),
    ],
)
def test_colour_jitter_is_for_eight_bit_colour(loading, is_kept):
    cfg = load_config(LITE)
    cfg.train_dataloader.dataset.pipeline[0].update(loading)
    assert drop_unfit_jitter(cfg) != is_kept
    assert ("YOLOXHSVRandomAug" in cfg.pretty_text) == is_kept


@pytest.mark.slow
def test_it_trains_in_grey_and_in_tiles(shapes, tmp_path, capsys):
    cfg = tiny_config(LITE)
    cfg.model.backbone.in_channels = 1
    cfg.model.data_preprocessor.update(bgr_to_rgb=False, mean=[114.0], std=[58.0])
    for phase in ("train", "val", "test"):
        cfg[f"{phase}_dataloader"].dataset.pipeline[0].color_type = "grayscale"
    cfg.dump(tmp_path / "grey.py")
    scores = train(tmp_path / "grey.py", data=shapes, epochs=1, tile=96, work_dir=tmp_path / "run")
    assert "coco/segm_mAP" in scores
    assert "YOLOXHSVRandomAug is left out" in "".join(capsys.readouterr())


@ON_CPU
@pytest.mark.slow
def test_it_resumes_exactly(lite, shapes, tmp_path, monkeypatch):
    options = dict(data=shapes, epochs=2)
    train(lite, seed=7, work_dir=tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, "before_train_iter", 5)
        train(lite, seed=7, work_dir=tmp_path / "run", **options)
    train(lite, resume=True, work_dir=tmp_path / "run", **options)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    tables = [(tmp_path / name / "results.csv").read_text() for name in ("run", "unbroken")]
    assert tables[0] == tables[1]


@pytest.mark.slow
def test_it_starts_from_its_own_checkpoints(lite, shapes, tmp_path):
    options = dict(data=shapes, epochs=1, seed=0)
    train(lite, work_dir=tmp_path / "first", **options)
    first = read_detector(tmp_path / "first/best.pth")
    proposals = first.config["model"]["test_cfg"]["rpn"]["max_per_img"]
    assert proposals > load_config(lite).model.test_cfg.rpn.max_per_img
    for config in (None, lite):
        assert config_for(first, config, None).model.test_cfg.rpn.max_per_img == proposals

    options |= dict(start_from=tmp_path / "first/best.pth")
    train(lite, work_dir=tmp_path, cfg_options={"optim_wrapper.optimizer.lr": 0.0}, **options)
    before, after = (load(folder)["state_dict"] for folder in (tmp_path / "first", tmp_path))
    assert before.keys() == after.keys()
    assert all(after[name].equal(value) for name, value in before.items())

    tiny_config("mask_rcnn_swin_t_finetune").dump(tmp_path / "finetune.py")
    train(tmp_path / "finetune.py", work_dir=tmp_path / "finetune", **options)
    assert load(tmp_path / "finetune")["state_dict"].keys() == before.keys()
