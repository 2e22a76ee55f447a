"""Every file of a data folder is paired, in one split, or named."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from swin_det import InputError
from swin_det.cli.main import main
from swin_det.data.labels.source import DataSource
from swin_det.data.media.images import read_image
from tests.datasets import folder_of, read_splits
from tests.label_files import BOX, CAT, ONE_CAT, Checked, labelme, voc

SPLITS = dict(train="abcd", val="ef")
RECTANGLE = ("rectangle", [[30, 9], [50, 21]], {})


def picture(name):
    """Each is told from the others by its first pixel."""
    return np.full((60, 80), ord(name), np.uint8)


def files_of(image, label, text=BOX, **splits):
    """An image and a label file for each name, at paths with `{split}` and `{name}` in them."""
    files = {}
    for split, names in (splits or SPLITS).items():
        for name in names:
            files[image.format(split=split, name=name)] = picture(name)
            files[label.format(split=split, name=name)] = text
    return files


def lists_of(path, line, **splits):
    return {
        path.format(split=split): "".join(f"{line.format(split=split, name=n)}\n" for n in names)
        for split, names in (splits or SPLITS).items()
    }


IN_FOLDERS = ("images/{split}/{name}.png", "labels/{split}/{name}.txt")
IN_ONE = files_of("images/{name}.png", "labels/{name}.txt")
BESIDE = files_of("obj/{name}.png", "obj/{name}.txt")
AS_VOC = files_of("JPEGImages/{name}.png", "Annotations/{name}.xml", voc(CAT))
CVAT = dict(Train="abcd", Validation="ef")
YAML = "train: images/train\nval: images/val\nnames: [cat]"
LISTS = "train: D:/set/ImageSets/train.txt\nval: D:/set/ImageSets/val.txt\nnames: [cat]"
LAYOUTS = {
    "a key in another case": files_of(*IN_FOLDERS, train="abcd", validation="ef")
    | {"data.yaml": "Train: images/train\nVALIDATION: images/validation\nnames: [cat]"},
    "valid beside val": {
        name.replace("labels/val", "labels/valid"): contents
        for name, contents in (files_of(*IN_FOLDERS) | {"data.yaml": YAML}).items()
    },
    "other yaml files": files_of(*IN_FOLDERS)
    | {"data.yaml": YAML, "env.yml": "namespace: x", "bad.yml": "a: [", "k.yml": "a:\n names: 1"},
    "several folders": files_of("train/x/images/{name}.png", "train/x/labels/{name}.txt", x="ab")
    | files_of("train/y/images/{name}.png", "train/y/labels/{name}.txt", y="cd")
    | files_of("val/{name}.png", "val/{name}.txt", val="ef")
    | {"classes.txt": "cat"},
    "darknet": BESIDE
    | lists_of("{split}.txt", "data/obj/{name}.png")
    | {
        "my.data": "train = data/train.txt\nvalid = data/val.txt\nnames = data/n.txt",
        "n.txt": "cat",
    },
    "darknet with no obj.data": BESIDE
    | lists_of("{split}.txt", "/home/x/obj/{name}.png")
    | {"pets.names": "cat"},
    "darknet on voc": files_of("JPEGImages/{name}.png", "labels/{name}.txt")
    | lists_of("{split}.txt", "JPEGImages/{name}.png")
    | {"classes.txt": "cat"},
    "cvat's yolo": files_of("obj_{split}_data/{name}.png", "obj_{split}_data/{name}.txt", **CVAT)
    | lists_of("{split}.txt", "data/obj_{split}_data/{name}.png", **CVAT)
    | {"obj.data": "Train = data/Train.txt\nValidation = data/Validation.txt", "obj.names": "cat"},
    "cvat's ultralytics": files_of(*IN_FOLDERS, **CVAT)
    | lists_of("{split}.txt", "data/images/{split}/{name}.png", **CVAT)
    | {"data.yaml": "Train: Train.txt\nValidation: Validation.txt\npath: .\nnames: {0: cat}"},
    "roboflow's darknet": files_of("{split}/{name}.png", "{split}/{name}.txt")
    | {"train/_darknet.labels": "cat", "val/_darknet.labels": "cat", "README.txt": "About"},
    "moved lists": IN_ONE
    | lists_of("ImageSets/{split}.txt", "D:\\old\\photos\\{name}.png")
    | {"set.yaml": LISTS},
    "bare names": IN_ONE | lists_of("ImageSets/{split}.txt", "{name}.png") | {"set.yaml": LISTS},
    "bare stems": IN_ONE | lists_of("ImageSets/Main/{split}.txt", "{name}") | {"obj.names": "cat"},
    "bare namesakes": files_of(*IN_FOLDERS, train="abcd")
    | {f"images/val/{name}.png": picture(other) for name, other in ("ae", "bf")}
    | {"labels/val/a.txt": BOX, "labels/val/b.txt": BOX, "set.yaml": LISTS}
    | lists_of("ImageSets/{split}.txt", "{name}.png", train="abcd", val="ab"),
    "cvat's voc": AS_VOC | lists_of("ImageSets/Main/{split}.txt", "{name}", **CVAT),
    "voc with paths": AS_VOC | lists_of("ImageSets/Main/{split}.txt", "/old/JPEGImages/{name}.png"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_as_their_makers_write_them(layout, tmp_path):
    found = Checked(folder_of(tmp_path, LAYOUTS[layout]))
    assert (found.images, found.objects, found.problems) == ([4, 2], [4, 2], "")
    assert found.account.endswith("read 6 images (4 train, 2 val) and 6 label files; unused: none.")
    assert {key[:2] for key in used_in_training(tmp_path)} == {
        (split, ord(name)) for split, names in SPLITS.items() for name in names
    }


def used_in_training(folder):
    """The split, the image's first pixel, the class and the box of each object."""
    found = []
    for role, split in zip(SPLITS, read_splits(DataSource(folder).for_training()), strict=True):
        labels = split.annotations
        pixel = {image.id: read_image(Path(image.path))[0, 0, 0] for image in labels.images}
        for item in labels.instances:
            name, box = labels.categories[item.category_id], np.round(item.bbox).tolist()
            found.append((role, int(pixel[item.image_id]), name, *box))
    return sorted(found)


