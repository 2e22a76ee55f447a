"""Write frames at their own moments, as H.264 in an MP4 file, which browsers play."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from swin_det.data.media.drawn import MARK
from swin_det.data.media.frames import Frame
from swin_det.errors import RunError
from swin_det.files import replacing

_TICK = Fraction(1, 60000)  # it divides the usual frame rates
_BT_601 = 6  # FFmpeg's number for the matrix by which RGB becomes YUV


class VideoWriter:
    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._durations: dict[int, int] = {}  # by tick, of the frames that the encoder still holds
        self._last_tick = -1

    def write(self, frame: Frame) -> None:
        pixels = frame.pixels
        if any(odd := [side % 2 for side in pixels.shape[:2]]):  # its colours need even sides
            pixels = np.pad(pixels, [(0, odd[0]), (0, odd[1]), (0, 0)], "edge")
        if self._stream is None:
            options = dict(preset="ultrafast", crf="20")
            self._stream = self._container.add_stream("h264", options=options, time_base=_TICK)
            codec = self._stream.codec_context
            codec.height, codec.width = pixels.shape[:2]
            codec.colorspace = _BT_601
        picture = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        self._last_tick = max(round(frame.time / _TICK), self._last_tick + 1)
        picture.pts, picture.time_base = self._last_tick, _TICK
        self._durations[self._last_tick] = max(round(frame.duration / _TICK), 1)
        self.encode(picture)

    def encode(self, picture: av.VideoFrame | None) -> None:
        """Encode a picture or, given None, flush the encoder."""
        if self._stream is None:
            return
        for packet in self._stream.encode(picture):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


@contextmanager
def writing_video(path: Path) -> Iterator[VideoWriter]:
    """The file appears only if it is complete as far as its last frame."""
    try:
        with replacing(path) as file:
            container = av.open(file, "w", format="mp4")
            container.metadata["comment"] = MARK
            try:
                yield (writer := VideoWriter(container))
                writer.encode(None)
                container.close()
            finally:
                with suppress(OSError, av.FFmpegError):  # the first failure says more
                    container.close()
    except av.FFmpegError as error:
        raise RunError(f"Cannot write the video {path}: {error.strerror}.") from error
