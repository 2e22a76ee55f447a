"""The files that `train` and `test` leave for a paper: scores, detections and submissions."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_det import InputError, evaluate, train
from swin_det.cli.main import main
from swin_det.data.shapes import write_shapes
from swin_det.evaluation.comparison import compare
from swin_det.evaluation.results_file import score
from tests.datasets import annotation_file
from tests.runs import RELEASED


def coco_ap(truth, results, kind):
    run = COCOeval(COCO(truth), COCO(truth).loadRes(str(results)), kind)
    run.evaluate(), run.accumulate(), run.summarize()
    return run.stats[0]


def images_scored(folder):
    return int(json.loads((folder / "scores.json").read_text())["data"].split()[0])


def test_a_runs_files_agree_with_pycocotools(trained, capsys):
    folder, truth = trained[0], annotation_file(trained[0] / "shapes", "val")
    (record,) = compare([folder])
    assert record["box_ap"] == pytest.approx(coco_ap(truth, folder / "detections.json", "bbox"))
    assert record["mask_ap"] == pytest.approx(coco_ap(truth, folder / "detections.json", "segm"))
    assert record["mask_ap"] == pytest.approx(
        score(truth, folder / "detections.json")["coco/segm_mAP"]
    )
    assert record["multiply_adds"] > record["parameters"] > 0

    page = (folder / "report.html").read_text()
    assert (
        "box AP {:.3f} [{:.3f}, {:.3f}]".format(record["box_ap"], *record["box_interval"]) in page
    )
    with (folder / "mistakes.csv").open() as file:
        kinds = [row["kind"] for row in csv.DictReader(file)]
    assert f"<td>loose box</td><td>{kinds.count('loose box')}</td>" in page


def test_which_runs_differ_only_in_seed(tiny, shapes, tmp_path, without_report):
    moved = shutil.copytree(shapes, tmp_path / "moved")
    faster = dict(cfg_options={"optim_wrapper.optimizer.lr": 0.5})
    train(tiny, data=shapes, epochs=1, seed=0, work_dir=tmp_path / "a")
    train(tiny, data=moved, epochs=1, seed=1, work_dir=tmp_path / "b")
    train(tiny, data=shapes, epochs=1, seed=2, work_dir=tmp_path / "c", **faster)
    evaluate(tmp_path / "b/best.pth", work_dir=tmp_path / "b_tested")
    evaluate(tiny, tmp_path / "b/best.pth", data=shapes, work_dir=tmp_path / "b_with_config")
    for name in ("b", "b_tested", "b_with_config"):
        seeds, other = compare([tmp_path / "a", tmp_path / "c", tmp_path / name])
        assert seeds["seeds"] == [0, 1]
        assert other["settings"] == faster["cfg_options"]


@pytest.mark.slow
def test_an_older_folder_is_told_what_to_run(tmp_path, without_report, monkeypatch, capsys):
    run = shutil.copytree(RELEASED / "c379106/lite", tmp_path / "my run")
    assert main(["compare", str(run)]) == 2
    _, *command = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert main([*command, "--data", str(RELEASED / "c379106/8_bit")]) == 0
    assert "With 95% intervals over its 2 images: box AP" in capsys.readouterr().out
    assert main(["compare", str(run)]) == 0


@pytest.fixture(scope="module")
def three_splits(shapes, tmp_path_factory):
    data = shutil.copytree(shapes, tmp_path_factory.mktemp("three") / "data")
    write_shapes(other := data.with_name("other"), train_images=1, val_images=3, seed=5)
    shutil.move(other / "val", data / "test")
    shutil.move(annotation_file(other, "val"), annotation_file(data, "test"))
    return data


def test_each_split(tiny, three_splits, tmp_path, without_report, capsys):
    train(tiny, data=three_splits, epochs=1, work_dir=tmp_path)
    assert "`test --split test` scores it" in capsys.readouterr().out
    for split, images in dict(train=8, val=5, test=3).items():
        for data in (None, three_splits):
            ours = evaluate(tmp_path / "best.pth", split=split, data=data, work_dir=tmp_path / "t")
            assert images_scored(tmp_path / "t") == images
        again = score(three_splits, tmp_path / "t/detections.json", split=split)
        assert again["coco/bbox_AR@100"] == pytest.approx(ours["coco/bbox_AR@100"], abs=5e-4)


def test_the_splits_of_one_divided_file_and_of_joined_sets(
    trained, three_splits, tmp_path, without_report
):
    best, single = trained[0] / "best.pth", tmp_path / "single"
    write_shapes(single, train_images=10, val_images=4, seed=7)
    shutil.move(annotation_file(single, "val"), annotation_file(single, "test"))
    (single / "val").rename(single / "test")
    cases = [(single, "train", 8), ([single, three_splits], "train", 16)]
    for data, split, images in [*cases, ([single, three_splits], "test", 7)]:
        evaluate(best, split=split, data=data, work_dir=tmp_path / "t")
        assert images_scored(tmp_path / "t") == images
        assert score(data, tmp_path / "t/detections.json", split=split)["coco/bbox_mAP"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(split="test"), "no labels for a test split"),
        (dict(split="dev"), "one of train, val, test"),
        (dict(split="train", val_file="annotations/instances_val.json"), "leave out --split"),
    ],
)
def test_a_split_that_is_not_there(flags, cause, shapes):
    with pytest.raises(InputError, match=cause):
        evaluate(RELEASED / "run/best.pth", data=shapes, **flags)


def test_a_submission(trained, shapes, tmp_path, capsys):
    """In COCO's own layout, and scored as its server would."""
    data, out = tmp_path / "coco", tmp_path / "out"
    shutil.copytree(shapes / "val", data / "test2017")
    listing = json.loads((truth := annotation_file(shapes, "val")).read_text())
    del listing["annotations"]
    (data / "annotations").mkdir()
    (data / "annotations/image_info_test-dev2017.json").write_text(json.dumps(listing))
    scores = evaluate(trained[0] / "best.pth", data=shapes, work_dir=out)

    capsys.readouterr()
    command = ["test", trained[0] / "best.pth", "--data", data, "--split=test", "--work-dir", out]
    assert main(list(map(str, command))) == 0
    said = capsys.readouterr().out
    assert "n/a" not in said + (out / "report.html").read_text().partition("base64")[0]
    assert not (out / "mistakes.csv").exists() and not (out / "scores.json").exists()
    files = re.findall("For the evaluation server: (.+)", said)
    for file, (kind, key) in zip(
        files, dict(bbox="bbox", segm="segmentation").items(), strict=True
    ):
        assert file == str(out / f"detections_test-dev2017_{kind}_results.json")
        with open(file) as opened:  # noqa: PTH123
            assert json.load(opened)[0].keys() == {"image_id", "category_id", key, "score"}
        assert coco_ap(truth, file, kind) == pytest.approx(scores[f"coco/{kind}_mAP"], abs=2e-3)


@pytest.mark.slow
def test_the_next_command_runs_with_a_custom_head(tiny, shapes, tmp_path):
    (tmp_path / "my_head.py").write_text(
        "from mmdet.models import RPNHead\nfrom mmdet.registry import MODELS\n"
        "MODELS.register_module(module=type('MyHead', (RPNHead,), {}))\n"
    )
    (tmp_path / "mine.py").write_text(
        f"_base_ = {str(tiny)!r}\ncustom_imports = dict(imports=['swin_det', 'my_head'])\n"
    )
    command = [sys.executable, "-m", "swin_det", "train", "mine.py", "--data", shapes, "--epochs=1"]
    command += ["--cfg-options", "model.rpn_head.type=MyHead", "model.rpn_head.feat_channels=6"]
    run = dict(cwd=tmp_path, capture_output=True, text=True, check=True, env=os.environ)
    advice = shlex.split(subprocess.run(command, **run).stdout.rpartition("Next: ")[2])
    advice[advice.index("PHOTOS")] = shapes / "val"
    assert "Images: 5." in subprocess.run(advice, **run).stdout
    assert compare([tmp_path / "work_dirs/mine"])[0]["multiply_adds"] > 0
