"""A repeated `--data`."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_det import InputError, evaluate, train
from swin_det.cli.main import main
from swin_det.data.labels.source import DataSource, source_of
from swin_det.data.labels.splits import warnings_of
from tests.datasets import folder_of, read_splits
from tests.label_files import BOX, CAT, voc
from tests.predictions import run
from tests.runs import Planned


def picture(number):
    return np.full((60, 80), number, np.uint8)


def yolo_set(folder, numbers, classes="cat\ndog", text=BOX):
    """Whatever its pictures, its names count from 0, as other sets' do."""
    files = {f"images/{n}.png": picture(number) for n, number in enumerate(numbers)}
    files |= {f"labels/{n}.txt": text for n in range(len(numbers))}
    return folder_of(folder, files | {"classes.txt": classes})


def splits_of(*folders):
    return read_splits(source_of(folders, DataSource()).for_training())


def paths(split):
    return {image.path for image in split.annotations.images}


@settings(max_examples=10)
@given(st.lists(st.integers(2, 12), min_size=2, max_size=3))
def test_adding_a_set_moves_no_image(tmp_path_factory, sizes):
    root = tmp_path_factory.mktemp("sets")
    sets = [yolo_set(root / str(n), range(20 * n, 20 * n + size)) for n, size in enumerate(sizes)]
    alone = [list(map(paths, splits_of(folder))) for folder in sets]
    for part, split in enumerate(splits_of(*sets)):
        assert paths(split) == set().union(*(own[part] for own in alone))


def test_classes_are_matched_by_name_across_formats(tmp_path):
    first, second = yolo_set(tmp_path / "a", range(3)), yolo_set(tmp_path / "b", [5, 6], "dog\ncat")
    third = folder_of(tmp_path / "c", {"0.xml": voc(("eel", *CAT[1:])), "0.png": picture(9)})
    training, validation = splits_of(first, second, third)
    labels = training.whole_file
    assert labels.classes == ("cat", "dog", "eel")
    names = [labels.categories[item.category_id] for item in labels.instances]
    assert names == ["cat"] * 3 + ["dog"] * 2 + ["eel"]
    assert str(third / "0.png") in paths(training) and len(paths(validation)) == 2


def test_a_corrected_image_keeps_its_split_and_takes_the_later_labels(tmp_path):
    original = yolo_set(tmp_path / "a", range(10))
    corrected = yolo_set(tmp_path / "b", range(9, -1, -1), text="1" + BOX[1:])
    before, after = splits_of(original), splits_of(original, corrected)
    for alone, joined in zip(before, after, strict=True):
        numbers = {9 - int(path[-5]) for path in paths(joined)}
        assert numbers == {int(path[-5]) for path in paths(alone)}
        assert {item.category_id for item in joined.annotations.instances} == {1}
    (warning,) = warnings_of(dict(train=after[:1], val=after[1:]))
    assert "images that are in several sets (10)" in str(warning)


def test_each_set_is_accounted_for(tmp_path):
    sets = [yolo_set(tmp_path / "a", range(5)), yolo_set(tmp_path / "b", range(5, 9))]
    notes = Planned("demo", [*sets, sets[0]]).notes
    assert notes.count("Files in") == 2 and "Training: 7 images" in notes
    (sets[1] / "labels/0.txt").rename(sets[1] / "0.txt")
    with pytest.raises(InputError, match=r"0\.txt"):
        Planned("demo", sets)
    with pytest.raises(InputError, match="With several --data"):
        source_of(sets, DataSource(val_file="val.json"))


@pytest.mark.usefixtures("without_report")
def test_every_command_scores_the_same_images(trained, shapes, tmp_path, capsys):
    more = tmp_path / "found/yolo"
    photos = sorted((trained[0] / "shapes/val").iterdir())[-5:]
    assert run(trained[0] / "last.pth", *photos, "--out", more.parent, "--save=yolo") == 0
    flags, checkpoint = [f"--data={shapes}", f"--data={more}"], tmp_path / "run/last.pth"
    frozen = ["--cfg-options", "optim_wrapper.optimizer.lr=0", f"load_from={trained[0]}/last.pth"]
    arguments = ["train", "demo", "--epochs=1", f"--work-dir={checkpoint.parent}", *flags, *frozen]
    assert main(arguments) == 0
    assert "Validation: 5 images" in capsys.readouterr().out  # predictions are no truth
    scores = json.loads(checkpoint.with_name("metrics.json").read_text())
    assert scores["coco/bbox_mAP_50"] > 0.3
    for data in (None, [shapes, more]):
        assert evaluate(checkpoint, data=data, work_dir=tmp_path / "test") == scores
    assert run(checkpoint, shapes / "val", more, "--out", tmp_path / "all", "--score=0.05") == 0
    capsys.readouterr()
    assert main(["eval", *flags, str(tmp_path / "all/results.json"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(scores, abs=5.1e-4)
    with pytest.raises(InputError, match="--resume"):
        train("demo", data=shapes, epochs=1, work_dir=checkpoint.parent, resume=True)
