"""Read a checkpoint from a file or the Hugging Face hub, without running code from it."""

import pickle
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from swin_det.errors import InputError
from swin_det.weights.checkpoint import FORMAT_KEY, FORMAT_VERSION

_HUB = "hf://"


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """Return the file's contents with the weights under `state_dict`, on the CPU."""
    contents = _read(_local_file(str(source)))
    if not isinstance(contents, dict):
        raise InputError(f"{source} holds a {type(contents).__name__}, not named weights.")
    if contents.get(FORMAT_KEY, 0) > FORMAT_VERSION:
        raise InputError(
            f"{source} has checkpoint format {contents[FORMAT_KEY]}, and this swin_det reads up "
            f"to {FORMAT_VERSION}. Upgrade swin_det."
        )
    if "state_dict" not in contents:
        contents = {"state_dict": contents}
    weights = contents["state_dict"]
    if not (isinstance(weights, dict) and all(isinstance(v, Tensor) for v in weights.values())):
        raise InputError(
            f"{source} holds no weights at its top level or under 'state_dict'. swin_det reads "
            "its own checkpoints, mmdet's layout and the Hugging Face hub files."
        )
    contents["state_dict"] = {name.removeprefix("module."): v for name, v in weights.items()}
    return contents


def _local_file(source: str) -> Path:
    if source.startswith(_HUB):
        return _download(source.removeprefix(_HUB))
    if "://" in source:
        raise InputError(f"Cannot fetch {source}. Download it and give its path, or use {_HUB}.")
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path.absolute()}. Check the path.")
    return path


def _download(repository: str) -> Path:
    for name in ("model.safetensors", "pytorch_model.bin"):
        try:
            return Path(hf_hub_download(repository, name))
        except Exception as error:  # the hub client raises its HTTP library's errors too
            if isinstance(error, EntryNotFoundError) and not isinstance(
                error, LocalEntryNotFoundError
            ):
                continue
            raise InputError(
                f"Could not download {_HUB}{repository} ({error}). Check the name and the "
                "connection, or give the path of a local copy."
            ) from error
    raise InputError(f"{_HUB}{repository} has neither model.safetensors nor pytorch_model.bin.")


def _read(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a checkpoint of tensors and plain values, and loading anything else "
            "could run code. If you trust it, save its 'state_dict' alone to a new file."
        ) from error
    except Exception as error:  # a damaged file fails in many ways, deep inside either reader
        raise InputError(
            f"Cannot read {path} ({error!r}). It may be cut short; copy or download it again."
        ) from error
