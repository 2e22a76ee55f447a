"""No score is of a picture that the weights have seen. Runs are planned, and none is trained."""

import json
import shutil
from pathlib import Path
from random import Random
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image, ImageDraw

from swin_det import InputError, evaluate, train
from swin_det.choices import RunRecord
from swin_det.config.loading import load_config
from swin_det.data.geometry.objects import Detection
from swin_det.data.labels.annotations import read_annotations
from swin_det.data.labels.image_records import STRICT
from swin_det.data.labels.source import DataSource, source_of
from swin_det.data.labels.summary import check
from swin_det.data.media import sketches
from swin_det.data.media.files import Media
from swin_det.data.media.images import read_image
from swin_det.data.shapes import write_shapes
from swin_det.evaluation.results_file import score
from swin_det.evaluation.selection import select_split
from swin_det.inference.detections import Detections
from swin_det.inference.saving import saving_labels
from swin_det.log import Notes
from swin_det.plugin.dataset import NamedCocoDataset
from swin_det.reporting.results_file import writing_results
from swin_det.weights.checkpoint import read_checkpoint
from tests.datasets import annotation_file
from tests.helpers import one_and_sweep
from tests.runs import FROZEN, RELEASED, Planned

WIDTH, HEIGHT, CLASSES = 160, 120, ("red", "blue")
FORMS = ("same", "jpeg", "half", "double", "exif")


def scene(number, boxes=None, side=24):
    """A textured picture with two squares, and their boxes. With `boxes`, a fixed camera's."""
    random = np.random.default_rng(number)
    picture = Image.fromarray(random.integers(60, 200, (6, 8, 3), np.uint8)).resize((WIDTH, HEIGHT))
    if boxes is None:
        boxes = [(*random.uniform(0, HEIGHT - side, 2).round(), side, side) for _ in CLASSES]
    for (x, y, width, height), colour in zip(boxes, CLASSES, strict=False):
        ImageDraw.Draw(picture).rectangle((x, y, x + width - 1, y + height - 1), colour)
    return picture, list(zip(CLASSES, boxes, strict=False))


def save(folder, name, picture, objects, form="same"):
    """Write an image with labelme's file, in one of `FORMS`."""
    folder.mkdir(parents=True, exist_ok=True)
    factor, file = (
        dict(half=0.5, double=2).get(form, 1),
        f"{name}.{'png' if form == 'same' else 'jpg'}",
    )
    picture, exif = picture.resize((int(WIDTH * factor), int(HEIGHT * factor))), Image.Exif()
    size = dict(imageWidth=picture.width, imageHeight=picture.height)
    if form == "exif":
        picture, exif[ExifTags.Base.Orientation] = picture.rotate(90, expand=True), 6
    picture.save(folder / file, quality=70, exif=exif)
    shapes = [
        dict(
            label=label,
            shape_type="rectangle",
            points=(np.reshape(box, (2, 2)).cumsum(0) * factor).tolist(),
        )
        for label, box in objects
    ]
    (folder / f"{name}.json").write_text(json.dumps(dict(imagePath=file, shapes=shapes, **size)))


def photos(folder, numbers, form="same"):
    for number in numbers:
        save(folder, f"{number}-{form}", *scene(number), form)
    return folder


def numbers_in(split):
    return {int(Path(image.path).stem.split("-")[0]) for image in split.annotations.images}


def sides(run):
    return [numbers_in(run.data.splits[phase][0]) for phase in ("train", "val")]


def scored(data, record, split=None):
    return select_split(source_of(data, DataSource()), split, record, STRICT, Notes())


def predicted(out, files, kind="labelme"):
    """What `predict --save` writes for a model that finds one object."""
    found = Detections.of(
        [Detection(np.array([5, 5, 30, 30]), 0.9, 0, None)], CLASSES, (HEIGHT, WIDTH), False
    )
    out.mkdir()
    with saving_labels(out, [kind], CLASSES, [1, 2]) as sets:
        for file in files:
            sets.add(Media(file, file.name), None, read_image(file), found)
    return out / kind


