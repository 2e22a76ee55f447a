"""Give each labelled image its side, so that nothing that is scored has been trained on."""

from collections.abc import Sequence
from typing import NamedTuple

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.copies import Entry, Side, entries_of, too_alike
from swin_det.data.labels.earlier_holdout import Part, can_divide, divide
from swin_det.data.labels.holdout import hold_out
from swin_det.data.labels.joining import merge_corrections, union_of
from swin_det.data.labels.problems import Problem, Problems
from swin_det.data.labels.seen import Seen
from swin_det.data.labels.splits import Files, Location, Split
from swin_det.data.values import Id


class Rule(NamedTuple):
    """What decides the sides, beside the data."""

    seen: Seen | None = Seen()  # by the weights; None for the rule of checkpoint formats 1 and 2
    resumes: bool = False  # so that no image is newly held out
    holds_out: bool = True  # or a file with no validation split is all for training


class _Member(NamedTuple):
    """A label file in its role."""

    place: Location
    side: Side | None  # None where it serves for both
    set_number: int = 0


class Division:
    """Divides the label files of one command.

    Args:
        training: The places to train on.
        scored: The places to score on. One may be the other part of a place to train on.
        files: What has been read of them.
        rule: What else decides.
        apart: Further labels whose pictures are never trained on, such as a test split's.

    Attributes:
        problems: Warnings that name each image that is left out.
    """

    def __init__(
        self,
        training: Sequence[Location],
        scored: Sequence[Location],
        files: Files,
        rule: Rule = Rule(),  # noqa: B008 (it cannot be changed)
        apart: Sequence[Annotations] = (),
    ) -> None:
        self._files, self._rule = files, rule
        members = [m for place in training for m in _members(place, "train")]
        members = list(
            dict.fromkeys(members + [m for place in scored for m in _members(place, "val")])
        )
        self._problems = Problems(members[0].place.file)
        self._known: dict[Entry, Side] = {}
        self._entries = {member: self._read(member) for member in members}
        # Each entry that counts, with the one whose image and labels stand for it
        self._merged = {entry: entry for each in self._entries.values() for entry in each}
        self._union: Annotations | None = None
        self._joined: list[Entry] = []
        if place := next((place for place in (*training, *scored) if place.sets), None):
            self._join(list(dict.fromkeys(_members(place, "train"))))
        self._stated = {entry: entry.side for entry in self._merged}
        if rule.seen is not None:
            self._keep_scores_honest()
            self._keep_out_of_training([e for each in apart for e in entries_of(each, "test")])

    def split(self, place: Location, side: Side) -> Split:
        """Return the images of a place that are on this side."""
        members = _members(place, side)
        if place.sets:
            assert self._union is not None
            ids: set[Id] = {n for n, entry in enumerate(self._joined, 1) if entry.side == side}
            files = {member.place[:2]: self._files[member.place[:2]] for member in members}
            return Split(place, self._union, self._union.only(ids), tuple(files.values()))
        whole = self._files[place[:2]]
        return Split(
            place,
            whole,
            whole.only({e.image.id for e in self._entries[members[0]] if e.side == side}),
        )

    @property
    def problems(self) -> list[Problem]:
        return self._problems.found()

    @property
    def knows_both_sides(self) -> bool:
        """Whether the weights were trained on some of these images, and validated on others."""
        return {"train", "val"} <= set(self._known.values())

    def left_out(self, side: Side) -> list[str]:
        """Return the names of the images that would have been on this side."""
        return [
            e.image.file_name
            for e, was in self._stated.items()
            if was == side and e.side == "unused"
        ]

    def seen_after_training(self, before: Seen) -> Seen:
        sides: dict[Entry, Side] = {}
        for entry, correction in self._merged.items():
            side = entry.side
            if side == "unused" and self._stated[entry] == "val":  # as it is too like training's
                side = "train"
            if entry.side != "unused" or not correction.image.is_predicted:
                sides |= dict.fromkeys((entry, correction), side)
        return before.with_run(sides)

    def _read(self, member: _Member) -> list[Entry]:
        labels, rule = self._files[member.place[:2]], self._rule
        if rule.seen is None and member.side is None:
            parts: dict[Part, Annotations] = (
                divide(labels, member.place.covers_classes)
                if can_divide(labels)
                else {"train": labels}
            )
            return [
                e for side, part in parts.items() for e in entries_of(part, side, member.set_number)
            ]
        entries = entries_of(labels, member.side or "train", member.set_number)
        if rule.seen is None:
            return entries
        known = rule.seen.sides_of(entries, by_name=rule.resumes and member.side is None)
        self._known |= known
        if member.side is None and rule.holds_out:
            for entry in hold_out([e for e in entries if e in known or not rule.resumes], known):
                entry.side = "val"
        return entries

    def _join(self, members: list[_Member]) -> None:
        entries = [entry for member in members for entry in self._entries[member]]
        for entry in entries:
            del self._merged[entry]
        problems = Problems(members[0].place.file)
        merged = merge_corrections(entries, problems, by_bytes=self._rule.seen is None)
        self._merged |= merged
        self._joined, files = list(merged), [self._files[member.place[:2]] for member in members]
        self._union = union_of(list(merged.values()), files, problems)

    def _on_side(self, side: Side) -> list[Entry]:
        return [entry for entry in self._merged if entry.side == side]

    def _leave_out(self, entry: Entry, kind: str, remedy: str, other: Entry | None = None) -> None:
        entry.side, item = "unused", repr(entry.image.path or entry.image.file_name)
        self._problems.warn(kind, f"{item} (as {other.image.path!r})" if other else item, remedy)

    def _keep_scores_honest(self) -> None:
        joined = set(self._joined)
        for entry, correction in self._merged.items():
            known = {self._known.get(entry), self._known.get(correction)}
            if correction.image.is_predicted and (entry.side == "val" or "val" in known):
                if entry in joined and "val" not in known:
                    entry.side = "train"
                else:
                    remedy = (
                        "They are no truth to score on, and are left out until they are edited."
                    )
                    self._leave_out(entry, "unedited predictions on validation images", remedy)
            elif entry.side == "val" and "train" in known:
                self._leave_out(
                    entry, "images that the weights were trained on", "They are not scored."
                )

    def _keep_out_of_training(self, apart: list[Entry]) -> None:
        training, validation = self._on_side("train"), self._on_side("val")
        shared = too_alike(training, validation)
        if 2 * len(shared) > len(training):  # as when one folder was copied to be the other
            repeated = too_alike(validation, training)
            held_out = hold_out(list(repeated), self._known)
            for entry in (entry for entry in repeated if entry not in held_out):
                remedy = "Most of the training images are, so only a fifth of these are scored."
                self._leave_out(
                    entry, "validation images that are in training too", remedy, repeated[entry]
                )
            shared = too_alike(training, self._on_side("val"))
        for side, found in (("validation", shared), ("test", too_alike(training, apart))):
            for entry, other in found.items():
                kind = f"training images that are in the {side} data too, or are the next frame"
                self._leave_out(entry, kind, "They are left out of training.", other)


def _members(place: Location, side: Side) -> list[_Member]:
    if not place.sets:
        return [_Member(place._replace(part=None), None if place.part else side)]
    members = []
    for number, (training, validation) in enumerate(place.sets):
        if training.part:
            members.append(_Member(training._replace(part=None), None, number))
        else:
            members += [_Member(training, "train", number)] if training != validation else []
            members.append(_Member(validation, "val", number))
    return members
