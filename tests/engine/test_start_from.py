"""`train --from`."""

import shutil

import pytest
import torch

from swin_det import Detector, InputError, evaluate, train
from swin_det.config.loading import load_config
from swin_det.errors import Stopped
from swin_det.planning.building import class_layers
from swin_det.weights.class_rows import carry_rows, match_classes
from tests.datasets import edited_copy
from tests.detectors import build_detector, tiny_config
from tests.helpers import one_and_sweep
from tests.runs import FROZEN, ON_CPU, assert_same_run, load, signal_at

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]


def reversed_after_a_star(contents):
    for record in contents["categories"]:
        record["id"] = 9 - record["id"]
    for record in contents["annotations"]:
        record["category_id"] = 9 - record["category_id"]
    contents["categories"].append(dict(id=1, name="star"))


def test_an_added_class_leaves_the_others_ap(trained, shapes, tmp_path, capsys):
    start, data = (
        trained[0] / "last.pth",
        edited_copy(shapes, tmp_path / "data", reversed_after_a_star),
    )
    before = evaluate(start, data=shapes, work_dir=tmp_path / "test")
    after = train(
        "demo", data=data, start_from=start, epochs=1, work_dir=tmp_path, cfg_options=FROZEN
    )
    assert before["coco/segm_mAP"] > 0.3
    assert {key: after[key] for key in before} == before
    assert "new: 'star'" in capsys.readouterr().out

    old, new = (load(folder)["state_dict"] for folder in (trained[0], tmp_path))
    for layer, rows in [
        ("bbox_head.fc_cls", 1),
        ("bbox_head.fc_reg", 4),
        ("mask_head.conv_logits", 1),
    ]:
        for name in (f"roi_head.{layer}.weight", f"roi_head.{layer}.bias"):
            was, now = old[name].unflatten(0, (-1, rows)), new[name].unflatten(0, (-1, rows))
            assert now[1:4].equal(was[:3].flip(0)) and now[4:].equal(was[3:]), name


def test_a_dense_head_keeps_each_anchors_scores():
    cfg = tiny_config("retinanet_swin_t")
    cfg.model.neck.in_channels = [8, 16, 32]
    models = []
    for count in (2, 3):
        cfg.model.bbox_head.num_classes = count
        models.append(build_detector(cfg.model).eval())
    old, new = (model.state_dict() for model in models)
    layers, matches = class_layers(cfg.model), match_classes(["a", "B"], ["b", "c", "a"])
    rows = {k: carry_rows(k, old[k], new[k], n, (2, 3), matches) for k, n in layers.items()}
    models[1].load_state_dict(old | rows)
    images = torch.randn(1, 3, 64, 64)
    was, now = (model(images)[0][0].unflatten(1, (9, -1)) for model in models)
    torch.testing.assert_close(now[:, :, [2, 0]], was)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """The finetune recipe, narrowed."""
    path = tmp_path_factory.mktemp("recipe") / "recipe.py"
    tiny_config("mask_rcnn_swin_t_finetune").dump(path)
    return path


def untrained(name, path, is_of_mmdet_3=True, **backbone):
    cfg = tiny_config(name)
    cfg.model.backbone.update(backbone)
    meta = dict(CLASSES=tuple(map(str, range(80))))
    meta["cfg" if is_of_mmdet_3 else "config"] = cfg.pretty_text  # mmdet 3's key, or mmdet 2's
    torch.save(dict(state_dict=build_detector(cfg.model).state_dict(), meta=meta), path)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mask_rcnn_swin_t_3x", {}),
        ("mask_rcnn_swin_t_3x", dict(is_of_mmdet_3=False)),
        ("mask_rcnn_swin_t_3x", dict(depths=(2, 1, 3, 1))),
        ("cascade_mask_rcnn_swin_t_3x", {}),
    ],
    ids=["anchors", "mmdet 2", "another size", "cascade"],
)
def test_the_recipe_keeps_every_layer(name, options, recipe, shapes, tmp_path):
    start = untrained(name, tmp_path / "start.pth", **options)
    train(
        recipe,
        data=shapes,
        start_from=start,
        epochs=1,
        batch_size=8,
        work_dir=tmp_path,
        cfg_options=FROZEN,
    )
    old, new = torch.load(start)["state_dict"], load(tmp_path)
    assert new["state_dict"].keys() == old.keys()
    changed = {k.split(".")[-2] for k, v in old.items() if not v.equal(new["state_dict"][k])}
    assert changed - {"bn"} == {"fc_cls", "fc_reg", "conv_logits"}
    model = new["meta"]["cfg_dict"]["model"]
    assert model["rpn_head"]["anchor_generator"]["scales"] == [8]
    assert model["backbone"]["frozen_stages"] == 1


