"""TIFF's layouts, HEIC, and images of over 8 bits."""

import sys

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from swin_det.data.media.bit_depth import RangeWarning, range_of, valid_values
from swin_det.data.media.images import ImageError, ImageRecord, find_range, read_header, read_image

RGB = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
RGB[0, :2] = [[0] * 3, [255] * 3]
GREY, PLANES = RGB[..., 0], RGB.transpose(2, 0, 1)
COLOURS = np.arange(256, dtype=np.uint16)[None] * np.uint16([[257], [0], [0]])


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (RGB, dict(compression="lzw", tile=(16, 16)), RGB),
        (PLANES * np.uint16(257), dict(photometric="rgb", planarconfig="separate"), RGB),
        (PLANES, dict(imagej=True, metadata=dict(axes="CYX")), RGB),
        (PLANES[:2], dict(ome=True, metadata=dict(axes="CYX")), RGB * [1, 1, 0]),
        (RGB, dict(photometric="minisblack", planarconfig="contig"), RGB),
        (np.dstack([RGB, GREY]), dict(photometric="rgb", extrasamples=["unassalpha"]), RGB),
        (~(GREY * np.uint16(257)), dict(photometric="miniswhite"), GREY[..., None]),
        (GREY < 99, dict(photometric="miniswhite"), (GREY >= 99)[..., None] * 255),
        (GREY, dict(colormap=COLOURS), RGB * [1, 0, 0]),
        (np.dstack([~RGB, 0 * GREY]), dict(photometric="separated"), RGB),
    ],
)
def test_tiff_layouts(stored, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert read_header(tmp_path / "a.tif").stored == (30, 20)
    assert np.array_equal(read_image(tmp_path / "a.tif"), np.broadcast_to(expected, RGB.shape))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_a_png_would_be(orientation, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=[(274, "H", 1, orientation, True)])
    (image := Image.fromarray(RGB)).getexif()[274] = orientation
    expected = ImageOps.exif_transpose(image)
    assert np.array_equal(read_image(tmp_path / "a.tif"), expected)
    assert read_header(tmp_path / "a.tif").upright == expected.size


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 20, 30), dict(photometric="minisblack"), "stack of 5 planes"),
        ((2, 3, 20, 30), dict(imagej=True, metadata=dict(axes="ZCYX")), "stack of 2 planes"),
        ((20, 30, 4), dict(photometric="rgb", extrasamples=["unspecified"]), "4 bands"),
        ((6, 20, 30), dict(photometric="minisblack", planarconfig="separate"), "6 bands"),
    ],
)
def test_stacks_and_extra_bands_are_refused_from_the_header(shape, options, message, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), **options)
    with pytest.raises(ImageError, match=rf"a\.tif.*{message}"):
        read_header(tmp_path / "a.tif")


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_a_damaged_tiff_is_read_or_named(compression, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, compression=compression)
    whole, random, refused = (tmp_path / "a.tif").read_bytes(), np.random.default_rng(0), 0
    for place in range(4, 400, 3):
        changed = whole[:place] + random.bytes(1) + whole[place + 1 :]
        (tmp_path / "a.tif").write_bytes(changed if place % 2 else whole[:place])
        try:
            assert read_image(tmp_path / "a.tif", value_range=(0, 1)).shape[2] == 3
        except ImageError:
            refused += 1
    assert refused > 60


@pytest.mark.parametrize("options", [{}, dict(compression="lzw"), dict(tile=(16, 16))])
def test_a_tiff_that_is_cut_short_is_not_filled_with_black(options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **options)
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-700])
    with pytest.raises(ImageError, match=r"a\.tif"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "dtype", "low", "step"),
    [
        ("a.png", np.uint16, 0, 4),
        ("a.tif", np.uint16, 100, 16),
        ("a.tif", np.int16, -1000, 8),
        ("a.tif", np.int32, 5, 70_000),
        ("a.tif", np.float32, -0.5, 1 / 255),
    ],
)
@pytest.mark.parametrize("picture", [RGB, GREY[..., None]], ids=["colour", "grey"])
def test_a_deep_image_is_the_picture_by_its_sets_range(name, dtype, low, step, picture, tmp_path):
    stored = np.squeeze(low + picture.astype(float) * step).astype(dtype)
    if name == "a.png":
        cv2.imwrite(str(tmp_path / name), stored[..., ::-1] if stored.ndim == 3 else stored)
    else:
        tifffile.imwrite(tmp_path / name, stored, photometric="rgb" if stored.ndim == 3 else None)
    header = read_header(tmp_path / name)
    record = ImageRecord(
        1, name, path=tmp_path / name, has_high_bit_depth=header.has_high_bit_depth
    )
    value_range = find_range([record])
    assert value_range == pytest.approx((low, low + 255 * step))
    expected = np.broadcast_to(picture, RGB.shape)
    assert np.array_equal(read_image(tmp_path / name, value_range=value_range), expected)


def test_the_range_covers_every_image_but_not_a_hot_pixel_or_nan():
    dim, bright = np.full((300, 300, 1), 10.0), np.full((300, 300, 1), 900.0)
    dim[0, 0], bright[0, 0] = 65535, np.nan
    assert range_of(valid_values(image, None) for image in (dim, bright)) == (10, 900)


