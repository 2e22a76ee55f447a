"""Labels that are well formed but implausible, and the clean ones that look a little like them."""

import json
import re
from base64 import b64encode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from swin_det.config.classes import COCO_NAMES
from swin_det.data.labels.doubts import doubt_class_names
from swin_det.data.labels.problems import Problems
from swin_det.data.media.images import read_for_display
from tests.datasets import folder_of
from tests.label_files import BOX, CAT, ONE_CAT, Checked, labelme, objects, voc

RECTANGLE = ("rectangle", [[30, 9], [50, 21]], {})
TRIANGLE = "0 0.25 0.2 0.5 0.2 0.5 0.6"


@pytest.mark.parametrize(
    ("kind", "twice", "as_two_classes"),
    [
        ("yolo", {"labels/a.txt": BOX * 2}, {"labels/a.txt": BOX + "1" + BOX[1:]}),
        ("labelimg", {"a.xml": voc(CAT, CAT)}, {"a.xml": voc(CAT, ("dog", *CAT[1:]))}),
        (
            "labelme",
            {"a.json": labelme(RECTANGLE, RECTANGLE)},
            {"a.json": labelme(RECTANGLE, (*RECTANGLE[:2], dict(label="dog")))},
        ),
    ],
)
def test_repeated_objects(kind, twice, as_two_classes, tmp_path):
    found = Checked(folder_of(tmp_path, ONE_CAT[kind] | twice))
    assert found.objects == [1] and "warning: objects that repeat another (1)" in found.problems
    found = Checked(folder_of(tmp_path, as_two_classes))
    assert found.objects == [2] and re.search("two classes.*'cat' and 'dog'", found.problems)


def test_two_masks_may_share_a_box(tmp_path):
    crossed = {"labels/a.txt": "0 0 0 1 1 .9 1\n0 1 0 0 1 .1 1"}
    found = Checked(folder_of(tmp_path, ONE_CAT["yolo"] | crossed))
    assert (found.objects, found.problems) == ([2], "")


def doubted(counts):
    doubt_class_names(counts, problems := Problems("labels"))
    return [item for problem in problems.found() for item in problem.items]


@pytest.mark.parametrize(
    "pair",
    "king,King king,kign dog,dgo person,persom person,persn cat,cats hard_hat,hard-hat".split(),  # noqa: SIM905
)
def test_names_that_are_a_slip_apart(pair):
    assert len(doubted(dict.fromkeys(pair.split(","), 5))) == 1


def test_short_names_are_doubted_only_when_one_is_rare():
    assert doubted(dict(king=40, kinf=1)) == ["'kinf' (1) and 'king' (40)"]
    assert doubted(dict(bear=40, pear=30)) == []


def test_names_that_differ_on_purpose():
    names = [*COCO_NAMES, "RBC", "WBC", "K", "k", "class1", "class2", "class12", "class21", "1-2"]
    names += ["12", "type a", "type b", "hand_L", "hand_R"]
    for counts in (range(1, 999), range(999, 1, -9)):
        assert doubted(dict(zip(names, counts, strict=False))) == []


def test_names_are_compared_across_splits(tmp_path):
    files = {"train/a.xml": voc(CAT), "val/b.xml": voc(("Cat", *CAT[1:]))}
    found = Checked(folder_of(tmp_path, files | {"train/a.jpg": None, "val/b.png": None}))
    assert "nearly the same (1): 'Cat' (1) and 'cat' (1)" in found.problems


@pytest.mark.parametrize(
    ("shape", "tails"),
    [
        (BOX.strip(), ["0.9", "0.25"]),
        (BOX.strip(), ["1", "17"]),
        (BOX.strip(), ["0.9 1", "0.8 17", "0.7"]),
        (BOX.strip(), ["0.9 1"] * 3),
        (TRIANGLE, ["0.9", "1"]),
        (TRIANGLE, ["1", "2", "17"]),
        (TRIANGLE, ["0.9 1", "0.8 17"]),
    ],
)
def test_a_score_or_a_track_id_is_left_out(shape, tails, tmp_path):
    def read(endings):
        files = {f"labels/{n}.txt": f"{shape} {tail}" for n, tail in enumerate(endings)}
        files |= {f"images/{n}.jpg": None for n in range(len(endings))}
        return Checked(folder_of(tmp_path, files | {"classes.txt": "cat"}))

    found, plain = read(tails), read([""] * len(tails))
    assert (objects(found.splits[0]), found.problems) == (objects(plain.splits[0]), "")
    assert f"{len(tails)} lines have a score or a track id" in found.notes
    assert "track id" not in plain.notes


def test_a_polygon_that_is_cut_short_is_no_polygon_with_a_score(tmp_path):
    files = ONE_CAT["yolo"] | {"labels/a.txt": f"{TRIANGLE}\n{TRIANGLE} 0.3"}
    assert re.search(r"malformed lines.*a\.txt:2", Checked(folder_of(tmp_path, files)).problems)


def test_classes_with_a_count_and_no_names(tmp_path):
    found = Checked(folder_of(tmp_path, ONE_CAT["yaml"] | {"data.yaml": "train: images\nnc: 2"}))
    assert found.splits[0].classes == ("0", "1") and "named by their numbers" in found.notes


