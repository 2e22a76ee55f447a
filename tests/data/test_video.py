from itertools import accumulate

import cv2
import numpy as np
import pytest

from swin_det import InputError
from swin_det.data.media.video import read_frames, writing_video
from tests.datasets import write_source


@pytest.mark.parametrize(
    "milliseconds",
    [[n * 1000 / 119.947 for n in range(9)], list(accumulate([0, 40, 40, 500, 10, 90, 40]))],
    ids=["119.947 a second", "variable"],
)
def test_a_copy_keeps_odd_sides_and_each_frames_moment(milliseconds, tmp_path):
    with writing_video(tmp_path / "b.mp4") as video:
        for frame in read_frames(write_source(tmp_path / "a.mov", (65, 33), milliseconds)):
            video.write(frame)
    copied = list(read_frames(tmp_path / "b.mp4"))
    assert [float(frame.time) * 1000 for frame in copied] == pytest.approx(milliseconds, abs=0.02)
    assert copied[-1].pixels.shape == (33, 65, 3)
    assert copied[-1].pixels[:14, :14].min() > 240 > 15 > copied[-1].pixels[20:].max()


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_frames_are_upright_as_opencv_reads_them(rotation, tmp_path):
    path = write_source(tmp_path / "a.mov", (64, 32), [0, 40], rotation)
    assert np.array_equal(next(read_frames(path)).pixels, cv2.VideoCapture(str(path)).read()[1])


def test_a_file_that_is_no_video_is_named(tmp_path):
    (tmp_path / "a.mp4").write_text("no film")
    with pytest.raises(InputError, match=r"a\.mp4' past frame 0"):
        list(read_frames(tmp_path / "a.mp4"))
