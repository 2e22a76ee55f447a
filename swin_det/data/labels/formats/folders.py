"""What the formats with a file for each image share: finding the splits, and pairing the files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.paths import role_of, walk_files
from swin_det.data.values import Record, Records, as_name
from swin_det.errors import InputError, some_of

Tree = dict[Path, list[str]]  # each folder's files

_SELECTOR = re.compile(r"(.*)#(coco|yolo|voc|labelme|masks|train|val|test)")
_IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img", "image")
_SNIFFED_FILES, _SNIFFED_BYTES = 5, 4096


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


def folders_with(tree: Tree, suffix: str, sign: bytes) -> list[Path]:
    """Those in which one of the first few such files starts with something that fits `sign`."""

    def fits(file: Path) -> bool:
        try:
            with file.open("rb") as contents:
                return bool(re.search(sign, contents.read(_SNIFFED_BYTES).replace(b"\0", b"")))
        except OSError:
            return False

    def first_few(folder: Path) -> list[Path]:
        names = [name for name in tree[folder] if name.lower().endswith(suffix)]
        return [folder / name for name in names[:_SNIFFED_FILES]]

    return [folder for folder in tree if any(map(fits, first_few(folder)))]


def split_roots(root: Path, folders: Iterable[Path]) -> list[Path]:
    """One for each `train` or `val` that the folders lie under, and one for all the others."""
    groups: dict[Path | None, list[Path]] = defaultdict(list)
    for folder in folders:
        below = [each for each in (folder, *folder.parents) if root in each.parents]
        groups[next((each for each in below if role_of_folder(each.name)), None)].append(folder)
    shared = {split: Path(os.path.commonpath(members)) for split, members in groups.items()}
    return [
        each if split in (None, each.parent) else split or each for split, each in shared.items()
    ]


def files_below(root: Path, suffixes: Iterable[str], whole: bool = False) -> Iterator[str]:
    """Relative paths, in order. Unless `whole`, folders of other splits are passed over."""
    endings = tuple(suffixes)
    for folder, names in walk_files(root):
        inside = Path(folder).relative_to(root)
        if whole or not any(map(role_of_folder, inside.parts)):
            prefix = f"{inside.as_posix()}/" if inside.parts else ""
            yield from (prefix + name for name in names if name.lower().endswith(endings))


def child(folder: Path, *names: str) -> Path | None:
    """The first of these that the folder has, in any case."""
    present = {entry.name.lower(): entry for entry in folder.iterdir()} if folder.is_dir() else {}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def image_folder_for(labels: Path, may_be_beside: bool = True) -> Path:
    """`labels` itself if it has images, else the like of `images/` for `labels/`, or of
    `images/val/` for `labels/val/`."""
    if may_be_beside and any(files_below(labels, IMAGE_SUFFIXES)):
        return labels
    if images := child(labels.parent, *_IMAGE_FOLDERS):
        return images
    if role_of_folder(labels.name) and (images := child(labels.parent.parent, *_IMAGE_FOLDERS)):
        return child(images, labels.name) or images
    return labels


def stem_of(name: str) -> str:
    """Without the suffix, and without what file systems differ in."""
    return normalize("NFC", os.path.splitext(name)[0]).casefold()  # noqa: PTH122 (many times faster)


class ImagesByStem:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._by_path[stem := stem_of(name)].append(name)
            self._by_name[stem.rpartition("/")[2]].append(name)

    def like(self, label_file: str) -> list[str]:
        """The images at the same place in their folder, else the only one of the same name."""
        stem = stem_of(label_file)
        namesakes = self._by_name.get(stem.rpartition("/")[2], [])
        return self._by_path.get(stem) or (namesakes if len(namesakes) == 1 else [])

    def labelled_by(self, label_file: str, stated: object) -> str:
        """A file's own name outranks the one that it states, which copying and renaming outdate."""
        stated = stated.strip().replace("\\", "/") if isinstance(stated, str) else ""
        found = self.like(label_file)
        agreeing = [name for name in found if stated.endswith(name.rpartition("/")[2])]
        if len(agreeing or found) == 1:
            return (agreeing or found)[0]
        return stated or str(PurePosixPath(label_file).with_suffix(".jpg"))

    def note_unlabelled(self, images: list[Record], problems: Problems) -> None:
        used = {image["file_name"].rpartition("/")[2] for image in images}
        if left := [name for name in self.names if name.rpartition("/")[2] not in used]:
            problems.note(
                f"{len(left)} images have no label file, and are left out: {some_of(left)}."
            )


def read_lines(file: Path) -> list[tuple[int, str]]:
    """Those that are not blank, stripped, with their numbers."""
    try:
        lines = file.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not text in UTF-8. Save it as UTF-8.") from error
    return [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]


def with_named_classes(images: list[Record], annotations: list[Record]) -> Records:
    """For formats whose objects carry a `name`. The classes are numbered in alphabetical order."""
    for item in annotations:
        item["name"] = as_name(item["name"])
    names = sorted({item["name"] for item in annotations})
    ids = {name: number for number, name in enumerate(names, start=1)}
    for item in annotations:
        item["category_id"] = ids[item.pop("name")]
    return Records(images, [dict(id=key, name=name) for name, key in ids.items()], annotations)
