import pytest

from swin_det.data.annotations import read_annotations
from swin_det.errors import InputError
from tests.datasets import annotation_file, edited_copy, first, for_each


def meaning(path):
    read = read_annotations(path)
    photo = {image["id"]: image["file_name"] for image in read.images}
    return read.classes, [
        (
            photo[i["image_id"]],
            read.categories[i["category_id"]],
            i["bbox"],
            i["area"],
            i["iscrowd"],
        )
        for i in read.instances
    ]


@pytest.mark.parametrize(
    "edit",
    [
        for_each("annotations", lambda record: record.pop("area")),
        for_each("annotations", lambda record: record.update(area=0)),
        for_each("annotations", lambda record: record.pop("iscrowd")),
        for_each("annotations", lambda record: record.update(id=0)),
        for_each("images", lambda record: record.update(width=float(record["width"]))),
        for_each("categories", lambda record: record.update(name=f" {record['name']} ")),
        lambda contents: contents["categories"].reverse(),
    ],
)
def test_ordinary_variations_read_as_the_clean_file(edit, shapes, tmp_path):
    edited = edited_copy(shapes, tmp_path, edit)
    assert meaning(annotation_file(edited, "val")) == meaning(annotation_file(shapes, "val"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, shapes, tmp_path):
    clean = annotation_file(shapes, "val")
    (tmp_path / "a.json").write_text(clean.read_text(), encoding)
    assert meaning(tmp_path / "a.json") == meaning(clean)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (first("annotations", image_id=999), "'image_id' is not the id of an image: id 1"),
        (first("annotations", category_id=999), "'category_id'.*id 1"),
        (first("annotations", bbox=[0, 0, -5, 5]), "'bbox'.*id 1"),
        (first("annotations", bbox=[0, 0, float("nan"), 5]), "'bbox'.*id 1"),
        (first("annotations", segmentation=dict(size=[1, 1], counts=[1])), "RLE.*id 1"),
        (first("images", id=2), "ids that several images share: 2"),
        (lambda contents: contents.pop("categories"), "no list of categories"),
    ],
)
def test_problems_name_the_record(edit, message, shapes, tmp_path):
    with pytest.raises(InputError, match=message):
        read_annotations(annotation_file(edited_copy(shapes, tmp_path, edit), "val"))


@pytest.mark.parametrize("text", ["", '{"images": [', "[]"])
def test_other_files_are_refused(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=r"a\.json is not"):
        read_annotations(tmp_path / "a.json")
