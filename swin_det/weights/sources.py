"""Turn a path, a folder, a URL or a Hugging Face name into a local file."""

from collections.abc import Iterator
from hashlib import sha256
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import urlopen

import torch.hub
from filelock import FileLock
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from swin_det.errors import InputError, some_of
from swin_det.weights.checkpoint import replacing

_HUB = "hf://"
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_TIMEOUT_SECONDS = 60
_IF_UNREACHABLE = "Check the name and the connection, or give the path of a local copy."


def local_file(source: str) -> Path:
    if source.startswith(_HUB):
        return _from_hub(source)
    if source.startswith(("http://", "https://")):
        return _from_url(source)
    if "://" in source:
        raise InputError(f"Cannot fetch {source}. Give a path, an http(s) URL or {_HUB}owner/name.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _from_folder(path)
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path.absolute()}. Check the path.")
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
            return Path(hf_hub_download("/".join(parts[:2]), name))
        except LocalEntryNotFoundError as error:  # offline; the other name may be in the cache
            failure = error
        except EntryNotFoundError:
            continue
        except Exception as error:  # the hub client raises its HTTP library's errors too
            raise InputError(f"Could not download {source} ({error}). {_IF_UNREACHABLE}") from error
    if failure:
        raise InputError(f"Could not download {source} ({failure}). {_IF_UNREACHABLE}") from failure
    raise InputError(f"{source} has no {' or '.join(names)}. Name a file: {_HUB}owner/name/FILE.")


def _from_url(url: str) -> Path:
    try:
        # Many URLs end in the same name.
        name = f"{sha256(url.encode()).hexdigest()[:12]}-{PurePosixPath(urlsplit(url).path).name}"
        path = Path(torch.hub.get_dir(), "checkpoints", name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):  # every process of a job asks at once
                if not path.exists():
                    _download(url, path)
    except (HTTPException, OSError, ValueError) as error:
        raise InputError(f"Could not download {url} ({error}). {_IF_UNREACHABLE}") from error
    return path


def _download(url: str, path: Path) -> None:
    # torch.hub's downloader has no timeout, and would keep a file that was cut short.
    with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, replacing(path) as file:
        file.writelines(_body(response))


def _body(response: HTTPResponse) -> Iterator[bytes]:
    """Raises no OSError, which would be taken for the disk's."""
    if response.headers.get_content_type() == "text/html":
        raise HTTPException("it is a web page, not a file")
    try:
        yield from iter(lambda: response.read(2**20), b"")
    except OSError as error:
        raise HTTPException(error) from error
    if response.length:
        raise HTTPException(f"the connection closed {response.length} bytes short")