def test_empty_label_files_do_not_hide_a_split(tmp_path):
    files = files_of(*IN_FOLDERS, train="ab") | files_of(*IN_FOLDERS, "", val="cdefghi")
    assert Checked(folder_of(tmp_path, files | {"classes.txt": "cat"})).images == [2, 7]


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("bus", "train"), ("void", "valid")])
def test_a_class_may_be_named_as_a_split(classes, tmp_path):
    for name, images in zip(classes, ("abc", "def", "ghi"), strict=False):
        text = voc((name, *CAT[1:]))
        folder_of(
            tmp_path, files_of("{split}/{name}.png", "{split}/{name}.xml", text, **{name: images})
        )
    found = Checked(tmp_path)
    assert (found.images, set(found.splits[0].classes)) == ([3 * len(classes)], set(classes))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [("json", labelme(RECTANGLE, imagePath="a.png")), ("xml", voc(CAT, filename="a.png"))],
)
def test_labels_never_move_to_a_namesake(suffix, text, tmp_path):
    files = {f"cam1/a.{suffix}": text, f"cam2/a.{suffix}": text, "cam2/a.png": None}
    assert re.search(
        r"error: images that are not in .*'cam1/a\.png'",
        Checked(folder_of(tmp_path, files)).problems,
    )
    assert Checked(tmp_path, skip_missing=True).objects == [1]


def test_a_photo_may_be_named_as_a_mask(tmp_path):
    files = ONE_CAT["yolo"] | {"images/wine_label.png": None, "labels/wine_label.txt": BOX}
    assert Checked(folder_of(tmp_path, files)).objects == [2]


@pytest.mark.parametrize(
    ("kind", "files", "message"),
    [
        ("yaml", {"label/b.txt": BOX, "images/b.jpg": None}, r"error: unused label.*label/b\.txt"),
        (
            "yaml",
            {"images/b.txt": BOX, "images/b.jpg": None},
            r"error: unused label.*images/b\.txt",
        ),
        ("yaml", {"old/a.txt": BOX}, r"warning: unused label files \(1\): old/a\.txt"),
        ("yaml", {"more/b.txt": BOX, "more/b.jpg": None}, r"warning: .*in no split.*more/b\.txt"),
        ("yaml", {"val/b.jpg": None}, r"warning: folders of a split that has no labels \(1\): val"),
        ("yolo", {"images/a.png": None}, r"error: label files that fit several.*a\.jpg.*a\.png"),
        (
            "labelimg",
            {"x.xml": voc(CAT, filename="b.jpg"), "y.xml": voc(filename="b.jpg"), "b.jpg": None},
            r"error: images with several label files.*x\.xml.*y\.xml",
        ),
        (
            "labelimg",
            {"copy/a.xml": voc(CAT), "copy/a.jpg": None},
            "warning: images that are copies",
        ),
        (
            "labelimg",
            {"train/b.xml": voc(CAT), "train/b.png": picture("b")},
            "warning: labels that training does not use",
        ),
    ],
)
def test_what_is_left_over_is_named(kind, files, message, tmp_path):
    assert re.search(message, Checked(folder_of(tmp_path, ONE_CAT[kind] | files)).problems)