@pytest.mark.parametrize("seed", [*range(5), *one_and_sweep(*range(5, 60))])
def test_no_round_is_scored_on_what_any_round_trained_on(seed, tmp_path):
    random, trained, checkpoint, count = Random(seed), set(), None, 12
    sets, validated = [photos(tmp_path / "first", range(count))], set()
    for round_ in range(5):
        for step, action in enumerate(
            random.sample(["grow", "copy", "join", "relabel", "replace", "drop"], 3 * bool(round_))
        ):
            folder, new, some = (
                random.choice(sets),
                tmp_path / f"set {round_} {step}",
                random.sample(range(count), 5),
            )
            if action == "grow":
                photos(folder, range(count, count := count + random.randint(1, 9)))
            elif action == "copy":
                photos(folder, some, random.choice(FORMS))
            elif action == "join":
                sets.append(
                    photos(new, [*some, *range(count, count := count + 4)], random.choice(FORMS))
                )
            elif action == "relabel":
                for number in some:
                    save(
                        new,
                        f"{number}-new",
                        scene(number)[0],
                        [("red", (9, 9, 40, 40))],
                        random.choice(FORMS),
                    )
                sets.append(new)
            elif action == "replace":  # no file stays that the weights know
                numbers = {int(file.stem.split("-")[0]) for file in folder.glob("*.json")}
                shutil.rmtree(folder)
                photos(folder, numbers, random.choice(FORMS))
            elif len(sets) > 1:
                sets.remove(folder)
        run = Planned("demo", sets, checkpoint)
        training, validation = sides(run)
        trained |= training
        assert not validation & trained and not training & validated
        checkpoint, validated = run.checkpoint(), validated | validation
        for data in (sets, *sets):
            try:
                numbers = numbers_in(scored(data, checkpoint.record))
            except InputError as error:
                assert "left to score" in str(error)
                numbers = set()
            assert not numbers & trained
            assert data is not sets or numbers == validation
        assert sides(Planned("demo", sets, checkpoint, resume=True)) == [training, validation]
    assert len(validated) >= 2 and len(trained) > 2 * len(validated) - 3


def test_a_set_that_grows_keeps_its_sides_and_compares_across_rounds(tmp_path):
    first = Planned("demo", photos(tmp_path, range(20)))
    second = Planned("demo", photos(tmp_path, range(20, 50)), first.checkpoint())
    assert list(map(len, sides(second))) == [40, 10]
    assert all(old < new for old, new in zip(sides(first), sides(second), strict=True))
    assert numbers_in(scored(tmp_path, first.record)) == sides(second)[1]
    assert numbers_in(scored(tmp_path, second.record, "train")) == sides(second)[0]


@pytest.mark.parametrize("form", FORMS)
def test_photos_that_are_there_twice_stay_together(form, tmp_path):
    photos(tmp_path, range(15))
    for number in range(15):
        save(tmp_path, f"{number}-copy", *scene(number), form)
    run = Planned("demo", tmp_path)
    assert list(map(len, sides(run))) == [12, 3] and "Validation: 6 images" in run.notes


@pytest.mark.parametrize("form", [*FORMS, "mirrored", "rotated"])
def test_a_picture_on_both_sides_is_left_out_of_training(form, tmp_path):
    photos(tmp_path / "train", range(8)), photos(tmp_path / "val", [10, 11])
    picture, objects = scene(3)
    turns = dict(mirrored=Image.Transpose.FLIP_LEFT_RIGHT, rotated=Image.Transpose.ROTATE_180)
    picture = picture.transpose(turns[form]) if form in turns else picture
    save(tmp_path / "val", "3-again", picture, objects, form)
    run = Planned("demo", tmp_path)
    assert sides(run) == [set(range(8)) - {3}, {3, 10, 11}] and "3-same.png" in run.notes
    assert "3-again" in str([summary.problems for _, summary in check(DataSource(tmp_path))])


def test_a_validation_folder_that_repeats_training_is_divided(tmp_path):
    photos(tmp_path / "train", range(10)), photos(tmp_path / "val", range(10), "jpeg")
    run = Planned("demo", tmp_path)
    training, validation = sides(run)
    assert (len(training), len(validation)) == (8, 2) and not training & validation
    assert numbers_in(scored(tmp_path, run.record)) == validation
    assert sides(Planned("demo", tmp_path, run.checkpoint(), resume=True)) == sides(run)


@pytest.mark.parametrize("side", [3, 6, 12, 24])
def test_a_fixed_cameras_pictures_are_no_copies(side, tmp_path):
    places = Random(0).sample([(x, y) for x in range(0, 130, 13) for y in range(0, 96, 13)], 60)
    for number, place in enumerate(places):
        folder = "train" if number < 40 else "val" if number < 50 else "later"
        root = tmp_path / "more" if folder == "later" else tmp_path / "set" / folder
        save(root, f"{number}-camera", *scene(0, [(*place, side, side)]))
    run = Planned("demo", tmp_path / "set")
    assert sides(run) == [set(range(40)), set(range(40, 50))]
    assert numbers_in(scored(tmp_path / "more", run.record)) == set(range(50, 60))


@pytest.mark.parametrize("speed", [0.3, 3])
def test_one_run_of_frames_is_held_out(speed, tmp_path):
    for frame in range(30):
        boxes = [(10 + speed * frame, 20, 24, 24), (100, 5 + speed * frame, 24, 24)]
        save(tmp_path, f"{frame}-clip", *scene(0, boxes))
    training, validation = sides(Planned("demo", tmp_path))
    assert (
        validation == set(range(min(validation), max(validation) + 1)) and 3 <= len(validation) <= 9
    )
    assert not training & {min(validation) - 1, max(validation) + 1}
    for frame in set(range(30)) - training - validation:  # only what is all but the same is lost
        assert min(abs(frame - other) for other in validation) <= max(1.5 / speed, 1)


