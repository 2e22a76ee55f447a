import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle

from swin_det.data.geometry.masks import cover_their_images, to_rle
from swin_det.data.labels.annotations import inspect_annotations, read_annotations
from swin_det.errors import InputError
from tests.datasets import annotation_file, edited_copy, first, for_each, renumbered


def read(folder, reader=read_annotations):
    return reader(annotation_file(folder, "val"), folder / "val")


def meaning(labels):
    photo = {i.id: (i.path.rpartition("/")[2], i.width, i.height) for i in labels.images}
    return (
        sorted(labels.classes),
        labels.problems,
        sorted(
            (
                photo[i.image_id],
                labels.categories[i.category_id],
                i.bbox,
                i.area,
                i.iscrowd,
                rle.decode(to_rle(i.segmentation, 128, 128)).tobytes(),
            )
            for i in labels.instances
        ),
    )


def mask_as(form):
    return for_each("annotations", lambda r: r.update(segmentation=form(r["segmentation"][0])))


def rle_text(polygon):
    return dict(size=[128, 128], counts=to_rle([polygon], 128, 128)["counts"].decode())


def rle_runs(polygon, number=int):
    pixels = rle.decode(to_rle([polygon], 128, 128)).ravel("F")
    changes = np.flatnonzero(np.diff(pixels, prepend=0))
    return dict(size=[number(128)] * 2, counts=list(map(number, np.diff([0, *changes, 128**2]))))


def both(*edits):
    return lambda contents: [edit(contents) for edit in edits]


def without(section, *fields):
    return for_each(section, lambda record: [record.pop(field) for field in fields])


def named(pattern):
    return for_each("images", lambda r: r.update(file_name=pattern.format(r["file_name"])))


def with_category(**fields):
    return lambda contents: contents["categories"].insert(0, fields)


VARIATIONS = {
    "no area": without("annotations", "area"),
    "area 0": for_each("annotations", lambda r: r.update(area=0)),
    "no iscrowd or id": without("annotations", "iscrowd", "id"),
    "iscrowd false": for_each("annotations", lambda r: r.update(iscrowd=False)),
    "no size": without("images", "width", "height"),
    "null size": for_each("images", lambda r: r.update(width=None, height=0)),
    "no box": both(mask_as(rle_text), without("annotations", "bbox")),
    "zero box": both(mask_as(rle_runs), for_each("annotations", lambda r: r.update(bbox=[0] * 4))),
    "one annotation id": for_each("annotations", lambda r: r.update(id=0)),
    "ids from 0": renumbered(lambda key: key - 1),
    "ids backwards": renumbered(lambda key: 2**70 - key),
    "text ids": renumbered(lambda key: f"id-{key}"),
    "float ids": renumbered(float),
    "text for whole ids": for_each("annotations", lambda r: r.update(image_id=str(r["image_id"]))),
    "float and text sides": for_each("images", lambda r: r.update(width=128.0, height="128")),
    "text boxes": for_each("annotations", lambda r: r.update(bbox=list(map(str, r["bbox"])))),
    "padded names": for_each("categories", lambda r: r.update(name=f" {r['name']} ")),
    "lists reversed": lambda c: [
        c[key].reverse() for key in ("images", "categories", "annotations")
    ],
    "an image twice": lambda contents: contents["images"].append(contents["images"][0]),
    "parent": both(
        for_each("categories", lambda r: r.update(supercategory="all")),
        with_category(id=0, name="all"),
    ),
    "parent of the same name": with_category(id=0, name="disc"),
    "background": with_category(id=0, name="_background_"),
    "flat polygon": mask_as(lambda polygon: polygon),
    "points": mask_as(lambda polygon: np.reshape(polygon, (-1, 2)).tolist()),
    "nested points": mask_as(lambda polygon: [np.reshape(polygon, (-1, 2)).tolist()]),
    "RLE text": mask_as(rle_text),
    "RLE runs as floats": mask_as(lambda polygon: [rle_runs(polygon, float)]),
    "windows path": named("C:\\Users\\me\\val\\{}"),
    "relative path": named("../../media/upload/4/{}"),
    "label studio path": named("/data/local-files/?d=photos%5C{}"),
    "url": named("https://example.org/a/{}?token=1"),
    "upper case": for_each("images", lambda r: r.update(file_name=r["file_name"].upper())),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_ordinary_variations_read_as_the_clean_file(name, shapes, tmp_path):
    assert meaning(read(edited_copy(shapes, tmp_path, VARIATIONS[name]))) == meaning(read(shapes))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, shapes, tmp_path):
    (tmp_path / "a.json").write_text(annotation_file(shapes, "val").read_text(), encoding)
    assert meaning(read_annotations(tmp_path / "a.json", shapes / "val")) == meaning(read(shapes))


def test_a_box_is_cut_at_the_edge(shapes, tmp_path):
    labels = read(edited_copy(shapes, tmp_path, first("annotations", bbox=[-10, 100, 30, 50])))
    assert (labels.instances[0].bbox, labels.problems) == ([0, 100, 20, 28], [])


