"""Labels that are well formed but implausible: repeated objects, and class names that are alike."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.problems import Problems
from swin_det.data.values import Id

_MAX_NAME = 64  # letters; longer names are compared only for their case and separators
_RARE = 4  # a slip is at least so many times rarer than the right name


def without_repeats(
    instances: list[Annotation], names: Mapping[Id, str], problems: Problems
) -> list[Annotation]:
    """Drop each object that repeats another, and warn of one that stands under two classes."""
    kept = []
    with_box: dict[tuple[object, ...], list[Annotation]] = {}
    for item in instances:
        alike = with_box.setdefault((item.image_id, item.iscrowd, item.score, *item.bbox), [])
        if alike and _is_repeat(item, alike, names, problems):
            continue
        alike.append(item)
        kept.append(item)
    return kept


def _is_repeat(
    item: Annotation, alike: list[Annotation], names: Mapping[Id, str], problems: Problems
) -> bool:
    """`alike` have the same box. Two masks may differ within one, as crossed sticks do."""
    twins = [
        other
        for other in alike
        if other.segmentation == item.segmentation or not (other.segmentation and item.segmentation)
    ]
    place = f"annotation {(item.other_fields or {}).get('id')} (image {item.image_id!r})"
    for other in twins:
        if other.category_id == item.category_id:
            if not other.segmentation:
                other.segmentation, other.area = item.segmentation, item.area
            problems.warn("objects that repeat another", place, "Each is read once.")
            return True
    if twins:
        classes = f"{names[twins[0].category_id]!r} and {names[item.category_id]!r}"
        remedy = "Both are kept, and a detector learns the one at the other's cost; remove one."
        problems.warn("boxes under two classes", f"{place} is {classes}", remedy)
    return False


def doubt_class_names(counts: Mapping[str, int], problems: Problems) -> None:
    """Warn of names that are a case or a letter apart. `counts` has each one's objects."""
    for one, other in sorted(_candidates(counts)):
        rarer, commoner = sorted((counts[one], counts[other]))
        if _may_be_a_slip(one, other, is_rare=_RARE * rarer <= commoner):
            item = f"{one!r} ({counts[one]}) and {other!r} ({counts[other]})"
            remedy = "Each is a class of its own; if they are one, spell them alike."
            problems.warn("class names that are nearly the same", item, remedy)


def _candidates(names: Mapping[str, int]) -> set[tuple[str, str]]:
    """Return the pairs that are equal once each loses up to one letter, in linear time."""
    by_key = defaultdict(set)
    for name in names:
        letters = _letters(name)
        for key in (letters, *_less_a_letter(letters)):
            by_key[key].add(name)
    return {pair for alike in by_key.values() for pair in combinations(sorted(alike), 2)}


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _less_a_letter(letters: str) -> Iterator[str]:
    """Numbers tell classes apart on purpose, so a digit is never dropped."""
    for place, letter in enumerate(letters if 2 < len(letters) <= _MAX_NAME else ""):
        if letter.isalpha():
            yield letters[:place] + letters[place + 1 :]


def _may_be_a_slip(one: str, other: str, is_rare: bool) -> bool:
    """Short words are often a letter apart, as `cat` and `car` are, so they need more to go on."""
    words, other_words = (re.split(r"[\s_-]+", name.casefold()) for name in (one, other))
    short, long = sorted((_letters(one), _letters(other)), key=len)
    if short == long:  # but `K` and `k` are two classes in chess and in text, and so are 1-2 and 12
        return sum(map(str.isalpha, short)) > 2 and re.findall(r"\d+", one) == re.findall(
            r"\d+", other
        )
    if all(len(word) <= 2 for word in set(words) ^ set(other_words)):  # as in `type a` and `type b`
        return False
    if len(short) < len(long):
        return len(long) >= 5 or long == f"{short}s" or (len(long) == 4 and is_rare)
    places = [place for place, (a, b) in enumerate(zip(short, long, strict=True)) if a != b]
    if len(places) == 1:
        return len(short) >= 6 or (len(short) >= 4 and is_rare)
    return places[-1] - places[0] == 1 and sorted(short) == sorted(long)  # two letters swapped