def encoded(picture, kind, **options):
    picture.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def test_labelmes_embedded_images(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    text = labelme(RECTANGLE, imageData=b64encode(encoded(Image.fromarray(pixels), "PNG")).decode())
    found = Checked(folder_of(tmp_path, {"a.json": text}))
    assert (objects(found.splits[0]), found.problems) == ([("a.jpg", "cat", [30, 9, 20, 12])], "")
    assert np.array_equal(read_for_display(found.splits[0].images[0]), pixels)
    damaged = folder_of(tmp_path, {"a.json": labelme(RECTANGLE, imageData="abcd")})
    assert "not in a known image format" in Checked(damaged).problems


def discs(colours=(90, 200), background=0, mode="L", scale=1):
    picture = Image.new(mode, (80 * scale, 60 * scale), background)
    for number, colour in enumerate(colours):
        x, y = 5 + number % 3 * 25, 5 + number // 3 * 28
        ImageDraw.Draw(picture).ellipse(np.multiply([x, y, x + 18, y + 18], scale).tolist(), colour)
    return picture


def with_mask(folder, picture, selector="", **files):
    files |= {"masks/a.png": encoded(picture, "PNG"), "images/a.jpg": None}
    return Checked(f"{folder_of(folder, files)}{selector}")


@pytest.mark.parametrize(
    "mask",
    [
        discs().filter(ImageFilter.GaussianBlur(1)),
        discs(scale=4).resize((80, 60), Image.Resampling.BOX),
        discs((1, 2, 3, 4, 5, 6)).resize((40, 30)).resize((80, 60), Image.Resampling.BILINEAR),
        Image.open(BytesIO(encoded(discs([255]), "JPEG", quality=95))),
        Image.open(BytesIO(encoded(discs(("red", "blue"), mode="RGB"), "JPEG"))),
    ],
    ids=["blurred", "smooth", "resized", "once a JPEG", "once a colour JPEG"],
)
@pytest.mark.parametrize("selector", ["", "#regions"])
def test_blended_edges_are_refused(mask, selector, tmp_path):
    assert (
        "error: masks with blended edges (1): a.png" in with_mask(tmp_path, mask, selector).problems
    )


def test_touching_cells_and_crossing_hairs_are_not_blended(tmp_path):
    seeds = np.random.default_rng(0).uniform(0, (60, 80), (150, 2))
    distances = np.linalg.norm(np.indices((60, 80)).transpose(1, 2, 0)[:, :, None] - seeds, axis=3)
    found = with_mask(tmp_path, Image.fromarray(np.uint8(distances.argmin(2) + 1)))
    assert (found.objects, found.problems) == ([150], "")
    hairs = Image.new("L", (80, 60))
    for value in range(1, 6):
        ImageDraw.Draw(hairs).line([10 * value, 2, 75 - 12 * value, 57], value)
    assert "error" not in with_mask(tmp_path, hairs).problems


@pytest.mark.parametrize(
    ("mask", "is_doubted"),
    [
        (discs(background=255), True),
        (discs(("red", "blue"), "white", "RGB"), True),
        (discs(("black", "blue"), (255, 255, 255, 0), "RGBA"), False),
        (discs(("red", "blue"), "black", "RGBA"), False),
    ],
    ids=["white", "white behind colours", "transparent", "opaque"],
)
def test_a_background_is_no_object(mask, is_doubted, tmp_path):
    found = with_mask(tmp_path, mask)
    assert [box for *_, box in objects(found.splits[0])] == [[5, 5, 19, 19], [30, 5, 19, 19]]
    assert ("background is white" in found.problems) == bool(found.problems) == is_doubted


def test_black_on_white_is_doubted(tmp_path):
    assert "invert them" in with_mask(tmp_path, discs((0, 0), background=255)).problems


def test_class_maps(tmp_path):
    mask = discs((1, 1, 1, 2, 2, 2))
    assert re.search("warning: .*class maps.*#regions", with_mask(tmp_path, mask).problems)
    found = with_mask(tmp_path, mask, "#regions")
    assert objects(found.splits[0]) == [
        ("a.jpg", name, [x, y, 19, 19]) for name, y in (("1", 5), ("2", 33)) for x in (5, 30, 55)
    ]
    named = with_mask(tmp_path, mask, "#regions", **{"class_names.txt": "background\ncat\ndog"})
    assert (named.splits[0].classes, named.problems) == (("cat", "dog"), "")
    assert with_mask(tmp_path, discs((1, 1, 2))).problems == ""  # one object behind another


@pytest.mark.parametrize(
    ("box", "info", "size", "is_doubted"),
    [
        ([5, 5, 20, 20], dict(contributor="Label Studio"), (60, 80), False),
        ([5, 5, 20, 20], {}, (80, 60), True),
        ([5, 55, 20, 20], {}, (60, 80), False),
        ([55, 5, 20, 20], {}, (80, 60), False),
    ],
    ids=["Label Studio", "either way", "fits upright", "fits as stored"],
)
def test_a_stated_size_that_ignores_the_exif_rotation(box, info, size, is_doubted, tmp_path):
    (exif := Image.Exif())[274] = 6
    contents = dict(info=info, categories=[dict(id=1, name="cat")])
    contents["images"] = [dict(id=1, file_name="a.jpg", width=80, height=60)]
    contents["annotations"] = [dict(image_id=1, category_id=1, bbox=box)]
    photo = encoded(Image.new("RGB", (80, 60)), "JPEG", exif=exif)
    found = Checked(folder_of(tmp_path, {"result.json": json.dumps(contents), "a.jpg": photo}))
    (image,) = found.splits[0].images
    assert (image.width, image.height) == read_for_display(image).shape[1::-1] == size
    assert ("EXIF" in found.problems) == bool(found.problems) == is_doubted


@pytest.mark.parametrize(
    "name",
    ["balloon", "bccd", "raccoon", "tiny_coco"]
    + [f"formats/{name}" for name in ("labelme", "voc_masks", "yolo_roboflow")],
)
def test_real_sets_are_not_doubted(name, real_data):
    found = Checked(real_data / name)
    true_faults = ("boxes with no area", "classes with no validation image", "training data too")
    assert all(any(map(line.count, true_faults)) for line in found.problems.splitlines())
    assert found.account.endswith("unused: none.")
