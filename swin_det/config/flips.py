"""The training steps that mirror an image, and the classes that a mirror would turn into others."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from mmengine.config import Config

from swin_det.config_dicts import nested_dicts, type_name

# By each step's type, its option and the value at which it never mirrors. MixUp mirrors when a
# random number is above its `flip_ratio`. The last five are Albumentations'.
_NEVER = {
    "RandomFlip": ("prob", 0.0),
    "MixUp": ("flip_ratio", 1.0),
    "CachedMixUp": ("flip_ratio", 1.0),
    **dict.fromkeys(("HorizontalFlip", "VerticalFlip", "Flip", "Transpose", "D4"), ("p", 0.0)),
}
_DIRECTIONS = {"left", "right", "clockwise", "anticlockwise", "counterclockwise", "cw", "ccw"}
_MIRRORED_WORDS = {"l": "r", "b": "d", "p": "q", "east": "west"}


def _mirroring_steps(cfg: Config) -> Iterator[tuple[dict[str, Any], str, float]]:
    for node in nested_dicts([cfg.get("train_dataloader"), cfg.get("custom_hooks")]):
        if "type" in node and type_name(node) in _NEVER:
            yield node, *_NEVER[type_name(node)]


def has_flips(cfg: Config) -> bool:
    return any(step.get(option) != never for step, option, never in _mirroring_steps(cfg))


def drop_flips(cfg: Config) -> None:
    """The steps stay, as later ones read the keys that they set."""
    for step, option, never in _mirroring_steps(cfg):
        step[option] = never


def handed_classes(classes: Sequence[str]) -> list[str]:
    """Return the names that tell left from right, such as `turn_left`, or `hand_L` and `hand_R`."""
    words = {name: _words(name) for name in classes}
    named = {each: name for name, each in words.items()}
    handed = {name for name in classes if _DIRECTIONS.intersection(words[name])}
    for name, own in words.items():
        mirrored = tuple(_MIRRORED_WORDS.get(word, word.replace("left", "right")) for word in own)
        if mirrored != own and mirrored in named:
            handed |= {name, named[mirrored]}
    return [name for name in classes if name in handed]


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
