import pytest

from swin_det.data.layouts import find_split
from swin_det.errors import InputError
from tests.datasets import annotation_file


def make_split(folder, name):
    (folder / name).mkdir()
    (folder / "annotations").mkdir(exist_ok=True)
    annotation_file(folder, name).touch()


@pytest.mark.parametrize("name", ["train", "train2017"])
def test_finds_the_split(name, tmp_path):
    make_split(tmp_path, name)
    assert find_split(tmp_path, "train") == (annotation_file(tmp_path, name), tmp_path / name)


def test_never_guesses(tmp_path):
    make_split(tmp_path, "train2014")
    make_split(tmp_path, "train2017")
    with pytest.raises(InputError, match=r"instances_train2014\.json, instances_train2017\.json"):
        find_split(tmp_path, "train")
    with pytest.raises(InputError, match="no val split"):
        find_split(tmp_path, "val")
