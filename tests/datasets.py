"""Data sets and videos for tests, and changed copies of the generated set."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from swin_det.data.labels.division import Division
from swin_det.data.labels.source import DataSource
from swin_det.data.labels.splits import read_files
from swin_det.data.labels.summary import check


def annotation_file(folder, split):
    return folder / "annotations" / f"instances_{split}.json"


def edited_copy(source, target, edit, splits=("train", "val")):
    """`edit` changes the parsed annotation file in place."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for split in splits:
        contents = json.loads(annotation_file(target, split).read_bytes())
        edit(contents)
        annotation_file(target, split).write_text(json.dumps(contents))
    return target


def for_each(section, change):
    def edit(contents):
        for record in contents[section]:
            change(record)

    return edit


def first(section, **fields):
    return lambda contents: contents[section][0].update(fields)


def renumbered(new_id):
    def edit(contents):
        for section in ("images", "categories", "annotations"):
            for record in contents[section]:
                for field in record.keys() & {"id", "image_id", "category_id"}:
                    record[field] = new_id(record[field])

    return edit


def squares(folder, size, count, side, as_rle=False, splits=("train", "val")):
    """One image a split, with `count` bright squares in rows."""
    width, height = size
    step = int((width * height / count) ** 0.5 * 0.9)
    corners = [(n % (width // step) * step, n // (width // step) * step) for n in range(count)]
    (folder / "annotations").mkdir(parents=True)
    for number, split in enumerate(splits):
        image, labels = Image.new("L", size, 40 * number), []
        for x, y in corners:
            image.paste(255, (x, y, x + side, y + side))
            # A corner is cut off, or the polygon would only repeat the box.
            mask = [[x + 1, y, x + side, y, x + side, y + side, x, y + side, x, y + 1]]
            if as_rle:
                mask = rle.merge(rle.frPyObjects(mask, height, width))
                mask["counts"] = mask["counts"].decode()
            labels.append(
                dict(image_id=1, category_id=1, bbox=[x, y, side, side], segmentation=mask)
            )
        (folder / split).mkdir()
        image.save(folder / split / "a.png", compress_level=1)
        images, categories = [dict(id=1, file_name="a.png")], [dict(id=1, name="square")]
        images[0].update(width=width, height=height)
        contents = dict(images=images, annotations=labels, categories=categories)
        annotation_file(folder, split).write_text(json.dumps(contents))
    return folder


def folder_of(root, files):
    """Text, bytes or an array for each file; None is a black image of 80x60."""
    for name, contents in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, str | bytes):
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        else:
            Image.fromarray(np.zeros((60, 80), np.uint8) if contents is None else contents).save(
                path
            )
    return root


def noise(seed, size=(60, 80)):
    """A picture that is no copy of another."""
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def checked_splits(data, **flags):
    return [labels for labels, _ in check(DataSource(data, **flags))]


def write_source(path, size, milliseconds, rotation=0):
    with av.open(path, "w") as container:
        stream = container.add_stream("png", time_base=Fraction(1, 10**6), pix_fmt="rgb24")
        stream.codec_context.width, stream.codec_context.height = size
        if rotation:
            stream.set_display_rotation(rotation)
        for time in milliseconds:
            pixels = np.zeros((*size[::-1], 3), np.uint8)
            pixels[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(time * 1000), stream.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_splits(places):
    """The two sides of a source's places for training, as a new run would have them."""
    division = Division(places[:1], places[1:], read_files(places))
    return [division.split(*each) for each in zip(places, ("train", "val"), strict=True)]
