"""Turn a path, a folder, a URL or a Hugging Face name into a local file."""

import os
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from swin_det.errors import InputError, some_of
from swin_det.weights.downloads import IF_UNREACHABLE, from_url
from swin_det.weights.zoo import find_on_hub

_HUB = "hf://"
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def local_file(source: str) -> Path:
    if source.startswith(_HUB):
        return _from_hub(source)
    if source.startswith(("http://", "https://")):
        return from_url(source)
    if "://" in source:
        raise InputError(f"Cannot fetch {source}. Give a path, an http(s) URL or {_HUB}owner/name.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _from_folder(path)
    if not path.is_file():
        raise InputError(
            f"There is no checkpoint file at {path.absolute()}. Check the path, or choose a "
            "published detector from `swin-det models`."
        )
    return path


def _from_folder(folder: Path) -> Path:
    files = {file.name: file for file in sorted(folder.iterdir()) if file.suffix in _SUFFIXES}
    names = [name for name in _USUAL_NAMES if name in files][:1] or list(files)
    if len(names) != 1:
        holds = f"several weight files ({some_of(names)})" if names else "no weight file"
        raise InputError(f"The folder {folder} holds {holds}. Give the path of the file to load.")
    return files[names[0]]


def _from_hub(source: str) -> Path:
    parts = source.removeprefix(_HUB).strip("/").split("/", 2)  # owner, name and perhaps a file
    names = parts[2:] or _USUAL_NAMES
    failure = None
    for name in names:
        try:
            if file := _hub_file("/".join(parts[:2]), name):
                return file
        except UnreachableError as error:  # the other name may be in the cache
            failure = error
    if failure:
        raise failure
    raise InputError(f"{source} has no {' or '.join(names)}. Name a file: {_HUB}owner/name/FILE.")


class UnreachableError(InputError):
    pass


def _hub_file(repository: str, name: str) -> Path | None:
    """Return None if the repository, which may end in `@revision`, has no such file."""
    repository, _, revision = repository.partition("@")
    listed = find_on_hub(_HUB + repository)
    try:
        return Path(
            hf_hub_download(repository, name, revision=revision or (listed and listed.revision))
        )
    except Exception as error:  # the hub client raises its HTTP library's errors too
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise UnreachableError(
            f"Could not download {_HUB}{repository} ({error}). {IF_UNREACHABLE}"
        ) from error


def folder_of(source: str) -> str | None:
    """Return the folder or repository that transformers would take this source for, if any."""
    if source.endswith(_USUAL_NAMES):
        source = source[: max(source.rfind("/"), source.rfind(os.sep), 0)] or "."
    if source.startswith(_HUB):
        return source.rstrip("/") if source.rstrip("/").count("/") == 3 else None
    return source if os.path.isdir(Path(source).expanduser()) else None  # noqa: PTH112 (Path.is_dir raises on a name that is too long)


def file_in(folder: str, name: str) -> Path | None:
    """Return a file of a folder or of a repository on the hub, or None if it has none such."""
    if folder.startswith(_HUB):
        return _hub_file(folder.removeprefix(_HUB), name)
    return file if (file := Path(folder, name).expanduser()).is_file() else None
