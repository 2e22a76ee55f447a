"""The values in a COCO file, however a tool spells them. None stands for "no such value"."""

import json
from collections.abc import Collection, Mapping
from math import hypot, isfinite
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar
from unicodedata import normalize

from swin_det.errors import InputError

Record = dict[str, Any]
Id = int | float | str
Item = TypeVar("Item")

_MAX_COORDINATE = 1e6  # pycocotools walks every pixel of a polygon's outline
_FLAGS = {None: 0, "": 0, 0: 0, "0": 0, "false": 0, 1: 1, "1": 1, "true": 1}


class Records(NamedTuple):
    """A label file's contents in COCO's terms, not yet checked."""

    images: list[Record]
    categories: list[Record]
    annotations: list[Record]
    is_normalised: bool = False  # whether coordinates run from 0 to 1, and not in pixels
    label_files: Mapping[Id, str] = MappingProxyType({})  # by image, where each has its own
    opened_files: Collection[str] = ()  # those, and any other that the reader has dealt with
    embedded: Collection[Id] = ()  # the images whose pixels are in their label file
    predicted: Collection[Id] = ()  # the images whose labels are as `predict --save` wrote them
    has_upright_labels: bool = False  # whatever EXIF rotation the stated sizes suggest
    marks_rle_as_crowd: bool = False  # whether `iscrowd` only says that a mask is no polygon


class Position(int):
    """Stands in messages for the id that a record lacks."""

    def __str__(self) -> str:
        return f"number {int(self)} in the list"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise too_large(path) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON in UTF-8 ({error}). Export it again.") from error


def too_large(path: Path) -> InputError:
    size = f"{path.stat().st_size / 2**20:,.0f} MiB"
    return InputError(f"{path} ({size}) is too large for this machine's memory. Split the file.")


def is_records(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is dict for item in value)


def as_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if isfinite(number) else None


def as_numbers(values: Any, limit: float = _MAX_COORDINATE) -> list[float] | None:
    if type(values) is not list:
        return None
    try:
        norm = hypot(*values)  # one quick pass finds text, NaN and outliers in millions of points
    except (TypeError, OverflowError):
        numbers = [number for number in map(as_number, values) if number is not None]
        return as_numbers(numbers, limit) if len(numbers) == len(values) else None
    return values if norm <= limit or (isfinite(norm) and max(map(abs, values)) <= limit) else None


def as_whole(value: Any) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and number.is_integer() else None


def as_flag(value: Any) -> int | None:
    if isinstance(value, list | dict):
        return None
    return _FLAGS.get(value.strip().lower() if isinstance(value, str) else value)


def as_name(value: Any) -> str | None:
    """macOS writes an accent apart from its letter, and other systems join them."""
    if type(value) not in (str, int, float):
        return None
    return normalize("NFC", str(as_id(value))).strip() or None


def as_id(value: Any) -> Id | None:
    if type(value) is float:
        return int(value) if value.is_integer() else as_number(value)
    return value if type(value) in (int, str) else None


def id_order(key: Id) -> tuple[bool, Id]:
    """Numbers first, even those written as text."""
    number = as_number(key) if isinstance(key, str) else key
    return (True, key) if number is None else (False, number)


class ById(Generic[Item]):
    """Finds 7 by "7" too, and the reverse, unless the file uses both for different records."""

    def __init__(self, items: dict[Id, Item]) -> None:
        self._items = items
        self._by_number: dict[Id, Item | None] = {}
        for key, item in items.items():
            number = id_order(key)[1]
            self._by_number[number] = None if number in self._by_number else item

    def get(self, key: Any) -> Item | None:
        try:
            return self._items[key]
        except (KeyError, TypeError):
            key = as_id(key)
            return None if key is None else self._by_number.get(id_order(key)[1])
