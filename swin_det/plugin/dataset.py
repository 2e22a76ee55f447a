"""mmdet's COCO data set over our reader."""

import logging
from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from swin_det.data.annotations import read_annotations
from swin_det.errors import InputError, some_of

from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS


@DATASETS.register_module()
class NamedCocoDataset(CocoDataset):
    """Labels follow the names in `metainfo["classes"]`; mmdet's follow the order of the file."""

    def load_data_list(self) -> list[dict[str, Any]]:
        annotations = read_annotations(Path(self.ann_file))
        classes = self.metainfo["classes"]
        self.cat_ids = annotations.category_ids(classes)
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
        self.cat_img_map: dict[int, list[int]] = {category: [] for category in self.cat_ids}

        unknown = set()
        by_image: dict[int, list[dict[str, Any]]] = {
            image["id"]: [] for image in annotations.images
        }
        for instance in annotations.instances:
            if instance["category_id"] in self.cat2label:
                by_image[instance["image_id"]].append(instance)
                self.cat_img_map[instance["category_id"]].append(instance["image_id"])
            else:
                unknown.add(annotations.categories[instance["category_id"]])
        if unknown:
            names = some_of(map(repr, sorted(unknown)))
            if not any(by_image.values()):
                raise InputError(
                    f"{self.ann_file} labels {names}, but the model's classes are "
                    f"{some_of(map(repr, classes))}. Use data with the same class names."
                )
            self._warn(f"its labels of {names} are left out, as the model has no such class.")

        photos = [
            self.parse_data_info(
                dict(
                    raw_img_info=image | {"img_id": image["id"]}, raw_ann_info=by_image[image["id"]]
                )
            )
            for image in annotations.images
        ]
        dropped = sum(map(len, by_image.values())) - sum(len(p["instances"]) for p in photos)
        if dropped and not self.test_mode:
            self._warn(
                f"{dropped} boxes are not trained on: each is under a pixel wide or high, "
                "outside its photo, or marked 'ignore'."
            )
        return photos

    def filter_data(self) -> list[dict[str, Any]]:
        kept = super().filter_data()
        if not kept:
            raise InputError(
                f"{self.ann_file} has no photo to use. Training needs photos with objects, whose "
                f"sides pass filter_cfg={self.filter_cfg}."
            )
        if skipped := len(self.data_list) - len(kept):
            self._warn(f"filter_cfg leaves out {skipped} photos that are empty or too small.")
        return kept

    def _warn(self, message: str) -> None:
        print_log(f"{self.ann_file}: {message}", "current", logging.WARNING)