@pytest.mark.parametrize(
    ("fields", "kind", "outcome"),
    [
        (dict(segmentation=[]), "no mask", dict(segmentation=None)),
        (
            dict(segmentation=[[1, 2, 3, 4], [0, 0, 9, 0, 9, 9]]),
            "three points",
            dict(segmentation=[[0, 0, 9, 0, 9, 9]]),
        ),
        (dict(bbox=[20, 20, -5, 5]), "negative side", dict(bbox=[15, 20, 5, 5])),
        (dict(bbox=[20, 20, 0.5, 5]), "under a pixel", dict(bbox=[20, 20, 0.5, 5])),
        (dict(bbox=[200, 20, 5, 5]), "outside", dict(id=2)),
        (dict(bbox=[20, 20, 0, 5], segmentation=None), "no area", dict(id=2)),
    ],
)
def test_what_is_mended_or_left_out_is_named(fields, kind, outcome, shapes, tmp_path):
    labels = read(edited_copy(shapes, tmp_path, first("annotations", **fields)))
    (problem,) = labels.problems
    assert kind in problem.kind
    assert (problem.severity, problem.items) == ("warning", ["annotation 1 (image 1)"])
    assert {key: labels.instances[0].to_coco()[key] for key in outcome} == outcome


def boxes_as(form):
    return for_each("annotations", lambda record: record.update(bbox=form(*record["bbox"])))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (first("annotations", image_id=999), r"image_id .*annotation 1 \(image 999"),
        (first("annotations", category_id=999), "category_id.*annotation 1"),
        (first("annotations", bbox=[0, 0, float("nan"), 5]), "bbox.*annotation 1"),
        (first("annotations", segmentation=[[0, 0, 1e12, 0, 5, 5]]), "malformed.*annotation 1"),
        (first("annotations", segmentation=dict(size=[1, 1], counts=[1])), "RLE.*annotation 1"),
        (first("annotations", segmentation=dict(size=[128, 128], counts="12")), "add up"),
        (first("images", id=2), r"ids that several images share \(1\): 2"),
        (first("images", file_name="a/0002.png"), "lead to one image"),
        (first("categories", id=2), "ids that several categories share"),
        (boxes_as(lambda x, y, w, h: [x, y, x + w, y + h]), "left, top, right, bottom"),
        (boxes_as(lambda *box: [side / 128 for side in box]), "fractions"),
        (lambda contents: contents.pop("categories"), "no list of categories"),
    ],
)
def test_errors_name_the_record(edit, message, shapes, tmp_path):
    with pytest.raises(InputError, match=message):
        read(edited_copy(shapes, tmp_path, edit))


def test_all_problems_come_at_once(shapes, tmp_path):
    edit = both(named("gone-{}"), first("annotations", bbox="wide"))
    problems = read(edited_copy(shapes, tmp_path, edit), inspect_annotations).problems
    assert [len(problem.items) for problem in problems] == [5, 1]


@pytest.mark.parametrize("text", ["", '{"images": [', "[]"])
def test_other_files_are_refused(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=r"a\.json is not"):
        read_annotations(tmp_path / "a.json")


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["size", "counts"]), inner)
    ),
    max_leaves=8,
)
FIELDS = dict(
    images="id file_name width",
    categories="id name supercategory",
    annotations="id image_id category_id bbox area iscrowd segmentation",
)


@pytest.mark.parametrize(("section", "field"), [(s, f) for s in FIELDS for f in FIELDS[s].split()])
@given(value=ANY_JSON)
def test_any_value_is_read_or_reported(section, field, value, shapes, tmp_path):
    contents = json.loads(annotation_file(shapes, "val").read_text())
    contents[section][0][field] = value
    (tmp_path / "a.json").write_text(json.dumps(contents))
    labels = inspect_annotations(tmp_path / "a.json", shapes / "val")
    assert labels.problems or len(labels.instances) == len(contents["annotations"])


@given(st.lists(st.lists(st.integers(0, 10**6), min_size=1, max_size=9).filter(sum), min_size=1))
def test_rle_text_adds_up_as_pycocotools_wrote_it(masks):
    texts = [
        to_rle(dict(size=[sum(runs), 1], counts=runs), 0, 0)["counts"].decode() for runs in masks
    ]
    for extra in (0, 1):
        sized = [
            dict(size=[sum(r) + extra, 1], counts=t) for r, t in zip(masks, texts, strict=True)
        ]
        assert cover_their_images(sized) == [not extra] * len(masks)


@pytest.mark.parametrize(
    "polygon",
    [
        [0, 0, 2147483647, 9, -2147483647, 20],
        [2147483647, 9, *[5] * 9000],
        [0, 0, 900_000, 9] * 999,
    ],
    ids=["cancelling", "diluted", "zigzag"],
)
def test_an_outline_too_long_to_draw_is_refused(polygon, shapes, tmp_path):
    data = edited_copy(shapes, tmp_path, first("annotations", segmentation=[polygon], area=0))
    with pytest.raises(InputError, match=r"malformed \(1\): annotation 1 "):
        read_annotations(annotation_file(data, "val"))


def test_a_file_too_large_for_memory_is_named(shapes, monkeypatch):
    monkeypatch.setattr("json.loads", lambda text: [0] * 2**60)
    with pytest.raises(InputError, match=r"instances_val.json .* too large for .* memory"):
        read_annotations(annotation_file(shapes, "val"))
