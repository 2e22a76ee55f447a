"""Read anyone's checkpoint without running code from it."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from swin_det.errors import InputError
from swin_det.weights.checkpoint import FORMAT_KEY, FORMAT_VERSION
from swin_det.weights.sources import local_file

_WEIGHTS_KEYS = ("state_dict", "model")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of DDP and torch.compile
_UNKNOWN_NAME = re.compile(r"Unsupported global: GLOBAL (\S+)")
_DICT_LIKE = re.compile(r"(dict|cfgnode)$", re.IGNORECASE)
_MOST_UNKNOWN_NAMES = 64


class Unread:
    """Stands for an object, such as a trainer's log, that only its own code could rebuild."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _PlainDict:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict(next((item for item in arguments if isinstance(item, dict)), {}))


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """Return the file's contents with the weights under `state_dict`, on the CPU."""
    contents = _read(local_file(str(source)))
    if not isinstance(contents, dict):
        kind = "pickled object" if isinstance(contents, Unread) else type(contents).__name__
        raise InputError(f"{source} holds a {kind}, not named weights. Save its state_dict().")
    version = contents.get(FORMAT_KEY)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{source} has checkpoint format {version}, and this swin_det reads up to "
            f"{FORMAT_VERSION}. Upgrade swin_det."
        )
    key = next((key for key in _WEIGHTS_KEYS if key in contents), None)
    weights, contents = (contents.pop(key), contents) if key else (contents, {})
    if not (isinstance(weights, dict) and all(map(_is_named_tensor, weights.items()))):
        raise InputError(
            f"{source} holds no weights at its top level, or under 'state_dict' or 'model'."
        )
    if not isinstance(contents.get("meta", {}), dict):
        del contents["meta"]
    return contents | {"state_dict": {_WRAPPERS.sub("", k): v for k, v in weights.items()}}


def class_names(checkpoint: dict[str, Any]) -> tuple[str, ...] | None:
    """As mmdet 3 records them, or mmdet 2 and so the official detectors."""
    meta = checkpoint.get("meta", {})
    recorded = meta.get("dataset_meta") or {}
    names = recorded.get("classes") or recorded.get("CLASSES") or meta.get("CLASSES")
    return tuple(names) if isinstance(names, list | tuple) else None


def saved_config(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The config of one of our training runs, as data; empty for other checkpoints."""
    config = checkpoint.get("meta", {}).get("cfg_dict")
    return config if isinstance(config, dict) else {}


def _is_named_tensor(entry: tuple[Any, Any]) -> bool:
    return isinstance(entry[0], str) and isinstance(entry[1], Tensor)


def _read(path: Path) -> Any:
    try:
        return load_file(path) if path.suffix == ".safetensors" else _load_with_stand_ins(path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, is not a torch checkpoint, or could run code when loaded. "
            "Fetch it again or, if you trust it, save its weights alone to a new file."
        ) from error
    except Exception as error:  # a damaged file fails in many ways, deep inside either reader
        raise InputError(
            f"Cannot read {path} ({error!r}). It may be cut short; delete it and fetch it again."
        ) from error


def _load_with_stand_ins(path: Path) -> Any:
    """torch's safe loader, with each name that it refuses bound to a class that does nothing."""
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            unknown = _UNKNOWN_NAME.search(str(error))
            if not unknown or len(stand_ins) == _MOST_UNKNOWN_NAMES:
                raise
            name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
            stand_ins.append((_PlainDict if _DICT_LIKE.search(name) else Unread, name))
