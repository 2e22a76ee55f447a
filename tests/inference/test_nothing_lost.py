"""`predict` overwrites no file of the user's, and a failure costs no result that was done."""

import errno
import json
import resource
import shutil
import signal

import numpy as np
import pytest
import torch

from swin_det import Detector, RunError, evaluate
from swin_det.cli.main import main
from swin_det.evaluation.results_file import score
from swin_det.reporting.label_writers import CocoWriter, YoloWriter
from swin_det.reporting.results_file import writing_results
from tests.datasets import checked_splits, folder_of, write_source
from tests.predictions import results, run


@pytest.fixture(scope="module")
def checkpoint(trained):
    return trained[0] / "last.pth"


def contents_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_only_drawn_copies_are_overwritten(checkpoint, tmp_path, capsys):
    names = ["a.jpg", "a_drawn.jpg", "b.png"]
    photos, out = (folder_of(tmp_path / name, dict.fromkeys(names)) for name in ("in", "out"))
    write_source(photos / "c.mov", (64, 64), [0, 40])
    (out / "c.mov.mp4").write_text("a film")
    own = contents_of(out)
    for _ in range(2):
        assert run(checkpoint, photos, "--out", out) == 0
        assert "4 files, such as" in capsys.readouterr().err
    assert contents_of(out).items() >= own.items()
    drawn = {name for name in contents_of(out).keys() - own if "results" not in name}
    assert drawn == {"a_drawn_2.jpg", "a_drawn_drawn.jpg", "b_drawn.png", "c.mov_drawn.mp4"}


@pytest.mark.usefixtures("without_report")
def test_show_dir_spares_the_images(checkpoint, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    evaluate(checkpoint, data=data, show_dir=data / "val", work_dir=tmp_path)
    assert contents_of(data / "val").items() > contents_of(shapes / "val").items()


def test_one_failed_write_costs_no_other(checkpoint, shapes, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def add(writer, image, add=YoloWriter.add):
        (fail if image.name == "0002.png" else add)(writer, image)

    monkeypatch.setattr(CocoWriter, "finish", fail)
    monkeypatch.setattr(YoloWriter, "add", add)
    flags = ["--out", tmp_path, "--score=0.1", "--save", "coco", "yolo", "labelme"]
    assert run(checkpoint, shapes / "val", *flags) == 1
    said = capsys.readouterr().err
    assert "0002.png is not among the saved labels" in said and "coco_unfinished_1" in said
    assert len({record["file_name"] for record in results(tmp_path)}) == 5
    for name, images in dict(yolo=4, labelme=5).items():
        assert sum(len(labels.images) for labels in checked_splits(tmp_path / name)) == images
    assert not list(tmp_path.glob(".saving_*"))


def test_a_full_disk_leaves_the_results_so_far(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(RunError, match="too large"), writing_results(tmp_path) as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            for number in range(99):
                file.add([dict(image_id=number, bbox=[0, 1, 2, 3], score=0.5)])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert [record["image_id"] for record in results(tmp_path)] == list(range(file.images)) != []


def test_what_a_kill_left_is_kept_in_sight(checkpoint, shapes, tmp_path):
    left = {".saving_x/yolo/labels/a.txt": "0 .5 .5 .1 .1", "results.json.partial": '[{"a": 1}]'}
    assert run(checkpoint, shapes / "val/0001.png", "--out", folder_of(tmp_path, left)) == 0
    assert not list(tmp_path.glob(".saving_*")) + list(tmp_path.glob("*.partial"))
    kept = ("yolo_unfinished_1/labels/a.txt", "results_unfinished_1.json")
    assert [(tmp_path / name).read_text() for name in kept] == list(left.values())


def test_saved_labels_match_the_results(checkpoint, shapes, tmp_path):
    for number, name in enumerate(["x.png", "sub/x.png", "x.bmp", "other/x.png"], start=1):
        folder_of(tmp_path / "in", {name: (shapes / f"val/000{number}.png").read_bytes()})
    assert run(checkpoint, tmp_path / "in", "--out", tmp_path, "--save", "coco", "yolo") == 0
    assert score(tmp_path / "coco", tmp_path / "results.json")["coco/bbox_mAP"] == pytest.approx(1)
    assert score(tmp_path / "yolo/labels", tmp_path / "results.json")["coco/segm_mAP"] > 0.95


def test_saved_categories_count_from_one(tmp_path):
    CocoWriter(tmp_path, ["cat", "dog"], [0, 1]).finish()
    saved = json.loads((tmp_path / "annotations/instances_default.json").read_text())
    assert saved["categories"] == [dict(id=1, name="cat"), dict(id=2, name="dog")]


def test_ids_from_a_folder(checkpoint, tmp_path, capsys):
    files = {f"images/{name}.png": None for name in ("train/a", "train/b", "val/b")}
    files |= {f"labels/{split}/b.txt": "" for split in ("train", "val")}
    data = folder_of(tmp_path / "data", files | {"classes.txt": "disc"})
    flags = ["--out", tmp_path / "out", "--ids", data, "--score=0"]
    for split, key in (("train", 2), ("val", 1)):
        assert run(checkpoint, data / f"images/{split}/b.png", *flags) == 0
        assert {record["image_id"] for record in results(tmp_path / "out")} == {key}
    assert run(checkpoint, folder_of(tmp_path / "new", {"c.png": None}), *flags) == 2
    assert "lists no image, or two, as 'c.png'" in capsys.readouterr().err


@pytest.mark.parametrize("weight", ["bbox_head.fc_reg.bias", "rpn_reg.bias"])
def test_a_box_that_is_not_a_number_is_no_traceback(weight, checkpoint, shapes, tmp_path):
    contents = torch.load(checkpoint, weights_only=True)
    next(value for key, value in contents["state_dict"].items() if weight in key)[0] = torch.nan
    torch.save(contents, damaged := tmp_path / "damaged.pth")
    assert run(damaged, shapes / "val", "--out", tmp_path, "--score=0", "--save=yolo") == 0
    assert np.isfinite([record["bbox"] for record in results(tmp_path)]).all()
    assert main(["test", str(damaged), f"--data={shapes}", f"--work-dir={tmp_path}"]) == 0
    if "fc_reg" in weight:
        with pytest.warns(UserWarning, match="not numbers"):
            Detector.load(damaged).predict(shapes / "val/0001.png", score=0)
