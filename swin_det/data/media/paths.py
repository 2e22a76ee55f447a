"""Find the image that a `file_name` means, though it was written on another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

Parts = tuple[str, ...]

_ROLES = dict(train="train", training="train", test="test", testing="test")
_ROLES |= dict(val="val", valid="val", validation="val")


def role_of(text: str) -> str | None:
    """ "train", "val" or "test", if the words of a file's or folder's name give just one."""
    roles = {_ROLES[word] for word in re.findall("[a-z]+", text.lower()) if word in _ROLES}
    return roles.pop() if len(roles) == 1 else None


def walk_files(root: Path, depth: int | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files, in order of name, through links and past hidden ones."""
    seen = set()
    for folder, inner, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        is_new = real not in seen
        seen.add(real)
        goes_on = is_new and len(Path(folder).relative_to(root).parts) != depth
        inner[:] = sorted(n for n in inner if goes_on and not n.startswith((".", "__MACOSX")))
        if is_new:
            yield folder, sorted(name for name in files if not name.startswith("."))


class NameIndex:
    """Paths by their last parts, ignoring what file systems differ in: case, accents' encoding
    and the slash."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_name: dict[str, list[tuple[Parts, str]]] = defaultdict(list)
        self._folders: set[str] = set()
        for path in paths:
            parts = _parts(path)
            self._by_name[parts[-1]].append((parts, path))
            self._folders.update(parts[:-1])

    def closest(self, name: str) -> list[str]:
        """The paths that share the longest ending with `name`; more than one is a tie."""
        wanted = _parts(name)
        if wanted[-1] not in self._by_name:  # a URL, or Label Studio's /data/local-files/?d=...
            wanted = _parts(re.sub(r"\?(d=|.*)", "", unquote(name), count=1))
        by_length = defaultdict(list)
        for parts, path in self._by_name.get(wanted[-1], ()):
            pairs = list(zip(reversed(parts), reversed(wanted), strict=False))
            shared = next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))
            # Where the stated folder is here too, a namesake in another one is another image.
            if shared == len(pairs) or wanted[-shared - 1] not in self._folders:
                by_length[shared, parts == wanted].append(path)
        return by_length[max(by_length)] if by_length else []


def _parts(path: str) -> Parts:
    return tuple(normalize("NFC", path).casefold().replace("\\", "/").split("/"))


class ImageFinder:
    def __init__(self, root: Path, role: str | None) -> None:
        self._root, self._role = root, role

    def find(self, name: str) -> list[Path]:
        """No path if the image is missing, and several if the name is ambiguous."""
        path = self._root / (relative := name.replace("\\", "/"))
        # A path that leads elsewhere may be a stale copy, so the image folder comes first.
        is_inside = not os.path.isabs(relative) or path.is_relative_to(self._root)  # noqa: PTH117 (many times faster)
        if is_inside and ".." not in name and _is_file(path):
            return [path]
        roles = (None, self._role, role_of(name))
        matches = map(Path, self._index.closest(name))
        fitting = [m for m in matches if not self._role or role_of(str(m.parent)) in roles]
        found = [self._root / match for match in fitting]
        return found if len(found) == 1 or not _is_file(path) else [path]

    @cached_property
    def _index(self) -> NameIndex:
        listing = ((Path(f).relative_to(self._root), names) for f, names in walk_files(self._root))
        return NameIndex(str(inside / name) for inside, names in listing for name in names)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)