def test_one_file_name_in_many_folders(tmp_path):
    for number in range(10):
        save(tmp_path / f"case{number}", "image", *scene(number))
    notes = Planned("demo", tmp_path).notes
    assert "Training: 8 images" in notes and "Validation: 2 images" in notes


def test_a_config_without_validation_trains_on_all(tmp_path):
    options = dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])
    assert (
        "Training: 10 images"
        in Planned("demo", photos(tmp_path, range(10)), cfg_options=options).notes
    )


def test_a_run_on_what_was_all_trained_on_has_no_validation(tmp_path):
    photos(tmp_path / "train", range(6)), photos(tmp_path / "val", [6])
    again = Planned("demo", tmp_path / "train", Planned("demo", tmp_path).checkpoint())
    assert sides(again) == [set(range(6)), set()] and again.cfg.val_cfg is None
    assert "has no validation" in again.notes


def test_a_test_split_is_never_trained_on(tmp_path):
    for split, numbers in dict(train=range(5), val=[5, 6], test=[7, 8, 9]).items():
        photos(tmp_path / "a" / split, numbers)
    run = Planned("demo", [tmp_path / "a", photos(tmp_path / "b", range(7, 15), "jpeg")])
    assert not sides(run)[0] & {7, 8, 9}
    assert numbers_in(scored(tmp_path / "a", run.record, "test")) == {7, 8, 9}


def test_a_later_set_replaces_only_the_classes_that_it_lists(tmp_path):
    for number in range(5):
        save(tmp_path / "b", f"{number}-blue", scene(number)[0], [("blue", (1, 1, 9, 9))])
    run = Planned("demo", [photos(tmp_path / "a", range(5)), tmp_path / "b"])
    labels = run.data.given["train"].whole_file
    sizes = sorted((labels.categories[item.category_id], item.bbox[2]) for item in labels.instances)
    assert sizes == [("blue", 9)] * 5 + [("red", 24)] * 5


@pytest.mark.parametrize("kind", ["labelme", "coco", "yolo"])
def test_unedited_predictions_are_never_truth_and_replace_nothing(kind, tmp_path):
    photos(tmp_path / "a/train", range(6)), photos(tmp_path / "a/val", [6, 7], "exif")
    files = [*tmp_path.glob("a/*/*g"), *photos(tmp_path / "new", range(10, 20)).glob("*.png")]
    found = predicted(tmp_path / "found", files, kind)
    run = Planned("demo", [tmp_path / "a", found])
    assert sides(run) == [{*range(6), *range(10, 20)}, {6, 7}]
    assert len(run.data.given["train"].whole_file.instances) == 2 * 8 + 10
    assert (
        sides(alone := Planned("demo", found, Planned("demo", tmp_path / "a").checkpoint()))[1]
        == set()
    )
    assert not sides(alone)[0] & {6, 7}
    with pytest.raises(InputError, match="unedited predictions"):
        scored(found, RunRecord())

    for file in [*found.rglob("*.json"), *found.glob("labels/*.txt")]:  # each box is moved
        file.write_text(file.read_text().replace("5.0", "6.0").replace("0 0.1", "0 0.2"))
    training, validation = sides(run := Planned("demo", [tmp_path / "a", found]))
    assert {6, 7} < validation and not training & validation
    assert "images that are in several sets (8)" in run.notes


def test_labelme_files_that_version_0_1_predicted(tmp_path):
    found = predicted(tmp_path / "found", list(photos(tmp_path / "new", range(2)).glob("*.png")))
    for file, indent in zip(sorted(found.glob("*.json")), (None, 2), strict=True):
        contents = json.loads(file.read_text())
        del contents["swin_det_prediction"]
        file.write_text(json.dumps(contents, indent=indent))  # labelme saves with an indent
    ((labels, _),) = check(DataSource(found))
    assert [image.is_predicted for image in labels.images] == [True, False]


def test_a_saved_yolo_set_has_two_sides(tmp_path):
    found = predicted(
        tmp_path / "found", list(photos(tmp_path / "new", range(10)).glob("*.png")), "yolo"
    )
    settings = yaml.safe_load((found / "data.yaml").read_text())
    training, validation = (
        set((found / settings[key]).read_text().split()) for key in ("train", "val")
    )
    assert (len(training), len(validation)) == (8, 2) and not training & validation
    assert all((found / name).is_file() for name in training | validation)


