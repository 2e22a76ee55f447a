"""Download a weight file once, into torch's cache, and never keep a part of one."""

import os
import re
import sys
from hashlib import sha256
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit
from zipfile import is_zipfile

import pooch
import torch.hub
from filelock import FileLock
from requests import RequestException, Response

from swin_det.errors import InputError
from swin_det.files import writing_to
from swin_det.log import logger
from swin_det.weights.zoo import Published

MIRROR = "SWIN_DET_MIRROR"
IF_UNREACHABLE = "Check the name and the connection, or give the path of a local copy."
_TIMEOUT_SECONDS = 60
_SHOWN_BYTES = 60


def from_url(url: str) -> Path:
    # Many URLs end in the same name.
    path = _cache() / f"{sha256(url.encode()).hexdigest()[:12]}-{_file_name(url)}"
    _download(url, path, None, IF_UNREACHABLE)
    return path


def published_file(detector: Published) -> Path:
    """From a mirror folder, else from the cache, else from a mirror's URL or its own."""
    name, mirror = _file_name(detector.url), os.environ.get(MIRROR, "")
    path, is_url = _cache() / name, mirror.startswith(("http://", "https://"))
    remedy = (
        f"Fetch {detector.url} elsewhere and put it at {path}, or set {MIRROR} to a folder or URL "
        f"that holds {name}."
    )
    if mirror and not is_url:
        folder = Path(mirror).expanduser()
        path = folder / name if (folder / name).is_file() else path
        if not path.is_file():
            raise InputError(f"{MIRROR} is {folder}, which has no {name}. {remedy}")
        if fault := _fault_of(path):
            raise InputError(f"{path} is {fault}. {remedy}")
    else:
        url = f"{mirror.rstrip('/')}/{name}" if is_url else detector.url
        _download(url, path, detector.sha256, remedy)

    hint = re.search(r"-([0-9a-f]{8})\.pth$", name)  # mmdet's names end with the hash's start
    expected = detector.sha256 or (hint[1] if hint else "")
    if expected and not (actual := pooch.file_hash(str(path))).startswith(expected):
        raise InputError(
            f"{path} has the SHA-256 hash {actual}, not the published file's {expected}. Delete "
            f"it. {remedy} If you trust this file, give its path in place of the name."
        )
    return path


def _cache() -> Path:
    return Path(torch.hub.get_dir(), "checkpoints")


def _file_name(url: str) -> str:
    try:
        return PurePosixPath(urlsplit(url).path).name
    except ValueError as error:
        raise InputError(f"{url} is not a valid URL ({error}).") from error


def _download(url: str, path: Path, sha256: str | None, remedy: str) -> None:
    if _is_usable(path):
        return
    pooch.get_logger().setLevel("WARNING")
    options = dict(timeout=_TIMEOUT_SECONDS, hooks=dict(response=_refuse_pages))
    downloader = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**20, **options)
    with writing_to(path), FileLock(f"{path}.lock"):  # every process of a job asks at once
        if _is_usable(path):
            return
        logger.info(f"Downloading {url} to {path}")
        try:
            with TemporaryDirectory(dir=path.parent) as folder:
                fetched = Path(
                    pooch.retrieve(url, sha256, path.name, folder, downloader=downloader)
                )
                if fault := _fault_of(fetched):
                    raise ValueError(f"the reply is {fault}")
                fetched.replace(path)
        except (RequestException, ValueError) as error:
            raise InputError(f"Could not download {url} ({error}). {remedy}") from error


def _is_usable(path: Path) -> bool:
    """A bad reply that an earlier release kept is fetched again."""
    return path.is_file() and not _fault_of(path)


def _fault_of(file: Path) -> str | None:
    """Return what a file is, if it is none of torch's zip, torch's older pickle and safetensors."""
    with file.open("rb") as contents:
        start = contents.read(_SHOWN_BYTES)
    is_safetensors = (
        start[8:9] == b"{" and int.from_bytes(start[:8], "little") < file.stat().st_size
    )
    if is_safetensors or start.startswith(b"\x80"):
        return None
    if start.startswith(b"PK"):
        return None if is_zipfile(file) else "a zip file that is cut short"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the file that it stands for"
    return f"not a weight file, but starts with {start!r}" if start else "empty"


def _refuse_pages(response: Response, **_: Any) -> None:
    if response.status_code == 200 and "text/html" in response.headers.get("Content-Type", ""):
        raise ValueError("it is a web page, not a file")
