"""Read a video's or an animation's frames as a player shows them, and account for each one."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import av
import numpy as np

from swin_det.data.media.images import ImageError, read_animation, read_header
from swin_det.errors import InputError, some_of

_USUAL_FRAME_RATE = 25
_USUAL_MILLISECONDS = 100  # for which browsers show an animation's frame that states none
_STATE_THEIR_LENGTH = ("matroska", "mov", "flv", "asf", "avi")
_MAX_HEADER_BYTES = 48  # between two packets of a sound Matroska or FLV file
_MAX_RETRIES = 100
_MAX_SHORTFALL = 2.5  # frames, by which a sound file's stated length may exceed its packets'


class Frame(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] RGB, upright and with square pixels
    time: Fraction  # in seconds
    duration: Fraction
    number: int  # from 0; a frame that is lost keeps its number


def holds_video(path: Path) -> bool:
    """Return whether FFmpeg finds moving pictures in a file, not a still or a cover."""
    try:
        with _opened(path) as container:
            name, stream = container.format.name, container.streams.best("video")
            is_still = name.startswith("image2") or name.endswith("_pipe") or name in ("ico", "tty")
            return (
                stream is not None
                and not is_still
                and not stream.disposition & av.stream.Disposition.attached_pic
            )
    except (av.FFmpegError, OSError):
        return False


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield every frame that can be decoded, and then raise `InputError` if any could not."""
    try:
        is_animation = read_header(path).is_animated
    except ImageError:
        is_animation = False
    return _animation_frames(path) if is_animation else _video_frames(path)


def _animation_frames(path: Path) -> Iterator[Frame]:
    time = Fraction(0)
    for number, (pixels, milliseconds) in enumerate(read_animation(path)):
        duration = Fraction(milliseconds or _USUAL_MILLISECONDS) / 1000
        yield Frame(np.ascontiguousarray(pixels), time, duration, number)
        time += duration


def _opened(path: Path) -> Any:
    # A playlist under a video's name must not make FFmpeg open a URL.
    arguments: dict[str, Any] = dict(options=dict(protocol_whitelist="file"))
    if int(av.__version__.split(".")[0]) < 19:  # these releases fail on a tag that is not UTF-8
        arguments["metadata_errors"] = "ignore"
    return av.open(str(path), **arguments)


class _Survey(NamedTuple):
    """What a video's packets say, before any is decoded."""

    numbers: dict[int, int]  # of the frames, by their timestamps; empty if some have none
    has_holes: bool
    ends_early: bool


def _survey(path: Path) -> _Survey:
    with _opened(path) as container:
        stream, stamps = _video_stream(container), []
        interval, end, position, has_stray_bytes = _interval(stream), Fraction(0), None, False
        for packet in _packets(container):
            if packet.size and packet.pos is not None:
                has_stray_bytes |= packet.pos - (position or packet.pos) > _MAX_HEADER_BYTES
                position = max(position or 0, packet.pos) + packet.size
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(
                    end,
                    stamp * packet.time_base
                    + (packet.duration * packet.time_base if packet.duration else interval),
                )
            if packet.size and packet.stream is stream and not packet.is_discard:
                stamps.append(packet.pts)
        name, stated = container.format.name, Fraction(container.duration or 0, av.time_base)
        if name == "avi":  # FFmpeg scales its duration to what is left of the file
            stated = stream.frames * interval
        ends_early = (
            name.startswith(_STATE_THEIR_LENGTH) and stated - end > _MAX_SHORTFALL * interval
        )
        # A gap in time is a pause, unless the file lists no frames and some bytes went unread.
        frames_in_tick = stream.time_base / interval
        may_have_holes = has_stray_bytes and not stream.frames
    if None in stamps or len(stamps := sorted(set(stamps))) < 2:
        return _Survey({}, False, ends_early)
    steps = [later - earlier for earlier, later in pairwise(stamps)]
    usual, numbers = median_low(steps), [0]
    is_regular = sum(abs(step - usual) <= 0.1 * usual for step in steps) >= 0.8 * len(steps)
    for step in steps:
        frames = round(step * frames_in_tick) if step > 1.5 * usual else 1
        numbers.append(numbers[-1] + (max(frames, 1) if may_have_holes and is_regular else 1))
    return _Survey(dict(zip(stamps, numbers, strict=True)), numbers[-1] >= len(stamps), ends_early)


def _video_frames(path: Path) -> Iterator[Frame]:
    lost: list[int] = []
    number, time, bad_packets = 0, Fraction(0), 0
    try:
        survey = _survey(path)
        with _opened(path) as container:
            stream = _video_stream(container)
            for packet in _packets(container, stream):
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    frames, bad_packets = [], bad_packets + 1
                for frame in frames:
                    # A sound file may have packets that are no frames, such as fields.
                    if bad_packets or survey.has_holes:
                        own = survey.numbers.get(frame.pts, number + bad_packets - len(lost))
                        lost += range(number, own)
                        number = max(number, own)
                    if frame.pts is not None:
                        time = (frame.pts - (stream.start_time or 0)) * stream.time_base
                    duration = (frame.duration or 0) * stream.time_base or _interval(stream)
                    yield Frame(_as_shown(frame, stream), time, duration, number)
                    number, time = number + 1, time + duration
    except av.FFmpegError as error:
        raise _unreadable(path, number, error.strerror) from error
    if bad_packets:
        lost += range(
            number, max(survey.numbers.values(), default=number + bad_packets - len(lost) - 1) + 1
        )
    if survey.ends_early or not number:
        raise _unreadable(
            path, number, "it ends early" + (f", and lacks frames {some_of(lost)}" if lost else "")
        )
    if lost:
        raise InputError(f"The video {str(path)!r} is damaged. Frames lost: {some_of(lost, 10)}.")


def _unreadable(path: Path, number: int, cause: str | None) -> InputError:
    return InputError(f"Cannot read the video {str(path)!r} past frame {number}: {cause}.")


def _video_stream(container: Any) -> Any:
    if (stream := container.streams.best("video")) is None or stream.codec_context is None:
        raise _unreadable(Path(container.name), 0, "it has no video stream that FFmpeg decodes")
    return stream


def _interval(stream: Any) -> Fraction:
    return 1 / Fraction(stream.average_rate or stream.guessed_rate or _USUAL_FRAME_RATE)


def _packets(container: Any, *streams: Any) -> Iterator[Any]:
    """Yield the packets. The last ones are empty, and flush the decoders."""
    for _ in range(_MAX_RETRIES):
        with suppress(av.InvalidDataError):  # the next read looks for the next sound packet
            yield from container.demux(*streams)
            return
    yield from container.demux(*streams)


def _as_shown(frame: Any, stream: Any) -> np.ndarray:
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    pixels = frame.to_ndarray(width=width, height=frame.height, format="rgb24")
    if matrix := frame.side_data.get("DISPLAYMATRIX"):  # it turns or mirrors the picture
        (across, to_down, _), (to_across, down, _), _ = (
            np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
        )
        if abs(to_down) > abs(across):
            pixels, across, down = pixels.swapaxes(0, 1), to_across, to_down
        pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    return np.ascontiguousarray(pixels)
