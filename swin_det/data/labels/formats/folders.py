"""What the formats with a file for each image share: finding the splits, and pairing the files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from unicodedata import normalize
from urllib.parse import unquote

from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.paths import role_of, walk_files
from swin_det.data.values import Record, Records, as_name
from swin_det.errors import InputError

Tree = dict[Path, list[str]]  # each folder's files

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img", "image")
LABEL_SUFFIXES = (".txt", ".xml", ".json")
_USUAL_FOLDERS = (*IMAGE_FOLDERS, "labels", "annotations", "masks", "imagesets")
_SELECTOR = re.compile(r"(.*)#(coco|yolo|voc|labelme|masks|regions|train|val|test)")
_SNIFFED_BYTES = 4096


def selected(path: Path, selector: str) -> Path:
    """`DIR#voc` is a folder read in that format, and `data.yaml#val` a split of that file."""
    return Path(f"{path}#{selector}")


def on_disk(labels: Path) -> tuple[Path, str | None]:
    """The file or folder, and the selector."""
    match = _SELECTOR.fullmatch(str(labels))
    return (Path(match[1]), match[2]) if match and not labels.exists() else (labels, None)


def role_of_folder(name: str) -> str | None:
    """A folder counts only by its whole name: "my_test_project" is no test split."""
    return role_of(name) if name.rstrip("0123456789").isalpha() else None


def is_split(folder: Path) -> bool:
    """Return whether a folder holds a split, and not a class, as `train` beside `bus` does."""
    role = role_of_folder(folder.name)
    if role is None:
        return False
    beside = [each.name.lower() for each in folder.parent.glob("[!._]*/") if each.is_dir()]
    others = [name for name in beside if name not in (folder.name.lower(), *_USUAL_FOLDERS)]
    if not others or any(map(role_of_folder, others)):
        return True
    if role == "train" and len(others) > 1:
        return False
    names_it = rb'(?i)(<name>|"label":)[\s"]*%s[\s"<]' % re.escape(os.fsencode(folder.name))
    labels = (file for file in folder.iterdir() if file.suffix.lower() in (".xml", ".json"))
    return not any(starts_with(file, names_it) for file in labels)


def starts_with(file: str | Path, sign: bytes) -> bool:
    """Return whether the pattern `sign` occurs near the start of a file."""
    try:
        with Path(file).open("rb") as contents:
            return bool(re.search(sign, contents.read(_SNIFFED_BYTES).replace(b"\0", b"")))
    except OSError:
        return False


def folders_with(tree: Tree, suffix: str, sign: bytes) -> list[Path]:
    """Return the folders that have a file with this suffix, and `sign` near its start."""
    return [
        folder
        for folder, names in tree.items()
        if any(starts_with(folder / name, sign) for name in names if name.lower().endswith(suffix))
    ]


def split_roots(root: Path, folders: Iterable[Path]) -> list[Path]:
    """Return a folder for each split that these lie under, and one for all the others."""
    groups: dict[Path | None, list[Path]] = defaultdict(list)
    holds_split = cache(is_split)
    for folder in folders:
        below = [each for each in (folder, *folder.parents) if root in each.parents]
        groups[next(filter(holds_split, below), None)].append(folder)
    shared = {split: Path(os.path.commonpath(members)) for split, members in groups.items()}
    return [
        each if split in (None, each.parent) else split or each for split, each in shared.items()
    ]


def files_below(root: Path, suffixes: Iterable[str], whole: bool = False) -> Iterator[str]:
    """Yield relative paths, in order. Unless `whole`, folders of other splits are passed over."""
    endings, passed_over = tuple(suffixes), set()
    for name, files in walk_files(root):
        folder = Path(name)
        if not whole and folder != root and (folder.parent in passed_over or is_split(folder)):
            passed_over.add(folder)
            continue
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
        yield from (prefix + file for file in files if file.lower().endswith(endings))


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of these that the folder has, in any case."""
    present = {name.lower(): name for name in os.listdir(folder)} if folder.is_dir() else {}  # noqa: PTH208 (many times faster)
    return next((folder / present[n.lower()] for n in names if n.lower() in present), None)