def test_another_config_refuses_heads_that_it_would_drop(tiny, shapes, tmp_path):
    start = untrained("cascade_mask_rcnn_swin_t_3x", tmp_path / "start.pth")
    with pytest.raises(InputError, match=r"does not fit.*bbox_head\.0.*Train the config"):
        train(tiny, data=shapes, start_from=start, work_dir=tmp_path)


@ON_CPU
@pytest.mark.parametrize(
    "name", one_and_sweep("cascade_mask_rcnn_swin_t_3x", "mask_rcnn_swin_t_3x")
)
def test_it_resumes_without_its_start(name, recipe, shapes, tmp_path, monkeypatch):
    start = untrained(name, tmp_path / "start.pth")
    options = dict(data=shapes, epochs=1, seed=0, start_from=start)
    train(recipe, work_dir=tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, "before_train_iter", 1)
        train(recipe, work_dir=tmp_path / "run", **options)
    start.unlink()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for folder, flag in (("run", start), ("copy", None)):
        train(recipe, work_dir=tmp_path / folder, resume=True, **options | dict(start_from=flag))
        assert_same_run(tmp_path / folder, tmp_path / "unbroken")
    optimizer = load(tmp_path / "run")["meta"]["cfg_dict"]["optim_wrapper"]["optimizer"]
    assert optimizer["lr"] < tiny_config("mask_rcnn_swin_t_finetune").optim_wrapper.optimizer.lr


def test_testing_with_the_config_keeps_the_starts_box_coding(trained, shapes, tmp_path):
    """No weight's shape shows it."""
    cfg = load_config("demo")
    cfg.model.roi_head.bbox_head.bbox_coder.target_stds = [0.5] * 4
    cfg.dump(config := tmp_path / "other.py")
    options = dict(data=shapes, work_dir=tmp_path)
    start = trained[0] / "last.pth"
    scores = train(config, start_from=start, epochs=1, cfg_options=FROZEN, **options)
    assert evaluate(config, tmp_path / "last.pth", **options) == scores
    assert evaluate(config, start, **options)["coco/bbox_mAP"] < scores["coco/bbox_mAP"]


def test_a_config_with_mmdets_swin_takes_a_file_in_any_layout(shapes, tmp_path):
    cfg = tiny_config()
    del cfg.model.backbone["arch"]
    cfg.model.backbone.type = "SwinTransformer"
    cfg.dump(config := tmp_path / "stock.py")
    weights = build_detector(cfg.model).state_dict()
    extras = {
        "data_preprocessor.mean": torch.ones(3),
        "decoder.aux_reg_branches.0.bias": torch.ones(4),
    }
    torch.save(dict(state_dict=weights | extras), start := tmp_path / "start.pth")
    options = dict(data=shapes, work_dir=tmp_path)
    scores = train(config, start_from=start, epochs=1, cfg_options=FROZEN, **options)
    after = load(tmp_path)["state_dict"]
    assert after["backbone.patch_embed.proj.weight"].equal(
        weights["backbone.patch_embed.projection.weight"]
    )
    assert evaluate(config, tmp_path / "last.pth", **options) == scores
    assert len(Detector.load(start, config=config).classes) == 80
