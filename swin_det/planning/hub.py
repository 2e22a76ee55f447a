"""Read a detector that transformers saved as a checkpoint. Only its JSON and tensors are opened."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from swin_det.choices import RunRecord
from swin_det.config import limits
from swin_det.config.classes import COCO_NAMES
from swin_det.config.loading import load_config
from swin_det.data.values import read_json
from swin_det.errors import InputError, import_extra
from swin_det.planning.hub_settings import Settings, set_grounding_dino, set_mask2former
from swin_det.weights import hub_layouts
from swin_det.weights.checkpoint import RUN_KEY, Checkpoint, plain, read_checkpoint
from swin_det.weights.layouts import Weights
from swin_det.weights.sources import UnreachableError, file_in, folder_of
from swin_det.weights.zoo import GROUNDING_DINO_RECIPE, MASK2FORMER_RECIPE, find_on_hub

_RECIPES = {
    "mask2former": MASK2FORMER_RECIPE,
    "grounding-dino": GROUNDING_DINO_RECIPE,
    "mm-grounding-dino": GROUNDING_DINO_RECIPE,
}
_BERT, _BERTS_TOKENS = "hf://google-bert/bert-base-uncased", 30522
_PANOPTIC_CLASSES = 133
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_SIZE = dict(shortest_edge=800, longest_edge=1333)
_FILTERS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def read_from_transformers(source: str, with_stuff: bool = False) -> Checkpoint | None:
    """Return None unless the source is a Mask2Former or a Grounding DINO in that layout."""
    folder, settings = folder_of(source), {}
    with suppress(UnreachableError):  # reading the weights will tell
        settings = _json_in(folder, "config.json") if folder else {}
    if folder is None or (recipe := _RECIPES.get(str(settings.get("model_type")))) is None:
        return None
    has_text, listed = recipe == GROUNDING_DINO_RECIPE, find_on_hub(folder)
    if has_text:
        import_extra("transformers", "text")  # before the download
    cfg = load_config(recipe)
    classes: tuple[str, ...] = ()
    model, dataset = cfg.model, cfg.test_dataloader.dataset
    processor = _json_in(folder, "preprocessor_config.json") or _json_in(
        folder, "processor_config.json"
    ).get("image_processor", {})
    if listed:  # Meta's files state 384x384, and their authors tested at the usual size
        processor = processor | dict(size=_USUAL_SIZE)
    try:
        if has_text:
            set_grounding_dino(model, settings)
        else:
            classes, things = _classes_in(settings, is_of_coco=bool(listed))
            set_mask2former(model, settings, things, len(classes) - things)
            classes = classes if with_stuff else classes[:things]
        dataset.pipeline[1] = _resizing(processor, usual_divisor=1 if has_text else 32)
        model.data_preprocessor.update(_normalisation(processor), pad_size_divisor=1)
    except InputError as error:
        raise InputError(f"Cannot build {source}: {error}.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{source} has settings that cannot be read: {error!r}.") from error
    limits.fit_to_queries(model)
    weights = (
        _with_text(folder, model) if has_text else hub_layouts.from_mask2former(_tensors_in(folder))
    )
    config = plain(dict(model=model, test_dataloader=dict(dataset=dataset)))
    meta = {"cfg_dict": config, RUN_KEY: RunRecord().to_saved()}
    return Checkpoint(
        source, weights, meta | dict(dataset_meta=dict(classes=classes or None)), {}, listed
    )


def _json_in(folder: str, name: str) -> dict[str, Any]:
    contents = read_json(file) if (file := file_in(folder, name)) else {}
    return contents if isinstance(contents, dict) else {}


def _tensors_in(folder: str) -> Weights:
    if file := file_in(folder, "model.safetensors"):
        return read_checkpoint(file).weights
    shards = _json_in(folder, "model.safetensors.index.json").get("weight_map", {}).values()
    weights: Weights = {}
    for name in sorted(set(shards)) or ["pytorch_model.bin"]:
        if not (file := file_in(folder, Path(name).name)):
            raise InputError(
                f"{folder} lacks its weights: {name if shards else 'model.safetensors'}."
            )
        weights |= read_checkpoint(file).weights
    return weights


def _classes_in(settings: Settings, is_of_coco: bool) -> tuple[tuple[str, ...], int]:
    """Return the names, and how many of the first are objects. COCO's get COCO's spelling, where a
    file has the like of "aeroplane"."""
    labels = settings.get("id2label") or {
        str(n): f"LABEL_{n}" for n in range(settings.get("num_labels", 2))
    }
    names = tuple(str(labels[key]) for key in sorted(labels, key=int))
    alike = sum(name == own for name, own in zip(names, COCO_NAMES, strict=False))
    if len(names) in (len(COCO_NAMES), _PANOPTIC_CLASSES) and (is_of_coco or alike >= 70):
        return COCO_NAMES + names[len(COCO_NAMES) :], len(COCO_NAMES)
    return names, len(names)


def _resizing(processor: Settings, usual_divisor: int) -> dict[str, Any]:
    if not processor.get("do_resize", True):
        return dict(type="Resize", scale_factor=1.0, keep_ratio=True)
    size = processor.get("size") or _USUAL_SIZE
    if isinstance(size, int):  # as transformers 4 first wrote it
        size = dict(shortest_edge=size, longest_edge=processor.get("max_size", 1333))
    keeps_ratio = bool(size.get("shortest_edge"))
    sides = ("longest_edge", "shortest_edge") if keeps_ratio else ("width", "height")
    if not all(map(size.get, sides)) or processor.get("resample", 2) not in _FILTERS:
        raise InputError(f"its processor resizes to {size} by filter {processor.get('resample')}")
    return dict(
        type="AntialiasedResize",
        scale=tuple(size[side] for side in sides),
        keep_ratio=keeps_ratio,
        interpolation=_FILTERS[processor.get("resample", 2)],
        size_divisor=processor.get("size_divisor", usual_divisor) or 1,
    )


def _normalisation(processor: Settings) -> dict[str, list[float]]:
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    mean, std = processor.get("image_mean", _MEAN), processor.get("image_std", _STD)
    if not processor.get("do_normalize", True):
        mean, std = (0,) * 3, (1,) * 3
    return dict(mean=[value / factor for value in mean], std=[value / factor for value in std])


def _with_text(folder: str, model: Any) -> Weights:
    """Return Grounding DINO's weights with its vocabulary, whose size the model's config gets."""
    vocabulary = "\n".join(
        _tokens_in(folder, model.language_model.get("vocab_size", _BERTS_TOKENS))
    ).encode()
    lowers = bool(_json_in(folder, "tokenizer_config.json").get("do_lower_case", True))
    model.language_model.update(vocabulary_bytes=len(vocabulary), do_lower_case=lowers)
    stages, head = len(model.backbone.out_indices), model.bbox_head
    weights = hub_layouts.from_grounding_dino(_tensors_in(folder), stages, model.decoder.num_layers)
    weights["language_model.vocabulary"] = torch.frombuffer(
        bytearray(vocabulary), dtype=torch.uint8
    )
    # Only training uses it, and transformers trains without.
    shape, seeded = (
        (head.contrastive_cfg.max_text_len, head.embed_dims),
        torch.Generator().manual_seed(0),
    )
    weights["dn_query_generator.label_embedding.weight"] = torch.randn(shape, generator=seeded)
    return weights


def _tokens_in(folder: str, count: int) -> list[str]:
    if ids := _json_in(folder, "tokenizer.json").get("model", {}).get("vocab"):
        return sorted(ids, key=ids.get)
    file = file_in(folder, "vocab.txt")
    if file is None and count == _BERTS_TOKENS:  # the model was saved without its processor
        file = file_in(_BERT, "vocab.txt")
    if file is None:
        raise InputError(f"{folder} has no tokenizer. Save the model's processor there too.")
    return file.read_text("utf-8").removesuffix("\n").split("\n")
