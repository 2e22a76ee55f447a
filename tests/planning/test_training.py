"""The rules of a run, each tested on `plan_training` and `apply`, with no training."""

import json
import os
from copy import deepcopy
from dataclasses import FrozenInstanceError
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from swin_det import InputError
from swin_det.choices import RunRecord
from swin_det.config.loading import load_config
from swin_det.config.runtime import Machine
from swin_det.config_dicts import Overrides
from swin_det.engine.process import this_machine
from tests.datasets import squares
from tests.detectors import build_detector, tiny_config
from tests.runs import Planned

LITE = "mask_rcnn_swin_t_lite"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A set with so many training images."""

    @cache
    def images(count):
        folder = tmp_path_factory.mktemp("set")
        for split, size in dict(train=count, val=1).items():
            (folder / split).mkdir()
            Image.new("L", (40, 40), size % 256).save(folder / split / "a.png")
            contents = dict(
                images=[dict(id=n, file_name="a.png") for n in range(size)],
                annotations=[dict(image_id=0, category_id=1, bbox=[0, 0, 9, 9])],
                categories=[dict(id=1, name="a")],
            )
            (folder / f"instances_{split}.json").write_text(json.dumps(contents))
        return folder

    return images


@pytest.mark.parametrize(("count", "epochs"), [(3, 44), (20, 39), (64, 22), (256, 11), (5000, 6)])
def test_the_length_follows_the_data(count, epochs, images):
    plan = Planned(LITE, images(count))
    assert f"get {epochs} epochs" in plan.notes and "epochs" not in plan.record.given
    assert plan.cfg.train_cfg.max_epochs == plan.cfg.param_scheduler[-1].end == epochs
    assert 3 <= epochs // plan.cfg.train_cfg.val_interval <= 4


@pytest.mark.parametrize(
    ("flags", "epochs"),
    [
        (dict(epochs=22), 22),
        (dict(cfg_options={"train_cfg.max_epochs": 22}), 22),
        (dict(cfg_options={"train_cfg": dict(max_epochs=3)}), 3),
        (dict(cfg_options={"param_scheduler.1.begin": 10}), 22),  # written for that length
        (dict(cfg_options={"train_cfg.val_interval": 1}), 11),
        (dict(cfg_options={"train_cfg": dict(val_begin=2)}), 11),
        (dict(cfg_options={"param_scheduler.1.eta_min_ratio": 0.1}), 11),
        (dict(cfg_options={"param_scheduler.0.end": 5}), 11),
    ],
    ids=str,
)
def test_only_a_chosen_length_stays(flags, epochs, images):
    plan = Planned(LITE, images(256), **flags)
    assert plan.cfg.train_cfg.max_epochs == epochs
    assert ("images get" in plan.notes) == (epochs == 11)


def test_a_length_in_the_config_stays(images):
    (cfg := load_config(LITE)).train_cfg.max_epochs = 3
    plan = Planned(cfg, images(256))
    assert plan.cfg.train_cfg.max_epochs == 3 and "images get" not in plan.notes


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 5), ({"param_scheduler.1.gamma": 0.5}, 5), ({"param_scheduler.0.end": 40}, 40)],
)
def test_the_warm_up_is_a_tenth_of_the_run_unless_it_is_set(options, steps, shapes):
    """8 images in batches of 2, for 12 epochs."""
    assert (
        Planned("mask_rcnn_swin_t", shapes, cfg_options=options).cfg.param_scheduler[0].end == steps
    )


@pytest.mark.parametrize(
    ("name", "objects", "options", "proposals"),
    [
        (LITE, 3, {}, 128),
        (LITE, 90, {}, 450),
        (LITE, 90, {"model.train_cfg.rpn_proposal.max_per_img": 50}, 450),
        (LITE, 90, {"model.test_cfg.rpn.max_per_img": 50}, 50),
        ("demo", 15, {}, 100),
    ],
)
def test_the_proposals_follow_the_data_where_a_config_asks(
    name, objects, options, proposals, tmp_path
):
    plan = Planned(name, squares(tmp_path, (200, 200), objects, 8), cfg_options=options)
    assert plan.cfg.model.test_cfg.rpn.max_per_img == proposals
    assert ("testing keeps" in plan.notes) == (proposals == 450)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ({}, 300),
        (dict(cfg_options={"model.test_cfg.rpn.max_per_img": 2000}), 300),
        (dict(cfg_options={"model.test_cfg.rcnn": dict(max_per_img=40)}), 40),
        (dict(max_detections=40), 40),
    ],
)
def test_the_limit_on_detections_holds_the_fullest_image_unless_it_is_set(flags, limit, tmp_path):
    plan = Planned("mask_rcnn_swin_t", squares(tmp_path, (200, 200), 150, 8), **flags)
    assert plan.cfg.model.test_cfg.rcnn.max_per_img == limit
    assert ("finds at most 40" in plan.notes) == (limit == 40)


@pytest.mark.parametrize(
    ("loading", "is_kept"),
    [
        ({}, True),
        (dict(color_type="grayscale"), False),
        (dict(color_type="unchanged"), False),
        (dict(to_float32=True), False),
    ],
)
def test_colour_jitter_is_for_eight_bit_colour(loading, is_kept, shapes):
    (cfg := load_config(LITE)).train_dataloader.dataset.pipeline[0].update(loading)
    plan = Planned(cfg, shapes)
    assert ("YOLOXHSVRandomAug" in str(plan.cfg.train_dataloader)) == is_kept
    assert ("YOLOXHSVRandomAug is left out" in plan.notes) != is_kept


@pytest.mark.parametrize(
    ("cores", "processes", "workers"), [(1, 1, 0), (2, 1, 1), (64, 1, 2), (4, 4, 0)]
)
def test_workers_follow_the_cores(cores, processes, workers, shapes, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    (cfg := load_config(LITE)).val_dataloader.num_workers = 5
    cfg = Planned(cfg, shapes, machine=this_machine("none")._replace(device="cpu")).cfg
    assert (cfg.train_dataloader.num_workers, cfg.val_dataloader.num_workers) == (workers, 5)
    assert cfg.train_dataloader.persistent_workers == bool(workers)


def test_auto_scale_lr_counts_accumulated_batches_and_needs_a_base(shapes):
    cfg = Planned("mask_rcnn_swin_t", shapes, auto_scale_lr=True, accumulate=4).cfg
    assert cfg.auto_scale_lr == dict(enable=True, base_batch_size=4)
    (cfg := load_config("demo")).pop("auto_scale_lr")
    with pytest.raises(InputError, match="base_batch_size"):
        Planned(cfg, shapes, auto_scale_lr=True)


@pytest.mark.parametrize(("device", "kind"), [("cpu", "OptimWrapper"), ("cuda", "AmpOptimWrapper")])
def test_mmengines_mixed_precision_is_for_a_gpu(device, kind, shapes):
    options = {"optim_wrapper.type": "AmpOptimWrapper"}
    plan = Planned("demo", shapes, machine=Machine(device), cfg_options=options)
    assert plan.cfg.optim_wrapper.type == kind and ("in fp32" in plan.notes) == (device == "cpu")


def test_a_configs_own_variables_are_no_flags(shapes):
    (cfg := load_config("demo")).update(image_size=(999, 999), tile=64, max_detections=3)
    plan = Planned(cfg, shapes)
    assert plan.record == Planned("demo", shapes).record
    assert plan.checkpoint().record.image_size is None


def test_resuming_refuses_another_start(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = Planned(cfg := tiny_config(), shapes)
    weights = build_detector(plan.cfg.model).state_dict()
    with pytest.raises(InputError, match=r"which had no --from.*start anew from b\.pth"):
        Planned(cfg, shapes, plan.checkpoint(weights), resume=True, started_from="b.pth")

    last = Planned(cfg, shapes, plan.checkpoint(weights), started_from="a.pth").checkpoint(weights)
    with pytest.raises(InputError, match=r"which started from a\.pth"):
        Planned(cfg, shapes, last, resume=True, started_from="b.pth")
    for same in (None, "a.pth", str(tmp_path / "a.pth")):
        plan = Planned(cfg, shapes, last, resume=True, started_from=same).plan
        assert (plan.record.started_from, plan.resumed_seed) == ("a.pth", 3)


def test_a_panoptic_config_learns_instances_from_instance_labels(shapes):
    name = "mmdet::mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco{}.py"
    panoptic, instances = (Planned(name.format(each), shapes) for each in ("-panoptic", ""))
    assert "no stuff maps" in panoptic.notes
    for part in ("panoptic_head", "panoptic_fusion_head", "test_cfg"):
        assert panoptic.cfg.model[part] == instances.cfg.model[part]
    assert panoptic.cfg.val_evaluator | dict(format_only=False) == instances.cfg.val_evaluator


@pytest.mark.parametrize(
    ("values", "is_set"),
    [
        ({"a.b.c": 1}, True),
        ({"a": dict(b=dict(c=1))}, True),
        ({"a.b": dict(_delete_=True, d=1)}, True),
        ({"a": None}, True),
        ({"a.b": dict(d=1)}, False),
        ({"a.b.cc": 1, "b.c": 1}, False),
    ],
)
def test_an_override_is_known_however_it_is_spelt(values, is_set):
    assert Overrides(values).sets("a.b.c") == is_set


FLAGS = dict(
    epochs=st.integers(1, 50),
    image_size=st.sampled_from([(448, 320), (64, 64)]),
    tile=st.sampled_from([64, 96]),
    batch_size=st.integers(1, 4),
    accumulate=st.integers(1, 4),
    seed=st.integers(0, 9),
    max_detections=st.integers(1, 500),
    amp=st.just(True),
    execution=st.sampled_from(["stock", "batched"]),
)
OPTIONS = {
    "train_cfg.val_interval": st.integers(1, 9),
    "param_scheduler.0.end": st.integers(2, 99),
    "model.test_cfg.rpn.max_per_img": st.integers(1, 99),
    "train_dataloader.num_workers": st.integers(0, 3),
}


@settings(max_examples=15)
@given(st.fixed_dictionaries({}, optional=FLAGS), st.fixed_dictionaries({}, optional=OPTIONS))
def test_all_options_hold_together(shapes, flags, options):
    before = deepcopy(lite := load_config(LITE))
    plan = Planned(lite, shapes, cfg_options=options, **flags)
    record, cfg = plan.record, plan.cfg
    assert lite.to_dict() == before.to_dict()
    assert {name: getattr(record, name) for name in record.given} == {
        name: value for name, value in flags.items() if hasattr(record, name)
    }
    assert cfg.train_dataloader.batch_size == flags.get("batch_size", 1)
    assert cfg.optim_wrapper.get("accumulative_counts", 1) == flags.get("accumulate", 1)
    assert cfg.get("randomness", {}).get("seed") == flags.get("seed")
    assert (plan.plan.amp, plan.plan.execution) == ("amp" in flags, flags.get("execution", "stock"))
    for path, value in options.items():
        node = cfg
        for key in path.split("."):
            node = node[int(key) if key.isdigit() else key]
        assert node == value, path
    assert cfg.train_cfg.max_epochs == cfg.param_scheduler[-1].end == record.epochs
    assert cfg.val_dataloader.dataset.get("tile") == flags.get("tile")
    # No choice is left in the config as a note, and the checkpoint gives back all that it saves.
    assert cfg.keys() - lite.keys() <= {"work_dir", "launcher", "randomness"}
    assert plan.checkpoint().record == record


def test_a_record_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        RunRecord().tile = 64


@pytest.mark.parametrize(
    ("device", "options", "is_fused"),
    [
        ("cpu", {}, True),
        ("cuda", {}, True),
        ("cpu", dict(foreach=True), None),
        ("cpu", dict(type="Adam"), None),
    ],
)
def test_adamw_is_fused_unless_the_config_chooses(device, options, is_fused, shapes):
    options = {f"optim_wrapper.optimizer.{key}": value for key, value in options.items()}
    plan = Planned("mask_rcnn_swin_t", shapes, machine=Machine(device), cfg_options=options)
    assert plan.cfg.optim_wrapper.optimizer.get("fused") == is_fused


GPU, MIXED = Machine("cuda"), "MixedPrecisionOptimWrapper"


@pytest.mark.parametrize(
    ("config", "machine", "flags", "wrapper"),
    [
        ("mask_rcnn_swin_t", GPU, {}, MIXED),
        ("faster_rcnn_swin_t", GPU, {}, MIXED),
        ("cascade_mask_rcnn_swin_t", GPU, dict(execution="stock"), MIXED),
        ("mask_rcnn_swin_t_lite", GPU, dict(accumulate=2), MIXED),
        ("mask_rcnn_swin_t", Machine(), {}, "OptimWrapper"),
        ("mask_rcnn_swin_t", GPU, dict(amp=False), "OptimWrapper"),
        ("demo", GPU, dict(cfg_options={"optim_wrapper.type": "OptimWrapper"}), "OptimWrapper"),
        ("demo", GPU, dict(cfg_options={"auto_amp": False}), "OptimWrapper"),
        ("retinanet_swin_t", GPU, {}, "OptimWrapper"),
    ],
)
def test_r_cnns_train_in_mixed_precision_on_a_gpu(config, machine, flags, wrapper, shapes):
    plan = Planned(config, shapes, machine=machine, **flags)
    assert plan.cfg.optim_wrapper.type == wrapper and plan.cfg.optim_wrapper.optimizer.fused
    assert ("--no-amp gives fp32" in plan.notes) == (wrapper == MIXED)
    assert plan.plan.execution == flags.get("execution", "auto" if machine is GPU else "stock")


def test_no_amp_overrules_a_configs_own_mixed_precision(shapes):
    cfg = load_config("demo")
    cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale=512.0)
    assert Planned(cfg, shapes, machine=GPU).cfg.optim_wrapper.type == "AmpOptimWrapper"
    wrapper = Planned(cfg, shapes, machine=GPU, amp=False).cfg.optim_wrapper
    assert wrapper.type == "OptimWrapper" and "loss_scale" not in wrapper


@pytest.mark.parametrize("no_amp", [False, True])
def test_a_resumed_run_keeps_its_precision(no_amp, shapes):
    first = Planned("demo", shapes, machine=GPU, amp=False if no_amp else None)
    second = Planned("demo", shapes, first.checkpoint(), GPU, resume=True)
    assert second.cfg.optim_wrapper.type == first.cfg.optim_wrapper.type
