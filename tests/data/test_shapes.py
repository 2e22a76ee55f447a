import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from tests.datasets import annotation_file


def test_the_masks_are_exactly_the_painted_pixels(shapes):
    labels = COCO(annotation_file(shapes, "train"))
    for key, image in labels.imgs.items():
        pixels = np.asarray(Image.open(shapes / "train" / image["file_name"]))
        masks = [labels.annToMask(instance) for instance in labels.imgToAnns[key]]
        assert np.array_equal(pixels.max(axis=2) > 150, np.any(masks, axis=0))
