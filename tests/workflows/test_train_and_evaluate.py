import json
import pickle
import shutil

import pytest
import torch
from PIL import Image

from swin_det.errors import InputError
from swin_det.plugin.checkpoint_hook import LastAndBestHook
from swin_det.workflows.evaluate import evaluate
from swin_det.workflows.train import train
from tests.datasets import edited_copy, for_each


def load(path):
    return torch.load(path, weights_only=True)


def test_the_demo_learns_and_draws(trained):
    folder, scores = trained
    assert scores["coco/segm_mAP_50"] >= 0.5
    pictures = list((folder / "predictions").iterdir())
    assert len(pictures) == 40
    assert Image.open(pictures[0]).width == 2 * Image.open(pictures[0]).height


def test_test_repeats_the_last_validation(trained):
    folder, scores = trained
    for metrics in (folder / "metrics.json", folder / "test" / "metrics.json"):
        assert json.loads(metrics.read_text()) == scores


@pytest.mark.parametrize("name", ["last.pth", "best.pth"])
def test_checkpoints_open_safely(trained, name):
    checkpoint = load(trained[0] / name)
    assert checkpoint["format_version"] == 1
    assert checkpoint["meta"]["dataset_meta"]["classes"] == ("disc", "square", "triangle")
    assert checkpoint["state_dict"]["roi_head.bbox_head.fc_cls.bias"].shape == (4,)


def test_out_holds_the_predictions(trained, shapes, tmp_path):
    out = tmp_path / "new" / "found.pkl"
    evaluate("demo", trained[0] / "best.pth", data=shapes, work_dir=tmp_path, out=out)
    photos = pickle.loads(out.read_bytes())
    assert [photo["img_id"] for photo in photos] == [1, 2, 3, 4, 5]
    assert all(len(photo["pred_instances"]["masks"]) for photo in photos)


def test_amp_scores_as_fp32_does(trained, tmp_path):
    folder, scores = trained
    mixed = evaluate(
        "demo", folder / "last.pth", data=folder / "shapes", work_dir=tmp_path, amp=True
    )
    assert mixed["coco/segm_mAP"] == pytest.approx(scores["coco/segm_mAP"], abs=0.02)


def test_a_checkpoint_of_another_model_is_refused(trained, shapes, tmp_path):
    deeper = {"model.backbone.depths": (2, 2, 4, 2)}
    with pytest.raises(InputError, match=r"not in the file: backbone\.stages\.2\.blocks\.2"):
        evaluate(
            "demo", trained[0] / "last.pth", data=shapes, work_dir=tmp_path, cfg_options=deeper
        )


def test_resume_goes_on_from_the_saved_epoch(shapes, tmp_path, monkeypatch):
    options = dict(data=shapes, epochs=2, seed=0, work_dir=tmp_path)

    def stop_in_second_epoch(self, runner):
        if runner.epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LastAndBestHook, "before_train_epoch", stop_in_second_epoch)
        train("demo", **options)
    assert load(tmp_path / "last.pth")["meta"]["iter"] == 2

    assert "coco/bbox_mAP" in train("demo", resume=True, **options)
    last = load(tmp_path / "last.pth")
    assert (last["meta"]["epoch"], last["meta"]["iter"]) == (2, 4)
    assert last["optimizer"]["state"][0]["step"] == 4
    assert not list(tmp_path.glob("before_*"))

    with pytest.raises(InputError, match="2 epochs"):
        train("demo", resume=True, **options | dict(epochs=3))
    renamed = for_each("categories", lambda record: record.update(name=record["name"] + "s"))
    with pytest.raises(InputError, match="other classes"):
        train(
            "demo", resume=True, **options | dict(data=edited_copy(shapes, tmp_path / "d", renamed))
        )


def test_a_new_run_keeps_the_earlier_checkpoints(trained, shapes, tmp_path):
    shutil.copy(trained[0] / "best.pth", tmp_path)
    train("demo", data=shapes, epochs=1, work_dir=tmp_path)
    (kept,) = tmp_path.glob("before_*/best.pth")
    assert kept.read_bytes() == (trained[0] / "best.pth").read_bytes()


def test_auto_scale_lr(shapes, tmp_path):
    train("demo", data=shapes, epochs=1, batch_size=2, auto_scale_lr=True, work_dir=tmp_path)
    group = load(tmp_path / "last.pth")["optimizer"]["param_groups"][0]
    assert group["initial_lr"] == pytest.approx(1e-3 * 2 / 16)
