from fractions import Fraction
from itertools import accumulate

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from swin_det import InputError
from swin_det.data.media.files import find_media
from swin_det.data.media.frames import holds_video, read_frames
from swin_det.data.media.video import writing_video
from tests.datasets import write_source
from tests.predictions import results, run


@pytest.mark.parametrize(
    "milliseconds",
    [[n * 1000 / 119.947 for n in range(9)], list(accumulate([0, 40, 40, 500, 10, 90, 40]))],
    ids=["119.947 a second", "variable"],
)
def test_a_copy_is_h264_and_keeps_each_frames_moment(milliseconds, tmp_path):
    with writing_video(tmp_path / "b.mp4") as video:
        for frame in read_frames(write_source(tmp_path / "a.mov", (65, 33), milliseconds)):
            video.write(frame)
    copied = list(read_frames(tmp_path / "b.mp4"))
    assert [float(frame.time) * 1000 for frame in copied] == pytest.approx(milliseconds, abs=0.02)
    assert copied[-1].pixels.shape == (34, 66, 3)
    with av.open(tmp_path / "b.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert copied[-1].pixels[:14, :14].min() > 240 > 15 > copied[-1].pixels[20:].max()


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_frames_are_upright_as_opencv_reads_them(rotation, tmp_path):
    path = write_source(tmp_path / "a.mov", (64, 32), [0, 40], rotation)
    assert np.array_equal(next(read_frames(path)).pixels, cv2.VideoCapture(str(path)).read()[1])


def test_a_file_that_is_no_video_is_named(tmp_path):
    (tmp_path / "a.mp4").write_text("no film")
    with pytest.raises(InputError, match=r"a\.mp4' past frame 0"):
        list(read_frames(tmp_path / "a.mp4"))


def film(path, codec, count=30, ratio=None, skipped=(), sound=0, **options):
    """Frame n has the brightness 8n in its top rows, above noise."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=25, options=options or dict(g="5"))
        stream.codec_context.width, stream.codec_context.height = 64, 48
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if ratio:
            stream.codec_context.sample_aspect_ratio = ratio
        audio = container.add_stream("mp2", rate=44100) if sound else None
        for number in (n for n in range(count) if n not in skipped):
            pixels = np.random.default_rng(number).integers(256, size=(48, 64, 3), dtype=np.uint8)
            pixels[:16] = 8 * number
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = np.zeros((1, sound * 88200), np.int16)
            samples = av.AudioFrame.from_ndarray(silence, format="s16", layout="stereo")
            samples.sample_rate, samples.pts = 44100, 0
            container.mux(audio.encode(samples) + audio.encode())
    return path


def numbers_in(path):
    """Return the frames' numbers, which must be those that they show, and any complaint."""
    numbers = []
    try:
        for frame in read_frames(path):
            assert abs(frame.pixels[:8].mean() / 8 - frame.number) < 0.6
            numbers.append(frame.number)
    except InputError as error:
        return numbers, str(error)
    return numbers, None


KINDS = dict(
    mp4="h264",
    ts="h264",
    MTS="h264",
    flv="flv",
    asf="wmv2",
    mkv="h264",
    webm="vp8",
    avi="mpeg4",
    mpg="mpeg2video",
    mov="mjpeg",
    nut="mpeg4",
)


def test_pyav_says_what_is_a_video(tmp_path, caplog):
    films = [film(tmp_path / f"a.{suffix}", codec) for suffix, codec in KINDS.items()]
    films.append(film(tmp_path / "sound.mkv", "h264", sound=3).rename(tmp_path / "no_suffix"))
    (tmp_path / "code.ts").write_text("let a = 1")
    (tmp_path / "weights.bin").write_bytes(bytes(999))
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.jpe")
    kinds = {item.path: item.is_video for item in find_media([tmp_path])}
    assert kinds == dict.fromkeys(films, True) | {tmp_path / "photo.jpe": False}
    assert "passed over: code.ts, weights.bin" in caplog.text
    for path in films:
        assert numbers_in(path) == (list(range(30)), None), path


@pytest.mark.parametrize("suffix", ["mkv", "webm", "flv", "avi"])
def test_half_a_file_is_named(suffix, tmp_path):
    path = film(tmp_path / f"a.{suffix}", KINDS[suffix])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    numbers, complaint = [], pytest.raises(InputError, match="ends early")
    with complaint:
        numbers.extend(frame.number for frame in read_frames(path))
    assert 5 < len(numbers) < 28


def without_frames(path, first, last):
    with av.open(path) as container:
        packets = [packet for packet in container.demux() if packet.size]
        start, stop = packets[first].pos, packets[last].pos + packets[last].size
    contents = bytearray(path.read_bytes())
    contents[start:stop] = bytes(stop - start)
    path.write_bytes(contents)
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_frames_after_a_hole_keep_their_numbers(suffix, tmp_path):
    path = film(tmp_path / f"a.{suffix}", "h264", g="1", qp="5")
    numbers, complaint = numbers_in(without_frames(path, 7, 9))
    lost = sorted(set(range(30)) - set(numbers))
    assert {7, 8, 9} <= set(lost) and numbers[-1] == 29
    assert f"Frames lost: {', '.join(map(str, lost[:10]))}" in complaint


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_pause_is_no_hole(suffix, tmp_path):
    path = film(tmp_path / f"a.{suffix}", "h264", skipped=range(7, 12))
    assert [frame.number for frame in read_frames(path)] == list(range(25))


@pytest.mark.parametrize("suffix", ["avi", "mkv", "mp4"])
def test_a_tag_that_is_not_utf_8_does_no_harm(suffix, tmp_path):
    path = film(tmp_path / f"a.{suffix}", "mpeg4")
    assert b"Lavf" in path.read_bytes()  # the tag that names the muxer
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert holds_video(path)
    assert [frame.number for frame in read_frames(path)] == list(range(30))


def test_wide_pixels_are_shown_wide(tmp_path):
    path = film(tmp_path / "a.mp4", "h264", ratio=Fraction(3, 2))
    assert next(read_frames(path)).pixels.shape == (48, 96, 3)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_is_a_video(suffix, tmp_path):
    first, *rest = (Image.new("RGB", (20, 10), (8 * n,) * 3) for n in range(4))
    first.save(
        path := tmp_path / f"a.{suffix}",
        save_all=True,
        append_images=rest,
        duration=50,
        lossless=True,
    )
    assert [item.drawn_name for item in find_media([path])] == [f"a.{suffix}.mp4"]
    assert numbers_in(path) == ([0, 1, 2, 3], None)
    assert [frame.time for frame in read_frames(path)] == [Fraction(n, 20) for n in range(4)]


def test_one_damaged_frame_costs_only_itself(trained, tmp_path, capsys):
    path = without_frames(film(tmp_path / "a.mp4", "mjpeg", count=10), 7, 7)
    assert run(trained[0] / "best.pth", path, "--out", tmp_path / "out", "--score", 0) == 1
    assert {record["frame"] for record in results(tmp_path / "out")} == set(range(10)) - {7}
    assert "Frames lost: 7." in capsys.readouterr().err
