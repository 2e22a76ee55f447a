"""Find the image that a `file_name` means, though it was written on another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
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
        self._by_ending: dict[Parts, list[str]] = defaultdict(list)
        self._by_whole: dict[Parts, list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for path in paths:
            self._by_whole[parts := _parts(path)].append(path)
            self._folders.update(parts[:-1])
            for start in range(len(parts)):
                self._by_ending[parts[start:]].append(path)

    def closest(self, name: str) -> Sequence[str]:
        """The paths that share the longest ending with `name`; more than one is a tie."""
        wanted = _parts(name)
        if wanted[-1:] not in self._by_ending:  # a URL, or Label Studio's /data/local-files/?d=...
            wanted = _parts(re.sub(r"\?(d=|.*)", "", unquote(name), count=1))
        if wanted in self._by_ending:
            return self._by_whole.get(wanted) or self._by_ending[wanted]
        for start in range(1, len(wanted)):
            # Where the stated folder is here too, a namesake in another one is another image.
            paths = self._by_whole if wanted[start - 1] in self._folders else self._by_ending
            if found := paths.get(wanted[start:]):
                return found
        return []


def _parts(path: str) -> Parts:
    return tuple(normalize("NFC", path).casefold().replace("\\", "/").split("/"))


class ImageFinder:
    """Looks anywhere below `root`, and then at the very name in `fallback`."""

    def __init__(self, root: Path, role: str | None, fallback: Path | None = None) -> None:
        self._root, self._role, self._fallback = root, role, fallback

    def find(self, name: str) -> list[Path]:
        """No path if the image is missing, and two if the name is ambiguous."""
        path = self._root / (relative := name.replace("\\", "/"))
        # A path that leads elsewhere may be a stale copy, so the image folder comes first.
        is_inside = not os.path.isabs(relative) or path.is_relative_to(self._root)  # noqa: PTH117 (many times faster)
        if is_inside and ".." not in name and _is_file(path):
            return [path]
        roles = (None, self._role, role_of(name))
        matches = map(Path, self._index.closest(name))
        fitting = (m for m in matches if not self._role or role_of(str(m.parent)) in roles)
        found = [self._root / match for match in islice(fitting, 2)]
        if not found and self._fallback and _is_file(self._fallback / relative):
            return [self._fallback / relative]
        return found if len(found) == 1 or not _is_file(path) else [path]

    @cached_property
    def _index(self) -> NameIndex:
        listing = ((Path(f).relative_to(self._root), names) for f, names in walk_files(self._root))
        return NameIndex(str(inside / name) for inside, names in listing for name in names)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)
