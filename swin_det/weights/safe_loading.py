"""Open anyone's weight file without running code from it."""

import pickle
import re
import zipfile
from base64 import b64decode, b64encode
from collections import OrderedDict
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch._weights_only_unpickler import get_globals_in_pkl

from swin_det.errors import InputError

_DICT_LIKE = re.compile(r"(dict|cfgnode)$", re.IGNORECASE)
_META = "swin_det_meta"
_LEGACY_PICKLES = 4  # a magic number, a version and the system come before the contents
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


class Unread:
    """Stands for an object, such as a trainer's log, that only its own code could rebuild."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _PlainDict:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict(next((item for item in arguments if isinstance(item, dict)), {}))


def load_safely(path: Path) -> Any:
    if path.suffix.lower() == ".pkl" and not _is_torch_file(path):
        raise InputError(
            f"{path} is a plain pickle, as detectron2's published .pkl files are. These do not "
            "load, because opening one could run code. If you trust the file, docs/weights.md "
            "shows how to save its weights as a .pth file."
        )
    try:
        return (
            _load_safetensors(path) if path.suffix == ".safetensors" else _load_with_stand_ins(path)
        )
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, is not a torch checkpoint, or could run code when loaded. "
            "Fetch it again or, if you trust it, save its weights alone to a new file."
        ) from error
    except Exception as error:  # a damaged file fails in many ways, deep inside either reader
        raise InputError(
            f"Cannot read {path} ({error!r}). It may be cut short; delete it and fetch it again."
        ) from error


def as_metadata(meta: dict[str, Any]) -> dict[str, str]:
    """Return a checkpoint's `meta` as safetensors can hold it. JSON would lose its tuples."""
    torch.save(meta, contents := BytesIO())
    return {"format": "pt", _META: b64encode(contents.getvalue()).decode()}


def _load_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get(_META)
    if text is None:
        return load_file(path)
    meta = torch.load(BytesIO(b64decode(text)), weights_only=True)
    return dict(state_dict=load_file(path), meta=meta)


def _is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(b"PK") or _LEGACY_MAGIC in start


def _load_with_stand_ins(path: Path) -> Any:
    """torch's safe loader, with each name that it refuses bound to a class that does nothing."""
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            _verify_checksums(path)
            names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        else:  # torch's own allowed names among these keep their meaning
            names = {name for _ in range(_LEGACY_PICKLES) for name in get_globals_in_pkl(file)}
    stand_ins: list[Any] = [(_PlainDict if _DICT_LIKE.search(n) else Unread, n) for n in names]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _verify_checksums(path: Path) -> None:
    """torch writes them, and does not check them."""
    with zipfile.ZipFile(path) as archive:
        has_checksums = any(entry.CRC for entry in archive.infolist())  # a writer may opt out
        if has_checksums and (damaged := archive.testzip()):
            raise InputError(
                f"{path} is damaged: its entry {damaged!r} fails the checksum (CRC-32). Fetch or "
                "copy it again."
            )
