"""`mask_rcnn_swin_t_lite`. Its export and its run in two processes are tested with the others'."""

import pytest

from swin_det import evaluate, train
from swin_det.config.loading import load_config
from swin_det.config.trained import read_detector, trained_config
from swin_det.errors import Stopped
from swin_det.weights.layouts import stage_count, under_prefix
from tests.detectors import tiny_config, with_channels
from tests.runs import ON_CPU, assert_same_run, load, signal_at

pytestmark = pytest.mark.usefixtures("without_report")
LITE = "mask_rcnn_swin_t_lite"


@pytest.fixture
def lite(tmp_path):
    tiny_config(LITE).dump(tmp_path / "lite.py")
    return tmp_path / "lite.py"


@pytest.mark.slow
def test_it_trains_in_grey_and_in_tiles(shapes, tmp_path, capsys):
    cfg = tiny_config(LITE)
    with_channels(cfg, 1, "grayscale")
    cfg.dump(tmp_path / "grey.py")
    scores = train(tmp_path / "grey.py", data=shapes, epochs=1, tile=96, work_dir=tmp_path / "run")
    assert evaluate(tmp_path / "run/last.pth", work_dir=tmp_path) == scores
    assert scores["coco/segm_mAP"] is not None
    assert load(tmp_path / "run")["state_dict"]["backbone.patch_embed.proj.weight"].shape[1] == 1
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
    assert stage_count(under_prefix(first.weights, "backbone.")) == 3
    proposals = first.config["model"]["test_cfg"]["rpn"]["max_per_img"]
    assert proposals > load_config(lite).model.test_cfg.rpn.max_per_img
    for config in (None, lite):
        assert trained_config(first, config).model.test_cfg.rpn.max_per_img == proposals

    options |= dict(start_from=tmp_path / "first/best.pth")
    train(lite, work_dir=tmp_path, cfg_options={"optim_wrapper.optimizer.lr": 0.0}, **options)
    before, after = (load(folder)["state_dict"] for folder in (tmp_path / "first", tmp_path))
    assert before.keys() == after.keys()
    assert all(after[name].equal(value) for name, value in before.items())

    tiny_config("mask_rcnn_swin_t_finetune").dump(tmp_path / "finetune.py")
    train(tmp_path / "finetune.py", work_dir=tmp_path / "finetune", **options)
    assert load(tmp_path / "finetune")["state_dict"].keys() == before.keys()