def counterpart(folder: Path, name: str) -> Path | None:
    """Return the folder's child of this name, else its only one for the same split."""
    if same := child(folder, name):
        return same
    role = role_of_folder(name)
    alike = [each for each in folder.iterdir() if role and role_of_folder(each.name) == role]
    return alike[0] if len(alike) == 1 else None


def image_folder_for(labels: Path, may_be_beside: bool = True) -> Path:
    """Return `labels` itself if it has more than a stray image, else the like of `images/` for
    `labels/`, or of `images/val/` for `labels/val/`."""
    if may_be_beside:
        files = list(files_below(labels, IMAGE_SUFFIXES + LABEL_SUFFIXES))
        images_here = sum(name.lower().endswith(IMAGE_SUFFIXES) for name in files)
        if 2 * images_here > len(files) - images_here:
            return labels
    if images := child(labels.parent, *IMAGE_FOLDERS):
        return images
    if role_of_folder(labels.name) and (images := child(labels.parent.parent, *IMAGE_FOLDERS)):
        return counterpart(images, labels.name) or images
    return labels


def without_suffix(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122 (many times faster)


def stem_of(name: str) -> str:
    """Return the name without its suffix, and without what file systems differ in. Label Studio
    writes a label file's name as in a URL."""
    return normalize("NFC", unquote(without_suffix(name))).casefold()


def last_part(name: str) -> str:
    return name.rpartition("/")[2]


class ImagesByStem:
    """Pairs label files with images. No file gets an image that is named as another file is."""

    def __init__(self, images: Iterable[str], label_files: Iterable[str]) -> None:
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for name in images:
            self._by_path[stem := stem_of(name)].append(name)
            self._by_name[last_part(stem)].append(name)
        self._label_names = Counter(last_part(stem_of(name)) for name in label_files)

    def like(self, label_file: str) -> list[str]:
        """Return the images at the same place in their folder, else the only one of that name."""
        stem = stem_of(label_file)
        if found := self._by_path.get(stem):
            exact = [name for name in found if without_suffix(name) == without_suffix(label_file)]
            return exact or found
        namesakes = self._by_name.get(last_part(stem), [])
        is_unique = len(namesakes) == 1 and self._label_names[last_part(stem)] <= 1
        return namesakes if is_unique else []

    def has(self, image: str) -> bool:
        """Return whether any folder has an image of this name that no label file has."""
        name = last_part(stem_of(image))
        return name in self._by_name and name not in self._label_names

    def labelled_by(self, label_file: str, stated: object) -> str:
        """Return the name of a file's image, which may be missing. The file's own name outranks
        the one that it states, which copying and renaming outdate."""
        stated = stated.strip().replace("\\", "/") if isinstance(stated, str) else ""
        found = self.like(label_file)
        agreeing = [name for name in found if stated.endswith(last_part(name))]
        if len(agreeing or found) == 1:
            return (agreeing or found)[0]
        own, name = PurePosixPath(label_file), last_part(stem_of(stated))
        is_own_name = name == last_part(stem_of(label_file))
        is_contested = self._label_names[name] > int(is_own_name)
        if stated and not is_contested:
            return stated
        if is_own_name and stated != last_part(stated):  # its folders may tell it apart
            return stated
        return str(own.with_suffix(PurePosixPath(stated).suffix or ".jpg"))


def read_lines(file: str | Path) -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped, with their numbers."""
    try:
        with open(file, encoding="utf-8-sig") as contents:  # noqa: PTH123 (many times faster)
            lines = contents.read().split("\n")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not text in UTF-8. Save it as UTF-8.") from error
    return [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]


def with_named_classes(
    images: list[Record], annotations: list[Record], opened: Iterable[str | Path]
) -> Records:
    """Return the records of a format whose objects carry a `name`, and whose images a
    `label_file`. The classes are numbered in alphabetical order."""
    for item in annotations:
        item["name"] = as_name(item["name"])
    names = sorted({item["name"] for item in annotations})
    ids = {name: number for number, name in enumerate(names, start=1)}
    for item in annotations:
        item["category_id"] = ids[item.pop("name")]
    return Records(
        images,
        [dict(id=key, name=name) for name, key in ids.items()],
        annotations,
        label_files={image["id"]: str(image.pop("label_file")) for image in images},
        opened_files=list(map(str, opened)),
    )
