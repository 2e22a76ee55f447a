"""From a labelling tool's export to scores and a report."""

import json
import locale
import shutil
import sys
import time
from html.parser import HTMLParser

import pytest

from swin_det import Detector
from swin_det.cli.main import main
from swin_det.commands.evaluate import evaluate
from swin_det.engine.train import train
from swin_det.errors import InputError
from tests.datasets import annotation_file, edited_copy, first, for_each, renumbered

pytestmark = pytest.mark.slow
NAMES = ["<script>alert('a')</script>", "$x^$ \x1b[2J", "气球 _1"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def export(shapes, tmp_path):
    """Label Studio's layout, with text ids, awkward names and one mask missing."""
    folder = tmp_path / "export"
    shutil.copytree(shapes / "train", folder / "images")
    contents = json.loads(annotation_file(shapes, "train").read_text())
    for category, name in zip(contents["categories"], NAMES, strict=True):
        category["name"] = name
    for image in contents["images"]:
        name = f"<b>{image['file_name']}"
        (folder / "images" / image["file_name"]).rename(folder / "images" / name)
        image["file_name"] = f"..\\media\\upload\\{name}"
    first("annotations", segmentation=[])(contents)
    renumbered(lambda key: f"id-{key}")(contents)
    (folder / "result.json").write_text(json.dumps(contents))
    return folder


def test_one_file_to_a_report(export, tmp_path, capsys):
    before = sorted(export.rglob("*"))
    run = tmp_path / "run"
    scores = train("demo", data=export, epochs=2, seed=0, work_dir=run, logger="tensorboard")
    log = capsys.readouterr().out
    assert "Validation: 2 images" in log and "held out" in log
    assert log.index("annotation 'id-1'") < log.index("Epoch(train)")
    assert "train_dataloader" not in log and "\x1b[2J" not in log
    assert list(run.glob("*/vis_data/events.out.tfevents*"))
    assert evaluate("demo", run / "last.pth", data=export, work_dir=run / "test") == scores
    assert "Test data: 2 images" in capsys.readouterr().out
    assert sorted(export.rglob("*")) == before

    page = Page(run / "report.html")
    assert NAMES[0] in page.text and NAMES[2] in page.text and "<b>000" in page.text
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    pictures = {each["alt"]: each["src"] for tag, each in page.tags if tag == "img"}
    assert {
        "loss",
        "ap",
        "precision_recall",
        "confusion",
        "worst_1",
        "typical_1",
    } <= pictures.keys()
    assert all(source.startswith("data:image/png") for source in pictures.values())
    assert {path.stem for path in (run / "report").glob("*.png")} == pictures.keys()


def test_each_run_of_a_process_logs_to_its_own_folder(
    tiny, shapes, tmp_path, without_report, monkeypatch
):
    monkeypatch.setattr("time.localtime", lambda *_: time.gmtime(0))  # in one second
    for name, tensorboard in (("first", False), ("second", True)):
        train(
            tiny,
            data=shapes,
            epochs=1,
            work_dir=tmp_path / name,
            logger=["tensorboard"] * tensorboard,
        )
        assert list((tmp_path / name).glob("*/vis_data/scalars.json"))
        assert list((tmp_path / name).glob("*/*.log"))
        assert any((tmp_path / name).glob("*/vis_data/events.out.tfevents*")) == tensorboard


def test_the_log_file_is_utf8_in_any_locale(tiny, export, tmp_path, without_report):
    usual = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C")
    try:
        train(tiny, data=export, epochs=1, work_dir=tmp_path / "run")
    finally:
        locale.setlocale(locale.LC_CTYPE, usual)
    (log,) = (tmp_path / "run").glob("*/*.log")
    assert NAMES[2] in log.read_text("utf-8")


def test_a_terminal_gets_a_bar(shapes, tmp_path, capsys, monkeypatch, without_report):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train("demo", data=shapes, epochs=1, work_dir=tmp_path)
    lines, bar = capsys.readouterr()
    assert "2/2 [" in bar and "loss=" in bar
    assert "Epoch(train)" not in lines and "box AP" in lines


def test_boxes_alone(shapes, tmp_path, capsys, without_report):
    data = edited_copy(
        shapes, tmp_path / "data", for_each("annotations", lambda r: r.pop("segmentation"))
    )
    scores = train("demo", data=data, epochs=1, work_dir=tmp_path / "run")
    assert "boxes alone" in capsys.readouterr().out
    assert "coco/bbox_mAP" in scores and "coco/segm_mAP" not in scores
    assert Detector.load(tmp_path / "run/last.pth").predict(shapes / "val/0001.png").masks is None
    assert evaluate("demo", tmp_path / "run/last.pth", data=data, work_dir=tmp_path) == scores
    with pytest.raises(InputError, match="cannot train without masks"):
        train("mask2former_swin_t", data=data, work_dir=tmp_path)


def test_classes_follow_their_names_into_a_checkpoint(trained, shapes, tmp_path, without_report):
    def swap_ids(contents):
        for_each("categories", lambda r: r.update(id=4 - r["id"]))(contents)
        for_each("annotations", lambda r: r.update(category_id=4 - r["category_id"]))(contents)

    start, data = str(trained[0] / "last.pth"), edited_copy(shapes, tmp_path / "data", swap_ids)
    scores = evaluate("demo", start, data=shapes, work_dir=tmp_path)
    assert scores["coco/bbox_mAP_50"] > 0.3
    assert evaluate("demo", start, data=data, work_dir=tmp_path) == scores
    frozen = {"load_from": start, "optim_wrapper.optimizer.lr": 0.0}
    assert train("demo", data=data, epochs=1, work_dir=tmp_path, cfg_options=frozen) == scores


def test_the_default_work_folder_stays_out_of_the_data(export, monkeypatch):
    monkeypatch.chdir(export)
    with pytest.raises(InputError, match="--work-dir"):
        train("demo", data=".")


def test_check(export, tmp_path, capsys):
    labels = json.loads((export / "result.json").read_text())["annotations"]
    assert main(["check", str(export), "--json", "--draw", str(tmp_path / "drawn")]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["images"], summary["instances"]) == (8, len(labels))
    assert summary["classes"][NAMES[0]] == sum(r["category_id"] == "id-1" for r in labels)
    assert sum(s["small"] for s in summary["sizes"].values()) == sum(
        r["area"] < 1024 for r in labels
    )
    assert [problem["kind"] for problem in summary["problems"]] == ["annotations with no mask"]
    assert len(list((tmp_path / "drawn").iterdir())) == 8

    next((export / "images").iterdir()).unlink()
    assert main(["check", str(export / "result.json"), "--images", str(export)]) == 2
    table, message = capsys.readouterr()
    assert "\\x1b[2J" in table and "images that are not in" in message
    assert "images that are not in" not in table and "No problems" not in table