def test_an_image_with_no_range_or_outside_it(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY * np.uint16(16))
    with pytest.warns(RangeWarning, match="is read as 12-bit"):
        assert abs(read_image(tmp_path / "a.tif")[..., 0] - GREY.astype(int)).max() <= 1
    with pytest.warns(RangeWarning, match="outside those of the training data, 0 to 1"):
        read_image(tmp_path / "a.tif", value_range=(0, 1))
    tifffile.imwrite(tmp_path / "a.tif", GREY / 255)
    with pytest.raises(ImageError, match="floats"):
        read_image(tmp_path / "a.tif")


def test_heic_is_read_upright_with_its_extra(tmp_path, monkeypatch):
    import pillow_heif

    pixels = np.zeros((64, 96, 3), np.uint8)
    pixels[:32, :48] = 200
    (exif := Image.Exif())[274] = 6
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(tmp_path / "a.heic", exif=exif.tobytes())
    assert read_header(tmp_path / "a.heic").upright == (64, 96)
    assert np.abs(read_image(tmp_path / "a.heic") - np.rot90(pixels, -1).astype(int)).mean() < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"swin-det\[heic\]"):
        read_header(tmp_path / "a.heic")


def noise(low, high, seed=0):
    return np.random.default_rng(seed).uniform(low, high, (64, 64))


def with_pixels(image, count, value):
    image.flat[:count] = value
    return image


@pytest.mark.parametrize(
    "images",
    [
        [with_pixels(noise(0, 4000), 16, 65535)],
        [with_pixels(noise(0, 4000, n), 16, np.arange(60000, 60016)) for n in range(4)],
        [with_pixels(noise(0, 4000, n), 2000, -9999) for n in range(2)],
        [with_pixels(noise(0, 4000), 2000, -3.4e38)],
        [noise(0, 65535), *(noise(0, 4000, n) for n in range(3))],
        [noise(0, 4000), noise(0, 2500), noise(0, 3000)],
    ],
    ids=[
        "hot",
        "hot in all",
        "filled",
        "filled as floats are",
        "one odd image",
        "one bright image",
    ],
)
def test_no_few_pixels_or_images_decide_the_range(images):
    assert range_of(images) == pytest.approx((0, 4000), abs=10)


def test_sparse_bright_spots_are_within_the_range():
    y, x = np.mgrid[:256, :256]
    spot = 100 + 3000 * np.exp(-((x - 99) ** 2 + (y - 99) ** 2) / 8)
    images = [spot + np.random.default_rng(n).normal(0, 5, spot.shape) for n in range(4)]
    assert range_of(images)[1] > 2000


@pytest.mark.parametrize(("dtype", "no_data"), [(np.uint16, 65535), (np.float32, -99.9)])
def test_a_tiffs_no_data_is_black_and_outside_the_range(dtype, no_data, tmp_path):
    stored = (GREY.astype(dtype) + 100) * 2
    stored[10:] = no_data
    tifffile.imwrite(path := tmp_path / "a.tif", stored, extratags=[(42113, "s", 0, str(no_data))])
    value_range = find_range([ImageRecord(1, path=path, has_high_bit_depth=True)])
    assert value_range == (200, 710)
    pixels = read_image(path, value_range=value_range)[..., 0]
    assert np.array_equal(pixels[:10], GREY[:10]) and not pixels[10:].any()


def test_a_complex_tiff_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY.astype(np.complex64))
    with pytest.raises(ImageError, match="complex numbers"):
        read_header(tmp_path / "a.tif")


@pytest.mark.parametrize("kind", ["jp2", "j2k", "ppm"])
@pytest.mark.parametrize("bits", [12, 16])
def test_colour_of_twelve_bits(kind, bits, tmp_path):
    stored = np.uint16((RGB * (4095 / 255)).round())
    contents = b"P6 30 20 %d\n" % (2**bits - 1) + stored.astype(">u2").tobytes()
    if kind != "ppm":
        options = dict(codecformat=kind, bitspersample=bits, reversible=True, level=0)
        contents = imagecodecs.jpeg2k_encode(stored, **options)
    (path := tmp_path / "a.jp2").write_bytes(contents)
    record = ImageRecord(1, path=path, has_high_bit_depth=read_header(path).has_high_bit_depth)
    assert np.array_equal(read_image(path, value_range=find_range([record])), RGB)
    if bits == 12:  # its file says where white is
        assert np.abs(read_image(path) - RGB.astype(int)).max() <= 1


def test_a_png_with_a_bad_checksum_reads_as_in_opencv(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png", dpi=(72, 72))
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"pHYs\0", b"pHYs\1"))
    assert np.array_equal(read_image(path), cv2.imread(str(path))[..., ::-1])
    path.write_bytes(whole.replace(b"IHDR\0\0\0\x1e", b"IHDR\0\0\0\x1f"))
    with pytest.raises(ImageError):
        read_header(path)


def test_avif(tmp_path):
    Image.new("RGB", (30, 20), (200, 90, 20)).save(tmp_path / "a.avif")
    assert np.abs(read_image(tmp_path / "a.avif") - np.array([200, 90, 20])).max() < 4
