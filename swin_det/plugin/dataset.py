"""mmdet's COCO data set over our reader."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.logging import print_log

from swin_det.data.geometry.masks import outline_of
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations, read_annotations
from swin_det.data.labels.configured import listed_part, read_part, read_union
from swin_det.data.labels.earlier_holdout import Part
from swin_det.data.labels.overlap import unknown_classes
from swin_det.data.media.bit_depth import ValueRange
from swin_det.data.media.images import ImageRecord, read_image
from swin_det.data.values import Id
from swin_det.errors import InputError, printable
from swin_det.plugin.cropping import as_crops, choose_crop
from swin_det.plugin.shrinking import has_large_masks, largest_size, shrink

from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS, TRANSFORMS
from mmdet.structures import DetDataSample

_CACHE_BYTES = 2**30  # in each data worker
_CONVERSIONS = dict(color=cv2.COLOR_RGB2BGR, grayscale=cv2.COLOR_RGB2GRAY)


@TRANSFORMS.register_module()
class LoadPhoto(LoadImageFromFile):
    """Reads an image the way that its labels were drawn, and names one that is corrupt. OpenCV
    would fill the rest of a cut-off file with grey."""

    @cached_property
    def _recent(self) -> dict[Path, np.ndarray]:
        return {}

    def _decoded(self, path: Path, *options: Any) -> np.ndarray:
        """Many crops come from one image, and decoding it takes longer than a step."""
        pixels = self._recent.pop(path, None)
        self._recent[path] = pixels = read_image(path, *options) if pixels is None else pixels
        while sum(each.nbytes for each in self._recent.values()) > max(_CACHE_BYTES, pixels.nbytes):
            del self._recent[next(iter(self._recent))]
        return pixels

    @property
    def uses_our_reader(self) -> bool:
        return self.color_type in _CONVERSIONS and not (self.backend_args or self.ignore_empty)

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        if not self.uses_our_reader:
            return super().transform(results)
        reading = _how_to_read(results)
        if "crop" in results:
            left, top, right, bottom = results["crop"]
            pixels = self._decoded(*reading)[top:bottom, left:right]
        else:
            pixels = read_image(*reading)
        if "shrink_to" in results:
            pixels = cv2.resize(pixels, results["shrink_to"])
        pixels = cv2.cvtColor(pixels, _CONVERSIONS[self.color_type])
        results["img"] = pixels.astype(np.float32) if self.to_float32 else pixels
        results["img_shape"] = results["ori_shape"] = pixels.shape[:2]
        return results


def _how_to_read(info: dict[str, Any]) -> tuple[Path, bool, Any]:
    """Return the arguments of `read_image` for a sample."""
    value_range = info.get("value_range")
    return Path(info["img_path"]), info.get("as_stored", False), value_range and tuple(value_range)


@DATASETS.register_module()
class NamedCocoDataset(CocoDataset):
    """Labels follow the names in `metainfo["classes"]`; mmdet's follow the order of the file.
    `part` takes the "train" or the "val" images of a file that serves for both, or of the `sets`
    that a repeated `--data` joined. A run's `split_file` lists them; without one, they follow from
    their names and `covers_classes`. `annotations` is that part, if it has been read already.
    `value_range` scales images of over 8 bits. With `tile`, training takes crops of that side, and
    testing gives whole images as RGB bytes, which the predictor cuts up. `whole_images` gives
    them so without tiles, for test-time augmentation."""

    def __init__(
        self,
        *args: Any,
        pipeline: Sequence[Any] = (),
        part: Part | None = None,
        covers_classes: bool = False,
        annotations: Annotations | None = None,
        value_range: ValueRange | None = None,
        tile: int | None = None,
        sets: Sequence[Any] | None = None,
        whole_images: bool = False,
        split_file: str | None = None,
        **options: Any,
    ) -> None:
        self._part, self._annotations = part, annotations
        self._value_range, self._tile, self._whole_images = value_range, tile, whole_images
        self._covers_classes, self._sets = bool(covers_classes), sets
        self._split_file = split_file
        self._largest_size = largest_size(pipeline)
        super().__init__(*args, pipeline=with_our_loader(pipeline), **options)

    def _read(self) -> Annotations:
        if self._sets:
            return read_union(self._sets, self._split_file, self._part)
        # Without a folder of its own on this machine, an image's name is taken as it stands.
        folder = self.data_prefix.get("img")
        root = Path(folder) if folder and not self.backend_args else None
        whole_file = read_annotations(Path(self.ann_file), root)
        if self._part:
            return read_part(whole_file, self._split_file, self._part, self._covers_classes)
        if self._split_file:
            key = f"left_out_of_{'val' if self.test_mode else 'train'}"
            return listed_part(whole_file, self._split_file, key, is_excluded=True)
        return whole_file

    def load_data_list(self) -> list[dict[str, Any]]:
        # Not kept: each data worker would get a copy.
        annotations, self._annotations = self._annotations or self._read(), None
        classes = self.metainfo["classes"]
        self.cat_ids = annotations.category_ids(classes)
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
        self.cat_img_map: dict[Id, list[Id]] = {category: [] for category in self.cat_ids}

        for instance in annotations.instances:
            if instance.category_id in self.cat2label:
                self.cat_img_map[instance.category_id].append(instance.image_id)
        if names := unknown_classes(annotations, classes):
            fate = "count as missed" if self.test_mode else "are left out"
            self._warn(f"its labels of {names} {fate}, as the model has no such class.")

        labels = annotations.by_image()
        return [self._describe(image, labels[image.id]) for image in annotations.images]

    def _describe(self, image: ImageRecord, labels: list[Annotation]) -> dict[str, Any]:
        raw_image = dict(id=image.id, img_id=image.id, file_name=image.file_name)
        raw_image |= dict(width=image.width, height=image.height)
        raw_labels = [item.to_coco() for item in labels]
        info = self.parse_data_info(dict(raw_img_info=raw_image, raw_ann_info=raw_labels))
        info["img_path"] = image.path or info["img_path"]
        reading = dict(as_stored=image.as_stored, value_range=self._value_range)
        return info | {key: value for key, value in reading.items() if value}

    def filter_data(self) -> list[dict[str, Any]]:
        kept = super().filter_data()
        objects = (item for info in kept for item in info["instances"] if not item["ignore_flag"])
        if not self.test_mode and not any(objects):
            raise InputError(
                f"{self.ann_file} has no object to train on. It needs labels that are not crowds, "
                f"on images whose sides pass filter_cfg={self.filter_cfg}."
            )
        if skipped := len(self.data_list) - len(kept):
            self._warn(f"filter_cfg leaves out {skipped} images that are empty or too small.")
        if self._tile and not self.test_mode:
            return [crop for info in kept for crop in as_crops(info, self._tile)]
        return kept

    def prepare_data(self, index: int) -> Any:
        """A label with no mask passes through the pipeline with its box for one, and comes out
        with `has_mask` false. Its class number, inverted, carries that through crops."""
        info = self.get_data_info(index)
        if self._whole_images or (self._tile and self.test_mode):
            return self._whole_image(info)
        if self._tile:
            choose_crop(info)
        elif has_large_masks(info):
            self._spare_memory(info)
        lacking = [item for item in info["instances"] if "mask" not in item]
        is_marked = lacking and keeps_labels_apart(
            [type(step).__name__ for step in self.pipeline.transforms]
        )
        for item in lacking:
            left, top, right, bottom = item["bbox"]
            item["mask"] = outline_of((left, top, right - left, bottom - top))
            item["bbox_label"] = ~item["bbox_label"] if is_marked else item["bbox_label"]
        packed = self.pipeline(info)
        if is_marked and packed is not None:
            sample = packed["data_samples"]
            for instances in (sample.gt_instances, sample.ignored_instances):
                if "labels" in instances:
                    instances.has_mask = instances.labels >= 0
                    instances.labels = torch.maximum(instances.labels, ~instances.labels)
        return packed

    def _whole_image(self, info: dict[str, Any]) -> dict[str, Any]:
        pixels = read_image(*_how_to_read(info))  # [H, W, 3]
        meta = dict(img_id=info["img_id"], img_path=info["img_path"], ori_shape=pixels.shape[:2])
        return dict(inputs=pixels, data_samples=DetDataSample(metainfo=meta))

    def _spare_memory(self, info: dict[str, Any]) -> None:
        steps = self.pipeline.transforms
        if self.test_mode:  # a metric reads its own labels, unless it is given them here
            if not any("instances" in getattr(step, "meta_keys", ()) for step in steps):
                info["instances"] = []
        elif self._largest_size and isinstance(steps[0], LoadPhoto) and steps[0].uses_our_reader:
            shrink(info, self._largest_size)

    def _warn(self, message: str) -> None:
        print_log(printable(f"{self.ann_file}: {message}"), "current", logging.WARNING)


def keeps_labels_apart(steps: Sequence[str]) -> bool:
    """Return whether labels reach `PackDetInputs` unmixed, in a pipeline of these types."""
    is_plain = not any(name.startswith(("Cached", "Albu", "InstaBoost")) for name in steps)
    return list(steps[-1:]) == ["PackDetInputs"] and is_plain


def with_our_loader(pipeline: Sequence[Any]) -> list[Any]:
    return [
        {**step, "type": "mmdet.LoadPhoto"} if _loads_image(step) else step for step in pipeline
    ]


def _loads_image(step: Any) -> bool:
    names = [f"{scope}LoadImageFromFile" for scope in ("", "mmcv.", "mmdet.")]
    return isinstance(step, dict) and step["type"] in names
