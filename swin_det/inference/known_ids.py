"""`predict --ids`: the ids that a set of labels has for the images to predict on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from swin_det.data.labels.annotations import Annotations, read_annotations
from swin_det.data.labels.formats import role_of_file
from swin_det.data.labels.source import DataSource
from swin_det.data.media.files import Media
from swin_det.data.media.paths import NameIndex
from swin_det.data.values import Id
from swin_det.errors import InputError, some_of


class KnownIds(NamedTuple):
    labels: Annotations
    of_images: dict[str, Id]  # by `Media.name`


def find_ids(labels: str | Path, media: Sequence[Media]) -> KnownIds:
    """Take them from the one split that lists every input. Splits may share names and ids, so that
    in whose folder the inputs lie comes first, and then the validation split."""
    source = DataSource(labels)

    def rank(file: Path) -> tuple[bool, bool]:
        folder = source.location(file).image_folder.resolve()
        is_there = all(item.path.resolve().is_relative_to(folder) for item in media)
        return not is_there, role_of_file(file) != "val"

    failures = []
    for file in sorted(source.annotation_files(), key=rank):
        annotations = read_annotations(file)
        id_of_name = {image.file_name: image.id for image in annotations.images if image.file_name}
        index = NameIndex(id_of_name)
        matches = {item.name: index.closest(item.path.as_posix()) for item in media}
        unknown = [repr(name) for name, found in matches.items() if len(found) != 1]
        if not unknown:
            return KnownIds(annotations, {name: id_of_name[m[0]] for name, m in matches.items()})
        failures.append(f"{file} lists no image, or two, as {some_of(unknown)}")
    raise InputError(f"--ids: {'; '.join(failures)}.")
