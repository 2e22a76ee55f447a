"""`--no-flip`, and the range of values of a run that starts from a trained detector."""

import numpy as np
import pytest
import tifffile

from swin_det.choices import Plan, Request
from swin_det.config.apply import apply
from swin_det.config.flips import handed_classes, has_flips
from swin_det.config.loading import load_config
from swin_det.constants import CONFIGS
from swin_det.errors import InputError
from tests.datasets import folder_of
from tests.label_files import BOX
from tests.runs import Planned

from mmdet.registry import DATASETS


def arrows(folder, names="left_arrow\nright_arrow"):
    """Each image is bright on its left only."""
    pixels = np.repeat(np.uint8([[255, 0]]), 40, axis=1).repeat(60, axis=0)
    files = {f"images/{n}.png": pixels // (n + 1) for n in range(4)}
    files |= {f"labels/{n}.txt": f"{n % 2}{BOX[1:]}" for n in range(4)}
    return folder_of(folder, files | {"classes.txt": names})


@pytest.mark.parametrize(
    ("names", "asked", "no_flip"),
    [
        ("left_arrow\nright_arrow", None, True),
        ("left_arrow\nright_arrow", False, False),
        ("cat\ndog", True, True),
        ("cat\ndog", None, False),
    ],
)
def test_left_and_right_are_never_mirrored(names, asked, no_flip, tmp_path):
    plan = Planned("demo", arrows(tmp_path, names), no_flip=asked)
    assert plan.checkpoint().record.no_flip == no_flip
    np.random.seed(0)
    dataset = DATASETS.build(
        plan.cfg.train_dataloader.dataset | dict(_scope_="mmdet", split_file=None)
    )
    left_edges = {bool(dataset[0]["inputs"][0, 0, 0]) for _ in range(20)}
    assert left_edges == ({True} if no_flip else {True, False})


@pytest.mark.parametrize(
    "config",
    [CONFIGS / "mask_rcnn_swin_t_lite.py", "mmdet::yolox/yolox_s_8xb8-300e_coco.py"],
    ids=["lite", "with MixUp"],
)
def test_no_flip_reaches_every_step(config, tmp_path):
    (file := tmp_path / "config.py").write_text(f"_base_ = {str(config)!r}")
    cfg = load_config(file)
    assert has_flips(cfg) and not has_flips(without := apply(cfg, Plan.of(Request(no_flip=True))))
    assert ("'flip_ratio': 1.0" in str(without.train_dataloader)) == ("yolox" in str(config))


def test_the_names_that_suggest_it():
    handed = ["turnLeft", "hand_L", "hand_R", "leftarrow", "rightarrow", "b", "d"]
    assert handed_classes([*handed, "cleft", "upright", "vitamin b", "traffic light"]) == handed


def measured(folder, highest):
    folder_of(folder, {f"labels/{n}.txt": BOX for n in range(3)} | {"classes.txt": "cat"})
    (folder / "images").mkdir()
    for n in range(3):
        values = np.linspace(0, highest, 4800).reshape(60, 80).round().astype(np.uint16)
        shuffled = np.random.default_rng([highest, n]).permuted(values)
        tifffile.imwrite(folder / f"images/{n}.tif", shuffled)
    return folder


@pytest.mark.parametrize(
    ("highest", "is_kept"), [(4400, True), (1500, True), (200, False), (60000, False)]
)
def test_a_start_keeps_its_range_unless_the_data_contradicts_it(highest, is_kept, tmp_path):
    first = Planned("demo", measured(tmp_path / "first", 4000))
    assert first.record.value_range == (0, 4000)
    data = measured(tmp_path / "second", highest)
    second = Planned("demo", data, first.checkpoint())
    assert second.record.value_range == (0, 4000 if is_kept else highest)
    assert ("so the range changes" in second.notes) != is_kept
    stated = Planned("demo", data, first.checkpoint(), cfg_options=dict(value_range=(1, 9)))
    assert stated.record.value_range == (1, 9)


def test_images_that_the_range_would_blacken_are_not_scored(tmp_path):
    for split, highest in dict(train=60000, val=1000).items():
        measured(tmp_path / split, highest)
    with pytest.raises(InputError, match="values from 0 to 1000, and the model's range is 0 to"):
        Planned("demo", tmp_path)