def test_background_is_no_problem_and_is_named(tmp_path, capsys):
    folder_of(tmp_path, ONE_CAT["yaml"] | {"images/b.jpg": None, "labels/notes.txt": "Hello"})
    assert main(["check", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"Files in {tmp_path}: read 2 images and 1 label file; unused: none.")
    assert "are background: images/b.jpg" in printed and "No problems." in printed


def test_lost_labels_stop_eval_too(tmp_path, capsys):
    folder_of(tmp_path, files_of(*IN_FOLDERS) | {"data.yaml": YAML, "found.json": "[]"})
    (tmp_path / "labels/val").rename(tmp_path / "labels/held")
    assert main(["eval", "--data", str(tmp_path), str(tmp_path / "found.json")]) == 2
    assert "labels/held/e.txt" in capsys.readouterr().err


def box_of(name):
    return 2 * (ord(name) - ord("a")) + 4, 8, 20, 12


def as_yolo(name):
    x, y, width, height = box_of(name)
    return f"0 {(x + width / 2) / 80} {(y + height / 2) / 60} {width / 80} {height / 60}"


def as_voc(name):
    x, y, width, height = box_of(name)
    return voc(("cat", (x + 1, y + 1, x + width, y + height), ""), filename=f"photo_{name}.png")


def as_labelme(name):
    corners = np.reshape(box_of(name), (2, 2)).cumsum(0).tolist()
    return labelme(("rectangle", corners, {}), imagePath=f"photo_{name}.png")


def as_mask(name):
    (x, y, width, height), mask = box_of(name), np.zeros((60, 80), np.uint8)
    mask[y : y + height, x : x + width] = 1
    return mask


def as_coco(names):
    images = [dict(id=name, file_name=f"photo_{name}.png") for name in names]
    labels = [dict(image_id=name, category_id=1, bbox=box_of(name)) for name in names]
    return json.dumps(dict(images=images, annotations=labels, categories=[dict(id=1, name="cat")]))


def valid_set(images, labels, write):
    files = {}
    for split, name in ((split, name) for split, names in SPLITS.items() for name in names):
        files[f"{images.format(split=split)}/photo_{name}.png"] = picture(name)
        if labels:
            files[labels.format(split=split, name=f"photo_{name}")] = write(name)
    return files


VALID_SETS = {
    "coco": valid_set("{split}", None, None)
    | {f"annotations/instances_{split}.json": as_coco(names) for split, names in SPLITS.items()},
    "yaml": valid_set("images/{split}", IN_FOLDERS[1], as_yolo) | {"data.yaml": YAML},
    "yolo": valid_set("{split}/images", "{split}/labels/{name}.txt", as_yolo)
    | {"classes.txt": "cat"},
    "darknet": valid_set("obj", "obj/{name}.txt", as_yolo)
    | lists_of("{split}.txt", "data/obj/photo_{name}.png")
    | {"obj.data": "train = data/train.txt\nvalid = data/val.txt", "obj.names": "cat"},
    "voc": valid_set("JPEGImages", "Annotations/{name}.xml", as_voc)
    | lists_of("ImageSets/Main/{split}.txt", "photo_{name}"),
    "labelimg": valid_set("{split}", "{split}/{name}.xml", as_voc),
    "labelme": valid_set("{split}", "{split}/{name}.json", as_labelme),
    "masks": valid_set("images/{split}", "masks/{split}/{name}.png", as_mask),
}


def change_one(root, choose):
    """Rename, move, copy or delete a file or a folder. Return what was done, and to what."""
    entries = sorted(root.rglob("*"))
    path, action = choose(entries), choose(["rename", "move", "copy", "delete"])
    inside = [path, *path.rglob("*")]
    places = [p for p in (root, root / "other", *filter(Path.is_dir, entries)) if p not in inside]
    places = [place / path.name for place in places if not (place / path.name).exists()]
    new_name = choose(["zebra", f"{path.stem} copy", f"{path.stem}_old", path.stem.title()])
    target = path.with_stem(new_name if new_name != path.stem else "zebra")
    if action == "move" or (action == "copy" and choose([True, False])):
        (target := choose(places)).parent.mkdir(exist_ok=True)
    if action != "delete":
        (shutil.copytree if path.is_dir() else shutil.copy)(path, target)
    if action != "copy":
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return action, path, target, inside


@pytest.mark.parametrize("kind", VALID_SETS)
def test_a_change_to_one_file_or_folder_changes_nothing_or_is_named(kind, tmp_path):
    original = folder_of(tmp_path / "original", VALID_SETS[kind])
    expected, clean = used_in_training(original), Checked(original)
    assert (len(expected), clean.problems) == (6, "") and clean.account.endswith("none.")
    unnamed = []
    for seed in range(40):
        root = shutil.copytree(original, tmp_path / f"set{seed}")
        action, path, target, inside = change_one(root, random.Random(seed).choice)
        try:
            found = Checked(root)
            said = f"{found.problems}\n{found.notes}"
            now = None if "error: " in found.problems else used_in_training(root)
        except InputError as error:
            said, now = str(error), None
        if now == expected:
            continue
        said = said.replace(str(root), "")
        is_named = re.search("|".join(re.escape(each.stem) for each in (*inside, target)), said)
        if now is None:
            is_named = is_named or "has no labels" in said or "classes have no names" in said
        elif action == "delete" or path.name == "val.txt":
            # What is gone cannot be named, but the images that it labelled can, if they are left.
            lost = images_in(root) - {key[1] for key in now}
            is_traced = all(f"photo_{chr(name)}" in said for name in lost) and (lost or inside[1:])
            is_named = is_named or is_traced
        if not is_named:
            unnamed.append((seed, action, str(path), str(target), said))
    assert not unnamed, "\n".join(map(str, unnamed))


def images_in(root):
    return {int(read_image(file)[0, 0, 0]) for file in root.rglob("*.png")} - {0}
