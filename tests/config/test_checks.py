"""A config is obeyed, or refused by name before any work."""

import pytest

from swin_det import InputError
from swin_det.cli.main import build_parser, main
from swin_det.config.checks import require_obeyed
from swin_det.config.classes import set_classes
from swin_det.config.loading import load_config
from swin_det.config_dicts import Overrides
from swin_det.constants import CONFIGS

NORMALIZE = dict(type="Normalize", mean=[128] * 3, std=[64] * 3)
TWICE = f"""val_dataloader = _base_.val_dataloader
val_dataloader.dataset.pipeline.insert(2, {NORMALIZE})"""


def config_with(folder, text, base="demo"):
    (folder / "config.py").write_text(f"_base_ = 'swin_det::{base}.py'\n{text}")
    return folder / "config.py"


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        (
            "workflow = [('train', 1)]\noptimizer = dict(type='AdamW', lr=2e-5)\n"
            "runner = dict(max_epochs=1)\ndata = dict(samples_per_gpu=2)\ntotal_epochs = 2",
            ["val_interval", "optim_wrapper.optimizer", "`runner`", "train_dataloader", "total_"],
        ),
        (
            "runner_type = 'FlexibleRunner'\nstrategy = dict(type='FSDP')",
            ["runner_type", "strategy"],
        ),
        ("model = _base_.model\ndel model['data_preprocessor']", ["no data_preprocessor"]),
        (TWICE, ["normalised twice: by Normalize in val_dataloader"]),
        (
            f"model = dict(data_preprocessor=dict(mean=None, std=None))\n{TWICE}",
            ["train_dataloader would not be normalised"],
        ),
        (
            "model = dict(data_preprocessor=dict(mean=None), backbone=dict(pretrained='a.pth'))",
            ["train_dataloader and val_dataloader would not be normalised"],
        ),
        (
            "optim_wrapper = dict(constructor='LearningRateDecayOptimizerConstructor')",
            ["constructor='SwinLayerDecay'"],
        ),
        ("train_dataloader = dict(sampler=dict(type='MultiSourceSampler'))", ["has no epochs"]),
    ],
    ids=[
        "mmdet2",
        "sharding",
        "no_preprocessor",
        "twice",
        "once_only",
        "never",
        "layer_decay",
        "endless",
    ],
)
def test_it_is_refused_before_any_work(text, causes, shapes, tmp_path, capsys):
    flags = [config_with(tmp_path, text), "--data", shapes, "--work-dir", tmp_path / "run"]
    assert main(["train", *map(str, flags)]) == 2
    said = capsys.readouterr().err
    assert [cause for cause in causes if cause not in said] == []
    assert not (tmp_path / "run").exists()


def test_a_doubled_normalisation_is_not_scored(trained, shapes, tmp_path, capsys):
    config, best = (
        config_with(tmp_path, f"{TWICE}\ntest_dataloader = val_dataloader"),
        trained[0] / "best.pth",
    )
    for command in (
        ["test", config, best, "--data", shapes],
        ["predict", best, shapes, "--config", config, "--out", tmp_path],
    ):
        assert main(list(map(str, command))) == 2
        assert "normalised twice" in capsys.readouterr().err


def test_a_variable_of_the_same_name_is_no_fault(tmp_path):
    text = "optimizer = dict(type='AdamW', lr=1e-3)\noptim_wrapper = dict(optimizer=optimizer)"
    cfg = load_config(config_with(tmp_path, text))
    require_obeyed(cfg, Overrides({"optim_wrapper.optimizer.lr": 0.5}), ["train"])
    with pytest.raises(InputError, match="`optimizer` is a key of mmdet 2"):
        require_obeyed(cfg, Overrides({"optimizer.lr": 0.5}), ["train"])


@pytest.mark.parametrize("key", ["data_root", "train_cfgs.max_epochs"])
def test_an_option_that_nothing_reads_is_refused(key):
    with pytest.raises(InputError, match=f"--cfg-options {key} would have no effect"):
        require_obeyed(load_config("demo"), Overrides({key: 1}), ["train"])


def test_the_shipped_configs_pass():
    for file in CONFIGS.glob("*.py"):
        require_obeyed(load_config(file), Overrides(), ["train", "val", "test"])


@pytest.mark.parametrize(
    ("weights", "classes", "expected"),
    [
        ([2, 2, 0.1], "xyz", [2, 2, 2, 0.1]),
        ([1, 5, 0.1], "ba", [5, 1, 0.1]),
        ([1, 5, 0.1], "b", [5, 0.1]),
        ([1, 5, 0.1], "xyz", [1, 5, 0.1]),  # which `train` then refuses
    ],
)
def test_class_weights_follow_their_classes(weights, classes, expected):
    set_classes(cfg := load_config("demo"), "ab")
    cfg.model.roi_head.bbox_head.loss_cls.class_weight = weights
    set_classes(cfg, classes)
    assert cfg.model.roi_head.bbox_head.loss_cls.class_weight == expected


def test_torchrun_takes_none_of_our_flags():
    from torch.distributed.run import get_args_parser

    commands = build_parser()._subparsers._group_actions[0].choices
    flags = [f for name in ("train", "test") for f in commands[name]._option_string_actions]
    assert "--logger" in flags
    assert get_args_parser().parse_args(["-m", "swin_det", *flags]).training_script_args == flags
