import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swin_det import evaluate, train
from swin_det.cli.main import main
from swin_det.data.labels import division, earlier_holdout
from swin_det.data.labels.annotations import check_records
from swin_det.data.labels.copies import entries_of
from swin_det.data.labels.formats import coco
from swin_det.data.labels.holdout import hold_out
from swin_det.data.shapes import write_shapes
from swin_det.data.values import Records
from swin_det.errors import InputError
from tests.datasets import annotation_file, edited_copy
from tests.runs import Planned

pytestmark = pytest.mark.usefixtures("without_report")


def test_a_run_reads_its_file_and_holds_out_once(tiny, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(coco, "read", read := Mock(wraps=coco.read))
    monkeypatch.setattr(division, "hold_out", hold_out := Mock(wraps=division.hold_out))
    options = dict(data=annotation_file(shapes, "train"), work_dir=tmp_path)
    train(tiny, epochs=1, **options)
    assert (read.call_count, hold_out.call_count) == (1, 1)
    evaluate(tiny, tmp_path / "last.pth", **options)
    assert (read.call_count, hold_out.call_count) == (2, 2)


def test_cfg_options_have_the_last_word_on_the_data(tiny, shapes, tmp_path):
    write_shapes(tmp_path, train_images=1, val_images=3, seed=9)
    file = str(annotation_file(tmp_path, "val"))
    other = dict(ann_file=file, data_prefix=dict(img=str(tmp_path / "val")))
    options = {"val_dataloader.dataset": other, "val_evaluator.ann_file": file}
    assert "Validation: 3 images" in Planned(tiny, shapes, cfg_options=options).notes


def test_the_training_images_are_scored_only_on_request(tiny, shapes, tmp_path, capsys):
    file = annotation_file(shapes, "train")
    scores = train(tiny, train_file=file, epochs=1, work_dir=tmp_path / "held")
    assert evaluate(tiny, tmp_path / "held/last.pth", val_file=file, work_dir=tmp_path) == scores
    said = capsys.readouterr().out
    assert "Test data: 2 images" in said and "that the weights were trained on (6)" in said
    train(tiny, data=shapes, epochs=1, work_dir=tmp_path / "whole")
    with pytest.raises(InputError, match="--split train"):
        evaluate(tmp_path / "whole/last.pth", val_file=file, work_dir=tmp_path)


def test_a_shared_image_and_an_absent_class_are_named(tiny, shapes, tmp_path, capsys):
    def drop_discs(contents):
        contents["annotations"] = [r for r in contents["annotations"] if r["category_id"] != 1]

    data = edited_copy(shapes, tmp_path / "data", drop_discs, splits=["val"])
    shutil.copy(data / "train/0007.png", data / "val/0002.png")
    for command in (
        ["check"],
        ["train", str(tiny), "--epochs=1", f"--work-dir={tmp_path}/run", "--data"],
    ):
        assert main([*command, str(data)]) == 0
        output = capsys.readouterr().out
        assert re.search(
            r"data too, or are the next frame \(1\): .*000[27].png.*000[27].png", output
        )
        assert "no validation image (1): 'disc'" in output
    assert main(["check", str(shapes)]) == 0 and "warning" not in capsys.readouterr().out


@given(st.lists(st.integers(0, 7), min_size=2, max_size=40))
def test_each_class_that_can_spare_an_image_is_held_out(classes):
    images = [dict(id=n, file_name=f"{n}.png") for n in range(len(classes))]
    boxes = [dict(image_id=n, category_id=c, bbox=[0, 0, 9, 9]) for n, c in enumerate(classes)]
    categories = [dict(id=c, name=str(c)) for c in range(8)]
    labels = check_records(Records(images, categories, boxes), Path("a.json"))
    parts = earlier_holdout.divide(labels, True)
    chosen = {entry.image.id for entry in hold_out(entries_of(labels, "train"), {})}
    assert chosen == {image.id for image in parts["val"].images}  # where there are no copies
    held_out, kept = ({item.category_id for item in parts[p].instances} for p in ("val", "train"))
    if spare := {c for c in classes if classes.count(c) > 1}:
        assert (held_out, kept) == (spare, set(classes))
        assert len(parts["val"].images) <= max(round(len(classes) / 5), len(spare))


def test_a_released_runs_hold_out_stays_as_it_was():
    """These are the images that the release chose; the rare class 1 has none among them."""
    images = [dict(id=n, file_name=f"{n}.png") for n in range(20)]
    boxes = [dict(image_id=n, category_id=int(n in (1, 2)), bbox=[0, 0, 9, 9]) for n in range(20)]
    labels = check_records(
        Records(images, [dict(id=c, name=str(c)) for c in (0, 1)], boxes), Path("a")
    )
    assert [image.id for image in earlier_holdout.divide(labels, False)["val"].images] == [
        0,
        8,
        17,
        18,
    ]
