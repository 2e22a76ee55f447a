"""What Pillow misreads or refuses, and other readers take: colour of over 8 bits, and a PNG whose
metadata has a bad checksum."""

import struct
from typing import Any
from zlib import crc32

import numpy as np

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_JP2_HEADER_BYTES = 256


def bits_of(image: Any) -> int:
    """Return the bits of each value in a file that Pillow has opened in an 8-bit mode."""
    if image.format == "PNG":
        return 16 if any(";16" in str(tile.args) for tile in image.tile) else 8
    if image.format == "PPM" and image.tile and image.tile[0].codec_name == "ppm":
        return 16 if image.tile[0].args[-1] > 255 else 8
    if image.format == "JPEG2000" and image.tile:
        start = _contents(image, _JP2_HEADER_BYTES)
        # The depth less one is in the image header box or, in a bare codestream, in its SIZ marker.
        depth = start[start.index(b"ihdr") + 14] if b"ihdr" in start else start[42]
        return depth + 1 if depth < 16 else 8  # above that are signed and mixed depths
    return 8


def decode_16_bits(image: Any) -> np.ndarray:
    """Return [H, W, 1 or 3] uint16, with no alpha. Fewer bits are widened, as Pillow's grey is."""
    import imagecodecs  # slow to import

    if image.format == "PPM":
        tile = image.tile[0]
        stored = np.frombuffer(_contents(image), ">u2", image.width * image.height * 3, tile.offset)
        scaled = (stored * np.float32(65535 / tile.args[-1])).round().clip(0, 65535)
        return scaled.astype(np.uint16).reshape(image.height, image.width, 3)
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
    try:
        pixels = np.atleast_3d(decode(_contents(image))) << (16 - bits_of(image))
    except RuntimeError as error:  # each codec has a subclass of its own
        raise ValueError(f"it is a damaged {image.format} ({error})") from error
    return pixels[..., : 1 if pixels.shape[2] == 2 else 3]


def _contents(image: Any, size: int = -1) -> bytes:
    image.fp.seek(0)
    return image.fp.read(size)


def without_bad_metadata(png: bytes) -> bytes:
    """Drop the ancillary chunks whose checksum is wrong, as libpng does."""
    kept, start = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while start + 12 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        chunk = png[start : start + 12 + length]  # its length, kind, data and checksum
        is_ancillary = kind[:1].islower()
        if not is_ancillary or crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:], "big"):
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)
