"""What `engine/` assumes of mmengine's private parts, checked on mmengine's own classes."""

import ast
import inspect
from pathlib import Path
from unittest.mock import Mock

import mmengine
import pytest
import torch
from mmengine import Config
from mmengine.model import BaseModel, ImgDataPreprocessor
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from mmengine.runner.loops import _update_losses
from mmengine.structures import BaseDataElement

import swin_det
from swin_det.compat.mmdet_models import swaps_channels
from swin_det.engine import console, mmengine_internals

LOADER = dict(
    dataset=[0.0, 1.0], sampler=dict(type="DefaultSampler"), collate_fn=dict(type="default_collate")
)


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def train_step(self, data, optim_wrapper):
        optim_wrapper.update_params(self.weight * 2)
        return dict(loss=self.weight.detach())

    def forward(self, *_, **__):
        return []


@pytest.fixture
def runner(tmp_path):
    def build(train_cfg=None, **options):
        phases = dict(train_dataloader=LOADER, val_dataloader=LOADER, test_dataloader=LOADER)
        phases |= dict(val_cfg={}, test_cfg={}, val_evaluator=[], test_evaluator=[])
        return Runner(
            Model(),
            str(tmp_path),
            train_cfg=train_cfg or dict(by_epoch=True, max_epochs=2, val_begin=9),
            optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.1)),
            default_hooks=dict(checkpoint=None),
            **phases | options,
        )

    return build


@pytest.mark.parametrize("phase", ["train", "val", "test"])
def test_a_loop_is_built_on_first_read_from_the_config_kept_for_it(phase, runner):
    built = runner()
    assert isinstance(vars(built)[f"_{phase}_loop"], dict)
    vars(built)[f"_{phase}_dataloader"] = LOADER | dict(batch_size=2)
    assert getattr(built, f"{phase}_loop") is vars(built)[f"_{phase}_loop"]
    assert getattr(built, f"{phase}_dataloader").batch_size == 2
    assert phase == "train" or vars(built)[f"_{phase}_evaluator"] == []


def test_the_runner_keeps_a_config_apart_from_the_parts_that_it_builds(runner):
    cfg = Config(dict(val_dataloader=dict(LOADER)))
    built = runner(cfg=cfg, val_dataloader=cfg.val_dataloader)
    assert built._val_dataloader is not built.cfg.val_dataloader


def test_weights_are_initialised_and_then_loaded_once(runner):
    built, calls = runner(load_from="a.pth", randomness=dict(seed=3, diff_rank_seed=True)), Mock()
    assert (built._load_from, built._resume, built._has_loaded) == ("a.pth", False, False)
    assert built._randomness_cfg["diff_rank_seed"]
    built._init_model_weights, built.load_checkpoint = calls.initialise, calls.load
    built.train()
    built._has_loaded = True
    built.load_or_resume()
    assert [call[0] for call in calls.mock_calls] == ["initialise", "load"]


def test_resuming_takes_its_position_from_load_checkpoint(runner):
    built = runner(load_from="a.pth", resume=True)
    hub = dict(log_scalars={}, runtime_info={}, resumed_keys={})
    built.load_checkpoint = lambda *_, **__: dict(meta=dict(epoch=1, iter=2), message_hub=hub)
    built.load_or_resume()
    assert (built.train_loop._epoch, built.train_loop._iter) == (1, 2)
    built.train_loop.run_epoch = run_epoch = Mock(wraps=built.train_loop.run_epoch)
    built.train()
    assert (run_epoch.call_count, built.epoch, built.iter) == (1, 2, 4)


def test_the_step_loop_drops_a_batch_for_each_step_that_is_done(runner):
    built = runner(dict(by_epoch=False, max_iters=3, val_begin=9))
    loop = built.train_loop
    loop._iter, loop.dataloader_iterator = 2, iter("abc")
    loop.run_iter = run_iter = Mock(wraps=loop.run_iter)
    built.train()
    run_iter.assert_called_once_with("c")


@pytest.mark.parametrize("kind", [EpochBasedTrainLoop, IterBasedTrainLoop])
def test_the_validation_interval_follows_the_position(kind, runner):
    loop = kind(runner(), LOADER, 9, val_interval=5, dynamic_intervals=[(3, 1)])
    loop._epoch = loop._iter = 4
    loop._decide_current_val_interval()
    assert loop.val_interval == 1


def test_config_bases_are_found_through_one_method(tmp_path):
    parameters = inspect.signature(mmengine_internals._find_in_mmengine).parameters
    assert list(parameters) == ["cfg_path", "filename"]
    (tmp_path / "mine.py").write_text("_base_ = 'swin_det::_base_/swin_parts.py'")
    assert Config.fromfile(tmp_path / "mine.py").swin_t.type == "SwinBackbone"
    for base in (
        "mmdet::_base_/default_runtime.py",
        "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py",
    ):
        assert Config._get_cfg_path(base, "") == mmengine_internals._find_in_mmengine(base, "")


def test_a_step_may_end_its_outputs_with_losses(runner):
    loop, sample = runner().val_loop, BaseDataElement(found=1)
    outputs = [sample, BaseDataElement(loss=dict(loss_cls=torch.tensor(2.0)))]
    assert _update_losses(outputs, loop.val_loss)[0] == [sample]
    assert loop.val_loss["loss_cls"].mean() == 2 and runner().test_loop.test_loss == {}


@pytest.mark.parametrize("option", [{}, dict(bgr_to_rgb=True), dict(rgb_to_bgr=True)])
def test_the_preprocessor_says_whether_it_swaps_channels(option):
    preprocessor, pixel = ImgDataPreprocessor(**option), torch.arange(3.0).view(1, 3, 1, 1)
    assert swaps_channels(preprocessor) == (preprocessor(dict(inputs=pixel))["inputs"][0, 0] == 2)
    assert not hasattr(preprocessor, "mean")


def test_mmengine_still_needs_a_gpu_for_each_process():
    """Once it does not, the runner's own wrapping for CPUs can go."""
    assert "device_ids=[int(os.environ['LOCAL_RANK'])]" in inspect.getsource(Runner.wrap_model)


def test_the_log_lines_that_we_hide_are_still_mmengines():
    source = "".join(file.read_text() for file in Path(mmengine.__file__).parent.rglob("*.py"))
    starts = [start for start in (*console._FILE_ONLY, *console._PROGRESS) if start[0] != "\n"]
    assert [start for start in starts if start not in source] == []


def test_no_other_package_of_ours_touches_these_parts():
    def private_names(files):
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    theirs = private_names(
        Path(mmengine.__file__).parent / f"{name}.py"
        for name in ("runner/runner", "runner/loops", "model/base_model/data_preprocessor")
    )
    ours = Path(swin_det.__file__).parent
    outside = private_names(file for file in ours.rglob("*.py") if file.parent.name != "engine")
    # Two are torch's. The third is read once, in `compat`, which lies below its users.
    assert "_train_loop" in theirs
    assert theirs & outside == {"_C", "_iterator", "_channel_conversion"}
