"""Where a YOLO data set keeps its class names, its images and its labels."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from swin_det.data.labels.formats.folders import child, read_lines
from swin_det.data.media.paths import role_of
from swin_det.data.values import as_whole
from swin_det.errors import InputError

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("classes.txt", "obj.names", "classes.names")
SPLITS = ("train", "val", "test")


def read_settings(file: Path) -> dict[str, Any]:
    try:  # as text throughout, so that a class may be called "no" or "007"
        settings = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("names"), list | dict):
        raise InputError(f"{file} needs the classes' `names`, as a list or by their numbers.")
    if "kpt_shape" in settings:
        raise InputError(
            f"{file} is for YOLO pose (it has kpt_shape), and swin-det does not train keypoints. "
            "Export the labels as boxes or polygons."
        )
    return {"val": settings.get("valid")} | settings


def class_names(source: Path) -> dict[int, str]:
    """From the YAML file, or for a folder of labels from the nearest list of names."""
    file = source if source.is_file() else _names_near(source)
    if file.suffix.lower() not in YAML_SUFFIXES:
        return {number: line for number, (_, line) in enumerate(read_lines(file))}
    settings = read_settings(file)
    names = settings["names"]
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    by_number = {as_whole(key): name for key, name in pairs}
    valid = {k: name for k, name in by_number.items() if k is not None and isinstance(name, str)}
    if len(valid) < len(names) or as_whole(settings.get("nc", len(names))) != len(names):
        raise InputError(f"{file} needs one name for each class number, and as many as its `nc`.")
    return valid


def _names_near(labels: Path) -> Path:
    for folder in (labels, *labels.parents[:2]):
        if file := child(folder, *NAME_FILES, "data.yaml", "dataset.yaml"):
            return file
    raise InputError(
        f"{labels} has YOLO labels, but their classes have no names. Put a classes.txt beside the "
        "folder, with one name a line, or a data.yaml."
    )


def stated_paths(settings: dict[str, Any], split: str) -> list[str]:
    stated = settings.get(split) or []
    entries = stated if isinstance(stated, list) else [stated]
    return [entry for entry in entries if isinstance(entry, str) and entry not in ("null", "~")]


def locate(stated: str, folder: Path, stated_root: object = "") -> Path | None:
    """The path may be another machine's, or start with "../" as Roboflow's do. Its longest ending
    that lies in `folder` comes first, since a path that leads elsewhere may be another data set."""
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
        if folder.name.lower() == "images" and (labels := child(folder.parent, "labels")):
            return labels / images.relative_to(folder)
    return images
