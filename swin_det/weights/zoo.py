"""The published Swin detectors: the Swin authors', mmdet's, and those on the hub. No torch."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml

MMDET = "mmdet::"
MASK2FORMER_RECIPE = "mask2former_swin_t_finetune"
GROUNDING_DINO_RECIPE = "grounding_dino_swin_t_finetune"
_RELEASES = "https://github.com/SwinTransformer/storage/releases/download"


class Published(NamedTuple):
    name: str
    config: str
    url: str
    box_ap: float | None  # on COCO val2017, in percent, as its authors report
    mask_ap: float | None
    sha256: str | None = None
    licence: str | None = None  # of the weights, where their authors state one
    revision: str | None = None  # on the hub

    @property
    def is_on_hub(self) -> bool:
        return self.url.startswith("hf://")


def _authors(config: str, release: str, file: str, *facts: Any) -> Published:
    return Published(f"{config}_coco", config, f"{_RELEASES}/{release}/{file}.pth", *facts)


_MASK, _CASCADE = "mask_rcnn_swin_{}_patch4_window7", "cascade_mask_rcnn_swin_{}_patch4_window7"
_SHA256_1X = "b67f9d6cd62a4d723c78faec1b49cbf548faa22437264defb00f2f6e54d21b78"
AUTHORS = (
    _authors("mask_rcnn_swin_t", "v1.0.3", _MASK.format("tiny") + "_1x", 43.7, 39.8, _SHA256_1X),
    _authors("mask_rcnn_swin_t_3x", "v1.0.2", _MASK.format("tiny"), 46.0, 41.6),
    _authors("mask_rcnn_swin_s_3x", "v1.0.2", _MASK.format("small"), 48.5, 43.3),
    _authors("cascade_mask_rcnn_swin_t", "v1.0.3", _CASCADE.format("tiny") + "_1x", 48.1, 41.7),
    _authors("cascade_mask_rcnn_swin_t_3x", "v1.0.2", _CASCADE.format("tiny"), 50.4, 43.7),
    _authors("cascade_mask_rcnn_swin_s_3x", "v1.0.2", _CASCADE.format("small"), 51.9, 45.0),
    _authors("cascade_mask_rcnn_swin_b_3x", "v1.0.2", _CASCADE.format("base"), 51.9, 45.0),
)


def _mask2former(name: str, mask_ap: float, revision: str | None = None) -> Published:
    url = f"hf://facebook/mask2former-swin-{name}"
    return Published(url, MASK2FORMER_RECIPE, url, None, mask_ap, None, "CC-BY-NC-4.0", revision)


def _grounding_dino(name: str, box_ap: float, revision: str | None = None) -> Published:
    url = f"hf://{name}"
    return Published(url, GROUNDING_DINO_RECIPE, url, box_ap, None, None, "Apache-2.0", revision)


_MM = "openmmlab-community/mm_grounding_dino_"
ON_HUB = (
    _mask2former("tiny-coco-instance", 45.0),
    _mask2former("small-coco-instance", 46.3),
    _mask2former("base-coco-instance", 46.7),
    _mask2former("large-coco-instance", 50.1),
    _mask2former("tiny-coco-panoptic", 43.3, "df6b1142ff50c3276559d9d78f35f6a579c75a77"),
    _grounding_dino(
        "IDEA-Research/grounding-dino-tiny", 48.4, "a2bb814dd30d776dcf7e30523b00659f4f141c71"
    ),
    _grounding_dino("IDEA-Research/grounding-dino-base", 56.7),
    _grounding_dino(f"{_MM}tiny_o365v1_goldg_v3det", 50.6),
    _grounding_dino(f"{_MM}base_o365v1_goldg_v3det", 52.5),
    _grounding_dino(f"{_MM}large_o365v2_oiv6_goldg", 53.0),
)


def published_detectors() -> list[Published]:
    return [*ON_HUB, *AUTHORS, *_from_mmdet()]


def find_on_hub(source: str) -> Published | None:
    return next((each for each in ON_HUB if each.name.lower() == source.lower()), None)


def find_published(source: object) -> Published | None:
    """A file of the same name takes precedence."""
    name = str(source)
    if "_coco" not in name or "/" in name or Path(name).is_file():
        return None
    known = next((each for each in AUTHORS if each.name == name), None)
    return known or next((each for each in _from_mmdet() if each.name == name), None)


def mmdet_configs() -> Path:
    spec = find_spec("mmdet")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / ".mim" / "configs"


@cache
def _from_mmdet() -> list[Published]:
    """Its Swin models that have a box AP on COCO, from families that take no text prompt."""
    found = []
    for metafile in sorted(mmdet_configs().glob("*/metafile.yml")):
        text, configs = metafile.read_bytes(), metafile.parent.glob("*.py")
        if b"swin" not in text or any(b"language_model" in f.read_bytes() for f in configs):
            continue
        for model in yaml.safe_load(text)["Models"]:
            if "swin" not in model["Name"]:
                continue
            results = [each for each in model.get("Results") or () if each["Dataset"] == "COCO"]
            scores = {name: value for each in results for name, value in each["Metrics"].items()}
            if "box AP" in scores and model.get("Weights"):
                # By file name, since DDQ's metafile gives the wrong folder.
                config = f"{MMDET}{metafile.parent.name}/{Path(model['Config']).name}"
                facts = (model["Weights"], scores["box AP"], scores.get("mask AP"))
                found.append(Published(model["Name"], config, *facts))
    return found
