"""A command's choices: what the user asked, what a checkpoint remembers, and the plan.

`planning` makes a `Plan` from a `Request`, `config/apply.py` writes it into a config, and a
checkpoint carries its `RunRecord` to later commands.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from swin_det.config_dicts import Overrides
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.seen import Seen
from swin_det.data.labels.splits import Location, Phase
from swin_det.data.media.bit_depth import ValueRange
from swin_det.data.values import Id
from swin_det.prompts import Prompt


class HoldOut(NamedTuple):
    """How training divided a label file that had no validation split."""

    fingerprint: str
    covers_classes: bool


class Start(NamedTuple):
    """What a config's model takes from a trained detector, so that all its weights are used."""

    model: Mapping[str, Any] | None  # the detector's model config, where that is known and safe
    replaces_model: bool = False  # else only its anchors and box coding are taken


Flip = tuple[int, ...]  # the image's axes to reverse: (1,) swaps left and right
Edit = Callable[[Any], object]  # changes a config in place


class View(NamedTuple):
    """One way to resize an image for test-time augmentation, and the mirrors to do it on."""

    resizing: tuple[dict[str, Any], ...]  # a test pipeline's steps between loading and packing
    flips: tuple[Flip, ...]


@dataclass(frozen=True)
class Request:
    """A command's flags. One at its default leaves the choice to the config or the planner."""

    started_from: str | None = None
    prompt: Prompt = ()
    epochs: int | None = None
    image_size: tuple[int, int] | None = None
    tile: int | None = None
    no_flip: bool | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    seed: int | None = None
    amp: bool | None = None
    execution: str = "auto"
    auto_scale_lr: bool = False
    loggers: tuple[str, ...] = ()
    scorer: str | None = None
    max_detections: int | None = None
    proposals: int | None = None
    split: str | None = None
    tta: bool = False
    overrides: Overrides = field(default_factory=Overrides)
    launcher: str = "none"


@dataclass(frozen=True)
class RunRecord:
    """What a checkpoint remembers of its run, beyond the config. See docs/weights.md."""

    given: tuple[str, ...] = ()  # those of the following that the user set
    category_ids: tuple[tuple[str, Id], ...] = ()  # of the training data, by class name
    seen: Seen | None = None  # None for a run that began in format 1 or 2
    hold_out: HoldOut | None = None  # for such a run alone
    trained_on: Identity | None = None
    data_folders: tuple[str, ...] = ()  # those of `--data`
    image_size: tuple[int, int] | None = None  # the long and the short side
    tile: int | None = None
    value_range: ValueRange | None = None  # of images with over 8 bits
    boxes_only: bool = False
    things_only: bool = False  # whether the parts that learn stuff maps are left out
    no_flip: bool = False
    max_detections: int | None = None  # that the model keeps in one image, or one tile
    proposals: int | None = None  # that the RPN passes on in testing; unless asked for, at least
    started_from: str | None = None
    epochs: int | None = None
    warm_up_steps: int | None = None  # at most
    total_batch_size: int | None = None

    @property
    def is_of_earlier_format(self) -> bool:
        return self.seen is None and bool(self.hold_out or self.trained_on)

    def to_saved(self) -> dict[str, Any]:
        """Return the plain values that a checkpoint keeps under `meta["run"]`."""
        saved = {
            name: value._asdict() if hasattr(value, "_asdict") else value
            for name, value in vars(self).items()
        }
        return saved | dict(seen=self.seen and self.seen.to_text())

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "RunRecord":
        values = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
        values["hold_out"] = saved["hold_out"] and HoldOut(**saved["hold_out"])
        values["trained_on"] = saved["trained_on"] and Identity(**saved["trained_on"])
        values["seen"] = None if saved.get("seen") is None else Seen.from_text(saved["seen"])
        return cls(**values)


@dataclass(frozen=True)
class Plan:
    """All that a command does to its config. A field at its default changes nothing."""

    request: Request = field(default_factory=Request)
    record: RunRecord = field(default_factory=RunRecord)
    phases: tuple[Phase, ...] = ()  # those whose data it reads
    data: Mapping[Phase, Location] = field(default_factory=dict)  # what the data flags name
    classes: tuple[str, ...] | None = None
    start: Start | None = None
    work_dir: Path | None = None
    lists_split: bool = False  # whether the work folder has the names on each side
    load_from: str | None = None
    resumed_seed: int | None = None  # of the run that it goes on with, if any
    workers: int | None = None
    val_interval: int | None = None
    amp: bool = False
    execution: str = "stock"
    scored_detections: int | None = None  # the scores' limit, where the labels do not set it
    views: tuple[View, ...] = ()  # those of `--tta`
    edits: tuple[Edit, ...] = ()  # what the data, the checkpoint or the machine requires

    @classmethod
    def of(cls, request: Request, **more: Any) -> "Plan":
        """Return the plan before anything is worked out."""
        kept = {each.name for each in fields(RunRecord)}
        given = {
            k: v for k, v in vars(request).items() if k in kept and v is not None and v is not False
        }
        record = RunRecord(tuple(sorted(given)), **given)
        return cls(request, record, amp=bool(request.amp), **more)

    @property
    def trains(self) -> bool:
        return "train" in self.phases

    @property
    def resumes(self) -> bool:
        return self.resumed_seed is not None

    def recording(self, **values: Any) -> "Plan":
        """Return the plan with these values in its record."""
        return replace(self, record=replace(self.record, **values))

    def editing(self, edit: Edit) -> "Plan":
        """Return the plan with one more edit."""
        return replace(self, edits=(*self.edits, edit))
