"""Everything that a run chose beyond its config, as one value.

`config/resolve.py` makes the choices, `config/apply.py` writes them into a config, and a checkpoint
carries them to later commands.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from swin_det.config_dicts import Overrides
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.splits import Location, Phase
from swin_det.data.media.bit_depth import ValueRange
from swin_det.data.values import Id

_SAVED_AS_THEY_ARE = (
    "category_ids",
    "image_size",
    "tile",
    "value_range",
    "boxes_only",
    "things_only",
    "no_flip",
    "max_detections",
    "scored_detections",
    "proposals",
    "started_from",
    "epochs",
    "warm_up_steps",
    "total_batch_size",
)


class HoldOut(NamedTuple):
    """How training divided a label file that had no validation split."""

    fingerprint: str
    covers_classes: bool


class Start(NamedTuple):
    """What a config's model takes from a trained detector, so that all its weights are used."""

    model: Mapping[str, Any] | None  # the detector's model config, where that is known and safe
    anchors: int  # at each place of its RPN
    replaces_model: bool = False  # else only its anchors and box coding are taken


Flip = tuple[int, ...]  # the image's axes to reverse: (1,) swaps left and right


class View(NamedTuple):
    """One way to resize an image for test-time augmentation, and the mirrors to do it on."""

    resizing: tuple[dict[str, Any], ...]  # a test pipeline's steps between loading and packing
    flips: tuple[Flip, ...]


@dataclass(frozen=True)
class RunSpec:
    """A field at its default leaves the config as it is. A flag's field has the flag's name."""

    given: frozenset[str] = frozenset()  # the fields that the user set; the rest were worked out

    # These are saved in checkpoints.
    category_ids: tuple[tuple[str, Id], ...] = ()  # of the training data, by class name
    hold_out: HoldOut | None = None
    trained_on: Identity | None = None
    data_folders: tuple[str, ...] = ()  # those of `--data`
    image_size: tuple[int, int] | None = None  # the long and the short side
    tile: int | None = None
    value_range: ValueRange | None = None  # of images with over 8 bits
    boxes_only: bool = False
    things_only: bool = False  # whether the parts that learn stuff maps are left out
    no_flip: bool = False
    max_detections: int | None = None  # for one image, or one tile
    scored_detections: int | None = None  # for a whole image
    proposals: int | None = None  # that the RPN passes on in testing; unless given, at least
    started_from: str | None = None
    epochs: int | None = None
    warm_up_steps: int | None = None  # at most
    total_batch_size: int | None = None

    # A checkpoint has these in mmdet's own entries.
    classes: tuple[str, ...] | None = None
    seed: int | None = None

    # These hold for one command.
    phases: tuple[Phase, ...] = ()  # those whose data it reads
    data: Mapping[Phase, Location] = field(default_factory=dict)  # what the data flags name
    overrides: Overrides = field(default_factory=Overrides)
    work_dir: Path | None = None
    load_from: str | None = None
    resume: bool = False
    start: Start | None = None
    launcher: str = "none"
    workers: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    val_interval: int | None = None
    amp: bool = False
    no_amp: bool = False
    execution: str = "auto"
    auto_scale_lr: bool = False
    log: tuple[str, ...] = ()
    split: str | None = None
    tta: bool = False
    views: tuple[View, ...] = ()  # those of `tta`
    scorer: str | None = None
    mmdet_draws_to: Path | None = None  # for `--show-dir`, where our metric does not score
    has_rle_masks: bool = False
    lacks_some_masks: bool = False
    drops_colour_jitter: bool = False
    falls_back_to_fp32: bool = False
    fuses_optimizer: bool = False
    uses_our_backbone: bool = False  # in place of mmdet's Swin
    uses_plain_box_heads: bool = False  # mmdet's, in place of lite's own
    uses_adamw: bool = False  # in place of MuonAdamW
    prunes_stages: bool | None = None  # the backbone's `prune_unused_stages`

    @classmethod
    def of_flags(cls, cfg_options: Mapping[str, Any] | None = None, **flags: Any) -> "RunSpec":
        """Return what the user asked for, before anything is worked out from it."""
        given = {k: v for k, v in flags.items() if v is not None and v is not False}
        return cls(frozenset(given), overrides=Overrides(dict(cfg_options or {})), **given)

    @property
    def trains(self) -> bool:
        return "train" in self.phases

    def to_saved(self) -> dict[str, Any]:
        """Return the plain values that a checkpoint keeps under `meta["run"]`."""
        saved = {name: getattr(self, name) for name in _SAVED_AS_THEY_ARE}
        saved["hold_out"] = self.hold_out._asdict() if self.hold_out else None
        saved["trained_on"] = self.trained_on._asdict() if self.trained_on else None
        return saved | dict(given=sorted(self.given), data_folders=self.data_folders)

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "RunSpec":
        return cls(
            given=frozenset(saved["given"]),
            data_folders=tuple(saved.get("data_folders", ())),
            hold_out=HoldOut(**saved["hold_out"]) if saved["hold_out"] else None,
            trained_on=Identity(**saved["trained_on"]) if saved["trained_on"] else None,
            **{name: saved[name] for name in _SAVED_AS_THEY_ARE},
        )
