"""Whole detectors from elsewhere, and ours in mmdet's own entry points."""

import pytest
import torch
from mmengine import Config
from mmengine.runner import Runner

from swin_det.commands.convert import convert
from swin_det.commands.evaluate import evaluate
from swin_det.engine.train import train
from swin_det.errors import InputError
from tests.datasets import edited_copy, for_each
from tests.helpers import assert_all_close
from tests.runs import FROZEN

from mmdet.apis import DetInferencer, inference_detector, init_detector

pytestmark = pytest.mark.usefixtures("without_report")


def weights_of(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize("layout", ["mmdet", "official"])
@pytest.mark.slow
def test_a_whole_detector_scores_the_same(layout, trained, tmp_path):
    folder, scores = trained
    convert(folder / "last.pth", tmp_path / "a.pth", layout)
    assert evaluate("demo", tmp_path / "a.pth", data=folder / "shapes", work_dir=tmp_path) == scores


def test_mmdets_backbone_takes_our_converted_detector(trained, tmp_path):
    folder, scores = trained
    convert(folder / "last.pth", tmp_path / "a.pth", "mmdet")
    cfg = Config.fromfile(folder / "demo.py")
    del cfg.model.backbone["arch"]
    cfg.model.backbone.type = "SwinTransformer"
    cfg.dump(tmp_path / "stock.py")
    assert evaluate(tmp_path / "stock.py", tmp_path / "a.pth", work_dir=tmp_path) == scores


@pytest.mark.parametrize("change", ["none", "renamed", "one more"])
@pytest.mark.slow
def test_load_from_changes_only_the_layers_of_other_classes(change, trained, shapes, tmp_path):
    edit = {
        "none": lambda contents: None,
        "renamed": for_each("categories", lambda record: record.update(name=record["name"] + "s")),
        "one more": lambda contents: contents["categories"].append(dict(id=9, name="star")),
    }[change]
    convert(trained[0] / "last.pth", tmp_path / "a.pth", "official")
    unreachable = {"model.backbone.pretrained": "never_read.pth"}
    options = FROZEN | unreachable | dict(load_from=str(tmp_path / "a.pth"))
    data = edited_copy(shapes, tmp_path / "data", edit)
    train("demo", data=data, epochs=1, work_dir=tmp_path, cfg_options=options)
    before, after = weights_of(trained[0] / "last.pth"), weights_of(tmp_path / "last.pth")
    changed = {k.split(".")[-2] for k in before if not torch.equal(before[k], after[k])}
    assert changed == (set() if change == "none" else {"fc_cls", "fc_reg", "conv_logits"})


@pytest.mark.slow
def test_backbone_weights_start_a_run_but_cannot_be_scored(trained, shapes, tmp_path):
    before = weights_of(trained[0] / "last.pth")
    backbone = {k: v for k, v in before.items() if k.startswith("backbone.")}
    torch.save({k.removeprefix("backbone."): v for k, v in backbone.items()}, tmp_path / "a.pth")
    options = FROZEN | dict(load_from=str(tmp_path / "a.pth"))
    train("demo", data=shapes, epochs=1, work_dir=tmp_path, cfg_options=options)
    after = weights_of(tmp_path / "last.pth")
    assert_all_close({name: after[name] for name in backbone}, backbone, tolerance=0)
    with pytest.raises(InputError, match="not in the file"):
        evaluate("demo", tmp_path / "a.pth", data=shapes, work_dir=tmp_path)


def test_mmdets_inference_functions(trained):
    folder, _ = trained
    checkpoint, photo = str(folder / "best.pth"), str(folder / "shapes/val/0001.png")
    model = init_detector(folder / "demo.py", checkpoint, device="cpu")
    assert model.dataset_meta["classes"] == ("disc", "square", "triangle")
    found = inference_detector(model, photo).pred_instances
    assert found.scores.max() > 0.5

    (again,) = DetInferencer(weights=checkpoint, device="cpu")(photo)["predictions"]
    assert again["labels"] == found.labels.tolist()
    assert again["scores"] == pytest.approx(found.scores.tolist(), abs=1e-4)


@pytest.mark.slow
def test_mmengines_runner_trains_resumes_and_tests(trained, tmp_path):
    def runner(epochs):
        cfg = Config.fromfile(trained[0] / "demo.py")
        cfg.train_dataloader.dataset.indices = 4
        cfg.val_dataloader.dataset.indices = 2
        cfg.merge_from_dict({"train_cfg.max_epochs": epochs, "resume": True})
        cfg.work_dir = str(tmp_path)
        return Runner.from_cfg(cfg)

    runner(1).train()
    runner(2).train()
    assert (
        torch.load(tmp_path / "last.pth", weights_only=True)["optimizer"]["state"][0]["step"] == 2
    )
    cfg = Config.fromfile(trained[0] / "demo.py")
    cfg.update(work_dir=str(tmp_path), load_from=str(trained[0] / "last.pth"))
    assert Runner.from_cfg(cfg).test()["coco/segm_mAP"] == trained[1]["coco/segm_mAP"]
