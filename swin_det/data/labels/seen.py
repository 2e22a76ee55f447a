"""The images that some weights, or those that they started from, were trained and validated on."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from swin_det.data.labels.copies import Entry, Side, digests_of
from swin_det.data.labels.likeness import DIGEST, alike

_SIDES: tuple[Side, ...] = ("unused", "val", "train")  # a later one overrules an earlier


@dataclass(frozen=True)
class Seen:
    """A `DIGEST` of each image, with its side. "train" also stands for what is too like those."""

    contents: bytes = b""

    @classmethod
    def from_text(cls, text: str) -> "Seen":
        seen = cls(b64decode(text, validate=True))
        if seen._digests["side"].max(initial=0) >= len(_SIDES):
            raise ValueError("an image has no side")
        return seen

    def to_text(self) -> str:
        return b64encode(self.contents).decode()

    @property
    def _digests(self) -> np.ndarray:
        return np.frombuffer(self.contents, DIGEST)

    def sides_of(self, entries: Sequence[Entry], by_name: bool = False) -> dict[Entry, Side]:
        """Return the side of each entry that is known, by its bytes or else by its picture. With
        `by_name`, one that is not takes the side of the image that had its name."""
        if not self.contents:
            return {}
        known, digests = self._digests, digests_of(entries)
        sides = _looked_up(digests["sketch"]["file"], known["sketch"]["file"], known["side"])
        unknown, used = np.flatnonzero(sides < 0), known[known["side"] > 0]
        for each in alike(digests[unknown], used):
            if each.has_same_objects or each.is_close:
                row = unknown[each.query]
                sides[row] = max(sides[row], used["side"][each.reference])
        if by_name:
            sides = np.where(
                sides < 0, _looked_up(digests["name"], known["name"], known["side"]), sides
            )
        return {
            entry: _SIDES[n] for entry, n in zip(entries, sides.tolist(), strict=True) if n >= 0
        }

    def with_run(self, sides: dict[Entry, Side]) -> "Seen":
        """Return what is known after a further run, whose images have these sides."""
        new, old = digests_of(list(sides)).copy(), self._digests.copy()
        new["side"] = [_SIDES.index(side) for side in sides.values()]
        trained = _SIDES.index("train")
        # A picture that the run trains on can never again be scored, in any form.
        absent = np.flatnonzero(
            (old["side"] < trained) & ~np.isin(old["sketch"]["file"], new["sketch"]["file"])
        )
        for each in alike(old[absent], new[new["side"] == trained]):
            if each.has_same_objects or each.is_close:
                old["side"][absent[each.query]] = trained
        both = np.concatenate([new, old])
        both = both[np.argsort(-both["side"].astype(int), kind="stable")]
        return Seen(both[np.unique(both["sketch"]["file"], return_index=True)[1]].tobytes())


def _looked_up(keys: np.ndarray, known: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return the side of each key, or -1."""
    side_of = dict(zip(known.tolist(), sides.tolist(), strict=True))
    return np.array([side_of.get(key, -1) for key in keys.tolist()], int)
