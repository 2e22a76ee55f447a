"""Where a YOLO data set keeps its class names, its images and its labels.

Its settings file is Ultralytics' `data.yaml`, or Darknet's `obj.data`.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from swin_det.data.labels.formats import folders
from swin_det.data.labels.formats.folders import child, read_lines
from swin_det.data.labels.problems import Problems
from swin_det.data.media.paths import role_of
from swin_det.data.values import as_whole
from swin_det.errors import InputError

YAML_SUFFIXES, DARKNET_SUFFIX = (".yaml", ".yml"), ".data"
SETTINGS_SUFFIXES = (*YAML_SUFFIXES, DARKNET_SUFFIX)
SPLITS = ("train", "val", "test")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_A_SPLIT = rb"(?i)\b(train|val|test)\w*['\"]?\s*[:=]"
_MAX_CLASSES = 100_000


def settings_files(tree: folders.Tree) -> Iterator[list[Path]]:
    """Yield the YAML files that describe a data set, and then Darknet's."""
    files = [folder / name for folder in tree for name in _ending_in(tree[folder])]
    yamls = (file for file in files if file.suffix.lower() in YAML_SUFFIXES)
    yield [file for file in yamls if _names_classes(file)]
    darknet = (file for file in files if file.suffix.lower() == DARKNET_SUFFIX)
    yield [file for file in darknet if folders.starts_with(file, _A_SPLIT)]


def _ending_in(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(SETTINGS_SUFFIXES)]


def _names_classes(file: Path) -> bool:
    """Other YAML files, such as conda's, need not even be valid."""
    try:
        settings = _load_yaml(file)
    except InputError:
        if folders.starts_with(file, _A_SPLIT) and folders.starts_with(file, rb"\b(names|nc)\b"):
            raise
        return False
    return isinstance(settings, dict) and ("names" in settings or "nc" in settings)


def _load_yaml(file: Path) -> Any:
    try:  # as text throughout, so that a class may be called "no" or "007"
        return yaml.load(file.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error


def read_settings(file: Path) -> dict[str, Any]:
    """Return a settings file's entries, with its splits under `train`, `val` and `test`."""
    settings: Any
    if file.suffix.lower() == DARKNET_SUFFIX:
        entries = (line.partition("=") for _, line in read_lines(file))
        settings = {key.strip(): value.strip() for key, _, value in entries}
    elif not isinstance(settings := _load_yaml(file), dict):
        raise InputError(f"{file} needs the classes' `names`, as a list or by their numbers.")
    if "kpt_shape" in settings:
        raise InputError(
            f"{file} is for YOLO pose (it has kpt_shape), and swin-det does not train keypoints. "
            "Export the labels as boxes or polygons."
        )
    for key in list(settings):
        role = folders.role_of_folder(key)
        if role and not stated_paths(settings, role):
            settings[role] = settings[key]
    return settings


def class_names(source: Path, problems: Problems) -> dict[int, str]:
    """Return the names in a settings file, else those in the nearest list of names."""
    file = source if source.suffix.lower() in SETTINGS_SUFFIXES else names_near(source)
    if file is None:
        raise InputError(
            f"{source} has YOLO labels, but their classes have no names. Put a classes.txt beside "
            "the folder, with one name a line, or a data.yaml."
        )
    if file.suffix.lower() not in SETTINGS_SUFFIXES:
        return _listed_names(file)
    settings = read_settings(file)
    names, count = settings.get("names"), settings.get("nc", settings.get("classes"))
    if isinstance(names, list | dict):
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        by_number = {as_whole(key): name for key, name in pairs}
        valid = {k: name for k, name in by_number.items() if k is not None and type(name) is str}
        if len(valid) < len(names) or as_whole(settings.get("nc", len(names))) != len(names):
            raise InputError(
                f"{file} needs one name for each class number, and as many as its `nc`."
            )
        return valid
    listing = (names and locate(names, file.parent)) or names_file(file.parent)
    if listing and listing.is_file():
        return _listed_names(listing)
    if names:
        raise InputError(f"{file} takes its class names from {names!r}, which is not there.")
    if not 0 < (count := as_whole(count) or 0) <= _MAX_CLASSES:
        raise InputError(f"{file} needs the classes' `names`, as a list or by their numbers.")
    problems.note(f"{file.name} has no `names`, so the classes are named by their numbers.")
    return {number: str(number) for number in range(count)}


def _listed_names(file: Path) -> dict[int, str]:
    return {number: line for number, (_, line) in enumerate(read_lines(file))}


def names_file(folder: Path) -> Path | None:
    if file := child(folder, *_NAME_FILES):
        return file
    others = list(folder.glob("*.names"))
    return others[0] if len(others) == 1 else None


def names_near(source: Path) -> Path | None:
    start = source if source.is_dir() else source.parent
    for folder in (start, *start.parents[:2]):
        if file := names_file(folder) or child(folder, "data.yaml", "dataset.yaml"):
            return file
    if source.is_file():  # labelImg keeps it among the labels, which may lie beside the list
        return next(iter(sorted(start.glob("*/classes.txt"))), None)
    return None


def stated_paths(settings: dict[str, Any], split: str) -> list[str]:
    stated = settings.get(split) or []
    entries = stated if isinstance(stated, list) else [stated]
    return [entry for entry in entries if isinstance(entry, str) and entry not in ("null", "~")]


def locate(stated: str, folder: Path, stated_root: object = "") -> Path | None:
    """Find a path that may be another machine's, or start with "../" as Roboflow's do. Its longest
    ending in `folder` comes first, since a path that leads elsewhere may be another data set."""
    stated, root = (str(text or "").replace("\\", "/") for text in (stated, stated_root))
    parts = [part for part in PurePosixPath(root, stated).parts if part not in ("/", "..")]
    role = role_of("/".join(PurePosixPath(stated).parts[-2:]))
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    inside = [folder / end for end in endings if not role or role_of("/".join(end.split("/")[-2:]))]
    places = (*inside, folder / root / stated, folder.parent / root / stated)
    return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)  # noqa: PTH110 (Path.exists raises on a name that is too long)


def label_folder_for(images: Path) -> Path:
    """The last `images` in the path becomes `labels`. Without one, they lie beside the images."""
    for folder in (images, *images.parents):
        is_for_images = folder.name.lower() in folders.IMAGE_FOLDERS
        if is_for_images and (labels := child(folder.parent, "labels")) and labels.is_dir():
            if folder == images:
                return labels
            first, *rest = images.relative_to(folder).parts
            return (folders.counterpart(labels, first) or labels / first).joinpath(*rest)
    return images
