"""`mask_rcnn_swin_t_lite`. Its export and its run in two processes are tested with the others'."""

import pytest

from swin_det import evaluate, train
from swin_det.config.loading import load_config
from swin_det.errors import Stopped
from swin_det.planning.building import weights_outline
from swin_det.planning.saved import saved_config
from swin_det.planning.trained import read_detector, trained_config
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.layouts import stage_count, under_prefix
from tests.detectors import build_detector, tiny_config, with_channels
from tests.runs import ON_CPU, RELEASED, Planned, assert_same_run, load, signal_at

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


@pytest.fixture(scope="module")
def earlier():
    """A checkpoint of lite with mmdet's box heads and AdamW."""
    return read_detector(RELEASED / "c379106/lite/last.pth")


def parts_of(cfg):
    head = cfg.model.roi_head
    return head.type, head.bbox_head[1].type, cfg.optim_wrapper.optimizer.type


@pytest.mark.parametrize(
    ("flags", "optimizer"),
    [(dict(resume=True), "AdamW"), (dict(started_from="last.pth"), "MuonAdamW"), ({}, "MuonAdamW")],
    ids=["resume", "from", "load_from"],
)
def test_an_earlier_checkpoint_keeps_its_heads(flags, optimizer, earlier, shapes):
    plan = Planned(RELEASED / "c379106/lite.py", shapes, earlier, **flags)
    assert parts_of(plan.cfg) == ("CascadeRoIHead", "ConvFCBBoxHead", optimizer)
    assert "has mmdet's box heads" in plan.notes


def test_a_backbone_or_a_new_checkpoint_changes_no_part(lite, shapes):
    fresh = Planned(lite, shapes)
    weights = build_detector(fresh.cfg.model).state_dict()
    backbone = {name: weight for name, weight in weights.items() if name.startswith("backbone.")}
    for plan in (
        Planned(lite, shapes, fresh.checkpoint(weights), resume=True),
        Planned(lite, shapes, Checkpoint("backbone.pth", backbone, {}, {})),
    ):
        assert parts_of(plan.cfg) == ("ContextRoIHead", "EdgeBBoxHead", "MuonAdamW")


@pytest.mark.slow
@pytest.mark.parametrize("head", ["EdgeBBoxHead", "ConvFCBBoxHead"])
def test_weights_alone_are_recognised_with_either_head(head):
    model = load_config(LITE).model
    for stage in model.roi_head.bbox_head:
        stage.type = head
    found = saved_config(
        Checkpoint("a.pth", weights_outline(model, 80), dict(config="model = {}"), {})
    )
    assert [stage.type for stage in found.model.roi_head.bbox_head] == [head, head]
