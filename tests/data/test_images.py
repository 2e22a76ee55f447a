import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from swin_det.data.media.images import ImageError, read_header, read_image
from swin_det.plugin.dataset import NamedCocoDataset

GREY = np.random.default_rng(0).integers(256, size=(20, 30), dtype=np.uint8)
RGB = np.dstack([GREY] * 3)


@pytest.mark.parametrize(
    "pixels",
    [GREY, np.dstack([RGB, GREY[::-1]]), GREY * np.uint16(257), RGB * np.uint16(257)],
    ids=["grey", "RGBA", "16-bit grey", "16-bit colour"],
)
def test_any_depth_under_any_suffix(pixels, tmp_path):
    cv2.imencode(".png", pixels)[1].tofile(tmp_path / "фото.jpg")
    assert np.array_equal(read_image(tmp_path / "фото.jpg"), RGB)


def save_turned(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB).save(path, exif=exif)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright_as_opencv_reads_it(orientation, tmp_path):
    save_turned(tmp_path / "a.jpg", orientation)
    expected = cv2.imread(str(tmp_path / "a.jpg"))[..., ::-1]
    assert np.array_equal(read_image(tmp_path / "a.jpg"), expected)
    assert read_header(tmp_path / "a.jpg").upright == expected.shape[1::-1]


@pytest.mark.parametrize("as_stored", [False, True])
def test_images_are_read_as_their_labels_were_drawn(as_stored, tmp_path):
    save_turned(tmp_path / "quarter.png", 6)
    save_turned(tmp_path / "half.png", 3)
    expected = [RGB, RGB] if as_stored else [np.rot90(RGB, -1), np.rot90(RGB, 2)]
    images = [
        dict(id=name, file_name=f"{name}.png", height=len(pixels), width=pixels.shape[1])
        for name, pixels in zip(("quarter", "half"), expected, strict=True)
    ]
    (tmp_path / "a.json").write_text(
        json.dumps(dict(images=images, categories=[dict(id=1, name="a")]))
    )
    photos = NamedCocoDataset(
        ann_file=str(tmp_path / "a.json"),
        data_prefix=dict(img=str(tmp_path)),
        pipeline=[dict(type="LoadImageFromFile")],
        test_mode=True,
    )
    assert [np.array_equal(photos[n]["img"], expected[n]) for n in (0, 1)] == [True, True]


def test_a_cut_off_image_is_named(tmp_path):
    Image.fromarray(np.tile(RGB, (9, 9, 1))).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:3000])
    assert read_header(tmp_path / "cut.jpg").stored == (270, 180)
    with pytest.raises(ImageError, match=r"cut\.jpg.*truncated"):
        read_image(tmp_path / "cut.jpg")


def test_the_pixel_limit_is_applied_to_the_header(tmp_path):
    def claiming(width, height):
        Image.fromarray(GREY).save(tmp_path / "a.png")
        data = bytearray((tmp_path / "a.png").read_bytes())
        data[16:24] = struct.pack(">II", width, height)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        (tmp_path / "a.png").write_bytes(data)
        return tmp_path / "a.png"

    assert read_header(claiming(16320, 12240)).stored == (16320, 12240)  # a phone's largest
    for reader in (read_header, read_image):
        with pytest.raises(ImageError, match="100000x100000 is over the limit of 500 megapixels"):
            reader(claiming(100_000, 100_000))


def test_a_mistyped_exif_tag_does_not_stop_the_rotation(tmp_path):
    entries = [
        (274, 3, 1, struct.pack("<HH", 6, 0)),
        (282, 2, 3, b"72\0\0"),
    ]  # a resolution as text
    tags = b"".join(struct.pack("<HHI", *entry[:3]) + entry[3] for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + tags + bytes(4)
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    stored = read_image(tmp_path / "a.jpg", as_stored=True)
    assert np.array_equal(read_image(tmp_path / "a.jpg"), np.rot90(stored, -1))


def test_threads_leave_pillows_limit_on(tmp_path):
    Image.fromarray(np.tile(RGB, (9, 9, 1))).save(tmp_path / "a.png")
    limit = Image.MAX_IMAGE_PIXELS
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read_image, [tmp_path / "a.png"] * 200))
    assert limit == Image.MAX_IMAGE_PIXELS is not None
