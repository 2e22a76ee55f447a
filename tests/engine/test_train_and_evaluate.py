import json
import pickle
import shutil

import pytest
import torch
from PIL import Image

from swin_det.cli.main import main
from swin_det.commands.evaluate import evaluate
from swin_det.engine.train import train
from swin_det.errors import InputError
from tests.datasets import annotation_file, edited_copy
from tests.runs import FROZEN

pytestmark = pytest.mark.usefixtures("without_report")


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
    assert checkpoint["format_version"] == 3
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


def test_a_new_run_keeps_the_earlier_checkpoints(trained, tiny, shapes, tmp_path):
    shutil.copy(trained[0] / "best.pth", tmp_path)
    train(tiny, data=shapes, epochs=1, work_dir=tmp_path)
    (kept,) = tmp_path.glob("before_*/best.pth")
    assert kept.read_bytes() == (trained[0] / "best.pth").read_bytes()


def test_auto_scale_lr_reaches_the_optimizer(tiny, shapes, tmp_path):
    train(tiny, data=shapes, epochs=1, auto_scale_lr=True, work_dir=tmp_path)
    group = load(tmp_path / "last.pth")["optimizer"]["param_groups"][0]
    assert group["initial_lr"] == pytest.approx(1e-3 * 2 / 16)


@pytest.mark.parametrize("has_validation_file", [True, False])
def test_every_road_gives_one_score(has_validation_file, trained, shapes, tmp_path, capsys):
    data, run = shapes, tmp_path / "run"
    images = shapes / "val"
    if not has_validation_file:
        data = shutil.copytree(shapes / "train", tmp_path / "data")
        images = shutil.copy(annotation_file(shapes, "train"), data / "result.json").parent
    options = dict(data=data, epochs=1, image_size=(160, 144), cfg_options=FROZEN)
    scores = train("demo", start_from=trained[0] / "last.pth", work_dir=run, **options)
    assert scores["coco/segm_mAP"] > 0.2
    for config in (None, "demo"):
        assert evaluate(config, run / "last.pth", data=data, work_dir=tmp_path / "test") == scores

    assert main(["predict", f"{run}/last.pth", str(images), "--score=0.05", f"--out={run}"]) == 0
    capsys.readouterr()
    assert main(["eval", "--data", str(data), f"{run}/results.json", "--json"]) == 0
    printed, told = capsys.readouterr()
    assert json.loads(printed) == pytest.approx(scores, abs=5.1e-4)  # which are rounded
    assert ("the 2 of its 8 images that training holds out" in told) != has_validation_file


def test_the_batch_size_does_not_change_a_score(trained, shapes, tmp_path):
    def cut_first_image(contents):
        contents["images"][0]["height"] = 70

    data = edited_copy(shapes, tmp_path / "data", cut_first_image, splits=["val"])
    Image.open(data / "val/0001.png").crop((0, 0, 128, 70)).save(data / "val/0001.png")
    found = []
    for batch_size in (1, 4):
        options = dict(data=data, work_dir=tmp_path, out=tmp_path / "found.pkl")
        evaluate(trained[0] / "last.pth", batch_size=batch_size, **options)
        found.append(pickle.loads(options["out"].read_bytes())[0]["pred_instances"]["scores"])
    assert len(found[0]) and found[0].equal(found[1])