def test_eval_of_predictions_leaves_out_what_their_model_was_trained_on(tmp_path):
    run = Planned("demo", data := photos(tmp_path / "data", range(20)))
    photos(data, range(20, 60))
    with writing_results(tmp_path, run.record.seen) as file:
        for number in set(range(60)) - sides(run)[0]:
            named = dict(file_name=f"{number}-same.png", score=1)
            file.add([named | dict(category_name=name, bbox=box) for name, box in scene(number)[1]])
    assert score(data, tmp_path / "results.json", as_in_training=True)["coco/bbox_mAP"] == 1


def test_eval_refuses_results_for_another_hold_out(tmp_path):
    validation = sides(Planned("demo", data := photos(tmp_path / "data", range(20))))[1]
    records = [
        dict(file_name=f"{n}-same.png", score=1, category_name=name, bbox=box)
        for n in validation
        for name, box in scene(n)[1]
    ]
    (results := tmp_path / "copied.json").write_text(json.dumps(records))
    assert score(data, results, as_in_training=True)["coco/bbox_mAP"] == 1
    with pytest.raises(InputError, match="folder has changed"):
        score(photos(data, range(20, 60)), results, as_in_training=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_real_run_on_a_folder_that_then_grows(is_joined, trained, tmp_path, without_report):
    def add(folder, seed, count):
        write_shapes(source := tmp_path / f"source {seed}", count, 1, seed)
        labels = read_annotations(annotation_file(source, "train"), source / "train")
        for image, objects in zip(labels.images, labels.by_image().values(), strict=True):
            boxes = [
                (
                    labels.categories[item.category_id],
                    np.multiply(item.bbox, [WIDTH / 128, HEIGHT / 128] * 2),
                )
                for item in objects
            ]
            save(folder, f"{100 * seed + image.id}-a", Image.open(image.path), boxes)
        return folder

    data = [add(tmp_path / "data", 5, 10), *[add(tmp_path / "other", 6, 5)] * is_joined]
    options = dict(epochs=1, cfg_options=FROZEN, work_dir=(run := tmp_path / "run"))
    scores = train("demo", data=data, start_from=trained[0] / "best.pth", **options)
    add(data[0], 7, 20)
    again = score(data, run / "detections.json", as_in_training=True)
    assert again["coco/bbox_mAP"] == pytest.approx(scores["coco/bbox_mAP"], abs=5e-4) != 0

    listing, cfg = json.loads((run / "split.json").read_text()), load_config(run / "demo.py")
    for side in ("train", "val"):  # as mmdet's own tools build it
        settings = dict(cfg[f"{side}_dataloader"].dataset, pipeline=[])
        del settings["type"]
        settings.pop("_scope_", None)
        names = {Path(sample["img_path"]).name for sample in NamedCocoDataset(**settings)}
        assert names == {Path(name).name for name in listing[side]}
    evaluate(run / "best.pth", work_dir=tmp_path / "tested")
    tested = set(json.loads((tmp_path / "tested/scores.json").read_text())["names"])
    assert tested > set(listing["val"]) and not tested & set(listing["train"])


@pytest.mark.parametrize("release", ["c379106", "3d1479f"])
def test_a_start_from_an_earlier_format_keeps_its_hold_out(release, tmp_path):
    checkpoint, data = (
        read_checkpoint(RELEASED / release / "held_out/best.pth"),
        RELEASED / release / "12_bit",
    )
    run = Planned("demo", [data, photos(tmp_path, range(10))], checkpoint)
    held_out = {image.path for image in scored(data, checkpoint.record).annotations.images}
    assert held_out == {image.path for image in scored(data, run.record).annotations.images}
    assert "lists no images" not in run.notes
    assert "lists no images" in Planned("demo", tmp_path, checkpoint).notes


def test_sketches_never_change(tmp_path):
    """Checkpoints hold them."""
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:, 32:] = (200, 100, 0)
    Image.fromarray(pixels).save(tmp_path / "a.bmp")
    (sketch,) = sketches.sketches_of([str(tmp_path / "a.bmp")])
    luma = 0.299 * 200 + 0.587 * 100
    assert sketch["means"].tolist() == [
        round(n / 8) for n in (luma, 0.6 * (200 - luma), -0.6 * luma)
    ]
    assert sketch["cells"][:6].tolist() == [-126, -126, -94, 94, 126, 126] and sketch[
        "step"
    ] == pytest.approx(luma / 2 / 126, abs=0.01)


def test_a_large_sets_sketches_are_kept_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sketches, "_FEWEST_TO_CACHE", 3)
    paths = list(map(str, sorted(photos(tmp_path, range(4)).glob("*.png"))))
    first = sketches.sketches_of(paths)
    shutil.copy(paths[0], paths[1])
    monkeypatch.setattr(sketches, "planes_of", read := Mock(wraps=sketches.planes_of))
    assert sketches.sketches_of(paths).tobytes() == first[[0, 0, 2, 3]].tobytes()
    assert read.call_count == 1
