"""An ONNX file's outline, and the file with other outputs.

The `onnx` package takes as long to import as a detector does to load, and copies every weight to
parse a file. So this walks the few fields that it needs, by their numbers in onnx.proto.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from swin_det.errors import InputError

_GRAPH, _METADATA = 7, 14  # of a model
_NODE, _WEIGHT, _INPUT, _OUTPUT = 1, 5, 11, 12  # of a graph
_WEIGHT_NAME = 8
_FIXED_SIZES = {1: 8, 5: 4}  # by protobuf's wire type
_NUMBER, _BYTES = 0, 2
_FLOAT_TENSOR = b"\x0a\x02\x08\x01"  # as a TypeProto

Field = tuple[int, memoryview, memoryview]  # its number, its value, and all its bytes


class OnnxFile:
    """Raises `InputError` for other contents. Messages call the file `name`.

    Attributes:
        facts: The metadata's entries that are JSON, as ours are. Other tools add their own.
    """

    def __init__(self, contents: bytes | mmap, name: object) -> None:
        self.contents, self.name = contents, name
        self.facts: dict[str, Any] = {}
        try:
            self._model = list(_fields(memoryview(contents)))
            (graph,) = _values(self._model, _GRAPH)
            self._graph = list(_fields(graph))
            self.inputs = [_texts(each, 1)[0] for each in _values(self._graph, _INPUT)]
            self.outputs = [_texts(each, 1)[0] for each in _values(self._graph, _OUTPUT)]
            self._nodes = [
                (_texts(each, 1), _texts(each, 2)) for each in _values(self._graph, _NODE)
            ]
            for entry in _values(self._model, _METADATA):
                with suppress(ValueError, IndexError):
                    self.facts[_texts(entry, 1)[0]] = json.loads(_texts(entry, 2)[0])
        except (IndexError, KeyError, ValueError) as error:
            raise InputError(f"{name} is damaged, or is not an ONNX file.") from error
        self.node_count = len(self._nodes)

    @classmethod
    def read(cls, source: str | Path) -> "OnnxFile":
        if not (path := Path(source).expanduser()).is_file():
            raise InputError(f"There is no file {path}.")
        with path.open("rb") as file:  # mapped, it takes no memory of its own
            return cls(mmap(file.fileno(), 0, access=ACCESS_READ) if file.peek() else b"", path)

    def with_last_output(self, replacements: Sequence[str]) -> bytes:
        """Return the contents with these float tensors in place of the last output, and without
        what only that one needed."""
        needed, is_kept = {*self.outputs[:-1], *replacements}, []
        for inputs, outputs in reversed(self._nodes):
            is_kept.append(not needed.isdisjoint(outputs))
            needed.update(inputs if is_kept[-1] else ())
        name_fields = {_WEIGHT: _WEIGHT_NAME, _OUTPUT: 1}
        parts: list[bytes | memoryview] = []
        for number, value, whole in self._graph:
            if number in name_fields and needed.isdisjoint(_texts(value, name_fields[number])):
                continue
            if number != _NODE or is_kept.pop():
                parts.append(whole)
        for name in replacements:
            parts.append(_field(_OUTPUT, _field(1, name.encode()) + _field(2, _FLOAT_TENSOR)))
        others = (whole for number, _, whole in self._model if number != _GRAPH)
        return b"".join([*others, _header(_GRAPH, sum(map(len, parts))), *parts])


def _fields(message: memoryview) -> Iterator[Field]:
    end = 0
    while end < len(message):
        first = end
        key, start = _varint(message, first)
        if key % 8 == _NUMBER:
            end = _varint(message, start)[1]
        elif key % 8 == _BYTES:
            size, start = _varint(message, start)
            end = start + size
        else:
            end = start + _FIXED_SIZES[key % 8]
        if end > len(message):
            raise ValueError("a field is cut short")
        yield key // 8, message[start:end], message[first:end]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return the number there, and where it ends. A byte has seven bits, and one for "more"."""
    value = 0
    for count in range(10):
        value |= (message[start + count] & 127) << 7 * count
        if message[start + count] < 128:
            return value, start + count + 1
    raise ValueError("a number has no end")


def _values(fields: list[Field], number: int) -> list[memoryview]:
    return [value for each, value, _ in fields if each == number]


def _texts(message: memoryview, number: int) -> list[str]:
    return [str(value, "utf-8") for each, value, _ in _fields(message) if each == number]


def _header(number: int, size: int) -> bytes:
    groups = [size >> shift & 127 for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([number * 8 + _BYTES, *(group + 128 for group in groups[:-1]), groups[-1]])


def _field(number: int, value: bytes) -> bytes:
    return _header(number, len(value)) + value
