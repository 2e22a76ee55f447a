"""Read a video's frames, and write others at the same moments."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from swin_det.data.media.drawn import MARK
from swin_det.errors import InputError, RunError
from swin_det.files import replacing

_TICK = Fraction(1, 60000)  # MPEG-4 counts time in 16 bits; this divides the usual frame rates
_USUAL_FRAME_RATE = 25
_MIN_SHARE_OF_FRAMES = 0.9  # a container's count is an estimate


class Frame(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] RGB, upright
    time: Fraction  # in seconds
    duration: Fraction


def read_frames(path: Path) -> Iterator[Frame]:
    """Raises `InputError` after the last good frame of a damaged file."""
    count, time, cause = 0, Fraction(0), "it ends early"
    try:
        # A playlist under a video's name must not make FFmpeg open a URL.
        with av.open(str(path), options=dict(protocol_whitelist="file")) as container:
            stream: Any = container.streams.video[0]
            usual = 1 / Fraction(stream.average_rate or stream.guessed_rate or _USUAL_FRAME_RATE)
            for frame in container.decode(stream):
                if frame.pts is not None:
                    time = (frame.pts - (stream.start_time or 0)) * stream.time_base
                duration = (frame.duration or 0) * stream.time_base or usual
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield Frame(np.ascontiguousarray(pixels), time, duration)
                count, time = count + 1, time + duration
            if count >= max(stream.frames * _MIN_SHARE_OF_FRAMES, 1):
                return
    except (av.FFmpegError, IndexError) as error:
        cause = getattr(error, "strerror", "it has no video stream")
    raise InputError(f"Cannot read the video {str(path)!r} past frame {count}: {cause}.")


class VideoWriter:
    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._durations: dict[int, int] = {}  # by tick, of the frames that the encoder still holds
        self._last_tick = -1

    def write(self, frame: Frame) -> None:
        if self._stream is None:
            options = dict(qmin="2", qmax="4")
            self._stream = self._container.add_stream("mpeg4", options=options, time_base=_TICK)
            self._stream.height, self._stream.width = frame.pixels.shape[:2]
        picture = av.VideoFrame.from_ndarray(frame.pixels, format="rgb24")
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
