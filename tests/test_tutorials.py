"""The tutorials' commands and the docstrings' examples, on small data and narrowed models."""

import doctest
import json
import shutil
from pathlib import Path

import pytest
import torch

import swin_det
from swin_det.cli.main import main
from swin_det.weights.checkpoint import write_checkpoint
from tests.detectors import build_detector, tiny_config
from tests.manual import commands, for_each_version, for_each_version_of_docstrings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_report", "narrowed")]


def narrow(config):
    return tiny_config(config, width=64 if "fcos" in str(config) else 4)  # for its norm's groups


@pytest.fixture
def narrowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("engine.train", "planning.saved"):
        monkeypatch.setattr(f"swin_det.{module}.load_config", narrow)


@pytest.fixture
def photos(narrowed, shapes):
    shutil.copytree(shapes, "my_photos")
    shutil.copytree(shapes / "val", "new_photos")


def follow(page, capsys, shortened=("--epochs", "1")):
    """Run a tutorial's commands, and return the records of the comparison that it ends with."""
    for arguments in (steps := commands(page)):
        if arguments[0] == "train":  # of a flag that is given twice, the later one counts
            arguments += [*shortened, "--image-size", "96", "96", "--launcher", "none"]
        assert main(arguments) == 0, arguments
    capsys.readouterr()
    assert main([*steps[-1][:3], "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.usefixtures("photos")
@for_each_version("tutorials/own_photos.md")
def test_own_photos(page, capsys):
    checkpoint, exported = follow(page, capsys, ("--epochs", "4", "--seed", "0"))
    assert exported["box_ap"] == pytest.approx(checkpoint["box_ap"], abs=1e-3)
    assert len(list(Path("found/labelme").glob("*.json"))) == 5 and any(Path("checked").iterdir())
    exec(page["python"][0], {})
    assert capsys.readouterr().out.count("new_photos") == 5


@pytest.mark.usefixtures("photos")
@for_each_version("tutorials/own_config.md")
def test_own_config(page, capsys):
    Path("fcos_swin.py").write_text(page["python"][0])
    _, frozen = follow(page, capsys)
    assert frozen["settings"] == {"model.backbone.frozen_stages": 2}
    assert len(frozen["box_difference_interval"]) == 2


@for_each_version("tutorials/coco.md")
def test_coco(page, real_data, capsys, monkeypatch):
    """torchrun's command runs in one process here; `test_many_processes.py` has two."""
    Path("data/coco/annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        name = f"annotations/instances_{split}.json"
        labels = json.loads((real_data / "tiny_coco" / name).read_bytes())
        labels["images"] = labels["images"][:4]
        ids = {image["id"] for image in labels["images"]}
        labels["annotations"] = [each for each in labels["annotations"] if each["image_id"] in ids]
        Path("data/coco", name).write_text(json.dumps(labels))
        shutil.copytree(real_data / "tiny_coco" / split, Path("data/coco", split))
    weights = build_detector(narrow("mask_rcnn_swin_t_3x").model).state_dict()
    write_checkpoint(dict(state_dict=weights), Path("mask_rcnn_swin_tiny_patch4_window7.pth"))
    monkeypatch.setenv("SWIN_DET_MIRROR", ".")
    authors, ours = follow(page, capsys)
    assert ours["mask_difference"] == pytest.approx(ours["mask_ap"] - authors["mask_ap"])


@pytest.mark.usefixtures("photos")
@pytest.mark.filterwarnings("ignore:An image reached")
@for_each_version_of_docstrings()
def test_the_docstrings_examples(docstrings):
    shutil.copy("new_photos/0001.png", "photo.jpg")
    names = {name: getattr(swin_det, name) for name in swin_det.__all__}
    names["torch"] = torch
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False)
    for each in docstrings:
        test = doctest.DocTestParser().get_doctest(each, names, "example", None, 0)
        for example in test.examples:
            example.want = example.want or "..."  # training and loading print their logs
        assert runner.run(test, clear_globs=False).failed == 0
        names = test.globs
    assert Path("sure.jpg").is_file()
